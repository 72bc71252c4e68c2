"""An N-dimensional array that is read in slices, wherever it is kept."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from bigfkc.storage.blocks import Shape
from bigfkc.storage.places.fingerprint import objects_digest
from bigfkc.storage.places.location import Location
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
