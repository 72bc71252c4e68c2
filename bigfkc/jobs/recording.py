"""The options that shape a result, as the JSON that the result keeps and that a resumed run must match."""

from typing import Any

import numpy as np

from bigfkc.jobs.findings import as_json
from bigfkc.options import LabelOptions, ResourceOptions
from bigfkc.protocol import Core, Hints
from bigfkc.storage.results.store import digest_of
from bigfkc.values import Value

_HINTS = tuple(vars(Hints()))


def recorded_options(options: LabelOptions, hints: Hints | None = None) -> dict[str, Any]:
    """Hints, weights in memory and a user's own core are recorded by their digests."""
    record = {name: value for name, value in options if name not in (*ResourceOptions.model_fields, "method")}
    if hints is not None:
        record |= {kind: digest_of(getattr(hints, kind)) if kind in hints.kinds else None for kind in _HINTS}
    if not isinstance(options.weights, str | None):
        record["weights"] = {"in_memory": True}  # the source's fingerprint covers their values
    if isinstance(core := record.get("algorithm"), Core):
        record["algorithm"] = {"core": core.name, "settings": digest_of(_settings(vars(core)))}
    return as_json(record)


def _settings(value: Any) -> Any:
    """What can be told of an object's state without its address, which would differ on every run."""
    match value:
        case None | bool() | int() | float() | str() | np.generic() | np.ndarray() | Value():
            return value
        case dict():
            return {str(key): _settings(item) for key, item in value.items()}
        case list() | tuple():
            return [_settings(item) for item in value]
    return getattr(value, "__qualname__", type(value).__qualname__)
