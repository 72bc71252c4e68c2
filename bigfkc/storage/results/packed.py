"""A value as one object: a zip file of JSON and NPY members, whose checksums show any damage."""

import io
import json
import zipfile
from typing import Any

import numpy as np

from bigfkc.values import flatten, rebuild

_DOCUMENT = "document"


def pack(value: Any) -> bytes:
    document, arrays = flatten(value)
    members: dict[str, Any] = {_DOCUMENT: np.frombuffer(json.dumps(document).encode(), np.uint8), **arrays}
    buffer = io.BytesIO()
    np.savez(buffer, allow_pickle=False, **members)
    return buffer.getvalue()


def unpack(content: bytes | None) -> Any:
    """None for an object that is absent or damaged: the work behind it is then done again."""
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
