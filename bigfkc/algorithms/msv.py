"""Multisphere support vector clustering: each cluster is the smallest kernel-space sphere that holds it.

    min R_i² + Σ_j a_ij max(0, |φ(x_j) - c_i|² - R_i²) / ν,   a_i the weights of its rows, summing to 1
    d²_ij = |φ(x_j) - c_i|² / R_i² + log(R_i² / the least R²)

Without the logarithm, the largest sphere grows until it holds everything. It starts from kernel FCM.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from bigfkc.algorithms.base import Share, Solution
from bigfkc.algorithms.kfcm import KernelMeansCore
from bigfkc.algorithms.loop import Step, UpdateRule
from bigfkc.kernels.base import Centres, Space
from bigfkc.model import KernelModel, Model
from bigfkc.notes import Notes
from bigfkc.numerics.memberships import compute_masses, memberships
from bigfkc.numerics.seeding import crisp
from bigfkc.protocol import Problem
from bigfkc.values import Array

_MAX_ITERATIONS = 20
_MAX_FRANK_WOLFE_STEPS = 40
_DUALITY_GAP = 2e-3  # Frank-Wolfe stops when the gap is this share of the objective.
_MIN_RADIUS = 1e-3  # A smaller radius cannot be resolved in float32.
# In distances, a radius is at least this share of the largest, so a pile of duplicates claims nearby rows.
_MIN_RADIUS_RATIO = 0.1


@dataclass(frozen=True, eq=False)
class Spheres:
    centres: Array
    radii: Array


@dataclass(frozen=True, eq=False)
class SphereRule(UpdateRule[Spheres]):
    space: Space
    weights: Array
    nu: float

    def prototypes(self, u: Array, m: float, previous: Spheres | None) -> Spheres:
        """Solve the dual by Frank-Wolfe: find the β of widest spread, with 0 ≤ β_j ≤ a_j / ν.

        The sphere's centre is then Σ β_j φ(x_j).
        """
        assigned = crisp(u.argmax(axis=1), u.shape[1])
        beta = compute_masses(np.where(assigned.any(axis=0), assigned, u), self.weights, 1)
        caps = beta / np.float32(self.nu)
        d2 = self._sq_distances_to_means(beta)
        for _ in range(_MAX_FRANK_WOLFE_STEPS):
            target = _fill_farthest(d2, caps)
            primal = np.einsum("ji,ji->i", target, d2)
            dual = np.einsum("ji,ji->i", beta, d2)
            if np.all(primal - dual <= _DUALITY_GAP * primal + 1e-6):
                break
            target_d2 = self._sq_distances_to_means(target)
            sq_shift = np.maximum(np.einsum("ji,ji->i", target, d2 - target_d2), 1e-12)
            t = np.clip((primal - dual) / (2 * sq_shift), 0, 1)  # the best step towards the target
            beta = beta + t * (target - beta)
            d2 = (1 - t) * d2 + t * target_d2 - t * (1 - t) * sq_shift
        sq_radii = np.where(_fill_farthest(d2, caps) > 0, d2, np.inf).min(axis=0, initial=4.0)
        return Spheres(self.space.centres(beta), np.sqrt(np.maximum(sq_radii, _MIN_RADIUS**2)))

    def sq_distances(self, prototypes: Spheres) -> Array:
        return _scale_by_radii(self.space.sq_distances(prototypes.centres), prototypes.radii)

    def sq_distances_to(self, indices: Array) -> Array:
        return self.space.sq_distances_to(indices)

    def _sq_distances_to_means(self, mass: Array) -> Array:
        return self.space.sq_distances(self.space.centres(mass))


@dataclass(frozen=True, eq=False)
class SphereModel(KernelModel, name="sphere-model"):
    radii: Array

    def inside(self, rows: Array) -> Array:
        """Return whether each row lies in each sphere, as (n_rows, n_clusters). A novel row lies in none."""
        return self.centres.sq_distances(rows) <= self.radii**2

    def sq_distances(self, rows: Array) -> Array:
        return _scale_by_radii(self.centres.sq_distances(rows), self.radii)

    def evaluate(self, rows: Array) -> tuple[Array, Array]:
        d2 = self.sq_distances(rows)
        return d2, memberships(d2, self.m)


@dataclass(frozen=True, kw_only=True)
class MSV(KernelMeansCore):
    algorithm = "msv"
    kernels = ("rbf", "laplacian")

    nu: Share = 0.1  # the share of a cluster's weight that may lie outside its sphere

    @property
    def sample_size(self) -> int:
        return 2000

    def memory(self, n_points: int, n_features: int, n_clusters: int) -> int:
        frank_wolfe_arrays = 64 * n_points * n_clusters
        return super().memory(n_points, n_features, n_clusters) + frank_wolfe_arrays

    def find_solution(self, problem: Problem, start: Model | None, rng: np.random.Generator) -> Solution[Any]:
        fuzzy: Solution[Any] = super().find_solution(problem, start, rng)
        rule = SphereRule(fuzzy.rule.space, problem.weights, self.nu)
        return fuzzy.continue_with(rule, min(self.max_iterations, _MAX_ITERATIONS), self.tolerance)

    def build_centres(self, rule: Any, step: Step[Any]) -> tuple[Centres, Notes]:
        spheres = step.prototypes
        return rule.space.extend_centres(spheres.centres), Notes(learned={"radii": spheres.radii})

    def build_model(self, solution: Solution[Any], centres: Centres) -> KernelModel:
        return SphereModel(solution.kernel, centres, solution.step.prototypes.radii, m=solution.step.m)


def _scale_by_radii(d2: Array, radii: Array) -> Array:
    """Convert squared distances to the spheres' centres to the d² of the module's equation."""
    sq_radii = np.maximum(radii, _MIN_RADIUS_RATIO * radii.max()).astype(d2.dtype) ** 2
    return d2 / sq_radii + np.log(sq_radii / sq_radii.min())


def _fill_farthest(d2: Array, caps: Array) -> Array:
    """Return a mass of 1 in each column, given to the farthest points first, up to their caps."""
    order = np.argsort(-d2, axis=0)
    filled = np.minimum(np.cumsum(np.take_along_axis(caps, order, axis=0), axis=0, dtype=np.float64), 1)
    mass = np.empty_like(caps)
    np.put_along_axis(mass, order, np.diff(filled, axis=0, prepend=0), axis=0)
    return mass
