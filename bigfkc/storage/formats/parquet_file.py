"""One Parquet file of a table, read in batches so that the size of a row group does not matter."""

import itertools
from collections.abc import Generator, Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, NamedTuple, Self

import numpy as np

from bigfkc.errors import InputError, import_optional
from bigfkc.storage.blocks import Box
from bigfkc.storage.formats.decoding import pa
from bigfkc.storage.formats.delimited import open_for_arrow
from bigfkc.storage.places.base import digest_objects
from bigfkc.storage.places.location import Location
from bigfkc.storage.source import MIB, fold_name, make_unique_names
from bigfkc.values import Array

pq = import_optional("pyarrow.parquet", "tables")

BUFFER_BYTES = 2**17  # for each open column
DOCUMENT_BYTES = 256  # Longer texts are not inspected, since one page of them may exceed the budget.
_INT96_UNIT = "us"  # In nanoseconds, the dates of Spark and Hive would wrap around in 2262.
_MAX_FIRST_BATCHES = 16


class _StoredColumn(NamedTuple):
    type: Any  # Arrow's
    leaves: range  # its positions among Parquet's columns, of which a nested type has several


@dataclass(frozen=True, eq=False)
class _Footer:
    metadata: Any
    schema: Any
    columns: dict[str, _StoredColumn]


@dataclass(frozen=True, eq=False)
class ParquetFile:
    location: Location
    version: str  # a digest of the file's listing, which keys the cache of footers
    bounds: Array  # (n_row_groups + 1,): where each row group begins in the whole table, and the last ends
    constants: dict[str, Any]  # Arrow scalars for columns that the file lacks
    partition_texts: dict[str, Any]  # the partition values as the path spells them
    stored_names: dict[str, str] | None = None  # the file's name for each column of a Delta table's schema
    kept: Any = None  # an Arrow mask of the rows that are not deleted, if any are

    @classmethod
    def open(
        cls,
        location: Location,
        constants: dict[str, Any],
        texts: dict[str, Any],
        stored_names: dict[str, str] | None = None,
        kept: Any = None,
    ) -> Self:
        """Read the file's footer, and number its rows from 0."""
        version = digest_objects(location.entries())
        metadata = _read_footer(location, version).metadata
        bounds = np.cumsum([0, *(metadata.row_group(i).num_rows for i in range(metadata.num_row_groups))])
        if kept is not None:  # The mask may end at the last deleted row.
            kept = pa.concat_arrays([kept, pa.repeat(True, int(bounds[-1]) - len(kept))])
            bounds = np.cumsum([0, *(kept[a:b].true_count for a, b in itertools.pairwise(bounds.tolist()))])
        return cls(location, version, bounds, constants, texts, stored_names, kept)

    def keep_partitions_as_text(self, names: Iterable[str]) -> Self:
        """Read these partitions as text, so that store=007 is one category whatever its neighbours are."""
        wanted = set(map(fold_name, names)) if self.partition_texts else set()
        texts = {name: text for name, text in self.partition_texts.items() if fold_name(name) in wanted}
        return replace(self, constants=self.constants | texts)

    @property
    def footer(self) -> _Footer:
        return _read_footer(self.location, self.version)

    def get_column_types(self) -> dict[str, Any]:
        """Return each column's Arrow type, by name."""
        stored = self.footer.columns if self.stored_names is None else self.stored_names
        names = [*stored, *self.constants]
        return {name: (self._find_stored(name) or self.constants[name]).type for name in names}

    def measure_column(self, name: str) -> tuple[int, int]:
        """Return a column's largest uncompressed size in any row group, in total and per row."""
        metadata = self.footer.metadata
        column = self._find_stored(name)
        leaves = column.leaves if column else ()
        groups = [metadata.row_group(i) for i in range(metadata.num_row_groups)]
        sizes = np.array([sum(group.column(i).total_uncompressed_size for i in leaves) for group in groups])
        return int(sizes.max()), int((sizes // [max(1, group.num_rows) for group in groups]).max())

    def page_bytes(self, name: str) -> int:
        """Return the memory of decoding one page of a column, which Arrow holds in three forms."""
        group_bytes, row_bytes = self.measure_column(name)
        # Writers end a page at 1 MiB, but check its size only every 1,024 values.
        return int(2.7 * min(group_bytes, MIB + 1024 * row_bytes))

    def batches(
        self, names: Sequence[str], batch_rows: int, box: Box | None = None
    ) -> Generator[tuple[int, Any], None, None]:
        """Yield (first row, Arrow batch) from the row groups that meet the box."""
        start, stop = (box.start[0], box.stop[0]) if box else (0, self.bounds[-1])
        groups = np.flatnonzero((self.bounds[:-1] < stop) & (self.bounds[1:] > start)).tolist()
        if not groups:
            return
        metadata = self.footer.metadata
        stored = {name: column for name in names if (column := self._find_stored(name))}
        leaves = [leaf for column in stored.values() for leaf in column.leaves]
        with open_for_arrow(self.location, "Parquet") as source:
            reader = (
                pq.ParquetReader()
            )  # pq.ParquetFile would index every column, in Python, at each opening.
            reader.open(
                source,
                metadata=metadata,
                buffer_size=BUFFER_BYTES,
                pre_buffer=False,
                page_checksum_verification=True,
                coerce_int96_timestamp_unit=_INT96_UNIT,
            )
            for group in groups:  # They are read one at a time, or Arrow would keep the buffers of each.
                row = int(self.bounds[group])
                if self.kept is not None:
                    stored_row = sum(metadata.row_group(i).num_rows for i in range(group))
                for batch in reader.iter_batches(batch_rows, [group], leaves, use_threads=False):
                    batch = self._complete_batch(batch, names, stored)
                    if self.kept is not None:
                        kept = self.kept[stored_row : stored_row + len(batch)]
                        stored_row += len(batch)
                        batch = batch.filter(kept)
                    if len(batch) and row + len(batch) > start:
                        yield row, batch
                    row += len(batch)

    def read_first_rows(self, names: Sequence[str], n_rows: int) -> Any:
        """Return an Arrow table of the first rows. It may be shorter if the row groups are very small."""
        with closing(self.batches(names, n_rows)) as batches:
            first = [next(batches)[1]]
            while sum(map(len, first)) < n_rows and len(first) < _MAX_FIRST_BATCHES:
                _, batch = next(batches, (0, None))
                if batch is None:
                    break
                first.append(batch)
        return pa.Table.from_batches(first)[:n_rows]

    def _complete_batch(self, batch: Any, names: Sequence[str], stored: dict[str, _StoredColumn]) -> Any:
        """Give a batch of the stored columns the table's names and types, and add the constant columns."""
        read = {
            name: cells if cells.type == column.type else cells.cast(column.type)
            for (name, column), cells in zip(stored.items(), batch.columns, strict=True)
        }
        columns = [read[n] if n in read else pa.repeat(self.constants[n], len(batch)) for n in names]
        return pa.record_batch(columns, list(names))

    def _find_stored(self, name: str) -> _StoredColumn | None:
        """Return a column that the file stores, or None for a constant one."""
        stored_name = name if self.stored_names is None else self.stored_names.get(name, "")
        column = self.footer.columns.get(stored_name)
        if column is None and name not in self.constants:
            raise InputError(f"{self.location} lacks the column {name!r}. Give every file the same columns.")
        return column


@lru_cache(maxsize=2)
def _read_footer(location: Location, version: str) -> _Footer:
    with open_for_arrow(location, "Parquet") as source:
        reader = pq.ParquetReader()
        reader.open(source, coerce_int96_timestamp_unit=_INT96_UNIT)
        metadata, schema = reader.metadata, reader.schema_arrow
    columns = {}
    start = 0
    for name, dtype in zip(
        make_unique_names(schema.names), map(_replace_view_type, schema.types), strict=True
    ):
        stop = start + _count_leaves(dtype)
        columns[name] = _StoredColumn(dtype, range(start, stop))
        start = stop
    return _Footer(metadata, schema, columns)


def _replace_view_type(dtype: Any) -> Any:
    """Avoid the views that DataFusion and Delta Lake write text as, which Arrow cannot take or filter."""
    if pa.types.is_string_view(dtype):
        return pa.string()
    return pa.binary() if pa.types.is_binary_view(dtype) else dtype


def _count_leaves(dtype: Any) -> int:
    dtype = getattr(dtype, "storage_type", dtype)
    return sum(_count_leaves(dtype.field(i).type) for i in range(dtype.num_fields)) or 1
