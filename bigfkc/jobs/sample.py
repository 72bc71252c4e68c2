"""Drawing a balanced, varied set of a result's rows, in two passes over its arrays."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from bigfkc.engine.scan import keyed_rng
from bigfkc.errors import InputError
from bigfkc.jobs.export import Subset, write_file
from bigfkc.jobs.result import Result, open_result
from bigfkc.numerics.bottom_k import BottomK, equal_shares
from bigfkc.options import ExportOptions, Path, SampleOptions, takes
from bigfkc.runtime.executor import log
from bigfkc.storage.results.reader import ResultReader
from bigfkc.values import Array

_BYTES_FOR_A_ROW = 200  # that is drawn: as a candidate, in two or three copies, and while they are sorted
_CENTRAL = 0.1  # a leaf's central row is a draw among those whose outlier score is within this of the least


@takes(SampleOptions)
def sample(
    result: Path | Result,
    file: Path,
    n: int | None = None,
    *,
    level: int | None = None,
    seed: int | None = None,
    layers: str | Sequence[str] | None = None,
    keep: str | Sequence[str] | None = None,
    input: Path | None = None,
    memory: int | str | None = None,
) -> dict[str, Any]:
    """Write some rows of every cluster to a file like an export's, for labelling or training.

    Parameters
    ----------
    result
        A Result, or its path.
    file
        Its name ends in .parquet, .csv or .csv.gz.

    Returns
    -------
    The `status`, the `file` and the number of `rows`.
    """
    options, finished = SampleOptions.parse(SampleOptions.among(locals())), open_result(result)
    shared = {name: getattr(options, name) for name in ("level", "layers", "keep", "input", "memory")}
    n_rows = min(options.n, sum(finished.report["cluster_sizes"]))
    if not n_rows:
        raise InputError(f"No row of {finished.path} is in a cluster, so there is none to draw.")
    subset = Subset(n_rows, _BYTES_FOR_A_ROW * n_rows, partial(_drawn, finished, options))
    written = write_file(finished, file, ExportOptions.parse(shared), subset)
    if n_rows < options.n:
        log.warning(f"Only {n_rows:,} rows of {finished.path} are in a cluster, and the sample has them all.")
    return written


def _drawn(result: Result, options: SampleOptions) -> Array:
    """The rows' numbers, ascending. In a result without a tree, each cluster is one leaf."""
    leaf = "leaf" if "leaves" in result.arrays else "label"
    sizes, clusters = _leaves(ResultReader.open_layers(result.store.location, list({"label", leaf})), leaf)
    if options.level:
        clusters = result.cut(options.level).label_of[: len(sizes)]
    quotas = np.zeros(len(sizes), np.int64)
    members = np.split(np.argsort(clusters, kind="stable"), np.cumsum(np.bincount(clusters))[:-1])
    shares = equal_shares(np.bincount(clusters, sizes).astype(np.int64), options.n)
    for own, share in zip(members, shares, strict=True):
        quotas[own] = _spread(sizes[own], share)

    # Each leaf has two groups: one for its central row, and one for rows drawn at random.
    blocks = (
        (np.r_[leaves, len(quotas) + leaves], np.r_[draws, scores + _CENTRAL * jitter], np.tile(numbers, 2))
        for numbers, leaves, scores, (jitter, draws) in _rows(result, leaf, options.seed)
    )
    drawn = BottomK.from_blocks(np.r_[quotas, np.minimum(quotas, 1)], blocks)
    is_random = drawn.groups < len(quotas)
    first = drawn.rows[~is_random]
    numbers, leaves, ranks = drawn.rows[is_random], drawn.groups[is_random], drawn.ranks[is_random]
    # Each leaf's central row takes the place of its last other one, unless it is among those already.
    again = np.isin(numbers, first)
    displaced = (ranks == quotas[leaves] - 1) & ~np.isin(leaves, leaves[again])
    return np.union1d(first, numbers[~displaced])


def _leaves(stored: ResultReader, leaf: str) -> tuple[Array, Array]:
    """Each leaf's rows and its cluster. Counting them spares loading the model."""
    sizes, clusters = np.zeros(0, np.int64), np.zeros(0, np.int64)
    for box in stored.blocks:
        values = stored.read_layers(box)
        labelled = values["label"] >= 0
        counts = np.bincount(leaves := values[leaf][labelled], minlength=len(sizes))
        sizes, clusters = (np.pad(array, (0, len(counts) - len(array))) for array in (sizes, clusters))
        sizes += counts
        clusters[leaves] = values["label"][labelled]
    return sizes, clusters


def _spread(sizes: Array, share: int) -> Array:
    """One row from each of a cluster's largest leaves, and any more in proportion to the rows left."""
    quotas = np.zeros(len(sizes), np.int64)
    quotas[np.argsort(-sizes, kind="stable")[: min(share, np.count_nonzero(sizes))]] = 1
    if more := int(share - quotas.sum()):
        left = np.cumsum(sizes - quotas).tolist()  # as Python's integers, whose products cannot overflow
        quotas += np.diff([rows * more // left[-1] for rows in left], prepend=0)
    return quotas


def _rows(result: Result, leaf: str, seed: int) -> Iterator[tuple[Array, Array, Array, Array]]:
    """Of each block's labelled rows: their numbers, leaves and outlier scores, and two uniform draws."""
    stored = ResultReader.open_layers(
        result.store.location, [leaf, *["outlier_score"] * ("outlier_scores" in result.arrays)]
    )
    for index, box in enumerate(stored.blocks):
        values = stored.read_layers(box)
        labelled = values[leaf] >= 0
        numbers, scores = box.row_numbers(stored.blocks.grid), values.get("outlier_score", np.zeros(box.size))
        draws = keyed_rng(seed, "sample", index).random((2, np.count_nonzero(labelled)))
        yield numbers[labelled], values[leaf][labelled], scores[labelled], draws
