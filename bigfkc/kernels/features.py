"""Kernels with an explicit feature map, which need no n × n matrix."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Self

import numpy as np

from bigfkc.kernels.base import Centres, Kernel, KernelSettings, Space
from bigfkc.notes import Notes
from bigfkc.numerics.centring import Centring
from bigfkc.numerics.coreset import Coreset
from bigfkc.numerics.distances import normalise_rows, sq_differences, sq_norms
from bigfkc.values import Array

# Above this many features, BLAS products are faster than differences, and cancellation matters less.
_MAX_DIFFERENCED_FEATURES = 64
_TILE_ROWS = 1024


@dataclass(frozen=True, eq=False)
class FeatureSpace(Space):
    """Points with explicit coordinates. Its centres are an array of shape (n_clusters, n_dimensions)."""

    features: Array  # (n_points, n_dimensions), float32
    make_centres: Callable[[Array], Centres]
    residuals: Array | None = None  # (n_points,): each point's squared length outside the features' span
    sq_unit: float = 1.0

    has_portable_centres = True

    @cached_property
    def _sq_norms(self) -> Array:
        return sq_norms(self.features)[:, None]

    def centres(self, mass: Array) -> Array:
        return mass.astype(np.float32, copy=False).T @ self.features

    def sq_distances(self, centres: Array) -> Array:
        d2 = self._sq_distances_in_span(centres)
        if self.residuals is not None:
            d2 += self.residuals[:, None]
        return d2

    def sq_distances_to(self, indices: Array) -> Array:
        return self._sq_distances_in_span(self.features[indices])

    def subset(self, indices: Array) -> Space:
        residuals = None if self.residuals is None else self.residuals[indices]
        return replace(self, features=self.features[indices], residuals=residuals)

    def extend_centres(self, centres: Array) -> Centres:
        return self.make_centres(centres)

    def _sq_distances_in_span(self, centres: Array) -> Array:
        if self.features.shape[1] <= _MAX_DIFFERENCED_FEATURES:
            return sq_differences(self.features, np.ascontiguousarray(centres))
        d2 = self.features @ (-2 * centres.T)
        d2 += self._sq_norms
        d2 += sq_norms(centres)
        return np.maximum(d2, 0, out=d2)


class FeatureKernel(Kernel):
    sample_size = 100_000

    @abstractmethod
    def features(self, rows: Array) -> Array:
        """Return φ(rows) as C-ordered float32, in multiples of the square root of `sq_unit`."""

    @property
    def sq_unit(self) -> float:
        return 1.0

    @classmethod
    def memory(cls, n_points: int, n_features: int, settings: KernelSettings) -> int:
        return 4 * n_points * n_features

    def build_space(self, data: Coreset, settings: KernelSettings, rng: np.random.Generator) -> Space:
        return FeatureSpace(self.features(data.points), partial(FeatureCentres, self), sq_unit=self.sq_unit)


@dataclass(frozen=True, eq=False)
class FeatureCentres(Centres, name="feature-centres"):
    kernel: FeatureKernel
    positions: Array  # (n_clusters, n_dimensions), float32

    @property
    def n_clusters(self) -> int:
        return len(self.positions)

    @property
    def sq_unit(self) -> float:
        return self.kernel.sq_unit

    def sq_distances(self, rows: Array) -> Array:
        return sq_differences(self.features(rows), self.positions)

    def features(self, rows: Array) -> Array:
        return self.kernel.features(rows)

    def move_to(self, means: Array) -> Centres:
        return replace(self, positions=np.ascontiguousarray(means, np.float32))


@dataclass(frozen=True, eq=False)
class Linear(FeatureKernel, name="linear"):
    """k(x, y) = x·y, which makes kernel FCM plain FCM."""

    frame: Centring

    @classmethod
    def fit(cls, data: Coreset, settings: KernelSettings, rng: np.random.Generator) -> tuple[Self, Notes]:
        return cls(Centring.fit(data.points)), Notes()

    @property
    def sq_unit(self) -> float:
        return self.frame.unit**2

    def features(self, rows: Array) -> Array:
        return self.frame(rows)


@dataclass(frozen=True, eq=False)
class Cosine(FeatureKernel, name="cosine"):
    """k(x, y) = x·y / (|x| |y|)."""

    @classmethod
    def fit(cls, data: Coreset, settings: KernelSettings, rng: np.random.Generator) -> tuple[Self, Notes]:
        return cls(), Notes()

    def features(self, rows: Array) -> Array:
        features = np.empty(rows.shape, np.float32)
        for first in range(0, len(rows), _TILE_ROWS):
            tile = slice(first, first + _TILE_ROWS)
            features[tile] = normalise_rows(rows[tile])
        return features
