"""Ward's merges among too many points to compare in pairs: they are made inside cells of nearby points."""

import numpy as np

from bigfkc.algorithms.graph.linkage import by_ward
from bigfkc.cluster_tree import ClusterTree
from bigfkc.neighbours.codebook import Codebook
from bigfkc.numerics.bisection import equal_parts
from bigfkc.numerics.distances import sq_norms
from bigfkc.numerics.groups import group_means
from bigfkc.values import Array

MOST_MERGED = 2048  # points in one cell
_LEVELS = 10, 100, 1000


def cells_within(cell_of: Array, points: Array, most: int, rng: np.random.Generator) -> list[Array]:
    """The indices of each cell's points. A cell of more than `most` is cut into equal parts."""
    cells = np.split(np.argsort(cell_of, kind="stable"), np.cumsum(np.bincount(cell_of))[:-1])
    ones = np.ones(len(points))
    return [
        part
        for own in cells
        if len(own)
        for part in equal_parts(points, ones, own, -(-len(own) // most), rng)
    ]


def merges(points: Array, weights: Array) -> tuple[Array, Array]:
    """Pairs of points that name the groups joined, and what each step adds to the sum of squares, rising."""
    if len(points) < 2:
        return np.empty((0, 2), np.int32), np.empty(0)
    found = by_ward(points, weights)
    # `by_ward` gives the costs up to a factor, and the last merge is the one that rounding affects least.
    last = found.groups(len(found.pairs) - 1) == found.pairs[-1, 0]
    mass = np.array([weights[last].sum(), weights[~last].sum()])
    means = np.array([weights * last, weights * ~last]) @ points / mass[:, None]
    cost = sq_norms(means[:1] - means[1:])[0] / (1 / mass).sum()
    return found.pairs, cost * found.closeness[-1] / found.closeness


def tree_of(codebook: Codebook, weights: Array) -> ClusterTree:
    """The clusters of each of the codebook's lists merge first, and then the lists."""
    centres, k = codebook.centres, len(codebook)
    list_of = codebook.lists.list_of if k > MOST_MERGED else np.zeros(k, np.intp)
    weights = np.maximum(weights / weights.max(), 1e-10)
    cells = cells_within(list_of, centres, MOST_MERGED, np.random.default_rng(0))
    cell_of, pairs, costs = np.empty(k, np.intp), [], []
    for number, own in enumerate(cells):
        cell_of[own], (joined, cost) = number, merges(centres[own], weights[own])
        pairs.append(own[joined])
        costs.append(cost)
    inner = np.concatenate(pairs)[np.argsort(np.concatenate(costs), kind="stable")]
    outer = merges(group_means(centres, weights, cell_of), np.bincount(cell_of, weights))[0]
    order = np.r_[inner, np.array([own[0] for own in cells])[outer]].astype(np.int32)
    levels = (*(level for level in _LEVELS if 2 * level <= k), k)
    return ClusterTree(order, np.arange(k, dtype=np.int32), levels)
