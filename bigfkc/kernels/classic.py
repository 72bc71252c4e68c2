"""The rbf, laplacian and polynomial kernels, with scikit-learn's parameters.

`GaussianSums` is the hot loop of the label pass for rbf models.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Self, cast

import numpy as np

from bigfkc.kernels.base import Kernel, KernelSettings
from bigfkc.kernels.features import Cosine, Linear
from bigfkc.kernels.pairwise import PairwiseKernel
from bigfkc.notes import Choice, Notes
from bigfkc.numerics.centring import Centring
from bigfkc.numerics.coreset import Coreset
from bigfkc.numerics.distances import (
    draw_distinct,
    find_distinct_rows,
    sq_differences,
    sq_distances,
    sq_norms,
    weighted_median,
)
from bigfkc.numerics.lanes import (
    MIN_EXPONENT,
    WIDTH,
    Lanes,
    compiled,
    copy_from_lanes,
    copy_into_lanes,
    exp2,
    fma,
    inlined,
    lanewise_min,
    load,
    new_tile,
    splat,
    store,
)
from bigfkc.values import Array

_WIDTH_POINTS = 400  # An automatic gamma is estimated from this many points.
_TILE_ROWS = 256
# Beyond these limits, BLAS's own blocking is faster than the fused loop.
_MAX_FUSED_FEATURES = 2**15 // WIDTH
_MAX_FUSED_CLUSTERS = 64
# The fused loop computes a group of a product's columns at once, each in its own registers.
_SUPPORT_GROUP = 6  # Six columns fill the registers of AVX2.
_CLUSTER_GROUP = 4  # This group is smaller because there are few clusters.
_STRIP_POINTS = 60  # The kernel values of this many support points stay in the first-level cache.


@dataclass(frozen=True, eq=False)
class Gaussian(PairwiseKernel, name="rbf"):
    """k(x, y) = exp(-gamma |x - y|²)."""

    frame: Centring
    gamma: float

    parameters = ("gamma",)

    @classmethod
    def fit(cls, data: Coreset, settings: KernelSettings, rng: np.random.Generator) -> tuple[Self, Notes]:
        frame = Centring.fit(data.points)
        if settings.gamma is not None:
            return cls(frame, settings.gamma), Notes()

        def sq_distances_between_rows(sample: Coreset) -> Array:
            """Add each point's scatter, so as to measure between the rows that the points stand for."""
            framed = frame(sample.points)
            scatter = sample.scatter / frame.unit**2
            d2 = sq_differences(framed, framed)
            return np.where(d2 > 0, d2 + scatter[:, None] + scatter, 0)

        gamma = 1 / (_median_distance(data, sq_distances_between_rows, rng) * frame.unit**2)
        return cls(frame, gamma), Notes((Choice("gamma", gamma, "1 / the median squared distance"),))

    @property
    def framed_gamma(self) -> float:
        """The gamma that applies to rows after `frame` has centred and scaled them."""
        return self.gamma * self.frame.unit**2

    def matrix(self, a: Array, b: Array) -> Array:
        return next(self.matrices([self], a, b))

    def matrices(self, kernels: Sequence[PairwiseKernel], a: Array, b: Array) -> Iterator[Array]:
        d2 = sq_distances(self.frame.transform_float64(a), self.frame.transform_float64(b))
        exponents = (d2 * -kernel.framed_gamma for kernel in cast(Sequence[Gaussian], kernels))
        return (np.exp(exponent, out=exponent) for exponent in exponents)

    @classmethod
    def make_sum_function(
        cls, kernels: Sequence[PairwiseKernel], support: Array, coefficients: Array
    ) -> Callable[[Array], Array]:
        gaussians = cast(Sequence[Gaussian], kernels)
        frame = gaussians[0].frame
        gammas = np.array([kernel.framed_gamma for kernel in gaussians])
        sums = GaussianSums(frame(support), gammas, coefficients)
        return lambda rows: sums(frame(rows))


@dataclass(frozen=True, eq=False)
class Laplacian(PairwiseKernel, name="laplacian"):
    """k(x, y) = exp(-gamma |x - y|₁)."""

    gamma: float

    parameters = ("gamma",)

    @classmethod
    def fit(cls, data: Coreset, settings: KernelSettings, rng: np.random.Generator) -> tuple[Self, Notes]:
        if settings.gamma is not None:
            return cls(settings.gamma), Notes()
        gamma = 1 / _median_distance(data, lambda sample: _manhattan(sample.points, sample.points), rng)
        return cls(gamma), Notes((Choice("gamma", gamma, "1 / the median Manhattan distance"),))

    def matrix(self, a: Array, b: Array) -> Array:
        return np.exp(-self.gamma * _manhattan(a, b))


@dataclass(frozen=True, eq=False)
class Polynomial(PairwiseKernel, name="polynomial"):
    """k(x, y) = (gamma x·y + coef0)^degree."""

    gamma: float
    degree: int
    coef0: float

    parameters = ("gamma", "degree", "coef0")

    @classmethod
    def fit(cls, data: Coreset, settings: KernelSettings, rng: np.random.Generator) -> tuple[Self, Notes]:
        if settings.gamma is not None:
            return cls(settings.gamma, settings.degree, settings.coef0), Notes()
        sq_lengths = np.einsum("ij,ij->i", data.points, data.points, dtype=np.float64) + data.scatter
        gamma = 1 / (float(np.average(sq_lengths, weights=data.weights)) or 1.0)
        choice = Choice("gamma", gamma, "1 / the mean squared length of a row")
        return cls(gamma, settings.degree, settings.coef0), Notes((choice,))

    def matrix(self, a: Array, b: Array) -> Array:
        return (self.gamma * (a.astype(np.float64) @ b.T) + self.coef0) ** self.degree

    def diagonal(self, rows: Array) -> Array:
        return (self.gamma * sq_norms(rows.astype(np.float64)) + self.coef0) ** self.degree


# These are the kernels that `--kernel` can name. The graph kernel is learned by a core of its own.
KERNELS: dict[str, type[Kernel]] = {
    "rbf": Gaussian,
    "linear": Linear,
    "cosine": Cosine,
    "polynomial": Polynomial,
    "laplacian": Laplacian,
}


def _median_distance(data: Coreset, distances: Callable[[Coreset], Array], rng: np.random.Generator) -> float:
    """Return the weighted median of the pairwise distances, without zeros, so duplicates cannot make it 0."""
    sample = data
    if len(data) > _WIDTH_POINTS:
        drawn = data[draw_distinct(data.weights, _WIDTH_POINTS, rng)]
        if len(find_distinct_rows(drawn.points)) == 1:
            drawn = data[find_distinct_rows(data.points)[:_WIDTH_POINTS]]
        sample = drawn.scale_weights(1 / drawn.weights)  # The draw has already applied the weights.
    pairwise = distances(sample)
    weights = sample.weights / sample.weights.max()
    nonzero = np.triu(pairwise > 0, 1)
    return weighted_median(pairwise[nonzero], np.outer(weights, weights)[nonzero]) if nonzero.any() else 1.0


def _manhattan(a: Array, b: Array) -> Array:
    from scipy.spatial.distance import cdist

    return cdist(a.astype(np.float64), b.astype(np.float64), "cityblock")


class GaussianSums:
    """Weighted sums of Gaussian kernel values for one model. Rows and support points are centred float32.

    sums[i, c] = Σ_g Σ_l exp(-gammas[g] |rows[i] - support[l]|²) coefficients[g, l, c]
    """

    def __init__(self, support: Array, gammas: Array, coefficients: Array) -> None:
        _, n_support, self.n_clusters = coefficients.shape
        # With rows extended to (x, |x|², 1), one product gives the first width's exponent, to base 2.
        support = support.astype(np.float64)
        factors = np.c_[2 * support, -np.ones(n_support), -sq_norms(support)]
        self._factors = (factors * (gammas[0] / math.log(2))).astype(np.float32)
        self._ratios = (gammas / gammas[0]).astype(np.float32)
        self._coefficients = coefficients.astype(np.float32)
        self._is_fused = support.shape[1] <= _MAX_FUSED_FEATURES and self.n_clusters <= _MAX_FUSED_CLUSTERS
        self._grouped_factors = _group_columns(self._factors.T, _SUPPORT_GROUP)
        padded = _pad_axis(self._coefficients, 1, _SUPPORT_GROUP)
        self._grouped_coefficients = np.stack([_group_columns(table, _CLUSTER_GROUP) for table in padded])

    def __call__(self, rows: Array) -> Array:
        return self.sum_fused(rows) if self._is_fused else self.sum_tiled(rows)

    def sum_fused(self, rows: Array) -> Array:
        """Compute the sums in one compiled loop."""
        return _fused_sums(
            rows, self._grouped_factors, self._ratios, self._grouped_coefficients, self.n_clusters
        )

    def sum_tiled(self, rows: Array) -> Array:
        """Compute the sums with BLAS. All tiles have one shape, so a row is rounded alike in any block."""
        sums = np.zeros((len(rows), self.n_clusters), np.float32)
        tile = np.ones((_TILE_ROWS, rows.shape[1] + 2), np.float32)
        exponents, values = np.empty((2, _TILE_ROWS, len(self._factors)), np.float32)
        floor = np.float32(MIN_EXPONENT)
        for first in range(0, len(rows), _TILE_ROWS):
            part = rows[first : first + _TILE_ROWS]
            tile[: len(part), :-2] = part
            tile[: len(part), -2] = sq_norms(part)
            np.matmul(tile, self._factors.T, out=exponents)
            for ratio, coefficients in zip(self._ratios, self._coefficients, strict=True):
                scaled = exponents if ratio == 1 else np.multiply(exponents, ratio, out=values)
                np.exp2(np.clip(scaled, floor, 0, out=values), out=values)
                sums[first : first + _TILE_ROWS] += (values @ coefficients)[: len(part)]
        return sums


def _pad_axis(array: Array, axis: int, multiple: int) -> Array:
    widths = [(0, 0)] * array.ndim
    widths[axis] = (0, -array.shape[axis] % multiple)
    return np.pad(array, widths)


def _group_columns(matrix: Array, group_size: int) -> Array:
    """Rearrange (depth, n_columns) as (n_groups, depth, group_size), the order that the products read."""
    grouped = _pad_axis(matrix, 1, group_size).reshape(len(matrix), -1, group_size)
    return np.ascontiguousarray(grouped.swapaxes(0, 1))


@inlined
def _six_products(tile: Array, matrix: Array) -> tuple[Lanes, ...]:
    a = b = c = d = e = f = splat(0.0)
    for k in range(len(matrix)):
        x = load(tile, k)
        a, b, c = fma(x, matrix[k, 0], a), fma(x, matrix[k, 1], b), fma(x, matrix[k, 2], c)
        d, e, f = fma(x, matrix[k, 3], d), fma(x, matrix[k, 4], e), fma(x, matrix[k, 5], f)
    return a, b, c, d, e, f


@inlined
def _four_products(tile: Array, matrix: Array, first: int, depth: int) -> tuple[Lanes, Lanes, Lanes, Lanes]:
    a = b = c = d = splat(0.0)
    for k in range(depth):
        x = load(tile, k)
        row = np.uintp(first + k)
        a, b = fma(x, matrix[row, 0], a), fma(x, matrix[row, 1], b)
        c, d = fma(x, matrix[row, 2], c), fma(x, matrix[row, 3], d)
    return a, b, c, d


@compiled
def _fused_sums(rows: Array, factors: Array, ratios: Array, coefficients: Array, n_clusters: int) -> Array:
    n_features = rows.shape[1]
    n_support = len(factors) * _SUPPORT_GROUP
    n_cluster_groups = coefficients.shape[1]
    sums = np.empty((len(rows), n_clusters), np.float32)
    tile = new_tile(n_features + 2)  # It holds WIDTH rows, each extended to (x, |x|², 1).
    totals = new_tile(n_cluster_groups * _CLUSTER_GROUP)
    exponents = new_tile(_STRIP_POINTS)
    values = new_tile(_STRIP_POINTS)
    store(tile, n_features + 1, splat(1.0))
    for first in range(0, len(rows), WIDTH):
        copy_into_lanes(rows, first, tile)
        sq_norm = splat(0.0)
        for k in range(n_features):
            sq_norm = fma(load(tile, k), load(tile, k), sq_norm)
        store(tile, n_features, sq_norm)
        totals[:] = 0
        for start in range(0, n_support, _STRIP_POINTS):
            length = min(_STRIP_POINTS, n_support - start)
            for offset in range(0, length, _SUPPORT_GROUP):
                support_products = _six_products(tile, factors[(start + offset) // _SUPPORT_GROUP])
                for j in range(_SUPPORT_GROUP):
                    store(exponents, offset + j, support_products[j])
            for width in range(len(ratios)):
                for offset in range(length):
                    store(values, offset, exp2(lanewise_min(load(exponents, offset), 0.0) * ratios[width]))
                for group in range(n_cluster_groups):
                    cluster_sums = _four_products(values, coefficients[width, group], start, length)
                    for j in range(_CLUSTER_GROUP):
                        cluster = group * _CLUSTER_GROUP + j
                        store(totals, cluster, load(totals, cluster) + cluster_sums[j])
        copy_from_lanes(totals, sums, first)
    return sums
