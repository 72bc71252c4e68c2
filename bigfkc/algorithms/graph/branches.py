"""The members' common tree, and the evidence that each of its branches is a cluster.

A branch is strong if every member has a group like it that lasts long, if few edges leave it, and if the data
is sparser at its border than inside. docs/graph-kernel.md explains each term, and how it was calibrated.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple, Self

import numpy as np
from scipy import sparse

from bigfkc.algorithms.graph.linkage import Merges, by_average
from bigfkc.algorithms.graph.members import Member, MicroClusters
from bigfkc.algorithms.graph.neighbour_graph import CLOSE_NEIGHBOURS, NeighbourGraph, between_groups
from bigfkc.numerics.groups import group_means, indicator, without_gaps
from bigfkc.numerics.lanes import in_place
from bigfkc.stages import Stages
from bigfkc.values import Array


class Calibration(NamedTuple):
    """How evidence is weighed. Lives have another scale in members that work by density than by layout."""

    closure_power: float
    gap_power: float
    widest_gap: float  # beyond which a gap counts no more
    dimension_power: float  # the fewer dimensions the data fills, the more lasting groups chance makes
    least_dimension: float
    chance_size: float  # a branch of so many neighbourhoods loses half of its evidence
    leaky_size: float  # a branch of so many neighbourhoods cannot keep half of its edges inside
    least_evidence: float  # chance does not give this much
    undivided: float  # the strength of leaving the data, or a giant, whole
    rest_power: float  # a branch that holds most of the data has little to stand apart from
    size_power: float  # how worth grows with size, where the data has no sharp groups


_LAYOUT = Calibration(7.0, 4.0, 1.0, 2.0, 4.5, 0.1, 2.5, 0.005, 0.68, 3.0, 1.25)
_DENSITY = Calibration(4.0, 3.0, 0.8, 0.85, 1.0, 11.0, 0.25, 1.05, 1.17, 0.9, 0.85)
_LEAST_MATCH = 0.05  # a Jaccard index whose fourth power is negligible
_TILE_ROWS = 256


@dataclass(frozen=True, eq=False)
class Branches:
    """Arrays have an entry for each node of the tree."""

    leaves: MicroClusters
    tree: Merges
    sizes: Array  # in points
    shares: Array  # of the weight
    lives: Array  # (n_members, n_nodes): those of each member's groups, as far as they match
    closure: Array  # the share of the edges that stay inside
    gap: Array  # the log of the spacing at the border, over that inside
    width: Array  # the log of the branch's radius, over that of one ball which has the volume of all the data
    graph: NeighbourGraph

    @classmethod
    def of(cls, graph: NeighbourGraph, members: Sequence[Member], stages: Stages) -> Self:
        leaves = _common_leaves(graph, members)
        leaf_of = leaves.of_points
        tree = _common_tree(leaf_of, members, stages)
        places = tree.places[leaf_of]
        lives = np.array(
            [found.persistence for found in stages.map(partial(match, places, tree.spans), members)]
        )
        sizes = tree.sums(np.bincount(leaf_of, graph.counts))
        shares = tree.sums(np.bincount(leaf_of, graph.data.weights))
        shares /= shares[-1]
        closure, gap, spacing = _borders(graph, tree, places)
        width = spacing - spacing[-1] + np.log(shares) / graph.dimension
        return cls(leaves, tree, sizes, shares, lives, closure, gap, width, graph)

    def seen_by(self, members: slice) -> Self:
        """The same branches, with the evidence of these members alone."""
        return replace(self, lives=self.lives[members])

    @property
    def calibration(self) -> Calibration:
        return _DENSITY if self.graph.thin else _LAYOUT

    @property
    def fractions(self) -> Array:
        """Of the points."""
        return self.sizes / self.sizes[-1]

    @property
    def extents(self) -> Array:
        """Of the points or of the weight, whichever is more. A giant is one even if it was sampled thinly."""
        return np.maximum(self.fractions, self.shares)

    @property
    def tilt(self) -> float:
        """0 for a uniform sample, and towards 1 the more it favours some rows over others."""
        return float(np.abs(self.fractions - self.shares)[: self.tree.n_leaves].sum() / 2)

    @property
    def neighbourhoods(self) -> Array:
        """The sizes, in units of a point's neighbours."""
        return self.sizes / self.graph.nearest.shape[1]

    @cached_property
    def persistence(self) -> Array:
        """The mean is geometric, so a group that only some of the members find has little."""
        offset = 0.05
        return np.maximum(np.exp(np.log(self.lives + offset).mean(axis=0)) - offset, 0)

    @cached_property
    def evidence(self) -> Array:
        weighing, dimension = self.calibration, self.graph.dimension
        # Along a line, chance alone leaves wide gaps, and each of them cuts it.
        breadth = min(dimension / 2, 1)
        gap = np.clip(self.gap * breadth**2, -1, weighing.widest_gap)
        evidence = self.persistence * self.closure**weighing.closure_power * np.exp(weighing.gap_power * gap)
        evidence *= (
            np.sqrt(breadth) * (max(dimension, weighing.least_dimension) / 8) ** weighing.dimension_power
        )
        # A few points keep their edges to themselves more easily, since every member shares the graph.
        return evidence * self.neighbourhoods / (self.neighbourhoods + weighing.chance_size)


def _common_leaves(graph: NeighbourGraph, members: Sequence[Member]) -> MicroClusters:
    """The finest member's micro-clusters, with the edges of the whole graph."""
    parts = max((member.parts for member in members), key=len)
    leaf_of = without_gaps(parts.of_points)
    means = group_means(graph.data.points, np.ones(len(leaf_of)), leaf_of)
    layout = None if parts.layout is None else parts.layout[np.unique(parts.of_points)]
    return MicroClusters.of(leaf_of, means, between_groups(graph.edges, leaf_of), layout)


def _common_tree(leaf_of: Array, members: Sequence[Member], stages: Stages) -> Merges:
    """Average linkage on the kernel K(x, y) = the mean height at which the members put x and y together."""
    sizes = np.bincount(leaf_of)
    averaging = indicator(leaf_of, 1 / sizes[leaf_of]).T.tocsr()
    kernel = np.zeros((len(sizes), len(sizes)), np.float32)

    def add_tile(overlap: sparse.csr_array, heights: Array, first: int) -> None:
        tile = slice(first, first + _TILE_ROWS)
        kernel[tile] += (overlap @ (overlap[tile] @ heights).T).T

    for member in members:
        overlap = averaging @ indicator(member.point_places, n_groups=len(member.parts))
        heights = member.tree.at_common_ancestors(member.heights.astype(np.float32))
        stages.map(partial(add_tile, overlap, heights), range(0, len(sizes), _TILE_ROWS))
    kernel += 1 - kernel.min()
    return by_average(kernel, sizes)


def _borders(graph: NeighbourGraph, tree: Merges, places: Array) -> tuple[Array, Array, Array]:
    """For each branch, the share of its edges that stay inside, and the logs of its gap and inner spacing.

    All are measured by weight. Otherwise a piece of a giant that was sampled densely would look like a
    cluster, and be sampled densely again.
    """
    ancestors = tree.at_common_ancestors(np.arange(tree.root + 1, dtype=np.int16))
    leaf_of, weights = np.argsort(tree.places)[places], graph.data.weights

    def total_and_leaving(starts: Array, ends: Array, values: Array) -> tuple[Array, Array]:
        """The sums over the edges that start in each branch, and over those of them that end outside it."""
        total = tree.sums(np.bincount(leaf_of[starts], values, tree.n_leaves))
        inside = np.bincount(ancestors[places[starts], places[ends]], values, len(total)).tolist()
        for node, (left, right) in enumerate(tree.children.tolist(), tree.n_leaves):
            inside[node] += inside[left] + inside[right]
        return total, total - inside

    edges = graph.edges.tocoo()
    flows = edges.data * np.sqrt(weights[edges.row] * weights[edges.col])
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
    return closure, np.where(n_leaving > 0, border - inner, np.inf), inner


class Match(NamedTuple):
    """How some groups of points appear in a member's tree. Each array has an entry for each group."""

    node: Array  # with the highest Jaccard index
    jaccard: Array
    persistence: Array  # Σ life · Jaccard⁴ over all the nodes, so stray leaves do not cut a life short


def match(places: Array, spans: Array, member: Member) -> Match:
    """Each group is the points whose place lies in its span."""
    order = np.argsort(places, kind="stable")
    firsts = np.r_[0, np.cumsum(np.bincount(places, minlength=spans.max()))]
    n_places = len(member.parts)
    table = np.zeros((len(firsts), n_places + 1), np.float32)
    _running_counts(firsts, member.point_places[order], np.zeros(n_places, np.float32), table)

    found = Match(np.zeros(spans.shape[1], np.intp), np.zeros(spans.shape[1]), np.zeros(spans.shape[1]))
    starts, stops = member.tree.spans
    nodes = starts, stops, table[-1, stops] - table[-1, starts], member.tree.children, member.lives
    _match(table, *spans, *nodes, np.empty(len(starts), np.intp), *found)
    return found


@in_place
def _running_counts(firsts: Array, in_member: Array, counts: Array, table: Array) -> None:
    """`table[a, b]` counts the points whose place is below a in the groups, and below b in the member."""
    for place in range(1, len(table)):
        low = len(counts)
        for point in range(firsts[place - 1], firsts[place]):
            counts[in_member[point]] += 1
            low = min(low, in_member[point])
        for column in range(low + 1):
            table[place, column] = table[place - 1, column]
        total = np.float32(0)
        for column in range(low, len(counts)):
            total += counts[column]
            table[place, column + 1], counts[column] = table[place - 1, column + 1] + total, 0


@in_place
def _match(
    table: Array,
    tops: Array,
    bottoms: Array,
    starts: Array,
    stops: Array,
    sizes: Array,
    children: Array,
    lives: Array,
    pending: Array,
    best: Array,
    jaccard: Array,
    persistence: Array,
) -> None:
    """Each group descends the member's tree, for as long as a node holds enough of it to matter."""
    n_leaves = len(children) + 1
    for group in range(len(tops)):
        top, bottom = table[tops[group]], table[bottoms[group]]
        size = bottom[-1] - top[-1]
        pending[0], n_pending = len(starts) - 1, 1
        while n_pending:
            n_pending -= 1
            node = pending[n_pending]
            start, stop = np.uintp(starts[node]), np.uintp(stops[node])
            both = (bottom[stop] - top[stop]) - (bottom[start] - top[start])
            if both <= size * min(jaccard[group], _LEAST_MATCH):
                continue
            index = both / (size + sizes[node] - both)
            persistence[group] += lives[node] * index**4
            if index >= jaccard[group]:
                best[group], jaccard[group] = node, index
            if node >= n_leaves:
                pending[n_pending] = children[node - n_leaves, 0]
                pending[n_pending + 1] = children[node - n_leaves, 1]
                n_pending += 2
