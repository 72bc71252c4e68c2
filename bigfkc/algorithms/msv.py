"""Multisphere support vector clustering: each cluster is the least sphere in kernel space that holds it.

    min R_i² + Σ_j a_ij max(0, |φ(x_j) - c_i|² - R_i²) / ν,   a_i the weights of its rows, summing to 1
    d²_ij = |φ(x_j) - c_i|² / R_i² + log(R_i² / the least R²)

Without the logarithm, the largest sphere grows until it holds everything. It starts from kernel FCM.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from bigfkc.algorithms.base import Share, Solution
from bigfkc.algorithms.kfcm import MeansCore
from bigfkc.algorithms.loop import Step, UpdateRule
from bigfkc.kernels.base import Centres, Space
from bigfkc.model import KernelModel, Model
from bigfkc.notes import Notes
from bigfkc.numerics.memberships import masses, memberships
from bigfkc.numerics.seeding import crisp
from bigfkc.protocol import Problem
from bigfkc.values import Array

_MOST_ROUNDS, _MOST_STEPS = 20, 40
_DUALITY_GAP = 2e-3  # of the objective
_LEAST_RADIUS = 1e-3  # float32 cannot resolve less
_TIGHTEST = 0.1  # of the largest radius, in distances: a pile of duplicates still claims the rows beside it


def in_radii(d2: Array, radii: Array) -> Array:
    sq_radii = np.maximum(radii, _TIGHTEST * radii.max()).astype(d2.dtype) ** 2
    return d2 / sq_radii + np.log(sq_radii / sq_radii.min())


@dataclass(frozen=True, eq=False)
class Spheres:
    centres: Array
    radii: Array


@dataclass(frozen=True, eq=False)
class SupportSpheres(UpdateRule[Spheres]):
    space: Space
    weights: Array
    nu: float

    def prototypes(self, u: Array, m: float, previous: Spheres | None) -> Spheres:
        """Frank-Wolfe on the dual, whose centre Σ β_j φ(x_j), 0 ≤ β_j ≤ a_j / ν, has the widest spread."""
        members = crisp(u.argmax(axis=1), u.shape[1])
        beta = masses(np.where(members.any(axis=0), members, u), self.weights, 1)
        caps, d2 = beta / np.float32(self.nu), self._from(beta)
        for _ in range(_MOST_STEPS):
            target = _farthest(d2, caps)
            primal, dual = (np.einsum("ji,ji->i", mass, d2) for mass in (target, beta))
            if np.all(primal - dual <= _DUALITY_GAP * primal + 1e-6):
                break
            target_d2 = self._from(target)
            apart = np.maximum(np.einsum("ji,ji->i", target, d2 - target_d2), 1e-12)
            t = np.clip((primal - dual) / (2 * apart), 0, 1)
            beta, d2 = beta + t * (target - beta), (1 - t) * d2 + t * target_d2 - t * (1 - t) * apart
        sq_radii = np.where(_farthest(d2, caps) > 0, d2, np.inf).min(axis=0, initial=4.0)
        return Spheres(self.space.centres(beta), np.sqrt(np.maximum(sq_radii, _LEAST_RADIUS**2)))

    def sq_distances(self, prototypes: Spheres) -> Array:
        return in_radii(self.space.sq_distances(prototypes.centres), prototypes.radii)

    def to_points(self, indices: Array) -> Array:
        return self.space.to_points(indices)

    def _from(self, mass: Array) -> Array:
        return self.space.sq_distances(self.space.centres(mass))


def _farthest(d2: Array, caps: Array) -> Array:
    """A mass of 1 in each column, laid on the farthest points up to their caps."""
    order = np.argsort(-d2, axis=0)
    filled = np.minimum(np.cumsum(np.take_along_axis(caps, order, axis=0), axis=0, dtype=np.float64), 1)
    mass = np.empty_like(caps)
    np.put_along_axis(mass, order, np.diff(filled, axis=0, prepend=0), axis=0)
    return mass


@dataclass(frozen=True, eq=False)
class SphereModel(KernelModel, name="sphere-model"):
    radii: Array

    def inside(self, rows: Array) -> Array:
        """Shape (n_rows, n_clusters): whether a row lies in a cluster's sphere. A novel row lies in none."""
        return self.centres.sq_distances(rows) <= self.radii**2

    def sq_distances(self, rows: Array) -> Array:
        return in_radii(self.centres.sq_distances(rows), self.radii)

    def evaluate(self, rows: Array) -> tuple[Array, Array]:
        d2 = self.sq_distances(rows)
        return d2, memberships(d2, self.m)


@dataclass(frozen=True, kw_only=True)
class MSV(MeansCore):
    algorithm = "msv"
    kernels = ("rbf", "laplacian")

    nu: Share = 0.1  # of a cluster's weight that may lie outside its sphere

    @property
    def sample_size(self) -> int:
        return 2000

    def memory(self, n_points: int, n_features: int, n_clusters: int) -> int:
        return super().memory(n_points, n_features, n_clusters) + 64 * n_points * n_clusters

    def solved(self, problem: Problem, start: Model | None, rng: np.random.Generator) -> Solution[Any]:
        fuzzy: Solution[Any] = super().solved(problem, start, rng)
        spheres = SupportSpheres(fuzzy.rule.space, problem.weights, self.nu)
        return fuzzy.continued(spheres, min(self.max_iterations, _MOST_ROUNDS), self.tolerance)

    def centres(self, rule: Any, step: Step[Any]) -> tuple[Centres, Notes]:
        spheres = step.prototypes
        return rule.space.extended(spheres.centres), Notes(learned={"radii": spheres.radii})

    def model(self, solution: Solution[Any], centres: Centres) -> KernelModel:
        return SphereModel(solution.kernel, centres, solution.step.prototypes.radii, m=solution.step.m)
