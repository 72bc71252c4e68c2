"""What WKFCA and the adaptive distances share: a kernel for each feature, weighted by each cluster.

    δ_ijp = 2 - 2 K_p(x_jp, a_ip) + smoothing
    d²_ij = Σ_p factor_ip δ_ijp
    a_ip = Σ_j w_j u_ij^m K_p x_jp / Σ_j w_j u_ij^m K_p

The factors follow from the dispersions D_ip = Σ_j w_j u_ij^m δ_ijp, by each core's own rule. Without the
smoothing, a feature that happens to be constant within a cluster would take all of that cluster's weight.

MERGED algorithms.weighted_features.wkfca: Weighted kernel fuzzy clustering: each cluster has feature weights that sum to 1.

J = Σ_ijp w_j u_ij^m v_ip^β δ_ijp,   Σ_p v_ip = 1
v_ip ∝ D_ip^(-1/(β-1))

MERGED algorithms.weighted_features.adaptive: Kernel fuzzy clustering with local adaptive distances: each cluster's feature weights have product 1.

    J = Σ_ijp w_j u_ij^m λ_ip δ_ijp,   Π_p λ_ip = 1
    λ_ip = (Π_q D_iq)^(1/P) / D_ip

So each cluster is an ellipsoid along the axes, of fixed volume and free shape.

MERGED kernels.featurewise: A sum of one-dimensional Gaussian kernels, one for each feature, whose terms a cluster can weigh.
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
from bigfkc.numerics.centring import FARTHEST
from bigfkc.numerics.coreset import Coreset
from bigfkc.numerics.distances import by_tiles
from bigfkc.numerics.memberships import masses, memberships
from bigfkc.protocol import Problem
from bigfkc.values import Array

_TAIL = 0.01


@dataclass(frozen=True, eq=False)
class Featurewise(FeatureKernel, name="featurewise"):
    """k_p(x, y) = exp(-((x_p - y_p) scales[p])²). Its `features` are the scaled rows, not a feature map."""

    origin: Array
    scales: Array  # 0 for a constant feature

    parameters = ("gamma",)

    @classmethod
    def fit(cls, data: Coreset, request: KernelSettings, rng: np.random.Generator) -> tuple[Self, Notes]:
        origin, spread = np.array([_moments(column, data.weights) for column in data.points.T]).T
        scales = np.divide(0.5**0.5, spread, out=np.zeros(len(spread)), where=spread > 0)
        if request.gamma is not None:
            return cls(origin, (spread > 0) * request.gamma**0.5), Notes()
        choice = Choice("gamma", "one for each feature", "1 / the feature's mean squared difference")
        return cls(origin, scales), Notes((choice,))

    def features(self, rows: Array) -> Array:
        return by_tiles(self._scaled, rows)

    def _scaled(self, rows: Array) -> Array:
        return np.clip((rows - self.origin) * self.scales, -FARTHEST, FARTHEST).astype(np.float32, order="C")


def _moments(column: Array, weights: Array) -> tuple[float, float]:
    """Mean and standard deviation, with wild values drawn in so that they cannot flatten the feature."""
    column = column.astype(np.float64)
    low, high = np.quantile(column, [_TAIL, 1 - _TAIL], weights=weights, method="inverted_cdf")
    if high > low:
        column = np.clip(column, 2 * low - high, 2 * high - low)
    mean = low + np.average(column - low, weights=weights)
    return mean, np.average((column - mean) ** 2, weights=weights) ** 0.5


def affinities(offsets: Array) -> Array:
    """k_p for offsets between scaled rows."""
    values = np.square(offsets)
    np.minimum(values, 80, out=values)  # beyond this float32 turns denormal, and slow
    return np.exp(np.negative(values, out=values), out=values)


@dataclass(frozen=True, eq=False)
class WeightedFeatures(Centres, name="weighted-features"):
    """d²(x, j) = Σ_p factors[j, p] (2 - 2 k_p(x, positions[j]) + smoothing)."""

    kernel: Featurewise
    positions: Array  # (n_clusters, n_features), scaled, float32
    factors: Array  # the same shape and type
    smoothing: float

    @property
    def n_clusters(self) -> int:
        return len(self.positions)

    def sq_distances(self, rows: Array) -> Array:
        return by_tiles(lambda tile: self.from_scaled(self.kernel.features(tile)), rows)

    def from_scaled(self, rows: Array) -> Array:
        d2 = np.empty((len(rows), self.n_clusters), np.float32)
        for j, (position, factors) in enumerate(zip(self.positions, self.factors, strict=True)):
            d2[:, j] = np.einsum("ip,p->i", 1 - affinities(rows - position), 2 * factors)
        return d2 + np.float32(self.smoothing) * self.factors.sum(axis=1)


_WILD = 10.0  # in kernel widths; a first mean is taken of rows drawn in to this


@dataclass(frozen=True, eq=False)
class WeightedMeans(UpdateRule[WeightedFeatures]):
    core: "FeatureWeighting"
    kernel: Featurewise
    points: Array  # scaled
    weights: Array

    def prototypes(self, u: Array, m: float, previous: WeightedFeatures | None) -> WeightedFeatures:
        mass = np.ascontiguousarray(masses(u, self.weights, m).T)
        positions = previous.positions.copy() if previous else mass @ np.clip(self.points, -_WILD, _WILD)
        closeness = np.empty(positions.shape)
        for i, position in enumerate(positions):
            offsets = self.points - position
            values = affinities(offsets)
            closeness[i] = mass[i] @ values
            position += mass[i] @ np.multiply(values, offsets, out=values) / np.maximum(closeness[i], 1e-12)
        varying = self.kernel.scales > 0
        factors = np.zeros(positions.shape, np.float32)
        if varying.any():
            dispersions = np.maximum(2 - 2 * closeness[:, varying], 0) + self.core.smoothing
            factors[:, varying] = self.core.factors(dispersions)
        return WeightedFeatures(self.kernel, positions, factors, self.core.smoothing)

    def sq_distances(self, prototypes: WeightedFeatures) -> Array:
        return by_tiles(prototypes.from_scaled, self.points)

    def to_points(self, indices: Array) -> Array:
        seeds = self.points[indices]
        return self.sq_distances(WeightedFeatures(self.kernel, seeds, np.ones_like(seeds), 0.0))

    def subset(self, indices: Array, weights: Array) -> Self | None:
        return replace(self, points=self.points[indices], weights=weights)


@dataclass(frozen=True, kw_only=True)
class FeatureWeighting(KernelCore[WeightedFeatures]):
    smoothing: Positive = 0.25  # a feature's δ averages about 0.6 over all the rows

    @abstractmethod
    def factors(self, dispersions: Array) -> Array:
        """Shape (n_clusters, n_features), as `dispersions`."""

    def feature_weights(self, factors: Array) -> Array:
        return factors

    @property
    def kernel_type(self) -> type[Kernel]:
        return Featurewise

    @property
    def sample_size(self) -> int:
        return 5000

    def memory(self, n_points: int, n_features: int, n_clusters: int) -> int:
        return 2**22 + super().memory(n_points, n_features, n_clusters) + 20 * n_points * n_features

    def rule(self, kernel: Featurewise, problem: Problem, rng: np.random.Generator) -> WeightedMeans:
        return WeightedMeans(self, kernel, kernel.features(problem.points), problem.weights)

    def centres(self, rule: WeightedMeans, step: Step[WeightedFeatures]) -> tuple[Centres, Notes]:
        weights = self.feature_weights(step.prototypes.factors.astype(np.float64))
        return step.prototypes, Notes(learned={"feature_weights": weights})


@dataclass(frozen=True, kw_only=True)
class WKFCA(FeatureWeighting):
    algorithm = "wkfca"

    beta: AboveOne = 2.5  # nearer 1, a cluster leans on fewer features

    def factors(self, dispersions: Array) -> Array:
        return memberships(dispersions, self.beta) ** self.beta

    def feature_weights(self, factors: Array) -> Array:
        return factors ** (1 / self.beta)


@dataclass(frozen=True, kw_only=True)
class Adaptive(FeatureWeighting):
    algorithm = "adaptive"

    smoothing: Positive = 0.03

    def factors(self, dispersions: Array) -> Array:
        return np.exp(np.log(dispersions).mean(axis=1, keepdims=True)) / dispersions
