"""Dask DataFrames, which are computed a partition at a time, and staged."""

import hashlib
from collections.abc import Generator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from bigfkc.errors import InputError
from bigfkc.storage.blocks import Blocks, Box
from bigfkc.storage.formats.column_roles import INSPECTED_ROWS, Feature, choose_features
from bigfkc.storage.formats.decoding import pa
from bigfkc.storage.formats.frames import infer_role, series_to_arrow, split_into_series
from bigfkc.storage.formats.table import BATCH_CELLS, Table, list_column_names, make_table_source
from bigfkc.storage.source import MIB, Layout, Selection, Source
from bigfkc.values import Array

_FRAME_NAME = "the Dask DataFrame"
_LIBRARY_BYTES = 200 * MIB  # of Dask, pandas and Arrow
_PARTITION_COPIES = 4  # as read, as a frame, in Arrow, and the partition before it


@dataclass(frozen=True, eq=False)
class _DaskTable(Table):
    partitions: tuple[Any, ...]  # delayed frames
    bounds: Array  # (n_partitions + 1,): where each begins, and the last ends
    scan_bytes: int

    locations = ()
    strip_columns = 2**31  # A partition is computed whole.

    def scan(self, names: Sequence[str], batch_rows: int, box: Box) -> Generator[tuple[int, Any], None, None]:
        for index in np.flatnonzero((self.bounds[:-1] < box.stop[0]) & (self.bounds[1:] > box.start[0])):
            start, stop = self.bounds[index : index + 2].tolist()
            table = _to_arrow(self.partitions[index].compute(), names)
            if len(table) != stop - start:
                raise InputError(f"{_FRAME_NAME} gives other rows each time. Call its persist() first.")
            for batch in table.to_batches(batch_rows):
                yield start, batch
                start += len(batch)

    def locate_row(self, row: int) -> tuple[object, int]:
        return _FRAME_NAME, row

    def cover_rows(self, rows: Array) -> list[Box]:
        by_partition = np.split(rows, np.searchsorted(rows, self.bounds))
        return [box for group in by_partition if len(group) for box in Table.cover_rows(self, group)]

    def part(self, box: Box) -> Self:
        return replace(self, partitions=())  # Workers read the staged copy.

    def find_staging_reason(self, blocks: Blocks) -> str | None:
        return f"{_FRAME_NAME} would be computed again for each pass"


def is_dask_frame(data: Any) -> bool:
    return hasattr(data, "npartitions") and hasattr(data, "columns")


def open_dask_frame(frame: Any, selection: Selection) -> Source:
    """Open a frame, which takes one pass over it to count and to hash its rows."""
    partitions = tuple(frame.to_delayed())
    head = read_head(frame)
    series = split_into_series(head)
    choice = choose_features([infer_role(name, series[name]) for name in series], selection, _FRAME_NAME)
    features = tuple(
        replace(feature, width=len(series[feature.name].dropna().iloc[0]))
        if feature.kind == "list"
        else feature
        for feature in choice.features
    )

    names = list_column_names([*features, choice.weights] if choice.weights else features)
    digest = hashlib.sha256()
    lengths = []
    largest_bytes = 0
    for partition in partitions:
        rows = partition.compute()
        lengths.append(len(rows))
        largest_bytes = max(largest_bytes, int(rows.memory_usage(deep=True).sum()))
        digest.update(_hash_rows(rows, names))
    n_rows = sum(lengths)

    def make_layout(features: Sequence[Feature]) -> Layout:
        n_features = sum(feature.width for feature in features)
        dtype = np.result_type(*(_choose_dtype(series[f.column.name], f) for f in features))
        return Layout(
            name=_FRAME_NAME,
            grid=(n_rows,),
            n_features=n_features,
            dtype=dtype,
            chunks=(1,),
            fingerprint={"shape": [n_rows, n_features], "dtype": dtype.name, "content": digest.hexdigest()},
            library_bytes=_LIBRARY_BYTES,
        )

    scan_bytes = _PARTITION_COPIES * largest_bytes + 96 * BATCH_CELLS
    table = _DaskTable(partitions, np.cumsum([0, *lengths]), scan_bytes)
    return make_table_source(table, replace(choice, features=features), make_layout)


def read_head(frame: Any) -> Any:
    """Return the first rows, from which the columns' roles are inferred, however few each partition has."""
    import pandas

    heads: list[Any] = []
    for partition in frame.to_delayed():
        heads.append(partition.compute().head(INSPECTED_ROWS).copy())
        if sum(map(len, heads)) >= INSPECTED_ROWS:
            break
    if not any(map(len, heads)):
        raise InputError("The Dask DataFrame is empty. Give it rows of numbers.")
    return pandas.concat([head for head in heads if len(head)]).head(INSPECTED_ROWS)


def iter_batches(frame: Any, names: Sequence[str]) -> Generator[Any, None, None]:
    """Yield these columns of every row, as Arrow record batches."""
    for partition in frame.to_delayed():
        yield from _to_arrow(partition.compute(), names).to_batches()


def _to_arrow(rows: Any, names: Sequence[str]) -> Any:
    series = split_into_series(rows)
    return pa.table({name: series_to_arrow(series[name]) for name in names})


def _hash_rows(rows: Any, names: Sequence[str]) -> bytes:
    from pandas.util import hash_pandas_object

    series = split_into_series(rows)
    digest = hashlib.sha256()
    for name in names:
        try:
            digest.update(hash_pandas_object(series[name], index=False).to_numpy().data)
        except TypeError:  # The cells are lists.
            lists = series_to_arrow(series[name])
            digest.update(pa.compute.list_flatten(lists).to_numpy(zero_copy_only=False).tobytes())
    return digest.digest()


def _choose_dtype(head: Any, feature: Feature) -> Any:
    """Return the floating type that the same column of a pandas frame would be read as."""
    stored = np.asarray(head.dropna().iloc[0]).dtype if feature.kind == "list" else head.dtype
    if feature.kind in ("number", "list") and isinstance(stored, np.dtype) and stored.kind in "biuf":
        return np.promote_types(stored, np.float32)
    return np.float64
