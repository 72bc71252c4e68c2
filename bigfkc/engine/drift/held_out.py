"""How far new rows lie from the fitted ones, against how far fitted rows would, had they been new.

A model's outlier scores flatter the rows that it has seen, the more so the wider they are, and the more they
resemble their neighbours in time. Here both sides are measured against the same other rows.

MERGED engine.drift.dependence: Rows that follow one another in time or space say less than as many independent ones.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from bigfkc.engine.drift.reference import OUTLYING, Seen
from bigfkc.engine.outliers import quantiles
from bigfkc.metrics.comparisons import SMALL, effect, effective_count, evidence
from bigfkc.neighbours.exact import Neighbours
from bigfkc.numerics.centring import Centring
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


_FOLDS, _NEAREST, _MOST_FITTED = 8, 3, 8192
_CHANCE = 1e-3  # looser than a sign's own test, which this one only confirms
_REMOTE = 2.0  # a group's squared distance, over that which 99% of the held-out rows stay within


@dataclass(frozen=True, eq=False)
class HeldOut:
    """Squared distances, (2, n): as they are, and over the usual one in the row's cluster."""

    before: Array
    now: Array
    weights: Array  # of `before`
    new: Seen
    dependence: Dependence

    @classmethod
    def of(cls, fitted: Coreset, labels: Array, new: Seen, dependence: Dependence) -> Self | None:
        """None for too few fitted rows. A fold is kept apart from the runs on either side of its own."""
        if len(fitted) < 2 * _FOLDS:
            return None
        every = slice(None, None, -(-len(fitted) // _MOST_FITTED))
        folds = np.arange(len(fitted))[every] // max(int(dependence.usual[0]), every.step) % _FOLDS
        frame, fitted, labels = Centring.of(fitted.points), fitted[every], labels[every]
        before, now = np.zeros(len(fitted)), np.zeros(len(new.rows))
        for fold in range(_FOLDS):
            search = Neighbours(frame(fitted.points[(folds - fold + 1) % _FOLDS > 2]))
            before[folds == fold] = search(frame(fitted.points[folds == fold]), _NEAREST)[1].mean(axis=1)
            if len(rows := new.rows.points[fold::_FOLDS]):
                now[fold::_FOLDS] = search(frame(rows), _NEAREST)[1].mean(axis=1)
        usual = np.full(max(labels.max(), new.labels.max()) + 1, np.median(before))
        for cluster in np.flatnonzero(np.bincount(labels) >= 2 * _FOLDS):
            usual[cluster] = np.median(before[labels == cluster])
        usual += 1e-3 * before.mean() + 1e-30
        sides = np.array([before, before / usual[labels]]), np.array([now, now / usual[new.labels]])
        return cls(*sides, fitted.weights, new, dependence)

    @property
    def _edges(self) -> Array:
        return np.array([quantiles(side, self.weights, np.array([OUTLYING])) for side in self.before]) + 1e-6

    def has_more_outliers(self) -> bool:
        edges, (run_before, run_now) = self._edges, self.dependence.usual
        before = np.average(self.before > edges, axis=1, weights=self.weights)
        now = np.average(self.now > edges, axis=1, weights=self.new.rows.weights)
        found = evidence(before, effective_count(self.weights) / run_before, now, self.new.count / run_now)
        return bool(((effect(before, now) >= SMALL / 2) & (found > -np.log(_CHANCE))).any())

    def is_remote(self, group: Array) -> bool:
        """Whether these new rows lie farther out than the fitted ones ever wander."""
        return bool((np.median(self.now[:, group], axis=1) > _REMOTE * self._edges[:, 0]).any())
