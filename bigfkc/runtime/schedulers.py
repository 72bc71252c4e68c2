"""From `--scheduler`, `--workers` and `--memory` to an executor."""

import os
import re
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import Any, Self

from bigfkc.errors import InputError, unknown_name, without_secrets
from bigfkc.options import ResourceOptions, scheduler_of
from bigfkc.runtime.executor import Executor, log
from bigfkc.runtime.local import Processes, Threads, one_blas_thread
from bigfkc.runtime.memory import MemoryEstimate, default_budget, usable_cores

_LOCAL = {"threads": Threads, "processes": Processes}


@dataclass(frozen=True)
class Resources:
    """What a run may use. Building one refuses a run that cannot fit, and starts nothing."""

    scheduler: Any
    needs: MemoryEstimate
    budget: int
    workers: int | None  # None: all that a cluster has
    patience: float

    @classmethod
    def of(cls, options: ResourceOptions, needs: MemoryEstimate) -> Self:
        scheduler = _checked(scheduler_of(options))
        budget = default_budget() if options.memory is None else options.memory
        wanted = options.workers or usable_cores()
        if scheduler not in _LOCAL:
            needs.workers_within(budget, 1)
            return cls(scheduler, needs, budget, options.workers, options.patience)
        workers = needs.workers_within(budget, wanted, processes=scheduler == "processes")
        if workers < wanted:
            log.info(f"workers = {workers}: {wanted} would not fit in the memory budget")
        return cls(scheduler, needs, budget, workers, options.patience)

    @property
    def peak(self) -> int:
        """Projected peak memory on this machine."""
        local = self.workers if self.scheduler in _LOCAL else None
        return self.needs.peak(local or 1, processes=self.scheduler == "processes")

    @contextmanager
    def executor(self) -> Iterator[Executor]:
        with one_blas_thread(), closing(self._start()) as executor:
            yield executor

    def _start(self) -> Executor:
        if self.scheduler in _LOCAL:
            return _LOCAL[self.scheduler](self.workers or 1)
        import psutil

        try:
            from bigfkc.runtime.cluster import Cluster
        except psutil.Error:  # Dask asks about its own process as it is imported
            raise InputError("Dask needs /proc. Mount it, or use --scheduler threads or processes.") from None

        return Cluster(self.scheduler, self.needs, self.budget, self.workers, self.patience)


def names_a_cluster(options: ResourceOptions) -> bool:
    return _checked(scheduler_of(options)) not in _LOCAL


def _checked(scheduler: Any) -> Any:
    if not isinstance(scheduler, str | os.PathLike):
        if not hasattr(scheduler, "scheduler_info"):
            raise InputError(
                "scheduler must be a name, an address, a scheduler file, or a Dask cluster or Client."
            )
        return scheduler
    text = os.fspath(scheduler)
    if text.lower() in _LOCAL:
        return text.lower()
    if re.fullmatch(r"[\w.-]+:\d+", text):
        return f"tcp://{text}"
    if "://" in text or "/" in text or text.endswith(".json") or os.path.isfile(text):  # noqa: PTH113
        return text
    known = [*_LOCAL, "tcp://HOST:PORT", "tls://HOST:PORT", "a scheduler file"]
    raise unknown_name("--scheduler", without_secrets(text), known)
