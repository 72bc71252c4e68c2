"""Metric kernel fuzzy c-means: each centre is a point of the input space, and far rows hardly pull on it.

    d²_ij = 2 - 2 K(x_j, c_i)
    c_i = Σ_j w_j u_ij^m K(x_j, c_i) x_j / Σ_j w_j u_ij^m K(x_j, c_i)
    u_ij ∝ (d²_ij)^(-1/(m-1))

K is Gaussian. Below, r is a squared distance in the input space, and d² is one in the kernel's space.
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
from bigfkc.numerics.memberships import compute_masses
from bigfkc.protocol import Problem
from bigfkc.values import Array

# The initial centres take some steps towards the geometric medians, and then some ordinary steps.
_MEDIAN_STEPS = 3
_INITIAL_STEPS = 2


def kernel_sq_distances(r: Array, gamma: float) -> Array:
    """Return |φ(x) - φ(c)|² = 2 - 2 exp(-gamma r), without losing precision near 0."""
    with np.errstate(over="ignore"):
        d2 = r * np.float32(-min(gamma, 1e30))
    np.expm1(d2, out=d2)
    d2 *= -2
    return d2


@dataclass(frozen=True, eq=False)
class InputCentres(Centres, name="prototypes"):
    """Centres that are points of the input space. Positions and gammas are in the frame's coordinates.

    d²(x, j) = Σ_g shares[g, j] (2 - 2 exp(-gammas[g] |x - positions[j]|²))
    """

    frame: Centring
    positions: Array  # (n_clusters, n_features), float32
    gammas: Array  # (n_kernels,)
    shares: Array  # (n_kernels, n_clusters), float32

    @property
    def n_clusters(self) -> int:
        return len(self.positions)

    @property
    def unframed_positions(self) -> Array:
        return self.frame.origin + self.frame.unit * self.positions.astype(np.float64)

    def sq_distances(self, rows: Array) -> Array:
        return self.apply_kernels(sq_differences(self.frame(rows), self.positions))

    def apply_kernels(self, r: Array) -> Array:
        """Convert squared distances to the positions, (n_rows, n_clusters), to those in kernel space."""
        d2 = np.zeros_like(r)
        for gamma, share in zip(self.gammas, self.shares, strict=True):
            d2 += kernel_sq_distances(r, gamma) * share
        return d2


@dataclass(frozen=True, eq=False)
class InputMeansRule(UpdateRule[InputCentres]):
    """The update rule of `mkfcm`. Its points, scatter and gammas are in the frame's coordinates."""

    frame: Centring
    points: Array
    scatter: Array
    gammas: Array  # in ascending order
    weights: Array

    @classmethod
    def from_kernel(cls, kernel: Gaussian, problem: Problem, gamma_ratios: Array, **fields: float) -> Self:
        """Build the rule for these multiples of the kernel's gamma. `fields` are those of a subclass."""
        frame = kernel.frame
        gammas = kernel.framed_gamma * gamma_ratios
        scatter = np.minimum(problem.data.scatter / frame.unit**2, 1e30).astype(np.float32)
        return cls(frame, frame(problem.points), scatter, gammas, problem.weights, **fields)

    def prototypes(self, u: Array, m: float, previous: InputCentres | None) -> InputCentres:
        mass = compute_masses(u, self.weights, m)
        return self._update_centres(previous or self.initialise_centres(mass), mass)

    def sq_distances(self, prototypes: InputCentres) -> Array:
        return prototypes.apply_kernels(self.input_sq_distances(prototypes.positions))

    def sq_distances_to(self, indices: Array) -> Array:
        return kernel_sq_distances(sq_differences(self.points, self.points[indices]), self.gammas[0])

    def subset(self, indices: Array, weights: Array) -> Self | None:
        return replace(self, points=self.points[indices], scatter=self.scatter[indices], weights=weights)

    def input_sq_distances(self, positions: Array) -> Array:
        """Return r, the mean squared distance to each position from the rows that a point stands for."""
        return sq_differences(self.points, positions) + self.scatter[:, None]

    def fit_shares(self, r: Array, mass: Array) -> Array:
        """Return each kernel's factor in each cluster's distance, of shape (n_kernels, n_clusters)."""
        return np.ones((1, mass.shape[1]), np.float32)

    def slopes(self, centres: InputCentres, r: Array) -> Array:
        """Return ∂d²/∂r up to a factor. For a single kernel this is K itself."""
        slopes = np.zeros_like(r)
        for gamma, share in zip(self.gammas, centres.shares, strict=True):
            slopes += (2 - kernel_sq_distances(r, gamma)) * (share * np.float32(gamma / self.gammas[0]))
        return slopes

    def initialise_centres(self, mass: Array) -> InputCentres:
        """Start near the geometric medians, since one outlier can drag a mean out of the kernel's range."""
        positions = mass.T @ self.points
        for _ in range(_MEDIAN_STEPS):
            smoothing = np.float32(1e-3 / self.gammas[0])
            distances = np.sqrt(self.input_sq_distances(positions) + smoothing + 1e-30)
            positions = self._move_to_means(positions, mass / distances)
        centres = InputCentres(self.frame, positions, self.gammas, np.empty(0))
        for _ in range(_INITIAL_STEPS):
            centres = self._update_centres(centres, mass)
        return centres

    def _update_centres(self, centres: InputCentres, mass: Array) -> InputCentres:
        r = self.input_sq_distances(centres.positions)
        centres = replace(centres, shares=self.fit_shares(r, mass))
        positions = self._move_to_means(centres.positions, mass * self.slopes(centres, r))
        return replace(centres, positions=positions)

    def _move_to_means(self, positions: Array, weights: Array) -> Array:
        """Return the points' mean under each column of weights. A centre with no weight stays in place."""
        totals = weights.sum(axis=0)
        means = (weights / np.maximum(totals, 1e-30)).T @ self.points
        return np.where(totals[:, None] > 1e-30, means, positions)


@dataclass(frozen=True, kw_only=True)
class MKFCM(KernelCore[InputCentres]):
    algorithm = "mkfcm"

    @property
    def sample_size(self) -> int:
        return 20_000

    def memory(self, n_points: int, n_features: int, n_clusters: int) -> int:
        choosing_gamma = 2**23 + 8 * 1200 * n_features
        point_copies = 8 * n_points * n_features
        distances_and_memberships = 64 * n_points * (n_clusters + 2)
        return choosing_gamma + point_copies + distances_and_memberships

    def build_rule(
        self, kernel: Gaussian, problem: Problem, rng: np.random.Generator
    ) -> UpdateRule[InputCentres]:
        return InputMeansRule.from_kernel(kernel, problem, np.ones(1))

    def build_centres(self, rule: InputMeansRule, step: Step[InputCentres]) -> tuple[Centres, Notes]:
        return step.prototypes, Notes(learned={"centres": step.prototypes.unframed_positions})
