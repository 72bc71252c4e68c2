"""Workers condense blocks to coresets, which merge as a tree, so that the core sees a few batches.

MERGED engine.strategies.tree: A pass whose results merge as a tree, so that memory grows only with the logarithm of the rows.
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
from bigfkc.engine.reading import BlockRange, no_usable_rows
from bigfkc.engine.sampling import Draw, run_and_sample
from bigfkc.engine.scan import Pass, Scan, keyed_rng
from bigfkc.model import Model
from bigfkc.neighbours.k_means import coreset_of
from bigfkc.numerics.coreset import Coreset
from bigfkc.protocol import Stages
from bigfkc.runtime.executor import in_groups
from bigfkc.storage.blocks import Blocks
from bigfkc.storage.source import Layout

_BATCHES = 3
_CHEAP_VALUES, _CHEAP_POINTS = 2**18, 4000  # in one node of the tree
_LEAST_LEAF_POINTS, _ROWS_PER_LEAF_POINT = 256, 256


def carried_forward(
    learner: Learner, data: Coreset, start: Model | None, size: int, number: int, stages: Stages | None = None
) -> tuple[Coreset, Model | None]:
    """Cluster the points, and condense them to `size` along those clusters."""
    model = learner.step(data, start, number, stages=stages)
    return within_clusters(data, model, size, keyed_rng(learner.seed, "carry", number)), model or start


def within_clusters(data: Coreset, model: Model | None, size: int, rng: np.random.Generator) -> Coreset:
    """Condense each cluster on its own, so that no point stands for rows on both sides of a border."""
    if model is None or len(data) <= size:
        return coreset_of(data, size, rng, rounds=2)
    labels = model.memberships(data.points).argmax(axis=1)
    clusters = [data[labels == label] for label in np.unique(labels)]
    spare = size - len(clusters)
    return Coreset.joined([coreset_of(c, 1 + spare * len(c) // len(data), rng, rounds=2) for c in clusters])


def _leaf_size(blocks: Blocks, n_clusters: int) -> int:
    """The points that a block is condensed to, unless the file is so short that it is owed more."""
    return max(_LEAST_LEAF_POINTS, blocks.rows // _ROWS_PER_LEAF_POINT, 4 * n_clusters)


@dataclass(frozen=True)
class TreeSizes:
    """Each part of the file is owed its share of the points, and keeps more for as long as that is cheap."""

    wanted: int  # of the whole file
    n_rows: int
    block_rows: int
    least_leaf: int
    least_node: int
    most_node: int

    @classmethod
    def of(cls, plan: Plan, layout: Layout, blocks: Blocks, n_clusters: int) -> Self:
        wanted = max(_BATCHES * plan.batch_size, 2 * plan.sample_size)
        leaf = min(_leaf_size(blocks, n_clusters), wanted)
        node = max(leaf, min(_CHEAP_VALUES // point_width(layout), _CHEAP_POINTS))
        return cls(wanted, layout.n_inside, blocks.rows, leaf, node, plan.sample_size)

    def leaf(self, rows: int) -> int:
        return max(self.least_leaf, math.ceil(self.wanted * min(rows, self.n_rows) / self.n_rows))

    def node(self, blocks: int) -> int:
        return min(self.most_node, max(self.least_node, self.leaf(blocks * self.block_rows)))


@dataclass(frozen=True, eq=False)
class _Condensing:
    preparation: Preparation
    seed: int
    sizes: TreeSizes
    span: int  # blocks in a task


def condensed_batches(
    scan: Scan, plan: Plan, preparation: Preparation, n_clusters: int
) -> tuple[list[Coreset], Coreset | None]:
    """One pass, which leaves a few batches of weighted points in file order, and some raw rows."""
    sizes = TreeSizes.of(plan, scan.source.layout, scan.blocks, n_clusters)
    how, wanted = _Condensing(preparation, plan.seed, sizes, scan.span), sizes.wanted
    largest = sizes.node(scan.span) if scan.span > 1 else sizes.leaf(scan.blocks.rows)
    draw = raw_rows_draw(scan, plan.seed, preparation)
    nodes, rows = reduce_as_tree(scan, "condensing", how, _leaf, _merge, largest, draw)

    if sum(map(len, nodes)) > wanted:
        # Half by weight and half by count, so neither heavy rows nor a masked region takes all the room.
        weights, counts = np.array([(node.weights.sum(), len(node)) for node in nodes]).T
        shares = np.maximum(1, wanted * (weights / weights.sum() + counts / counts.sum()) // 2).astype(int)
        nodes = scan.map(_resized, plan.seed, list(enumerate(zip(nodes, shares.tolist(), strict=True))))
    points = Coreset.joined(nodes)
    n_batches = math.ceil(len(points) / plan.batch_size)
    edges = np.arange(n_batches + 1) * len(points) // n_batches
    return [points[first:stop] for first, stop in itertools.pairwise(edges)], rows


def _leaf(how: _Condensing, block_range: BlockRange) -> Coreset | None:
    parts: list[Coreset] = []
    for index, block in block_range:
        if len(rows := block.weighty()):
            size = how.sizes.leaf(block_range.blocks[index].size)
            points = Coreset.of_rows(how.preparation.of(rows), rows.weights)
            parts.append(coreset_of(points, size, keyed_rng(how.seed, "leaf", index)))
        if len(parts) > 1 and (len(parts) == FAN_IN or index == block_range.indices[-1]):
            parts = [_merge(how, (-1, index, Coreset.joined(parts)))]
    return parts[0] if parts else None


def _merge(how: _Condensing, item: tuple[int, int, Coreset]) -> Coreset:
    level, first, union = item
    size = how.sizes.node(how.span * FAN_IN ** (level + 1))
    return coreset_of(union, size, keyed_rng(how.seed, "merge", level + 1, first), rounds=2)


def _resized(seed: int, item: tuple[int, tuple[Coreset, int]]) -> Coreset:
    number, (node, size) = item
    return coreset_of(node, size, keyed_rng(seed, "resize", number), rounds=2)


Shared = TypeVar("Shared")

FAN_IN = 8
Node = tuple[int, Coreset]  # the first block that it covers, and its points
_Levels = tuple[tuple[Node, ...], ...]  # the nodes not yet merged, leaves first


def raw_rows_draw(scan: Scan, seed: int, preparation: Preparation) -> Draw:
    """The rows that outlier scores are calibrated on."""
    return Draw(
        calibration_rows(point_width(scan.source.layout)), Draw.key_for(seed, "raw rows"), preparation
    )


def reduce_as_tree(
    scan: Scan,
    phase: str,
    shared: Shared,
    leaf: Callable[[Shared, BlockRange], Coreset | None],
    merge: Callable[[Shared, tuple[int, int, Coreset]], Coreset],
    leaf_points: int,
    draw: Draw,
) -> tuple[list[Coreset], Coreset | None]:
    """A few coresets that cover the file in order, and the rows that `draw` took on the way.

    Leaves and merges both run on the workers; `merge` gets the level, the first block and the union. The
    tree's shape depends on the number of leaves alone.
    """
    levels, rows = run_and_sample(scan, _TreePass(phase, shared, leaf, merge, leaf_points, scan), draw)
    if not levels:
        raise no_usable_rows(scan.source)
    return [coreset for level in reversed(levels) for _, coreset in level], rows


@dataclass(frozen=True, eq=False)
class _TreePass(Pass[_Levels, Node | None]):
    can_merge = True

    phase: str
    shared: Any
    make_leaf: Callable[[Any, BlockRange], Coreset | None]
    condense: Callable[[Any, tuple[int, int, Coreset]], Coreset]
    leaf_points: int
    scan: Scan | None  # only the driver has it

    def start(self) -> _Levels:
        return ()

    def for_workers(self, state: _Levels) -> Self:
        return replace(self, scan=None)

    def map(self, block_range: BlockRange) -> Node | None:
        coreset = self.make_leaf(self.shared, block_range)
        return None if coreset is None else (block_range.indices.start, coreset)

    def merge(self, parts: list[Node | None]) -> Node | None:
        """In a large run, a leaf of the tree stands for a whole group of tasks."""
        nodes = [node for node in parts if node]
        while len(nodes) > 1:
            nodes = [(union[1], self.condense(self.shared, union)) for union in _unions(nodes, -1)]
        return nodes[0] if nodes else None

    def combine(self, state: _Levels, parts: list[Node | None]) -> _Levels:
        """Add the leaves. Wherever a level has more than a full group, the workers merge it upwards."""
        assert self.scan is not None
        rising = [node for node in parts if node]
        kept: list[tuple[Node, ...]] = []
        while rising or len(kept) < len(state):
            level = len(kept)
            nodes = [*(state[level] if level < len(state) else ()), *rising]
            n_merged = max(0, len(nodes) - 1) // FAN_IN * FAN_IN
            unions = _unions(nodes[:n_merged], level)
            merged = self.scan.map(self.condense, self.shared, unions)
            rising = [(union[1], coreset) for union, coreset in zip(unions, merged, strict=True)]
            kept.append(tuple(nodes[n_merged:]))
        return tuple(kept)

    def part_bytes(self, scan: Scan) -> int:
        return self.leaf_points * point_bytes(scan.source.layout)


def _unions(nodes: list[Node], level: int) -> list[tuple[int, int, Coreset]]:
    """Return the level, the first block and the joined points of each group of nodes."""
    groups = in_groups(nodes, FAN_IN)
    return [(level, group[0][0], Coreset.joined([points for _, points in group])) for group in groups]
