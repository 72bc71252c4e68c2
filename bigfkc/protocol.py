"""The seam between strategies and cores. A strategy knows a core by nothing but this file."""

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
    """Sparse supervision. Users name rows of the whole input; in a Problem, the numbers index its points."""

    should_link: Array = field(default_factory=_no_pairs)  # (n_pairs, 2)
    should_not_link: Array = field(default_factory=_no_pairs)  # (n_pairs, 2)
    known_labels: Array = field(default_factory=_no_pairs)  # (n_known, 2): row, cluster

    @property
    def kinds(self) -> frozenset[str]:
        """The names of the fields that hold anything."""
        return frozenset(name for name, pairs in vars(self).items() if len(pairs))

    @property
    def rows(self) -> Array:
        """Every row that is named, sorted."""
        return np.unique(
            np.r_[self.should_link.ravel(), self.should_not_link.ravel(), self.known_labels[:, 0]]
        )

    def compacted(self) -> "Hints":
        """The same hints, with each row replaced by its position in `rows`."""
        position = self.rows.searchsorted
        known = np.c_[position(self.known_labels[:, 0]), self.known_labels[:, 1]]
        return Hints(position(self.should_link), position(self.should_not_link), known)

    def satisfied(self, labels: Array) -> float:
        """The share of the hints that these labels keep."""
        link, apart, known = labels[self.should_link], labels[self.should_not_link], self.known_labels
        kept = np.r_[link[:, 0] == link[:, 1], apart[:, 0] != apart[:, 1], labels[known[:, 0]] == known[:, 1]]
        return float(kept.mean()) if len(kept) else 1.0


@dataclass(frozen=True, eq=False)
class Problem:
    """Weighted points to cluster in memory. It may gain fields, so build it with keywords."""

    points: Array  # (n, n_features), finite float32 or float64, with at least n_clusters distinct rows
    weights: Array  # (n,), positive; a weight acts as that many repeats
    n_clusters: int
    hints: Hints = field(default_factory=Hints)
    scatter: Array | None = None  # (n,): mean squared distance from each point to the rows it stands for
    # False when the points are one part of the data. Widths and m should then be taken from `start`.
    representative: bool = True
    # False when the model only guides a later fit, and deserves less effort.
    final: bool = True
    # By what share of its objective a fresh start must beat the one from `start` to replace it.
    loyalty: float = 0.0
    # When an update adds clusters, `start` has too few. This gives any points memberships to begin with.
    initial: Callable[[Array], Array] | None = None
    n_rows: int = 0  # how many rows the model will label
    # For a core that chooses: the fewest and the most clusters. `n_clusters` is then the fewest.
    cluster_range: tuple[int, int] | None = None
    min_cluster_size: float | None = None  # as a weight; None leaves it to the core
    stages: Stages = field(default_factory=Stages)

    @property
    def data(self) -> Coreset:
        scatter = np.zeros(len(self.points)) if self.scatter is None else self.scatter
        return Coreset(self.points, self.weights, scatter)


class Core(ABC):
    """An in-memory clusterer. It holds only settings, and is pickled to reach Dask workers."""

    @abstractmethod
    def fit(self, problem: Problem, *, start: Model | None, rng: np.random.Generator) -> Model:
        """Cluster the points. `start` is an earlier model of this core; `rng` is the only randomness."""

    def memory(self, n_points: int, n_features: int, n_clusters: int) -> int:
        """Peak bytes of `fit`, the problem's own arrays left out. For a range, n_clusters is its top."""
        return 8 * n_points * (2 * n_features + 6 * n_clusters)

    def task_memory(self, n_points: int, n_features: int) -> int:
        """Peak bytes of one call that `fit` gives to `Stages.spread`, with all that `fit` holds meanwhile."""
        return 0

    @property
    def name(self) -> str:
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
        """The fields of Hints that it obeys."""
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
        """What these rows add to the next step. The sums of separate rows add up."""

    def refined(self, model: Model, sums: Array) -> Model: ...


@runtime_checkable
class Quantising(Protocol):
    """A core whose clusters are the cells of a codebook, which a strategy can improve on all the rows."""

    @property
    def balanced(self) -> bool: ...

    def seeded(self, sample: Coreset, n_clusters: int, rng: np.random.Generator, stages: Stages) -> Codebook:
        """From framed points that are all distinct."""

    def model(self, frame: Centring, codebook: Codebook, weights: Array, points: Array) -> Model:
        """`weights` are the clusters', and `points` a few framed rows."""


@dataclass(frozen=True, eq=False)
class Arrivals:
    """What an update has found, for a model that is to be extended."""

    rows: Coreset  # drawn from the new ones
    labels: Array  # (n,): the model's own, or the number of a new cluster
    uncovered: Array  # (n,): beyond the fitted rows, but not alone there. Every new cluster's rows are
    n_clusters: int  # the new ones included
    remembered: Coreset  # earlier rows, with the weight that decay has left them, and then `rows`
    remembered_labels: Array
    forgets: bool = False  # whether there is any decay


@runtime_checkable
class Extensible(Protocol):
    """A core that can take a model on to new rows without fitting it again."""

    def extends(self, model: Model) -> bool: ...

    def extended(self, model: Model, arrivals: Arrivals, rng: np.random.Generator) -> Model: ...
