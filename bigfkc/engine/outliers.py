"""Outlier scores: a row's distance from the data, as the share of the fitted rows that lie closer.

MERGED engine.cells: A rough map of where the data lies, which costs little to measure a row against.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from bigfkc.engine.plan import calibration_rows, tile_rows
from bigfkc.engine.scan import keyed_rng
from bigfkc.metrics.statistics import thinned
from bigfkc.model import Answer, Model
from bigfkc.neighbours.k_means import k_means
from bigfkc.numerics.centring import FARTHEST, Centring, as_float
from bigfkc.numerics.coreset import Coreset
from bigfkc.numerics.distances import sq_distances, sq_norms
from bigfkc.numerics.groups import group_means, without_gaps
from bigfkc.numerics.lanes import (
    WIDTH,
    compiled,
    fma,
    greater,
    in_place,
    lesser,
    load,
    new_tile,
    splat,
    store,
)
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


_KNOTS = 256  # a power of two; half of them cover the last tenth of the rows
_CHEAP_VALUES, _MOST_CELLS, _ROWS_PER_CELL = 256, 256, 50
_NEIGHBOURS = 5


@dataclass(frozen=True, eq=False)
class NearestOthers(Value, name="nearest-others"):
    """For rows of dissimilarities: the mean of the few least, a row's zero to itself left out."""

    def __call__(self, rows: Array) -> Array:
        count = min(_NEIGHBOURS, rows.shape[1])
        others = np.where(rows > 0, rows, rows.max(axis=1, keepdims=True))
        return np.sort(np.partition(others, count - 1, axis=1)[:, :count]).mean(axis=1, dtype=np.float64)


@dataclass(frozen=True, eq=False)
class OutlierScale(Value, name="outlier-scale"):
    measure: Cells | NearestOthers | None  # None: the model gives each row's distance itself
    distances: Array  # rising
    shares: Array  # of the fitted rows that lie closer than each

    @classmethod
    def of(cls, model: Model, rows: Coreset, seed: int, *, dissimilarities: bool = False) -> Self:
        """`rows` are prepared rows that stand for the data. Means would lie closer than real rows do."""
        width, measure = rows.points.shape[1], NearestOthers() if dissimilarities else None
        rows = rows if dissimilarities else thinned(rows, calibration_rows(width))
        if model.briefly(rows.points[:1]).distance_from_data is not None:
            measure = None
        elif measure is None:
            rng = keyed_rng(seed, "outliers")
            mapped, rows = halves(rows, rng)
            measure = Cells.of(mapped, _n_cells(len(mapped), width, model.n_clusters), rng)  # type: ignore[assignment]
        step = tile_rows(width, model.n_clusters)
        tiles = (rows.points[first : first + step] for first in range(0, len(rows), step))
        found = [measure(tile) if measure else model.answer(tile).distance_from_data for tile in tiles]
        tail = np.geomspace(0.1, min(0.05, 0.5 / len(rows)), _KNOTS // 2)
        shares = np.r_[np.linspace(0, 0.9, _KNOTS // 2, endpoint=False), 1 - tail]
        return cls(measure, quantiles(np.concatenate(found), rows.weights, shares), shares)  # type: ignore[arg-type]

    def scores(self, points: Array, answer: Answer) -> Array:
        distances = self.measure(points) if self.measure else answer.distance_from_data
        scores = np.empty(len(points), np.float32)
        _interpolate(np.asarray(distances, np.float64), self.distances, self.shares, scores)
        return scores


def _n_cells(n_rows: int, width: int, n_clusters: int) -> int:
    """So few that they cost a row about what the linear kernel's centres do."""
    wanted = int(np.clip(max(2 * n_clusters, _CHEAP_VALUES // width), 16, _MOST_CELLS))
    return min(wanted, max(n_rows // _ROWS_PER_CELL, min(2 * n_clusters, n_rows // 4), 1))


@in_place
def _interpolate(values: Array, knots: Array, shares: Array, scores: Array) -> None:
    """Past the last knot, scores go on rising towards 1, so that the farthest rows still rank."""
    span = knots[-1] - knots[_KNOTS // 4]
    for i in range(len(values)):
        value, at = values[i], np.uintp(0)
        for bit in range(7, -1, -1):  # the last knot below the value, without a branch to mispredict
            at += np.uintp(knots[at + np.uintp(1 << bit)] < value) << np.uintp(bit)
        if value <= knots[0]:
            scores[i] = 0
        elif value > knots[-1]:
            scores[i] = 1 - (1 - shares[-1]) * span / (span + (value - knots[-1]))
        else:
            up = at + np.uintp(1)
            scores[i] = shares[at] + (shares[up] - shares[at]) * (value - knots[at]) / (knots[up] - knots[at])
