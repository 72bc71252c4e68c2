"""Which of the input's features have changed, the most changed first."""

import numpy as np

from bigfkc.engine.cells import quantiles
from bigfkc.engine.drift.dependence import Dependence
from bigfkc.engine.fitted import Fitted
from bigfkc.engine.preparation.project import Project
from bigfkc.metrics.shares import SMALL, effective_count, has_risen
from bigfkc.metrics.statistics import Statistics
from bigfkc.numerics.coreset import Coreset
from bigfkc.values import Array

MOST_NAMED = 50
_TAILS = np.array([0, 0.005, 0.02, 0.05, 0.1, 0.2, 0.35, 0.5, 0.65, 0.8, 0.9, 0.95])
_EVEN = np.linspace(0.005, 0.995, 100)
_SLACK = 0.05  # of a feature's spread, so that rounding cannot carry a heap of equal values over a threshold
_MOVED_MEAN = 0.5  # in spreads


def changed_features(fitted: Fitted, before: Coreset, now: Coreset, dependence: Dependence) -> list[int]:
    """Those with more rows, or fewer, beyond one of their quantiles. Either side is prepared rows."""
    n_before = effective_count(before.weights) / dependence.before
    n_now = effective_count(now.weights) / dependence.now
    width, found = before.points.shape[1], []
    for column in range(width):
        sides = [(side.points[:, column].astype(np.float64), side.weights) for side in (before, now)]
        counts = n_before[column], n_now[column]
        was, is_now = (quantiles(*side, _EVEN) for side in sides)
        spread = (was[-5] - was[4]) / 3.3 or float(sides[0][0].std())
        slack = max(_SLACK * spread, 1e-6 * np.abs(was).max(), 1e-30)
        changed = any(
            _spills(sign * a, wa, n_a, sign * b, wb, n_b, slack, width)
            for sign in (1, -1)
            for ((a, wa), (b, wb)), (n_a, n_b) in ((sides, counts), (sides[::-1], counts[::-1]))
        )
        found.append((changed, np.abs(is_now - was).mean(), spread))
    changes, distances, spreads = np.array(found).T
    # By the earth mover's distance. A rare level's axis has hardly any spread, and must not win by that.
    spreads = np.maximum(spreads, 0.5 if fitted.preparation.encoding else 1e-3 * spreads.max() + 1e-30)
    ranked = [column for column in np.argsort(-distances / spreads, kind="stable") if changes[column]]
    return list(dict.fromkeys(_feature_of(fitted, width)[ranked].tolist()))


def _spills(
    a: Array, a_weights: Array, n_a: float, b: Array, b_weights: Array, n_b: float, slack: float, width: int
) -> bool:
    """Whether more of b than of a lies above one of a's quantiles."""
    (a, a_below), (b, b_below) = _cumulative(a, a_weights), _cumulative(b, b_weights)
    edges = a[np.minimum(np.searchsorted(a_below[1:], 1 - _TAILS), len(a) - 1)]
    a_above = 1 - a_below[np.searchsorted(a, edges, side="right")]
    b_above = 1 - b_below[np.searchsorted(b, edges + slack, side="right")]
    return bool(has_risen(a_above, n_a, b_above, n_b, 2 * len(_TAILS) * width).any())


def _cumulative(values: Array, weights: Array) -> tuple[Array, Array]:
    order = np.argsort(values)
    return values[order], np.r_[0, np.cumsum(weights[order]) / weights.sum()]


def _feature_of(fitted: Fitted, width: int) -> Array:
    """The input's feature behind each of so many coordinates."""
    origins = fitted.preparation.origins
    return np.arange(width) if origins is None else origins


def moved_means(fitted: Fitted, before: Coreset, now: Coreset, statistics: Statistics) -> list[int]:
    """For rows so wide that only their projections are kept: the features whose means have moved most."""
    projection, total = fitted.preparation.step(Project), statistics.weights.sum()
    assert projection is not None
    if statistics.feature_sums.size and fitted.preparation.steps == (projection,):
        shift = projection.scale(statistics.feature_sums.sum(axis=0) / total)
    else:
        was, is_now = (np.average(side.points, axis=0, weights=side.weights) for side in (before, now))
        shift = projection.components @ (is_now - was)
    ranked = np.argsort(-np.abs(shift), kind="stable")[:MOST_NAMED]
    ranked = ranked[np.abs(shift[ranked]) >= _MOVED_MEAN * np.abs(shift).max()]
    return list(dict.fromkeys(_feature_of(fitted, len(shift))[ranked].tolist()))


def emptied_features(fitted: Fitted, statistics: Statistics, n_now: float) -> list[int]:
    """Numbers that are missing more often. Imputing hides that from every other test."""
    encoding = fitted.preparation.encoding
    if encoding is None or encoding.donors is None or not statistics.feature_sums.size:
        return []
    donors, width = encoding.donors.points, encoding.numbers.width
    before = np.isnan(donors[:, :width]).mean(axis=0)
    now = 1 - statistics.feature_sums[:, encoding.width :].sum(axis=0) / statistics.weights.sum()
    risen = has_risen(before, len(donors), now, n_now, max(width, 1), 2 * SMALL)
    return [int(encoding.numbers.features[i]) for i in np.argsort(before - now, kind="stable") if risen[i]]
