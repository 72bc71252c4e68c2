"""Fuzzy c-means memberships: computing them from squared distances, and what is derived from them."""

import numpy as np

from bigfkc.numerics.lanes import (
    WIDTH,
    compiled,
    copy_from_lanes,
    copy_into_lanes,
    exp2,
    in_place,
    lanewise_max,
    lanewise_min,
    load,
    log2,
    new_tile,
    splat,
    store,
)
from bigfkc.values import Array

_TINY, _HUGE = 1e-37, 1e37  # Values in this range are normal, finite numbers in float32.
_MIN_PARTITION_COEFFICIENT = 0.01  # rescaled, so that uniform memberships score 0 and crisp ones score 1
_MIN_RELATIVE_DIFFERENCE = 1e-3  # Two clusters coincide if their memberships differ by less, when squared.


def memberships(d2: Array, m: float) -> Array:
    """Map squared distances (n_rows, n_clusters) to memberships of the same shape and type.

        u[i, j] ∝ d2[i, j] ** (-1 / (m - 1)),  d2 >= 0, m > 1

    The power is taken of the row's smallest distance over each distance, so it cannot overflow as m nears 1.
    """
    if d2.dtype == np.float32:
        return _memberships_float32(np.ascontiguousarray(d2), 1 / (m - 1))
    nearest = d2.min(axis=1, keepdims=True)
    closeness = np.ones_like(d2)
    np.divide(nearest, d2, out=closeness, where=d2 != nearest)
    closeness **= 1 / (m - 1)
    return closeness / closeness.sum(axis=1, keepdims=True)


def compute_masses(u: Array, weights: Array, m: float) -> Array:
    """Return the coefficients (n_points, n_clusters) of each centre as a convex combination of the points.

    mass[i, j] = w[i] u[i, j]^m / Σ_h w[h] u[h, j]^m
    """
    mass = u**m
    mass *= (weights / weights.max()).astype(u.dtype)[:, None]
    mass /= np.maximum(mass.sum(axis=0, dtype=np.float64), 1e-30).astype(u.dtype)
    return mass


def describe_collapse(u: Array, weights: Array) -> str | None:
    """Say how the memberships fail to tell the clusters apart, or return None if they do not fail."""
    n_clusters = u.shape[1]
    if n_clusters == 1:
        return None
    overlap = (u.T * (weights / weights.sum())) @ u
    self_overlap = np.diagonal(overlap)
    partition_coefficient = (n_clusters * self_overlap.sum() - 1) / (n_clusters - 1)
    if partition_coefficient < _MIN_PARTITION_COEFFICIENT:
        return f"all memberships are close to 1/{n_clusters}"
    pair_sums = self_overlap[:, None] + self_overlap
    coincide = pair_sums - 2 * overlap < _MIN_RELATIVE_DIFFERENCE * pair_sums
    n_duplicates = np.triu(coincide, 1).any(axis=0).sum()
    return f"{n_duplicates} of the {n_clusters} centres coincide with another" if n_duplicates else None


@compiled
def _memberships_float32(d2: Array, power: float) -> Array:
    n_clusters = d2.shape[1]
    u = np.empty(d2.shape, np.float32)
    tile = new_tile(n_clusters)
    for first in range(0, len(d2), WIDTH):
        copy_into_lanes(d2, first, tile)
        nearest = splat(_HUGE)
        total = splat(0.0)
        for j in range(n_clusters):
            distance = lanewise_min(lanewise_max(load(tile, j), _TINY), _HUGE)
            store(tile, j, distance)
            nearest = lanewise_min(nearest, distance)
        for j in range(n_clusters):
            closeness = exp2(log2(lanewise_max(nearest / load(tile, j), _TINY)) * power)
            store(tile, j, closeness)
            total = total + closeness
        share = 1.0 / total
        for j in range(n_clusters):
            store(tile, j, load(tile, j) * share)
        copy_from_lanes(tile, u, first)
    return u


def find_largest(table: Array, count: int) -> tuple[Array, Array]:
    """Return each row's `count` largest values, falling, and their columns. Ties go to the first column."""
    values = np.full((len(table), count), -np.inf, np.float32)
    columns = np.zeros((len(table), count), np.int32)
    _keep_largest(table, values, columns)
    return values, columns


@in_place
def _keep_largest(table: Array, values: Array, columns: Array) -> None:
    count = values.shape[1]
    for i in range(len(table)):
        for j in range(table.shape[1]):
            value = table[i, j]
            rank = count - 1
            if value > values[i, rank]:
                while rank and value > values[i, rank - 1]:
                    values[i, rank], columns[i, rank] = values[i, rank - 1], columns[i, rank - 1]
                    rank -= 1
                values[i, rank], columns[i, rank] = value, j
