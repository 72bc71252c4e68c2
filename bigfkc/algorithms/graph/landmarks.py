"""Locating a row: its projected coordinates, and the nearest of the landmarks that stand for the data."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from bigfkc.neighbours import Search
from bigfkc.neighbours.exact import Neighbours
from bigfkc.neighbours.integer_lists import MAX_INTEGER_POINTS, Grid
from bigfkc.neighbours.inverted_file import InvertedFile
from bigfkc.neighbours.lists import reproducible_sq_norms
from bigfkc.numerics.centring import Centring
from bigfkc.numerics.distances import draw_weighted, sq_norms
from bigfkc.numerics.lanes import in_place
from bigfkc.numerics.products import Products, fit_dense_axes
from bigfkc.values import Array, Value

MAX_UNPROJECTED_FEATURES = 100
N_AXES = 48  # rows with more features are projected onto this many principal axes
N_BLENDED = 4  # a row is a blend of this many landmarks
N_VOTES = 3  # a landmark may belong to this many clusters
_MAX_GRID_ERROR = 0.01  # the squared diagonal of a grid's cell, over the squared spacing of the data
_AXES_SAMPLE_VALUES = 2**22  # the size of the sample from which the axes are estimated


@dataclass(frozen=True, eq=False)
class Projection(Value, name="graph-projection"):
    """The coordinates in which neighbours are sought: centred rows, on principal axes if they are wide."""

    frame: Centring
    axes: Array | None  # (n_features, n_axes), orthogonal and at most 1 long; None keeps every feature
    columns: Array | None = None  # the features that are used; None uses all

    @classmethod
    def fit(
        cls, rows: Array, order: Array, weights: Array, columns: Array | None, rng: np.random.Generator
    ) -> Self:
        """Fit the projection to `rows[order]`, which is shuffled and has these weights."""
        used = slice(None) if columns is None else columns
        stride = 1 + len(order) // 255
        frame = Centring.fit(rows[order[::stride]][:, used])
        if len(frame.origin) <= MAX_UNPROJECTED_FEATURES:
            return cls(frame, None, columns)

        sample_size = max(_AXES_SAMPLE_VALUES // rows.shape[1], 8 * N_AXES)
        if len(order) > sample_size:
            drawn, weights = np.unique(draw_weighted(weights, sample_size, rng), return_counts=True)
            order = order[drawn]
        shares = (weights / weights.sum()).astype(np.float32)
        sample = frame(rows[order][:, used])
        mean = shares @ sample
        sample -= mean
        sample *= np.sqrt(shares)[:, None]
        frame = Centring(frame.origin + frame.unit * mean.astype(np.float64), frame.unit)
        return cls(frame, _fit_denoising_axes(sample, rng), columns)

    def __call__(self, rows: Array) -> tuple[Array, Array]:
        """Return the rows' coordinates and their *residuals*, the squared lengths left out, as float32."""
        rows = self.select_columns(rows)
        if self.axes is None:
            return self.frame(rows), np.zeros(len(rows), np.float32)
        points, full_sq_lengths = self._products(rows)
        return points, np.maximum(full_sq_lengths - reproducible_sq_norms(points), 0)

    def centre_rows(self, rows: Array) -> Array:
        """Return the rows centred and scaled, but not projected onto the axes."""
        return self.frame(self.select_columns(rows))

    def select_columns(self, rows: Array) -> Array:
        return rows if self.columns is None else rows[:, self.columns]

    @cached_property
    def _products(self) -> Products:
        assert self.axes is not None
        return Products(self.frame, self.axes.T)


def _fit_denoising_axes(centred: Array, rng: np.random.Generator) -> Array:
    """Return principal axes, each shortened to lose the variance of a much later one, which is only noise."""
    n_fitted = min(2 * N_AXES, max(len(centred) - 1, 2))
    axes = fit_dense_axes(centred, n_fitted, rng)
    variances = sq_norms((centred @ axes).T.astype(np.float64)) + 1e-300
    n_kept = min(N_AXES, n_fitted - 1)
    lengths = np.sqrt(np.clip(1 - variances[-1] / variances[:n_kept], 1e-2, 1))
    return np.ascontiguousarray(axes[:, :n_kept] * lengths, np.float32)


@dataclass(frozen=True, eq=False)
class Placement:
    """Rows as blends of their nearest landmarks."""

    points: Array  # the rows, projected
    nearest: Array  # (n_rows, n_blended) int32
    shares: Array  # (n_rows, n_blended) float32, summing to 1
    # (n_rows,) squared distances, with the residuals, to the nearest and the farthest of those landmarks. For
    # the farthest, a fitted point does not count itself, so it gets the distance that a new row would.
    nearest_d2: Array
    farthest_d2: Array
    reach: Array  # (n_rows,): the blend of the landmarks' reaches

    @property
    def relative_distances(self) -> Array:
        """Each row's squared distance from the data, over that of ordinary rows near it."""
        with np.errstate(over="ignore"):
            return np.minimum(self.farthest_d2 / self.reach, np.float32(1e30))


@dataclass(frozen=True, eq=False)
class Landmarks(Value, name="landmarks"):
    """The points that a row is compared with, and the votes that each has for the clusters."""

    projection: Projection
    points: Array  # (n_landmarks, n_coordinates) float32, projected
    reach: Array  # (n_landmarks,) float32: the squared distance of ordinary rows from the data there
    # Each landmark's votes, the strongest first: a leaf of each cluster that it belongs to, and its share.
    leaves: Array  # (n_landmarks, n_votes) int32
    votes: Array  # (n_landmarks, n_votes) float32
    lists: InvertedFile | None = None  # the index of the points; without one, the search is exact
    are_points: bool = False  # whether each fitted point is a landmark
    isolation: Array | None = None  # (n_landmarks,), only in models of earlier releases; see `released`
    is_quick: bool = False  # whether rows may take shortcuts, which pays if there are many to label

    def __len__(self) -> int:
        return len(self.points)

    @cached_property
    def grid(self) -> Grid | None:
        """The rounding for a search in integers, or None if there is none or it would blur fine parts."""
        if not (self.is_quick and self.lists) or len(self) > MAX_INTEGER_POINTS:
            return None
        grid = Grid(self.points)
        sq_diagonal = grid.n_coordinates * grid.step**2
        return grid if sq_diagonal < _MAX_GRID_ERROR * np.quantile(self.reach, 0.01) else None

    @cached_property
    def _search(self) -> Search:
        if self.lists and self.grid:
            return self.lists.build_integer_search(self.points, self.grid)
        if self.lists:
            return self.lists.build_search(self.points, quick=not self.are_points)
        return Neighbours(self.points)

    def locate_rows(self, rows: Array) -> Placement:
        return self.locate_points(*self.projection(rows))

    def locate_points(self, points: Array, residuals: Array) -> Placement:
        """Locate rows that are already projected."""
        n_searched = N_BLENDED + 1 if self.are_points else N_BLENDED  # A fitted point finds itself too.
        nearest, d2 = self._search(points, min(n_searched, len(self)))
        farthest = d2[:, -1]
        if d2.shape[1] > N_BLENDED:
            farthest = np.where(d2[:, 0] > 0, d2[:, -2], farthest)
            nearest, d2 = nearest[:, :N_BLENDED].copy(), d2[:, :N_BLENDED].copy()
        shares, reach = np.empty_like(d2), np.empty_like(residuals)
        _weigh_landmarks(nearest, d2, self.reach, shares, reach)
        return Placement(points, nearest, shares, d2[:, 0] + residuals, farthest + residuals, reach)

    def interpolate(self, placement: Placement, leaf_values: Array) -> Array:
        """Interpolate values at the leaves, of shape (n_leaves, n_columns), to the rows."""
        shares = self.votes[placement.nearest] * placement.shares[..., None]
        return np.einsum("ijk,ijkl->il", shares, leaf_values[self.leaves[placement.nearest]])

    def with_points(self, points: Array, reach: Array, leaves: Array) -> Self:
        """Return a copy with these points as further landmarks, each of which votes for one leaf only."""
        n_votes = self.leaves.shape[1]
        points = points.astype(np.float32)
        return replace(
            self,
            points=np.r_[self.points, points],
            reach=np.r_[self.reach, reach].astype(np.float32),
            leaves=np.r_[self.leaves, leaves[:, None].repeat(n_votes, axis=1)].astype(np.int32),
            votes=np.r_[self.votes, np.eye(1, n_votes, dtype=np.float32).repeat(len(points), axis=0)],
            lists=self.lists and self.lists.with_more_points(points),
            isolation=None if self.isolation is None else np.pad(self.isolation, (0, len(points))),
        )

    def take_subset(self, mask: Array) -> Self:
        return replace(
            self,
            points=self.points[mask],
            reach=self.reach[mask],
            leaves=self.leaves[mask],
            votes=self.votes[mask],
            lists=self.lists and self.lists.select_points(mask, self.points),
            isolation=None if self.isolation is None else self.isolation[mask],
        )


@in_place
def _weigh_landmarks(nearest: Array, d2: Array, landmark_reach: Array, shares: Array, reach: Array) -> None:
    """Fill in `shares` and `reach`. Shares go as 1 / d², so a row on a landmark takes exactly its values."""
    for i in range(len(d2)):
        total = total_reach = np.float32(0)
        for rank in range(d2.shape[1]):
            share = d2[i, 0] / d2[i, rank] if d2[i, rank] > d2[i, 0] else np.float32(1)
            shares[i, rank] = share
            total += share
            total_reach += share * landmark_reach[np.uintp(nearest[i, rank])]
        scale = np.float32(1) / total
        for rank in range(d2.shape[1]):
            shares[i, rank] *= scale
        reach[i] = total_reach * scale
