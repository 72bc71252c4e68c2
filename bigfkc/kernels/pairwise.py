"""Kernels known only by their values: exact on a few points, through Nyström features on many."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from bigfkc.kernels.base import Centres, Kernel, KernelSettings, Space
from bigfkc.kernels.features import FeatureSpace
from bigfkc.neighbours.k_means import coreset_of
from bigfkc.notes import Choice, Notes
from bigfkc.numerics.coreset import Coreset
from bigfkc.numerics.distances import by_tiles, sq_norms
from bigfkc.numerics.memberships import memberships
from bigfkc.values import Array

MOST_EXACT_POINTS = 2000  # also the default cap on landmarks
NYSTROM_LANDMARKS = 512
_TILE_ROWS = 256
_RIDGE = 1e-6  # of the mean diagonal; keeps coefficients small enough for float32
# Fewer landmarks than the cap are tried for this many rows or more, and kept within these errors.
_WORTH_REDUCING = 200_000
_MEAN_ERROR, _WORST_ERROR = 1e-3, 0.02


class PairwiseKernel(Kernel):
    @abstractmethod
    def matrix(self, a: Array, b: Array) -> Array:
        """k(a_i, b_j) in float64."""

    def diagonal(self, rows: Array) -> Array | None:
        """k(x, x), or None where that is always 1."""
        return None

    @classmethod
    def summer(
        cls, kernels: Sequence["PairwiseKernel"], support: Array, coefficients: Array
    ) -> Callable[[Array], Array]:
        """The function rows -> Σ_g kernels[g](rows, support) @ coefficients[g]."""

        def tile_sums(rows: Array) -> Array:
            terms = [k.matrix(rows, support) @ c for k, c in zip(kernels, coefficients, strict=True)]
            return np.sum(terms, axis=0)

        return lambda rows: by_tiles(tile_sums, rows, _TILE_ROWS)

    @classmethod
    def memory(cls, n_points: int, n_features: int, request: KernelSettings) -> int:
        size = _nystrom_size(request)
        if n_points <= max(MOST_EXACT_POINTS, size):
            return n_points * (20 * n_points + 24 * n_features)
        return 4 * size * (n_points + 4096) + 8 * size * (4 * size + 6 * n_features)

    def space(self, data: Coreset, request: KernelSettings, rng: np.random.Generator) -> Space:
        return spaces([self], data, request, rng)[0]

    def matrices(self, kernels: Sequence["PairwiseKernel"], a: Array, b: Array) -> Iterator[Array]:
        """The matrices of several kernels of this type, which may share work. One is held at a time."""
        return (kernel.matrix(a, b) for kernel in kernels)


def spaces(
    kernels: Sequence[PairwiseKernel], data: Coreset, request: KernelSettings, rng: np.random.Generator
) -> list[Space]:
    """The points in the space of each kernel. The kernels are of one type, and share their landmarks."""
    points, size, matrices = data.points, _nystrom_size(request), kernels[0].matrices
    if len(points) <= max(MOST_EXACT_POINTS, size):
        grams = matrices(kernels, points, points)
        return [GramSpace.of(kernel, points, gram) for kernel, gram in zip(kernels, grams, strict=True)]
    landmarks = coreset_of(data, size, rng, rounds=2).points
    maps = [whitening(gram) for gram in matrices(kernels, landmarks, landmarks)]
    features = [np.empty((len(points), w.shape[1]), np.float32) for w in maps]
    for first in range(0, len(points), _TILE_ROWS):
        tile = slice(first, first + _TILE_ROWS)
        for z, values, w in zip(features, matrices(kernels, points[tile], landmarks), maps, strict=True):
            z[tile] = values @ w
    return [
        _nystrom_space(k, points, landmarks, w, z) for k, w, z in zip(kernels, maps, features, strict=True)
    ]


def space_memory(n_points: int, request: KernelSettings) -> int:
    """The bytes that each of `spaces` keeps."""
    size = _nystrom_size(request)
    return 4 * n_points**2 if n_points <= max(MOST_EXACT_POINTS, size) else 4 * size * (n_points + 2 * size)


def whitening(gram: Array) -> Array:
    """W with W Wᵀ ≈ gram⁻¹, so that k(x, landmarks) W are Nyström features. Flat directions are dropped."""
    values, vectors = np.linalg.eigh(gram)
    kept = values >= min(values[-1], 10 * _RIDGE * values.mean())
    return vectors[:, kept] / np.sqrt(values[kept])


def _nystrom_size(request: KernelSettings) -> int:
    return request.landmarks or max(NYSTROM_LANDMARKS, min(2 * request.n_clusters, MOST_EXACT_POINTS))


def _nystrom_space(kernel: PairwiseKernel, points: Array, landmarks: Array, w: Array, z: Array) -> Space:
    diagonal = kernel.diagonal(points)
    residuals = np.maximum((1 if diagonal is None else diagonal) - sq_norms(z), 0).astype(np.float32)
    return FeatureSpace(z, lambda c: Expansion.of(kernel, landmarks, w @ c.T, sq_norms(c)), residuals)


@dataclass(frozen=True, eq=False)
class GramSpace(Space):
    """The exact space, in which a centre is its column of masses a.

    It holds the squared distances D between the points, with d²(x_i, a) = (D a)_i - aᵀ D a / 2. Unlike
    kernel values, which are all near 1 within a tight cluster, these keep their digits in float32.
    """

    kernel: PairwiseKernel
    points: Array
    distances: Array
    diagonal: Array

    @classmethod
    def of(cls, kernel: PairwiseKernel, points: Array, gram: Array) -> "GramSpace":
        diagonal = np.diagonal(gram).copy()
        gram *= -2
        gram += diagonal
        gram += diagonal[:, None]
        return cls(kernel, points, np.maximum(gram, 0, out=gram).astype(np.float32), diagonal)

    def centres(self, mass: Array) -> Array:
        return mass.astype(np.float32, copy=False)

    def sq_distances(self, centres: Array) -> Array:
        d2 = self.distances @ centres
        d2 -= np.einsum("ij,ij->j", centres, d2) / 2
        return np.maximum(d2, 0, out=d2)

    def to_points(self, indices: Array) -> Array:
        return self.distances[indices].T

    def subset(self, indices: Array) -> Space:
        distances = self.distances[np.ix_(indices, indices)]
        return GramSpace(self.kernel, self.points[indices], distances, self.diagonal[indices])

    def extended(self, centres: Array) -> Centres:
        mass = centres / np.maximum(centres.sum(axis=0, dtype=np.float64), 1e-300)
        norms = self.diagonal @ mass - np.einsum("ij,ij->j", mass, self.distances @ centres) / 2
        return Expansion.of(self.kernel, self.points, mass, norms)


@dataclass(frozen=True, eq=False)
class Expansion(Centres, name="expansion"):
    """Centres as sums of kernel functions, of one width or several:

    d²(x, j) = Σ_g [shares[g, j] k_g(x, x) - 2 Σ_l k_g(x, support[l]) coefficients[g, l, j]] + offsets[j]
    """

    kernels: tuple[PairwiseKernel, ...]
    support: Array  # (n_support, n_features)
    coefficients: Array  # (n_kernels, n_support, n_clusters)
    shares: Array  # (n_kernels, n_clusters)
    offsets: Array  # (n_clusters,)

    @classmethod
    def of(cls, kernel: PairwiseKernel, support: Array, coefficients: Array, norms: Array) -> "Expansion":
        return cls((kernel,), support, coefficients[None], np.ones((1, len(norms))), norms.astype(np.float64))

    @classmethod
    def mixed(cls, parts: Sequence[Centres], shares: Array) -> "Expansion":
        """d²(x, j) = Σ_g shares[g, j] d²_g(x, j), for single-kernel expansions over the same support."""
        singles = [part for part in parts if isinstance(part, Expansion)]
        return cls(
            tuple(part.kernels[0] for part in singles),
            singles[0].support,
            np.concatenate([part.coefficients for part in singles]) * shares[:, None, :],
            shares,
            (shares * [part.offsets for part in singles]).sum(axis=0),
        )

    @property
    def n_clusters(self) -> int:
        return len(self.offsets)

    @cached_property
    def _cross_terms(self) -> Callable[[Array], Array]:
        return self.kernels[0].summer(self.kernels, self.support, -2 * self.coefficients)

    def sq_distances(self, rows: Array) -> Array:
        d2 = self._cross_terms(rows)
        own = self.offsets
        for kernel, share in zip(self.kernels, self.shares, strict=True):
            diagonal = kernel.diagonal(rows)
            own = own + (share if diagonal is None else diagonal[:, None] * share)
        d2 += own.astype(d2.dtype)
        return np.maximum(d2, 0, out=d2).astype(np.float32, copy=False)

    def features(self, rows: Array) -> Array:
        """Nyström features are a fixed linear map of these, so the map is applied to their means instead."""
        (kernel,) = self.kernels
        return kernel.matrix(rows, self.support)

    def moved_to(self, means: Array) -> Centres:
        (kernel,) = self.kernels
        coefficients = solve_gram(kernel.matrix(self.support, self.support), means.T)
        return self.of(kernel, self.support, coefficients, np.einsum("ij,ji->j", coefficients, means))

    def projected(self, landmarks: Array) -> "Expansion":
        """The nearest centres in the span of other landmarks. Their lengths are kept."""
        coefficients = []
        for kernel, old in zip(self.kernels, self.coefficients, strict=True):
            products = kernel.matrix(landmarks, self.support) @ old
            coefficients.append(solve_gram(kernel.matrix(landmarks, landmarks), products))
        return replace(self, support=landmarks, coefficients=np.stack(coefficients))

    def for_labelling(
        self, data: Coreset, m: float, landmarks: int | None, n_rows: int, rng: np.random.Generator
    ) -> tuple[Centres, Notes]:
        cap = landmarks or MOST_EXACT_POINTS
        if n_rows >= _WORTH_REDUCING:
            probe = data.points[:: 1 + len(data) // 4096]
            exact = memberships(self.sq_distances(probe), m)
            size = max(32, 2 * self.n_clusters)
            while size < min(cap, 0.75 * len(self.support)):
                fewer = self.projected(coreset_of(data, size, rng, rounds=3).points)
                error = np.abs(memberships(fewer.sq_distances(probe), m) - exact).max(axis=1)
                if error.mean() < _MEAN_ERROR and error.max() < _WORST_ERROR:
                    reason = f"enough to keep the sample's memberships within {error.max():.1g}"
                    return fewer, Notes((Choice("landmarks", len(fewer.support), reason),))
                size *= 2
        kept = (
            self if len(self.support) <= cap else self.projected(coreset_of(data, cap, rng, rounds=2).points)
        )
        reason = "the cap" if kept is not self else "all those that the centres were fitted on"
        return kept, Notes((Choice("landmarks", len(kept.support), reason),))


def solve_gram(gram: Array, products: Array) -> Array:
    """Coefficients over landmarks with this Gram matrix, of the vectors that have these inner products."""
    ridge = _RIDGE * np.diagonal(gram).mean()
    return np.linalg.solve(gram + ridge * np.eye(len(gram)), products)
