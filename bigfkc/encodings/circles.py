"""Times of the day, the week and the year, each on a circle."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from bigfkc.values import Array, Value


@dataclass(frozen=True, eq=False)
class Circle(Value, name="encoded-circle"):
    feature: int
    period: float
    radius: float = 1.0

    width = 2

    @classmethod
    def fitted(cls, feature: int, period: float, rows: Array, weights: Array) -> Self:
        """The points' variance is 1, like a number's, but a narrow arc is not stretched far."""
        circle, present = cls(feature, period), np.isfinite(rows[:, feature])
        mean = weights[present] @ circle.encode(rows[present]) / (weights[present].sum() or 1)
        return replace(circle, radius=float(max(1 - mean @ mean, 0.25) ** -0.5))

    def encode(self, rows: Array) -> Array:
        angle = (rows[:, self.feature] * (2 * np.pi / self.period)).astype(np.float32)
        return self.radius * np.c_[np.cos(angle), np.sin(angle)]

    def decode(self, points: Array) -> Array:
        return np.arctan2(points[:, 1], points[:, 0]) / (2 * np.pi) % 1 * self.period
