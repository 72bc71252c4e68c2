"""A result as Parquet in a folder for each cluster, which any reader of Hive's layout takes for one table.

The rows are shuffled into buckets of neighbouring labels, and a bucket that is still too large for memory is
shuffled again. So each cluster gets one file, and only one is open at a time.
"""

import itertools
import re
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from bigfkc.errors import InputError
from bigfkc.runtime.executor import check_stopped
from bigfkc.runtime.local import Threads
from bigfkc.storage.export.files import copy_permissions, make_partial_path
from bigfkc.storage.export.tables import write_parquet
from bigfkc.storage.places.base import with_retries
from bigfkc.storage.places.bucket import Bucket
from bigfkc.storage.places.location import Folder, Location, is_litter, locate
from bigfkc.storage.shuffle import MAX_PIECE_BYTES, WRITING_BYTES, Routed, Shuffle
from bigfkc.values import Array

TASK_BYTES = 3 * MAX_PIECE_BYTES + WRITING_BYTES  # Two pieces are held to see whether there is more than one.
_MARKER = "_BIGFKC"  # It is empty, and its name is one that readers of Parquet skip.
_OWN_KEY = re.compile(rf"{_MARKER}|label(_\d+)?=-?\d+/part-\w+\.parquet")
_MAX_BUCKETS = 256


@dataclass(frozen=True)
class _Partitioning:
    column: str
    folder: Path
    file_name: str


def require_replaceable(target: Location) -> None:
    """Refuse a place that holds anything but an earlier export of this kind."""
    keys = (entry.key for entry in target.entries() if not is_litter(entry.key))
    first_key = next(keys, None)
    if first_key is None:
        return
    if target.get(_MARKER) is None or not all(map(_OWN_KEY.fullmatch, itertools.chain([first_key], keys))):
        raise InputError(
            f"{target} exists, and holds other files than an earlier export by cluster, so it is left alone. "
            "Choose a new or an empty folder."
        )


def write_partitions(
    tables: Iterator[Any], column: str, n_clusters: int, target: Location, n_threads: int
) -> None:
    """Write each table's rows into the folder of their label in `column`, which runs from -1."""
    # The threads must have ended before a failed export's folder is removed.
    with _replace_folder(target) as folder, closing(Threads(n_threads)) as executor:
        # In a bucket the new files lie beside the old ones for a moment, so they need names of their own.
        name = "0" if isinstance(target, Folder) else uuid.uuid4().hex
        partitioning = _Partitioning(column, folder, f"part-{name}.parquet")
        scratch = locate(folder / "_shuffle")
        buckets = _shuffle_by_label(tables, column, range(-1, n_clusters), scratch)
        executor.map(_write_bucket, partitioning, buckets)
        scratch.remove()


def _shuffle_by_label(tables: Iterator[Any], column: str, labels: range, scratch: Location) -> list[Any]:
    """Return, for each bucket, the shuffle, its number and its range of labels."""
    span = -(-len(labels) // _MAX_BUCKETS)
    ranges = [labels[first : first + span] for first in range(0, len(labels), span)]
    routed = (Routed.once_each(table, (table[column].to_numpy() - labels.start) // span) for table in tables)
    shuffle = Shuffle(scratch, len(ranges))
    shuffle = shuffle.with_runs(shuffle.write("rows", routed))
    return [(shuffle, number, own) for number, own in enumerate(ranges)]


def _write_bucket(partitioning: _Partitioning, bucket: tuple[Shuffle, int, range]) -> None:
    shuffle, number, labels = bucket
    pieces = shuffle.read(number)
    first_pieces = list(itertools.islice(pieces, 2))
    if not first_pieces:
        return
    is_whole = len(first_pieces) == 1
    pieces = itertools.chain((first_pieces.pop(0) for _ in range(len(first_pieces))), pieces)
    if len(labels) == 1:
        _write_cluster(partitioning, labels.start, pieces)
    elif is_whole:
        table = next(pieces)
        for label, rows in _group_rows(table[partitioning.column].to_numpy()):
            _write_cluster(partitioning, label, iter([table.take(rows)]))
    else:
        scratch = shuffle.location / f"bucket-{number}"
        for finer in _shuffle_by_label(pieces, partitioning.column, labels, scratch):
            _write_bucket(partitioning, finer)
        scratch.remove()


def _group_rows(labels: Array) -> Iterator[tuple[int, Array]]:
    order = np.argsort(labels, kind="stable")
    distinct, starts = np.unique(labels[order], return_index=True)
    return zip(distinct.tolist(), np.split(order, starts[1:]), strict=True)


def _write_cluster(partitioning: _Partitioning, label: int, tables: Iterator[Any]) -> None:
    check_stopped()
    folder = partitioning.folder / f"{partitioning.column}={label}"
    folder.mkdir()
    write_parquet(
        (table.drop_columns(partitioning.column) for table in tables), folder / partitioning.file_name
    )


@contextmanager
def _replace_folder(target: Location) -> Iterator[Path]:
    """Yield an empty local folder, whose content replaces the target's if the block ends without an error."""
    if not isinstance(target, Folder):
        with tempfile.TemporaryDirectory(prefix="bigfkc-") as scratch:
            yield Path(scratch)
            _upload_folder(Path(scratch), target)
        return
    if target.path.is_mount():
        raise InputError(f"{target} is a mount point, which cannot be replaced. Name a folder inside it.")
    partial = make_partial_path(target.path)
    (new := partial / "new").mkdir(parents=True)
    try:
        if target.path.exists():
            copy_permissions(new, target.path.stat())
        yield new
        (new / _MARKER).touch()
        locate(new).sync()
        require_replaceable(target)  # It may have gained files in the meantime.
        if target.path.exists():
            target.path.rename(partial / "old")
        new.rename(target.path)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _upload_folder(folder: Path, target: Location) -> None:
    """A bucket cannot swap folders, so the old files go once all the new ones are there."""
    require_replaceable(target)
    old_keys = [entry.key for entry in target.entries() if entry.key != _MARKER]
    with_retries(target.put)(_MARKER, b"")
    for entry in locate(folder).entries():
        with_retries(Bucket((target / entry.key).url).call)("put", folder / entry.key)
    for key in old_keys:
        with_retries((target / key).remove)()
