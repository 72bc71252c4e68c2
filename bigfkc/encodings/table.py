"""Encode whole rows, impute their missing cells, and decode points into the input's names and units."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from bigfkc.encodings.columns import (
    MISSING_NAME,
    OTHER_NAME,
    Category,
    Circle,
    Numbers,
    Place,
    limit_category_width,
)
from bigfkc.encodings.donors import MAX_DONORS, AveragedDonors, Donors
from bigfkc.errors import join_names
from bigfkc.notes import Choice
from bigfkc.storage.source import DEGREES, PERIODS, Layout
from bigfkc.values import Array, Value

_MAX_FITTED_ROWS = 2**16
_MAX_COORDINATE = 1e15  # Its square is still a float32.


@dataclass(frozen=True, eq=False)
class Encoding(Value, name="encoding"):
    """Turns the rows of a table into points.

    A point holds the numbers, then two coordinates for each circle, three for each place, and the categories.
    """

    names: tuple[str, ...]  # of the features
    kinds: tuple[str, ...]
    numbers: Numbers
    circles: tuple[Circle, ...]
    categories: tuple[Category, ...]
    donors: Donors | AveragedDonors | None = None
    places: tuple[Place, ...] = ()

    @classmethod
    def fit(cls, layout: Layout, rows: Array, weights: Array, row_numbers: Array, scale: str) -> Self:
        step = 1 + len(rows) // _MAX_FITTED_ROWS
        if step > 1:
            picked = np.sort(np.random.default_rng(0).permutation(len(rows))[::step])
            rows, weights, row_numbers = rows[picked], weights[picked], row_numbers[picked]
        kinds = layout.kinds or ("number",) * layout.n_features
        linear = np.flatnonzero(np.isin(kinds, ("number", "time")))
        scales = [scale if kinds[i] == "number" or scale == "robust" else "standard" for i in linear]
        periods = {i: PERIODS[kind] for i, kind in enumerate(kinds) if kind in PERIODS}
        categorical = [i for i, kind in enumerate(kinds) if kind == "category"]
        max_width = limit_category_width(len(categorical))
        place_pairs = np.transpose([np.flatnonzero(np.isin(kinds, kind)) for kind in DEGREES])
        encoding = cls(
            names=layout.feature_names or tuple(map(str, range(layout.n_features))),
            kinds=kinds,
            numbers=Numbers.fit(linear, rows, weights, scales),
            circles=tuple(Circle.fit(i, period, rows, weights) for i, period in periods.items()),
            categories=tuple(
                Category.fit(i, rows, weights, max_width, is_imputed=layout.keeps_missing)
                for i in categorical
            ),
            places=tuple(Place.fit(pair, rows, weights, scale) for pair in place_pairs),
        )
        encoding = encoding._add_level_names(layout, rows, row_numbers)
        if not layout.keeps_missing:
            return encoding
        candidates = np.random.default_rng(0).permutation(len(rows))[:MAX_DONORS]
        starts = [columns.start for part, columns in encoding._locate_parts() if isinstance(part, Category)]
        return replace(encoding, donors=Donors.from_points(encoding(rows[candidates]), np.array(starts, int)))

    @property
    def width(self) -> int:
        return sum(part.width for part in self._parts)

    @property
    def coordinate_features(self) -> Array:
        """The index of the feature behind each coordinate."""
        circles = [[circle.feature] * circle.width for circle in self.circles]
        places = [place.features[[0, 1, 0]] for place in self.places]
        categories = [[category.feature] * category.width for category in self.categories]
        return np.concatenate([self.numbers.features, *circles, *places, *categories]).astype(int)

    @property
    def has_missing_levels(self) -> bool:
        """Whether a missing category is a level of its own in an imputed row, as in earlier releases."""
        return self.donors is not None and not all(category.is_imputed for category in self.categories)

    @property
    def choices(self) -> tuple[Choice, ...]:
        bent = [self.names[feature] for feature in self.numbers.features[self.numbers.knee > 0]]
        reason = "these have heavy tails, and are taken on a logarithmic scale"
        return (Choice("logarithms", join_names(bent), reason),) if bent else ()

    def __call__(self, rows: Array) -> Array:
        points = np.empty((len(rows), self.width), np.float32)
        if self.donors is not None or not np.isfinite(rows).all():
            rows = np.where(np.isfinite(rows), rows, np.nan)
        for part, columns in self._locate_parts():
            encoded = part.encode(rows)
            points[:, columns] = (
                encoded.clip(-_MAX_COORDINATE, _MAX_COORDINATE) if part is self.numbers else encoded
            )
        if self.donors is not None:
            self.donors.impute(points)
        return points

    def decode(self, points: Array) -> Array:
        """Return rows in the input's units. A mean of levels is no level, so a category's cell is NaN."""
        rows = np.full((len(points), len(self.names)), np.nan)
        for part, columns in self._locate_parts():
            if not isinstance(part, Category):
                features = part.feature if isinstance(part, Circle) else part.features
                rows[:, features] = part.decode(points[:, columns])
        return rows

    @property
    def n_summands(self) -> int:
        return self.width + len(self.counted_features)

    @property
    def counted_features(self) -> Array:
        """The features whose missing cells are counted: the numbers, and then any imputed categories."""
        categories = [category.feature for category in self.categories if category.is_imputed]
        return np.r_[self.numbers.features, categories].astype(int)

    def compute_summands(self, rows: Array) -> Array:
        """Return the values whose averages give the clusters' means and level shares.

        They are laid out like points, and followed by a flag of presence for each of `counted_features`.
        """
        summands = np.zeros((len(rows), self.n_summands))
        for part, columns in self._locate_parts():
            if isinstance(part, Category):
                axes = columns.start + np.minimum(part.find_levels(rows), part.width - 1)
                summands[np.arange(len(rows)), axes] = 1
            else:
                cells = rows[:, part.features] if isinstance(part, Numbers) else part.encode(rows)
                summands[:, columns] = np.where(np.isfinite(cells), cells, 0)
        summands[:, self.width :] = np.isfinite(rows[:, self.counted_features])
        return summands

    def decode_means(self, averages: Array) -> Array:
        """Return each cluster's mean of the cells that are present. On a circle it is the circular mean."""
        rows = np.full((len(averages), len(self.names)), np.nan)
        for part, columns in self._locate_parts():
            if isinstance(part, Circle):
                rows[:, part.feature] = part.decode(averages[:, columns])
            elif isinstance(part, Place):
                rows[:, part.features] = part.decode(averages[:, columns])
            elif isinstance(part, Numbers):
                present_shares = averages[:, self.width : self.width + part.width]
                with np.errstate(invalid="ignore"):
                    rows[:, part.features] = averages[:, columns] / present_shares
        return rows

    def decode_level_shares(self, averages: Array) -> dict[str, dict[str, Array]]:
        """Return, for each category and each of its common levels, that level's share of each cluster."""
        return {
            self.names[part.feature]: {
                name: shares
                for name, shares in zip((*part.names, OTHER_NAME), averages[:, columns].T, strict=True)
                if name != OTHER_NAME or (shares > 0).any()
            }
            for part, columns in self._locate_parts()
            if isinstance(part, Category)
        }

    @property
    def _parts(self) -> tuple[Any, ...]:
        return self.numbers, *self.circles, *self.places, *self.categories

    def _locate_parts(self) -> Iterator[tuple[Any, slice]]:
        """Yield each part with the slice of a point's coordinates that it fills."""
        start = 0
        for part in self._parts:
            yield part, slice(start, start + part.width)
            start += part.width

    def _add_level_names(self, layout: Layout, rows: Array, row_numbers: Array) -> Self:
        """Name the levels. Rows carry only codes, so the first sampled row of each level is read again."""
        if not self.categories:
            return self
        assert layout.levels_at is not None
        first_rows = []
        for category in self.categories:
            _, firsts = np.unique(category.find_levels(rows), return_index=True)
            first_rows.append(row_numbers[firsts[: category.width - 1]])
        wanted = np.unique(np.concatenate(first_rows))
        texts = layout.levels_at(wanted) if len(wanted) else {}
        named = []
        for category, numbers in zip(self.categories, first_rows, strict=True):
            column = self.names[category.feature]
            names = tuple(texts[column][i] or MISSING_NAME for i in np.searchsorted(wanted, numbers))
            named.append(replace(category, names=names))
        return replace(self, categories=tuple(named))


def bound_encoded_width(layout: Layout) -> int:
    """Return an upper bound on the width of the points, which is known before any row is read."""
    kinds = layout.kinds or ()
    n_circles = sum(map(kinds.count, PERIODS))
    n_places = kinds.count("latitude")
    n_categories = kinds.count("category")
    return layout.n_features + n_circles + n_places + n_categories * (limit_category_width(n_categories) - 1)
