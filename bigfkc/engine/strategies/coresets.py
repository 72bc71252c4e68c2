"""Workers condense blocks to coresets, which merge as a tree, so that the core sees a few batches."""

import itertools
import math
from dataclasses import dataclass
from typing import Self

import numpy as np

from bigfkc.engine.learner import Learner
from bigfkc.engine.plan import Plan, point_width
from bigfkc.engine.preparation.chain import Preparation
from bigfkc.engine.reading import BlockRange
from bigfkc.engine.scan import Scan, keyed_rng
from bigfkc.engine.strategies.tree import FAN_IN, raw_rows_draw, reduce_as_tree
from bigfkc.model import Model
from bigfkc.neighbours.condensing import coreset_of
from bigfkc.numerics.coreset import Coreset
from bigfkc.protocol import Stages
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
