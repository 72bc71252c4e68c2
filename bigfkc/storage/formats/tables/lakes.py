"""Which Parquet files, and which of their rows, make up a table: Hive's partitions and Delta Lake's log."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from typing import Any
from urllib.parse import unquote

from bigfkc.errors import InputError, optional
from bigfkc.storage.formats.recognise import Found
from bigfkc.storage.formats.tables.numerals import pa
from bigfkc.storage.formats.tables.parquet_file import ParquetFile
from bigfkc.storage.places.aliases import printable
from bigfkc.storage.places.binary import damaged
from bigfkc.storage.places.bucket import Bucket
from bigfkc.storage.places.client import client_and_key
from bigfkc.storage.places.location import Location, locate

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
