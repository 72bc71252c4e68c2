"""One Parquet file of a table, read in batches so that the size of a row group does not matter."""

import itertools
from collections.abc import Generator, Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any, Self

import numpy as np

from bigfkc.errors import InputError, optional
from bigfkc.storage.blocks import Box
from bigfkc.storage.formats.decoding import pa
from bigfkc.storage.formats.delimited import arrow_file
from bigfkc.storage.places.base import objects_digest
from bigfkc.storage.places.location import Location
from bigfkc.storage.source import distinct, folded
from bigfkc.values import Array

pq = optional("pyarrow.parquet", "tables")

BUFFER_BYTES = 2**17  # of each open column
INT96_UNIT = "us"  # in nanoseconds, the dates of Spark and Hive wrap around in 2262
DOCUMENT_BYTES = 256  # longer text is not peeked at: one page of it may take more than the budget


@dataclass(frozen=True, eq=False)
class Footer:
    metadata: Any
    schema: Any
    columns: dict[str, tuple[Any, range]]  # each one's Arrow type, and its leaves among Parquet's columns


@dataclass(frozen=True, eq=False)
class ParquetFile:
    location: Location
    version: str
    bounds: Array  # the number in the whole table of each row group's first row, and of the row after
    constants: dict[str, Any] = field(default_factory=dict)  # Arrow scalars, for columns that it lacks
    written: dict[str, Any] = field(default_factory=dict)  # the text of those that its path gives
    stored_names: dict[str, str] | None = None  # of a table that has a schema of its own
    kept: Any = None  # an Arrow mask, if rows have been deleted

    @classmethod
    def at(cls, location: Location, kept: Any = None, **described: Any) -> Self:
        """Its rows are numbered from 0."""
        version = objects_digest(location.entries())
        groups = _footer(location, version).metadata
        bounds = np.cumsum([0, *(groups.row_group(i).num_rows for i in range(groups.num_row_groups))])
        if kept is not None:  # a mask may end at the last deleted row
            kept = pa.concat_arrays([kept, pa.repeat(True, int(bounds[-1]) - len(kept))])
            bounds = np.cumsum([0, *(kept[a:b].true_count for a, b in itertools.pairwise(bounds.tolist()))])
        return cls(location, version, bounds, kept=kept, **described)

    def with_levels(self, names: Iterable[str]) -> Self:
        """As a level, the partition store=007 is the same whether or not its neighbours make it a number."""
        wanted = set(map(folded, names)) if self.written else set()
        texts = {name: text for name, text in self.written.items() if folded(name) in wanted}
        return replace(self, constants=self.constants | texts)

    @property
    def footer(self) -> Footer:
        return _footer(self.location, self.version)

    def types(self) -> dict[str, Any]:
        names = [*(self.footer.columns if self.stored_names is None else self.stored_names), *self.constants]
        return {
            name: found[0] if (found := self._stored(name)) else self.constants[name].type for name in names
        }

    def stored_bytes(self, name: str) -> tuple[int, int]:
        """A column's largest size in any row group, in all and for each row."""
        metadata, leaves = self.footer.metadata, (self._stored(name) or (None, ()))[1]
        groups = [metadata.row_group(i) for i in range(metadata.num_row_groups)]
        sizes = np.array([sum(group.column(i).total_uncompressed_size for i in leaves) for group in groups])
        return int(sizes.max()), int((sizes // [max(1, group.num_rows) for group in groups]).max())

    def page_bytes(self, name: str) -> int:
        """Writers end a page at 1 MiB, but look only every 1,024 values. Arrow holds it in three forms."""
        whole, each = self.stored_bytes(name)
        return int(2.7 * min(whole, 2**20 + 1024 * each))

    def batches(
        self, names: Sequence[str], rows: int, box: Box | None = None
    ) -> Generator[tuple[int, Any], None, None]:
        """Batches from the row groups that meet the box, each with the number of its first row."""
        start, stop = (box.start[0], box.stop[0]) if box else (0, self.bounds[-1])
        groups = np.flatnonzero((self.bounds[:-1] < stop) & (self.bounds[1:] > start)).tolist()
        if not groups:
            return
        metadata, stored = self.footer.metadata, {n: found for n in names if (found := self._stored(n))}
        leaves = [leaf for _, own in stored.values() for leaf in own]
        with arrow_file(self.location, "Parquet") as source:
            reader = pq.ParquetReader()  # pq.ParquetFile would index every column, in Python, at each opening
            reader.open(
                source,
                metadata=metadata,
                buffer_size=BUFFER_BYTES,
                pre_buffer=False,
                page_checksum_verification=True,
                coerce_int96_timestamp_unit=INT96_UNIT,
            )
            for group in groups:  # one at a time, or Arrow keeps each one's buffers
                row = int(self.bounds[group])
                at = 0 if self.kept is None else sum(metadata.row_group(i).num_rows for i in range(group))
                for batch in reader.iter_batches(rows, [group], leaves, use_threads=False):
                    held = dict(zip(stored, batch.columns, strict=True))
                    columns = [
                        _as_type(held[n], stored[n][0])
                        if n in held
                        else pa.repeat(self.constants[n], len(batch))
                        for n in names
                    ]
                    batch = pa.record_batch(columns, list(names))
                    if self.kept is not None:
                        batch = batch.filter(self.kept[at : (at := at + len(batch))])
                    if len(batch) and row + len(batch) > start:
                        yield row, batch
                    row += len(batch)

    def first_rows(self, names: Sequence[str], rows: int) -> Any:
        with closing(self.batches(names, rows)) as batches:
            found = [next(batches)[1]]
            while sum(map(len, found)) < rows and len(found) < 16 and (more := next(batches, None)):
                found.append(more[1])
        return pa.Table.from_batches(found)[:rows]

    def _stored(self, name: str) -> tuple[Any, range] | None:
        found = self.footer.columns.get(
            name if self.stored_names is None else self.stored_names.get(name, "")
        )
        if found is None and name not in self.constants:
            raise InputError(f"{self.location} lacks the column {name!r}. Give every file the same columns.")
        return found


@lru_cache(maxsize=2)
def _footer(location: Location, version: str) -> Footer:
    with arrow_file(location, "Parquet") as source:
        reader = pq.ParquetReader()
        reader.open(source, coerce_int96_timestamp_unit=INT96_UNIT)
        metadata, schema = reader.metadata, reader.schema_arrow
    types = list(map(_without_views, schema.types))
    edges = itertools.pairwise([0, *itertools.accumulate(map(_leaves, types))])
    columns = zip(types, itertools.starmap(range, edges), strict=True)
    return Footer(metadata, schema, dict(zip(distinct(schema.names), columns, strict=True)))


def _without_views(kind: Any) -> Any:
    """DataFusion and Delta Lake write text as views, of which Arrow can neither take nor filter rows."""
    if pa.types.is_string_view(kind):
        return pa.string()
    return pa.binary() if pa.types.is_binary_view(kind) else kind


def _as_type(cells: Any, kind: Any) -> Any:
    return cells if cells.type == kind else cells.cast(kind)


def _leaves(kind: Any) -> int:
    kind = getattr(kind, "storage_type", kind)
    return sum(_leaves(kind.field(i).type) for i in range(kind.num_fields)) or 1
