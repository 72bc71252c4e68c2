"""The blend of centres that lies nearest to a point."""

import numpy as np

from bigfkc.numerics.lanes import compiled
from bigfkc.values import Array

_MOST_MOVES = 200
_TOLERANCE = 1e-5  # of the mean squared distance between centres


@compiled
def nearest_blends(d2: Array, between: Array) -> Array:
    """For each row, the u ≥ 0 with Σ u = 1 that minimises |x - Σ u_i c_i|² = u·d2 - uᵀ between u / 2.

    `d2` (n_rows, n_clusters) and `between` (n_clusters, n_clusters) are squared distances to and between the
    centres. Starting from the nearest centre, each move hands the best amount from one centre to another.
    """
    u, slope = np.zeros(d2.shape, np.float32), np.empty(d2.shape[1])
    tolerance = _TOLERANCE * between.mean()
    for row in range(len(d2)):
        nearest = d2[row].argmin()
        u[row, nearest] = 1
        for i in range(len(slope)):
            slope[i] = d2[row, i] - between[nearest, i]
        for _ in range(_MOST_MOVES):
            taker = giver = int(slope.argmin())
            gain = amount = 0.0
            for i in range(len(slope)):
                drop = slope[i] - slope[taker]
                if u[row, i] > 0 and drop > tolerance:
                    best = min(np.float64(u[row, i]), drop / max(2 * between[taker, i], 1e-300))
                    if best * drop > gain:
                        giver, gain, amount = i, best * drop, best
            if giver == taker:
                break
            u[row, giver] -= amount
            u[row, taker] += amount
            for i in range(len(slope)):
                slope[i] -= amount * (between[taker, i] - between[giver, i])
    return u
