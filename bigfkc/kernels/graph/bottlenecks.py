"""A second opinion on where to cut a graph of cells into a few parts.

Along a continuum, greedy merges end wherever chance has left two growing groups to meet. The slowest
eigenvectors see the whole graph at once. In many dimensions they prefer specks to classes, so they are asked
only about thin data.
"""

import numpy as np
from scipy import linalg

from bigfkc.kernels.graph.dimension import FEW_DIMENSIONS, dimension_from_afar
from bigfkc.kernels.graph.hierarchy import Hierarchy
from bigfkc.numerics.distances import sq_distances
from bigfkc.numerics.groups import group_means
from bigfkc.numerics.seeding import crisp
from bigfkc.values import Array

_MOST_PARTS = 16
_SHEET = 2.5  # dimensions; up to here many cuts are about as good, and the spectral one is the repeatable one
_NO_WORSE, _CLEARLY_BETTER = 1.1, 0.8  # ratios of normalised cuts
_ROUNDS = 10


def at_bottlenecks(hierarchy: Hierarchy, labels: Array, least: float, points: Array, told: bool) -> Array:
    """The spectral partition of the cells where it is to be preferred, or else the merges' labels."""
    k, mass = int(labels.max()) + 1, hierarchy.cells.weights
    if not hierarchy.n_apart < k <= _MOST_PARTS:
        return labels
    dimension = dimension_from_afar(points)
    other = _spectral(hierarchy.links, mass, k) if dimension <= FEW_DIMENSIONS else None
    if other is None or np.bincount(other, mass).min() < least:
        return labels
    other = hierarchy.straightened(other, least)

    def ratio(links: Array) -> float:
        return _normalised_cut(links, other, k) / _normalised_cut(links, labels, k)

    # A k that the merges chose speaks for their own partition.
    as_good = told and dimension <= _SHEET and ratio(hierarchy.links) < _NO_WORSE
    return other if as_good or ratio(hierarchy.edges) < _CLEARLY_BETTER else labels


def _spectral(links: Array, mass: Array, k: int) -> Array | None:
    scaling, n = links.sum(axis=1) ** -0.5, len(links)
    vectors = linalg.eigh(links * scaling * scaling[:, None], subset_by_index=[n - k, n - 1])[1]
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    # Pivoting picks rows at right angles to each other, which is one from each part.
    centres = vectors[linalg.qr(vectors.T, mode="r", pivoting=True)[1][:k]]
    for _ in range(_ROUNDS):
        labels = sq_distances(vectors, centres).argmin(axis=1)
        if not np.bincount(labels, minlength=k).all():
            return None
        centres = group_means(vectors, mass, labels)
    return labels


def _normalised_cut(links: Array, labels: Array, k: int) -> float:
    parts = crisp(labels, k).astype(np.float64)
    between = parts.T @ links @ parts
    return float((1 - between.diagonal() / between.sum(axis=1)).sum())
