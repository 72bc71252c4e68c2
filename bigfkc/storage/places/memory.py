"""A location in this process's memory, for a result that was given no path."""

import threading
import uuid
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, Self

from bigfkc.errors import TemporaryError
from bigfkc.storage.places.base import Entry, Location, Lock

SCHEME = "memory://"


class _Objects:
    """All the objects below one root. They live for as long as a location or an array refers to them."""

    def __init__(self) -> None:
        self.contents: dict[str, bytes] = {}  # by URL
        self.kept_alive: list[Location] = []
        self.lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return _Objects, (), {"contents": self.contents, "kept_alive": self.kept_alive}


_objects_by_root: weakref.WeakValueDictionary[str, _Objects] = weakref.WeakValueDictionary()


@dataclass(frozen=True)
class Memory(Location):
    objects: _Objects = field(compare=False, repr=False)

    @classmethod
    def create(cls) -> Self:
        return cls.from_url(SCHEME + uuid.uuid4().hex[:12])

    @classmethod
    def from_url(cls, url: str) -> Self:
        """Find the location again. If nothing has kept it alive, it is empty."""
        root = url.removeprefix(SCHEME).partition("/")[0]
        return cls(url, _objects_by_root.setdefault(root, _Objects()))

    def __truediv__(self, key: str) -> Self:
        return replace(self, url=f"{self.url}/{key}") if key else self

    def keep_alive(self, other: Location) -> None:
        self.objects.kept_alive.append(other)

    def get(self, key: str) -> bytes | None:
        return self.objects.contents.get((self / key).url)

    def put(self, key: str, content: bytes, *, durable: bool = False) -> None:
        self.objects.contents[(self / key).url] = content

    def entries(self) -> Iterator[Entry]:
        for url, content in self.objects.contents.copy().items():
            if f"{url}/".startswith(f"{self.url}/"):
                yield Entry(url[len(self.url) + 1 :], len(content), str(id(content)))

    def list_level(self) -> tuple[list[str], list[str]]:
        keys = [entry.key for entry in self.entries() if entry.key]
        folders = {key.partition("/")[0] for key in keys if "/" in key}
        return list(folders), [key for key in keys if "/" not in key]

    def remove(self) -> None:
        for entry in self.entries():
            self.objects.contents.pop((self / entry.key).url, None)

    @contextmanager
    def locked(self) -> Iterator[Lock]:
        if not self.objects.lock.acquire(blocking=False):
            raise TemporaryError(f"{self} is in use by another run. Wait for it to end, then run again.")
        try:
            yield Lock()
        finally:
            self.objects.lock.release()
