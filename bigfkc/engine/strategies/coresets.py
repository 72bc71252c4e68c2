"""Condense all the rows to a few batches of weighted points, in one pass.

Workers condense each block to a coreset. These are the leaves of a tree, whose nodes are merged eight at a
time, so that memory grows only with the logarithm of the number of rows.
"""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self, TypeVar

import numpy as np

from bigfkc.engine.learner import Learner
from bigfkc.engine.plan import Plan, calibration_rows, point_bytes, point_width
from bigfkc.engine.preparation import Preparation
from bigfkc.engine.reading import BlockRange, make_no_rows_error
from bigfkc.engine.sampling import Draw, run_and_sample
from bigfkc.engine.scan import Pass, Scan, make_keyed_rng
from bigfkc.model import Model
from bigfkc.neighbours.k_means import build_coreset
from bigfkc.numerics.coreset import Coreset
from bigfkc.protocol import Stages
from bigfkc.runtime.executor import split_into_groups
from bigfkc.storage.blocks import Blocks
from bigfkc.storage.source import Layout

FAN_IN = 8  # This many nodes are merged into one.
WITHIN_TASK = -1  # The level of the merges that make a leaf. The leaves themselves are at level 0.
_N_BATCHES = 3
# A node within both of these limits is so cheap that it is not condensed further.
_CHEAP_NODE_VALUES = 2**18
_CHEAP_NODE_POINTS = 4000
_MIN_LEAF_POINTS = 256
_MAX_ROWS_PER_LEAF_POINT = 256

Shared = TypeVar("Shared")
_Node = tuple[int, Coreset]  # The first block that it covers, and its points.
NodeUnion = tuple[int, int, Coreset]  # The level of some nodes, their first block, and all their points.
_Levels = tuple[tuple[_Node, ...], ...]  # The nodes of each level that are not yet merged, leaves first.


def condense_to_batches(
    scan: Scan, plan: Plan, preparation: Preparation, n_clusters: int
) -> tuple[list[Coreset], Coreset | None]:
    """Run the pass, and return a few batches of weighted points in file order, and the calibration rows."""
    sizes = TreeSizes.from_plan(plan, scan.source.layout, scan.blocks, n_clusters)
    settings = _TreeSettings(preparation, plan.seed, sizes, scan.task_blocks)
    leaf_points = sizes.node(scan.task_blocks) if scan.task_blocks > 1 else sizes.leaf(scan.blocks.rows)
    draw = make_calibration_draw(scan, plan.seed, preparation)
    nodes, rows = reduce_as_tree(scan, "condensing", settings, _condense_blocks, _merge, leaf_points, draw)

    if sum(map(len, nodes)) > sizes.total_points:
        # Share the points half by weight and half by count, so that neither heavy rows nor a masked
        # region takes all the room.
        weights, counts = np.array([(node.weights.sum(), len(node)) for node in nodes]).T
        doubled_shares = weights / weights.sum() + counts / counts.sum()
        quotas = np.maximum(1, sizes.total_points * doubled_shares // 2).astype(int).tolist()
        nodes = scan.map(_resize_node, plan.seed, list(enumerate(zip(nodes, quotas, strict=True))))
    points = Coreset.concatenate(nodes)
    n_batches = math.ceil(len(points) / plan.batch_size)
    edges = np.arange(n_batches + 1) * len(points) // n_batches
    return [points[first:stop] for first, stop in itertools.pairwise(edges)], rows


def cluster_and_condense(
    learner: Learner, data: Coreset, start: Model | None, size: int, number: int, stages: Stages | None = None
) -> tuple[Coreset, Model | None]:
    """Cluster the points, and condense them to `size` within those clusters. `number` keys the randomness.

    Return the coreset and the new model, or `start` if the points were too few to cluster.
    """
    model = learner.fit_interim(data, start, number, stages=stages)
    coreset = condense_within_clusters(data, model, size, make_keyed_rng(learner.seed, "carry", number))
    return coreset, model or start


def condense_within_clusters(
    data: Coreset, model: Model | None, size: int, rng: np.random.Generator
) -> Coreset:
    """Condense each cluster on its own, so that no point stands for rows on both sides of a border."""
    if model is None or len(data) <= size:
        return build_coreset(data, size, rng, rounds=2)
    labels = model.memberships(data.points).argmax(axis=1)
    clusters = [data[labels == label] for label in np.unique(labels)]
    spare = size - len(clusters)  # Each cluster gets one point, and its share of the rest.
    return Coreset.concatenate(
        [build_coreset(cluster, 1 + spare * len(cluster) // len(data), rng, rounds=2) for cluster in clusters]
    )


def make_calibration_draw(scan: Scan, seed: int, preparation: Preparation) -> Draw:
    """Return the draw of the single rows on which outlier scores are calibrated."""
    size = calibration_rows(point_width(scan.source.layout))
    return Draw(size, Draw.make_key(seed, "raw rows"), preparation)


@dataclass(frozen=True)
class TreeSizes:
    """The number of points in the tree's leaves and nodes.

    Each part of the file gets its share of `total_points`, and keeps more for as long as that is cheap.
    """

    total_points: int  # that the whole file is condensed to
    n_rows: int
    block_rows: int
    min_leaf_points: int
    min_node_points: int
    max_node_points: int

    @classmethod
    def from_plan(cls, plan: Plan, layout: Layout, blocks: Blocks, n_clusters: int) -> Self:
        total = max(_N_BATCHES * plan.batch_size, 2 * plan.sample_size)
        min_leaf = min(max(_MIN_LEAF_POINTS, blocks.rows // _MAX_ROWS_PER_LEAF_POINT, 4 * n_clusters), total)
        cheap_node = min(_CHEAP_NODE_VALUES // point_width(layout), _CHEAP_NODE_POINTS)
        n_rows = max(1, layout.n_inside)  # An update may find that no row is new.
        return cls(total, n_rows, blocks.rows, min_leaf, max(min_leaf, cheap_node), plan.sample_size)

    def leaf(self, n_rows: int) -> int:
        """Return the points for a block of so many rows. Only a short file gets more than the minimum."""
        share = math.ceil(self.total_points * min(n_rows, self.n_rows) / self.n_rows)
        return max(self.min_leaf_points, share)

    def node(self, n_blocks: int) -> int:
        """Return the points for a node that covers so many blocks."""
        return min(self.max_node_points, max(self.min_node_points, self.leaf(n_blocks * self.block_rows)))


@dataclass(frozen=True, eq=False)
class _TreeSettings:
    """What a worker needs to condense blocks and to merge nodes."""

    preparation: Preparation
    seed: int
    sizes: TreeSizes
    blocks_per_task: int


def _condense_blocks(settings: _TreeSettings, block_range: BlockRange) -> Coreset | None:
    """Return one coreset for the blocks of a task, or None if they have no usable row."""
    parts: list[Coreset] = []
    for index, block in block_range:
        rows = block.drop_zero_weights()
        if len(rows):
            size = settings.sizes.leaf(block_range.blocks[index].size)
            points = Coreset.from_rows(settings.preparation.transform_rows(rows), rows.weights)
            parts.append(build_coreset(points, size, make_keyed_rng(settings.seed, "leaf", index)))
        is_last = index == block_range.indices[-1]
        if len(parts) > 1 and (len(parts) == FAN_IN or is_last):
            parts = [_merge(settings, (WITHIN_TASK, index, Coreset.concatenate(parts)))]
    return parts[0] if parts else None


def _merge(settings: _TreeSettings, union: NodeUnion) -> Coreset:
    """Condense a union of nodes to one node of the next level."""
    level, first_block, points = union
    size = settings.sizes.node(settings.blocks_per_task * FAN_IN ** (level + 1))
    return build_coreset(
        points, size, make_keyed_rng(settings.seed, "merge", level + 1, first_block), rounds=2
    )


def _resize_node(seed: int, item: tuple[int, tuple[Coreset, int]]) -> Coreset:
    number, (node, size) = item
    return build_coreset(node, size, make_keyed_rng(seed, "resize", number), rounds=2)


def reduce_as_tree(
    scan: Scan,
    phase: str,
    shared: Shared,
    make_leaf: Callable[[Shared, BlockRange], Coreset | None],
    condense: Callable[[Shared, NodeUnion], Coreset],
    leaf_points: int,
    draw: Draw,
) -> tuple[list[Coreset], Coreset | None]:
    """Return a few coresets that cover the file in order, and the rows that `draw` took on the way.

    `make_leaf` and `condense` both run on the workers. The tree's shape depends only on the number of leaves.
    """
    tree_pass = _TreePass(phase, shared, make_leaf, condense, leaf_points, scan)
    levels, rows = run_and_sample(scan, tree_pass, draw)
    if not levels:
        raise make_no_rows_error(scan.source)
    return [coreset for level in reversed(levels) for _, coreset in level], rows


@dataclass(frozen=True, eq=False)
class _TreePass(Pass[_Levels, _Node | None]):
    """A pass in which each task makes one leaf, and the leaves are merged as a tree."""

    can_merge = True

    phase: str
    shared: Any
    make_leaf: Callable[[Any, BlockRange], Coreset | None]
    condense: Callable[[Any, NodeUnion], Coreset]
    leaf_points: int
    scan: Scan | None  # None on the workers

    def start(self) -> _Levels:
        return ()

    def for_workers(self, state: _Levels) -> Self:
        return replace(self, scan=None)

    def map(self, block_range: BlockRange) -> _Node | None:
        coreset = self.make_leaf(self.shared, block_range)
        return None if coreset is None else (block_range.indices.start, coreset)

    def merge(self, parts: list[_Node | None]) -> _Node | None:
        """Merge the leaves of a group of tasks. In a large run, the whole group is one leaf of the tree."""
        nodes = [node for node in parts if node]
        while len(nodes) > 1:
            nodes = [
                (union[1], self.condense(self.shared, union)) for union in _join_nodes(nodes, WITHIN_TASK)
            ]
        return nodes[0] if nodes else None

    def combine(self, state: _Levels, parts: list[_Node | None]) -> _Levels:
        """Add the leaves. Wherever a level has more than a full group, the workers merge it upwards."""
        assert self.scan is not None
        arriving = [node for node in parts if node]
        levels: list[tuple[_Node, ...]] = []
        while arriving or len(levels) < len(state):
            level = len(levels)
            waiting = state[level] if level < len(state) else ()
            nodes = [*waiting, *arriving]
            n_merged = max(0, len(nodes) - 1) // FAN_IN * FAN_IN
            unions = _join_nodes(nodes[:n_merged], level)
            merged = self.scan.map(self.condense, self.shared, unions)
            arriving = [(union[1], coreset) for union, coreset in zip(unions, merged, strict=True)]
            levels.append(tuple(nodes[n_merged:]))
        return tuple(levels)

    def part_bytes(self, scan: Scan) -> int:
        return self.leaf_points * point_bytes(scan.source.layout)


def _join_nodes(nodes: list[_Node], level: int) -> list[NodeUnion]:
    """Return the union of each group of `FAN_IN` consecutive nodes."""
    groups = split_into_groups(nodes, FAN_IN)
    return [(level, group[0][0], Coreset.concatenate([points for _, points in group])) for group in groups]
