"""A table of Parquet files.

MERGED storage.formats.tables.lakes: Which Parquet files, and which of their rows, make up a table: Hive's partitions and Delta Lake's log.
"""

import math
import re
from collections.abc import Generator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, Self
from urllib.parse import unquote

import numpy as np

from bigfkc.errors import InputError, optional
from bigfkc.storage.blocks import Blocks, Box
from bigfkc.storage.formats.column_roles import FIRST_ROWS, ID_NAME, Column, Feature, choose, named_stems
from bigfkc.storage.formats.decoding import (
    POINT,
    column_of,
    is_list,
    is_number,
    is_text,
    pa,
    pc,
    plain,
    tidied,
)
from bigfkc.storage.formats.gridded import MOST_DECODES
from bigfkc.storage.formats.parquet_file import BUFFER_BYTES, DOCUMENT_BYTES, ParquetFile
from bigfkc.storage.formats.recognise import Found
from bigfkc.storage.formats.table import BATCH_CELLS, Table, column_names, table_source
from bigfkc.storage.places.base import objects_digest
from bigfkc.storage.places.bucket import Bucket, client_and_key
from bigfkc.storage.places.folder import printable
from bigfkc.storage.places.location import Location, damaged, locate
from bigfkc.storage.source import MIB, Layout, Selection, Source, folded, positions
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


_NULL = "__HIVE_DEFAULT_PARTITION__"
# Their folders keep deleted and outdated rows, which only their own logs tell apart.
_REFUSED = {
    "Apache Hudi": {".hoodie"},
    "Apache Paimon": {"manifest", "schema", "snapshot"},
    "Apache Iceberg": {"metadata"},
    "Spark Structured Streaming": {"_spark_metadata"},
}


def parquet_files(found: Found) -> list[ParquetFile]:
    """The files that hold rows, in order."""
    root = None if found.files == (found.location,) else _delta_root(found)
    files, start = [], 0
    for file in _hive_files(found.files) if root is None else _delta_files(root, found):
        if file.bounds[-1]:
            files.append(replace(file, bounds=file.bounds + start))
            start += int(file.bounds[-1])
    if not files:
        raise InputError(f"{found.location} is empty: it has no rows. Give it rows of numbers.")
    return files


def _hive_files(locations: Sequence[Location]) -> list[ParquetFile]:
    """A folder named `year=2024` gives its files a column."""
    pairs = [re.findall(r"(?<=/)([^/=]+)=([^/]*)(?=/)", location.url) for location in locations]
    paths = [{unquote(key): unquote(value) for key, value in found} for found in pairs]
    texts = {
        key: pa.array([None if path.get(key) == _NULL else path.get(key) for path in paths], pa.string())
        for key in dict.fromkeys(key for path in paths for key in path)
    }
    typed = {key: _typed(text) for key, text in texts.items()}
    return [
        ParquetFile.at(
            location,
            constants={key: values[i] for key, values in typed.items()},
            written={key: values[i] for key, values in texts.items()},
        )
        for i, location in enumerate(locations)
    ]


def _typed(text: Any) -> Any:
    for kind in (pa.int64(), pa.float64(), pa.date32()):
        with suppress(pa.ArrowInvalid):
            return text.cast(kind)
    return text


def _delta_root(found: Found) -> Location | None:
    """The Delta table that the files belong to, also if a pattern or a partition was named."""

    @cache
    def root_of(folder: Location) -> Location | None:
        if _holds_a_log(folder):
            return folder
        above = folder.url.rpartition("/")[0]
        return root_of(type(folder)(above)) if above and not above.endswith(":/") else None

    roots = {root_of(type(file)(file.url.rpartition("/")[0])) for file in found.files} | set(found.tables)
    if len(roots) > 1:
        raise InputError(
            f"{found.location} holds the Delta table {min(filter(None, roots), key=str)} beside other tables "
            "or files. Name one table, or write their rows into one."
        )
    return roots.pop()


def _holds_a_log(folder: Location) -> bool:
    """Whether it is the root of a Delta table. That of any other kind of table is refused."""
    children: set[str] = set()
    with suppress(InputError, PermissionError):  # a parent may be closed to us
        children = set(folder.children()) if folder.url else children
    for name, marks in _REFUSED.items():
        if (
            marks <= children
            and "_delta_log" not in children
            and (
                "Iceberg" not in name or any(".metadata.json" in c for c in (folder / "metadata").children())
            )
        ):
            raise InputError(
                f"{folder} is a table of {name}, whose files also hold deleted and outdated rows. "
                "Export its current rows to plain Parquet or Delta Lake."
            )
    return "_delta_log" in children


def _storage_options(root: Location) -> dict[str, str] | None:
    """deltalake has a client of its own, which would look for keys that a public bucket does not need."""
    if isinstance(root, Bucket) and client_and_key(root.url)[0].is_unsigned:
        return {f"{'aws' if root.url.startswith('s3:') else 'google'}_skip_signature": "true"}
    return None


def _delta_files(root: Location, found: Found) -> list[ParquetFile]:
    delta = optional("deltalake", "tables")
    if unquote(root.url) != root.url or printable(root.url) != root.url:  # it would look in another place
        raise InputError(
            f"deltalake cannot open {printable(root.url)}, whose path holds a % escape or is not UTF-8. "
            "Rename the table's folder."
        )
    try:
        table = delta.DeltaTable(root.url, storage_options=_storage_options(root))
        schema, partitions = pa.schema(table.schema().to_arrow()), table.metadata().partition_columns
        added = pa.table(table.get_add_actions())
        masks: dict[str, Any] = {}
        if "deletion_vector" in added.schema.names and added["deletion_vector"].null_count < len(added):
            for batch in pa.RecordBatchReader.from_stream(table.deletion_vectors()):
                paths = (locate(unquote(path)).url for path in batch["filepath"].to_pylist())
                masks |= dict(zip(paths, (mask.values for mask in batch["selection_vector"]), strict=True))
    except delta.exceptions.DeltaError as fault:
        raise damaged(root / "_delta_log", "a Delta Lake log that deltalake can read", fault) from None
    physical = {
        f.name: (f.metadata or {}).get(b"delta.columnMapping.physicalName", b"").decode() for f in schema
    }
    stored = {name: physical[name] or name for name in schema.names if name not in partitions}
    absent = {field.name: pa.scalar(None, field.type) for field in schema}  # from files older than the column
    by_id = table.metadata().configuration.get("delta.columnMapping.mode") == "id"
    paths = (re.sub(r"^file:/+", "/", unquote(path)) for path in added["path"].to_pylist())
    live = {locate(path) if re.match(r"\w+://|/", path) else root / path: i for i, path in enumerate(paths)}
    files = []
    listed = [file for file in found.files if file in live]
    for location in listed + sorted(live.keys() - set(listed), key=str) * (root in found.tables):
        if next(location.entries(), None) is None:
            raise InputError(f"{location} is part of the Delta table {root}, but is gone. Restore it.")
        values = dict(added["partition"][live[location]].items()) if partitions else {}
        constants = absent | {name: values.get(name, values.get(physical[name])) for name in partitions}
        kept = masks.pop(locate(location.url).url, None)
        if (
            kept is None
            and "deletion_vector" in added.schema.names
            and added["deletion_vector"][live[location]].is_valid
        ):
            raise InputError(
                f"The deleted rows of {location} cannot be found. Rewrite the table with OPTIMIZE."
            )
        file = ParquetFile.at(location, kept, constants=constants, stored_names=stored)
        files.append(replace(file, stored_names=_names_by_id(file, schema)) if by_id else file)
    return files


def _names_by_id(file: ParquetFile, schema: Any) -> dict[str, str]:
    """What the file calls each column of a table that knows its columns by their ids."""
    names = {(f.metadata or {}).get(b"PARQUET:field_id"): f.name for f in file.footer.schema}
    if set(names) == {None}:
        raise InputError(f"{file.location} has no field ids, which its Delta table needs. Write it again.")
    ids = {name: schema.field(name).metadata[b"delta.columnMapping.id"] for name in file.stored_names or ()}
    return {name: names.get(own, "") for name, own in ids.items()}
