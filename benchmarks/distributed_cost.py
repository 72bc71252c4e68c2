"""What a Dask cluster costs beside the work itself, and what that predicts for many workers."""

import math
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np
import psutil

import bigfkc
from benchmarks.common import ENVIRONMENT, Data, generated, publish, scratch, table
from bigfkc.engine.scan import blocks_per_task
from bigfkc.storage.places.location import locate

SMALL, LARGE, FEATURES, BLOCK_ROWS = 4_000_000, 32_000_000, 32, 2**17
PROJECTED_ROWS, WORKERS = 10**11, (10, 100, 1000)
LISTINGS = 4  # of the input three times, and of the result's slightly more objects once


@contextmanager
def loopback_cluster(folder: Path) -> Iterator[tuple[Path, list[psutil.Popen]]]:
    """The scheduler file, and the processes: the scheduler, then two workers of one thread."""
    file, dask = folder / "scheduler.json", Path(sys.executable).with_name("dask")
    common = [
        "--scheduler-file",
        file,
        "--host",
        "127.0.0.1",
        "--no-dashboard",
        "--dashboard-address",
        "127.0.0.1:0",
    ]
    roles = [
        ["scheduler", "--port", "0"],
        *[["worker", "--no-nanny", "--nthreads", "1", "--memory-limit", "2GiB"]] * 2,
    ]
    with ExitStack() as stack:
        processes = []
        for role in roles:
            processes.append(psutil.Popen([dask, *role, *common], env=ENVIRONMENT, stderr=subprocess.DEVNULL))
            stack.callback(processes[-1].kill)
        yield file, processes


def costs(data: Data, strategy: str, file: Path, processes: list[psutil.Popen]) -> np.ndarray:
    """CPU seconds of the driver, the scheduler and the workers, then bytes over loopback."""

    def now() -> np.ndarray:
        driver, scheduler, *workers = (sum(p.cpu_times()[:2]) for p in [psutil.Process(), *processes])
        return np.array(
            [driver, scheduler, sum(workers), psutil.net_io_counters(pernic=True)["lo"].bytes_sent]
        )

    with scratch() as folder:
        before = now()
        bigfkc.cluster(data.path, folder / "out", data.clusters, strategy=strategy, scheduler=file)
        return now() - before


def main() -> None:
    measurements, projections = [], []
    with (
        generated("blobs", SMALL, FEATURES, 10) as small,
        generated("blobs", LARGE, FEATURES, 10) as large,
        scratch() as folder,
        loopback_cluster(folder) as cluster,
    ):
        began = time.perf_counter()
        sum(1 for _ in locate(large.path).entries())
        listing = LISTINGS * (time.perf_counter() - began) / (LARGE / BLOCK_ROWS)
        for strategy in ("rse", "sp", "online"):
            _, few, many = (costs(data, strategy, *cluster) for data in (small, small, large))
            per_block = (many - few) / ((LARGE - SMALL) / BLOCK_ROWS)  # at these sizes a task is one block
            fixed = few[0] - per_block[0] * SMALL / BLOCK_ROWS
            sent, share = many[3] / 1e6, many[3] / (4 * LARGE * FEATURES)
            measurements.append(
                [
                    strategy,
                    f"{sent:.0f} ({share:.1%} of the input)",
                    f"{fixed:.1f}",
                    *(f"{1e3 * s:.1f}" for s in per_block[:3]),
                ]
            )
            blocks = PROJECTED_ROWS / BLOCK_ROWS
            span = blocks_per_task(math.ceil(blocks))
            serial = fixed + blocks / span * per_block[:2].sum() + blocks * listing
            work = blocks * per_block[2]
            times = [serial + work / workers for workers in WORKERS]
            projections.append(
                [
                    strategy,
                    f"{serial / (serial + work):.2%}",
                    *(f"{t:,.0f} s ({work / t:.0f}×)" for t in times),
                ]
            )
    header = [
        "Strategy",
        "MB on the network",
        "Driver, fixed s",
        "Driver, ms a block",
        "Scheduler",
        "Workers",
    ]
    publish("cluster-measured", table(header, measurements))
    publish(
        "cluster-projected",
        table(["Strategy", "Serial share", *(f"{n:,} workers" for n in WORKERS)], projections),
    )


if __name__ == "__main__":
    main()
