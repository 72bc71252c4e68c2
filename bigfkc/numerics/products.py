"""Projecting wide rows onto a few vectors, and finding principal axes to project them onto."""

from collections.abc import Callable

import numpy as np

from bigfkc.numerics.centring import MAX_COORDINATE, Centring, as_float
from bigfkc.numerics.lanes import (
    WIDTH,
    aligned_tile,
    fma,
    in_place,
    load,
    pack_lanes,
    reduce_sum,
    splat,
    store,
)
from bigfkc.values import Array

_ROWS_AT_ONCE = 6  # The sums for six rows fill the registers of AVX2.
_SUBSPACE_ITERATIONS = 4
_SPARE_AXES = 16  # The last few axes converge slowly, so this many more are computed and dropped.


class Products:
    """Computes the dot products of rows with fixed `vectors`, which have shape (n_vectors, n_features).

    BLAS is not used, because it would round a row according to how many others came with it.
    """

    def __init__(self, frame: Centring, vectors: Array) -> None:
        self._frame = frame
        self._table = pack_lanes(vectors)
        self._n_vectors = len(vectors)

    def __call__(self, rows: Array) -> tuple[Array, Array]:
        """Frame the rows. Return their products (n_rows, n_vectors) and their squared norms (n_rows,)."""
        n_rows, n_features = rows.shape
        n_groups = -(-self._n_vectors // WIDTH)
        tile = aligned_tile(_ROWS_AT_ONCE * -(-n_features // WIDTH))
        framed = tile.reshape(_ROWS_AT_ONCE, -1)
        sums = np.empty(((n_rows + _ROWS_AT_ONCE) * n_groups, WIDTH), np.float32)
        sq_norms = np.empty(n_rows, np.float32)
        factor = 1 / self._frame.unit
        _multiply(as_float(rows), self._frame.origin, factor, self._table, framed, tile, sums, sq_norms)
        padded = sums.reshape(n_rows + _ROWS_AT_ONCE, -1)
        return np.ascontiguousarray(padded[:n_rows, : self._n_vectors]), sq_norms


@in_place
def _multiply(
    rows: Array,
    origin: Array,
    factor: float,
    table: Array,
    framed: Array,
    tile: Array,
    sums: Array,
    sq_norms: Array,
) -> None:
    """`framed` is scratch for the rows in hand, and `tile` is the same memory viewed as lanes."""
    n_features = rows.shape[1]
    n_groups = len(table) // rows.shape[1]
    loads_per_row = len(tile) // _ROWS_AT_ONCE
    for first in range(0, len(rows), _ROWS_AT_ONCE):
        for i in range(min(_ROWS_AT_ONCE, len(rows) - first)):
            for j in range(n_features):
                value = np.float32((rows[np.uintp(first + i), j] - origin[j]) * factor)
                framed[i, j] = min(max(value, np.float32(-MAX_COORDINATE)), np.float32(MAX_COORDINATE))
            squares = splat(0.0)
            for j in range(i * loads_per_row, (i + 1) * loads_per_row):
                squares = fma(load(tile, j), load(tile, j), squares)
            sq_norms[np.uintp(first + i)] = reduce_sum(squares)
        for group in range(n_groups):
            a = b = c = d = e = f = splat(0.0)
            for j in range(n_features):
                p = load(table, group * n_features + j)
                a, b, c = fma(p, framed[0, j], a), fma(p, framed[1, j], b), fma(p, framed[2, j], c)
                d, e, f = fma(p, framed[3, j], d), fma(p, framed[4, j], e), fma(p, framed[5, j], f)
            for i, products in enumerate((a, b, c, d, e, f)):
                store(sums, (first + i) * n_groups + group, products)


def principal_axes(
    covariance_times: Callable[[Array], Array], n_features: int, count: int, rng: np.random.Generator
) -> Array:
    """Return the `count` leading axes as orthonormal columns, by subspace iteration.

    `covariance_times(basis)` multiplies by the covariance, so no matrix of n_features² entries is formed,
    and the rows may be dense or sparse, of any width.
    The last few axes converge slowly: ask for more than are needed where they matter.
    """
    if count >= n_features:
        basis = np.eye(n_features)
    else:
        basis = rng.standard_normal((n_features, count))
        for _ in range(_SUBSPACE_ITERATIONS):
            basis = np.linalg.qr(covariance_times(basis)).Q
    reduced = (basis.T @ covariance_times(basis)).astype(np.float64)
    return basis @ np.linalg.eigh(reduced).eigenvectors[:, ::-1]


def fit_dense_axes(centred: Array, count: int, rng: np.random.Generator) -> Array:
    """Return at most `count` principal axes of dense rows about the origin, in the rows' dtype."""
    rows = centred / max(centred.max(), -centred.min(), 1e-30)

    def covariance_times(basis: Array) -> Array:
        return rows.T @ (rows @ basis.astype(rows.dtype))

    axes = principal_axes(covariance_times, rows.shape[1], count + _SPARE_AXES, rng)
    return np.ascontiguousarray(axes[:, :count], rows.dtype)
