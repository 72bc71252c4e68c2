"""A first run that needs no data: two rings and two blobs, more of them than the memory budget holds."""

import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from bigfkc.errors import translate_os_errors
from bigfkc.jobs.cluster import cluster
from bigfkc.metrics.comparisons import adjusted_rand_index
from bigfkc.runtime.executor import Progress
from bigfkc.storage.places.location import locate
from bigfkc.storage.staging import write_rows
from bigfkc.values import Array

_BUDGET = 640 * 2**20
_N_FEATURES = 16
_N_CLUSTERS = 4
_CHUNK_ROWS = 2**16
_SCORED_ROWS = 2**20  # at a time
_CENTRES = np.array([[0, 0], [0, 0], [3.5, 1.2], [3.5, -1.2]])
_RADII = np.array([1, 2, 0, 0])


def demo(rows: int, output: str | None, progress: Progress) -> dict[str, Any]:
    """Return the run's report, with its score against the generated classes. The data is then deleted."""

    def make(first: int, stop: int) -> Array:
        rng = np.random.default_rng(first)
        classes = np.arange(first, stop) % _N_CLUSTERS
        angle = rng.uniform(0, 2 * np.pi, len(classes))
        noise = rng.standard_normal((len(classes), 2))
        points = (rng.random((len(classes), _N_FEATURES), np.float32) - 0.5) / 20
        on_circle = _RADII[classes, None] * np.c_[np.cos(angle), np.sin(angle)]
        points[:, :2] = _CENTRES[classes] + on_circle + noise / 12
        progress.advance(1)
        return points

    with translate_os_errors(), tempfile.TemporaryDirectory(prefix="bigfkc-demo-data-") as folder:
        output = output or str(Path(tempfile.mkdtemp(prefix="bigfkc-demo-")) / "result.zarr")
        progress.begin("generating", -(-rows // _CHUNK_ROWS))
        write_rows(locate(folder), (rows, _N_FEATURES), _CHUNK_ROWS, make)
        result = cluster(folder, output, memory=_BUDGET, progress=progress)
    n_found = result.report["n_clusters"]
    contingency = np.zeros(_N_CLUSTERS * n_found, np.int64)
    for first in range(0, rows, _SCORED_ROWS):
        labels = result.labels[first : first + _SCORED_ROWS]
        classes = np.arange(first, first + len(labels)) % _N_CLUSTERS
        contingency += np.bincount(classes * n_found + labels, minlength=len(contingency))
    return result.report | {
        "adjusted_rand_index": adjusted_rand_index(contingency.reshape(_N_CLUSTERS, -1)),
        "data_bytes": 4 * rows * _N_FEATURES,
        "memory_budget_bytes": _BUDGET,
    }
