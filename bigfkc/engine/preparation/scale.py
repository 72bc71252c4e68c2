"""The step that shifts and stretches each column."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from bigfkc.encodings.numbers import is_rounding
from bigfkc.engine.preparation.step import Step, dense, spans
from bigfkc.values import Array


@dataclass(frozen=True, eq=False)
class Scale(Step, name="scale-step"):
    """points = (rows - offset) * factor"""

    offset: Array
    factor: Array

    @classmethod
    def standard(cls, rows: Any, shares: Array) -> Self:
        """To a mean of 0 and a deviation of 1, under shares that sum to 1. Rounding is not scaled up."""
        mean = _mean(rows, shares)
        tiles = spans(rows, made_dense=True)
        deviation = np.sqrt(sum(shares[span] @ (dense(rows[span]) - mean) ** 2 for span in tiles))
        for column in np.flatnonzero((deviation > 0) & (deviation < 1e-5 * np.maximum(np.abs(mean), 0.1))):
            if is_rounding(dense(rows[:, [column]]).astype(np.float64)):
                deviation[column] = max(1, abs(mean[column]))
        return cls(mean, 1 / np.where(deviation > 0, deviation, 1))

    @classmethod
    def centring(cls, rows: Any, shares: Array) -> Self:
        return cls(_mean(rows, shares), np.ones(rows.shape[1]))

    @classmethod
    def unchanged(cls, n_features: int) -> Self:
        return cls(np.zeros(n_features), np.ones(n_features))

    def __call__(self, rows: Any) -> Array:
        return (dense(rows) - self.offset) * self.factor

    def undone(self, points: Array) -> Array:
        return points / self.factor + self.offset


def _mean(rows: Any, shares: Array) -> Array:
    """The sum is taken about the first row, so a constant column has a deviation of exactly zero."""
    first = dense(rows[:1])[0].astype(np.float64)
    return first + sum(shares[span] @ (dense(rows[span]) - first) for span in spans(rows, made_dense=True))
