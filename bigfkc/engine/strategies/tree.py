"""A pass whose results merge as a tree, so that memory grows only with the logarithm of the rows."""

from collections.abc import Callable
from typing import TypeVar

from bigfkc.engine.reading import BlockRange, no_usable_rows
from bigfkc.engine.scan import Scan
from bigfkc.numerics.coreset import Coreset

Shared = TypeVar("Shared")

FAN_IN = 8
Node = tuple[int, Coreset]  # the first block that it covers, and its points
_Levels = tuple[tuple[Node, ...], ...]  # the nodes not yet merged, leaves first


def reduce_as_tree(
    scan: Scan,
    phase: str,
    shared: Shared,
    leaf: Callable[[Shared, BlockRange], Coreset | None],
    merge: Callable[[Shared, tuple[int, int, Coreset]], Coreset],
    leaf_bytes: int,
) -> list[Coreset]:
    """A few summaries that cover the file in order. `merge` gets the level, the first block and the union.

    Leaves and merges both run on the workers. The tree's shape depends on the number of leaves alone.
    """

    def absorb(levels: _Levels, leaves: list[Node | None]) -> _Levels:
        rising = [node for node in leaves if node]
        kept: list[tuple[Node, ...]] = []
        while rising or len(kept) < len(levels):
            level = len(kept)
            nodes = [*(levels[level] if level < len(levels) else ()), *rising]
            n_merged = max(0, len(nodes) - 1) // FAN_IN * FAN_IN
            groups = [nodes[first : first + FAN_IN] for first in range(0, n_merged, FAN_IN)]
            items = [(level, group[0][0], Coreset.joined([node[1] for node in group])) for group in groups]
            merged = scan.map(merge, shared, items)
            rising = [(item[1], summary) for item, summary in zip(items, merged, strict=True)]
            kept.append(tuple(nodes[n_merged:]))
        return tuple(kept)

    context = leaf, shared
    levels: _Levels = scan.fold(
        phase,
        (),
        work=_leaf,
        shared=lambda _: context,
        absorb=absorb,
        width=scan.wave_tasks(leaf_bytes),
    )
    if not levels:
        raise no_usable_rows(scan.source)
    return [summary for level in reversed(levels) for _, summary in level]


def _leaf(
    context: tuple[Callable[[Shared, BlockRange], Coreset | None], Shared], block_range: BlockRange
) -> Node | None:
    leaf, shared = context
    summary = leaf(shared, block_range)
    return None if summary is None else (block_range.indices.start, summary)
