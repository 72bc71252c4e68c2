"""The coordinates in which neighbours are sought: framed rows, on their principal axes if they are wide."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from bigfkc.neighbours.lists import sq_lengths
from bigfkc.numerics.centring import Centring
from bigfkc.numerics.distances import draw
from bigfkc.numerics.products import Products
from bigfkc.values import Array, Value

WIDEST = 100  # rows with more features are projected
N_AXES = 48
_AXES_VALUES = 2**22  # of the points from which the axes are estimated


@dataclass(frozen=True, eq=False)
class Projection(Value, name="graph-projection"):
    frame: Centring
    axes: Array | None  # (n_features, N_AXES), orthonormal; None keeps every feature

    @classmethod
    def of(cls, points: Array, order: Array, weights: Array, rng: np.random.Generator) -> Self:
        """Of `points[order]`, which is shuffled and has these weights."""
        frame = Centring.of(points[order[:: 1 + len(order) // 255]])
        if points.shape[1] <= WIDEST:
            return cls(frame, None)
        count = max(_AXES_VALUES // points.shape[1], 8 * N_AXES)
        drawn = np.arange(len(order))
        if len(order) > count:
            drawn, weights = np.unique(draw(weights, count, rng), return_counts=True)
        points = points[order[drawn]]
        share = (weights / weights.sum()).astype(np.float32)
        rows = frame(points)
        mean = share @ rows
        rows -= mean
        rows *= np.sqrt(share)[:, None]
        return cls(
            Centring(frame.origin + frame.unit * mean.astype(np.float64), frame.unit), _axes(rows, rng)
        )

    def __call__(self, rows: Array) -> tuple[Array, Array]:
        """The rows' coordinates, and the squared length of what the projection leaves out; both float32."""
        if self.axes is None:
            return self.frame(rows), np.zeros(len(rows), np.float32)
        placed, lengths = self._products(rows)
        return placed, np.maximum(lengths - sq_lengths(placed), 0)

    @cached_property
    def _products(self) -> Products:
        assert self.axes is not None
        return Products(self.frame, self.axes.T)


def _axes(centred: Array, rng: np.random.Generator) -> Array:
    """The top principal axes, by subspace iteration: no matrix of n_features² entries is formed."""
    centred /= max(centred.max(), -centred.min(), 1e-30)
    basis = rng.standard_normal((centred.shape[1], 2 * N_AXES), dtype=np.float32)
    for _ in range(4):
        basis = np.linalg.qr(centred.T @ (centred @ basis))[0]
    scores = (centred @ basis).astype(np.float64)
    rotation = np.linalg.eigh(scores.T @ scores)[1][:, ::-1]
    return np.ascontiguousarray(basis @ rotation[:, :N_AXES], np.float32)
