"""What the strategies know of a scheduler."""

import os
import sys
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

from bigfkc.errors import TemporaryError

S = TypeVar("S")
T = TypeVar("T")
R = TypeVar("R")

this_thread = threading.local()
_blas_was_preset = False


class Executor(ABC):
    slots: int  # tasks that can run at once
    warnings: tuple[str, ...] = ()

    @abstractmethod
    def map(
        self,
        function: Callable[[S, T], R],
        shared: S,
        items: Sequence[T],
        finished: Callable[[int], None] = lambda position: None,
    ) -> list[R]:
        """`function(shared, item)` for each item, in order. A task may run more than once."""

    def require_visible(self, what: str, probe: Callable[[], object]) -> None:  # noqa: B027
        """Raise InputError naming each worker on which `probe` fails."""

    def close(self) -> None:  # noqa: B027
        """Stop the tasks that are still running."""


def check_stopped() -> None:
    """Long tasks call this now and then, since a thread cannot be interrupted from outside."""
    if (stop := getattr(this_thread, "stop", None)) and stop.is_set():
        raise TemporaryError("The run was stopped.")


def preset_one_blas_thread() -> None:
    """For a process of our own that has not loaded NumPy yet. It spares `one_blas_thread` a slow import."""
    global _blas_was_preset
    if "numpy" not in sys.modules:
        for library in ("OPENBLAS", "MKL", "BLIS", "OMP"):
            os.environ[f"{library}_NUM_THREADS"] = "1"
        os.environ["VECLIB_MAXIMUM_THREADS"] = "1"
        _blas_was_preset = True


def one_blas_thread() -> AbstractContextManager[Any]:
    """Blocks run in parallel, so BLAS must not; nor may its rounding depend on the number of cores."""
    if _blas_was_preset:
        return nullcontext()
    import scipy.linalg  # noqa: F401  It has a BLAS of its own, and only loaded ones can be limited.
    from threadpoolctl import threadpool_limits

    return threadpool_limits(1, user_api="blas")
