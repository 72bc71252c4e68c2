"""The cores `wkfca` and `adaptive`: a Gaussian kernel for each feature p, which each cluster weighs.

    δ_ijp = 2 - 2 K_p(x_jp, c_ip) + smoothing
    d²_ij = Σ_p factor_ip δ_ijp
    c_ip = Σ_j w_j u_ij^m K_p x_jp / Σ_j w_j u_ij^m K_p

Each core derives the factors in its own way from the dispersions D_ip = Σ_j w_j u_ij^m δ_ijp. Without the
smoothing, a feature that happens to be constant within a cluster would take all of that cluster's weight.
"""

from abc import abstractmethod
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from bigfkc.algorithms.base import AboveOne, KernelCore, Positive
from bigfkc.algorithms.loop import Step, UpdateRule
from bigfkc.kernels.base import Centres, Kernel, KernelSettings
from bigfkc.kernels.features import FeatureKernel
from bigfkc.notes import Choice, Notes
from bigfkc.numerics.centring import MAX_COORDINATE
from bigfkc.numerics.coreset import Coreset
from bigfkc.numerics.distances import apply_by_tiles
from bigfkc.numerics.memberships import compute_masses, memberships
from bigfkc.protocol import Problem
from bigfkc.values import Array

_TAIL_SHARE = 0.01  # A feature's usual range leaves out this share of the weight at each end.
_MAX_INITIAL_OFFSET = 10.0  # The initial centres are means of rows clipped to this many kernel widths.
_MAX_EXPONENT = 80  # Beyond this, exp(-x) turns denormal in float32, which is slow.


@dataclass(frozen=True, eq=False)
class Featurewise(FeatureKernel, name="featurewise"):
    """k_p(x, y) = exp(-((x_p - y_p) scales[p])²). Its `features` are the scaled rows, not a feature map."""

    origin: Array
    scales: Array  # 0 for a constant feature

    parameters = ("gamma",)

    @classmethod
    def fit(cls, data: Coreset, settings: KernelSettings, rng: np.random.Generator) -> tuple[Self, Notes]:
        moments = [_robust_moments(column, data.weights) for column in data.points.T]
        origin, deviations = np.array(moments).T
        if settings.gamma is not None:
            return cls(origin, (deviations > 0) * settings.gamma**0.5), Notes()
        scales = np.divide(0.5**0.5, deviations, out=np.zeros(len(deviations)), where=deviations > 0)
        choice = Choice("gamma", "one for each feature", "1 / the feature's mean squared difference")
        return cls(origin, scales), Notes((choice,))

    def features(self, rows: Array) -> Array:
        return apply_by_tiles(self._scale_rows, rows)

    def _scale_rows(self, rows: Array) -> Array:
        return np.clip((rows - self.origin) * self.scales, -MAX_COORDINATE, MAX_COORDINATE).astype(
            np.float32, order="C"
        )


@dataclass(frozen=True, eq=False)
class FeatureWeightedCentres(Centres, name="weighted-features"):
    """d²(x, j) = Σ_p factors[j, p] (2 - 2 k_p(x, positions[j]) + smoothing)."""

    kernel: Featurewise
    positions: Array  # (n_clusters, n_features), scaled, float32
    factors: Array  # (n_clusters, n_features), float32
    smoothing: float

    @property
    def n_clusters(self) -> int:
        return len(self.positions)

    def sq_distances(self, rows: Array) -> Array:
        return apply_by_tiles(lambda tile: self.sq_distances_from_scaled(self.kernel.features(tile)), rows)

    def sq_distances_from_scaled(self, rows: Array) -> Array:
        d2 = np.empty((len(rows), self.n_clusters), np.float32)
        for j, (position, factors) in enumerate(zip(self.positions, self.factors, strict=True)):
            d2[:, j] = np.einsum("ip,p->i", 1 - _kernel_values(rows - position), 2 * factors)
        return d2 + np.float32(self.smoothing) * self.factors.sum(axis=1)


@dataclass(frozen=True, eq=False)
class FeatureWeightingRule(UpdateRule[FeatureWeightedCentres]):
    core: "FeatureWeightingCore"
    kernel: Featurewise
    points: Array  # scaled by the kernel
    weights: Array

    def prototypes(
        self, u: Array, m: float, previous: FeatureWeightedCentres | None
    ) -> FeatureWeightedCentres:
        mass = np.ascontiguousarray(compute_masses(u, self.weights, m).T)
        if previous:
            positions = previous.positions.copy()
        else:
            positions = mass @ np.clip(self.points, -_MAX_INITIAL_OFFSET, _MAX_INITIAL_OFFSET)
        mean_values = np.empty(positions.shape)
        for i, position in enumerate(positions):
            offsets = self.points - position
            values = _kernel_values(offsets)
            mean_values[i] = mass[i] @ values
            pull = mass[i] @ np.multiply(values, offsets, out=values)
            position += pull / np.maximum(mean_values[i], 1e-12)
        is_varying = self.kernel.scales > 0
        factors = np.zeros(positions.shape, np.float32)
        if is_varying.any():
            dispersions = np.maximum(2 - 2 * mean_values[:, is_varying], 0) + self.core.smoothing
            factors[:, is_varying] = self.core.fit_factors(dispersions)
        return FeatureWeightedCentres(self.kernel, positions, factors, self.core.smoothing)

    def sq_distances(self, prototypes: FeatureWeightedCentres) -> Array:
        return apply_by_tiles(prototypes.sq_distances_from_scaled, self.points)

    def sq_distances_to(self, indices: Array) -> Array:
        seeds = self.points[indices]
        return self.sq_distances(FeatureWeightedCentres(self.kernel, seeds, np.ones_like(seeds), 0.0))

    def subset(self, indices: Array, weights: Array) -> Self | None:
        return replace(self, points=self.points[indices], weights=weights)


@dataclass(frozen=True, kw_only=True)
class FeatureWeightingCore(KernelCore[FeatureWeightedCentres]):
    smoothing: Positive = 0.25  # For comparison, a feature's δ averages about 0.6 over all the rows.

    @abstractmethod
    def fit_factors(self, dispersions: Array) -> Array:
        """Return the factors for these dispersions. Both have the shape (n_clusters, n_features)."""

    def recover_weights(self, factors: Array) -> Array:
        """Return the feature weights that the factors stand for."""
        return factors

    @property
    def kernel_type(self) -> type[Kernel]:
        return Featurewise

    @property
    def sample_size(self) -> int:
        return 5000

    def memory(self, n_points: int, n_features: int, n_clusters: int) -> int:
        offsets_and_kernel_values = 20 * n_points * n_features
        overhead = 2**22
        return super().memory(n_points, n_features, n_clusters) + offsets_and_kernel_values + overhead

    def build_rule(
        self, kernel: Featurewise, problem: Problem, rng: np.random.Generator
    ) -> FeatureWeightingRule:
        return FeatureWeightingRule(self, kernel, kernel.features(problem.points), problem.weights)

    def build_centres(
        self, rule: FeatureWeightingRule, step: Step[FeatureWeightedCentres]
    ) -> tuple[Centres, Notes]:
        weights = self.recover_weights(step.prototypes.factors.astype(np.float64))
        return step.prototypes, Notes(learned={"feature_weights": weights})


@dataclass(frozen=True, kw_only=True)
class WKFCA(FeatureWeightingCore):
    """Weighted kernel fuzzy clustering, in which each cluster's feature weights sum to 1.

    J = Σ_ijp w_j u_ij^m v_ip^β δ_ijp,   Σ_p v_ip = 1
    v_ip ∝ D_ip^(-1/(β-1))
    """

    algorithm = "wkfca"

    beta: AboveOne = 2.5  # The nearer it is to 1, the fewer features a cluster relies on.

    def fit_factors(self, dispersions: Array) -> Array:
        return memberships(dispersions, self.beta) ** self.beta

    def recover_weights(self, factors: Array) -> Array:
        return factors ** (1 / self.beta)


@dataclass(frozen=True, kw_only=True)
class Adaptive(FeatureWeightingCore):
    """Kernel fuzzy clustering with local adaptive distances: each cluster's feature weights have product 1.

        J = Σ_ijp w_j u_ij^m λ_ip δ_ijp,   Π_p λ_ip = 1
        λ_ip = (Π_q D_iq)^(1/P) / D_ip

    So each cluster is an ellipsoid along the axes, of fixed volume and free shape.
    """

    algorithm = "adaptive"

    smoothing: Positive = 0.03

    def fit_factors(self, dispersions: Array) -> Array:
        return np.exp(np.log(dispersions).mean(axis=1, keepdims=True)) / dispersions


def _robust_moments(column: Array, weights: Array) -> tuple[float, float]:
    """Return the mean and standard deviation, with outliers clipped so they cannot flatten the feature."""
    column = column.astype(np.float64)
    low, high = np.quantile(column, [_TAIL_SHARE, 1 - _TAIL_SHARE], weights=weights, method="inverted_cdf")
    if high > low:
        column = np.clip(column, 2 * low - high, 2 * high - low)
    mean = low + np.average(column - low, weights=weights)
    return mean, np.average((column - mean) ** 2, weights=weights) ** 0.5


def _kernel_values(offsets: Array) -> Array:
    """Return each feature's kernel value k_p, given the differences between scaled rows."""
    values = np.square(offsets)
    np.minimum(values, _MAX_EXPONENT, out=values)
    return np.exp(np.negative(values, out=values), out=values)
