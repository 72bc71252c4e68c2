"""Points in numbered groups.

MERGED numerics.components: Connected components of a graph given by its edges.

MERGED numerics.merging: Agglomeration of weighted groups of points into fewer.
"""

from typing import Any

import numpy as np

from bigfkc.numerics.lanes import in_place
from bigfkc.values import Array


def without_gaps(numbers: Array) -> Array:
    """The same groups in the same order, numbered from 0 with none empty."""
    return (np.cumsum(np.bincount(numbers) > 0) - 1)[numbers]


def indicator(group_of: Array, values: Array | None = None, n_groups: int | None = None) -> Any:
    """A sparse float32 matrix (n_points, n_groups) with each point's value, or 1, in its group's column."""
    from scipy import sparse

    entries = np.ones(len(group_of), np.float32) if values is None else values.astype(np.float32)
    shape = len(group_of), n_groups or int(group_of.max(initial=-1)) + 1
    return sparse.csr_array(
        (entries, group_of.astype(np.int32), np.arange(shape[0] + 1, dtype=np.int32)), shape
    )


def group_means(points: Array, weights: Array, group_of: Array) -> Array:
    """The weighted mean of each group, in float32."""
    shares = weights / np.bincount(group_of, weights)[group_of]
    sums = np.zeros((group_of.max() + 1, points.shape[1]))
    _add(np.ascontiguousarray(points, np.float32), shares, group_of.astype(np.int32), sums)
    return sums.astype(np.float32)


@in_place
def _add(points: Array, shares: Array, group_of: Array, sums: Array) -> None:
    for i in range(len(points)):
        for j in range(points.shape[1]):
            sums[np.uintp(group_of[i]), j] += shares[i] * points[i, j]


def components(edges: Array, n_nodes: int) -> Array:
    """The number of each node's component, counting from 0. `edges` has shape (n_edges, 2)."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    graph = coo_array((np.ones(len(edges), bool), tuple(edges.T)), shape=(n_nodes, n_nodes))
    return connected_components(graph, directed=False)[1]


def merged(gaps: Array, weights: Array, n_groups: int, votes: Array | None = None) -> Array:
    """The new number of each group, after merging pairs until `n_groups` are left.

    The pair with the most votes goes first, and among those the one with the least squared gap times
    w w' / (w + w'): so a speck joins its neighbour long before two heavy groups meet.
    """
    gaps, weights = gaps.astype(np.float64), weights / weights.sum()
    votes = np.zeros(gaps.shape) if votes is None else votes.astype(np.float64)
    np.fill_diagonal(votes, -np.inf)
    number = np.arange(len(gaps))
    for _ in range(len(gaps) - n_groups):
        rows, columns = np.nonzero(votes == votes.max())
        best = np.argmin(gaps[rows, columns] / (1 / weights[rows] + 1 / weights[columns]))
        kept, gone = rows[best], columns[best]
        gaps[kept] = gaps[:, kept] = np.minimum(gaps[kept], gaps[gone])
        votes[kept] = votes[:, kept] = votes[kept] + votes[gone]
        votes[gone] = votes[:, gone] = -np.inf
        weights[kept] += weights[gone]
        number[number == gone] = kept
    return np.unique(number, return_inverse=True)[1]
