"""The coordinates in which neighbours are sought: framed rows, on their principal axes if they are wide."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from bigfkc.numerics.centring import Centring
from bigfkc.numerics.distances import draw
from bigfkc.numerics.lanes import WIDTH, compiled, fma, into_lanes, load, new_tile, out_of_lanes, splat, store
from bigfkc.values import Array, Value

WIDEST = 100  # rows with more features are projected
N_AXES = 48  # a multiple of the four that `_project` takes at once
_AXES_VALUES = 2**22  # of the points from which the axes are estimated
_BLOCK_VALUES = 2**20  # framed at a time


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
        placed = np.empty((len(rows), self.axes.shape[1]), np.float32)  # an update may have added axes
        left_out = np.empty(len(rows), np.float32)
        step = max(WIDTH, _BLOCK_VALUES // rows.shape[1])
        for first in range(0, len(rows), step):
            block = slice(first, first + step)
            _project(self.frame(rows[block]), self.axes, placed[block], left_out[block])
        return placed, left_out


def _axes(centred: Array, rng: np.random.Generator) -> Array:
    """The top principal axes, by subspace iteration: no matrix of n_features² entries is formed."""
    centred /= max(centred.max(), -centred.min(), 1e-30)
    basis = rng.standard_normal((centred.shape[1], 2 * N_AXES), dtype=np.float32)
    for _ in range(4):
        basis = np.linalg.qr(centred.T @ (centred @ basis))[0]
    scores = (centred @ basis).astype(np.float64)
    rotation = np.linalg.eigh(scores.T @ scores)[1][:, ::-1]
    return np.ascontiguousarray(basis @ rotation[:, :N_AXES], np.float32)


@compiled
def _project(rows: Array, axes: Array, placed: Array, left_out: Array) -> None:
    """rows @ axes. BLAS would round a row differently according to how many others came with it."""
    tile, scores, rest = new_tile(rows.shape[1]), new_tile(axes.shape[1]), new_tile(1)
    for first in range(0, len(rows), WIDTH):
        into_lanes(rows, first, tile)
        remainder = splat(0.0)
        for k in range(len(axes)):
            remainder = fma(load(tile, k), load(tile, k), remainder)
        for j in range(0, axes.shape[1], 4):
            a = b = c = d = splat(0.0)
            for k in range(len(axes)):
                x, column = load(tile, k), np.uintp(j)
                a, b = fma(x, axes[k, column], a), fma(x, axes[k, column + np.uintp(1)], b)
                c, d = fma(x, axes[k, column + np.uintp(2)], c), fma(x, axes[k, column + np.uintp(3)], d)
            store(scores, j, a)
            store(scores, j + 1, b)
            store(scores, j + 2, c)
            store(scores, j + 3, d)
            remainder = remainder - (a * a + b * b + c * c + d * d)
        out_of_lanes(scores, placed, first)
        store(rest, 0, remainder)
        for lane in range(min(WIDTH, len(rows) - first)):
            left_out[first + lane] = max(rest[0, lane], 0)
