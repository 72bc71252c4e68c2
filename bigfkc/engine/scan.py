"""Passes over the data: tasks go out in bounded waves, and their results are absorbed in file order."""

import time
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np

from bigfkc.engine.reading import BlockRange, Usable, stacked
from bigfkc.runtime.executor import Executor
from bigfkc.runtime.progress import Progress
from bigfkc.storage.blocks import Blocks, Box
from bigfkc.storage.places.location import Lock
from bigfkc.storage.results.checkpoints import Checkpoints
from bigfkc.storage.source import Source
from bigfkc.values import Array

State = TypeVar("State")
Shared = TypeVar("Shared")
Part = TypeVar("Part")

WAVE_TASKS = 8  # for each slot: enough that little time is lost while a wave's last tasks finish
WAVE_BYTES = 32 * 2**20  # of results held on the driver, unless one task for each slot is more
_SAVING_SHARE = 0.05  # of a pass's time that may go into checkpoints
_TASKS_PER_PASS, _MOST_BLOCKS_PER_TASK = 256, 64


def keyed_rng(seed: int, purpose: str, *position: int) -> np.random.Generator:
    """Randomness that depends on what is being done, and never on who does it or when."""
    return np.random.default_rng([seed, zlib.crc32(purpose.encode()), *position])


def blocks_per_task(n_blocks: int) -> int:
    """It grows with the data, which keeps the driver's and the scheduler's share of the time small."""
    return int(np.clip(n_blocks // _TASKS_PER_PASS, 1, _MOST_BLOCKS_PER_TASK))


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

    @property
    def span(self) -> int:
        return blocks_per_task(len(self.blocks))

    def block_range(self, first: int, count: int = 1) -> BlockRange:
        indices = range(first, min(first + count, len(self.blocks)))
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
        ration: Callable[[State], int] | None = None,
        resumable: bool = True,
    ) -> State:
        """One pass, in waves of `width` tasks, or of fewer or shorter ones to keep to a `ration` of blocks.

        The outcome must not depend on those sizes.
        """
        checkpoints = self.checkpoints if resumable else Checkpoints()
        done, state = checkpoints.load(phase) or (0, state)
        total, save_after = len(self.blocks), 0.0
        self.progress.begin(phase, total, done)
        while done < total:
            count = min(width * self.span, ration(state) if ration else total)
            span = max(1, count // width) if ration else self.span
            firsts = range(done, min(done + count, total), span)[:width]
            block_ranges = [self.block_range(first, span) for first in firsts]
            state = absorb(state, self.map(work, shared(state), block_ranges, lambda s: len(s.indices)))
            done = block_ranges[-1].indices.stop
            if done == total or time.monotonic() >= save_after:
                began = time.monotonic()
                checkpoints.save(phase, (done, state))
                save_after = began + (time.monotonic() - began) / _SAVING_SHARE
        return state

    def map(
        self,
        work: Callable[[Shared, Any], Part],
        shared: Shared,
        items: Sequence[Any],
        steps: Callable[[Any], int] = lambda item: 0,
    ) -> list[Part]:
        def finished(position: int) -> None:
            self.lock.check()
            self.progress.advance(steps(items[position]))

        return self.executor.map(work, shared, items, finished) if items else []

    def once(self, name: str, compute: Callable[[], State]) -> State:
        """A step that is not repeated when the run resumes."""
        if saved := self.checkpoints.load(name):
            return saved[0]
        value = compute()
        self.lock.check()
        self.checkpoints.save(name, (value,))
        return value

    def gather(self, phase: str, numbers: Array) -> Usable:
        """The usable rows among these, in order. Only the chunks that hold them are read."""
        holders = self.blocks.holding(numbers)
        items = [(self.block_range(int(index)), numbers[holders == index]) for index in np.unique(holders)]
        self.progress.begin(phase, len(items))
        parts: list[Usable] = []
        for first in range(0, len(items), step := WAVE_TASKS * self.executor.slots):
            parts += self.map(_pick, None, items[first : first + step], lambda item: 1)
        values, weights, found = zip(*((p.values, p.weights, p.numbers) for p in parts), strict=True)
        rows = Usable(stacked(list(values)), np.concatenate(weights), np.concatenate(found))
        return rows if (np.diff(rows.numbers) > 0).all() else rows[np.argsort(rows.numbers)]


def _pick(_: None, item: tuple[BlockRange, Array]) -> Usable:
    block_range, numbers = item
    rows = block_range.read(block_range.indices.start, Box.around(numbers, block_range.blocks.grid))
    return rows[np.isin(rows.numbers, numbers)]
