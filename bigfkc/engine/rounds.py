"""Learning from every row: the label pass keeps some rows, and the fit is repeated while they show more.

first sample ─▶ fit ─▶ label every row, and keep some ─▶ a new or misplaced rare cluster? ─ no ─▶ done
                 ▲                                                    │
                 └──────────────────────────────────────────────── yes

A kept row's *level* says how outlying it is. See `kept_rows`.
"""

from dataclasses import dataclass, replace

import numpy as np

from bigfkc.engine.drift.reference import ScoredRows, predict_labels
from bigfkc.engine.fitted import Fitted
from bigfkc.engine.kept_rows import Keeper, KeptSample
from bigfkc.engine.label import LABELS, OUTLIER_SCORES, Labeller, run_label_pass
from bigfkc.engine.learner import DriverStages, Learner
from bigfkc.engine.preparation import Preparation
from bigfkc.engine.sampling import Draw
from bigfkc.engine.scan import Scan, make_keyed_rng
from bigfkc.engine.strategies.base import Fitting
from bigfkc.engine.strategies.catalogue import get_strategy
from bigfkc.engine.strategies.sample_and_extend import SampleAndExtend
from bigfkc.metrics.comparisons import compute_best_jaccard
from bigfkc.neighbours.inverted_file import InvertedFile
from bigfkc.neighbours.k_means import split_rows
from bigfkc.notes import Choice, Notes
from bigfkc.numerics.centring import Centring, as_narrowest_float
from bigfkc.numerics.coreset import Coreset
from bigfkc.numerics.distances import priority_sample
from bigfkc.numerics.products import Products, fit_dense_axes
from bigfkc.stages import Stages
from bigfkc.values import Array

_MAX_REFITS = 4
_RARE_SHARE = 1e-3  # The first sample has enough rows of any larger group to judge it.
_SAME_JACCARD = 0.5  # Below this overlap, the clusters of two fits are different clusters.
_WELL_PLACED_JACCARD = 0.8  # Below this overlap, the earlier fit had misplaced the cluster.
_MIN_GAIN = 0.03  # A smaller relative gain in the number of clusters is not worth a pass.
_LARGE_GAIN = 0.25  # After such a gain, the next pass will probably not be the last.
_OUTLYING_LEVEL = 2
_FAR_OUT_LEVEL = 4

_N_NEIGHBOURS = 6
_N_PROBES = 6
_WALK_STEPS = 60
_ISLAND_SHARE = 0.4  # From a row of an island, more than this share of the walks stay among outlying rows.
_N_AXES = 48
_AXES_SAMPLE_ROWS = 2048

_EXPLORED_ROWS = 12_000
_ORDINARY_SHARE = 0.25  # of the explored rows; the others are outlying


@dataclass(frozen=True, eq=False)
class Rounds:
    """The rounds of labelling and fitting that follow a first fit."""

    fitting: Fitting

    def refit_until_settled(self, fitted: Fitted) -> Fitted:
        """Label, keep rows and fit again while they show more, and return the last model.

        These passes write nothing. `jobs.run` takes the same steps with passes that write the result.
        """
        while keeper := self.choose_keeper(fitted):
            better = self.find_better_fit(fitted, label_and_keep_rows(self.fitting.scan, fitted, keeper))
            if better is None:
                break
            fitted = better
        return fitted

    def choose_keeper(self, fitted: Fitted) -> Keeper | None:
        """Return what this model's label pass should keep, or None if the model is the last in any case."""
        if not fitted.plan.kept_size or fitted.is_last or fitted.refits == _MAX_REFITS:
            return None
        # Rows are kept as they were read, so that the next fit can set its own scaling.
        preparation = fitted.preparation if fitted.plan.prepares_first else Preparation()
        return build_keeper(fitted, preparation, fitted.plan.kept_size, fitted.raw_rows.weights.sum())

    def find_better_fit(self, fitted: Fitted, kept: KeptSample) -> Fitted | None:
        """Fit on the rows that the pass of `fitted` kept. Return the model if it is worth another pass."""
        better = self._refit(fitted, kept)
        del kept
        # A pass that is likely to be repeated need not write its answers, so it is run here.
        while better and better.unedited.n_clusters > (1 + _LARGE_GAIN) * fitted.unedited.n_clusters + 2:
            keeper = self.choose_keeper(better)
            if keeper is None:
                break
            fitted = better
            better = self._refit(fitted, label_and_keep_rows(self.fitting.scan, fitted, keeper))
            if better is None:
                return replace(fitted, is_last=True, added_passes=fitted.added_passes + 1)
        return better

    def _refit(self, old: Fitted, kept: KeptSample) -> Fitted | None:
        """Return a model of the kept rows, or None if they show no more than `old` has."""
        scan = self.fitting.scan.in_round(old.refits + 1)
        is_first = old.refits == 0
        if is_first and not scan.once("screening", lambda: self._may_show_more(scan, old, kept)):
            return None

        strategy = get_strategy(old.plan)
        if not isinstance(strategy, SampleAndExtend):
            strategy = SampleAndExtend()
        fitting = replace(self.fitting, scan=scan, plan=old.plan)
        new = strategy.fit_sample(fitting, old.preparation, kept.rows, kept.numbers)
        prepare = _get_remaining_steps(new)
        labels = predict_labels(new.model, as_narrowest_float(prepare(kept.rows.points)))
        if not _shows_more(kept, labels, is_first):
            return None
        reason = "a pass kept an even share of each cluster and its outliers, and they showed rare clusters"
        return replace(
            new,
            model=new.model.noting(Notes((Choice("kept rows", len(kept.numbers), reason),))),
            given_names=old.given_names,
            refits=old.refits + 1,
            added_passes=old.added_passes + 1,
        )

    def _may_show_more(self, scan: Scan, fitted: Fitted, kept: KeptSample) -> bool:
        """Screen the kept rows cheaply, which spares most data a second fit."""
        learner = self.fitting.learner
        sizes = np.bincount(kept.labels, kept.rows.weights)
        if not learner.core.chooses_n_clusters or sizes[sizes > 0].min() < _RARE_SHARE * sizes.sum():
            return True
        rng = make_keyed_rng(learner.seed, "screening")
        return _has_outlying_island(kept, _get_remaining_steps(fitted), rng, DriverStages(scan))


def build_keeper(fitted: Fitted, preparation: Preparation, size: int, total_weight: float) -> Keeper:
    """Return a keeper for rows that resemble the fitted ones, and that weigh `total_weight` in all."""
    seen = ScoredRows.from_fitted(fitted, fitted.raw_rows)
    weights = seen.rows.weights * (total_weight / seen.rows.weights.sum())
    key = Draw.make_key(fitted.plan.seed, "kept rows")
    return Keeper.fit(weights, seen.labels, seen.scores, fitted.n_clusters, preparation, size, key)


def label_and_keep_rows(scan: Scan, fitted: Fitted, keeper: Keeper) -> KeptSample:
    """Run a label pass that writes nothing, and return the rows that it keeps."""
    labeller = Labeller.from_fitted(fitted, 1, (LABELS, OUTLIER_SCORES)).with_batch_levels(scan.source.layout)
    kept = run_label_pass(scan.in_round(fitted.refits), labeller, None, keeper).kept
    assert kept is not None
    return keeper.build_sample(kept)


def _get_remaining_steps(fitted: Fitted) -> Preparation:
    """Return the steps that turn kept rows into points. There are none if they were kept as points."""
    return Preparation() if fitted.plan.prepares_first else fitted.preparation


def _shows_more(kept: KeptSample, labels: Array, is_first: bool) -> bool:
    """Return whether the kept rows' new labels are worth another pass.

    Any two fits differ a little, so after the first refit only a gain in the number of clusters counts.
    """
    weights = kept.rows.weights
    overlaps = compute_best_jaccard(labels, kept.labels, weights)[
        _is_undersampled(labels, kept.levels, weights)
    ]
    if is_first:
        return bool((overlaps < _WELL_PLACED_JACCARD).any())
    n_gained = np.sum(overlaps < _SAME_JACCARD)
    n_lost = np.sum(
        compute_best_jaccard(kept.labels, labels, weights)[np.unique(kept.labels)] < _SAME_JACCARD
    )
    return bool(n_gained - n_lost > _MIN_GAIN * len(np.unique(labels)))


def _is_undersampled(labels: Array, levels: Array, weights: Array) -> Array:
    """Flag each cluster of which the first sample would have had few rows, or seems to have had none."""
    shares = np.bincount(labels, weights) / weights.sum()
    is_far_out = _is_mostly_at_level(_FAR_OUT_LEVEL, labels, levels, weights)
    return (shares > 0) & ((shares < _RARE_SHARE) | is_far_out)


def _is_mostly_at_level(level: int, labels: Array, levels: Array, weights: Array) -> Array:
    """Flag each cluster that has over half of its weight at this level or above."""
    totals = np.maximum(np.bincount(labels, weights), 1e-300)
    return np.bincount(labels, weights * (levels >= level)) / totals > 0.5


def _has_outlying_island(
    kept: KeptSample, preparation: Preparation, rng: np.random.Generator, stages: Stages
) -> bool:
    """Return whether some outlying rows form a group apart. `preparation` makes points of the kept rows.

    A random walk steps to a near neighbour in proportion to its weight. From the rim of a cluster it soon
    reaches an ordinary row, but it cannot leave a rare group.
    """
    outlying = np.flatnonzero(kept.levels >= _OUTLYING_LEVEL)
    if len(outlying) <= _N_NEIGHBOURS:
        return False
    points = _make_narrow_points(kept.rows.points, preparation, rng, stages)
    search = InvertedFile.fit(points, _N_PROBES, rng, stages).build_search(points)
    parts = stages.map(lambda part: search(points[part], _N_NEIGHBOURS + 1)[0][:, 1:], split_rows(outlying))
    neighbours = np.concatenate(parts)
    step_chances = kept.rows.weights[neighbours]
    step_chances /= step_chances.sum(axis=1, keepdims=True)

    stay_chances = (kept.levels >= _OUTLYING_LEVEL).astype(float)
    for _ in range(_WALK_STEPS):
        stay_chances[outlying] = np.einsum("ij,ij->i", step_chances, stay_chances[neighbours])
    return int(np.sum(stay_chances > _ISLAND_SHARE)) > _N_NEIGHBOURS


def _make_narrow_points(rows: Array, prepare: Preparation, rng: np.random.Generator, stages: Stages) -> Array:
    """Return the rows as float32 points, on their leading principal axes if they are wide."""
    sample = prepare(rows[:: 1 + len(rows) // _AXES_SAMPLE_ROWS])
    frame = Centring.fit(sample)
    if sample.shape[1] <= 2 * _N_AXES:
        return np.concatenate(stages.map(lambda part: frame(prepare(part)), split_rows(rows)))
    project = Products(frame, fit_dense_axes(frame(sample), _N_AXES, rng).T)
    return np.concatenate(stages.map(lambda part: project(prepare(part))[0], split_rows(rows)))


def find_hidden_groups(learner: Learner, scan: Scan, kept: KeptSample) -> tuple[Coreset, Array]:
    """Find groups of outlying rows that the model has no cluster for. Return their points and groups.

    A few ordinary rows are clustered too, so that the rims of known clusters stay with those.
    """
    rng = make_keyed_rng(learner.seed, "hidden groups")
    chosen, factors = priority_sample(_compute_exploring_importance(kept), _EXPLORED_ROWS, rng)
    rows = kept.rows[chosen].scale_weights(factors)
    levels = kept.levels[chosen]
    labels = predict_labels(learner.explore(scan, rows), rows.points)

    is_new = compute_best_jaccard(labels, kept.labels[chosen], rows.weights) < _SAME_JACCARD
    is_new &= _is_undersampled(labels, levels, rows.weights)
    is_new &= _is_mostly_at_level(_OUTLYING_LEVEL, labels, levels, rows.weights)
    in_group = is_new[labels]
    group_numbers = np.cumsum(is_new) - 1
    return rows[in_group], group_numbers[labels[in_group]]


def _compute_exploring_importance(kept: KeptSample) -> Array:
    weights = kept.rows.weights
    is_outlying = kept.levels >= _OUTLYING_LEVEL
    if is_outlying.all() or not is_outlying.any():
        return np.ones(len(weights))
    ordinary = _ORDINARY_SHARE * weights / weights[~is_outlying].sum()
    outlying = (1 - _ORDINARY_SHARE) * kept.levels / kept.levels[is_outlying].sum()
    return np.where(is_outlying, outlying, ordinary)
