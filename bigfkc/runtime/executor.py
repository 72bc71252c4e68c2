"""The interface through which the engine runs tasks on any scheduler, and reports its progress."""

import logging
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import TypeVar

from bigfkc.errors import TemporaryError

S = TypeVar("S")
T = TypeVar("T")
R = TypeVar("R")

# This is called on the caller's thread, with the position of each item that is done.
Finished = Callable[[int], None]

log = logging.getLogger("bigfkc")
this_thread = threading.local()  # On an executor's threads, `stop` is the event that ends their work.


def do_nothing(position: int) -> None: ...


class Executor(ABC):
    """Runs tasks on threads, on processes or on a Dask cluster."""

    slots: int  # the number of tasks that can run at once
    in_one_process = False  # If so, tasks share the GIL, and Python code gains nothing from the slots.
    warnings: tuple[str, ...] = ()

    @abstractmethod
    def map(
        self, function: Callable[[S, T], R], shared: S, items: Sequence[T], finished: Finished = do_nothing
    ) -> list[R]:
        """Return `function(shared, item)` for each item, in order. A task may run more than once."""

    def map_merged(
        self,
        function: Callable[[S, T], R],
        merge: Callable[[S, list[R]], R],
        group_size: int,
        shared: S,
        items: Sequence[T],
        finished: Finished = do_nothing,
    ) -> list[R]:
        """Like `map`, but a worker merges every `group_size` results before the caller gets them."""
        return self.map(
            merge, shared, split_into_groups(self.map(function, shared, items, finished), group_size)
        )

    def require_visible(self, what: str, probe: Callable[[], object]) -> None:  # noqa: B027
        """Raise InputError naming each worker on which `probe` fails."""

    def close(self) -> None:  # noqa: B027
        """Stop the tasks that are still running."""


class Progress:
    """A receiver of a run's progress, which does nothing by itself.

    To show the phases of a run, subclass it, override `begin` and `advance`, and pass an instance as
    `progress` to `cluster`, `predict`, `update`, `edit`, `describe` or `write_report`. Both methods are
    called on the caller's own thread. An exception that either of them raises stops the run.

    Examples
    --------
    >>> from bigfkc import Progress
    >>> class PrintedProgress(Progress):
    ...     def begin(self, phase, total, done=0):
    ...         self.phase, self.total, self.done = phase, total, done
    ...
    ...     def advance(self, steps):
    ...         self.done += steps
    ...         print(f"{self.phase}: {self.done} of {self.total}")
    >>> progress = PrintedProgress()
    >>> progress.begin("labelling", total=4, done=1)  # A run makes these calls.
    >>> progress.advance(2)
    labelling: 3 of 4
    """

    def begin(self, phase: str, total: int, done: int = 0) -> None:
        """Note that a phase of `total` steps starts, or resumes after `done` of them.

        The phase before it is then over, even if its steps did not reach their total.

        Parameters
        ----------
        phase : str
            The name of the phase, such as "sampling", "fitting" or "labelling".
        total : int
            The number of steps in the phase. In a pass over the data, a step is one block. A phase whose
            progress cannot be measured has one step.
        done : int, default=0
            The number of steps that an earlier, interrupted run completed.

        Examples
        --------
        >>> from bigfkc import Progress
        >>> class PrintedPhases(Progress):
        ...     def begin(self, phase, total, done=0):
        ...         print(f"{phase}: {total - done} steps to go")
        >>> PrintedPhases().begin("labelling", total=10, done=4)
        labelling: 6 steps to go
        """

    def advance(self, steps: int) -> None:
        """Note that `steps` more steps of the current phase are complete.

        Parameters
        ----------
        steps : int
            The number of steps completed since the last call, which may be 0.

        Examples
        --------
        >>> from bigfkc import Progress
        >>> class PrintedBar(Progress):
        ...     def advance(self, steps):
        ...         print("#" * steps)
        >>> PrintedBar().advance(3)
        ###
        """


def split_into_groups(items: list[T], size: int) -> list[list[T]]:
    return [items[first : first + size] for first in range(0, len(items), size)]


def check_stopped() -> None:
    """Raise if the run was stopped. Long tasks call this now and then, as threads cannot be interrupted."""
    stop = getattr(this_thread, "stop", None)
    if stop and stop.is_set():
        raise TemporaryError("The run was stopped.")
