"""Columns of the input, read again beside the result so that an export joins back to it."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from bigfkc.errors import InputError
from bigfkc.storage.blocks import Box, Shape
from bigfkc.storage.formats.arrays.stored import StoredArray
from bigfkc.storage.formats.arrays.tree import Tree
from bigfkc.storage.formats.cells.annotated import index_of
from bigfkc.storage.formats.columns import positions
from bigfkc.storage.formats.grids.coordinates import as_text
from bigfkc.storage.formats.grids.packing import Packing
from bigfkc.storage.formats.recognise import Found
from bigfkc.storage.formats.tables.delimited import TextTable
from bigfkc.storage.formats.tables.dialect import sniff
from bigfkc.storage.formats.tables.numerals import pa, pc
from bigfkc.storage.formats.tables.parquet import parquet_files
from bigfkc.storage.inputs import open_container

Keys = Callable[[Box], dict[str, Any]]  # Arrow arrays by name; boxes are asked for in order

BATCH_ROWS = 8192
CELL_NAMES = "obs_names"
PLAIN_INTEGER = r"^(0|-?[1-9]\d{0,17})$"  # 007 is a code, and stays text


def open_keys(found: Found, wanted: Sequence[str], grid: Shape, dims: tuple[str, ...]) -> Keys:
    if found.format == "parquet":
        return _in_order(_parquet_batches(found, wanted))
    if found.format == "csv":
        return _in_order(_text_batches(found, wanted))
    tree = open_container(found)
    if not isinstance(tree, Tree):
        raise InputError(f"{tree.name} has no named columns to keep. Join on the export's `row` column.")
    offered = _cell_columns(tree) if tree.encoding("") == "anndata" else _grid_columns(tree, grid, dims)
    names = _chosen(wanted, list(offered))
    return lambda box: {name: offered[name](box) for name in names}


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


def _chosen(wanted: Sequence[str], known: Sequence[str]) -> list[str]:
    return [known[position] for position in positions(wanted, known, "column to keep")]


def _in_order(batches: Iterator[Any]) -> Keys:
    held: list[Any] = []

    def take(box: Box) -> dict[str, Any]:
        while sum(map(len, held)) < box.size:
            if (batch := next(batches, None)) is None:
                raise InputError("The input has fewer rows than the result. Cluster it again.")
            held.append(pa.Table.from_batches([batch]))
        table = pa.concat_tables(held)
        held[:] = [table.slice(box.size)]
        return {name: table[name].slice(0, box.size).combine_chunks() for name in table.column_names}

    return take


def _parquet_batches(found: Found, wanted: Sequence[str]) -> Iterator[Any]:
    files, schemas = parquet_files(found), []
    with files[0].opened() as first:
        names = _chosen(wanted, first.schema_arrow.names)
    try:
        for file in files:
            with file.opened() as opened:
                schemas.append(pa.schema([field for field in opened.schema_arrow if field.name in names]))
        common = pa.unify_schemas(schemas, promote_options="permissive")
    except (pa.ArrowTypeError, pa.ArrowInvalid) as fault:
        raise InputError(f"The files of {found.location} disagree about a column to keep: {fault}") from None
    schema = pa.schema([common.field(name) for name in names])
    return (batch.select(names).cast(schema) for f in files for _, batch in f.batches(names, BATCH_ROWS))


def _text_batches(found: Found, wanted: Sequence[str]) -> Iterator[Any]:
    """Cells exactly as they were written, but a column of plain integers as integers."""
    table = TextTable(found.location, sniff(found.location))
    names = _chosen(wanted, table.dialect.names)
    as_strings = pa.schema(dict.fromkeys(names, pa.string()))
    integers = set(names)
    for batch in table.batches(names):
        try:
            text = batch.cast(as_strings)
        except pa.ArrowInvalid:
            raise InputError(
                f"A column to keep in {found.location} is not UTF-8. Save it as UTF-8."
            ) from None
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
    def plain(array: StoredArray) -> Callable[[Box], Any]:
        return lambda box: arrow_values(array, box.slices)

    def categorical(codes: StoredArray, categories: StoredArray) -> Callable[[Box], Any]:
        def read(box: Box) -> Any:
            found = codes.read(box.slices)
            return arrow_values(categories, (slice(0, categories.shape[0]),)).take(
                pa.array(found, mask=found < 0)
            )

        return read

    def nullable(values: StoredArray, mask: StoredArray) -> Callable[[Box], Any]:
        return lambda box: pc.if_else(mask.read(box.slices), None, arrow_values(values, box.slices))

    columns = {name: plain(array) for name, array in tree.inside("obs").items()}
    for path in tree.groups:
        parent, _, name = path.partition("/")
        if parent != "obs" or not name or "/" in name:
            continue
        parts = tree.inside(path)
        if categories := parts.get("categories") or tree.arrays.get(f"{path}/categories/values"):
            columns[name] = categorical(parts["codes"], categories)
        elif {"values", "mask"} <= set(parts):
            columns[name] = nullable(parts["values"], parts["mask"])
    index = index_of(tree, "obs")
    return ({CELL_NAMES: plain(index)} if index else {}) | columns
