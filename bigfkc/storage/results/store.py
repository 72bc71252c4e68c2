"""The result store: a Zarr v3 group whose `bigfkc` attribute says whose it is and whether it is whole."""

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
from bigfkc.storage.formats.cf_conventions import as_text
from bigfkc.storage.places.base import retried
from bigfkc.storage.places.bucket import bucket_faults
from bigfkc.storage.places.location import PARTIAL, Entry, Location, Lock, is_litter
from bigfkc.storage.results.row_arrays import MARKERS, RowArrays
from bigfkc.storage.source import ROW_NAMES, Source
from bigfkc.values import Array, flatten, rebuild

FORMAT = 1
_ROOT, _MARK, _WORK = "zarr.json", "bigfkc", "work"
_CHUNK_BYTES, _NAMES_CHUNK = 2**21, 2**16


def digest_of(value: Any) -> str:
    return _digest(*flatten(value))


def digest_of_joined(parts: Iterable[Array]) -> str:
    """That of one array of them all, which is never formed."""
    return _digest_in_turn(flatten(np.empty(0))[0], parts)


def _digest(document: Any, arrays: dict[str, Array]) -> str:
    return _digest_in_turn(document, (arrays[name] for name in sorted(arrays)))


def _digest_in_turn(document: Any, arrays: Iterable[Array]) -> str:
    digest = hashlib.sha256(json.dumps(document, sort_keys=True).encode())
    for array in arrays:
        digest.update(np.ascontiguousarray(array).reshape(-1).data)
    return digest.hexdigest()[:32]


@dataclass(frozen=True)
class ResultStore:
    """Only the driver calls the methods that write, and only while it holds the lock."""

    location: Location

    @retried
    def header(self) -> dict[str, Any] | None:
        """The `bigfkc` attribute, or None if there is no result here."""
        try:
            header = json.loads(self.location.get(_ROOT) or b"")["attributes"][_MARK]
            stored_format = header["format"]
        except (ValueError, KeyError, TypeError):
            return None
        if stored_format != FORMAT:
            raise InputError(
                f"{self.location} is a result in format {stored_format}, and this version of bigfkc reads "
                f"format {FORMAT}. Upgrade bigfkc."
            )
        return header

    @retried
    def is_vacant(self) -> bool:
        """Whether there is nothing here but what a run leaves before its first write."""
        names = self.location.children()
        ours = [name == Lock.NAME or _is_partial_root(name) or is_litter(name) for name in names]
        return all(ours) and (bool(ours) or not any(self.location.entries()))

    def work(self, run: str) -> Location:
        """Where this run keeps checkpoints and staged input until it is complete."""
        return self.location / f"{_WORK}/{run}"

    @retried
    def mark(self, header: dict[str, Any]) -> None:
        """Replace the header in one write. Any consolidated metadata, which may now go stale, is dropped."""
        attributes = {}
        if self.header() is not None:
            attributes = json.loads(self.location.get(_ROOT) or b"")["attributes"]
        attributes[_MARK] = {"format": FORMAT, **header}
        root = {"zarr_format": 3, "node_type": "group", "attributes": attributes}
        self.location.put(_ROOT, json.dumps(root, allow_nan=False).encode(), durable=True)

    @retried
    def lay_out(self, arrays: RowArrays, source: Source, name: str, model: Any) -> None:
        """Clear what an earlier run left, then create empty arrays and store the model under this name."""
        self._remove_all_but(_ROOT, Lock.NAME, _WORK)
        with self._creating() as group:
            for stale in set(group.attrs) - {_MARK}:
                del group.attrs[stale]
            self.save(name, model)
            arrays.create(group, source.layout.dims, source.describe_grid(group))
            if (names := source.layout.row_names) is not None:
                _copy_names(names, group)

    @retried
    def complete(self, header: dict[str, Any], left_by_kills: list[str]) -> None:
        """Tidy up, and then, in the last write of all, say that the result is whole."""
        (self.location / _WORK).remove()
        for key in left_by_kills:
            (self.location / key).remove()
        with bucket_faults(self.location), warnings.catch_warnings():
            # Zarr warns of the lock and the markers, and that consolidation is an extension.
            warnings.simplefilter("ignore")
            zarr.consolidate_metadata(self.location.zarr_store(read_only=False), zarr_format=3)
        root = json.loads(self.location.get(_ROOT) or b"")
        root["attributes"][_MARK] = {"format": FORMAT, **header}
        self.location.put(_ROOT, json.dumps(root, allow_nan=False).encode(), durable=True)

    def discard(self) -> None:
        """Remove a result, the mark last, so that an interrupted removal is still known as ours."""
        self._remove_all_but(_ROOT, Lock.NAME)
        (self.location / _ROOT).remove()

    def discard_work(self, run: str) -> None:
        others = set((self.location / _WORK).children()) - {run}
        (self.work(run) if others else self.location / _WORK).remove()

    @retried
    def save(self, name: str, value: Any) -> None:
        """Store a value as a subgroup: its arrays as Zarr arrays, and the rest in an attribute."""
        document, arrays = flatten(value)
        (self.location / name).remove()
        with self._creating() as root:
            attributes = {"value": document, "arrays": list(arrays), "digest": _digest(document, arrays)}
            group = root.create_group(name, attributes=attributes)
            for key, array in arrays.items():
                group.create_array(key, data=array, chunks=_chunks_of(array), compressors=[Crc32cCodec()])

    @retried
    def load(self, name: str) -> Any:
        """A stored value, or None if it is absent, unfinished or damaged."""
        try:
            with bucket_faults(self.location):
                group: Any = self._group("r")[name]
                document = group.attrs["value"]
                arrays = {key: np.asarray(group[key][...]) for key in group.attrs["arrays"]}
                whole = _digest(document, arrays) == group.attrs["digest"]
        except InputError:
            raise
        except (FileNotFoundError, KeyError, TypeError, ValueError):
            return None
        return rebuild(document, arrays) if whole else None

    @retried
    def digest(self, name: str) -> str:
        """Of a value that `load` has found whole, as it was stored: its type may have gained fields since."""
        with bucket_faults(self.location):
            return str(self._group("r")[name].attrs["digest"])

    def array(self, name: str) -> Any:
        """A member array for reading, or None if it is absent or its metadata is damaged."""
        try:
            with bucket_faults(self.location):
                return self._group("r").get(name)
        except InputError:
            raise
        except (KeyError, TypeError, ValueError):
            return None

    def check_visible(self) -> None:
        """Raise OSError wherever this locked store cannot be seen or written."""
        if Lock.NAME not in self.location.children():
            raise FileNotFoundError(f"{self.location} is not there")
        self.location.check_writable()

    def _group(self, mode: Any) -> zarr.Group:
        store = self.location.zarr_store(read_only=mode == "r")
        return zarr.open_group(store, mode=mode, zarr_format=3, use_consolidated=False)

    @contextmanager
    def _creating(self) -> Iterator[zarr.Group]:
        """The root, for nodes whose places have just been cleared.

        Zarr writes several keys at once, and when one write fails the rest go on. One of those may land after
        the next attempt has cleared its place, which calls for another attempt.
        """
        try:
            with bucket_faults(self.location):
                yield self._group("r+")
        except (ContainsArrayError, ContainsGroupError) as late:
            raise OSError(f"A late write reached {self.location}") from late

    def _remove_all_but(self, *kept: str) -> None:
        (self.location / MARKERS).remove()  # first, so that no marker outlives its data
        for name in self.location.children():
            if name not in kept:
                (self.location / name).remove()


def _copy_names(names: StoredArray, group: zarr.Group) -> None:
    """So that labels find their cells again, whatever has become of the input."""
    pieces = Blocks(names.shape, (_NAMES_CHUNK,))
    copy = group.create_array(
        ROW_NAMES, shape=names.shape, chunks=pieces.shape, dtype=str, dimension_names=["row"]
    )
    for box in pieces:
        copy[box.slices] = np.array(as_text(names.read(box.slices)), object)


def half_written(entries: Iterable[Entry]) -> list[str]:
    return [entry.key for entry in entries if entry.key.endswith(PARTIAL)]


def _chunks_of(array: Array) -> tuple[int, ...]:
    """Small ones, since Zarr holds several copies of each chunk that it is writing."""
    parts = (1 + array.nbytes // _CHUNK_BYTES, *[1] * array.ndim)
    return tuple(max(1, -(-length // count)) for length, count in zip(array.shape, parts, strict=False))


def _is_partial_root(name: str) -> bool:
    return name.startswith("zarr.") and name.endswith(PARTIAL)
