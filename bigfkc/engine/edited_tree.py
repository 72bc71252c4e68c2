"""A cluster tree under edits, which keep the clusters one of its cuts."""

from collections.abc import Iterator

import numpy as np

from bigfkc.cluster_tree import ClusterTree
from bigfkc.numerics.components import components
from bigfkc.values import Array


def parts_of(tree: ClusterTree, cluster: int, n_parts: int) -> Array:
    """The part of each of the cluster's leaves, once its last merges are undone."""
    own = tree.labels == cluster
    pairs = np.array(list(_merges_among(tree, own)), np.int64).reshape(-1, 2)
    groups = components(pairs[: len(pairs) - (n_parts - 1)], tree.n_leaves)
    return np.unique(groups[own], return_inverse=True)[1]


def regrouped(tree: ClusterTree, labels: Array) -> ClusterTree:
    """The tree of the leaves whose label is not -1, in which each cluster is whole before any two merge.

    Otherwise the merges keep their order, so splitting a merged cluster gives back what was merged.
    """
    from scipy.cluster.hierarchy import DisjointSet

    kept = labels >= 0
    pairs, by_label = list(_merges_among(tree, kept)), np.argsort(labels, kind="stable")[(~kept).sum() :]
    neighbours = zip(by_label[:-1].tolist(), by_label[1:].tolist(), strict=True)
    within = [(a, b) for a, b in (*pairs, *neighbours) if labels[a] == labels[b]]
    groups = DisjointSet(range(tree.n_leaves))
    merges = np.array([pair for pair in (*within, *pairs) if groups.merge(*pair)], np.int64).reshape(-1, 2)
    levels = tuple(level for level in tree.levels if level <= kept.sum())
    return ClusterTree((np.cumsum(kept) - 1)[merges], labels[kept], levels)


def _merges_among(tree: ClusterTree, chosen: Array) -> Iterator[tuple[int, int]]:
    """The merges that join chosen leaves, in order, each as one such leaf from either side."""
    from scipy.cluster.hierarchy import DisjointSet

    groups, leaf_of_node = DisjointSet(range(tree.n_leaves)), list(range(tree.n_leaves))
    chosen_in = {leaf: leaf for leaf in np.flatnonzero(chosen).tolist()}  # by each group's root
    for nodes in tree.merges.tolist():
        a, b = (groups[leaf_of_node[node]] for node in nodes)
        found = [chosen_in.pop(root) for root in (a, b) if root in chosen_in]
        groups.merge(a, b)
        leaf_of_node.append(a)
        if found:
            chosen_in[groups[a]] = found[0]
        if len(found) == 2:
            yield found[0], found[1]
