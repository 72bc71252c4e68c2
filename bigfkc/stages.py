"""What a run offers a long fit: progress, checkpoints, threads and a way to stop."""

from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")
S = TypeVar("S")


class Stages:
    """What the run offers a long fit. This one is inert, and the outcome must be the same with any other."""

    workers: int = 1  # threads behind `map`

    def once(self, name: str, compute: Callable[[], T]) -> T:
        """Show a stage as progress, and keep its value so that a killed fit resumes after it.

        The value must be storable (see `Value`); a list comes back as a tuple. A resumed fit skips `compute`,
        so give it a generator of its own, spawned outside it.
        """
        self.check()
        return compute()

    def map(self, function: Callable[[T], R], items: Iterable[T]) -> list[R]:
        """In order, on the driver's threads, which only helps code that releases the GIL."""
        self.check()
        return [function(item) for item in items]

    def spread(self, function: Callable[[S, T], R], shared: S, items: Sequence[T]) -> list[R]:
        """`function(shared, item)` for each item, in order, on the run's workers, wherever they are.

        All three must pickle, and each call must keep within the core's `task_memory`.
        """
        return self.map(lambda item: function(shared, item), items)

    def check(self) -> None:
        """Raise if the run has been stopped. Long loops call it now and then."""
