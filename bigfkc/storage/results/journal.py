"""Changing a finished result in place, so that a kill leaves it either as it was or as it will be.

1. Every object that is to be replaced is written to a *journal*, a folder in `work/` with the same keys.
2. One write of the header commits the change. It has the status "appending", and names the journal.
3. The journal is copied over the result, and the header is marked complete.

Between 2 and 3, readers see the journal laid over the result, and the next writer repeats step 3.
"""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any, Self

import zarr

from bigfkc.storage.places.base import with_retries
from bigfkc.storage.places.location import PARTIAL, Entry, Location, Lock
from bigfkc.storage.results.row_arrays import MARKERS, list_row_arrays
from bigfkc.storage.results.store import ROOT_KEY, ResultStore, find_partial_keys

_APPENDING = "appending"
_COPYING_THREADS = 4


def open_store(location: Location) -> tuple[ResultStore, dict[str, Any] | None]:
    """Return a store for reading, and its header. A committed change is seen as if it were finished."""
    store = ResultStore(location)
    header = store.read_header()
    if header is None or header["status"] != _APPENDING:
        return store, header
    overlay = _Overlay(location.url, location, location / header["journal"]["folder"])
    return ResultStore(overlay), _mark_complete(header)


@dataclass(frozen=True)
class Journal:
    """A change that is being prepared."""

    result: ResultStore
    changes: ResultStore  # holds what will replace the objects of the same keys in the result

    @classmethod
    @contextmanager
    def begin(cls, result: ResultStore, run: str) -> Iterator[Self]:
        changes = ResultStore(result.locate_work(run) / "journal")
        changes.location.remove()
        changes.write_header({})
        # Zarr would leave out a chunk of fill values, and the result's old chunk would then show through.
        with zarr.config.set({"array.write_empty_chunks": True}):
            yield cls(result, changes)

    def commit(self, header: dict[str, Any], lock: Lock) -> None:
        """Make the change, and give the result this header."""
        journal, result = self.changes.location, self.result.location
        (journal / ROOT_KEY).remove()
        journal.sync()
        # The per-row arrays and the markers are added to. Any other member is replaced whole.
        replaced = set(journal.children()) - {*list_row_arrays(header), MARKERS}
        new_keys = set(_list_keys(journal))
        old_keys = (f"{name}/{key}" for name in replaced for key in _list_keys(result / name))
        change = {
            "folder": journal.url.removeprefix(f"{result.url}/"),
            "stale": sorted(key for key in old_keys if key not in new_keys),
        }
        lock.check()
        self.result.write_header(header | {"status": _APPENDING, "journal": change})
        finish_change(self.result, lock)


def finish_change(store: ResultStore, lock: Lock) -> bool:
    """Copy a committed journal over the result, and return whether there was one. It may be repeated."""
    header = store.read_header()
    if header is None or header["status"] != _APPENDING:
        return False
    result = store.location
    journal = result / header["journal"]["folder"]

    @with_retries
    def copy(key: str) -> None:
        lock.check()
        if (content := journal.get(key)) is not None:
            result.put(key, content, durable=True)

    with ThreadPoolExecutor(_COPYING_THREADS) as pool:
        list(pool.map(copy, _list_keys(journal)))
    lock.check()
    store.complete(
        _mark_complete(header), [*header["journal"]["stale"], *find_partial_keys(result.entries())]
    )
    return True


def _mark_complete(header: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in header.items() if key != "journal"} | {"status": "complete"}


@with_retries
def _list_keys(location: Location) -> list[str]:
    return [entry.key for entry in location.entries() if not entry.key.endswith(PARTIAL)]


@dataclass(frozen=True)
class _Overlay(Location):
    """A view for reading, in which the objects of `upper` hide those of `lower`."""

    lower: Location
    upper: Location

    def __truediv__(self, key: str) -> Self:
        return type(self)((self.lower / key).url, self.lower / key, self.upper / key)

    def get(self, key: str) -> bytes | None:
        content = self.upper.get(key)
        return self.lower.get(key) if content is None else content

    def entries(self) -> Iterator[Entry]:
        upper = {entry.key: entry for entry in self.upper.entries()}
        yield from upper.values()
        yield from (entry for entry in self.lower.entries() if entry.key not in upper)

    def list_level(self) -> tuple[list[str], list[str]]:
        upper_folders, upper_objects = self.upper.list_level()
        folders, objects = self.lower.list_level()
        return list({*folders, *upper_folders}), list({*objects, *upper_objects})

    def put(self, key: str, content: bytes, *, durable: bool = False) -> None:
        raise NotImplementedError

    def remove(self) -> None:
        raise NotImplementedError

    def locked(self) -> AbstractContextManager[Lock]:
        raise NotImplementedError
