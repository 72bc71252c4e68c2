"""A local folder or file."""

import errno
import os
import shutil
import stat
import uuid
import zlib
from collections.abc import Iterator
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from bigfkc.storage.places.base import PARTIAL, Entry, Listing, Location, Lock
from bigfkc.storage.places.file_lock import file_lock

if TYPE_CHECKING:
    from zarr.abc.store import Store

_FAN, _MOST_LISTINGS = 1000, 64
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
        return self._share(0, 1)

    def listings(self, workers: int) -> list[Listing]:
        count = min(workers, _MOST_LISTINGS)
        return [partial(self._share, number, count) for number in range(count)]

    def _share(self, number: int, count: int) -> Iterator[Entry]:
        """Every share walks the top of the tree. Where that has fanned out, a key's hash says who goes on."""
        root, pending = self.path.as_posix(), [("", 1)]  # strings, since pathlib would take most of the time

        def ours(key: str) -> bool:
            return count == 1 or zlib.crc32(key.encode(errors="surrogateescape")) % count == number

        while pending:
            key, fan = pending.pop()  # a fan of 0 is inside this share
            path = f"{root}/{key}" if key else root
            try:
                status = os.stat(path)  # noqa: PTH116
                names = os.listdir(path) if stat.S_ISDIR(status.st_mode) else None  # noqa: PTH208
            except OSError as fault:
                if fault.errno in _PASSED_OVER:
                    continue
                raise
            if names is not None:
                keys, fan = [f"{key}/{name}" for name in names] if key else names, fan * len(names)
                pending += [(k, fan) for k in keys] if fan < _FAN else [(k, 0) for k in keys if ours(k)]
            elif not fan or ours(key):
                yield Entry(key, status.st_size, str(status.st_mtime_ns))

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
