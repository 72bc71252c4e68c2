"""The default's model: landmarks with their votes, the clusters' means, and a tree."""

from abc import abstractmethod
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from bigfkc.algorithms.graph.landmarks import N_BLENDED, N_VOTES, Landmarks, Placement, Projection
from bigfkc.model import LEAVES, Answer, ClusterTree, Model, Output, Trust
from bigfkc.neighbours import Search
from bigfkc.neighbours.integer_lists import Grid, IntegerLists
from bigfkc.neighbours.lists import among_few
from bigfkc.numerics.centring import FARTHEST, as_float
from bigfkc.numerics.coreset import Coreset
from bigfkc.numerics.distances import priority_sample, sq_norms
from bigfkc.numerics.groups import group_means, indicator
from bigfkc.numerics.lanes import WIDTH, aligned_tile, fma, in_place, inlined, load, splat, total
from bigfkc.values import Array, Value

MOST_TRACED = 1000  # more clusters than this are compact ones, from k-means
N_NEAR_MEANS = 5
N_LISTED = N_BLENDED * N_VOTES + N_NEAR_MEANS  # the most clusters that one row hears of
# The means' share in the memberships of a row that is a landmark, and of one between landmarks. The first is
# below a half, so that they never overrule a fitted point's unanimous votes.
MEANS_SAY, MEANS_SAY_BETWEEN = 0.35, 0.8
_ALLOWED_MISTAKES = 1.3  # the means fit a cluster if they mistake at most this many times its share of doubt
_HEAVY_TAILS = 1.4  # wide rows stray farther than a Gaussian's do, as if their variance were this much more
_FADING = 8.0  # how fast memberships even out for a row that is farther from the data than 99% are
_TILE_VALUES, _JUDGED_VALUES = 2**20, 2**22
_SIGNIFICANT = 4.0  # times the variance of a mean
_UNFIT = 0.01
_NEGLIGIBLE = 8.0  # a log ratio of likelihoods
_CALIBRATING_POINTS = 4000
_SURE_VOTE = 0.85
_LEAST_SHARE = 1e-6
_LEAST = 1e-3  # memberships are then all but equal, and float32 still tells which is largest


@dataclass(frozen=True, eq=False)
class Means(Value, name="graph-means"):
    """A second opinion on a row: the posterior of round Gaussians at the clusters' means.

    Landmarks only know what lies around them. The means also know which clusters a row lies between.
    """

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
        near, d2 = means.near(rows, data.points, np.arange(len(rows)), means.search(None))
        rivals = np.where(near == labels[:, None], np.inf, d2).argmin(axis=1)
        towards = centres[near[np.arange(len(near)), rivals]] - centres[labels]
        along = np.einsum("ij,ij->i", projection.framed(rows) - centres[labels], towards).astype(np.float64)
        variance = np.average(along**2 / (sq_norms(towards) + 1e-30), weights=data.weights)
        variance *= 1 if projection.axes is None else _HEAVY_TAILS
        likeliest = (2 * variance * means.log_priors[near] - d2).argmax(axis=1)
        mistaken = near[np.arange(len(near)), likeliest] != labels
        doubts, errors = (
            np.bincount(labels, data.weights * each, len(mass))
            for each in (_ALLOWED_MISTAKES * doubt[few] + 1e-3, mistaken)
        )
        fit = ((doubts / (np.maximum(doubts, errors) + 1e-300)) ** 2).astype(np.float32)
        return replace(means, variance=float(variance) + 1e-30, fit=fit * (fit >= _UNFIT))

    def near(self, rows: Array, points: Array, which: Array, search: Search) -> tuple[Array, Array]:
        """For `rows[which]`, the nearest few clusters, and the squared distances to their means.

        `points` are the rows, projected. `search` finds their candidates, and whole rows settle a close call.
        """
        if not self.fit.any():  # they have no say, so any cluster will do
            return np.zeros((len(which), 1), np.int32), np.zeros((len(which), 1), np.float32)
        near, d2 = search(points.take(which, axis=0), min(N_NEAR_MEANS, len(self.centres)))
        if self.projection.axes is not None:
            frame, tile = self.projection.frame, aligned_tile(len(self._in_lanes) // len(self.centres))
            margin, rows = 2 * self.variance * _NEGLIGIBLE, as_float(self.projection.counted(rows))
            framing = frame.origin, 1 / frame.unit
            _in_full(rows, which, *framing, self._in_lanes, margin, tile, tile.ravel(), near, d2)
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

    def search(self, grid: Grid | None) -> Search:
        """Among the projected means. On a grid it is quicker, and finds four at most."""
        points = self.centres if self.projection.axes is None else self.centres @ self.projection.axes
        return IntegerLists(points, grid) if grid else among_few(points)

    @cached_property
    def _in_lanes(self) -> Array:
        padded = np.pad(self.centres, ((0, 0), (0, -self.centres.shape[1] % WIDTH)))
        table = aligned_tile(padded.size // WIDTH)
        table[:] = padded.reshape(-1, WIDTH)
        return table


@in_place
def _in_full(
    rows: Array,
    which: Array,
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
    for i in range(len(which) if d2.shape[1] > 1 else 0):
        limit = d2[i, 0] + margin
        if d2[i, 1] > limit:
            continue
        for j in range(rows.shape[1]):
            value = np.float32((rows[np.uintp(which[i]), j] - origin[j]) * factor)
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


def in_reaches(placement: Placement) -> Array:
    """Each row's squared distance from the data, over that of ordinary rows near it."""
    with np.errstate(over="ignore"):
        return np.minimum(placement.farthest / placement.reach, np.float32(1e30))


@dataclass(frozen=True, eq=False)
class Familiarity(Value, name="graph-familiarity"):
    """1 for a row that is no farther from the data than 99% of the fitted rows are, and then falling to 0.

    Distance is judged twice: beside the spread of the data near the row, and as it is.
    """

    usual: Array  # (2,): the fitted rows' median of each
    unusual: Array  # (2,): their 99th percentile

    @classmethod
    def of(cls, landmarks: Landmarks, data: Coreset, rng: np.random.Generator) -> Self:
        few, factors = priority_sample(data.weights, _CALIBRATING_POINTS, rng)
        # Axes that were fitted to few points leave more of a new row out than of those.
        n_axes = 0 if landmarks.projection.axes is None else landmarks.projection.axes.shape[1]
        overfit = (len(data) + n_axes) / max(len(data) - n_axes, n_axes / 2, 1)
        placed = landmarks.place(data.points[few], (overfit * data.scatter[few]).astype(np.float32))
        distances = np.c_[in_reaches(placed), placed.farthest]
        weights = data.weights[few] * factors
        usual, unusual = np.quantile(distances, [0.5, 0.99], axis=0, weights=weights, method="inverted_cdf")
        usual = np.maximum(usual, 0.1 * np.array([1, np.median(placed.reach)]))  # most rows may lie in piles
        return cls(usual, np.maximum(unusual, 1.4 * usual))

    def __call__(self, placement: Placement, reaches: Array) -> Array:
        found = np.ones(len(reaches), np.float32)
        far = np.flatnonzero((reaches > self.unusual[0]) | (placement.farthest > self.unusual[1]))
        ratios = np.c_[reaches[far], placement.farthest[far]] / self.unusual
        beyond = (np.log(np.maximum(ratios, 1)) / np.log(self.unusual / self.usual)).max(axis=1)
        found[far] = np.maximum(np.exp(-_FADING * beyond**2), _LEAST)
        return found


@dataclass(frozen=True, eq=False)
class LandmarkModel(Model):
    """A row is a blend of landmarks, and a landmark a blend of the tree's leaves."""

    landmarks: Landmarks
    cluster_tree: ClusterTree
    leaf_layout: Array | None  # (n_leaves, n_dimensions) float32
    n_added: int  # the last so many landmarks came with updates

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
        said = self.answer(rows)
        return said.sq_distances, said.memberships

    def layout(self, rows: Array) -> Array | None:
        if self.leaf_layout is None:
            return None
        return self.landmarks.blend(self.landmarks.locate(rows), self.leaf_layout)

    @abstractmethod
    def with_cluster(self, tree: ClusterTree, rows: Array) -> Self:
        """With the last leaf of this tree as a further cluster of these rows, as yet without landmarks."""

    def following(self, rows: Coreset, labels: Array) -> Self:
        """With whatever it knows beside the landmarks brought up to date with these labelled rows."""
        return self

    def leaves(self, placement: Placement, labels: Array) -> dict[str, Array]:
        leaves, landmarks = np.empty(len(labels), np.int32), self.landmarks
        tables = landmarks.leaves, landmarks.votes, self.cluster_tree.labels.astype(np.int32, copy=False)
        _find_leaves(placement.nearest, placement.shares, *tables, labels, leaves)
        return {LEAVES.name: self.cluster_tree.within(leaves, labels)}


@dataclass(frozen=True, eq=False)
class ConsensusModel(LandmarkModel, name="consensus-model"):
    """p = the landmarks' votes, blended with the means' posterior

    u = familiarity · p^(1/(m-1)) / Σ p^(1/(m-1)) + (1 - familiarity) / n_clusters
    """

    means: Means
    familiarity: Familiarity
    judged: Trust | None

    @property
    def trust(self) -> Trust | None:
        return self.judged

    def answer(self, rows: Array) -> Answer:
        return self._answer(rows, listing=False)

    def shortlisted(self, rows: Array, count: int) -> Answer:
        return self._answer(rows, listing=count <= N_LISTED < self.n_clusters / 2)

    def with_cluster(self, tree: ClusterTree, rows: Array) -> Self:
        judged = self.judged and replace(self.judged, stability=np.r_[self.judged.stability, np.nan])
        means = self.means.with_one_more(self.landmarks.projection, rows)
        return replace(self, cluster_tree=tree, means=means, judged=judged)

    def following(self, rows: Coreset, labels: Array) -> Self:
        return replace(self, means=self.means.following(rows, labels))

    def _answer(self, rows: Array, *, listing: bool) -> Answer:
        placement, k = self.landmarks.locate(rows), len(self.means.centres)
        reaches = in_reaches(placement)
        n_rows, width = len(reaches), N_LISTED + 1 if listing else k
        # First the shares p, and then the memberships. If clusters are listed, the last column is the rest's.
        u, labels = np.zeros((n_rows, width), np.float32), np.empty(n_rows, np.int32)
        listed = np.empty((n_rows if listing else 0, N_LISTED), np.int32)

        doubtful = np.arange(n_rows)
        if self.landmarks.is_quick:
            n_doubtful = _copy_sure_votes(placement.nearest, *self._sure_votes, u, listed, labels, doubtful)
            doubtful = doubtful[:n_doubtful]
        self._blend(rows, placement, doubtful, u, listed, labels)

        d2 = np.empty_like(u)
        _fade(u, self.familiarity(placement, reaches), k, reaches, d2)
        return Answer(d2, u, self.leaves(placement, labels), reaches, listed if listing else None)

    def _blend(
        self, rows: Array, placement: Placement, doubtful: Array, p: Array, listed: Array, labels: Array
    ) -> None:
        """Fill in the doubtful rows, from the votes of all their landmarks and from the means."""
        means = self.means
        # A row on a landmark has that landmark's own votes. Off it they are a guess, so the means say more.
        off = placement.closest[doubtful] / np.maximum(placement.farthest[doubtful], np.float32(1e-30))
        say = np.float32(MEANS_SAY) + np.float32(MEANS_SAY_BETWEEN - MEANS_SAY) * off
        near = means.near(rows, placement.points, doubtful, self._search_means)
        votes = placement.nearest, placement.shares, self._clusters, self.landmarks.votes
        posterior = *near, means.log_priors, 0.5 / means.variance, means.fit, say
        scratch = np.zeros(len(means.fit), np.float32), np.empty(N_LISTED, np.int32)
        _blend_votes(doubtful, *votes, *posterior, 1 / (self.m - 1), *scratch, p, listed, labels)

    @cached_property
    def _search_means(self) -> Search:
        return self.means.search(self.landmarks.grid)

    @cached_property
    def _clusters(self) -> Array:
        return self.cluster_tree.labels[self.landmarks.leaves].astype(np.int32)

    @cached_property
    def _sure_votes(self) -> tuple[Array, Array, Array]:
        """For each landmark: its cluster if it is sure of it, or else -1; its clusters; and their shares."""
        votes = self.landmarks.votes
        sure_of = np.where(votes[:, 0] >= _SURE_VOTE, self._clusters[:, 0], -1).astype(np.int32)
        shares = (votes / votes[:, :1]) ** np.float32(1 / (self.m - 1)) * (votes > _LEAST_SHARE)
        return sure_of, self._clusters, shares / shares.sum(axis=1, keepdims=True)


@in_place
def _copy_sure_votes(
    nearest: Array,
    sure_of: Array,
    clusters: Array,
    votes: Array,
    p: Array,
    listed: Array,
    labels: Array,
    doubtful: Array,
) -> int:
    """A row whose landmarks are all sure of one cluster takes the votes of the nearest.

    The other rows are put at the start of `doubtful`, and their number is returned.
    """
    n_doubtful = 0
    for i in range(len(nearest)):
        landmark = np.uintp(nearest[i, 0])
        is_sure = sure_of[landmark] >= 0
        for rank in range(1, nearest.shape[1]):
            is_sure &= sure_of[np.uintp(nearest[i, rank])] == sure_of[landmark]
        doubtful[np.uintp(n_doubtful)], labels[i] = i, sure_of[landmark]
        n_doubtful += not is_sure
        if not len(listed):
            for j in range(N_VOTES):  # without a branch, which the processor could not predict
                p[i, np.uintp(clusters[landmark, j])] += votes[landmark, j] * np.float32(is_sure)
        elif is_sure:
            n_heard = 0
            for j in range(N_VOTES):
                p[i, j], listed[i, j] = votes[landmark, j], clusters[landmark, j]
                n_heard += votes[landmark, j] > 0
            _fill_list(listed, i, n_heard)
    return n_doubtful


@inlined
def _fill_list(listed: Array, i: int, n_heard: int) -> None:
    """After the clusters that row i has heard of come the lowest other ones."""
    taken = 0
    for j in range(n_heard):
        taken |= 1 << min(listed[i, j], 62)
    spare = 0
    for j in range(n_heard, N_LISTED):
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
    to_means: Array,
    log_priors: Array,
    precision: float,
    fit: Array,
    say: Array,
    power: float,
    own: Array,
    heard: Array,
    p: Array,
    listed: Array,
    labels: Array,
) -> None:
    """`own` holds one row's shares, and is zero again after it. `heard` names the clusters that have any.

    `near_means`, `to_means` and `say` have an entry for each doubtful row. `to_means` is overwritten.
    """
    for at in range(len(doubtful)):
        i, used, of_means = np.uintp(doubtful[at]), 0, np.float32(0)
        for rank in range(nearest.shape[1]):
            landmark = np.uintp(nearest[i, rank])
            for j in range(votes.shape[1]):
                share, cluster = shares[i, rank] * votes[landmark, j], np.uintp(clusters[landmark, j])
                if share <= _LEAST_SHARE:  # the votes come strongest first
                    break
                heard[used] = cluster
                used += own[cluster] == 0
                own[cluster] += share
                of_means += share * fit[cluster] * say[at]

        best, least, mass = np.float32(-1e30), to_means[at, 0], np.float32(0)
        for j in range(near_means.shape[1]):
            least = min(least, to_means[at, j])
        for j in range(near_means.shape[1]):
            to_means[at, j] = log_priors[near_means[at, j]] - precision * (to_means[at, j] - least)
            best = max(best, to_means[at, j])
        for j in range(near_means.shape[1]):
            to_means[at, j] = np.exp(to_means[at, j] - best) if to_means[at, j] > best - 30 else np.float32(0)
            mass += to_means[at, j]
        for j in range(near_means.shape[1]):
            share, cluster = to_means[at, j] / mass * of_means / (1 - of_means), np.uintp(near_means[at, j])
            if share > 1e-20:
                heard[used] = cluster
                used += own[cluster] == 0
                own[cluster] += share

        label, mass = heard[0], np.float32(0)
        for j in range(used):
            label = heard[j] if own[heard[j]] > own[label] else label
        top = own[label]
        for j in range(used):
            own[heard[j]] = own[heard[j]] if power == 1 else max((own[heard[j]] / top) ** power, 1e-30)
            mass += own[heard[j]]
        for j in range(used):
            p[i, j if len(listed) else heard[j]] = own[heard[j]] / mass
            own[heard[j]] = 0
        if len(listed):
            for j in range(used):
                listed[i, j] = heard[j]
            _fill_list(listed, i, used)
        labels[i] = label


@in_place
def _fade(u: Array, familiarity: Array, n_clusters: int, reaches: Array, d2: Array) -> None:
    """Turn shares into memberships, which even out for an unfamiliar row, and derive distances from them."""
    for i in range(len(u)):
        if familiarity[i] < 1:
            floor = (np.float32(1) - familiarity[i]) / np.float32(n_clusters)
            for j in range(u.shape[1]):
                u[i, j] = floor + familiarity[i] * u[i, j]
        # As between points whose members all agree. The last term ranks rows that are equally sure.
        aside = np.float32(0.01) * min(reaches[i], np.float32(100))
        for j in range(u.shape[1]):
            d2[i, j] = max(np.float32(2) - np.float32(2) * u[i, j], np.float32(0)) + aside


@in_place
def _find_leaves(
    nearest: Array,
    shares: Array,
    of_landmarks: Array,
    votes: Array,
    cluster_of: Array,
    labels: Array,
    leaves: Array,
) -> None:
    """The nearest landmark's leaf or, across a border, the row's heaviest leaf in its own cluster."""
    for i in range(len(labels)):
        leaves[i], heaviest = of_landmarks[np.uintp(nearest[i, 0]), 0], np.float32(0)
        if cluster_of[np.uintp(leaves[i])] == labels[i]:
            continue
        for rank in range(nearest.shape[1]):
            for j in range(votes.shape[1]):
                leaf, share = of_landmarks[nearest[i, rank], j], shares[i, rank] * votes[nearest[i, rank], j]
                if cluster_of[leaf] == labels[i] and share > heaviest:
                    leaves[i], heaviest = leaf, share
