"""Rows that follow one another in time or space say less than as many independent ones."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from bigfkc.engine.drift.reference import Seen
from bigfkc.numerics.coreset import Coreset
from bigfkc.values import Array

_LEAST_CORRELATION = 0.15  # one contiguous group of newcomers causes about its share of the rows
_FEWEST_INDEPENDENT = 25  # so that a change of most rows is always beyond chance
_COLUMNS_AT_ONCE = 16


@dataclass(frozen=True, eq=False)
class Dependence:
    """For each coordinate, how many consecutive rows of either sample count as one."""

    before: Array
    now: Array

    @classmethod
    def of(cls, fitted: Coreset, labels: Array, new: Seen) -> Self:
        """Drift itself can make new rows follow one another, so the fitted rows set their limit."""
        before = _correlation_times(fitted.points, labels)
        sparser = max(1.0, float(fitted.weights.mean() / new.rows.weights.mean()))
        return cls(before, np.minimum(_correlation_times(new.rows.points, new.labels), before * sparser))

    @property
    def usual(self) -> tuple[float, float]:
        """Of whole rows, before and now."""
        return float(np.median(self.before)), float(np.median(self.now))


def _correlation_times(points: Array, labels: Array) -> Array:
    """1 + 2 Σ ρ(lag), of whether a row is above its cluster's mean. Rows sorted by cluster do not count."""
    order, n = np.argsort(labels, kind="stable"), len(labels)
    _, starts, sizes = np.unique(labels[order], return_index=True, return_counts=True)

    def centred(values: Array) -> Array:
        return values - (np.add.reduceat(values, starts) / sizes[:, None]).repeat(sizes, axis=0)

    times, least = np.ones(points.shape[1]), max(_LEAST_CORRELATION, 4 / np.sqrt(n))
    for first in range(0, len(times), _COLUMNS_AT_ONCE):
        span = slice(first, first + _COLUMNS_AT_ONCE)
        sides = centred((centred(points[order, span].astype(np.float64)) > 0).astype(np.float64))
        total, going, lag = (sides * sides).sum(axis=0) + 1e-9, np.ones(sides.shape[1], bool), 1
        while going.any() and lag < n:  # each lag stands for those up to its double
            correlation = (sides[lag:] * sides[:-lag]).sum(axis=0) / total
            going &= correlation > least
            times[span] += 2 * lag * correlation * going
            lag *= 2
    return times.clip(max=max(1, n / _FEWEST_INDEPENDENT))
