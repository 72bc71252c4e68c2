"""The state of each phase of a fit, kept so that a stopped run redoes little.

A value is packed as one object: a zip file of JSON and NPY members, whose checksums show any damage.
"""

import io
import json
import zipfile
from dataclasses import dataclass
from typing import Any

import numpy as np

from bigfkc.storage.places.base import with_retries
from bigfkc.storage.places.location import Location
from bigfkc.values import flatten, rebuild

# Raise it when any phase's state changes its meaning. A run that an earlier version began then fits again.
_VERSION = 4
_DOCUMENT = "document"  # the zip member that holds the JSON


@dataclass(frozen=True)
class Checkpoints:
    location: Location | None = None  # With None, nothing is saved.

    def in_subfolder(self, name: str) -> "Checkpoints":
        """Return the checkpoints in a subfolder, for steps that are repeated under the same names."""
        return Checkpoints(self.location and self.location / name)

    @with_retries
    def load(self, name: str) -> Any:
        return unpack(self.location.get(f"{name}.{_VERSION}")) if self.location else None

    @with_retries
    def save(self, name: str, value: Any) -> None:
        if self.location:
            self.location.put(f"{name}.{_VERSION}", pack(value))


def pack(value: Any) -> bytes:
    document, arrays = flatten(value)
    members: dict[str, Any] = {_DOCUMENT: np.frombuffer(json.dumps(document).encode(), np.uint8), **arrays}
    buffer = io.BytesIO()
    np.savez(buffer, allow_pickle=False, **members)
    return buffer.getvalue()


def unpack(content: bytes | None) -> Any:
    """Return the packed value, or None if it is absent or damaged, so that its work is done again."""
    try:
        with zipfile.ZipFile(io.BytesIO(content or b"")) as archive:
            if archive.testzip():
                return None
            members = {
                name.removesuffix(".npy"): np.load(archive.open(name), allow_pickle=False)
                for name in archive.namelist()
            }
        return rebuild(json.loads(members[_DOCUMENT].tobytes()), members)
    except (zipfile.BadZipFile, EOFError, KeyError, NotImplementedError, RuntimeError, ValueError):
        return None
