"""A prefix or an object in an object store, which behaves as a folder or a file does.

`Bucket` is the location. Its requests go through one obstore client for each bucket, which takes its endpoint
and credentials from the environment. `Lease` is its lock.
"""

import asyncio
import itertools
import json
import os
import re
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, suppress
from datetime import timedelta
from functools import cached_property, lru_cache, partial
from typing import Any, Self

from zarr.abc.store import Store
from zarr.storage import ObjectStore

from bigfkc.errors import InputError, TemporaryError, import_optional, unknown_name, without_secrets
from bigfkc.storage.places.base import Entry, Listing, Location, LocationStore, Lock

_SCHEMES = ("s3", "gs", "az")
_PAGE_KEYS = 1000  # the number of keys in one page of a listing
_SERIAL_PAGES = 2  # After this many pages, the rest of a listing is split into ranges of keys.
_MAX_PARALLEL_LISTINGS = 16
_HADOOP_MARKER = "_$folder$"

_SETTING_PREFIXES = ("AWS_", "GOOGLE_", "SERVICE_ACCOUNT", "AZURE_")  # of obstore's environment variables
# If one of these variables is set, the environment alone decides whether requests are signed.
_CREDENTIAL_VARIABLES = {
    "s3": r"AWS_(ACCESS_KEY_ID|WEB_IDENTITY|CONTAINER_CREDENTIALS|SKIP_SIGNATURE)",
    "gs": r"GOOGLE_(SERVICE_ACCOUNT|APPLICATION_CREDENTIALS|SKIP_SIGNATURE)|SERVICE_ACCOUNT",
}
_client_lock = threading.Lock()

TERM_SECONDS = 20.0  # A lease that is not renewed for this long may be taken over.
_RENEWALS_PER_TERM = 10


class Bucket(Location):
    @classmethod
    def from_url(cls, url: str) -> Self:
        scheme, _, rest = url.partition("://")
        if scheme not in _SCHEMES:
            raise unknown_name("kind of URL", f"{scheme}://", (f"{known}://" for known in _SCHEMES))
        if re.match(r"[^/]*(@|:.*@)", rest) or re.search(r"\?[\w-]+=", rest):
            raise InputError(
                f"A {scheme}:// URL must not hold credentials or a query. Set them in the environment, "
                "for instance AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY."
            )
        if not re.fullmatch(r"[\w.-]+", rest.partition("/")[0]):
            raise InputError(f"A {scheme}:// URL must begin with the whole name of a bucket.")
        import_optional("obstore", "cloud")
        return cls(f"{scheme}://" + "/".join(part for part in rest.split("/") if part not in ("", ".")))

    @property
    def key(self) -> str:
        return self.url.partition("://")[2].partition("/")[2]

    def call(self, method: str, *arguments: Any, **keywords: Any) -> Any:
        """Call a method of obstore's store on this key."""
        client, key = get_client_and_key(self.url)
        with translate_bucket_errors(self):
            return client.call(lambda store: getattr(store, method)(key, *arguments, **keywords))

    def get(self, key: str) -> bytes | None:
        with translate_bucket_errors(self), suppress(FileNotFoundError):
            return bytes((self / key).call("get").bytes())
        return None

    def put(self, key: str, content: bytes, *, durable: bool = False) -> None:
        (self / key).call("put", content)

    def entries(self) -> Iterator[Entry]:
        n_listed = 0
        try:
            for entry in itertools.islice(self._list_range("", None), _SERIAL_PAGES * _PAGE_KEYS):
                n_listed += 1
                yield entry
        except InputError:  # A policy may allow reading an object, and yet forbid listing.
            meta = None if n_listed else self._head()
            if not meta:
                raise
            yield _make_entry("", meta)
            return
        if not n_listed and (meta := self._head()):
            yield _make_entry("", meta)
        elif n_listed == _SERIAL_PAGES * _PAGE_KEYS:
            yield from _list_in_parallel(self._split_keys_after(entry.key))

    def split_listing(self, workers: int) -> list[Listing]:
        last = next(itertools.islice(self._list_range("", None), _SERIAL_PAGES * _PAGE_KEYS, None), None)
        if last is None:
            return [self.entries]
        return [partial(self._list_range, "", last.key), *self._split_keys_after(last.key)]

    def list_level(self) -> tuple[list[str], list[str]]:
        listing = self.call("list_with_delimiter")
        objects = [meta["path"][self._prefix_length :] for meta in listing["objects"]]
        folders = [path[self._prefix_length :] for path in listing["common_prefixes"]]
        return folders, [name for name in objects if name and not name.endswith(_HADOOP_MARKER)]

    def remove(self) -> None:
        client = get_client_and_key(self.url)[0]
        with translate_bucket_errors(self):
            for page in self._list_pages(""):
                keys = [meta["path"] for meta in page]
                client.call(lambda store: store.delete(keys))  # noqa: B023
        if self._head():
            self.call("delete")

    def zarr_store(self, *, read_only: bool) -> Store:
        return _BucketStore(self, read_only=read_only)

    def locked(self) -> AbstractContextManager[Lock]:
        return _hold_lease(self)

    def _split_keys_after(self, key: str) -> list[Listing]:
        """Split the later keys by the first two digits of their first number, in which chunks differ."""
        # A colon sorts after the digits and the slash. Some servers skip a folder that an edge names.
        edges = [re.split(r"\d", key)[0] + f"{digits:02}:" for digits in range(100)]
        if self.url.startswith("az:") or "--x-s3" in self.url:  # Neither can start a listing in the middle.
            return [partial(self._list_range, key, None)]
        edges = [key, *(edge for edge in edges if edge > key)]
        return [partial(self._list_range, *ends) for ends in zip(edges, [*edges[1:], None], strict=True)]

    def _list_range(self, after: str, last: str | None) -> Iterator[Entry]:
        """Yield the entries whose keys come after `after`, up to and including `last`."""
        skip = self._prefix_length
        listed = (_make_entry(meta["path"][skip:], meta) for page in self._list_pages(after) for meta in page)
        for entry, next_entry in itertools.pairwise(itertools.chain(listed, [None])):
            assert entry is not None
            if last is not None and entry.key > last:
                return
            if entry.size or not self._is_folder_marker(entry.key, next_entry.key if next_entry else ""):
                yield entry

    def _is_folder_marker(self, key: str, next_key: str) -> bool:
        """Return whether an empty object only marks a folder, as consoles, Hadoop and mounts do."""
        if not key or key.endswith(_HADOOP_MARKER) or next_key.startswith(f"{key}/"):
            return True
        return (self / key)._head() is None  # obstore lists `name/` as `name`.

    def _list_pages(self, after: str) -> Iterator[list[dict[str, Any]]]:
        client, key = get_client_and_key(self.url)

        def begin(store: Any) -> Iterator[list[dict[str, Any]]]:
            pages = store.list(key, offset=(self / after).key if after else None, chunk_size=_PAGE_KEYS)
            return itertools.chain([next(pages, [])], pages)

        with translate_bucket_errors(self):
            yield from client.call(begin)

    @property
    def _prefix_length(self) -> int:
        """The length of this key and its slash, with which every listed path begins."""
        return len(self.key) + 1 if self.key else 0

    def _head(self) -> dict[str, Any] | None:
        """Return the metadata of the object with exactly this key, or None if there is none."""
        with suppress(FileNotFoundError):
            return self.call("head") if self.key else None
        return None


def _list_in_parallel(listings: list[Listing]) -> Iterator[Entry]:
    with ThreadPoolExecutor(_MAX_PARALLEL_LISTINGS) as pool:
        # Submit them in groups, so that few entries wait in memory.
        for first in range(0, len(listings), _MAX_PARALLEL_LISTINGS):
            group = listings[first : first + _MAX_PARALLEL_LISTINGS]
            for entries in pool.map(lambda listing: list(listing()), group):
                yield from entries


def _make_entry(key: str, meta: dict[str, Any]) -> Entry:
    return Entry(key, meta["size"], meta["e_tag"] or str(meta["last_modified"]))


class _Client:
    """The obstore stores of one bucket, unsigned and signed.

    With no credentials in the environment, requests go unsigned until one is refused. Only then is the
    machine's identity sought. In the other order, a public bucket would wait for a metadata service that a
    laptop does not have.
    """

    def __init__(self, bucket: str, settings: tuple[tuple[str, str], ...]) -> None:
        self._bucket = bucket
        pattern = _CREDENTIAL_VARIABLES.get(bucket.partition(":")[0])
        self._starts_unsigned = pattern is not None and not any(
            re.match(pattern, name) and value for name, value in settings
        )
        self._may_sign = dict(settings).get("AWS_EC2_METADATA_DISABLED", "").lower() != "true"
        self.store = self._open_store(skip_signature=True) if self._starts_unsigned else self._signed_store

    @property
    def is_unsigned(self) -> bool:
        """Whether requests have so far gone unsigned, since the environment has no credentials."""
        return self._is_unsigned_store(self.store)

    def call(self, request: Callable[[Any], Any]) -> Any:
        """Return `request(store)` for a store of the whole bucket. If it is refused, try again signed."""
        store = self.store
        try:
            return request(store)
        except Exception as refusal:
            if not (self._may_sign and self._is_unsigned_store(store) and _is_refusal(refusal)):
                raise
            try:
                answer = request(self._signed_store)
            except Exception as error:
                if type(error).__name__ == "GenericError":  # The machine has no identity either.
                    raise refusal from None
                raise
            self.store = self._signed_store
            return answer

    def _is_unsigned_store(self, store: Any) -> bool:
        # Look in `vars`, because reading the cached property would open the signed store.
        return self._starts_unsigned and store is not vars(self).get("_signed_store")

    @cached_property
    def _signed_store(self) -> Any:
        return self._open_store()

    def _open_store(self, **settings: Any) -> Any:
        from obstore.store import from_url

        # obstore's own default is to retry for three minutes, and the engine retries on top of that.
        retries: Any = {"max_retries": 3, "retry_timeout": timedelta(seconds=10)}
        with translate_bucket_errors(self._bucket):
            return from_url(self._bucket, retry_config=retries, **settings)


_client = lru_cache(maxsize=32)(_Client)


def get_client_and_key(url: str) -> tuple[_Client, str]:
    """Return the bucket's client, and the key as it is written: `%20` in a name is three characters."""
    scheme, _, rest = url.partition("://")
    bucket, _, key = rest.partition("/")
    settings = tuple((name, os.environ[name]) for name in os.environ if name.startswith(_SETTING_PREFIXES))
    with _client_lock:
        return _client(f"{scheme}://{bucket}", settings), key


def _is_refusal(error: Exception) -> bool:
    # A failed listing comes as a generic error, so only its text shows that it was refused.
    has_refusal_type = type(error).__name__ in ("PermissionDeniedError", "UnauthenticatedError")
    return has_refusal_type or re.search(r"status code: 40[13]\b", str(error)) is not None


@contextmanager
def translate_bucket_errors(where: object) -> Iterator[None]:
    """Turn obstore's errors, also those that come through Zarr, into InputError or OSError."""
    try:
        yield
    except Exception as error:
        if not type(error).__module__.startswith(("obstore", "pyo3_object_store")):
            raise
        cause = without_secrets(str(error).partition("\n")[0])
        if _is_refusal(error):
            message = f"Access to {where} was refused. Check the credentials in the environment."
        elif re.search(r"status code: 404\b", cause):
            message = f"The bucket of {where} does not exist. Check its name, and the endpoint."
        elif "redirect without LOCATION" in cause:
            message = f"The bucket of {where} is in another region. Set AWS_REGION to it."
        elif "BadScheme" in str(error):
            allow = "AZURE_ALLOW_HTTP" if str(where).startswith("az:") else "AWS_ALLOW_HTTP"
            message = f"The endpoint of {where} is plain HTTP. Use an https:// one, or set {allow}=true."
        elif type(error).__name__ == "InvalidPathError":
            message = f"{where} holds a key that cannot be used ({cause}). Rename it."
        else:
            raise OSError(f"{where}: {cause}") from None
        raise InputError(message) from None


class _BucketStore(LocationStore):
    """A prefix as a Zarr store. Zarr's own would need a client, and its connections, for each prefix."""

    async def get(self, key: str, prototype: Any, byte_range: Any = None) -> Any:
        return await self._call("get", key, prototype, byte_range)

    async def exists(self, key: str) -> bool:
        return await self._call("exists", key)

    async def getsize(self, key: str) -> int:
        return await self._call("getsize", key)

    async def set(self, key: str, value: Any) -> None:
        await self._call("set", key, value)

    async def delete(self, key: str) -> None:
        await self._call("delete", key)

    async def _call(self, method: str, key: str, *arguments: Any) -> Any:
        client, key = get_client_and_key((self.place / key).url)

        def request(store: Any) -> Any:
            return getattr(ObjectStore(store, read_only=self.read_only), method)(key, *arguments)

        try:
            return await request(client.store)
        except Exception as error:
            if not _is_refusal(error):
                raise
        return await asyncio.to_thread(client.call, lambda store: asyncio.run(request(store)))


class Lease(Lock):
    """A lock in an object store: an object that its holder keeps rewriting.

    A lease is taken with a conditional write. Its holder is presumed dead when the object has stayed the same
    for a whole term, as timed by the run that wants it, so no two clocks ever have to agree.
    """

    def __init__(self, bucket: Location) -> None:
        self._bucket = bucket
        self._holder = uuid.uuid4().hex
        self._client, self._key = get_client_and_key(f"{bucket.url}/{self.NAME}")
        self._version: dict[str, str] = {}  # of this holder's last write
        self._renewed_at = time.monotonic()
        self._is_lost = False
        self._write_lock = threading.Lock()

    def acquire(self) -> None:
        last_content = None
        began = time.monotonic()
        while not self._write("create"):
            content, version = self._read() or (None, {})
            if content is not None:
                if last_content and content != last_content:
                    raise self._make_in_use_error()
                if time.monotonic() - began > TERM_SECONDS:
                    if not self._write(version):
                        raise self._make_in_use_error()
                    break
            last_content = content
            time.sleep(TERM_SECONDS / _RENEWALS_PER_TERM / 2)
        # The object now exists, so a server that honours conditions must refuse to create it again.
        if self._write("create"):
            self.release()
            raise InputError(
                f"The server of {self._bucket} ignores conditional writes, so it cannot keep two runs apart. "
                "Upgrade it, or write the result to a local folder."
            )

    def renew(self) -> None:
        with self._write_lock:
            if self._write(self._version):
                return
            # A write may have gone through although its answer was lost.
            content, version = self._read() or (b"", {})
            self._is_lost = not (self._holder.encode() in content and self._write(version))

    def check(self) -> None:
        if not self._is_lost and time.monotonic() - self._renewed_at > TERM_SECONDS / 2:
            self.renew()
        if self._is_lost:
            raise TemporaryError(f"Another run has taken over {self._bucket}. Run again when it has ended.")

    def release(self) -> None:
        self.check()
        with translate_bucket_errors(self._bucket):
            self._client.call(lambda store: store.delete(self._key))

    def _make_in_use_error(self) -> TemporaryError:
        return TemporaryError(f"{self._bucket} is in use by another run. Wait for it to end, then run again.")

    def _read(self) -> tuple[bytes, dict[str, str]] | None:
        """Return the lease's content and version, or None if there is no lease."""
        with translate_bucket_errors(self._bucket), suppress(FileNotFoundError):
            response = self._client.call(lambda store: store.get(self._key))
            version = _get_version(response.meta)
            return bytes(response.bytes()), version
        return None

    def _write(self, condition: str | dict[str, str]) -> bool:
        """Write the lease if the condition holds, and return whether it did. It is "create" or a version."""
        from obstore.exceptions import AlreadyExistsError, PreconditionError

        content = json.dumps({"holder": self._holder, "beat": uuid.uuid4().hex}).encode()
        began = time.monotonic()
        with translate_bucket_errors(self._bucket):
            try:
                written = self._client.call(lambda store: store.put(self._key, content, mode=condition))
            except (AlreadyExistsError, PreconditionError):
                return False
        self._version = _get_version(written)
        self._renewed_at = began
        return True


def _get_version(meta: dict[str, str]) -> dict[str, str]:
    return {key: meta[key] for key in ("e_tag", "version") if meta.get(key)}


@contextmanager
def _hold_lease(bucket: Location) -> Iterator[Lock]:
    """Acquire the lease, and renew it on a thread until the block ends."""
    lease = Lease(bucket)
    ended = threading.Event()
    lease.acquire()

    def keep_renewing() -> None:
        while not ended.wait(TERM_SECONDS / _RENEWALS_PER_TERM):
            with suppress(OSError, InputError):  # If the error lasts, `check` reports it.
                lease.renew()

    renewer = threading.Thread(target=keep_renewing, daemon=True)
    renewer.start()
    try:
        yield lease
    finally:
        ended.set()
        renewer.join(2)
        with suppress(OSError, TemporaryError):  # A lease that cannot be removed will expire.
            lease.release()
