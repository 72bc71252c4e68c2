"""Weighted means whose weights are known only to lie in intervals."""

import numpy as np

from bigfkc.numerics.lanes import compiled
from bigfkc.values import Array

_MOST_ROUNDS = 12


@compiled
def extreme_mean(rows: Array, below: Array, above: Array, start: Array) -> Array:
    """Karnik and Mendel's iteration, on each feature: the mean c of the rows, when a row weighs `below` if it
    lies below c and `above` if not. With the larger weights below it is the least possible mean.
    """
    mean = start.astype(np.float32)
    for _ in range(_MOST_ROUNDS):
        moment, mass = np.zeros(len(mean)), np.zeros(len(mean))
        for j in range(len(rows)):
            low, high = below[j], above[j]
            for p in range(len(mean)):
                offset = rows[j, p] - mean[p]
                weight = low if offset < 0 else high
                moment[p] += weight * offset
                mass[p] += weight
        largest = 0.0
        for p in range(len(mean)):
            shift = moment[p] / max(mass[p], 1e-300)
            mean[p] += shift
            largest = max(largest, abs(shift))
        if largest < 1e-5:  # in frame units, where a typical point lies one unit from the middle
            break
    return mean
