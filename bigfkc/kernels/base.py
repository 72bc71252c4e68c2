"""The three roles of a kernel: the function itself, a set of points in its space, and centres there."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np

from bigfkc.notes import Notes
from bigfkc.numerics.coreset import Coreset
from bigfkc.values import Array, Value


@dataclass(frozen=True, eq=False)
class KernelSettings:
    """What a kernel is fitted for. None asks for an automatic choice."""

    n_clusters: int
    gamma: float | None = None
    landmarks: int | None = None
    degree: int = 3
    coef0: float = 1.0


class Centres(Value, ABC):
    """Cluster centres that new rows can be compared with."""

    @property
    @abstractmethod
    def n_clusters(self) -> int: ...

    @abstractmethod
    def sq_distances(self, rows: Array) -> Array:
        """Shape (n_rows, n_clusters), float32, in multiples of `sq_unit`."""

    @property
    def sq_unit(self) -> float:
        return 1.0

    def features(self, rows: Array) -> Array:
        """Coordinates in which a centre is the weighted mean of its rows. `approx` needs them."""
        raise NotImplementedError

    def moved_to(self, means: Array) -> "Centres":
        """The centres at these means of `features`, one row for each cluster."""
        raise NotImplementedError

    def for_labelling(
        self, data: Coreset, m: float, landmarks: int | None, n_rows: int, rng: np.random.Generator
    ) -> tuple["Centres", Notes]:
        """These centres in the form that labels `n_rows` rows fastest, within the cap on landmarks."""
        return self, Notes()


class Space(ABC):
    """A fixed set of points in a kernel's feature space. Centres are held in the space's own form."""

    sq_unit: float = 1.0
    portable_centres: ClassVar[bool] = False  # whether centres mean the same in a subset of the points

    @abstractmethod
    def centres(self, mass: Array) -> Array:
        """The centres Σ_i mass[i, j] φ(x_i), for masses (n, n_clusters) whose columns sum to 1."""

    @abstractmethod
    def sq_distances(self, centres: Array) -> Array:
        """From each point to each centre: (n, n_clusters)."""

    @abstractmethod
    def to_points(self, indices: Array) -> Array:
        """Squared distances from each point to some of them: (n, len(indices))."""

    @abstractmethod
    def subset(self, indices: Array) -> "Space": ...

    @abstractmethod
    def extended(self, centres: Array) -> Centres:
        """The centres, for rows outside this set."""


class Kernel(Value, ABC):
    """A kernel whose width, scaling and landmarks are settled."""

    sample_size: ClassVar[int] = 10_000  # the default
    parameters: ClassVar[tuple[str, ...]] = ()  # fields of KernelSettings, beyond landmarks, that it obeys

    @classmethod
    @abstractmethod
    def fit(cls, data: Coreset, request: KernelSettings, rng: np.random.Generator) -> tuple[Self, Notes]: ...

    @classmethod
    @abstractmethod
    def memory(cls, n_points: int, n_features: int, request: KernelSettings) -> int:
        """Peak bytes of `fit` and `space`, the points themselves left out."""

    @abstractmethod
    def space(self, data: Coreset, request: KernelSettings, rng: np.random.Generator) -> Space: ...
