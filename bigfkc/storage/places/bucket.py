"""Object stores through obstore, which takes endpoints and credentials from the environment."""

import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from datetime import timedelta
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self
from urllib.parse import urlsplit

from bigfkc.errors import InputError, optional, unknown_name, without_secrets
from bigfkc.storage.places.location import Entry, Location, Lock

if TYPE_CHECKING:
    from zarr.abc.store import Store

SCHEMES = ("s3", "gs", "az")
_REFUSALS = ("PermissionDeniedError", "UnauthenticatedError")


class Bucket(Location):
    @classmethod
    def at(cls, url: str) -> Self:
        scheme = url.partition("://")[0]
        if scheme not in SCHEMES:
            raise unknown_name("kind of URL", f"{scheme}://", (f"{known}://" for known in SCHEMES))
        if "@" in urlsplit(url).netloc or without_secrets(url) != url:
            raise InputError(
                f"A {scheme}:// URL must not hold credentials or a query. Set them in the environment, "
                "for instance AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY."
            )
        optional("obstore", "cloud")
        return cls(url.rstrip("/"))

    def __getstate__(self) -> dict[str, str]:
        return {"url": self.url}  # the client holds credentials; each worker has its own

    @cached_property
    def client(self) -> Any:
        from obstore.store import from_url

        # obstore's own default is to retry for three minutes, and the engine retries on top of that.
        retries: Any = {"max_retries": 3, "retry_timeout": timedelta(seconds=10)}
        with bucket_faults(self):
            return from_url(self.url, retry_config=retries)

    def get(self, key: str) -> bytes | None:
        with bucket_faults(self):
            try:
                return bytes(self.client.get(key).bytes())
            except FileNotFoundError:
                return None

    def put(self, key: str, content: bytes, *, durable: bool = False) -> None:
        with bucket_faults(self):
            self.client.put(key, content)

    def entries(self) -> Iterator[Entry]:
        def entry(key: str, meta: dict[str, Any]) -> Entry:
            return Entry(key, meta["size"], meta["e_tag"] or str(meta["last_modified"]))

        found = False
        with bucket_faults(self):
            for page in self.client.list():
                found = True
                yield from (entry(meta["path"], meta) for meta in page)
            if not found and (meta := self._own_object()):
                yield entry("", meta)

    def children(self) -> list[str]:
        with bucket_faults(self):
            found = self.client.list_with_delimiter()
        return sorted({*found["common_prefixes"], *(meta["path"] for meta in found["objects"])})

    def remove(self) -> None:
        with bucket_faults(self):
            for page in self.client.list():
                self.client.delete([meta["path"] for meta in page])
            if self._own_object():
                parent, name = self._split()
                parent.client.delete(name)

    def zarr_store(self, *, read_only: bool) -> "Store":
        from zarr.storage import ObjectStore

        return ObjectStore(self.client, read_only=read_only)

    def locked(self) -> AbstractContextManager[Lock]:
        from bigfkc.storage.places.lease import lease

        return lease(self)

    def _split(self) -> tuple["Bucket", str]:
        parent, _, name = self.url.rpartition("/")
        return Bucket(parent), name

    def _own_object(self) -> dict[str, Any] | None:
        if not urlsplit(self.url).path:
            return None
        parent, name = self._split()
        try:
            return parent.client.head(name)
        except FileNotFoundError:
            return None


@contextmanager
def bucket_faults(where: object) -> Iterator[None]:
    """Turn obstore's errors, also those that come through Zarr, into InputError or OSError."""
    try:
        yield
    except Exception as fault:
        kind = type(fault)
        if not kind.__module__.startswith(("obstore", "pyo3_object_store")):
            raise
        cause = without_secrets(str(fault).partition("\n")[0])
        # A failed listing comes as a generic error, whose text is all that tells a lasting fault apart.
        if kind.__name__ in _REFUSALS or re.search(r"status code: 40[13]\b", cause):
            raise InputError(
                f"Access to {where} was refused. Check the credentials in the environment."
            ) from None
        if re.search(r"status code: 404\b", cause):
            raise InputError(
                f"The bucket of {where} does not exist. Check its name, and the endpoint."
            ) from None
        raise OSError(f"{where}: {cause}") from None
