"""The result store: a Zarr v3 group whose `bigfkc` attribute, the header, names its run and its status."""

import hashlib
import json
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import zarr
from zarr.codecs import Crc32cCodec
from zarr.errors import ContainsArrayError, ContainsGroupError

from bigfkc.errors import InputError
from bigfkc.storage.blocks import Blocks
from bigfkc.storage.formats.arrays import StoredArray
from bigfkc.storage.formats.cf_conventions import to_strings
from bigfkc.storage.places.base import with_retries
from bigfkc.storage.places.bucket import translate_bucket_errors
from bigfkc.storage.places.location import PARTIAL, Entry, Location, Lock, is_litter
from bigfkc.storage.results.row_arrays import MARKERS, RowArrays
from bigfkc.storage.source import ROW_NAMES, Source
from bigfkc.values import Array, flatten, rebuild

_FORMAT = 1
ROOT_KEY = "zarr.json"
# The attachments: the list of the input's segments, and the index of a pandas frame.
INVENTORY = "inventory"
INDEX = "index"
_HEADER_ATTRIBUTE = "bigfkc"
_WORK_FOLDER = "work"
_MAX_CHUNK_BYTES = 2**21  # of a stored value's arrays
_NAMES_PER_CHUNK = 2**16


@dataclass(frozen=True)
class ResultStore:
    """A result's header and stored values. Only the driver writes them, and only while it holds the lock."""

    location: Location

    @with_retries
    def read_header(self) -> dict[str, Any] | None:
        """Return the `bigfkc` attribute, or None if there is no result here."""
        try:
            header = json.loads(self.location.get(ROOT_KEY) or b"")["attributes"][_HEADER_ATTRIBUTE]
            stored_format = header["format"]
        except (ValueError, KeyError, TypeError):
            return None
        if stored_format != _FORMAT:
            raise InputError(
                f"{self.location} is a result in format {stored_format}, and this version of bigfkc reads "
                f"format {_FORMAT}. Upgrade bigfkc."
            )
        return header

    @with_retries
    def is_vacant(self) -> bool:
        """Return whether there is nothing here but what a run leaves before its first write."""
        names = self.location.children()
        if not names:
            return not any(self.location.entries())  # A single file has an entry, but no children.
        return all(name == Lock.NAME or _is_partial_root(name) or is_litter(name) for name in names)

    def locate_work(self, run: str) -> Location:
        """Return where this run keeps checkpoints and staged input until it is complete."""
        return self.location / f"{_WORK_FOLDER}/{run}"

    @with_retries
    def write_header(self, header: dict[str, Any]) -> None:
        """Replace the header in one write. Any consolidated metadata, which may now go stale, is dropped."""
        attributes = {}
        if self.read_header() is not None:
            attributes = json.loads(self.location.get(ROOT_KEY) or b"")["attributes"]
        self._write_root({"zarr_format": 3, "node_type": "group", "attributes": attributes}, header)

    @with_retries
    def initialise(self, arrays: RowArrays, source: Source, name: str, model: Any) -> None:
        """Clear what an earlier run left, then create empty arrays and store the model under this name."""
        self._remove_all_but(ROOT_KEY, Lock.NAME, _WORK_FOLDER)
        with self._open_for_creating() as group:
            for stale in set(group.attrs) - {_HEADER_ATTRIBUTE}:
                del group.attrs[stale]
        self.save(name, model)
        self.create_arrays(arrays, source)

    def create_arrays(self, arrays: RowArrays, source: Source) -> None:
        """Create the empty per-row arrays, and copy the source's coordinates and the names of its rows."""
        with self._open_for_creating() as group:
            arrays.create(group, source.layout.dims, source.describe_grid(group))
            if source.layout.row_names is not None:
                _copy_row_names(source.layout.row_names, group)

    @with_retries
    def complete(self, header: dict[str, Any], partial_keys: list[str]) -> None:
        """Remove work and partial files, and then, in the last write of all, store the final header."""
        (self.location / _WORK_FOLDER).remove()
        for key in partial_keys:
            (self.location / key).remove()
        with translate_bucket_errors(self.location), warnings.catch_warnings():
            # Zarr warns of the lock and the markers, and that consolidation is an extension.
            warnings.simplefilter("ignore")
            zarr.consolidate_metadata(self.location.zarr_store(read_only=False), zarr_format=3)
        self._write_root(json.loads(self.location.get(ROOT_KEY) or b""), header)

    def discard(self) -> None:
        """Remove the result. The header goes last, so that a half-removed result is still recognised."""
        self._remove_all_but(ROOT_KEY, Lock.NAME)
        (self.location / ROOT_KEY).remove()

    def discard_other_work(self, run: str | None) -> None:
        """Remove what any other run has left, and with None all that any has."""
        work = self.location / _WORK_FOLDER
        for other in [name for name in work.children() if name != run] if run else [""]:
            (work / other).remove()

    def discard_work(self, run: str) -> None:
        others = set((self.location / _WORK_FOLDER).children()) - {run}
        (self.locate_work(run) if others else self.location / _WORK_FOLDER).remove()

    @with_retries
    def save(self, name: str, value: Any) -> None:
        """Store a value as a subgroup: its arrays as Zarr arrays, and the rest in an attribute."""
        document, arrays = flatten(value)
        (self.location / name).remove()
        with self._open_for_creating() as root:
            attributes = {"value": document, "arrays": list(arrays), "digest": _digest_flat(document, arrays)}
            group = root.create_group(name, attributes=attributes)
            for key, array in arrays.items():
                group.create_array(key, data=array, chunks=_choose_chunks(array), compressors=[Crc32cCodec()])

    @with_retries
    def load(self, name: str) -> Any:
        """Return a stored value, or None if it is absent, unfinished or damaged."""
        try:
            with translate_bucket_errors(self.location):
                group: Any = self._open_root("r")[name]
                document = group.attrs["value"]
                arrays = {key: np.asarray(group[key][...]) for key in group.attrs["arrays"]}
                is_intact = _digest_flat(document, arrays) == group.attrs["digest"]
        except InputError:
            raise
        except (FileNotFoundError, KeyError, TypeError, ValueError):
            return None
        return rebuild(document, arrays) if is_intact else None

    @with_retries
    def read_digest(self, name: str) -> str:
        """Return the digest stored with a value that `load` has found intact.

        Digesting the loaded value could give another, since its type may have gained fields.
        """
        with translate_bucket_errors(self.location):
            return str(self._open_root("r")[name].attrs["digest"])

    @with_retries
    def read_attachment(self, name: str) -> bytes | None:
        """Return what the result keeps about its input under this name, or None."""
        return self.location.get(f"{MARKERS}/{name}")

    @with_retries
    def write_attachment(self, name: str, content: bytes | None) -> None:
        if content is not None and content != self.read_attachment(name):
            self.location.put(f"{MARKERS}/{name}", content, durable=True)

    def open_array(self, name: str) -> Any:
        """Return a member array for reading, or None if it is absent or its metadata is damaged."""
        try:
            with translate_bucket_errors(self.location):
                return self._open_root("r").get(name)
        except InputError:
            raise
        except (KeyError, TypeError, ValueError):
            return None

    def check_visible(self) -> None:
        """Raise OSError wherever this locked store cannot be seen or written."""
        if Lock.NAME not in self.location.children():
            raise FileNotFoundError(f"{self.location} is not there")
        self.location.check_writable()

    def _write_root(self, root: dict[str, Any], header: dict[str, Any]) -> None:
        root["attributes"][_HEADER_ATTRIBUTE] = {"format": _FORMAT, **header}
        self.location.put(ROOT_KEY, json.dumps(root, allow_nan=False).encode(), durable=True)

    def _open_root(self, mode: Any) -> zarr.Group:
        store = self.location.zarr_store(read_only=mode == "r")
        return zarr.open_group(store, mode=mode, zarr_format=3, use_consolidated=False)

    @contextmanager
    def _open_for_creating(self) -> Iterator[zarr.Group]:
        """Yield the root group, for creating nodes whose places have just been cleared.

        Zarr writes several keys at once, and when one write fails the rest go on. One of those may land after
        the next attempt has cleared its place, which calls for another attempt.
        """
        try:
            with translate_bucket_errors(self.location):
                yield self._open_root("r+")
        except (ContainsArrayError, ContainsGroupError) as error:
            raise OSError(f"A late write reached {self.location}") from error

    def _remove_all_but(self, *kept: str) -> None:
        (self.location / MARKERS).remove()  # These go first, so that no marker outlives its data.
        for name in self.location.children():
            if name not in kept:
                (self.location / name).remove()


def find_partial_keys(entries: Iterable[Entry]) -> list[str]:
    """Return the keys of the files that killed processes left half written."""
    return [entry.key for entry in entries if entry.key.endswith(PARTIAL)]


def digest_value(value: Any) -> str:
    return _digest_flat(*flatten(value))


def digest_concatenation(parts: Iterable[Array]) -> str:
    """Return the digest of the parts' concatenation, without forming it."""
    document, _ = flatten(np.empty(0))
    return _digest_in_order(document, parts)


def _digest_flat(document: Any, arrays: dict[str, Array]) -> str:
    return _digest_in_order(document, (arrays[name] for name in sorted(arrays)))


def _digest_in_order(document: Any, arrays: Iterable[Array]) -> str:
    digest = hashlib.sha256(json.dumps(document, sort_keys=True).encode())
    for array in arrays:
        digest.update(np.ascontiguousarray(array).reshape(-1).data)
    return digest.hexdigest()[:32]


def _copy_row_names(names: StoredArray, group: zarr.Group) -> None:
    """Store the rows' names, so that labels can be matched to cells whatever becomes of the input."""
    pieces = Blocks(names.shape, (_NAMES_PER_CHUNK,))
    copy = group.create_array(
        ROW_NAMES, shape=names.shape, chunks=pieces.shape, dtype=str, dimension_names=["row"]
    )
    for box in pieces:
        copy[box.slices] = np.array(to_strings(names.read(box.slices)), object)


def _choose_chunks(array: Array) -> tuple[int, ...]:
    """Return small chunks, since Zarr holds several copies of each chunk that it is writing."""
    counts = (1 + array.nbytes // _MAX_CHUNK_BYTES, *[1] * array.ndim)  # Only the first axis is split.
    return tuple(max(1, -(-length // count)) for length, count in zip(array.shape, counts, strict=False))


def _is_partial_root(name: str) -> bool:
    return name.startswith("zarr.") and name.endswith(PARTIAL)
