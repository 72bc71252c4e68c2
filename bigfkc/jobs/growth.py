"""Finding a result's rows in an input that may have grown, moved or changed."""

import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from bigfkc.engine.inputs import narrow_rows
from bigfkc.errors import InputError
from bigfkc.jobs.inventory import Inventory, digest_features
from bigfkc.jobs.matching import GONE, SAME, UNKNOWN, CurrentInput, GrowingAxis, GrowingFolder, view_input
from bigfkc.jobs.origin import (
    input_location,
    open_clustered_features,
    stored_selection,
)
from bigfkc.jobs.result import Result, open_fit
from bigfkc.options import LabelOptions
from bigfkc.storage.blocks import Box
from bigfkc.storage.inputs import open_source
from bigfkc.storage.parts import InputPart
from bigfkc.storage.places.location import locate
from bigfkc.storage.row_codes import RowCodes, choose_tiling
from bigfkc.storage.source import Selection, Source
from bigfkc.values import Array


@dataclass(frozen=True, eq=False)
class Growth:
    """An input in which all of a result's rows have been found."""

    now: CurrentInput
    inventory: Inventory  # of the result, with today's versions

    @property
    def held(self) -> Any:
        """The result's rows, in its order: the input itself, or a part of it."""
        return self.now.select_held(self.inventory)

    @cached_property
    def added(self) -> InputPart | None:
        """The rows that the result lacks, if there are any."""
        return self.now.select_added(self.inventory)

    @property
    def whole(self) -> Source | None:
        """All the rows, if the input has grown along an axis, and so may have new coordinates."""
        return self.now.whole if isinstance(self.now, GrowingAxis) else None

    def extend_inventory(self, added: Inventory) -> Inventory:
        """Return the inventory of all the rows, given that of the `added` ones."""
        return self.now.extend(self.inventory, added)


def find_growth(
    result: Result, given: Any, wanted_by: str, resources: dict[str, Any] | None = None
) -> Growth:
    """Open a result's input, or the one `given`, and refuse it if any of the result's rows has changed."""
    now = _open_input(result, given, wanted_by, resources or {})
    inventory = Inventory.load(result.store) or now.recover_inventory()
    verdicts = now.verify(inventory)
    is_bad = verdicts > (SAME if given is None else UNKNOWN)  # The user vouches for an input that is given.
    if not is_bad.any():
        return Growth(now, now.refresh(inventory))
    worst = verdicts.max()
    where = now.name_segments(inventory, np.flatnonzero(verdicts == worst))
    if worst == UNKNOWN:
        raise InputError(
            f"{now.name} has changed since it was clustered, in {where}, so its values may belong to other "
            "rows. Cluster it again, or if its earlier rows are the same, name it with --input."
        )
    change = f"it has lost {where}" if worst == GONE else f"there are other rows in {where}"
    raise InputError(
        f"{now.name} has changed since it was clustered: {change}. Restore the rows, or cluster it again."
    )


def reopen_input(result: Result, given: Any, wanted_by: str) -> tuple[Any, Source]:
    """Return the rows of a result's input that it holds, and the source of their clustered features.

    The rows are a Location, an object in memory, or a part of either. The user vouches for an input that is
    `given` and has just as many rows. It may be a table that lacks the features, such as the texts behind
    some vectors, and those then come from the result's own input.
    """
    if given is not None:
        data = arrange_like(result, _to_data(given))
        try:
            source = open_clustered_features(result, data)
        except InputError as error:
            if not (input_location(result) and _count_table_rows(data) == result.labels.shape):
                raise
            try:
                return data, reopen_input(result, None, wanted_by)[1]
            except InputError:
                raise error from None
        if source.layout.grid == result.labels.shape:
            return data, source
    growth = find_growth(result, given, wanted_by)
    data = growth.held
    return data, growth.now.whole if data is growth.now.data else open_clustered_features(result, data)


def _count_table_rows(data: Any) -> tuple[int, ...] | None:
    """Return the shape of a table's rows, whatever its columns hold, or None for other data."""
    with suppress(InputError):
        from bigfkc.storage.columns import open_named_columns

        for name in open_named_columns(data, (), ()).names[:1]:
            return open_source(data, Selection(columns=(f"{name}:category",))).layout.grid
    return None


def arrange_like(result: Result, data: Any) -> Any:
    """Return a table with its files in the result's order, if only those hold rows, or else the data."""
    inventory = Inventory.load(result.store)
    if inventory and inventory.segments.files:
        now = view_input(result, _to_data(data), inventory, {})
        has_all = isinstance(now, GrowingFolder) and set(inventory.segments.files) <= set(now.urls)
        if has_all and now.select_added(inventory) is None:
            held = now.select_held(inventory)
            return data if held is now.data else held
    return data


def flag_unseen_rows(result: Result, data: Any, source: Source, options: LabelOptions) -> RowCodes | None:
    """Flag the rows of `source` that the result's model has not learned. None means all of them."""
    result = open_fit(result)
    data = _to_data(data)
    tests = []
    for inventory in _list_related_inventories(result, data, source, options):
        now = view_input(result, data, inventory, {})
        spans = now.locate_segments(inventory)[now.verify(inventory) == SAME]
        if len(spans):
            tests.append(_LearnedRows.from_spans(result, data, inventory, spans).flag)
    if not tests:
        return None

    def flag_unseen(box: Box) -> Array:
        return source.read_mask(box) & ~np.any([test(box) for test in tests], axis=0)

    return RowCodes.from_function(choose_tiling(source.layout), flag_unseen, bool)


def _list_related_inventories(
    result: Result, data: Any, source: Source, options: LabelOptions
) -> Iterator[Inventory]:
    """Yield the inventories of those learned rows that the source may hold."""
    layout = source.layout
    try:
        own = Inventory.load(result.store) or view_input(result, data, None, {}).recover_inventory()
        open_clustered_features(result, data)
    except InputError:  # The input cannot be read as the fitted one was, so it is another.
        return
    ancestors = [replace(old, is_reproducible=False) for old in own.ancestors if old.name == layout.name]
    features = digest_features(source, options.array)
    for inventory in (own, *ancestors):
        has_same_form = (inventory.row_shape, inventory.features) == (layout.grid[1:], features)
        if has_same_form and inventory.options.get("within") in (None, options.within):
            yield inventory


@dataclass(frozen=True, eq=False)
class _LearnedRows:
    spans: Array  # (n_spans, 2): where each begins and ends along the first axis, in order
    narrowed: Source  # with the mask and the conditions under which they were learned

    @classmethod
    def from_spans(cls, result: Result, data: Any, inventory: Inventory, spans: Array) -> "_LearnedRows":
        options = LabelOptions.parse(
            {"where": inventory.options.get("where"), "array": result.options["array"]}
        )
        source = open_source(data, replace(stored_selection(result), mask=inventory.options.get("mask")))
        return cls(spans[np.argsort(spans[:, 0])], narrow_rows(data, source, options))

    def flag(self, box: Box) -> Array:
        n_edges_passed = np.searchsorted(
            self.spans.ravel(), np.arange(box.start[0], box.stop[0]), side="right"
        )
        in_span = np.repeat(n_edges_passed % 2 == 1, box.size // box.shape[0])
        return in_span & self.narrowed.read_mask(box)


def _to_data(given: Any) -> Any:
    return locate(given) if isinstance(given, str | os.PathLike) else given


def _open_input(result: Result, given: Any, wanted_by: str, resources: dict[str, Any]) -> CurrentInput:
    data = input_location(result) if given is None else _to_data(given)
    if data is None:
        raise InputError(
            f"{result.path} was made from data in memory, and {wanted_by} needs to read it again. "
            "Give it with --input, or in Python with input=."
        )
    try:
        now = view_input(result, data, Inventory.load(result.store), resources)
        shape = now.whole.layout.grid if isinstance(now, GrowingAxis) else None
    except InputError as error:
        remedy = f" The input is read again for {wanted_by}; if it has moved, give --input."
        raise InputError(f"{error}{remedy}" if given is None else str(error)) from None
    held = result.labels.shape
    if shape and (shape[1:] != held[1:] or shape[0] < held[0]):
        raise InputError(
            f"{now.name} has rows of the shape {shape}, but the result has {held}, so it has changed or is "
            "another. Give the input that was clustered, or cluster this one."
        )
    return now
