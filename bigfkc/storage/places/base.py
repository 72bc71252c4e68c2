"""What a local folder and a prefix in an object store have in common."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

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
