"""Reading an input's columns by name: for --where, --batch, --text, --keep, --using and known labels.

Cells come as Arrow arrays, from the same readers that give the features. `CellType` infers what they hold by
the same rules as for features.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from bigfkc.errors import InputError, unknown_name
from bigfkc.storage.blocks import Blocks, Box, Shape
from bigfkc.storage.formats.annotated import (
    CellColumn,
    extract_subtree,
    find_frame_index,
    find_nested_anndata,
    list_frame_columns,
    list_nested_anndata,
)
from bigfkc.storage.formats.arrays import StoredArray, Tree
from bigfkc.storage.formats.cf_conventions import Packing, to_strings
from bigfkc.storage.formats.column_roles import Column, Feature
from bigfkc.storage.formats.dask_frames import is_dask_frame, iter_batches, read_head
from bigfkc.storage.formats.decoding import (
    DECIMAL_POINT,
    LOCAL_DAY,
    InvalidCellError,
    NumberFormat,
    decode_cells,
    infer_column,
    is_code,
    is_text,
    pa,
    pc,
    replace_non_utf8,
    unwrap_cells,
)
from bigfkc.storage.formats.delimited import LIBRARY_BYTES, TextTable, infer_number_format, sniff_dialect
from bigfkc.storage.formats.frames import series_to_arrow, split_into_series
from bigfkc.storage.formats.parquet import open_parquet_files
from bigfkc.storage.formats.parquet_file import DOCUMENT_BYTES, ParquetFile
from bigfkc.storage.formats.recognise import StoredInput
from bigfkc.storage.inputs import open_container, open_source, recognise_input
from bigfkc.storage.parts import InputPart, get_whole_input
from bigfkc.storage.places.base import with_retries
from bigfkc.storage.places.location import Location
from bigfkc.storage.source import (
    ROW_NAMES,
    Conventions,
    Layout,
    Selection,
    Source,
    find_positions,
    fold_name,
    make_unique_names,
)
from bigfkc.values import Array

# A column reader returns a box's cells as Arrow arrays, by name. It must be given the boxes in order.
ColumnReader = Callable[[Box], dict[str, Any]]

_MAX_BATCH_ROWS = 8192  # in one record batch from a Parquet file
_MAX_BATCH_BYTES = 2**22
_PROBE_ROWS = 16  # the first rows, which are read to learn a column's Arrow type or its size
_INFERENCE_ROWS = 4096  # the first rows, from which a `CellType` is inferred
_MAX_CHARACTERS = 1000  # in a cell of a `SingleColumn`, so that a column of documents fits in memory
_PLAIN_INTEGER = r"^(0|-?[1-9]\d{0,17})$"  # A code such as 007 does not match, and so stays text.


@dataclass(frozen=True)
class NamedColumns:
    """The columns that an input has for each row, of any type, whether or not they were clustered."""

    names: list[str]
    # `open` takes some of the names, and the number of characters to cut text to, or None to leave it whole.
    open: Callable[[list[str], int | None], ColumnReader]
    vectors: frozenset[str] = frozenset()  # the columns that hold a list of numbers in each row
    categorical: frozenset[str] = frozenset()  # the columns that the input itself declares to be categories
    untyped: bool = False  # whether numbers come as the text that they were written in
    page_bytes: Callable[[str], int] = lambda name: 0  # the memory of decoding a column, beyond its cells
    texts: Sequence[str] = ()  # the columns of a typed table that hold strings

    def open_reader(self, wanted: Sequence[str], max_characters: int | None = None) -> ColumnReader:
        return self.open(self._match_names(wanted), max_characters)

    def read_bytes(self, wanted: Sequence[str]) -> int:
        return sum(map(self.page_bytes, self._match_names(wanted)))

    def _match_names(self, wanted: Sequence[str]) -> list[str]:
        return [self.names[position] for position in find_positions(wanted, self.names)]


@dataclass(frozen=True)
class CellType:
    """What a column's cells hold, and how its numbers and dates are written."""

    column: Column
    numerals: NumberFormat
    has_codes: bool  # whether its digits are keys, such as 007, and not quantities

    @classmethod
    def infer(cls, name: str, first: Any, conventions: Conventions, *, untyped: bool) -> Self:
        """Infer the type from the first cells. Where they leave it open, follow the conventions."""
        first_valid = max(pc.index(first.is_valid(), True).as_py(), 0)
        first = first.slice(first_valid, _INFERENCE_ROWS)
        column = infer_column(name, first, untyped=untyped)
        if column.day_first is None:
            column = replace(column, day_first=conventions.day_first.get(name))
        if not (untyped and is_text(first.type) and column.kind == "number"):
            return cls(column, DECIMAL_POINT, has_codes=False)
        numerals = infer_number_format(pa.record_batch({name: first}), "the input", conventions.decimal)
        return cls(column, numerals, bool(is_code(first).any()))

    def to_numbers(self, cells: Any, *, lenient: bool = False) -> Array:
        """Return the cells as numbers, or times as seconds since 1970. `lenient` reads a bad cell as NaN."""
        feature = Feature(self.column.name, self.column, "time" if self.column.kind == "time" else "number")
        return decode_cells(cells, feature, self.numerals, lenient=lenient)[:, 0]

    def to_local_days(self, cells: Any) -> Array:
        """Return the days since 1970 of times, by their own clock, with NaN for an empty cell."""
        try:
            return decode_cells(cells, Feature(self.column.name, self.column, LOCAL_DAY))[:, 0]
        except InvalidCellError as error:
            raise InputError(f"The column {error.column!r} {error.problem}.") from None


@dataclass(frozen=True)
class SingleColumn:
    """One column that the driver reads, to choose some rows or to label them."""

    name: str
    cells: Callable[[Box], Any]  # returns a plain Arrow array, and must be given the boxes in order
    untyped: bool = False  # as in `NamedColumns`
    conventions: Conventions = field(default_factory=Conventions)
    library_bytes: int = LIBRARY_BYTES


def open_column(
    data: Any, selection: Selection, layout: Layout, name: str, option: str, *, as_levels: bool = False
) -> SingleColumn:
    """Open a column of a table or of `obs`, or a grid's variable. Failing those, open a band or a gene."""
    columns = with_retries(open_named_columns)(
        data, layout.grid, layout.dims or (), [name] if as_levels else [], selection.array
    )
    if fold_name(name) in map(fold_name, columns.names):
        name = columns.names[find_positions([name], columns.names)[0]]
        read = columns.open_reader([name], _MAX_CHARACTERS)
        return SingleColumn(
            name, lambda box: unwrap_cells(read(box)[name]), columns.untyped, layout.conventions
        )
    try:
        feature = open_source(data, Selection(selection.array, (name,), selection.feature_dim))
    except InputError:
        feature = None
    if feature is None or (feature.layout.grid, feature.layout.n_features) != (layout.grid, 1):
        raise unknown_name(f"{option} column", name, [*columns.names, *(layout.feature_names or ())])

    def read_feature(box: Box) -> Any:
        values = with_retries(feature.read)(box).values
        return pa.array((values.toarray() if hasattr(values, "toarray") else values)[:, 0])

    return SingleColumn(name, read_feature)


def wrap_features(source: Source) -> NamedColumns:
    """Return the features of an array as columns, for an input that has no others."""
    layout = source.layout
    names = make_unique_names(layout.feature_names or [f"feature_{j}" for j in range(layout.n_features)])

    def open_reader(wanted: list[str], max_characters: int | None) -> ColumnReader:
        positions = find_positions(wanted, names)
        held: dict[Box, Array] = {}  # A table is asked for a few rows at a time, so each chunk is kept.

        def read_chunk(box: Box) -> Array:
            if box not in held:
                held.clear()
                values = with_retries(source.read)(box).values[:, positions]
                held[box] = np.asfortranarray(values.toarray() if hasattr(values, "toarray") else values)
            return held[box]

        def read(box: Box) -> dict[str, Any]:
            values = read_chunk(box) if len(box.shape) > 1 else _join_chunks(read_chunk, chunks, box)
            return {name: pa.array(values[:, j], from_pandas=True) for j, name in enumerate(wanted)}

        return read

    chunks = Blocks.from_chunks(
        layout.grid, layout.chunks, max(layout.chunks[0], layout.count_rows_in(_MAX_BATCH_BYTES))
    )
    column_bytes = 2 * source.read_bytes(chunks) // layout.n_features
    return NamedColumns(names, open_reader, page_bytes=lambda name: column_bytes)


def _join_chunks(read_chunk: Callable[[Box], Array], chunks: Blocks, box: Box) -> Array:
    (start,), (stop,) = box.start, box.stop
    parts = []
    for index in range(start // chunks.rows, (stop - 1) // chunks.rows + 1):
        first = index * chunks.rows
        parts.append(read_chunk(chunks[index])[max(start - first, 0) : stop - first])
    return np.concatenate(parts)


def open_named_columns(
    data: Any, grid: Shape, dims: tuple[str, ...], levels: Sequence[str] = (), array: str | None = None
) -> NamedColumns:
    """Return the columns of a path, an object in memory, or a part of one.

    `levels` names categories, and `array` tells which modality of a MuData holds the rows.
    """
    if not isinstance(data, InputPart) or data.table:
        return _open_all_rows(data, grid, dims, levels, array)
    columns = _open_all_rows(data, (data.whole_length, *grid[1:]), dims, levels, array)

    def open_reader(names: list[str], max_characters: int | None) -> ColumnReader:
        read = columns.open(names, max_characters)
        return lambda box: read(box.shift(data.start))

    return replace(columns, open=open_reader)


def _open_all_rows(
    data: Any, grid: Shape, dims: tuple[str, ...], levels: Sequence[str], array: str | None
) -> NamedColumns:
    recognised = recognise_input(data)
    if recognised is None:
        return _open_object_columns(get_whole_input(data), grid, dims)
    if recognised.format == "parquet":
        return _open_parquet_columns(recognised, levels)
    if recognised.format == "csv":
        return _open_csv_columns(recognised.location)
    tree = open_container(recognised)
    if not isinstance(tree, Tree):
        return _combine_readers({})
    owners = [tree] if tree.encoding("") == "anndata" else _find_obs_owners(tree, grid, array)
    if not owners:
        return _combine_readers(_make_grid_readers(tree, grid, dims))
    readers: dict[str, Callable[[Box], Any]] = {}
    declared = set()
    for owner in reversed(owners):  # The first one's column prevails.
        readers |= _make_obs_readers(owner)
        declared |= {
            path.removeprefix("obs/") for path in owner.groups if owner.encoding(path) == "categorical"
        }
    return replace(_combine_readers(readers), categorical=frozenset(declared))


def _find_obs_owners(tree: Tree, grid: Shape, array: str | None) -> list[Tree]:
    """Return the parts of a MuData whose `obs` describes the rows: modalities, and then the whole.

    Without an array, the modalities of as many rows are taken, provided that they hold the same cells.
    """

    def read_names(owner: Tree) -> list[str]:
        index = find_frame_index(owner, "obs")
        return to_strings(index.read_whole()) if index and index.shape == grid else []

    root = find_nested_anndata(tree, array)
    modalities = [extract_subtree(tree, path) for path in ([root] if root else list_nested_anndata(tree))]
    modalities = [modality for modality in modalities if read_names(modality)]
    if not modalities:
        return []
    names = read_names(modalities[0])
    if any(read_names(other) != names for other in modalities[1:]):
        return []
    return [*modalities, tree] if read_names(tree) == names else modalities


def read_as_arrow(array: StoredArray, slices: tuple[slice, ...]) -> Any:
    """Return a slice of an array as a flat Arrow array, with the CF conventions decoded."""
    values = array.read(slices).ravel()
    if array.dtype.kind in "bM":
        return pa.array(values)
    if not array.is_numeric:
        return pa.array(to_strings(values), pa.string())
    values = Packing.from_array(array).unpack(values)
    if " since " in str(array.attrs.get("units")):
        return _decode_dates(values, array.attrs)
    return pa.array(values, from_pandas=True)


def _decode_dates(values: Any, attrs: dict[str, Any]) -> Any:
    """Return timestamps, or the stored numbers if xarray is absent or the calendar is not the usual one."""
    try:
        from xarray.coding.times import decode_cf_datetime

        return pa.array(decode_cf_datetime(values, attrs["units"], attrs.get("calendar"), use_cftime=False))
    except (ImportError, ValueError, OverflowError):
        return pa.array(values)


def _truncate_text(cells: Any, max_characters: int | None) -> Any:
    """Cut long texts short, at the end of a word where there is one nearby."""
    if max_characters is None or cells.type not in (pa.string(), pa.large_string()):
        return cells
    cells = replace_non_utf8(cells)
    if (pc.max(pc.binary_length(cells)).as_py() or 0) <= max_characters:
        return cells
    start = pc.utf8_slice_codeunits(cells, 0, max_characters)
    whole_words = pc.replace_substring_regex(start, r"\s\S{1,40}$", "")
    return pc.if_else(pc.less(pc.binary_length(start), pc.binary_length(cells)), whole_words, start)


def _is_vector_type(arrow_type: Any) -> bool:
    arrow_type = getattr(arrow_type, "storage_type", arrow_type)
    if not (pa.types.is_nested(arrow_type) and hasattr(arrow_type, "value_type")):
        return False
    return pa.types.is_floating(arrow_type.value_type) or pa.types.is_integer(arrow_type.value_type)


def _combine_readers(readers: dict[str, Callable[[Box], Any]]) -> NamedColumns:
    def open_reader(names: list[str], max_characters: int | None) -> ColumnReader:
        return lambda box: {name: _truncate_text(readers[name](box), max_characters) for name in names}

    return NamedColumns(list(readers), open_reader)


def _open_object_columns(data: Any, grid: Shape, dims: tuple[str, ...]) -> NamedColumns:
    if hasattr(data, "obs_names"):
        return _open_frame_columns(data.obs.assign(**{ROW_NAMES: data.obs_names}))
    if hasattr(data, "data_vars"):
        from bigfkc.storage.formats.labelled import wrap_xarray

        return _combine_readers(_make_grid_readers(wrap_xarray(data, "the xarray object"), grid, dims))
    if is_dask_frame(data):

        def open_reader(names: list[str], max_characters: int | None) -> ColumnReader:
            return _make_sequential_reader(iter_batches(data, names), max_characters)

        return replace(_open_frame_columns(read_head(data)), open=open_reader)
    return _open_frame_columns(data) if hasattr(data, "columns") else _combine_readers({})


def _open_frame_columns(frame: Any) -> NamedColumns:
    def read_rows(series: Any, rows: slice) -> Any:
        return series_to_arrow(series.iloc[rows] if hasattr(series, "iloc") else series[rows])

    series = split_into_series(frame)
    readers = {name: lambda box, s=s: read_rows(s, box.slices[0]) for name, s in series.items()}
    types = {name: read_rows(s, slice(_PROBE_ROWS)).type for name, s in series.items()}
    return _add_types(_combine_readers(dict(readers)), types)


def _add_types(columns: NamedColumns, types: dict[str, Any]) -> NamedColumns:
    vectors = frozenset(name for name, arrow_type in types.items() if _is_vector_type(arrow_type))
    texts = [name for name, arrow_type in types.items() if is_text(arrow_type) and arrow_type != pa.binary()]
    return replace(columns, vectors=vectors, texts=texts)


def _make_sequential_reader(batches: Iterator[Any], max_characters: int | None) -> ColumnReader:
    """Return a reader that takes each box's rows from a stream of Arrow record batches."""
    buffered: list[Any] = []
    first_row = 0  # of those that are buffered

    def read(box: Box) -> dict[str, Any]:
        nonlocal first_row
        (start,), (stop,) = box.start, box.stop
        while (end := first_row + sum(map(len, buffered))) < stop:
            if end <= start:
                buffered.clear()
                first_row = end
            batch = next(batches, None)
            if batch is None:
                raise InputError("The input has fewer rows than the result. Cluster it again.")
            columns = [_truncate_text(cells, max_characters) for cells in batch.columns]
            buffered.append(pa.table(columns, batch.schema.names))
        table = pa.concat_tables(buffered, promote_options="permissive").slice(start - first_row)
        buffered[:] = [table.slice(box.size)]
        first_row = stop
        return {name: table[name].slice(0, box.size).combine_chunks() for name in table.column_names}

    return read


def _open_parquet_columns(recognised: StoredInput, levels: Sequence[str]) -> NamedColumns:
    files = open_parquet_files(recognised)
    partitions = {
        name: pa.array([file.partition_texts[name] for file in files]) for name in files[0].partition_texts
    }
    code_partitions = [name for name, values in partitions.items() if is_code(values).any()]
    files = [file.keep_partitions_as_text([*levels, *code_partitions]) for file in files]
    types = files[0].get_column_types()

    def open_reader(names: list[str], max_characters: int | None) -> ColumnReader:
        return _make_sequential_reader(_read_parquet_batches(recognised, files, names), max_characters)

    columns = NamedColumns(
        list(types), open_reader, page_bytes=lambda name: max(file.page_bytes(name) for file in files)
    )
    return _add_types(columns, types)


def _read_parquet_batches(
    recognised: StoredInput, files: list[ParquetFile], names: list[str]
) -> Iterator[Any]:
    schemas = []
    row_bytes = 1
    for file in files:
        row_bytes = max(row_bytes, sum(file.measure_column(name)[1] for name in names))
        types = file.get_column_types()
        schemas.append(pa.schema({name: types[name] for name in names}))
    try:
        schema = pa.unify_schemas(schemas, promote_options="permissive")
    except (pa.ArrowTypeError, pa.ArrowInvalid) as error:
        raise InputError(f"The files of {recognised.location} disagree about a column: {error}") from None
    if row_bytes < DOCUMENT_BYTES:  # Repeated text is stored once, so the footer may understate its size.
        first = files[0].read_first_rows(names, _PROBE_ROWS)
        row_bytes = max(row_bytes, first.nbytes // len(first))
    rows = int(np.clip(_MAX_BATCH_BYTES // row_bytes, 1, _MAX_BATCH_ROWS))
    return (batch.cast(schema) for file in files for _, batch in file.batches(names, rows))


def _open_csv_columns(location: Location) -> NamedColumns:
    table = TextTable(location, sniff_dialect(location))

    def open_reader(names: list[str], max_characters: int | None) -> ColumnReader:
        return _make_sequential_reader(_read_csv_batches(table, names), max_characters)

    return NamedColumns(list(table.dialect.names), open_reader, untyped=True)


def _read_csv_batches(table: TextTable, names: list[str]) -> Iterator[Any]:
    """Return the cells exactly as they were written, except that a column of plain integers is cast."""
    as_strings = pa.schema(dict.fromkeys(names, pa.string()))
    integers = set(names)
    for batch in table.batches(names):
        try:
            text = batch.cast(as_strings)
        except pa.ArrowInvalid:
            raise InputError(f"A column of {table.location} is not UTF-8. Save it as UTF-8.") from None
        matches = {name: pc.match_substring_regex(text[name], _PLAIN_INTEGER) for name in integers}
        integers = {name for name in integers if pc.all(matches[name], min_count=0).as_py()}
    schema = pa.schema({name: pa.int64() if name in integers else pa.string() for name in names})
    return (batch.cast(as_strings).cast(schema) for batch in table.batches(names))


def _make_grid_readers(tree: Tree, grid: Shape, dims: tuple[str, ...]) -> dict[str, Callable[[Box], Any]]:
    """Return a reader for each array that lies along some of the grid's axes. It repeats along the rest."""

    def make_reader(array: StoredArray, axes: list[int]) -> Callable[[Box], Any]:
        def read(box: Box) -> Any:
            shape = [box.shape[axis] for axis in axes]
            cells = np.unravel_index(np.arange(box.size), box.shape)
            values = read_as_arrow(array, tuple(box.slices[axis] for axis in axes))
            return values.take(np.ravel_multi_index([cells[axis] for axis in axes], shape))

        return read

    columns = {}
    for path, array in tree.arrays.items():
        by_name = array.dims is not None and set(array.dims) <= set(dims)
        axes = [dims.index(dim) for dim in array.dims or ()] if by_name else list(range(len(grid)))
        if array.shape and array.shape == tuple(grid[axis] for axis in axes):
            columns[path] = make_reader(array, axes)
    return columns


def _make_obs_readers(tree: Tree) -> dict[str, Callable[[Box], Any]]:
    index = find_frame_index(tree, "obs")
    row_names = {ROW_NAMES: CellColumn(index)} if index else {}
    return {**row_names, **list_frame_columns(tree, "obs")}
