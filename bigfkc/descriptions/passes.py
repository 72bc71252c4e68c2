"""Running a pass whose tasks are made as it goes, so that no more than a wave of them is ever held."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any, TypeVar

from bigfkc.runtime.executor import Executor
from bigfkc.runtime.progress import Progress

Item = TypeVar("Item")
Part = TypeVar("Part")

WAVE_TASKS = 2  # for each slot


@dataclass(frozen=True)
class Passes:
    executor: Executor
    progress: Progress

    def waves(
        self, work: Callable[[Any, Item], Part], shared: Callable[[], Any], items: Iterable[Item]
    ) -> Iterator[list[Part]]:
        """The outcomes in the order of the items. `shared` is asked anew for each wave."""
        items = iter(items)
        while wave := list(islice(items, WAVE_TASKS * self.executor.slots)):
            yield self.executor.map(work, shared(), wave)
