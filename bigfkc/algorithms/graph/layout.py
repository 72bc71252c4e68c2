"""A layout of the neighbour graph in a few dimensions, in which clusters that touch come apart.

Neighbours attract and random pairs repel under a Cauchy kernel, as in UMAP. In each epoch a point moves only
itself, against the positions of the epoch before, so a vector of points can move at once.
"""

import numpy as np
from scipy import sparse

from bigfkc.numerics.lanes import (
    WIDTH,
    aligned_tile,
    fma,
    four_columns,
    in_place,
    lesser,
    load,
    prefetch,
    splat,
    store,
)
from bigfkc.numerics.principal_axes import axes_of
from bigfkc.values import Array

N_DIMENSIONS = 12
_LINE = 16  # floats in a cache line, of which each position has one
_EDGES, _SETS = 8, 4  # a point follows one set of edges in an epoch; all its sets sample its edges by weight
_NEGATIVES = 3  # random points that repel it after each edge
_BATCH = 32  # points share their negative samples, which so stay in cache; a multiple of every WIDTH
_PUSH = 5.0  # beside a pull of 1
_GENTLE_SHARE = 0.6  # of the epochs, over which the push grows: until then torn clusters can still heal


def laid_out(edges: sparse.csr_array, points: Array, epochs: int, rng: np.random.Generator) -> Array:
    """Shape (n_points, N_DIMENSIONS), begun from the principal components."""
    n, sets = len(points), _edge_sets(edges, rng)
    before, after = (aligned_tile(-(-n * _LINE // WIDTH)).reshape(-1, _LINE) for _ in range(2))
    before[:n, :N_DIMENSIONS] = _principal_components(points, rng)
    tiles = aligned_tile(N_DIMENSIONS), aligned_tile(N_DIMENSIONS)
    for epoch in range(epochs):
        negatives = rng.integers(n, size=(-(-n // _BATCH), _EDGES, _NEGATIVES), dtype=np.int32)
        rate, grown = 1 - epoch / epochs, min(1, (epoch + 1) / (_GENTLE_SHARE * epochs)) ** 2
        _epoch(before, after, sets[epoch % _SETS], negatives, rate, rate * _PUSH * grown, n, *tiles)
        before, after = after, before
    return before[:n, :N_DIMENSIONS].copy()


def _principal_components(points: Array, rng: np.random.Generator) -> Array:
    centred = points - points.mean(axis=0)
    # Clipped, so that a few far points neither set the axes nor squeeze the others together.
    limit = 5 * float(np.quantile(np.abs(centred).max(axis=1), 0.9)) + 1e-20
    centred = np.clip(centred / limit, -1, 1)
    scores = centred @ axes_of(centred[:4000], N_DIMENSIONS, rng)
    start = rng.standard_normal((len(points), N_DIMENSIONS), np.float32) * np.float32(1e-3)
    start[:, : scores.shape[1]] += scores / (scores[:, 0].std() + 1e-20)
    return start


def _edge_sets(edges: sparse.csr_array, rng: np.random.Generator) -> Array:
    """A systematic sample of each point's neighbours. A set is in the order of batch, edge and lane."""
    n, size = edges.shape[0], _SETS * _EDGES
    counts, running = np.diff(edges.indptr), np.cumsum(edges.data, dtype=np.float64)
    ends = running[edges.indptr[1:] - 1]
    running -= np.repeat(np.r_[0, ends[:-1]], counts)
    running *= np.repeat(size / running[edges.indptr[1:] - 1], counts)
    running += np.repeat(size * np.arange(n) + rng.uniform(0.01, 0.99, n), counts)
    drawn = np.repeat(edges.indices.astype(np.int32, copy=False), np.diff(np.r_[0, running.astype(np.int64)]))
    batches = np.pad(drawn, (0, (-n % WIDTH + WIDTH) * size)).reshape(-1, WIDTH, _EDGES, _SETS)
    return np.ascontiguousarray(batches.transpose(3, 0, 2, 1)).reshape(_SETS, -1)


@in_place
def _epoch(
    before: Array,
    after: Array,
    neighbours: Array,
    negatives: Array,
    pull: float,
    push: float,
    end: int,
    own: Array,
    other: Array,
) -> None:
    for first in range(0, end, WIDTH):
        count = min(WIDTH, end - first)
        for lane in range(count):
            for axis in range(N_DIMENSIONS):
                own[axis, lane] = before[np.uintp(first + lane), axis]
        for edge in range(_EDGES):
            at = first * _EDGES + edge * WIDTH
            for lane in range(WIDTH):
                prefetch(before, neighbours[np.uintp(at + _EDGES * WIDTH + lane)])
            for axis in range(0, N_DIMENSIONS, 4):
                a, b, c, d = four_columns(before, neighbours, at, axis)
                store(other, axis, a)
                store(other, axis + 1, b)
                store(other, axis + 2, c)
                store(other, axis + 3, d)
            d2 = splat(0.7)
            for axis in range(N_DIMENSIONS):
                offset = load(other, axis) - load(own, axis)
                d2 = fma(offset, offset, d2)
            step = lesser(pull / d2, 0.5)
            for axis in range(N_DIMENSIONS):
                store(own, axis, fma(load(other, axis) - load(own, axis), step, load(own, axis)))
            for draw in range(_NEGATIVES):
                negative, d2 = np.uintp(negatives[first // _BATCH, edge, draw]), splat(0.1)
                for axis in range(N_DIMENSIONS):
                    offset = load(own, axis) - before[negative, axis]
                    d2 = fma(offset, offset, d2)
                step = push / (d2 * (d2 + 0.9))
                for axis in range(N_DIMENSIONS):
                    store(own, axis, fma(load(own, axis) - before[negative, axis], step, load(own, axis)))
        for lane in range(count):
            for axis in range(N_DIMENSIONS):
                after[np.uintp(first + lane), axis] = own[axis, lane]
