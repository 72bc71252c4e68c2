"""Kernels known only by their values. They are exact on few points, and use Nyström features on many."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from bigfkc.kernels.base import Centres, Kernel, KernelSettings, Space
from bigfkc.kernels.features import FeatureSpace
from bigfkc.neighbours.k_means import build_coreset
from bigfkc.notes import Choice, Notes
from bigfkc.numerics.coreset import Coreset
from bigfkc.numerics.distances import apply_by_tiles, sq_norms
from bigfkc.numerics.memberships import memberships
from bigfkc.values import Array

_MAX_EXACT_POINTS = 2000  # This is also the default cap on landmarks.
_NYSTROM_LANDMARKS = 512
_TILE_ROWS = 256
_RIDGE = 1e-6  # This share of the mean diagonal keeps coefficients small enough for float32.

# To label this many rows or more, fewer landmarks than the cap are tried. They are kept if the memberships
# of a probe of the points stay within both errors.
_MIN_ROWS_TO_REDUCE = 200_000
_MAX_MEAN_ERROR = 1e-3
_MAX_ERROR = 0.02
_PROBE_POINTS = 4096
_MIN_REDUCED_LANDMARKS = 32


class PairwiseKernel(Kernel):
    @abstractmethod
    def matrix(self, a: Array, b: Array) -> Array:
        """Return k(a_i, b_j) in float64."""

    def matrices(self, kernels: Sequence["PairwiseKernel"], a: Array, b: Array) -> Iterator[Array]:
        """Yield the matrices of several kernels of this type, one at a time. A subclass may share work."""
        return (kernel.matrix(a, b) for kernel in kernels)

    def diagonal(self, rows: Array) -> Array | None:
        """Return k(x, x) for each row, or None if it is always 1."""
        return None

    @classmethod
    def make_sum_function(
        cls, kernels: Sequence["PairwiseKernel"], support: Array, coefficients: Array
    ) -> Callable[[Array], Array]:
        """Return the function rows -> Σ_g kernels[g](rows, support) @ coefficients[g]."""

        def sum_tile(rows: Array) -> Array:
            terms = [k.matrix(rows, support) @ c for k, c in zip(kernels, coefficients, strict=True)]
            return np.sum(terms, axis=0)

        return lambda rows: apply_by_tiles(sum_tile, rows, _TILE_ROWS)

    @classmethod
    def memory(cls, n_points: int, n_features: int, settings: KernelSettings) -> int:
        if _is_exact(n_points, settings):
            matrices = 20 * n_points**2
            point_copies = 24 * n_points * n_features
            return matrices + point_copies
        n_landmarks = _count_landmarks(settings)
        features_and_tiles = 4 * n_landmarks * (n_points + 4096)
        eigendecomposition = 32 * n_landmarks**2
        landmark_copies = 48 * n_landmarks * n_features
        return features_and_tiles + eigendecomposition + landmark_copies

    def build_space(self, data: Coreset, settings: KernelSettings, rng: np.random.Generator) -> Space:
        return build_spaces([self], data, settings, rng)[0]


def build_spaces(
    kernels: Sequence[PairwiseKernel], data: Coreset, settings: KernelSettings, rng: np.random.Generator
) -> list[Space]:
    """Place the points in each kernel's space. The kernels are of one type, and share their landmarks."""
    points = data.points
    matrices = kernels[0].matrices
    if _is_exact(len(points), settings):
        grams = zip(kernels, matrices(kernels, points, points), strict=True)
        return [GramSpace.from_gram(kernel, points, gram) for kernel, gram in grams]
    landmarks = build_coreset(data, _count_landmarks(settings), rng, rounds=2).points
    whitenings = [_whitening_matrix(gram) for gram in matrices(kernels, landmarks, landmarks)]
    all_features = [np.empty((len(points), whitening.shape[1]), np.float32) for whitening in whitenings]
    for first in range(0, len(points), _TILE_ROWS):
        tile = slice(first, first + _TILE_ROWS)
        tile_values = matrices(kernels, points[tile], landmarks)
        for features, values, whitening in zip(all_features, tile_values, whitenings, strict=True):
            features[tile] = values @ whitening
    return [
        _build_nystrom_space(kernel, points, landmarks, whitening, features)
        for kernel, whitening, features in zip(kernels, whitenings, all_features, strict=True)
    ]


def space_memory(n_points: int, settings: KernelSettings) -> int:
    """Return the bytes that each space from `build_spaces` keeps."""
    if _is_exact(n_points, settings):
        return 4 * n_points**2
    n_landmarks = _count_landmarks(settings)
    features = 4 * n_points * n_landmarks
    whitening = 8 * n_landmarks**2
    return features + whitening


@dataclass(frozen=True, eq=False)
class GramSpace(Space):
    """The exact space, in which a centre is its column of masses a.

    It holds the squared distances D between the points, with d²(x_i, a) = (D a)_i - aᵀ D a / 2. Unlike
    kernel values, which are all near 1 within a tight cluster, these keep their precision in float32.
    """

    kernel: PairwiseKernel
    points: Array
    distances: Array
    diagonal: Array

    @classmethod
    def from_gram(cls, kernel: PairwiseKernel, points: Array, gram: Array) -> "GramSpace":
        """Build the space from the points' Gram matrix, which is overwritten."""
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

    def sq_distances_to(self, indices: Array) -> Array:
        return self.distances[indices].T

    def subset(self, indices: Array) -> Space:
        distances = self.distances[np.ix_(indices, indices)]
        return GramSpace(self.kernel, self.points[indices], distances, self.diagonal[indices])

    def extend_centres(self, centres: Array) -> Centres:
        mass = centres / np.maximum(centres.sum(axis=0, dtype=np.float64), 1e-300)
        sq_lengths = self.diagonal @ mass - np.einsum("ij,ij->j", mass, self.distances @ centres) / 2
        return Expansion.from_kernel(self.kernel, self.points, mass, sq_lengths)


@dataclass(frozen=True, eq=False)
class Expansion(Centres, name="expansion"):
    """Centres that are sums of kernel functions, of one width or several.

    d²(x, j) = Σ_g [shares[g, j] k_g(x, x) - 2 Σ_l k_g(x, support[l]) coefficients[g, l, j]] + offsets[j]
    """

    kernels: tuple[PairwiseKernel, ...]
    support: Array  # (n_support, n_features)
    coefficients: Array  # (n_kernels, n_support, n_clusters)
    shares: Array  # (n_kernels, n_clusters)
    offsets: Array  # (n_clusters,)

    @classmethod
    def from_kernel(
        cls, kernel: PairwiseKernel, support: Array, coefficients: Array, sq_lengths: Array
    ) -> "Expansion":
        """Build centres under one kernel. `reproducible_sq_norms` are their squared lengths in its space."""
        shares = np.ones((1, len(sq_lengths)))
        return cls((kernel,), support, coefficients[None], shares, sq_lengths.astype(np.float64))

    @classmethod
    def from_mixture(cls, parts: Sequence[Centres], shares: Array) -> "Expansion":
        """Mix single-kernel expansions over the same support: d²(x, j) = Σ_g shares[g, j] d²_g(x, j)."""
        expansions = [part for part in parts if isinstance(part, Expansion)]
        kernels = tuple(part.kernels[0] for part in expansions)
        coefficients = np.concatenate([part.coefficients for part in expansions]) * shares[:, None, :]
        offsets = (shares * [part.offsets for part in expansions]).sum(axis=0)
        return cls(kernels, expansions[0].support, coefficients, shares, offsets)

    @property
    def n_clusters(self) -> int:
        return len(self.offsets)

    @cached_property
    def _cross_terms(self) -> Callable[[Array], Array]:
        return self.kernels[0].make_sum_function(self.kernels, self.support, -2 * self.coefficients)

    def sq_distances(self, rows: Array) -> Array:
        d2 = self._cross_terms(rows)
        other_terms = self.offsets
        for kernel, share in zip(self.kernels, self.shares, strict=True):
            diagonal = kernel.diagonal(rows)
            other_terms = other_terms + (share if diagonal is None else diagonal[:, None] * share)
        d2 += other_terms.astype(d2.dtype)
        return np.maximum(d2, 0, out=d2).astype(np.float32, copy=False)

    def features(self, rows: Array) -> Array:
        """Return kernel values. Their map to Nyström features is linear, so `move_to` maps their means."""
        (kernel,) = self.kernels
        return kernel.matrix(rows, self.support)

    def move_to(self, means: Array) -> Centres:
        (kernel,) = self.kernels
        coefficients = _solve_gram(kernel.matrix(self.support, self.support), means.T)
        sq_lengths = np.einsum("ij,ji->j", coefficients, means)
        return Expansion.from_kernel(kernel, self.support, coefficients, sq_lengths)

    def reduce_landmarks(
        self, data: Coreset, m: float, landmarks: int | None, n_rows: int, rng: np.random.Generator
    ) -> tuple[Centres, Notes]:
        cap = landmarks or _MAX_EXACT_POINTS
        if n_rows >= _MIN_ROWS_TO_REDUCE:
            probe = data.points[:: 1 + len(data) // _PROBE_POINTS]
            exact = memberships(self.sq_distances(probe), m)
            size = max(_MIN_REDUCED_LANDMARKS, 2 * self.n_clusters)
            while size < min(cap, 0.75 * len(self.support)):
                reduced = self._project_onto(build_coreset(data, size, rng, rounds=3).points)
                error = np.abs(memberships(reduced.sq_distances(probe), m) - exact).max(axis=1)
                if error.mean() < _MAX_MEAN_ERROR and error.max() < _MAX_ERROR:
                    reason = f"enough to keep the sample's memberships within {error.max():.1g}"
                    return reduced, Notes((Choice("landmarks", len(reduced.support), reason),))
                size *= 2
        if len(self.support) <= cap:
            reason = "all those that the centres were fitted on"
            return self, Notes((Choice("landmarks", len(self.support), reason),))
        capped = self._project_onto(build_coreset(data, cap, rng, rounds=2).points)
        return capped, Notes((Choice("landmarks", len(capped.support), "the cap"),))

    def _project_onto(self, landmarks: Array) -> "Expansion":
        """Return the nearest centres in the span of other landmarks. They keep their present lengths."""
        projected = []
        for kernel, coefficients in zip(self.kernels, self.coefficients, strict=True):
            products = kernel.matrix(landmarks, self.support) @ coefficients
            projected.append(_solve_gram(kernel.matrix(landmarks, landmarks), products))
        return replace(self, support=landmarks, coefficients=np.stack(projected))


def _count_landmarks(settings: KernelSettings) -> int:
    return settings.landmarks or max(_NYSTROM_LANDMARKS, min(2 * settings.n_clusters, _MAX_EXACT_POINTS))


def _is_exact(n_points: int, settings: KernelSettings) -> bool:
    return n_points <= max(_MAX_EXACT_POINTS, _count_landmarks(settings))


def _whitening_matrix(gram: Array) -> Array:
    """Return W with W Wᵀ ≈ gram⁻¹, less flat directions, so that k(x, landmarks) W are Nyström features."""
    values, vectors = np.linalg.eigh(gram)
    kept = values >= min(values[-1], 10 * _RIDGE * values.mean())
    return vectors[:, kept] / np.sqrt(values[kept])


def _build_nystrom_space(
    kernel: PairwiseKernel, points: Array, landmarks: Array, whitening: Array, features: Array
) -> Space:
    def make_centres(centres: Array) -> Centres:
        return Expansion.from_kernel(kernel, landmarks, whitening @ centres.T, sq_norms(centres))

    diagonal = kernel.diagonal(points)
    sq_lengths = 1 if diagonal is None else diagonal
    residuals = np.maximum(sq_lengths - sq_norms(features), 0).astype(np.float32)
    return FeatureSpace(features, make_centres, residuals)


def _solve_gram(gram: Array, products: Array) -> Array:
    """Return the coefficients over the landmarks of the vectors that have these inner products with them."""
    ridge = _RIDGE * np.diagonal(gram).mean()
    return np.linalg.solve(gram + ridge * np.eye(len(gram)), products)
