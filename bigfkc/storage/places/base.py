"""What a local folder and a prefix in an object store have in common.

A `Location` is either, or a place in memory. The functions here list one, digest the listing so that changes
to its objects are noticed without reading them, and retry input and output after a transient error.
"""

import asyncio
import errno
import hashlib
import logging
import re
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Self, TypeVar

import tenacity
from zarr.abc.store import Store

PARTIAL = ".partial"  # the suffix of a file that is still being written, here and in Zarr's local store
# Litter is what file managers, editors and file servers leave in any folder that they touch.
_LITTER = re.compile(
    r"(^|/)(\.DS_Store|\._[^/]*|\.AppleDouble|__MACOSX|Icon\r|\.localized|(eh)?[Tt]humbs\.db|[Dd]esktop\.ini"
    r"|[^/]*:Zone\.Identifier|\.directory|\.ipynb_checkpoints|@eaDir|\.(nfs|fuse_hidden)[0-9a-f]{8,})(/|$)"
)
# A smaller store is listed locally, which is done before a cluster would have answered.
_MIN_OBJECTS_FOR_LISTER = 50_000
_FATAL_ERRNOS = {
    errno.ENOSPC,
    errno.EDQUOT,
    errno.EFBIG,
    errno.EROFS,
    errno.EACCES,
    errno.EPERM,
    errno.ENOTDIR,
}


@dataclass(frozen=True)
class Entry:
    """One object in a listing."""

    key: str  # relative, with forward slashes
    size: int
    version: str  # a modification time or an e-tag


Listing = Callable[[], Iterator[Entry]]  # lists some of a location's objects, and can be sent to a worker


@dataclass(frozen=True)
class Location(ABC):
    """A file or a folder, on a disk or in a bucket. Each method raises OSError if that medium fails."""

    url: str  # absolute, so that a worker finds the same place

    def __str__(self) -> str:
        return self.url

    def __truediv__(self, key: str) -> Self:
        return type(self)(f"{self.url}/{key}") if key else self

    def overlaps(self, other: "Location") -> bool:
        """Return whether either location is, or lies inside, the other."""
        ours, theirs = f"{self.url}/", f"{other.url}/"
        return ours.startswith(theirs) or theirs.startswith(ours)

    @abstractmethod
    def get(self, key: str) -> bytes | None:
        """Return the object's content, or None if it is absent."""

    @abstractmethod
    def put(self, key: str, content: bytes, *, durable: bool = False) -> None:
        """Write an object whole or not at all; if `durable`, even when the power fails."""

    def sync(self) -> None:  # noqa: B027
        """Make every object at or below here last through a power failure."""

    def check_writable(self) -> None:  # noqa: B027
        """Raise OSError if it is known, without trying, that this process cannot write here."""

    @abstractmethod
    def entries(self) -> Iterator[Entry]:
        """Yield every object at or below here, in no set order. A single file has the key ""."""

    def split_listing(self, workers: int) -> list[Listing]:
        """Split `entries` into parts that this many workers can list in parallel."""
        return [self.entries]

    @abstractmethod
    def list_level(self) -> tuple[list[str], list[str]]:
        """Return the names of the folders, and of the objects, directly below here."""

    def children(self) -> list[str]:
        folders, objects = self.list_level()
        return sorted({*folders, *objects})

    @abstractmethod
    def remove(self) -> None:
        """Delete everything at or below here."""

    def zarr_store(self, *, read_only: bool) -> Store:
        return LocationStore(self, read_only=read_only)

    @abstractmethod
    def locked(self) -> AbstractContextManager["Lock"]:
        """Hold this location for one run. Raise TemporaryError if another run holds it."""


class LocationStore(Store):
    """Any location as a Zarr store. It reads objects whole, so it does not serve sharded arrays."""

    supports_writes = supports_deletes = supports_listing = True

    def __init__(self, place: Location, *, read_only: bool) -> None:
        super().__init__(read_only=read_only)
        self.place = place

    def __eq__(self, other: object) -> bool:
        return isinstance(other, LocationStore) and other.place == self.place

    def __str__(self) -> str:
        return self.place.url

    def with_read_only(self, read_only: bool = False) -> Self:
        return type(self)(self.place, read_only=read_only)

    async def get(self, key: str, prototype: Any, byte_range: Any = None) -> Any:
        assert byte_range is None
        content = self.place.get(key)
        return None if content is None else prototype.buffer.from_bytes(content)

    async def get_partial_values(self, prototype: Any, key_ranges: Any) -> list[Any]:
        return await asyncio.gather(*(self.get(key, prototype, span) for key, span in key_ranges))

    async def exists(self, key: str) -> bool:
        return self.place.get(key) is not None

    async def set(self, key: str, value: Any) -> None:
        self._check_writable()
        self.place.put(key, value.to_bytes())

    async def delete(self, key: str) -> None:
        self._check_writable()
        (self.place / key).remove()

    async def list_prefix(self, prefix: str) -> AsyncIterator[str]:
        folder = prefix.rstrip("/")
        for key in await asyncio.to_thread(lambda: [entry.key for entry in (self.place / folder).entries()]):
            yield f"{folder}/{key}".strip("/")

    async def list_dir(self, prefix: str) -> AsyncIterator[str]:
        for name in await asyncio.to_thread((self.place / prefix.rstrip("/")).children):
            yield name

    def list(self) -> AsyncIterator[str]:
        return self.list_prefix("")


class Lock:
    """One run's hold on a location."""

    NAME = ".bigfkc.lock"

    def check(self) -> None:
        """Raise TemporaryError if the lock has passed to another run."""


class Digest(str):
    """The digest of a listing, which leaves out litter."""

    with_litter: str  # the digest with litter included, which is what release 0.1.0 stored


def is_litter(key: str) -> bool:
    return _LITTER.search(key) is not None


def digest_entry(entry: Entry) -> str:
    text = f"{entry.key}\0{entry.size}\0{entry.version}".encode(errors="surrogateescape")
    return hashlib.blake2b(text, digest_size=16).hexdigest()


def to_version(digest: str) -> int:
    """Shorten a hexadecimal digest to a number that int64 holds, and that is never 0."""
    return int(digest[:15], 16) + 1


def digest_objects(entries: Iterable[Entry]) -> Digest:
    """Digest the names, sizes and versions. The digest is a sum, so the order of entries does not matter."""
    total = with_litter = 0
    for entry in entries:
        term = int(digest_entry(entry), 16)
        with_litter += term
        if not is_litter(entry.key):
            total += term
    return _make_digest(total, with_litter)


def join_digests(parts: Sequence[Digest]) -> Digest:
    """Return the digest of a listing, given the digests of its parts."""
    return _make_digest(
        sum(int(part, 16) for part in parts), sum(int(part.with_litter, 16) for part in parts)
    )


def _make_digest(total: int, with_litter: int) -> Digest:
    digest = Digest(f"{total % 2**128:032x}")
    digest.with_litter = f"{with_litter % 2**128:032x}"
    return digest


def is_unchanged(stored: Any, now: Any) -> bool:
    """Return whether the fingerprint that a result stored matches that of the input as it is now."""
    if isinstance(now, dict) and isinstance(stored, dict):
        return stored.keys() == now.keys() and all(is_unchanged(stored[key], now[key]) for key in now)
    if isinstance(now, list | tuple) and isinstance(stored, list):
        return len(stored) == len(now) and all(map(is_unchanged, stored, now))
    return stored in (now, getattr(now, "with_litter", now))


Summary = TypeVar("Summary")
# A lister spreads a long listing over workers. It takes the first three arguments of `summarise_entries`.
Lister = Callable[[Location, Callable[[Iterator[Entry]], Any], Callable[[], object]], list[Any]]
_current_lister: ContextVar[Lister | None] = ContextVar("lister", default=None)


@contextmanager
def use_lister(lister: Lister | None) -> Iterator[None]:
    """Use this lister for any store of very many objects that is opened inside the block."""
    token = _current_lister.set(lister)
    try:
        yield
    finally:
        _current_lister.reset(token)


def summarise_entries(
    place: Location, summarise: Callable[[Iterator[Entry]], Summary], probe: Callable[[], object], count: int
) -> list[Summary]:
    """Return summaries that together cover the location's objects, of which about `count` are expected.

    `summarise` reduces some of the entries. `probe` raises in any process that cannot see the location.
    """
    lister = _current_lister.get()
    if lister and count >= _MIN_OBJECTS_FOR_LISTER:
        return lister(place, summarise, probe)
    return [summarise(place.entries())]


def _is_retryable(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno not in _FATAL_ERRNOS


# This decorator makes up to four attempts, over about two seconds.
with_retries = tenacity.retry(
    retry=tenacity.retry_if_exception(_is_retryable),
    stop=tenacity.stop_after_attempt(4) | tenacity.stop_after_delay(60),
    wait=tenacity.wait_exponential(multiplier=0.25),
    before_sleep=tenacity.before_sleep_log(logging.getLogger("bigfkc"), logging.WARNING),
    reraise=True,
)
