"""From a path, a URL or a pattern to the places that it names.

MERGED storage.places.binary: A local file or a bucket's object as a seekable file.
"""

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

__all__ = ["PARTIAL", "Entry", "Folder", "Location", "Lock", "is_hidden", "is_litter", "locate", "matches"]


def locate(where: "str | os.PathLike[str] | Location") -> Location:
    if isinstance(where, Location):
        return where
    text = os.fspath(where).removeprefix("file://")
    if not text:
        raise InputError("The path is empty. Name a file, a folder or an s3://, gs:// or az:// URL.")
    if "://" in text:
        return Bucket.at(text)
    return Folder(Path(text).expanduser().resolve().as_posix())


def is_hidden(key: str) -> bool:
    """Spark and Hive keep unfinished files and bookkeeping under names that begin with a dot or _."""
    return is_litter(key) or any(re.match(r"\.|_[^=]*$", name) for name in key.split("/"))


def matches(pattern: Location) -> set[Location]:
    """The objects that a pattern names. Only `**` crosses a slash, and no wildcard starts a hidden name."""
    root = re.split(r"[*?[]", pattern.url)[0].rpartition("/")[0]
    return set(_matches(type(pattern)(root), pattern.url[len(root) + 1 :].split("/")))


def _matches(place: Location, parts: list[str]) -> Iterator[Location]:
    folders, objects = place.level()
    if parts[0] == "**":
        for name in folders:
            if not is_hidden(name):
                yield from _matches(place / name, parts)
        parts = parts[1:] or ["*"]
    part, *rest = parts
    for name in folders if rest else objects:
        if name == part or (fnmatchcase(name, part) and (name[0] == part[0] or not is_hidden(name))):
            yield from _matches(place / name, rest) if rest else [place / name]


class _RangeReader(io.RawIOBase):
    def __init__(self, location: Bucket) -> None:
        self._location, self._position = location, 0
        self._size: int = location.ask("head")["size"]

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
            target[:length] = self._location.ask("get_range", start=self._position, length=length)
        self._position += length
        return length


def open_binary(location: Location) -> BinaryIO:
    if isinstance(location, Bucket):
        return io.BufferedReader(_RangeReader(location), 2**18)
    try:
        return open(location.url, "rb")  # noqa: PTH123
    except PermissionError:
        raise InputError(f"{location} may not be read. Check its permissions.") from None


def is_passing(fault: Exception) -> bool:
    """Whether the medium failed. HDF5, Arrow and gzip raise OSError for bad bytes too, but with no errno."""
    if isinstance(fault, OSError):
        return bool(fault.errno) or str(fault).startswith(("s3://", "gs://", "az://"))
    return isinstance(fault, MemoryError | InputError)


def damaged(what: object, kind: str, fault: object) -> InputError:
    cause = str(fault).strip().partition("\n")[0]
    return InputError(f"{what} is damaged, or is not {kind} ({cause}). Copy or write it again.")
