"""Matching an input, as it is today, with the segments that an inventory lists.

Each segment is verified in the cheapest way that is open:

1. by its version, which costs no read;
2. by its checksum;
3. by labelling its rows again.
"""

from abc import ABC, abstractmethod
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import groupby
from typing import Any

import numpy as np

from bigfkc.errors import InputError, join_names
from bigfkc.jobs.inventory import Inventory, compute_checksums, conceal_partitions, leaves_rows_out, name_file
from bigfkc.jobs.origin import (
    open_clustered_features,
    recall_reading_options,
)
from bigfkc.jobs.relabelling import count_mismatches
from bigfkc.jobs.result import Result, load_model_if_available
from bigfkc.options import LabelOptions
from bigfkc.storage.formats.recognise import StoredInput
from bigfkc.storage.inputs import recognise_input
from bigfkc.storage.parts import InputPart, list_segments
from bigfkc.storage.places.base import is_unchanged, with_retries
from bigfkc.storage.places.location import locate
from bigfkc.storage.source import Segments, Source
from bigfkc.values import Array

SAME, UNKNOWN, CHANGED, GONE = range(4)  # the verdicts on a segment
_PROBED_ROWS = 512


@dataclass(frozen=True, eq=False)
class CurrentInput(ABC):
    """An input as it is today."""

    result: Result
    data: Any
    resources: dict[str, Any] = field(repr=False)  # for labelling rows again

    @cached_property
    def whole(self) -> Source:
        return with_retries(open_clustered_features)(self.result, self.data)

    @property
    @abstractmethod
    def name(self) -> str: ...

    @abstractmethod
    def list_versions(self, inventory: Inventory) -> Array:
        """Return today's version of each segment: 0 if it has none, and -1 if the segment is gone."""

    @abstractmethod
    def select(self, inventory: Inventory, first: int, stop: int) -> InputPart:
        """Return the part that should hold these segments."""

    @abstractmethod
    def select_probe(self, inventory: Inventory, first: int) -> InputPart:
        """Return a small part at the start of this segment."""

    @abstractmethod
    def select_held(self, inventory: Inventory) -> Any: ...

    @abstractmethod
    def select_added(self, inventory: Inventory) -> InputPart | None: ...

    @abstractmethod
    def locate_segments(self, inventory: Inventory) -> Array:
        """Return where each segment begins and ends in the whole input."""

    @abstractmethod
    def name_segments(self, inventory: Inventory, indices: Array) -> str: ...

    @abstractmethod
    def extend(self, inventory: Inventory, added: Inventory) -> Inventory: ...

    @abstractmethod
    def guess_segments(self) -> Segments:
        """Return the segments of a result that does not list them, in an input that has changed."""

    def recover_inventory(self) -> Inventory:
        """Make the inventory that a result of an earlier release lacks."""
        options = LabelOptions.parse(recall_reading_options(self.result))
        options = options.model_copy(update={"within": self.result.options.get("within")})
        inventory = Inventory.from_source(self.whole, options)
        layout = self.whole.layout
        recorded = self.result.header["input"]["fingerprint"].get("objects")
        is_same_size = layout.grid == self.result.labels.shape
        if layout.locations and is_same_size and is_unchanged(recorded, layout.fingerprint["objects"]):
            return inventory
        segments = self.guess_segments()
        return replace(inventory, segments=segments, checksums=np.zeros(len(segments), np.int64))

    def refresh(self, inventory: Inventory) -> Inventory:
        """Record today's name and versions, once the segments have been verified."""
        segments = replace(inventory.segments, versions=self.list_versions(inventory))
        return replace(inventory, name=self.name, segments=segments)

    def verify(self, inventory: Inventory) -> Array:
        """Return a verdict on each segment."""
        versions = self.list_versions(inventory)
        verdicts = np.where(versions < 0, GONE, UNKNOWN)
        if inventory.name == self.name:  # Under another name, equal sizes and times would prove little.
            verdicts[(versions > 0) & (versions == inventory.segments.versions)] = SAME

        def describe_segment(index: int) -> tuple[bool, bool]:
            return verdicts[index] == UNKNOWN, inventory.checksums[index] != 0

        runs = [(kind, list(run)) for kind, run in groupby(range(len(verdicts)), describe_segment)]
        for (is_unknown, has_checksums), run in runs:
            if is_unknown:
                check = self._compare_checksums if has_checksums else self._label_again
                verdicts[run] = check(inventory, run[0], run[-1] + 1)
        return verdicts

    def _compare_checksums(self, inventory: Inventory, first: int, stop: int) -> Array | int:
        bounds = inventory.segments.bounds[first : stop + 1] - inventory.segments.bounds[first]
        source = open_clustered_features(self.result, self.select(inventory, first, stop))
        checksums = compute_checksums(source.as_stored(), bounds)
        return np.where(checksums == inventory.checksums[first:stop], SAME, CHANGED)

    def _label_again(self, inventory: Inventory, first: int, stop: int) -> Array | int:
        if not (inventory.is_reproducible and load_model_if_available(self.result)):
            return UNKNOWN
        part = self.select(inventory, first, stop)
        probe = self.select_probe(inventory, first)
        if probe.stop < part.stop and not self._has_same_answers(probe):  # It is most likely other data.
            return np.r_[CHANGED, np.full(stop - first - 1, UNKNOWN)]
        bounds = inventory.segments.bounds[first : stop + 1] - part.start
        return np.where(count_mismatches(self.result, part, bounds, self.resources), CHANGED, SAME)

    def _has_same_answers(self, part: InputPart) -> bool:
        bounds = np.array([0, part.stop - part.start])
        return not count_mismatches(self.result, part, bounds, self.resources).any()


class GrowingAxis(CurrentInput):
    """An input that grows along its first axis."""

    @property
    def name(self) -> str:
        return self.whole.layout.name

    @property
    def _length(self) -> int:
        return self.whole.layout.grid[0]

    def list_versions(self, inventory: Inventory) -> Array:
        today = list_segments(self.whole.layout)
        same_spans = inventory.segments.find_same_spans(today)
        versions = np.where(same_spans < 0, 0, today.versions[same_spans])
        return np.where(inventory.segments.bounds[1:] > self._length, -1, versions)

    def select(self, inventory: Inventory, first: int, stop: int) -> InputPart:
        start, end = inventory.segments.bounds[[first, stop]].tolist()
        return InputPart(self.data, start, end, self._length)

    def select_probe(self, inventory: Inventory, first: int) -> InputPart:
        part = self.select(inventory, first, first + 1)
        n_steps = max(1, _PROBED_ROWS * self._length // self.whole.layout.n_rows)
        return replace(part, stop=min(part.stop, part.start + n_steps))

    def select_held(self, inventory: Inventory) -> Any:
        part = self.select(inventory, 0, len(inventory.segments))
        return self.data if part.stop == self._length else part

    def select_added(self, inventory: Inventory) -> InputPart | None:
        start = int(inventory.segments.bounds[-1])
        return InputPart(self.data, start, self._length, self._length) if start < self._length else None

    def locate_segments(self, inventory: Inventory) -> Array:
        bounds = inventory.segments.bounds
        return np.c_[bounds[:-1], bounds[1:]]

    def name_segments(self, inventory: Inventory, indices: Array) -> str:
        bounds = inventory.segments.bounds
        return "the span " + join_names((f"[{bounds[i]}:{bounds[i + 1]}]" for i in indices), 3)

    def guess_segments(self) -> Segments:
        return Segments(np.array(self.result.labels.shape[:1]), np.zeros(1, np.int64))

    def extend(self, inventory: Inventory, added: Inventory) -> Inventory:
        segments = list_segments(self.whole.layout)
        segments = replace(segments, files=tuple(name_file(url, self.name) for url in segments.files))
        same_spans = segments.find_same_spans(inventory.segments)
        checksums = np.where(same_spans < 0, 0, inventory.checksums[same_spans])
        whole = replace(inventory, segments=segments, checksums=checksums)
        first = int(np.searchsorted(segments.bounds, inventory.segments.bounds[-1], side="right")) - 1
        source = open_clustered_features(self.result, self.select(whole, first, len(segments)))
        return whole.take_checksums(source, first, must_take_last=True)


@dataclass(frozen=True, eq=False)
class GrowingFolder(CurrentInput):
    """A table that grows by gaining files. No file is opened unless it is new or in doubt."""

    table: StoredInput
    conceals: bool  # whether the inventory holds digests in place of the partitions' values

    @property
    def name(self) -> str:
        return str(self.table.location)

    @cached_property
    def _versions(self) -> dict[str, int]:
        from bigfkc.storage.formats.parquet import list_file_versions

        return with_retries(list_file_versions)(self.table)

    @cached_property
    def urls(self) -> dict[str, str]:
        """The URL of each file by its relative name, in the table's own order."""
        return {self._name_file(url): url for url in self._versions}

    def list_versions(self, inventory: Inventory) -> Array:
        files = inventory.segments.files
        return np.array([self._versions[self.urls[file]] if file in self.urls else -1 for file in files])

    def verify(self, inventory: Inventory) -> Array:
        # A file of another length has changed, and must not shift the rows of its neighbours.
        segments = inventory.segments
        is_touched = (self.list_versions(inventory) != segments.versions) | (inventory.name != self.name)
        touched = [segments.files[i] for i in np.flatnonzero(is_touched) if segments.files[i] in self.urls]
        lengths = self._count_rows(touched)
        is_resized = np.array(
            [lengths.get(f, n) != n for f, n in zip(segments.files, segments.lengths, strict=True)]
        )
        files = tuple("" if resized else f for f, resized in zip(segments.files, is_resized, strict=True))
        verdicts = super().verify(replace(inventory, segments=replace(segments, files=files)))
        return np.where(is_resized, CHANGED, verdicts)

    def select(self, inventory: Inventory, first: int, stop: int) -> InputPart:
        start, end = inventory.segments.bounds[[first, stop]].tolist()
        return self._select_files(list(inventory.segments.files[first:stop]), start, end)

    def select_probe(self, inventory: Inventory, first: int) -> InputPart:
        return self.select(inventory, first, first + 1)

    def select_held(self, inventory: Inventory) -> Any:
        is_whole = inventory.segments.files == tuple(self.urls)
        return self.data if is_whole else self.select(inventory, 0, len(inventory.segments))

    def select_added(self, inventory: Inventory) -> InputPart | None:
        held = set(inventory.segments.files)
        lengths = self._count_rows([file for file in self.urls if file not in held])
        added = [file for file, length in lengths.items() if length]
        start = int(inventory.segments.bounds[-1])
        return self._select_files(added, start, start + sum(lengths.values())) if added else None

    def locate_segments(self, inventory: Inventory) -> Array:
        today = list_segments(self.whole.layout)
        starts = {self._name_file(url): start for url, start in zip(today.files, today.bounds, strict=False)}
        located = np.array([starts.get(file, 0) for file in inventory.segments.files])
        return np.c_[located, located + inventory.segments.lengths]

    def name_segments(self, inventory: Inventory, indices: Array) -> str:
        files = (inventory.segments.files[index] for index in indices)
        return join_names((name_file(self.urls.get(file, file), self.name) for file in files), 3)

    def guess_segments(self) -> Segments:
        """Go through the files in order, and take each that has the answers of the next stored rows."""
        (n_held,) = self.result.labels.shape
        found: dict[str, int] = {}
        start = 0
        with suppress(InputError):  # A prediction's fit may be gone.
            for file, length in self._count_rows(list(self.urls)).items():
                stop = start + length
                if start < stop <= n_held and self._has_same_answers(self._select_files([file], start, stop)):
                    found[file] = length
                    start = stop
        if start < n_held:
            raise InputError(
                f"{self.name} has changed since it was clustered: no file holds the result's rows from "
                f"{start:,} on. Restore that file, or cluster the input again."
            )
        versions = [self._versions[self.urls[file]] for file in found]
        return Segments(np.array(list(found.values())), np.array(versions), tuple(found))

    def extend(self, inventory: Inventory, added: Inventory) -> Inventory:
        earlier, later = inventory.segments, added.segments
        lengths, versions = np.r_[earlier.lengths, later.lengths], np.r_[earlier.versions, later.versions]
        segments = Segments(lengths, versions, earlier.files + later.files)
        return replace(inventory, segments=segments, checksums=np.r_[inventory.checksums, added.checksums])

    def _name_file(self, url: str) -> str:
        name = name_file(url, self.name)
        return conceal_partitions(name) if self.conceals else name

    def _select_files(self, files: list[str], start: int, stop: int) -> InputPart:
        locations = tuple(locate(self.urls[file]) for file in files)
        return InputPart(self.data, start, stop, table=replace(self.table, files=locations, is_part=True))

    def _count_rows(self, files: list[str]) -> dict[str, int]:
        from bigfkc.storage.formats.parquet import count_file_rows

        table = self._select_files(files, 0, 0).table
        lengths = with_retries(count_file_rows)(table) if table and files else {}
        return {file: lengths[self.urls[file]] for file in files}


def view_input(
    result: Result, data: Any, inventory: Inventory | None, resources: dict[str, Any]
) -> CurrentInput:
    table = with_retries(recognise_input)(data)
    if table and table.is_table_of_files and (inventory is None or inventory.segments.files):
        conceals = leaves_rows_out(inventory.options if inventory else result.options)
        return GrowingFolder(result, data, resources, table, conceals)
    return GrowingAxis(result, data, resources)
