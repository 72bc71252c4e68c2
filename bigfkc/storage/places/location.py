"""From a path, a URL or a pattern to the places that it names."""

import os
import re
from collections.abc import Iterator
from fnmatch import fnmatchcase
from pathlib import Path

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
