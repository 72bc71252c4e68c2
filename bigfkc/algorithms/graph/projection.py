"""The coordinates in which neighbours are sought: framed rows, on their principal axes if they are wide."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from bigfkc.algorithms.graph import tuning
from bigfkc.neighbours.lists import sq_lengths
from bigfkc.numerics.centring import Centring
from bigfkc.numerics.distances import draw, sq_norms
from bigfkc.numerics.principal_axes import axes_of
from bigfkc.numerics.products import Products
from bigfkc.values import Array, Value

_AXES_VALUES = 2**22  # of the points from which the axes are estimated


@dataclass(frozen=True, eq=False)
class Projection(Value, name="graph-projection"):
    frame: Centring
    axes: Array | None  # (n_features, n_axes), orthogonal and at most 1 long; None keeps every feature
    columns: Array | None = None  # the features that count; None for all

    @classmethod
    def of(
        cls, points: Array, order: Array, weights: Array, columns: Array | None, rng: np.random.Generator
    ) -> Self:
        """Of `points[order]`, which is shuffled and has these weights."""
        kept = slice(None) if columns is None else columns
        frame = Centring.of(points[order[:: 1 + len(order) // 255]][:, kept])
        if len(frame.origin) <= tuning.WIDEST:
            return cls(frame, None, columns)
        count, drawn = max(_AXES_VALUES // points.shape[1], 8 * tuning.AXES), np.arange(len(order))
        if len(order) > count:
            drawn, weights = np.unique(draw(weights, count, rng), return_counts=True)
        share, rows = (weights / weights.sum()).astype(np.float32), frame(points[order[drawn]][:, kept])
        mean = share @ rows
        rows -= mean
        rows *= np.sqrt(share)[:, None]
        frame = Centring(frame.origin + frame.unit * mean.astype(np.float64), frame.unit)
        return cls(frame, _denoising_axes(rows, rng), columns)

    def __call__(self, rows: Array) -> tuple[Array, Array]:
        """The rows' coordinates, and the squared length of what the projection leaves out; both float32."""
        rows = self.counted(rows)
        if self.axes is None:
            return self.frame(rows), np.zeros(len(rows), np.float32)
        placed, lengths = self._products(rows)
        return placed, np.maximum(lengths - sq_lengths(placed), 0)

    def framed(self, rows: Array) -> Array:
        return self.frame(self.counted(rows))

    def counted(self, rows: Array) -> Array:
        return rows if self.columns is None else rows[:, self.columns]

    @cached_property
    def _products(self) -> Products:
        assert self.axes is not None
        return Products(self.frame, self.axes.T)


def _denoising_axes(centred: Array, rng: np.random.Generator) -> Array:
    """Each axis is shortened so that it loses the variance of a much later one, which holds only noise."""
    count = min(2 * tuning.AXES, max(len(centred) - 1, 2))
    axes = axes_of(centred, count, rng)
    variances = sq_norms((centred @ axes).T.astype(np.float64)) + 1e-300
    kept = min(tuning.AXES, count - 1)
    lengths = np.sqrt(np.clip(1 - variances[-1] / variances[:kept], 1e-2, 1))
    return np.ascontiguousarray(axes[:, :kept] * lengths, np.float32)
