"""Two checks that keep drift from raising false alarms.

A model's outlier scores flatter the rows that it has seen, the more so the wider the rows are, and the more
they resemble their neighbours in time. `HeldOut` therefore measures new and fitted rows against the same
other rows. `Dependence` allows for rows that follow one another in time or space, which are weaker evidence
than as many independent rows.
"""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np

from bigfkc.engine.drift.reference import OUTLIER_THRESHOLD, ScoredRows
from bigfkc.engine.outliers import compute_weighted_quantiles
from bigfkc.metrics.comparisons import (
    SMALL_EFFECT,
    compute_cohens_h,
    compute_log_likelihood_ratio,
    count_effective_rows,
)
from bigfkc.neighbours.exact import Neighbours
from bigfkc.numerics.centring import Centring
from bigfkc.numerics.coreset import Coreset
from bigfkc.values import Array

_MIN_CORRELATION = 0.15  # One contiguous new group alone causes a correlation of about its share of the rows.
_MIN_INDEPENDENT_ROWS = 25  # With this many, a change in most of the rows is always significant.
_COLUMNS_AT_ONCE = 16
_N_FOLDS = 8
_N_NEIGHBOURS = 3
_MAX_FITTED_ROWS = 8192
_SIGNIFICANCE = 1e-3  # It is looser than the level of the first test, which this one only confirms.
_REMOTE_RATIO = 2.0  # A remote group's squared distance is this many times the held-out rows' 99% quantile.


@dataclass(frozen=True, eq=False)
class Dependence:
    """For each coordinate, how many consecutive rows count as one, among the fitted and the new rows."""

    before: Array
    now: Array

    @classmethod
    def from_rows(cls, fitted: Coreset, labels: Array, new: ScoredRows) -> Self:
        before = _estimate_correlation_times(fitted.points, labels)
        now = _estimate_correlation_times(new.rows.points, new.labels)
        # Drift itself can make new rows follow one another, so the fitted rows set their limit. It is
        # higher if the new rows were sampled more densely.
        density_ratio = max(1.0, float(fitted.weights.mean() / new.rows.weights.mean()))
        return cls(before, np.minimum(now, before * density_ratio))

    @property
    def medians(self) -> tuple[float, float]:
        """The same numbers for whole rows, before and now."""
        return float(np.median(self.before)), float(np.median(self.now))


@dataclass(frozen=True, eq=False)
class HeldOut:
    """The squared distances of fitted and of new rows to their nearest fitted rows in other folds.

    `before` and `now` have the shape (2, n_rows). They hold the distances as they are, and divided by the
    median in the row's cluster.
    """

    before: Array
    now: Array
    fitted_weights: Array
    new: ScoredRows
    dependence: Dependence

    @classmethod
    def from_rows(
        cls, fitted: Coreset, labels: Array, new: ScoredRows, dependence: Dependence
    ) -> Self | None:
        """Measure the distances, or return None if there are too few fitted rows."""
        if len(fitted) < 2 * _N_FOLDS:
            return None
        frame = Centring.fit(fitted.points)
        step = math.ceil(len(fitted) / _MAX_FITTED_ROWS)
        run_length = max(int(dependence.medians[0]), step)
        folds = np.arange(0, len(fitted), step) // run_length % _N_FOLDS
        fitted, labels = fitted[::step], labels[::step]

        before, now = np.zeros(len(fitted)), np.zeros(len(new.rows))
        for fold in range(_N_FOLDS):
            # The folds on either side are left out too, since their runs adjoin this fold's.
            is_distant = (folds - fold + 1) % _N_FOLDS > 2
            search = Neighbours(frame(fitted.points[is_distant]))
            before[folds == fold] = search(frame(fitted.points[folds == fold]), _N_NEIGHBOURS)[1].mean(axis=1)
            new_points = new.rows.points[fold::_N_FOLDS]
            if len(new_points):
                now[fold::_N_FOLDS] = search(frame(new_points), _N_NEIGHBOURS)[1].mean(axis=1)

        medians = np.full(max(labels.max(), new.labels.max()) + 1, np.median(before))
        for cluster in np.flatnonzero(np.bincount(labels) >= 2 * _N_FOLDS):
            medians[cluster] = np.median(before[labels == cluster])
        medians += 1e-3 * before.mean() + 1e-30
        before = np.array([before, before / medians[labels]])
        now = np.array([now, now / medians[new.labels]])
        return cls(before, now, fitted.weights, new, dependence)

    def has_more_outliers(self) -> bool:
        """Return whether significantly more new rows than held-out ones lie far out, by either measure."""
        thresholds = self._thresholds
        before = np.average(self.before > thresholds, axis=1, weights=self.fitted_weights)
        now = np.average(self.now > thresholds, axis=1, weights=self.new.rows.weights)
        run_before, run_now = self.dependence.medians
        n_before = count_effective_rows(self.fitted_weights) / run_before
        n_now = self.new.effective_size / run_now
        is_large = compute_cohens_h(before, now) >= SMALL_EFFECT / 2
        is_significant = compute_log_likelihood_ratio(before, n_before, now, n_now) > -np.log(_SIGNIFICANCE)
        return bool((is_large & is_significant).any())

    def is_remote(self, group: Array) -> bool:
        """Return whether the new rows in this mask lie farther out than the fitted ones ever wander."""
        return bool((np.median(self.now[:, group], axis=1) > _REMOTE_RATIO * self._thresholds[:, 0]).any())

    @property
    def _thresholds(self) -> Array:
        """The distance beyond which a row is an outlier, for each measure. The shape is (2, 1)."""
        level = np.array([OUTLIER_THRESHOLD])
        return (
            np.array(
                [
                    compute_weighted_quantiles(distances, self.fitted_weights, level)
                    for distances in self.before
                ]
            )
            + 1e-6
        )


def _estimate_correlation_times(points: Array, labels: Array) -> Array:
    """Return 1 + 2 Σ ρ(lag) for each coordinate, where ρ is the autocorrelation of being above the mean.

    The mean is that of the row's cluster, so rows that are merely sorted by cluster count as independent.
    """
    n_rows = len(labels)
    order = np.argsort(labels, kind="stable")
    _, starts, sizes = np.unique(labels[order], return_index=True, return_counts=True)

    def centre(values: Array) -> Array:
        return values - (np.add.reduceat(values, starts) / sizes[:, None]).repeat(sizes, axis=0)

    times = np.ones(points.shape[1])
    min_correlation = max(_MIN_CORRELATION, 4 / np.sqrt(n_rows))
    for first in range(0, len(times), _COLUMNS_AT_ONCE):
        span = slice(first, first + _COLUMNS_AT_ONCE)
        is_above = centre(points[order, span].astype(np.float64)) > 0
        signal = centre(is_above.astype(np.float64))
        sum_of_squares = (signal * signal).sum(axis=0) + 1e-9
        is_correlated = np.ones(signal.shape[1], bool)
        lag = 1
        while is_correlated.any() and lag < n_rows:  # Each lag stands for all those up to its double.
            correlation = (signal[lag:] * signal[:-lag]).sum(axis=0) / sum_of_squares
            is_correlated &= correlation > min_correlation
            times[span] += 2 * lag * correlation * is_correlated
            lag *= 2
    return times.clip(max=max(1, n_rows / _MIN_INDEPENDENT_ROWS))
