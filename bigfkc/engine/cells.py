"""A rough map of where the data lies, which costs little to measure a row against."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from bigfkc.metrics.indices import thinned
from bigfkc.neighbours.k_means import k_means
from bigfkc.numerics.centring import FARTHEST, Centring, as_float
from bigfkc.numerics.coreset import Coreset
from bigfkc.numerics.distances import sq_distances, sq_norms
from bigfkc.numerics.groups import group_means, without_gaps
from bigfkc.numerics.lanes import WIDTH, compiled, fma, greater, lesser, load, new_tile, splat, store
from bigfkc.numerics.products import Products
from bigfkc.numerics.seeding import nearest_seeds
from bigfkc.stages import Stages
from bigfkc.values import Array, Value

_MOST_VALUES = 2**15  # in all the centres, since every row meets each of them
_LIGHTEST = 0.1  # of the mean cell's weight
_ROUNDS = 2
_WIDE = 100  # features; so many in a tile of rows no longer fit the nearest cache


@dataclass(frozen=True, eq=False)
class Cells(Value, name="cells"):
    """The means of a short k-means. Light cells are left out, so stray rows do not vouch for themselves."""

    frame: Centring
    centres: Array  # float32, in the frame

    @classmethod
    def of(cls, data: Coreset, count: int, rng: np.random.Generator, fewest: int = 2) -> Self:
        """At most `count` cells, each as heavy as `fewest` ordinary points."""
        count = min(count, max(16, _MOST_VALUES // data.points.shape[1]))
        data = thinned(data, max(2048, 25 * count))
        frame, shares = Centring.of(data.points), data.weights / data.weights.sum()
        points = frame.precisely(data.points)
        cell_of = nearest_seeds(lambda seeds: sq_distances(points, points[seeds]), shares, count, rng)
        framed = points.astype(np.float32)
        seeds = group_means(framed, shares, without_gaps(cell_of))
        centres, cell_of = k_means(framed, shares, seeds, _ROUNDS, Stages())
        totals = np.bincount(cell_of, shares)
        least = min(max(_LIGHTEST / count, (fewest - 0.5) * np.median(shares)), totals.max())
        return cls(frame, centres[totals >= least])

    def __call__(self, points: Array) -> Array:
        """Each point's squared distance to the nearest cell, in the frame."""
        if self.centres.shape[1] < _WIDE:
            return _to_nearest(as_float(points), self.frame.origin, 1 / self.frame.unit, self.centres)
        products, lengths = self._products(points)
        products += sq_norms(self.centres)
        return np.maximum(products.min(axis=1) + lengths, 0)

    @cached_property
    def _products(self) -> Products:
        return Products(self.frame, -2 * self.centres)


def halves(data: Coreset, rng: np.random.Generator) -> tuple[Coreset, Coreset]:
    """One to make cells from, and one that lies as far from them as new rows do."""
    order = rng.permutation(len(data))
    return data[order[: -(-len(data) // 2)]], data[order[len(data) // 2 :]]


def quantiles(values: Array, weights: Array, shares: Array) -> Array:
    order = np.argsort(values, kind="stable")
    below = np.cumsum(weights[order]) - weights[order] / 2
    return np.interp(shares * weights.sum(), below, values[order].astype(np.float64))


@compiled
def _to_nearest(rows: Array, origin: Array, factor: float, centres: Array) -> Array:
    n_features, last = rows.shape[1], len(centres) - 1
    d2, tile, out = np.empty(len(rows), np.float32), new_tile(n_features), new_tile(1)
    for first in range(0, len(rows), WIDTH):
        lanes = min(WIDTH, len(rows) - first)
        for lane in range(lanes):
            for k in range(n_features):
                tile[k, lane] = (rows[np.uintp(first + lane), k] - origin[k]) * factor
        for k in range(n_features):
            store(tile, k, lesser(greater(load(tile, k), -FARTHEST), FARTHEST))
        least = splat(3e38)
        for j in range(0, len(centres), 2):
            a = b = splat(0.0)
            other = np.uintp(min(j + 1, last))
            for k in range(n_features):
                p, q = load(tile, k) - centres[j, k], load(tile, k) - centres[other, k]
                a, b = fma(p, p, a), fma(q, q, b)
            least = lesser(least, lesser(a, b))
        store(out, 0, least)
        for lane in range(lanes):
            d2[np.uintp(first + lane)] = out[0, lane]
    return d2
