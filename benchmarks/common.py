"""Making data, measuring a whole process, and putting a table into the docs."""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import zarr
from sklearn.metrics import adjusted_rand_score, normalized_mutual_info_score
from sklearn.metrics.cluster import contingency_matrix

from benchmarks.graph_peers import reduced, without_noise

DOCS = Path(__file__).parent.parent / "docs"
MIB = 2**20
BIGFKC = [sys.executable, "-m", "bigfkc"]
# Some machines pin OpenBLAS to old kernels, which would slow the peers and the yardstick alike.
# Without bytecode, a checkout would start more slowly than an installed copy.
_UNSET = ("OPENBLAS_", "OMP_", "PYTHONDONTWRITEBYTECODE")
ENVIRONMENT = {name: value for name, value in os.environ.items() if not name.startswith(_UNSET)}
nmi = partial(normalized_mutual_info_score, average_method="max")
_SMALLEST_SCORED = 10  # rows of a class


def class_f1(classes: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Each class's F1 with the cluster that suits it best. In their mean, all classes count alike."""
    shared = contingency_matrix(classes, labels)
    class_sizes, cluster_sizes = shared.sum(axis=1), shared.sum(axis=0)
    scores = 2 * shared / np.add.outer(class_sizes, cluster_sizes)
    return scores.max(axis=1)[class_sizes >= _SMALLEST_SCORED]


@dataclass(frozen=True)
class Data:
    """A Zarr array whose classes follow from the row numbers."""

    path: Path
    rows: int
    features: int
    clusters: int

    def classes(self, first: int, stop: int) -> np.ndarray:
        mixed = np.arange(first, stop, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
        return ((mixed >> np.uint64(40)) % np.uint64(self.clusters)).astype(int)

    def score(self, result: Path) -> float:
        """ARI on twenty spans of rows spread over the file."""
        labels, length = zarr.open_array(result / "labels", mode="r"), min(25_000, self.rows // 20)
        firsts = np.linspace(0, self.rows - length, 20).astype(int).tolist()
        truth, found = zip(
            *((self.classes(f, f + length), labels[f : f + length]) for f in firsts), strict=True
        )
        return adjusted_rand_score(np.concatenate(truth), np.concatenate(found))


@dataclass(frozen=True)
class RealData(Data):
    """Real rows, or rows drawn in their shape. They are scored by NMI."""

    truth: np.ndarray

    def score(self, result: Path) -> float:
        few = slice(None, None, 1 + self.rows // 200_000)
        labels = zarr.open_array(result / "labels", mode="r")[:][few]
        if (labels < 0).any():
            labels = without_noise(reduced(zarr.open_array(self.path, mode="r")[few]), labels)
        return nmi(self.truth[few], labels)


@contextmanager
def scratch() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="bigfkc-benchmark-") as folder:
        yield Path(folder)


@contextmanager
def generated(shape: str, rows: int, features: int, clusters: int) -> Iterator[Data]:
    """Separate Gaussian "blobs" or concentric "rings", in Zarr's default zstd chunks of 8 MiB at most."""
    centres = 4 * np.random.default_rng(0).standard_normal((clusters, features), dtype="float32")
    step = min(2**19, 2 ** int(np.log2(2**21 / features)))
    with scratch() as folder:
        if shutil.disk_usage(folder).free < 1.1 * 4 * rows * (features + min(clusters, 10) + 1):
            sys.exit(f"{folder} has too little room for {rows:,} rows. Point TMPDIR at a larger disk.")
        data = Data(folder / "x.zarr", rows, features, clusters)
        array = zarr.create_array(data.path, shape=(rows, features), chunks=(step, features), dtype="float32")

        def write(first: int) -> None:
            rng, classes = np.random.default_rng(first), data.classes(first, min(first + step, rows))
            values = rng.standard_normal((len(classes), features), dtype="float32")
            if shape == "blobs":
                values += centres[classes]
            else:
                angle, radius = (
                    2 * np.pi * rng.random(len(classes), "float32"),
                    (1 + classes).astype("float32"),
                )
                values /= 10
                values[:, :2] += np.c_[radius * np.cos(angle), radius * np.sin(angle)]
            array[first : first + step] = values

        with ThreadPoolExecutor(os.cpu_count()) as pool:
            list(pool.map(write, range(0, rows, step)))
        os.sync()  # or the disk's work would be charged to the first run
        yield data


@dataclass(frozen=True)
class Run:
    seconds: float
    peak_mib: float
    stdout: str
    cpu_seconds: float

    @property
    def report(self) -> dict:
        return json.loads(self.stdout)


def measured(*command: object, cap_mib: float = 16_000, timeout: float = 1800) -> Run:
    """Run a command to its end, sampling its resident size. It is killed at the cap or the timeout."""
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as err:
        peak, began, cpu_before = 0.0, time.perf_counter(), sum(os.times()[2:4])  # of ended children
        process = psutil.Popen(list(map(str, command)), stdout=out, stderr=err, env=ENVIRONMENT)
        while process.poll() is None:
            with suppress(psutil.Error):
                peak = max(peak, process.memory_info().rss / MIB)
            if peak > cap_mib or time.perf_counter() - began > timeout:
                process.kill()
            time.sleep(0.02)
        seconds = time.perf_counter() - began
        for file in (out, err):
            file.seek(0)
        if process.returncode and seconds > timeout:
            raise subprocess.TimeoutExpired(str(command), timeout)
        if process.returncode:
            raise subprocess.SubprocessError(
                f"{command} ended with {process.returncode}: {err.read()[-1000:]}"
            )
        return Run(seconds, peak, out.read(), sum(os.times()[2:4]) - cpu_before)


def scored(data: Data, *command: object, repeats: int = 1, **limits: float) -> tuple[Run, float]:
    """The fastest run of a command, in which "OUT" stands for a fresh output, and its score."""
    runs = []
    for _ in range(repeats):
        with scratch() as folder:
            runs.append(measured(*(folder / "out" if word == "OUT" else word for word in command), **limits))
            score = data.score(folder / "out")
    return min(runs, key=lambda run: run.seconds), score


def ours(data: Data, *options: object, told: bool = True) -> list[object]:
    return [
        *BIGFKC,
        "cluster",
        data.path,
        "OUT",
        *(["-k", data.clusters] if told else []),
        "--json",
        *options,
    ]


def table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    return "".join(f"| {' | '.join(map(str, row))} |\n" for row in [header, ["---"] * len(header), *rows])


def publish(name: str, text: str, page: str = "performance.md") -> None:
    """Print the text, and put it between <!-- name --> and <!-- /name --> on a page of the docs."""
    print(text, flush=True)
    (DOCS / page).write_text(_between_marks(name).sub(lambda _: text, (DOCS / page).read_text()))


def _between_marks(name: str) -> re.Pattern[str]:
    return re.compile(rf"(?<=<!-- {name} -->\n).*?(?=<!-- /{name} -->)", re.S)
