"""A table of Parquet files."""

import math
from collections.abc import Generator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from bigfkc.errors import InputError
from bigfkc.storage.blocks import Blocks, Box
from bigfkc.storage.formats.columns import folded, positions
from bigfkc.storage.formats.grids.gridded import MOST_DECODES
from bigfkc.storage.formats.recognise import Found
from bigfkc.storage.formats.tables.choice import FIRST_ROWS, ID_NAME, Column, Feature, choose, named_stems
from bigfkc.storage.formats.tables.decoding import column_of, is_list, is_number, is_text, plain
from bigfkc.storage.formats.tables.lakes import parquet_files
from bigfkc.storage.formats.tables.numerals import POINT, pa, pc, tidied
from bigfkc.storage.formats.tables.parquet_file import BUFFER_BYTES, DOCUMENT_BYTES, ParquetFile
from bigfkc.storage.formats.tables.table import BATCH_CELLS, Table, column_names, table_source
from bigfkc.storage.places.fingerprint import objects_digest
from bigfkc.storage.places.location import Location
from bigfkc.storage.source import MIB, Layout, Selection, Source
from bigfkc.values import Array

LIBRARY_BYTES, DELTA_BYTES = 120 * MIB, 60 * MIB
STRIP_COLUMNS, STRIP_BYTES = 8, 32 * MIB  # each open column holds a page and a dictionary
PAGE_BYTES, DUCKDB_PAGE_BYTES = 4 * MIB, 200 * MIB  # a compressed and a decoded page, by common writers
FOOTER_SWELLING = 12  # of a parsed footer, against its stored size


@dataclass(frozen=True, eq=False)
class ParquetTable(Table):
    files: tuple[ParquetFile, ...]
    strip_columns: int
    scan_bytes: int

    @property
    def locations(self) -> tuple[Location, ...]:  # type: ignore[override]
        return tuple(file.location for file in self.files)

    def scan(self, names: Sequence[str], rows: int, box: Box) -> Generator[tuple[int, Any], None, None]:
        for file in self.files:
            yield from file.batches(names, rows, box)

    def place(self, row: int) -> tuple[object, int]:
        file = next(file for file in self.files if row < file.bounds[-1])
        return file.location, row - int(file.bounds[0])

    def spans(self, rows: Array) -> list[Box]:
        groups = np.split(rows, np.searchsorted(rows, np.concatenate([file.bounds for file in self.files])))
        return [box for group in groups if len(group) for box in Table.spans(self, group)]

    def part(self, box: Box) -> Self:
        files = (f for f in self.files if f.bounds[0] < box.stop[0] and f.bounds[-1] > box.start[0])
        return replace(self, files=tuple(files))

    def staging_reason(self, blocks: Blocks) -> str | None:
        if (longest := _longest_group(self.files)) > MOST_DECODES * blocks.rows:
            return f"a row group of {longest:,} rows can be read only from its start"
        return None


def parquet_source(found: Found, selection: Selection) -> Source:
    files = parquet_files(found)
    choice = choose(_columns(files, selection), selection, str(found.location))
    widened = (
        replace(f, width=_list_width(files, f.name)) if f.kind == "list" else f for f in choice.features
    )
    choice = replace(choice, features=tuple(widened))
    levels = {f.name for f in choice.features if f.kind == "category" and not f.literal}
    files = [file.with_levels(levels) for file in files]
    lengths = np.concatenate([np.diff(file.bounds) for file in files])
    digest = objects_digest(
        replace(e, key=f.location.url.rpartition("/")[2]) for f in files for e in f.location.entries()
    )
    deleted = [
        hash(tuple(pc.indices_nonzero(pc.invert(f.kept)).to_pylist())) for f in files if f.kept is not None
    ]

    def layout(features: Sequence[Feature]) -> Layout:
        dtype, footer_bytes = np.dtype(np.float32), 0
        for file in files:
            types = file.types()
            positions(column_names(features), list(types), f"column of {file.location}")
            dtype = np.result_type(dtype, *{_dtype(types.get(f.column.name), f) for f in features})
            footer_bytes = max(footer_bytes, file.footer.metadata.serialized_size)
        shape = [int(files[-1].bounds[-1]), sum(feature.width for feature in features)]
        return Layout(
            name=str(found.location),
            grid=(shape[0],),
            n_features=shape[1],
            dtype=dtype,
            chunks=(math.gcd(*lengths[:-1].tolist()) or shape[0],),
            fingerprint={
                "shape": shape,
                "dtype": dtype.name,
                "chunks": len(lengths),
                "objects": [digest, *deleted],
            },
            library_bytes=LIBRARY_BYTES
            + DELTA_BYTES * (files[0].stored_names is not None)
            + FOOTER_SWELLING * footer_bytes * min(2, len(files)),
            locations=tuple(dict.fromkeys([*found.files, *(file.location for file in files)])),
        )

    return table_source(_table(files, choice.features), choice, layout)


def _table(files: list[ParquetFile], features: Sequence[Feature]) -> ParquetTable:
    """Short columns are read many at a time, since each opening of a file costs as much as it has columns."""
    cell_bytes = max(16 * f.width if f.kind in ("number", "list") else 2 * DOCUMENT_BYTES for f in features)
    page_bytes = min(PAGE_BYTES, BUFFER_BYTES + 2 * cell_bytes * _longest_group(files))
    if _has_large_pages(files[0]):
        largest = max(files[0].stored_bytes(name)[0] for name in column_names(features))
        page_bytes = max(page_bytes, min(DUCKDB_PAGE_BYTES, 2 * largest))
    columns = min(len(features), max(STRIP_COLUMNS, STRIP_BYTES // page_bytes))
    return ParquetTable(tuple(files), columns, columns * page_bytes + 96 * BATCH_CELLS)


def _columns(files: list[ParquetFile], selection: Selection) -> list[Column]:
    """Only columns that may be ids or text are read for this."""
    file, types = files[0], files[0].types()
    pandas = file.footer.schema.pandas_metadata or {}
    categorical = {c["field_name"] for c in pandas.get("columns", ()) if c["pandas_type"] == "categorical"}
    declared_counts = selection.all_columns or not selection.conventions.literal
    columns, telling, named = {}, [], named_stems(selection)
    for name, kind in types.items():
        if is_text(kind) or pa.types.is_dictionary(kind):
            columns[name] = Column(name, "category", "free text")
            if selection.columns is None or folded(name) in named:
                telling += [name] * (file.stored_bytes(name)[1] < DOCUMENT_BYTES)
        else:
            columns[name] = Column(name, "number") if is_number(kind) else column_of(name, pa.nulls(0, kind))
            may_be_id = pa.types.is_integer(kind) or (is_number(kind) and ID_NAME.fullmatch(name))
            telling += [name] * bool(may_be_id and selection.columns is None)
    longest = _longest_group([file])
    page_bytes = 2 * DOCUMENT_BYTES * longest if _has_large_pages(file) else min(PAGE_BYTES, 32 * longest)
    step = max(1, STRIP_BYTES // (BUFFER_BYTES + page_bytes))
    for names in (telling[first : first + step] for first in range(0, len(telling), step)):
        few = file.first_rows(names, 16)  # text that repeats is stored once, so the footer understates it
        rows = min(
            FIRST_ROWS, max(16, 8 * MIB * len(few) // (few.nbytes + 1)), max(256, 2**22 // len(telling))
        )
        first = file.first_rows(names, rows)
        columns |= {name: column_of(name, first.column(name)) for name in names}
    for name, column in columns.items():
        if name in pandas.get("index_columns", ()):
            columns[name] = replace(column, left_out="the row labels", doubt=None)
        elif name in file.constants and name not in (file.stored_names or file.footer.columns):
            values = pa.array([other.constants[name] for other in files], types[name]).unique()
            kind = column_of(name, values.drop_null()[:1] or values).kind
            mixed = is_text(values.type) and not POINT.readable(tidied(values).drop_null()).all()
            column = Column(name, "category" if mixed and kind != "time" else kind, on_request=True)
            columns[name] = column if len(values) > 1 else replace(column, left_out="one partition")
        elif name in categorical and column.kind == "number" and declared_counts:
            columns[name] = Column(name, "category")
    return list(columns.values())


def _has_large_pages(file: ParquetFile) -> bool:
    return "duckdb" in (file.footer.metadata.created_by or "").lower()


def _longest_group(files: Sequence[ParquetFile]) -> int:
    return max(int(np.diff(file.bounds).max()) for file in files)


def _dtype(kind: Any, feature: Feature) -> Any:
    """A floating type that holds the column's values, and NaN for a null."""
    if kind is None or feature.kind not in ("number", "list"):
        return np.float64
    kind = getattr(kind, "storage_type", kind).value_type if is_list(kind) else kind
    if pa.types.is_integer(kind) or pa.types.is_floating(kind):
        return np.promote_types(kind.to_pandas_dtype(), np.float32)
    return np.float32 if pa.types.is_boolean(kind) or pa.types.is_null(kind) else np.float64


def _list_width(files: list[ParquetFile], name: str) -> int:
    for file in files:
        with closing(file.batches([name], 64)) as batches:
            for _, batch in batches:
                lengths = pc.list_value_length(plain(batch.column(0))).fill_null(0).to_numpy()
                if lengths.any():
                    return int(lengths[lengths > 0][0])
    raise InputError(f"The column {name!r} of {files[0].location} holds no values. Choose other columns.")
