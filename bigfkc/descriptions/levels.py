"""The partitions that are described: a result's own labels, and any other cuts of its tree."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from bigfkc.values import Array


@dataclass(frozen=True, eq=False)
class Levels:
    """Nested partitions, each a table from the values of one stored array to its clusters."""

    array: str  # "labels" or "leaves"
    tables: dict[int, Array]  # by number of clusters
    own: Array  # the table of the stored labels, whose clusters the memberships belong to

    @classmethod
    def only(cls, n_clusters: int) -> Self:
        return cls("labels", {n_clusters: np.arange(n_clusters)}, np.arange(n_clusters))

    @property
    def finest(self) -> int:
        return max(self.tables)

    def clusters(self, stored: Array) -> Array:
        """Each row's cluster in the finest partition, or -1 for a skipped row."""
        return np.append(self.tables[self.finest], -1).astype(np.int32)[stored]

    def parents(self, level: int) -> Array:
        """The cluster at `level` of each cluster of the finest partition."""
        parents = np.zeros(self.finest, np.int32)
        parents[self.tables[self.finest]] = self.tables[level]
        return parents

    def parents_of_own(self, level: int) -> Array | None:
        """The same for the clusters of the stored labels, unless `level` is no coarser than those."""
        if level > self.own.max():
            return None
        parents = np.zeros(self.own.max() + 1, np.int32)
        parents[self.own] = self.tables[level]
        return parents


def indicator(groups: Array, n_groups: int) -> Any:
    """The sparse matrix (n_groups, len(groups)) that sums the rows of another by group."""
    from scipy.sparse import csr_array

    ones = np.ones(len(groups), np.int64)
    return csr_array((ones, (groups, np.arange(len(groups)))), shape=(n_groups, len(groups)))
