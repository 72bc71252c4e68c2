"""A place for objects: a local folder, or a prefix in an object store."""

import os
import shutil
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Self

from bigfkc.errors import InputError

if TYPE_CHECKING:
    from zarr.abc.store import Store

PARTIAL = ".partial"  # the suffix of a file that is still being written, here and in Zarr's local store


@dataclass(frozen=True)
class Entry:
    key: str  # relative, with forward slashes
    size: int
    version: str  # a modification time or an e-tag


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
    def children(self) -> list[str]:
        """Names of the objects and folders directly below here."""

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


class Folder(Location):
    @property
    def path(self) -> Path:
        return Path(self.url)

    def get(self, key: str) -> bytes | None:
        try:
            return (self.path / key).read_bytes()
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
            return None

    def check_writable(self) -> None:
        if not os.access(self.path, os.W_OK):
            raise PermissionError(f"{self.url} is read-only")

    def put(self, key: str, content: bytes, *, durable: bool = False) -> None:
        target = self.path / key
        target.parent.mkdir(parents=True, exist_ok=True)
        partial = target.with_name(f"{target.name}.{uuid.uuid4().hex}{PARTIAL}")
        try:
            with partial.open("wb") as file:
                file.write(content)
                if durable:
                    file.flush()
                    os.fsync(file.fileno())
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)

    def entries(self) -> Iterator[Entry]:
        def entry(key: str, path: Path) -> Entry:
            status = path.stat()
            return Entry(key, status.st_size, str(status.st_mtime_ns))

        if self.path.is_file():
            yield entry("", self.path)
        for folder, _, names in os.walk(self.path, followlinks=True):
            for path in (Path(folder, name) for name in names):
                if path.exists():  # a link may dangle, and a partial file may have been renamed
                    yield entry(path.relative_to(self.path).as_posix(), path)

    def children(self) -> list[str]:
        return sorted(path.name for path in self.path.iterdir()) if self.path.is_dir() else []

    def remove(self) -> None:
        if self.path.is_dir() and not self.path.is_symlink():
            shutil.rmtree(self.path)
        else:
            self.path.unlink(missing_ok=True)

    def zarr_store(self, *, read_only: bool) -> "Store":
        from zarr.storage import LocalStore

        return LocalStore(self.path, read_only=read_only)

    def locked(self) -> AbstractContextManager[Lock]:
        from bigfkc.storage.places.file_lock import file_lock

        return file_lock(self.path)


def locate(where: "str | os.PathLike[str] | Location") -> Location:
    if isinstance(where, Location):
        return where
    text = os.fspath(where).removeprefix("file://")
    if not text:
        raise InputError("The path is empty. Name a file, a folder or an s3://, gs:// or az:// URL.")
    if "://" in text:
        from bigfkc.storage.places.bucket import Bucket

        return Bucket.at(text)
    return Folder(Path(text).expanduser().resolve().as_posix())
