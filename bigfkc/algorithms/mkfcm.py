"""Metric kernel fuzzy c-means: each centre is a point of the input space, and far rows hardly pull on it.

d²_ij = 2 - 2 K(x_j, a_i)
a_i = Σ_j w_j u_ij^m K(x_j, a_i) x_j / Σ_j w_j u_ij^m K(x_j, a_i)
u_ij ∝ (d²_ij)^(-1/(m-1))

MERGED kernels.prototypes: Centres that are themselves points of the input space, under Gaussian kernels.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from bigfkc.algorithms.base import KernelCore
from bigfkc.algorithms.loop import Step, UpdateRule
from bigfkc.kernels.base import Centres
from bigfkc.kernels.classic import Gaussian
from bigfkc.notes import Notes
from bigfkc.numerics.centring import Centring
from bigfkc.numerics.distances import sq_differences
from bigfkc.numerics.memberships import masses
from bigfkc.protocol import Problem
from bigfkc.values import Array


def kernel_gaps(r: Array, gamma: float) -> Array:
    """|φ(x) - φ(a)|² = 2 - 2 exp(-gamma r), from squared distances r. It keeps its digits near 0."""
    with np.errstate(over="ignore"):
        gaps = r * np.float32(-min(gamma, 1e30))
    np.expm1(gaps, out=gaps)
    gaps *= -2
    return gaps


@dataclass(frozen=True, eq=False)
class Prototypes(Centres, name="prototypes"):
    """d²(x, j) = Σ_g shares[g, j] (2 - 2 exp(-gammas[g] |x - positions[j]|²)), all within the frame."""

    frame: Centring
    positions: Array  # (n_clusters, n_features), float32
    gammas: Array  # (n_kernels,)
    shares: Array  # (n_kernels, n_clusters), float32

    @property
    def n_clusters(self) -> int:
        return len(self.positions)

    @property
    def in_input_units(self) -> Array:
        return self.frame.origin + self.frame.unit * self.positions.astype(np.float64)

    def sq_distances(self, rows: Array) -> Array:
        return self.gaps(sq_differences(self.frame(rows), self.positions))

    def gaps(self, r: Array) -> Array:
        """Squared distances in kernel space, from those to the positions."""
        total = np.zeros_like(r)
        for gamma, share in zip(self.gammas, self.shares, strict=True):
            total += kernel_gaps(r, gamma) * share
        return total


_MEDIAN_STEPS, _FIRST_STEPS = 3, 2


@dataclass(frozen=True, eq=False)
class InputMeans(UpdateRule[Prototypes]):
    frame: Centring
    points: Array  # these three are within the frame
    scatter: Array
    gammas: Array  # rising
    weights: Array

    @classmethod
    def of(cls, kernel: Gaussian, problem: Problem, ratios: Array, **settings: float) -> Self:
        frame, gammas = kernel.frame, kernel.framed_gamma * ratios
        scatter = np.minimum(problem.data.scatter / frame.unit**2, 1e30).astype(np.float32)
        return cls(frame, frame(problem.points), scatter, gammas, problem.weights, **settings)

    def prototypes(self, u: Array, m: float, previous: Prototypes | None) -> Prototypes:
        mass = masses(u, self.weights, m)
        return self.stepped(previous or self.first(mass), mass)

    def sq_distances(self, prototypes: Prototypes) -> Array:
        return prototypes.gaps(self.sq_offsets(prototypes.positions))

    def to_points(self, indices: Array) -> Array:
        return kernel_gaps(sq_differences(self.points, self.points[indices]), self.gammas[0])

    def subset(self, indices: Array, weights: Array) -> Self | None:
        return replace(self, points=self.points[indices], scatter=self.scatter[indices], weights=weights)

    def sq_offsets(self, positions: Array) -> Array:
        """The mean squared distance to each position from the rows that a point stands for."""
        return sq_differences(self.points, positions) + self.scatter[:, None]

    def shares(self, r: Array, mass: Array) -> Array:
        """Each kernel's factor in each cluster's distance."""
        return np.ones((1, mass.shape[1]), np.float32)

    def stepped(self, centres: Prototypes, mass: Array) -> Prototypes:
        r = self.sq_offsets(centres.positions)
        centres = replace(centres, shares=self.shares(r, mass))
        return replace(centres, positions=self.pulled(centres.positions, mass * self.slopes(centres, r)))

    def slopes(self, centres: Prototypes, r: Array) -> Array:
        """∂d²/∂r up to a factor: K itself for one kernel."""
        slopes = np.zeros_like(r)
        for gamma, share in zip(self.gammas, centres.shares, strict=True):
            slopes += (2 - kernel_gaps(r, gamma)) * (share * np.float32(gamma / self.gammas[0]))
        return slopes

    def pulled(self, positions: Array, pull: Array) -> Array:
        """The means of the points under these weights. A centre that nothing pulls on stays."""
        total = pull.sum(axis=0)
        moved = (pull / np.maximum(total, 1e-30)).T @ self.points
        return np.where(total[:, None] > 1e-30, moved, positions)

    def first(self, mass: Array) -> Prototypes:
        """Start near the geometric medians: one wild row can drag a mean out of the kernel's reach."""
        positions = mass.T @ self.points
        for _ in range(_MEDIAN_STEPS):
            reach = np.sqrt(self.sq_offsets(positions) + np.float32(1e-3 / self.gammas[0]) + 1e-30)
            positions = self.pulled(positions, mass / reach)
        centres = Prototypes(self.frame, positions, self.gammas, np.empty(0))
        for _ in range(_FIRST_STEPS):
            centres = self.stepped(centres, mass)
        return centres


@dataclass(frozen=True, kw_only=True)
class MKFCM(KernelCore[Prototypes]):
    algorithm = "mkfcm"

    @property
    def sample_size(self) -> int:
        return 20_000

    def memory(self, n_points: int, n_features: int, n_clusters: int) -> int:
        width_choice = 2**23 + 8 * 1200 * n_features
        return width_choice + n_points * (8 * n_features + 64 * (n_clusters + 2))

    def rule(self, kernel: Gaussian, problem: Problem, rng: np.random.Generator) -> UpdateRule[Prototypes]:
        return InputMeans.of(kernel, problem, np.ones(1))

    def centres(self, rule: InputMeans, step: Step[Prototypes]) -> tuple[Centres, Notes]:
        return step.prototypes, Notes(learned={"centres": step.prototypes.in_input_units})
