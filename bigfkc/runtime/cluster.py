"""The executor for an existing Dask cluster. Every wait has a deadline, since Dask's own calls have none."""

import gc
import logging
import queue
import sys
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress
from functools import cache, partial
from pathlib import Path
from types import FrameType
from typing import Any

import dask
from distributed import Client, Future, KilledWorker

import bigfkc
from bigfkc.errors import InputError, TemporaryError, join_names, without_secrets
from bigfkc.runtime.executor import Executor, Finished, R, S, T, do_nothing, split_into_groups
from bigfkc.runtime.local import one_blas_thread
from bigfkc.runtime.memory import MemoryEstimate, format_bytes

_STALL_FACTOR = 15  # A cluster has stalled if no task finishes in this many times the patience.
_USABLE_MEMORY_SHARE = 0.75  # Dask pauses a worker at 80% of its memory limit.
_POLL_SECONDS = 0.2

_current_frames = sys._current_frames
_semaphore_lock = threading.Lock()


class Cluster(Executor):
    """Runs tasks on a Dask Client, a cluster object, or the scheduler at an address or in a scheduler file.

    `max_tasks` limits the tasks that are submitted at once. `patience` is in seconds.
    """

    def __init__(
        self, scheduler: Any, needs: MemoryEstimate, budget: int, max_tasks: int | None, patience: float
    ) -> None:
        self._patience = patience
        self._max_tasks = max_tasks
        self._owns_client = not isinstance(scheduler, Client)
        if self._owns_client:
            address = str(getattr(scheduler, "scheduler_address", scheduler))
            self._name = without_secrets(address)
            self._client = self._connect(address, getattr(scheduler, "security", None))
        else:
            self._name = without_secrets(str(scheduler.scheduler.address))
            self._client = scheduler
        self._last_shared: tuple[Any, Future] | None = None
        self._demand: Future | None = None
        self._last_worker_seen = time.monotonic()
        try:
            with self._translate_errors():
                # An adaptive cluster starts a worker only for a task, and keeps one while its result is held.
                self._demand = self._submit(int, [0])[0]
                while not (workers := self._fetch_workers()):
                    time.sleep(_POLL_SECONDS)
                self._check_versions()
            self._tasks_per_worker = _count_tasks_per_worker(workers, needs, budget)
            self._update_slots(workers)
        except BaseException:
            self.close()
            raise

    def map(
        self, function: Callable[[S, T], R], shared: S, items: Sequence[T], finished: Finished = do_nothing
    ) -> list[R]:
        wrapped = list(map(_Opaque, items))
        with self._translate_errors(), self._run_tasks(function, shared, wrapped, finished) as results:
            return self._gather(results)

    def map_merged(
        self,
        function: Callable[[S, T], R],
        merge: Callable[[S, list[R]], R],
        group_size: int,
        shared: S,
        items: Sequence[T],
        finished: Finished = do_nothing,
    ) -> list[R]:
        with (
            self._translate_errors(),
            self._run_tasks(function, shared, list(map(_Opaque, items)), finished) as parts,
            # The parts are futures, so their values go from worker to worker.
            self._run_tasks(merge, shared, split_into_groups(parts, group_size), do_nothing) as merged,
        ):
            return self._gather(merged)

    def require_visible(self, what: str, probe: Callable[[], object]) -> None:
        with self._translate_errors():
            outcomes = self._call_with_timeout(self._client.run, _run_probe, probe, on_error="ignore")
        failures = {worker: error for worker, error in outcomes.items() if error}
        if failures:
            first_error = next(iter(failures.values()))
            raise InputError(
                f"Dask workers {join_names(failures)} cannot see {what} ({first_error}). Put it on "
                "storage that every worker reaches by the same path or URL, and give them the credentials."
            )

    def close(self) -> None:
        self._last_shared = self._demand = None
        if self._owns_client:
            with suppress(OSError):
                self._client.close(timeout=2)

    def _connect(self, address: str, security: Any) -> Client:
        logging.getLogger("distributed").setLevel(logging.CRITICAL)  # We report its errors ourselves, once.
        target = {"address": address}
        if "://" not in address:
            deadline = time.monotonic() + self._patience
            while not Path(address).is_file():  # Dask would wait for it for ever.
                if time.monotonic() > deadline:
                    raise TemporaryError(
                        f"The scheduler file {address} did not appear in {self._patience:g} s. Start the "
                        "scheduler with --scheduler-file, then run again."
                    )
                time.sleep(_POLL_SECONDS)
            target = {"scheduler_file": address}
        try:
            return Client(**target, security=security, timeout=self._patience, set_as_default=False)
        except OSError as error:
            raise TemporaryError(
                f"The Dask scheduler at {self._name} cannot be reached ({error}). Check that it is running, "
                "and for tls:// that the certificates match, then run again."
            ) from None
        except (TypeError, ValueError, RuntimeError) as error:
            raise InputError(f"--scheduler {self._name} cannot be used: {error}") from None

    @contextmanager
    def _run_tasks(
        self, function: Callable[..., Any], shared: Any, items: list[Any], finished: Finished
    ) -> Iterator[list[Future]]:
        """Run the tasks, and yield their finished futures. The workers hold the results until exit."""
        self._last_worker_seen = time.monotonic()  # Workers may have retired while the driver was fitting.
        shared_future = self._share(shared)
        task = partial(_run_task, bigfkc.__version__, self._tasks_per_worker, function)
        window = self._max_tasks or len(items)
        futures: list[Future] = []
        ended: queue.SimpleQueue[int] = queue.SimpleQueue()
        try:
            for n_ended in range(len(items)):
                due = items[len(futures) : n_ended + window]
                if due:
                    for future in self._submit(task, [shared_future] * len(due), due):
                        future.add_done_callback(partial(_report_ended, ended, len(futures)))
                        futures.append(future)
                position = self._wait_for_next(ended)
                if futures[position].status != "finished":
                    futures[position].result(timeout=self._patience)  # This raises the task's error.
                finished(position)
            yield futures
        finally:
            for future in futures:
                future.release()

    def _share(self, shared: Any) -> Future:
        """Send a value to the cluster, unless it was the last one sent, and return its future."""
        if self._last_shared is None or self._last_shared[0] is not shared:
            # It goes as a task, because scattered data dies with its holder but a result is computed again.
            # A graph or a model may be large. It is sent once, so Dask's advice to users does not apply.
            with dask.config.set({"distributed.admin.large-graph-warning-threshold": "16GB"}):
                self._last_shared = shared, self._submit(_identity, [_Opaque(shared)])[0]
        return self._last_shared[1]

    def _gather(self, futures: list[Future]) -> list[Any]:
        results = self._call_with_timeout(self._client.gather, futures, wait=_STALL_FACTOR * self._patience)
        self._update_slots(self._fetch_workers())
        return results

    def _submit(self, function: Callable[..., Any], *arguments: list[Any]) -> list[Future]:
        """Submit the tasks as one graph, which costs the driver and the scheduler far less than many."""
        name = f"bigfkc-{uuid.uuid4().hex}"
        return self._client.map(function, *arguments, key=[(name, i) for i in range(len(arguments[0]))])

    def _call_with_timeout(
        self, method: Callable[..., Any], *arguments: Any, wait: float = 0, **keywords: Any
    ) -> Any:
        """Call one of Dask's methods, and wait for `wait` seconds or else for the patience."""

        async def call() -> Any:
            return await method(*arguments, **keywords)

        return self._client.sync(call, callback_timeout=wait or self._patience)

    def _wait_for_next(self, ended: "queue.SimpleQueue[int]") -> int:
        """Return the position of the next task to end, checking each second that the cluster is alive."""
        for _ in range(max(1, round(_STALL_FACTOR * self._patience))):
            with suppress(queue.Empty):
                return ended.get(timeout=1)
            self._fetch_workers()
        raise TemporaryError(
            f"No task has finished on {self._name} for {_STALL_FACTOR * self._patience:g} s. Check that its "
            "workers are not paused or busy, or raise --patience, then run again."
        )

    def _fetch_workers(self) -> dict[str, Any]:
        """Return the workers' details by address. Raise if there have been none for too long."""
        if self._client.status != "running" or self._client.scheduler is None:
            raise ConnectionError("the connection closed")
        workers = self._call_with_timeout(self._client.scheduler.identity, n_workers=-1)["workers"]
        if workers:
            self._last_worker_seen = time.monotonic()
        elif time.monotonic() - self._last_worker_seen > self._patience:
            raise TemporaryError(
                f"The Dask cluster at {self._name} has had no workers for {self._patience:g} s. Start some, "
                "or raise --patience, then run again."
            )
        return workers

    def _update_slots(self, workers: dict[str, Any]) -> None:
        slots = sum(min(worker["nthreads"], self._tasks_per_worker) for worker in workers.values())
        self.slots = max(1, min(slots, self._max_tasks or slots))

    def _check_versions(self) -> None:
        # This function is local so that it is pickled by value, and so reaches workers without bigfkc.
        def read_versions() -> dict[str, str]:
            from importlib import import_module, metadata, util

            version = import_module("bigfkc").__version__ if util.find_spec("bigfkc") else None
            if version is None:
                return {"bigfkc": "none"}
            libraries = {name: metadata.version(name) for name in ("numba", "numpy", "scipy", "zarr")}
            return {"bigfkc": version} | libraries

        expected = read_versions()
        by_worker = self._call_with_timeout(self._client.run, read_versions, on_error="ignore")
        incompatible = [
            f"{worker} has {versions['bigfkc']}"
            for worker, versions in by_worker.items()
            if versions["bigfkc"] != expected["bigfkc"]
        ]
        if incompatible:
            raise _make_version_error(join_names(incompatible), expected["bigfkc"])
        mismatched = [worker for worker, versions in by_worker.items() if versions != expected]
        if mismatched:
            self.warnings = (
                f"Dask workers {join_names(mismatched)} have other versions of numba, NumPy, SciPy or Zarr "
                "than the driver, so results may differ in the last digits from run to run.",
            )

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        """Turn Dask's failures into TemporaryError, and let a task's own errors through."""
        try:
            yield
        except KilledWorker as error:
            raise TemporaryError(
                f"One task was on {error.allowed_failures + 1} Dask workers when they died, most likely for "
                "lack of memory. Give the workers more, or set --memory below their limit, then run again."
            ) from None
        except Exception as error:
            is_lost = isinstance(error, CancelledError | ConnectionError | TimeoutError)
            is_from_dask = "distributed" in type(error).__module__
            if not is_lost and not is_from_dask and self._client.status == "running":
                raise
            raise TemporaryError(
                f"Contact with the Dask scheduler at {self._name} was lost. Run again once it is back."
            ) from None


class _Opaque:
    """Keeps Dask from searching a value for futures and collections, which would compute a Dask array."""

    def __init__(self, value: Any) -> None:
        self.value = value


def _count_tasks_per_worker(workers: dict[str, Any], needs: MemoryEstimate, budget: int) -> int:
    """Return how many tasks fit at once in the budget and in the smallest worker. Raise if none does."""
    limits = [_USABLE_MEMORY_SHARE * w["memory_limit"] for w in workers.values() if w["memory_limit"]]
    usable = int(min([budget, *limits]))
    overhead = needs.libraries + needs.copied
    n_tasks = (usable - overhead) // needs.task
    if n_tasks < 1:
        raise InputError(
            f"Each Dask worker needs {format_bytes(overhead + needs.task)} of memory, but may use "
            f"only {format_bytes(usable)}. Raise --memory, and the workers' own --memory-limit to 4/3 of it."
        )
    return n_tasks


def _report_ended(ended: "queue.SimpleQueue[int]", position: int, future: Future) -> None:
    ended.put(position)


def _identity(value: _Opaque) -> _Opaque:
    return value


def _make_version_error(mismatch: str, version: str) -> InputError:
    return InputError(
        f"Every Dask worker needs bigfkc version {version}, but {mismatch}. Install that version there."
    )


def _run_probe(probe: Callable[[], object]) -> str | None:
    """Return the message with which the probe fails, or None if it succeeds."""
    try:
        probe()
    except (OSError, InputError) as error:
        return str(error)
    return None


@cache
def _get_semaphore(max_tasks: int) -> threading.Semaphore:
    """Return this process's limit on tasks at once. A worker may have more threads than its budget allows."""
    return threading.Semaphore(max_tasks)


def _run_task(
    version: str, max_tasks: int, function: Callable[[Any, Any], R], shared: _Opaque, item: Any
) -> R:
    if version != bigfkc.__version__:  # A worker may have joined after the versions were checked.
        raise _make_version_error(f"one that joined late has {bigfkc.__version__}", version)
    with _semaphore_lock:  # Without the lock, two threads could each make a semaphore.
        semaphore = _get_semaphore(max_tasks)
    with semaphore, one_blas_thread():
        return function(shared.value, item.value if isinstance(item, _Opaque) else item)


def _get_frames_without_gc() -> dict[int, FrameType]:
    if not gc.isenabled():
        return _current_frames()
    gc.disable()
    try:
        return _current_frames()
    finally:
        gc.enable()


def _guard_against_profiler_deadlock() -> None:
    """Avoid a deadlock in Python 3.11.0 to 3.11.8, which would freeze a Dask worker for good.

    Dask's profiler calls `sys._current_frames` a hundred times a second. If that starts a garbage collection
    which frees a `threading.local`, the interpreter waits for a lock that it holds (python/cpython#106883).
    So the collector is paused during that call, as later versions of Python do themselves.
    """
    if sys.version_info[:3] < (3, 11, 9):
        sys._current_frames = _get_frames_without_gc


_guard_against_profiler_deadlock()  # The driver, and every worker that gets a task, import this module.
