"""Numbers: centring, scaling, and taming heavy tails.

MERGED encodings.categories: Categories: each level is a point, about equally far from every other.

MERGED encodings.circles: Times of the day, the week and the year, each on a circle.

MERGED encodings.places: A latitude and a longitude, as a point on a sphere.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from bigfkc.errors import InputError
from bigfkc.storage.source import DEGREES
from bigfkc.values import Array, Value

LEAST_GAIN = 0.25  # in nats a row; the logarithm of a log-normal with σ = 0.6 gains that much
NORMAL_IQR = 1.349


@dataclass(frozen=True, eq=False)
class Numbers(Value, name="encoded-numbers"):
    """(f(x) - offset) * factor. Where `knee` is not 0, f(x) = asinh((x - pivot) / knee); elsewhere f(x) = x.

    That is a logarithm beyond the knee, but unlike one it takes any zero or negative value that comes later.
    """

    features: Array
    pivot: Array
    knee: Array
    offset: Array
    factor: Array

    @classmethod
    def fitted(cls, features: Array, rows: Array, weights: Array, scales: list[str]) -> Self:
        fits = []
        for feature, scale in zip(features, scales, strict=True):
            present = np.isfinite(values := rows[:, feature].astype(np.float64))
            fits.append(_fit(values[present], weights[present], scale))
        return cls(features, *np.array(fits).reshape(-1, 4).T.copy())

    @property
    def width(self) -> int:
        return len(self.features)

    def encode(self, rows: Array) -> Array:
        values, bent = rows[:, self.features].astype(np.float64), self.knee > 0
        values[:, bent] = np.arcsinh((values[:, bent] - self.pivot[bent]) / self.knee[bent])
        return (values - self.offset) * self.factor

    def decode(self, points: Array) -> Array:
        values, bent = points / self.factor + self.offset, self.knee > 0
        values[:, bent] = np.sinh(values[:, bent]) * self.knee[bent] + self.pivot[bent]
        return values


def is_rounding(values: Array) -> bool:
    """Whether these differ by rounding alone, as do sums of shares, or differences that should be 0."""
    size, spread = np.abs(values).max(), np.ptp(values)
    if size < 1e-6 and (np.frexp(values)[0] * 2**10 % 1 == 0).all():  # cancellation leaves few digits
        return True
    if (values % 1 == 0).all() and size < 2**53:
        return False
    return bool(spread <= 1e-13 * size or (spread <= 1e-5 * size and len(np.unique(values)) <= 24))


def _fit(values: Array, weights: Array, scale: str) -> tuple[float, float, float, float]:
    if not len(values):
        return 0, 0, 0, 1e-30  # nothing is known of its spread, so later values must not count
    mean, deviation = _moments(values, weights)
    if scale == "none":  # centred only where float32 would lose the differences
        return 0, 0, mean * (abs(mean) > 1000 * deviation), 1
    if not deviation or is_rounding(values):
        return 0, 0, mean, 1 / max(1, abs(mean))
    if scale == "robust":
        low, median, high = _quantiles(values, weights, 0.25, 0.5, 0.75)
        return 0, 0, median, NORMAL_IQR / (high - low) if high > low else 1 / deviation
    if scale != "auto":
        return 0, 0, mean, 1 / deviation
    if bend := _bend(values, weights) if len(np.unique(values)) > 2 else None:
        values = np.arcsinh((values - bend[0]) / bend[1])
        mean, deviation = _moments(values, weights)
    # Standardised, a rare flag or a column that is mostly 0 would put its few other rows far from all.
    gaps = values - _quantiles(values, weights, 0.5)
    gap = np.sqrt(np.average(gaps[gaps != 0] ** 2, weights=weights[gaps != 0]))
    pivot, knee = bend or (0, 0)
    return pivot, knee, mean, min(1 / deviation, 2 / gap)


def _bend(values: Array, weights: Array) -> tuple[float, float] | None:
    """The pivot and knee under which the values are likeliest as a normal sample, if that gains enough."""
    (median,) = _quantiles(values, weights, 0.5)
    apart = values != median
    bends = [(median, 3 * _quantiles(np.abs(values - median)[apart], weights[apart], 0.5)[0])]
    if values.min() >= 0:  # a heap of zeros would favour any knee, the smaller the better
        values, weights = values[values > 0], weights[values > 0]
        bends += [(0.0, knee) for knee in _quantiles(values, weights, 0.01, 0.1, 0.5)]
    if not (deviation := _moments(values, weights)[1]):
        return None

    def gain(bend: tuple[float, float]) -> float:
        shifted, knee = values - bend[0], bend[1]
        stretch = np.average(np.log(np.hypot(shifted, knee)), weights=weights)
        return np.log(deviation / (_moments(np.arcsinh(shifted / knee), weights)[1] or np.inf)) - stretch

    best = max(bends, key=gain)
    return best if gain(best) > LEAST_GAIN else None


def _moments(values: Array, weights: Array) -> tuple[float, float]:
    mean = values[0] + np.average(values - values[0], weights=weights)
    return mean, np.sqrt(np.average((values - mean) ** 2, weights=weights))


def _quantiles(values: Array, weights: Array, *shares: float) -> Array:
    return np.quantile(values, shares, weights=weights, method="inverted_cdf")


MOST_WIDTH, ALL_WIDTHS = 32, 1024  # of one category; of all together, unless they are very many
RARE_SHARE = 1 / 1024
MISSING, MISSING_NAME, OTHER_NAME = -1.0, "(missing)", "(other)"


def most_width(n_categories: int) -> int:
    return max(4, min(MOST_WIDTH, ALL_WIDTHS // max(1, n_categories)))


@dataclass(frozen=True, eq=False)
class Category(Value, name="encoded-category"):
    """The commonest levels have an axis each, and rare and unseen ones share the last.

    Levels between the two, for which there is no axis left, have random directions.
    """

    feature: int
    codes: Array  # of the levels that are not rare, the commonest first
    vectors: Array  # (len(codes) + 1, width); the last is for all others
    names: tuple[str, ...] = ()  # of the levels that have an axis

    @classmethod
    def fitted(cls, feature: int, rows: Array, weights: Array, most_width: int) -> Self:
        codes, levels, counts = np.unique(_codes(rows[:, feature]), return_inverse=True, return_counts=True)
        shares = np.bincount(levels, weights) / weights.sum()
        order = np.argsort(-shares, kind="stable")
        order = order[(shares[order] >= RARE_SHARE) & ((counts[order] > 1) | (shares[order] >= 0.01))]
        axes = np.eye(min(len(order) + 1, most_width))
        more = np.random.default_rng(feature).standard_normal((len(order) + 1 - len(axes), len(axes)))
        vectors = np.r_[axes[:-1], more / np.linalg.norm(more, axis=1, keepdims=True), axes[-1:]]
        # One factor gives the whole a number's variance. One for each level would let the rarest rule.
        variance = 1 - shares[order] @ shares[order] - (1 - shares[order].sum()) ** 2
        return cls(feature, codes[order], (vectors / np.sqrt(max(variance, 0.5))).astype(np.float32))

    @property
    def width(self) -> int:
        return self.vectors.shape[1]

    def levels(self, rows: Array) -> Array:
        """Each row's place in `vectors`."""
        ascending, places = self._lookup
        at = np.searchsorted(ascending, codes := _codes(rows[:, self.feature]))
        return np.where(ascending[at] == codes, places[at], len(self.codes))

    def encode(self, rows: Array) -> Array:
        return self.vectors.take(self.levels(rows), axis=0)

    @cached_property
    def _lookup(self) -> tuple[Array, Array]:
        codes = np.r_[self.codes, np.inf]
        return np.sort(codes), np.argsort(codes)


def _codes(cells: Array) -> Array:
    return np.where(np.isfinite(cells), cells, MISSING)


@dataclass(frozen=True, eq=False)
class Circle(Value, name="encoded-circle"):
    feature: int
    period: float
    radius: float = 1.0

    width = 2

    @classmethod
    def fitted(cls, feature: int, period: float, rows: Array, weights: Array) -> Self:
        """The points' variance is 1, like a number's, but a narrow arc is not stretched far."""
        circle, present = cls(feature, period), np.isfinite(rows[:, feature])
        mean = weights[present] @ circle.encode(rows[present]) / (weights[present].sum() or 1)
        return replace(circle, radius=float(max(1 - mean @ mean, 0.25) ** -0.5))

    def encode(self, rows: Array) -> Array:
        angle = (rows[:, self.feature] * (2 * np.pi / self.period)).astype(np.float32)
        return self.radius * np.c_[np.cos(angle), np.sin(angle)]

    def decode(self, points: Array) -> Array:
        return np.arctan2(points[:, 1], points[:, 0]) / (2 * np.pi) % 1 * self.period


@dataclass(frozen=True, eq=False)
class Place(Value, name="encoded-place"):
    """The coordinates point north, east and up at the middle of the data, and are measured from there."""

    features: Array  # the latitude's and the longitude's
    axes: Array  # (3, 3), one in each row
    radius: float

    width = 3

    @classmethod
    def fitted(cls, features: Array, rows: Array, weights: Array, scale: str) -> Self:
        """One factor gives the points the variance of two numbers. Unscaled, they are in degrees of arc."""
        present = np.isfinite(rows[:, features]).all(axis=1)
        vectors, shares = _unit_vectors(rows[present][:, features]), weights[present] / weights[present].sum()
        north, east = _degrees((mean := shares @ vectors)[None])[0]
        axes = _unit_vectors(np.array([[north + 90, east], [0, east + 90], [north, east]]))
        variance = shares @ ((vectors - mean) ** 2).sum(axis=1)
        in_degrees = scale == "none" or variance < 1e-20
        return cls(features, axes, float(np.degrees(1) if in_degrees else np.sqrt(2 / variance)))

    def encode(self, rows: Array) -> Array:
        degrees = rows[:, self.features]
        for values, (kind, (low, high)) in zip(degrees.T, DEGREES.items(), strict=True):
            if len(wrong := values[(values < low) | (values > high)]):
                raise InputError(
                    f"A {kind} is {wrong[0]:g}, outside {low} to {high} degrees. Correct or empty it, or "
                    "read both columns as plain numbers, as in --columns lat:number,lon:number."
                )
        return self.radius * (_unit_vectors(degrees) @ self.axes.T - (0, 0, 1))

    def decode(self, points: Array) -> Array:
        return _degrees((points.astype(np.float64) / self.radius + (0, 0, 1)) @ self.axes)


def _unit_vectors(degrees: Array) -> Array:
    north, east = np.radians(degrees.astype(np.float64)).T
    return np.c_[np.cos(north) * np.cos(east), np.cos(north) * np.sin(east), np.sin(north)]


def _degrees(vectors: Array) -> Array:
    x, y, z = vectors.T
    return np.degrees(np.c_[np.arctan2(z, np.hypot(x, y)), np.arctan2(y, x)])
