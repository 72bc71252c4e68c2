"""What a core returns: a frozen value of plain arrays that gives distances and memberships for new rows."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from bigfkc.kernels.base import Centres, Kernel
from bigfkc.notes import Notes
from bigfkc.numerics.memberships import memberships
from bigfkc.values import Array, Value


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
