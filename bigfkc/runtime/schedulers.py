"""Choose and start an executor from `--scheduler`, `--workers` and `--memory`."""

import os
import re
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import Any, Self

from bigfkc.errors import InputError, unknown_name, without_secrets
from bigfkc.options import ResourceOptions, requested_scheduler
from bigfkc.runtime.executor import Executor, log
from bigfkc.runtime.local import Processes, Threads, one_blas_thread
from bigfkc.runtime.memory import MemoryEstimate, default_budget, usable_cores

_LOCAL_EXECUTORS = {"threads": Threads, "processes": Processes}


@dataclass(frozen=True)
class Resources:
    """What a run may use. Building one refuses a run that cannot fit, and starts nothing."""

    scheduler: Any
    needs: MemoryEstimate
    budget: int  # in bytes
    workers: int | None  # None means all that a Dask cluster has.
    patience: float  # in seconds

    @classmethod
    def from_options(cls, options: ResourceOptions, needs: MemoryEstimate) -> Self:
        scheduler = _parse_scheduler(requested_scheduler(options))
        budget = default_budget() if options.memory is None else options.memory
        wanted = options.workers or usable_cores()
        if scheduler not in _LOCAL_EXECUTORS:
            needs.count_workers_within(budget, 1)  # This raises if the driver itself would not fit.
            return cls(scheduler, needs, budget, options.workers, options.patience)
        workers = needs.count_workers_within(budget, wanted, processes=scheduler == "processes")
        if workers < wanted:
            log.info(f"workers = {workers}: {wanted} would not fit in the memory budget")
        return cls(scheduler, needs, budget, workers, options.patience)

    @property
    def peak(self) -> int:
        """The projected peak memory on this machine, in bytes."""
        local_workers = self.workers if self.scheduler in _LOCAL_EXECUTORS else None
        return self.needs.peak(local_workers or 1, processes=self.scheduler == "processes")

    @contextmanager
    def start_executor(self) -> Iterator[Executor]:
        with one_blas_thread(), closing(self._start()) as executor:
            yield executor

    def _start(self) -> Executor:
        if self.scheduler in _LOCAL_EXECUTORS:
            return _LOCAL_EXECUTORS[self.scheduler](self.workers or 1)
        import psutil

        try:
            from bigfkc.runtime.cluster import Cluster
        except psutil.Error:  # Dask asks about its own process as it is imported.
            raise InputError("Dask needs /proc. Mount it, or use --scheduler threads or processes.") from None

        return Cluster(self.scheduler, self.needs, self.budget, self.workers, self.patience)


def is_cluster_scheduler(options: ResourceOptions) -> bool:
    return _parse_scheduler(requested_scheduler(options)) not in _LOCAL_EXECUTORS


def _parse_scheduler(scheduler: Any) -> Any:
    """Return a local executor's name, an address, a scheduler file's path, or the Dask object as given."""
    if not isinstance(scheduler, str | os.PathLike):
        if not hasattr(scheduler, "scheduler_info"):
            raise InputError(
                "scheduler must be a name, an address, a scheduler file, or a Dask cluster or Client."
            )
        return scheduler
    text = os.fspath(scheduler)
    if text.lower() in _LOCAL_EXECUTORS:
        return text.lower()
    if re.fullmatch(r"[\w.-]+:\d+", text):
        return f"tcp://{text}"
    if "://" in text or "/" in text or text.endswith(".json") or os.path.isfile(text):  # noqa: PTH113
        return text
    known = [*_LOCAL_EXECUTORS, "tcp://HOST:PORT", "tls://HOST:PORT", "a scheduler file"]
    raise unknown_name("--scheduler", without_secrets(text), known)
