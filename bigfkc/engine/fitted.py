"""Everything that labelling and updating need, as one stored value.

MERGED engine.migrations: The engine's values as earlier releases stored them, turned into today's as they are loaded.
"""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from bigfkc.encodings.batches import Offsets
from bigfkc.encodings.table import Encoding
from bigfkc.engine.edited import Edited, labels_in
from bigfkc.engine.outliers import OutlierScale
from bigfkc.engine.plan import Plan
from bigfkc.engine.preparation import Correct, Encode, Preparation, Project, Scale, UnitLength
from bigfkc.errors import InputError, listing
from bigfkc.model import Answer, ClusterTree, Model, Output, Trust
from bigfkc.notes import Notes
from bigfkc.numerics.coreset import Coreset
from bigfkc.protocol import Hints
from bigfkc.storage.blocks import Box
from bigfkc.storage.inputs import open_source
from bigfkc.storage.source import DEGREES, Selection, is_named_frame
from bigfkc.values import Array, Value, migration


@dataclass(frozen=True, eq=False)
class Renumbered(Model, name="renumbered"):
    """Cluster j is the inner model's cluster order[j]."""

    inner: Model
    order: Array

    @property
    def n_clusters(self) -> int:
        return len(self.order)

    def sq_distances(self, rows: Array) -> Array:
        return self.inner.sq_distances(rows).take(self.order, axis=1)

    def evaluate(self, rows: Array) -> tuple[Array, Array]:
        d2, u = self.inner.evaluate(rows)
        return d2.take(self.order, axis=1), u.take(self.order, axis=1)

    @property
    def outputs(self) -> tuple[Output, ...]:
        return self.inner.outputs

    def answer(self, rows: Array) -> Answer:
        return self._renumbered(self.inner.answer(rows))

    def shortlisted(self, rows: Array, count: int) -> Answer:
        said = self.inner.shortlisted(rows, count)
        if said.listed is None:
            return self._renumbered(said)
        return replace(said, listed=np.argsort(self.order).astype(np.int32)[said.listed])

    def _renumbered(self, said: Answer) -> Answer:
        d2, u = (table.take(self.order, axis=1) for table in (said.sq_distances, said.memberships))
        moved = {o.name: said.outputs[o.name].take(self.order, axis=1) for o in self.outputs if o.per_cluster}
        return Answer(d2, u, said.outputs | moved, said.distance_from_data)

    def layout(self, rows: Array) -> Array | None:
        return self.inner.layout(rows)

    @cached_property
    def tree(self) -> ClusterTree | None:
        return self.inner.tree and self.inner.tree.renumbered(self.order)

    @property
    def trust(self) -> Trust | None:
        trust = self.inner.trust
        return trust and replace(trust, stability=self.carried(trust.stability))

    def carried(self, figures: Array) -> Array:
        """From a figure, or a row of them, for each inner cluster."""
        return figures[self.order]


@dataclass(frozen=True, eq=False)
class Movement(Value, name="movement"):
    """Of each cluster that an update began with, measured among the prepared points."""

    moved: Array  # the distance between its centres before and after
    radius_before: Array
    share_kept: Array  # of its earlier rows


@dataclass(frozen=True, eq=False)
class Updated(Value, name="updated"):
    """What the last update did."""

    movement: Movement
    new_clusters: Array
    left_out: Array  # the share of the new rows in each group apart that got no cluster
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
    hints: Hints = field(default_factory=Hints)  # they index `pinned`
    pinned: Coreset | None = None
    outliers: OutlierScale | None = None
    drawn_rows: Coreset | None = None  # prepared rows drawn from the data, if `summary` holds means instead
    first_labels: Array | None = None  # after an update: those that `drawn_rows` were given on arrival
    updated: Updated | None = None
    given_names: tuple[str | None, ...] = ()  # of the first so many clusters
    refits: int = 0  # how often the fit was repeated on the rows that a label pass kept
    added_passes: int = 0  # over the input, beyond those that the plan foresaw
    is_last: bool = False  # whether a pass has already shown that no further fit is needed

    @property
    def n_clusters(self) -> int:
        return self.model.n_clusters

    @property
    def names(self) -> list[str | None]:
        """Each cluster's, from its known class or from an edit."""
        return [*self.given_names, *[None] * (self.n_clusters - len(self.given_names))]

    def called(self, cluster: int) -> str:
        """For a message: its number, and any name."""
        name = self.given_names[cluster] if cluster < len(self.given_names) else None
        return f"{cluster} ({name})" if name else str(cluster)

    @property
    def m(self) -> float:
        return self.model.m

    @property
    def notes(self) -> Notes:
        return Notes(self.plan.choices + self.preparation.choices) + self.model.notes

    @property
    def kinds(self) -> dict[str, str]:
        """Of the features that are not plain numbers, by name."""
        encoding = self.preparation.encoding
        named = zip(encoding.names, encoding.kinds, strict=True) if encoding else ()
        return {name: kind for name, kind in named if kind != "number"}

    @property
    def needs_table(self) -> bool:
        """Whether an array of numbers cannot hold its rows."""
        return not set(self.kinds.values()) <= set(DEGREES)

    @property
    def imputes(self) -> bool:
        return bool(self.preparation.encoding and self.preparation.encoding.donors)

    @property
    def n_summands(self) -> int:
        return self.preparation.encoding.n_summands if self.preparation.encoding else self.n_features

    def feature_means(self, averages: Array) -> Array:
        """From the clusters' averages of `preparation.summands`. NaN for a category."""
        return self.preparation.encoding.means(averages) if self.preparation.encoding else averages

    @property
    def unedited(self) -> "Fitted":
        if isinstance(self.model, Edited):
            return replace(self, model=self.model.inner, given_names=())
        return self

    @property
    def freed(self) -> list[int]:
        """The numbers that edits have left empty."""
        return np.flatnonzero(~self.model.edits[-1].live).tolist() if isinstance(self.model, Edited) else []

    @property
    def core_model(self) -> Model:
        """The model as the core returned it."""
        model = self.unedited.model
        return model.inner if isinstance(model, Renumbered) else model

    def by_cluster(self, figures: Array) -> Array:
        """From one for each cluster as the core numbered them. NaN where an edit has changed a cluster."""
        if not isinstance(self.model, Edited | Renumbered):
            return figures
        return self.model.carried(replace(self, model=self.model.inner).by_cluster(figures))

    @property
    def raw_rows(self) -> Coreset:
        """Prepared rows that stand for the data. A model without outlier scores may only have means."""
        return self.drawn_rows or self.summary

    def sq_distances(self, rows: Any) -> Array:
        return self.model.sq_distances(self._points(rows))

    def memberships(self, rows: Any) -> Array:
        """NaN for a row of a dropped cluster."""
        if not isinstance(self.model, Edited):
            return self.model.memberships(self._points(rows))
        answer = self.model.answer(self._points(rows))
        return np.where(labels_in(answer)[:, None] < 0, np.nan, answer.memberships)

    def centres(self) -> Array:
        """Each cluster's mean under the masses w u^m, in the input's units. A ring's lies in its hole."""
        if (own := self.model.centre_points) is not None:
            return self.preparation.undone(own)
        sums = np.zeros((self.n_clusters, self.summary.points.shape[1]))
        totals = np.zeros((self.n_clusters, 1))
        for first in range(0, len(self.summary), 4096):
            part = self.summary[first : first + 4096]
            mass = (part.weights[:, None] * self.model.memberships(part.points) ** self.m).T
            sums += mass @ part.points
            totals += mass.sum(axis=1, keepdims=True)
        return self.preparation.undone(sums / np.maximum(totals, 1e-300))

    def _points(self, rows: Any) -> Array:
        if self.needs_table or (self.feature_names and is_named_frame(rows)):
            if not hasattr(rows, "columns"):
                raise InputError(f"The model takes a data frame, with the columns {listing(self.kinds)}.")
            source = open_source(rows, Selection(columns=self.feature_names, kinds=self.kinds))
            rows = source.read(Box((0,), source.layout.grid)).values
        rows = rows if hasattr(rows, "toarray") else np.asarray(rows)
        if rows.ndim != 2 or rows.shape[1] != self.n_features:
            raise InputError(
                f"The model takes rows of {self.n_features} features, not the shape {rows.shape}."
            )
        if not self.imputes and not np.isfinite(rows.data if hasattr(rows, "toarray") else rows).all():
            raise InputError(
                "The rows hold NaN or infinity. Drop those rows, or use bigfkc.predict to skip them."
            )
        return self.preparation(rows)


_OF_AN_UPDATE = ("moved", "radius_before", "share_kept", "new_clusters", "left_out", "held_back")


@migration("preparation")
def _preparation(
    offset: Array | None,
    factor: Array | None,
    components: Array | None,
    unit: bool,
    encoding: Encoding | None = None,
) -> Preparation:
    """It was one formula, of which every part was optional."""
    chain = Preparation((Encode(encoding),) if encoding else ())
    if offset is not None and factor is not None:
        scale = Scale(offset, factor)
        chain = chain.then(scale if components is None else Project(scale, components))
    return chain.then(UnitLength()) if unit else chain


@migration("batch-offsets")
def _one_batch(
    anchors: Array, offsets: Array, log_rows: Array, softness: float, apart: bool = False
) -> Offsets:
    return Offsets(
        np.array([len(anchors)]), anchors, offsets, log_rows, np.array([softness]), np.array([apart])
    )


@migration("correct-step")
def _correct(offsets: tuple[Offsets, ...] | Offsets | None, **fields: Any) -> Correct:
    """Each batch had arrays of its own."""
    if isinstance(offsets, tuple):
        offsets = Offsets.joined(offsets) if offsets else None
    return Correct(offsets=offsets, **fields)


@migration("edited")
def _edited(inner: Model, size: int, targets: Array, leaf_targets: Array | None, **fields: Any) -> Model:
    """Each edit wrapped the model once more."""
    return replace(Edited.after(inner, size, targets, leaf_targets), **fields)


@migration("plan")
def _plan(most_clusters: int | None = None, **fields: Any) -> Plan:
    """A tight budget once lowered the top of `-k auto`."""
    return Plan(**fields)


@migration("fitted")
def _fitted(model: Model, **fields: Any) -> Fitted:
    """What an update had done was noted among what the core had learned."""
    if "updated" not in fields:
        learned = {name: array for name, array in model.notes.learned.items() if name not in _OF_AN_UPDATE}
        model = replace(model, notes=replace(model.notes, learned=learned))
    return Fitted(model=model, **fields)
