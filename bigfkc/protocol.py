"""The interface between strategies and cores. A strategy knows a core by nothing but this file."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol, runtime_checkable

import numpy as np

from bigfkc.model import Model
from bigfkc.neighbours.codebook import Codebook
from bigfkc.numerics.centring import Centring
from bigfkc.numerics.coreset import Coreset
from bigfkc.stages import Stages
from bigfkc.values import Array, Value


def _no_pairs() -> Array:
    return np.empty((0, 2), np.int64)


@dataclass(frozen=True, eq=False)
class Hints(Value, name="hints"):
    """Sparse supervision: pairs of rows that belong together or apart, and rows of known clusters.

    Users name rows of the whole input. In a `Problem`, the numbers index its points.

    Parameters
    ----------
    should_link : ndarray of shape (n_pairs, 2), optional
        Pairs of rows that belong together.
    should_not_link : ndarray of shape (n_pairs, 2), optional
        Pairs of rows that belong apart.
    known_labels : ndarray of shape (n_known, 2), optional
        Pairs of a row and its cluster.

    Examples
    --------
    >>> import numpy as np
    >>> from bigfkc import Hints
    >>> Hints(should_link=np.array([[0, 1], [1, 2]])).satisfied(np.array([0, 0, 1]))
    0.5
    """

    should_link: Array = field(default_factory=_no_pairs)
    should_not_link: Array = field(default_factory=_no_pairs)
    known_labels: Array = field(default_factory=_no_pairs)

    @property
    def kinds(self) -> frozenset[str]:
        """The names of the fields that hold anything."""
        return frozenset(name for name, pairs in vars(self).items() if len(pairs))

    @property
    def rows(self) -> Array:
        """Every row that is named, sorted."""
        named = np.r_[self.should_link.ravel(), self.should_not_link.ravel(), self.known_labels[:, 0]]
        return np.unique(named)

    def compacted(self) -> "Hints":
        """Replace each row's number by its position in `rows`.

        Returns
        -------
        Hints
            The same hints, for a table of the named rows alone.
        """
        position = self.rows.searchsorted
        known = np.c_[position(self.known_labels[:, 0]), self.known_labels[:, 1]]
        return Hints(position(self.should_link), position(self.should_not_link), known)

    def satisfied(self, labels: Array) -> float:
        """Return the share of the hints that some labels keep.

        Parameters
        ----------
        labels : ndarray of shape (n_rows,)
            Each row's cluster.

        Returns
        -------
        float
            From 0 to 1, and 1 if there are no hints.
        """
        linked = labels[self.should_link]
        separated = labels[self.should_not_link]
        is_kept = np.r_[
            linked[:, 0] == linked[:, 1],
            separated[:, 0] != separated[:, 1],
            labels[self.known_labels[:, 0]] == self.known_labels[:, 1],
        ]
        return float(is_kept.mean()) if len(is_kept) else 1.0


@dataclass(frozen=True, eq=False)
class Problem:
    """Weighted points to cluster in memory. It may gain fields, so build it with keywords.

    Parameters
    ----------
    points : ndarray of shape (n_points, n_features)
        Finite float32 or float64, with at least `n_clusters` distinct rows.
    weights : ndarray of shape (n_points,)
        Positive. A weight acts as that many repeats.
    n_clusters : int
        How many clusters to find. With `cluster_range`, it is the fewest.
    hints : Hints, optional
        Supervision, whose numbers index the points.
    scatter : ndarray of shape (n_points,), optional
        The mean squared distance from each point to the rows that it stands for.
    representative : bool, default True
        False when the points are one part of the data. Widths and m should then be taken from `start`.
    final : bool, default True
        False when the model only guides a later fit, and deserves less effort.
    loyalty : float, default 0
        By what share of its objective a fresh start must beat the one from `start` to replace it.
    initial : callable, optional
        Gives any points memberships to begin with. An update that adds clusters sets it, since `start` then
        has too few.
    n_rows : int, default 0
        How many rows the model will label.
    cluster_range : tuple of (int, int), optional
        The fewest and the most clusters, for a core that chooses their number.
    min_cluster_size : float, optional
        The least weight of a chosen cluster. None leaves it to the core.
    stages : Stages, optional
        The run's progress, checkpoints and workers.

    Examples
    --------
    >>> import numpy as np
    >>> from bigfkc import Problem
    >>> problem = Problem(points=np.eye(3), weights=np.ones(3), n_clusters=2)
    >>> problem.final
    True
    """

    points: Array
    weights: Array
    n_clusters: int
    hints: Hints = field(default_factory=Hints)
    scatter: Array | None = None
    representative: bool = True
    final: bool = True
    loyalty: float = 0.0
    initial: Callable[[Array], Array] | None = None
    n_rows: int = 0
    cluster_range: tuple[int, int] | None = None
    min_cluster_size: float | None = None
    stages: Stages = field(default_factory=Stages)

    @property
    def data(self) -> Coreset:
        """The points, weights and scatter as one coreset."""
        scatter = np.zeros(len(self.points)) if self.scatter is None else self.scatter
        return Coreset(self.points, self.weights, scatter)


class Core(ABC):
    """An in-memory clusterer. It holds only settings, and is pickled to reach Dask workers.

    "Writing a core" in the manual has a whole one, which its tests run.
    """

    @abstractmethod
    def fit(self, problem: Problem, *, start: Model | None, rng: np.random.Generator) -> Model:
        """Cluster the points.

        Parameters
        ----------
        problem : Problem
            The weighted points, and how many clusters to find.
        start : Model or None
            An earlier model of this core, to go on from.
        rng : numpy.random.Generator
            The only source of randomness.

        Returns
        -------
        Model
            The fitted model.
        """

    def memory(self, n_points: int, n_features: int, n_clusters: int) -> int:
        """Bound the peak memory of `fit`, without the problem's own arrays.

        Parameters
        ----------
        n_points, n_features : int
            The shape of the problem's points.
        n_clusters : int
            The number of clusters, or the top of their range.

        Returns
        -------
        int
            Bytes.
        """
        copies_of_points = 2 * n_features
        tables_of_memberships = 6 * n_clusters
        return 8 * n_points * (copies_of_points + tables_of_memberships)

    def task_memory(self, n_points: int, n_features: int) -> int:
        """Bound the peak memory of one call that `fit` gives to `Stages.spread`.

        Parameters
        ----------
        n_points, n_features : int
            The shape of the problem's points.

        Returns
        -------
        int
            Bytes, with all that `fit` holds meanwhile.
        """
        return 0

    @property
    def name(self) -> str:
        """What reports and errors call it."""
        return type(self).__name__

    @property
    def sample_size(self) -> int:
        """How many points it does well with, in reasonable time: the default size of a sample."""
        return 10_000

    @property
    def chooses_n_clusters(self) -> bool:
        """True if `fit` obeys `Problem.cluster_range`.

        It notes a Choice named "n_clusters", any doubt as a warning, and under `learned["sweep"]` the rows
        (k, score) that it weighed. Its sample keeps `sample_size` whatever k is, and holds the rare rows.
        """
        return False

    @property
    def accepted_hints(self) -> frozenset[str]:
        """The fields of `Hints` that it obeys."""
        return frozenset()

    @property
    def wants_unit_rows(self) -> bool:
        """True if only a row's direction matters, so rows must be normalised before they are averaged."""
        return False

    @property
    def takes_dissimilarities(self) -> bool:
        """True if the points are a square matrix of dissimilarities, which cannot be sampled or scaled."""
        return False


@runtime_checkable
class Refinable(Protocol):
    """A core that can take one step of its iteration over rows that it never holds at once."""

    @property
    def refinable(self) -> bool: ...

    def sums(self, model: Model, rows: Array, weights: Array) -> Array:
        """Return what these rows add to the next step. The sums of separate rows add up."""

    def refine(self, model: Model, sums: Array) -> Model:
        """Take the step, given the sums of all the rows."""


@runtime_checkable
class Quantising(Protocol):
    """A core whose clusters are the cells of a codebook, which a strategy can improve on all the rows."""

    @property
    def balanced(self) -> bool: ...

    def seed_codebook(
        self, sample: Coreset, n_clusters: int, rng: np.random.Generator, stages: Stages
    ) -> Codebook:
        """Choose the first centres, from centred points that are all distinct."""

    def model(self, frame: Centring, codebook: Codebook, weights: Array, points: Array) -> Model:
        """Build the model of a codebook, given its clusters' weights and a few centred rows."""


@dataclass(frozen=True, eq=False)
class NewRows:
    """The new rows that an update has drawn and labelled, for a model that is to be extended."""

    rows: Coreset  # drawn from the new ones
    labels: Array  # (n,): the model's own, or the number of a new cluster
    uncovered: Array  # (n,): true beyond the fitted rows, except for lone rows, and in every new cluster
    n_clusters: int  # the new ones included
    remembered: Coreset  # earlier rows, with the weight that decay has left them, and then `rows`
    remembered_labels: Array
    forgets: bool = False  # whether there is any decay


@runtime_checkable
class Extensible(Protocol):
    """A core that can extend a model to new rows without fitting it again."""

    def can_extend(self, model: Model) -> bool: ...

    def extend(self, model: Model, arrivals: NewRows, rng: np.random.Generator) -> Model: ...
