"""Threads and processes on this machine."""

import multiprocessing
import os
import queue
import signal
import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent import futures
from concurrent.futures.process import BrokenProcessPool
from contextlib import suppress
from multiprocessing import connection
from typing import Any

from bigfkc.errors import TemporaryError
from bigfkc.runtime.executor import Executor, Finished, R, S, T, this_thread, unnoticed
from bigfkc.runtime.process import one_blas_thread, tune_own_process
from bigfkc.runtime.progress import log

_MOST_RESTARTS = 3


class Threads(Executor):
    in_one_process = True

    def __init__(self, slots: int) -> None:
        self.slots, self._stop = slots, threading.Event()
        self._pool = futures.ThreadPoolExecutor(slots, "bigfkc", setattr, (this_thread, "stop", self._stop))

    def map(
        self, function: Callable[[S, T], R], shared: S, items: Sequence[T], finished: Finished = unnoticed
    ) -> list[R]:
        tasks = {self._pool.submit(_call, function, shared, item): i for i, item in enumerate(items)}
        for task in futures.as_completed(tasks):
            task.result()
            finished(tasks[task])
        return [task.result() for task in tasks]

    def close(self) -> None:
        self._stop.set()
        self._pool.shutdown(cancel_futures=True)


class Processes(Executor):
    def __init__(self, slots: int) -> None:
        self.slots, self._restarts, self._busy = slots, 0, False
        self._start()

    def map(
        self, function: Callable[[S, T], R], shared: S, items: Sequence[T], finished: Finished = unnoticed
    ) -> list[R]:
        results: dict[int, R] = {}
        while left := [position for position in range(len(items)) if position not in results]:
            self._busy = True
            try:
                tasks = {self._pool.submit(_remote, _ByValue((function, shared, items[i]))): i for i in left}
                for task in self._as_completed(tasks):
                    results[tasks[task]] = task.result()
                    finished(tasks[task])
            except BrokenProcessPool:
                self._restart()
        self._busy = False
        return [results[position] for position in range(len(items))]

    def close(self) -> None:
        # Every write is atomic, so no task need be waited for. Idle workers get to free their semaphores.
        if self._busy and (workers := self._workers()):
            for worker in workers:
                worker.kill()
            # The pool waits for the rest of a half-sent result until the pipe's last writer is closed.
            self._pool._result_queue._writer.close()  # type: ignore[attr-defined]
        self._pool.shutdown(cancel_futures=True)

    def _as_completed(self, tasks: Collection[futures.Future[R]]) -> Iterator[futures.Future[R]]:
        """Watches the workers too, since the pool misses the death of one that was sending a result."""
        ended: queue.SimpleQueue[futures.Future[R]] = queue.SimpleQueue()
        for task in tasks:
            task.add_done_callback(ended.put)
        for _ in tasks:
            yield self._next(ended)

    def _next(self, ended: queue.SimpleQueue[T]) -> T:
        while True:
            with suppress(queue.Empty):
                return ended.get(timeout=1)
            if connection.wait([worker.sentinel for worker in self._workers()], 0):
                raise BrokenProcessPool

    def _workers(self) -> list[multiprocessing.Process]:
        return list((self._pool._processes or {}).values())

    def _start(self) -> None:
        self._pool = futures.ProcessPoolExecutor(
            self.slots, multiprocessing.get_context("spawn"), _start_worker
        )

    def _restart(self) -> None:
        self._restarts += 1
        if self._restarts > _MOST_RESTARTS:
            raise TemporaryError(
                f"Worker processes died {self._restarts} times, most likely for lack of memory. Lower "
                '--workers and run again. In a script, start the run under `if __name__ == "__main__":`.'
            )
        log.warning("A worker process died; its work is being redone.")
        self.close()
        self._start()


class _ByValue:
    """Arrives as its value, even if that is of a class that a notebook defines."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __reduce__(self) -> tuple[Any, ...]:
        import cloudpickle

        return cloudpickle.loads, (cloudpickle.dumps(self.value),)


def _call(function: Callable[[S, T], R], shared: S, item: T) -> R:
    with one_blas_thread():
        return function(shared, item)


def _remote(task: Any) -> Any:
    return _ByValue(_call(*task))


def _start_worker() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the whole group; the driver deals with it
    tune_own_process()
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    """A killed driver must not leave writers behind."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
