"""A result as one Parquet or CSV table, a block at a time."""

import gzip
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from bigfkc.errors import InputError, optional
from bigfkc.storage.blocks import Box
from bigfkc.storage.columns import ColumnReader, arrow_values
from bigfkc.storage.formats.decoding import pa, pc
from bigfkc.storage.results.reader import ResultReader
from bigfkc.values import Array

PIECE_BYTES = 2**24
FORMULA = r"^(\s*[=+\-@＝＋－＠]|[\t\r\n])"
NUMBER = r"^[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?$"


def result_tables(
    result: ResultReader, keys: ColumnReader | None, only: Array | None = None
) -> Iterator[Any]:
    """Of every row, or `only` of those with these ascending numbers."""
    for box in result.blocks:
        numbers = box.row_numbers(result.blocks.grid)
        wanted = (
            None
            if only is None
            else np.isin(numbers, only[slice(*only.searchsorted([numbers[0], numbers[-1] + 1]))])
        )
        if wanted is not None and not wanted.any() and not keys:  # kept columns can only be read in order
            continue
        values = {name: _arrow(column) for name, column in result.read_layers(box).items()}
        ours = {"row": pa.array(numbers)}
        positions = _positions(result, box)
        for rows, kept in _pieces(keys, box) if keys else [(slice(None), {})]:
            for name in [name for name in positions if name not in kept]:
                ours[_unused(name, ours | values)] = positions.pop(name)
            columns: dict[str, Any] = {}
            for name, column in kept.items():
                taken = ours | values | kept | columns
                columns[_unused(name, taken) if name in ours | values else name] = column
            table = pa.table(columns | {name: column[rows] for name, column in (ours | values).items()})
            if wanted is None or wanted[rows].any():
                yield table if wanted is None else table.filter(wanted[rows])


def _arrow(column: Array) -> Any:
    """Names are text even in a block where no row has one."""
    return pa.array(column, pa.string() if column.dtype == object else None, from_pandas=True)


def _pieces(keys: ColumnReader, box: Box) -> Iterator[tuple[slice, dict[str, Any]]]:
    """The box's kept columns. A block of long documents would not fit, so they come in pieces."""
    if len(box.shape) > 1:
        yield slice(None), keys(box)
        return
    (origin,), first, done, step, held = box.start, 0, 0, 16, []
    while done < box.size:
        start, done = done, min(box.size, done + step)
        held.append(pa.table(keys(Box((origin + start,), (origin + done,)))))
        step = max(1, min(8 * step, PIECE_BYTES * (done - start) // (1 + 2 * held[-1].nbytes)))
        if done == box.size or sum(table.nbytes for table in held) > PIECE_BYTES:
            table = pa.concat_tables(held, promote_options="permissive")
            yield slice(first, done), dict(zip(table.column_names, table.columns, strict=True))
            first, held = done, []


def write_parquet(tables: Iterator[Any], path: Path) -> None:
    first = next(tables)
    text = [field.name for field in first.schema if not pa.types.is_floating(field.type)]
    parquet = optional("pyarrow.parquet", "tables")
    with (
        path.open("wb") as file,
        parquet.ParquetWriter(file, first.schema, compression="zstd", use_dictionary=text) as writer,
    ):
        for table in itertools.chain([first], tables):
            writer.write_table(table)


def write_csv(tables: Iterator[Any], path: Path, *, gzipped: bool = False) -> None:
    arrow_csv = optional("pyarrow.csv", "tables")
    with gzip.open(path, "wb", compresslevel=1) if gzipped else path.open("wb") as file:
        for number, table in enumerate(tables):
            names = _inert(pa.array(table.column_names)).to_pylist()
            columns = [_csv_column(name, table[name]) for name in table.column_names]
            arrow_csv.write_csv(
                pa.table(columns, names), file, arrow_csv.WriteOptions(include_header=not number)
            )


def _positions(result: ResultReader, box: Box) -> dict[str, Any]:
    """Where each row lies along each dimension: its coordinate, or else its index."""
    columns = {}
    for axis, dim in enumerate(result.dims):
        coordinate = result.coordinate(dim)
        if coordinate is None and len(result.dims) == 1:
            continue  # that is the `row` column
        along = np.unravel_index(np.arange(box.size), box.shape)[axis]
        if coordinate is None:
            columns[dim] = pa.array(along + box.start[axis])
        else:
            columns[dim] = arrow_values(coordinate, (box.slices[axis],)).take(along)
    return columns


def _unused(name: str, taken: dict[str, Any]) -> str:
    while name in taken:
        name = f"input_{name}"
    return name


def _csv_column(name: str, column: Any) -> Any:
    kind = column.type
    if pa.types.is_primitive(kind) or pa.types.is_decimal(kind):
        return column
    try:
        return _inert(column.cast(pa.string()))
    except (pa.ArrowNotImplementedError, pa.ArrowInvalid):
        raise InputError(f"The column {name!r} holds {kind}, which CSV cannot. Export to Parquet.") from None


def _inert(text: Any) -> Any:
    """An apostrophe before text that a spreadsheet would run as a formula."""
    runs = pc.and_not(pc.match_substring_regex(text, FORMULA), pc.match_substring_regex(text, NUMBER))
    return pc.if_else(runs, pc.binary_join_element_wise("'", text, ""), text)
