"""Executors on this machine's threads and processes, and process-wide settings for BLAS and the heap.

Only `one_blas_thread` may change a caller's process. The other settings are for processes that bigfkc
starts: the command line and its workers.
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
from bigfkc.runtime.executor import Executor, Finished, R, S, T, check_stopped, do_nothing, log, this_thread

_MAX_RESTARTS = 3  # for the process in each slot
_EXIT_TIMEOUT_SECONDS = 5

# These are the parameters of `mallopt`, from glibc's malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_M_ARENA_MAX = -8

_blas_was_preset = False
_heap_is_shared = False


class Threads(Executor):
    in_one_process = True

    def __init__(self, slots: int) -> None:
        self.slots = slots
        self._stop = threading.Event()
        self._pool = ThreadPoolExecutor(
            slots, "bigfkc", initializer=setattr, initargs=(this_thread, "stop", self._stop)
        )

    def map(
        self, function: Callable[[S, T], R], shared: S, items: Sequence[T], finished: Finished = do_nothing
    ) -> list[R]:
        tasks = {self._pool.submit(self._run, function, shared, item): i for i, item in enumerate(items)}
        for task in futures.as_completed(tasks):
            task.result()  # This raises a task's error without waiting for the others.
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
        """Kill the busy workers, as every write is atomic. Let idle ones exit and free their semaphores."""
        with self._lock:
            self._stop.set()
            for pipe in self._busy:
                self._workers[pipe].kill()
        super().close()
        for pipe in self._workers:
            pipe.close()
        for worker in self._workers.values():
            worker.join(_EXIT_TIMEOUT_SECONDS)
            worker.kill()

    def _run(self, function: Callable[[S, T], R], shared: S, item: T) -> R:
        task = _pickle_by_value((function, shared, item))
        slot = vars(this_thread)  # It holds this thread's pipe, and counts the deaths of its processes.
        while True:
            try:
                with self._use_pipe(slot) as pipe:
                    pipe.send_bytes(task)
                    reply = pipe.recv_bytes()
                break
            except (EOFError, OSError):
                check_stopped()
                if slot.pop("pipe", None) is None:  # No process could be started.
                    raise
            slot["deaths"] = slot.get("deaths", 0) + 1
            if slot["deaths"] > _MAX_RESTARTS:
                raise TemporaryError(
                    f"Worker processes died {slot['deaths']} times, most likely for lack of memory. Lower "
                    '--workers and run again. In a script, start the run under `if __name__ == "__main__":`.'
                )
            log.warning("A worker process died; its work is being redone.")
        value, error, remote_traceback = pickle.loads(reply)
        if error is not None:
            raise error from RuntimeError(f"in a worker process:\n{remote_traceback}")
        return value

    @contextmanager
    def _use_pipe(self, slot: dict[str, Any]) -> Iterator[Connection]:
        """Yield the pipe to this thread's process, which is started if need be and is marked as busy."""
        with self._lock:
            check_stopped()
            if "pipe" not in slot:
                context = multiprocessing.get_context("spawn")
                driver_end, worker_end = context.Pipe()
                with worker_end:
                    worker = context.Process(target=_serve, args=(worker_end,))
                    worker.start()
                slot["pipe"] = driver_end
                self._workers[driver_end] = worker
            pipe = slot["pipe"]
            self._busy.add(pipe)
        try:
            yield pipe
        finally:
            with self._lock:
                self._busy.discard(pipe)


def _pickle_by_value(value: Any) -> bytes:
    """Pickle a value so that it arrives even if its class is defined in a notebook."""
    import cloudpickle

    return cloudpickle.dumps(value)


def _serve(pipe: Connection) -> None:
    """Run tasks in a worker process until the pipe closes."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the whole group; the driver deals with it.
    tune_own_process()
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    with suppress(EOFError, OSError):
        while True:
            pipe.send_bytes(_run_pickled_task(pipe.recv_bytes()))


def _run_pickled_task(task: bytes) -> bytes:
    """Return a pickled (value, error, traceback)."""
    try:
        function, shared, item = pickle.loads(task)
        with one_blas_thread():
            return _pickle_by_value((function(shared, item), None, None))
    except Exception as error:
        return _pickle_by_value((None, error, traceback.format_exc()))


def _exit_with_parent() -> None:
    """Exit when the driver does, so that a killed driver leaves no writers behind."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def tune_own_process() -> None:
    """Set up BLAS, the heap and the collector. Call this before NumPy is imported or any thread starts."""
    _preset_one_blas_thread()
    _share_one_heap()
    # Nearly all objects are the libraries' own and live to the end, so searching them is wasted time.
    gc.set_threshold(20_000)
    atexit.register(gc.freeze)


def trim_heap() -> None:
    """Release the freed memory that a pass's blocks reused, or it would count against what comes next."""
    if _heap_is_shared and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


@contextmanager
def one_blas_thread() -> Iterator[None]:
    """Limit BLAS to one thread, since blocks run in parallel and rounding must not depend on the cores."""
    if _blas_was_preset:
        yield
        return
    with _SHARED_BLAS_LIMIT as libraries, libraries.limit(limits=1):  # MKL's limit is per thread.
        yield


class _SharedBlasLimit:
    """OpenBLAS's limit is per process. Of calls that overlap, the first sets it and the last lifts it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._n_calls = 0
        self._undo = ExitStack()

    def __enter__(self) -> Any:
        with self._lock:
            if not self._n_calls:
                import scipy.linalg  # noqa: F401  It has a BLAS of its own, and only loaded ones can be limited.
                from threadpoolctl import ThreadpoolController

                self._libraries = ThreadpoolController().select(user_api="blas")
                # threadpoolctl lets only the thread that set the limit lift it.
                owner_thread = self._undo.enter_context(ThreadPoolExecutor(1))
                limit = owner_thread.submit(self._libraries.limit, limits=1).result()
                self._undo.callback(owner_thread.submit, limit.restore_original_limits)
            self._n_calls += 1
            return self._libraries

    def __exit__(self, *exc_info: object) -> None:
        with self._lock:
            self._n_calls -= 1
            if not self._n_calls:
                self._undo.close()


_SHARED_BLAS_LIMIT = _SharedBlasLimit()


def _preset_one_blas_thread() -> None:
    """Limit BLAS through the environment, which spares `one_blas_thread` a slow import."""
    global _blas_was_preset
    if "numpy" not in sys.modules:
        for library in ("OPENBLAS", "MKL", "BLIS", "OMP"):
            os.environ[f"{library}_NUM_THREADS"] = "1"
        os.environ["VECLIB_MAXIMUM_THREADS"] = "1"
        _blas_was_preset = True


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
