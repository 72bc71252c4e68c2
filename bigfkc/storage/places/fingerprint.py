"""Noticing that stored objects have changed, without reading them."""

import hashlib
from collections.abc import Iterable, Sequence
from typing import Any

from bigfkc.storage.places.base import Entry, is_litter


class Digest(str):
    with_litter: str  # as release 0.1.0 took it


def objects_digest(entries: Iterable[Entry]) -> Digest:
    """A digest of names, sizes and versions. It is a sum, so the order of a listing does not matter."""
    totals = [0, 0]
    for entry in entries:
        text = f"{entry.key}\0{entry.size}\0{entry.version}".encode(errors="surrogateescape")
        totals[is_litter(entry.key)] += int.from_bytes(hashlib.blake2b(text, digest_size=16).digest())
    return _digest(totals[0], sum(totals))


def joined_digest(parts: Sequence[Digest]) -> Digest:
    """The digest of a listing, from those of its parts."""
    return _digest(sum(int(part, 16) for part in parts), sum(int(part.with_litter, 16) for part in parts))


def unchanged(stored: Any, now: Any) -> bool:
    """Whether a fingerprint that a result keeps is that of the input as it is now."""
    if isinstance(now, dict) and isinstance(stored, dict):
        return stored.keys() == now.keys() and all(unchanged(stored[key], now[key]) for key in now)
    if isinstance(now, list | tuple) and isinstance(stored, list):
        return len(stored) == len(now) and all(map(unchanged, stored, now))
    return stored in (now, getattr(now, "with_litter", now))


def _digest(total: int, with_litter: int) -> Digest:
    digest = Digest(f"{total % 2**128:032x}")
    digest.with_litter = f"{with_litter % 2**128:032x}"
    return digest
