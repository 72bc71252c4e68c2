"""The rbf, laplacian and polynomial kernels, with scikit-learn's parameters."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Self, cast

import numpy as np

from bigfkc.kernels.base import KernelSettings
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
from bigfkc.numerics.gaussian import GaussianSums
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
