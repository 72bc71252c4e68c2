"""The interface of an array that is read in slices, and of a tree of named arrays.

The arrays that need no further library are here too: NumPy and Dask arrays, and .npy files.
"""

import math
import posixpath
from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace
from tokenize import TokenError
from typing import Any, BinaryIO, Self

import numpy as np
from numpy.lib import format as npy_format

from bigfkc.errors import InputError
from bigfkc.storage.blocks import Shape
from bigfkc.storage.places.base import digest_objects
from bigfkc.storage.places.location import Location, make_damaged_error, open_binary
from bigfkc.values import Array

Slices = tuple[slice, ...]  # one for each axis, each with a start and a stop

SPARSE_ENCODINGS = ("csr_matrix", "csc_matrix")
_MAX_ALIAS_STEPS = 16  # Links may lead to further links, and can form a circle.
_SHORT_LINE_BYTES = 2**14  # Reading all of such a line of a raw file is quicker than seeking within it.
_RAW_BUFFER_BYTES = 2**22


@dataclass(frozen=True)
class ChunkListing:
    """What a listing of an array's stored objects shows: their digest, and which chunks are absent."""

    digest: str | None = None
    warnings: tuple[str, ...] = ()
    absent: Array | None = None  # a flag for each chunk, or None if all are present
    chunks: Shape = ()  # the shape of those chunks
    versions: Array | None = None  # of each object, if each holds a chunk or a shard; 0 for an absent one
    object_shape: Shape = ()  # of that chunk or shard

    @classmethod
    def from_flags(cls, digest: str | None, name: str, fill: Any, absent: Array, chunks: Shape) -> Self:
        if not absent.any():
            return cls(digest, chunks=chunks)
        warning = (
            f"{absent.sum():,} of {absent.size:,} chunks of {name} are absent: the copy is incomplete, or "
            f"their writer left them out for holding only {fill}. Rows that lie wholly in them are missing "
            f"rows, unless --absent-chunks is fill; their other cells read as {fill}."
        )
        return cls(digest, (warning,), absent, chunks)


@dataclass(frozen=True, eq=False, kw_only=True)
class StoredArray(ABC):
    """An N-dimensional array that is read in slices, wherever it is kept."""

    name: str  # for messages
    shape: Shape
    dtype: np.dtype[Any]
    chunks: Shape  # the part that is decoded at once; all ones if any range is cheap to read
    dims: tuple[str, ...] | None = None
    attrs: dict[str, Any] = field(default_factory=dict)
    default_fill: Any = None  # a value that marks a missing cell, although no attribute declares it
    feature_dim: str | None = None  # where the format puts the features; "" if the array is one feature
    location: Location | None = None
    library_bytes: int = 0
    applies_nodata: bool = False  # whether `read` has already applied the user's --nodata

    @abstractmethod
    def read(self, slices: Slices) -> Array:
        """Return the stored values. Raise InputError for damaged data, and OSError for a transient error."""

    @property
    def is_numeric(self) -> bool:
        return self.dtype.kind in "biuf"

    def read_whole(self) -> Array:
        return self.read(tuple(slice(0, length) for length in self.shape))

    def part(self, slices: Slices) -> "StoredArray":
        """Return an array that can read at least these slices, and is cheap to send to a worker."""
        return self

    def scratch_bytes(self, wanted: int, decoded: int, chunk: int) -> int:
        """Return the memory that a read needs besides its result.

        The arguments are the bytes of the result, of all the chunks that it touches, and of one chunk.
        """
        return 2 * chunk

    def list_chunks(self) -> ChunkListing:
        """List the array's stored objects, without reading them."""
        return ChunkListing(digest_objects(self.location.entries()) if self.location else None)

    def check_visible(self) -> None:
        """Raise an error if this process cannot reach the array."""
        if self.location is not None:
            require_exists(self.location)


@dataclass(frozen=True, eq=False)
class Tree:
    """A container of named arrays: a Zarr group, an HDF5 file, or an xarray or AnnData object."""

    name: str
    arrays: dict[str, StoredArray]  # by path
    groups: dict[str, dict[str, Any]] = field(default_factory=dict)  # attributes by path; the root's is ""
    location: Location | None = None
    unreadable: dict[str, str] = field(default_factory=dict)  # why a member could not be opened, by path
    images: dict[str, str] = field(default_factory=dict)  # each pyramid's finest level, by its group's path
    aliases: dict[str, str] = field(default_factory=dict)  # the target of each HDF5 link, by path

    def resolve_links(self, path: str) -> str:
        for _ in range(_MAX_ALIAS_STEPS):
            if alias := next((name for name in self.aliases if f"{path}/".startswith(f"{name}/")), None):
                path = (self.aliases[alias] + path.removeprefix(alias)).strip("/")
        return path

    def require_readable(self, *paths: str) -> None:
        """Raise InputError if any path is, holds or lies in a member that could not be opened."""
        for member, cause in self.unreadable.items():
            if any(f"{member}/".startswith(f"{path}/") or path.startswith(f"{member}/") for path in paths):
                raise InputError(
                    f"{member} in {self.name} cannot be read ({cause}). Restore it or install its codec, or "
                    "choose other arrays with --array or --columns."
                )

    def encoding(self, path: str) -> str | None:
        """Return a group's `encoding-type`, with which AnnData says how it is to be read."""
        return self.groups.get(path, {}).get("encoding-type")

    def list_arrays(self, group: str) -> dict[str, StoredArray]:
        """Return the arrays that lie directly in a group, by name."""
        members = ((*posixpath.split(path), array) for path, array in self.arrays.items())
        return {name: array for parent, name, array in members if parent == group}

    def list_matrices(self) -> list[str]:
        """Return the paths of the numeric arrays and the sparse matrices."""
        sparse = [path for path in self.groups if self.encoding(path) in SPARSE_ENCODINGS]
        dense = (path for path, array in self.arrays.items() if array.is_numeric and array.shape)
        return sorted([*sparse, *(path for path in dense if posixpath.dirname(path) not in sparse)])

    def describe(self, path: str) -> str:
        """Return a member's path and shape, for messages."""
        shape = self.arrays[path].shape if path in self.arrays else self.groups[path].get("shape", ())
        return f"{path} ({' x '.join(map(str, shape))})" if len(shape) else path


def require_exists(location: Location) -> None:
    if next(location.entries(), None) is None:
        raise FileNotFoundError(f"{location} does not exist")


def get_origin(slices: Slices) -> Shape:
    return tuple(span.start for span in slices)


def shift_slices(slices: Slices, origin: Shape) -> Slices:
    """Return the slices as they are counted from `origin`."""
    return tuple(slice(span.start - at, span.stop - at) for span, at in zip(slices, origin, strict=True))


def choose_compute_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Return the nearest type that compiled code takes: not boolean, byte-swapped or of an odd width."""
    if dtype.kind == "b":
        return np.dtype(np.uint8)
    if dtype.kind == "f":
        return np.dtype(np.float32 if dtype.itemsize <= 4 else np.float64)
    return dtype.newbyteorder("=")


def get_netcdf_fill(dtype: np.dtype[Any]) -> Any:
    """Return what NetCDF stores in an unwritten cell. Bytes get None: they have no value to spare."""
    if dtype.kind == "f":
        return 9.969209968386869e36
    if dtype.kind not in "iu" or dtype.itemsize == 1:
        return None
    margin = 1 if dtype.itemsize == 8 else 0
    return np.iinfo(dtype).min + 1 + margin if dtype.kind == "i" else np.iinfo(dtype).max - margin


@dataclass(frozen=True, eq=False, kw_only=True)
class MemoryArray(StoredArray):
    data: Any
    origin: Shape  # where `data` begins in the whole array, since a worker is sent only a part

    def read(self, slices: Slices) -> Array:
        return _fill_masked(self._slice(slices), self.dtype)

    def part(self, slices: Slices) -> StoredArray:
        return replace(self, data=self._slice(slices), origin=get_origin(slices))

    def scratch_bytes(self, wanted: int, decoded: int, chunk: int) -> int:
        return 0

    def _slice(self, slices: Slices) -> Any:
        return self.data[shift_slices(slices, self.origin)]


@dataclass(frozen=True, eq=False, kw_only=True)
class _DaskArray(MemoryArray):
    client: Any = None  # of the cluster that holds the chunks, if the array was persisted on one

    def read(self, slices: Slices) -> Array:
        from dask.local import get_sync

        # Blocks are already read in parallel, and a second level of parallelism would multiply the memory.
        values = self._slice(slices).compute(scheduler=self.client or get_sync)
        return _fill_masked(values.toarray() if hasattr(values, "toarray") else values, self.dtype)

    def part(self, slices: Slices) -> StoredArray:
        import dask
        from dask.array import from_array

        if self.client is not None:  # Neither a client nor its futures can be sent inside a task.
            values = self.read(slices)
            piece = from_array(values, chunks=values.shape, name=False)
        else:
            (piece,) = dask.optimize(self._slice(slices))  # This drops the chunks outside the slices.
        return replace(self, data=piece, origin=get_origin(slices), client=None)

    def scratch_bytes(self, wanted: int, decoded: int, chunk: int) -> int:
        return wanted + 2 * chunk


def is_dask(data: Any) -> bool:
    return hasattr(data, "__dask_graph__") and hasattr(data, "numblocks")


def wrap_array(data: Any, name: str = "the array", **fields: Any) -> StoredArray:
    """Wrap a Dask array, or anything that NumPy can turn into an array. `fields` are `StoredArray`'s."""
    if is_dask(data):
        return _wrap_dask_array(data, name, fields)
    try:
        values = data if isinstance(data, np.ma.MaskedArray) else np.asarray(data)
    except (TypeError, ValueError) as error:
        raise InputError(f"Cannot use {name}: {error} Pass rows of equal length.") from None
    return MemoryArray(
        name=name,
        shape=values.shape,
        dtype=_choose_filled_dtype(values),
        chunks=(1,) * values.ndim,
        data=values,
        origin=(0,) * values.ndim,
        **fields,
    )


def _wrap_dask_array(data: Any, name: str, fields: dict[str, Any]) -> StoredArray:
    if np.isnan(data.shape).any():
        raise InputError(f"The chunk sizes of {name} are unknown. Call its compute_chunk_sizes() first.")
    layers = (layer for layer in data.dask.layers.values() if layer.is_materialized())
    futures = (task for layer in layers for task in layer.values() if hasattr(task, "add_done_callback"))
    return _DaskArray(
        name=name,
        shape=data.shape,
        dtype=_choose_filled_dtype(data._meta),
        chunks=tuple(max(1, length) for length in data.chunksize),
        data=data,
        origin=(0,) * data.ndim,
        client=getattr(next(futures, None), "client", None),
        **fields,
    )


def _choose_filled_dtype(values: Any) -> np.dtype[Any]:
    """Return the array's type, widened to hold NaN if the array is masked."""
    if isinstance(values, np.ma.MaskedArray) and values.dtype.kind in "biuf":
        return np.promote_types(choose_compute_dtype(values.dtype), np.float32)
    return values.dtype


def _fill_masked(values: Any, dtype: np.dtype[Any]) -> Array:
    if isinstance(values, np.ma.MaskedArray):
        return np.ma.filled(values.astype(np.promote_types(dtype, np.float32)), np.nan)
    return np.asarray(values)


@dataclass(frozen=True, eq=False, kw_only=True)
class RawArray(StoredArray):
    """Values that lie uncompressed in a file, after any header.

    `np.memmap` is not used, because mapped pages count as resident memory.
    """

    location: Location
    offset: int  # of the first value in the file
    kind: str  # of the file, for messages, as in "a .npy file"
    fortran_order: bool = False

    def read(self, slices: Slices) -> Array:
        with open_binary(self.location) as file:
            if self.fortran_order:
                return self._read_c_order(file, self.shape[::-1], slices[::-1]).T
            return self._read_c_order(file, self.shape, slices)

    def scratch_bytes(self, wanted: int, decoded: int, chunk: int) -> int:
        return _RAW_BUFFER_BYTES

    def _read_c_order(self, file: BinaryIO, shape: Shape, slices: Slices) -> Array:
        values = np.empty([span.stop - span.start for span in slices], self.dtype)
        line_bytes = shape[-1] * self.dtype.itemsize
        if values.ndim == 1 or values.shape[-1] == shape[-1] or line_bytes > _SHORT_LINE_BYTES:
            return self._read_into(file, shape, get_origin(slices), values)
        # Read whole lines along the last axis, a buffer at a time, and keep the wanted part of each.
        step = max(1, _RAW_BUFFER_BYTES // (line_bytes * math.prod(values.shape[1:-1])))
        for start in range(0, len(values), step):
            piece = values[start : start + step]
            origin = (slices[0].start + start, *get_origin(slices[1:-1]), 0)
            lines = np.empty((*piece.shape[:-1], shape[-1]), self.dtype)
            piece[...] = self._read_into(file, shape, origin, lines)[..., slices[-1]]
        return values

    def _read_into(self, file: BinaryIO, shape: Shape, origin: Shape, out: Array) -> Array:
        """Fill `out` from `origin` on, with one read for each run of values that is contiguous on disk."""
        last_partial_axis = max((axis for axis, n in enumerate(shape) if out.shape[axis] != n), default=0)
        strides = [math.prod(shape[axis + 1 :]) * self.dtype.itemsize for axis in range(len(shape))]
        first_byte = self.offset + sum(map(math.prod, zip(origin, strides, strict=True)))
        for index in np.ndindex(out.shape[:last_partial_axis]):
            file.seek(first_byte + sum(map(math.prod, zip(index, strides, strict=False))))
            run = out[index].reshape(-1).view(np.uint8)
            if file.readinto(run) != run.size:  # type: ignore[attr-defined]
                raise make_damaged_error(self.name, self.kind, "it ends early")
        return out


def open_npy(location: Location) -> StoredArray:
    """Open a .npy file, whose header NumPy parses."""
    with open_binary(location) as file:
        try:
            if npy_format.read_magic(file) == (1, 0):
                shape, fortran_order, dtype = npy_format.read_array_header_1_0(file)
            else:
                shape, fortran_order, dtype = npy_format.read_array_header_2_0(file)
        except (ValueError, TokenError) as error:
            raise make_damaged_error(location, "a .npy file", error) from None
        offset = file.tell()
        size = file.seek(0, 2)
    needed = offset + math.prod(shape) * dtype.itemsize
    if size < needed and not dtype.hasobject:
        raise make_damaged_error(location, "a .npy file", f"it has {size:,} bytes of {needed:,}")
    chunks = (1,) * len(shape)
    if fortran_order and len(shape) > 2:
        chunks = (*shape[:-2], 1, 1)  # Blocks that span the first axes are contiguous in the file.
    return RawArray(
        name=str(location),
        shape=shape,
        dtype=dtype,
        chunks=chunks,
        location=location,
        offset=offset,
        kind="a .npy file",
        fortran_order=fortran_order,
    )
