"""Principal component analysis, for rows of any width, dense or not."""

from collections.abc import Callable

import numpy as np

from bigfkc.values import Array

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
