"""Rows as a fitted model sees them, and those that stand for the data it was fitted on.

MERGED engine.drift.watch: What the label pass keeps of new rows, so that they can be compared with the fitted ones afterwards.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from bigfkc.engine.edited import Edited, labels_in, likeliest_in
from bigfkc.engine.fitted import Fitted
from bigfkc.engine.plan import calibration_rows, point_bytes, tile_rows
from bigfkc.engine.preparation import Preparation
from bigfkc.engine.reading import Usable
from bigfkc.engine.sampling import Draw
from bigfkc.engine.scan import Scan
from bigfkc.metrics.comparisons import effective_count
from bigfkc.metrics.statistics import RowSample, highest_left_out
from bigfkc.model import Model
from bigfkc.neighbours.exact import Neighbours
from bigfkc.numerics.centring import Centring, as_float
from bigfkc.numerics.coreset import Coreset
from bigfkc.numerics.distances import priority_sample
from bigfkc.storage.source import Layout
from bigfkc.values import Array

_ROWS_PER_CLUSTER = 32  # that thinning leaves to a rare cluster


@dataclass(frozen=True, eq=False)
class Seen:
    rows: Coreset
    labels: Array
    scores: Array  # outlier scores; 1 under a model that has none, since it cannot vouch for any row

    @classmethod
    def by(cls, fitted: Fitted, rows: Coreset) -> Self:
        labels, scores = np.empty(len(rows), np.int32), np.ones(len(rows), np.float32)
        for span in tiles_of(rows.points, fitted.n_clusters):
            answer = fitted.model.briefly(rows.points[span])
            labels[span] = likeliest_in(answer)
            if fitted.outliers:
                scores[span] = fitted.outliers.scores(rows.points[span], answer)
        return cls(rows, labels, scores)

    @cached_property
    def count(self) -> float:
        return effective_count(self.rows.weights)

    def share(self, which: Array) -> float:
        return float(self.rows.weights[which].sum() / self.rows.weights.sum())

    def shares(self, which: Array, n_clusters: int) -> Array:
        """Of all the rows, that these hold in each cluster."""
        return np.bincount(self.labels, self.rows.weights * which, n_clusters) / self.rows.weights.sum()


def labels_of(model: Model, points: Array) -> Array:
    """-1 for a point in a dropped cluster."""
    labels, answers = np.empty(len(points), np.int32), isinstance(model, Edited) or model.is_sparse
    for span in tiles_of(points, model.n_clusters):
        tile = points[span]
        labels[span] = labels_in(model.briefly(tile)) if answers else model.memberships(tile).argmax(axis=1)
    return labels


def nearest_among(points: Array, queries: Array) -> Array:
    """For each query, the index of the nearest point."""
    frame = Centring.of(points)
    return Neighbours(frame(points))(frame(queries), 1)[0][:, 0]


def reference_rows(fitted: Fitted) -> tuple[Coreset, Array]:
    """Rows that stand for the fitted ones, and the cluster that each was first given. None is dropped."""
    if isinstance(fitted.model, Edited):
        return kept_by(fitted.model, reference_rows(fitted.unedited)[0])
    rows, size, rng = fitted.raw_rows, compared_rows(fitted.summary.points.shape[1]), np.random.default_rng(0)
    if fitted.first_labels is not None:
        return rows, fitted.first_labels
    if len(rows) > 2 * size:
        # Light rows were drawn for being rare, and get the chance of an ordinary one.
        importance = np.maximum(rows.weights, np.median(rows.weights))
        indices, factors = priority_sample(importance, 2 * size, rng)
        rows = rows[indices].reweighted(factors)
    return rows, labels_of(fitted.model, rows.points)


def kept_by(model: Model, rows: Coreset) -> tuple[Coreset, Array]:
    """The rows that are in no dropped cluster, and their labels."""
    labels = labels_of(model, rows.points)
    return (rows, labels) if labels.min(initial=0) >= 0 else (rows[labels >= 0], labels[labels >= 0])


def thinned_by_cluster(
    rows: Coreset, labels: Array, size: int, rng: np.random.Generator
) -> tuple[Coreset, Array]:
    """A sample by weight, in which even a rare or a fading cluster keeps some rows."""
    shares = np.bincount(labels, rows.weights) / rows.weights.sum()
    least = min(_ROWS_PER_CLUSTER / size, 0.25 / len(shares))
    indices, factors = priority_sample(rows.weights * np.maximum(1, least / shares[labels]), size, rng)
    return rows[indices].reweighted(factors), labels[indices]


def tiles_of(points: Array, n_clusters: int) -> list[slice]:
    step = tile_rows(points.shape[1], n_clusters)
    return [slice(first, first + step) for first in range(0, len(points), step)]


OUTLYING = 0.99  # an outlier score
_MOST_VALUES = 2**23
_SLACK, _LEAST_QUOTA = 8, 32  # a block may hold far more than its share of the usable rows


def compared_rows(width: int) -> int:
    """How many rows of each side are compared."""
    return max(256, min(calibration_rows(width), _MOST_VALUES // width))


@dataclass(frozen=True, eq=False)
class Watch:
    """A block's part of the sample goes into its marker, so it is held near the block's share."""

    preparation: Preparation
    size: int
    key: int
    n_rows: int  # inside any mask

    @classmethod
    def of(cls, fitted: Fitted, layout: Layout) -> Self:
        size, key = compared_rows(fitted.summary.points.shape[1]), Draw.key_for(fitted.plan.seed, "new rows")
        return cls(fitted.preparation, size, key, max(layout.n_inside, 1))

    def part_bytes(self, scan: Scan) -> int:
        """Of what one task returns."""
        return min(self.size, scan.span * self._quota(scan.blocks.rows)) * point_bytes(scan.source.layout)

    def _quota(self, n_rows: int) -> int:
        return min(self.size, _LEAST_QUOTA + math.ceil(_SLACK * self.size * n_rows / self.n_rows))

    def __call__(self, rows: Usable, scores: Array | None) -> RowSample | None:
        if not (n_weighty := np.count_nonzero(weights := rows.weights)):
            return None
        quota = self._quota(len(rows if rows.mask is None else rows.mask))
        priorities = Draw(self.size, self.key, None).priorities(rows)
        # Twice the quota is expected above this, which spares ranking the whole block.
        floor = float(weights.sum()) / (2 * quota) if n_weighty > 8 * quota else 0.0
        if len(high := np.flatnonzero(priorities > floor)) <= quota:
            high = np.flatnonzero(priorities)
        threshold = highest_left_out(priorities[high], quota)
        chosen = high[priorities[high] > threshold]
        return RowSample(
            self.size,
            as_float(self.preparation.of(rows[chosen])),
            weights[chosen],
            priorities[chosen],
            threshold,
            int(n_weighty),
            float(weights @ weights),
            0.0 if scores is None else float(weights[scores > OUTLYING].sum()),
        )
