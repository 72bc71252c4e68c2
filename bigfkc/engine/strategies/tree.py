"""A pass whose results merge as a tree, so that memory grows only with the logarithm of the rows."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from bigfkc.engine.plan import calibration_rows, point_bytes, point_width
from bigfkc.engine.preparation.chain import Preparation
from bigfkc.engine.reading import BlockRange, no_usable_rows
from bigfkc.engine.sampling import Draw, fold_drawing
from bigfkc.engine.scan import Scan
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

    def absorb(levels: _Levels, leaves: list[Node | None]) -> _Levels:
        rising = [node for node in leaves if node]
        kept: list[tuple[Node, ...]] = []
        while rising or len(kept) < len(levels):
            level = len(kept)
            nodes = [*(levels[level] if level < len(levels) else ()), *rising]
            n_merged = max(0, len(nodes) - 1) // FAN_IN * FAN_IN
            groups = in_groups(nodes[:n_merged], FAN_IN)
            items = [(level, group[0][0], Coreset.joined([node[1] for node in group])) for group in groups]
            merged = scan.map(merge, shared, items)
            rising = [(item[1], coreset) for item, coreset in zip(items, merged, strict=True)]
            kept.append(tuple(nodes[n_merged:]))
        return tuple(kept)

    context = leaf, shared
    levels, drawn = fold_drawing(
        scan,
        draw,
        phase,
        (),
        work=_leaf,
        shared=lambda _: context,
        absorb=absorb,
        merge=partial(_joined, merge),
        width=scan.wave_tasks((leaf_points + draw.size) * point_bytes(scan.source.layout)),
    )
    if not levels:
        raise no_usable_rows(scan.source)
    nodes = [coreset for level in reversed(levels) for _, coreset in level]
    return nodes, drawn.sample(draw.size)[0] if drawn else None


def _joined(
    merge: Callable[..., Coreset], context: tuple[Any, Any], leaves: list[Node | None]
) -> Node | None:
    """In a large run, a leaf of the tree is that of a whole group of tasks."""
    nodes = [node for node in leaves if node]
    while len(nodes) > 1:
        groups = [(g[0][0], Coreset.joined([node[1] for node in g])) for g in in_groups(nodes, FAN_IN)]
        nodes = [(first, merge(context[1], (-1, first, union))) for first, union in groups]
    return nodes[0] if nodes else None


def _leaf(
    context: tuple[Callable[[Shared, BlockRange], Coreset | None], Shared], block_range: BlockRange
) -> Node | None:
    leaf, shared = context
    coreset = leaf(shared, block_range)
    return None if coreset is None else (block_range.indices.start, coreset)
