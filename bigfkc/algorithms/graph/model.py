"""The default method's model, which labels rows. Start at `ConsensusModel`.

A row's memberships blend the votes of its nearest landmarks with a posterior from the clusters' `Means`. They
fade towards 1/k as its `Familiarity` falls. The compiled loops at the end do the work for each row.
"""

from abc import abstractmethod
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from bigfkc.algorithms.graph.landmarks import N_BLENDED, N_VOTES, Landmarks, Placement, Projection
from bigfkc.model import LEAVES, Answer, ClusterTree, Model, Output, Trust
from bigfkc.neighbours import Search
from bigfkc.neighbours.integer_lists import Grid, IntegerLists
from bigfkc.neighbours.lists import index_few_points
from bigfkc.numerics.centring import MAX_COORDINATE, as_float
from bigfkc.numerics.coreset import Coreset
from bigfkc.numerics.distances import priority_sample, sq_norms
from bigfkc.numerics.groups import group_means, indicator_matrix
from bigfkc.numerics.lanes import WIDTH, aligned_tile, fma, in_place, inlined, load, reduce_sum, splat
from bigfkc.values import Array, Value

MAX_GRAPH_CLUSTERS = 1000  # more clusters than this come from k-means

_N_NEAR_MEANS = 5
_MAX_LISTED = N_BLENDED * N_VOTES + _N_NEAR_MEANS  # the most clusters in which one row can have a share
# The weight of the means in the memberships of a row. On a landmark it is below a half, so that the means
# never overrule a fitted point's unanimous votes.
_MEAN_WEIGHT_ON_LANDMARK = 0.35
_MEAN_WEIGHT_BETWEEN_LANDMARKS = 0.8
_SURE_VOTE = 0.85  # a landmark is sure of a cluster that has this share of its votes
_MIN_SHARE = 1e-6

_ALLOWED_ERRORS = 1.3  # the means fit a cluster if their error rate is at most this many times its doubt
_MIN_FIT = 0.01
_HEAVY_TAILS = 1.4  # wide rows stray farther than a Gaussian's do, as if their variance were this much more
_SIGNIFICANT_SHIFT = 4.0  # a mean moves if the square of its shift is over this many times its variance
_NEGLIGIBLE_LOG_RATIO = 8.0  # between the likelihoods of two clusters
_TILE_VALUES = 2**20
_MEANS_SAMPLE_VALUES = 2**22  # the size of the sample on which the means are calibrated

_FADING_RATE = 8.0  # how fast memberships even out for a row that is farther from the data than 99% are
_MIN_FAMILIARITY = 1e-3  # memberships are then all but equal, and float32 still tells which is largest
_FAMILIARITY_SAMPLE_SIZE = 4000


@dataclass(frozen=True, eq=False)
class Means(Value, name="graph-means"):
    """A second opinion on a row: the posterior of spherical Gaussians at the clusters' means.

    Landmarks only know what lies around them. The means also know which clusters a row lies between.
    """

    projection: Projection
    centres: Array  # (n_clusters, n_features) float32, centred but not projected
    log_priors: Array  # (n_clusters,) float32
    variance: float  # of a cluster, along the line to the next cluster
    fit: Array  # (n_clusters,) float32, from 0 to 1: how well the means describe each cluster

    @classmethod
    def from_points(
        cls, projection: Projection, rows: Array, numbers: Array, data: Coreset, labels: Array, doubt: Array
    ) -> Self:
        """Fit the means to `rows[numbers]`, whose projections are `data`.

        `doubt` is the share of each point's votes that go to other clusters.
        """
        mass = np.bincount(labels, data.weights)
        shares = indicator_matrix(labels, data.weights / mass[labels])
        tile_rows = max(1, _TILE_VALUES // rows.shape[1])
        tiles = (slice(first, first + tile_rows) for first in range(0, len(data), tile_rows))
        centres: Any = sum(shares[tile].T @ projection.centre_rows(rows[numbers[tile]]) for tile in tiles)
        log_priors = np.log(mass).astype(np.float32)
        means = cls(projection, centres, log_priors, variance=np.inf, fit=np.ones(len(mass), np.float32))
        sample = slice(None, None, 1 + len(data) * max(rows.shape[1], 128) // _MEANS_SAMPLE_VALUES)
        return means._calibrate(rows[numbers[sample]], data[sample], labels[sample], doubt[sample])

    def _calibrate(self, rows: Array, data: Coreset, labels: Array, doubt: Array) -> Self:
        """Return a copy with `variance` and `fit` measured on these rows."""
        centres = self.centres
        every_row = np.arange(len(rows))
        near, d2 = self.find_nearest(rows, data.points, every_row, self.build_search(None))
        rival_ranks = np.where(near == labels[:, None], np.inf, d2).argmin(axis=1)
        to_rival = centres[near[every_row, rival_ranks]] - centres[labels]
        along = np.einsum("ij,ij->i", self.projection.centre_rows(rows) - centres[labels], to_rival)
        sq_offsets = along.astype(np.float64) ** 2 / (sq_norms(to_rival) + 1e-30)
        variance = np.average(sq_offsets, weights=data.weights)
        if self.projection.axes is not None:
            variance *= _HEAVY_TAILS

        # The means fit badly a cluster, such as a ring, that they mistake far more often than it is in doubt.
        likeliest_ranks = (2 * variance * self.log_priors[near] - d2).argmax(axis=1)
        is_mistaken = near[every_row, likeliest_ranks] != labels
        errors = np.bincount(labels, data.weights * is_mistaken, len(centres))
        allowed = np.bincount(labels, data.weights * (_ALLOWED_ERRORS * doubt + 1e-3), len(centres))
        fit = ((allowed / (np.maximum(allowed, errors) + 1e-300)) ** 2).astype(np.float32)
        return replace(self, variance=float(variance) + 1e-30, fit=fit * (fit >= _MIN_FIT))

    def find_nearest(self, rows: Array, points: Array, chosen: Array, search: Search) -> tuple[Array, Array]:
        """Return the nearest few clusters of `rows[chosen]`, and the squared distances to their means.

        `search` finds candidates for `points`, the projected rows. The whole rows then settle a close call.
        """
        if not self.fit.any():  # The means have no weight, so any cluster will do.
            return np.zeros((len(chosen), 1), np.int32), np.zeros((len(chosen), 1), np.float32)
        near, d2 = search(points.take(chosen, axis=0), min(_N_NEAR_MEANS, len(self.centres)))
        if self.projection.axes is not None:
            rows = as_float(self.projection.select_columns(rows))
            origin, scale = self.projection.frame.origin, 1 / self.projection.frame.unit
            centres = self._centres_in_lanes
            margin = 2 * self.variance * _NEGLIGIBLE_LOG_RATIO
            tile = aligned_tile(len(centres) // len(self.centres))
            _remeasure_close_calls(rows, chosen, origin, scale, centres, margin, tile, tile.ravel(), near, d2)
        return near, d2

    def build_search(self, grid: Grid | None) -> Search:
        """Return a search among the projected means. On a grid it is quicker, and finds four at most."""
        points = self.centres if self.projection.axes is None else self.centres @ self.projection.axes
        return IntegerLists(points, grid) if grid else index_few_points(points)

    def with_cluster(self, projection: Projection, rows: Array) -> Self:
        """Return a copy with one more cluster, of these rows. Its shape is unknown, so its fit is 0."""
        return replace(
            self,
            projection=projection,
            centres=np.r_[self.centres, projection.centre_rows(rows).mean(axis=0, keepdims=True)],
            log_priors=np.r_[self.log_priors, self.log_priors.min()].astype(np.float32),
            fit=np.pad(self.fit, (0, 1)),
        )

    def move_centres(self, rows: Coreset, labels: Array) -> Self:
        """Move each centre towards the mean of its cluster's rows, as far as the shift exceeds the noise."""
        clusters, codes = np.unique(labels, return_inverse=True)
        points = self.projection.centre_rows(rows.points)
        shares = rows.weights / np.bincount(codes, rows.weights)[codes]
        means = group_means(points, shares, codes)
        shifts = means - self.centres[clusters]
        concentration = np.bincount(codes, shares**2)  # This is 1 over the effective number of rows.
        noise = np.bincount(codes, shares * sq_norms(points - means[codes])) * concentration
        rates = np.maximum(1 - _SIGNIFICANT_SHIFT * noise / (sq_norms(shifts) + 1e-30), 0)
        rates *= concentration < 0.2
        centres = self.centres.copy()
        centres[clusters] += rates[:, None] * shifts
        return replace(self, centres=centres)

    @cached_property
    def _centres_in_lanes(self) -> Array:
        padded = np.pad(self.centres, ((0, 0), (0, -self.centres.shape[1] % WIDTH)))
        table = aligned_tile(padded.size // WIDTH)
        table[:] = padded.reshape(-1, WIDTH)
        return table


@dataclass(frozen=True, eq=False)
class Familiarity(Value, name="graph-familiarity"):
    """A score that is 1 for a row no farther from the data than 99% of the fitted rows, and then falls to 0.

    Distance is measured in two ways: relative to the spacing of the data near the row, and absolutely.
    """

    usual: Array  # (2,): the fitted rows' median of each distance
    unusual: Array  # (2,): their 99th percentile

    @classmethod
    def fit(cls, landmarks: Landmarks, data: Coreset, rng: np.random.Generator) -> Self:
        sample, factors = priority_sample(data.weights, _FAMILIARITY_SAMPLE_SIZE, rng)
        # Axes that were fitted to few points leave out more of a new row than of those points.
        n_axes = 0 if landmarks.projection.axes is None else landmarks.projection.axes.shape[1]
        overfit = (len(data) + n_axes) / max(len(data) - n_axes, n_axes / 2, 1)
        residuals = (overfit * data.scatter[sample]).astype(np.float32)
        placement = landmarks.locate_points(data.points[sample], residuals)
        distances = np.c_[placement.relative_distances, placement.farthest_d2]
        weights = data.weights[sample] * factors
        usual, unusual = np.quantile(distances, [0.5, 0.99], axis=0, weights=weights, method="inverted_cdf")
        # The median needs a floor, because most rows may lie in piles of equal rows.
        usual = np.maximum(usual, 0.1 * np.array([1, np.median(placement.reach)]))
        return cls(usual, np.maximum(unusual, 1.4 * usual))

    def __call__(self, relative_distances: Array, sq_distances: Array) -> Array:
        familiarity = np.ones(len(sq_distances), np.float32)
        far = np.flatnonzero((relative_distances > self.unusual[0]) | (sq_distances > self.unusual[1]))
        ratios = np.c_[relative_distances[far], sq_distances[far]] / self.unusual
        excess = (np.log(np.maximum(ratios, 1)) / np.log(self.unusual / self.usual)).max(axis=1)
        familiarity[far] = np.maximum(np.exp(-_FADING_RATE * excess**2), _MIN_FAMILIARITY)
        return familiarity


@dataclass(frozen=True, eq=False)
class LandmarkModel(Model):
    """A model in which a row is a blend of landmarks, and a landmark is a blend of the tree's leaves."""

    landmarks: Landmarks
    cluster_tree: ClusterTree
    leaf_layout: Array | None  # (n_leaves, n_dimensions) float32
    n_added: int  # the number of landmarks, at the end, that came with updates

    @property
    def n_clusters(self) -> int:
        return int(self.cluster_tree.labels.max()) + 1

    @property
    def tree(self) -> ClusterTree:
        return self.cluster_tree

    @property
    def outputs(self) -> tuple[Output, ...]:
        return (LEAVES,)

    def sq_distances(self, rows: Array) -> Array:
        return self.answer(rows).sq_distances

    def evaluate(self, rows: Array) -> tuple[Array, Array]:
        answer = self.answer(rows)
        return answer.sq_distances, answer.memberships

    def layout(self, rows: Array) -> Array | None:
        if self.leaf_layout is None:
            return None
        return self.landmarks.interpolate(self.landmarks.locate_rows(rows), self.leaf_layout)

    @abstractmethod
    def with_cluster(self, tree: ClusterTree, rows: Array) -> Self:
        """Return a copy in which this tree's last leaf is a new cluster of `rows`, without landmarks yet."""

    def adapt_to_rows(self, rows: Coreset, labels: Array) -> Self:
        """Return the model with whatever it holds beside the landmarks brought up to date with these rows."""
        return self

    def _compute_outputs(self, placement: Placement, labels: Array) -> dict[str, Array]:
        landmarks = self.landmarks
        leaf_labels = self.cluster_tree.labels.astype(np.int32, copy=False)
        leaves = np.empty(len(labels), np.int32)
        _find_leaves(
            placement.nearest,
            placement.shares,
            landmarks.leaves,
            landmarks.votes,
            leaf_labels,
            labels,
            leaves,
        )
        return {LEAVES.name: self.cluster_tree.within(leaves, labels)}


@dataclass(frozen=True, eq=False)
class ConsensusModel(LandmarkModel, name="consensus-model"):
    """The model that a fit returns. With p the blend of the landmarks' votes and the means' posterior,

    u = familiarity · p^(1/(m-1)) / Σ p^(1/(m-1)) + (1 - familiarity) / n_clusters
    """

    means: Means
    familiarity: Familiarity
    judged: Trust | None  # the value of `trust`

    @property
    def trust(self) -> Trust | None:
        return self.judged

    def answer(self, rows: Array) -> Answer:
        return self._answer(rows, shortlist=False)

    def shortlisted(self, rows: Array, count: int) -> Answer:
        return self._answer(rows, shortlist=count <= _MAX_LISTED < self.n_clusters / 2)

    def with_cluster(self, tree: ClusterTree, rows: Array) -> Self:
        trust = self.judged and replace(self.judged, stability=np.r_[self.judged.stability, np.nan])
        means = self.means.with_cluster(self.landmarks.projection, rows)
        return replace(self, cluster_tree=tree, means=means, judged=trust)

    def adapt_to_rows(self, rows: Coreset, labels: Array) -> Self:
        return replace(self, means=self.means.move_centres(rows, labels))

    def _answer(self, rows: Array, *, shortlist: bool) -> Answer:
        placement = self.landmarks.locate_rows(rows)
        distances = placement.relative_distances
        n_rows = len(distances)
        k = len(self.means.centres)
        # `u` first holds the shares p, and then the memberships. With a shortlist, its columns are the
        # clusters in `listed`, and the last stands for all the others. Without one, `listed` is empty.
        u = np.zeros((n_rows, _MAX_LISTED + 1 if shortlist else k), np.float32)
        listed = np.empty((n_rows if shortlist else 0, _MAX_LISTED), np.int32)
        labels = np.empty(n_rows, np.int32)

        doubtful = np.arange(n_rows)
        if self.landmarks.is_quick:
            n_doubtful = _copy_sure_votes(placement.nearest, *self._sure_votes, u, listed, labels, doubtful)
            doubtful = doubtful[:n_doubtful]
        self._blend(rows, placement, doubtful, u, listed, labels)

        d2 = np.empty_like(u)
        _fade_memberships(u, self.familiarity(distances, placement.farthest_d2), k, distances, d2)
        outputs = self._compute_outputs(placement, labels)
        return Answer(d2, u, outputs, distances, listed if shortlist else None)

    def _blend(
        self, rows: Array, placement: Placement, doubtful: Array, p: Array, listed: Array, labels: Array
    ) -> None:
        """Fill in the doubtful rows, from the votes of all their landmarks and from the means."""
        means = self.means
        # A row on a landmark has that landmark's votes. Away from it they are a guess, so the means gain.
        farthest_d2 = np.maximum(placement.farthest_d2[doubtful], np.float32(1e-30))
        offsets = placement.nearest_d2[doubtful] / farthest_d2
        gain = np.float32(_MEAN_WEIGHT_BETWEEN_LANDMARKS - _MEAN_WEIGHT_ON_LANDMARK)
        mean_weights = np.float32(_MEAN_WEIGHT_ON_LANDMARK) + gain * offsets
        near_means, mean_d2 = means.find_nearest(rows, placement.points, doubtful, self._means_search)

        votes = placement.nearest, placement.shares, self._landmark_clusters, self.landmarks.votes
        posterior = near_means, mean_d2, means.log_priors, 0.5 / means.variance, means.fit, mean_weights
        scratch = np.zeros(len(means.fit), np.float32), np.empty(_MAX_LISTED, np.int32)
        _blend_votes(doubtful, *votes, *posterior, 1 / (self.m - 1), *scratch, p, listed, labels)

    @cached_property
    def _means_search(self) -> Search:
        return self.means.build_search(self.landmarks.grid)

    @cached_property
    def _landmark_clusters(self) -> Array:
        return self.cluster_tree.labels[self.landmarks.leaves].astype(np.int32)

    @cached_property
    def _sure_votes(self) -> tuple[Array, Array, Array]:
        """For each landmark: the cluster that it is sure of, or -1; all its clusters; and their shares."""
        votes, clusters = self.landmarks.votes, self._landmark_clusters
        sure_cluster = np.where(votes[:, 0] >= _SURE_VOTE, clusters[:, 0], -1).astype(np.int32)
        shares = (votes / votes[:, :1]) ** np.float32(1 / (self.m - 1)) * (votes > _MIN_SHARE)
        return sure_cluster, clusters, shares / shares.sum(axis=1, keepdims=True)


@in_place
def _copy_sure_votes(
    nearest: Array,
    sure_cluster: Array,
    clusters: Array,
    votes: Array,
    p: Array,
    listed: Array,
    labels: Array,
    doubtful: Array,
) -> int:
    """Give a row the votes of its nearest landmark, if all its landmarks are sure of one cluster.

    The other rows are put at the start of `doubtful`, and their number is returned.
    """
    n_doubtful = 0
    for i in range(len(nearest)):
        landmark = np.uintp(nearest[i, 0])
        is_sure = sure_cluster[landmark] >= 0
        for rank in range(1, nearest.shape[1]):
            is_sure &= sure_cluster[np.uintp(nearest[i, rank])] == sure_cluster[landmark]
        labels[i] = sure_cluster[landmark]
        doubtful[np.uintp(n_doubtful)] = i
        n_doubtful += not is_sure
        if not len(listed):
            for j in range(N_VOTES):  # Multiplying avoids a branch, which the processor could not predict.
                p[i, np.uintp(clusters[landmark, j])] += votes[landmark, j] * np.float32(is_sure)
        elif is_sure:
            n_active = 0
            for j in range(N_VOTES):
                p[i, j], listed[i, j] = votes[landmark, j], clusters[landmark, j]
                n_active += votes[landmark, j] > 0
            _pad_shortlist(listed, i, n_active)
    return n_doubtful


@inlined
def _pad_shortlist(listed: Array, i: int, n_active: int) -> None:
    """Follow the first `n_active` clusters of row i with the lowest numbers that are not among them."""
    taken = 0
    for j in range(n_active):
        taken |= 1 << min(listed[i, j], 62)
    spare = 0
    for j in range(n_active, _MAX_LISTED):
        while taken >> spare & 1:
            spare += 1
        listed[i, j] = spare
        spare += 1


@in_place
def _blend_votes(
    doubtful: Array,
    nearest: Array,
    shares: Array,
    clusters: Array,
    votes: Array,
    near_means: Array,
    mean_d2: Array,
    log_priors: Array,
    precision: float,
    fit: Array,
    mean_weights: Array,
    power: float,
    sums: Array,
    active: Array,
    p: Array,
    listed: Array,
    labels: Array,
) -> None:
    """Fill in `p`, `listed` and `labels` for the doubtful rows.

    `near_means`, `mean_d2` and `mean_weights` have an entry for each doubtful row; `mean_d2` is overwritten.
    `sums` holds one row's shares, and is zero again after it. `active` names the clusters that have a share.
    """
    for d in range(len(doubtful)):
        # Add up the landmarks' votes, and the weight that their clusters give to the means.
        i = np.uintp(doubtful[d])
        n_active = 0
        mean_weight = np.float32(0)
        for rank in range(nearest.shape[1]):
            landmark = np.uintp(nearest[i, rank])
            for j in range(votes.shape[1]):
                share = shares[i, rank] * votes[landmark, j]
                cluster = np.uintp(clusters[landmark, j])
                if share <= _MIN_SHARE:  # The votes come strongest first.
                    break
                active[n_active] = cluster
                n_active += sums[cluster] == 0
                sums[cluster] += share
                mean_weight += share * fit[cluster] * mean_weights[d]

        # Turn the distances to the means into a posterior by a softmax, in place, and add it.
        min_d2 = mean_d2[d, 0]
        for j in range(near_means.shape[1]):
            min_d2 = min(min_d2, mean_d2[d, j])
        peak = np.float32(-1e30)
        for j in range(near_means.shape[1]):
            mean_d2[d, j] = log_priors[near_means[d, j]] - precision * (mean_d2[d, j] - min_d2)
            peak = max(peak, mean_d2[d, j])
        mass = np.float32(0)
        for j in range(near_means.shape[1]):
            mean_d2[d, j] = np.exp(mean_d2[d, j] - peak) if mean_d2[d, j] > peak - 30 else np.float32(0)
            mass += mean_d2[d, j]
        for j in range(near_means.shape[1]):
            share = mean_d2[d, j] / mass * mean_weight / (1 - mean_weight)
            cluster = np.uintp(near_means[d, j])
            if share > 1e-20:
                active[n_active] = cluster
                n_active += sums[cluster] == 0
                sums[cluster] += share

        # Find the label, raise the shares to the power, and write them out so that they sum to 1.
        label = active[0]
        for j in range(n_active):
            label = active[j] if sums[active[j]] > sums[label] else label
        top = sums[label]
        mass = np.float32(0)
        for j in range(n_active):
            sums[active[j]] = sums[active[j]] if power == 1 else max((sums[active[j]] / top) ** power, 1e-30)
            mass += sums[active[j]]
        for j in range(n_active):
            p[i, j if len(listed) else active[j]] = sums[active[j]] / mass
            sums[active[j]] = 0
        if len(listed):
            for j in range(n_active):
                listed[i, j] = active[j]
            _pad_shortlist(listed, i, n_active)
        labels[i] = label


@in_place
def _fade_memberships(u: Array, familiarity: Array, n_clusters: int, distances: Array, d2: Array) -> None:
    """Turn shares into memberships, which even out for an unfamiliar row, and derive `d2` from them."""
    for i in range(len(u)):
        if familiarity[i] < 1:
            floor = (np.float32(1) - familiarity[i]) / np.float32(n_clusters)
            for j in range(u.shape[1]):
                u[i, j] = floor + familiarity[i] * u[i, j]
        # 2 - 2u is the kernel's distance between points on which all members agree. The relative distance
        # from the data ranks rows whose memberships are equal.
        tie_breaker = np.float32(0.01) * min(distances[i], np.float32(100))
        for j in range(u.shape[1]):
            d2[i, j] = max(np.float32(2) - np.float32(2) * u[i, j], np.float32(0)) + tie_breaker


@in_place
def _find_leaves(
    nearest: Array,
    shares: Array,
    landmark_leaves: Array,
    votes: Array,
    leaf_labels: Array,
    labels: Array,
    leaves: Array,
) -> None:
    """Give each row its nearest landmark's leaf or, across a border, its heaviest leaf in its cluster."""
    for i in range(len(labels)):
        leaves[i] = landmark_leaves[np.uintp(nearest[i, 0]), 0]
        if leaf_labels[np.uintp(leaves[i])] == labels[i]:
            continue
        heaviest = np.float32(0)
        for rank in range(nearest.shape[1]):
            for j in range(votes.shape[1]):
                leaf = landmark_leaves[nearest[i, rank], j]
                share = shares[i, rank] * votes[nearest[i, rank], j]
                if leaf_labels[leaf] == labels[i] and share > heaviest:
                    leaves[i], heaviest = leaf, share


@in_place
def _remeasure_close_calls(
    rows: Array,
    chosen: Array,
    origin: Array,
    scale: float,
    centres: Array,
    margin: float,
    tile: Array,
    flat_tile: Array,
    near: Array,
    d2: Array,
) -> None:
    """Measure again, on all features, the candidates within `margin` of the nearest, and rule out the rest.

    `tile` is scratch for one centred row, and `flat_tile` is a flat view of it.
    """
    flat_tile[:] = 0
    for i in range(len(chosen) if d2.shape[1] > 1 else 0):
        limit = d2[i, 0] + margin
        if d2[i, 1] > limit:
            continue
        for j in range(rows.shape[1]):
            value = np.float32((rows[np.uintp(chosen[i]), j] - origin[j]) * scale)
            flat_tile[j] = min(max(value, np.float32(-MAX_COORDINATE)), np.float32(MAX_COORDINATE))
        for rank in range(d2.shape[1]):
            if d2[i, rank] > limit:
                d2[i, rank] = 1e37
                continue
            squares = splat(0.0)
            for j in range(len(tile)):
                offset = load(tile, j) - load(centres, near[i, rank] * len(tile) + j)
                squares = fma(offset, offset, squares)
            d2[i, rank] = reduce_sum(squares)
