"""A pass whose results merge as a tree, so that memory grows only with the logarithm of the rows."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self, TypeVar

from bigfkc.engine.plan import calibration_rows, point_bytes, point_width
from bigfkc.engine.preparation.chain import Preparation
from bigfkc.engine.reading import BlockRange, no_usable_rows
from bigfkc.engine.sampling import Draw, run_and_sample
from bigfkc.engine.scan import Pass, Scan
from bigfkc.numerics.coreset import Coreset
from bigfkc.runtime.executor import in_groups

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
