"""Outlier scores: a row's distance from the data, as the share of the fitted rows that lie closer."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from bigfkc.engine.cells import Cells, halves, quantiles
from bigfkc.engine.plan import calibration_rows, tile_rows
from bigfkc.engine.scan import keyed_rng
from bigfkc.metrics.indices import thinned
from bigfkc.model import Answer, Model
from bigfkc.numerics.coreset import Coreset
from bigfkc.numerics.lanes import in_place
from bigfkc.values import Array, Value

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
