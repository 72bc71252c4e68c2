"""Where a row lies: its coordinates under the projection, and its place among the landmarks."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from bigfkc.neighbours import Search
from bigfkc.neighbours.exact import Neighbours
from bigfkc.neighbours.integer_lists import MOST_POINTS, Grid
from bigfkc.neighbours.inverted_file import InvertedFile
from bigfkc.neighbours.lists import sq_lengths
from bigfkc.numerics.centring import Centring
from bigfkc.numerics.distances import draw, sq_norms
from bigfkc.numerics.lanes import in_place
from bigfkc.numerics.products import Products, axes_of
from bigfkc.values import Array, Value

WIDEST, AXES = 100, 48  # rows of more features are projected onto this many principal axes
N_BLENDED = 4  # landmarks that a row is a blend of
N_VOTES = 3  # clusters that a landmark may belong to
_FINE_GRID = 0.01  # the squared diagonal of a grid's cell, over the squared spacing of the data
_AXES_VALUES = 2**22  # of the points from which the axes are estimated


@dataclass(frozen=True, eq=False)
class Projection(Value, name="graph-projection"):
    """The coordinates in which neighbours are sought: framed rows, on principal axes if they are wide."""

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
        if len(frame.origin) <= WIDEST:
            return cls(frame, None, columns)
        count, drawn = max(_AXES_VALUES // points.shape[1], 8 * AXES), np.arange(len(order))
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
    count = min(2 * AXES, max(len(centred) - 1, 2))
    axes = axes_of(centred, count, rng)
    variances = sq_norms((centred @ axes).T.astype(np.float64)) + 1e-300
    kept = min(AXES, count - 1)
    lengths = np.sqrt(np.clip(1 - variances[-1] / variances[:kept], 1e-2, 1))
    return np.ascontiguousarray(axes[:, :kept] * lengths, np.float32)


@dataclass(frozen=True, eq=False)
class Placement:
    """Rows as blends of their nearest landmarks."""

    points: Array  # the rows, projected
    nearest: Array  # (n_rows, n_blended) int32
    shares: Array  # (n_rows, n_blended) float32, summing to 1
    # (n_rows,) squared distances, with what the projection left out: to the nearest landmark, and to the
    # farthest of them. For the second, a fitted point does not count itself, so it gets what a new row would.
    closest: Array
    farthest: Array
    reach: Array  # (n_rows,): the blend of the landmarks' reaches


@dataclass(frozen=True, eq=False)
class Landmarks(Value, name="landmarks"):
    projection: Projection
    points: Array  # (n_landmarks, n_coordinates) float32, projected
    reach: Array  # (n_landmarks,) float32: the squared distance of ordinary rows from the data there
    # Each landmark's votes, the strongest first: a leaf of each cluster that it belongs to, and its share.
    leaves: Array  # (n_landmarks, n_votes) int32
    votes: Array  # (n_landmarks, n_votes) float32
    lists: InvertedFile | None = None  # None: the search is exact
    are_points: bool = False  # whether each fitted point is a landmark
    isolation: Array | None = None  # (n_landmarks,), in models of earlier releases: see `released`
    is_quick: bool = False  # whether rows may take shortcuts, which pays if there are many to label

    def __len__(self) -> int:
        return len(self.points)

    @cached_property
    def grid(self) -> Grid | None:
        """The rounding under which rows are searched in integers. None if it would blur the finest parts."""
        if not (self.is_quick and self.lists) or len(self) > MOST_POINTS:
            return None
        grid = Grid(self.points)
        sq_diagonal = grid.n_coordinates * grid.step**2
        return grid if sq_diagonal < _FINE_GRID * np.quantile(self.reach, 0.01) else None

    @cached_property
    def _search(self) -> Search:
        if self.lists and self.grid:
            return self.lists.over_integers(self.points, self.grid)
        if self.lists:
            return self.lists.over(self.points, quick=not self.are_points)
        return Neighbours(self.points)

    def locate(self, rows: Array) -> Placement:
        return self.place(*self.projection(rows))

    def place(self, points: Array, left_out: Array) -> Placement:
        """Of projected rows."""
        nearest, d2 = self._search(points, min(N_BLENDED + self.are_points, len(self)))
        farthest = d2[:, -1]
        if d2.shape[1] > N_BLENDED:
            farthest = np.where(d2[:, 0] > 0, d2[:, -2], farthest)
            nearest, d2 = nearest[:, :N_BLENDED].copy(), d2[:, :N_BLENDED].copy()
        shares, reach = np.empty_like(d2), np.empty_like(left_out)
        _shares(nearest, d2, self.reach, shares, reach)
        return Placement(points, nearest, shares, d2[:, 0] + left_out, farthest + left_out, reach)

    def blend(self, placement: Placement, of_leaves: Array) -> Array:
        """Values at the leaves (n_leaves, n_columns), interpolated to the rows."""
        shares = self.votes[placement.nearest] * placement.shares[..., None]
        return np.einsum("ijk,ijkl->il", shares, of_leaves[self.leaves[placement.nearest]])

    def with_more(self, points: Array, reach: Array, leaves: Array) -> Self:
        """These points as further landmarks, each wholly of one leaf."""
        width, points = self.leaves.shape[1], points.astype(np.float32)
        return replace(
            self,
            points=np.r_[self.points, points],
            reach=np.r_[self.reach, reach].astype(np.float32),
            leaves=np.r_[self.leaves, leaves[:, None].repeat(width, axis=1)].astype(np.int32),
            votes=np.r_[self.votes, np.eye(1, width, dtype=np.float32).repeat(len(points), axis=0)],
            lists=self.lists and self.lists.with_more(points),
            isolation=None if self.isolation is None else np.pad(self.isolation, (0, len(points))),
        )

    def only(self, kept: Array) -> Self:
        """Those that the mask keeps."""
        return replace(
            self,
            points=self.points[kept],
            reach=self.reach[kept],
            leaves=self.leaves[kept],
            votes=self.votes[kept],
            lists=self.lists and self.lists.only(kept, self.points),
            isolation=None if self.isolation is None else self.isolation[kept],
        )


@in_place
def _shares(nearest: Array, d2: Array, of_landmarks: Array, shares: Array, reach: Array) -> None:
    """Shares go with 1 / d², so a row that is itself a landmark takes that landmark's values exactly."""
    for i in range(len(d2)):
        total = local = np.float32(0)
        for rank in range(d2.shape[1]):
            share = d2[i, 0] / d2[i, rank] if d2[i, rank] > d2[i, 0] else np.float32(1)
            shares[i, rank] = share
            total += share
            local += share * of_landmarks[np.uintp(nearest[i, rank])]
        scale = np.float32(1) / total
        for rank in range(d2.shape[1]):
            shares[i, rank] *= scale
        reach[i] = local * scale
