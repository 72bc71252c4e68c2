"""`Fitted` holds everything that labelling and updating need, as one stored value.

The migrations at the end turn the engine's values of earlier releases into today's as they are loaded.
"""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from bigfkc.encodings.batches import Offsets
from bigfkc.encodings.table import Encoding
from bigfkc.engine.edited import Edited, extract_labels
from bigfkc.engine.outliers import OutlierScale
from bigfkc.engine.plan import Plan
from bigfkc.engine.preparation import Correct, Encode, Preparation, Project, Scale, UnitLength
from bigfkc.errors import InputError, join_names
from bigfkc.model import Answer, ClusterTree, Model, Output, Trust
from bigfkc.notes import Notes
from bigfkc.numerics.coreset import Coreset
from bigfkc.protocol import Hints
from bigfkc.storage.blocks import Box
from bigfkc.storage.inputs import open_source
from bigfkc.storage.source import DEGREES, Selection, is_named_frame
from bigfkc.values import Array, Value, migration

_CENTRE_TILE_ROWS = 4096
_UPDATE_KEYS = ("moved", "radius_before", "share_kept", "new_clusters", "left_out", "held_back")


@dataclass(frozen=True, eq=False)
class Movement(Value, name="movement"):
    """How an update moved each cluster that it began with, measured among the prepared points."""

    moved: Array  # the distance between its centres before and after
    radius_before: Array
    share_kept: Array  # of its earlier rows


@dataclass(frozen=True, eq=False)
class UpdateRecord(Value, name="updated"):
    """What the last update did."""

    movement: Movement
    new_clusters: Array
    left_out: Array  # the share of the new rows in each novel group that got no cluster
    held_back: bool  # whether the clusters stayed as they were, so as to keep their numbers


@dataclass(frozen=True, eq=False)
class Fitted(Value, name="fitted"):
    """A model for rows in the input's own units, with the weighted points that it was fitted on."""

    preparation: Preparation
    model: Model
    summary: Coreset  # prepared points
    plan: Plan
    n_features: int
    feature_names: tuple[str, ...] | None = None
    hints: Hints = field(default_factory=Hints)  # They index `pinned`, and the clusters of `unedited`.
    pinned: Coreset | None = None  # the hinted rows, as points
    outliers: OutlierScale | None = None
    drawn_rows: Coreset | None = None  # prepared rows drawn from the data, if `summary` holds means instead
    first_labels: Array | None = None  # after an update, the labels that `drawn_rows` were given on arrival
    updated: UpdateRecord | None = None
    given_names: tuple[str | None, ...] = ()  # of the first so many clusters
    refits: int = 0  # how often the fit was repeated on the rows that a label pass kept
    added_passes: int = 0  # over the input, beyond those that the plan foresaw
    is_last: bool = False  # whether a pass has already shown that no further fit is needed

    @property
    def n_clusters(self) -> int:
        return self.model.n_clusters

    @property
    def m(self) -> float:
        return self.model.m

    @property
    def names(self) -> list[str | None]:
        """Each cluster's name, from its known class or from an edit, or None."""
        n_unnamed = self.n_clusters - len(self.given_names)
        return [*self.given_names] + [None] * n_unnamed

    @property
    def notes(self) -> Notes:
        return Notes(self.plan.choices + self.preparation.choices) + self.model.notes

    @property
    def kinds(self) -> dict[str, str]:
        """The kind of each feature that is not a plain number, by name."""
        encoding = self.preparation.encoding
        named = zip(encoding.names, encoding.kinds, strict=True) if encoding else ()
        return {name: kind for name, kind in named if kind != "number"}

    @property
    def needs_table(self) -> bool:
        """Whether the rows have features that an array of numbers cannot hold."""
        return not set(self.kinds.values()) <= set(DEGREES)

    @property
    def imputes(self) -> bool:
        return bool(self.preparation.encoding and self.preparation.encoding.donors)

    @property
    def n_summands(self) -> int:
        return self.preparation.encoding.n_summands if self.preparation.encoding else self.n_features

    @property
    def unedited(self) -> "Fitted":
        if isinstance(self.model, Edited):
            return replace(self, model=self.model.inner, given_names=())
        return self

    @property
    def is_regrouped(self) -> bool:
        """Whether an edit has merged, split or dropped any cluster."""
        return isinstance(self.model, Edited) and not all(edit.only_renumbers for edit in self.model.edits)

    @property
    def freed(self) -> list[int]:
        """The cluster numbers that edits, or gaps between the known classes, have left empty."""
        return np.flatnonzero(~self.model.edits[-1].in_use).tolist() if isinstance(self.model, Edited) else []

    @property
    def core_model(self) -> Model:
        """The model as the core returned it."""
        model = self.unedited.model
        return model.inner if isinstance(model, Renumbered) else model

    @property
    def raw_rows(self) -> Coreset:
        """Prepared rows that stand for the data. A model without outlier scores may only have means."""
        return self.drawn_rows or self.summary

    def sq_distances(self, rows: Any) -> Array:
        """Return the squared distances (n_rows, n_clusters) of rows in the input's units."""
        return self.model.sq_distances(self._prepare_rows(rows))

    def memberships(self, rows: Any) -> Array:
        """Return the memberships (n_rows, n_clusters), which are NaN for a row of a dropped cluster."""
        if not isinstance(self.model, Edited):
            return self.model.memberships(self._prepare_rows(rows))
        answer = self.model.answer(self._prepare_rows(rows))
        return np.where(extract_labels(answer)[:, None] < 0, np.nan, answer.memberships)

    def centres(self) -> Array:
        """Return each cluster's mean under the masses w u^m, in the input's units.

        The mean of a ring lies in its hole.
        """
        if (centres := self.model.centre_points) is not None:
            return self.preparation.inverse_transform(centres)
        sums = np.zeros((self.n_clusters, self.summary.points.shape[1]))
        totals = np.zeros((self.n_clusters, 1))
        for first in range(0, len(self.summary), _CENTRE_TILE_ROWS):
            part = self.summary[first : first + _CENTRE_TILE_ROWS]
            mass = (part.weights[:, None] * self.model.memberships(part.points) ** self.m).T
            sums += mass @ part.points
            totals += mass.sum(axis=1, keepdims=True)
        return self.preparation.inverse_transform(sums / np.maximum(totals, 1e-300))

    def feature_means(self, averages: Array) -> Array:
        """Turn the clusters' averages of `preparation.summands` into feature means. A category gets NaN."""
        return self.preparation.encoding.decode_means(averages) if self.preparation.encoding else averages

    def format_cluster(self, cluster: int) -> str:
        """Return the cluster's number and any name, for a message."""
        name = self.given_names[cluster] if cluster < len(self.given_names) else None
        return f"{cluster} ({name})" if name else str(cluster)

    def renumber_core_figures(self, figures: Array) -> Array:
        """Renumber a figure for each of the core's clusters, with NaN where an edit has changed one."""
        if not isinstance(self.model, Edited | Renumbered):
            return figures
        inner_figures = replace(self, model=self.model.inner).renumber_core_figures(figures)
        return self.model.renumber_figures(inner_figures)

    def _prepare_rows(self, rows: Any) -> Array:
        """Check a user's array or data frame, and return its points."""
        if self.needs_table or (self.feature_names and is_named_frame(rows)):
            if not hasattr(rows, "columns"):
                raise InputError(f"The model takes a data frame, with the columns {join_names(self.kinds)}.")
            source = open_source(rows, Selection(columns=self.feature_names, kinds=self.kinds))
            rows = source.read(Box((0,), source.layout.grid)).values
        is_sparse = hasattr(rows, "toarray")
        if not is_sparse:
            rows = np.asarray(rows)
        if rows.ndim != 2 or rows.shape[1] != self.n_features:
            raise InputError(
                f"The model takes rows of {self.n_features} features, not the shape {rows.shape}."
            )
        if not self.imputes and not np.isfinite(rows.data if is_sparse else rows).all():
            raise InputError(
                "The rows hold NaN or infinity. Drop those rows, or use bigfkc.predict to skip them."
            )
        return self.preparation(rows)


@dataclass(frozen=True, eq=False)
class Renumbered(Model, name="renumbered"):
    """A model whose cluster j is the inner model's cluster `order[j]`. An update makes one."""

    inner: Model
    order: Array

    @property
    def n_clusters(self) -> int:
        return len(self.order)

    @property
    def outputs(self) -> tuple[Output, ...]:
        return self.inner.outputs

    @cached_property
    def tree(self) -> ClusterTree | None:
        return self.inner.tree and self.inner.tree.renumbered(self.order)

    @property
    def trust(self) -> Trust | None:
        trust = self.inner.trust
        return trust and replace(trust, stability=self.renumber_figures(trust.stability))

    def sq_distances(self, rows: Array) -> Array:
        return self._reorder(self.inner.sq_distances(rows))

    def evaluate(self, rows: Array) -> tuple[Array, Array]:
        d2, u = self.inner.evaluate(rows)
        return self._reorder(d2), self._reorder(u)

    def answer(self, rows: Array) -> Answer:
        return self._renumber_answer(self.inner.answer(rows))

    def shortlisted(self, rows: Array, count: int) -> Answer:
        answer = self.inner.shortlisted(rows, count)
        if answer.listed is None:
            return self._renumber_answer(answer)
        return replace(answer, listed=np.argsort(self.order).astype(np.int32)[answer.listed])

    def layout(self, rows: Array) -> Array | None:
        return self.inner.layout(rows)

    def renumber_figures(self, figures: Array) -> Array:
        """Renumber a figure, or a row of them, for each inner cluster."""
        return figures[self.order]

    def _renumber_answer(self, answer: Answer) -> Answer:
        d2, u = self._reorder(answer.sq_distances), self._reorder(answer.memberships)
        reordered = {o.name: self._reorder(answer.outputs[o.name]) for o in self.outputs if o.per_cluster}
        return Answer(d2, u, answer.outputs | reordered, answer.distance_from_data)

    def _reorder(self, table: Array) -> Array:
        return table.take(self.order, axis=1)


@migration("preparation")
def _migrate_preparation(
    offset: Array | None,
    factor: Array | None,
    components: Array | None,
    unit: bool,
    encoding: Encoding | None = None,
) -> Preparation:
    """Convert a preparation that was one formula, of which every part was optional."""
    chain = Preparation((Encode(encoding),) if encoding else ())
    if offset is not None and factor is not None:
        scale = Scale(offset, factor)
        chain = chain.with_step(scale if components is None else Project(scale, components))
    return chain.with_step(UnitLength()) if unit else chain


@migration("batch-offsets")
def _migrate_batch_offsets(
    anchors: Array, offsets: Array, log_rows: Array, softness: float, apart: bool = False
) -> Offsets:
    """Convert the offsets of a single batch."""
    return Offsets(
        np.array([len(anchors)]), anchors, offsets, log_rows, np.array([softness]), np.array([apart])
    )


@migration("correct-step")
def _migrate_correct_step(offsets: tuple[Offsets, ...] | Offsets | None, **fields: Any) -> Correct:
    """Join the offsets, if each batch had arrays of its own."""
    if isinstance(offsets, tuple):
        offsets = Offsets.concatenate(offsets) if offsets else None
    return Correct(offsets=offsets, **fields)


@migration("edited")
def _migrate_edited(
    inner: Model, size: int, targets: Array, leaf_targets: Array | None, **fields: Any
) -> Model:
    """Flatten a model that each edit had wrapped once more."""
    return replace(Edited.from_edit(inner, size, targets, leaf_targets), **fields)


@migration("plan")
def _migrate_plan(most_clusters: int | None = None, **fields: Any) -> Plan:
    """Drop the limit that a tight budget once set on `-k auto`."""
    return Plan(**fields)


@migration("fitted")
def _migrate_fitted(model: Model, **fields: Any) -> Fitted:
    """Drop the record of an update from the core's notes, where it was kept before `updated` existed."""
    if "updated" not in fields:
        learned = {name: array for name, array in model.notes.learned.items() if name not in _UPDATE_KEYS}
        model = replace(model, notes=replace(model.notes, learned=learned))
    return Fitted(model=model, **fields)
