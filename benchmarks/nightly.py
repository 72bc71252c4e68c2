"""The cost of a night's append, and of serving one row: `python -m benchmarks.nightly ROWS`."""

import sys
import timeit

import numpy as np
import pandas as pd
import zarr

import bigfkc
from benchmarks.common import BIGFKC, generated, measured, publish, scratch, table

_NEW_ROWS = 20_000


def time_appends(rows: int) -> None:
    with generated("blobs", rows, 8, 10) as data, scratch() as folder:
        array = zarr.open_array(data.path, mode="r+")
        found = []

        def run(name: str, *command: object) -> None:
            done = measured(*BIGFKC, *command, "--memory", "1GiB", cap_mib=2048)
            found.append([name, round(done.seconds, 1), round(done.peak_mib)])

        def grow() -> None:
            like_the_old = array[:_NEW_ROWS]
            array.append(like_the_old + np.random.default_rng(len(found)).normal(0, 0.01, like_the_old.shape))

        run(f"`cluster`, {rows:,} rows", "cluster", data.path, folder / "result")
        grow()
        run(f"`append`, {_NEW_ROWS:,} more", "append", folder / "result")
        run("`append`, with nothing new", "append", folder / "result")
        grow()
        run(f"`append --learn`, {_NEW_ROWS:,} more", "append", folder / "result", "--learn")
    publish("append", table(["Command", "Seconds", "Peak MiB"], found), "growing.md")


def time_serving() -> None:
    with generated("blobs", 200_000, 8, 10) as data:
        array = zarr.open_array(data.path, mode="r")[:]
    frame = pd.DataFrame(array).add_prefix("x").assign(plan=np.where(array[:, 0] > 0, "free", "paid"))
    found = []
    for name, rows, options in (("An array", array, {}), ("A pandas frame", frame, {"all_columns": True})):
        result = bigfkc.cluster(rows, **options)
        found.append([name, *(_time_request(result, rows[:n]) for n in (1, 100, 10_000))])
    publish("serving", table(["Milliseconds", "1 row", "100 rows", "10,000 rows"], found), "serving.md")


def _time_request(result: bigfkc.Result, rows: object) -> float:
    seconds = timeit.repeat(lambda: result.predict(rows), number=1, repeat=200)
    return round(1000 * float(np.median(seconds)), 2)


if __name__ == "__main__":
    time_serving()
    time_appends(int(float(sys.argv[1])))
