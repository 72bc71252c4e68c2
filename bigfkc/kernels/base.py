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
    """The settings that a kernel is fitted with. None asks for an automatic choice."""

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
        """Return float32 squared distances of shape (n_rows, n_clusters), in multiples of `sq_unit`."""

    @property
    def sq_unit(self) -> float:
        return 1.0

    def features(self, rows: Array) -> Array:
        """Return coordinates in which a centre is the weighted mean of its rows, as `approx` requires."""
        raise NotImplementedError

    def move_to(self, means: Array) -> "Centres":
        """Return centres at these means of `features`, which have one row for each cluster."""
        raise NotImplementedError

    def reduce_landmarks(
        self, data: Coreset, m: float, landmarks: int | None, n_rows: int, rng: np.random.Generator
    ) -> tuple["Centres", Notes]:
        """Return these centres in the form that labels `n_rows` rows fastest, within the cap on landmarks."""
        return self, Notes()


class Space(ABC):
    """A fixed set of points in a kernel's feature space. Each kind of space has its own form of centres."""

    sq_unit: float = 1.0
    has_portable_centres: ClassVar[bool] = False  # whether centres mean the same in a subset of the points

    @abstractmethod
    def centres(self, mass: Array) -> Array:
        """Return the centres Σ_i mass[i, j] φ(x_i). `mass` is (n_points, n_clusters); columns sum to 1."""

    @abstractmethod
    def sq_distances(self, centres: Array) -> Array:
        """Return the squared distance from each point to each centre, of shape (n_points, n_clusters)."""

    @abstractmethod
    def sq_distances_to(self, indices: Array) -> Array:
        """Return the squared distances to the points at `indices`, of shape (n_points, len(indices))."""

    @abstractmethod
    def subset(self, indices: Array) -> "Space": ...

    @abstractmethod
    def extend_centres(self, centres: Array) -> Centres:
        """Return the centres in a form that rows outside this set can be compared with."""


class Kernel(Value, ABC):
    """A fitted kernel, whose width, scaling and landmarks are fixed."""

    sample_size: ClassVar[int] = 10_000  # the default number of points to fit on
    parameters: ClassVar[tuple[str, ...]] = ()  # the fields of KernelSettings that it uses, landmarks aside

    @classmethod
    @abstractmethod
    def fit(cls, data: Coreset, settings: KernelSettings, rng: np.random.Generator) -> tuple[Self, Notes]: ...

    @classmethod
    @abstractmethod
    def memory(cls, n_points: int, n_features: int, settings: KernelSettings) -> int:
        """Return the peak bytes of fitting the kernel and building its space, excluding the points."""

    @abstractmethod
    def build_space(self, data: Coreset, settings: KernelSettings, rng: np.random.Generator) -> Space: ...
