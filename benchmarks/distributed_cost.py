"""What a Dask cluster costs beside the work itself, and what that predicts for many workers.

Small real runs give the workers' cost for each block, and the driver's fit. Then the real driver and a real
scheduler take the passes over 10¹¹ rows through a crowd of real workers, which sleep instead of computing.
"""

import asyncio
import math
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
import psutil

import bigfkc
from benchmarks.common import ENVIRONMENT, Data, generated, publish, scratch, table
from bigfkc.engine import label, rounds, sampling
from bigfkc.engine.kept_rows import KeptPart, KeptRows
from bigfkc.engine.preparation import Preparation
from bigfkc.engine.reading import BlockRange
from bigfkc.engine.scan import Scan
from bigfkc.engine.strategies import coresets
from bigfkc.metrics.statistics import Statistics
from bigfkc.numerics.coreset import Coreset
from bigfkc.runtime.cluster import Cluster
from bigfkc.runtime.memory import MemoryEstimate
from bigfkc.storage.blocks import Blocks
from bigfkc.storage.inputs import open_source
from bigfkc.storage.places.base import digest_objects
from bigfkc.storage.places.location import locate

ROWS, FEATURES, CLUSTERS, BLOCK_ROWS, CHUNK_ROWS = 2**25, 32, 10, 2**17, 2**16
PROJECTED_ROWS, WORKERS = 10**11, (10, 100, 1000)
CROWD, THREADS = 125, 8
PASSES = {"rse": 1, "sp": 2}  # over shuffled rows without rare groups
HASTE = 4  # the crowd sleeps for this fraction of the real work, which is harder on the driver
LISTED, INPUT_LISTINGS = 50_000, 3
RESULT_OBJECTS = 5  # for each block: labels, memberships, leaves, outlier scores and a marker


@contextmanager
def loopback_cluster(folder: Path, *crowd: str) -> Iterator[tuple[Path, list[psutil.Popen]]]:
    """The scheduler file, and the processes: the scheduler, then two workers or one that holds the crowd."""
    file, dask = folder / "scheduler.json", Path(sys.executable).with_name("dask")
    common = ["--scheduler-file", file, "--host", "127.0.0.1", "--no-dashboard"]
    common += ["--dashboard-address", "127.0.0.1:0"]
    worker = [dask, "worker", "--no-nanny", "--nthreads", "1", "--memory-limit", "2GiB", *common]
    workers = [[sys.executable, "-m", __spec__.name, "crowd", file, *crowd]] if crowd else [worker] * 2
    with ExitStack() as stack:
        processes = []
        for line in [[dask, "scheduler", "--port", "0", *common], *workers]:
            processes.append(psutil.Popen(line, env=ENVIRONMENT, stderr=subprocess.DEVNULL))
            stack.callback(processes[-1].kill)
        yield file, processes


def cpu_seconds(processes: list[psutil.Popen]) -> np.ndarray:
    """Of the driver, the scheduler and the workers."""
    driver, scheduler, *workers = (sum(p.cpu_times()[:2]) for p in [psutil.Process(), *processes])
    return np.array([driver, scheduler, sum(workers)])


def real_run(data: Data, strategy: str, file: Path, processes: list[psutil.Popen]) -> tuple:
    with scratch() as folder:
        before = cpu_seconds(processes)
        model = bigfkc.cluster(data.path, folder / "out", CLUSTERS, strategy=strategy, scheduler=file).model
        return cpu_seconds(processes) - before, model


def listing_seconds(folder: Path) -> float:
    """For each object of a store, what one of the workers that share its listing spends."""
    for chunk in range(LISTED):
        (folder / f"c/{chunk}").mkdir(parents=True)
        (folder / f"c/{chunk}/0").touch()
    began = time.process_time()
    digest_objects(locate(folder).split_listing(max(WORKERS))[0]())
    return (time.process_time() - began) / LISTED


def crowded_passes(data: Data, model: object, file: Path, processes: list[psutil.Popen]) -> np.ndarray:
    """CPU seconds of the driver and the scheduler, and the wall time, of the strategy's passes."""
    # The crowd lives in one process, and so shares one budget: a byte for each of its threads.
    cluster = Cluster(file, MemoryEstimate(0, 0, 0, 1, ""), CROWD * THREADS, None, patience=120)
    while cluster.slots < CROWD * THREADS:
        time.sleep(1)
        cluster.map(max, 0, [0])
    scan = Scan(open_source(data.path), Blocks((PROJECTED_ROWS,), (BLOCK_ROWS,)), cluster)
    scan = replace(scan, source=scan.source.with_layout(grid=(PROJECTED_ROWS,)))
    before, began = cpu_seconds(processes), time.perf_counter()
    if model.plan.strategy == "sp":
        coresets.condense_to_batches(scan, model.plan, model.preparation, CLUSTERS)
    keeper = rounds.build_keeper(model, Preparation(), model.plan.kept_size, PROJECTED_ROWS)
    labelled = label.run_label_pass(scan, label.Labeller.from_fitted(model, None), None, keeper)
    assert labelled.labelled == len(scan.blocks)
    spent = np.r_[(cpu_seconds(processes) - before)[:2], time.perf_counter() - began]
    cluster.close()
    return spent


def serve_as_crowd(file: str, seconds: str) -> None:
    """Workers whose tasks sleep, and then return made-up results of the real sizes."""
    import dask
    from distributed import Worker

    def rest(block_range: BlockRange) -> int:
        time.sleep(len(block_range.indices) * float(seconds))
        return len(block_range.indices) * BLOCK_ROWS

    def drawn(draw: sampling.Draw, block_range: BlockRange) -> sampling.Candidates:
        rng, rows = np.random.default_rng(block_range.indices.start), len(block_range.indices) * BLOCK_ROWS
        bar = max(draw.threshold, rows / (draw.size + 1))
        ones = np.ones(n := min(draw.size + 1, math.ceil(rows / bar)))
        numbers = block_range.indices.start * BLOCK_ROWS + np.arange(n)
        found = np.ones((n, FEATURES), "float32"), ones, ones, bar / (1 - rng.random(n)), numbers
        return sampling.Candidates(*found, rows, rows)

    def condensing(job: sampling.PassWithSampling, block_range: BlockRange) -> sampling.WithCandidates:
        rest(block_range)
        points = np.random.default_rng(0).random((job.main.shared.sizes.node(1), FEATURES), "float32")
        leaf = block_range.indices.start, Coreset.from_rows(points)
        return sampling.WithCandidates(leaf, drawn(job.sampling.draw, block_range))

    def labelling(how: label._LabelPass, block_range: BlockRange) -> label.LabelOutcome:
        rows, keeper = rest(block_range), how.keeper
        rng, n = np.random.default_rng(block_range.indices.start), 1 + keeper.size * rows // PROJECTED_ROWS
        numbers = block_range.indices.start * BLOCK_ROWS + np.arange(n)
        strata, keys = rng.integers(len(keeper.limits), size=n), keeper.uniform_limit * rng.random(n)
        piece = KeptRows(np.ones((n, FEATURES), "float32"), numbers, np.ones(n), strata, keys)
        kept = KeptPart((piece,), keeper.make_empty_part().totals)
        return label.LabelOutcome(Statistics.empty(CLUSTERS, FEATURES), rows // BLOCK_ROWS, kept=kept)

    sampling.PassWithSampling.map, label._LabelPass.map = condensing, labelling
    coresets._merge = lambda how, item: item[2][: how.sizes.node(1)]
    # One process could not keep up with the housekeeping of so many workers.
    slow = ["admin.system-monitor.interval", "admin.tick.interval", "worker.memory.monitor-interval"]
    dask.config.set({f"distributed.{name}": "60s" for name in slow})
    dask.config.set({"distributed.worker.profile.enabled": False})

    async def serve() -> None:
        how = {
            "nthreads": THREADS,
            "memory_limit": 0,
            "host": "127.0.0.1",
            "dashboard_address": "127.0.0.1:0",
        }
        # In Dask's own pools idle threads wake each second, and a thousand would fight for the GIL.
        workers = [
            await Worker(scheduler_file=file, dashboard=False, executor=ThreadPoolExecutor(THREADS), **how)
            for _ in range(CROWD)
        ]
        await workers[0].finished()

    asyncio.run(serve())


def main(rows: int = ROWS) -> None:
    measurements, projections, blocks = [], [], math.ceil(PROJECTED_ROWS / BLOCK_ROWS)
    objects = INPUT_LISTINGS * PROJECTED_ROWS / CHUNK_ROWS + RESULT_OBJECTS * blocks
    with (
        generated("blobs", rows // 8, FEATURES, CLUSTERS) as small,
        generated("blobs", rows, FEATURES, CLUSTERS) as large,
        scratch() as folder,
    ):
        listing, real = listing_seconds(folder / "listed") * objects, {}
        with loopback_cluster(folder) as cluster:
            for strategy in PASSES:
                # The first run pays for imports and compiled code.
                runs = [real_run(data, strategy, *cluster) for data in (small, small, large)]
                (few, _), (many, model) = runs[1:]
                real[strategy] = many[0], (many - few)[2] * BLOCK_ROWS / (large.rows - small.rows), model
        (folder / "scheduler.json").unlink()
        slept = real["rse"][1] / HASTE  # for a block in each pass
        with loopback_cluster(folder, str(slept)) as cluster:
            for strategy, (fit, block, model) in real.items():
                driver, scheduler, wall = crowded_passes(large, model, *cluster)
                asleep = PASSES[strategy] * blocks * slept / (CROWD * THREADS)
                seconds = fit, listing, driver, scheduler, wall, asleep
                measurements.append([strategy, f"{1e3 * block:.0f}", *(f"{s:.1f}" for s in seconds)])
                serial, work = fit + listing + driver + scheduler, blocks * block
                times = (f"{serial + work / n:,.0f} s ({work / (serial + work / n):.0f}×)" for n in WORKERS)
                projections.append([strategy, f"{serial / (serial + work):.3%}", *times])
    costs = ["Workers, ms a block", "Fit, s", "Listing, s", "Driver, s", "Scheduler, s"]
    tables = {
        "measured": table(["Strategy", *costs, "The crowd's wall time, s", "Of which asleep"], measurements),
        "projected": table(["Strategy", "Serial share", *(f"{n:,} workers" for n in WORKERS)], projections),
    }
    for name, text in tables.items():
        publish(f"cluster-{name}", text) if rows == ROWS else print(text)


if __name__ == "__main__":
    serve_as_crowd(*sys.argv[2:]) if sys.argv[1:2] == ["crowd"] else main(*map(int, sys.argv[1:]))
