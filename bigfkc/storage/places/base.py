"""What a local folder and a prefix in an object store have in common.

MERGED storage.places.fingerprint: Noticing that stored objects have changed, without reading them.

MERGED storage.places.long_listing: Listing a store of very many objects while it is opened, by whatever means the opener has lent.

MERGED storage.retry: Bounded retries of input and output.
"""

import errno
import hashlib
import logging
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self, TypeVar

import tenacity

if TYPE_CHECKING:
    from zarr.abc.store import Store

PARTIAL = ".partial"  # the suffix of a file that is still being written, here and in Zarr's local store
# What file managers, editors and file servers leave in any folder that they touch.
_LITTER = re.compile(
    r"(^|/)(\.DS_Store|\._[^/]*|\.AppleDouble|__MACOSX|Icon\r|\.localized|(eh)?[Tt]humbs\.db|[Dd]esktop\.ini"
    r"|[^/]*:Zone\.Identifier|\.directory|\.ipynb_checkpoints|@eaDir|\.(nfs|fuse_hidden)[0-9a-f]{8,})(/|$)"
)


def is_litter(key: str) -> bool:
    return _LITTER.search(key) is not None


@dataclass(frozen=True)
class Entry:
    key: str  # relative, with forward slashes
    size: int
    version: str  # a modification time or an e-tag


Listing = Callable[[], Iterator[Entry]]  # can be sent to a worker


@dataclass(frozen=True)
class Location(ABC):
    """Every method raises OSError for a fault of the medium."""

    url: str  # absolute, so that a worker finds the same place

    def __str__(self) -> str:
        return self.url

    def __truediv__(self, key: str) -> Self:
        return type(self)(f"{self.url}/{key}") if key else self

    def overlaps(self, other: "Location") -> bool:
        ours, theirs = f"{self.url}/", f"{other.url}/"
        return ours.startswith(theirs) or theirs.startswith(ours)

    @abstractmethod
    def get(self, key: str) -> bytes | None:
        """The object's content, or None if it is absent."""

    @abstractmethod
    def put(self, key: str, content: bytes, *, durable: bool = False) -> None:
        """Write an object whole or not at all; if `durable`, even when the power fails."""

    def check_writable(self) -> None:  # noqa: B027
        """Raise OSError if it is known, without trying, that this process cannot write here."""

    @abstractmethod
    def entries(self) -> Iterator[Entry]:
        """Every object at or below here, in no set order. A single file has the key ""."""

    @abstractmethod
    def listings(self, workers: int) -> list[Listing]:
        """`entries` in parts, for so many workers to list side by side."""

    @abstractmethod
    def level(self) -> tuple[list[str], list[str]]:
        """Names of the folders, and of the objects, directly below here."""

    def children(self) -> list[str]:
        folders, objects = self.level()
        return sorted({*folders, *objects})

    @abstractmethod
    def remove(self) -> None:
        """Delete everything at or below here."""

    @abstractmethod
    def zarr_store(self, *, read_only: bool) -> "Store": ...

    @abstractmethod
    def locked(self) -> AbstractContextManager["Lock"]:
        """Hold this place for one run. Raises TemporaryError if another run holds it."""


class Lock:
    NAME = ".bigfkc.lock"

    def check(self) -> None:
        """Raise TemporaryError if the lock has passed to another run."""


class Digest(str):
    with_litter: str  # as release 0.1.0 took it


def objects_digest(entries: Iterable[Entry]) -> Digest:
    """A digest of names, sizes and versions. It is a sum, so the order of a listing does not matter."""
    totals = [0, 0]
    for entry in entries:
        text = f"{entry.key}\0{entry.size}\0{entry.version}".encode(errors="surrogateescape")
        totals[is_litter(entry.key)] += int.from_bytes(hashlib.blake2b(text, digest_size=16).digest())
    return _digest(totals[0], sum(totals))


def joined_digest(parts: Sequence[Digest]) -> Digest:
    """The digest of a listing, from those of its parts."""
    return _digest(sum(int(part, 16) for part in parts), sum(int(part.with_litter, 16) for part in parts))


def unchanged(stored: Any, now: Any) -> bool:
    """Whether a fingerprint that a result keeps is that of the input as it is now."""
    if isinstance(now, dict) and isinstance(stored, dict):
        return stored.keys() == now.keys() and all(unchanged(stored[key], now[key]) for key in now)
    if isinstance(now, list | tuple) and isinstance(stored, list):
        return len(stored) == len(now) and all(map(unchanged, stored, now))
    return stored in (now, getattr(now, "with_litter", now))


def _digest(total: int, with_litter: int) -> Digest:
    digest = Digest(f"{total % 2**128:032x}")
    digest.with_litter = f"{with_litter % 2**128:032x}"
    return digest


Summary = TypeVar("Summary")
# Takes a place, what summarises some of its entries, and what fails wherever the place cannot be seen.
Lister = Callable[[Location, Callable[[Iterator[Entry]], Any], Callable[[], object]], list[Any]]

_MANY_OBJECTS = 50_000  # fewer are listed before a cluster has answered
_lent: ContextVar[Lister | None] = ContextVar("lister", default=None)


@contextmanager
def listing_by(lister: Lister | None) -> Iterator[None]:
    token = _lent.set(lister)
    try:
        yield
    finally:
        _lent.reset(token)


def summaries(
    place: Location, summarise: Callable[[Iterator[Entry]], Summary], probe: Callable[[], object], count: int
) -> list[Summary]:
    """Summaries that together cover the place's objects, of which about `count` are expected."""
    if count >= _MANY_OBJECTS and (lister := _lent.get()):
        return lister(place, summarise, probe)
    return [summarise(place.entries())]


_LASTING = {errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EACCES, errno.EPERM, errno.ENOTDIR}


def _may_pass(fault: BaseException) -> bool:
    return isinstance(fault, OSError) and fault.errno not in _LASTING


# Four attempts over about two seconds.
retried = tenacity.retry(
    retry=tenacity.retry_if_exception(_may_pass),
    stop=tenacity.stop_after_attempt(4) | tenacity.stop_after_delay(60),
    wait=tenacity.wait_exponential(multiplier=0.25),
    before_sleep=tenacity.before_sleep_log(logging.getLogger("bigfkc"), logging.WARNING),
    reraise=True,
)
