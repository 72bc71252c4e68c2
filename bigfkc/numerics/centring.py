"""Centre and scale rows so that float32 is safe, even for map positions and for scales of 1e±25."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from bigfkc.numerics.lanes import in_place
from bigfkc.values import Array, Value

# Framed coordinates are clipped to this, so that a sum of their squares stays finite in float32.
MAX_COORDINATE = 1e15
_MAX_FIT_POINTS = 256


@dataclass(frozen=True, eq=False)
class Centring(Value, name="frame"):
    """A frame of coordinates. A row is called *framed* once it is mapped to (row - origin) / unit."""

    origin: Array  # (n_features,)
    unit: float  # a power of two, so that dividing by it is exact

    @classmethod
    def fit(cls, points: Array) -> Self:
        """Centre on the median, with a typical point about one unit away. Outliers move neither."""
        step = 1 + len(points) // _MAX_FIT_POINTS
        sample = points[::step].astype(np.float64)
        origin = np.median(sample, axis=0)
        extents = np.abs(sample - origin).max(axis=1)
        if not extents.any():  # The sampled points are all equal, so look at the others too.
            extents = np.maximum(points.max(axis=0) - origin, origin - points.min(axis=0))
        typical_extent = np.median(extents[extents > 0]) if extents.any() else 1.0
        return cls(origin, float(2 ** np.round(np.log2(typical_extent))))

    def __call__(self, rows: Array) -> Array:
        """Return the framed rows as float32. The centring itself is done in float64."""
        framed = np.empty(rows.shape, np.float32)
        _frame_rows(as_float(rows), self.origin, 1 / self.unit, framed)
        return framed

    def transform_float64(self, rows: Array) -> Array:
        """Return the framed rows as float64."""
        return np.clip((rows - self.origin) / self.unit, -MAX_COORDINATE, MAX_COORDINATE)


def as_float(rows: Array) -> Array:
    """Return the rows as C-ordered float32 if that holds every value of their dtype, or else as float64."""
    fits_float32 = np.can_cast(rows.dtype, np.float32)
    return np.ascontiguousarray(rows, np.float32 if fits_float32 else np.float64)


def as_narrowest_float(rows: Array) -> Array:
    """Return the rows as float32 if that changes none of their values, or else as float64.

    The choice depends on the values alone, so the dtype of the input file makes no difference.
    """
    if np.can_cast(rows.dtype, np.float32):
        return as_float(rows)
    with np.errstate(over="ignore"):
        narrow = np.ascontiguousarray(rows, np.float32)
    return narrow if np.array_equal(narrow, rows) else np.ascontiguousarray(rows, np.float64)


@in_place
def _frame_rows(rows: Array, origin: Array, factor: float, out: Array) -> None:
    for i in range(rows.shape[0]):
        for j in range(rows.shape[1]):
            out[i, j] = min(max((rows[i, j] - origin[j]) * factor, -MAX_COORDINATE), MAX_COORDINATE)
