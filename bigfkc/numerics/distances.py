"""Pairwise distances, weighted random draws, and other small helpers for arrays of rows."""

from collections.abc import Callable

import numpy as np

from bigfkc.numerics.lanes import (
    WIDTH,
    aligned_tile,
    copy_from_lanes,
    copy_into_lanes,
    fma,
    in_place,
    load,
    splat,
    store,
)
from bigfkc.values import Array

_VALUES_PER_TILE = 2**17  # A tile of this size stays in the CPU's cache.


def sq_norms(rows: Array) -> Array:
    return np.einsum("ij,ij->i", rows, rows)


def sq_distances(a: Array, b: Array) -> Array:
    """Return the squared distances, of shape (len(a), len(b)).

    Centre the points first, because the rounding error grows with their norms.
    """
    d2 = a @ (-2 * b.T)
    d2 += sq_norms(a)[:, None]
    d2 += sq_norms(b)
    return np.maximum(d2, 0, out=d2)


def sq_differences(rows: Array, centres: Array) -> Array:
    """Return the squared distances between float32 rows and centres, of shape (n_rows, n_centres).

    They are summed from differences, so nothing cancels, and no row affects another's rounding.
    """
    d2 = np.empty((len(rows), len(centres)), np.float32)
    _sq_differences(rows, centres, aligned_tile(rows.shape[1]), aligned_tile(len(centres) + 1), d2)
    return d2


@in_place
def _sq_differences(rows: Array, centres: Array, tile: Array, totals: Array, d2: Array) -> None:
    """Take the centres two at a time. `totals` has a spare row in case their number is odd."""
    n_features = rows.shape[1]
    last = len(centres) - 1
    for first in range(0, len(rows), WIDTH):
        copy_into_lanes(rows, first, tile)
        for j in range(0, len(centres), 2):
            a = b = splat(0.0)
            other = np.uintp(min(j + 1, last))
            for k in range(n_features):
                p, q = load(tile, k) - centres[j, k], load(tile, k) - centres[other, k]
                a, b = fma(p, p, a), fma(q, q, b)
            store(totals, j, a)
            store(totals, j + 1, b)
        copy_from_lanes(totals, d2, first)


def normalise_rows(rows: Array) -> Array:
    """Return the rows scaled to length 1, in float64. A row of zeros stays as it is."""
    rows = rows.astype(np.float64)
    lengths = np.sqrt(sq_norms(rows))[:, None]
    return np.divide(rows, lengths, out=rows, where=lengths > 0)


def weighted_median(values: Array, weights: Array) -> float:
    order = np.argsort(values)
    cumulative = np.cumsum(weights[order])
    return float(values[order[np.searchsorted(cumulative, cumulative[-1] / 2)]])


def draw_weighted(weights: Array, count: int, rng: np.random.Generator) -> Array:
    """Draw `count` indices with replacement, in proportion to the weights."""
    cumulative = np.cumsum(weights, dtype=np.float64)
    indices = np.searchsorted(cumulative, rng.random(count) * cumulative[-1], side="right")
    return np.minimum(indices, len(cumulative) - 1)


def draw_distinct(weights: Array, count: int, rng: np.random.Generator) -> Array:
    """Draw at most `count` indices by weight, without replacement. Return them in the order of drawing."""
    keys = rng.standard_exponential(len(weights)) / weights
    chosen = np.argpartition(keys, count)[:count] if count < len(keys) else np.arange(len(keys))
    return chosen[np.argsort(keys[chosen], kind="stable")]


def priority_sample(importance: Array, count: int, rng: np.random.Generator) -> tuple[Array, Array]:
    """Return `count` sorted indices, and factors for their weights that keep every weighted sum unbiased."""
    if count >= len(importance):
        return np.arange(len(importance)), np.ones(len(importance))
    priority = importance / (1 - rng.random(len(importance)))
    order = np.argpartition(-priority, count)
    chosen = np.sort(order[:count])
    return chosen, np.maximum(1, priority[order[count]] / importance[chosen])


def find_distinct_rows(points: Array) -> Array:
    """Return the index of the first occurrence of each distinct row, in ascending order."""
    rows = np.ascontiguousarray(points + 0.0)  # Adding zero turns -0.0 into 0.0.
    row_bytes = rows.view(f"V{rows.itemsize * rows.shape[1]}")
    return np.sort(np.unique(row_bytes, return_index=True)[1])


def apply_by_tiles(function: Callable[[Array], Array], rows: Array, tile_rows: int | None = None) -> Array:
    """Compute `function(rows)` a tile of rows at a time, which bounds the function's scratch memory.

    The function must treat each row independently.
    """
    step = tile_rows or max(1, _VALUES_PER_TILE // rows.shape[1])
    starts = range(0, len(rows) or 1, step)  # An empty input still gets one call, for the result's shape.
    return np.concatenate([function(rows[first : first + step]) for first in starts])
