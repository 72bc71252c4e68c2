"""The two samples that drift compares: rows that stand for the fitted data, and a sample of the new rows."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from bigfkc.engine.edited import Edited, extract_labels, find_likeliest_clusters
from bigfkc.engine.fitted import Fitted
from bigfkc.engine.plan import calibration_rows, point_bytes, tile_rows
from bigfkc.engine.preparation import Preparation
from bigfkc.engine.reading import UsableRows
from bigfkc.engine.sampling import Draw
from bigfkc.engine.scan import Scan
from bigfkc.metrics.comparisons import count_effective_rows
from bigfkc.metrics.statistics import RowSample, find_threshold
from bigfkc.model import Model
from bigfkc.neighbours.exact import Neighbours
from bigfkc.numerics.centring import Centring, as_float
from bigfkc.numerics.coreset import Coreset
from bigfkc.numerics.distances import priority_sample
from bigfkc.storage.source import Layout
from bigfkc.values import Array

OUTLIER_THRESHOLD = 0.99  # A row with a higher outlier score counts as an outlier.
_MIN_ROWS_PER_CLUSTER = 32  # Thinning leaves about this many rows to a rare cluster.
_MAX_COMPARED_VALUES = 2**23
# A block may hold far more than its share of the usable rows, so its quota in the sample is generous.
_QUOTA_FACTOR = 8
_MIN_QUOTA = 32


@dataclass(frozen=True, eq=False)
class ScoredRows:
    """Prepared rows, with the labels and the outlier scores that a fitted model gives them."""

    rows: Coreset
    labels: Array
    scores: Array  # All are 1 if the model has no outlier scores, since no row is then known to be ordinary.

    @classmethod
    def from_fitted(cls, fitted: Fitted, rows: Coreset) -> Self:
        labels = np.empty(len(rows), np.int32)
        scores = np.ones(len(rows), np.float32)
        for span in make_tile_slices(rows.points, fitted.n_clusters):
            answer = fitted.model.briefly(rows.points[span])
            labels[span] = find_likeliest_clusters(answer)
            if fitted.outliers:
                scores[span] = fitted.outliers.scores(rows.points[span], answer)
        return cls(rows, labels, scores)

    @cached_property
    def effective_size(self) -> float:
        return count_effective_rows(self.rows.weights)

    def measure_share(self, mask: Array) -> float:
        """Return the share of the total weight that the masked rows hold."""
        return float(self.rows.weights[mask].sum() / self.rows.weights.sum())

    def measure_cluster_shares(self, mask: Array, n_clusters: int) -> Array:
        """Return the share of the total weight that the masked rows hold in each cluster."""
        return np.bincount(self.labels, self.rows.weights * mask, n_clusters) / self.rows.weights.sum()


@dataclass(frozen=True, eq=False)
class DriftSampler:
    """Samples new rows during the label pass, so that they can be compared with the fitted ones afterwards.

    A block's part of the sample is stored in its marker, so a quota keeps it near the block's share.
    """

    preparation: Preparation
    size: int
    key: int
    n_rows: int  # inside any mask

    @classmethod
    def from_fitted(cls, fitted: Fitted, layout: Layout) -> Self:
        size = count_compared_rows(fitted.summary.points.shape[1])
        key = Draw.make_key(fitted.plan.seed, "new rows")
        return cls(fitted.preparation, size, key, max(layout.n_inside, 1))

    def __call__(self, rows: UsableRows, scores: Array | None) -> RowSample | None:
        """Return the sample of one block, or None if none of its rows has any weight."""
        weights = rows.weights
        n_weighted = np.count_nonzero(weights)
        if not n_weighted:
            return None
        quota = self._compute_quota(len(rows if rows.mask is None else rows.mask))
        priorities = Draw(self.size, self.key, None).compute_priorities(rows)
        # Twice the quota is expected above this floor, which spares ranking the whole block.
        floor = float(weights.sum()) / (2 * quota) if n_weighted > 8 * quota else 0.0
        candidates = np.flatnonzero(priorities > floor)
        if len(candidates) <= quota:
            candidates = np.flatnonzero(priorities)
        threshold = find_threshold(priorities[candidates], quota)
        chosen = candidates[priorities[candidates] > threshold]
        return RowSample(
            size=self.size,
            points=as_float(self.preparation.transform_rows(rows[chosen])),
            weights=weights[chosen],
            priorities=priorities[chosen],
            threshold=threshold,
            n_rows=int(n_weighted),
            sq_weight=float(weights @ weights),
            outlying_weight=0.0 if scores is None else float(weights[scores > OUTLIER_THRESHOLD].sum()),
        )

    def part_bytes(self, scan: Scan) -> int:
        """Return the size of the sample that one task sends back."""
        n_rows = min(self.size, scan.task_blocks * self._compute_quota(scan.blocks.rows))
        return n_rows * point_bytes(scan.source.layout)

    def _compute_quota(self, block_rows: int) -> int:
        return min(self.size, _MIN_QUOTA + math.ceil(_QUOTA_FACTOR * self.size * block_rows / self.n_rows))


def count_compared_rows(width: int) -> int:
    """Return how many rows of each side are compared, for points of this width."""
    return max(256, min(calibration_rows(width), _MAX_COMPARED_VALUES // width))


def select_reference_rows(fitted: Fitted) -> tuple[Coreset, Array]:
    """Return rows that stand for the fitted data, and the cluster that each was first given.

    The rows of dropped clusters are left out.
    """
    if isinstance(fitted.model, Edited):
        return select_undropped_rows(fitted.model, select_reference_rows(fitted.unedited)[0])
    rows = fitted.raw_rows
    if fitted.first_labels is not None:
        return rows, fitted.first_labels
    max_rows = 2 * count_compared_rows(fitted.summary.points.shape[1])
    if len(rows) > max_rows:
        # Light rows were drawn because they are rare, so they get the same chance as an ordinary row.
        importance = np.maximum(rows.weights, np.median(rows.weights))
        indices, factors = priority_sample(importance, max_rows, np.random.default_rng(0))
        rows = rows[indices].scale_weights(factors)
    return rows, predict_labels(fitted.model, rows.points)


def select_undropped_rows(model: Model, rows: Coreset) -> tuple[Coreset, Array]:
    """Return the rows that are not in a dropped cluster, and their labels."""
    labels = predict_labels(model, rows.points)
    is_kept = labels >= 0
    return (rows, labels) if is_kept.all() else (rows[is_kept], labels[is_kept])


def thin_by_cluster(
    rows: Coreset, labels: Array, size: int, rng: np.random.Generator
) -> tuple[Coreset, Array]:
    """Return a sample by weight and its labels. Even a rare or a fading cluster keeps some rows."""
    shares = np.bincount(labels, rows.weights) / rows.weights.sum()
    min_share = min(_MIN_ROWS_PER_CLUSTER / size, 0.25 / len(shares))
    indices, factors = priority_sample(rows.weights * np.maximum(1, min_share / shares[labels]), size, rng)
    return rows[indices].scale_weights(factors), labels[indices]


def predict_labels(model: Model, points: Array) -> Array:
    """Return each point's cluster, or -1 if that cluster was dropped."""
    labels = np.empty(len(points), np.int32)
    needs_answer = isinstance(model, Edited) or model.is_sparse
    for span in make_tile_slices(points, model.n_clusters):
        if needs_answer:
            labels[span] = extract_labels(model.briefly(points[span]))
        else:
            labels[span] = model.memberships(points[span]).argmax(axis=1)
    return labels


def find_nearest_points(points: Array, queries: Array) -> Array:
    """Return the index of the nearest point to each query."""
    frame = Centring.fit(points)
    indices, _ = Neighbours(frame(points))(frame(queries), 1)
    return indices[:, 0]


def make_tile_slices(points: Array, n_clusters: int) -> list[slice]:
    """Return slices that cut the points into tiles, each small enough to label in one call."""
    step = tile_rows(points.shape[1], n_clusters)
    return [slice(first, first + step) for first in range(0, len(points), step)]
