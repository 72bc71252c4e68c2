"""Writing a file whole or not at all."""

import os
import tempfile
import uuid
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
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
    partial.touch()  # an unwritable folder is named here, not by a library deep in the work
    try:
        yield partial
        with partial.open("rb+") as written:
            os.fsync(written.fileno())
        partial.replace(target.path)
    finally:
        partial.unlink(missing_ok=True)
