"""A latitude and a longitude, as a point on a sphere."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from bigfkc.errors import InputError
from bigfkc.storage.source import DEGREES
from bigfkc.values import Array, Value


@dataclass(frozen=True, eq=False)
class Place(Value, name="encoded-place"):
    """The coordinates point north, east and up at the middle of the data, and are measured from there."""

    features: Array  # the latitude's and the longitude's
    axes: Array  # (3, 3), one in each row
    radius: float

    width = 3

    @classmethod
    def fitted(cls, features: Array, rows: Array, weights: Array, scale: str) -> Self:
        """One factor gives the points the variance of two numbers. Unscaled, they are in degrees of arc."""
        present = np.isfinite(rows[:, features]).all(axis=1)
        vectors, shares = _unit_vectors(rows[present][:, features]), weights[present] / weights[present].sum()
        north, east = _degrees((mean := shares @ vectors)[None])[0]
        axes = _unit_vectors(np.array([[north + 90, east], [0, east + 90], [north, east]]))
        variance = shares @ ((vectors - mean) ** 2).sum(axis=1)
        in_degrees = scale == "none" or variance < 1e-20
        return cls(features, axes, float(np.degrees(1) if in_degrees else np.sqrt(2 / variance)))

    def encode(self, rows: Array) -> Array:
        degrees = rows[:, self.features]
        for values, (kind, (low, high)) in zip(degrees.T, DEGREES.items(), strict=True):
            if len(wrong := values[(values < low) | (values > high)]):
                raise InputError(
                    f"A {kind} is {wrong[0]:g}, outside {low} to {high} degrees. Correct or empty it, or "
                    "read both columns as plain numbers, as in --columns lat:number,lon:number."
                )
        return self.radius * (_unit_vectors(degrees) @ self.axes.T - (0, 0, 1))

    def decode(self, points: Array) -> Array:
        return _degrees((points.astype(np.float64) / self.radius + (0, 0, 1)) @ self.axes)


def _unit_vectors(degrees: Array) -> Array:
    north, east = np.radians(degrees.astype(np.float64)).T
    return np.c_[np.cos(north) * np.cos(east), np.cos(north) * np.sin(east), np.sin(north)]


def _degrees(vectors: Array) -> Array:
    x, y, z = vectors.T
    return np.degrees(np.c_[np.arctan2(z, np.hypot(x, y)), np.arctan2(y, x)])
