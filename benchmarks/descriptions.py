"""Time and memory of `describe` on ten million rows of text, and on 100,000 cells by 30,000 genes."""

import argparse
import resource
from pathlib import Path

import anndata
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import scipy.sparse as sp

from benchmarks.common import BIGFKC, measured, scratch, table

CLUSTERS, FEATURES, WORDS, GENES, CELL_GENES = 20, 8, 12, 30_000, 1500
HEADER = ["Data", "Using", "Seconds", "CPU seconds", "Peak MiB", "Clusters named by their planted trait"]


def embedded(rng: np.random.Generator, classes: np.ndarray) -> np.ndarray:
    centres = 10 * np.random.default_rng(0).standard_normal((CLUSTERS, FEATURES))
    return (centres[classes] + rng.standard_normal((len(classes), FEATURES))).astype("float32")


def write_tickets(path: Path, rows: int) -> None:
    """Words by Zipf's law, one that tells the topic in half of the rows, and one that no other row has."""
    vocabulary = pa.array([f"word{i}" for i in range(200_000)] + [f"planted{c}" for c in range(CLUSTERS)])
    schema = pa.schema({"embedding": pa.list_(pa.float32(), FEATURES), "text": pa.string()})
    with pq.ParquetWriter(path, schema) as writer:
        for first in range(0, rows, 100_000):
            rng, n = np.random.default_rng(first), min(100_000, rows - first)
            classes, words = rng.integers(CLUSTERS, size=n), rng.zipf(1.2, (n, WORDS - 1)) % 200_000
            words[::2, 0] = 200_000 + classes[::2]
            ids = pa.array(first + np.arange(n)).cast(pa.string())
            text = pc.binary_join_element_wise(*(vocabulary.take(column) for column in words.T), ids, " ")
            vectors = pa.FixedSizeListArray.from_arrays(embedded(rng, classes).ravel(), FEATURES)
            writer.write_table(pa.table([vectors, text], schema=schema))


def write_cells(path: Path, rows: int) -> None:
    """Each cell has one gene in every 20, and the first of them is mostly the marker of its kind."""
    rng, stride = np.random.default_rng(0), GENES // CELL_GENES
    classes = rng.integers(CLUSTERS, size=rows)
    genes = rng.integers(stride, size=(rows, CELL_GENES), dtype="int32")
    genes[:, 0] = np.where(rng.random(rows) < 0.8, classes, genes[:, 0])
    genes += np.arange(0, GENES, stride, dtype="int32")
    counts = rng.standard_exponential(genes.size, dtype="float32")
    matrix = sp.csr_matrix((counts, genes.ravel(), np.arange(rows + 1) * CELL_GENES), shape=(rows, GENES))
    names = pd.DataFrame(index=[f"planted{g}" if g < CLUSTERS else f"gene{g}" for g in range(GENES)])
    anndata.AnnData(matrix, var=names, obsm={"embedding": embedded(rng, classes)}).write_h5ad(path)


def row_of(title: str, path: Path, array: str, using: str) -> list[object]:
    result = path.with_name("result")
    measured(*BIGFKC, "cluster", path, result, "-k", CLUSTERS, "--array", array, "--kernel", "linear")
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    run = measured(*BIGFKC, "describe", result, "--using", using, "--memory", "1GiB", "--json", cap_mib=2048)
    cpu = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before
    named = sum("planted" in cluster["name"].split(",")[0] for cluster in run.report["clusters"])
    return [
        title,
        f"`{using}`",
        f"{run.seconds:.0f}",
        f"{cpu:.0f}",
        round(run.peak_mib),
        f"{named} of {CLUSTERS}",
    ]


def main(share: float) -> None:
    tickets, cells = round(10_000_000 * share), round(100_000 * share)
    with scratch() as folder:
        write_tickets(path := folder / "tickets.parquet", tickets)
        rows = [row_of(f"{tickets:,} rows of {WORDS} words, in Parquet", path, "embedding", "text")]
    with scratch() as folder:
        write_cells(path := folder / "cells.h5ad", cells)
        rows += [
            row_of(f"{cells:,} cells × {GENES:,} genes, 5% stored, in h5ad", path, "obsm/embedding", "X")
        ]
    print(table(HEADER, rows))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--share", type=float, default=1, help="of the rows, for a trial that is only printed"
    )
    main(parser.parse_args().share)
