"""The shuffle: rows are written once, grouped into buckets, so that each bucket can be read by itself.

A writer stores its rows in *runs*. A run is one object: an index, and then a segment for each bucket, which
is an Arrow table. A bucket's rows come back in the order in which they were written.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Self

import google_crc32c
import numpy as np

from bigfkc.errors import TemporaryError
from bigfkc.runtime.executor import check_stopped
from bigfkc.storage.formats.decoding import pa
from bigfkc.storage.places.base import with_retries
from bigfkc.storage.places.location import Location, open_binary
from bigfkc.storage.source import MIB
from bigfkc.values import Array

_RUN_BYTES = 24 * MIB
PIECE_BYTES = 48 * MIB  # A bucket is read in pieces of about this size.
MAX_PIECE_BYTES = PIECE_BYTES + _RUN_BYTES
WRITING_BYTES = 4 * _RUN_BYTES  # A run is held as it came, in order, encoded, and joined.
_INDEX_ENTRY = np.dtype([("start", "<u8"), ("size", "<u8"), ("checksum", "<u8")])


class DamagedRunError(TemporaryError):
    """A run has been lost or torn, as after a power cut, so the shuffle must be made again."""


@dataclass(frozen=True, eq=False)
class Routed:
    """A table, and the buckets of its rows. A row may go to several buckets, or to none."""

    table: Any
    rows: Array  # ascending positions in the table
    buckets: Array  # one for each of those

    @classmethod
    def once_each(cls, table: Any, buckets: Array) -> Self:
        return cls(table, np.arange(len(table)), buckets)

    @property
    def nbytes(self) -> int:
        routing_bytes = 32 * len(self.rows)
        return routing_bytes + self.table.nbytes * max(len(self.rows), len(self.table)) // len(self.table)


@dataclass(frozen=True)
class Shuffle:
    """It is small, and is sent to the workers that write it or read it."""

    location: Location
    n_buckets: int
    runs: tuple[str, ...] = ()  # in the order of their rows

    def write(self, writer: str, batches: Iterable[Routed]) -> list[str]:
        """Store the batches, and return the names of their runs. A writer that is repeated does no harm."""
        names: list[str] = []
        for group in _group_by_size((batch for batch in batches if len(batch.rows)), _RUN_BYTES):
            names.append(f"{writer}-{len(names)}")
            with_retries(self.location.put)(names[-1], self._encode_run(group))
        return names

    def with_runs(self, names: Iterable[str]) -> Self:
        return replace(self, runs=tuple(names))

    def read(self, bucket: int) -> Iterator[Any]:
        """Yield the bucket's rows as tables of a bounded size."""
        segments = (self._read_segment(run, bucket) for run in self.runs)
        for group in _group_by_size((table for table in segments if table is not None), PIECE_BYTES):
            yield _take_joined(group)

    def _encode_run(self, batches: list[Routed]) -> bytes:
        """This empties `batches`, so that their memory is free as soon as they have been copied."""
        firsts = np.cumsum([0, *(len(batch.table) for batch in batches)])
        rows = np.concatenate([batch.rows + first for batch, first in zip(batches, firsts, strict=False)])
        buckets = np.concatenate([batch.buckets for batch in batches])
        tables = [batch.table for batch in batches]
        batches.clear()
        order = np.argsort(buckets.astype(np.min_scalar_type(self.n_buckets)), kind="stable")
        ordered = _take_joined(tables).take(rows[order])
        counts = np.bincount(buckets, minlength=self.n_buckets)
        stops = np.cumsum(counts)

        index = np.zeros(self.n_buckets, _INDEX_ENTRY)
        start = index.nbytes
        segments = []
        for bucket in np.flatnonzero(counts):
            sink = pa.BufferOutputStream()
            with pa.ipc.new_stream(sink, ordered.schema) as stream:
                stream.write_table(ordered.slice(stops[bucket] - counts[bucket], counts[bucket]))
            segments.append(sink.getvalue().to_pybytes())
            index[bucket] = start, len(segments[-1]), google_crc32c.value(segments[-1])
            start += len(segments[-1])
        index["checksum"] += 1  # so that an index of zeros does not pass for one of empty buckets
        return b"".join([index.tobytes(), *segments])

    @with_retries
    def _read_segment(self, run: str, bucket: int) -> Any:
        """Return a bucket's rows in one run, or None if it has none."""
        check_stopped()
        damaged = DamagedRunError(f"A temporary file in {self.location} is lost or damaged. Run again.")
        try:
            with open_binary(self.location / run) as file:
                file.seek(bucket * _INDEX_ENTRY.itemsize)
                ((start, size, checksum),) = np.frombuffer(file.read(_INDEX_ENTRY.itemsize), _INDEX_ENTRY)
                file.seek(start)
                content = file.read(size)
        except (FileNotFoundError, ValueError):
            raise damaged from None
        if google_crc32c.value(content) + 1 != checksum:
            raise damaged
        return pa.ipc.open_stream(content).read_all() if size else None


def _group_by_size(items: Iterable[Any], n_bytes: int) -> Iterator[list[Any]]:
    """Yield lists of consecutive items, each as soon as it holds so many bytes."""
    group: list[Any] = []
    total = 0
    for item in items:
        group.append(item)
        total += item.nbytes
        if total >= n_bytes:
            yield group
            group, total = [], 0
    if group:
        yield group


def _take_joined(tables: list[Any]) -> Any:
    """Empty the list, and return its tables as one, with one chunk in each column."""
    joined = pa.concat_tables(tables, promote_options="permissive")
    tables.clear()
    return joined.combine_chunks()
