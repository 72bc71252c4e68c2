"""Each row's few largest values."""

import numpy as np

from bigfkc.numerics.lanes import in_place
from bigfkc.values import Array


def largest(table: Array, count: int) -> tuple[Array, Array]:
    """The values, largest first, and their columns. Of equal values the earlier column comes first."""
    values = np.full((len(table), count), -np.inf, np.float32)
    columns = np.zeros((len(table), count), np.int32)
    _keep_largest(table, values, columns)
    return values, columns


@in_place
def _keep_largest(table: Array, values: Array, columns: Array) -> None:
    count = values.shape[1]
    for i in range(len(table)):
        for j in range(table.shape[1]):
            value, at = table[i, j], count - 1
            if value > values[i, at]:
                while at and value > values[i, at - 1]:
                    values[i, at], columns[i, at] = values[i, at - 1], columns[i, at - 1]
                    at -= 1
                values[i, at], columns[i, at] = value, j
