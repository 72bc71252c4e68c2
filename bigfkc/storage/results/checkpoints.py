"""The state of each phase of a fit, kept so that a stopped run redoes little."""

from dataclasses import dataclass
from typing import Any

from bigfkc.storage.places.location import Location
from bigfkc.storage.results.packed import pack, unpack
from bigfkc.storage.retry import retried

# Raise it when any phase's state changes its meaning. A run that an earlier version began then fits again.
_VERSION = 3


@dataclass(frozen=True)
class Checkpoints:
    location: Location | None = None  # None keeps nothing

    def within(self, name: str) -> "Checkpoints":
        """For steps that are repeated under the same names."""
        return Checkpoints(self.location and self.location / name)

    @retried
    def load(self, name: str) -> Any:
        return unpack(self.location.get(f"{name}.{_VERSION}")) if self.location else None

    @retried
    def save(self, name: str, value: Any) -> None:
        if self.location:
            self.location.put(f"{name}.{_VERSION}", pack(value))
