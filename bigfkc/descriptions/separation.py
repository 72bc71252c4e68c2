"""How well a number sets a cluster apart: Kuiper's statistic between its rows and all the others.

It is the largest gap, over all ranges of values, between the share of the cluster and the share of the other
rows that lie in the range. So it runs from 0 to 1 in any units, a wild value counts as one row, and a cluster
in the middle of a scale scores as well as one at its end.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
from scipy.sparse import csc_array

from bigfkc.values import Array

_TILE_ENTRIES = 2**18


def separations(
    values: Any, clusters: Array, weights: Array, n_clusters: int
) -> Iterator[tuple[int, Array, Array, Array]]:
    """For each tile of columns, its first column and three arrays of shape (n_clusters, n_columns).

    They are how far each cluster lies above the others and below them, which add up to the statistic, and
    the gap between the means in standard deviations. `values` is dense or sparse; NaN counts for nothing.
    """
    sparse = not isinstance(values, np.ndarray)
    values = values.tocsc() if sparse else values
    entries = np.diff(values.indptr) if sparse else np.full(values.shape[1], len(values))
    tiles = np.cumsum(entries + n_clusters) // _TILE_ENTRIES
    edges = [*np.unique(tiles, return_index=True)[1].tolist(), len(tiles)]
    for first, stop in zip(edges, edges[1:], strict=False):  # noqa: RUF007
        yield first, *_tile(csc_array(values[:, first:stop], dtype=np.float64), clusters, weights, n_clusters)


def _tile(tile: Any, clusters: Array, weights: Array, k: int) -> tuple[Array, Array, Array]:
    width = tile.shape[1]
    cells = np.repeat(np.arange(width) * k, np.diff(tile.indptr)) + clusters[tile.indices]
    mass = weights[tile.indices]
    # A cluster's zeros in a column become one entry, so every (column, cluster) cell has at least that.
    zeros = np.tile(np.bincount(clusters, weights, k), width) - np.bincount(cells, mass, width * k)
    finite = np.isfinite(tile.data)
    cells = np.r_[cells[finite], np.arange(width * k)]
    x, mass = np.r_[tile.data[finite], np.zeros(width * k)], np.r_[mass[finite], zeros * (zeros > 1e-3)]
    own = np.bincount(cells, mass).reshape(width, k)
    total = np.maximum(own.sum(axis=1, keepdims=True), 1e-300)
    others = 1 - own / total
    valid = (own > 0) & (others > 1e-12)
    stretch = np.divide(1, others, out=np.zeros_like(own), where=valid)  # from all rows to the other rows

    order = np.argsort(x)
    order = order[_stable_order(cells[order] // k)]
    cells, x, mass = cells[order], x[order], mass[order]
    columns = cells // k
    new_value = np.r_[True, (x[1:] != x[:-1]) | (columns[1:] != columns[:-1])]
    share, tie = mass / total[columns, 0], np.cumsum(new_value) - 1
    below, up_to = (s[tie] for s in _running(np.bincount(tie, share), columns[new_value]))

    x /= np.maximum(np.maximum.reduceat(np.abs(x), np.searchsorted(columns, np.arange(width))), 1e-300)[
        columns
    ]
    x -= np.bincount(columns, share * x)[columns]
    deviation = np.sqrt(np.bincount(columns, share * x * x))[:, None]
    means = np.bincount(cells, mass * x).reshape(width, k) / np.maximum(own, 1e-300)

    order = _stable_order(cells)
    cells, below, up_to = cells[order], below[order], up_to[order]
    own_below, own_up_to = _running(mass[order] / np.maximum(own, 1e-300).ravel()[cells], cells)
    starts = np.searchsorted(cells, np.arange(width * k))
    above, under = (
        np.maximum.reduceat(gap, starts).clip(0).reshape(width, k)
        for gap in (below - own_below, own_up_to - up_to)
    )
    return (above * stretch).T, (under * stretch).T, (means * stretch / np.maximum(deviation, 1e-300)).T


def _stable_order(numbers: Array) -> Array:
    """NumPy sorts integers of 16 bits or fewer by radix, which is several times quicker."""
    return np.argsort(numbers.astype(np.min_scalar_type(numbers.max())), kind="stable")


def _running(shares: Array, groups: Array) -> tuple[Array, Array]:
    """The sums, within each of the ascending groups, before each entry and with it."""
    before = np.cumsum(shares) - shares
    starts = np.r_[True, groups[1:] != groups[:-1]]
    before -= before[starts][np.cumsum(starts) - 1]
    return before, before + shares
