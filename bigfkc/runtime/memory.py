"""The memory budget: what a run will need, and how many blocks it can therefore work on at once."""

import math
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from bigfkc.errors import InputError

MIB = 2**20
LIBRARY_BYTES = 300 * MIB  # Python with NumPy, SciPy, Zarr, Dask and numba, which may have to compile

# Either of these may be missing, as in a bare chroot.
_PROC = Path("/proc/self")
_CGROUPS = Path("/sys/fs/cgroup")


@dataclass(frozen=True)
class MemoryEstimate:
    """Projected bytes, by where and when they are needed."""

    libraries: int  # in every process
    held: int  # on the driver throughout: the sample or coreset, and the model
    fit: int  # on the driver while no block is being worked on
    task: int  # for each block being worked on
    remedy: str  # how to lower `held` and `fit`
    copied: int = 0  # in each worker process: its own copy of a large model

    def peak(self, workers: int, *, processes: bool = False) -> int:
        """Return the most bytes that this machine holds at once, with this many workers."""
        driver = self.libraries + self.held
        if processes:  # An idle process keeps what its allocator holds, even while the driver fits.
            return driver + self.fit + workers * (self.libraries + self.copied + self.task)
        return driver + max(self.fit, workers * self.task)

    def count_workers_within(self, budget: int, wanted: int, *, processes: bool = False) -> int:
        """Return the most workers, up to `wanted`, that fit in the budget. Raise InputError if none does.

        A tight budget only lowers concurrency. It never changes a size that shapes the result.
        """
        for workers in range(wanted, 0, -1):
            if self.peak(workers, processes=processes) <= budget:
                return workers
        min_budget = self.peak(1, processes=processes)
        if processes and self.peak(1) <= budget:
            remedy = ", or use --scheduler threads"
        elif self.libraries + self.task <= budget:
            remedy = f", or {self.remedy}"
        elif self.task > self.libraries:
            remedy = ", or store the input in smaller chunks"
        else:
            remedy = ""
        min_mib = -(-min_budget // MIB)
        libraries = format_bytes(self.libraries)
        raise InputError(
            f"This run needs {format_bytes(min_budget)} of memory, of which {libraries} is Python and its "
            f"libraries, but the budget is {format_bytes(budget)}. Raise --memory to {min_mib}MiB{remedy}."
        )


def total_bytes(**terms: int) -> int:
    """Add up an estimate of memory. Each term is named for what it bounds."""
    return sum(terms.values())


def format_bytes(n_bytes: float) -> str:
    if n_bytes >= 10 * 2**30:
        return f"{n_bytes / 2**30:,.1f} GiB"
    if n_bytes >= MIB:
        return f"{n_bytes / MIB:,.0f} MiB"
    return f"{n_bytes / 1024:,.1f} KiB"


def default_budget() -> int:
    """Return three quarters of the machine's memory, or of the tightest control group's limit."""
    if sys.platform == "win32":
        import psutil

        total = psutil.virtual_memory().total
    else:
        total = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    limits = [
        *_read_limits("", "memory.max"),
        *_read_limits("", "memory.high"),
        *_read_limits("memory", "memory.limit_in_bytes"),
    ]
    return min([total, *(limit for (limit,) in limits)]) * 3 // 4


def usable_cores() -> int:
    """Return the number of cores that this process's affinity and control groups allow.

    Dask and joblib know this too, but importing either takes a tenth of a short run.
    """
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quotas = [*_read_limits("", "cpu.max"), *_read_limits("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us")]
    return min([cores, *(math.ceil(quota / period) for quota, period in quotas)])


def peak_resident_bytes() -> int:
    """Return the most memory that this process has held so far."""
    if sys.platform == "win32":
        import psutil

        return int(psutil.Process().memory_info().peak_wset)
    with suppress(OSError, IndexError):  # getrusage would count the parent's peak from before the exec.
        status = (_PROC / "status").read_bytes()
        return 1024 * int(status.partition(b"VmHWM:")[2].split()[0])
    import resource

    bytes_per_unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * bytes_per_unit


def _read_limits(controller: str, *files: str) -> Iterator[list[int]]:
    """Yield the numbers in these files, for each control group at or above this process that sets them."""
    groups = {Path()}
    with suppress(OSError):
        for line in os.fsdecode((_PROC / "cgroup").read_bytes()).splitlines():
            innermost = Path(line.split(":", 2)[2].lstrip("/"))
            groups |= {innermost, *innermost.parents}
    for group in groups:
        with suppress(OSError):
            words = " ".join((_CGROUPS / controller / group / file).read_text() for file in files).split()
            if words and all(map(str.isdigit, words)):
                yield list(map(int, words))
