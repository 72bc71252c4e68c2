"""Passes over the data: tasks go out in bounded waves, and their results are absorbed in file order."""

import math
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import numpy as np

from bigfkc.engine.listing import listed_by, listed_here
from bigfkc.engine.preparation.chain import Preparation
from bigfkc.engine.reading import BlockRange, Usable
from bigfkc.runtime.executor import Executor, Finished
from bigfkc.runtime.process import trim_heap
from bigfkc.runtime.progress import Progress
from bigfkc.storage.blocks import Blocks, Box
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


@dataclass(frozen=True)
class Scan:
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

    def fold(
        self,
        phase: str,
        state: State,
        *,
        work: Callable[[Shared, BlockRange], Part],
        shared: Callable[[State], Shared],
        absorb: Callable[[State, list[Part]], State],
        width: int,
        merge: Callable[[Shared, list[Part]], Part] | None = None,
        ration: Callable[[State], int] | None = None,
        resumable: bool = True,
    ) -> State:
        """One pass, in waves of `width` tasks, or of fewer or shorter ones to keep to a `ration` of blocks.

        The outcome must not depend on those sizes. In a large run, the workers `merge` groups of parts.
        """
        checkpoints = self.checkpoints if resumable else Checkpoints()
        done, state = checkpoints.load(phase) or (0, state)
        total, save_after = len(self.blocks), 0.0
        if (group := tasks_per_group(total) if merge else 1) > 1:
            width = group * math.ceil(max(width, 4 * self.executor.slots) / group)
        self.progress.begin(phase, total, done)
        while done < total:
            block_ranges = self._wave(done, width, ration and ration(state))
            finished = self._noting(block_ranges, lambda block_range: len(block_range.indices))
            if merge and group > 1:
                parts = self.executor.map_merged(work, merge, group, shared(state), block_ranges, finished)
            else:
                parts = self.executor.map(work, shared(state), block_ranges, finished)
            state = absorb(state, parts)
            del parts  # or two waves' results would be held at once
            done = block_ranges[-1].indices.stop
            if done == total or time.monotonic() >= save_after:
                began = time.monotonic()
                checkpoints.save(phase, (done, state))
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


def _around(blocks: Blocks, indices: range) -> Box:
    corners = np.array(np.unravel_index(np.arange(indices.start, indices.stop), blocks.counts))
    stop = np.minimum((corners.max(axis=1) + 1) * blocks.shape, blocks.grid)
    return Box(tuple((corners.min(axis=1) * blocks.shape).tolist()), tuple(stop.tolist()))


def _pick(preparation: Preparation | None, item: tuple[BlockRange, Array]) -> Usable:
    block_range, numbers = item
    rows = block_range.read(block_range.indices.start, Box.around(numbers, block_range.blocks.grid))
    rows = rows[np.isin(rows.numbers, numbers)]
    return replace(rows, values=preparation.of(rows)) if preparation else rows
