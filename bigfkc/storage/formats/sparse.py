"""Sparse matrices stored as data, indices and indptr. They are never made dense here."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import zarr
from scipy.sparse import csr_array

from bigfkc.errors import InputError
from bigfkc.storage.blocks import Blocks, Box
from bigfkc.storage.formats.arrays import ChunkListing, StoredArray, Tree, computing_dtype
from bigfkc.storage.places.location import Location, damaged
from bigfkc.storage.source import MIB, Layout, Rows, Selection, Source, positions
from bigfkc.storage.staging import copy_once, new_array, staged_array
from bigfkc.values import Array

RUN_ENTRIES = 2**20  # entries of a CSC matrix that are sorted by row at once
RUN_CHUNK, STAGED_CHUNK = 2**13, 2**18  # entries


@dataclass(frozen=True, eq=False)
class _Compressed(Source):
    layout: Layout
    data: StoredArray
    indices: StoredArray
    indptr: StoredArray
    width: int  # stored columns
    picks: Sequence[int] | None
    incomplete: tuple[ChunkListing, ...] = ()  # of the data and the indices, if absent chunks are missing

    def check_visible(self) -> None:
        self.data.check_visible()

    def _entries(self, start: int, stop: int, limit: int) -> tuple[Array, Array]:
        span = (slice(start, stop),)
        if not 0 <= start <= stop <= self.data.shape[0]:
            raise damaged(self.layout.name, "a sparse matrix", "indptr points outside the data")
        data, indices = self.data.read(span), self.indices.read(span)
        if len(indices) and not 0 <= indices.min() <= indices.max() < limit:
            raise damaged(self.layout.name, "a sparse matrix", "an index lies outside its shape")
        return data.astype(self.layout.dtype, copy=False), indices

    def _rows(self, matrix: Any) -> Rows:
        if self.picks is not None:
            matrix = matrix[:, self.picks]
        if not matrix.has_canonical_format:
            matrix = matrix.copy()  # the arrays may be the caller's
            matrix.sum_duplicates()
        return Rows(matrix)

    def _entry_bytes(self, entries: int) -> int:
        """Peak memory of reading and holding this many entries, and one sorted copy."""
        total = 0
        for array in (self.data, self.indices):
            wanted, chunk = entries * array.dtype.itemsize, array.chunks[0] * array.dtype.itemsize
            total += wanted + max(wanted, array.scratch_bytes(wanted, wanted + 2 * chunk, chunk))
        return total


class CsrSource(_Compressed):
    def read(self, box: Box) -> Rows:
        indptr = self.indptr.read((slice(box.start[0], box.stop[0] + 1),))
        if (indptr[1:] < indptr[:-1]).any():
            raise damaged(self.layout.name, "a sparse matrix", f"indptr falls within {box}")
        data, indices = self._entries(int(indptr[0]), int(indptr[-1]), self.width)
        index_type = np.int32 if max(len(data), self.width) < 2**31 else np.int64
        parts = data, indices.astype(index_type, copy=False), (indptr - indptr[0]).astype(index_type)
        rows = self._rows(csr_array(parts, shape=(box.size, self.width)))
        if self.incomplete and len(lost := self._lost_rows(indptr)):
            marks = np.full(len(lost), np.nan, data.dtype), (lost, np.zeros_like(lost))
            return Rows(rows.values + csr_array(marks, shape=rows.values.shape))
        return rows

    def _lost_rows(self, indptr: Array) -> Array:
        """Those whose values, or whose columns, lie wholly in absent chunks."""
        filled, lost = np.flatnonzero(np.diff(indptr)), []
        for listing in self.incomplete:
            assert listing.absent is not None
            present_before, (step,) = np.cumsum(np.r_[0, ~listing.absent]), listing.chunks
            first, last = indptr[filled] // step, (indptr[filled + 1] - 1) // step
            lost.append(filled[present_before[last + 1] == present_before[first]])
        return np.unique(np.concatenate(lost))

    def read_bytes(self, blocks: Blocks) -> int:
        """That of the fullest block: some cells have many times the entries of others."""
        step, n_rows, most = blocks.rows, self.layout.n_rows, 0
        stride = step * max(1, MIB // step)
        for start in range(0, n_rows, stride):
            indptr = self.indptr.read((slice(start, min(start + stride, n_rows) + 1),))
            most = max(most, int(np.diff(np.append(indptr[::step], indptr[-1])).max()))
        return self._entry_bytes(most) + 24 * (step + self.indptr.chunks[0])

    def part(self, box: Box) -> Source:
        if self.layout.locations:
            return self
        rows = (slice(box.start[0], box.stop[0] + 1),)
        span = (slice(*self.indptr.read(rows)[[0, -1]].tolist()),)
        return replace(
            self, data=self.data.part(span), indices=self.indices.part(span), indptr=self.indptr.part(rows)
        )


class CscSource(_Compressed):
    def read(self, box: Box) -> Rows:
        inside = (run[(box.start[0] <= run["row"]) & (run["row"] < box.stop[0])] for run in self._runs())
        return self._rows(self._matrix(list(inside), box))

    def read_bytes(self, blocks: Blocks) -> int:
        return self.staging_bytes(blocks)

    def staging_reason(self, blocks: Blocks) -> str | None:
        return f"{self.layout.name} is stored by column (CSC)" if len(blocks) > 1 else None

    def staging_bytes(self, blocks: Blocks) -> int:
        run = min(RUN_ENTRIES, self.data.shape[0])
        block = math.ceil(self.data.shape[0] / len(blocks))
        return self._entry_bytes(run) + self._record.itemsize * max(4 * run, 6 * block) + 16 * MIB

    def staged_read_bytes(self, blocks: Blocks) -> int:
        return 4 * blocks.rows * self.layout.row_bytes + 32 * STAGED_CHUNK

    def staged(self, where: Location, blocks: Blocks) -> Source:
        copy_once(self, where, blocks, lambda group: self._transpose(group, blocks))
        data, indices, indptr = (staged_array(where, name) for name in ("data", "indices", "indptr"))
        return CsrSource(self.layout, data, indices, indptr, self.layout.n_features, None)

    @property
    def _record(self) -> np.dtype[Any]:
        return np.dtype([("row", np.int64), ("column", np.int32), ("value", self.layout.dtype)])

    def _runs(self) -> Iterator[Array]:
        indptr, total = self.indptr.whole(), self.data.shape[0]
        for start in range(0, total, RUN_ENTRIES):
            stop = min(start + RUN_ENTRIES, total)
            run = np.empty(stop - start, self._record)
            run["value"], run["row"] = self._entries(start, stop, self.layout.n_rows)
            counts = np.diff(indptr.clip(start, stop))
            if counts.min() < 0 or counts.sum() != len(run):
                raise damaged(self.layout.name, "a sparse matrix", "indptr does not cover the data")
            run["column"] = np.repeat(np.arange(self.width, dtype=np.int32), counts)
            yield run

    def _matrix(self, pieces: list[Array], box: Box) -> Any:
        entries = np.concatenate([np.empty(0, self._record), *pieces])
        pieces.clear()
        places = (entries["row"] - box.start[0]).astype(np.int32), entries["column"]
        return csr_array((entries["value"], places), shape=(box.size, self.width))

    def _transpose(self, group: zarr.Group, blocks: Blocks) -> None:
        """An external sort: store runs that are sorted by block, then gather each block from every run."""
        total, size = self.data.shape[0], self._record.itemsize
        runs = new_array(group, "runs", (total * size,), (RUN_CHUNK * size,), np.uint8)
        bounds = []
        for number, run in enumerate(self._runs()):
            start, owners = number * RUN_ENTRIES, run["row"] // blocks.rows
            order = np.argsort(owners, kind="stable")
            runs[start * size : (start + len(run)) * size] = run[order].view(np.uint8)
            bounds.append(size * (start + np.searchsorted(owners[order], np.arange(len(blocks) + 1))))
        data = new_array(group, "data", (total,), (STAGED_CHUNK,), self.layout.dtype)
        indices = new_array(group, "indices", (total,), (STAGED_CHUNK,), np.int32)
        indptr = new_array(group, "indptr", (self.layout.n_rows + 1,), (STAGED_CHUNK,), np.int64)
        written = 0
        for index, box in enumerate(blocks):
            spans = (slice(*run[index : index + 2].tolist()) for run in bounds)
            pieces = [runs[span].view(self._record) for span in spans if span.stop > span.start]
            matrix = self._rows(self._matrix(pieces, box)).values
            span = slice(written, written + matrix.nnz)
            data[span], indices[span] = matrix.data, matrix.indices
            indptr[box.start[0] : box.stop[0] + 1] = matrix.indptr.astype(np.int64) + written
            written = span.stop
        del group["runs"]


def sparse_source(tree: Tree, path: str, selection: Selection, labels: list[str] | None) -> Source:
    name = f"{path} in {tree.name}" if path else tree.name
    by_row, parts = tree.encoding(path) == "csr_matrix", tree.inside(path)
    try:
        n_rows, width = map(int, tree.groups[path]["shape"])
        data, indices, indptr = parts["data"], parts["indices"], parts["indptr"]
    except (KeyError, ValueError, TypeError) as fault:
        raise damaged(name, "a sparse matrix", f"it lacks {fault}") from None
    if indptr.shape != ((n_rows if by_row else width) + 1,) or data.shape != indices.shape:
        raise damaged(name, "a sparse matrix", "the lengths of its parts do not fit its shape")
    if not data.is_numeric:
        raise InputError(f"{name} holds {data.dtype} values, which are not numeric. Give it real numbers.")
    if not n_rows or not width:
        raise InputError(f"{name} is empty: its shape is {n_rows, width}. Give it rows of numbers.")
    if selection.feature_dim not in (None, "1", "-1"):
        raise InputError(f"The features of {name} are its columns. Leave --feature-dim out.")
    picks = None
    if selection.columns is not None:
        picks = positions(selection.columns, labels or [str(position) for position in range(width)])
        labels = labels and [labels[position] for position in picks]
    surveys = [array.survey() for array in (data, indices, indptr)]
    dtype, n_features = computing_dtype(data.dtype), len(picks) if picks else width
    blanks = by_row and selection.conventions.absent_chunks == "missing"
    incomplete = tuple(survey for survey in surveys[:2] if blanks and survey.absent is not None)
    if blanks and surveys[2].absent is not None and data.shape[0]:
        raise InputError(
            f"Chunks of {indptr.name} are absent, so its rows cannot be told apart. Finish the copy, or if "
            "they stand for empty rows at its start, add --absent-chunks fill."
        )
    layout = Layout(
        name=name,
        grid=(n_rows,),
        n_features=n_features,
        dtype=np.promote_types(dtype, np.float32) if incomplete else dtype,
        chunks=(1,),
        feature_names=tuple(labels) if labels else None,
        warnings=tuple(warning for survey in surveys for warning in survey.warnings),
        fingerprint={
            "shape": [n_rows, n_features],
            "dtype": dtype.name,
            "chunks": [list(data.chunks)],
            "objects": [survey.digest for survey in surveys],
        },
        library_bytes=data.library_bytes + 20 * MIB,  # SciPy's sparse package
        locations=(place,) if (place := tree.location or data.location) else (),
        # Whole rows are read before columns are picked, so every stored entry counts towards a block.
        sparse_density=data.shape[0] / (n_rows * n_features),
    )
    picks = None if picks == list(range(width)) else picks
    return (CsrSource if by_row else CscSource)(layout, data, indices, indptr, width, picks, incomplete)
