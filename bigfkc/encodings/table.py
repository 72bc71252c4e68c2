"""The encoding of a whole row, and the way back to the input's own names and units.

MERGED encodings.donors: Missing cells: a row borrows them from the fitted rows that are nearest in the cells that it has.

A column's mean would put the row between the clusters, where such rows form clusters of their own.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from bigfkc.encodings.columns import MISSING_NAME, OTHER_NAME, Category, Circle, Numbers, Place, most_width
from bigfkc.errors import listing
from bigfkc.notes import Choice
from bigfkc.storage.source import DEGREES, PERIODS, Layout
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


FITTED_ROWS, DONOR_CANDIDATES = 2**16, 4096
_LARGEST = 1e15  # its square is still a float32


def most_encoded_width(layout: Layout) -> int:
    kinds = layout.kinds or ()
    categories, circles = kinds.count("category"), sum(map(kinds.count, PERIODS))
    return layout.n_features + circles + kinds.count("latitude") + categories * (most_width(categories) - 1)


@dataclass(frozen=True, eq=False)
class Encoding(Value, name="encoding"):
    """Points hold the numbers, two coordinates for each circle, three for each place, and categories."""

    names: tuple[str, ...]  # of the features
    kinds: tuple[str, ...]
    numbers: Numbers
    circles: tuple[Circle, ...]
    categories: tuple[Category, ...]
    donors: Donors | None = None
    places: tuple[Place, ...] = ()

    @classmethod
    def fitted(cls, layout: Layout, rows: Array, weights: Array, row_numbers: Array, scale: str) -> Self:
        step = 1 + len(rows) // FITTED_ROWS
        picked = np.sort(np.random.default_rng(0).permutation(len(rows))[::step]) if step > 1 else slice(None)
        rows, weights, row_numbers = rows[picked], weights[picked], row_numbers[picked]
        kinds = layout.kinds or ("number",) * layout.n_features
        linear = np.flatnonzero(np.isin(kinds, ("number", "time")))
        scales = [scale if kinds[i] == "number" or scale == "robust" else "standard" for i in linear]
        width = most_width(kinds.count("category"))
        pairs = np.transpose([np.flatnonzero(np.isin(kinds, kind)) for kind in DEGREES])
        encoding = cls(
            layout.feature_names or tuple(map(str, range(layout.n_features))),
            kinds,
            Numbers.fitted(linear, rows, weights, scales),
            tuple(Circle.fitted(i, PERIODS[k], rows, weights) for i, k in enumerate(kinds) if k in PERIODS),
            tuple(Category.fitted(i, rows, weights, width) for i, k in enumerate(kinds) if k == "category"),
            places=tuple(Place.fitted(pair, rows, weights, scale) for pair in pairs),
        )._with_level_names(layout, rows, row_numbers)
        if not layout.keeps_missing:
            return encoding
        few = np.random.default_rng(0).permutation(len(rows))[:DONOR_CANDIDATES]
        return replace(encoding, donors=Donors.among(encoding(rows[few])))

    @property
    def width(self) -> int:
        return sum(part.width for part in self._parts)

    @property
    def feature_of_coordinates(self) -> Array:
        """The feature behind each coordinate."""
        circles, categories = (
            [[p.feature] * p.width for p in parts] for parts in (self.circles, self.categories)
        )
        places = [place.features[[0, 1, 0]] for place in self.places]
        return np.concatenate([self.numbers.features, *circles, *places, *categories]).astype(int)

    @property
    def choices(self) -> tuple[Choice, ...]:
        bent = [self.names[feature] for feature in self.numbers.features[self.numbers.knee > 0]]
        reason = "these have heavy tails, and are taken on a logarithmic scale"
        return (Choice("logarithms", listing(bent), reason),) if bent else ()

    def __call__(self, rows: Array) -> Array:
        points = np.empty((len(rows), self.width), np.float32)
        if self.donors is not None or not np.isfinite(rows).all():
            rows = np.where(np.isfinite(rows), rows, np.nan)
        for part, columns in self._spans():
            encoded = part.encode(rows)
            points[:, columns] = encoded.clip(-_LARGEST, _LARGEST) if part is self.numbers else encoded
        if self.donors is not None:
            self.donors.fill(points)
        return points

    def decode(self, points: Array) -> Array:
        """Rows in the input's units. A mean of levels is no level, so a category's cell is NaN."""
        rows = np.full((len(points), len(self.names)), np.nan)
        for part, columns in self._spans():
            if not isinstance(part, Category):
                rows[:, part.feature if isinstance(part, Circle) else part.features] = part.decode(
                    points[:, columns]
                )
        return rows

    @property
    def n_summands(self) -> int:
        return self.width + self.numbers.width

    def summands(self, rows: Array) -> Array:
        """What is averaged for `means` and `level_shares`: laid out as points, then numbers' presence."""
        out, at = np.zeros((len(rows), self.n_summands)), np.arange(len(rows))
        for part, columns in self._spans():
            if isinstance(part, Category):
                out[at, columns.start + np.minimum(part.levels(rows), part.width - 1)] = 1
            else:
                cells = rows[:, part.features] if isinstance(part, Numbers) else part.encode(rows)
                out[:, columns] = np.where(np.isfinite(cells), cells, 0)
        out[:, self.width :] = np.isfinite(rows[:, self.numbers.features])
        return out

    def means(self, averages: Array) -> Array:
        """Each cluster's mean of the cells that are there; on a circle, the circular mean."""
        rows = np.full((len(averages), len(self.names)), np.nan)
        for part, columns in self._spans():
            if isinstance(part, Circle):
                rows[:, part.feature] = part.decode(averages[:, columns])
            elif isinstance(part, Place):
                rows[:, part.features] = part.decode(averages[:, columns])
            elif isinstance(part, Numbers):
                with np.errstate(invalid="ignore"):
                    rows[:, part.features] = averages[:, columns] / averages[:, self.width :]
        return rows

    def level_shares(self, averages: Array) -> dict[str, dict[str, Array]]:
        """For each category and each of its common levels, the share of each cluster that has that level."""
        return {
            self.names[part.feature]: {
                name: shares
                for name, shares in zip((*part.names, OTHER_NAME), averages[:, columns].T, strict=True)
                if name != OTHER_NAME or (shares > 0).any()
            }
            for part, columns in self._spans()
            if isinstance(part, Category)
        }

    @property
    def _parts(self) -> tuple[Any, ...]:
        return self.numbers, *self.circles, *self.places, *self.categories

    def _spans(self) -> list[tuple[Any, slice]]:
        start = 0
        return [(part, slice(start, start := start + part.width)) for part in self._parts]

    def _with_level_names(self, layout: Layout, rows: Array, row_numbers: Array) -> Self:
        """Only codes travel with the rows, so the first sampled row of each level is read again."""
        if not self.categories:
            return self
        assert layout.levels_at is not None
        firsts = [
            row_numbers[np.unique(c.levels(rows), return_index=True)[1][: c.width - 1]]
            for c in self.categories
        ]
        wanted = np.unique(np.concatenate(firsts))
        texts, named = layout.levels_at(wanted) if len(wanted) else {}, []
        for category, numbers in zip(self.categories, firsts, strict=True):
            found = (texts[self.names[category.feature]][at] for at in np.searchsorted(wanted, numbers))
            named.append(replace(category, names=tuple(text or MISSING_NAME for text in found)))
        return replace(self, categories=tuple(named))
