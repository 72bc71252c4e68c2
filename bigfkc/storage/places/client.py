"""One obstore client for each bucket. It takes its endpoint and credentials from the environment."""

import os
import re
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import cached_property, lru_cache
from typing import Any

from bigfkc.errors import InputError, without_secrets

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
