"""The rbf, laplacian and polynomial kernels, with scikit-learn's parameters.

MERGED kernels.catalogue: The kernels that `--kernel` can name. The graph kernel is learned by a core of its own.

MERGED numerics.gaussian: Weighted sums of Gaussian kernel values: the hot loop of the label pass for rbf models.

sums[i, c] = Σ_g Σ_l exp(-gammas[g] |rows[i] - support[l]|²) coefficients[g, l, c]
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
    distinct,
    draw_distinct,
    sq_differences,
    sq_distances,
    sq_norms,
    weighted_median,
)
from bigfkc.numerics.lanes import (
    LEAST_EXPONENT,
    WIDTH,
    Lanes,
    compiled,
    exp2,
    fma,
    inlined,
    into_lanes,
    lesser,
    load,
    new_tile,
    out_of_lanes,
    splat,
    store,
)
from bigfkc.values import Array

_WIDTH_POINTS = 400


def median_distance(data: Coreset, distances: Callable[[Coreset], Array], rng: np.random.Generator) -> float:
    """The weighted median of the non-zero pairwise distances, so that duplicates cannot make it 0."""
    few = data
    if len(data) > _WIDTH_POINTS:
        drawn = data[draw_distinct(data.weights, _WIDTH_POINTS, rng)]
        if len(distinct(drawn.points)) == 1:
            drawn = data[distinct(data.points)[:_WIDTH_POINTS]]
        few = drawn.reweighted(1 / drawn.weights)  # the draw has applied the weights
    pairs, weights = distances(few), few.weights / few.weights.max()
    apart = np.triu(pairs > 0, 1)
    return weighted_median(pairs[apart], np.outer(weights, weights)[apart]) if apart.any() else 1.0


@dataclass(frozen=True, eq=False)
class Gaussian(PairwiseKernel, name="rbf"):
    """k(x, y) = exp(-gamma |x - y|²)."""

    frame: Centring
    gamma: float

    parameters = ("gamma",)

    @classmethod
    def fit(cls, data: Coreset, request: KernelSettings, rng: np.random.Generator) -> tuple[Self, Notes]:
        frame = Centring.of(data.points)
        if request.gamma is not None:
            return cls(frame, request.gamma), Notes()

        def between_rows(few: Coreset) -> Array:
            framed, scatter = frame(few.points), few.scatter / frame.unit**2
            d2 = sq_differences(framed, framed)
            return np.where(d2 > 0, d2 + scatter[:, None] + scatter, 0)

        gamma = 1 / (median_distance(data, between_rows, rng) * frame.unit**2)
        return cls(frame, gamma), Notes((Choice("gamma", gamma, "1 / the median squared distance"),))

    @property
    def framed_gamma(self) -> float:
        return self.gamma * self.frame.unit**2

    def matrix(self, a: Array, b: Array) -> Array:
        return next(self.matrices([self], a, b))

    def matrices(self, kernels: Sequence[PairwiseKernel], a: Array, b: Array) -> Iterator[Array]:
        d2 = sq_distances(self.frame.precisely(a), self.frame.precisely(b))
        exponents = (d2 * -kernel.framed_gamma for kernel in cast(Sequence[Gaussian], kernels))
        return (np.exp(exponent, out=exponent) for exponent in exponents)

    @classmethod
    def summer(
        cls, kernels: Sequence[PairwiseKernel], support: Array, coefficients: Array
    ) -> Callable[[Array], Array]:
        gaussians = cast(Sequence[Gaussian], kernels)
        frame = gaussians[0].frame
        sums = GaussianSums(frame(support), np.array([k.framed_gamma for k in gaussians]), coefficients)
        return lambda rows: sums(frame(rows))


@dataclass(frozen=True, eq=False)
class Laplacian(PairwiseKernel, name="laplacian"):
    """k(x, y) = exp(-gamma |x - y|₁)."""

    gamma: float

    parameters = ("gamma",)

    @classmethod
    def fit(cls, data: Coreset, request: KernelSettings, rng: np.random.Generator) -> tuple[Self, Notes]:
        if request.gamma is not None:
            return cls(request.gamma), Notes()
        gamma = 1 / median_distance(data, lambda few: _manhattan(few.points, few.points), rng)
        return cls(gamma), Notes((Choice("gamma", gamma, "1 / the median Manhattan distance"),))

    def matrix(self, a: Array, b: Array) -> Array:
        return np.exp(-self.gamma * _manhattan(a, b))


def _manhattan(a: Array, b: Array) -> Array:
    from scipy.spatial.distance import cdist

    return cdist(a.astype(np.float64), b.astype(np.float64), "cityblock")


@dataclass(frozen=True, eq=False)
class Polynomial(PairwiseKernel, name="polynomial"):
    """k(x, y) = (gamma x·y + coef0)^degree."""

    gamma: float
    degree: int
    coef0: float

    parameters = ("gamma", "degree", "coef0")

    @classmethod
    def fit(cls, data: Coreset, request: KernelSettings, rng: np.random.Generator) -> tuple[Self, Notes]:
        if request.gamma is not None:
            return cls(request.gamma, request.degree, request.coef0), Notes()
        lengths = np.einsum("ij,ij->i", data.points, data.points, dtype=np.float64) + data.scatter
        gamma = 1 / (float(np.average(lengths, weights=data.weights)) or 1.0)
        choice = Choice("gamma", gamma, "1 / the mean squared length of a row")
        return cls(gamma, request.degree, request.coef0), Notes((choice,))

    def matrix(self, a: Array, b: Array) -> Array:
        return (self.gamma * (a.astype(np.float64) @ b.T) + self.coef0) ** self.degree

    def diagonal(self, rows: Array) -> Array:
        return (self.gamma * sq_norms(rows.astype(np.float64)) + self.coef0) ** self.degree


KERNELS: dict[str, type[Kernel]] = {
    "rbf": Gaussian,
    "linear": Linear,
    "cosine": Cosine,
    "polynomial": Polynomial,
    "laplacian": Laplacian,
}


TILE_ROWS = 256
# Beyond these, BLAS's own blocking wins.
MOST_FUSED_FEATURES = 2**15 // WIDTH
MOST_FUSED_CLUSTERS = 64
# Columns of a product computed at once, each in its own registers. Six fill those of AVX2; clusters are few.
_SUPPORT_GROUP, _CLUSTER_GROUP = 6, 4
_STRIP = 60  # support points whose kernel values wait in the first-level cache


class GaussianSums:
    """The tables for one model. Rows and support points are float32, and centred."""

    def __init__(self, support: Array, gammas: Array, coefficients: Array) -> None:
        n_widths, n_support, self.n_clusters = coefficients.shape
        # With rows extended to (x, |x|², 1), one product gives the first width's exponent, to base 2.
        support = support.astype(np.float64)
        factors = np.c_[2 * support, -np.ones(n_support), -sq_norms(support)]
        self._factors = (factors * (gammas[0] / math.log(2))).astype(np.float32)
        self._ratios = (gammas / gammas[0]).astype(np.float32)
        self._coefficients = coefficients.astype(np.float32)
        self._fuses = support.shape[1] <= MOST_FUSED_FEATURES and self.n_clusters <= MOST_FUSED_CLUSTERS
        self._grouped_factors = _grouped(self._factors.T, _SUPPORT_GROUP)
        padded = _padded(self._coefficients, 1, _SUPPORT_GROUP)
        self._grouped_coefficients = np.stack([_grouped(padded[g], _CLUSTER_GROUP) for g in range(n_widths)])

    def __call__(self, rows: Array) -> Array:
        return self.fused(rows) if self._fuses else self.tiled(rows)

    def fused(self, rows: Array) -> Array:
        return _fused(rows, self._grouped_factors, self._ratios, self._grouped_coefficients, self.n_clusters)

    def tiled(self, rows: Array) -> Array:
        """The plain path, on BLAS. Every tile has the same shape, so BLAS rounds a row alike in any block."""
        sums = np.zeros((len(rows), self.n_clusters), np.float32)
        tile = np.ones((TILE_ROWS, rows.shape[1] + 2), np.float32)
        exponents, values = np.empty((2, TILE_ROWS, len(self._factors)), np.float32)
        floor = np.float32(LEAST_EXPONENT)
        for first in range(0, len(rows), TILE_ROWS):
            part = rows[first : first + TILE_ROWS]
            tile[: len(part), :-2], tile[: len(part), -2] = part, sq_norms(part)
            np.matmul(tile, self._factors.T, out=exponents)
            for ratio, coefficients in zip(self._ratios, self._coefficients, strict=True):
                scaled = exponents if ratio == 1 else np.multiply(exponents, ratio, out=values)
                np.exp2(np.clip(scaled, floor, 0, out=values), out=values)
                sums[first : first + TILE_ROWS] += (values @ coefficients)[: len(part)]
        return sums


def _padded(array: Array, axis: int, multiple: int) -> Array:
    widths = [(0, 0)] * array.ndim
    widths[axis] = (0, -array.shape[axis] % multiple)
    return np.pad(array, widths)


def _grouped(matrix: Array, group: int) -> Array:
    """(depth, columns) as (groups, depth, group), the order in which the products read it."""
    return np.ascontiguousarray(_padded(matrix, 1, group).reshape(len(matrix), -1, group).swapaxes(0, 1))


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
        x, row = load(tile, k), np.uintp(first + k)
        a, b = fma(x, matrix[row, 0], a), fma(x, matrix[row, 1], b)
        c, d = fma(x, matrix[row, 2], c), fma(x, matrix[row, 3], d)
    return a, b, c, d


@compiled
def _fused(rows: Array, factors: Array, ratios: Array, coefficients: Array, n_clusters: int) -> Array:
    n_features, n_support = rows.shape[1], len(factors) * _SUPPORT_GROUP
    cluster_groups = coefficients.shape[1]
    sums = np.empty((len(rows), n_clusters), np.float32)
    tile, totals = new_tile(n_features + 2), new_tile(cluster_groups * _CLUSTER_GROUP)
    exponents, values = new_tile(_STRIP), new_tile(_STRIP)
    store(tile, n_features + 1, splat(1.0))
    for first in range(0, len(rows), WIDTH):
        into_lanes(rows, first, tile)
        norm = splat(0.0)
        for k in range(n_features):
            norm = fma(load(tile, k), load(tile, k), norm)
        store(tile, n_features, norm)
        totals[:] = 0
        for start in range(0, n_support, _STRIP):
            length = min(_STRIP, n_support - start)
            for at in range(0, length, _SUPPORT_GROUP):
                six = _six_products(tile, factors[(start + at) // _SUPPORT_GROUP])
                for j in range(_SUPPORT_GROUP):
                    store(exponents, at + j, six[j])
            for width in range(len(ratios)):
                for at in range(length):
                    store(values, at, exp2(lesser(load(exponents, at), 0.0) * ratios[width]))
                for group in range(cluster_groups):
                    four = _four_products(values, coefficients[width, group], start, length)
                    for j in range(_CLUSTER_GROUP):
                        cluster = group * _CLUSTER_GROUP + j
                        store(totals, cluster, load(totals, cluster) + four[j])
        out_of_lanes(totals, sums, first)
    return sums
