"""Missing cells: a row borrows them from the fitted rows that are nearest in the cells that it has.

A column's mean would put the row between the clusters, where such rows form clusters of their own.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from bigfkc.values import Array, Value

MOST_DONORS, MOST_VALUES, NEAREST = 1024, 2**19, 4
_TILE_ROWS = 512


@dataclass(frozen=True, eq=False)
class Donors(Value, name="donors"):
    points: Array  # less the mean; NaN where missing
    mean: Array

    @classmethod
    def among(cls, points: Array) -> Self:
        count = min(len(points), MOST_DONORS, max(64, MOST_VALUES // points.shape[1]))
        few = points[np.sort(np.random.default_rng(0).choice(len(points), count, replace=False))]
        mean = np.nansum(few, axis=0, dtype=np.float64) / np.maximum(np.isfinite(few).sum(axis=0), 1)
        return cls((few - mean).astype(np.float32), mean.astype(np.float32))

    def fill(self, points: Array) -> None:
        known, has, products, penalties = self._tables
        holed = np.flatnonzero(np.isnan(points).any(axis=1))
        for rows in np.array_split(holed, 1 + len(holed) // _TILE_ROWS):
            absent = np.isnan(tile := points[rows])
            d2 = np.c_[np.where(absent, 0, -2 * (tile - self.mean)), ~absent] @ products
            d2 += penalties
            sums, counts = np.zeros_like(tile), np.zeros_like(tile)
            for _ in range(min(NEAREST, len(known))):
                nearest = d2.argmin(axis=1)
                d2[np.arange(len(rows)), nearest] = np.inf
                sums += known[nearest]
                counts += has[nearest]
            points[rows] = np.where(absent, self.mean + sums / np.maximum(counts, 1), tile)

    @cached_property
    def _tables(self) -> tuple[Array, Array, Array, Array]:
        """A cell that a donor lacks costs it that column's variance, so whole donors are preferred."""
        has, known = np.isfinite(self.points), np.nan_to_num(self.points)
        variance = (known**2).sum(axis=0) / np.maximum(has.sum(axis=0), 1)
        return known, has, np.r_[known.T, known.T**2], (~has @ variance).astype(np.float32)
