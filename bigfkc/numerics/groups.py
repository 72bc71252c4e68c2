"""Points in numbered groups: their means, connected components, and the merging of groups into fewer."""

from typing import Any

import numpy as np

from bigfkc.numerics.lanes import in_place
from bigfkc.values import Array


def renumber_groups(labels: Array) -> Array:
    """Renumber the groups from 0, in the same order, so that none is empty."""
    return (np.cumsum(np.bincount(labels) > 0) - 1)[labels]


def indicator_matrix(labels: Array, values: Array | None = None, n_groups: int | None = None) -> Any:
    """Return a float32 CSR array (n_points, n_groups) with each point's value or 1 in its group's column."""
    from scipy import sparse

    entries = np.ones(len(labels), np.float32) if values is None else values.astype(np.float32)
    shape = len(labels), n_groups or int(labels.max(initial=-1)) + 1
    row_starts = np.arange(len(labels) + 1, dtype=np.int32)
    return sparse.csr_array((entries, labels.astype(np.int32), row_starts), shape)


def group_means(points: Array, weights: Array, labels: Array) -> Array:
    """Return the weighted mean of each group, in float32."""
    shares = weights / np.bincount(labels, weights)[labels]
    sums = np.zeros((labels.max() + 1, points.shape[1]))
    _accumulate_means(np.ascontiguousarray(points, np.float32), shares, labels.astype(np.int32), sums)
    return sums.astype(np.float32)


@in_place
def _accumulate_means(points: Array, shares: Array, labels: Array, sums: Array) -> None:
    for i in range(len(points)):
        for j in range(points.shape[1]):
            sums[np.uintp(labels[i]), j] += shares[i] * points[i, j]


def label_components(edges: Array, n_nodes: int) -> Array:
    """Return the number of each node's connected component, from 0. `edges` has shape (n_edges, 2)."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    graph = coo_array((np.ones(len(edges), bool), tuple(edges.T)), shape=(n_nodes, n_nodes))
    return connected_components(graph, directed=False)[1]


def merge_groups(sq_gaps: Array, weights: Array, n_groups: int, votes: Array | None = None) -> Array:
    """Merge pairs of groups until `n_groups` are left, and return the new number of each group.

    `sq_gaps` and `votes` have an entry for each pair. The pair with the most votes goes first. Among those,
    it is the one with the smallest squared gap times w w' / (w + w'), where w and w' are the two weights.
    A tiny group therefore joins its neighbour long before two heavy groups meet.
    """
    sq_gaps = sq_gaps.astype(np.float64)
    weights = weights / weights.sum()
    votes = np.zeros(sq_gaps.shape) if votes is None else votes.astype(np.float64)
    np.fill_diagonal(votes, -np.inf)
    labels = np.arange(len(sq_gaps))
    for _ in range(len(sq_gaps) - n_groups):
        rows, columns = np.nonzero(votes == votes.max())
        best = np.argmin(sq_gaps[rows, columns] / (1 / weights[rows] + 1 / weights[columns]))
        kept, absorbed = rows[best], columns[best]
        sq_gaps[kept] = sq_gaps[:, kept] = np.minimum(sq_gaps[kept], sq_gaps[absorbed])
        votes[kept] = votes[:, kept] = votes[kept] + votes[absorbed]
        votes[absorbed] = votes[:, absorbed] = -np.inf
        weights[kept] += weights[absorbed]
        labels[labels == absorbed] = kept
    return np.unique(labels, return_inverse=True)[1]
