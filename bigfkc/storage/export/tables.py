"""A result as one Parquet or CSV table, a block at a time."""

import gzip
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from bigfkc.errors import InputError, optional
from bigfkc.storage.blocks import Box
from bigfkc.storage.export.stored_result import StoredResult
from bigfkc.storage.formats.tables.numerals import pa, pc
from bigfkc.storage.named_columns import ColumnReader, arrow_values

FORMULA = r"^(\s*[=+\-@＝＋－＠]|[\t\r\n])"
NUMBER = r"^[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?$"


def result_tables(result: StoredResult, keys: ColumnReader | None) -> Iterator[Any]:
    for box in result.blocks:
        values = {name: pa.array(column, from_pandas=True) for name, column in result.read(box).items()}
        ours = {"row": pa.array(box.row_numbers(result.blocks.grid))}
        kept = keys(box) if keys else {}
        for name, column in _positions(result, box).items():
            if name not in kept:
                ours[_unused(name, ours | values)] = column
        ours |= values
        columns: dict[str, Any] = {}
        for name, column in kept.items():
            columns[_unused(name, ours | kept | columns) if name in ours else name] = column
        yield pa.table(columns | ours)


def write_parquet(tables: Iterator[Any], path: Path) -> None:
    first = next(tables)
    text = [field.name for field in first.schema if not pa.types.is_floating(field.type)]
    parquet = optional("pyarrow.parquet", "tables")
    with parquet.ParquetWriter(path, first.schema, compression="zstd", use_dictionary=text) as writer:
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


def _positions(result: StoredResult, box: Box) -> dict[str, Any]:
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
