"""The core for many clusters, and for balanced ones.

MERGED algorithms.compact.model: Clusters that are the cells of a codebook.

MERGED algorithms.compact.seeding: First centres, from a sample of distinct points.

MERGED algorithms.compact.ward: Ward's merges among too many points to compare in pairs: they are made inside cells of nearby points.

MERGED numerics.bisection: Cutting weighted points into parts of equal weight.
"""

import math
from dataclasses import dataclass, replace

import numpy as np

from bigfkc.algorithms.graph.linkage import by_ward
from bigfkc.model import LEAVES, Answer, ClusterTree, Model, Output
from bigfkc.neighbours.codebook import CANDIDATES, NO_DISTANCE, TABLE_COPIES, Choices, Codebook, rebalanced
from bigfkc.neighbours.k_means import cells_of, in_parts, k_means, nearest_of
from bigfkc.neighbours.lists import Lists
from bigfkc.notes import Choice, Notes
from bigfkc.numerics.centring import Centring
from bigfkc.numerics.coreset import Coreset
from bigfkc.numerics.distances import draw, sq_differences, sq_norms
from bigfkc.numerics.groups import components, group_means, without_gaps
from bigfkc.numerics.memberships import memberships
from bigfkc.protocol import Core, Problem
from bigfkc.stages import Stages
from bigfkc.values import Array

_FUZZIFIERS, _FIRM = (2.0, 1.5, 1.25, 1.1, 1.05, 1.02), 0.7


@dataclass(frozen=True)
class Compact(Core):
    """k-means, whose centres the `lloyd` strategy moves to the means of all the rows."""

    balanced: bool = False
    m: float | None = None

    @property
    def name(self) -> str:
        return "k-means"

    @property
    def sample_size(self) -> int:
        return 100_000

    def fit(self, problem: Problem, *, start: Model | None, rng: np.random.Generator) -> Model:
        frame, k = Centring.of(problem.points), problem.n_clusters
        sample = replace(problem.data, points=frame(problem.points)).merged()
        return self.model(frame, self.seeded(sample, k, rng, problem.stages), np.ones(k), sample.points)

    def memory(self, n_points: int, n_features: int, n_clusters: int) -> int:
        """The centres in float64 or as a table in the making, or one cell's points and their pairs."""
        cell = min(n_points, MOST_MERGED * max(1, n_points // (4 * n_clusters)))
        copies = 4 + TABLE_COPIES * (self.balanced and n_points >= ENOUGH_POINTS * n_clusters)
        merging = 8 * min(n_points, MOST_MERGED) ** 2 + 16 * cell * n_features
        return (600 if self.balanced else 200) * n_points + max(copies * 4 * n_clusters * n_features, merging)

    def seeded(self, sample: Coreset, n_clusters: int, rng: np.random.Generator, stages: Stages) -> Codebook:
        return (by_halving if self.balanced else by_merging)(sample, n_clusters, rng, stages)

    def model(self, frame: Centring, codebook: Codebook, weights: Array, points: Array) -> Model:
        model = CompactModel(frame, codebook, tree_of(codebook, weights), m=self.m or _FUZZIFIERS[0])
        if self.m:
            return model
        listed, d2 = codebook.nearest(points)
        costs = costs_of(d2, codebook.offsets[listed])
        m = next((m for m in _FUZZIFIERS if memberships(costs, m)[:, 0].mean() >= _FIRM), _FUZZIFIERS[-1])
        reason = f"the softest at which a row's own cluster has a membership of about {_FIRM}"
        return replace(model, m=m).noting(Notes((Choice("m", m, reason),)))


_JUST_OVER = 1 + 2**-16


@dataclass(frozen=True, eq=False)
class CompactModel(Model, name="compact-model"):
    """A row has the memberships of fuzzy c-means among its few cheapest centres, and none in the others."""

    frame: Centring
    codebook: Codebook
    cluster_tree: ClusterTree  # each cluster is one leaf

    is_sparse = True

    @property
    def n_clusters(self) -> int:
        return len(self.codebook)

    @property
    def outputs(self) -> tuple[Output, ...]:
        return (LEAVES,)

    @property
    def tree(self) -> ClusterTree:
        return self.cluster_tree

    @property
    def centre_points(self) -> Array:
        return self.frame.origin + self.frame.unit * self.codebook.centres.astype(np.float64)

    @property
    def table_bytes(self) -> int:
        return (TABLE_COPIES + 2 * bool(self.codebook.offsets.any())) * self.codebook.centres.nbytes

    def sq_distances(self, rows: Array) -> Array:
        return self._unframed(sq_differences(self.frame(rows), self.codebook.centres))

    def memberships(self, rows: Array) -> Array:
        return self.shortlisted(rows, 1).all_memberships(self.n_clusters)

    def evaluate(self, rows: Array) -> tuple[Array, Array]:
        return self.sq_distances(rows), self.memberships(rows)

    def answer(self, rows: Array) -> Answer:
        said = self.shortlisted(rows, 1)
        return Answer(self.sq_distances(rows), said.all_memberships(self.n_clusters), said.outputs)

    def shortlisted(self, rows: Array, count: int) -> Answer:
        framed = self.frame(rows)
        listed, d2 = self.codebook.nearest(framed)
        u = memberships(costs_of(d2, self.codebook.offsets[listed]), self.m)
        if count > CANDIDATES:  # the next nearest follow, in a search that does not change the first ones
            more, to_more = self.codebook.nearest(framed, count)
            new = np.argsort((more[:, :, None] == listed[:, None]).any(axis=2), axis=1, kind="stable")
            new = new[:, : more.shape[1] - listed.shape[1]]
            listed = np.c_[listed, np.take_along_axis(more, new, axis=1)]
            d2 = np.c_[d2, np.take_along_axis(to_more, new, axis=1)]
        u = np.pad(u, ((0, 0), (0, listed.shape[1] + 1 - u.shape[1])))
        d2 = self._unframed(np.c_[d2, d2.max(axis=1)])
        return Answer(d2, u, {LEAVES.name: listed[:, 0]}, listed=listed)

    def _unframed(self, d2: Array) -> Array:
        unit = self.frame.unit**2
        return d2 * (np.float32(unit) if 1e-6 < unit < 1e3 else np.float64(unit))


def costs_of(d2: Array, offsets: Array) -> Array:
    """Squared distances plus offsets, less the first's offset. The first is the least, and never tied."""
    costs = (d2 + (offsets - offsets[:, :1])).astype(np.float32)
    np.maximum(costs[:, 1:], costs[:, :1] * _JUST_OVER + 1e-30, out=costs[:, 1:])
    return costs


_LEAVES = 4  # for each cluster, so that hardly a natural group goes without one
_DRAWN_IN = 0.45
_CELL_ROUNDS, _POINTS_PER_CELL = 4, 32
_MOVING_ROUNDS, _SETTLING_ROUNDS, ENOUGH_POINTS = 5, 8, 16
_MEDIAN_ROUNDS, _EVEN = 6, 0.05


def by_merging(sample: Coreset, k: int, rng: np.random.Generator, stages: Stages) -> Codebook:
    """In each of about √k cells, small groups merge by Ward's criterion, the cheapest in any cell first.

    So a cell gets centres by what they save, and no natural group gets two while another has none.
    """
    points, n_cells = sample.points, math.isqrt(k)
    few = points[rng.permutation(len(points))[: _POINTS_PER_CELL * n_cells]]
    coarse = k_means(few, np.ones(len(few)), few[:n_cells], _CELL_ROUNDS, stages)[0]
    share = min(1.0, _LEAVES * k / len(points))  # of a cell's points, that stay as leaves
    cells = cells_within(nearest_of(Lists(coarse), points, stages), points, int(MOST_MERGED / share), rng)

    def merged(job: tuple[Array, np.random.Generator]) -> tuple[Array, Array, Array]:
        stages.check()
        leaves, leaf_of = cells_of(sample[job[0]], math.ceil(share * len(job[0])), job[1])
        return leaf_of, *merges(leaves.points, leaves.weights)

    found = stages.map(merged, zip(cells, rng.spawn(len(cells)), strict=True))
    leaf_of, pairs, n_leaves = np.empty(len(points), np.int64), [], 0
    for own, (leaves, joined, _) in zip(cells, found, strict=True):
        leaf_of[own] = n_leaves + leaves
        pairs.append(n_leaves + joined)
        n_leaves += len(joined) + 1
    cheapest = np.argsort(np.concatenate([costs for _, _, costs in found]), kind="stable")[: n_leaves - k]
    labels = without_gaps(components(np.concatenate(pairs)[cheapest], n_leaves))[leaf_of]
    codebook = Codebook.of(group_means(points, sample.weights, labels), rng, stages)
    return _drawn_in(codebook, np.flatnonzero(np.bincount(labels) == 1), stages)


def _drawn_in(codebook: Codebook, lone: Array, stages: Stages) -> Codebook:
    """Among many features a single row lies farther from the other rows than any mean does, and wins none.

    So these centres go towards their nearest neighbours, but by less than half way.
    """
    centres, others = codebook.centres.copy(), codebook.beside(lone)
    for part in in_parts(np.arange(len(lone))):
        centres[lone[part]] += _DRAWN_IN * (codebook.centres[others[part]] - centres[lone[part]])
    return codebook.moved(centres, stages)


def by_halving(sample: Coreset, k: int, rng: np.random.Generator, stages: Stages) -> Codebook:
    """The medians of parts of equal weight, with offsets that keep the parts equal."""
    points, weights, labels = sample.points, sample.weights, np.empty(len(sample), np.int32)
    for number, own in enumerate(equal_parts(points, weights, np.arange(len(points)), k, rng)):
        labels[own] = number
    centres, choices = _medians(sample, labels)
    codebook, targets = Codebook.of(centres, rng, stages), np.full(k, weights.sum() / k)
    if len(points) < ENOUGH_POINTS * k:  # offsets would only follow the sample's noise
        return codebook
    for turn in range(-_MOVING_ROUNDS, _SETTLING_ROUNDS):
        found = Choices(
            *map(np.concatenate, zip(*stages.map(codebook.nearest, in_parts(points)), strict=True))
        )
        before = codebook.offsets
        codebook, choices = rebalanced(codebook, found, choices, weights, targets, max(turn, 0))
        if turn >= 0 and np.array_equal(before, codebook.offsets):
            break
        sizes = np.bincount(labels := choices.cheapest(codebook.offsets), weights, k)
        if turn < 0 and sizes.all() and np.abs(sizes - targets).sum() < _EVEN * sizes.sum():
            centres, choices = _medians(sample, labels)
            codebook = codebook.moved(centres, stages)
    return codebook


def _medians(sample: Coreset, labels: Array) -> tuple[Array, Choices]:
    """Each group's geometric median, by Weiszfeld's iteration, and its points' one choice of it.

    An equal part may have to span a gap or take in wild rows. Its mean would then lie where no row is.
    """
    d2, parts = np.ones(len(labels), np.float32), in_parts(np.arange(len(labels)))
    for _ in range(_MEDIAN_ROUNDS):
        centres = group_means(sample.points, sample.weights / np.sqrt(d2 + NO_DISTANCE), labels)
        d2 = np.concatenate([sq_norms(sample.points[part] - centres[labels[part]]) for part in parts])
    return centres, Choices(labels[:, None], d2[:, None])


MOST_MERGED = 2048  # points in one cell
_LEVELS = 10, 100, 1000


def cells_within(cell_of: Array, points: Array, most: int, rng: np.random.Generator) -> list[Array]:
    """The indices of each cell's points. A cell of more than `most` is cut into equal parts."""
    cells = np.split(np.argsort(cell_of, kind="stable"), np.cumsum(np.bincount(cell_of))[:-1])
    ones = np.ones(len(points))
    return [
        part
        for own in cells
        if len(own)
        for part in equal_parts(points, ones, own, -(-len(own) // most), rng)
    ]


def merges(points: Array, weights: Array) -> tuple[Array, Array]:
    """Pairs of points that name the groups joined, and what each step adds to the sum of squares, rising."""
    if len(points) < 2:
        return np.empty((0, 2), np.int32), np.empty(0)
    found = by_ward(points, weights)
    # `by_ward` gives the costs up to a factor, and the last merge is the one that rounding affects least.
    last = found.groups(len(found.pairs) - 1) == found.pairs[-1, 0]
    mass = np.array([weights[last].sum(), weights[~last].sum()])
    means = np.array([weights * last, weights * ~last]) @ points / mass[:, None]
    cost = sq_norms(means[:1] - means[1:])[0] / (1 / mass).sum()
    return found.pairs, cost * found.closeness[-1] / found.closeness


def tree_of(codebook: Codebook, weights: Array) -> ClusterTree:
    """The clusters of each of the codebook's lists merge first, and then the lists."""
    centres, k = codebook.centres, len(codebook)
    list_of = codebook.lists.list_of if k > MOST_MERGED else np.zeros(k, np.intp)
    weights = np.maximum(weights / weights.max(), 1e-10)
    cells = cells_within(list_of, centres, MOST_MERGED, np.random.default_rng(0))
    cell_of, pairs, costs = np.empty(k, np.intp), [], []
    for number, own in enumerate(cells):
        cell_of[own], (joined, cost) = number, merges(centres[own], weights[own])
        pairs.append(own[joined])
        costs.append(cost)
    inner = np.concatenate(pairs)[np.argsort(np.concatenate(costs), kind="stable")]
    outer = merges(group_means(centres, weights, cell_of), np.bincount(cell_of, weights))[0]
    order = np.r_[inner, np.array([own[0] for own in cells])[outer]].astype(np.int32)
    levels = (*(level for level in _LEVELS if 2 * level <= k), k)
    return ClusterTree(order, np.arange(k, dtype=np.int32), levels)


_FEW, _ROUNDS, _TILE = 2048, 3, 8192


def equal_parts(
    points: Array, weights: Array, members: Array, n_parts: int, rng: np.random.Generator
) -> list[Array]:
    """The `members`, at least `n_parts` indices of points, in that many compact parts. None is empty.

    Each cut runs across the line between two means, as near to their border as whole parts allow.
    """
    parts, waiting = [], [(members, n_parts)]
    while waiting:
        own, count = waiting.pop()
        if count == 1:
            parts.append(own)
            continue
        line, share = _two_means(points[own[:: 1 + len(own) // _FEW]], rng)
        along = [points[own[first : first + _TILE]] @ line for first in range(0, len(own), _TILE)]
        own = own[np.argsort(np.concatenate(along), kind="stable")]
        fewest = max(1, count // 8)
        lower, mass = min(max(round(share * count), fewest), count - fewest), np.cumsum(weights[own])
        cut = int(np.searchsorted(mass - weights[own] / 2, mass[-1] * lower / count))
        cut = min(max(cut, lower), len(own) - (count - lower))
        waiting += [(own[cut:], count - lower), (own[:cut], lower)]
    return parts


def _two_means(points: Array, rng: np.random.Generator) -> tuple[Array, float]:
    """The direction from one mean to the other, and the first one's share of the points."""
    points = points - points[rng.integers(len(points))]
    low, high = points[0] * 0, points[draw(sq_norms(points), 1, rng)[0]]
    for _ in range(_ROUNDS):
        upper = (points @ (high - low) > (high + low) @ (high - low) / 2).astype(np.float32)
        if not 0 < (n_upper := upper.sum()) < len(points):
            break
        low, high = (1 - upper) @ points / (len(points) - n_upper), upper @ points / n_upper
    return high - low, 1 - float(n_upper) / len(points)
