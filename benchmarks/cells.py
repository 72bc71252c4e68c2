"""Time and peak memory on raw counts in batches: `python -m benchmarks.cells CELLS [GENES [BATCHES]]`."""

import sys
import warnings
from pathlib import Path

import anndata
import numpy as np
import pandas as pd
import scipy.sparse
import zarr

from benchmarks.common import BIGFKC, MIB, measured, nmi, scratch, table

TYPES, DEPTH, PART_ROWS = 12, 1500, 5000
_TICKETS = 2**20  # of the urn that a cell's molecules are drawn from


def write_cells(path: Path, n_cells: int, n_genes: int, n_batches: int) -> tuple[np.ndarray, np.ndarray]:
    """An AnnData store, a part at a time. Returns each cell's type and batch. Only batch 0 has type 0."""
    rng = np.random.default_rng(0)
    batches = np.arange(n_cells) * n_batches // n_cells
    types = rng.integers(batches > 0, TYPES)
    markers = np.where(rng.random((TYPES, n_genes)) < 0.03, 6.0, 1.0) * rng.lognormal(0, 1.5, n_genes)
    effects = rng.lognormal(0, 0.4, (n_batches, n_genes))
    obs = pd.DataFrame({"batch": pd.Categorical(batches.astype(str))}, np.arange(n_cells).astype(str))
    var = pd.DataFrame(index=[f"gene{i}" for i in range(n_genes)])
    with warnings.catch_warnings(action="ignore"):  # of the Zarr format that later versions will write
        anndata.AnnData(obs=obs, var=var).write_zarr(path)
    x = zarr.open_group(path, use_consolidated=False).create_group("X")
    x.attrs.update({"encoding-type": "csr_matrix", "encoding-version": "0.1.0", "shape": [n_cells, n_genes]})
    data, indices, indptr = (
        x.create_array(name, shape=(length,), chunks=(2**19,), dtype=dtype)
        for name, length, dtype in (("data", 0, "f4"), ("indices", 0, "i4"), ("indptr", 1, "i8"))
    )
    for batch, effect in enumerate(effects):
        shares = np.cumsum(markers * effect, axis=1)
        urns = np.array([np.searchsorted(own / own[-1], np.arange(_TICKETS) / _TICKETS) for own in shares])
        own = types[batches == batch]
        for part in np.split(own, range(PART_ROWS, len(own), PART_ROWS)):
            cell = np.repeat(np.arange(len(part)), rng.lognormal(np.log(DEPTH), 0.4, len(part)).astype(int))
            gene = urns[part[cell], rng.integers(_TICKETS, size=len(cell))]
            counts = scipy.sparse.csr_array((np.ones(len(cell), "f4"), (cell, gene)), (len(part), n_genes))
            indptr.append(counts.indptr[1:].astype("i8") + data.shape[0])
            data.append(counts.data)
            indices.append(counts.indices.astype("i4"))
    zarr.consolidate_metadata(path)
    return types, batches


def main(n_cells: int, n_genes: int = 20_000, n_batches: int = 10) -> None:
    with scratch() as folder:
        cells, result = folder / "cells.zarr", folder / "result"
        types, batches = write_cells(cells, n_cells, n_genes, n_batches)
        command = "cluster", cells, result, "--batch", "batch", "--memory", "2GiB", "--json"
        done = measured(*BIGFKC, *command, cap_mib=4096, timeout=7200)
        labels, stored = zarr.open_array(result / "labels")[:], zarr.open_array(cells / "X/data").shape[0]
    peak = max(done.peak_mib, done.report["peak_memory_bytes"] / MIB)
    row = {
        "Cells": f"{n_cells:,}",
        "Genes": f"{n_genes:,}",
        "Batches": n_batches,
        "Genes seen in a cell": round(stored / n_cells),
        "Seconds": round(done.seconds, 1),
        "CPU seconds": round(done.cpu_seconds, 1),
        "Peak MiB": round(peak),
        "Projected MiB": round(done.report["projected_memory_bytes"] / MIB),
        f"Clusters, of {TYPES} types": done.report["n_clusters"],
        "NMI with type": round(nmi(types, labels), 3),
        "NMI with batch": round(nmi(batches, labels), 3),
    }
    print(table(list(row), [list(row.values())]))


if __name__ == "__main__":
    main(*(int(float(size)) for size in sys.argv[1:]))
