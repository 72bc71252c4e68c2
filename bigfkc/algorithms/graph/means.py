"""A second opinion on a row: the posterior of round Gaussians at the clusters' means.

Landmarks only know what lies around them. The means also know which clusters a row lies between.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from bigfkc.algorithms.graph import tuning
from bigfkc.algorithms.graph.projection import Projection
from bigfkc.neighbours.lists import Lists, among_few
from bigfkc.numerics.centring import FARTHEST, as_float
from bigfkc.numerics.coreset import Coreset
from bigfkc.numerics.distances import sq_norms
from bigfkc.numerics.groups import group_means, indicator
from bigfkc.numerics.lanes import WIDTH, aligned_tile, fma, in_place, load, splat, total
from bigfkc.values import Array, Value

N_NEAR_MEANS = 5
_TILE_VALUES, _JUDGED_VALUES = 2**20, 2**22
_SIGNIFICANT = 4.0  # times the variance of a mean
_UNFIT = 0.01
_NEGLIGIBLE = 8.0  # a log ratio of likelihoods


@dataclass(frozen=True, eq=False)
class Means(Value, name="graph-means"):
    projection: Projection
    centres: Array  # (n_clusters, n_features) float32, in the projection's frame
    log_priors: Array  # (n_clusters,) float32
    variance: float  # of a cluster, along the line to the next
    fit: Array  # (n_clusters,) float32, from 0 to 1: how well the means describe each cluster

    @classmethod
    def of(
        cls, projection: Projection, rows: Array, origin: Array, data: Coreset, labels: Array, doubt: Array
    ) -> Self:
        """`data` is `rows[origin]`, projected. `doubt` is the share of a point's votes that go elsewhere.

        The means do not fit a cluster, such as a ring, that they mistake far more often than it is in doubt.
        """
        mass, step = np.bincount(labels, data.weights), max(1, _TILE_VALUES // rows.shape[1])
        shares = indicator(labels, data.weights / mass[labels])
        tiles = (slice(first, first + step) for first in range(0, len(data), step))
        centres: Any = sum(shares[tile].T @ projection.framed(rows[origin[tile]]) for tile in tiles)
        means = cls(
            projection, centres, np.log(mass).astype(np.float32), np.inf, np.ones(len(mass), np.float32)
        )

        few = slice(None, None, 1 + len(data) * max(rows.shape[1], 128) // _JUDGED_VALUES)
        rows, data, labels = rows[origin[few]], data[few], labels[few]
        near, d2 = means.near(rows, data.points)
        mistaken = np.take_along_axis(near, d2.argmin(axis=1)[:, None], axis=1)[:, 0] != labels
        rivals = np.where(near == labels[:, None], np.inf, d2).argmin(axis=1)
        towards = centres[near[np.arange(len(near)), rivals]] - centres[labels]
        along = np.einsum("ij,ij->i", projection.framed(rows) - centres[labels], towards).astype(np.float64)
        variance = np.average(along**2 / (sq_norms(towards) + 1e-30), weights=data.weights)
        variance *= 1 if projection.axes is None else tuning.HEAVY_TAILS
        doubts, errors = (
            np.bincount(labels, data.weights * each, len(mass))
            for each in (tuning.ALLOWED_MISTAKES * doubt[few] + 1e-3, mistaken)
        )
        fit = ((doubts / (np.maximum(doubts, errors) + 1e-300)) ** 2).astype(np.float32)
        return replace(means, variance=float(variance) + 1e-30, fit=fit * (fit >= _UNFIT))

    def near(self, rows: Array, points: Array) -> tuple[Array, Array]:
        """Each row's nearest few clusters, and its squared distances to their means, less any constant.

        `points` are the rows, projected. They find the candidates, and whole rows settle a close call.
        """
        if not self.fit.any():  # they have no say, so any cluster will do
            return np.zeros((len(rows), 1), np.int32), np.zeros((len(rows), 1), np.float32)
        near, d2 = self._search(points, min(N_NEAR_MEANS, len(self.centres)))
        if self.projection.axes is not None:
            frame, tile = self.projection.frame, aligned_tile(len(self._in_lanes) // len(self.centres))
            margin, rows = 2 * self.variance * _NEGLIGIBLE, as_float(self.projection.counted(rows))
            _in_full(rows, frame.origin, 1 / frame.unit, self._in_lanes, margin, tile, tile.ravel(), near, d2)
        return near, d2

    def with_one_more(self, projection: Projection, rows: Array) -> Self:
        """A cluster of these rows, whose shape is unknown."""
        return replace(
            self,
            projection=projection,
            centres=np.r_[self.centres, projection.framed(rows).mean(axis=0, keepdims=True)],
            log_priors=np.r_[self.log_priors, self.log_priors.min()].astype(np.float32),
            fit=np.pad(self.fit, (0, 1)),
        )

    def following(self, rows: Coreset, labels: Array) -> Self:
        """Each mean moves to that of its cluster's rows, as far as the gap is more than their noise."""
        present, own = np.unique(labels, return_inverse=True)
        points = self.projection.framed(rows.points)
        shares = rows.weights / np.bincount(own, rows.weights)[own]
        means = group_means(points, shares, own)
        concentration, gaps = np.bincount(own, shares**2), means - self.centres[present]
        noise = np.bincount(own, shares * sq_norms(points - means[own])) * concentration
        moved = np.maximum(1 - _SIGNIFICANT * noise / (sq_norms(gaps) + 1e-30), 0) * (concentration < 0.2)
        centres = self.centres.copy()
        centres[present] += moved[:, None] * gaps
        return replace(self, centres=centres)

    @cached_property
    def _search(self) -> Lists:
        return among_few(
            self.centres if self.projection.axes is None else self.centres @ self.projection.axes
        )

    @cached_property
    def _in_lanes(self) -> Array:
        padded = np.pad(self.centres, ((0, 0), (0, -self.centres.shape[1] % WIDTH)))
        table = aligned_tile(padded.size // WIDTH)
        table[:] = padded.reshape(-1, WIDTH)
        return table


@in_place
def _in_full(
    rows: Array,
    origin: Array,
    factor: float,
    table: Array,
    margin: float,
    tile: Array,
    own: Array,
    near: Array,
    d2: Array,
) -> None:
    """Candidates within `margin` of the nearest are measured again. `own` is `tile` as one row."""
    own[:] = 0
    for i in range(len(rows) if d2.shape[1] > 1 else 0):
        limit = d2[i, 0] + margin
        if d2[i, 1] > limit:
            continue
        for j in range(rows.shape[1]):
            value = np.float32((rows[i, j] - origin[j]) * factor)
            own[j] = min(max(value, np.float32(-FARTHEST)), np.float32(FARTHEST))
        for rank in range(d2.shape[1]):
            if d2[i, rank] > limit:
                d2[i, rank] = 1e37
                continue
            squares = splat(0.0)
            for j in range(len(tile)):
                offset = load(tile, j) - load(table, near[i, rank] * len(tile) + j)
                squares = fma(offset, offset, squares)
            d2[i, rank] = total(squares)
