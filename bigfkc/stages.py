"""What a run offers a long fit: progress, checkpoints, threads and a way to stop."""

from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")
S = TypeVar("S")


class Stages:
    """The progress, checkpoints and workers that a run offers a long fit.

    This base class does everything at once on the calling thread. A fit must give the same outcome with any
    subclass.

    Attributes
    ----------
    workers : int
        The number of threads behind `map`.

    Examples
    --------
    >>> from bigfkc import Stages
    >>> stages = Stages()
    >>> stages.once("squares", lambda: stages.map(lambda x: x * x, [1, 2, 3]))
    [1, 4, 9]
    """

    workers: int = 1

    def once(self, name: str, compute: Callable[[], T]) -> T:
        """Show a stage as progress, and keep its value so that a killed fit resumes after it.

        Parameters
        ----------
        name : str
            The stage's name, which must be unique within the fit.
        compute : callable
            Does the stage. A resumed fit skips it, so give it a generator of its own, spawned outside it.

        Returns
        -------
        object
            The value of `compute`, which must be storable (see `Value`). A stored list comes back as a tuple.
        """
        self.check()
        return compute()

    def map(self, function: Callable[[T], R], items: Iterable[T]) -> list[R]:
        """Apply a function to each item on the driver's threads.

        Parameters
        ----------
        function : callable
            Takes one item. Threads only help if it releases the GIL.
        items : iterable
            The items.

        Returns
        -------
        list
            The outcomes, in the order of the items.
        """
        self.check()
        return [function(item) for item in items]

    def spread(self, function: Callable[[S, T], R], shared: S, items: Sequence[T]) -> list[R]:
        """Call `function(shared, item)` for each item on the run's workers, wherever they are.

        Parameters
        ----------
        function : callable
            Must pickle, and keep within the core's `task_memory`.
        shared : object
            What every call needs. It must pickle.
        items : sequence
            One for each call. They must pickle.

        Returns
        -------
        list
            The outcomes, in the order of the items.
        """
        return self.map(lambda item: function(shared, item), items)

    def check(self) -> None:
        """Raise an error if the run has been stopped. Long loops call it now and then."""
