"""Many clusters of rows in the shape of text embeddings, beside SuperKMeans.

python -m benchmarks.many_clusters TABLE ROWS K MEMORY DATA
"""

import resource
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import zarr

from benchmarks.common import Data, measured, ours, publish, scratch, table
from benchmarks.peers import THREADS
from benchmarks.realistic import in_their_shape, labelled
from benchmarks.speed import SUPER_KMEANS, command_of

MOST_FOR_THE_PEER = 50_000  # clusters: it holds 25 rows for each, several times over


def tightness(data: Data, result: Path) -> tuple[float, np.ndarray]:
    """A row's mean squared distance from its cluster's mean, and the clusters' sizes."""
    x, labels = zarr.open_array(data.path, mode="r"), zarr.open_array(result / "labels", mode="r")[:]
    sums, squares = np.zeros((data.clusters, data.features)), 0.0
    for first in range(0, data.rows, step := x.chunks[0]):
        rows = x[first : first + step].astype(np.float64)
        np.add.at(sums, labels[first : first + step], rows)
        squares += np.vdot(rows, rows)
    sizes = np.bincount(labels, minlength=data.clusters)
    return (squares - ((sums**2).sum(axis=1) / np.maximum(sizes, 1)).sum()) / data.rows, sizes


def cpu_seconds() -> float:
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def main(name: str, rows: str, k: str, memory: str, folder: str) -> None:
    x, y = labelled(Path(folder), "clinc150")
    lines = []
    with in_their_shape(x / np.linalg.norm(x, axis=1, keepdims=True), y, 1, int(rows)) as drawn:
        data = replace(drawn, clusters=int(k))
        commands = {"bigfkc": ours(data, "--workers", THREADS, "--memory", memory)}
        if data.clusters <= MOST_FOR_THE_PEER:
            commands[SUPER_KMEANS] = command_of(SUPER_KMEANS, data)
        for who, command in commands.items():
            with scratch() as out:
                before = cpu_seconds()
                run = measured(*(out / "out" if word == "OUT" else word for word in command))
                cpu, (error, sizes) = cpu_seconds() - before, tightness(data, out / "out")
            figures = (f"{figure:,.0f}" for figure in (run.seconds, cpu, run.peak_mib))
            lines.append([who, *figures, f"{error:.3f}", (sizes == 0).sum()])
    title = f"{data.rows:,} rows, k = {data.clusters:,}, `--memory {memory}`"
    header = [title, "Seconds", "CPU seconds", "Peak MiB", "Squared error", "Empty clusters"]
    publish(name, table(header, lines), "many-clusters.md")


if __name__ == "__main__":
    main(*sys.argv[1:])
