"""The graph that fuzzy spectral clustering learns: sparse, with exactly as many components as clusters.

    min Σ_ij s_ij^m d²_ij + β |f_i - f_j|² s_ij,   Σ_j s_ij = 1 over i's nearest neighbours
    s_ij = (max(α_i - β |f_i - f_j|², 0) / (m d²_ij))^(1/(m-1)),   α_i such that the row sums to 1

F holds the lowest eigenvectors of the Laplacian of S. β doubles while there are too few components, and
halves while there are too many.
"""

from typing import Any

import numpy as np

from bigfkc.numerics.components import components
from bigfkc.numerics.distances import sq_norms
from bigfkc.values import Array

_BISECTIONS = 40
_SPARE_MODES, _INVERSE_ITERATIONS, _SHIFT = 8, 8, 1e-9


def similarities(d2: Array, penalty: Array, m: float) -> Array:
    """S, of the shape (n, n_neighbours) of its arguments. `penalty` is β |f_i - f_j|², and d2 is positive."""
    penalty = penalty - penalty.min(axis=1, keepdims=True)

    def at(alpha: Array) -> Array:
        return (np.maximum(alpha - penalty, 0) / (m * d2)) ** (1 / (m - 1))

    # At the upper end one similarity alone is 1, so no power can overflow.
    low, high = np.zeros((len(d2), 1)), (penalty + m * d2).min(axis=1, keepdims=True)
    for _ in range(_BISECTIONS):
        middle = (low + high) / 2
        over = at(middle).sum(axis=1, keepdims=True) >= 1
        low, high = np.where(over, low, middle), np.where(over, middle, high)
    s = at(high)
    return s / s.sum(axis=1, keepdims=True)


def parts_of(s: Array, nearest: Array) -> Array:
    rows, ranks = np.nonzero(s)
    return components(np.c_[rows, nearest[rows, ranks]], len(s))


def embedding(s: Array, nearest: Array, weights: Array, n_modes: int, rng: np.random.Generator) -> Array:
    """The lowest solutions of L f = λ diag(weights) f, where a point's edges count as often as it weighs."""
    from scipy import sparse
    from scipy.sparse.linalg import splu

    n, root = len(s), np.sqrt(weights)
    starts = np.arange(n + 1) * s.shape[1]
    edges: Any = sparse.csr_array(((s * weights[:, None]).ravel(), nearest.ravel(), starts), shape=(n, n))
    edges, scaling = (edges + edges.T) / 2, sparse.diags_array(1 / root)
    laplacian = scaling @ (sparse.diags_array(edges.sum(axis=1)) - edges) @ scaling
    shifted = (laplacian + sparse.diags_array(_SHIFT * (1 + laplacian.diagonal()))).tocsc()
    factor = splu(shifted, "MMD_AT_PLUS_A", diag_pivot_thresh=0, options={"SymmetricMode": True})
    # Inverse iteration on a block, because Lanczos can miss copies of the repeated eigenvalue 0.
    basis = rng.standard_normal((n, min(n, n_modes + _SPARE_MODES)))
    for _ in range(_INVERSE_ITERATIONS):
        basis = np.linalg.qr(factor.solve(basis))[0]
    rotation = np.linalg.eigh(basis.T @ (laplacian @ basis))[1]
    return basis @ rotation[:, :n_modes] / root[:, None]


def learned_parts(
    d2: Array,
    nearest: Array,
    weights: Array,
    n_clusters: int,
    m: float,
    rounds: int,
    rng: np.random.Generator,
) -> tuple[Array, Array, float, list[float]]:
    """Each point's component, F, β, and the objective's history. The count of components may be off."""
    weights = weights / weights.mean()
    s = similarities(d2, np.zeros_like(d2), m)
    history: list[float] = []
    parts, f, beta = parts_of(s, nearest), np.zeros((len(s), 1)), 0.0
    if parts.max() + 1 >= n_clusters:
        return parts, f, beta, history
    beta, finest = float(np.average(d2.mean(axis=1), weights=weights)), None
    for _ in range(rounds):
        if parts.max() + 1 < n_clusters:
            f = embedding(s, nearest, weights, n_clusters, rng)
        apart = np.stack([sq_norms(f - f[column]) for column in nearest.T], axis=1)
        s = similarities(d2, beta * apart, m)
        history.append(float(np.average((s**m * d2 + beta * apart * s).sum(axis=1), weights=weights)))
        parts = parts_of(s, nearest)
        if parts.max() + 1 == n_clusters:
            return parts, f, beta, history
        if parts.max() + 1 > n_clusters:
            finest = parts if finest is None or parts.max() <= finest.max() else finest
            beta /= 2
        else:
            beta *= 2
    return parts if finest is None else finest, f, beta, history
