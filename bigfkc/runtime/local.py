"""Dask's threaded and multiprocessing schedulers, on this machine."""

import multiprocessing
import os
import signal
import threading
from abc import abstractmethod
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from functools import partial
from typing import Any

from bigfkc.errors import BigfkcError, TemporaryError
from bigfkc.runtime.executor import Executor, R, S, T, this_thread
from bigfkc.runtime.process import one_blas_thread, tune_own_process
from bigfkc.runtime.progress import log

_MOST_RESTARTS = 3


class _Local(Executor):
    def map(
        self,
        function: Callable[[S, T], R],
        shared: S,
        items: Sequence[T],
        finished: Callable[[int], None] = lambda position: None,
    ) -> list[R]:
        results: dict[int, R] = {}

        def keep(key: tuple[str, int], outcome: R | Exception, *_: Any) -> None:
            if isinstance(outcome, Exception):
                raise outcome
            results[-key[1]] = outcome
            finished(-key[1])

        while len(results) < len(items):
            # Dask starts with the greatest key, and blocks are best read from the front.
            left = [position for position in range(len(items)) if position not in results]
            graph = {("bigfkc", -i): (partial(_caught, function, shared, items[i]),) for i in left}
            self._compute(graph, callbacks=[(None, None, None, keep, None)], chunksize=1)
        return [results[position] for position in range(len(items))]

    @abstractmethod
    def _compute(self, graph: dict[Any, Any], **how: Any) -> None:
        """Run the graph, or as much of it as can be run before a worker is lost."""


class Threads(_Local):
    def __init__(self, slots: int) -> None:
        self.slots, self._stop = slots, threading.Event()
        self._pool = ThreadPoolExecutor(slots, "bigfkc", setattr, (this_thread, "stop", self._stop))

    def _compute(self, graph: dict[Any, Any], **how: Any) -> None:
        from dask.threaded import get

        get(graph, list(graph), pool=self._pool, **how)

    def close(self) -> None:
        self._stop.set()
        self._pool.shutdown(cancel_futures=True)


class Processes(_Local):
    def __init__(self, slots: int) -> None:
        self.slots, self._restarts, self._busy = slots, 0, False
        self._pool = self._new_pool()

    def _compute(self, graph: dict[Any, Any], **how: Any) -> None:
        from dask.multiprocessing import get

        self._busy = True
        try:
            get(graph, list(graph), pool=self._pool, optimize_graph=False, **how)
        except BrokenProcessPool:
            self._restart()
        self._busy = False

    def close(self) -> None:
        # Every write is atomic, so no task need be waited for. Idle workers get to free their semaphores.
        for process in list((self._pool._processes or {}).values()) if self._busy else ():
            process.kill()
        self._pool.shutdown(cancel_futures=True)

    def _new_pool(self) -> ProcessPoolExecutor:
        return ProcessPoolExecutor(self.slots, multiprocessing.get_context("spawn"), _start_worker)

    def _restart(self) -> None:
        self._restarts += 1
        if self._restarts > _MOST_RESTARTS:
            raise TemporaryError(
                f"Worker processes died {self._restarts} times, most likely for lack of memory. Lower "
                '--workers and run again. In a script, start the run under `if __name__ == "__main__":`.'
            )
        log.warning("A worker process died; its work is being redone.")
        self.close()
        self._pool = self._new_pool()


def _caught(function: Callable[[S, T], R], shared: S, item: T) -> R | Exception:
    """Dask would add the remote traceback to the message, which only a bug should show."""
    try:
        return function(shared, item)
    except (BigfkcError, OSError) as fault:
        return fault


def _start_worker() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the whole group; the driver deals with it
    tune_own_process()
    one_blas_thread().__enter__()
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    """A killed driver must not leave writers behind."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
