"""Fitting a core again after new rows, without letting a cluster's number pass to other rows."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from bigfkc.engine.drift.reference import labels_of, nearest_among
from bigfkc.engine.fitted import Fitted, Renumbered
from bigfkc.engine.learner import Learner
from bigfkc.engine.scan import Scan
from bigfkc.metrics.matching import best_order
from bigfkc.model import Model
from bigfkc.numerics.coreset import Coreset
from bigfkc.numerics.seeding import crisp
from bigfkc.values import Array

KEPT = 0.95  # of the rows, which must keep the number that they were first given
_KEPT_BY_EACH = 0.5  # of a cluster's rows


@dataclass(frozen=True, eq=False)
class Refit:
    old: Fitted
    learner: Learner
    scan: Scan
    rows: Coreset  # the earlier ones, and those of any new clusters
    labels: Array  # that they must keep

    @cached_property
    def n_clusters(self) -> int:
        return max(self.old.n_clusters, int(self.labels.max()) + 1)

    def on(self, data: Coreset, name: str, *, representative: bool, loyalty: float) -> Model:
        """A fit from the old clusters, numbered as they are. `name` is that of its checkpoints."""
        k = self.n_clusters
        model = replace(self.learner, n_clusters=(k, k)).final(
            self.scan,
            data,
            self.old.core_model,
            representative=representative,
            loyalty=loyalty,
            initial=self._memberships if k > self.old.n_clusters else None,
            name=name,
        )
        order = best_order((self._memberships(data.points).T * data.weights) @ model.memberships(data.points))
        return Renumbered(model, order, m=model.m, notes=model.notes)

    def is_kept_by(self, model: Model) -> bool:
        stayed = self.rows.weights * (labels_of(model, self.rows.points) == self.labels)
        kept, totals = (np.bincount(self.labels, w, self.n_clusters) for w in (stayed, self.rows.weights))
        known = slice(self.old.n_clusters)
        return bool(
            kept[known].sum() >= KEPT * totals[known].sum() and (kept >= _KEPT_BY_EACH * totals).all()
        )

    def _memberships(self, points: Array) -> Array:
        """The old model's, except near the rows of a new cluster."""
        u, k = self.old.model.memberships(points), self.old.n_clusters
        if self.n_clusters == k:
            return u
        labels = self.labels[nearest_among(self.rows.points, points)]
        padded = np.pad(u, ((0, 0), (0, self.n_clusters - k)))
        return np.where(labels[:, None] < k, padded, crisp(labels, self.n_clusters))
