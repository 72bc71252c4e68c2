"""Outlier scores: a row's distance from the data, as the share of the fitted rows that lie closer.

A model may give that distance itself. Otherwise it is measured to the nearest of a few `Cells`, or, for a
precomputed matrix, by `NearestOthers`.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from bigfkc.engine.plan import calibration_rows, tile_rows
from bigfkc.engine.scan import make_keyed_rng
from bigfkc.metrics.statistics import thin_sample
from bigfkc.model import Answer, Model
from bigfkc.neighbours.k_means import k_means
from bigfkc.numerics.centring import MAX_COORDINATE, Centring, as_float
from bigfkc.numerics.coreset import Coreset
from bigfkc.numerics.distances import sq_distances, sq_norms
from bigfkc.numerics.groups import group_means, renumber_groups
from bigfkc.numerics.lanes import (
    WIDTH,
    compiled,
    fma,
    in_place,
    lanewise_max,
    lanewise_min,
    load,
    new_tile,
    splat,
    store,
)
from bigfkc.numerics.products import Products
from bigfkc.numerics.seeding import nearest_seeds
from bigfkc.stages import Stages
from bigfkc.values import Array, Value

_N_KNOTS = 256  # A power of two. Half of the knots cover the last tenth of the rows.
_N_NEIGHBOURS = 5

_MAX_CELLS = 256
_MIN_ROWS_PER_CELL = 50
_CHEAP_CENTRE_VALUES = 256  # cells × features that cost a row very little
_MAX_CENTRE_VALUES = 2**15  # cells × features, since every row is compared with every cell
_MIN_CELL_WEIGHT = 0.1  # as a share of the mean cell's weight
_K_MEANS_ROUNDS = 2
_WIDE_FEATURES = 100  # A tile of rows this wide no longer fits the nearest cache.


@dataclass(frozen=True, eq=False)
class OutlierScale(Value, name="outlier-scale"):
    """The distribution of the fitted rows' distances from the data, which turns a distance into a score."""

    measure: "Cells | NearestOthers | None"  # None if the model gives each row's distance itself
    distances: Array  # (n_knots,), ascending
    shares: Array  # of the fitted rows that lie closer than each distance

    @classmethod
    def fit(cls, model: Model, rows: Coreset, seed: int, *, dissimilarities: bool = False) -> Self:
        """Calibrate on prepared rows that stand for the data. Means would lie closer than real rows do."""
        width = rows.points.shape[1]
        if not dissimilarities:
            rows = thin_sample(rows, calibration_rows(width))
        measure: Cells | NearestOthers | None
        if model.briefly(rows.points[:1]).distance_from_data is not None:
            measure = None
        elif dissimilarities:
            measure = NearestOthers()
        else:
            # Calibrate on other rows than make the cells, so that they lie as far from them as new rows do.
            rng = make_keyed_rng(seed, "outliers")
            cell_rows, rows = _split_in_halves(rows, rng)
            measure = Cells.fit(cell_rows, _choose_n_cells(len(cell_rows), width, model.n_clusters), rng)
        step = tile_rows(width, model.n_clusters)
        tiles = (rows.points[first : first + step] for first in range(0, len(rows), step))
        distances = [measure(tile) if measure else model.answer(tile).distance_from_data for tile in tiles]
        tail = np.geomspace(0.1, min(0.05, 0.5 / len(rows)), _N_KNOTS // 2)
        shares = np.r_[np.linspace(0, 0.9, _N_KNOTS // 2, endpoint=False), 1 - tail]
        knots = compute_weighted_quantiles(np.concatenate(distances), rows.weights, shares)  # type: ignore[arg-type]
        return cls(measure, knots, shares)

    def scores(self, points: Array, answer: Answer) -> Array:
        """Return a score from 0 to 1 for each point. `answer` is the model's for these points."""
        distances = self.measure(points) if self.measure else answer.distance_from_data
        scores = np.empty(len(points), np.float32)
        _interpolate_scores(np.asarray(distances, np.float64), self.distances, self.shares, scores)
        return scores


@dataclass(frozen=True, eq=False)
class Cells(Value, name="cells"):
    """A rough map of where the data lies, made by a short k-means. It is cheap to measure a row against."""

    frame: Centring
    centres: Array  # float32, in the frame

    @classmethod
    def fit(cls, data: Coreset, count: int, rng: np.random.Generator, min_points: int = 2) -> Self:
        """Fit at most `count` cells, each as heavy as `min_points` ordinary points."""
        count = min(count, max(16, _MAX_CENTRE_VALUES // data.points.shape[1]))
        data = thin_sample(data, max(2048, 25 * count))
        frame = Centring.fit(data.points)
        shares = data.weights / data.weights.sum()
        points = frame.transform_float64(data.points)
        cells = nearest_seeds(lambda seeds: sq_distances(points, points[seeds]), shares, count, rng)
        points32 = points.astype(np.float32)
        seeds = group_means(points32, shares, renumber_groups(cells))
        centres, cells = k_means(points32, shares, seeds, _K_MEANS_ROUNDS, Stages())
        # Drop light cells, or an outlier would be its own nearest centre.
        cell_shares = np.bincount(cells, shares)
        min_share = max(_MIN_CELL_WEIGHT / count, (min_points - 0.5) * np.median(shares))
        return cls(frame, centres[cell_shares >= min(min_share, cell_shares.max())])

    def __call__(self, points: Array) -> Array:
        """Return each point's squared distance to the nearest cell, in the frame."""
        if self.centres.shape[1] < _WIDE_FEATURES:
            return _measure_nearest(as_float(points), self.frame.origin, 1 / self.frame.unit, self.centres)
        products, sq_lengths = self._products(points)
        products += sq_norms(self.centres)
        return np.maximum(products.min(axis=1) + sq_lengths, 0)

    @cached_property
    def _products(self) -> Products:
        return Products(self.frame, -2 * self.centres)


@dataclass(frozen=True, eq=False)
class NearestOthers(Value, name="nearest-others"):
    """The mean of a row's few smallest dissimilarities, without its zero to itself."""

    def __call__(self, rows: Array) -> Array:
        count = min(_N_NEIGHBOURS, rows.shape[1])
        others = np.where(rows > 0, rows, rows.max(axis=1, keepdims=True))
        return np.sort(np.partition(others, count - 1, axis=1)[:, :count]).mean(axis=1, dtype=np.float64)


def compute_weighted_quantiles(values: Array, weights: Array, shares: Array) -> Array:
    """Return the values below which these shares of the weight lie."""
    order = np.argsort(values, kind="stable")
    weight_below = np.cumsum(weights[order]) - weights[order] / 2
    return np.interp(shares * weights.sum(), weight_below, values[order].astype(np.float64))


def _split_in_halves(data: Coreset, rng: np.random.Generator) -> tuple[Coreset, Coreset]:
    """Return two random halves. Of an odd number of points, one is in both."""
    order = rng.permutation(len(data))
    return data[order[: (len(data) + 1) // 2]], data[order[len(data) // 2 :]]


def _choose_n_cells(n_rows: int, width: int, n_clusters: int) -> int:
    """Return so few cells that they cost a row about what the linear kernel's centres do."""
    wanted = int(np.clip(max(2 * n_clusters, _CHEAP_CENTRE_VALUES // width), 16, _MAX_CELLS))
    supported = max(n_rows // _MIN_ROWS_PER_CELL, min(2 * n_clusters, n_rows // 4), 1)
    return min(wanted, supported)


@compiled
def _measure_nearest(rows: Array, origin: Array, factor: float, centres: Array) -> Array:
    """Return each row's squared distance to the nearest centre. Each row has a vector lane of its own."""
    n_features = rows.shape[1]
    last = len(centres) - 1
    d2 = np.empty(len(rows), np.float32)
    tile, out = new_tile(n_features), new_tile(1)
    for first in range(0, len(rows), WIDTH):
        n_lanes = min(WIDTH, len(rows) - first)
        for lane in range(n_lanes):
            for k in range(n_features):
                tile[k, lane] = (rows[np.uintp(first + lane), k] - origin[k]) * factor
        for k in range(n_features):
            store(tile, k, lanewise_min(lanewise_max(load(tile, k), -MAX_COORDINATE), MAX_COORDINATE))
        nearest = splat(3e38)
        for j in range(0, len(centres), 2):  # two centres at a time
            d2_a = d2_b = splat(0.0)
            other = np.uintp(min(j + 1, last))
            for k in range(n_features):
                gap_a, gap_b = load(tile, k) - centres[j, k], load(tile, k) - centres[other, k]
                d2_a, d2_b = fma(gap_a, gap_a, d2_a), fma(gap_b, gap_b, d2_b)
            nearest = lanewise_min(nearest, lanewise_min(d2_a, d2_b))
        store(out, 0, nearest)
        for lane in range(n_lanes):
            d2[np.uintp(first + lane)] = out[0, lane]
    return d2


@in_place
def _interpolate_scores(values: Array, knots: Array, shares: Array, scores: Array) -> None:
    """Fill `scores`. Past the last knot they go on rising towards 1, so that the farthest rows still rank."""
    span = knots[-1] - knots[_N_KNOTS // 4]
    for i in range(len(values)):
        value = values[i]
        lo = np.uintp(0)
        for bit in range(7, -1, -1):  # Find the last knot below the value, without a branch to mispredict.
            lo += np.uintp(knots[lo + np.uintp(1 << bit)] < value) << np.uintp(bit)
        if value <= knots[0]:
            scores[i] = 0
        elif value > knots[-1]:
            scores[i] = 1 - (1 - shares[-1]) * span / (span + (value - knots[-1]))
        else:
            hi = lo + np.uintp(1)
            scores[i] = shares[lo] + (shares[hi] - shares[lo]) * (value - knots[lo]) / (knots[hi] - knots[lo])
