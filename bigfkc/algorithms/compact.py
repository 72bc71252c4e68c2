"""The k-means core, for many clusters and for balanced ones. Its clusters are the cells of a codebook.

The first centres come from a sample of distinct points: by Ward's merges or, for balanced clusters, by
bisecting the sample into parts of equal weight. There are too many points to compare in pairs, so Ward's
merges are made inside cells of nearby points.
"""

import math
from dataclasses import dataclass, replace

import numpy as np

from bigfkc.algorithms.graph.linkage import merge_by_ward
from bigfkc.model import LEAVES, Answer, ClusterTree, Model, Output
from bigfkc.neighbours.codebook import (
    N_CANDIDATES,
    SQ_DISTANCE_EPSILON,
    TABLE_COPIES,
    CandidateClusters,
    Codebook,
    rebalance_codebook,
)
from bigfkc.neighbours.k_means import assign_nearest, build_coreset_with_cells, k_means, split_rows
from bigfkc.neighbours.lists import Lists
from bigfkc.notes import Choice, Notes
from bigfkc.numerics.centring import Centring
from bigfkc.numerics.coreset import Coreset
from bigfkc.numerics.distances import draw_weighted, sq_differences, sq_norms
from bigfkc.numerics.groups import group_means, label_components, renumber_groups
from bigfkc.numerics.memberships import memberships
from bigfkc.protocol import Core, Problem
from bigfkc.stages import Stages
from bigfkc.values import Array

# An automatic m is the first of these at which the mean top membership reaches the minimum.
_FUZZIFIERS = (2.0, 1.5, 1.25, 1.1, 1.05, 1.02)
_MIN_TOP_MEMBERSHIP = 0.7
_MIN_COST_RATIO = 1 + 2**-16  # Other clusters cost at least this multiple of a row's first, to avoid ties.
_TREE_LEVELS = (10, 100, 1000)

# These settings are for seeding by Ward's merges.
_MAX_MERGED_POINTS = 2048  # One cell merges at most this many points.
_LEAVES_PER_CLUSTER = 4  # With this many, hardly any natural group goes without a leaf.
_COARSE_POINTS_PER_CELL = 32
_COARSE_ROUNDS = 4
_SINGLETON_SHIFT = 0.45

# These settings are for seeding balanced clusters.
_MIN_POINTS_FOR_OFFSETS = 16  # With fewer points for each cluster, offsets would only follow the noise.
_MOVING_ROUNDS = 5
_SETTLING_ROUNDS = 8
_MAX_IMBALANCE = 0.05  # Centres move only while the sizes miss their targets by less than this share.
_MEDIAN_ROUNDS = 6
_TWO_MEANS_POINTS = 2048
_TWO_MEANS_ROUNDS = 3
_TILE_ROWS = 8192


@dataclass(frozen=True)
class CompactCore(Core):
    """A k-means core, whose centres the `lloyd` strategy moves to the means of all the rows."""

    balanced: bool = False
    m: float | None = None

    @property
    def name(self) -> str:
        return "k-means"

    @property
    def sample_size(self) -> int:
        return 100_000

    def fit(self, problem: Problem, *, start: Model | None, rng: np.random.Generator) -> Model:
        frame = Centring.fit(problem.points)
        sample = replace(problem.data, points=frame(problem.points)).merge_duplicates()
        codebook = self.seed_codebook(sample, problem.n_clusters, rng, problem.stages)
        return self.model(frame, codebook, np.ones(problem.n_clusters), sample.points)

    def memory(self, n_points: int, n_features: int, n_clusters: int) -> int:
        point_arrays = (600 if self.balanced else 200) * n_points
        n_copies = 4  # These cover the centres in float64, or a search table while it is built.
        if self.balanced and n_points >= _MIN_POINTS_FOR_OFFSETS * n_clusters:
            n_copies += TABLE_COPIES
        centres = n_copies * 4 * n_clusters * n_features
        points_per_leaf = max(1, n_points // (_LEAVES_PER_CLUSTER * n_clusters))
        cell_points = 16 * min(n_points, _MAX_MERGED_POINTS * points_per_leaf) * n_features
        cell_pairs = 8 * min(n_points, _MAX_MERGED_POINTS) ** 2
        return point_arrays + max(centres, cell_points + cell_pairs)

    def seed_codebook(
        self, sample: Coreset, n_clusters: int, rng: np.random.Generator, stages: Stages
    ) -> Codebook:
        if self.balanced:
            return _seed_by_bisection(sample, n_clusters, rng, stages)
        return _seed_by_merging(sample, n_clusters, rng, stages)

    def model(self, frame: Centring, codebook: Codebook, weights: Array, points: Array) -> Model:
        model = CompactModel(frame, codebook, _build_tree(codebook, weights), m=self.m or _FUZZIFIERS[0])
        if self.m:
            return model
        listed, d2 = codebook.find_nearest(points)
        costs = _add_offsets(d2, codebook.offsets[listed])
        crisp_enough = (m for m in _FUZZIFIERS if memberships(costs, m)[:, 0].mean() >= _MIN_TOP_MEMBERSHIP)
        m = next(crisp_enough, _FUZZIFIERS[-1])
        reason = f"the softest at which a row's own cluster has a membership of about {_MIN_TOP_MEMBERSHIP}"
        return replace(model, m=m).noting(Notes((Choice("m", m, reason),)))


@dataclass(frozen=True, eq=False)
class CompactModel(Model, name="compact-model"):
    """A row has the memberships of fuzzy c-means among its few cheapest centres, and none in the others."""

    frame: Centring
    codebook: Codebook
    cluster_tree: ClusterTree  # Each cluster is one leaf.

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
        copies_for_offsets = 2 if self.codebook.offsets.any() else 0
        return (TABLE_COPIES + copies_for_offsets) * self.codebook.centres.nbytes

    def sq_distances(self, rows: Array) -> Array:
        return self._to_input_units(sq_differences(self.frame(rows), self.codebook.centres))

    def memberships(self, rows: Array) -> Array:
        return self.shortlisted(rows, 1).all_memberships(self.n_clusters)

    def evaluate(self, rows: Array) -> tuple[Array, Array]:
        return self.sq_distances(rows), self.memberships(rows)

    def answer(self, rows: Array) -> Answer:
        shortlist = self.shortlisted(rows, 1)
        return Answer(self.sq_distances(rows), shortlist.all_memberships(self.n_clusters), shortlist.outputs)

    def shortlisted(self, rows: Array, count: int) -> Answer:
        framed = self.frame(rows)
        listed, d2 = self.codebook.find_nearest(framed)
        u = memberships(_add_offsets(d2, self.codebook.offsets[listed]), self.m)
        if count > N_CANDIDATES:
            # The next nearest come from a second search, so that `count` cannot change the first ones.
            extra, extra_d2 = self.codebook.find_nearest(framed, count)
            is_listed = (extra[:, :, None] == listed[:, None]).any(axis=2)
            n_added = extra.shape[1] - listed.shape[1]
            added = np.argsort(is_listed, axis=1, kind="stable")[:, :n_added]
            listed = np.c_[listed, np.take_along_axis(extra, added, axis=1)]
            d2 = np.c_[d2, np.take_along_axis(extra_d2, added, axis=1)]
        # The last column of both tables stands for all the clusters that a row does not list.
        u = np.pad(u, ((0, 0), (0, listed.shape[1] + 1 - u.shape[1])))
        d2 = self._to_input_units(np.c_[d2, d2.max(axis=1)])
        return Answer(d2, u, {LEAVES.name: listed[:, 0]}, listed=listed)

    def _to_input_units(self, d2: Array) -> Array:
        unit = self.frame.unit**2
        return d2 * (np.float32(unit) if 1e-6 < unit < 1e3 else np.float64(unit))


def _add_offsets(d2: Array, offsets: Array) -> Array:
    """Return the costs: d2 plus offsets, less the first column's offset. The first is strictly the least."""
    costs = (d2 + (offsets - offsets[:, :1])).astype(np.float32)
    np.maximum(costs[:, 1:], costs[:, :1] * _MIN_COST_RATIO + 1e-30, out=costs[:, 1:])
    return costs


def _build_tree(codebook: Codebook, weights: Array) -> ClusterTree:
    """Merge the clusters within each of the codebook's lists, and then merge the lists."""
    centres = codebook.centres
    k = len(codebook)
    lists = codebook.lists.list_of if k > _MAX_MERGED_POINTS else np.zeros(k, np.intp)
    weights = np.maximum(weights / weights.max(), 1e-10)
    cells = _split_cells(lists, centres, _MAX_MERGED_POINTS, np.random.default_rng(0))
    cell_labels = np.empty(k, np.intp)
    pairs, costs = [], []
    for number, cell in enumerate(cells):
        cell_labels[cell] = number
        cell_pairs, cell_costs = _find_ward_merges(centres[cell], weights[cell])
        pairs.append(cell[cell_pairs])
        costs.append(cell_costs)
    within_cells = np.concatenate(pairs)[np.argsort(np.concatenate(costs), kind="stable")]
    cell_means = group_means(centres, weights, cell_labels)
    between_cells, _ = _find_ward_merges(cell_means, np.bincount(cell_labels, weights))
    first_clusters = np.array([cell[0] for cell in cells])
    merges = np.r_[within_cells, first_clusters[between_cells]].astype(np.int32)
    levels = [level for level in _TREE_LEVELS if 2 * level <= k]
    return ClusterTree(merges, np.arange(k, dtype=np.int32), (*levels, k))


def _seed_by_merging(sample: Coreset, k: int, rng: np.random.Generator, stages: Stages) -> Codebook:
    """Merge small groups (leaves) by Ward's criterion within about √k cells, the cheapest in any cell first.

    So a cell gets centres according to what they save, and no natural group gets two while another has none.
    """
    points = sample.points
    n_cells = math.isqrt(k)
    subsample = points[rng.permutation(len(points))[: _COARSE_POINTS_PER_CELL * n_cells]]
    coarse = k_means(subsample, np.ones(len(subsample)), subsample[:n_cells], _COARSE_ROUNDS, stages)[0]
    leaves_per_point = min(1.0, _LEAVES_PER_CLUSTER * k / len(points))
    max_cell_size = int(_MAX_MERGED_POINTS / leaves_per_point)
    cells = _split_cells(assign_nearest(Lists(coarse), points, stages), points, max_cell_size, rng)

    def merge_cell(job: tuple[Array, np.random.Generator]) -> tuple[Array, Array, Array]:
        stages.check()
        cell, cell_rng = job
        leaves, cell_leaves = build_coreset_with_cells(
            sample[cell], math.ceil(leaves_per_point * len(cell)), cell_rng
        )
        return cell_leaves, *_find_ward_merges(leaves.points, leaves.weights)

    merged_cells = stages.map(merge_cell, zip(cells, rng.spawn(len(cells)), strict=True))
    point_leaves = np.empty(len(points), np.int64)
    pairs, costs = [], []
    n_leaves = 0
    for cell, (cell_leaves, cell_pairs, cell_costs) in zip(cells, merged_cells, strict=True):
        point_leaves[cell] = n_leaves + cell_leaves
        pairs.append(n_leaves + cell_pairs)
        costs.append(cell_costs)
        n_leaves += len(cell_pairs) + 1
    cheapest = np.argsort(np.concatenate(costs), kind="stable")[: n_leaves - k]
    labels = renumber_groups(label_components(np.concatenate(pairs)[cheapest], n_leaves))[point_leaves]
    codebook = Codebook.from_centres(group_means(points, sample.weights, labels), rng, stages)
    return _shift_singletons(codebook, np.flatnonzero(np.bincount(labels) == 1), stages)


def _shift_singletons(codebook: Codebook, singletons: Array, stages: Stages) -> Codebook:
    """Move the centres that are single points towards their nearest neighbours, by less than half way.

    With many features, a single row lies farther from the other rows than any mean does, and wins none.
    """
    centres = codebook.centres.copy()
    neighbours = codebook.find_neighbours(singletons)
    for part in split_rows(np.arange(len(singletons))):
        moved = singletons[part]
        centres[moved] += _SINGLETON_SHIFT * (codebook.centres[neighbours[part]] - centres[moved])
    return codebook.with_centres(centres, stages)


def _split_cells(labels: Array, points: Array, max_size: int, rng: np.random.Generator) -> list[Array]:
    """Return the indices of each cell's points. A cell of more than `max_size` is cut into equal parts."""
    ones = np.ones(len(points))
    cells = []
    for cell in np.split(np.argsort(labels, kind="stable"), np.cumsum(np.bincount(labels))[:-1]):
        if len(cell):
            cells += _cut_into_equal_parts(points, ones, cell, math.ceil(len(cell) / max_size), rng)
    return cells


def _find_ward_merges(points: Array, weights: Array) -> tuple[Array, Array]:
    """Return the merges, as pairs of points that name the groups, and their costs in ascending order.

    A merge's cost is what it adds to the sum of squares.
    """
    if len(points) < 2:
        return np.empty((0, 2), np.int32), np.empty(0)
    tree = merge_by_ward(points, weights)
    # The tree has the costs up to a factor. The last merge gives that factor, as rounding affects it least.
    in_first = tree.replay_merges(len(tree.pairs) - 1) == tree.pairs[-1, 0]
    sizes = np.array([weights[in_first].sum(), weights[~in_first].sum()])
    means = np.array([weights * in_first, weights * ~in_first]) @ points / sizes[:, None]
    last_cost = sq_norms(means[:1] - means[1:])[0] / (1 / sizes).sum()
    return tree.pairs, last_cost * tree.closeness[-1] / tree.closeness


def _seed_by_bisection(sample: Coreset, k: int, rng: np.random.Generator, stages: Stages) -> Codebook:
    """Return the medians of k parts of equal weight, with offsets that keep the parts equal."""
    points, weights = sample.points, sample.weights
    labels = np.empty(len(sample), np.int32)
    for number, part in enumerate(_cut_into_equal_parts(points, weights, np.arange(len(points)), k, rng)):
        labels[part] = number
    centres, choices = _find_medians(sample, labels)
    codebook = Codebook.from_centres(centres, rng, stages)
    if len(points) < _MIN_POINTS_FOR_OFFSETS * k:
        return codebook
    targets = np.full(k, weights.sum() / k)
    # The centres may move while `turn` is negative. After that, only the offsets change.
    for turn in range(-_MOVING_ROUNDS, _SETTLING_ROUNDS):
        candidates = _search_codebook(codebook, points, stages)
        previous_offsets = codebook.offsets
        codebook, choices = rebalance_codebook(codebook, candidates, choices, weights, targets, max(turn, 0))
        if turn >= 0 and np.array_equal(previous_offsets, codebook.offsets):
            break
        labels = choices.assign_cheapest(codebook.offsets)
        sizes = np.bincount(labels, weights, k)
        if turn < 0 and sizes.all() and np.abs(sizes - targets).sum() < _MAX_IMBALANCE * sizes.sum():
            centres, choices = _find_medians(sample, labels)
            codebook = codebook.with_centres(centres, stages)
    return codebook


def _search_codebook(codebook: Codebook, points: Array, stages: Stages) -> CandidateClusters:
    listed, d2 = zip(*stages.map(codebook.find_nearest, split_rows(points)), strict=True)
    return CandidateClusters(np.concatenate(listed), np.concatenate(d2))


def _find_medians(sample: Coreset, labels: Array) -> tuple[Array, CandidateClusters]:
    """Return each group's geometric median, by Weiszfeld's iteration, and that median as its points' choice.

    An equal part may have to span a gap or take in outliers. Its mean would then lie where no row is.
    """
    d2 = np.ones(len(labels), np.float32)
    parts = split_rows(np.arange(len(labels)))
    for _ in range(_MEDIAN_ROUNDS):
        centres = group_means(sample.points, sample.weights / np.sqrt(d2 + SQ_DISTANCE_EPSILON), labels)
        d2 = np.concatenate([sq_norms(sample.points[part] - centres[labels[part]]) for part in parts])
    return centres, CandidateClusters(labels[:, None], d2[:, None])


def _cut_into_equal_parts(
    points: Array, weights: Array, indices: Array, n_parts: int, rng: np.random.Generator
) -> list[Array]:
    """Cut at least `n_parts` indices of points into that many compact parts of equal weight, none empty.

    Each cut runs across the line between two means, as near to their border as whole parts allow.
    """
    parts = []
    pending = [(indices, n_parts)]
    while pending:
        group, count = pending.pop()
        if count == 1:
            parts.append(group)
            continue
        direction, lower_share = _fit_two_means(points[group[:: 1 + len(group) // _TWO_MEANS_POINTS]], rng)
        tile_starts = range(0, len(group), _TILE_ROWS)
        projections = [points[group[first : first + _TILE_ROWS]] @ direction for first in tile_starts]
        group = group[np.argsort(np.concatenate(projections), kind="stable")]
        min_parts = max(1, count // 8)
        n_lower = min(max(round(lower_share * count), min_parts), count - min_parts)
        n_upper = count - n_lower
        cumulative = np.cumsum(weights[group])
        cut = int(np.searchsorted(cumulative - weights[group] / 2, cumulative[-1] * n_lower / count))
        cut = min(max(cut, n_lower), len(group) - n_upper)  # Each side needs a point for each of its parts.
        pending += [(group[cut:], n_upper), (group[:cut], n_lower)]
    return parts


def _fit_two_means(points: Array, rng: np.random.Generator) -> tuple[Array, float]:
    """Return the direction from one mean to the other, and the first one's share of the points."""
    points = points - points[rng.integers(len(points))]
    low = points[0] * 0
    high = points[draw_weighted(sq_norms(points), 1, rng)[0]]
    for _ in range(_TWO_MEANS_ROUNDS):
        is_upper = (points @ (high - low) > (high + low) @ (high - low) / 2).astype(np.float32)
        n_upper = is_upper.sum()
        if not 0 < n_upper < len(points):
            break
        low = (1 - is_upper) @ points / (len(points) - n_upper)
        high = is_upper @ points / n_upper
    return high - low, 1 - float(n_upper) / len(points)
