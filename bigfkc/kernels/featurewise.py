"""A sum of one-dimensional Gaussian kernels, one for each feature, whose terms a cluster can weigh."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from bigfkc.kernels.base import Centres, KernelSettings
from bigfkc.kernels.features import FeatureKernel
from bigfkc.notes import Choice, Notes
from bigfkc.numerics.centring import FARTHEST
from bigfkc.numerics.coreset import Coreset
from bigfkc.numerics.tiles import by_tiles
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
