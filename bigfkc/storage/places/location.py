"""Finding the locations that a path, a URL or a pattern names, and opening one as a seekable file."""

import io
import os
import re
from collections.abc import Iterator
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, BinaryIO

from bigfkc.errors import InputError
from bigfkc.storage.places.base import PARTIAL, Entry, Location, Lock, is_litter
from bigfkc.storage.places.bucket import Bucket
from bigfkc.storage.places.folder import Folder
from bigfkc.storage.places.memory import SCHEME, Memory

__all__ = [
    "PARTIAL",
    "Entry",
    "Folder",
    "Location",
    "Lock",
    "Memory",
    "expand_pattern",
    "is_hidden",
    "is_litter",
    "locate",
]

_BUFFER_BYTES = 2**18


def locate(where: "str | os.PathLike[str] | Location") -> Location:
    if isinstance(where, Location):
        return where
    text = os.fspath(where).removeprefix("file://")
    if not text:
        raise InputError("The path is empty. Name a file, a folder or an s3://, gs:// or az:// URL.")
    if text.startswith(SCHEME):
        return Memory.from_url(text)
    if "://" in text:
        return Bucket.from_url(text)
    return Folder(Path(text).expanduser().resolve().as_posix())


def is_hidden(key: str) -> bool:
    """Return whether a key is litter, or has a part that begins with a dot or an underscore.

    Spark and Hive keep unfinished files and bookkeeping under such names. A partition, `_a=1`, is not hidden.
    """
    return is_litter(key) or any(re.match(r"\.|_[^=]*$", name) for name in key.split("/"))


def expand_pattern(pattern: Location) -> set[Location]:
    """Return the objects that match. Only `**` crosses a slash, and no wildcard starts a hidden name."""
    root = re.split(r"[*?[]", pattern.url)[0].rpartition("/")[0]
    return set(_match_parts(type(pattern)(root), pattern.url[len(root) + 1 :].split("/")))


def _match_parts(place: Location, parts: list[str]) -> Iterator[Location]:
    folders, objects = place.list_level()
    if parts[0] == "**":
        for name in folders:
            if not is_hidden(name):
                yield from _match_parts(place / name, parts)
        parts = parts[1:] or ["*"]
    part, *rest = parts
    for name in folders if rest else objects:
        if name == part or (fnmatchcase(name, part) and (name[0] == part[0] or not is_hidden(name))):
            if rest:
                yield from _match_parts(place / name, rest)
            else:
                yield place / name


def open_binary(location: Location) -> BinaryIO:
    if isinstance(location, Bucket):
        return io.BufferedReader(_RangeReader(location), _BUFFER_BYTES)
    try:
        return open(location.url, "rb")  # noqa: PTH123
    except PermissionError:
        raise InputError(f"{location} may not be read. Check its permissions.") from None


class _RangeReader(io.RawIOBase):
    """An object in a bucket, read by range requests."""

    def __init__(self, location: Bucket) -> None:
        self._location = location
        self._position = 0
        self._size: int = location.call("head")["size"]

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        target = memoryview(buffer).cast("B")
        length = max(0, min(len(target), self._size - self._position))
        if length:
            target[:length] = self._location.call("get_range", start=self._position, length=length)
        self._position += length
        return length


def is_operational_error(error: Exception) -> bool:
    """Return whether a library's error should be raised as it is, and not be reported as damaged data.

    HDF5, Arrow and gzip raise OSError for bad bytes, but only a failure of the medium comes with an errno.
    """
    if isinstance(error, OSError):
        return bool(error.errno) or str(error).startswith(("s3://", "gs://", "az://"))
    return isinstance(error, MemoryError | InputError)


def make_damaged_error(what: object, kind: str, error: object) -> InputError:
    cause = str(error).strip().partition("\n")[0]
    return InputError(f"{what} is damaged, or is not {kind} ({cause}). Copy or write it again.")
