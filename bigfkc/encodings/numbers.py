"""Numbers: centring, scaling, and taming heavy tails."""

from dataclasses import dataclass
from typing import Self

import numpy as np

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
