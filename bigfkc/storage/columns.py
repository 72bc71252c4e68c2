"""Reading an input's columns by name: for --where, --batch, --text, --keep, --using and known labels.

Cells come as Arrow arrays, from the same readers that give the features. `CellType` says what they hold, by
the same rules too.
"""

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from bigfkc.errors import InputError, unknown_name
from bigfkc.storage.blocks import Box, Shape
from bigfkc.storage.formats.annotated import CellColumn, frame_columns, index_of
from bigfkc.storage.formats.arrays import StoredArray, Tree
from bigfkc.storage.formats.cf_conventions import Packing, as_text
from bigfkc.storage.formats.column_roles import Column, Feature
from bigfkc.storage.formats.decoding import (
    POINT,
    Numerals,
    column_of,
    decoded,
    is_code,
    is_text,
    pa,
    pc,
    plain,
)
from bigfkc.storage.formats.delimited import LIBRARY_BYTES, TextTable, numerals_of, sniff
from bigfkc.storage.formats.frames import arrow_of, series_by_name
from bigfkc.storage.formats.parquet import parquet_files
from bigfkc.storage.formats.parquet_file import DOCUMENT_BYTES, ParquetFile
from bigfkc.storage.formats.recognise import Found, recognise
from bigfkc.storage.inputs import open_container, open_source
from bigfkc.storage.places.base import retried
from bigfkc.storage.places.location import Location, locate
from bigfkc.storage.source import ROW_NAMES, Conventions, Layout, Selection, folded, positions
from bigfkc.values import Array

ColumnReader = Callable[[Box], dict[str, Any]]  # Arrow arrays by name; boxes are asked for in order

BATCH_ROWS, BATCH_BYTES = 8192, 2**22
FIRST_ROWS = 16
_JUDGED_ROWS = 4096  # whose cells settle a column's type
_MOST_CHARACTERS = 1000  # of a single column's cell, so that a column of documents fits in memory
PLAIN_INTEGER = r"^(0|-?[1-9]\d{0,17})$"  # 007 is a code, and stays text


@dataclass(frozen=True)
class NamedColumns:
    """The columns that an input has for each row, of any type, whether or not they were clustered."""

    names: list[str]
    # Takes some of the names, and the number of characters that text is cut to, or None to leave it whole.
    open: Callable[[list[str], int | None], ColumnReader]
    vectors: frozenset[str] = frozenset()  # those that hold a list of numbers in each row
    categorical: frozenset[str] = frozenset()  # those that the input itself declares to be categories
    untyped: bool = False  # whether numbers come as the text that they were written in
    page_bytes: Callable[[str], int] = lambda name: 0  # memory of decoding a column, beside its cells

    def reader(self, wanted: Sequence[str], most_characters: int | None = None) -> ColumnReader:
        return self.open(self._chosen(wanted), most_characters)

    def read_bytes(self, wanted: Sequence[str]) -> int:
        return sum(map(self.page_bytes, self._chosen(wanted)))

    def _chosen(self, wanted: Sequence[str]) -> list[str]:
        return [self.names[position] for position in positions(wanted, self.names)]


@dataclass(frozen=True)
class CellType:
    """What a column's cells hold, and how its numbers and dates are written."""

    column: Column
    numerals: Numerals
    has_codes: bool  # whether its digits are keys, such as 007, and not quantities

    @classmethod
    def infer(cls, name: str, first: Any, conventions: Conventions, *, untyped: bool) -> Self:
        """Judge by the first cells. Where those leave it open, follow how the features were read."""
        first = first.slice(max(pc.index(first.is_valid(), True).as_py(), 0), _JUDGED_ROWS)
        column = column_of(name, first, untyped=untyped)
        if column.day_first is None:
            column = replace(column, day_first=conventions.day_first.get(name))
        if not (untyped and is_text(first.type) and column.kind == "number"):
            return cls(column, POINT, has_codes=False)
        numerals = numerals_of(pa.record_batch({name: first}), "the input", conventions.decimal)
        return cls(column, numerals, bool(is_code(first).any()))

    def numbers(self, cells: Any, *, lenient: bool = False) -> Array:
        """Return the cells as numbers, or times as seconds since 1970. See `decoded`."""
        feature = Feature(self.column.name, self.column, "time" if self.column.kind == "time" else "number")
        return decoded(cells, feature, self.numerals, lenient=lenient)[:, 0]


@dataclass(frozen=True)
class SingleColumn:
    """One column that the driver reads, to choose some rows or to label them."""

    name: str
    cells: Callable[[Box], Any]  # as a plain Arrow array; boxes must be asked for in order
    untyped: bool = False
    conventions: Conventions = field(default_factory=Conventions)
    library_bytes: int = LIBRARY_BYTES


def open_column(
    data: Any, selection: Selection, layout: Layout, name: str, option: str, *, as_levels: bool = False
) -> SingleColumn:
    """Find a column of a table or of `obs`, or a grid's variable; failing those, a band or a gene."""
    columns = retried(named_columns)(data, layout.grid, layout.dims or (), [name] if as_levels else [])
    if folded(name) in map(folded, columns.names):
        name = columns.names[positions([name], columns.names)[0]]
        read = columns.reader([name], _MOST_CHARACTERS)
        return SingleColumn(name, lambda box: plain(read(box)[name]), columns.untyped, layout.conventions)
    try:
        feature = open_source(data, Selection(selection.array, (name,), selection.feature_dim))
    except InputError:
        feature = None
    if feature is None or (feature.layout.grid, feature.layout.n_features) != (layout.grid, 1):
        raise unknown_name(f"{option} column", name, [*columns.names, *(layout.feature_names or ())])

    def read_feature(box: Box) -> Any:
        values = retried(feature.read)(box).values
        return pa.array((values.toarray() if hasattr(values, "toarray") else values)[:, 0])

    return SingleColumn(name, read_feature)


def named_columns(data: Any, grid: Shape, dims: tuple[str, ...], levels: Sequence[str] = ()) -> NamedColumns:
    """Return the columns of a path or of an object in memory. Those named in `levels` hold categories."""
    if isinstance(data, str | os.PathLike):
        data = locate(data)
    if not isinstance(data, Location):
        return _object_columns(data, grid, dims)
    found = recognise(data)
    if found.format == "parquet":
        return _parquet_columns(found, levels)
    if found.format == "csv":
        table = TextTable(found.location, sniff(found.location))
        return NamedColumns(
            list(table.dialect.names),
            lambda names, most: _in_order(_text_batches(table, names), most),
            untyped=True,
        )
    tree = open_container(found)
    if not isinstance(tree, Tree):
        return _array_columns({})
    if tree.encoding("") != "anndata":
        return _array_columns(_grid_columns(tree, grid, dims))
    declared = (path.removeprefix("obs/") for path in tree.groups if tree.encoding(path) == "categorical")
    return replace(_array_columns(_cell_columns(tree)), categorical=frozenset(declared))


def arrow_values(array: StoredArray, slices: tuple[slice, ...]) -> Any:
    """A slice of an array, flat, with the CF conventions decoded."""
    values = array.read(slices).ravel()
    if array.dtype.kind in "bM":
        return pa.array(values)
    if not array.is_numeric:
        return pa.array(as_text(values), pa.string())
    values = Packing.of(array).unpack(values)
    if " since " in str(array.attrs.get("units")):
        return _dates(values, array.attrs)
    return pa.array(values, from_pandas=True)


def _dates(values: Any, attrs: dict[str, Any]) -> Any:
    """Timestamps, or the stored numbers where xarray is absent or the calendar is not the usual one."""
    try:
        from xarray.coding.times import decode_cf_datetime

        return pa.array(decode_cf_datetime(values, attrs["units"], attrs.get("calendar"), use_cftime=False))
    except (ImportError, ValueError, OverflowError):
        return pa.array(values)


def _clipped(cells: Any, most_characters: int | None) -> Any:
    if most_characters is None or cells.type not in (pa.string(), pa.large_string()):
        return cells
    if (pc.max(pc.binary_length(cells)).as_py() or 0) <= most_characters:
        return cells
    start = pc.utf8_slice_codeunits(cells, 0, most_characters)
    whole_words = pc.replace_substring_regex(start, r"\s\S{1,40}$", "")
    return pc.if_else(pc.less(pc.binary_length(start), pc.binary_length(cells)), whole_words, start)


def _holds_vectors(kind: Any) -> bool:
    kind = getattr(kind, "storage_type", kind)
    inner = kind.value_type if pa.types.is_nested(kind) and hasattr(kind, "value_type") else pa.null()
    return pa.types.is_floating(inner) or pa.types.is_integer(inner)


def _array_columns(readers: dict[str, Callable[[Box], Any]]) -> NamedColumns:
    def opened(names: list[str], most: int | None) -> ColumnReader:
        return lambda box: {name: _clipped(readers[name](box), most) for name in names}

    return NamedColumns(list(readers), opened)


def _object_columns(data: Any, grid: Shape, dims: tuple[str, ...]) -> NamedColumns:
    if hasattr(data, "obs_names"):
        return _frame_columns(data.obs.assign(**{ROW_NAMES: data.obs_names}))
    if hasattr(data, "data_vars"):
        from bigfkc.storage.formats.labelled import xarray_tree

        return _array_columns(_grid_columns(xarray_tree(data, "the xarray object"), grid, dims))
    return _frame_columns(data) if hasattr(data, "columns") else _array_columns({})


def _frame_columns(frame: Any) -> NamedColumns:
    def arrow(series: Any, rows: slice) -> Any:
        return arrow_of(series.iloc[rows] if hasattr(series, "iloc") else series[rows])

    series = series_by_name(frame)
    readers = {name: lambda box, s=s: arrow(s, box.slices[0]) for name, s in series.items()}
    vectors = (name for name, s in series.items() if _holds_vectors(arrow(s, slice(FIRST_ROWS)).type))
    return replace(_array_columns(dict(readers)), vectors=frozenset(vectors))


def _in_order(batches: Iterator[Any], most_characters: int | None) -> ColumnReader:
    held: list[Any] = []

    def take(box: Box) -> dict[str, Any]:
        while sum(map(len, held)) < box.size:
            if (batch := next(batches, None)) is None:
                raise InputError("The input has fewer rows than the result. Cluster it again.")
            held.append(pa.table([_clipped(c, most_characters) for c in batch.columns], batch.schema.names))
        table = pa.concat_tables(held)
        held[:] = [table.slice(box.size)]
        return {name: table[name].slice(0, box.size).combine_chunks() for name in table.column_names}

    return take


def _parquet_columns(found: Found, levels: Sequence[str]) -> NamedColumns:
    files = parquet_files(found)
    partitions = {name: pa.array([file.written[name] for file in files]) for name in files[0].written}
    keys = [name for name, values in partitions.items() if is_code(values).any()]
    files = [file.with_levels([*levels, *keys]) for file in files]
    types = files[0].types()
    return NamedColumns(
        list(types),
        lambda names, most: _in_order(_parquet_batches(found, files, names), most),
        frozenset(name for name, kind in types.items() if _holds_vectors(kind)),
        page_bytes=lambda name: max(file.page_bytes(name) for file in files),
    )


def _parquet_batches(found: Found, files: list[ParquetFile], names: list[str]) -> Iterator[Any]:
    schemas, row_bytes = [], 1
    for file in files:
        row_bytes, types = max(row_bytes, sum(file.stored_bytes(name)[1] for name in names)), file.types()
        schemas.append(pa.schema({name: types[name] for name in names}))
    try:
        schema = pa.unify_schemas(schemas, promote_options="permissive")
    except (pa.ArrowTypeError, pa.ArrowInvalid) as fault:
        raise InputError(f"The files of {found.location} disagree about a column: {fault}") from None
    if row_bytes < DOCUMENT_BYTES:  # text that repeats is stored once, so the footer understates it
        first = files[0].first_rows(names, FIRST_ROWS)
        row_bytes = max(row_bytes, first.nbytes // len(first))
    rows = int(np.clip(BATCH_BYTES // row_bytes, 1, BATCH_ROWS))
    return (batch.cast(schema) for file in files for _, batch in file.batches(names, rows))


def _text_batches(table: TextTable, names: list[str]) -> Iterator[Any]:
    """Cells exactly as they were written, but a column of plain integers as integers."""
    as_strings = pa.schema(dict.fromkeys(names, pa.string()))
    integers = set(names)
    for batch in table.batches(names):
        try:
            text = batch.cast(as_strings)
        except pa.ArrowInvalid:
            raise InputError(f"A column of {table.location} is not UTF-8. Save it as UTF-8.") from None
        matches = {name: pc.match_substring_regex(text[name], PLAIN_INTEGER) for name in integers}
        integers = {name for name in integers if pc.all(matches[name], min_count=0).as_py()}
    schema = pa.schema({name: pa.int64() if name in integers else pa.string() for name in names})
    return (batch.cast(as_strings).cast(schema) for batch in table.batches(names))


def _grid_columns(tree: Tree, grid: Shape, dims: tuple[str, ...]) -> dict[str, Callable[[Box], Any]]:
    def reader(array: StoredArray, axes: list[int]) -> Callable[[Box], Any]:
        def read(box: Box) -> Any:
            shape = [box.shape[axis] for axis in axes]
            cells = np.unravel_index(np.arange(box.size), box.shape)
            values = arrow_values(array, tuple(box.slices[axis] for axis in axes))
            return values.take(np.ravel_multi_index([cells[axis] for axis in axes], shape))

        return read

    columns = {}
    for path, array in tree.arrays.items():
        by_name = array.dims is not None and set(array.dims) <= set(dims)
        axes = [dims.index(dim) for dim in array.dims or ()] if by_name else list(range(len(grid)))
        if array.shape and array.shape == tuple(grid[axis] for axis in axes):
            columns[path] = reader(array, axes)
    return columns


def _cell_columns(tree: Tree) -> dict[str, Callable[[Box], Any]]:
    index = index_of(tree, "obs")
    return {**({ROW_NAMES: CellColumn(index)} if index else {}), **frame_columns(tree, "obs")}
