"""The fuzzy c-means memberships of given squared distances.

MERGED numerics.largest: Each row's few largest values.
"""

import numpy as np

from bigfkc.numerics.lanes import (
    WIDTH,
    compiled,
    exp2,
    greater,
    in_place,
    into_lanes,
    lesser,
    load,
    log2,
    new_tile,
    out_of_lanes,
    splat,
    store,
)
from bigfkc.values import Array

_TINY, _HUGE = 1e-37, 1e37


def memberships(d2: Array, m: float) -> Array:
    """Map squared distances (n_rows, n_clusters) to memberships of the same shape and type.

        u[i, j] ∝ d2[i, j] ** (-1 / (m - 1)),  d2 >= 0, m > 1

    Each distance is first divided into the row's smallest, so the power cannot overflow as m nears 1.
    """
    if d2.dtype == np.float32:
        return _fused(np.ascontiguousarray(d2), 1 / (m - 1))
    least = d2.min(axis=1, keepdims=True)
    closeness = np.ones_like(d2)
    np.divide(least, d2, out=closeness, where=d2 != least)
    closeness **= 1 / (m - 1)
    return closeness / closeness.sum(axis=1, keepdims=True)


def masses(u: Array, weights: Array, m: float) -> Array:
    """a[i, j] = w[i] u[i, j]^m / Σ_h w[h] u[h, j]^m: each centre as a convex combination of the points."""
    mass = u**m
    mass *= (weights / weights.max()).astype(u.dtype)[:, None]
    mass /= np.maximum(mass.sum(axis=0, dtype=np.float64), 1e-30).astype(u.dtype)
    return mass


def collapse(u: Array, weights: Array) -> str | None:
    """How the memberships fail to tell clusters apart, if they do."""
    n_clusters = u.shape[1]
    if n_clusters == 1:
        return None
    overlap = (u.T * (weights / weights.sum())) @ u
    own = np.diagonal(overlap)
    if (n_clusters * own.sum() - 1) / (n_clusters - 1) < 0.01:
        return f"all memberships are close to 1/{n_clusters}"
    both = own[:, None] + own
    twins = np.triu(both - 2 * overlap < 1e-3 * both, 1).any(axis=0).sum()
    return f"{twins} of the {n_clusters} centres coincide with another" if twins else None


@compiled
def _fused(d2: Array, power: float) -> Array:
    n_clusters = d2.shape[1]
    u, tile = np.empty(d2.shape, np.float32), new_tile(n_clusters)
    for first in range(0, len(d2), WIDTH):
        into_lanes(d2, first, tile)
        least, total = splat(_HUGE), splat(0.0)
        for j in range(n_clusters):
            distance = lesser(greater(load(tile, j), _TINY), _HUGE)
            store(tile, j, distance)
            least = lesser(least, distance)
        for j in range(n_clusters):
            closeness = exp2(log2(greater(least / load(tile, j), _TINY)) * power)
            store(tile, j, closeness)
            total = total + closeness
        share = 1.0 / total
        for j in range(n_clusters):
            store(tile, j, load(tile, j) * share)
        out_of_lanes(tile, u, first)
    return u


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
