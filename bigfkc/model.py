"""What a core returns: a frozen value of plain arrays that gives distances and memberships for new rows.

MERGED cluster_tree: Nested clusters: leaves, and the order in which they merge.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace
from typing import Literal, Self

import numpy as np

from bigfkc.errors import InputError
from bigfkc.kernels.base import Centres, Kernel
from bigfkc.notes import Notes
from bigfkc.numerics.memberships import memberships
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


@dataclass(frozen=True)
class Output:
    """An array with an entry for each row, which results, exports and estimators carry under its name."""

    name: str
    dtype: str = "float32"
    shape: tuple[int, ...] = ()  # of one row's entry
    fill: float = float("nan")  # for a skipped row
    per_cluster: bool = False  # shaped as memberships instead: it follows --top, and any renumbering


LEAVES = Output("leaves", "int32", fill=-1)  # every model with a tree declares it


@dataclass(frozen=True, eq=False)
class Answer:
    """All that a model says of some rows, from one search."""

    sq_distances: Array  # (n_rows, n_clusters)
    memberships: Array
    outputs: dict[str, Array] = field(default_factory=dict)  # one for each that the model declares
    # (n_rows,), finite, on any scale that rises as a row lies farther out; the engine turns it into outlier
    # scores. It is calibrated on the fitted points, so one of those must get what a new row like it would.
    distance_from_data: Array | None = None
    # (n_rows, n_listed) int32, from `Model.shortlisted`. The two tables then have a column for each of these
    # clusters, and a last one whose value holds for every cluster that the row does not list.
    listed: Array | None = None

    def all_memberships(self, n_clusters: int) -> Array:
        """With a column for every cluster."""
        if self.listed is None:
            return self.memberships
        table = np.repeat(self.memberships[:, -1:], n_clusters, axis=1)
        np.put_along_axis(table, self.listed, self.memberships[:, :-1], axis=1)
        return table


Verdict = Literal["clear", "weak", "none"]


@dataclass(frozen=True, eq=False)
class Trust(Value, name="trust"):
    """How far a model's clusters can be relied on."""

    # (n_clusters,): the expected Jaccard index with the best match in a fit on another sample, or NaN.
    stability: Array
    structure: Verdict  # whether the data has clusters at all


@dataclass(frozen=True, eq=False, kw_only=True)
class Model(Value, ABC):
    """Subclass it as a frozen dataclass. Rows are finite floats of shape (n_rows, n_features).

    The engine calls a model from several threads, on a bounded number of rows at a time. A row's result must
    not depend on the other rows in the call.
    """

    m: float = 2.0
    notes: Notes = field(default_factory=Notes)

    @property
    @abstractmethod
    def n_clusters(self) -> int: ...

    @abstractmethod
    def sq_distances(self, rows: Array) -> Array:
        """Shape (n_rows, n_clusters), never negative."""

    def evaluate(self, rows: Array) -> tuple[Array, Array]:
        """Squared distances and memberships. Override it if memberships are not those of fuzzy c-means."""
        d2 = self.sq_distances(rows)
        return d2, memberships(d2, self.m)

    def memberships(self, rows: Array) -> Array:
        """Shape (n_rows, n_clusters); each row sums to 1."""
        return self.evaluate(rows)[1]

    @property
    def outputs(self) -> tuple[Output, ...]:
        """What `answer` gives beside distances and memberships."""
        return ()

    def answer(self, rows: Array) -> Answer:
        """What the label pass calls. Override it to add outputs, or a distance from the data."""
        return Answer(*self.evaluate(rows))

    def shortlisted(self, rows: Array, count: int) -> Answer:
        """For a pass that keeps only each row's `count` largest memberships, and so may list few clusters."""
        return self.answer(rows)

    @property
    def is_sparse(self) -> bool:
        """True if `shortlisted` always lists clusters, and a row has no membership in any other."""
        return False

    def briefly(self, rows: Array) -> Answer:
        """Every membership, in the smallest tables that hold them."""
        return self.shortlisted(rows, 1) if self.is_sparse else self.answer(rows)

    @property
    def table_bytes(self) -> int:
        """The peak of making any large tables, which it does when it first answers."""
        return 0

    @property
    def centre_points(self) -> Array | None:
        """(n_clusters, n_features), if the clusters have centres among the rows."""
        return None

    @property
    def tree(self) -> ClusterTree | None:
        """With a tree, declare LEAVES, and put each row in a leaf of its cluster of largest membership."""
        return None

    @property
    def trust(self) -> Trust | None:
        """None for a core that cannot say."""
        return None

    def layout(self, rows: Array) -> Array | None:
        """A few coordinates for each row, in which the clusters lie apart. The report maps them."""
        return None

    def noting(self, notes: Notes) -> Self:
        return replace(self, notes=self.notes + notes)


@dataclass(frozen=True, eq=False)
class KernelModel(Model, name="kernel-model"):
    kernel: Kernel
    centres: Centres

    @property
    def n_clusters(self) -> int:
        return self.centres.n_clusters

    def sq_distances(self, rows: Array) -> Array:
        return self._in_kernel_units(self.centres.sq_distances(rows))

    def evaluate(self, rows: Array) -> tuple[Array, Array]:
        d2 = self.centres.sq_distances(rows)
        return self._in_kernel_units(d2), memberships(d2, self.m)

    def _in_kernel_units(self, d2: Array) -> Array:
        unit = self.centres.sq_unit
        if unit == 1:
            return d2
        return d2 * (np.float32(unit) if 1e-6 < unit < 1e6 else np.float64(unit))
