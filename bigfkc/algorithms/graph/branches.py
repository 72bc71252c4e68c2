"""The members' common tree, the evidence for each of its branches, and the choice of clusters among them.

A branch is strong if every member has a group like it that lasts long, if few edges leave it, and if the data
is sparser at its border than inside. The clusters are the branches of most worth, where worth grows with
evidence and size. So a giant stays whole unless its parts are strong, and a speck needs no help from others.
docs/graph-kernel.md says what each term is for, and how the numbers were chosen.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from scipy import sparse

from bigfkc.algorithms.graph.linkage import Merges, by_average
from bigfkc.algorithms.graph.members import Member, MicroClusters
from bigfkc.algorithms.graph.model import MOST_TRACED
from bigfkc.algorithms.graph.neighbour_graph import CLOSE_NEIGHBOURS, NeighbourGraph, between_groups
from bigfkc.numerics.groups import group_means, indicator, without_gaps
from bigfkc.numerics.lanes import in_place
from bigfkc.values import Array


class Calibration(NamedTuple):
    """Lives have another scale in members that work by density than in those that work by layout."""

    gap_power: float  # of the spacing at a branch's border, over that inside
    dimension_power: float  # the fewer dimensions the data fills, the more lasting groups chance makes
    least: float  # evidence that chance does not give
    undivided: float  # the worth for each point of leaving the data, or a giant, whole


_LAYOUT = Calibration(2.0, 1.2, 0.02, 0.45)
_DENSITY = Calibration(0.0, 0.7, 0.55, 0.32)
_CLOSURE_POWER = 5.7  # of the share of a branch's edges that stay inside it
_WIDEST_GAP = 0.75  # a log ratio of spacings, beyond which a gap counts no more
_CLEAR = 7.0  # evidence that makes a small branch a cluster wherever it hangs. More than this adds little.
_SPECK = 0.13  # of its host's size
_SIZE_POWER = 0.72  # below 1, so that a group of strong clusters is divided
_REST_POWER = 1.7  # a branch that holds most of the data has little to stand apart from
# Sizes like those of the clusters that hold most of the data are preferred, by at most 3.5 times.
_PRIOR_POWER, _PRIOR_FLOOR, _PRIOR_WIDTH, _PRIOR_TILT = 0.55, 0.11, 0.35, 1.4
_FORCED_MERIT = 0.15  # of a branch without any evidence, when the number of clusters is given
_TILE_ROWS = 256


@dataclass(frozen=True, eq=False)
class Branches:
    """Arrays have an entry for each node of the tree."""

    leaves: MicroClusters
    tree: Merges
    sizes: Array  # in points
    shares: Array  # of the weight
    persistence: Array  # (n_members, n_nodes): the lives of each member's groups, as far as they match
    isolation: Array  # what the graph says, as a factor on the persistence
    calibration: Calibration

    @classmethod
    def of(cls, graph: NeighbourGraph, members: Sequence[Member]) -> Self:
        leaves = _common_leaves(graph, members)
        leaf_of = leaves.of_points
        tree = _common_tree(leaf_of, members)
        places = tree.places[leaf_of]
        persistence = np.array([match(places, tree.spans, member).persistence for member in members])
        sizes = tree.sums(np.bincount(leaf_of, graph.counts))
        shares = tree.sums(np.bincount(leaf_of, graph.data.weights))

        calibration = _DENSITY if graph.thin else _LAYOUT
        closure, gap = _borders(graph, tree, places)
        isolation = closure**_CLOSURE_POWER * np.exp(calibration.gap_power * gap)
        isolation *= (graph.dimension / 8) ** calibration.dimension_power
        # A few points keep their edges to themselves more easily, since every member shares the graph.
        isolation *= sizes / (sizes + graph.nearest.shape[1] / 4)
        return cls(leaves, tree, sizes, shares / shares[-1], persistence, isolation, calibration)

    def evidence(self, members: slice = slice(None)) -> Array:
        """The mean is geometric, so a group that only some of these members find has little."""
        offset = 0.05
        persistence = np.exp(np.log(self.persistence[members] + offset).mean(axis=0)) - offset
        return np.maximum(persistence, 0) * self.isolation


def _common_leaves(graph: NeighbourGraph, members: Sequence[Member]) -> MicroClusters:
    """The finest member's micro-clusters, with the edges of the whole graph."""
    parts = max((member.parts for member in members), key=len)
    leaf_of = without_gaps(parts.of_points)
    means = group_means(graph.data.points, np.ones(len(leaf_of)), leaf_of)
    layout = None if parts.layout is None else parts.layout[np.unique(parts.of_points)]
    return MicroClusters.of(leaf_of, means, between_groups(graph.edges, leaf_of), layout)


def _common_tree(leaf_of: Array, members: Sequence[Member]) -> Merges:
    """Average linkage on the kernel K(x, y) = the mean height at which the members put x and y together."""
    sizes = np.bincount(leaf_of)
    averaging = indicator(leaf_of, 1 / sizes[leaf_of]).T.tocsr()
    kernel = np.zeros((len(sizes), len(sizes)), np.float32)
    for member in members:
        overlap = averaging @ indicator(member.point_places, n_groups=len(member.parts))
        heights = member.heights.astype(np.float32)[member.tree.common_ancestors()]
        for first in range(0, len(sizes), _TILE_ROWS):
            tile = slice(first, first + _TILE_ROWS)
            kernel[tile] += (overlap @ (overlap[tile] @ heights).T).T
    kernel += 1 - kernel.min()
    return by_average(kernel, sizes)


def _borders(graph: NeighbourGraph, tree: Merges, places: Array) -> tuple[Array, Array]:
    """For each branch, the share of its edges that stay inside, and the log of the gap at its border.

    Both are measured by weight. Otherwise a piece of a giant that was sampled densely would look like a
    cluster, and be sampled densely again.
    """
    ancestors, leaf_of, weights = tree.common_ancestors(), np.argsort(tree.places)[places], graph.data.weights

    def total_and_leaving(starts: Array, ends: Array, values: Array) -> tuple[Array, Array]:
        """The sums over the edges that start in each branch, and over those of them that end outside it."""
        total = tree.sums(np.bincount(leaf_of[starts], values, tree.n_leaves))
        inside = np.bincount(ancestors[places[starts], places[ends]], values, len(total)).tolist()
        for node, (left, right) in enumerate(tree.children.tolist(), tree.n_leaves):
            inside[node] += inside[left] + inside[right]
        return total, total - inside

    edges = graph.edges.tocoo()
    flows = edges.data * np.maximum(weights[edges.row], weights[edges.col])
    total, leaving = total_and_leaving(edges.row, edges.col, flows)
    closure = np.clip(1 - leaving / total, 0, 1)

    # As in HDBSCAN, an edge is as long as the larger of its ends' core distances, if that is longer.
    close = graph.nearest[:, : CLOSE_NEIGHBOURS - 1]
    lengths = np.log(graph.distances + np.float32(1e-12))
    cores = lengths[:, close.shape[1] - 1]
    crowding = np.log(weights + weights[close].sum(axis=1)) / graph.dimension
    inner = tree.sums(np.bincount(leaf_of, cores - crowding)) / tree.sums(np.bincount(leaf_of))
    starts, ranks = np.nonzero(places[graph.nearest] != places[:, None])
    ends = graph.nearest[starts, ranks]
    lengths = np.maximum(lengths[starts, ranks], np.maximum(cores[starts], cores[ends]))
    lengths = np.tile(lengths - np.maximum(crowding[starts], crowding[ends]), 2)
    starts, ends = np.r_[starts, ends], np.r_[ends, starts]
    n_leaving = total_and_leaving(starts, ends, np.ones(len(starts)))[1]
    border = total_and_leaving(starts, ends, lengths)[1] / np.maximum(n_leaving, 1)
    return closure, np.where(n_leaving > 0, np.clip(border - inner, -1, _WIDEST_GAP), _WIDEST_GAP)


class Match(NamedTuple):
    """How some groups of points appear in a member's tree. Each array has an entry for each group."""

    node: Array  # with the highest Jaccard index
    jaccard: Array
    persistence: Array  # Σ life · Jaccard⁴ over all the nodes, so stray leaves do not cut a life short


def match(places: Array, spans: Array, member: Member) -> Match:
    """Each group is the points whose place lies in its span."""
    shape = spans.max() + 1, len(member.parts) + 1
    ones = np.ones(len(places), np.float32)
    table = sparse.coo_array((ones, (places + 1, member.point_places + 1)), shape).toarray()
    table.cumsum(axis=0, out=table)
    table.cumsum(axis=1, out=table)
    found = Match(np.zeros(spans.shape[1], np.intp), np.zeros(spans.shape[1]), np.zeros(spans.shape[1]))
    starts, stops = member.tree.spans
    _match(table, *spans, starts, stops, table[-1, stops] - table[-1, starts], member.lives, *found)
    return found


@in_place
def _match(
    table: Array,
    tops: Array,
    bottoms: Array,
    starts: Array,
    stops: Array,
    sizes: Array,
    lives: Array,
    best: Array,
    jaccard: Array,
    persistence: Array,
) -> None:
    """`table` holds running sums of the points, by their place in the groups and in the member."""
    for group in range(len(tops)):
        top, bottom = table[tops[group]], table[bottoms[group]]
        size = bottom[-1] - top[-1]
        for node in range(len(starts)):
            start, stop = np.uintp(starts[node]), np.uintp(stops[node])
            both = (bottom[stop] - top[stop]) - (bottom[start] - top[start])
            if both > 0:
                index = both / (size + sizes[node] - both)
                persistence[group] += lives[node] * index**4
                if index > jaccard[group]:
                    best[group], jaccard[group] = node, index


@dataclass(frozen=True)
class Request:
    fewest: int  # clusters
    most: int
    least_share: float  # of the weight, in any cluster


@dataclass(frozen=True, eq=False)
class Selection:
    labels: Array  # (n_leaves,)
    n_shown: int  # the number of clusters that the data shows, whatever was asked for
    n_finer: int  # the number that there would be if clusters with strong parts were divided
    scores: Array  # for each number of clusters from 0, the most worth that so many can have


def choose_clusters(branches: Branches, evidence: Array, request: Request) -> Selection:
    """The clusters that the data shows or, if they are too few or too many, the best that the request allows."""
    sizes, tree = branches.sizes, branches.tree
    merit, is_heavy = _merit(branches, evidence), branches.shares >= request.least_share
    worth = np.where(is_heavy & (evidence > branches.calibration.least), sizes**_SIZE_POWER * merit, -np.inf)
    worth[-1] = sizes[-1] ** _SIZE_POWER * branches.calibration.undivided
    main, scores = _select_with_size_prior(branches, worth)
    # A speck may join a giant before the giant is whole, and is then a branch inside it.
    is_speck = (evidence > _CLEAR) & (_share_of_host(branches, main) < _SPECK)
    specks = _best_branches(tree, np.where(is_speck, worth, -np.inf))[0]
    nodes = np.r_[_loose_groups(branches, main, request.least_share), main, specks]
    n_shown = len(np.unique(tree.owners(nodes)[tree.owners(nodes) >= 0]))

    k = int(np.clip(n_shown, request.fewest, request.most))
    if k != n_shown:
        # Any branch may serve now, but a weak one only takes a cluster that no real group has a use for.
        specks = specks if k > n_shown else specks[:0]
        in_speck = tree.sums(tree.owners(specks) < 0) == 0
        forced = np.sqrt(sizes * (merit + _FORCED_MERIT)) * np.where(is_heavy, 1, 1e-6)
        main = _select_with_size_prior(branches, np.where(in_speck, -np.inf, forced), k - len(specks))[0]
        nodes = np.r_[main, specks]

    is_part = (evidence > branches.calibration.undivided) & (_share_of_host(branches, nodes) < 0.75)
    parts = _best_branches(tree, np.where(is_part, worth, -np.inf))[0]
    hosts = _hosts(tree, nodes)[parts]
    labels = without_gaps(branches.leaves.filled(tree.owners(nodes)))
    return Selection(labels, n_shown, k + len(parts) - len(np.unique(hosts)), scores / scores.max())


def _merit(branches: Branches, evidence: Array) -> Array:
    """The worth of a branch, apart from its size."""
    strength = evidence / (1 + evidence / _CLEAR)
    rest = 1.001 - branches.sizes / branches.sizes[-1]
    # The discount stops where a giant is worth as much as undivided data, or chance would cut it up.
    floor = branches.calibration.undivided * np.minimum(strength / 4.7, 1)
    return np.maximum(strength * rest**_REST_POWER, floor)


def _hosts(tree: Merges, nodes: Array) -> Array:
    """For each branch, the position in `nodes` of the one that holds its first leaf, or -1."""
    return tree.owners(nodes)[np.argsort(tree.places)][tree.spans[0]]


def _share_of_host(branches: Branches, nodes: Array) -> Array:
    """Each branch's size over that of the node that it lies in. It is 1 or more for any other branch."""
    return branches.sizes / np.r_[branches.sizes[nodes], 1][_hosts(branches.tree, nodes)]


def _loose_groups(branches: Branches, nodes: Array, least_share: float) -> Array:
    """The large branches that mostly lie in none of these. A loose group has no evidence of its own."""
    tree, sizes = branches.tree, branches.sizes
    is_free = tree.owners(nodes) < 0
    free_size, free_share = (tree.sums(own[: tree.n_leaves] * is_free) for own in (sizes, branches.shares))
    half_a_cluster = sizes[-1] / (len(nodes) + 1) / 2
    is_loose = (free_size > 2 / 3 * sizes) & (free_size > max(half_a_cluster, CLOSE_NEIGHBOURS))
    return _best_branches(tree, np.where(is_loose & (free_share >= least_share), sizes**2, -np.inf))[0]


def _select_with_size_prior(
    branches: Branches, worth: Array, count: int | None = None
) -> tuple[Array, Array]:
    """As `_best_branches`. Where a branch and its parts are about as good, other clusters' sizes settle it."""
    sizes, tree = branches.sizes, branches.tree
    nodes, scores = _best_branches(tree, worth, count)
    for _ in range(2 if nodes[-1] < len(sizes) - 1 else 0):
        offsets = (np.log(sizes)[:, None] - np.log(sizes[nodes])).astype(np.float32) / _PRIOR_WIDTH
        likeness = np.average(np.exp(-0.5 * offsets**2), axis=1, weights=sizes[nodes] ** _PRIOR_TILT)
        favoured = worth * (_PRIOR_FLOOR + likeness) ** _PRIOR_POWER
        favoured[-1] = -np.inf  # the data does divide
        nodes, scores = _best_branches(tree, favoured, count)
    return nodes, scores


def _best_branches(tree: Merges, worth: Array, count: int | None = None) -> tuple[Array, Array]:
    """The disjoint branches of most worth, and the most worth for each number of them from 0.

    There are `count` of them, if it is given.
    """
    most = min(count or MOST_TRACED, tree.n_leaves, int(np.isfinite(worth).sum()))
    totals = np.full((len(worth), most + 1), -np.inf, np.float32)
    on_left, room = np.zeros(totals.shape, np.int16), np.zeros(len(worth), np.intp)
    _share_out(tree.children, worth.astype(np.float32), totals, on_left, room)
    nodes, pending = [], [(len(worth) - 1, min(count or int(totals[-1].argmax()), room[-1]))]
    while pending:
        node, wanted = pending.pop()
        if on_left[node, wanted] < 0:
            nodes.append(node)
        elif wanted:
            left, right = tree.children[node - tree.n_leaves]
            pending += [(left, on_left[node, wanted]), (right, wanted - on_left[node, wanted])]
    return np.sort(np.array(nodes, np.intp)), totals[-1, : room[-1] + 1].copy()


@in_place
def _share_out(children: Array, worth: Array, totals: Array, on_left: Array, room: Array) -> None:
    """A knapsack on the tree. `totals[node, j]` is the most worth of j disjoint branches in that node.

    `on_left` says how many of them lie in its left child, or is -1 for the node itself.
    """
    n_leaves, most = len(children) + 1, totals.shape[1] - 1
    for node in range(len(worth)):
        totals[node, 0] = 0
        if node >= n_leaves:
            left, right = children[node - n_leaves, 0], children[node - n_leaves, 1]
            room[node] = min(room[left] + room[right], most)
            for i in range(room[left] + 1):
                for j in range(min(room[right], most - i) + 1):
                    if totals[left, i] + totals[right, j] > totals[node, i + j]:
                        totals[node, i + j] = totals[left, i] + totals[right, j]
                        on_left[node, i + j] = i
        if most > 0 and worth[node] > totals[node, 1]:
            totals[node, 1], on_left[node, 1] = worth[node], -1
            room[node] = max(room[node], 1)
