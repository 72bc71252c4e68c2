"""Points in numbered groups."""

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
