"""How far a row is from the data, and so how much its memberships can say."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from bigfkc.algorithms.graph import tuning
from bigfkc.algorithms.graph.landmarks import Landmarks, Placement
from bigfkc.numerics.coreset import Coreset
from bigfkc.numerics.distances import priority_sample
from bigfkc.values import Array, Value

_CALIBRATING_POINTS = 4000
_LEAST = 1e-3  # memberships are then all but equal, and float32 still tells which is largest


def in_reaches(placement: Placement) -> Array:
    """Each row's squared distance from the data, over that of ordinary rows near it."""
    with np.errstate(over="ignore"):
        return np.minimum(placement.farthest / placement.reach, np.float32(1e30))


@dataclass(frozen=True, eq=False)
class Familiarity(Value, name="graph-familiarity"):
    """1 for a row that is no farther from the data than 99% of the fitted rows are, and then falling to 0.

    Distance is judged twice: beside the spread of the data near the row, and as it is.
    """

    usual: Array  # (2,): the fitted rows' median of each
    unusual: Array  # (2,): their 99th percentile

    @classmethod
    def of(cls, landmarks: Landmarks, data: Coreset, rng: np.random.Generator) -> Self:
        few, factors = priority_sample(data.weights, _CALIBRATING_POINTS, rng)
        # Axes that were fitted to few points leave more of a new row out than of those.
        n_axes = 0 if landmarks.projection.axes is None else landmarks.projection.axes.shape[1]
        overfit = (len(data) + n_axes) / max(len(data) - n_axes, n_axes / 2, 1)
        placed = landmarks.place(data.points[few], (overfit * data.scatter[few]).astype(np.float32))
        distances = np.c_[in_reaches(placed), placed.farthest]
        weights = data.weights[few] * factors
        usual, unusual = np.quantile(distances, [0.5, 0.99], axis=0, weights=weights, method="inverted_cdf")
        usual = np.maximum(usual, 0.1 * np.array([1, np.median(placed.reach)]))  # most rows may lie in piles
        return cls(usual, np.maximum(unusual, 1.4 * usual))

    def __call__(self, placement: Placement, reaches: Array) -> Array:
        found = np.ones(len(reaches), np.float32)
        far = np.flatnonzero((reaches > self.unusual[0]) | (placement.farthest > self.unusual[1]))
        ratios = np.c_[reaches[far], placement.farthest[far]] / self.unusual
        beyond = (np.log(np.maximum(ratios, 1)) / np.log(self.unusual / self.usual)).max(axis=1)
        found[far] = np.maximum(np.exp(-tuning.FADING * beyond**2), _LEAST)
        return found
