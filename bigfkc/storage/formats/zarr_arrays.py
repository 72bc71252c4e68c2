"""Zarr arrays and groups, of version 2 or 3."""

import asyncio
import errno
import gzip
import itertools
import math
import operator
import posixpath
import re
import uuid
import warnings
from array import array
from collections.abc import Awaitable, Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, Self

import numcodecs
import numpy as np
import zarr
from zarr.abc.store import RangeByteRequest, SuffixByteRequest
from zarr.codecs import Crc32cCodec
from zarr.core.sync import sync
from zarr.storage import LocalStore, MemoryStore

from bigfkc.errors import InputError, without_secrets
from bigfkc.storage.formats.arrays import (
    ChunkListing,
    Slices,
    StoredArray,
    Tree,
    get_origin,
    shift_slices,
    wrap_array,
)
from bigfkc.storage.formats.recognise import ZARR_METADATA
from bigfkc.storage.places.base import (
    Digest,
    digest_entry,
    digest_objects,
    join_digests,
    summarise_entries,
    to_version,
)
from bigfkc.storage.places.bucket import translate_bucket_errors
from bigfkc.storage.places.location import (
    PARTIAL,
    Entry,
    Folder,
    Location,
    Memory,
    locate,
    make_damaged_error,
)
from bigfkc.values import Array

_CHUNK_KEY = re.compile(r"(c[./])?\d+([./]\d+)*|c")
_REMEDY = "Restore it from a copy, or write the array again."
_METADATA_ERRORS = (ValueError, KeyError, TypeError)  # Zarr's, for bad metadata or an unknown codec or type
_PLAIN_COMPRESSORS = ("zstd", "blosc", "gzip")  # Their streams describe themselves, so need no settings.
_SENTINEL_BYTE = 0xA5
_REQUESTS_AT_ONCE = 64


@dataclass(frozen=True, eq=False, kw_only=True)
class ZarrArray(StoredArray):
    stored_chunks: tuple[int, ...]  # the part that is stored as one object: a shard, or else a chunk
    fill_value: Any
    handle: Any = None  # the open array, if it is in memory or has no location to open it from
    cache_key: str = field(default_factory=lambda: uuid.uuid4().hex)  # see `_open_cached`

    @property
    def array(self) -> Any:
        return _open_cached(self.location, self.cache_key) if self.handle is None else self.handle

    def read(self, slices: Slices) -> Array:
        if isinstance(self.location, Folder):
            plain_chunks = _open_plain_chunks(self.location, self.cache_key)
            values = plain_chunks.read(slices) if plain_chunks else None
            if values is not None:
                return values
        outcome = self._try_read(slices)
        if isinstance(outcome, Exception):
            raise self._locate_damage(slices, outcome)
        return outcome

    def part(self, slices: Slices) -> StoredArray:
        if self.location is None and isinstance(self.handle.store, MemoryStore):
            piece = wrap_array(self.read(slices), self.name)
            return replace(piece, shape=self.shape, origin=get_origin(slices))  # type: ignore[call-arg]
        return self

    def scratch_bytes(self, wanted: int, decoded: int, chunk: int) -> int:
        # Each chunk is held encoded and decoded, and the heaps of Zarr's threads keep as much again.
        if self.stored_chunks != self.chunks:
            return wanted + 3 * decoded  # The wanted part of a shard is assembled before it is copied out.
        return 3 * min(decoded, chunk * zarr.config.get("async.concurrency"))

    def list_chunks(self) -> ChunkListing:
        digest, versions = self._list_objects() if self.location else (None, None)
        with translate_bucket_errors(self.name):
            absent = _find_absent_chunks(self.array, versions)
        listing = ChunkListing.from_flags(digest, self.name, self.fill_value, absent, self.chunks)
        return replace(listing, versions=versions, object_shape=self.stored_chunks)

    def _list_objects(self) -> tuple[Digest, Array]:
        """Return the digest of the array's objects, and the version of each chunk or shard."""
        assert self.location is not None
        versions = np.zeros(_count_chunks(self.shape, self.stored_chunks), np.int64)
        summarise = partial(_summarise_entries, self.name, versions.shape)
        parts = summarise_entries(self.location, summarise, self.check_visible, versions.size)
        for _, present, their_versions in parts:
            versions.flat[present] = their_versions
        return join_digests([digest for digest, _, _ in parts]), versions

    def check_visible(self) -> None:
        _ = self.array

    def _try_read(self, slices: Slices) -> Array | Exception:
        """Return the values, or the error that shows them to be damaged. Raise any other error."""
        array = self.array
        try:
            with translate_bucket_errors(self.name):
                return np.asarray(array[slices])
        except gzip.BadGzipFile as error:  # This is an OSError, but not a transient one.
            return error
        except (InputError, MemoryError):
            raise
        except OSError as error:
            if error.errno == errno.EINVAL:  # A seek failed in a shard that is shorter than its index.
                return error
            raise
        except Exception as error:  # Each codec has exception types of its own.
            return error

    def _locate_damage(self, slices: Slices, error: Exception) -> InputError:
        """Return an error that names the first chunk that cannot be read."""
        for index, piece in iter_chunks(slices, self.stored_chunks):
            if isinstance(self._try_read(piece), Exception):
                key = self.array.metadata.encode_chunk_key(index)
                return InputError(f"Chunk {key} of {self.name} is damaged ({error}). {_REMEDY}")
        return InputError(f"{self.name} is damaged ({error}). {_REMEDY}")


@dataclass(frozen=True)
class PlainChunks:
    """Plainly encoded chunks in a local folder, which are decoded on the calling thread.

    Compared with Zarr's own pipeline, this saves 15% of the CPU time on zstd chunks of 8 MiB, half on chunks
    of 512 KiB, and three quarters on chunks of 32 KiB. Anything unusual, damage included, is left to Zarr.
    """

    folder: Path
    encode_key: Callable[[tuple[int, ...]], str]
    shape: tuple[int, ...]  # of a chunk
    dtype: np.dtype[Any]
    codec: Any  # None if the chunks are not compressed

    @classmethod
    def from_array(cls, array: Any, folder: Path) -> Self | None:
        """Return the reader, or None if the array is not plainly encoded."""
        metadata = array.metadata.to_dict()
        dtype = np.dtype(array.dtype)
        if dtype.kind not in "biuf":
            return None
        if metadata["zarr_format"] == 2:
            is_plain = metadata["order"] == "C" and not metadata["filters"]
            compressors = [metadata["compressor"]["id"]] if metadata["compressor"] else []
        else:
            first, *later = metadata["codecs"]
            is_plain = first["name"] == "bytes" and not metadata.get("storage_transformers")
            dtype = dtype.newbyteorder(">" if first.get("configuration", {}).get("endian") == "big" else "<")
            compressors = [codec["name"] for codec in later]
        if not is_plain or len(compressors) > 1 or not set(compressors) <= set(_PLAIN_COMPRESSORS):
            return None
        codec = numcodecs.get_codec({"id": compressors[0]}) if compressors else None
        return cls(folder, array.metadata.encode_chunk_key, array.chunks, dtype, codec)

    def read(self, slices: Slices) -> Array | None:
        """Return the values, or None if a chunk is absent or does not decode to its shape."""
        values = np.empty([span.stop - span.start for span in slices], self.dtype.newbyteorder("="))
        for index, piece in iter_chunks(slices, self.shape):
            chunk_origin = tuple(i * n for i, n in zip(index, self.shape, strict=True))
            target = values[shift_slices(piece, get_origin(slices))]
            try:
                stored = (self.folder / self.encode_key(index)).read_bytes()
                if not self._decode_in_place(stored, target):
                    decoded = self.codec.decode(stored) if self.codec else stored
                    in_chunk = shift_slices(piece, chunk_origin)
                    target[...] = np.frombuffer(decoded, self.dtype).reshape(self.shape)[in_chunk]
            except Exception:  # Each codec has exception types of its own.
                return None
        return values

    def _decode_in_place(self, stored: bytes, target: Array) -> bool:
        """Decode a whole chunk without a copy, and return whether that certainly filled the target."""
        is_whole = target.shape == self.shape and target.flags.c_contiguous and target.dtype == self.dtype
        if not (self.codec and is_whole):
            return False
        # A codec does not say how much it wrote, so mark the last byte to notice a chunk that is too short.
        buffer = target.reshape(-1).view(np.uint8)
        buffer[-1] = _SENTINEL_BYTE
        self.codec.decode(stored, buffer)
        return bool(buffer[-1] != _SENTINEL_BYTE)


def open_node(location: Location) -> Any:
    """Open the Zarr array or group at a location. Consolidated metadata may be stale, so it is not used."""
    try:
        with translate_bucket_errors(location):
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
    except Exception as error:
        raise InputError(f"The Zarr metadata of {location} cannot be read ({error}). {_REMEDY}") from None


def locate_node(node: Any) -> Location | None:
    """Return where a caller's array or group is stored, or None if that is not a local folder."""
    return locate(node.store.root / node.path) if isinstance(node.store, LocalStore) else None


def wrap_zarr_array(array: Any, location: Location | None) -> ZarrArray:
    attrs = dict(array.attrs)
    dims = attrs.pop("_ARRAY_DIMENSIONS", None)
    if dims is not None and array.metadata.zarr_format == 2 and array.fill_value is not None:
        attrs.setdefault("_FillValue", array.fill_value)  # In version 2, xarray stores it as the fill value.
    dims = dims or getattr(array.metadata, "dimension_names", None) or ()
    has_dims = array.ndim and all(dims) and len(set(dims)) == array.ndim
    return ZarrArray(
        name=str(location) if location else without_secrets(f"the Zarr array {array.path}".strip()),
        shape=array.shape,
        dtype=np.dtype(array.dtype),
        chunks=array.chunks,
        stored_chunks=array.shards or array.chunks,
        fill_value=array.fill_value or 0,
        dims=tuple(dims) if has_dims else None,
        attrs=attrs,
        location=location,
        handle=array if location is None or isinstance(location, Memory) else None,
    )


def wrap_zarr_group(group: Any, location: Location | None, *, lenient: bool = False) -> Tree:
    """Return a group as a tree. If `lenient`, a member that cannot be opened is listed as unreadable."""
    tree = Tree(str(location or "the Zarr group"), {}, {}, location)

    def open_members_one_by_one(path: str, node: Any, folder: Location) -> dict[str, Any]:
        members = {}
        for name in folder.children():
            try:
                members[name] = node[name]
            except _METADATA_ERRORS as error:
                if any((folder / name).get(key) is not None for key in ZARR_METADATA):
                    tree.unreadable[posixpath.join(path, name)] = str(error)
        return members

    def add(path: str, node: Any) -> None:
        folder = location and location / path
        if isinstance(node, zarr.Array):
            tree.arrays[path] = wrap_zarr_array(node, folder)
            return
        tree.groups[path] = dict(node.attrs)
        try:
            members = dict(node.members())
        except _METADATA_ERRORS as error:
            if not lenient or folder is None:
                raise make_damaged_error(f"The metadata of an array in {tree.name}", "Zarr", error) from None
            members = open_members_one_by_one(path, node, folder)
        for name in sorted(members):
            add(posixpath.join(path, name), members[name])

    with warnings.catch_warnings(), translate_bucket_errors(tree.name):
        warnings.simplefilter("ignore")  # Zarr warns about stray files, which do no harm.
        add("", group)
    return tree


def iter_chunks(slices: Slices, shape: tuple[int, ...]) -> Iterator[tuple[tuple[int, ...], Slices]]:
    """Yield the index of each chunk of this shape that the slices meet, and the slices clipped to it."""
    index_ranges = (range(s.start // n, -(-s.stop // n)) for s, n in zip(slices, shape, strict=True))
    for index in itertools.product(*index_ranges):
        axes = zip(slices, index, shape, strict=True)
        yield index, tuple(slice(max(s.start, i * n), min(s.stop, (i + 1) * n)) for s, i, n in axes)


def _count_chunks(shape: tuple[int, ...], chunks: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(-(-length // step) for length, step in zip(shape, chunks, strict=True))


def _find_absent_chunks(array: Any, versions: Array | None) -> Array:
    """Flag each chunk that was never written. A store that has not been listed is asked for each object."""
    if versions is None:
        counts = _count_chunks(array.shape, array.shards or array.chunks)
        exists = _request_objects(array, np.ndindex(*counts), lambda path: path.exists())
        is_stored = np.fromiter(exists, bool).reshape(counts)
    else:
        is_stored = np.asarray(versions != 0)
    if not array.shards:
        return np.asarray(~is_stored)

    # A shard has an index of two 64-bit numbers for each of its chunks, in which every bit is set if the
    # chunk is absent. That holds in either byte order, and a checksum may follow.
    (codec,) = array.metadata.codecs
    per_shard = _count_chunks(array.shards, array.chunks)
    n_checksums = sum(isinstance(each, Crc32cCodec) for each in codec.index_codecs)
    n_bytes = 16 * math.prod(per_shard) + 4 * n_checksums
    is_at_start = codec.to_dict()["configuration"]["index_location"] == "start"
    byte_range = RangeByteRequest(0, n_bytes) if is_at_start else SuffixByteRequest(n_bytes)
    absent = np.ones(np.multiply(is_stored.shape, per_shard), bool)
    shards = list(map(tuple, np.argwhere(is_stored).tolist()))
    indexes = _request_objects(array, shards, lambda path: _read_shard_index(path, byte_range))
    for shard, index in zip(shards, indexes, strict=True):
        place = tuple(slice(at * count, (at + 1) * count) for at, count in zip(shard, per_shard, strict=True))
        absent[place] = False  # A shard that is too short is reported as damaged when it is read.
        if len(index) == n_bytes:
            offsets = np.frombuffer(index, np.uint64, 2 * math.prod(per_shard))[::2]
            absent[place] = (offsets == np.iinfo(np.uint64).max).reshape(per_shard)
    return absent[tuple(map(slice, _count_chunks(array.shape, array.chunks)))]


async def _read_shard_index(path: Any, byte_range: Any) -> bytes:
    content = await path.get(byte_range=byte_range)
    return content.to_bytes() if content else b""


def _request_objects(
    array: Any, indices: Iterable[tuple[int, ...]], request: Callable[[Any], Awaitable[Any]]
) -> Iterator[Any]:
    """Yield the answer to a request for each of these chunks or shards. Several are under way at once."""

    async def gather(batch: list[tuple[int, ...]]) -> list[Any]:
        paths = (array.store_path / array.metadata.encode_chunk_key(index) for index in batch)
        return await asyncio.gather(*map(request, paths))

    remaining = iter(indices)
    while batch := list(itertools.islice(remaining, _REQUESTS_AT_ONCE)):
        yield from sync(gather(batch))


def _summarise_entries(
    name: str, chunk_grid: tuple[int, ...], entries: Iterator[Entry]
) -> tuple[Digest, Array, Array]:
    """Return the digest of an array's objects, and the flat index and version of each chunk among them."""
    present = array("q")
    versions = array("q")
    strides = [math.prod(chunk_grid[axis + 1 :]) for axis in range(len(chunk_grid))]

    def record_chunks() -> Iterator[Entry]:
        for entry in entries:
            if _CHUNK_KEY.fullmatch(entry.key):
                index = list(map(int, re.findall(r"\d+", entry.key))) if chunk_grid else []
                if len(index) == len(chunk_grid) and all(map(operator.lt, index, chunk_grid)):
                    present.append(sum(map(operator.mul, index, strides)))
                    versions.append(to_version(digest_entry(entry)))
                if not entry.size:  # Zarr would read an empty shard as fill values.
                    raise InputError(f"Chunk {entry.key} of {name} is damaged: it is empty. {_REMEDY}")
            if not entry.key.endswith(PARTIAL):
                yield entry

    digest = digest_objects(record_chunks())
    return digest, np.array(present, np.int64), np.array(versions, np.int64)


@lru_cache(maxsize=256)
def _open_cached(location: Location, cache_key: str) -> Any:
    """Open a node once for each key, so that a long-lived worker never uses an earlier run's metadata."""
    return open_node(location)


@lru_cache(maxsize=256)
def _open_plain_chunks(location: Folder, cache_key: str) -> PlainChunks | None:
    return PlainChunks.from_array(_open_cached(location, cache_key), location.path)
