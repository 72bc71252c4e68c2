"""Sharing the listing of a store among the workers."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import TypeVar

from bigfkc.options import ResourceOptions
from bigfkc.runtime.executor import Executor
from bigfkc.runtime.memory import LIBRARY_BYTES, MIB, MemoryEstimate
from bigfkc.runtime.schedulers import Resources, names_a_cluster
from bigfkc.storage.places.location import Entry, Location
from bigfkc.storage.places.long_listing import Lister
from bigfkc.storage.retry import retried

Summary = TypeVar("Summary")
Summarise = Callable[[Iterator[Entry]], Summary]


def listed_here(place: Location, summarise: Summarise[Summary]) -> list[Summary]:
    return [_summarised(summarise, place.entries)]


def listed_by(executor: Executor, place: Location, summarise: Summarise[Summary]) -> list[Summary]:
    return executor.map(_summarised, summarise, retried(place.listings)(executor.slots))


def cluster_lister(options: ResourceOptions) -> Lister | None:
    """For opening an input. The run cannot be planned before that, so the lister connects by itself."""
    return partial(_on_cluster, options) if names_a_cluster(options) else None


def _on_cluster(
    options: ResourceOptions, place: Location, summarise: Summarise[Summary], probe: Callable[[], object]
) -> list[Summary]:
    with Resources.of(options, MemoryEstimate(LIBRARY_BYTES, 0, 0, MIB, "")).executor() as executor:
        executor.require_visible(str(place), probe)  # a blind worker would list nothing
        return listed_by(executor, place, summarise)


@retried
def _summarised(summarise: Summarise[Summary], listing: Callable[[], Iterator[Entry]]) -> Summary:
    return summarise(listing())
