"""Coordinates in which float32 is safe, even for map positions and scales of 1e±25."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from bigfkc.numerics.lanes import in_place
from bigfkc.values import Array, Value

FARTHEST = 1e15  # in frame units; its square, summed over the features, stays finite in float32


@dataclass(frozen=True, eq=False)
class Centring(Value, name="frame"):
    origin: Array  # (n_features,)
    unit: float  # a power of two, so that dividing by it is exact

    @classmethod
    def of(cls, points: Array) -> Self:
        """Centre on the median, with a typical point about one unit away. Outliers move neither."""
        few = points[:: 1 + len(points) // 256].astype(np.float64)
        origin = np.median(few, axis=0)
        reach = np.abs(few - origin).max(axis=1)
        if not reach.any():
            reach = np.maximum(points.max(axis=0) - origin, origin - points.min(axis=0))
        typical = np.median(reach[reach > 0]) if reach.any() else 1.0
        return cls(origin, float(2 ** np.round(np.log2(typical))))

    def __call__(self, rows: Array) -> Array:
        """Rows in this frame: float32, centred in float64."""
        framed = np.empty(rows.shape, np.float32)
        _frame(as_float(rows), self.origin, 1 / self.unit, framed)
        return framed

    def precisely(self, rows: Array) -> Array:
        """The same in float64."""
        return np.clip((rows - self.origin) / self.unit, -FARTHEST, FARTHEST)


def as_float(rows: Array) -> Array:
    """C-ordered float32 if that holds every value of the dtype, else float64."""
    narrow = np.can_cast(rows.dtype, np.float32)
    return np.ascontiguousarray(rows, np.float32 if narrow else np.float64)


def narrowest(rows: Array) -> Array:
    """float32 if that holds these very values, else float64: so the file's dtype makes no difference."""
    if np.can_cast(rows.dtype, np.float32):
        return as_float(rows)
    with np.errstate(over="ignore"):
        narrow = np.ascontiguousarray(rows, np.float32)
    return narrow if np.array_equal(narrow, rows) else np.ascontiguousarray(rows, np.float64)


@in_place
def _frame(rows: Array, origin: Array, factor: float, out: Array) -> None:
    for i in range(rows.shape[0]):
        for j in range(rows.shape[1]):
            out[i, j] = min(max((rows[i, j] - origin[j]) * factor, -FARTHEST), FARTHEST)
