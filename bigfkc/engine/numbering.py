"""The numbers of known classes, which may have gaps. A core counts its clusters from 0 without any."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from bigfkc.engine.edited import Edited
from bigfkc.model import Model
from bigfkc.protocol import Hints
from bigfkc.values import Array


@dataclass(frozen=True)
class Numbering:
    """The number in the result of each of the core's clusters. By default they are the same."""

    numbers: tuple[int, ...] = ()  # of the core's first clusters, which begin with the known classes
    n_reserved: int = 0  # Any further clusters count on from here. A lower number is empty if none takes it.

    def without(self, classes: Array) -> Self:
        """Return the numbering in which these classes' numbers stay empty."""
        return replace(self, numbers=tuple(number for number in self.numbers if number not in classes))

    def renumber_hints(self, hints: Hints) -> Hints:
        """Return the hints with the core's numbers for the known classes."""
        if not self.numbers:
            return hints
        clusters = np.zeros(self.n_reserved, np.int64)
        clusters[list(self.numbers)] = np.arange(len(self.numbers))
        rows, labels = hints.known_labels.T
        return replace(hints, known_labels=np.c_[rows, clusters[labels]])

    def renumber_model(self, model: Model) -> Model:
        """Return the core's model with the result's numbers."""
        k = model.n_clusters
        numbers = np.array([*self.numbers, *range(self.n_reserved, self.n_reserved + k)][:k], np.int32)
        size = max(self.n_reserved, int(numbers.max()) + 1)
        if np.array_equal(numbers, np.arange(size)):
            return model
        return Edited.from_edit(model, size, numbers, numbers[model.tree.labels] if model.tree else None)
