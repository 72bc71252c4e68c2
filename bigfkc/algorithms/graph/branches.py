"""The members' consensus tree, and the evidence that each of its branches (nodes) is a cluster.

A branch has strong evidence if every member has a long-lived group like it, if few edges leave it, and if the
data is sparser at its border than inside. docs/graph-kernel.md explains each term, and how it was calibrated.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple, Self

import numpy as np
from scipy import sparse

from bigfkc.algorithms.graph.linkage import Merges, merge_by_average
from bigfkc.algorithms.graph.members import Member, MicroClusters
from bigfkc.algorithms.graph.neighbour_graph import N_CLOSE_NEIGHBOURS, NeighbourGraph, contract_edges
from bigfkc.numerics.groups import group_means, indicator_matrix, renumber_groups
from bigfkc.numerics.lanes import in_place
from bigfkc.stages import Stages
from bigfkc.values import Array


class _Calibration(NamedTuple):
    """How evidence is weighed. Lifetimes have one scale in members by layout, and another by density."""

    closure_power: float
    gap_power: float
    max_gap: float  # a wider gap counts no more than this
    dimension_power: float  # the fewer dimensions the data fills, the more lasting groups arise by chance
    min_dimension: float
    chance_size: float  # a branch of this many neighbourhoods loses half of its evidence
    leaky_size: float  # a branch of this many neighbourhoods cannot keep half of its edges inside
    min_evidence: float  # chance does not give this much
    undivided_strength: float  # the strength of leaving the data, or a very large cluster, whole
    remainder_power: float  # a branch that holds most of the data has little to stand apart from
    size_power: float  # how worth grows with size, where the data has no sharp groups


_LAYOUT_CALIBRATION = _Calibration(
    closure_power=7.0,
    gap_power=4.0,
    max_gap=1.0,
    dimension_power=2.0,
    min_dimension=4.5,
    chance_size=0.1,
    leaky_size=2.5,
    min_evidence=0.005,
    undivided_strength=0.68,
    remainder_power=3.0,
    size_power=1.25,
)
_DENSITY_CALIBRATION = _Calibration(
    closure_power=4.0,
    gap_power=3.0,
    max_gap=0.8,
    dimension_power=0.85,
    min_dimension=1.0,
    chance_size=11.0,
    leaky_size=0.25,
    min_evidence=1.05,
    undivided_strength=1.17,
    remainder_power=0.9,
    size_power=0.85,
)
_MIN_JACCARD = 0.05  # the fourth power of a smaller index is negligible
_TILE_ROWS = 256


@dataclass(frozen=True, eq=False)
class Branches:
    """The consensus tree and its measurements. Every array has an entry for each branch."""

    graph: NeighbourGraph
    leaves: MicroClusters
    tree: Merges
    sizes: Array  # the number of points
    weight_shares: Array
    lifetimes: Array  # (n_members, n_nodes): the lifetimes of each member's groups, as far as they match
    closure: Array  # the share of the edges that stay inside
    gap: Array  # the log of the spacing at the border over the spacing inside
    width: Array  # the log of the branch's radius over that of one ball with the volume of all the data

    @classmethod
    def from_members(cls, graph: NeighbourGraph, members: Sequence[Member], stages: Stages) -> Self:
        leaves = _choose_leaves(graph, members)
        leaf_of = leaves.of_points
        tree = _build_consensus_tree(leaf_of, members, stages)
        positions = tree.leaf_positions[leaf_of]
        matches = stages.map(partial(match_groups, positions, tree.spans), members)
        lifetimes = np.array([matched.persistence for matched in matches])
        sizes = tree.sum_over_nodes(np.bincount(leaf_of, graph.counts))
        weight_shares = tree.sum_over_nodes(np.bincount(leaf_of, graph.data.weights))
        weight_shares /= weight_shares[-1]
        closure, gap, log_spacing = _measure_borders(graph, tree, positions)
        width = log_spacing - log_spacing[-1] + np.log(weight_shares) / graph.dimension
        return cls(graph, leaves, tree, sizes, weight_shares, lifetimes, closure, gap, width)

    def with_members(self, members: slice) -> Self:
        """Return the same branches, with the evidence of these members alone."""
        return replace(self, lifetimes=self.lifetimes[members])

    @property
    def calibration(self) -> _Calibration:
        return _DENSITY_CALIBRATION if self.graph.is_low_dimensional else _LAYOUT_CALIBRATION

    @property
    def point_shares(self) -> Array:
        return self.sizes / self.sizes[-1]

    @property
    def extents(self) -> Array:
        """The larger of the two shares, so that a large cluster counts as large even if sampled thinly."""
        return np.maximum(self.point_shares, self.weight_shares)

    @property
    def sampling_bias(self) -> float:
        """0 for a uniform sample, and nearer to 1 the more the sample favours some rows over others."""
        return float(np.abs(self.point_shares - self.weight_shares)[: self.tree.n_leaves].sum() / 2)

    @property
    def n_neighbourhoods(self) -> Array:
        """The sizes, divided by the number of neighbours that a point has."""
        return self.sizes / self.graph.nearest.shape[1]

    @cached_property
    def persistence(self) -> Array:
        """The mean lifetime. It is geometric, so a group that only some members find has little."""
        offset = 0.05
        return np.maximum(np.exp(np.log(self.lifetimes + offset).mean(axis=0)) - offset, 0)

    @cached_property
    def evidence(self) -> Array:
        """The product of terms for persistence, closure, gap, dimension and size."""
        calibration = self.calibration
        dimension = self.graph.dimension
        # Along a line, chance alone leaves wide gaps, and each of them cuts it.
        line_discount = min(dimension / 2, 1)
        gap = np.clip(self.gap * line_discount**2, -1, calibration.max_gap)
        evidence = self.persistence * self.closure**calibration.closure_power
        evidence *= np.exp(calibration.gap_power * gap)
        dimension_term = (max(dimension, calibration.min_dimension) / 8) ** calibration.dimension_power
        evidence *= np.sqrt(line_discount) * dimension_term
        # A few points keep their edges to themselves more easily, since every member shares the graph.
        return evidence * self.n_neighbourhoods / (self.n_neighbourhoods + calibration.chance_size)


def _choose_leaves(graph: NeighbourGraph, members: Sequence[Member]) -> MicroClusters:
    """Return the finest member's micro-clusters, with the edges of the whole graph."""
    parts = max((member.parts for member in members), key=len)
    leaf_of = renumber_groups(parts.of_points)
    means = group_means(graph.data.points, np.ones(len(leaf_of)), leaf_of)
    layout = None if parts.layout is None else parts.layout[np.unique(parts.of_points)]
    return MicroClusters.from_edges(leaf_of, means, contract_edges(graph.edges, leaf_of), layout)


def _build_consensus_tree(leaf_of: Array, members: Sequence[Member], stages: Stages) -> Merges:
    """Run average linkage on the kernel K(x, y): the mean height at which the members join x and y."""
    sizes = np.bincount(leaf_of)
    averaging = indicator_matrix(leaf_of, 1 / sizes[leaf_of]).T.tocsr()
    kernel = np.zeros((len(sizes), len(sizes)), np.float32)

    def add_tile(overlap: sparse.csr_array, heights: Array, first: int) -> None:
        tile = slice(first, first + _TILE_ROWS)
        kernel[tile] += (overlap @ (overlap[tile] @ heights).T).T

    for member in members:
        overlap = averaging @ indicator_matrix(member.point_positions, n_groups=len(member.parts))
        heights = member.tree.tabulate_ancestors(member.heights.astype(np.float32))
        stages.map(partial(add_tile, overlap, heights), range(0, len(sizes), _TILE_ROWS))
    kernel += 1 - kernel.min()
    return merge_by_average(kernel, sizes)


@dataclass(frozen=True, eq=False)
class EdgeCounter:
    """Sums values of a graph's edges over each branch of a tree."""

    tree: Merges
    leaf_of: Array  # (n_points,)
    ancestors: Array  # the lowest common ancestor of two leaves, by their positions

    @classmethod
    def from_tree(cls, tree: Merges, leaf_of: Array) -> Self:
        return cls(tree, leaf_of, tree.tabulate_ancestors(np.arange(tree.root + 1, dtype=np.int16)))

    def sum_edges(self, starts: Array, ends: Array, values: Array) -> tuple[Array, Array]:
        """Return the sums over all the edges that start in each branch, and over those that leave it."""
        tree = self.tree
        positions = tree.leaf_positions[self.leaf_of]
        total = tree.sum_over_nodes(np.bincount(self.leaf_of[starts], values, tree.n_leaves))
        inside = np.bincount(self.ancestors[positions[starts], positions[ends]], values, len(total)).tolist()
        for node, (left, right) in enumerate(tree.children.tolist(), tree.n_leaves):
            inside[node] += inside[left] + inside[right]
        return total, total - inside

    def measure_closure(self, graph: NeighbourGraph) -> Array:
        """Return the share of each branch's edges, by weight, that stay inside it."""
        weights = graph.data.weights
        edges = graph.edges.tocoo()
        flows = edges.data * np.sqrt(weights[edges.row] * weights[edges.col])
        total, leaving = self.sum_edges(edges.row, edges.col, flows)
        return np.clip(1 - leaving / np.where(total > 0, total, 1), 0, 1)


def _measure_borders(graph: NeighbourGraph, tree: Merges, positions: Array) -> tuple[Array, Array, Array]:
    """Return each branch's closure, its gap, and the log of its inner spacing.

    All are measured by weight. Otherwise a densely sampled piece of a large cluster would look like a
    cluster itself, and be sampled densely again.
    """
    leaf_of = np.argsort(tree.leaf_positions)[positions]
    weights = graph.data.weights
    counter = EdgeCounter.from_tree(tree, leaf_of)
    closure = counter.measure_closure(graph)

    # Every length from here on is a logarithm, and is corrected for the weight that lies around it.
    close = graph.nearest[:, : N_CLOSE_NEIGHBOURS - 1]
    lengths = np.log(graph.distances + np.float32(1e-12))
    core_distances = lengths[:, close.shape[1] - 1]
    crowding = np.log(weights + weights[close].sum(axis=1)) / graph.dimension
    inner = tree.sum_over_nodes(np.bincount(leaf_of, core_distances - crowding)) / tree.sum_over_nodes(
        np.bincount(leaf_of)
    )

    starts, ranks = np.nonzero(positions[graph.nearest] != positions[:, None])
    ends = graph.nearest[starts, ranks]
    # As in HDBSCAN, an edge is at least as long as the core distance of each of its ends.
    lengths = np.maximum(lengths[starts, ranks], np.maximum(core_distances[starts], core_distances[ends]))
    lengths = np.tile(lengths - np.maximum(crowding[starts], crowding[ends]), 2)
    starts, ends = np.r_[starts, ends], np.r_[ends, starts]
    n_leaving = counter.sum_edges(starts, ends, np.ones(len(starts)))[1]
    border = counter.sum_edges(starts, ends, lengths)[1] / np.maximum(n_leaving, 1)
    return closure, np.where(n_leaving > 0, border - inner, np.inf), inner


class _Matches(NamedTuple):
    """How some groups of points appear in a member's tree. Each array has an entry for each group."""

    node: Array  # the node with the highest Jaccard index
    jaccard: Array
    persistence: Array  # Σ lifetime · Jaccard⁴ over all the nodes, so stray leaves do not shorten a lifetime


def match_groups(positions: Array, spans: Array, member: Member) -> _Matches:
    """Match groups of points with the nodes of a member's tree.

    Group g holds the points whose entry in `positions` lies in `range(spans[0, g], spans[1, g])`.
    """
    order = np.argsort(positions, kind="stable")
    indptr = np.r_[0, np.cumsum(np.bincount(positions, minlength=spans.max()))]
    n_leaves = len(member.parts)
    table = np.zeros((len(indptr), n_leaves + 1), np.float32)
    _fill_summed_area_table(indptr, member.point_positions[order], np.zeros(n_leaves, np.float32), table)

    n_groups = spans.shape[1]
    matches = _Matches(np.zeros(n_groups, np.intp), np.zeros(n_groups), np.zeros(n_groups))
    starts, stops = member.tree.spans
    sizes = table[-1, stops] - table[-1, starts]
    stack = np.empty(len(starts), np.intp)
    _descend_tree(
        table, *spans, starts, stops, sizes, member.tree.children, member.lifetimes, stack, *matches
    )
    return matches


@in_place
def _fill_summed_area_table(indptr: Array, member_positions: Array, counts: Array, table: Array) -> None:
    """Count in `table[a, b]` the points whose position is below a in the groups and below b in the member."""
    for row in range(1, len(table)):
        lowest = len(counts)
        for point in range(indptr[row - 1], indptr[row]):
            counts[member_positions[point]] += 1
            lowest = min(lowest, member_positions[point])
        for column in range(lowest + 1):
            table[row, column] = table[row - 1, column]
        total = np.float32(0)
        for column in range(lowest, len(counts)):
            total += counts[column]
            table[row, column + 1] = table[row - 1, column + 1] + total
            counts[column] = 0


@in_place
def _descend_tree(
    table: Array,
    group_starts: Array,
    group_stops: Array,
    node_starts: Array,
    node_stops: Array,
    node_sizes: Array,
    children: Array,
    lifetimes: Array,
    stack: Array,
    best_node: Array,
    best_jaccard: Array,
    persistence: Array,
) -> None:
    """Fill in the last three arrays. Each group descends while a node holds enough of it to matter."""
    n_leaves = len(children) + 1
    for group in range(len(group_starts)):
        top, bottom = table[group_starts[group]], table[group_stops[group]]
        group_size = bottom[-1] - top[-1]
        stack[0] = len(node_starts) - 1
        depth = 1
        while depth:
            depth -= 1
            node = stack[depth]
            start, stop = np.uintp(node_starts[node]), np.uintp(node_stops[node])
            overlap = (bottom[stop] - top[stop]) - (bottom[start] - top[start])
            if overlap <= group_size * min(best_jaccard[group], _MIN_JACCARD):
                continue
            jaccard = overlap / (group_size + node_sizes[node] - overlap)
            persistence[group] += lifetimes[node] * jaccard**4
            if jaccard >= best_jaccard[group]:
                best_node[group], best_jaccard[group] = node, jaccard
            if node >= n_leaves:
                stack[depth] = children[node - n_leaves, 0]
                stack[depth + 1] = children[node - n_leaves, 1]
                depth += 2
