"""What the strategies know of a scheduler.

MERGED runtime.progress: How a run tells its caller where it is.
"""

import logging
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import TypeVar

from bigfkc.errors import TemporaryError

S = TypeVar("S")
T = TypeVar("T")
R = TypeVar("R")

Finished = Callable[[int], None]  # told the position of each item that is done, on the caller's thread

this_thread = threading.local()


def unnoticed(position: int) -> None: ...


class Executor(ABC):
    slots: int  # tasks that can run at once
    in_one_process = False  # so that Python code gains nothing from the slots
    warnings: tuple[str, ...] = ()

    @abstractmethod
    def map(
        self, function: Callable[[S, T], R], shared: S, items: Sequence[T], finished: Finished = unnoticed
    ) -> list[R]:
        """`function(shared, item)` for each item, in order. A task may run more than once."""

    def map_merged(
        self,
        function: Callable[[S, T], R],
        merge: Callable[[S, list[R]], R],
        group: int,
        shared: S,
        items: Sequence[T],
        finished: Finished = unnoticed,
    ) -> list[R]:
        """As `map`, but each `group` of results is merged by a worker before the caller gets it."""
        return self.map(merge, shared, in_groups(self.map(function, shared, items, finished), group))

    def require_visible(self, what: str, probe: Callable[[], object]) -> None:  # noqa: B027
        """Raise InputError naming each worker on which `probe` fails."""

    def close(self) -> None:  # noqa: B027
        """Stop the tasks that are still running."""


def in_groups(items: list[T], size: int) -> list[list[T]]:
    return [items[first : first + size] for first in range(0, len(items), size)]


def check_stopped() -> None:
    """Long tasks call this now and then, since a thread cannot be interrupted from outside."""
    if (stop := getattr(this_thread, "stop", None)) and stop.is_set():
        raise TemporaryError("The run was stopped.")


log = logging.getLogger("bigfkc")


class Progress:
    """Silent. Subclass it to show the phases of a run; it is called from the caller's own thread."""

    def begin(self, phase: str, total: int, done: int = 0) -> None:
        """A phase of `total` steps starts, or resumes after `done` of them."""

    def advance(self, steps: int) -> None: ...
