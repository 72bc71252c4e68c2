"""Kill runs at random moments, under every strategy, and compare what they end with to unbroken runs."""

import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

import numpy as np
import zarr

from benchmarks.common import generated, measured, ours, scratch, table

KILLS_EACH, MOST_KILLS_IN_A_RUN = 8, 4
WAYS = {
    "exact": (200_000, ["--strategy", "exact"]),
    "rse": (4_000_000, ["--strategy", "rse", "--sampling", "importance"]),
    "sp": (4_000_000, ["--strategy", "sp"]),
    "online": (4_000_000, ["--strategy", "online"]),
    "approx": (1_000_000, ["--method", "akFCM"]),
    "sp, medoids": (600_000, ["--strategy", "sp", "--prototypes", "medoids", "--kernel", "linear"]),
    "online, medoids": (600_000, ["--strategy", "online", "--prototypes", "medoids", "--kernel", "linear"]),
}


def killed_in(command: list[object], out: Path, delay: float) -> str | None:
    """The phase that the run was killed in, or None if it ended first. Time counts from its first log."""
    with subprocess.Popen(map(str, command), stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) as process:
        process.stderr.readline()
        time.sleep(delay)
        process.kill()
        if process.wait() == 0:
            return None
    if process.returncode != -9:
        sys.exit(f"{command} ended with {process.returncode}")
    return "after" if (out / "model").exists() else "before"


def identical(a: Path, b: Path) -> bool:
    first, second = (zarr.open_group(path, mode="r") for path in (a, b))
    reports = (group.attrs["bigfkc"]["report"] for group in (first, second))
    same_indices = len({str(report["indices"]) for report in reports}) == 1
    return same_indices and all(np.array_equal(first[n][:], second[n][:]) for n in ("labels", "memberships"))


def main() -> None:
    rng, rows = np.random.default_rng(0), []
    for name, (n_rows, options) in WAYS.items():
        # Six clusters asked of three rings have no one best answer, so any drift would show.
        with generated("rings", n_rows, 8, 3) as data, scratch() as folder:

            def command(out: Path, data=data, options=options) -> list[object]:
                return [out if word == "OUT" else word for word in ours(data, *options, "-k", 6)]

            seconds = measured(*command(folder / "whole")).report["seconds"]
            kills, runs, same = Counter(), 0, 0
            while kills.total() < KILLS_EACH:
                out, runs = folder / str(runs), runs + 1
                for _ in range(min(MOST_KILLS_IN_A_RUN, KILLS_EACH - kills.total())):
                    if not (phase := killed_in(command(out), out, rng.uniform(0, 0.8 * seconds))):
                        break
                    kills[phase] += 1
                measured(*command(out))
                same += identical(out, folder / "whole")
            rows.append([name, kills["before"], kills["after"], runs, same])
    print(table(["Strategy", "Kills while fitting", "Kills afterwards", "Runs", "Identical"], rows))
    if any(row[3] != row[4] for row in rows):
        sys.exit("A resumed run differs from the unbroken one.")


if __name__ == "__main__":
    main()
