"""The budget, against the resident size that the system reports."""

import re
import subprocess
import sys
import time
from contextlib import suppress

import numpy as np
import pandas as pd
import psutil
import pytest
import zarr
from click.testing import CliRunner

from bigfkc.cli.main import commands
from tests.support import BIGFKC, blobs, command, running

CHUNK_ROWS, N_CHUNKS, FEATURES = 2**15, 40, 128  # 640 MiB
MEASURED = """
import atexit
from bigfkc.cli.main import main
from bigfkc.runtime.memory import peak_resident_bytes
atexit.register(lambda: print(peak_resident_bytes()))
main()
"""


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    path = tmp_path_factory.mktemp("large") / "x"
    shape, chunks = (N_CHUNKS * CHUNK_ROWS, FEATURES), (CHUNK_ROWS, FEATURES)
    array = zarr.create_array(path, shape=shape, chunks=chunks, dtype=np.float32, compressors=None)
    array[:CHUNK_ROWS] = blobs(CHUNK_ROWS, FEATURES)[0]
    for chunk in range(1, N_CHUNKS):
        (path / f"c/{chunk}").mkdir()
        (path / f"c/{chunk}/0").hardlink_to(path / "c/0/0")
    return path


def peak_mib(*arguments):
    """Of a command and its worker processes together."""
    peak = 0
    with running(*BIGFKC, *arguments, "--json", "--quiet", stdout=subprocess.PIPE) as process:
        root = psutil.Process(process.pid)
        while process.poll() is None:
            with suppress(psutil.Error):
                peak = max(peak, sum(p.memory_info().rss for p in [root, *root.children(recursive=True)]))
            time.sleep(0.05)
        assert process.returncode == 0, process.stderr.read()
        own = int(re.search(r'"peak_memory_bytes": (\d+)', process.stdout.read())[1])  # which misses no spike
    return max(peak, own) / 2**20


@pytest.mark.skipif(sys.platform != "linux", reason="the projection was fitted to glibc")
@pytest.mark.parametrize(
    "options",
    [(), ("--kernel", "linear", "--strategy", "sp"), ("--kernel", "linear", "--scheduler", "processes")],
    ids=["defaults", "sp", "processes"],
)
def test_a_run_stays_within_the_least_budget_that_it_accepts(tmp_path, source, options):
    line = ["cluster", source, tmp_path / "out", "-k", 4, *options, "--memory"]
    least = int(re.search(r"Raise --memory to (\d+)MiB", command(*line, "100MiB").stderr)[1])
    assert least / 3 < peak_mib(*line, f"{least}MiB") <= least


@pytest.mark.skipif(sys.platform != "linux", reason="the projection was fitted to glibc")
def test_every_command_stays_within_the_least_budget_that_it_accepts(tmp_path, rng):
    """On overlapping clusters in many dimensions, with k left open, for which the fit has no short cut."""
    centres = rng.normal(0, 0.8, (12, 32))
    frame = pd.DataFrame(centres[rng.integers(12, size=5000)] + rng.normal(size=(5000, 32))).add_prefix("x")
    frame["text"] = [" ".join(words) for words in rng.integers(5000, size=(5000, 20)).astype(str)]
    frame.to_parquet(table := tmp_path / "rows.parquet")
    frame[::-1].to_parquet(later := tmp_path / "later.parquet")
    fit = tmp_path / "fit"
    for line in [
        ["cluster", table, fit],
        ["predict", fit, table, tmp_path / "predicted"],
        ["update", fit, later, tmp_path / "updated", "--grow"],
        ["edit", fit, tmp_path / "edited", "--merge", "0,1"],
        ["sample", fit, tmp_path / "some.csv", "-n", "100", "--keep", "text"],
        ["export", fit, tmp_path / "all.parquet", "--level", "2"],
        ["dedupe", fit, tmp_path / "clean", "--similarity", "0.9"],
        ["export", fit, tmp_path / "back", "--partition-by", "label", "--keep", "*", "--layers", "map"],
        ["compare", fit, "--with", tmp_path / "edited"],
        ["describe", fit, "--using", "text"],
        ["report", fit, tmp_path / "page.html"],
    ]:
        refusal = CliRunner().invoke(commands, [*map(str, line), "--memory", "100MiB"]).output
        least = int(re.search(r"Raise --memory to (\d+)MiB", refusal)[1])
        done = subprocess.run(
            [sys.executable, "-c", MEASURED, *line, "--memory", f"{least}MiB"], capture_output=True
        )
        assert done.returncode == 0, done.stderr
        assert int(done.stdout.split()[-1]) / 2**20 <= least, line[0]
