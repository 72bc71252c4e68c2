"""CSR and CSC matrices, stored as the arrays `data`, `indices` and `indptr`. They are never made dense."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import zarr
from scipy.sparse import csr_array

from bigfkc.errors import InputError
from bigfkc.storage.blocks import Blocks, Box
from bigfkc.storage.formats.arrays import ChunkListing, StoredArray, Tree, choose_compute_dtype
from bigfkc.storage.places.location import Location, make_damaged_error
from bigfkc.storage.source import MIB, Layout, Rows, Selection, Source, find_positions
from bigfkc.storage.staging import copy_once, create_staged_array, open_staged_array
from bigfkc.values import Array

RUN_ENTRIES = 2**20  # A CSC matrix is sorted by row in runs of this many entries.
_RUN_CHUNK_ENTRIES = 2**13
_STAGED_CHUNK_ENTRIES = 2**18
_SCIPY_SPARSE_BYTES = 20 * MIB


@dataclass(frozen=True, eq=False)
class _SparseSource(Source):
    layout: Layout
    data: StoredArray
    indices: StoredArray
    indptr: StoredArray
    n_stored_columns: int
    chosen_columns: Sequence[int] | None  # None for all
    incomplete: tuple[ChunkListing, ...] = ()  # of `data` and `indices`, if their absent chunks mean missing

    def check_visible(self) -> None:
        self.data.check_visible()

    def _read_entries(self, start: int, stop: int, index_limit: int) -> tuple[Array, Array]:
        """Return a range of `data` and of `indices`, whose values must lie below `index_limit`."""
        span = (slice(start, stop),)
        if not 0 <= start <= stop <= self.data.shape[0]:
            raise make_damaged_error(self.layout.name, "a sparse matrix", "indptr points outside the data")
        data, indices = self.data.read(span), self.indices.read(span)
        if len(indices) and not 0 <= indices.min() <= indices.max() < index_limit:
            raise make_damaged_error(self.layout.name, "a sparse matrix", "an index lies outside its shape")
        return data.astype(self.layout.dtype, copy=False), indices

    def _to_rows(self, matrix: Any) -> Rows:
        """Return the chosen columns, with sorted indices and no duplicates."""
        if self.chosen_columns is not None:
            matrix = matrix[:, self.chosen_columns]
        if not matrix.has_canonical_format:
            matrix = matrix.copy()  # Its arrays may belong to the caller.
            matrix.sum_duplicates()
        return Rows(matrix)

    def _estimate_entry_bytes(self, n_entries: int) -> int:
        """Return the peak memory of reading and holding this many entries, and one sorted copy."""
        total = 0
        for array in (self.data, self.indices):
            entry_bytes = n_entries * array.dtype.itemsize
            chunk_bytes = array.chunks[0] * array.dtype.itemsize
            scratch_bytes = array.scratch_bytes(entry_bytes, entry_bytes + 2 * chunk_bytes, chunk_bytes)
            total += entry_bytes + max(entry_bytes, scratch_bytes)
        return total


class _CsrSource(_SparseSource):
    def read(self, box: Box) -> Rows:
        indptr = self.indptr.read((slice(box.start[0], box.stop[0] + 1),))
        if (indptr[1:] < indptr[:-1]).any():
            raise make_damaged_error(self.layout.name, "a sparse matrix", f"indptr falls within {box}")
        data, indices = self._read_entries(int(indptr[0]), int(indptr[-1]), self.n_stored_columns)
        index_type = np.int32 if max(len(data), self.n_stored_columns) < 2**31 else np.int64
        parts = data, indices.astype(index_type, copy=False), (indptr - indptr[0]).astype(index_type)
        rows = self._to_rows(csr_array(parts, shape=(box.size, self.n_stored_columns)))
        if self.incomplete and len(absent := self._find_absent_rows(indptr)):
            # A NaN in its first column marks a row as missing.
            nans = np.full(len(absent), np.nan, data.dtype), (absent, np.zeros_like(absent))
            return Rows(rows.values + csr_array(nans, shape=rows.values.shape))
        return rows

    def _find_absent_rows(self, indptr: Array) -> Array:
        """Return the rows whose values, or whose column indices, lie wholly in absent chunks."""
        nonempty = np.flatnonzero(np.diff(indptr))
        absent = []
        for listing in self.incomplete:
            assert listing.absent is not None
            (chunk_length,) = listing.chunks
            n_present_before = np.cumsum(np.r_[0, ~listing.absent])
            first_chunk = indptr[nonempty] // chunk_length
            last_chunk = (indptr[nonempty + 1] - 1) // chunk_length
            absent.append(nonempty[n_present_before[last_chunk + 1] == n_present_before[first_chunk]])
        return np.unique(np.concatenate(absent))

    def read_bytes(self, blocks: Blocks) -> int:
        """Return the peak memory of the fullest block, since rows can differ greatly in their entries."""
        n_rows = self.layout.n_rows
        rows_per_read = blocks.rows * max(1, 2**20 // blocks.rows)
        max_entries = 0
        for start in range(0, n_rows, rows_per_read):
            indptr = self.indptr.read((slice(start, min(start + rows_per_read, n_rows) + 1),))
            block_entries = np.diff(np.append(indptr[:: blocks.rows], indptr[-1]))
            max_entries = max(max_entries, int(block_entries.max()))
        indptr_bytes = 24 * (blocks.rows + self.indptr.chunks[0])
        return self._estimate_entry_bytes(max_entries) + indptr_bytes

    def part(self, box: Box) -> Source:
        if self.layout.locations:
            return self
        rows = (slice(box.start[0], box.stop[0] + 1),)
        span = (slice(*self.indptr.read(rows)[[0, -1]].tolist()),)
        return replace(
            self, data=self.data.part(span), indices=self.indices.part(span), indptr=self.indptr.part(rows)
        )


class _CscSource(_SparseSource):
    """A matrix that must be scanned whole for any rows, so it is staged as CSR if it has several blocks."""

    def read(self, box: Box) -> Rows:
        start, stop = box.start[0], box.stop[0]
        pieces = [run[(start <= run["row"]) & (run["row"] < stop)] for run in self._read_runs()]
        return self._to_rows(self._build_csr(pieces, box))

    def read_bytes(self, blocks: Blocks) -> int:
        return self.staging_bytes(blocks)

    def staging_reason(self, blocks: Blocks) -> str | None:
        return f"{self.layout.name} is stored by column (CSC)" if len(blocks) > 1 else None

    def staging_bytes(self, blocks: Blocks) -> int:
        run_entries = min(RUN_ENTRIES, self.data.shape[0])
        block_entries = math.ceil(self.data.shape[0] / len(blocks))
        sorting_bytes = self._entry_dtype.itemsize * max(4 * run_entries, 6 * block_entries)
        return self._estimate_entry_bytes(run_entries) + sorting_bytes + 16 * MIB

    def staged_read_bytes(self, blocks: Blocks) -> int:
        return 4 * blocks.rows * self.layout.row_bytes + 32 * _STAGED_CHUNK_ENTRIES

    def stage(self, where: Location, blocks: Blocks) -> Source:
        copy_once(self, where, blocks, lambda group: self._write_as_csr(group, blocks))
        data, indices, indptr = (open_staged_array(where, name) for name in ("data", "indices", "indptr"))
        return _CsrSource(self.layout, data, indices, indptr, self.layout.n_features, None)

    @property
    def _entry_dtype(self) -> np.dtype[Any]:
        return np.dtype([("row", np.int64), ("column", np.int32), ("value", self.layout.dtype)])

    def _read_runs(self) -> Iterator[Array]:
        """Yield all the entries in their stored order, as arrays of `_entry_dtype`."""
        indptr = self.indptr.read_whole()
        n_entries = self.data.shape[0]
        for start in range(0, n_entries, RUN_ENTRIES):
            stop = min(start + RUN_ENTRIES, n_entries)
            run = np.empty(stop - start, self._entry_dtype)
            run["value"], run["row"] = self._read_entries(start, stop, self.layout.n_rows)
            counts = np.diff(indptr.clip(start, stop))
            if counts.min() < 0 or counts.sum() != len(run):
                raise make_damaged_error(
                    self.layout.name, "a sparse matrix", "indptr does not cover the data"
                )
            run["column"] = np.repeat(np.arange(self.n_stored_columns, dtype=np.int32), counts)
            yield run

    def _build_csr(self, pieces: list[Array], box: Box) -> Any:
        """Return a box's entries as a matrix. This empties `pieces`, to free their memory."""
        entries = np.concatenate([np.empty(0, self._entry_dtype), *pieces])
        pieces.clear()
        rows = (entries["row"] - box.start[0]).astype(np.int32)
        shape = (box.size, self.n_stored_columns)
        return csr_array((entries["value"], (rows, entries["column"])), shape=shape)

    def _write_as_csr(self, group: zarr.Group, blocks: Blocks) -> None:
        """Sort externally: store runs that are sorted by block, then gather each block from every run."""
        n_entries = self.data.shape[0]
        itemsize = self._entry_dtype.itemsize
        runs = create_staged_array(
            group, "runs", (n_entries * itemsize,), (_RUN_CHUNK_ENTRIES * itemsize,), np.uint8
        )
        offsets_by_run = []  # the byte of `runs` at which each block's entries begin
        for number, run in enumerate(self._read_runs()):
            start = number * RUN_ENTRIES
            block_numbers = run["row"] // blocks.rows
            order = np.argsort(block_numbers, kind="stable")
            runs[start * itemsize : (start + len(run)) * itemsize] = run[order].view(np.uint8)
            block_starts = np.searchsorted(block_numbers[order], np.arange(len(blocks) + 1))
            offsets_by_run.append(itemsize * (start + block_starts))
        data = create_staged_array(group, "data", (n_entries,), (_STAGED_CHUNK_ENTRIES,), self.layout.dtype)
        indices = create_staged_array(group, "indices", (n_entries,), (_STAGED_CHUNK_ENTRIES,), np.int32)
        indptr = create_staged_array(
            group, "indptr", (self.layout.n_rows + 1,), (_STAGED_CHUNK_ENTRIES,), np.int64
        )
        n_written = 0
        for index, box in enumerate(blocks):
            spans = (slice(*offsets[index : index + 2].tolist()) for offsets in offsets_by_run)
            pieces = [runs[span].view(self._entry_dtype) for span in spans if span.stop > span.start]
            matrix = self._to_rows(self._build_csr(pieces, box)).values
            target = slice(n_written, n_written + matrix.nnz)
            data[target], indices[target] = matrix.data, matrix.indices
            indptr[box.start[0] : box.stop[0] + 1] = matrix.indptr.astype(np.int64) + n_written
            n_written = target.stop
        del group["runs"]


def open_sparse(tree: Tree, path: str, selection: Selection, labels: list[str] | None) -> Source:
    """Return the rows of the sparse matrix at `path`, whose columns may be named by `labels`."""
    name = f"{path} in {tree.name}" if path else tree.name
    is_csr = tree.encoding(path) == "csr_matrix"
    parts = tree.list_arrays(path)
    try:
        n_rows, n_columns = map(int, tree.groups[path]["shape"])
        data, indices, indptr = parts["data"], parts["indices"], parts["indptr"]
    except (KeyError, ValueError, TypeError) as error:
        raise make_damaged_error(name, "a sparse matrix", f"it lacks {error}") from None
    if indptr.shape != ((n_rows if is_csr else n_columns) + 1,) or data.shape != indices.shape:
        raise make_damaged_error(name, "a sparse matrix", "the lengths of its parts do not fit its shape")
    if not data.is_numeric:
        raise InputError(f"{name} holds {data.dtype} values, which are not numeric. Give it real numbers.")
    if not n_rows or not n_columns:
        raise InputError(f"{name} is empty: its shape is {n_rows, n_columns}. Give it rows of numbers.")
    if selection.feature_dim not in (None, "1", "-1"):
        raise InputError(f"The features of {name} are its columns. Leave --feature-dim out.")
    chosen = None
    if selection.columns is not None:
        chosen = find_positions(selection.columns, labels or [str(position) for position in range(n_columns)])
        labels = labels and [labels[position] for position in chosen]
    n_features = len(chosen) if chosen else n_columns

    listings = [array.list_chunks() for array in (data, indices, indptr)]
    *entry_listings, indptr_listing = listings
    incomplete: tuple[ChunkListing, ...] = ()
    if selection.conventions.absent_chunks == "missing":
        incomplete = tuple(listing for listing in entry_listings if listing.absent is not None)
        if data.shape[0] and (indptr_listing.absent is not None or (incomplete and not is_csr)):
            raise InputError(
                f"Chunks of {name} are absent, and it cannot be told which rows they belong to. Finish the "
                "copy, or if they stand for zeros, add --absent-chunks fill."
            )
    dtype = choose_compute_dtype(data.dtype)
    location = tree.location or data.location
    layout = Layout(
        name=name,
        grid=(n_rows,),
        n_features=n_features,
        dtype=np.promote_types(dtype, np.float32) if incomplete else dtype,
        chunks=(1,),
        feature_names=tuple(labels) if labels else None,
        warnings=tuple(warning for listing in listings for warning in listing.warnings),
        fingerprint={
            "shape": [n_rows, n_features],
            "dtype": dtype.name,
            "chunks": [list(data.chunks)],
            "objects": [listing.digest for listing in listings],
        },
        library_bytes=data.library_bytes + _SCIPY_SPARSE_BYTES,
        locations=(location,) if location else (),
        # Whole rows are read before columns are chosen, so every stored entry counts towards a block.
        sparse_density=data.shape[0] / (n_rows * n_features),
    )
    if chosen == list(range(n_columns)):
        chosen = None
    source_class = _CsrSource if is_csr else _CscSource
    return source_class(layout, data, indices, indptr, n_columns, chosen, incomplete)
