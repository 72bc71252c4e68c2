"""Rows as a fitted model sees them, and those that stand for the data it was fitted on."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from bigfkc.engine.drift.watch import compared_rows
from bigfkc.engine.edited import Edited, labels_in, likeliest_in
from bigfkc.engine.fitted import Fitted
from bigfkc.engine.plan import tile_rows
from bigfkc.metrics.shares import effective_count
from bigfkc.model import Model
from bigfkc.neighbours.exact import Neighbours
from bigfkc.numerics.centring import Centring
from bigfkc.numerics.coreset import Coreset
from bigfkc.numerics.distances import priority_sample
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
