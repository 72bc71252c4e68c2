"""A prefix or an object in an object store, which behaves as a folder or a file does."""

import itertools
import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, suppress
from functools import partial
from typing import TYPE_CHECKING, Any, Self

from bigfkc.errors import InputError, optional, unknown_name
from bigfkc.storage.places.base import Entry, Listing, Location, Lock
from bigfkc.storage.places.client import bucket_faults, client_and_key
from bigfkc.storage.places.lease import lease

if TYPE_CHECKING:
    from zarr.abc.store import Store

__all__ = ["Bucket", "bucket_faults"]

SCHEMES = ("s3", "gs", "az")
_PAGE = 1000  # keys in one answer
_PAGES_IN_TURN, _LISTINGS_AT_ONCE = 2, 16
_HADOOP_MARKER = "_$folder$"


class Bucket(Location):
    @classmethod
    def at(cls, url: str) -> Self:
        scheme, _, rest = url.partition("://")
        if scheme not in SCHEMES:
            raise unknown_name("kind of URL", f"{scheme}://", (f"{known}://" for known in SCHEMES))
        if re.match(r"[^/]*(@|:.*@)", rest) or re.search(r"\?[\w-]+=", rest):
            raise InputError(
                f"A {scheme}:// URL must not hold credentials or a query. Set them in the environment, "
                "for instance AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY."
            )
        if not re.fullmatch(r"[\w.-]+", rest.partition("/")[0]):
            raise InputError(f"A {scheme}:// URL must begin with the whole name of a bucket.")
        optional("obstore", "cloud")
        return cls(f"{scheme}://" + "/".join(part for part in rest.split("/") if part not in ("", ".")))

    @property
    def key(self) -> str:
        return self.url.partition("://")[2].partition("/")[2]

    def ask(self, method: str, *arguments: Any, **keywords: Any) -> Any:
        """Call a method of obstore's store on this key."""
        client, key = client_and_key(self.url)
        with bucket_faults(self):
            return client.ask(lambda store: getattr(store, method)(key, *arguments, **keywords))

    def get(self, key: str) -> bytes | None:
        with bucket_faults(self), suppress(FileNotFoundError):
            return bytes((self / key).ask("get").bytes())
        return None

    def put(self, key: str, content: bytes, *, durable: bool = False) -> None:
        (self / key).ask("put", content)

    def entries(self) -> Iterator[Entry]:
        listing, found = self._between("", None), 0
        try:
            for found, entry in enumerate(itertools.islice(listing, _PAGES_IN_TURN * _PAGE), 1):  # noqa: B007
                yield entry
        except InputError:  # a policy may allow reading an object, and not listing
            if found or not (meta := self._own_object()):
                raise
            yield _entry("", meta)
            return
        if not found and (meta := self._own_object()):
            yield _entry("", meta)
        elif found == _PAGES_IN_TURN * _PAGE:
            rest = self._ranges_after(entry.key)
            with ThreadPoolExecutor(_LISTINGS_AT_ONCE) as pool:
                for first in range(0, len(rest), _LISTINGS_AT_ONCE):  # so that few entries wait in memory
                    for part in pool.map(lambda part: list(part()), rest[first : first + _LISTINGS_AT_ONCE]):
                        yield from part

    def listings(self, workers: int) -> list[Listing]:
        last = next(itertools.islice(self._between("", None), _PAGES_IN_TURN * _PAGE, None), None)
        if last is None:
            return [self.entries]
        return [partial(self._between, "", last.key), *self._ranges_after(last.key)]

    def level(self) -> tuple[list[str], list[str]]:
        found, skip = self.ask("list_with_delimiter"), len(self.key) + bool(self.key)
        objects = [meta["path"][skip:] for meta in found["objects"]]
        folders = [path[skip:] for path in found["common_prefixes"]]
        return folders, [name for name in objects if name and not name.endswith(_HADOOP_MARKER)]

    def remove(self) -> None:
        client = client_and_key(self.url)[0]
        with bucket_faults(self):
            for page in self._pages(""):
                keys = [meta["path"] for meta in page]
                client.ask(lambda store: store.delete(keys))  # noqa: B023
        if self._own_object():
            self.ask("delete")

    def zarr_store(self, *, read_only: bool) -> "Store":
        from bigfkc.storage.places.bucket_store import BucketStore

        return BucketStore(self, read_only=read_only)

    def locked(self) -> AbstractContextManager[Lock]:
        return lease(self)

    def _ranges_after(self, key: str) -> list[Listing]:
        """The later keys, cut by the first two digits of their first number, in which chunks differ."""
        # A colon sorts after the digits and the slash. Some servers skip a folder that an edge names.
        edges = [re.split(r"\d", key)[0] + f"{digits:02}:" for digits in range(100)]
        if self.url.startswith("az:") or "--x-s3" in self.url:  # neither can start a listing in the middle
            return [partial(self._between, key, None)]
        edges = [key, *(edge for edge in edges if edge > key)]
        return [partial(self._between, *ends) for ends in zip(edges, [*edges[1:], None], strict=True)]

    def _between(self, after: str, last: str | None) -> Iterator[Entry]:
        """Consoles, Hadoop and mounts mark a folder with an empty object, which is no entry."""
        skip = len(self.key) + bool(self.key)
        listed = (_entry(meta["path"][skip:], meta) for page in self._pages(after) for meta in page)
        for entry, following in itertools.pairwise(itertools.chain(listed, [None])):
            assert entry is not None
            if last is not None and entry.key > last:
                return
            if entry.size or not self._is_marker(entry.key, following.key if following else ""):
                yield entry

    def _is_marker(self, key: str, following: str) -> bool:
        if not key or key.endswith(_HADOOP_MARKER) or following.startswith(f"{key}/"):
            return True
        return (self / key)._own_object() is None  # obstore lists `name/` as `name`

    def _pages(self, after: str) -> Iterator[list[dict[str, Any]]]:
        client, key = client_and_key(self.url)

        def begin(store: Any) -> Iterator[list[dict[str, Any]]]:
            pages = store.list(key, offset=(self / after).key if after else None, chunk_size=_PAGE)
            return itertools.chain([next(pages, [])], pages)

        with bucket_faults(self):
            yield from client.ask(begin)

    def _own_object(self) -> dict[str, Any] | None:
        with suppress(FileNotFoundError):
            return self.ask("head") if self.key else None
        return None


def _entry(key: str, meta: dict[str, Any]) -> Entry:
    return Entry(key, meta["size"], meta["e_tag"] or str(meta["last_modified"]))
