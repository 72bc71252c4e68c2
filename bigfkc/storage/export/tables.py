"""A result as one Parquet or CSV table, a block at a time."""

import gzip
import itertools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from bigfkc.errors import InputError, import_optional
from bigfkc.storage.blocks import Box
from bigfkc.storage.columns import ColumnReader, read_as_arrow
from bigfkc.storage.formats.decoding import pa, pc
from bigfkc.storage.results.reader import ResultReader
from bigfkc.values import Array

PIECE_BYTES = 2**24  # the size of the kept columns that are held at once
_FIRST_STEP_ROWS = 16
_MAX_STEP_GROWTH = 8
_FORMULA = r"^(\s*[=+\-@＝＋－＠]|[\t\r\n])"
_NUMBER = r"^[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?$"


def iter_result_tables(
    result: ResultReader, read_kept: ColumnReader | None, flag_wanted: Callable[[Box], Array] | None = None
) -> Iterator[Any]:
    """Yield at least one Arrow table, with every row or those that `flag_wanted` flags in each box.

    `read_kept` reads the input's columns of `--keep`. They come first, then the rows' numbers and positions,
    and then the layers. An input's column whose name is taken gets the prefix `input_`.
    """
    is_first = True
    for box in result.blocks:
        numbers = box.row_numbers(result.blocks.grid)
        wanted = flag_wanted(box) if flag_wanted else None
        # Kept columns must be read in order, with no gaps.
        if wanted is not None and not (wanted.any() or read_kept or is_first):
            continue
        layers = {name: _to_arrow(column) for name, column in result.read_layers(box).items()}
        index = {"row": pa.array(numbers)}
        positions = _make_position_columns(result, box)
        for rows, kept in _read_in_pieces(read_kept, box) if read_kept else [(slice(None), {})]:
            for name in [name for name in positions if name not in kept]:
                index[_make_unused_name(name, index | layers)] = positions.pop(name)
            generated = index | layers
            columns: dict[str, Any] = {}
            for name, column in kept.items():
                taken = generated | kept | columns
                columns[_make_unused_name(name, taken) if name in generated else name] = column
            table = pa.table(columns | {name: column[rows] for name, column in generated.items()})
            if wanted is None or wanted[rows].any() or is_first:
                yield table if wanted is None else table.filter(wanted[rows])
            is_first = False


def write_parquet(tables: Iterator[Any], path: Path) -> None:
    first = next(tables)
    non_floats = [field.name for field in first.schema if not pa.types.is_floating(field.type)]
    parquet = import_optional("pyarrow.parquet", "tables")
    with (
        path.open("wb") as file,
        parquet.ParquetWriter(file, first.schema, compression="zstd", use_dictionary=non_floats) as writer,
    ):
        for table in itertools.chain([first], tables):
            if len(table):
                writer.write_table(table)


def write_csv(tables: Iterator[Any], path: Path, *, gzipped: bool = False) -> None:
    arrow_csv = import_optional("pyarrow.csv", "tables")
    with gzip.open(path, "wb", compresslevel=1) if gzipped else path.open("wb") as file:
        for number, table in enumerate(tables):
            names = _escape_formulas(pa.array(table.column_names)).to_pylist()
            columns = [_format_csv_column(name, table[name]) for name in table.column_names]
            options = arrow_csv.WriteOptions(include_header=number == 0)
            arrow_csv.write_csv(pa.table(columns, names), file, options)


def _to_arrow(column: Array) -> Any:
    """Convert a layer's column. Names get the type string, even in a block where no row has one."""
    return pa.array(column, pa.string() if column.dtype == object else None, from_pandas=True)


def _read_in_pieces(read_kept: ColumnReader, box: Box) -> Iterator[tuple[slice, dict[str, Any]]]:
    """Yield ranges of the box's rows with their kept columns, since a block of documents would not fit."""
    if len(box.shape) > 1:
        yield slice(None), read_kept(box)
        return
    (origin,) = box.start
    n_yielded = n_read = 0
    step = _FIRST_STEP_ROWS
    buffered = []
    while n_read < box.size:
        n_rows = min(step, box.size - n_read)
        buffered.append(pa.table(read_kept(Box((origin + n_read,), (origin + n_read + n_rows,)))))
        n_read += n_rows
        rows_in_half_a_piece = PIECE_BYTES * n_rows // (1 + 2 * buffered[-1].nbytes)
        step = max(1, min(_MAX_STEP_GROWTH * step, rows_in_half_a_piece))
        if n_read == box.size or sum(table.nbytes for table in buffered) > PIECE_BYTES:
            table = pa.concat_tables(buffered, promote_options="permissive")
            yield slice(n_yielded, n_read), dict(zip(table.column_names, table.columns, strict=True))
            n_yielded = n_read
            buffered = []


def _make_position_columns(result: ResultReader, box: Box) -> dict[str, Any]:
    """Return where each row lies along each dimension: its coordinate, or else its index."""
    columns = {}
    for axis, dim in enumerate(result.dims):
        coordinate = result.get_coordinate(dim)
        if coordinate is None and len(result.dims) == 1:
            continue  # The index would repeat the `row` column.
        along = np.unravel_index(np.arange(box.size), box.shape)[axis]
        if coordinate is None:
            columns[dim] = pa.array(along + box.start[axis])
        else:
            columns[dim] = read_as_arrow(coordinate, (box.slices[axis],)).take(along)
    return columns


def _make_unused_name(name: str, taken: dict[str, Any]) -> str:
    while name in taken:
        name = f"input_{name}"
    return name


def _format_csv_column(name: str, column: Any) -> Any:
    arrow_type = column.type
    if pa.types.is_primitive(arrow_type) or pa.types.is_decimal(arrow_type):
        return column
    try:
        return _escape_formulas(column.cast(pa.string()))
    except (pa.ArrowNotImplementedError, pa.ArrowInvalid):
        raise InputError(
            f"The column {name!r} holds {arrow_type}, which CSV cannot. Export to Parquet."
        ) from None


def _escape_formulas(text: Any) -> Any:
    """Put an apostrophe before text that a spreadsheet would run as a formula."""
    is_formula = pc.and_not(pc.match_substring_regex(text, _FORMULA), pc.match_substring_regex(text, _NUMBER))
    return pc.if_else(is_formula, pc.binary_join_element_wise("'", text, ""), text)
