"""Sums over labelled rows, from which the validity indices and the clusters' statistics follow.

MERGED metrics.row_sample: A bounded sample of labelled rows, which merges in any grouping.

MERGED metrics.indices: Validity indices that need the weighted sample as well as the statistics.
"""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from bigfkc.model import Model
from bigfkc.numerics.centring import Centring, as_float
from bigfkc.numerics.coreset import Coreset
from bigfkc.numerics.distances import priority_sample, sq_distances
from bigfkc.numerics.lanes import (
    WIDTH,
    aligned_tile,
    exp2,
    fma,
    greater,
    in_place,
    into_lanes,
    lesser,
    load,
    log2,
    splat,
    store,
)
from bigfkc.numerics.memberships import masses
from bigfkc.values import Array, Value


@dataclass(frozen=True, eq=False)
class RowSample(Value, name="row-sample"):
    """Every row whose priority is above `threshold`, in row order, and counts over all the rows."""

    size: int  # the most rows that it keeps
    points: Array
    weights: Array
    priorities: Array
    threshold: float
    n_rows: int  # that have a weight
    sq_weight: float  # Σ w²
    outlying_weight: float

    def merge(self, other: Self) -> Self:
        priorities = np.r_[self.priorities, other.priorities]
        threshold = max(self.threshold, other.threshold, highest_left_out(priorities, self.size))
        own, others = self.priorities > threshold, other.priorities > threshold
        same = own.all() and not others.any()  # as it mostly is, late in a long pass
        return type(self)(
            self.size,
            self.points if same else np.r_[self.points[own], other.points[others]],
            np.r_[self.weights[own], other.weights[others]],
            priorities[priorities > threshold],
            threshold,
            self.n_rows + other.n_rows,
            self.sq_weight + other.sq_weight,
            self.outlying_weight + other.outlying_weight,
        )

    @property
    def rows(self) -> Coreset:
        """Weighted so that their sums are unbiased."""
        return Coreset.of_rows(self.points, np.maximum(self.weights, self.threshold))


def highest_left_out(priorities: Array, count: int) -> float:
    """When the `count` highest are kept; 0 if all are."""
    return float(np.partition(priorities, -count - 1)[-count - 1]) if len(priorities) > count else 0.0


TYPICAL_ROWS = 5
MOST_MEANS = 2**21  # clusters × features; beyond this the feature means are not gathered
HISTOGRAM_BINS = 20


@dataclass(frozen=True, eq=False)
class Statistics(Value, name="tally"):
    """Merges in any grouping. Counts are integers, and other sums float64."""

    skipped: int
    sums: Array  # Σ w u², -Σ w u ln u, Σ w u^m d²
    sizes: Array  # (n_clusters,): rows
    weights: Array  # (n_clusters,): their weight
    fuzzy_sizes: Array  # (n_clusters,): Σ w u
    feature_sums: Array  # (n_clusters, n_features or 0): Σ w x in the input's units
    histogram: Array  # (HISTOGRAM_BINS,): rows by their largest membership
    typical_keys: Array  # (n_clusters, TYPICAL_ROWS, 2): -u and d², ascending
    typical_rows: Array  # (n_clusters, TYPICAL_ROWS): -1 where a cluster has fewer rows
    sample: RowSample | None = None  # of rows that are new to the model

    @classmethod
    def empty(cls, n_clusters: int, n_features: int, skipped: int = 0) -> Self:
        return cls(
            skipped,
            np.zeros(3),
            np.zeros(n_clusters, np.int64),
            np.zeros(n_clusters),
            np.zeros(n_clusters),
            np.zeros((n_clusters, n_features if n_clusters * n_features <= MOST_MEANS else 0)),
            np.zeros(HISTOGRAM_BINS, np.int64),
            np.full((n_clusters, TYPICAL_ROWS, 2), np.inf),
            np.full((n_clusters, TYPICAL_ROWS), -1, np.int64),
        )

    def add(
        self,
        values: Any,
        numbers: Array,
        weights: Array,
        d2: Array,
        u: Array,
        m: float,
        listed: Array | None = None,
    ) -> Array:
        """Count these rows, whose numbers exceed those counted so far, and return their labels.

        `listed` is as in `Answer`.
        """
        scale = 1.0
        if d2.dtype != np.float32:  # distances in the user's units may be beyond float32
            scale = float(d2.max(initial=0)) or 1.0
            d2 = (d2 / scale).astype(np.float32)
        d2, u = np.ascontiguousarray(d2), np.ascontiguousarray(u, np.float32)
        labels, top, per_row = _per_row(d2, u, m)
        columns = labels
        if listed is None:
            heaviest = weights.max() or 1.0
            self.fuzzy_sizes[:] += heaviest * ((weights / heaviest).astype(np.float32) @ u).astype(np.float64)
        else:
            labels = np.take_along_axis(listed, labels[:, None], axis=1)[:, 0]
            per_row += (len(self.sizes) - u.shape[1]) * _per_row(d2[:, -1:].copy(), u[:, -1:].copy(), m)[2]
            _sum_listed(listed, u, weights, self.fuzzy_sizes)
        self.sums[:] += (per_row @ weights) * (1, -np.log(2), scale)
        _count(labels, top, weights, self.sizes, self.weights, self.histogram)
        _keep_typical(labels, columns, top, d2, scale, numbers, self.typical_keys, self.typical_rows)
        if self.feature_sums.size and isinstance(values, np.ndarray):
            _sum_features(labels, as_float(values), weights, self.feature_sums)
        elif self.feature_sums.size:
            owner = np.repeat(np.arange(len(labels)), np.diff(values.indptr))
            np.add.at(self.feature_sums, (labels[owner], values.indices), weights[owner] * values.data)
        return labels

    def merge(self, other: "Statistics") -> "Statistics":
        keys = np.concatenate([self.typical_keys, other.typical_keys], axis=1)
        rows = np.concatenate([self.typical_rows, other.typical_rows], axis=1)
        best = np.lexsort((rows, keys[..., 1], keys[..., 0]))[:, :TYPICAL_ROWS]
        own, others = self.sample, other.sample
        added = ("skipped", "sums", "sizes", "weights", "fuzzy_sizes", "feature_sums", "histogram")
        return replace(
            self,
            sample=own.merge(others) if own and others else own or others,
            typical_keys=np.take_along_axis(keys, best[..., None], axis=1),
            typical_rows=np.take_along_axis(rows, best, axis=1),
            **{name: getattr(self, name) + getattr(other, name) for name in added},
        )

    @property
    def objective(self) -> float:
        return float(self.sums[2])

    @property
    def partition_coefficient(self) -> float:
        return float(self.sums[0] / self.weights.sum())

    @property
    def partition_entropy(self) -> float:
        return max(0.0, float(self.sums[1] / self.weights.sum()))

    @property
    def feature_means(self) -> Array:
        """NaN for an empty cluster."""
        with np.errstate(invalid="ignore"):
            return self.feature_sums / self.weights[:, None]


def _per_row(d2: Array, u: Array, m: float) -> tuple[Array, Array, Array]:
    """Each row's label, its largest membership, and its Σ u², Σ u log₂ u and Σ u^m d²."""
    n, n_clusters = u.shape
    labels, top, per_row = np.empty(n, np.int32), np.empty(n, np.float32), np.empty((3, n))
    _fill_per_row(d2, u, float(m), *map(aligned_tile, (n_clusters, n_clusters, 5)), labels, top, per_row)
    return labels, top, per_row


@in_place
def _fill_per_row(
    d2: Array,
    u: Array,
    m: float,
    distances: Array,
    shares: Array,
    out: Array,
    labels: Array,
    top: Array,
    per_row: Array,
) -> None:
    n, n_clusters = u.shape
    for first in range(0, n, WIDTH):
        into_lanes(d2, first, distances)
        into_lanes(u, first, shares)
        squares = entropy = objective = largest = splat(0.0)
        for j in range(n_clusters):
            share = load(shares, j)
            logarithm = log2(greater(share, 1e-37))
            squares, entropy = fma(share, share, squares), fma(share, logarithm, entropy)
            objective = fma(exp2(logarithm * m), load(distances, j), objective)
            largest = greater(largest, share)
        label = splat(n_clusters - 1)
        for j in range(n_clusters):  # the first j whose share is the largest: any shortfall outweighs j
            label = lesser(label, fma(largest - load(shares, j), 1e30, j))
        store(out, 0, squares)
        store(out, 1, entropy)
        store(out, 2, objective)
        store(out, 3, largest)
        store(out, 4, label)
        for lane in range(min(WIDTH, n - first)):
            i = np.uintp(first + lane)
            per_row[0, i], per_row[1, i], per_row[2, i] = out[0, lane], out[1, lane], out[2, lane]
            top[i], labels[i] = out[3, lane], out[4, lane]


@in_place
def _count(labels: Array, top: Array, weights: Array, sizes: Array, totals: Array, histogram: Array) -> None:
    for i in range(len(labels)):
        sizes[np.uintp(labels[i])] += 1
        totals[np.uintp(labels[i])] += weights[i]
        histogram[min(np.uintp(top[i] * HISTOGRAM_BINS), np.uintp(HISTOGRAM_BINS - 1))] += 1


@in_place
def _sum_listed(listed: Array, u: Array, weights: Array, sums: Array) -> None:
    everywhere = 0.0
    for i in range(len(listed)):
        everywhere += weights[i] * u[i, -1]
        for j in range(listed.shape[1]):
            sums[np.uintp(listed[i, j])] += weights[i] * (u[i, j] - u[i, -1])
    for j in range(len(sums)):
        sums[j] += everywhere


@in_place
def _sum_features(labels: Array, values: Array, weights: Array, sums: Array) -> None:
    for i in range(len(labels)):
        label, weight = np.uintp(labels[i]), weights[i]
        for j in range(values.shape[1]):
            sums[label, j] += weight * values[i, j]


@in_place
def _keep_typical(
    labels: Array,
    columns: Array,
    top: Array,
    d2: Array,
    scale: float,
    numbers: Array,
    keys: Array,
    rows: Array,
) -> None:
    """Rows rank by membership and then, since many may have a membership of 1, by distance."""
    for i in range(len(labels)):
        c, at = np.uintp(labels[i]), TYPICAL_ROWS
        first, second = -np.float64(top[i]), d2[i, np.uintp(columns[i])] * scale
        while at and (
            first < keys[c, at - 1, 0] or (first == keys[c, at - 1, 0] and second < keys[c, at - 1, 1])
        ):
            at -= 1
            if at + 1 < TYPICAL_ROWS:
                keys[c, at + 1, 0], keys[c, at + 1, 1] = keys[c, at, 0], keys[c, at, 1]
                rows[c, at + 1] = rows[c, at]
            keys[c, at, 0], keys[c, at, 1], rows[c, at] = first, second, numbers[i]


SILHOUETTE_POINTS = 2000


def validity_indices(model: Model, sample: Coreset, statistics: Statistics) -> dict[str, float | None]:
    """None stands for an index that these clusters leave undefined. `sample` holds the fitted points."""
    k, coefficient = model.n_clusters, statistics.partition_coefficient
    few = thinned(statistics.sample.rows if statistics.sample else sample, SILHOUETTE_POINTS)
    # Distances that were learned from the clusters themselves cannot judge them.
    circular = model.tree is not None
    gap = 0 if circular else centre_gaps(model, sample)[~np.eye(k, dtype=bool)].min(initial=np.inf)
    return {
        "objective": None if circular and not model.is_sparse else statistics.objective,
        "partition_coefficient": coefficient,
        "normalised_partition_coefficient": (k * coefficient - 1) / (k - 1) if k > 1 else None,
        "partition_entropy": statistics.partition_entropy,
        "xie_beni": float(statistics.objective / (statistics.weights.sum() * gap))
        if 0 < gap < np.inf
        else None,
        "fuzzy_silhouette": None
        if k > SILHOUETTE_POINTS // 2  # most of the points would be alone in their clusters
        else fuzzy_silhouette(few.points, few.weights, model.memberships(few.points)),
    }


def thinned(sample: Coreset, size: int) -> Coreset:
    indices, factors = priority_sample(sample.weights, size, np.random.default_rng(0))
    return sample[indices].reweighted(factors)


def centre_gaps(model: Model, sample: Coreset) -> Array:
    """Squared distances between the centres, from nothing but the model's distances to the sample.

    If centre i is the mean of the points under masses a_i, then Σ_h a_ih d²(h, j) - Σ_h a_ih d²(h, i) is its
    squared distance from centre j, in any inner-product space.
    """
    few = thinned(sample, max(SILHOUETTE_POINTS, 2**20 // max(model.n_clusters, sample.points.shape[1])))
    d2, u = model.evaluate(few.points)
    mean_d2 = masses(u.astype(np.float64), few.weights, model.m).T @ d2
    gaps = mean_d2 - np.diagonal(mean_d2)[:, None]
    return np.maximum((gaps + gaps.T) / 2, 0)


def fuzzy_silhouette(points: Array, weights: Array, u: Array) -> float | None:
    """The mean Euclidean silhouette, each point weighted by its first membership minus its second."""
    clusters, labels = np.unique(u.argmax(axis=1), return_inverse=True)
    if len(clusters) < 2:
        return None
    framed, everyone = Centring.of(points).precisely(points), np.arange(len(points))
    members = np.zeros((len(points), len(clusters)))
    members[everyone, labels] = weights
    tiles = np.array_split(framed, 1 + len(framed) // 256)
    totals = np.concatenate([np.sqrt(sq_distances(tile, framed)) @ members for tile in tiles])
    sizes = members.sum(axis=0)
    alone = np.bincount(labels)[labels] == 1
    within = totals[everyone, labels] / np.where(alone, 1, sizes[labels] - weights)
    totals[everyone, labels] = np.inf
    nearest = (totals / sizes).min(axis=1)
    silhouettes = np.where(alone, 0, (nearest - within) / np.maximum(np.maximum(nearest, within), 1e-300))
    two = np.partition(u, -2, axis=1)
    lead = weights * (two[:, -1] - two[:, -2])
    return float(lead @ silhouettes / lead.sum()) if lead.any() else None
