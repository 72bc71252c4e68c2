"""Parquet files, read in batches so that the size of a row group does not matter."""

import itertools
import math
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np

from bigfkc.errors import InputError, optional
from bigfkc.storage.blocks import Blocks, Box
from bigfkc.storage.formats.columns import Column, choose_columns, positions
from bigfkc.storage.formats.grids.gridded import MOST_DECODES
from bigfkc.storage.formats.recognise import Found
from bigfkc.storage.formats.tables.dialect import arrow_file
from bigfkc.storage.formats.tables.numerals import POINT, is_present, pa, pc, stray_word, tidied
from bigfkc.storage.formats.tables.table import TableSource
from bigfkc.storage.places.fingerprint import objects_digest
from bigfkc.storage.places.location import Location
from bigfkc.storage.source import MIB, Layout, Selection, Source
from bigfkc.storage.weighted import with_weights
from bigfkc.values import Array

pq = optional("pyarrow.parquet", "tables")

LIBRARY_BYTES = 120 * MIB
STRIP_COLUMNS = 8  # each open column holds a page and a dictionary
BATCH_CELLS = 2**17
FIRST_ROWS = 256
PAGE_BYTES, DUCKDB_PAGE_BYTES = 4 * MIB, 200 * MIB  # a compressed and a decoded page, by common writers
FOOTER_SWELLING = 12  # of a parsed footer, against its stored size


@dataclass(frozen=True, eq=False)
class ParquetFile:
    location: Location
    version: str
    bounds: Array  # the number in the whole table of each row group's first row, and of the row after

    @contextmanager
    def opened(self) -> Iterator[Any]:
        with arrow_file(self.location, "Parquet") as source:
            footer = _footer(self.location, self.version)
            yield pq.ParquetFile(
                source, metadata=footer, buffer_size=2**17, pre_buffer=False, page_checksum_verification=True
            )

    def batches(
        self, names: Sequence[str], rows: int, box: Box | None = None
    ) -> Generator[tuple[int, Any], None, None]:
        """Batches from the row groups that meet the box, each with the number of its first row."""
        start, stop = (box.start[0], box.stop[0]) if box else (0, self.bounds[-1])
        groups = np.flatnonzero((self.bounds[:-1] < stop) & (self.bounds[1:] > start)).tolist()
        if not groups:
            return
        with self.opened() as file:
            if absent := set(names) - set(file.schema_arrow.names):
                raise InputError(
                    f"{self.location} lacks the column {min(absent)!r}. Give every file the same columns."
                )
            for group in groups:  # one at a time, or Arrow keeps each one's buffers
                row = int(self.bounds[group])
                for batch in file.iter_batches(rows, [group], list(names), use_threads=False):
                    if row + batch.num_rows > start:
                        yield row, batch
                    row += batch.num_rows


@dataclass(frozen=True, eq=False)
class ParquetSource(TableSource):
    layout: Layout
    files: tuple[ParquetFile, ...]
    widths: dict[str, int]  # features in each column
    page_bytes: int

    def strips(self) -> list[slice]:
        edges = [0, *itertools.accumulate(self.widths.values())]
        return [slice(a, b) for a, b in itertools.pairwise([*edges[:-1:STRIP_COLUMNS], edges[-1]])]

    def scan(self, strip: slice, box: Box) -> Generator[tuple[int, Array], None, None]:
        names = list(self.widths)[self.strips().index(strip) * STRIP_COLUMNS :][:STRIP_COLUMNS]
        rows = max(1, BATCH_CELLS // (strip.stop - strip.start))
        for file in self.files:
            for row, batch in file.batches(names, rows, box):
                at = row - int(file.bounds[0])
                yield (
                    row,
                    np.hstack([self._numbers(_stored(batch.column(name)), name, file, at) for name in names]),
                )

    def scan_bytes(self) -> int:
        return min(STRIP_COLUMNS, len(self.widths)) * self.page_bytes + 96 * BATCH_CELLS

    def part(self, box: Box) -> Source:
        files = tuple(f for f in self.files if f.bounds[0] < box.stop[0] and f.bounds[-1] > box.start[0])
        return replace(
            self, files=files, layout=replace(self.layout, locations=tuple(f.location for f in files))
        )

    def staging_reason(self, blocks: Blocks) -> str | None:
        longest = max(int(np.diff(file.bounds).max(initial=0)) for file in self.files)
        if longest > MOST_DECODES * blocks.rows:
            return f"a row group of {longest:,} rows in {self.layout.name} can be read only from its start"
        return None

    def _numbers(self, cells: Any, name: str, file: ParquetFile, first_row: int) -> Array:
        width = self.widths[name]
        if _is_list(cells.type):
            lengths = pc.list_value_length(cells).fill_null(0).to_numpy()
            if (wrong := np.flatnonzero((lengths != width) & (lengths != 0))).size:
                raise InputError(
                    f"Row {first_row + wrong[0] + 1:,} of the column {name!r} in {file.location} has "
                    f"{lengths[wrong[0]]} values, but earlier rows have {width}. "
                    "Give every list the same length."
                )
            values = np.full((len(cells), width), np.nan, self.layout.dtype)
            values[lengths > 0] = _plain_numbers(cells.flatten()).reshape(-1, width)
            return values
        if _is_number(cells.type) or pa.types.is_null(cells.type):
            return _plain_numbers(cells)[:, None]
        values, stray = POINT.parse(pc.cast(cells, pa.string()))
        if stray is not None:
            raise stray_word(file.location, name, first_row + stray, cells[stray].as_py())
        return values[:, None]


def parquet_files(found: Found) -> list[ParquetFile]:
    files, start = [], 0
    for location in found.files:
        version = objects_digest(location.entries())
        footer = _footer(location, version)
        lengths = (footer.row_group(group).num_rows for group in range(footer.num_row_groups))
        files.append(ParquetFile(location, version, np.cumsum([start, *lengths])))
        start = int(files[-1].bounds[-1])
    if not start:
        raise InputError(f"{found.location} is empty: it has no rows. Give it rows of numbers.")
    return [file for file in files if file.bounds[-1] > file.bounds[0]]


def parquet_source(found: Found, selection: Selection) -> Source:
    files = parquet_files(found)
    with files[0].opened() as file:
        schema = file.schema_arrow
    index = (schema.pandas_metadata or {}).get("index_columns", [])  # row labels, not measures
    columns = [
        Column(f.name, "other") if f.name in index else _column(files[0], f, selection) for f in schema
    ]
    choice = choose_columns(columns, selection, str(found.location))
    rows = _source_of(found, files, choice.names, **choice.described)
    if selection.weights is None:
        return rows
    (position,) = positions([selection.weights], schema.names, "weights column")
    return with_weights(rows, _source_of(found, files, [schema.names[position]]))


def _source_of(found: Found, files: list[ParquetFile], names: Sequence[str], **described: Any) -> Source:
    dtype, footer_bytes, page_bytes = np.dtype(np.float32), 0, PAGE_BYTES
    for file in files:
        footer = _footer(file.location, file.version)
        schema = footer.schema.to_arrow_schema()
        for position in positions(names, schema.names, f"column of {file.location}"):
            dtype = np.promote_types(dtype, _dtype(schema.field(position), file.location))
        footer_bytes = max(footer_bytes, footer.serialized_size)
        if "duckdb" in (footer.created_by or "").lower():
            group = footer.row_group(0)
            largest = max(group.column(i).total_uncompressed_size for i in range(group.num_columns))
            page_bytes = max(page_bytes, min(DUCKDB_PAGE_BYTES, 2 * largest))
    with files[0].opened() as opened:
        lists = {field.name for field in opened.schema_arrow if _is_list(field.type)}
    widths = {name: _list_width(files, name) if name in lists else 1 for name in names}
    shape = int(files[-1].bounds[-1]), sum(widths.values())
    lengths = np.concatenate([np.diff(file.bounds) for file in files])
    digest = objects_digest(
        replace(e, key=f.location.url.rpartition("/")[2]) for f in files for e in f.location.entries()
    )
    layout = Layout(
        name=str(found.location),
        grid=shape[:1],
        n_features=shape[1],
        dtype=dtype,
        chunks=(math.gcd(*lengths[:-1].tolist()) or shape[0],),
        fingerprint={"shape": list(shape), "dtype": dtype.name, "chunks": len(lengths), "objects": [digest]},
        library_bytes=LIBRARY_BYTES + FOOTER_SWELLING * footer_bytes * min(2, len(files)),
        locations=found.files,
        **described,
    )
    return ParquetSource(layout, tuple(files), widths, page_bytes)


def _column(file: ParquetFile, field: Any, selection: Selection) -> Column:
    if _is_list(field.type):
        return Column(field.name, "list" if _is_number(_storage(field.type).value_type) else "other")
    may_be_id, is_text = pa.types.is_integer(field.type), _is_text(field.type)
    if selection.columns is not None or not (may_be_id or is_text):
        return Column(field.name, "number" if _is_number(field.type) else "other")
    _, batch = next(file.batches([field.name], FIRST_ROWS))
    if may_be_id:
        return Column(field.name, "number", _plain_numbers(batch.column(0)))
    cells = tidied(batch.column(0))
    numeric = 2 * POINT.readable(cells).sum() > is_present(cells).sum()
    return Column(
        field.name, "other", doubt="its numbers are stored as text; name it to use it" if numeric else None
    )


def _dtype(field: Any, location: Location) -> np.dtype[Any]:
    """A floating type that holds the column's values, and NaN for a null."""
    kind = _storage(field.type).value_type if _is_list(field.type) else field.type
    if not (_is_number(kind) or _is_text(field.type) or pa.types.is_null(kind)):
        raise InputError(
            f"The column {field.name!r} of {location} holds {field.type}, which is not numeric. "
            "Choose other columns with --columns."
        )
    if pa.types.is_integer(kind) or pa.types.is_floating(kind):
        return np.promote_types(kind.to_pandas_dtype(), np.float32)
    return np.dtype(np.float32 if pa.types.is_boolean(kind) or pa.types.is_null(kind) else np.float64)


def _list_width(files: list[ParquetFile], name: str) -> int:
    for file in files:
        with closing(file.batches([name], 64)) as batches:
            for _, batch in batches:
                lengths = pc.list_value_length(_stored(batch.column(0))).fill_null(0).to_numpy()
                if lengths.any():
                    return int(lengths[lengths > 0][0])
    raise InputError(f"The column {name!r} of {files[0].location} holds no values. Choose other columns.")


def _plain_numbers(cells: Any) -> Array:
    if not pa.types.is_floating(cells.type):
        cells = pc.cast(cells, pa.float64(), safe=False)
    return cells.to_numpy(zero_copy_only=False)


def _storage(kind: Any) -> Any:
    return getattr(kind, "storage_type", kind)  # a tensor column is a list column with a label


def _stored(cells: Any) -> Any:
    return getattr(cells, "storage", cells)


def _is_list(kind: Any) -> bool:
    kind = _storage(kind)
    return pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind)


def _is_number(kind: Any) -> bool:
    types = pa.types
    return (
        types.is_integer(kind) or types.is_floating(kind) or types.is_decimal(kind) or types.is_boolean(kind)
    )


def _is_text(kind: Any) -> bool:
    return pa.types.is_string(kind) or pa.types.is_large_string(kind) or pa.types.is_string_view(kind)


@lru_cache(maxsize=2)
def _footer(location: Location, version: str) -> Any:
    with arrow_file(location, "Parquet") as source:
        return pq.read_metadata(source)
