"""Listing a store of very many objects while it is opened, by whatever means the opener has lent."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

from bigfkc.storage.places.base import Entry, Location

Summary = TypeVar("Summary")
# Takes a place, what summarises some of its entries, and what fails wherever the place cannot be seen.
Lister = Callable[[Location, Callable[[Iterator[Entry]], Any], Callable[[], object]], list[Any]]

_MANY_OBJECTS = 50_000  # fewer are listed before a cluster has answered
_lent: ContextVar[Lister | None] = ContextVar("lister", default=None)


@contextmanager
def listing_by(lister: Lister | None) -> Iterator[None]:
    token = _lent.set(lister)
    try:
        yield
    finally:
        _lent.reset(token)


def summaries(
    place: Location, summarise: Callable[[Iterator[Entry]], Summary], probe: Callable[[], object], count: int
) -> list[Summary]:
    """Summaries that together cover the place's objects, of which about `count` are expected."""
    if count >= _MANY_OBJECTS and (lister := _lent.get()):
        return lister(place, summarise, probe)
    return [summarise(place.entries())]
