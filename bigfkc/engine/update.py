"""Folding new rows into a fitted model, with each cluster keeping its number and its meaning.

MERGED engine.refit: Fitting a core again after new rows, without letting a cluster's number pass to other rows.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from bigfkc.engine.drift.novelty import Novelty
from bigfkc.engine.drift.reference import (
    Seen,
    kept_by,
    labels_of,
    nearest_among,
    reference_rows,
    thinned_by_cluster,
)
from bigfkc.engine.editing import with_edits_of
from bigfkc.engine.fitted import Fitted, Movement, Renumbered, Updated
from bigfkc.engine.learner import Learner
from bigfkc.engine.outliers import OutlierScale
from bigfkc.engine.plan import Plan, calibration_rows
from bigfkc.engine.rounds import hidden_groups, keep_rows, keeper_for
from bigfkc.engine.scan import Scan, keyed_rng
from bigfkc.engine.strategies.catalogue import strategy_of
from bigfkc.engine.strategies.coresets import condensed_batches, within_clusters
from bigfkc.engine.strategies.single_pass import SinglePass
from bigfkc.metrics.comparisons import best_order
from bigfkc.model import Model
from bigfkc.neighbours.k_means import coreset_of
from bigfkc.notes import Choice, Notes
from bigfkc.numerics.coreset import Coreset
from bigfkc.numerics.distances import sq_norms
from bigfkc.numerics.groups import without_gaps
from bigfkc.numerics.seeding import crisp
from bigfkc.protocol import Arrivals, Extensible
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


_LOYALTY = 0.25  # a fresh start replaces the old clusters only if its objective is lower by this share
_PROVISIONAL_LOYALTY = 0.01
_DAMPED = 0.1  # the most that new rows weigh beside the earlier ones, in a second try
_SEEN_ENOUGH = 40  # rows of a group in the uniform sample, which then speaks for it
_FAINTEST = 1e-12  # of the heaviest new point, so that decay never takes a weight to zero


@dataclass(frozen=True)
class Folding:
    decay: float = 0.0
    grow: bool = False
    # The rows so far may be one corner of the data, as between a stream's batches: any cluster may give way.
    provisional: bool = False

    def most_clusters(self, n_clusters: int) -> int:
        return n_clusters + self.grow * max(32, n_clusters // 4)


def update_plan(old: Fitted) -> Plan:
    """New rows are condensed as under `sp`, whatever strategy made the model."""
    size, strategy = old.plan.summary_size, SinglePass()
    return replace(
        old.plan,
        strategy=strategy.name,
        prototypes=strategy.prototypes,
        sample_size=size,
        batch_size=size,
        kept_size=0,
        starts_from_runs=False,
    )


def updated(old: Fitted, learner: Learner, scan: Scan, how: Folding) -> Fitted:
    """The scaling, the hints, the edits and the names stay. The rows are folded in beneath any edits."""
    fitted, intake, held_back = _folded(old.unedited, learner, scan, how)
    model = with_edits_of(old.model, fitted.model, intake.earlier_rows.points)
    added = np.arange(old.n_clusters, model.n_clusters)
    done = Updated(_movement(old, model, intake.data), added, intake.left_out, held_back)
    return replace(fitted, model=model, given_names=old.given_names, updated=done)


def _folded(old: Fitted, learner: Learner, scan: Scan, how: Folding) -> tuple[Fitted, "_Intake", bool]:
    """A model is extended if its core can do that, and else fitted again, or held back if every fit fails."""
    size, seed, strategy, core = old.plan.summary_size, old.plan.seed, strategy_of(old.plan), learner.core
    extends = not how.provisional and isinstance(core, Extensible) and core.extends(old.model)
    batches, rows = condensed_batches(scan, update_plan(old), old.preparation, old.n_clusters)
    assert rows is not None  # the pass has refused an input without a usable row
    rng = keyed_rng(seed, "update")
    batches = batches if extends else strategy.reduced(scan, learner, batches, size)
    new = coreset_of(Coreset.joined(batches), size, rng, rounds=2)
    rare = _rare_groups(old, learner, scan, rows) if how.grow and extends and old.outliers else None
    intake = _Intake.of(old, strategy.carried(old, rng), new, rows, rare, how)

    held_back = False
    if extends and isinstance(core, Extensible):
        model = core.extended(old.model, intake.arrivals, rng)
        model = _afresh(model, Choice("update", "extended", "the kernel and the centres stay as they were"))
    else:
        refitted, intake = _refitted(learner, scan, intake, how)
        held_back, reason = refitted is None, "every fit would have renumbered earlier rows"
        model = refitted or _afresh(old.model, Choice("update", "none", reason))
    data = intake.data
    fitted = replace(old, model=model, summary=within_clusters(data, model, size, rng))
    if old.outliers is None:
        return replace(fitted, drawn_rows=None), intake, held_back
    rows, labels = intake.arrivals.remembered, intake.arrivals.remembered_labels
    if not extends:  # the new rows are known by the labels that they are about to get
        first = 0 if how.provisional else len(intake.earlier_labels)
        labels = np.r_[labels[:first], labels_of(model, rows.points[first:])]
    rows, labels = thinned_by_cluster(rows, labels, calibration_rows(data.points.shape[1]), rng)
    outliers = OutlierScale.of(model, rows, seed)
    return replace(fitted, outliers=outliers, drawn_rows=rows, first_labels=labels), intake, held_back


def _rare_groups(old: Fitted, learner: Learner, scan: Scan, drawn: Coreset) -> tuple[Coreset, Array] | None:
    """New groups of which the rows `drawn` hold too few. A label pass keeps their rows, as in a first fit."""
    if len(drawn) >= scan.source.layout.n_inside:
        return None
    total = drawn.weights.sum()
    kept = keep_rows(scan, old, keeper_for(old, old.preparation, old.plan.summary_size, total))
    rows, group_of = hidden_groups(learner, scan, kept)
    is_rare = (np.bincount(group_of, rows.weights) < _SEEN_ENOUGH * total / len(drawn))[group_of]
    return (rows[is_rare], group_of[is_rare]) if is_rare.any() else None


@dataclass(frozen=True, eq=False)
class _Intake:
    """The new rows, less any group apart that gets no cluster: folded in, it would take over another's."""

    old: Fitted
    decay: float
    earlier: Coreset
    earlier_rows: Coreset
    earlier_labels: Array
    new: Coreset
    seen: Seen  # rows drawn from those that `new` stands for
    novelty: Novelty
    n_grown: int  # the heaviest so many of the groups apart

    @classmethod
    def of(
        cls,
        old: Fitted,
        earlier: Coreset,
        new: Coreset,
        rows: Coreset,
        rare: tuple[Coreset, Array] | None,
        how: Folding,
    ) -> Self:
        """`rows` are a uniform sample of the new rows, and `rare` the rows of groups too small for it."""
        (before, labels), seen, k = reference_rows(old), Seen.by(old, rows), old.n_clusters
        judged = old.outliers is not None and not how.provisional
        novelty = Novelty.of(before, labels, seen) if judged else Novelty.none(len(rows))
        if rare:
            rows, novelty = _with_rare_groups(rows, novelty, *rare)
            seen = Seen.by(old, rows)
        weights = np.bincount(novelty.apart + 1, rows.weights)[1:]
        n_grown = min(int((weights >= (old.plan.min_cluster_size or 0)).sum()), how.most_clusters(k) - k)
        return cls(old, how.decay, earlier, before, labels, new, seen, novelty, n_grown)

    @property
    def left_out(self) -> Array:
        """Each such group's share of the new rows."""
        weights = self.seen.rows.weights
        return np.bincount(self.novelty.apart + 1, weights)[1 + self.n_grown :] / weights.sum()

    @cached_property
    def taken(self) -> Coreset:
        if not len(self.left_out):
            return self.new
        return self.new[
            self.novelty.apart[nearest_among(self.seen.rows.points, self.new.points)] < self.n_grown
        ]

    @cached_property
    def data(self) -> Coreset:
        return self._joined(self.earlier, self.taken)

    @cached_property
    def arrivals(self) -> Arrivals:
        apart, k = self.novelty.apart, self.old.n_clusters
        taken = apart < self.n_grown
        rows, labels = self.seen.rows[taken], np.where(apart < 0, self.seen.labels, k + apart)[taken]
        return Arrivals(
            rows,
            labels,
            self.novelty.uncovered[taken],
            k + self.n_grown,
            self._joined(self.earlier_rows, rows),
            np.r_[self.earlier_labels, labels].astype(np.int32),
            forgets=self.decay > 0,
        )

    def refit(self, learner: Learner, scan: Scan) -> Refit:
        rows, labels = self.arrivals.remembered, self.arrivals.remembered_labels
        bound = (np.arange(len(labels)) < len(self.earlier_labels)) | (labels >= self.old.n_clusters)
        return Refit(self.old, learner, scan, rows[bound], labels[bound])

    def damped(self) -> Coreset:
        share = _DAMPED * self.earlier.weights.sum() / self.new.weights.sum()
        return Coreset.joined([self.earlier, self.taken.reweighted(min(share, 0.5))])

    def _joined(self, earlier: Coreset, new: Coreset) -> Coreset:
        faded = np.maximum(earlier.weights * (1 - self.decay), _FAINTEST * self.new.weights.max())
        return Coreset.joined([replace(earlier, weights=faded), new])


def _with_rare_groups(
    drawn: Coreset, novelty: Novelty, rare: Coreset, group_of: Array
) -> tuple[Coreset, Novelty]:
    """The rare groups replace the few drawn rows of them, unless the drawn rows show them well enough."""
    nearest = nearest_among(drawn.points, rare.points)
    is_well_seen = (np.bincount(novelty.apart + 1) >= _SEEN_ENOUGH)[novelty.apart + 1] & (novelty.apart >= 0)
    is_added = (np.bincount(group_of, is_well_seen[nearest]) <= np.bincount(group_of) / 2)[group_of]
    rare, nearest, group_of = rare[is_added], nearest[is_added], group_of[is_added]

    is_replaced = np.isin(novelty.apart, novelty.apart[nearest]) & (novelty.apart >= 0) & ~is_well_seen
    is_replaced[nearest[(drawn.points[nearest] == rare.points).all(axis=1)]] = True
    stays = ~is_replaced
    apart = np.r_[novelty.apart[stays], novelty.apart.max() + 1 + group_of]
    novelty = Novelty(
        np.r_[novelty.group_of[stays], novelty.n_groups + group_of],
        np.r_[novelty.uncovered[stays], np.ones(len(rare), bool)],
        without_gaps(np.r_[0, apart + 1])[1:] - 1,
    )
    return Coreset.joined([drawn[stays], rare]), novelty


def _refitted(learner: Learner, scan: Scan, intake: _Intake, how: Folding) -> tuple[Model | None, _Intake]:
    """The first fit that keeps the earlier rows' numbers, or None if none does, and the rows that it took in.

    A free fit is tried before a restrained one, and each with any new clusters before without them.
    """
    anew = strategy_of(intake.old.plan).representative
    if how.provisional:
        refit = intake.refit(learner, scan)
        return refit.on(intake.data, "fit", representative=anew, loyalty=_PROVISIONAL_LOYALTY), intake
    for tried in [intake, replace(intake, n_grown=0)] if intake.n_grown else [intake]:
        refit, name = tried.refit(learner, scan), f"fit with {tried.n_grown} more"
        if refit.is_kept_by(model := refit.on(tried.data, name, representative=anew, loyalty=_LOYALTY)):
            return model, tried
        data = tried.data if tried.n_grown else tried.damped()
        if refit.is_kept_by(model := refit.on(data, f"careful {name}", representative=False, loyalty=1.0)):
            reason = f"a free fit would have renumbered over {1 - KEPT:.0%} of the earlier rows, or a cluster"
            return _choosing(model, Choice("update", "restrained", reason)), tried
    return None, tried


def _afresh(model: Model, choice: Choice) -> Model:
    """An earlier model, without what it had to say of earlier runs."""
    learned = {name: array for name, array in model.notes.learned.items() if name != "sweep"}
    return _choosing(replace(model, notes=Notes(model.notes.choices, learned=learned)), choice)


def _choosing(model: Model, choice: Choice) -> Model:
    others = (other for other in model.notes.choices if other.name != choice.name)
    return replace(model, notes=replace(model.notes, choices=(*others, choice)))


def _movement(old: Fitted, model: Model, data: Coreset) -> Movement:
    """Measured among the prepared points, since two models' kernel spaces may differ."""
    k, origin = old.n_clusters, old.summary.points.mean(axis=0, dtype=np.float64)
    earlier, was = kept_by(old.model, old.summary)
    data = kept_by(model, data)[0] if old.freed else data
    centres, squares = _moments(old.model, earlier, origin)
    moved = np.sqrt(sq_norms(_moments(model, data, origin)[0][:k] - centres))
    radii = np.sqrt(np.maximum(squares - sq_norms(centres), 0))
    now, weights = labels_of(model, earlier.points), earlier.weights
    kept = np.bincount(was, weights * (was == now), k) / np.maximum(np.bincount(was, weights, k), 1e-300)
    return Movement(moved, radii, kept)


def _moments(model: Model, data: Coreset, origin: Array) -> tuple[Array, Array]:
    """Each cluster's mean and mean square about the origin, under the masses w u^m."""
    sums = np.zeros((model.n_clusters, len(origin) + 2))
    for first in range(0, len(data), step := max(256, 2**20 // max(sums.shape))):
        part = data[first : first + step]
        points, u = part.points - origin, model.memberships(part.points).astype(np.float64)
        sums += (
            (u**model.m).T * part.weights @ np.c_[points, sq_norms(points) + part.scatter, np.ones(len(u))]
        )
    sums /= np.maximum(sums[:, -1:], 1e-300)
    return sums[:, :-2], sums[:, -2]
