"""A prefix as a Zarr store. Zarr's own would need a client, with its connections, for each prefix."""

import asyncio
from collections.abc import AsyncIterator
from typing import Any, Self

from zarr.abc.store import Store
from zarr.storage import ObjectStore

from bigfkc.storage.places.base import Location
from bigfkc.storage.places.client import client_and_key, is_refusal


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
