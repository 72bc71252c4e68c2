"""The partitions that are described: a result's labels, and other cuts of its tree.

A *level* is a partition, named by its number of clusters. The *fitted* clusters are those of the result's
labels and memberships. The *finest* partition is the one that every level's clusters are unions of.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np

from bigfkc.errors import InputError
from bigfkc.jobs.result import Result
from bigfkc.model import COARSE_LEVEL
from bigfkc.numerics.memberships import find_largest
from bigfkc.options import MAX_DENSE_CLUSTERS
from bigfkc.values import Array


@dataclass(frozen=True, eq=False)
class Levels:
    """Several partitions, each given as a table from the values of one stored array to clusters.

    Rows are counted only once, by the finest partition, and the counts are then summed for each level.
    """

    array_name: str  # "labels" or "leaves"
    tables: dict[int, Array]  # by level
    fitted_table: Array  # the table that gives the fitted clusters
    n_fitted: int  # includes any cluster numbers that an edit has freed

    @classmethod
    def from_result(cls, result: Result, cuts: list[int], *, with_fitted: bool = False) -> Self:
        """Use these cuts of the result's tree, or the fitted clusters if `cuts` is empty."""
        k = result.report["n_clusters"]
        if not cuts:
            return cls("labels", {k: np.arange(k)}, np.arange(k), k)
        if (tree := result.tree) is None:
            raise InputError(
                f"{result.path} has no cluster tree, so it has no levels. Leave --level out, or fit it again "
                "with this version of bigfkc and the graph kernel."
            )
        tables = {level: tree.cut(level) for level in cuts}
        if with_fitted:
            tables[find_fitted_level(tree.labels)] = tree.labels
        return cls("leaves", dict(sorted(tables.items())), tree.labels, k)

    @property
    def n_finest(self) -> int:
        """The number of clusters in the finest partition."""
        return len(self._finest[0])

    @cached_property
    def fitted_level(self) -> int:
        return find_fitted_level(self.fitted_table)

    def count_clusters(self, level: int) -> int:
        """Count the cluster numbers at this level, including any that an edit has freed."""
        is_fitted = np.array_equal(self.tables[level], self.fitted_table)
        return self.n_fitted if is_fitted else level

    def map_to_fitted(self, level: int) -> dict[int, int]:
        """Map each cluster that the level shares with the result, whole and alone, to its number there."""
        pairs = np.unique(np.c_[self.tables[level], self.fitted_table], axis=0)
        clusters, fitted = pairs.T
        is_one_to_one = (np.bincount(clusters)[clusters] == 1) & (np.bincount(fitted)[fitted] == 1)
        return dict(pairs[is_one_to_one].tolist())

    def find_finest(self, stored_values: Array) -> Array:
        """Return each row's cluster in the finest partition, or -1 for a row that has none."""
        return self._finest[1][stored_values]

    def find_parents(self, level: int) -> Array:
        """Return the cluster at `level` that contains each cluster of the finest partition."""
        return self.tables[level][self._finest[0]]

    def has_certainty(self, level: int) -> Array:
        """Mark the clusters that are unions of fitted ones. A part of a fitted cluster has no memberships."""
        is_split = self._containers[level][self.fitted_table] < 0
        return ~np.isin(np.arange(self.count_clusters(level)), self.tables[level][is_split])

    def compute_certainties(self, level: int, finest: Array, u: Array, listed: Array | None = None) -> Array:
        """Return each row's membership of its cluster at `level`, summed over the fitted clusters in it.

        `finest` holds the rows' finest clusters. If only the top memberships were kept, `listed` holds the
        cluster of each entry of `u`. A row in a part of a fitted cluster gets its membership of the whole.
        """
        if level >= self.fitted_level:
            return find_largest(np.ascontiguousarray(u, np.float32), 1)[0][:, 0]
        containers = self._containers[level]
        labels = self.find_parents(level)[finest, None]
        inside = (containers if listed is None else containers[listed]) == labels
        return np.einsum("ij,ij->i", u, inside.astype(u.dtype)).clip(max=1)

    @cached_property
    def _finest(self) -> tuple[Array, Array]:
        """One stored value from each finest cluster, and the finest table, whose last entry is for -1."""
        paths = np.transpose(list(reversed(self.tables.values())))
        _, first, table = np.unique(paths, axis=0, return_index=True, return_inverse=True)
        return first, np.append(table, -1).astype(np.int32)

    @cached_property
    def _containers(self) -> dict[int, Array]:
        """For each level, the cluster that contains each fitted cluster, or -1 if the level splits it."""
        by_level = {}
        for level, table in self.tables.items():
            containers = np.full(self.n_fitted, -1, np.int32)
            containers[self.fitted_table] = table
            is_split = containers[self.fitted_table] != table
            containers[self.fitted_table[is_split]] = -1
            by_level[level] = containers
        return by_level


def choose_coarse_level(result: Result) -> int | None:
    """Return the level to describe if the result has too many clusters to read about, or else None."""
    if result.report["n_clusters"] <= MAX_DENSE_CLUSTERS or (tree := result.tree) is None:
        return None
    return min(COARSE_LEVEL, tree.n_leaves)


def find_fitted_level(labels: Array) -> int:
    """Return the level that gives a tree's leaves these labels. After an edit it is below `n_clusters`."""
    return len(np.unique(labels))


def make_indicator(groups: Array, n_groups: int) -> Any:
    """Return the sparse matrix (n_groups, len(groups)) that sums the rows of another matrix by group."""
    from scipy.sparse import csr_array

    ones = np.ones(len(groups), np.int64)
    return csr_array((ones, (groups, np.arange(len(groups)))), shape=(n_groups, len(groups)))
