"""Impute the missing coordinates of points from stored points that are like them."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Self

import numpy as np

from bigfkc.values import Array, Value

MAX_DONORS = 1024
_MIN_DONORS = 64
_MAX_DONOR_VALUES = 2**19
_N_NEAREST = 7
_N_AVERAGED = 4  # by earlier releases
_COMPLETION_ROUNDS = 2  # The second links donors that share no cell, through the cells that they borrowed.
_TIE_BREAKER = 1e-12  # as a share of the variance; it outweighs the rounding of a product in float64
_MAX_TILE_ROWS = 512
_MAX_TILE_VALUES = 2**16


@dataclass(frozen=True, eq=False)
class Donors(Value, name="complete-donors"):
    """Fitted rows from which a row borrows its missing cells. It uses those nearest in the cells that it has.

    A column's mean, or a level for "missing", would set the rows with the same gaps apart from all others.
    """

    points: Array  # with the mean subtracted, and their own gaps filled
    mean: Array
    category_starts: Array  # the first coordinate of each category; categories follow all other coordinates
    missing_shares: Array  # for each coordinate, the share of the donors that lacked it

    @classmethod
    def from_points(cls, points: Array, category_starts: Array) -> Self:
        """Make donors of the first points, which must be in random order."""
        donors = points[: max(_MIN_DONORS, _MAX_DONOR_VALUES // points.shape[1])]
        sums = np.nansum(donors, axis=0, dtype=np.float64)
        mean = (sums / np.maximum(np.isfinite(donors).sum(axis=0), 1)).astype(np.float32)
        completed = _complete_donors(donors - mean, category_starts)
        return cls(completed, mean, category_starts, np.isnan(donors).mean(axis=0))

    def impute(self, points: Array) -> None:
        """Replace each NaN in place."""
        tile_rows = int(np.clip(_MAX_TILE_VALUES // points.shape[1], 1, _MAX_TILE_ROWS))
        for rows, tile, is_missing in _iter_incomplete_tiles(points, tile_rows):
            nearest = _find_nearest(tile - self.mean, *self._tables, _N_NEAREST)
            borrowed = _combine_cells(self.points[nearest], self.category_starts)
            points[rows] = np.where(is_missing, self.mean + borrowed, tile)

    @cached_property
    def _tables(self) -> tuple[Array, Array]:
        values = self.points.astype(np.float64)
        # Many donors are equally near in categories, and rounding must not choose among them.
        penalties = _TIE_BREAKER * values.var(axis=0).sum() * np.arange(len(values))
        return np.r_[values.T, values.T**2], penalties


@dataclass(frozen=True, eq=False)
class AveragedDonors(Value, name="donors"):
    """The donors of earlier releases. A row takes the mean of the nearest ones' cells."""

    points: Array  # with the mean subtracted, and NaN where a cell is missing
    mean: Array

    @property
    def missing_shares(self) -> Array:
        return np.asarray(np.isnan(self.points).mean(axis=0))

    def impute(self, points: Array) -> None:
        """Replace each NaN in place."""
        values, is_present, distance_terms, penalties = self._tables
        for rows, tile, is_missing in _iter_incomplete_tiles(points, _MAX_TILE_ROWS):
            sums, counts = np.zeros_like(tile), np.zeros_like(tile)
            for nearest in _find_nearest(tile - self.mean, distance_terms, penalties, _N_AVERAGED):
                sums += values[nearest]
                counts += is_present[nearest]
            points[rows] = np.where(is_missing, self.mean + sums / np.maximum(counts, 1), tile)

    @cached_property
    def _tables(self) -> tuple[Array, Array, Array, Array]:
        values, is_present = np.nan_to_num(self.points), np.isfinite(self.points)
        # A cell that a donor lacks costs it that column's variance, so that complete donors are preferred.
        penalties = (~is_present @ _compute_variances(values, is_present)).astype(np.float32)
        return values, is_present, np.r_[values.T, values.T**2], penalties


def _iter_incomplete_tiles(points: Array, tile_rows: int) -> Iterator[tuple[Array, Array, Array]]:
    """Yield the indices of some points that hold a NaN, those points, and flags of their NaNs."""
    incomplete = np.flatnonzero(np.isnan(points).any(axis=1))
    for rows in np.array_split(incomplete, 1 + len(incomplete) // tile_rows):
        tile = points[rows]
        yield rows, tile, np.isnan(tile)


def _find_nearest(centred: Array, distance_terms: Array, penalties: Array, count: int) -> Array:
    """Return the indices (count, n_points) of the donors that are nearest in the cells that a point has."""
    is_missing = np.isnan(centred)
    # This is Σ y² - 2 x y over those cells. Σ x² would not change the ranking.
    d2 = np.c_[np.where(is_missing, 0, -2 * centred), ~is_missing] @ distance_terms
    d2 += penalties
    ranking = np.empty((min(count, len(penalties)), len(centred)), int)
    for nearest in ranking:
        nearest[:] = d2.argmin(axis=1)
        d2[np.arange(len(centred)), nearest] = np.inf
    return ranking


def _combine_cells(offered: Array, category_starts: Array) -> Array:
    """Turn (n_donors, n_points, width) into the mean of each number, and the commonest level of a category.

    A mean of levels is a value that no complete row has. One donor's numbers would be copied by many rows.
    """
    combined = offered.mean(axis=0)
    if not len(category_starts):
        return np.asarray(combined)
    first = category_starts[0]
    levels = offered[:, :, first:]
    d2 = np.add.reduceat((levels - combined[:, first:]) ** 2, category_starts - first, axis=2)
    # The commonest level is the one nearest to the mean. Among equals, the nearest donor's wins.
    commonest = d2.round(3).argmin(axis=0)
    widths = np.diff(category_starts, append=offered.shape[2])
    combined[:, first:] = np.take_along_axis(levels, commonest.repeat(widths, axis=1)[None], axis=0)[0]
    return np.asarray(combined)


def _complete_donors(centred: Array, category_starts: Array) -> Array:
    """Fill each missing cell from the nearest points that have it. A cell that no point has becomes 0.

    Otherwise the rows with the same gaps would be each other's donors, and have nothing to give.
    """
    is_present = np.isfinite(centred)
    values = np.nan_to_num(centred)
    width = values.shape[1]
    n_numbers = category_starts.min(initial=width)
    edges = np.r_[np.arange(n_numbers), category_starts, width]
    completed, is_known = values, is_present
    for _ in range(_COMPLETION_ROUNDS):
        ranking = _rank_points(completed.astype(np.float64), is_known)
        completed = values.copy()
        for start, stop in pairwise(edges):
            has_cell = is_present[:, start]
            if has_cell.all() or not has_cell.any():
                continue
            ranked = ranking[~has_cell]
            nearest = ranked[has_cell[ranked]].reshape(len(ranked), -1)[:, :_N_NEAREST]
            starts = category_starts[category_starts == start] - start
            completed[~has_cell, start:stop] = _combine_cells(values[:, start:stop][nearest.T], starts)
        is_known = np.ones_like(is_present)
    return completed


def _rank_points(centred: Array, is_known: Array) -> Array:
    """Return, for each point, all the points from the nearest on. Cells that are not known must hold 0."""
    # Each cell that two points share adds its squared difference, less that of two random points.
    d2 = (centred**2 - is_known * _compute_variances(centred, is_known)) @ is_known.T
    d2 -= centred @ centred.T
    d2 += d2.T
    return np.argsort(d2, axis=1, kind="stable").astype(np.int16)


def _compute_variances(centred: Array, is_present: Array) -> Array:
    """Return each column's variance, given zeros in the cells that are not present."""
    return np.asarray((centred**2).sum(axis=0) / np.maximum(is_present.sum(axis=0), 1))
