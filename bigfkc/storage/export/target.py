"""Writing a file whole or not at all."""

import os
import stat
import tempfile
import uuid
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from bigfkc.errors import InputError
from bigfkc.storage.places.bucket import Bucket
from bigfkc.storage.places.location import PARTIAL, Folder, Location


@contextmanager
def replacing(target: Location) -> Iterator[Path]:
    """A local path to write. What is at the target stays until the block ends without a fault."""
    if not isinstance(target, Folder):
        with tempfile.TemporaryDirectory() as scratch:
            yield Path(scratch, "export")
            Bucket(target.url).ask("put", Path(scratch, "export"))
        return
    if target.path.exists() and not target.path.is_file():
        raise InputError(f"{target} exists and is not a file. Choose another name.")
    if not target.path.parent.is_dir():
        raise InputError(f"The folder {target.path.parent} does not exist. Create it first.")
    stem = f".{zlib.crc32(os.fsencode(target.path.name)):08x}-"  # the name itself may be too long to add to
    for left_by_a_kill in target.path.parent.glob(f"{stem}*{PARTIAL}"):
        left_by_a_kill.unlink(missing_ok=True)
    partial = target.path.with_name(f"{stem}{uuid.uuid4().hex}{PARTIAL}")
    old = target.path.stat() if target.path.exists() else None
    partial.touch(0o600 if old else 0o666)  # an unwritable folder is named here, not by a library
    try:
        yield partial
        with partial.open("rb+") as written:
            os.fsync(written.fileno())
        if old:
            _take_permissions(partial, old)
        partial.replace(target.path)
    finally:
        partial.unlink(missing_ok=True)


def _take_permissions(path: Path, old: os.stat_result) -> None:
    """What the old file's group was allowed must not pass to another group."""
    mode = stat.S_IMODE(old.st_mode)
    if hasattr(os, "chown"):
        with suppress(OSError):  # only root may give a file away
            os.chown(path, -1, old.st_gid)
            os.chown(path, old.st_uid, -1)
    with suppress(OSError):  # some file systems have no permissions
        path.chmod(mode if path.stat().st_gid == old.st_gid else mode & ~stat.S_IRWXG)
