"""Passes over the data: tasks go out in bounded waves, and their results are absorbed in file order.

MERGED engine.listing: Sharing the listing of a store among the workers.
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
from bigfkc.engine.reading import BlockRange, Usable
from bigfkc.options import ResourceOptions
from bigfkc.runtime.executor import Executor, Finished, Progress
from bigfkc.runtime.local import trim_heap
from bigfkc.runtime.memory import LIBRARY_BYTES, MIB, MemoryEstimate
from bigfkc.runtime.schedulers import Resources, names_a_cluster
from bigfkc.storage.blocks import Blocks, Box
from bigfkc.storage.places.base import Lister, retried
from bigfkc.storage.places.location import Entry, Location, Lock
from bigfkc.storage.results.checkpoints import Checkpoints
from bigfkc.storage.source import Source
from bigfkc.values import Array

State = TypeVar("State")
Shared = TypeVar("Shared")
Part = TypeVar("Part")

WAVE_TASKS = 8  # for each slot: enough that little time is lost while a wave's last tasks finish
WAVE_BYTES = 32 * 2**20  # of results held on the driver, unless one task for each slot is more
_SAVING_SHARE = 0.05  # of a pass's time that may go into checkpoints
_FEW_TASKS, _USUAL_SPAN = 256, 64
_MANY_TASKS, _LONGEST_SPAN, _LARGEST_GROUP = 3000, 1024, 16
_EVEN_TASKS = 4  # the number of long tasks is a multiple of this


def keyed_rng(seed: int, purpose: str, *position: int) -> np.random.Generator:
    """Randomness that depends on what is being done, and never on who does it or when."""
    return np.random.default_rng([seed, zlib.crc32(purpose.encode()), *position])


def blocks_per_task(n_blocks: int) -> int:
    """It grows with the data, which keeps the driver's and the scheduler's share of the time small."""
    usual = min(n_blocks // _FEW_TASKS, _USUAL_SPAN)
    return min(max(usual, math.ceil(n_blocks / _MANY_TASKS)), _LONGEST_SPAN)


def tasks_per_group(n_blocks: int) -> int:
    """How many tasks' results a worker merges. It shapes sums, so the number of workers has no say."""
    return min(max(1, n_blocks // (_FEW_TASKS * _USUAL_SPAN)), _LARGEST_GROUP)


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
    least_span: int = 1

    @property
    def span(self) -> int:
        return max(blocks_per_task(len(self.blocks)), self.least_span)

    def with_tasks_of(self, rows: int) -> "Scan":
        """With tasks of up to so many rows, so that a large result from each costs little beside them."""
        n_tasks = _EVEN_TASKS * math.ceil(self.source.layout.n_rows / (_EVEN_TASKS * rows))
        return replace(self, least_span=math.ceil(len(self.blocks) / n_tasks))

    def in_round(self, number: int) -> "Scan":
        """With the checkpoints of this round of fitting and labelling."""
        return replace(self, checkpoints=self.checkpoints.within(f"round {number}"))

    def block_range(self, first: int, count: int = 1) -> BlockRange:
        indices = range(first, min(first + count, len(self.blocks)))
        if self.source.layout.locations and len(indices) > 1:  # one part, however long the task
            sources = (self.source.part(_around(self.blocks, indices)),) * len(indices)
        else:
            sources = tuple(self.source.part(self.blocks[index]) for index in indices)
        return BlockRange(indices, self.blocks, sources, self.refuse_missing)

    def wave_tasks(self, result_bytes: int) -> int:
        return self.executor.slots * int(
            np.clip(WAVE_BYTES // (self.executor.slots * result_bytes), 1, WAVE_TASKS)
        )

    def run(self, job: Pass[State, Part]) -> State:
        """Run a pass in bounded waves of tasks, and return its last state."""
        checkpoints = self.checkpoints if job.resumable else Checkpoints()
        done, state = checkpoints.load(job.phase) or (0, job.start())
        total, width, save_after = len(self.blocks), job.tasks_per_wave(self), 0.0
        group = tasks_per_group(total) if job.can_merge else 1
        if group > 1:
            width = group * math.ceil(max(width, 4 * self.executor.slots) / group)
        self.progress.begin(job.phase, total, done)

        while done < total:
            tasks = self._wave(done, width, job.blocks_per_wave(self, state))
            finished = self._noting(tasks, lambda block_range: len(block_range.indices))
            shared = job.for_workers(state)
            if group > 1:
                parts = self.executor.map_merged(_map, _merge, group, shared, tasks, finished)
            else:
                parts = self.executor.map(_map, shared, tasks, finished)
            state = job.combine(state, parts)
            del parts, shared  # or two waves' results would be held at once
            done = tasks[-1].indices.stop
            if done == total or time.monotonic() >= save_after:
                began = time.monotonic()
                checkpoints.save(job.phase, (done, state))
                save_after = began + (time.monotonic() - began) / _SAVING_SHARE
        trim_heap()
        return state

    def map(
        self,
        work: Callable[[Shared, Any], Part],
        shared: Shared,
        items: Sequence[Any],
        steps: Callable[[Any], int] = lambda item: 0,
    ) -> list[Part]:
        return self.executor.map(work, shared, items, self._noting(items, steps)) if items else []

    def listed(self, place: Location, summarise: Callable[[Iterator[Entry]], Part]) -> list[Part]:
        """Summaries that cover a store's objects. The workers share the listing of a large run's stores."""
        few_stores = len(self.source.layout.locations) < _LARGEST_GROUP
        if self.executor.in_one_process or tasks_per_group(len(self.blocks)) == 1 or not few_stores:
            return listed_here(place, summarise)
        return listed_by(self.executor, place, summarise)

    def once(self, name: str, compute: Callable[[], State]) -> State:
        """A step that is not repeated when the run resumes."""
        if saved := self.checkpoints.load(name):
            return saved[0]
        value = compute()
        self.lock.check()
        self.checkpoints.save(name, (value,))
        return value

    def gather(self, phase: str, numbers: Array, preparation: Preparation | None = None) -> Usable:
        """The usable rows among these, in order, as points if a preparation is given.

        Only the chunks that hold them are read.
        """
        holders = self.blocks.holding(numbers)
        items = [(self.block_range(int(index)), numbers[holders == index]) for index in np.unique(holders)]
        self.progress.begin(phase, len(items))
        parts: list[Usable] = []
        for first in range(0, len(items), step := WAVE_TASKS * self.executor.slots):
            parts += self.map(_pick, preparation, items[first : first + step], lambda item: 1)
        rows = Usable.joined(parts)
        return rows if (np.diff(rows.numbers) > 0).all() else rows[np.argsort(rows.numbers)]

    def _wave(self, first: int, width: int, ration: int | None) -> list[BlockRange]:
        span = self.span
        stop = min(first + min(width * span, ration or len(self.blocks)), len(self.blocks))
        if ration:  # shorter tasks, so that a short wave still fills the workers
            lanes = min(width, max(self.executor.slots, 2 * WAVE_TASKS))
            span = math.ceil((stop - first) / (lanes * math.ceil((stop - first) / (lanes * span))))
        return [self.block_range(start, min(span, stop - start)) for start in range(first, stop, span)]

    def _noting(self, items: Sequence[Any], steps: Callable[[Any], int]) -> Finished:
        def finished(position: int) -> None:
            self.lock.check()
            self.progress.advance(steps(items[position]))

        return finished


class Summing(Pass[Array, Array]):
    """A pass whose parts are arrays or numbers that add up."""

    can_merge = True

    def start(self) -> Array:
        return np.zeros((), np.int64)

    def combine(self, state: Array, parts: list[Array]) -> Array:
        return sum(parts, state)

    def merge(self, parts: list[Array]) -> Array:
        return self.combine(self.start(), parts)


def _map(job: Pass[Any, Part], block_range: BlockRange) -> Part:
    return job.map(block_range)


def _merge(job: Pass[Any, Part], parts: list[Part]) -> Part:
    return job.merge(parts)


def _around(blocks: Blocks, indices: range) -> Box:
    corners = np.array(np.unravel_index(np.arange(indices.start, indices.stop), blocks.counts))
    stop = np.minimum((corners.max(axis=1) + 1) * blocks.shape, blocks.grid)
    return Box(tuple((corners.min(axis=1) * blocks.shape).tolist()), tuple(stop.tolist()))


def _pick(preparation: Preparation | None, item: tuple[BlockRange, Array]) -> Usable:
    block_range, numbers = item
    rows = block_range.read(block_range.indices.start, Box.around(numbers, block_range.blocks.grid))
    rows = rows[np.isin(rows.numbers, numbers)]
    return replace(rows, values=preparation.of(rows)) if preparation else rows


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
