"""One Zarr array, version 2 or 3.

MERGED storage.formats.arrays.zarr_group: A Zarr group as a tree of arrays.

MERGED storage.formats.arrays.zarr_chunks: Plainly encoded chunks in a local folder, decoded on the calling thread.

Against Zarr's own pipeline that saves 15% of the CPU time on zstd chunks of 8 MiB, half on chunks of 512 KiB,
and three quarters on chunks of 32 KiB. Anything unusual, damage included, is left to Zarr.
"""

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
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, Self

import numcodecs
import numpy as np
import zarr
from zarr.storage import LocalStore, MemoryStore

from bigfkc.errors import InputError, without_secrets
from bigfkc.storage.formats.arrays import ChunkListing, Slices, StoredArray, Tree, memory_array
from bigfkc.storage.places.base import Digest, joined_digest, objects_digest, summaries
from bigfkc.storage.places.bucket import bucket_faults
from bigfkc.storage.places.location import PARTIAL, Entry, Folder, Location, damaged, locate
from bigfkc.values import Array

_UNWRITTEN = 0xA5  # marks the last byte of a buffer
_COMPRESSORS = ("zstd", "blosc", "gzip")  # their streams describe themselves, so settings do not matter


@dataclass(frozen=True)
class PlainChunks:
    folder: Path
    key: Callable[[tuple[int, ...]], str]
    shape: tuple[int, ...]  # of a chunk
    dtype: np.dtype[Any]
    codec: Any  # None if the chunks are not compressed

    @classmethod
    def of(cls, array: Any, folder: Path) -> Self | None:
        metadata, dtype = array.metadata.to_dict(), np.dtype(array.dtype)
        if dtype.kind not in "biuf":
            return None
        if metadata["zarr_format"] == 2:
            plain = metadata["order"] == "C" and not metadata["filters"]
            names = [metadata["compressor"]["id"]] if metadata["compressor"] else []
        else:
            first, *later = metadata["codecs"]
            plain = first["name"] == "bytes" and not metadata.get("storage_transformers")
            dtype = dtype.newbyteorder(">" if first.get("configuration", {}).get("endian") == "big" else "<")
            names = [codec["name"] for codec in later]
        if not plain or len(names) > 1 or not set(names) <= set(_COMPRESSORS):
            return None
        codec = numcodecs.get_codec({"id": names[0]}) if names else None
        return cls(folder, array.metadata.encode_chunk_key, array.chunks, dtype, codec)

    def read(self, slices: Slices) -> Array | None:
        """None if a chunk is absent or does not decode to its shape."""
        values = np.empty([span.stop - span.start for span in slices], self.dtype.newbyteorder("="))
        for index, piece in chunks_under(slices, self.shape):
            corner = [i * n for i, n in zip(index, self.shape, strict=True)]
            target = values[_from(piece, [span.start for span in slices])]
            try:
                stored = (self.folder / self.key(index)).read_bytes()
                if not self._decode_in_place(stored, target):
                    decoded = self.codec.decode(stored) if self.codec else stored
                    target[...] = np.frombuffer(decoded, self.dtype).reshape(self.shape)[_from(piece, corner)]
            except Exception:  # each codec has exception types of its own
                return None
        return values

    def _decode_in_place(self, stored: bytes, target: Array) -> bool:
        """Decode a whole chunk without a copy, and say whether that surely filled the target."""
        is_whole = target.shape == self.shape and target.flags.c_contiguous and target.dtype == self.dtype
        if not (self.codec and is_whole):
            return False
        # A codec does not say how much it wrote, so a chunk that is too short would go unnoticed.
        room = target.reshape(-1).view(np.uint8)
        room[-1] = _UNWRITTEN
        self.codec.decode(stored, room)
        return bool(room[-1] != _UNWRITTEN)


def chunks_under(slices: Slices, shape: tuple[int, ...]) -> Iterator[tuple[tuple[int, ...], Slices]]:
    """The index of each chunk that the slices meet, and their part inside it."""
    spans = (range(s.start // n, -(-s.stop // n)) for s, n in zip(slices, shape, strict=True))
    for index in itertools.product(*spans):
        inside = zip(slices, index, shape, strict=True)
        yield index, tuple(slice(max(s.start, i * n), min(s.stop, (i + 1) * n)) for s, i, n in inside)


def _from(slices: Slices, corner: list[int]) -> Slices:
    return tuple(slice(s.start - at, s.stop - at) for s, at in zip(slices, corner, strict=True))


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


METADATA = ("zarr.json", ".zarray", ".zgroup")
FAULTS = (ValueError, KeyError, TypeError)  # Zarr's, for broken metadata and for an unknown codec or type


def zarr_tree(group: Any, location: Location | None, *, lenient: bool = False) -> Tree:
    """If `lenient`, a member that cannot be opened is listed as unreadable, and is no error."""
    tree = Tree(str(location or "the Zarr group"), {}, {}, location)

    def add(path: str, node: Any) -> None:
        place = location and location / path
        if isinstance(node, zarr.Array):
            tree.arrays[path] = zarr_array(node, place)
            return
        tree.groups[path] = dict(node.attrs)
        try:
            members = dict(node.members())
        except FAULTS as fault:
            if not lenient or place is None:
                raise damaged(f"The metadata of an array in {tree.name}", "Zarr", fault) from None
            members = {}
            for name in place.children():
                try:
                    members[name] = node[name]
                except FAULTS as fault:
                    if any((place / name).get(key) is not None for key in METADATA):
                        tree.unreadable[posixpath.join(path, name)] = str(fault)
        for name in sorted(members):
            add(posixpath.join(path, name), members[name])

    with warnings.catch_warnings(), bucket_faults(tree.name):
        warnings.simplefilter("ignore")  # about stray files, which do no harm
        add("", group)
    return tree
