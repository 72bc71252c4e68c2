"""Drawing a balanced, varied set of a result's rows, in two passes over its arrays."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from bigfkc.delivery.export import Subset, write_file
from bigfkc.engine.scan import make_keyed_rng
from bigfkc.errors import InputError
from bigfkc.jobs.result import Result, open_result
from bigfkc.numerics.bottom_k import BottomK, allocate_quotas
from bigfkc.options import ExportOptions, Path, SampleOptions, accepts_options
from bigfkc.runtime.executor import log
from bigfkc.storage.results.reader import ResultReader
from bigfkc.values import Array

_DRAWN_ROW_BYTES = 200  # as a candidate, in two or three copies, and while they are sorted
_CENTRAL_JITTER = 0.1  # a leaf's central row is a draw among those whose outlier score is this near the least


@accepts_options(SampleOptions)
def sample(
    result: Path | Result,
    file: Path,
    n: int | None = None,
    *,
    level: int | None = None,
    seed: int | None = None,
    layers: str | Sequence[str] | None = None,
    keep: str | Sequence[str] | None = None,
    input: Any = None,
    memory: int | str | None = None,
) -> dict[str, Any]:
    """Write some rows of every cluster to a file like an export's, for labelling or training.

    Parameters
    ----------
    result : Result or path-like
        A complete result.
    file : str or path-like
        Its name ends in .parquet, .csv or .csv.gz.
    n : int
        How many rows, shared equally among the clusters as far as their sizes allow.

    Returns
    -------
    dict
        The `status`, the `file` and the number of `rows`.

    Raises
    ------
    InputError
        If an option must be changed, or `keep` needs an input that has gone or changed.

    Examples
    --------
    >>> import bigfkc
    >>> from sklearn.datasets import make_blobs
    >>> X, _ = make_blobs(600, centers=3, cluster_std=0.3, random_state=0)
    >>> result = bigfkc.cluster(X, "clusters.zarr")
    >>> bigfkc.sample(result, "to_label.csv", 30)["rows"]
    30
    """
    options = SampleOptions.parse(SampleOptions.pick_given(locals()))
    result = open_result(result)
    shared = {name: getattr(options, name) for name in ("level", "layers", "keep", "input", "memory")}
    n_rows = min(options.n, sum(result.report["cluster_sizes"]))
    if not n_rows:
        raise InputError(f"No row of {result.path} is in a cluster, so there is none to draw.")
    subset = Subset(n_rows, _DRAWN_ROW_BYTES * n_rows, partial(_draw_rows, result, options))
    written = write_file(result, file, ExportOptions.parse(shared), subset)
    if n_rows < options.n:
        log.warning(f"Only {n_rows:,} rows of {result.path} are in a cluster, and the sample has them all.")
    return written


def _draw_rows(result: Result, options: SampleOptions) -> Array:
    """Return the sample's row numbers, ascending: a central row of each leaf, and others at random."""
    leaf_layer = "leaf" if "leaves" in result.arrays else "label"  # without a tree, a cluster is one leaf
    quotas = _allot_quotas(result, leaf_layer, options)

    # Each leaf has two groups: one for rows drawn at random, and one for its central row.
    blocks = (
        (np.r_[leaves, len(quotas) + leaves], np.r_[draws, centralities], np.tile(numbers, 2))
        for numbers, leaves, draws, centralities in _read_candidates(result, leaf_layer, options.seed)
    )
    drawn = BottomK.from_blocks(np.r_[quotas, np.minimum(quotas, 1)], blocks)
    is_random = drawn.groups < len(quotas)
    central_rows = drawn.rows[~is_random]
    random_rows = drawn.rows[is_random]
    leaves = drawn.groups[is_random]

    # Each leaf's central row takes the place of its last random one, unless it is among those already.
    leaves_with_central_row = leaves[np.isin(random_rows, central_rows)]
    is_last = drawn.ranks[is_random] == quotas[leaves] - 1
    is_displaced = is_last & ~np.isin(leaves, leaves_with_central_row)
    return np.union1d(central_rows, random_rows[~is_displaced])


def _allot_quotas(result: Result, leaf_layer: str, options: SampleOptions) -> Array:
    """Share the sample equally among the clusters, and each cluster's share among its leaves."""
    sizes, clusters = _count_leaves(result, leaf_layer)
    if options.level:
        clusters = result.cut(options.level).leaf_labels[: len(sizes)]
    quotas = np.zeros(len(sizes), np.int64)
    leaves_by_cluster = np.split(np.argsort(clusters, kind="stable"), np.cumsum(np.bincount(clusters))[:-1])
    shares = allocate_quotas(np.bincount(clusters, sizes).astype(np.int64), options.n)
    for leaves, share in zip(leaves_by_cluster, shares, strict=True):
        quotas[leaves] = _spread_over_leaves(sizes[leaves], share)
    return quotas


def _count_leaves(result: Result, leaf_layer: str) -> tuple[Array, Array]:
    """Return each leaf's number of rows, and its cluster. Counting them spares loading the model."""
    reader = ResultReader.open_layers(result.store.location, list({"label", leaf_layer}))
    sizes = np.zeros(0, np.int64)
    clusters = np.zeros(0, np.int64)
    for box in reader.blocks:
        values = reader.read_layers(box)
        labelled = values["label"] >= 0
        leaves = values[leaf_layer][labelled]
        counts = np.bincount(leaves, minlength=len(sizes))
        sizes = np.pad(sizes, (0, len(counts) - len(sizes))) + counts
        clusters = np.pad(clusters, (0, len(counts) - len(clusters)))
        clusters[leaves] = values["label"][labelled]
    return sizes, clusters


def _spread_over_leaves(sizes: Array, share: int) -> Array:
    """Take one row from each of a cluster's largest leaves, and any more in proportion to the rows left."""
    quotas = np.zeros(len(sizes), np.int64)
    largest_first = np.argsort(-sizes, kind="stable")
    quotas[largest_first[: min(share, np.count_nonzero(sizes))]] = 1
    if more := int(share - quotas.sum()):
        left = np.cumsum(sizes - quotas).tolist()  # as Python's integers, whose products cannot overflow
        quotas += np.diff([rows * more // left[-1] for rows in left], prepend=0)
    return quotas


def _read_candidates(
    result: Result, leaf_layer: str, seed: int
) -> Iterator[tuple[Array, Array, Array, Array]]:
    """Yield the numbers and leaves of each block's labelled rows, with a random key and a central one."""
    layers = [leaf_layer, "outlier_score"] if "outlier_scores" in result.arrays else [leaf_layer]
    reader = ResultReader.open_layers(result.store.location, layers)
    for index, box in enumerate(reader.blocks):
        values = reader.read_layers(box)
        labelled = values[leaf_layer] >= 0
        numbers = box.row_numbers(reader.blocks.grid)[labelled]
        scores = values.get("outlier_score", np.zeros(box.size))[labelled]
        jitter, draws = make_keyed_rng(seed, "sample", index).random((2, len(numbers)))
        yield numbers, values[leaf_layer][labelled], draws, scores + _CENTRAL_JITTER * jitter
