"""The label pass of an edit, which reads a result's own arrays in place of the input."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from bigfkc.engine.batches import BatchStatistics
from bigfkc.engine.edited import Edit, Edited
from bigfkc.engine.fitted import Fitted
from bigfkc.engine.label import (
    LABELS,
    MEMBERSHIP_CLUSTERS,
    MEMBERSHIPS,
    OUTLIER_SCORES,
    Labeller,
    with_shapes,
)
from bigfkc.engine.plan import tile_rows
from bigfkc.engine.preparation.chain import Preparation
from bigfkc.engine.reading import Usable
from bigfkc.metrics.statistics import Statistics
from bigfkc.model import Answer, Output
from bigfkc.numerics.seeding import crisp
from bigfkc.values import Array


@dataclass(frozen=True, eq=False, kw_only=True)
class Relabeller(Labeller):
    before: Statistics  # of the result that is being edited
    edit: Edit | None  # the one that is being made; None if clusters are only renamed

    @classmethod
    def after(
        cls, fitted: Fitted, top: int | None, outputs: tuple[Output, ...], old: Fitted, before: Statistics
    ) -> Self:
        columns = (top + 1) ** 2 if top is not None and fitted.model.is_sparse else fitted.n_clusters
        shaped, rows = with_shapes(outputs, fitted.n_clusters, top), tile_rows(1, 2 * columns)
        only_renames = fitted.n_clusters == old.n_clusters and fitted.freed == old.freed
        edit = fitted.model.edits[-1] if isinstance(fitted.model, Edited) and not only_renames else None
        return cls(Preparation(), fitted.model, None, 0, rows, top, shaped, before=before, edit=edit)

    def completed(self, statistics: Statistics) -> Statistics:
        """What only the input could tell is carried over where it can be, and is otherwise unknown."""
        before, edit = self.before, self.edit
        if edit is None:
            return before
        if isinstance(before, BatchStatistics):
            rows = _carried(edit, before.batch_rows)
            statistics = BatchStatistics(**vars(statistics), batch_rows=rows, levels=before.levels)
        unknown = np.array([self.top is not None, self.top is not None, True])
        return replace(
            statistics,
            skipped=before.skipped,
            sums=np.where(unknown, np.nan, statistics.sums),
            feature_sums=_carried(edit, before.feature_sums),
            histogram=before.histogram if self.top == 0 else statistics.histogram,
        )

    def _answer(self, tile: Usable, wanted: set[str]) -> Answer:
        stored = dict(tile.given)
        labels, ranks = stored.pop(LABELS.name), stored.pop(MEMBERSHIP_CLUSTERS.name, None)
        k, listed = len(self.before.sizes), None
        if self.model.is_sparse and self.top is not None:
            listed = labels[:, None] if ranks is None else ranks
            kept = stored.get(MEMBERSHIPS.name, np.ones(listed.shape, np.float32))
            stored[MEMBERSHIPS.name], k = np.pad(kept, ((0, 0), (0, 1))), listed.shape[1] + 1
        elif ranks is not None:
            ranked = stored.keys() & {output.name for output in self.outputs if output.per_cluster}
            stored |= {name: _in_every_column(stored[name], ranks, k) for name in ranked}
        u = stored.pop(MEMBERSHIPS.name) if MEMBERSHIPS.name in stored else crisp(labels, k)
        # Distances are not stored. They only rank rows of equal membership, as outlier scores can too.
        d2 = np.repeat(stored.get(OUTLIER_SCORES.name, np.zeros(len(u), np.float32))[:, None], k, axis=1)
        said = Answer(d2, u, stored, listed=listed)
        return self.edit.apply(said, labels, self.model.outputs) if self.edit else said


def _carried(edit: Edit, sums: Array) -> Array:
    """From a row of sums for each cluster. Those of a split cluster's parts are unknown."""
    sums = np.ascontiguousarray(edit.gathered(sums.T, np.add, 0).T)
    for parts in edit.changes.values():
        if len(parts) > 1:
            sums[parts] = np.nan
    return sums


def _in_every_column(kept: Array, clusters: Array, n_clusters: int) -> Array:
    """What `--top` left out counts as 0."""
    table = np.zeros((len(kept), n_clusters), kept.dtype)
    np.put_along_axis(table, clusters, kept, axis=1)
    return table
