"""Nested clusters: leaves, and the order in which they merge."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from bigfkc.errors import InputError
from bigfkc.values import Array, Value

COARSE_LEVEL = 100  # the cut that stands for very many clusters, where each cannot be shown or judged


@dataclass(frozen=True, eq=False)
class ClusterTree(Value, name="cluster-tree"):
    """A full order of merges over the leaves 0 to L - 1. The model's clusters are one of its cuts."""

    # (L - 1, 2) integers, finest first: the two groups that each step joins. A group is named by any of its
    # leaves or, as in SciPy's linkage, by L + the step that made it.
    merges: Array
    labels: Array  # (L,): each leaf's cluster, as the model numbers them
    levels: tuple[int, ...] = ()  # the numbers of clusters worth looking at, rising

    @property
    def n_leaves(self) -> int:
        return len(self.labels)

    def cut(self, k: int) -> Array:
        """Each leaf's label among k clusters, which are numbered in the order of the model's own."""
        n = self.n_leaves
        if not 1 <= k <= n:
            raise InputError(f"The tree has {n:,} leaves, so it cannot be cut at {k}. Choose from 1 to {n}.")
        parent = list(range(2 * n))
        for node, pair in enumerate(self.merges[: n - k].tolist(), n):
            for member in pair:
                while member != node:  # everything on the way up now hangs from the new node
                    parent[member], member = node, node if parent[member] == member else parent[member]
        for node in reversed(range(2 * n)):
            parent[node] = parent[parent[node]]
        groups, first = np.array(parent[:n]), np.full(2 * n, n * n)
        np.minimum.at(first, groups, self.labels.astype(np.int64) * n + np.arange(n))
        return np.unique(first[groups], return_inverse=True)[1].astype(np.int32)

    def within(self, leaves: Array, labels: Array) -> Array:
        """Rows' leaves, where a row whose memberships tie the other way moves to its cluster's first leaf."""
        if not (astray := self.labels.take(leaves) != labels).any():
            return leaves
        return np.where(astray, np.unique(self.labels, return_index=True)[1][labels], leaves)

    def renumbered(self, order: Array) -> Self:
        """The same tree, for a model whose cluster j is the old cluster order[j]."""
        return replace(self, labels=np.argsort(order).astype(np.int32)[self.labels])
