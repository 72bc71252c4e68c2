"""The partitions that are described: a result's own labels, and any other cuts of its tree."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np

from bigfkc.errors import InputError
from bigfkc.jobs.result import Result
from bigfkc.model import COARSE_LEVEL
from bigfkc.numerics.memberships import largest
from bigfkc.options import MOST_DENSE_CLUSTERS
from bigfkc.values import Array


@dataclass(frozen=True, eq=False)
class Levels:
    """Partitions, each a table from the values of one stored array to its clusters.

    Rows are counted once, by the finest partition, of whose clusters every level's are unions.
    """

    array: str  # "labels" or "leaves"
    tables: dict[int, Array]  # by number of clusters
    own: Array  # the table of the stored labels, whose clusters the memberships belong to
    n_own: int  # their numbers, with any that an edit has freed

    @classmethod
    def of(cls, result: Result, cuts: list[int], *, with_own: bool = False) -> Self:
        """These cuts of the tree, or if there are none, the result's own clusters."""
        k = result.report["n_clusters"]
        if not cuts:
            return cls("labels", {k: np.arange(k)}, np.arange(k), k)
        if (tree := result.tree) is None:
            raise InputError(
                f"{result.path} has no cluster tree, so it has no levels. Leave --level out, or fit it again "
                "with this version of bigfkc and the graph kernel."
            )
        tables = {level: tree.cut(level) for level in cuts} | (
            {own_level_of(tree.labels): tree.labels} if with_own else {}
        )
        return cls("leaves", dict(sorted(tables.items())), tree.labels, k)

    @property
    def finest(self) -> int:
        """The number of clusters in the finest partition."""
        return len(self._finest[0])

    @cached_property
    def own_level(self) -> int:
        return own_level_of(self.own)

    def width(self, level: int) -> int:
        """How many numbers the level's clusters have."""
        is_stored = np.array_equal(self.tables[level], self.own)
        return self.n_own if is_stored else level

    def own_numbers(self, level: int) -> dict[int, int]:
        """The result's own number for each cluster, at the one level whose clusters are the result's own."""
        if level != self.own_level:
            return {}
        return {cluster: own for own, cluster in enumerate(self._joins[level].tolist()) if cluster >= 0}

    def clusters(self, stored: Array) -> Array:
        """Each row's cluster in the finest partition, or -1 for a row that has none."""
        return self._finest[1][stored]

    def parents(self, level: int) -> Array:
        """The cluster at `level` of each cluster of the finest partition."""
        return self.tables[level][self._finest[0]]

    def has_certainty(self, level: int) -> Array:
        """Which clusters are unions of the result's own. No membership says which part of one a row is in."""
        parts = self.tables[level][self._joins[level][self.own] < 0]
        return ~np.isin(np.arange(self.width(level)), parts)

    def certainties(self, level: int, clusters: Array, u: Array, owners: Array | None = None) -> Array:
        """Each row's membership of its cluster at `level`: the sum over the own clusters that it joins.

        `clusters` are of the finest partition, and `owners` are those of `u` if only some were kept. In a
        cluster that has no certainty, it is the membership of the whole that the cluster is a part of.
        """
        if level >= self.own_level:
            return largest(np.ascontiguousarray(u, np.float32), 1)[0][:, 0]
        joins = self._joins[level]
        inside = (joins if owners is None else joins[owners]) == self.parents(level)[clusters, None]
        return np.einsum("ij,ij->i", u, inside.astype(u.dtype)).clip(max=1)

    @cached_property
    def _finest(self) -> tuple[Array, Array]:
        """A stored value of each of its clusters, and its table, which ends with an entry for -1."""
        paths = np.transpose(list(reversed(self.tables.values())))
        _, first, table = np.unique(paths, axis=0, return_index=True, return_inverse=True)
        return first, np.append(table, -1).astype(np.int32)

    @cached_property
    def _joins(self) -> dict[int, Array]:
        """By level, the cluster that holds each of the result's own, or -1 if the level splits it."""
        joins = {level: np.full(self.n_own, -1, np.int32) for level in self.tables}
        for level, holders in joins.items():
            holders[self.own] = table = self.tables[level]
            holders[self.own[holders[self.own] != table]] = -1
        return joins


def coarse_level_of(result: Result) -> int | None:
    """The level that is described in place of more clusters than anybody could read about."""
    if result.report["n_clusters"] <= MOST_DENSE_CLUSTERS or (tree := result.tree) is None:
        return None
    return min(COARSE_LEVEL, tree.n_leaves)


def own_level_of(labels: Array) -> int:
    """The cut of a tree that gives its leaves these labels. After an edit it is less than `n_clusters`."""
    return len(np.unique(labels))


def indicator(groups: Array, n_groups: int) -> Any:
    """The sparse matrix (n_groups, len(groups)) that sums the rows of another by group."""
    from scipy.sparse import csr_array

    ones = np.ones(len(groups), np.int64)
    return csr_array((ones, (groups, np.arange(len(groups)))), shape=(n_groups, len(groups)))
