"""An existing `distributed` cluster. Every wait has a deadline, since Dask's own calls have none.

MERGED runtime.interpreter: A guard against a deadlock in Python 3.11.0 to 3.11.8, which would freeze a Dask worker for good.

Dask's profiler calls `sys._current_frames` a hundred times a second. If that starts a garbage collection
which frees a `threading.local`, the interpreter waits for a lock that it holds (python/cpython#106883).
"""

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
from bigfkc.errors import InputError, TemporaryError, listing, without_secrets
from bigfkc.runtime.executor import Executor, Finished, R, S, T, in_groups, unnoticed
from bigfkc.runtime.local import one_blas_thread
from bigfkc.runtime.memory import MemoryEstimate, size

_current_frames = sys._current_frames


def _frames_without_collecting() -> dict[int, FrameType]:
    if not gc.isenabled():
        return _current_frames()
    gc.disable()
    try:
        return _current_frames()
    finally:
        gc.enable()


def guard_against_profiler_deadlock() -> None:
    """Pause the collector during that call, as later versions do themselves."""
    if sys.version_info[:3] < (3, 11, 9):
        sys._current_frames = _frames_without_collecting


_STALLED = 15  # times the patience, without any task finishing
_PAUSING_SHARE = 0.75  # Dask pauses a worker at 80% of its memory limit

guard_against_profiler_deadlock()  # the driver and every worker that gets a task import this module


class Cluster(Executor):
    def __init__(
        self, scheduler: Any, needs: MemoryEstimate, budget: int, most: int | None, patience: float
    ) -> None:
        self._patience, self._most, self._owned = patience, most, not isinstance(scheduler, Client)
        where = str(
            getattr(scheduler, "scheduler_address", scheduler) if self._owned else scheduler.scheduler.address
        )
        self._name = without_secrets(where)
        self._client = (
            self._connect(where, getattr(scheduler, "security", None)) if self._owned else scheduler
        )
        self._last_shared: tuple[Any, Future] | None = None
        self._demand: Future | None = None
        self._last_worker_seen = time.monotonic()
        try:
            with self._connected():
                # An adaptive cluster starts a worker only for a task, and keeps one while its result is held.
                self._demand = self._submit(int, [0])[0]
                while not (workers := self._workers()):
                    time.sleep(0.2)
                self._check_versions()
            limits = [_PAUSING_SHARE * w["memory_limit"] for w in workers.values() if w["memory_limit"]]
            room = int(min([budget, *limits]))
            self._threads = (room - (own := needs.libraries + needs.copied)) // needs.task
            if self._threads < 1:
                raise InputError(
                    f"Each Dask worker needs {size(own + needs.task)} of memory, but may use "
                    f"only {size(room)}. Raise --memory, and the workers' own --memory-limit to 4/3 of it."
                )
            self._count_slots(workers)
        except BaseException:
            self.close()
            raise

    def map(
        self, function: Callable[[S, T], R], shared: S, items: Sequence[T], finished: Finished = unnoticed
    ) -> list[R]:
        with self._connected(), self._done(function, shared, list(map(_Sealed, items)), finished) as results:
            return self._gathered(results)

    def map_merged(
        self,
        function: Callable[[S, T], R],
        merge: Callable[[S, list[R]], R],
        group: int,
        shared: S,
        items: Sequence[T],
        finished: Finished = unnoticed,
    ) -> list[R]:
        with (
            self._connected(),
            self._done(function, shared, list(map(_Sealed, items)), finished) as parts,
            self._done(merge, shared, in_groups(parts, group), unnoticed) as merged,  # worker to worker
        ):
            return self._gathered(merged)

    def require_visible(self, what: str, probe: Callable[[], object]) -> None:
        with self._connected():
            outcomes = self._ask(self._client.run, _complaint, probe, on_error="ignore")
        if blind := {worker: fault for worker, fault in outcomes.items() if fault}:
            raise InputError(
                f"Dask workers {listing(blind)} cannot see {what} ({next(iter(blind.values()))}). Put it on "
                "storage that every worker reaches by the same path or URL, and give them the credentials."
            )

    def close(self) -> None:
        self._last_shared = self._demand = None
        if self._owned:
            with suppress(OSError):
                self._client.close(timeout=2)

    def _connect(self, where: str, security: Any) -> Client:
        logging.getLogger("distributed").setLevel(logging.CRITICAL)  # its faults are reported once, by us
        target = {"address": where}
        if "://" not in where:
            deadline = time.monotonic() + self._patience
            while not Path(where).is_file():  # Dask would wait for it for ever
                if time.monotonic() > deadline:
                    raise TemporaryError(
                        f"The scheduler file {where} did not appear in {self._patience:g} s. Start the "
                        "scheduler with --scheduler-file, then run again."
                    )
                time.sleep(0.2)
            target = {"scheduler_file": where}
        try:
            return Client(**target, security=security, timeout=self._patience, set_as_default=False)
        except OSError as fault:
            raise TemporaryError(
                f"The Dask scheduler at {self._name} cannot be reached ({fault}). Check that it is running, "
                "and for tls:// that the certificates match, then run again."
            ) from None
        except (TypeError, ValueError, RuntimeError) as fault:
            raise InputError(f"--scheduler {self._name} cannot be used: {fault}") from None

    @contextmanager
    def _done(
        self, function: Callable[..., Any], shared: Any, items: list[Any], finished: Finished
    ) -> Iterator[list[Future]]:
        """The finished tasks, whose results stay on the workers until the block ends."""
        futures: list[Future] = []
        self._last_worker_seen = time.monotonic()  # workers may have retired while the driver was fitting
        ended: queue.SimpleQueue[int] = queue.SimpleQueue()
        # Scattered data dies with its holder, but the result of a task is computed again.
        if self._last_shared is None or self._last_shared[0] is not shared:
            # A graph or a model may be large. It is sent once, so Dask's advice to users does not apply.
            with dask.config.set({"distributed.admin.large-graph-warning-threshold": "16GB"}):
                self._last_shared = shared, self._submit(_opened, [_Sealed(shared)])[0]
        task, context = partial(_run, bigfkc.__version__, self._threads, function), self._last_shared[1]
        try:
            for n_ended in range(len(items)):
                if due := items[len(futures) : n_ended + (self._most or len(items))]:
                    for future in self._submit(task, [context] * len(due), due):
                        future.add_done_callback(partial(_announce, ended, len(futures)))
                        futures.append(future)
                position = self._next(ended)
                if futures[position].status != "finished":
                    futures[position].result(timeout=self._patience)
                finished(position)
            yield futures
        finally:
            for future in futures:
                future.release()

    def _gathered(self, futures: list[Future]) -> list[Any]:
        results = self._ask(self._client.gather, futures, wait=_STALLED * self._patience)
        self._count_slots(self._workers())
        return results

    def _submit(self, function: Callable[..., Any], *arguments: list[Any]) -> list[Future]:
        """As one graph, which costs the driver and the scheduler far less than a submission for each task."""
        name = f"bigfkc-{uuid.uuid4().hex}"
        return self._client.map(function, *arguments, key=[(name, i) for i in range(len(arguments[0]))])

    def _ask(self, method: Callable[..., Any], *arguments: Any, wait: float = 0, **keywords: Any) -> Any:
        async def call() -> Any:
            return await method(*arguments, **keywords)

        return self._client.sync(call, callback_timeout=wait or self._patience)

    def _next(self, ended: "queue.SimpleQueue[int]") -> int:
        for _ in range(max(1, round(_STALLED * self._patience))):
            with suppress(queue.Empty):
                return ended.get(timeout=1)
            self._workers()
        raise TemporaryError(
            f"No task has finished on {self._name} for {_STALLED * self._patience:g} s. Check that its "
            "workers are not paused or busy, or raise --patience, then run again."
        )

    def _workers(self) -> dict[str, Any]:
        if self._client.status != "running" or self._client.scheduler is None:
            raise ConnectionError("the connection closed")
        workers = self._ask(self._client.scheduler.identity, n_workers=-1)["workers"]
        if workers:
            self._last_worker_seen = time.monotonic()
        elif time.monotonic() - self._last_worker_seen > self._patience:
            raise TemporaryError(
                f"The Dask cluster at {self._name} has had no workers for {self._patience:g} s. Start some, "
                "or raise --patience, then run again."
            )
        return workers

    def _count_slots(self, workers: dict[str, Any]) -> None:
        slots = sum(min(worker["nthreads"], self._threads) for worker in workers.values())
        self.slots = max(1, min(slots, self._most or slots))

    def _check_versions(self) -> None:
        def versions() -> dict[str, str]:  # local, so that it travels by value to workers without bigfkc
            from importlib import import_module, metadata, util

            own = import_module("bigfkc").__version__ if util.find_spec("bigfkc") else None
            if own is None:
                return {"bigfkc": "none"}
            return {"bigfkc": own} | {
                name: metadata.version(name) for name in ("numba", "numpy", "scipy", "zarr")
            }

        ours, theirs = versions(), self._ask(self._client.run, versions, on_error="ignore")
        if wrong := [
            f"{w} has {found['bigfkc']}" for w, found in theirs.items() if found["bigfkc"] != ours["bigfkc"]
        ]:
            raise _other_version(listing(wrong), ours["bigfkc"])
        if drifted := [worker for worker, found in theirs.items() if found != ours]:
            self.warnings = (
                f"Dask workers {listing(drifted)} have other versions of numba, NumPy, SciPy or Zarr than "
                "the driver, so results may differ in the last digits from run to run.",
            )

    @contextmanager
    def _connected(self) -> Iterator[None]:
        try:
            yield
        except KilledWorker as fault:
            raise TemporaryError(
                f"One task was on {fault.allowed_failures + 1} Dask workers when they died, most likely for "
                "lack of memory. Give the workers more, or set --memory below their limit, then run again."
            ) from None
        except Exception as fault:
            lost = isinstance(fault, CancelledError | ConnectionError | TimeoutError)
            if not lost and self._client.status == "running" and "distributed" not in type(fault).__module__:
                raise
            raise TemporaryError(
                f"Contact with the Dask scheduler at {self._name} was lost. Run again once it is back."
            ) from None


class _Sealed:
    """Keeps Dask from searching a value for futures and collections, which would compute a Dask array."""

    def __init__(self, value: Any) -> None:
        self.value = value


def _announce(ended: "queue.SimpleQueue[int]", position: int, future: Future) -> None:
    ended.put(position)


def _opened(sealed: _Sealed) -> _Sealed:
    return sealed


def _other_version(which: str, ours: str) -> InputError:
    return InputError(
        f"Every Dask worker needs bigfkc version {ours}, but {which}. Install that version there."
    )


def _complaint(probe: Callable[[], object]) -> str | None:
    try:
        probe()
    except (OSError, InputError) as fault:
        return str(fault)
    return None


_gate_lock = threading.Lock()


@cache
def _gate(threads: int) -> threading.Semaphore:
    """Holds a worker with more threads than its budget allows to that many tasks at once."""
    return threading.Semaphore(threads)


def _run(version: str, threads: int, function: Callable[[Any, Any], R], shared: _Sealed, item: Any) -> R:
    if version != bigfkc.__version__:  # a worker may have joined after the check
        raise _other_version(f"one that joined late has {bigfkc.__version__}", version)
    with _gate_lock:
        gate = _gate(threads)
    with gate, one_blas_thread():
        return function(shared.value, item.value if isinstance(item, _Sealed) else item)
