"""A new cluster's place in a tree, whose other merges keep their order."""

import numpy as np

from bigfkc.cluster_tree import ClusterTree
from bigfkc.numerics.distances import sq_norms
from bigfkc.values import Array


def grafted(tree: ClusterTree, means: Array, weights: Array) -> ClusterTree:
    """The last of these clusters becomes a leaf. The tree's merges name their groups by leaves.

    It joins the group whose mean is nearest, once Ward's criterion prefers that to the tree's next merge.
    """
    k, step = len(means) - 1, tree.n_leaves - (len(means) - 1)
    mean, weight, means, weights = means[k], weights[k], means[:k].copy(), weights[:k].copy()
    group_of = np.arange(k)  # of each cluster; every member holds its group's mean and weight
    while True:
        gaps = sq_norms(means - mean)
        host = int(gaps.argmin())
        if step == len(tree.merges):
            break
        a, b = tree.labels[tree.merges[step]]
        next_cost = _ward(((means[a] - means[b]) ** 2).sum(), weights[a], weights[b])
        if _ward(gaps[host], weights[host], weight) <= next_cost:
            break
        members, total = np.isin(group_of, group_of[[a, b]]), weights[a] + weights[b]
        means[members] = (weights[a] * means[a] + weights[b] * means[b]) / total
        weights[members], group_of[members], step = total, group_of[a], step + 1
    joined = (tree.labels == host).argmax(), tree.n_leaves
    levels = tuple(level + (level >= tree.n_leaves - step) for level in tree.levels)
    return ClusterTree(
        np.insert(tree.merges, step, joined, axis=0), np.r_[tree.labels, k].astype(np.int32), levels
    )


def _ward(sq_distance: float, one: float, other: float) -> float:
    return sq_distance * one * other / (one + other)
