"""Folding new rows into a fitted model, with each cluster keeping its number and its meaning.

The new rows are condensed into a coreset. A core that can do so extends its model. Any other is fitted again,
and that fit is refused if it would pass a cluster's number to other rows. A *novel group* is a group of new
rows that lies apart from every cluster. It either gets a cluster of its own, or is left out.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from bigfkc.engine.drift.novelty import Novelty
from bigfkc.engine.drift.reference import (
    ScoredRows,
    find_nearest_points,
    predict_labels,
    select_reference_rows,
    select_undropped_rows,
    thin_by_cluster,
)
from bigfkc.engine.editing import repeat_edits
from bigfkc.engine.fitted import Fitted, Movement, Renumbered, UpdateRecord
from bigfkc.engine.learner import Learner
from bigfkc.engine.outliers import OutlierScale
from bigfkc.engine.plan import Plan, calibration_rows
from bigfkc.engine.rounds import build_keeper, find_hidden_groups, label_and_keep_rows
from bigfkc.engine.scan import Scan, make_keyed_rng
from bigfkc.engine.strategies.catalogue import get_strategy
from bigfkc.engine.strategies.coresets import condense_to_batches, condense_within_clusters
from bigfkc.engine.strategies.single_pass import SinglePass
from bigfkc.errors import TooFewRowsError
from bigfkc.metrics.comparisons import match_clusters
from bigfkc.model import Model
from bigfkc.neighbours.k_means import build_coreset
from bigfkc.notes import Choice, Notes
from bigfkc.numerics.coreset import Coreset
from bigfkc.numerics.distances import sq_norms
from bigfkc.numerics.groups import renumber_groups
from bigfkc.numerics.seeding import crisp
from bigfkc.protocol import Extensible, NewRows
from bigfkc.values import Array

_MIN_KEPT_SHARE = 0.95  # of all the earlier rows, which must keep the number that they were first given
_MIN_KEPT_CLUSTER_SHARE = 0.5  # the same, of each cluster's rows
_LOYALTY = 0.25  # A fresh start replaces the old clusters only if its objective is lower by this share.
_PROVISIONAL_LOYALTY = 0.01
_MAX_DAMPED_SHARE = 0.1  # what the new rows may weigh beside the earlier ones, in a restrained fit
_WELL_SAMPLED_ROWS = 40  # The uniform sample stands for any group of which it holds so many rows.
_MIN_DECAYED_WEIGHT = 1e-12  # as a share of the heaviest new point, so that decay never gives zero


@dataclass(frozen=True)
class UpdateSettings:
    """How new rows are folded into a model."""

    decay: float = 0.0
    grow: bool = False
    # The rows so far may be one corner of the data, as between a stream's batches: any cluster may give way.
    provisional: bool = False
    # Whether it is no error if there is no row to learn from, as on a night when an input has gained none.
    may_be_empty: bool = False

    def limit_clusters(self, n_clusters: int) -> int:
        """Return the most clusters that a model of so many may have after the update."""
        return n_clusters + max(32, n_clusters // 4) if self.grow else n_clusters


def make_update_plan(old: Fitted) -> Plan:
    """Return a plan that condenses the new rows as `sp` does, whatever strategy made the model."""
    return replace(
        old.plan,
        strategy=SinglePass.name,
        prototypes=SinglePass.prototypes,
        sample_size=old.plan.summary_size,
        batch_size=old.plan.summary_size,
        kept_size=0,
        starts_from_runs=False,
    )


def update_model(old: Fitted, learner: Learner, scan: Scan, settings: UpdateSettings) -> Fitted:
    """Fold the scan's rows in beneath any edits. The scaling, the hints, the edits and the names stay."""
    unchanged = replace(old, updated=None)
    if settings.may_be_empty and not scan.source.layout.n_inside:
        return unchanged
    try:
        batches, rows = condense_to_batches(
            scan, make_update_plan(old), old.preparation, old.unedited.n_clusters
        )
    except TooFewRowsError:
        if not settings.may_be_empty:
            raise
        return unchanged
    assert rows is not None  # The pass has refused an input without a usable row.
    fitted, intake, held_back = _fold_in_rows(old.unedited, batches, rows, learner, scan, settings)
    model = repeat_edits(old.model, fitted.model, intake.earlier_rows.points)
    new_clusters = np.arange(old.n_clusters, model.n_clusters)
    record = UpdateRecord(
        _measure_movement(old, model, intake.data), new_clusters, intake.left_out, held_back
    )
    return replace(fitted, model=model, given_names=old.given_names, updated=record)


def _fold_in_rows(
    old: Fitted, batches: list[Coreset], rows: Coreset, learner: Learner, scan: Scan, settings: UpdateSettings
) -> tuple[Fitted, "_Intake", bool]:
    """Extend or refit an unedited model. Also return what it took in, and whether every refit was refused.

    `batches` stand for all the new rows, and `rows` is a uniform sample of them.
    """
    size = old.plan.summary_size
    strategy = get_strategy(old.plan)
    core = learner.core
    extends = not settings.provisional and isinstance(core, Extensible) and core.can_extend(old.model)
    rng = make_keyed_rng(old.plan.seed, "update")

    if not extends:
        batches = strategy.reduce_batches(scan, learner, batches, size)
    new = build_coreset(Coreset.concatenate(batches), size, rng, rounds=2)
    rare = _find_rare_groups(old, learner, scan, rows) if settings.grow and extends and old.outliers else None
    intake = _Intake.from_rows(old, strategy.condense_earlier_rows(old, rng), new, rows, rare, settings)

    held_back = False
    if extends and isinstance(core, Extensible):
        model = core.extend(old.model, intake.arrivals, rng)
        model = _reset_notes(
            model, Choice("update", "extended", "the kernel and the centres stay as they were")
        )
    else:
        refitted, intake = _try_refits(learner, scan, intake, settings)
        held_back = refitted is None
        reason = "every fit would have renumbered earlier rows"
        model = refitted or _reset_notes(old.model, Choice("update", "none", reason))
    fitted = replace(old, model=model, summary=condense_within_clusters(intake.data, model, size, rng))
    if old.outliers is None:
        return replace(fitted, drawn_rows=None), intake, held_back

    rows, labels = intake.arrivals.remembered, intake.arrivals.remembered_labels
    if not extends:  # The new rows are remembered with the labels that they are about to get.
        first = 0 if settings.provisional else len(intake.earlier_labels)
        labels = np.r_[labels[:first], predict_labels(model, rows.points[first:])]
    rows, labels = thin_by_cluster(rows, labels, calibration_rows(intake.data.points.shape[1]), rng)
    outliers = OutlierScale.fit(model, rows, old.plan.seed)
    return replace(fitted, outliers=outliers, drawn_rows=rows, first_labels=labels), intake, held_back


@dataclass(frozen=True, eq=False)
class _Intake:
    """What an update learns from: the earlier points, and the new ones.

    A novel group that gets no cluster is left out, because it would take over another group's.
    """

    old: Fitted
    decay: float
    earlier: Coreset  # points that stand for all the earlier rows
    earlier_rows: Coreset  # a sample of those rows
    earlier_labels: Array
    new: Coreset  # points that stand for all the new rows
    seen: ScoredRows  # a sample of those rows, as the old model labels them
    novelty: Novelty
    n_grown: int  # So many novel groups, the heaviest, get a cluster.

    @classmethod
    def from_rows(
        cls,
        old: Fitted,
        earlier: Coreset,
        new: Coreset,
        rows: Coreset,
        rare: tuple[Coreset, Array] | None,
        settings: UpdateSettings,
    ) -> Self:
        """Find the novel groups. `rows` is a uniform sample of the new rows, and `rare` what it missed."""
        earlier_rows, earlier_labels = select_reference_rows(old)
        seen = ScoredRows.from_fitted(old, rows)
        if old.outliers is None or settings.provisional:
            novelty = Novelty.empty(len(rows))
        else:
            novelty = Novelty.from_rows(earlier_rows, earlier_labels, seen)
        if rare:
            rows, novelty = _add_rare_groups(rows, novelty, *rare)
            seen = ScoredRows.from_fitted(old, rows)
        group_weights = np.bincount(novelty.apart + 1, rows.weights)[1:]
        n_large = int((group_weights >= (old.plan.min_cluster_size or 0)).sum())
        n_grown = min(n_large, settings.limit_clusters(old.n_clusters) - old.n_clusters)
        return cls(old, settings.decay, earlier, earlier_rows, earlier_labels, new, seen, novelty, n_grown)

    @property
    def left_out(self) -> Array:
        """The share of the new rows in each novel group that gets no cluster."""
        weights = self.seen.rows.weights
        return np.bincount(self.novelty.apart + 1, weights)[1 + self.n_grown :] / weights.sum()

    @cached_property
    def accepted(self) -> Coreset:
        """The new points that are not left out."""
        if not len(self.left_out):
            return self.new
        groups = self.novelty.apart[find_nearest_points(self.seen.rows.points, self.new.points)]
        return self.new[groups < self.n_grown]

    @cached_property
    def data(self) -> Coreset:
        return self._join_with_decay(self.earlier, self.accepted)

    @property
    def damped_data(self) -> Coreset:
        """The points of a restrained fit, in which the new ones weigh little."""
        factor = _MAX_DAMPED_SHARE * self.earlier.weights.sum() / self.new.weights.sum()
        return Coreset.concatenate([self.earlier, self.accepted.scale_weights(min(factor, 0.5))])

    @cached_property
    def arrivals(self) -> NewRows:
        k = self.old.n_clusters
        groups = self.novelty.apart
        is_accepted = groups < self.n_grown
        rows = self.seen.rows[is_accepted]
        labels = np.where(groups < 0, self.seen.labels, k + groups)[is_accepted]
        return NewRows(
            rows,
            labels,
            self.novelty.uncovered[is_accepted],
            k + self.n_grown,
            self._join_with_decay(self.earlier_rows, rows),
            np.r_[self.earlier_labels, labels].astype(np.int32),
            forgets=self.decay > 0,
        )

    def prepare_refit(self, learner: Learner, scan: Scan) -> "_Refit":
        rows, labels = self.arrivals.remembered, self.arrivals.remembered_labels
        is_earlier = np.arange(len(labels)) < len(self.earlier_labels)
        must_stay = is_earlier | (labels >= self.old.n_clusters)
        return _Refit(self.old, learner, scan, rows[must_stay], labels[must_stay])

    def _join_with_decay(self, earlier: Coreset, new: Coreset) -> Coreset:
        weights = np.maximum(earlier.weights * (1 - self.decay), _MIN_DECAYED_WEIGHT * self.new.weights.max())
        return Coreset.concatenate([replace(earlier, weights=weights), new])


@dataclass(frozen=True, eq=False)
class _Refit:
    """A new fit of a core, with the rows that it must not renumber."""

    old: Fitted
    learner: Learner
    scan: Scan
    rows: Coreset  # the earlier ones, and those of any new clusters
    labels: Array  # that they must keep

    @cached_property
    def n_clusters(self) -> int:
        return max(self.old.n_clusters, int(self.labels.max()) + 1)

    def fit(self, data: Coreset, name: str, *, representative: bool, loyalty: float) -> Model:
        """Fit from the old clusters, and number the new ones like them. `name` names the checkpoints."""
        k = self.n_clusters
        model = replace(self.learner, n_clusters=(k, k)).fit_final(
            self.scan,
            data,
            self.old.core_model,
            representative=representative,
            loyalty=loyalty,
            initial=self._guess_memberships if k > self.old.n_clusters else None,
            name=name,
        )
        overlaps = (self._guess_memberships(data.points).T * data.weights) @ model.memberships(data.points)
        return Renumbered(model, match_clusters(overlaps), m=model.m, notes=model.notes)

    def is_acceptable(self, model: Model) -> bool:
        """Return whether enough of the rows keep their labels, both in all and in each cluster."""
        kept_weights = self.rows.weights * (predict_labels(model, self.rows.points) == self.labels)
        kept = np.bincount(self.labels, kept_weights, self.n_clusters)
        totals = np.bincount(self.labels, self.rows.weights, self.n_clusters)
        k = self.old.n_clusters
        keeps_most_rows = kept[:k].sum() >= _MIN_KEPT_SHARE * totals[:k].sum()
        return bool(keeps_most_rows and (kept >= _MIN_KEPT_CLUSTER_SHARE * totals).all())

    def _guess_memberships(self, points: Array) -> Array:
        """Return the old model's memberships, except near the rows of a new cluster."""
        k = self.old.n_clusters
        u = self.old.model.memberships(points)
        if self.n_clusters == k:
            return u
        labels = self.labels[find_nearest_points(self.rows.points, points)]
        padded = np.pad(u, ((0, 0), (0, self.n_clusters - k)))
        return np.where(labels[:, None] < k, padded, crisp(labels, self.n_clusters))


def _try_refits(
    learner: Learner, scan: Scan, intake: _Intake, settings: UpdateSettings
) -> tuple[Model | None, _Intake]:
    """Return the first fit that keeps the earlier rows' numbers, or None, and what that fit took in.

    A free fit is tried and then a restrained one, first with any new clusters and then without them.
    """
    representative = get_strategy(intake.old.plan).representative
    if settings.provisional:
        refit = intake.prepare_refit(learner, scan)
        return refit.fit(
            intake.data, "fit", representative=representative, loyalty=_PROVISIONAL_LOYALTY
        ), intake
    attempts = [intake, replace(intake, n_grown=0)] if intake.n_grown else [intake]
    for attempt in attempts:
        refit = attempt.prepare_refit(learner, scan)
        name = f"fit with {attempt.n_grown} more"
        model = refit.fit(attempt.data, name, representative=representative, loyalty=_LOYALTY)
        if refit.is_acceptable(model):
            return model, attempt
        data = attempt.data if attempt.n_grown else attempt.damped_data
        model = refit.fit(data, f"careful {name}", representative=False, loyalty=1.0)
        if refit.is_acceptable(model):
            share = 1 - _MIN_KEPT_SHARE
            reason = f"a free fit would have renumbered over {share:.0%} of the earlier rows, or a cluster"
            return _record_choice(model, Choice("update", "restrained", reason)), attempt
    return None, attempt


def _find_rare_groups(
    old: Fitted, learner: Learner, scan: Scan, drawn: Coreset
) -> tuple[Coreset, Array] | None:
    """Return the points and groups of any novel groups of which the sample `drawn` holds too few rows.

    A label pass keeps their rows, as in a first fit.
    """
    if len(drawn) >= scan.source.layout.n_inside:
        return None
    total = drawn.weights.sum()
    kept = label_and_keep_rows(scan, old, build_keeper(old, old.preparation, old.plan.summary_size, total))
    rows, groups = find_hidden_groups(learner, scan, kept)
    is_rare = (np.bincount(groups, rows.weights) < _WELL_SAMPLED_ROWS * total / len(drawn))[groups]
    return (rows[is_rare], groups[is_rare]) if is_rare.any() else None


def _add_rare_groups(
    drawn: Coreset, novelty: Novelty, rare: Coreset, groups: Array
) -> tuple[Coreset, Novelty]:
    """Replace the few drawn rows of each rare group by its own, unless the drawn rows show it well enough."""
    nearest = find_nearest_points(drawn.points, rare.points)
    is_novel = novelty.apart >= 0
    is_well_sampled = is_novel & (np.bincount(novelty.apart + 1) >= _WELL_SAMPLED_ROWS)[novelty.apart + 1]
    is_added = (np.bincount(groups, is_well_sampled[nearest]) <= np.bincount(groups) / 2)[groups]
    rare, nearest, groups = rare[is_added], nearest[is_added], groups[is_added]

    is_replaced = np.isin(novelty.apart, novelty.apart[nearest]) & is_novel & ~is_well_sampled
    is_also_drawn = (drawn.points[nearest] == rare.points).all(axis=1)
    is_replaced[nearest[is_also_drawn]] = True
    stays = ~is_replaced
    apart = np.r_[novelty.apart[stays], novelty.apart.max() + 1 + groups]
    novelty = Novelty(
        np.r_[novelty.group_ids[stays], novelty.n_groups + groups],
        np.r_[novelty.uncovered[stays], np.ones(len(rare), bool)],
        renumber_groups(np.r_[0, apart + 1])[1:] - 1,  # The leading 0 keeps -1 for the rows of no group.
    )
    return Coreset.concatenate([drawn[stays], rare]), novelty


def _reset_notes(model: Model, choice: Choice) -> Model:
    """Drop the notes that only concerned earlier runs, and record this run's choice."""
    learned = {name: array for name, array in model.notes.learned.items() if name != "sweep"}
    return _record_choice(replace(model, notes=Notes(model.notes.choices, learned=learned)), choice)


def _record_choice(model: Model, choice: Choice) -> Model:
    others = (other for other in model.notes.choices if other.name != choice.name)
    return replace(model, notes=replace(model.notes, choices=(*others, choice)))


def _measure_movement(old: Fitted, model: Model, data: Coreset) -> Movement:
    """Measure the movement among the prepared points, since two models' kernel spaces may differ."""
    k = old.n_clusters
    origin = old.summary.points.mean(axis=0, dtype=np.float64)
    earlier, old_labels = select_undropped_rows(old.model, old.summary)
    if old.freed:
        data = select_undropped_rows(model, data)[0]
    old_centres, old_squares = _compute_moments(old.model, earlier, origin)
    new_centres = _compute_moments(model, data, origin)[0][:k]
    moved = np.sqrt(sq_norms(new_centres - old_centres))
    radii = np.sqrt(np.maximum(old_squares - sq_norms(old_centres), 0))
    stayed = old_labels == predict_labels(model, earlier.points)
    totals = np.maximum(np.bincount(old_labels, earlier.weights, k), 1e-300)
    return Movement(moved, radii, np.bincount(old_labels, earlier.weights * stayed, k) / totals)


def _compute_moments(model: Model, data: Coreset, origin: Array) -> tuple[Array, Array]:
    """Return each cluster's mean and mean square about the origin, under the masses w u^m."""
    sums = np.zeros((model.n_clusters, len(origin) + 2))  # of the coordinates, the squared norm and 1
    step = max(256, 2**20 // max(sums.shape))
    for first in range(0, len(data), step):
        part = data[first : first + step]
        points = part.points - origin
        u = model.memberships(part.points).astype(np.float64)
        masses = (u**model.m).T * part.weights
        sums += masses @ np.c_[points, sq_norms(points) + part.scatter, np.ones(len(u))]
    sums /= np.maximum(sums[:, -1:], 1e-300)
    return sums[:, :-2], sums[:, -2]
