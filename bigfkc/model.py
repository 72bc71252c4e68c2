"""What a core returns: a model, which gives distances and memberships for new rows, and its cluster tree."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace
from typing import Literal, Self

import numpy as np

from bigfkc.errors import InputError
from bigfkc.kernels.base import Centres, Kernel
from bigfkc.notes import Notes
from bigfkc.numerics.memberships import memberships
from bigfkc.values import Array, Value

COARSE_LEVEL = 100  # the cut that stands in for clusters that are too many to show or judge one by one

Verdict = Literal["clear", "weak", "none"]


@dataclass(frozen=True, eq=False)
class ClusterTree(Value, name="cluster-tree"):
    """A full order of merges over the leaves 0 to L - 1, of which the model's clusters are one cut.

    Parameters
    ----------
    merges : ndarray of shape (n_leaves - 1, 2)
        The two groups that each step joins, finest first. A group is named by any of its leaves or, as in
        SciPy's linkage, by L + the step that made it.
    labels : ndarray of shape (n_leaves,)
        Each leaf's cluster, as the model numbers them.
    levels : tuple of int, optional
        The numbers of clusters that are worth looking at, rising.

    Examples
    --------
    >>> import numpy as np
    >>> from bigfkc import ClusterTree
    >>> tree = ClusterTree(np.array([[0, 1], [2, 3], [0, 2]]), labels=np.array([0, 0, 1, 1]))
    >>> tree.cut(3).tolist()
    [0, 0, 1, 2]
    """

    merges: Array
    labels: Array
    levels: tuple[int, ...] = ()

    @property
    def n_leaves(self) -> int:
        """The number of leaves."""
        return len(self.labels)

    def cut(self, k: int) -> Array:
        """Label each leaf among k clusters, which are numbered in the order of the model's own.

        Parameters
        ----------
        k : int
            The number of clusters.

        Returns
        -------
        ndarray of shape (n_leaves,)
            Each leaf's label.

        Raises
        ------
        InputError
            If k is not between 1 and the number of leaves.
        """
        n = self.n_leaves
        if not 1 <= k <= n:
            raise InputError(f"The tree has {n:,} leaves, so it cannot be cut at {k}. Choose from 1 to {n}.")
        parent = list(range(2 * n))
        for node, pair in enumerate(self.merges[: n - k].tolist(), n):
            for member in pair:
                # Everything on the way up to the member's root now hangs from the new node.
                while member != node:
                    above = parent[member]
                    parent[member] = node
                    member = node if above == member else above
        for node in reversed(range(2 * n)):
            parent[node] = parent[parent[node]]
        roots = np.array(parent[:n])
        # A group's place in the order is that of its first leaf, sorted by cluster and then by number.
        places = np.full(2 * n, n * n)
        np.minimum.at(places, roots, self.labels.astype(np.int64) * n + np.arange(n))
        return np.unique(places[roots], return_inverse=True)[1].astype(np.int32)

    def within(self, leaves: Array, labels: Array) -> Array:
        """Move each row whose leaf lies outside its cluster, as after a tie, to that cluster's first leaf.

        Parameters
        ----------
        leaves : ndarray of shape (n_rows,)
            Each row's leaf.
        labels : ndarray of shape (n_rows,)
            Each row's cluster.

        Returns
        -------
        ndarray of shape (n_rows,)
            Leaves that agree with the labels.
        """
        mismatched = self.labels.take(leaves) != labels
        if not mismatched.any():
            return leaves
        clusters, first_leaves = np.unique(self.labels, return_index=True)  # Some numbers may be empty.
        return np.where(mismatched, first_leaves[np.searchsorted(clusters, labels)], leaves)

    def renumbered(self, order: Array) -> Self:
        """Return the same tree for a model whose clusters have new numbers.

        Parameters
        ----------
        order : ndarray of shape (n_clusters,)
            The new cluster j is the old cluster order[j].

        Returns
        -------
        ClusterTree
            A copy with new labels.
        """
        return replace(self, labels=np.argsort(order).astype(np.int32)[self.labels])


@dataclass(frozen=True)
class Output:
    """An array with an entry for each row, which results, exports and estimators carry under its name.

    Parameters
    ----------
    name : str
        The array's name in a result.
    dtype : str, default "float32"
        Its type.
    shape : tuple of int, optional
        The shape of one row's entry.
    fill : float, default NaN
        The value for a skipped row.
    per_cluster : bool, default False
        Whether it is shaped as the memberships instead. It then follows `top`, and any renumbering.

    Examples
    --------
    >>> from bigfkc import Output
    >>> Output("typicalities", per_cluster=True).dtype
    'float32'
    """

    name: str
    dtype: str = "float32"
    shape: tuple[int, ...] = ()
    fill: float = float("nan")
    per_cluster: bool = False


LEAVES = Output("leaves", "int32", fill=-1)  # every model with a tree declares it


@dataclass(frozen=True, eq=False)
class Answer:
    """All that a model says of some rows, from one search.

    Parameters
    ----------
    sq_distances : ndarray of shape (n_rows, n_clusters)
        Each row's squared distance to each cluster.
    memberships : ndarray of shape (n_rows, n_clusters)
        Each row's share in each cluster.
    outputs : dict of str to ndarray, optional
        An array for each `Output` that the model declares.
    distance_from_data : ndarray of shape (n_rows,), optional
        Finite, on any scale that rises as a row lies farther out. The engine turns it into outlier scores.
        It is calibrated on the fitted points, so one of those must get what a new row like it would.
    listed : int32 ndarray of shape (n_rows, n_listed), optional
        From `Model.shortlisted`. The two tables then have a column for each of these clusters, and a last
        one whose value holds for every cluster that the row does not list.

    Examples
    --------
    >>> import numpy as np
    >>> from bigfkc import Answer
    >>> answer = Answer(np.array([[1.0, 8.0]]), np.array([[0.8, 0.1]]), listed=np.array([[2]]))
    >>> answer.all_memberships(3).tolist()
    [[0.1, 0.1, 0.8]]
    """

    sq_distances: Array
    memberships: Array
    outputs: dict[str, Array] = field(default_factory=dict)
    distance_from_data: Array | None = None
    listed: Array | None = None

    def all_memberships(self, n_clusters: int) -> Array:
        """Return the memberships with a column for every cluster.

        Parameters
        ----------
        n_clusters : int
            The model's number of clusters.

        Returns
        -------
        ndarray of shape (n_rows, n_clusters)
            The memberships.
        """
        if self.listed is None:
            return self.memberships
        table = np.repeat(self.memberships[:, -1:], n_clusters, axis=1)
        np.put_along_axis(table, self.listed, self.memberships[:, :-1], axis=1)
        return table


@dataclass(frozen=True, eq=False)
class Trust(Value, name="trust"):
    """How far a model's clusters can be relied on."""

    # (n_clusters,): the expected Jaccard index with the best match in a fit on another sample, or NaN.
    stability: Array
    structure: Verdict  # whether the data has clusters at all


@dataclass(frozen=True, eq=False, kw_only=True)
class Model(Value, ABC):
    """A fitted model, which a core's author subclasses as a frozen dataclass of plain arrays.

    The engine calls a model from several threads, on a bounded number of rows at a time. A row's result must
    not depend on the other rows in the call.

    Parameters
    ----------
    m : float, default 2.0
        The fuzzifier.
    notes : Notes, optional
        The fit's automatic choices, warnings and learned arrays, for the report.

    Examples
    --------
    >>> from dataclasses import dataclass
    >>> import numpy as np
    >>> from bigfkc import Model
    >>> @dataclass(frozen=True, eq=False)
    ... class Means(Model, name="example-means"):
    ...     centres: np.ndarray
    ...
    ...     @property
    ...     def n_clusters(self):
    ...         return len(self.centres)
    ...
    ...     def sq_distances(self, rows):
    ...         return ((rows[:, None] - self.centres) ** 2).sum(axis=2)
    >>> Means(np.array([[0.0], [4.0]])).memberships(np.array([[1.0]])).round(2).tolist()
    [[0.9, 0.1]]
    """

    m: float = 2.0
    notes: Notes = field(default_factory=Notes)

    @property
    @abstractmethod
    def n_clusters(self) -> int:
        """The number of clusters."""

    @abstractmethod
    def sq_distances(self, rows: Array) -> Array:
        """Return each row's squared distance to each cluster.

        Parameters
        ----------
        rows : ndarray of shape (n_rows, n_features)
            Finite floats.

        Returns
        -------
        ndarray of shape (n_rows, n_clusters)
            Never negative.
        """

    def evaluate(self, rows: Array) -> tuple[Array, Array]:
        """Return squared distances and memberships. Override it if these are not those of fuzzy c-means.

        Parameters
        ----------
        rows : ndarray of shape (n_rows, n_features)
            Finite floats.

        Returns
        -------
        sq_distances : ndarray of shape (n_rows, n_clusters)
            Never negative.
        memberships : ndarray of shape (n_rows, n_clusters)
            Each row sums to 1.
        """
        d2 = self.sq_distances(rows)
        return d2, memberships(d2, self.m)

    def memberships(self, rows: Array) -> Array:
        """Return each row's share in each cluster.

        Parameters
        ----------
        rows : ndarray of shape (n_rows, n_features)
            Finite floats.

        Returns
        -------
        ndarray of shape (n_rows, n_clusters)
            Each row sums to 1.
        """
        return self.evaluate(rows)[1]

    @property
    def outputs(self) -> tuple[Output, ...]:
        """What `answer` gives beside distances and memberships."""
        return ()

    def answer(self, rows: Array) -> Answer:
        """Answer rows for the label pass. Override it to add outputs, or a distance from the data.

        Parameters
        ----------
        rows : ndarray of shape (n_rows, n_features)
            Finite floats.

        Returns
        -------
        Answer
            With a column for every cluster.
        """
        return Answer(*self.evaluate(rows))

    def shortlisted(self, rows: Array, count: int) -> Answer:
        """Answer rows for a pass that keeps only their largest memberships.

        Parameters
        ----------
        rows : ndarray of shape (n_rows, n_features)
            Finite floats.
        count : int
            How many memberships of each row the pass keeps.

        Returns
        -------
        Answer
            It may list a few clusters for each row, and have columns for those alone.
        """
        return self.answer(rows)

    @property
    def is_sparse(self) -> bool:
        """True if `shortlisted` always lists clusters, and a row has no membership in any other."""
        return False

    def briefly(self, rows: Array) -> Answer:
        """Answer rows with every membership, in the smallest tables that hold them.

        Parameters
        ----------
        rows : ndarray of shape (n_rows, n_features)
            Finite floats.

        Returns
        -------
        Answer
            That of `shortlisted` for a sparse model, and otherwise that of `answer`.
        """
        return self.shortlisted(rows, 1) if self.is_sparse else self.answer(rows)

    @property
    def table_bytes(self) -> int:
        """The peak memory of building any large tables, which the model does when it first answers."""
        return 0

    @property
    def centre_points(self) -> Array | None:
        """The centres, of shape (n_clusters, n_features), if they lie in the space of the rows."""
        return None

    @property
    def tree(self) -> ClusterTree | None:
        """The nested clusters, or None. With a tree, declare LEAVES, and give each row its label's leaf."""
        return None

    @property
    def trust(self) -> Trust | None:
        """The clusters' stability and the verdict on structure, or None for a core that cannot say."""
        return None

    def layout(self, rows: Array) -> Array | None:
        """Return a few coordinates for each row, in which the clusters lie apart. The report maps them.

        Parameters
        ----------
        rows : ndarray of shape (n_rows, n_features)
            Finite floats.

        Returns
        -------
        ndarray of shape (n_rows, n_coordinates) or None
            None if the rows themselves will do.
        """
        return None

    def noting(self, notes: Notes) -> Self:
        """Return a copy with further notes.

        Parameters
        ----------
        notes : Notes
            They are added after the model's own.

        Returns
        -------
        Model
            The copy.
        """
        return replace(self, notes=self.notes + notes)


@dataclass(frozen=True, eq=False)
class KernelModel(Model, name="kernel-model"):
    """Fuzzy c-means memberships in centres that lie in a kernel's feature space."""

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
        fits_float32 = 1e-6 < unit < 1e6
        return d2 * (np.float32(unit) if fits_float32 else np.float64(unit))
