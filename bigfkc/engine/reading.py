"""Reading the usable rows of a block. Runs on the workers."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from bigfkc.errors import InputError, TooFewRowsError
from bigfkc.runtime.executor import check_stopped
from bigfkc.storage.blocks import Blocks, Box
from bigfkc.storage.places.base import retried
from bigfkc.storage.source import Layout, Rows, Source
from bigfkc.values import Array


@dataclass(frozen=True, eq=False)
class Usable:
    """The rows of a box that hold no missing value."""

    values: Any  # as the source gave them: dense or CSR
    weights: Array  # float64; zero for a row that is labelled but not learned from
    numbers: Array  # ascending row numbers
    mask: Array | None = None  # which of the box's rows these are; None for all
    given: dict[str, Array] = field(default_factory=dict)  # as in `Rows`
    levels: tuple[str, ...] = ()  # of the batches that are given
    lacking: Array | None = None  # as in `Layout`

    @classmethod
    def of(cls, rows: Rows, layout: Layout, weights: Array, numbers: Array) -> Self:
        levels = layout.batches.levels if layout.batches else ()
        return cls(rows.values, weights, numbers, None, rows.given, levels, layout.lacking)

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, index: Array | slice) -> Self:
        if not isinstance(index, slice) and index.dtype == bool:
            index = np.flatnonzero(index)
        given = {name: _rows_at(array, index) for name, array in self.given.items()}
        values, weights, numbers = _rows_at(self.values, index), self.weights[index], self.numbers[index]
        return replace(self, values=values, weights=weights, numbers=numbers, mask=None, given=given)

    @classmethod
    def joined(cls, parts: list[Self]) -> Self:
        values, weights, numbers = zip(*((p.values, p.weights, p.numbers) for p in parts), strict=True)
        shared = [name for name in parts[0].given if all(name in part.given for part in parts)]
        given = {name: np.concatenate([part.given[name] for part in parts]) for name in shared}
        whole = stacked(list(values)), np.concatenate(weights), np.concatenate(numbers)
        return cls(*whole, None, given, parts[0].levels, parts[0].lacking)

    def weighty(self) -> Self:
        return self if self.weights.all() else self[self.weights > 0]

    def tiles(self, rows: int) -> Iterator[tuple[slice, Self]]:
        for first in range(0, len(self), rows):
            check_stopped()
            span = slice(first, min(first + rows, len(self)))
            yield span, self[span]


def _rows_at(table: Any, index: Array | slice) -> Any:
    """`take` copies narrow rows several times faster than indexing does."""
    if isinstance(index, slice) or not (isinstance(table, np.ndarray) and table.flags.c_contiguous):
        return table[index]
    return table.take(index, axis=0)


@dataclass(frozen=True)
class BlockRange:
    """One task's share of a pass: some consecutive blocks, and where to read them."""

    indices: range
    blocks: Blocks
    sources: tuple[Source, ...]  # one for each block
    refuse_missing: bool

    def __iter__(self) -> Iterator[tuple[int, Usable]]:
        return ((index, self.read(index)) for index in self.indices)

    def read(self, index: int, box: Box | None = None) -> Usable:
        """A block, or a box inside it."""
        check_stopped()
        source, box = self.sources[index - self.indices.start], box or self.blocks[index]
        rows, numbers = retried(source.read)(box), box.row_numbers(self.blocks.grid)
        weights = np.ones(box.size) if rows.weights is None else np.asarray(rows.weights, np.float64)
        if rows.inside is not None and rows.weights is not None:
            weights = np.where(rows.inside, weights, 0)
        mask = _finite_rows(rows.values)
        if mask is not None and source.layout.keeps_missing:  # a missing category is a level, and 0 a value
            always = source.layout.has_categories or source.layout.sparse_density is not None
            mask = None if always else np.asarray(np.isfinite(rows.values).any(axis=1))
        if rows.weights is not None:
            if (negative := np.flatnonzero(weights < 0)).size:
                raise InputError(
                    f"Row {numbers[negative[0]]} has the weight {weights[negative[0]]:g}. "
                    "Weights must be zero or positive."
                )
            if not (finite := np.isfinite(weights)).all():
                mask = finite if mask is None else mask & finite
        if mask is not None and rows.inside is not None:
            mask |= ~rows.inside  # a value that is missing outside the mask is no fault
        if mask is not None and self.refuse_missing and not mask.all():
            raise InputError(
                f"Row {numbers[mask.argmin()]} of {source.layout.name} has a missing value (NaN, infinite, "
                "null or nodata). Fill it in, or leave such rows out with --missing skip."
            )
        if rows.inside is not None:
            mask = rows.inside if mask is None else mask & rows.inside
        every = Usable.of(rows, source.layout, weights, numbers)
        return every if mask is None or mask.all() else replace(every[mask], mask=mask)


def _finite_rows(values: Any) -> Array | None:
    """None if every row is finite, which is the usual case and the cheap one."""
    dense = isinstance(values, np.ndarray)
    cells = values if dense else values.data
    if cells.dtype.kind != "f":
        return None
    with np.errstate(all="ignore"):  # a sum of squares is the quickest look, and an overflow only costs time
        if math.isfinite(np.vdot(cells, cells)):
            return None
    if dense:
        return np.asarray(np.isfinite(cells).all(axis=1))
    mask = np.ones(values.shape[0], bool)
    mask[np.searchsorted(values.indptr, np.flatnonzero(~np.isfinite(cells)), side="right") - 1] = False
    return mask


def no_usable_rows(source: Source) -> TooFewRowsError:
    if texts := source.layout.texts:
        return TooFewRowsError(f"Every text in the column {texts.column!r} is empty. Check --text.")
    return TooFewRowsError(
        f"{source.layout.name} has no usable rows: each has a missing value (NaN, infinite, null or "
        "nodata) or a weight of zero. Leave an empty column out with --exclude, or use --missing impute."
    )


def stacked(parts: list[Any]) -> Any:
    """Dense or CSR rows, one part below another."""
    if isinstance(parts[0], np.ndarray):
        return np.concatenate(parts)
    from scipy.sparse import vstack

    return vstack(parts, format="csr")
