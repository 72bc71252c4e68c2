"""A local file or a bucket's object as a seekable file."""

import io
from typing import Any, BinaryIO

from bigfkc.errors import InputError
from bigfkc.storage.places.bucket import Bucket
from bigfkc.storage.places.location import Location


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
