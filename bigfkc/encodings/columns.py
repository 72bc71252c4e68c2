"""How each kind of column becomes coordinates: numbers, categories, periodic times, and places on Earth."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from bigfkc.errors import InputError
from bigfkc.storage.source import DEGREES
from bigfkc.values import Array, Value

MISSING_NAME = "(missing)"
OTHER_NAME = "(other)"
_MISSING_CODE = -1.0
_RARE_LEVEL_SHARE = 1 / 1024
_MAX_CATEGORY_WIDTH = 32
_MAX_TOTAL_WIDTH = 1024  # It bounds all the categories together, unless they are very many.
_MIN_BEND_GAIN = 0.25  # In nats a row. The logarithm of a log-normal with σ = 0.6 gains that much.
_NORMAL_IQR = 1.349


@dataclass(frozen=True, eq=False)
class Numbers(Value, name="encoded-numbers"):
    """Centres and scales the numeric columns, and tames heavy tails. Each array has one entry a column.

    x becomes (f(x) - offset) * factor. f(x) = x where `knee` is 0, and elsewhere asinh((x - pivot) / knee).
    That is a logarithm beyond the knee, but unlike one it takes any zero or negative value that comes later.
    """

    features: Array
    pivot: Array
    knee: Array
    offset: Array
    factor: Array

    @classmethod
    def fit(cls, features: Array, rows: Array, weights: Array, scales: list[str]) -> Self:
        parameters = []
        for feature, scale in zip(features, scales, strict=True):
            values = rows[:, feature].astype(np.float64)
            present = np.isfinite(values)
            parameters.append(_fit_number(values[present], weights[present], scale))
        return cls(features, *np.array(parameters).reshape(-1, 4).T.copy())

    @property
    def width(self) -> int:
        return len(self.features)

    def encode(self, rows: Array) -> Array:
        values = rows[:, self.features].astype(np.float64)
        bent = self.knee > 0
        values[:, bent] = np.arcsinh((values[:, bent] - self.pivot[bent]) / self.knee[bent])
        return (values - self.offset) * self.factor

    def decode(self, points: Array) -> Array:
        values = points / self.factor + self.offset
        bent = self.knee > 0
        values[:, bent] = np.sinh(values[:, bent]) * self.knee[bent] + self.pivot[bent]
        return values


@dataclass(frozen=True, eq=False)
class Category(Value, name="encoded-category"):
    """Makes each level of a category a point that is about equally far from every other.

    The commonest levels have an axis each, and rare and unseen ones share the last. Levels between the two,
    for which there is no axis left, have random directions.
    """

    feature: int
    codes: Array  # of the levels that are not rare, the commonest first
    vectors: Array  # (len(codes) + 1, width); the last is for all other levels
    names: tuple[str, ...] = ()  # of the levels that have an axis
    # If so, a missing cell is encoded as NaN, and its level only serves to count it in the clusters' shares.
    is_imputed: bool = False

    @classmethod
    def fit(cls, feature: int, rows: Array, weights: Array, max_width: int, *, is_imputed: bool) -> Self:
        cells = _fill_missing_codes(rows[:, feature])
        codes, levels, counts = np.unique(cells, return_inverse=True, return_counts=True)
        shares = np.bincount(levels, weights) / weights.sum()
        is_common = (shares >= _RARE_LEVEL_SHARE) & ((counts > 1) | (shares >= 0.01))
        order = np.argsort(-shares, kind="stable")
        common = order[is_common[order]]

        axes = np.eye(min(len(common) + 1, max_width))
        directions = np.random.default_rng(feature).standard_normal((len(common) + 1 - len(axes), len(axes)))
        vectors = np.r_[axes[:-1], directions / np.linalg.norm(directions, axis=1, keepdims=True), axes[-1:]]
        if is_imputed:
            shares = np.where(codes == _MISSING_CODE, 0, shares)
            shares /= shares.sum() or 1
        # One factor gives the whole category a number's variance. One for each level would favour the rarest.
        variance = 1 - shares[common] @ shares[common] - (1 - shares[common].sum()) ** 2
        vectors /= np.sqrt(max(variance, 0.5))
        return cls(feature, codes[common], vectors.astype(np.float32), is_imputed=is_imputed)

    @property
    def width(self) -> int:
        return self.vectors.shape[1]

    def find_levels(self, rows: Array) -> Array:
        """Return each row's index in `vectors`."""
        sorted_codes, levels = self._lookup
        codes = _fill_missing_codes(rows[:, self.feature])
        positions = np.searchsorted(sorted_codes, codes)
        return np.where(sorted_codes[positions] == codes, levels[positions], len(self.codes))

    def encode(self, rows: Array) -> Array:
        points = self.vectors.take(self.find_levels(rows), axis=0)
        if self.is_imputed:
            points[~np.isfinite(rows[:, self.feature])] = np.nan
        return points

    @cached_property
    def _lookup(self) -> tuple[Array, Array]:
        codes = np.r_[self.codes, np.inf]
        return np.sort(codes), np.argsort(codes)


@dataclass(frozen=True, eq=False)
class Circle(Value, name="encoded-circle"):
    """Puts a time of the day, the week or the year on a circle."""

    feature: int
    period: float
    radius: float = 1.0

    width = 2

    @classmethod
    def fit(cls, feature: int, period: float, rows: Array, weights: Array) -> Self:
        """Give the points a variance of 1, like a number's, but do not stretch a narrow arc far."""
        unit_circle = cls(feature, period)
        present = np.isfinite(rows[:, feature])
        mean = weights[present] @ unit_circle.encode(rows[present]) / (weights[present].sum() or 1)
        return replace(unit_circle, radius=float(max(1 - mean @ mean, 0.25) ** -0.5))

    def encode(self, rows: Array) -> Array:
        angle = (rows[:, self.feature] * (2 * np.pi / self.period)).astype(np.float32)
        return self.radius * np.c_[np.cos(angle), np.sin(angle)]

    def decode(self, points: Array) -> Array:
        return np.arctan2(points[:, 1], points[:, 0]) / (2 * np.pi) % 1 * self.period


@dataclass(frozen=True, eq=False)
class Place(Value, name="encoded-place"):
    """Puts a latitude and a longitude on a sphere.

    The coordinates point north, east and up at the middle of the data, and are measured from there.
    """

    features: Array  # the latitude's and the longitude's
    axes: Array  # (3, 3), one in each row
    radius: float

    width = 3

    @classmethod
    def fit(cls, features: Array, rows: Array, weights: Array, scale: str) -> Self:
        """Scale all three axes alike, to the variance of two numbers, or else to degrees of arc."""
        present = np.isfinite(rows[:, features]).all(axis=1)
        vectors = _to_unit_vectors(rows[present][:, features])
        shares = weights[present] / weights[present].sum()
        mean = shares @ vectors
        latitude, longitude = _to_degrees(mean[None])[0]
        north_east_up = [[latitude + 90, longitude], [0, longitude + 90], [latitude, longitude]]
        variance = shares @ ((vectors - mean) ** 2).sum(axis=1)
        radius = np.degrees(1) if scale == "none" or variance < 1e-20 else np.sqrt(2 / variance)
        return cls(features, _to_unit_vectors(np.array(north_east_up)), float(radius))

    def encode(self, rows: Array) -> Array:
        degrees = rows[:, self.features]
        for values, (kind, (low, high)) in zip(degrees.T, DEGREES.items(), strict=True):
            invalid = values[(values < low) | (values > high)]
            if len(invalid):
                raise InputError(
                    f"A {kind} is {invalid[0]:g}, outside {low} to {high} degrees. Correct or empty it, or "
                    "read both columns as plain numbers, as in --columns lat:number,lon:number."
                )
        return self.radius * (_to_unit_vectors(degrees) @ self.axes.T - (0, 0, 1))

    def decode(self, points: Array) -> Array:
        return _to_degrees((points.astype(np.float64) / self.radius + (0, 0, 1)) @ self.axes)


def limit_category_width(n_categories: int) -> int:
    """Return the most coordinates that each of so many categories may take."""
    return max(4, min(_MAX_CATEGORY_WIDTH, _MAX_TOTAL_WIDTH // max(1, n_categories)))


def is_rounding_noise(values: Array) -> bool:
    """Return whether the values differ only by rounding, as do sums of shares or differences that are 0."""
    magnitude, spread = np.abs(values).max(), np.ptp(values)
    if magnitude < 1e-6 and (np.frexp(values)[0] * 2**10 % 1 == 0).all():  # Cancellation leaves few digits.
        return True
    if (values % 1 == 0).all() and magnitude < 2**53:
        return False
    return bool(spread <= 1e-13 * magnitude or (spread <= 1e-5 * magnitude and len(np.unique(values)) <= 24))


def _fit_number(values: Array, weights: Array, scale: str) -> tuple[float, float, float, float]:
    """Return the pivot, knee, offset and factor of one column, given the values that are present."""
    if not len(values):
        return 0, 0, 0, 1e-30  # Nothing is known of its spread, so later values must not count.
    mean, deviation = _compute_mean_and_std(values, weights)
    if scale == "none":  # It is centred only where float32 would lose the differences.
        return 0, 0, mean * (abs(mean) > 1000 * deviation), 1
    if not deviation or is_rounding_noise(values):
        return 0, 0, mean, 1 / max(1, abs(mean))
    if scale == "robust":
        low, median, high = _compute_quantiles(values, weights, 0.25, 0.5, 0.75)
        return 0, 0, median, _NORMAL_IQR / (high - low) if high > low else 1 / deviation
    if scale != "auto":
        return 0, 0, mean, 1 / deviation

    bend = _find_bend(values, weights) if len(np.unique(values)) > 2 else None
    pivot, knee = bend or (0, 0)
    if bend:
        values = np.arcsinh((values - pivot) / knee)
        mean, deviation = _compute_mean_and_std(values, weights)
    # Standardising a rare flag, or a column that is mostly 0, would put its few other rows far from all.
    gaps = values - _compute_quantiles(values, weights, 0.5)
    typical_gap = np.sqrt(np.average(gaps[gaps != 0] ** 2, weights=weights[gaps != 0]))
    return pivot, knee, mean, min(1 / deviation, 2 / typical_gap)


def _find_bend(values: Array, weights: Array) -> tuple[float, float] | None:
    """Return the pivot and knee under which the values are likeliest to be normal, if that gains enough."""
    (median,) = _compute_quantiles(values, weights, 0.5)
    differs = values != median
    (median_gap,) = _compute_quantiles(np.abs(values - median)[differs], weights[differs], 0.5)
    bends = [(median, 3 * median_gap)]
    if values.min() >= 0:  # Zeros are left out, since a heap of them would favour ever smaller knees.
        values, weights = values[values > 0], weights[values > 0]
        bends += [(0.0, knee) for knee in _compute_quantiles(values, weights, 0.01, 0.1, 0.5)]
    _, deviation = _compute_mean_and_std(values, weights)
    if not deviation:
        return None

    def measure_gain(bend: tuple[float, float]) -> float:
        pivot, knee = bend
        shifted = values - pivot
        log_stretch = np.average(np.log(np.hypot(shifted, knee)), weights=weights)
        _, bent_deviation = _compute_mean_and_std(np.arcsinh(shifted / knee), weights)
        return np.log(deviation / (bent_deviation or np.inf)) - log_stretch

    best = max(bends, key=measure_gain)
    return best if measure_gain(best) > _MIN_BEND_GAIN else None


def _compute_mean_and_std(values: Array, weights: Array) -> tuple[float, float]:
    mean = values[0] + np.average(values - values[0], weights=weights)
    return mean, np.sqrt(np.average((values - mean) ** 2, weights=weights))


def _compute_quantiles(values: Array, weights: Array, *shares: float) -> Array:
    return np.quantile(values, shares, weights=weights, method="inverted_cdf")


def _fill_missing_codes(cells: Array) -> Array:
    return np.where(np.isfinite(cells), cells, _MISSING_CODE)


def _to_unit_vectors(degrees: Array) -> Array:
    north, east = np.radians(degrees.astype(np.float64)).T
    return np.c_[np.cos(north) * np.cos(east), np.cos(north) * np.sin(east), np.sin(north)]


def _to_degrees(vectors: Array) -> Array:
    x, y, z = vectors.T
    return np.degrees(np.c_[np.arctan2(z, np.hypot(x, y)), np.arctan2(y, x)])
