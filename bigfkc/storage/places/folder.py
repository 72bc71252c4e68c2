"""A local folder or file."""

import errno
import os
import shutil
import stat
import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from bigfkc.storage.places.base import PARTIAL, Entry, Listing, Location, Lock
from bigfkc.storage.places.file_lock import file_lock

if TYPE_CHECKING:
    from zarr.abc.store import Store

_KEYS_PER_LISTING, _MOST_LISTINGS = 2000, 200
# A link may dangle or loop, a partial file may have been renamed, and lost+found is closed to users.
_PASSED_OVER = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.EACCES)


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
        aside = target.with_name(f"{target.name}.{uuid.uuid4().hex}{PARTIAL}")
        try:
            with aside.open("wb") as file:
                file.write(content)
                if durable:
                    file.flush()
                    os.fsync(file.fileno())
            aside.replace(target)
        finally:
            aside.unlink(missing_ok=True)

    def entries(self) -> Iterator[Entry]:
        return self._below([""])

    def listings(self) -> list[Listing]:
        folders = [""]
        keys: list[str] = []
        while folders and len(folders) + len(keys) < _KEYS_PER_LISTING:
            parent = folders.pop()
            for kept, names in zip((folders, keys), (self / parent).level(), strict=True):
                kept += (f"{parent}/{name}" if parent else name for name in names)
        keys = keys + folders or [""]
        step = max(_KEYS_PER_LISTING, len(keys) // _MOST_LISTINGS)
        return [partial(self._below, keys[first : first + step]) for first in range(0, len(keys), step)]

    def _below(self, keys: list[str]) -> Iterator[Entry]:
        """On plain strings, since pathlib would take most of the time."""
        root, pending = self.path.as_posix(), list(keys)
        while pending:
            key = pending.pop()
            path = f"{root}/{key}" if key else root
            try:
                status = os.stat(path)  # noqa: PTH116
                if stat.S_ISDIR(status.st_mode):
                    pending += (f"{key}/{name}" if key else name for name in os.listdir(path))  # noqa: PTH208
                else:
                    yield Entry(key, status.st_size, str(status.st_mtime_ns))
            except OSError as fault:
                if fault.errno not in _PASSED_OVER:
                    raise

    def level(self) -> tuple[list[str], list[str]]:
        folders: list[str] = []
        files: list[str] = []
        if self.path.is_dir():
            with os.scandir(self.path) as found:
                for child in found:
                    (folders if child.is_dir() else files).append(child.name)
        return folders, files

    def remove(self) -> None:
        if self.path.is_dir() and not self.path.is_symlink():
            shutil.rmtree(self.path)
        else:
            self.path.unlink(missing_ok=True)

    def zarr_store(self, *, read_only: bool) -> "Store":
        from zarr.storage import LocalStore

        return LocalStore(self.path, read_only=read_only)

    def locked(self) -> AbstractContextManager[Lock]:
        return file_lock(self.path)
