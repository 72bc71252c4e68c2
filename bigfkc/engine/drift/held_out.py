"""How far new rows lie from the fitted ones, against how far fitted rows would, had they been new.

A model's outlier scores flatter the rows that it has seen, the more so the wider they are, and the more they
resemble their neighbours in time. Here both sides are measured against the same other rows.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from bigfkc.engine.cells import quantiles
from bigfkc.engine.drift.dependence import Dependence
from bigfkc.engine.drift.reference import Seen
from bigfkc.engine.drift.watch import OUTLYING
from bigfkc.metrics.shares import SMALL, effect, effective_count, evidence
from bigfkc.neighbours.exact import Neighbours
from bigfkc.numerics.centring import Centring
from bigfkc.numerics.coreset import Coreset
from bigfkc.values import Array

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
