"""Mergeable sums over labelled rows, a bounded sample of them, and the validity indices that follow."""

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
    copy_into_lanes,
    exp2,
    fma,
    in_place,
    lanewise_max,
    lanewise_min,
    load,
    log2,
    splat,
    store,
)
from bigfkc.numerics.memberships import compute_masses
from bigfkc.values import Array, Value

MAX_FEATURE_MEANS = 2**21  # The feature means are not gathered if clusters × features exceeds this.
HISTOGRAM_BINS = 20
_N_TYPICAL_ROWS = 5
_SILHOUETTE_POINTS = 2000


@dataclass(frozen=True, eq=False)
class RowSample(Value, name="row-sample"):
    """A priority sample that merges in any grouping, with some totals over all the rows.

    It holds every row whose priority is above `threshold`, in row order.
    """

    size: int  # the most rows that it keeps
    points: Array
    weights: Array
    priorities: Array
    threshold: float
    n_rows: int  # of all the rows, those that have any weight
    sq_weight: float  # Σ w² over all the rows
    outlying_weight: float  # the weight of all the outliers

    def merge(self, other: Self) -> Self:
        priorities = np.r_[self.priorities, other.priorities]
        threshold = max(self.threshold, other.threshold, find_threshold(priorities, self.size))
        stays, enters = self.priorities > threshold, other.priorities > threshold
        is_unchanged = stays.all() and not enters.any()  # This is usual late in a long pass.
        return type(self)(
            self.size,
            self.points if is_unchanged else np.r_[self.points[stays], other.points[enters]],
            np.r_[self.weights[stays], other.weights[enters]],
            priorities[priorities > threshold],
            threshold,
            self.n_rows + other.n_rows,
            self.sq_weight + other.sq_weight,
            self.outlying_weight + other.outlying_weight,
        )

    @property
    def rows(self) -> Coreset:
        """The sampled rows, weighted so that their sums are unbiased."""
        return Coreset.from_rows(self.points, np.maximum(self.weights, self.threshold))


@dataclass(frozen=True, eq=False)
class Statistics(Value, name="tally"):
    """Sums over labelled rows, which merge in any grouping. Counts are integers, and other sums float64."""

    skipped: int
    sums: Array  # Σ w u², -Σ w u ln u, Σ w u^m d²
    sizes: Array  # (n_clusters,): the number of rows
    weights: Array  # (n_clusters,): their weight
    fuzzy_sizes: Array  # (n_clusters,): Σ w u
    feature_sums: Array  # (n_clusters, n_features or 0): Σ w x in the input's units
    histogram: Array  # (HISTOGRAM_BINS,): the rows, counted by their largest membership
    typical_keys: Array  # (n_clusters, _N_TYPICAL_ROWS, 2): -u and d² of the most typical rows, ascending
    typical_rows: Array  # (n_clusters, _N_TYPICAL_ROWS): their numbers; -1 where a cluster has fewer rows
    sample: RowSample | None = None  # of rows that are new to the model

    @classmethod
    def empty(cls, n_clusters: int, n_features: int, skipped: int = 0) -> Self:
        return cls(
            skipped=skipped,
            sums=np.zeros(3),
            sizes=np.zeros(n_clusters, np.int64),
            weights=np.zeros(n_clusters),
            fuzzy_sizes=np.zeros(n_clusters),
            feature_sums=np.zeros(
                (n_clusters, n_features if n_clusters * n_features <= MAX_FEATURE_MEANS else 0)
            ),
            histogram=np.zeros(HISTOGRAM_BINS, np.int64),
            typical_keys=np.full((n_clusters, _N_TYPICAL_ROWS, 2), np.inf),
            typical_rows=np.full((n_clusters, _N_TYPICAL_ROWS), -1, np.int64),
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
        """Add rows in place, and return their labels. Their numbers must exceed those added so far.

        `values` is dense or CSR. `listed` is as in `Answer`: it names the clusters in the columns of `d2`
        and `u`, which then have one last column for all the clusters that are not listed.
        """
        d2_scale = 1.0
        if d2.dtype != np.float32:  # Distances in the user's units may be beyond the range of float32.
            d2_scale = float(d2.max(initial=0)) or 1.0
            d2 = (d2 / d2_scale).astype(np.float32)
        d2, u = np.ascontiguousarray(d2), np.ascontiguousarray(u, np.float32)
        columns, max_u, row_sums = _summarise_rows(d2, u, m)
        if listed is None:
            labels = columns
            heaviest = weights.max() or 1.0
            self.fuzzy_sizes[:] += heaviest * ((weights / heaviest).astype(np.float32) @ u).astype(np.float64)
        else:
            labels = np.take_along_axis(listed, columns[:, None], axis=1)[:, 0]
            n_unlisted = len(self.sizes) - u.shape[1]
            row_sums += n_unlisted * _summarise_rows(d2[:, -1:].copy(), u[:, -1:].copy(), m)[2]
            _sum_listed_memberships(listed, u, weights, self.fuzzy_sizes)
        self.sums[:] += (row_sums @ weights) * (1, -np.log(2), d2_scale)
        _count_rows(labels, max_u, weights, self.sizes, self.weights, self.histogram)
        _keep_typical_rows(
            labels, columns, max_u, d2, d2_scale, numbers, self.typical_keys, self.typical_rows
        )
        if self.feature_sums.size and isinstance(values, np.ndarray):
            _sum_features(labels, as_float(values), weights, self.feature_sums)
        elif self.feature_sums.size:
            rows = np.repeat(np.arange(len(labels)), np.diff(values.indptr))  # of each stored entry
            np.add.at(self.feature_sums, (labels[rows], values.indices), weights[rows] * values.data)
        return labels

    def merge(self, other: "Statistics") -> "Statistics":
        keys = np.concatenate([self.typical_keys, other.typical_keys], axis=1)
        rows = np.concatenate([self.typical_rows, other.typical_rows], axis=1)
        is_copy = (other.typical_keys[:, :, None] == self.typical_keys[:, None]).all(axis=3).any(axis=2)
        keys[:, _N_TYPICAL_ROWS:][is_copy], rows[:, _N_TYPICAL_ROWS:][is_copy] = np.inf, -1
        best = np.lexsort((rows, keys[..., 1], keys[..., 0]))[:, :_N_TYPICAL_ROWS]
        sample = self.sample or other.sample
        if self.sample and other.sample:
            sample = self.sample.merge(other.sample)
        additive = ("skipped", "sums", "sizes", "weights", "fuzzy_sizes", "feature_sums", "histogram")
        return replace(
            self,
            sample=sample,
            typical_keys=np.take_along_axis(keys, best[..., None], axis=1),
            typical_rows=np.take_along_axis(rows, best, axis=1),
            **{name: getattr(self, name) + getattr(other, name) for name in additive},
        )

    def extend(self, later: "Statistics", first_row: int) -> "Statistics":
        """Add the statistics of rows that follow from `first_row` on. They may have more clusters."""
        n_clusters = len(later.sizes)
        earlier = Statistics.empty(n_clusters, later.feature_sums.shape[1], self.skipped)
        earlier = replace(earlier, sums=self.sums, histogram=self.histogram)
        for name in ("sizes", "weights", "fuzzy_sizes", "typical_keys", "typical_rows"):
            getattr(earlier, name)[: len(self.sizes)] = getattr(self, name)
        if self.feature_sums.shape[1] == later.feature_sums.shape[1]:
            earlier.feature_sums[: len(self.sizes)] = self.feature_sums
        else:  # One of the two kept no means, so the whole has none.
            earlier = replace(earlier, feature_sums=np.zeros((n_clusters, 0)))
            later = replace(later, feature_sums=earlier.feature_sums)
        typical_rows = np.where(later.typical_rows < 0, -1, later.typical_rows + first_row)
        return earlier.merge(replace(later, typical_rows=typical_rows))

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
        """Each cluster's mean of each feature. It is NaN for an empty cluster."""
        with np.errstate(invalid="ignore"):
            return self.feature_sums / self.weights[:, None]


def compute_validity_indices(
    model: Model, sample: Coreset, statistics: Statistics
) -> dict[str, float | None]:
    """Return the indices by name, with None for any that is undefined. `sample` holds the fitted points."""
    k = model.n_clusters
    # A model with a tree learned its distances from the clusters themselves, so they cannot judge them.
    is_circular = model.tree is not None
    xie_beni = None
    if not is_circular:
        separation = _estimate_centre_distances(model, sample)[~np.eye(k, dtype=bool)].min(initial=np.inf)
        if 0 < separation < np.inf:
            xie_beni = float(statistics.objective / (statistics.weights.sum() * separation))
    silhouette = None
    if k <= _SILHOUETTE_POINTS // 2:  # With more clusters, most of the points would be alone in theirs.
        subset = thin_sample(statistics.sample.rows if statistics.sample else sample, _SILHOUETTE_POINTS)
        silhouette = _compute_fuzzy_silhouette(
            subset.points, subset.weights, model.memberships(subset.points)
        )
    coefficient = statistics.partition_coefficient
    return {
        "objective": None if is_circular and not model.is_sparse else statistics.objective,
        "partition_coefficient": coefficient,
        "normalised_partition_coefficient": (k * coefficient - 1) / (k - 1) if k > 1 else None,
        "partition_entropy": statistics.partition_entropy,
        "xie_beni": xie_beni,
        "fuzzy_silhouette": silhouette,
    }


def thin_sample(sample: Coreset, size: int) -> Coreset:
    """Return up to `size` of the points, drawn by weight with a fixed seed, and reweighted."""
    indices, factors = priority_sample(sample.weights, size, np.random.default_rng(0))
    return sample[indices].scale_weights(factors)


def find_threshold(priorities: Array, count: int) -> float:
    """Return the highest priority that is left out when the `count` highest are kept, or 0 if all are."""
    return float(np.partition(priorities, -count - 1)[-count - 1]) if len(priorities) > count else 0.0


def _estimate_centre_distances(model: Model, sample: Coreset) -> Array:
    """Return the squared distances between the centres, using only the model's distances to the sample.

    If centre i is the mean of the points under masses a_i, then Σ_h a_ih d²(h, j) - Σ_h a_ih d²(h, i) is its
    squared distance from centre j, in any inner-product space.
    """
    subset = thin_sample(
        sample, max(_SILHOUETTE_POINTS, 2**20 // max(model.n_clusters, sample.points.shape[1]))
    )
    d2, u = model.evaluate(subset.points)
    mean_d2 = compute_masses(u.astype(np.float64), subset.weights, model.m).T @ d2
    centre_d2 = mean_d2 - np.diagonal(mean_d2)[:, None]
    return np.maximum((centre_d2 + centre_d2.T) / 2, 0)


def _compute_fuzzy_silhouette(points: Array, weights: Array, u: Array) -> float | None:
    """Return the mean Euclidean silhouette, weighting each point by its top membership less its second."""
    clusters, labels = np.unique(u.argmax(axis=1), return_inverse=True)
    if len(clusters) < 2:
        return None
    centred = Centring.fit(points).transform_float64(points)
    indices = np.arange(len(points))
    members = np.zeros((len(points), len(clusters)))
    members[indices, labels] = weights
    tiles = np.array_split(centred, 1 + len(centred) // 256)
    distance_sums = np.concatenate([np.sqrt(sq_distances(tile, centred)) @ members for tile in tiles])
    sizes = members.sum(axis=0)
    is_alone = np.bincount(labels)[labels] == 1
    within = distance_sums[indices, labels] / np.where(is_alone, 1, sizes[labels] - weights)
    distance_sums[indices, labels] = np.inf
    nearest = (distance_sums / sizes).min(axis=1)
    silhouettes = np.where(is_alone, 0, (nearest - within) / np.maximum(np.maximum(nearest, within), 1e-300))
    ranked = np.partition(u, -2, axis=1)
    margins = weights * (ranked[:, -1] - ranked[:, -2])
    return float(margins @ silhouettes / margins.sum()) if margins.any() else None


def _summarise_rows(d2: Array, u: Array, m: float) -> tuple[Array, Array, Array]:
    """Return each row's best column, its largest membership, and its Σ u², Σ u log₂ u and Σ u^m d²."""
    n_rows, n_clusters = u.shape
    labels = np.empty(n_rows, np.int32)
    max_u = np.empty(n_rows, np.float32)
    row_sums = np.empty((3, n_rows))
    scratch = aligned_tile(n_clusters), aligned_tile(n_clusters), aligned_tile(5)
    _fill_row_summaries(d2, u, float(m), *scratch, labels, max_u, row_sums)
    return labels, max_u, row_sums


@in_place
def _fill_row_summaries(
    d2: Array,
    u: Array,
    m: float,
    d2_lanes: Array,
    u_lanes: Array,
    out: Array,
    labels: Array,
    max_u: Array,
    row_sums: Array,
) -> None:
    n_rows, n_clusters = u.shape
    for first in range(0, n_rows, WIDTH):
        copy_into_lanes(d2, first, d2_lanes)
        copy_into_lanes(u, first, u_lanes)
        squares = entropy = objective = largest = splat(0.0)
        for j in range(n_clusters):
            membership = load(u_lanes, j)
            logarithm = log2(lanewise_max(membership, 1e-37))
            squares = fma(membership, membership, squares)
            entropy = fma(membership, logarithm, entropy)
            objective = fma(exp2(logarithm * m), load(d2_lanes, j), objective)
            largest = lanewise_max(largest, membership)
        # This finds the first j with the largest membership, since any shortfall times 1e30 outweighs j.
        label = splat(n_clusters - 1)
        for j in range(n_clusters):
            label = lanewise_min(label, fma(largest - load(u_lanes, j), 1e30, j))
        store(out, 0, squares)
        store(out, 1, entropy)
        store(out, 2, objective)
        store(out, 3, largest)
        store(out, 4, label)
        for lane in range(min(WIDTH, n_rows - first)):
            i = np.uintp(first + lane)
            row_sums[0, i], row_sums[1, i], row_sums[2, i] = out[0, lane], out[1, lane], out[2, lane]
            max_u[i], labels[i] = out[3, lane], out[4, lane]


@in_place
def _count_rows(
    labels: Array, max_u: Array, weights: Array, sizes: Array, cluster_weights: Array, histogram: Array
) -> None:
    for i in range(len(labels)):
        sizes[np.uintp(labels[i])] += 1
        cluster_weights[np.uintp(labels[i])] += weights[i]
        histogram[min(np.uintp(max_u[i] * HISTOGRAM_BINS), np.uintp(HISTOGRAM_BINS - 1))] += 1


@in_place
def _sum_listed_memberships(listed: Array, u: Array, weights: Array, sums: Array) -> None:
    """Give every cluster a row's last membership, and give the listed clusters their excess over it."""
    baseline = 0.0
    for i in range(len(listed)):
        baseline += weights[i] * u[i, -1]
        for j in range(listed.shape[1]):
            sums[np.uintp(listed[i, j])] += weights[i] * (u[i, j] - u[i, -1])
    for j in range(len(sums)):
        sums[j] += baseline


@in_place
def _sum_features(labels: Array, values: Array, weights: Array, sums: Array) -> None:
    for i in range(len(labels)):
        label, weight = np.uintp(labels[i]), weights[i]
        for j in range(values.shape[1]):
            sums[label, j] += weight * values[i, j]


@in_place
def _keep_typical_rows(
    labels: Array,
    columns: Array,
    max_u: Array,
    d2: Array,
    d2_scale: float,
    numbers: Array,
    keys: Array,
    rows: Array,
) -> None:
    """Insert rows into their clusters' sorted lists, by membership and then, as many have 1, by distance.

    A row that equals a listed one in both is taken for a copy of it, and is left out.
    """
    for i in range(len(labels)):
        c = np.uintp(labels[i])
        u_key, d2_key = -np.float64(max_u[i]), d2[i, np.uintp(columns[i])] * d2_scale
        at = _N_TYPICAL_ROWS
        while at and (
            u_key < keys[c, at - 1, 0] or (u_key == keys[c, at - 1, 0] and d2_key < keys[c, at - 1, 1])
        ):
            at -= 1
        if at == _N_TYPICAL_ROWS or (at and u_key == keys[c, at - 1, 0] and d2_key == keys[c, at - 1, 1]):
            continue
        for later in range(_N_TYPICAL_ROWS - 1, at, -1):
            keys[c, later, 0], keys[c, later, 1] = keys[c, later - 1, 0], keys[c, later - 1, 1]
            rows[c, later] = rows[c, later - 1]
        keys[c, at, 0], keys[c, at, 1], rows[c, at] = u_key, d2_key, numbers[i]
