"""Agglomeration of weighted groups of points into fewer."""

import numpy as np

from bigfkc.values import Array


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
