"""Gaussian kernels on given dissimilarities, which need not be Euclidean.

A "row" is one object's dissimilarities to the n objects that were clustered.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from bigfkc.errors import InputError
from bigfkc.kernels.base import Centres, Kernel, KernelSettings, Space
from bigfkc.notes import Choice, Notes
from bigfkc.numerics.coreset import Coreset
from bigfkc.numerics.distances import apply_by_tiles, draw_distinct, priority_sample, weighted_median
from bigfkc.values import Array

# In float32, a diagonal computed through norms can be off by this share of the largest dissimilarity.
_ROUNDING_TOLERANCE = 1e-3
_WIDTH_ROWS = 64  # An automatic gamma is estimated from this many rows.


@dataclass(frozen=True, eq=False)
class Precomputed(Kernel, name="precomputed"):
    """k = exp(-gamma d²). At infinite gamma it only tells whether d is 0."""

    gamma: float

    parameters = ("gamma",)

    @classmethod
    def fit(cls, data: Coreset, settings: KernelSettings, rng: np.random.Generator) -> tuple[Self, Notes]:
        _require_dissimilarities(data.points)
        if settings.gamma is not None:
            return cls(settings.gamma), Notes()
        sample = data.points[draw_distinct(data.weights, _WIDTH_ROWS, rng)].astype(np.float64)
        weights = np.broadcast_to(data.weights, sample.shape)[sample > 0]
        gamma = weighted_median(sample[sample > 0], weights) ** -2 if len(weights) else 1.0
        return cls(gamma), Notes((Choice("gamma", gamma, "1 / the median squared dissimilarity"),))

    @classmethod
    def memory(cls, n_points: int, n_features: int, settings: KernelSettings) -> int:
        distances_and_copy = 8 * n_points**2
        gamma_sample = 64 * _WIDTH_ROWS * n_points
        return distances_and_copy + gamma_sample

    def build_space(self, data: Coreset, settings: KernelSettings, rng: np.random.Generator) -> Space:
        distances = apply_by_tiles(self.sq_distances, data.points)
        np.fill_diagonal(distances, 0)
        return RelationalSpace(self, distances)

    def sq_distances(self, dissimilarities: Array) -> Array:
        """Return the squared distances in kernel space, 2 - 2 k, in float32."""
        if self.gamma == np.inf:
            return np.float32(2) * (dissimilarities > 0)
        with np.errstate(over="ignore"):
            exponents = np.square(dissimilarities * np.float64(self.gamma**0.5)).astype(np.float32)
        return -2 * np.expm1(-exponents)


@dataclass(frozen=True, eq=False)
class RelationalSpace(Space):
    """Objects known only by their squared distances D. A centre is its column of masses a.

    d²(x_i, a) = (D a)_i - aᵀ D a / 2, which can be negative if D is not Euclidean.
    """

    kernel: Precomputed
    distances: Array

    def centres(self, mass: Array) -> Array:
        return mass.astype(np.float32, copy=False)

    def sq_distances(self, centres: Array) -> Array:
        means = self.distances @ centres
        return means - np.einsum("ij,ij->j", centres, means) / 2

    def sq_distances_to(self, indices: Array) -> Array:
        return self.distances[indices].T

    def subset(self, indices: Array) -> Space:
        return replace(self, distances=self.distances[np.ix_(indices, indices)])

    def extend_centres(self, centres: Array) -> "RelationalCentres":
        offsets = -np.einsum("ij,ij->j", centres, self.distances @ centres) / 2
        n_objects, n_clusters = centres.shape
        shares = np.ones((1, n_clusters))
        return RelationalCentres((self.kernel,), n_objects, np.arange(n_objects), centres, shares, offsets)


@dataclass(frozen=True, eq=False)
class RelationalCentres(Centres, name="relational-centres"):
    """d²(x, j) = Σ_g shares[g, j] Σ_l mass[l, j] (2 - 2 k_g(x, columns[l])) + offsets[j]."""

    kernels: tuple[Precomputed, ...]
    n_objects: int
    columns: Array  # (n_support,): the objects that the centres are made of
    mass: Array  # (n_support, n_clusters); columns sum to 1
    shares: Array  # (n_kernels, n_clusters)
    offsets: Array  # (n_clusters,)

    @classmethod
    def from_mixture(cls, parts: Sequence[Centres], shares: Array) -> "RelationalCentres":
        components = [part for part in parts if isinstance(part, RelationalCentres)]
        kernels = tuple(part.kernels[0] for part in components)
        offsets = (shares * [part.offsets for part in components]).sum(axis=0)
        return replace(components[0], kernels=kernels, shares=shares, offsets=offsets)

    @property
    def n_clusters(self) -> int:
        return len(self.offsets)

    def sq_distances(self, rows: Array) -> Array:
        if rows.shape[1] != self.n_objects:
            raise InputError(
                f"Each row must hold its dissimilarities to the {self.n_objects:,} objects that were "
                f"clustered, but these have {rows.shape[1]:,} values."
            )
        return np.maximum(apply_by_tiles(self._mean_sq_distances, rows) + self.offsets, 0).astype(np.float32)

    def reduce_landmarks(
        self, data: Coreset, m: float, landmarks: int | None, n_rows: int, rng: np.random.Generator
    ) -> tuple[Centres, Notes]:
        if landmarks is None or landmarks >= len(self.columns):
            return self, Notes()
        columns, factors = priority_sample(self.mass.sum(axis=1) + 1e-30, landmarks, rng)
        mass = self.mass[columns] * factors[:, None] + 1e-300
        reduced = replace(self, columns=columns, mass=mass / mass.sum(axis=0))
        offsets = (
            self.offsets + self._cluster_variances(data.points) - reduced._cluster_variances(data.points)
        )
        return replace(reduced, offsets=offsets), Notes((Choice("landmarks", landmarks, "the cap"),))

    def _cluster_variances(self, matrix: Array) -> Array:
        """Return aᵀ D a / 2 for each centre a, given all the objects' dissimilarities."""
        means = apply_by_tiles(self._mean_sq_distances, matrix)[self.columns]
        return np.einsum("ij,ij->j", self.mass, means) / 2

    def _mean_sq_distances(self, rows: Array) -> Array:
        """Return each row's mean squared distance to the objects of each cluster."""
        to_support = rows[:, self.columns]
        mass = self.mass.astype(np.float64)
        terms = [
            kernel.sq_distances(to_support) @ mass * share
            for kernel, share in zip(self.kernels, self.shares, strict=True)
        ]
        return np.sum(terms, axis=0)


def _require_dissimilarities(matrix: Array) -> None:
    needs = "--kernel precomputed needs"
    if matrix.shape[0] != matrix.shape[1]:
        raise InputError(
            f"{needs} a square matrix of dissimilarities with no missing value and no weight of 0, "
            f"but the usable rows make a {matrix.shape[0]:,} × {matrix.shape[1]:,} matrix."
        )
    tolerance = _ROUNDING_TOLERANCE * float(matrix.max())
    if matrix.min() < -tolerance:
        raise InputError(f"{needs} dissimilarities, which are never negative, but one is {matrix.min():g}.")
    diagonal = np.diagonal(matrix)
    if diagonal.max() > tolerance:
        raise InputError(
            f"{needs} zeros on the diagonal, but row {diagonal.argmax()} has {diagonal.max():g} there. "
            "If these are similarities s, give sqrt(s_ii + s_jj - 2 s_ij) instead."
        )
    for i, row in enumerate(matrix):
        mismatch = np.abs(row - matrix[:, i])
        if mismatch.max() > tolerance:
            j = mismatch.argmax()
            raise InputError(
                f"{needs} a symmetric matrix, but entry ({i}, {j}) is {row[j]:g} and ({j}, {i}) is "
                f"{matrix[j, i]:g}. Average the matrix with its transpose."
            )
