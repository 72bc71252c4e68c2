"""Threads and processes on this machine.

MERGED runtime.process: Settings for the whole process. All but `one_blas_thread` are only for processes of our own.
"""

import atexit
import ctypes
import gc
import multiprocessing
import os
import pickle
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing.connection import Connection
from typing import Any

from bigfkc.errors import TemporaryError
from bigfkc.runtime.executor import Executor, Finished, R, S, T, check_stopped, log, this_thread, unnoticed

_MOST_RESTARTS = 3  # of the process in one slot
_PARTING_SECONDS = 5


class Threads(Executor):
    in_one_process = True

    def __init__(self, slots: int) -> None:
        self.slots, self._stop = slots, threading.Event()
        self._pool = futures.ThreadPoolExecutor(slots, "bigfkc", setattr, (this_thread, "stop", self._stop))

    def map(
        self, function: Callable[[S, T], R], shared: S, items: Sequence[T], finished: Finished = unnoticed
    ) -> list[R]:
        tasks = {self._pool.submit(self._run, function, shared, item): i for i, item in enumerate(items)}
        for task in futures.as_completed(tasks):
            task.result()
            finished(tasks[task])
        return [task.result() for task in tasks]

    def close(self) -> None:
        self._stop.set()
        self._pool.shutdown(cancel_futures=True)

    def _run(self, function: Callable[[S, T], R], shared: S, item: T) -> R:
        with one_blas_thread():
            return function(shared, item)


class Processes(Threads):
    """Each thread hands its tasks to a process of its own, through a pipe of its own.

    In the standard pool and in loky the workers share one pipe, so the driver waits for ever for the rest of
    a result whose sender was killed. A pipe with one writer ends when that writer does.
    """

    in_one_process = False

    def __init__(self, slots: int) -> None:
        super().__init__(slots)
        self._workers: dict[Connection, multiprocessing.process.BaseProcess] = {}
        self._busy: set[Connection] = set()
        self._lock = threading.Lock()

    def close(self) -> None:
        """Every write is atomic, so no task is waited for. Idle workers get to free their semaphores."""
        with self._lock:
            self._stop.set()
            for pipe in self._busy:
                self._workers[pipe].kill()
        super().close()
        for pipe in self._workers:
            pipe.close()
        for worker in self._workers.values():
            worker.join(_PARTING_SECONDS)
            worker.kill()

    def _run(self, function: Callable[[S, T], R], shared: S, item: T) -> R:
        task, slot = _by_value((function, shared, item)), vars(this_thread)
        while True:
            try:
                with self._own_pipe(slot) as pipe:
                    pipe.send_bytes(task)
                    answer = pipe.recv_bytes()
                break
            except (EOFError, OSError):
                check_stopped()
                if slot.pop("pipe", None) is None:  # no process could be started
                    raise
            slot["deaths"] = slot.get("deaths", 0) + 1
            if slot["deaths"] > _MOST_RESTARTS:
                raise TemporaryError(
                    f"Worker processes died {slot['deaths']} times, most likely for lack of memory. Lower "
                    '--workers and run again. In a script, start the run under `if __name__ == "__main__":`.'
                )
            log.warning("A worker process died; its work is being redone.")
        value, fault, where = pickle.loads(answer)
        if fault is not None:
            raise fault from RuntimeError(f"in a worker process:\n{where}")
        return value

    @contextmanager
    def _own_pipe(self, slot: dict[str, Any]) -> Iterator[Connection]:
        """To this thread's process, which is started if need be, and counts as busy meanwhile."""
        with self._lock:
            check_stopped()
            if "pipe" not in slot:
                context = multiprocessing.get_context("spawn")
                ours, theirs = context.Pipe()
                with theirs:
                    (worker := context.Process(target=_serve, args=(theirs,))).start()
                slot["pipe"], self._workers[ours] = ours, worker
            self._busy.add(pipe := slot["pipe"])
        try:
            yield pipe
        finally:
            with self._lock:
                self._busy.discard(pipe)


def _by_value(value: Any) -> bytes:
    """So that it arrives even if it is of a class that a notebook defines."""
    import cloudpickle

    return cloudpickle.dumps(value)


def _serve(pipe: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the whole group; the driver deals with it
    tune_own_process()
    threading.Thread(target=_end_with_parent, daemon=True).start()
    with suppress(EOFError, OSError):
        while True:
            pipe.send_bytes(_answer(pipe.recv_bytes()))


def _answer(task: bytes) -> bytes:
    try:
        function, shared, item = pickle.loads(task)
        with one_blas_thread():
            return _by_value((function(shared, item), None, None))
    except Exception as fault:
        return _by_value((None, fault, traceback.format_exc()))


def _end_with_parent() -> None:
    """A killed driver must not leave writers behind."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8  # from glibc's malloc.h
_blas_was_preset = _heap_is_shared = False


def tune_own_process() -> None:
    """Call it before NumPy is imported, and before any thread starts."""
    _preset_one_blas_thread()
    _share_one_heap()
    # Nearly all objects are the libraries' own and live to the end, so searching them is wasted time.
    gc.set_threshold(20_000)
    atexit.register(gc.freeze)


@contextmanager
def one_blas_thread() -> Iterator[None]:
    """Blocks run in parallel, so BLAS must not; nor may its rounding depend on the number of cores."""
    if _blas_was_preset:
        yield
        return
    with _SHARED_LIMIT as libraries, libraries.limit(limits=1):  # MKL's limit is each thread's own
        yield


class _SharedLimit:
    """OpenBLAS's limit is the process's. Of calls that overlap, the first sets it and the last lifts it."""

    def __init__(self) -> None:
        self._counting, self._n_calls, self._undo = threading.Lock(), 0, ExitStack()

    def __enter__(self) -> Any:
        with self._counting:
            if not self._n_calls:
                import scipy.linalg  # noqa: F401  It has a BLAS of its own, and only loaded ones can be limited.
                from threadpoolctl import ThreadpoolController

                self._libraries = ThreadpoolController().select(user_api="blas")
                # threadpoolctl lets only the thread that set the limit lift it.
                keeper = self._undo.enter_context(ThreadPoolExecutor(1))
                limit = keeper.submit(self._libraries.limit, limits=1).result()
                self._undo.callback(keeper.submit, limit.restore_original_limits)
            self._n_calls += 1
            return self._libraries

    def __exit__(self, *fault: object) -> None:
        with self._counting:
            self._n_calls -= 1
            if not self._n_calls:
                self._undo.close()


_SHARED_LIMIT = _SharedLimit()


def _preset_one_blas_thread() -> None:
    """It spares `one_blas_thread` a slow import."""
    global _blas_was_preset
    if "numpy" not in sys.modules:
        for library in ("OPENBLAS", "MKL", "BLIS", "OMP"):
            os.environ[f"{library}_NUM_THREADS"] = "1"
        os.environ["VECLIB_MAXIMUM_THREADS"] = "1"
        _blas_was_preset = True


def trim_heap() -> None:
    """After a pass: what its blocks kept for each other would count against whatever comes next."""
    if _heap_is_shared and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def _share_one_heap() -> None:
    """Let each block reuse the memory of the one before.

    By default glibc gives each of Zarr's many threads a heap that keeps its own freed chunks, and hands other
    large buffers back to the system, which must then clear them again.
    """
    global _heap_is_shared
    if sys.platform == "linux" and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        mallopt(_M_ARENA_MAX, 1)
        mallopt(_M_MMAP_THRESHOLD, 24 * 2**20)
        mallopt(_M_TRIM_THRESHOLD, 256 * 2**20)
        _heap_is_shared = True
