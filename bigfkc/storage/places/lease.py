"""One run at a time in an object store, by a lease that its holder keeps rewriting.

A lease is taken with a conditional write. Its holder is presumed dead when the object has stayed the same
for a whole term, as timed by the run that wants it, so no two clocks ever have to agree.
"""

import json
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from bigfkc.errors import InputError, TemporaryError
from bigfkc.storage.places.base import Location, Lock
from bigfkc.storage.places.client import bucket_faults, client_and_key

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
