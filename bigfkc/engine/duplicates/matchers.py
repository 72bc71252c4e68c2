"""What makes two rows duplicates: being equal, or pointing nearly the same way.

A matcher sends rows that may be duplicates to the same bucket, and then finds the pairs in each bucket. It
knows a row by its *position*, which counts the rows block by block.
"""

import itertools
import math
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from bigfkc.neighbours.radius import MAX_COPIES, SAMPLE_PER_CELL, Cells, RadiusSearch, Sketcher
from bigfkc.numerics.hashing import hash_rows
from bigfkc.numerics.lanes import in_place
from bigfkc.runtime.executor import check_stopped
from bigfkc.storage.formats.decoding import pa
from bigfkc.storage.places.location import Location
from bigfkc.storage.shuffle import PIECE_BYTES, Routed, Shuffle
from bigfkc.storage.source import MIB, Layout
from bigfkc.values import Array, Value

_HASHES_PER_BUCKET = 2**19
MAX_CARRIED_BYTES = PIECE_BYTES // 2  # of the references that go on from one piece of a bucket to the next
_BUCKET_BYTES = PIECE_BYTES // 4  # on average, since cells are uneven and share rows
_MAX_BUCKETS = 512
_N_SUBDIVISIONS = 32  # of a bucket that is too large for memory
_MAX_SPILLING_DEPTH = 4  # Deeper cells share no rows, so that they surely shrink.
_MIN_SAMPLE_ROWS = 2048
MAX_SAMPLE_BYTES = 32 * MIB
ROUTED_BYTES = 4 * MIB  # of the rows that are routed at once
_ROW_OVERHEAD_BYTES = 256  # a row's sketch, and its share of the search's lists


class Matcher(ABC):
    @property
    @abstractmethod
    def n_buckets(self) -> int: ...

    @abstractmethod
    def route(self, positions: Array, values: Any) -> Routed:
        """Return what must be stored of some dense or CSR rows, with their buckets."""

    @abstractmethod
    def match(self, pieces: Iterator[Any], scratch: Location) -> Iterator[Array]:
        """Yield one bucket's pairs of positions, shape (n_pairs, 2): a row, and an earlier duplicate."""


@dataclass(frozen=True)
class EqualRows(Matcher, Value, name="equal-rows"):
    """Rows count as equal if their 128-bit hashes are."""

    n_rows: int

    @property
    def n_buckets(self) -> int:
        return math.ceil(self.n_rows / _HASHES_PER_BUCKET)

    def route(self, positions: Array, values: Any) -> Routed:
        low, high = hash_rows(values, seed=1), hash_rows(values, seed=2)
        table = pa.table({"position": positions, "low": low, "high": high})
        return Routed.once_each(table, (high % np.uint64(self.n_buckets)).astype(np.int32))

    def match(self, pieces: Iterator[Any], scratch: Location) -> Iterator[Array]:
        distinct: list[Any] = []  # the first row of each kind so far, in one table
        for piece in pieces:
            table = pa.concat_tables([*distinct, piece])
            positions, low, high = (column.to_numpy() for column in table.columns)
            order = np.lexsort((high, low))  # It is stable, so each kind begins with its earliest row.
            is_first = np.r_[True, (np.diff(low[order]) != 0) | (np.diff(high[order]) != 0)]
            firsts = order[is_first]
            yield np.c_[positions[order], positions[firsts][np.cumsum(is_first) - 1]][~is_first]
            distinct = [table.take(firsts)]


@dataclass(frozen=True, eq=False)
class SimilarRows(Matcher, Value, name="similar-rows"):
    """Rows whose cosine is high enough. Its buckets are the first division of `neighbours/radius.py`."""

    sketcher: Sketcher
    cells: Cells
    depth: int = 0  # the number of divisions on disk above this one

    @classmethod
    def fit(cls, sample: Any, radius: float, n_buckets: int, depth: int = 0) -> Self:
        """`sample` holds unit vectors. `radius` is the greatest distance between two that are duplicates."""
        rng = np.random.default_rng(depth)
        sketcher = Sketcher.fit(sample, radius, rng)
        cells = RadiusSearch(sample, sketcher, rng).fit_cells(np.arange(sample.shape[0]), n_buckets)
        return cls(sketcher, cells if depth < _MAX_SPILLING_DEPTH else Cells(cells.centres, 0), depth)

    @property
    def n_buckets(self) -> int:
        return len(self.cells)

    def route(self, positions: Array, values: Any) -> Routed:
        vectors, has_direction = to_unit_vectors(values)
        table = pa.table({"position": positions[has_direction], "vector": _encode_vectors(vectors)})
        return Routed(table, *self.cells.route(self.sketcher(vectors)))

    def match(self, pieces: Iterator[Any], scratch: Location) -> Iterator[Array]:
        references: list[Any] = []  # those of the pieces so far, in one table
        for piece in pieces:
            if references and references[0].nbytes > MAX_CARRIED_BYTES:
                rest = itertools.chain([references.pop(), piece], pieces)
                del piece
                yield from self._divide_and_match(rest, scratch / uuid.uuid4().hex)
                return
            for part in _split_table(piece, PIECE_BYTES // _ROW_OVERHEAD_BYTES):
                check_stopped()
                table = pa.concat_tables([*references, part]).combine_chunks()
                search = RadiusSearch(self._decode_vectors(table), self.sketcher, np.random.default_rng(0))
                matches = search.match(np.arange(len(table)))
                yield table["position"].to_numpy()[matches.pairs]
                references = [table.take(matches.references)]
            del piece, part, table, search

    def _divide_and_match(self, pieces: Iterator[Any], scratch: Location) -> Iterator[Array]:
        """Divide a bucket that has too many distinct rows for memory. The first piece holds distinct rows."""
        first = next(pieces)
        step = math.ceil(len(first) / _MIN_SAMPLE_ROWS)
        sample = self._decode_vectors(first.take(np.arange(0, len(first), step)))
        finer = self.fit(sample, self.sketcher.radius, _N_SUBDIVISIONS, self.depth + 1)
        n_routed = max(1, ROUTED_BYTES * len(first) // first.nbytes)
        pieces = itertools.chain([first], pieces)
        del first
        parts = (part for piece in pieces for part in _split_table(piece, n_routed))
        shuffle = Shuffle(scratch, finer.n_buckets)
        shuffle = shuffle.with_runs(shuffle.write("rows", map(finer._route_again, parts)))
        for bucket in range(finer.n_buckets):
            yield from finer.match(shuffle.read(bucket), scratch)
        scratch.remove()

    def _route_again(self, table: Any) -> Routed:
        return Routed(table, *self.cells.route(self.sketcher(self._decode_vectors(table))))

    def _decode_vectors(self, table: Any) -> Any:
        """Return the stored vectors as dense or CSR rows."""
        column = table["vector"].chunk(0)
        rows = slice(column.offset, column.offset + len(column))
        n_features = len(self.sketcher.axes)
        if pa.types.is_fixed_size_binary(column.type):
            return np.frombuffer(column.buffers()[1], np.float32, rows.stop * n_features).reshape(
                -1, n_features
            )[rows]
        from scipy.sparse import csr_array

        _, offsets, content = column.buffers()
        indptr = np.frombuffer(offsets, np.int64, rows.stop + 1)[rows.start :] // _ENTRY.itemsize
        entries = np.frombuffer(content, _ENTRY, indptr[-1])[indptr[0] :]
        parts = entries["value"].copy(), entries["column"].copy(), indptr - indptr[0]
        return csr_array(parts, shape=(len(column), n_features))


_ENTRY = np.dtype([("column", "<i4"), ("value", "<f4")])  # of a sparse row


def plan_buckets(layout: Layout, n_rows: int) -> tuple[int, int]:
    """Return the number of buckets for so many similar rows, and the size of the sample that they need."""
    vector_bytes = 4 * layout.n_features if layout.sparse_density is None else layout.row_bytes
    n_buckets = min(math.ceil(n_rows * (vector_bytes + _ROW_OVERHEAD_BYTES) / _BUCKET_BYTES), _MAX_BUCKETS)
    n_sampled = min(max(_MIN_SAMPLE_ROWS, SAMPLE_PER_CELL * n_buckets), MAX_SAMPLE_BYTES // vector_bytes)
    return max(1, min(n_buckets, n_sampled // MAX_COPIES)), n_sampled


def to_unit_vectors(values: Any) -> tuple[Any, Array]:
    """Return the rows that have a direction, and flag them. A row of zeros, or with a gap, has none."""
    is_dense = isinstance(values, np.ndarray)
    if not is_dense:
        values = values.copy()
        values.sum_duplicates()  # This sorts each row's columns too.
    cells = values.ravel() if is_dense else values.data
    starts = np.arange(len(values) + 1) * values.shape[1] if is_dense else values.indptr.astype(np.int64)
    scaled = np.empty(len(cells), np.float32)
    has_direction = np.empty(values.shape[0], bool)
    _scale_to_unit_length(
        cells.astype(np.result_type(cells, np.float32), copy=False), starts, scaled, has_direction
    )
    if is_dense:
        vectors = scaled.reshape(values.shape)
    else:
        vectors = type(values)((scaled, values.indices, values.indptr), values.shape)
    return vectors if has_direction.all() else vectors[has_direction], has_direction


@in_place
def _scale_to_unit_length(cells: Array, starts: Array, scaled: Array, has_direction: Array) -> None:
    for row in range(len(has_direction)):
        first, stop = np.uintp(starts[row]), np.uintp(starts[row + 1])
        total = 0.0
        for at in range(first, stop):
            total += np.float64(cells[at]) ** 2
        has_direction[row] = 0 < total < np.inf
        factor = 1 / np.sqrt(total)
        for at in range(first, stop):
            scaled[at] = cells[at] * factor


def _encode_vectors(vectors: Any) -> Any:
    """Return each row as one binary value, which Arrow moves in a single copy."""
    n_rows, n_features = vectors.shape
    if isinstance(vectors, np.ndarray):
        return pa.Array.from_buffers(pa.binary(4 * n_features), n_rows, [None, pa.py_buffer(vectors)])
    entries = np.empty(vectors.nnz, _ENTRY)
    entries["column"], entries["value"] = vectors.indices, vectors.data
    offsets = vectors.indptr.astype(np.int64) * _ENTRY.itemsize
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(entries.view(np.uint8))]
    return pa.Array.from_buffers(pa.large_binary(), n_rows, buffers)


def _split_table(table: Any, n_rows: int) -> Iterator[Any]:
    return (table.slice(first, n_rows) for first in range(0, len(table), n_rows))
