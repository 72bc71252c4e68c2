"""A table of Parquet files, whose files and rows may be chosen by Hive's partitions or Delta Lake's log."""

import math
import re
from collections.abc import Callable, Generator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, Self
from urllib.parse import unquote

import numpy as np

from bigfkc.errors import InputError, import_optional
from bigfkc.storage.blocks import Blocks, Box
from bigfkc.storage.formats.column_roles import (
    ID_NAME,
    INSPECTED_ROWS,
    Column,
    Feature,
    choose_features,
    list_requested_names,
)
from bigfkc.storage.formats.decoding import (
    DECIMAL_POINT,
    infer_column,
    is_list,
    is_number,
    is_text,
    pa,
    pc,
    tidy_cells,
    unwrap_cells,
)
from bigfkc.storage.formats.gridded import MAX_DECODES
from bigfkc.storage.formats.parquet_file import BUFFER_BYTES, DOCUMENT_BYTES, ParquetFile
from bigfkc.storage.formats.recognise import StoredInput
from bigfkc.storage.formats.table import BATCH_CELLS, Table, list_column_names, make_table_source
from bigfkc.storage.places.base import digest_objects, to_version
from bigfkc.storage.places.bucket import Bucket, get_client_and_key
from bigfkc.storage.places.folder import escape_non_utf8
from bigfkc.storage.places.location import Location, locate, make_damaged_error
from bigfkc.storage.source import MIB, Layout, Segments, Selection, Source, find_positions, fold_name
from bigfkc.values import Array

_ARROW_BYTES = 120 * MIB
_DELTALAKE_BYTES = 60 * MIB
_MIN_STRIP_COLUMNS = 8
_STRIP_BYTES = 32 * MIB  # Each open column holds a page and a dictionary.
_PAGE_BYTES = 4 * MIB  # a page of most writers, compressed and decoded
_DUCKDB_PAGE_BYTES = 200 * MIB
_PARSED_FOOTER_RATIO = 12  # a parsed footer's size over its stored size
_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"
# The subfolders that mark each kind of table whose deleted and outdated rows only its own log tells apart.
_REFUSED_TABLES = {
    "Apache Hudi": {".hoodie"},
    "Apache Paimon": {"manifest", "schema", "snapshot"},
    "Apache Iceberg": {"metadata"},
    "Spark Structured Streaming": {"_spark_metadata"},
}


@dataclass(frozen=True, eq=False)
class _ParquetTable(Table):
    files: tuple[ParquetFile, ...]
    strip_columns: int
    scan_bytes: int

    @classmethod
    def from_files(cls, files: list[ParquetFile], features: Sequence[Feature]) -> Self:
        """Scan many short columns together, since the cost of opening a file grows with all its columns."""
        cell_bytes = max(
            16 * f.width if f.kind in ("number", "list") else 2 * DOCUMENT_BYTES for f in features
        )
        page_bytes = min(_PAGE_BYTES, BUFFER_BYTES + 2 * cell_bytes * _max_group_rows(files))
        if _has_large_pages(files[0]):
            group_bytes = max(files[0].measure_column(name)[0] for name in list_column_names(features))
            page_bytes = max(page_bytes, min(_DUCKDB_PAGE_BYTES, 2 * group_bytes))
        strip_columns = min(len(features), max(_MIN_STRIP_COLUMNS, _STRIP_BYTES // page_bytes))
        batch_bytes = 96 * BATCH_CELLS
        return cls(tuple(files), strip_columns, strip_columns * page_bytes + batch_bytes)

    @property
    def locations(self) -> tuple[Location, ...]:  # type: ignore[override]
        return tuple(file.location for file in self.files)

    def scan(self, names: Sequence[str], batch_rows: int, box: Box) -> Generator[tuple[int, Any], None, None]:
        for file in self.files:
            yield from file.batches(names, batch_rows, box)

    def locate_row(self, row: int) -> tuple[object, int]:
        file = next(file for file in self.files if row < file.bounds[-1])
        return file.location, row - int(file.bounds[0])

    def cover_rows(self, rows: Array) -> list[Box]:
        bounds = np.concatenate([file.bounds for file in self.files])
        rows_by_group = np.split(rows, np.searchsorted(rows, bounds))
        return [box for group in rows_by_group if len(group) for box in Table.cover_rows(self, group)]

    def part(self, box: Box) -> Self:
        files = (f for f in self.files if f.bounds[0] < box.stop[0] and f.bounds[-1] > box.start[0])
        return replace(self, files=tuple(files))

    def find_staging_reason(self, blocks: Blocks) -> str | None:
        group_rows = _max_group_rows(self.files)
        if group_rows > MAX_DECODES * blocks.rows:
            return f"a row group of {group_rows:,} rows can be read only from its start"
        return None


def open_parquet(stored: StoredInput, selection: Selection) -> Source:
    files = open_parquet_files(stored)
    choice = choose_features(_infer_roles(files, selection), selection, str(stored.location))
    features = tuple(
        replace(feature, width=_read_list_width(files, feature.name)) if feature.kind == "list" else feature
        for feature in choice.features
    )
    categories = {feature.name for feature in features if feature.kind == "category" and not feature.literal}
    files = [file.keep_partitions_as_text(categories) for file in files]
    n_rows = int(files[-1].bounds[-1])
    group_rows = np.concatenate([np.diff(file.bounds) for file in files])
    digests = _digest_files(files)
    segments = list_file_segments(files) if stored.is_table_of_files else None

    def make_layout(features: Sequence[Feature]) -> Layout:
        dtype = np.dtype(np.float32)
        footer_bytes = 0
        for file in files:
            types = file.get_column_types()
            # This raises an error if the file lacks a column.
            find_positions(list_column_names(features), list(types), f"column of {file.location}")
            dtype = np.result_type(dtype, *{_choose_dtype(types.get(f.column.name), f) for f in features})
            footer_bytes = max(footer_bytes, file.footer.metadata.serialized_size)
        cached_footer_bytes = _PARSED_FOOTER_RATIO * footer_bytes * min(2, len(files))
        deltalake_bytes = 0 if files[0].stored_names is None else _DELTALAKE_BYTES
        n_features = sum(feature.width for feature in features)
        return Layout(
            name=str(stored.location),
            grid=(n_rows,),
            n_features=n_features,
            dtype=dtype,
            chunks=(math.gcd(*group_rows[:-1].tolist()) or n_rows,),
            fingerprint={
                "shape": [n_rows, n_features],
                "dtype": dtype.name,
                "chunks": len(group_rows),
                "objects": list(digests),
            },
            library_bytes=_ARROW_BYTES + deltalake_bytes + cached_footer_bytes,
            locations=tuple(dict.fromkeys([*stored.files, *(file.location for file in files)])),
            segments=segments,
        )

    table = _ParquetTable.from_files(files, features)
    return make_table_source(table, replace(choice, features=features), make_layout)


def _digest_files(files: list[ParquetFile]) -> list[Any]:
    """Return a digest of the files' listings, and then a hash of the deleted rows of each that has any."""
    entries = (replace(e, key=f.location.url.rpartition("/")[2]) for f in files for e in f.location.entries())
    return [digest_objects(entries), *(_hash_deletions(file.kept) for file in files if file.kept is not None)]


def _hash_deletions(kept: Any) -> int:
    return hash(tuple(pc.indices_nonzero(pc.invert(kept)).to_pylist()))


def _make_version(digest: str, kept: Any) -> int:
    """Return a number that changes with a file's listing, and with the rows that are deleted from it."""
    return to_version(digest) if kept is None else to_version(digest) ^ _hash_deletions(kept)


def list_file_segments(files: Sequence[ParquetFile]) -> Segments:
    lengths = np.array([file.bounds[-1] - file.bounds[0] for file in files], np.int64)
    versions = np.array([_make_version(file.version, file.kept) for file in files], np.int64)
    return Segments(lengths, versions, tuple(file.location.url for file in files))


def list_file_versions(stored: StoredInput) -> dict[str, int]:
    """Return the version of each of a table's files, by URL and in order, without opening any."""
    listed = {(stored.location / entry.key).url: entry for entry in stored.location.entries()}
    versions = {}
    for file in _list_files(stored):
        url = file.location.url
        entries = [replace(listed[url], key="")] if url in listed else file.location.entries()
        versions[url] = _make_version(digest_objects(entries), file.kept)
    return versions


def count_file_rows(stored: StoredInput) -> dict[str, int]:
    """Return the number of rows in each of a table's files, by URL."""
    return {file.location.url: int(file.open().bounds[-1]) for file in _list_files(stored)}


def _infer_roles(files: list[ParquetFile], selection: Selection) -> list[Column]:
    """Infer what each column holds from the first file. Only possible ids and short texts are read."""
    file = files[0]
    types = file.get_column_types()
    requested = list_requested_names(selection)
    columns = {}
    to_inspect = []
    for name, dtype in types.items():
        if is_text(dtype) or pa.types.is_dictionary(dtype):
            columns[name] = Column(name, "category", "free text")
            may_be_used = selection.columns is None or fold_name(name) in requested
            if may_be_used and file.measure_column(name)[1] < DOCUMENT_BYTES:
                to_inspect.append(name)
        else:
            columns[name] = (
                Column(name, "number") if is_number(dtype) else infer_column(name, pa.nulls(0, dtype))
            )
            may_be_id = pa.types.is_integer(dtype) or (is_number(dtype) and ID_NAME.fullmatch(name))
            if may_be_id and selection.columns is None:
                to_inspect.append(name)
    columns |= _inspect_columns(file, to_inspect)

    pandas = file.footer.schema.pandas_metadata or {}
    categorical = {c["field_name"] for c in pandas.get("columns", ()) if c["pandas_type"] == "categorical"}
    honours_categoricals = selection.all_columns or not selection.conventions.literal
    for name, column in columns.items():
        if name in pandas.get("index_columns", ()):
            columns[name] = replace(column, left_out="the row labels", warning=None)
        elif name in file.constants and name not in (file.stored_names or file.footer.columns):
            values = pa.array([other.constants[name] for other in files], types[name]).unique()
            columns[name] = _infer_partition_role(name, values)
        elif name in categorical and column.kind == "number" and honours_categoricals:
            columns[name] = Column(name, "category")
    return list(columns.values())


def _inspect_columns(file: ParquetFile, names: list[str]) -> dict[str, Column]:
    """Infer what these columns hold from their first rows, reading a strip of them at a time."""
    group_rows = _max_group_rows([file])
    page_bytes = (
        2 * DOCUMENT_BYTES * group_rows if _has_large_pages(file) else min(_PAGE_BYTES, 32 * group_rows)
    )
    strip_columns = max(1, _STRIP_BYTES // (BUFFER_BYTES + page_bytes))
    columns: dict[str, Column] = {}
    for start in range(0, len(names), strip_columns):
        strip = names[start : start + strip_columns]
        # Text that repeats is stored once, so the footer understates its size. Measure a few rows instead.
        probe = file.read_first_rows(strip, 16)
        rows_by_memory = max(16, 8 * MIB * len(probe) // (probe.nbytes + 1))
        rows_by_cells = max(256, 2**22 // len(names))
        first = file.read_first_rows(strip, min(INSPECTED_ROWS, rows_by_memory, rows_by_cells))
        columns |= {name: infer_column(name, first.column(name)) for name in strip}
    return columns


def _infer_partition_role(name: str, values: Any) -> Column:
    """Infer what a partition column holds from its distinct values."""
    kind = infer_column(name, values.drop_null()[:1] or values).kind
    has_words = is_text(values.type) and not DECIMAL_POINT.match(tidy_cells(values).drop_null()).all()
    if has_words and kind != "time":
        kind = "category"
    return Column(name, kind, left_out=None if len(values) > 1 else "one partition", opt_in=True)


def _has_large_pages(file: ParquetFile) -> bool:
    return "duckdb" in (file.footer.metadata.created_by or "").lower()


def _max_group_rows(files: Sequence[ParquetFile]) -> int:
    return max(int(np.diff(file.bounds).max()) for file in files)


def _choose_dtype(stored: Any, feature: Feature) -> Any:
    """Return a floating type that holds the values of this Arrow type, and NaN for a null."""
    if stored is None or feature.kind not in ("number", "list"):
        return np.float64
    if is_list(stored):
        stored = getattr(stored, "storage_type", stored).value_type
    if pa.types.is_integer(stored) or pa.types.is_floating(stored):
        return np.promote_types(stored.to_pandas_dtype(), np.float32)
    return np.float32 if pa.types.is_boolean(stored) or pa.types.is_null(stored) else np.float64


def _read_list_width(files: list[ParquetFile], name: str) -> int:
    """Return the length of a column's first list that is not empty."""
    for file in files:
        with closing(file.batches([name], 64)) as batches:
            for _, batch in batches:
                lengths = pc.list_value_length(unwrap_cells(batch.column(0))).fill_null(0).to_numpy()
                if lengths.any():
                    return int(lengths[lengths > 0][0])
    raise InputError(f"The column {name!r} of {files[0].location} holds no values. Choose other columns.")


@dataclass(frozen=True, eq=False)
class _ListedFile:
    """A file of a table, whose footer has not been read."""

    location: Location
    open: Callable[[], ParquetFile]
    kept: Any = None  # as in `ParquetFile`


def _list_files(stored: StoredInput) -> list[_ListedFile]:
    root = _find_delta_root(stored) if stored.is_table_of_files else None
    return _list_hive_files(stored.files) if root is None else _list_delta_files(root, stored)


def open_parquet_files(stored: StoredInput) -> list[ParquetFile]:
    """Return the files that hold rows, in order, with their rows numbered through the whole table."""
    files = []
    start = 0
    for listed in _list_files(stored):
        file = listed.open()
        if file.bounds[-1]:
            files.append(replace(file, bounds=file.bounds + start))
            start += int(file.bounds[-1])
    if not files:
        raise InputError(f"{stored.location} is empty: it has no rows. Give it rows of numbers.")
    return files


def _list_hive_files(locations: Sequence[Location]) -> list[_ListedFile]:
    """List the files, each with a constant column for every folder like `year=2024` in its path."""
    partitions = []
    for location in locations:
        pairs = re.findall(r"(?<=/)([^/=]+)=([^/]*)(?=/)", location.url)
        partitions.append({unquote(key): unquote(value) for key, value in pairs})
    texts = {
        key: pa.array([None if p.get(key) == _HIVE_NULL else p.get(key) for p in partitions], pa.string())
        for key in dict.fromkeys(key for partition in partitions for key in partition)
    }
    typed = {key: _parse_partition_values(values) for key, values in texts.items()}

    def open_file(index: int) -> ParquetFile:
        return ParquetFile.open(
            locations[index],
            constants={key: values[index] for key, values in typed.items()},
            texts={key: values[index] for key, values in texts.items()},
        )

    return [_ListedFile(location, partial(open_file, index)) for index, location in enumerate(locations)]


def _parse_partition_values(texts: Any) -> Any:
    for dtype in (pa.int64(), pa.float64(), pa.date32()):
        with suppress(pa.ArrowInvalid):
            return texts.cast(dtype)
    return texts


def _find_delta_root(stored: StoredInput) -> Location | None:
    """Return the Delta table that the files belong to, even if a pattern or a partition was named."""

    @cache
    def find_root(folder: Location) -> Location | None:
        if _is_delta_root(folder):
            return folder
        parent = folder.url.rpartition("/")[0]
        return find_root(type(folder)(parent)) if parent and not parent.endswith(":/") else None

    folders = (type(file)(file.url.rpartition("/")[0]) for file in stored.files)
    roots = {*map(find_root, folders), *stored.delta_tables}
    if len(roots) > 1:
        raise InputError(
            f"{stored.location} holds the Delta table {min(filter(None, roots), key=str)} beside other "
            "tables or files. Name one table, or write their rows into one."
        )
    return roots.pop()


def _is_delta_root(folder: Location) -> bool:
    """Return whether a folder is the root of a Delta table. Raise InputError for another kind's root."""
    children: set[str] = set()
    if folder.url:
        with suppress(InputError, PermissionError):  # We may not be allowed to list a parent folder.
            children = set(folder.children())
    if "_delta_log" in children:
        return True
    for name, subfolders in _REFUSED_TABLES.items():
        if not subfolders <= children:
            continue
        # Any table may have a folder called `metadata`, so Iceberg's is recognised by its contents.
        if "Iceberg" not in name or any(".metadata.json" in c for c in (folder / "metadata").children()):
            raise InputError(
                f"{folder} is a table of {name}, whose files also hold deleted and outdated rows. "
                "Export its current rows to plain Parquet or Delta Lake."
            )
    return False


def _list_delta_files(root: Location, stored: StoredInput) -> list[_ListedFile]:
    """List those of the input's files that the table's current version holds."""
    delta = import_optional("deltalake", "tables")
    if (
        unquote(root.url) != root.url or escape_non_utf8(root.url) != root.url
    ):  # deltalake would look elsewhere.
        raise InputError(
            f"deltalake cannot open {escape_non_utf8(root.url)}, whose path holds a % escape or is not "
            "UTF-8. Rename the table's folder."
        )
    try:
        table = delta.DeltaTable(root.url, storage_options=_make_storage_options(root))
        schema = pa.schema(table.schema().to_arrow())
        partitions = table.metadata().partition_columns
        actions = pa.table(table.get_add_actions())  # one row for each current file
        deletions = actions["deletion_vector"] if "deletion_vector" in actions.schema.names else None
        has_deletions = deletions is not None and deletions.null_count < len(actions)
        kept_by_url = _read_deletion_vectors(table) if has_deletions else {}
    except delta.exceptions.DeltaError as error:
        raise make_damaged_error(
            root / "_delta_log", "a Delta Lake log that deltalake can read", error
        ) from None
    physical_names = {
        f.name: (f.metadata or {}).get(b"delta.columnMapping.physicalName", b"").decode() for f in schema
    }
    stored_names = {name: physical_names[name] or name for name in schema.names if name not in partitions}
    nulls = {field.name: pa.scalar(None, field.type) for field in schema}  # for files older than a column
    maps_by_id = table.metadata().configuration.get("delta.columnMapping.mode") == "id"

    paths = (re.sub(r"^file:/+", "/", unquote(path)) for path in actions["path"].to_pylist())
    action_rows = {locate(p) if re.match(r"\w+://|/", p) else root / p: i for i, p in enumerate(paths)}
    locations = [file for file in stored.files if file in action_rows]
    if root in stored.delta_tables and not stored.is_part:
        # The whole table was named, so all its files count, wherever they are.
        locations += sorted(action_rows.keys() - set(locations), key=str)

    def open_file(location: Location, kept: Any) -> ParquetFile:
        if next(location.entries(), None) is None:
            raise InputError(f"{location} is part of the Delta table {root}, but is gone. Restore it.")
        values = dict(actions["partition"][action_rows[location]].items()) if partitions else {}
        constants = nulls | {name: values.get(name, values.get(physical_names[name])) for name in partitions}
        file = ParquetFile.open(location, constants, texts={}, stored_names=stored_names, kept=kept)
        return replace(file, stored_names=_map_names_by_id(file, schema)) if maps_by_id else file

    files = []
    for location in locations:
        kept = kept_by_url.pop(locate(location.url).url, None) if kept_by_url else None
        if kept is None and deletions is not None and deletions[action_rows[location]].is_valid:
            raise InputError(
                f"The deleted rows of {location} cannot be found. Rewrite the table with OPTIMIZE."
            )
        files.append(_ListedFile(location, partial(open_file, location, kept), kept))
    return files


def _make_storage_options(root: Location) -> dict[str, str] | None:
    """Stop deltalake's own client from looking for credentials that a public bucket does not need."""
    if isinstance(root, Bucket) and get_client_and_key(root.url)[0].is_unsigned:
        return {f"{'aws' if root.url.startswith('s3:') else 'google'}_skip_signature": "true"}
    return None


def _read_deletion_vectors(table: Any) -> dict[str, Any]:
    """Return an Arrow mask of the rows that are kept, by the URL of each file that has deletions."""
    masks: dict[str, Any] = {}
    for batch in pa.RecordBatchReader.from_stream(table.deletion_vectors()):
        for path, mask in zip(batch["filepath"].to_pylist(), batch["selection_vector"], strict=True):
            masks[locate(unquote(path)).url] = mask.values
    return masks


def _map_names_by_id(file: ParquetFile, schema: Any) -> dict[str, str]:
    """Return what the file calls each column, for a table that identifies its columns by their ids."""
    names_by_id = {(f.metadata or {}).get(b"PARQUET:field_id"): f.name for f in file.footer.schema}
    if set(names_by_id) == {None}:
        raise InputError(f"{file.location} has no field ids, which its Delta table needs. Write it again.")
    ids = {name: schema.field(name).metadata[b"delta.columnMapping.id"] for name in file.stored_names or ()}
    return {name: names_by_id.get(field_id, "") for name, field_id in ids.items()}
