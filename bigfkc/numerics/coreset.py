"""Weighted points that stand for rows."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from bigfkc.values import Array, Value


@dataclass(frozen=True, eq=False)
class Coreset(Value, name="summary"):
    """Weighted points that stand for rows."""

    points: Array  # (n, n_features)
    weights: Array  # (n,), positive: the weight of the rows that each point stands for
    scatter: Array  # (n,): their mean squared distance from it; 0 for a point that is itself a row

    @classmethod
    def of_rows(cls, rows: Array, weights: Array | None = None) -> Self:
        return cls(rows, np.ones(len(rows)) if weights is None else weights, np.zeros(len(rows)))

    @classmethod
    def joined(cls, parts: Sequence["Coreset"]) -> Self:
        return cls(*map(np.concatenate, zip(*((p.points, p.weights, p.scatter) for p in parts), strict=True)))

    def __len__(self) -> int:
        return len(self.points)

    def __getitem__(self, index: Array | slice) -> Self:
        return type(self)(self.points[index], self.weights[index], self.scatter[index])

    def merged(self) -> Self:
        """Sorted, with equal points as one. Neither the order of rows nor their repeats leave a trace."""
        points, inverse = np.unique(self.points + 0.0, axis=0, return_inverse=True)
        weights = np.bincount(inverse, self.weights)
        return type(self)(points, weights, np.bincount(inverse, self.weights * self.scatter) / weights)

    def reweighted(self, factor: float | Array) -> Self:
        return replace(self, weights=self.weights * factor)
