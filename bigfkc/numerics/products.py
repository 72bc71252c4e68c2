"""Wide rows times a narrow matrix. BLAS would round a row according to how many others came with it.

MERGED numerics.principal_axes: Principal component analysis, for rows of any width, dense or not.
"""

from collections.abc import Callable

import numpy as np

from bigfkc.numerics.centring import FARTHEST, Centring, as_float
from bigfkc.numerics.lanes import (
    WIDTH,
    aligned_tile,
    fma,
    in_lanes,
    in_place,
    load,
    splat,
    store,
    total,
)
from bigfkc.values import Array

_ROWS = 6  # at once: their sums fill the registers of AVX2


class Products:
    def __init__(self, frame: Centring, vectors: Array) -> None:
        self._frame, self._table, self._count = frame, in_lanes(vectors), len(vectors)

    def __call__(self, rows: Array) -> tuple[Array, Array]:
        """In the frame, each row's products with the vectors, and its squared length."""
        n, width, n_blocks = *rows.shape, -(-self._count // WIDTH)
        framed = aligned_tile(_ROWS * -(-width // WIDTH))
        sums, lengths = np.empty(((n + _ROWS) * n_blocks, WIDTH), np.float32), np.empty(n, np.float32)
        frame = self._frame.origin, 1 / self._frame.unit
        _products(as_float(rows), *frame, self._table, framed.reshape(_ROWS, -1), framed, sums, lengths)
        return np.ascontiguousarray(sums.reshape(n + _ROWS, -1)[:n, : self._count]), lengths


@in_place
def _products(
    rows: Array,
    origin: Array,
    factor: float,
    table: Array,
    own: Array,
    tile: Array,
    sums: Array,
    lengths: Array,
) -> None:
    """`tile` is `own` as lanes."""
    width, n_blocks, n_vectors = rows.shape[1], len(table) // rows.shape[1], len(tile) // _ROWS
    for first in range(0, len(rows), _ROWS):
        for i in range(min(_ROWS, len(rows) - first)):
            for j in range(width):
                value = np.float32((rows[np.uintp(first + i), j] - origin[j]) * factor)
                own[i, j] = min(max(value, np.float32(-FARTHEST)), np.float32(FARTHEST))
            squares = splat(0.0)
            for j in range(i * n_vectors, (i + 1) * n_vectors):
                squares = fma(load(tile, j), load(tile, j), squares)
            lengths[np.uintp(first + i)] = total(squares)
        for block in range(n_blocks):
            a = b = c = d = e = f = splat(0.0)
            for j in range(width):
                p = load(table, block * width + j)
                a, b, c = fma(p, own[0, j], a), fma(p, own[1, j], b), fma(p, own[2, j], c)
                d, e, f = fma(p, own[3, j], d), fma(p, own[4, j], e), fma(p, own[5, j], f)
            for i, found in enumerate((a, b, c, d, e, f)):
                store(sums, (first + i) * n_blocks + block, found)


_ROUNDS = 4


def principal_axes(
    covariance_times: Callable[[Array], Array], n_features: int, count: int, rng: np.random.Generator
) -> Array:
    """The `count` leading axes as orthonormal columns, by subspace iteration.

    `covariance_times(basis)` multiplies by the covariance, so no matrix of n_features² entries is formed.
    The last few axes converge slowly: ask for more than are needed where they matter.
    """
    basis = np.eye(n_features) if count >= n_features else rng.standard_normal((n_features, count))
    for _ in range(_ROUNDS * (count < n_features)):
        basis = np.linalg.qr(covariance_times(basis)).Q
    reduced = (basis.T @ covariance_times(basis)).astype(np.float64)
    return basis @ np.linalg.eigh(reduced).eigenvectors[:, ::-1]


def axes_of(centred: Array, count: int, rng: np.random.Generator) -> Array:
    """At most `count` leading axes of dense rows about the origin, in the rows' own precision."""
    rows = centred / max(centred.max(), -centred.min(), 1e-30)

    def covariance_times(basis: Array) -> Array:
        return rows.T @ (rows @ basis.astype(rows.dtype))

    axes = principal_axes(covariance_times, rows.shape[1], count + 16, rng)
    return np.ascontiguousarray(axes[:, :count], rows.dtype)
