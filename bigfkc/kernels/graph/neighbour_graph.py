"""The graph of each point's nearest neighbours."""

import numpy as np
from scipy import sparse

from bigfkc.values import Array

N_NEIGHBOURS = 15
_ROUNDS = 5
_STEPS = 2


def neighbour_graph(nearest: Array, d2: Array) -> sparse.csr_array:
    """UMAP's fuzzy union of the weights exp(-(d - d₁) / σ), whose σ makes each point's sum log₂ k."""
    n, k = nearest.shape
    excess = np.sqrt(d2)
    excess -= excess[:, :1]
    excess /= -0.5 * excess.mean(axis=1, keepdims=True) - np.float32(1e-20)
    for _ in range(_ROUNDS):
        excess *= np.clip(np.exp(excess).sum(axis=1, keepdims=True) / np.float32(np.log2(k + 0.01)), 0.5, 2)
    starts = np.arange(0, n * k + 1, k, dtype=np.int32 if n * k < 2**30 else np.int64)
    one_way = sparse.csr_array((np.exp(excess).ravel(), nearest.ravel(), starts), shape=(n, n))
    other_way = one_way.T.tocsr()
    one_way = other_way.T.tocsr()  # now with sorted indices, which the sums are faster for
    return one_way + other_way - one_way.multiply(other_way)


def between_groups(edges: sparse.csr_array, group_of: Array, strength: Array) -> Array:
    """The dense sums of the edges, each scaled by the strengths of its ends."""
    member = sparse.csr_array((strength, group_of, np.arange(len(group_of) + 1)))
    return (member.T.tocsr() @ edges @ member).toarray()


def votes(edges: sparse.csr_array, labels: Array, n_clusters: int) -> sparse.csr_array:
    """Shape (n_points, n_clusters): where a short, lazy random walk from each point ends."""
    found = sparse.csr_array(
        (np.ones(len(labels), np.float32), labels, np.arange(len(labels) + 1)),
        shape=(len(labels), n_clusters),
    )
    step = sparse.diags_array((0.75 / edges.sum(axis=1)).astype(np.float32))
    for _ in range(_STEPS):
        found = 0.25 * found + step @ (edges @ found)
    return found
