"""The coreset, which is how strategies pass data to a core."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from bigfkc.values import Array, Value


@dataclass(frozen=True, eq=False)
class Coreset(Value, name="summary"):
    """Weighted points that stand for rows."""

    points: Array  # (n_points, n_features)
    weights: Array  # (n_points,), positive: the weight of the rows that each point stands for
    scatter: Array  # (n_points,): those rows' mean squared distance from the point; 0 if it is itself a row

    @classmethod
    def from_rows(cls, rows: Array, weights: Array | None = None) -> Self:
        return cls(rows, np.ones(len(rows)) if weights is None else weights, np.zeros(len(rows)))

    @classmethod
    def concatenate(cls, parts: Sequence["Coreset"]) -> Self:
        columns = zip(*((part.points, part.weights, part.scatter) for part in parts), strict=True)
        return cls(*map(np.concatenate, columns))

    def __len__(self) -> int:
        return len(self.points)

    def __getitem__(self, index: Array | slice) -> Self:
        return type(self)(self.points[index], self.weights[index], self.scatter[index])

    def merge_duplicates(self) -> Self:
        """Sort the points and merge equal ones, so that the order and repeats of rows leave no trace."""
        # Adding zero turns -0.0 into 0.0.
        points, inverse = np.unique(self.points + 0.0, axis=0, return_inverse=True)
        weights = np.bincount(inverse, self.weights)
        scatter = np.bincount(inverse, self.weights * self.scatter) / weights
        return type(self)(points, weights, scatter)

    def scale_weights(self, factor: float | Array) -> Self:
        return replace(self, weights=self.weights * factor)
