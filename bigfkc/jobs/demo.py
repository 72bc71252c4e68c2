"""A first run that needs no data: two rings and two blobs, more of them than the memory budget holds."""

import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from bigfkc.errors import explained_faults
from bigfkc.jobs.cluster import cluster
from bigfkc.metrics.comparisons import adjusted_rand_index
from bigfkc.runtime.executor import Progress
from bigfkc.storage.places.location import locate
from bigfkc.storage.staging import write_rows
from bigfkc.values import Array

BUDGET = 640 * 2**20
N_FEATURES, N_CLUSTERS = 16, 4
_STEP = 2**16
_CENTRES, _RADII = np.array([[0, 0], [0, 0], [3.5, 1.2], [3.5, -1.2]]), np.array([1, 2, 0, 0])


def demo(rows: int, output: str | None, progress: Progress) -> dict[str, Any]:
    """The run's report, with its score against the generated classes. The data is deleted afterwards."""

    def make(first: int, stop: int) -> Array:
        rng, classes = np.random.default_rng(first), np.arange(first, stop) % N_CLUSTERS
        angle, noise = rng.uniform(0, 2 * np.pi, len(classes)), rng.standard_normal((len(classes), 2))
        points = (rng.random((len(classes), N_FEATURES), np.float32) - 0.5) / 20
        points[:, :2] = (
            _CENTRES[classes] + _RADII[classes, None] * np.c_[np.cos(angle), np.sin(angle)] + noise / 12
        )
        progress.advance(1)
        return points

    with explained_faults(), tempfile.TemporaryDirectory(prefix="bigfkc-demo-data-") as folder:
        output = output or str(Path(tempfile.mkdtemp(prefix="bigfkc-demo-")) / "result.zarr")
        progress.begin("generating", -(-rows // _STEP))
        write_rows(locate(folder), (rows, N_FEATURES), _STEP, make)
        result = cluster(folder, output, memory=BUDGET, progress=progress)
    n_found = result.report["n_clusters"]
    shared = np.zeros(N_CLUSTERS * n_found, np.int64)
    for first in range(0, rows, 2**20):
        labels = result.labels[first : first + 2**20]
        classes = np.arange(first, first + len(labels)) % N_CLUSTERS
        shared += np.bincount(classes * n_found + labels, minlength=len(shared))
    return result.report | {
        "adjusted_rand_index": adjusted_rand_index(shared.reshape(N_CLUSTERS, -1)),
        "data_bytes": 4 * rows * N_FEATURES,
        "memory_budget_bytes": BUDGET,
    }
