"""A local folder or file.

MERGED storage.places.file_lock: One run at a time in a local folder. The system releases the lock when its process dies.

MERGED storage.places.aliases: A file's name may be any bytes, but GDAL's and Arrow's Python faces take only UTF-8.
"""

import atexit
import errno
import logging
import os
import shutil
import stat
import tempfile
import uuid
import zlib
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING

import portalocker

from bigfkc.errors import TemporaryError
from bigfkc.storage.places.base import PARTIAL, Entry, Listing, Location, Lock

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


@contextmanager
def file_lock(folder: Path) -> Iterator[Lock]:
    created = [path for path in (folder, *folder.parents) if not path.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / Lock.NAME
    in_use = TemporaryError(f"{folder} is in use by another run. Wait for it to end, then run again.")
    with path.open("a") as file:
        try:
            portalocker.lock(file, portalocker.LockFlags.EXCLUSIVE | portalocker.LockFlags.NON_BLOCKING)
            # A run that was ending may have unlinked the file between our opening and our locking it.
            if not os.path.samestat(os.fstat(file.fileno()), path.stat()):
                raise in_use
        except (portalocker.AlreadyLocked, FileNotFoundError):
            raise in_use from None
        except portalocker.LockException as fault:  # as on Lustre without `flock`, or NFS without its daemon
            logging.getLogger("bigfkc").warning(
                f"The file system of {folder} has no locks ({fault.__cause__}), so nothing keeps a second "
                "run out. Start only one at a time."
            )
        try:
            yield Lock()
        finally:
            with suppress(OSError):
                path.unlink()
                for made in created:
                    made.rmdir()  # fails, as it should, unless the run has left nothing


def printable(name: str) -> str:
    """The name with each byte that is not UTF-8 spelled out."""
    return name.encode(errors="surrogateescape").decode(errors="backslashreplace")


def utf8_path(path: "str | os.PathLike[str]") -> str:
    """The path itself or, if it is not UTF-8, a way to the same file and its sidecars through links."""
    text = os.fspath(path)
    return text if printable(text) == text else _linked(Path(text))


@cache
def _linked(path: Path) -> str:
    links = Path(tempfile.mkdtemp(prefix="bigfkc-"))
    atexit.register(shutil.rmtree, links, ignore_errors=True)
    if printable(path.name) == path.name:
        (links / "folder").symlink_to(path.parent)
        return str(links / "folder" / path.name)
    for file in path.parent.iterdir():
        if file.name.startswith(path.stem):
            (links / printable("file" + file.name.removeprefix(path.stem))).symlink_to(file)
    return str(links / printable("file" + path.suffix))
