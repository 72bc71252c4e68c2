"""Noticing that stored objects have changed, without reading them."""

import hashlib
from collections.abc import Iterable

from bigfkc.storage.places.location import Entry


def objects_digest(entries: Iterable[Entry]) -> str:
    """A digest of names, sizes and versions. It is a sum, so the order of a listing does not matter."""
    total = 0
    for entry in entries:
        text = f"{entry.key}\0{entry.size}\0{entry.version}".encode(errors="surrogateescape")
        total += int.from_bytes(hashlib.blake2b(text, digest_size=16).digest())
    return f"{total % 2**128:032x}"
