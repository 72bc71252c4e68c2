"""One Zarr array, version 2 or 3."""

import errno
import gzip
import math
import operator
import re
import uuid
from array import array
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from typing import Any

import numpy as np
import zarr
from zarr.storage import LocalStore, MemoryStore

from bigfkc.errors import InputError, without_secrets
from bigfkc.storage.formats.arrays.memory import memory_array
from bigfkc.storage.formats.arrays.stored import ChunkListing, Slices, StoredArray
from bigfkc.storage.formats.arrays.zarr_chunks import PlainChunks, chunks_under
from bigfkc.storage.places.bucket import bucket_faults
from bigfkc.storage.places.fingerprint import Digest, joined_digest, objects_digest
from bigfkc.storage.places.location import PARTIAL, Entry, Folder, Location, locate
from bigfkc.storage.places.long_listing import summaries
from bigfkc.values import Array

CHUNK_KEY = re.compile(r"(c[./])?\d+([./]\d+)*|c")
REMEDY = "Restore it from a copy, or write the array again."


@dataclass(frozen=True, eq=False, kw_only=True)
class ZarrArray(StoredArray):
    stored_chunks: tuple[int, ...]  # the part that is one object: a shard, or else a chunk
    fill_value: Any
    handle: Any = None  # only for a caller's own store, which has no location to open it from
    opening: str = field(default_factory=lambda: uuid.uuid4().hex)

    @property
    def array(self) -> Any:
        return self.handle if self.location is None else _opened(self.location, self.opening)

    def read(self, slices: Slices) -> Array:
        plain = _plain_chunks(self.location, self.opening) if isinstance(self.location, Folder) else None
        if plain and (values := plain.read(slices)) is not None:
            return values
        outcome = self._attempt(slices)
        if isinstance(outcome, Exception):
            raise self._damage(slices, outcome)
        return outcome

    def part(self, slices: Slices) -> StoredArray:
        if self.location is None and isinstance(self.handle.store, MemoryStore):
            origin = tuple(span.start for span in slices)
            return replace(memory_array(self.read(slices), self.name), shape=self.shape, origin=origin)  # type: ignore[call-arg]
        return self

    def scratch_bytes(self, wanted: int, decoded: int, chunk: int) -> int:
        # Each chunk encoded and decoded, and as much again that the heaps of Zarr's threads keep afterwards.
        if self.stored_chunks != self.chunks:
            return wanted + 3 * decoded  # a shard's part is put together before it is copied out
        return 3 * min(decoded, chunk * zarr.config.get("async.concurrency"))

    def survey(self) -> ChunkListing:
        if self.location is None:
            return ChunkListing()
        counts = tuple(-(-n // step) for n, step in zip(self.shape, self.stored_chunks, strict=True))
        absent, among = np.ones(counts, bool), partial(_chunks_among, self.name, counts)
        parts = summaries(self.location, among, self.check_visible, absent.size)
        for _, present in parts:
            absent.flat[present] = False
        digest = joined_digest([part[0] for part in parts])
        return ChunkListing.of(digest, self.name, self.fill_value, absent, self.stored_chunks)

    def check_visible(self) -> None:
        _ = self.array

    def _attempt(self, slices: Slices) -> Array | Exception:
        """The values, or the codec's complaint. Each codec has exception types of its own."""
        array = self.array
        try:
            with bucket_faults(self.name):
                return np.asarray(array[slices])
        except gzip.BadGzipFile as fault:  # an OSError, but not one that passes
            return fault
        except (InputError, MemoryError):
            raise
        except OSError as fault:
            if fault.errno == errno.EINVAL:  # a seek in a shard that is shorter than its index
                return fault
            raise
        except Exception as fault:
            return fault

    def _damage(self, slices: Slices, fault: Exception) -> InputError:
        for index, piece in chunks_under(slices, self.stored_chunks):
            if isinstance(self._attempt(piece), Exception):
                key = self.array.metadata.encode_chunk_key(index)
                return InputError(f"Chunk {key} of {self.name} is damaged ({fault}). {REMEDY}")
        return InputError(f"{self.name} is damaged ({fault}). {REMEDY}")


def _chunks_among(name: str, counts: tuple[int, ...], entries: Iterator[Entry]) -> tuple[Digest, Array]:
    """The digest of an array's objects, and the place of each chunk among them in the flattened grid."""
    present, strides = array("q"), [math.prod(counts[axis + 1 :]) for axis in range(len(counts))]

    def checked() -> Iterator[Entry]:
        for entry in entries:
            if CHUNK_KEY.fullmatch(entry.key):
                index = list(map(int, re.findall(r"\d+", entry.key))) if counts else []
                if len(index) == len(counts) and all(map(operator.lt, index, counts)):
                    present.append(sum(map(operator.mul, index, strides)))
                if not entry.size:  # Zarr would read an empty shard as fill values
                    raise InputError(f"Chunk {entry.key} of {name} is damaged: it is empty. {REMEDY}")
            if not entry.key.endswith(PARTIAL):
                yield entry

    return objects_digest(checked()), np.array(present, np.int64)


def open_node(location: Location) -> Any:
    """The Zarr array or group at a location. Consolidated metadata may be stale, so it is not used."""
    try:
        with bucket_faults(location):
            store = location.zarr_store(read_only=True)
            try:
                return zarr.open_array(store, mode="r")
            except (FileNotFoundError, zarr.errors.NodeTypeValidationError, zarr.errors.ContainsGroupError):
                return zarr.open_group(store, mode="r", use_consolidated=False)
    except (InputError, MemoryError):
        raise
    except FileNotFoundError:
        raise InputError(f"There is no Zarr array or group at {location}. Check the path.") from None
    except OSError:
        raise
    except Exception as fault:
        raise InputError(f"The Zarr metadata of {location} cannot be read ({fault}). {REMEDY}") from None


@lru_cache(maxsize=256)
def _opened(location: Location, opening: str) -> Any:
    """Keyed by the opening too, so that a long-lived worker never reads with an earlier run's metadata."""
    return open_node(location)


@lru_cache(maxsize=256)
def _plain_chunks(location: Folder, opening: str) -> PlainChunks | None:
    return PlainChunks.of(_opened(location, opening), location.path)


def location_of(node: Any) -> Location | None:
    """Where a caller's array or group lies, if that is a local folder."""
    return locate(node.store.root / node.path) if isinstance(node.store, LocalStore) else None


def zarr_array(array: Any, location: Location | None) -> ZarrArray:
    attrs = dict(array.attrs)
    dims = attrs.pop("_ARRAY_DIMENSIONS", None)
    if dims is not None and array.metadata.zarr_format == 2 and array.fill_value is not None:
        attrs.setdefault("_FillValue", array.fill_value)  # where xarray keeps it in version 2
    dims = dims or getattr(array.metadata, "dimension_names", None) or ()
    named = array.ndim and all(dims) and len(set(dims)) == array.ndim
    return ZarrArray(
        name=str(location) if location else without_secrets(f"the Zarr array {array.path}".strip()),
        shape=array.shape,
        dtype=np.dtype(array.dtype),
        chunks=array.chunks,
        stored_chunks=array.shards or array.chunks,
        fill_value=array.fill_value or 0,
        dims=tuple(dims) if named else None,
        attrs=attrs,
        location=location,
        handle=None if location else array,
    )
