"""A bounded sample of labelled rows, which merges in any grouping."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from bigfkc.numerics.coreset import Coreset
from bigfkc.values import Array, Value


@dataclass(frozen=True, eq=False)
class RowSample(Value, name="row-sample"):
    """Every row whose priority is above `threshold`, in row order, and counts over all the rows."""

    size: int  # the most rows that it keeps
    points: Array
    weights: Array
    priorities: Array
    threshold: float
    n_rows: int  # that have a weight
    sq_weight: float  # Σ w²
    outlying_weight: float

    def merge(self, other: Self) -> Self:
        priorities = np.r_[self.priorities, other.priorities]
        threshold = max(self.threshold, other.threshold, highest_left_out(priorities, self.size))
        own, others = self.priorities > threshold, other.priorities > threshold
        same = own.all() and not others.any()  # as it mostly is, late in a long pass
        return type(self)(
            self.size,
            self.points if same else np.r_[self.points[own], other.points[others]],
            np.r_[self.weights[own], other.weights[others]],
            priorities[priorities > threshold],
            threshold,
            self.n_rows + other.n_rows,
            self.sq_weight + other.sq_weight,
            self.outlying_weight + other.outlying_weight,
        )

    @property
    def rows(self) -> Coreset:
        """Weighted so that their sums are unbiased."""
        return Coreset.of_rows(self.points, np.maximum(self.weights, self.threshold))


def highest_left_out(priorities: Array, count: int) -> float:
    """When the `count` highest are kept; 0 if all are."""
    return float(np.partition(priorities, -count - 1)[-count - 1]) if len(priorities) > count else 0.0
