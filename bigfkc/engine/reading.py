"""Reading the usable rows of a block. This runs on the workers."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from bigfkc.errors import InputError, TooFewRowsError
from bigfkc.runtime.executor import check_stopped
from bigfkc.storage.blocks import Blocks, Box
from bigfkc.storage.places.base import with_retries
from bigfkc.storage.source import Layout, Rows, Source
from bigfkc.values import Array


@dataclass(frozen=True, eq=False)
class UsableRows:
    """The rows of a box that are inside any mask, and are not skipped for a missing value."""

    values: Any  # as the source gave them: dense or CSR
    weights: Array  # float64; zero for a row that is labelled but not learned from
    numbers: Array  # ascending row numbers
    mask: Array | None = None  # which of the box's rows these are; None for all
    given: dict[str, Array] = field(default_factory=dict)  # arrays that come with the rows, as in `Rows`
    levels: tuple[str, ...] = ()  # the names of the batches in `given`
    lacking: Array | None = None  # the model's genes that the source lacks, as in `Layout`

    @classmethod
    def from_rows(cls, rows: Rows, layout: Layout, weights: Array, numbers: Array) -> Self:
        levels = layout.batches.levels if layout.batches else ()
        return cls(rows.values, weights, numbers, None, rows.given, levels, layout.lacking_genes)

    @classmethod
    def from_parts(cls, parts: list[Self]) -> Self:
        values = stack_rows([part.values for part in parts])
        weights = np.concatenate([part.weights for part in parts])
        numbers = np.concatenate([part.numbers for part in parts])
        common_names = [name for name in parts[0].given if all(name in part.given for part in parts)]
        given = {name: np.concatenate([part.given[name] for part in parts]) for name in common_names}
        return cls(values, weights, numbers, None, given, parts[0].levels, parts[0].lacking)

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, index: Array | slice) -> Self:
        if not isinstance(index, slice) and index.dtype == bool:
            index = np.flatnonzero(index)
        given = {name: _take_rows(array, index) for name, array in self.given.items()}
        values = _take_rows(self.values, index)
        weights, numbers = self.weights[index], self.numbers[index]
        return replace(self, values=values, weights=weights, numbers=numbers, mask=None, given=given)

    def drop_zero_weights(self) -> Self:
        return self if self.weights.all() else self[self.weights > 0]

    def tiles(self, rows: int) -> Iterator[tuple[slice, Self]]:
        """Yield the slice and the contents of each tile of so many rows."""
        for first in range(0, len(self), rows):
            check_stopped()
            span = slice(first, min(first + rows, len(self)))
            yield span, self[span]


@dataclass(frozen=True)
class BlockRange:
    """One task's share of a pass: some consecutive blocks, and where to read them."""

    indices: range
    blocks: Blocks
    sources: tuple[Source, ...]  # one for each block
    refuse_missing: bool

    def __iter__(self) -> Iterator[tuple[int, UsableRows]]:
        return ((index, self.read(index)) for index in self.indices)

    def read(self, index: int, box: Box | None = None) -> UsableRows:
        """Return the usable rows of a block, or of a box inside it."""
        check_stopped()
        source = self.sources[index - self.indices.start]
        box = box or self.blocks[index]
        rows = with_retries(source.read)(box)
        numbers = box.row_numbers(self.blocks.grid)
        weights = np.ones(box.size) if rows.weights is None else _check_weights(rows, numbers)

        mask = _find_complete_rows(rows.values, source.layout)  # None stands for all the rows.
        if rows.weights is not None:
            has_weight = np.isfinite(weights)
            if not has_weight.all():
                mask = has_weight if mask is None else mask & has_weight
        if mask is not None and rows.inside is not None:
            mask |= ~rows.inside  # A missing value outside the user's mask is no error.
        if mask is not None and self.refuse_missing and not mask.all():
            raise InputError(
                f"Row {numbers[mask.argmin()]} of {source.layout.name} has a missing value (NaN, infinite, "
                "null or nodata). Fill it in, or leave such rows out with --missing skip."
            )
        if rows.inside is not None:
            mask = rows.inside if mask is None else mask & rows.inside
        if source.layout.min_depth:
            is_deep = sum_counts(rows.values) >= source.layout.min_depth
            mask = is_deep if mask is None else mask & is_deep
        all_rows = UsableRows.from_rows(rows, source.layout, weights, numbers)
        return all_rows if mask is None or mask.all() else replace(all_rows[mask], mask=mask)


def make_no_rows_error(source: Source) -> TooFewRowsError:
    if texts := source.layout.texts:
        return TooFewRowsError(
            f"Every text in the column {texts.column!r} is empty, or in a script that the embedding model "
            "cannot read. Check --text and --embed."
        )
    return TooFewRowsError(
        f"{source.layout.name} has no usable rows: each has a missing value (NaN, infinite, null or "
        "nodata) or a weight of zero. Leave an empty column out with --exclude, or use --missing impute."
    )


def sum_counts(rows: Any) -> Array:
    """Return each row's depth. A negative count adds to it, so that its row is refused and not skipped."""
    return np.asarray(abs(rows).sum(axis=1, dtype=np.float64))


def stack_rows(parts: list[Any]) -> Any:
    """Stack dense or CSR rows, one part below another."""
    if isinstance(parts[0], np.ndarray):
        return np.concatenate(parts)
    from scipy.sparse import vstack

    return vstack(parts, format="csr")


def _check_weights(rows: Rows, numbers: Array) -> Array:
    """Return the rows' weights as float64, with zero outside the user's mask. Refuse a negative one."""
    weights = np.asarray(rows.weights, np.float64)
    if rows.inside is not None:
        weights = np.where(rows.inside, weights, 0)
    negative = np.flatnonzero(weights < 0)
    if negative.size:
        raise InputError(
            f"Row {numbers[negative[0]]} has the weight {weights[negative[0]]:g}. "
            "Weights must be zero or positive."
        )
    return weights


def _find_complete_rows(values: Any, layout: Layout) -> Array | None:
    """Flag the rows that have no missing value, or that can be imputed. None stands for all of them."""
    mask = _find_finite_rows(values)
    if mask is None or not layout.keeps_missing:
        return mask
    if layout.has_missing_levels or layout.sparse_density is not None:
        return None  # No row is wholly missing: a missing category is a level, and a sparse 0 is a value.
    return np.asarray(np.isfinite(values).any(axis=1))


def _find_finite_rows(values: Any) -> Array | None:
    """Flag the finite rows. Return None if all of them are, which is the usual case and the cheap one."""
    is_dense = isinstance(values, np.ndarray)
    cells = values if is_dense else values.data
    if cells.dtype.kind != "f":
        return None
    with np.errstate(all="ignore"):  # A sum of squares is the quickest test, and an overflow only costs time.
        if math.isfinite(np.vdot(cells, cells)):
            return None
    if is_dense:
        return np.asarray(np.isfinite(cells).all(axis=1))
    mask = np.ones(values.shape[0], bool)
    mask[np.searchsorted(values.indptr, np.flatnonzero(~np.isfinite(cells)), side="right") - 1] = False
    return mask


def _take_rows(table: Any, index: Array | slice) -> Any:
    if isinstance(index, slice) or not (isinstance(table, np.ndarray) and table.flags.c_contiguous):
        return table[index]
    return table.take(index, axis=0)  # This copies narrow rows several times faster than indexing does.
