"""Passes over the data, and the `Scan` that runs them.

A task is some consecutive blocks. Tasks go to the workers in *waves*, which bound what the driver holds, and
their results are combined in file order. The workers can also share the listing of a large store's objects.
"""

import math
import time
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Generic, TypeVar

import numpy as np

from bigfkc.engine.preparation import Preparation
from bigfkc.engine.reading import BlockRange, UsableRows
from bigfkc.options import ResourceOptions
from bigfkc.runtime.executor import Executor, Finished, Progress
from bigfkc.runtime.local import trim_heap
from bigfkc.runtime.memory import LIBRARY_BYTES, MIB, MemoryEstimate
from bigfkc.runtime.schedulers import Resources, is_cluster_scheduler
from bigfkc.storage.blocks import Blocks, Box
from bigfkc.storage.places.base import Lister, with_retries
from bigfkc.storage.places.location import Entry, Location, Lock
from bigfkc.storage.results.checkpoints import Checkpoints
from bigfkc.storage.source import Source
from bigfkc.values import Array

State = TypeVar("State")
Shared = TypeVar("Shared")
Part = TypeVar("Part")
_Summarise = Callable[[Iterator[Entry]], Part]

WAVE_TASKS = 8  # for each slot, so that little time is lost while a wave's last tasks finish
WAVE_BYTES = 32 * 2**20  # of results held on the driver, unless one task for each slot is more
_SAVING_SHARE = 0.05  # of a pass's time that may go into checkpoints

# As the data grows, a pass has about this many tasks, until each has the usual number of blocks.
_USUAL_TASKS = 256
_USUAL_TASK_BLOCKS = 64
# The tasks then multiply up to this many, and then grow again up to their largest size.
_MANY_TASKS = 3000
_MAX_TASK_BLOCKS = 1024
_MAX_GROUP_TASKS = 16
_LONG_TASK_MULTIPLE = 4  # The number of long tasks is a multiple of this.
_MANY_STORES = 16  # The driver lists an input of this many stores by itself.


class Pass(ABC, Generic[State, Part]):
    """One read of the data: workers `map` ranges of blocks to parts, and the driver `combine`s the parts.

    The outcome must not depend on how many tasks run at once. A pass is pickled and sent to the workers.
    """

    phase: str  # names its progress and its checkpoint
    resumable = True  # whether its state is saved now and then
    can_merge = False  # whether it implements `merge`

    @abstractmethod
    def start(self) -> State:
        """Return the state before any block has been read."""

    @abstractmethod
    def map(self, block_range: BlockRange) -> Part:
        """Read some consecutive blocks. This runs on a worker."""

    @abstractmethod
    def combine(self, state: State, parts: list[Part]) -> State:
        """Add the next parts, which come in file order, to the state."""

    def merge(self, parts: list[Part]) -> Part:
        """Join neighbouring parts into one. In a very large run the workers do this, to spare the driver."""
        raise NotImplementedError

    def for_workers(self, state: State) -> "Pass[State, Part]":
        """Return the pass as the next tasks get it. It may take in what the state has shown so far."""
        return self

    def part_bytes(self, scan: "Scan") -> int:
        """Return the size of what one task sends back."""
        return 1

    def tasks_per_wave(self, scan: "Scan") -> int:
        return scan.wave_tasks(self.part_bytes(scan))

    def blocks_per_wave(self, scan: "Scan", state: State) -> int | None:
        """Return a limit on the blocks of the next wave, for a pass whose parts grow with its tasks."""
        return None


class SummingPass(Pass[Array, Array]):
    """A pass whose parts are arrays or numbers that add up."""

    can_merge = True

    def start(self) -> Array:
        return np.zeros((), np.int64)

    def combine(self, state: Array, parts: list[Array]) -> Array:
        return sum(parts, state)

    def merge(self, parts: list[Array]) -> Array:
        return self.combine(self.start(), parts)


@dataclass(frozen=True)
class Scan:
    """A source, its blocks, and the workers that run passes over them."""

    source: Source
    blocks: Blocks
    executor: Executor
    refuse_missing: bool = False
    checkpoints: Checkpoints = field(default_factory=Checkpoints)
    progress: Progress = field(default_factory=Progress)
    lock: Lock = field(default_factory=Lock)
    threads: int = 1  # that a fit may use on the driver
    spare_bytes: int = 0  # of the budget, beside what the driver holds throughout
    min_task_blocks: int = 1

    def run(self, job: Pass[State, Part], first_block: int = 0) -> State:
        """Run a pass in waves, from its checkpoint if it has one, and return its last state."""
        checkpoints = self.checkpoints if job.resumable else Checkpoints()
        n_done, state = checkpoints.load(job.phase) or (first_block, job.start())
        n_blocks = len(self.blocks)
        n_tasks = job.tasks_per_wave(self)
        group_size = tasks_per_group(n_blocks) if job.can_merge else 1
        if group_size > 1:  # A wave holds whole groups.
            n_tasks = group_size * math.ceil(max(n_tasks, 4 * self.executor.slots) / group_size)
        self.progress.begin(job.phase, n_blocks, n_done)

        next_save = 0.0
        while n_done < n_blocks:
            tasks = self._plan_wave(n_done, n_tasks, job.blocks_per_wave(self, state))
            on_finished = self._track_progress(tasks, lambda block_range: len(block_range.indices))
            shared = job.for_workers(state)
            if group_size > 1:
                parts = self.executor.map_merged(_map, _merge, group_size, shared, tasks, on_finished)
            else:
                parts = self.executor.map(_map, shared, tasks, on_finished)
            state = job.combine(state, parts)
            del parts, shared  # Otherwise two waves' results would be held at once.
            n_done = tasks[-1].indices.stop
            if n_done == n_blocks or time.monotonic() >= next_save:
                began = time.monotonic()
                checkpoints.save(job.phase, (n_done, state))
                next_save = began + (time.monotonic() - began) / _SAVING_SHARE
        trim_heap()
        return state

    def map(
        self,
        work: Callable[[Shared, Any], Part],
        shared: Shared,
        items: Sequence[Any],
        steps: Callable[[Any], int] = lambda item: 0,
    ) -> list[Part]:
        """Call `work(shared, item)` on the workers. Each item advances the progress by `steps(item)`."""
        return self.executor.map(work, shared, items, self._track_progress(items, steps)) if items else []

    def once(self, name: str, compute: Callable[[], State]) -> State:
        """Compute a value and save it, so that a resumed run loads it instead."""
        if saved := self.checkpoints.load(name):
            return saved[0]
        value = compute()
        self.lock.check()
        self.checkpoints.save(name, (value,))
        return value

    def gather(self, phase: str, numbers: Array, preparation: Preparation | None = None) -> UsableRows:
        """Return the usable rows with these numbers, in order, and as points if a preparation is given.

        Only the chunks that hold them are read.
        """
        row_blocks = self.blocks.find_blocks(numbers)
        items = [(self.block_range(int(i)), numbers[row_blocks == i]) for i in np.unique(row_blocks)]
        self.progress.begin(phase, len(items))
        n_tasks = WAVE_TASKS * self.executor.slots
        parts: list[UsableRows] = []
        for first in range(0, len(items), n_tasks):
            parts += self.map(_read_chosen_rows, preparation, items[first : first + n_tasks], lambda item: 1)
        rows = UsableRows.from_parts(parts)
        return rows if (np.diff(rows.numbers) > 0).all() else rows[np.argsort(rows.numbers)]

    def summarise_listing(self, place: Location, summarise: _Summarise[Part]) -> list[Part]:
        """Return summaries that cover a store's objects. In a large run the workers share the listing."""
        has_many_stores = len(self.source.layout.locations) >= _MANY_STORES
        if self.executor.in_one_process or tasks_per_group(len(self.blocks)) == 1 or has_many_stores:
            return [_summarise_entries(summarise, place.entries)]
        return _list_on_workers(self.executor, place, summarise)

    @property
    def task_blocks(self) -> int:
        """The number of blocks in a task."""
        return max(blocks_per_task(len(self.blocks)), self.min_task_blocks)

    def with_task_rows(self, rows: int) -> "Scan":
        """Return a scan whose tasks have up to so many rows, beside which a large result costs little."""
        n_tasks = _LONG_TASK_MULTIPLE * math.ceil(self.source.layout.n_rows / (_LONG_TASK_MULTIPLE * rows))
        return replace(self, min_task_blocks=math.ceil(len(self.blocks) / n_tasks))

    def in_round(self, number: int) -> "Scan":
        """Return a scan that uses the checkpoints of this round of fitting and labelling."""
        return replace(self, checkpoints=self.checkpoints.in_subfolder(f"round {number}"))

    def block_range(self, first: int, count: int = 1) -> BlockRange:
        indices = range(first, min(first + count, len(self.blocks)))
        if self.source.layout.locations and len(indices) > 1:  # One part serves the task, however long it is.
            sources = (self.source.part(_find_bounding_box(self.blocks, indices)),) * len(indices)
        else:
            sources = tuple(self.source.part(self.blocks[index]) for index in indices)
        return BlockRange(indices, self.blocks, sources, self.refuse_missing)

    def wave_tasks(self, result_bytes: int) -> int:
        """Return the number of tasks in a wave, if each sends back so many bytes."""
        slots = self.executor.slots
        return slots * int(np.clip(WAVE_BYTES // (slots * result_bytes), 1, WAVE_TASKS))

    def _plan_wave(self, first: int, n_tasks: int, max_blocks: int | None) -> list[BlockRange]:
        span = self.task_blocks
        n_blocks = min(n_tasks * span, max_blocks or len(self.blocks), len(self.blocks) - first)
        if max_blocks:  # Shorten the tasks, so that a short wave still fills the workers.
            n_lanes = min(n_tasks, max(self.executor.slots, 2 * WAVE_TASKS))
            tasks_per_lane = math.ceil(n_blocks / (n_lanes * span))
            span = math.ceil(n_blocks / (n_lanes * tasks_per_lane))
        stop = first + n_blocks
        return [self.block_range(start, min(span, stop - start)) for start in range(first, stop, span)]

    def _track_progress(self, items: Sequence[Any], steps: Callable[[Any], int]) -> Finished:
        def on_finished(position: int) -> None:
            self.lock.check()
            self.progress.advance(steps(items[position]))

        return on_finished


def make_keyed_rng(seed: int, purpose: str, *position: int) -> np.random.Generator:
    """Return a generator that depends on what is being done, and never on which worker does it or when."""
    return np.random.default_rng([seed, zlib.crc32(purpose.encode()), *position])


def blocks_per_task(n_blocks: int) -> int:
    """Return a size that grows with the data, so that the driver and the scheduler take little time."""
    usual = min(n_blocks // _USUAL_TASKS, _USUAL_TASK_BLOCKS)
    return min(max(usual, math.ceil(n_blocks / _MANY_TASKS)), _MAX_TASK_BLOCKS)


def tasks_per_group(n_blocks: int) -> int:
    """Return how many tasks' results a worker merges.

    This changes how sums round, so it must not depend on the number of workers.
    """
    return min(max(1, n_blocks // (_USUAL_TASKS * _USUAL_TASK_BLOCKS)), _MAX_GROUP_TASKS)


def _map(job: Pass[Any, Part], block_range: BlockRange) -> Part:
    return job.map(block_range)


def _merge(job: Pass[Any, Part], parts: list[Part]) -> Part:
    return job.merge(parts)


def _find_bounding_box(blocks: Blocks, indices: range) -> Box:
    corners = np.array(np.unravel_index(np.arange(indices.start, indices.stop), blocks.counts))
    start = corners.min(axis=1) * blocks.shape
    stop = np.minimum((corners.max(axis=1) + 1) * blocks.shape, blocks.grid)
    return Box(tuple(start.tolist()), tuple(stop.tolist()))


def _read_chosen_rows(preparation: Preparation | None, item: tuple[BlockRange, Array]) -> UsableRows:
    block_range, numbers = item
    rows = block_range.read(block_range.indices.start, Box.from_row_numbers(numbers, block_range.blocks.grid))
    rows = rows[np.isin(rows.numbers, numbers)]
    return replace(rows, values=preparation.transform_rows(rows)) if preparation else rows


def make_cluster_lister(options: ResourceOptions) -> Lister | None:
    """Return a function that lists an input on the Dask cluster, or None if the options name none.

    A run cannot be planned until its input is open, so the function connects to the cluster by itself.
    """
    return partial(_list_on_cluster, options) if is_cluster_scheduler(options) else None


def _list_on_cluster(
    options: ResourceOptions, place: Location, summarise: _Summarise[Part], probe: Callable[[], object]
) -> list[Part]:
    memory = MemoryEstimate(LIBRARY_BYTES, held=0, fit=0, task=MIB, remedy="")
    with Resources.from_options(options, memory).start_executor() as executor:
        executor.require_visible(str(place), probe)  # A worker that cannot see the store would list nothing.
        return _list_on_workers(executor, place, summarise)


def _list_on_workers(executor: Executor, place: Location, summarise: _Summarise[Part]) -> list[Part]:
    return executor.map(_summarise_entries, summarise, with_retries(place.split_listing)(executor.slots))


@with_retries
def _summarise_entries(summarise: _Summarise[Part], list_entries: Callable[[], Iterator[Entry]]) -> Part:
    return summarise(list_entries())
