"""A prefix or an object in an object store, which behaves as a folder or a file does.

MERGED storage.places.bucket_store: A prefix as a Zarr store. Zarr's own would need a client, with its connections, for each prefix.

MERGED storage.places.lease: One run at a time in an object store, by a lease that its holder keeps rewriting.

A lease is taken with a conditional write. Its holder is presumed dead when the object has stayed the same
for a whole term, as timed by the run that wants it, so no two clocks ever have to agree.

MERGED storage.places.client: One obstore client for each bucket. It takes its endpoint and credentials from the environment.
"""

import asyncio
import itertools
import json
import os
import re
import threading
import time
import uuid
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, suppress
from datetime import timedelta
from functools import cached_property, lru_cache, partial
from typing import TYPE_CHECKING, Any, Self

from zarr.abc.store import Store
from zarr.storage import ObjectStore

from bigfkc.errors import InputError, TemporaryError, optional, unknown_name, without_secrets
from bigfkc.storage.places.base import Entry, Listing, Location, Lock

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


_SETTINGS = ("AWS_", "GOOGLE_", "SERVICE_ACCOUNT", "AZURE_")
_KEYS = {  # with one of these set, requests are signed or not as the environment says
    "s3": r"AWS_(ACCESS_KEY_ID|WEB_IDENTITY|CONTAINER_CREDENTIALS|SKIP_SIGNATURE)",
    "gs": r"GOOGLE_(SERVICE_ACCOUNT|APPLICATION_CREDENTIALS|SKIP_SIGNATURE)|SERVICE_ACCOUNT",
}
_opening = threading.Lock()


class Client:
    """Without keys, requests go unsigned until one is refused. Only then is the machine's identity sought.

    In the other order, a public bucket would wait for a metadata service that a laptop does not have.
    """

    def __init__(self, bucket: str, settings: tuple[tuple[str, str], ...]) -> None:
        self._bucket, keys = bucket, _KEYS.get(bucket.partition(":")[0])
        self._anonymous = keys is not None and not any(
            re.match(keys, name) and set_ for name, set_ in settings
        )
        self._may_sign = dict(settings).get("AWS_EC2_METADATA_DISABLED", "").lower() != "true"
        self.store = self._opened(skip_signature=True) if self._anonymous else self._signed

    @property
    def is_unsigned(self) -> bool:
        """Whether requests have so far gone without keys, since the environment has none."""
        return self._anonymous and self.store is not vars(self).get("_signed")

    def ask(self, request: Callable[[Any], Any]) -> Any:
        """`request(store)`, for an obstore store of the whole bucket."""
        store = self.store
        try:
            return request(store)
        except Exception as refusal:
            if not (self._anonymous and self._may_sign and store is not vars(self).get("_signed")):
                raise
            if not is_refusal(refusal):
                raise
            try:
                answer = request(self._signed)
            except Exception as fault:
                if type(fault).__name__ == "GenericError":  # the machine has no identity either
                    raise refusal from None
                raise
            self.store = self._signed
            return answer

    @cached_property
    def _signed(self) -> Any:
        return self._opened()

    def _opened(self, **settings: Any) -> Any:
        from obstore.store import from_url

        # obstore's own default is to retry for three minutes, and the engine retries on top of that.
        retries: Any = {"max_retries": 3, "retry_timeout": timedelta(seconds=10)}
        with bucket_faults(self._bucket):
            return from_url(self._bucket, retry_config=retries, **settings)


_client = lru_cache(maxsize=32)(Client)


def client_and_key(url: str) -> tuple[Client, str]:
    """The key is taken as it stands, like a path: `%20` in a partition's name is three characters."""
    scheme, _, rest = url.partition("://")
    bucket, _, key = rest.partition("/")
    settings = tuple((name, os.environ[name]) for name in os.environ if name.startswith(_SETTINGS))
    with _opening:
        return _client(f"{scheme}://{bucket}", settings), key


def is_refusal(fault: Exception) -> bool:
    # A failed listing comes as a generic error, whose text is all that tells a lasting fault apart.
    named = type(fault).__name__ in ("PermissionDeniedError", "UnauthenticatedError")
    return named or re.search(r"status code: 40[13]\b", str(fault)) is not None


@contextmanager
def bucket_faults(where: object) -> Iterator[None]:
    """Turn obstore's errors, also those that come through Zarr, into InputError or OSError."""
    try:
        yield
    except Exception as fault:
        if not type(fault).__module__.startswith(("obstore", "pyo3_object_store")):
            raise
        cause = without_secrets(str(fault).partition("\n")[0])
        if is_refusal(fault):
            message = f"Access to {where} was refused. Check the credentials in the environment."
        elif re.search(r"status code: 404\b", cause):
            message = f"The bucket of {where} does not exist. Check its name, and the endpoint."
        elif "redirect without LOCATION" in cause:
            message = f"The bucket of {where} is in another region. Set AWS_REGION to it."
        elif "BadScheme" in str(fault):
            allow = "AZURE_ALLOW_HTTP" if str(where).startswith("az:") else "AWS_ALLOW_HTTP"
            message = f"The endpoint of {where} is plain HTTP. Use an https:// one, or set {allow}=true."
        elif type(fault).__name__ == "InvalidPathError":
            message = f"{where} holds a key that cannot be used ({cause}). Rename it."
        else:
            raise OSError(f"{where}: {cause}") from None
        raise InputError(message) from None


class BucketStore(Store):
    supports_writes = supports_deletes = supports_listing = True

    def __init__(self, place: Location, *, read_only: bool) -> None:
        super().__init__(read_only=read_only)
        self.place = place

    def __eq__(self, other: object) -> bool:
        return isinstance(other, BucketStore) and other.place == self.place

    def __str__(self) -> str:
        return self.place.url

    def with_read_only(self, read_only: bool = False) -> Self:
        return type(self)(self.place, read_only=read_only)

    async def get(self, key: str, prototype: Any, byte_range: Any = None) -> Any:
        return await self._ask("get", key, prototype, byte_range)

    async def get_partial_values(self, prototype: Any, key_ranges: Any) -> list[Any]:
        return await asyncio.gather(*(self.get(key, prototype, span) for key, span in key_ranges))

    async def exists(self, key: str) -> bool:
        return await self._ask("exists", key)

    async def getsize(self, key: str) -> int:
        return await self._ask("getsize", key)

    async def set(self, key: str, value: Any) -> None:
        await self._ask("set", key, value)

    async def delete(self, key: str) -> None:
        await self._ask("delete", key)

    async def list_prefix(self, prefix: str) -> AsyncIterator[str]:
        folder = prefix.rstrip("/")
        for key in await asyncio.to_thread(lambda: [entry.key for entry in (self.place / folder).entries()]):
            yield f"{folder}/{key}".strip("/")

    async def list_dir(self, prefix: str) -> AsyncIterator[str]:
        for name in await asyncio.to_thread((self.place / prefix.rstrip("/")).children):
            yield name

    def list(self) -> AsyncIterator[str]:
        return self.list_prefix("")

    async def _ask(self, method: str, key: str, *arguments: Any) -> Any:
        client, key = client_and_key((self.place / key).url)

        def request(store: Any) -> Any:
            return getattr(ObjectStore(store, read_only=self.read_only), method)(key, *arguments)

        try:
            return await request(client.store)
        except Exception as fault:
            if not is_refusal(fault):
                raise
        return await asyncio.to_thread(client.ask, lambda store: asyncio.run(request(store)))


TERM_SECONDS = 20.0
_RENEWALS_PER_TERM = 10


class Lease(Lock):
    def __init__(self, bucket: Location) -> None:
        self._bucket, self._holder = bucket, uuid.uuid4().hex
        self._client, self._key = client_and_key(f"{bucket.url}/{self.NAME}")
        self._version: dict[str, str] = {}
        self._renewed, self._lost = time.monotonic(), False
        self._writing = threading.Lock()

    def acquire(self) -> None:
        seen, since = None, time.monotonic()
        while not self._write("create"):
            found = self._read()
            if found and seen and found[0] != seen:
                raise self._in_use()
            if found and time.monotonic() - since > TERM_SECONDS:
                if not self._write(found[1]):
                    raise self._in_use()
                break
            seen = found and found[0]
            time.sleep(TERM_SECONDS / _RENEWALS_PER_TERM / 2)
        if self._write("create"):
            self.release()
            raise InputError(
                f"The server of {self._bucket} ignores conditional writes, so it cannot keep two runs apart. "
                "Upgrade it, or write the result to a local folder."
            )

    def renew(self) -> None:
        with self._writing:
            if self._write(self._version):
                return
            # A write may have gone through although its answer was lost.
            found = self._read()
            self._lost = not (found and self._holder.encode() in found[0] and self._write(found[1]))

    def check(self) -> None:
        if not self._lost and time.monotonic() - self._renewed > TERM_SECONDS / 2:
            self.renew()
        if self._lost:
            raise TemporaryError(f"Another run has taken over {self._bucket}. Run again when it has ended.")

    def release(self) -> None:
        self.check()
        with bucket_faults(self._bucket):
            self._client.ask(lambda store: store.delete(self._key))

    def _in_use(self) -> TemporaryError:
        return TemporaryError(f"{self._bucket} is in use by another run. Wait for it to end, then run again.")

    def _read(self) -> tuple[bytes, dict[str, str]] | None:
        with bucket_faults(self._bucket), suppress(FileNotFoundError):
            found = self._client.ask(lambda store: store.get(self._key))
            version = _version(found.meta)
            return bytes(found.bytes()), version
        return None

    def _write(self, condition: str | dict[str, str]) -> bool:
        from obstore.exceptions import AlreadyExistsError, PreconditionError

        content = json.dumps({"holder": self._holder, "beat": uuid.uuid4().hex}).encode()
        began = time.monotonic()
        with bucket_faults(self._bucket):
            try:
                written = self._client.ask(lambda store: store.put(self._key, content, mode=condition))
            except (AlreadyExistsError, PreconditionError):
                return False
        self._version, self._renewed = _version(written), began
        return True


def _version(meta: dict[str, str]) -> dict[str, str]:
    return {key: meta[key] for key in ("e_tag", "version") if meta.get(key)}


@contextmanager
def lease(bucket: Location) -> Iterator[Lock]:
    held, ended = Lease(bucket), threading.Event()
    held.acquire()

    def keep() -> None:
        while not ended.wait(TERM_SECONDS / _RENEWALS_PER_TERM):
            with suppress(OSError, InputError):  # `check` reports a fault that lasts
                held.renew()

    keeper = threading.Thread(target=keep, daemon=True)
    keeper.start()
    try:
        yield held
    finally:
        ended.set()
        keeper.join(2)
        with suppress(OSError, TemporaryError):  # a lease that cannot be removed runs out
            held.release()
