"""A local folder or file: listing it, locking it, and naming it to libraries that take only UTF-8."""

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

_MIN_FAN_OUT = (
    1000  # Parallel listings divide a tree among them where it has fanned out to this many branches.
)
_MAX_LISTINGS = 64
# A link may dangle or loop, a partial file may have been renamed, and lost+found is closed to users.
_SKIPPED_ERRNOS = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.EACCES)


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
        temporary = target.with_name(f"{target.name}.{uuid.uuid4().hex}{PARTIAL}")
        try:
            with temporary.open("wb") as file:
                file.write(content)
                if durable:
                    file.flush()
                    os.fsync(file.fileno())
            temporary.replace(target)
        finally:
            temporary.unlink(missing_ok=True)

    def sync(self) -> None:
        for entry in self.entries():
            with (self.path / entry.key).open("rb+") as file:
                os.fsync(file.fileno())

    def entries(self) -> Iterator[Entry]:
        return self._list_share(0, 1)

    def split_listing(self, workers: int) -> list[Listing]:
        count = min(workers, _MAX_LISTINGS)
        return [partial(self._list_share, number, count) for number in range(count)]

    def _list_share(self, number: int, count: int) -> Iterator[Entry]:
        """Yield one of `count` disjoint shares of the entries.

        Every share walks the top of the tree. Where that has fanned out, a key's hash picks the one to go on.
        """
        root = self.path.as_posix()  # Paths are strings here, since pathlib would take most of the time.
        # Each key comes with the product of its ancestors' sizes, or with 0 once it belongs to this share.
        pending = [("", 1)]

        def is_assigned(key: str) -> bool:
            return count == 1 or zlib.crc32(key.encode(errors="surrogateescape")) % count == number

        while pending:
            key, fan_out = pending.pop()
            path = f"{root}/{key}" if key else root
            try:
                status = os.stat(path)  # noqa: PTH116
                names = os.listdir(path) if stat.S_ISDIR(status.st_mode) else None  # noqa: PTH208
            except OSError as error:
                if error.errno in _SKIPPED_ERRNOS:
                    continue
                raise
            if names is not None:
                keys = [f"{key}/{name}" for name in names] if key else names
                fan_out *= len(names)
                if fan_out < _MIN_FAN_OUT:
                    pending += [(child, fan_out) for child in keys]
                else:
                    pending += [(child, 0) for child in keys if is_assigned(child)]
            elif fan_out == 0 or is_assigned(key):
                yield Entry(key, status.st_size, str(status.st_mtime_ns))

    def list_level(self) -> tuple[list[str], list[str]]:
        folders: list[str] = []
        files: list[str] = []
        if self.path.is_dir():
            with os.scandir(self.path) as children:
                for child in children:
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
        return _lock_folder(self.path)


@contextmanager
def _lock_folder(folder: Path) -> Iterator[Lock]:
    """Hold the folder for one run. The system releases the lock if the process dies."""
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
        except portalocker.LockException as error:
            # This happens on Lustre without `flock`, and on NFS without its lock daemon.
            logging.getLogger("bigfkc").warning(
                f"The file system of {folder} has no locks ({error.__cause__}), so nothing keeps a second "
                "run out. Start only one at a time."
            )
        try:
            yield Lock()
        finally:
            with suppress(OSError):
                path.unlink()
                for made in created:
                    made.rmdir()  # This fails, as it should, if the run has left anything.


def escape_non_utf8(name: str) -> str:
    """Return the name with each byte that is not UTF-8 spelled out."""
    return name.encode(errors="surrogateescape").decode(errors="backslashreplace")


def to_utf8_path(path: "str | os.PathLike[str]") -> str:
    """Return the path itself or, if it is not UTF-8, one that reaches the file and its sidecars by links.

    A file's name may hold any bytes, but the Python interfaces of GDAL and Arrow take only UTF-8.
    """
    text = os.fspath(path)
    return text if escape_non_utf8(text) == text else _link_as_utf8(Path(text))


@cache
def _link_as_utf8(path: Path) -> str:
    links = Path(tempfile.mkdtemp(prefix="bigfkc-"))
    atexit.register(shutil.rmtree, links, ignore_errors=True)
    if escape_non_utf8(path.name) == path.name:
        (links / "folder").symlink_to(path.parent)
        return str(links / "folder" / path.name)
    for file in path.parent.iterdir():
        if file.name.startswith(path.stem):
            (links / escape_non_utf8("file" + file.name.removeprefix(path.stem))).symlink_to(file)
    return str(links / escape_non_utf8("file" + path.suffix))
