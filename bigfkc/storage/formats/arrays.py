"""An N-dimensional array that is read in slices, wherever it is kept.

MERGED storage.formats.arrays.tree: A container of named arrays: a Zarr group, an HDF5 file, or an xarray or AnnData object.

MERGED storage.formats.arrays.memory: NumPy and Dask arrays.

MERGED storage.formats.arrays.npy: NumPy's .npy files. NumPy parses the header; `np.memmap` is not used, as mapped pages count as resident.
"""

import math
import posixpath
from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace
from tokenize import TokenError
from typing import Any, BinaryIO

import numpy as np
from numpy.lib import format as npy_format

from bigfkc.errors import InputError
from bigfkc.storage.blocks import Shape
from bigfkc.storage.places.base import objects_digest
from bigfkc.storage.places.location import Location, damaged, open_binary
from bigfkc.values import Array

Slices = tuple[slice, ...]  # one per axis, each with a start and a stop


@dataclass(frozen=True)
class ChunkListing:
    """What a listing of an array's objects shows."""

    digest: str | None = None
    warnings: tuple[str, ...] = ()
    absent: Array | None = None  # a flag for each chunk, if any is absent
    chunks: Shape = ()  # the shape of those, which may be shards

    @classmethod
    def of(cls, digest: str, name: str, fill: Any, absent: Array, chunks: Shape) -> "ChunkListing":
        if not absent.any():
            return cls(digest)
        warning = (
            f"{absent.sum():,} of {absent.size:,} chunks of {name} are absent: the copy is incomplete, or "
            f"their writer left them out for holding only {fill}. Rows that lie wholly in them are missing "
            f"rows, unless --absent-chunks is fill; their other cells read as {fill}."
        )
        return cls(digest, (warning,), absent, chunks)


@dataclass(frozen=True, eq=False, kw_only=True)
class StoredArray(ABC):
    name: str  # for messages
    shape: Shape
    dtype: np.dtype[Any]
    chunks: Shape  # the part that is decoded at once; ones if any range is cheap
    dims: tuple[str, ...] | None = None
    attrs: dict[str, Any] = field(default_factory=dict)
    default_fill: Any = None  # what marks a missing cell although no attribute says so
    feature_dim: str | None = None  # where the format says that the features lie; "" if the array is one
    location: Location | None = None
    library_bytes: int = 0
    takes_nodata: bool = False  # whether its reader has applied the user's nodata value

    @abstractmethod
    def read(self, slices: Slices) -> Array:
        """Raises InputError for damaged data and OSError for a passing fault."""

    @property
    def is_numeric(self) -> bool:
        return self.dtype.kind in "biuf"

    def whole(self) -> Array:
        return self.read(tuple(slice(0, length) for length in self.shape))

    def part(self, slices: Slices) -> "StoredArray":
        """An array that can read at least these slices, and is cheap to send to a worker."""
        return self

    def scratch_bytes(self, wanted: int, decoded: int, chunk: int) -> int:
        """Memory, besides the result, of reading `wanted` bytes out of `decoded` bytes of chunks."""
        return 2 * chunk

    def survey(self) -> ChunkListing:
        return ChunkListing(objects_digest(self.location.entries()) if self.location else None)

    def check_visible(self) -> None:
        if self.location is not None and next(self.location.entries(), None) is None:
            raise FileNotFoundError(f"{self.location} does not exist")


def computing_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """The stored type, unless compiled code cannot take it: booleans, foreign byte order, odd widths."""
    if dtype.kind == "b":
        return np.dtype(np.uint8)
    if dtype.kind == "f":
        return np.dtype(np.float32 if dtype.itemsize <= 4 else np.float64)
    return dtype.newbyteorder("=")


def netcdf_fill(dtype: np.dtype[Any]) -> Any:
    """What NetCDF stores in a cell that was never written. Bytes have too few values to spare one."""
    if dtype.kind == "f":
        return 9.969209968386869e36
    if dtype.kind not in "iu" or dtype.itemsize == 1:
        return None
    wide = dtype.itemsize == 8
    return np.iinfo(dtype).min + 1 + wide if dtype.kind == "i" else np.iinfo(dtype).max - wide


SPARSE_ENCODINGS = ("csr_matrix", "csc_matrix")


@dataclass(frozen=True, eq=False)
class Tree:
    name: str
    arrays: dict[str, StoredArray]  # by path
    groups: dict[str, dict[str, Any]] = field(default_factory=dict)  # attributes by path; the root's is ""
    location: Location | None = None
    unreadable: dict[str, str] = field(default_factory=dict)  # why a member could not be opened, by path
    images: dict[str, str] = field(default_factory=dict)  # each pyramid's finest level, by its group's path
    aliases: dict[str, str] = field(default_factory=dict)  # what each of HDF5's links stands for

    def resolved(self, path: str) -> str:
        for _ in range(16):  # links may lead to links, and in a circle
            if alias := next((name for name in self.aliases if f"{path}/".startswith(f"{name}/")), None):
                path = (self.aliases[alias] + path.removeprefix(alias)).strip("/")
        return path

    def require_readable(self, *paths: str) -> None:
        """Refuse a member that could not be opened, or that holds or lies in one."""
        for lost, cause in self.unreadable.items():
            if any(f"{lost}/".startswith(f"{path}/") or path.startswith(f"{lost}/") for path in paths):
                raise InputError(
                    f"{lost} in {self.name} cannot be read ({cause}). Restore it or install its codec, or "
                    "choose other arrays with --array or --columns."
                )

    def encoding(self, path: str) -> str | None:
        """How AnnData says that a group is to be read."""
        return self.groups.get(path, {}).get("encoding-type")

    def inside(self, group: str) -> dict[str, StoredArray]:
        members = ((*posixpath.split(path), array) for path, array in self.arrays.items())
        return {name: array for parent, name, array in members if parent == group}

    def matrices(self) -> list[str]:
        """Paths of the numeric arrays and the sparse matrices."""
        sparse = [path for path in self.groups if self.encoding(path) in SPARSE_ENCODINGS]
        dense = (path for path, array in self.arrays.items() if array.is_numeric and array.shape)
        return sorted([*sparse, *(path for path in dense if posixpath.dirname(path) not in sparse)])

    def describe(self, path: str) -> str:
        shape = self.arrays[path].shape if path in self.arrays else self.groups[path].get("shape", ())
        return f"{path} ({' x '.join(map(str, shape))})" if len(shape) else path


@dataclass(frozen=True, eq=False, kw_only=True)
class MemoryArray(StoredArray):
    held: Any
    origin: Shape  # where `held` begins: a worker is sent only a part

    def read(self, slices: Slices) -> Array:
        return _unmasked(self._cut(slices), self.dtype)

    def part(self, slices: Slices) -> StoredArray:
        return replace(self, held=self._cut(slices), origin=_starts(slices))

    def scratch_bytes(self, wanted: int, decoded: int, chunk: int) -> int:
        return 0

    def _cut(self, slices: Slices) -> Any:
        pairs = zip(slices, self.origin, strict=True)
        return self.held[tuple(slice(span.start - at, span.stop - at) for span, at in pairs)]


@dataclass(frozen=True, eq=False, kw_only=True)
class DaskArray(MemoryArray):
    client: Any = None  # of the cluster that holds the chunks, if the array was persisted on one

    def read(self, slices: Slices) -> Array:
        from dask.local import get_sync

        # Blocks are already read in parallel; a second level would multiply the memory.
        values = self._cut(slices).compute(scheduler=self.client or get_sync)
        return _unmasked(values.toarray() if hasattr(values, "toarray") else values, self.dtype)

    def part(self, slices: Slices) -> StoredArray:
        import dask
        from dask.array import from_array

        if self.client is not None:  # neither a client nor its futures can travel inside a task
            values = self.read(slices)
            piece = from_array(values, chunks=values.shape, name=False)
        else:
            (piece,) = dask.optimize(self._cut(slices))  # drops the chunks that the slice does not need
        return replace(self, held=piece, origin=_starts(slices), client=None)

    def scratch_bytes(self, wanted: int, decoded: int, chunk: int) -> int:
        return wanted + 2 * chunk


def is_dask(data: Any) -> bool:
    return hasattr(data, "__dask_graph__") and hasattr(data, "numblocks")


def memory_array(data: Any, name: str = "the array", **described: Any) -> StoredArray:
    """Wrap a Dask array, or anything that NumPy can turn into an array."""
    if is_dask(data):
        return _dask_array(data, name, described)
    try:
        values = data if isinstance(data, np.ma.MaskedArray) else np.asarray(data)
    except (TypeError, ValueError) as fault:
        raise InputError(f"Cannot use {name}: {fault} Pass rows of equal length.") from None
    return MemoryArray(
        name=name,
        shape=values.shape,
        dtype=_unmasked_dtype(values),
        chunks=(1,) * values.ndim,
        held=values,
        origin=(0,) * values.ndim,
        **described,
    )


def _dask_array(data: Any, name: str, described: dict[str, Any]) -> DaskArray:
    if np.isnan(data.shape).any():
        raise InputError(f"The chunk sizes of {name} are unknown. Call its compute_chunk_sizes() first.")
    layers = (layer for layer in data.dask.layers.values() if layer.is_materialized())
    futures = (task for layer in layers for task in layer.values() if hasattr(task, "add_done_callback"))
    return DaskArray(
        name=name,
        shape=data.shape,
        dtype=_unmasked_dtype(data._meta),
        chunks=tuple(max(1, length) for length in data.chunksize),
        held=data,
        origin=(0,) * data.ndim,
        client=getattr(next(futures, None), "client", None),
        **described,
    )


def _starts(slices: Slices) -> Shape:
    return tuple(span.start for span in slices)


def _unmasked_dtype(values: Any) -> np.dtype[Any]:
    if isinstance(values, np.ma.MaskedArray) and values.dtype.kind in "biuf":
        return np.promote_types(computing_dtype(values.dtype), np.float32)
    return values.dtype


def _unmasked(values: Any, dtype: np.dtype[Any]) -> Array:
    if isinstance(values, np.ma.MaskedArray):
        return np.ma.filled(values.astype(np.promote_types(dtype, np.float32)), np.nan)
    return np.asarray(values)


SHORT_LINE = 2**14  # bytes; reading all of such a line is quicker than seeking within it
PIECE_BYTES = 2**22


@dataclass(frozen=True, eq=False, kw_only=True)
class NpyArray(StoredArray):
    location: Location
    offset: int
    fortran_order: bool

    def read(self, slices: Slices) -> Array:
        with open_binary(self.location) as file:
            if self.fortran_order:
                return self._read(file, self.shape[::-1], slices[::-1]).T
            return self._read(file, self.shape, slices)

    def scratch_bytes(self, wanted: int, decoded: int, chunk: int) -> int:
        return PIECE_BYTES

    def _read(self, file: BinaryIO, shape: Shape, slices: Slices) -> Array:
        values = np.empty([span.stop - span.start for span in slices], self.dtype)
        line = shape[-1] * self.dtype.itemsize
        if values.ndim == 1 or values.shape[-1] == shape[-1] or line > SHORT_LINE:
            return self._fill(file, shape, [span.start for span in slices], values)
        step = max(1, PIECE_BYTES // (line * math.prod(values.shape[1:-1])))
        for start in range(0, len(values), step):
            piece = values[start : start + step]
            corner = [slices[0].start + start, *(span.start for span in slices[1:-1]), 0]
            lines = np.empty((*piece.shape[:-1], shape[-1]), self.dtype)
            piece[...] = self._fill(file, shape, corner, lines)[..., slices[-1]]
        return values

    def _fill(self, file: BinaryIO, shape: Shape, corner: list[int], values: Array) -> Array:
        """One read for each run of values that lie together in the file."""
        last_cut = max((axis for axis, n in enumerate(shape) if values.shape[axis] != n), default=0)
        strides = [math.prod(shape[axis + 1 :]) * self.dtype.itemsize for axis in range(len(shape))]
        first = self.offset + sum(map(math.prod, zip(corner, strides, strict=True)))
        for index in np.ndindex(values.shape[:last_cut]):
            file.seek(first + sum(map(math.prod, zip(index, strides, strict=False))))
            run = values[index].reshape(-1).view(np.uint8)
            if file.readinto(run) != run.size:  # type: ignore[attr-defined]
                raise damaged(self.name, "a .npy file", "it ends early")
        return values


def npy_array(location: Location) -> NpyArray:
    with open_binary(location) as file:
        try:
            old = npy_format.read_magic(file) == (1, 0)
            header = npy_format.read_array_header_1_0 if old else npy_format.read_array_header_2_0
            shape, fortran_order, dtype = header(file)
        except (ValueError, TokenError) as fault:
            raise damaged(location, "a .npy file", fault) from None
        offset, size = file.tell(), file.seek(0, 2)
    needed = offset + math.prod(shape) * dtype.itemsize
    if size < needed and not dtype.hasobject:
        raise damaged(location, "a .npy file", f"it has {size:,} bytes of {needed:,}")
    chunks = (1,) * len(shape)
    if fortran_order and len(shape) > 2:
        chunks = (*shape[:-2], 1, 1)  # blocks that span the first axes lie together in the file
    return NpyArray(
        name=str(location),
        shape=shape,
        dtype=dtype,
        chunks=chunks,
        location=location,
        offset=offset,
        fortran_order=fortran_order,
    )
