"""Reading a result."""

import os
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import bigfkc.algorithms.catalogue  # noqa: F401  It registers the types that a stored model may name.
from bigfkc.engine.fitted import Fitted
from bigfkc.errors import InputError
from bigfkc.jobs.faults import explained_faults
from bigfkc.metrics.statistics import Statistics
from bigfkc.storage.places.location import Location, locate
from bigfkc.storage.results.store import ResultStore

_REPAIR = "Run the command that made it again, which mends it."


@dataclass(frozen=True, eq=False, repr=False)
class Result:
    """A complete result. The per-row members are Zarr arrays, so nothing is read until they are indexed."""

    store: ResultStore
    header: dict[str, Any]
    _this_run: dict[str, Any] = field(default_factory=dict)

    def __repr__(self) -> str:
        return (
            f"<bigfkc result {self.path}: {self.report['rows']:,} rows, {self.report['n_clusters']} clusters>"
        )

    @property
    def path(self) -> str:
        return str(self.store.location)

    @property
    def report(self) -> dict[str, Any]:
        """What `--json` prints."""
        return self.header["report"] | {"output": self.path, "options": self.options} | self._this_run

    @property
    def options(self) -> dict[str, Any]:
        return self.header["options"]

    @cached_property
    def labels(self) -> Any:
        if (labels := self.store.array("labels")) is None:
            raise InputError(f"{self.path} has lost its labels. {_REPAIR}")
        return labels

    @cached_property
    def memberships(self) -> Any:
        """None with `top=0`."""
        return self.store.array("memberships")

    @cached_property
    def membership_clusters(self) -> Any:
        """With `top`, the cluster that each kept membership belongs to; otherwise None."""
        return self.store.array("membership_clusters")

    @cached_property
    def model(self) -> Fitted:
        return self._loaded("model")

    @cached_property
    def statistics(self) -> Statistics:
        return self._loaded("statistics")

    def _loaded(self, name: str) -> Any:
        if (value := self.store.load(name)) is None:
            raise InputError(f"The {name} group of {self.path} is damaged. {_REPAIR}")
        return value


def read_header(path: "str | os.PathLike[str] | Location") -> tuple[ResultStore, dict[str, Any]]:
    store = ResultStore(locate(path))
    with explained_faults():
        if (header := store.header()) is None:
            raise InputError(f"There is no bigfkc result at {store.location}. Check the path.")
    return store, header


def open_result(path: "str | os.PathLike[str] | Location | Result") -> Result:
    """Open a complete result. An unfinished one is an error."""
    if isinstance(path, Result):
        return path
    store, header = read_header(path)
    if header["status"] != "complete":
        raise InputError(
            f"{store.location} is unfinished: its run is still going, or was stopped. Run the same "
            f"`bigfkc {header['command']}` command again to finish it."
        )
    return Result(store, header)
