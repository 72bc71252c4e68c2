"""The options that shape a result, as the JSON that the result keeps and that a resumed run must match."""

from typing import Any, TypeVar

import numpy as np

from bigfkc.engine.hints import Guidance
from bigfkc.jobs.findings import as_json
from bigfkc.options import LabelOptions, ResourceOptions
from bigfkc.protocol import Core, Hints
from bigfkc.storage.conventions import Conventions
from bigfkc.storage.places.location import Location
from bigfkc.storage.results.store import ResultStore, digest_of, digest_of_joined
from bigfkc.values import Value

Labelling = TypeVar("Labelling", bound=LabelOptions)

_HINTS = tuple(vars(Hints()))
_UNRECORDED = (*ResourceOptions.model_fields, "method", "fail_on_drift")
_PLAIN = (str, int, float, tuple, dict, type(None))


def recorded_options(options: LabelOptions, guidance: Guidance | None = None) -> dict[str, Any]:
    """Hints, weights in memory and a user's own core are recorded by their digests."""
    record = {name: value for name, value in options if name not in _UNRECORDED}
    if guidance is not None:
        hints = guidance.hints
        record |= {kind: digest_of(getattr(hints, kind)) if kind in hints.kinds else None for kind in _HINTS}
        if known := guidance.known:  # all of them shape the result, and not only those that the core is shown
            digest = digest_of_joined(np.c_[numbers, labels] for numbers, labels in known.rows())
            record["known_labels"] = digest_of([digest, known.names]) if known.names else digest
    if not isinstance(options.weights, str | None):
        record["weights"] = {"in_memory": True}  # the source's fingerprint covers their values
    if isinstance(core := record.get("algorithm"), Core):
        record["algorithm"] = {"core": core.name, "settings": digest_of(_settings(vars(core)))}
    return as_json(record)


def as_first_run(options: Labelling, output: Location) -> tuple[Labelling, Conventions | None]:
    """A rerun reads its input as the first run did, also without being told of absent chunks again."""
    if options.overwrite or (found := ResultStore(output).header()) is None:
        return options, None
    told = options.absent_chunks or found["options"].get("absent_chunks")
    return options.model_copy(update={"absent_chunks": told}), Conventions.of(found)


def defaults_among(options: LabelOptions) -> list[str]:
    fields = type(options).model_fields
    return [name for name, value in options if isinstance(value, _PLAIN) and value == fields[name].default]


def changed_options(before: dict[str, Any], now: dict[str, Any]) -> list[str]:
    """Between two headers. An option that both left alone is unchanged, even if it or its default is new."""

    def left_alone(header: dict[str, Any], name: str) -> bool:
        return name not in header["options"] or name in header.get("defaults", ())

    return [
        name
        for name in now["options"] | before["options"]
        if before["options"].get(name) != now["options"].get(name)
        and not (left_alone(before, name) and left_alone(now, name))
    ]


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
