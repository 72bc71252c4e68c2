"""Drawing a balanced, varied set of a result's rows, in two passes over its arrays."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from bigfkc.delivery.export import Subset, write_file
from bigfkc.engine.sampling import uniform_draws
from bigfkc.errors import InputError
from bigfkc.jobs.result import Result, open_result
from bigfkc.numerics.bottom_k import BottomK, allocate_quotas, rank_within_groups
from bigfkc.numerics.hashing import hash_rows
from bigfkc.options import ExportOptions, Path, SampleOptions, accepts_options
from bigfkc.runtime.executor import log
from bigfkc.storage.blocks import Box
from bigfkc.storage.results.reader import ResultReader
from bigfkc.values import Array

_DRAWN_ROW_BYTES = 300  # as a candidate, in two or three copies, and while they are sorted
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
    using: str | Sequence[str] | None = None,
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
    shared = {
        name: getattr(options, name) for name in ("level", "layers", "keep", "using", "input", "memory")
    }
    max_rows = min(options.n, sum(result.report["cluster_sizes"]))
    if not max_rows:
        raise InputError(f"No row of {result.path} is in a cluster, so there is none to draw.")
    subset = Subset(_DRAWN_ROW_BYTES * max_rows, partial(_draw_rows, result, options))
    written = write_file(result, file, ExportOptions.parse(shared), subset)
    if written["rows"] < options.n:
        log.warning(
            f"Only {written['rows']:,} rows of {result.path} can be drawn, and the sample has them all."
        )
    return written


def _draw_rows(result: Result, options: SampleOptions) -> Array:
    """Return the sample's row numbers, ascending.

    A cluster takes a central row from each of its largest leaves, then distinct rows at random, and copies of
    those only if it has no others. Each of the three kinds is drawn in groups of its own.
    """
    reader = ResultReader.open(result.store.location)
    sizes, cluster_by_leaf = _count_leaves(reader)
    if options.level:
        cluster_by_leaf = result.cut(options.level).leaf_labels[: len(sizes)]
    shares = allocate_quotas(np.bincount(cluster_by_leaf, sizes).astype(np.int64), options.n)
    largest_first = np.lexsort((-sizes, cluster_by_leaf))
    has_central_row = np.empty(len(sizes), np.int64)
    has_central_row[largest_first] = (
        rank_within_groups(cluster_by_leaf[largest_first]) < shares[cluster_by_leaf[largest_first]]
    )

    def iter_entries() -> Iterator[tuple[Array, Array, Array]]:
        for box in reader.blocks:
            leaves, numbers, scores, draws = _read_candidates(reader, box, options.seed)
            clusters = cluster_by_leaf[leaves]
            yield leaves, scores + _CENTRAL_JITTER * draws, numbers
            yield len(sizes) + clusters, draws, numbers
            yield len(sizes) + len(shares) + clusters, uniform_draws(numbers, options.seed), numbers

    drawn = BottomK.from_blocks(np.r_[has_central_row, shares, shares], iter_entries(), distinct=True)
    # The entries are in order of preference. A row and its copies may be of several kinds, and count once.
    _, entries = np.unique(drawn.rows, return_index=True)
    cluster_by_group = np.r_[cluster_by_leaf, np.tile(np.arange(len(shares)), 2)]
    chosen = BottomK.from_rows(shares, cluster_by_group[drawn.groups[entries]], entries, drawn.rows[entries])
    return np.sort(chosen.rows)


def _count_leaves(reader: ResultReader) -> tuple[Array, Array]:
    """Return each leaf's number of rows, and its cluster. Counting them spares loading the model."""
    sizes = np.zeros(0, np.int64)
    clusters = np.zeros(0, np.int64)
    for box in reader.blocks:
        labels, leaves, _ = _read_leaves(reader, box)
        counts = np.bincount(leaves, minlength=len(sizes))
        sizes = np.pad(sizes, (0, len(counts) - len(sizes))) + counts
        clusters = np.pad(clusters, (0, len(counts) - len(clusters)))
        clusters[leaves] = labels
    return sizes, clusters


def _read_leaves(reader: ResultReader, box: Box) -> tuple[Array, Array, Array]:
    """Return the labels and the leaves of the rows that may be drawn, and flag those. Duplicates may not."""
    labels = reader.read_array("labels", box)
    is_eligible = labels >= 0
    if "duplicate_of" in reader.row_arrays:
        is_eligible &= reader.read_array("duplicate_of", box) < 0
    leaves = (
        reader.read_array("leaves", box) if "leaves" in reader.row_arrays else labels
    )  # or one to a cluster
    return labels[is_eligible], leaves[is_eligible], is_eligible


def _read_candidates(reader: ResultReader, box: Box, seed: int) -> tuple[Array, Array, Array, Array]:
    """Return the leaves, numbers, outlier scores and random draws of the rows that may be drawn.

    Equal rows have equal answers, so a draw that is a hash of those is the same for all copies of a row.
    """
    _, leaves, is_eligible = _read_leaves(reader, box)
    numbers = box.row_numbers(reader.blocks.grid)[is_eligible]
    if "outlier_scores" not in reader.row_arrays:
        return leaves, numbers, np.zeros(len(numbers)), uniform_draws(numbers, seed)
    scores = reader.read_array("outlier_scores", box)[is_eligible]
    return leaves, numbers, scores, hash_rows(np.c_[leaves, scores], seed) / 2.0**64
