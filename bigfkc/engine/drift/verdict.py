"""Judge new rows against those that a model was fitted on, and name the features that have changed."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from bigfkc.engine.drift.held_out import Dependence, HeldOut
from bigfkc.engine.drift.novelty import Novelty
from bigfkc.engine.drift.reference import OUTLIER_THRESHOLD, ScoredRows, select_reference_rows
from bigfkc.engine.fitted import Fitted
from bigfkc.engine.outliers import NearestOthers, compute_weighted_quantiles
from bigfkc.engine.preparation import Project
from bigfkc.errors import InputError, join_names
from bigfkc.metrics.comparisons import (
    SMALL_EFFECT,
    compute_cohens_h,
    count_effective_rows,
    has_risen,
    is_significant,
    measure_reshuffling,
)
from bigfkc.metrics.statistics import Statistics
from bigfkc.model import COARSE_LEVEL
from bigfkc.numerics.coreset import Coreset
from bigfkc.options import MAX_CHOSEN_CLUSTERS
from bigfkc.values import Array

_FADING_RATIO = 0.2  # A cluster is fading if it is left with less than this part of its earlier share.
_MIN_RESHUFFLED_SHARE = 0.1  # It is drift if this share of all the rows have changed cluster.
_MIN_NOVEL_SHARE = 0.005  # It is drift if new groups hold this share of the rows.
_MAX_FEATURES_IN_REASON = 5
_MAX_REPORTED_FEATURES = 50
_TAIL_SHARES = np.array([0, 0.005, 0.02, 0.05, 0.1, 0.2, 0.35, 0.5, 0.65, 0.8, 0.9, 0.95])
_PERCENTILES = np.linspace(0.005, 0.995, 100)
# A margin of this share of a feature's spread keeps rounding from carrying equal values over a threshold.
_THRESHOLD_MARGIN = 0.05
_MIN_RELATIVE_SHIFT = 0.5  # A named feature's mean moved at least this share of the most, in spreads.


@dataclass(frozen=True, eq=False)
class Drift:
    """How the new rows differ from the fitted ones. `docs/drift.md` explains each field."""

    shares_before: Array
    shares_now: Array | None = None  # None, as are the next two, when no row is usable
    outlier_share: float | None = None
    novel_share: float | None = None
    features: list[str] = field(default_factory=list)
    fading: list[int] = field(default_factory=list)
    reasons: list[str] = field(default_factory=list)  # empty unless the data has drifted

    @classmethod
    def from_statistics(
        cls, fitted: Fitted, statistics: Statistics, *, own_scores: bool, may_be_empty: bool
    ) -> Self:
        """Compare the `statistics` of the new rows with the fitted rows.

        `own_scores` is False if an updated model labelled the new rows, so that they must be scored again.
        It is drift if no row is usable, unless `may_be_empty`.
        """
        rows, labels = select_reference_rows(fitted)
        if not len(rows):
            raise InputError(
                "The edits have dropped every row that the model was fitted on. Drop fewer clusters."
            )
        n_clusters = len(statistics.weights)
        shares_before = np.bincount(labels, rows.weights, n_clusters)
        shares_before = shares_before / shares_before.sum()
        sample = statistics.sample
        if sample is None:
            return cls(shares_before, reasons=[] if may_be_empty else ["no row is usable"])
        total_weight = float(statistics.weights.sum())
        shares_now = statistics.weights / total_weight

        coarse_ids, name_cluster = _coarsen_clusters(fitted, n_clusters)
        labels = coarse_ids[labels]
        new = ScoredRows.from_fitted(fitted, sample.rows)
        new = replace(new, labels=coarse_ids[new.labels])
        has_coordinates = not (fitted.outliers and isinstance(fitted.outliers.measure, NearestOthers))
        novelty = Novelty.from_rows(rows, labels, new) if has_coordinates else Novelty.empty(len(new.rows))

        # Each test needs the number of independent rows behind the shares that it compares.
        dependence = Dependence.from_rows(rows, labels, new)
        run_before, run_now = dependence.medians
        n_before = count_effective_rows(rows.weights) / run_before
        if run_now > 1:  # The sample already holds all the independent rows that there are.
            n_now = n_sampled = new.effective_size / run_now
        else:
            n_now = total_weight**2 / sample.sq_weight
            n_sampled = new.effective_size

        reasons = []
        if own_scores:
            outlier_share, n_scored = sample.outlying_weight / total_weight, n_now
        else:
            outlier_share, n_scored = new.measure_share(new.scores > OUTLIER_THRESHOLD), n_sampled
        usual = 1 - OUTLIER_THRESHOLD
        if fitted.freed:  # The outlier scale includes dropped rows, and all its outliers may be in the rest.
            usual *= fitted.raw_rows.weights.sum() / rows.weights.sum()
        # The scale was calibrated on about half as many rows, and is as uncertain as a share of so many.
        if has_risen(usual, n_before / 2, outlier_share, n_scored):
            held_out = HeldOut.from_rows(rows, labels, new, dependence) if has_coordinates else None
            if held_out is None or held_out.has_more_outliers():
                reasons.append(f"{outlier_share:.1%} of the rows are outliers, where {usual:.0%} is usual")

        before, now = np.bincount(coarse_ids, shares_before), np.bincount(coarse_ids, shares_now)
        is_fading = _is_fading(before, n_before, now, n_now)
        if (novelty.apart >= 0).any():  # A new group can fill the place of a cluster that has gone.
            without_groups = new.measure_cluster_shares(novelty.apart < 0, len(before))
            is_fading |= _is_fading(before, n_before, without_groups, n_sampled)
        reasons += _describe_share_changes(name_cluster, before, n_before, now, n_now, is_fading)

        novel_share = new.measure_share(novelty.group_ids >= 0)
        if novel_share >= _MIN_NOVEL_SHARE:
            groups = f"{novelty.n_groups} dense {'groups' if novelty.n_groups > 1 else 'group'}"
            reasons.append(f"{novel_share:.1%} of the rows form {groups} where the fitted rows have none")

        changed = []
        if has_coordinates and fitted.preparation.components is None:
            changed = _find_changed_features(fitted, rows, new.rows, dependence)
        elif has_coordinates and reasons:
            changed = _find_moved_means(fitted, rows, new.rows, statistics)
        emptied = _find_emptied_features(fitted, statistics, n_now)
        for opening, features in (("more cells are missing in", emptied), ("the most changed:", changed)):
            if features:
                reasons.append(
                    f"{opening} {join_names(_name_features(fitted, features), _MAX_FEATURES_IN_REASON)}"
                )
        names = _name_features(fitted, list(dict.fromkeys(emptied + changed))[:_MAX_REPORTED_FEATURES])
        fading = np.flatnonzero(is_fading[coarse_ids]).tolist()
        return cls(shares_before, shares_now, outlier_share, novel_share, names, fading, reasons)


def _coarsen_clusters(fitted: Fitted, n_clusters: int) -> tuple[Array, Callable[[int], str]]:
    """Return the coarse cluster that each cluster is judged in, and a function that names a coarse one.

    They differ from the clusters only if those are so many that a sample shows too little of each.
    """
    tree = fitted.model.tree if n_clusters > MAX_CHOSEN_CLUSTERS else None
    if not tree:
        return np.arange(n_clusters), lambda j: f"cluster {fitted.format_cluster(j)}"
    level = min(COARSE_LEVEL, tree.n_leaves)
    coarse_ids = np.zeros(n_clusters, np.intp)
    coarse_ids[tree.labels] = tree.cut(level)
    return coarse_ids, lambda j: f"cluster {j} of level {level}"


def _is_fading(before: Array, n_before: float, now: Array, n_now: float) -> Array:
    return (now < _FADING_RATIO * before) & is_significant(before, n_before, now, n_now, len(before))


def _describe_share_changes(
    name: Callable[[int], str], before: Array, n_before: float, now: Array, n_now: float, is_fading: Array
) -> list[str]:
    """Return one reason that names up to three clusters whose shares have changed, or no reason."""
    n_clusters = len(before)
    effects = np.abs(compute_cohens_h(before, now))
    has_changed = (effects >= SMALL_EFFECT) & is_significant(before, n_before, now, n_now, n_clusters)
    # Among many clusters, even the loss of a whole one is a small effect.
    has_changed[is_fading] |= before[is_fading] >= 0.25 / n_clusters
    if not has_changed.any() and measure_reshuffling(before, n_before, now, n_now) < _MIN_RESHUFFLED_SHARE:
        return []
    ranked = np.argsort(
        -effects - 4 * has_changed, kind="stable"
    )  # No effect reaches 4, so changed ones lead.
    named = ranked[: np.clip(has_changed.sum(), 1, 3)]
    changes = ", ".join(f"{name(j)} went from {before[j]:.1%} to {now[j]:.1%}" for j in named)
    return [f"{changes} of the rows"]


def _find_changed_features(
    fitted: Fitted, before: Coreset, now: Coreset, dependence: Dependence
) -> list[int]:
    """Return the features with more rows, or fewer, beyond one of their quantiles, the most changed first.

    `before` and `now` are prepared rows.
    """
    n_before = count_effective_rows(before.weights) / dependence.before
    n_now = count_effective_rows(now.weights) / dependence.now
    width = before.points.shape[1]
    n_tests = 2 * len(_TAIL_SHARES) * width
    has_changed, distances, spreads = np.zeros(width, bool), np.zeros(width), np.zeros(width)
    for column in range(width):
        old = _Column(before.points[:, column].astype(np.float64), before.weights, n_before[column])
        new = _Column(now.points[:, column].astype(np.float64), now.weights, n_now[column])
        old_quantiles = compute_weighted_quantiles(old.values, old.weights, _PERCENTILES)
        new_quantiles = compute_weighted_quantiles(new.values, new.weights, _PERCENTILES)
        distances[column] = np.abs(new_quantiles - old_quantiles).mean()  # the earth mover's distance
        # The middle 90% of a Gaussian spans 3.3 standard deviations.
        spreads[column] = (old_quantiles[-5] - old_quantiles[4]) / 3.3 or old.values.std()
        margin = max(_THRESHOLD_MARGIN * spreads[column], 1e-6 * np.abs(old_quantiles).max(), 1e-30)
        has_changed[column] = any(
            _has_heavier_tail(one, other, sign, margin, n_tests)
            for sign in (1, -1)
            for one, other in ((new, old), (old, new))
        )
    # A rare level's axis has hardly any spread, and must not rank first because of that.
    min_spread = 0.5 if fitted.preparation.encoding else 1e-3 * spreads.max() + 1e-30
    ranked = np.argsort(-distances / np.maximum(spreads, min_spread), kind="stable")
    return _trace_features(fitted, ranked[has_changed[ranked]])


@dataclass(frozen=True, eq=False)
class _Column:
    """One coordinate of the fitted rows, or of the new ones."""

    values: Array
    weights: Array
    n_independent: float

    def accumulate_shares(self, sign: int) -> tuple[Array, Array]:
        """Return the values times `sign` in order, and the share of the weight before each position."""
        values = sign * self.values
        order = np.argsort(values)
        return values[order], np.r_[0, np.cumsum(self.weights[order]) / self.weights.sum()]


def _has_heavier_tail(column: _Column, base: _Column, sign: int, margin: float, n_tests: int) -> bool:
    """Return whether more of `column` than of `base` lies beyond a quantile of `base`, on the side `sign`."""
    values, below = column.accumulate_shares(sign)
    base_values, base_below = base.accumulate_shares(sign)
    edges = base_values[np.minimum(np.searchsorted(base_below[1:], 1 - _TAIL_SHARES), len(base_values) - 1)]
    base_above = 1 - base_below[np.searchsorted(base_values, edges, side="right")]
    above = 1 - below[np.searchsorted(values, edges + margin, side="right")]
    return bool(has_risen(base_above, base.n_independent, above, column.n_independent, n_tests).any())


def _find_moved_means(fitted: Fitted, before: Coreset, now: Coreset, statistics: Statistics) -> list[int]:
    """Return the features whose means moved most, for rows so wide that only their projections are kept."""
    projection = fitted.preparation.find_step(Project)
    assert projection is not None
    if statistics.feature_sums.size and fitted.preparation.steps == (projection,):
        shift = projection.scale(statistics.feature_sums.sum(axis=0) / statistics.weights.sum())
    else:
        mean_before, mean_now = (
            np.average(side.points, axis=0, weights=side.weights) for side in (before, now)
        )
        shift = projection.components @ (mean_now - mean_before)
    moves = np.abs(shift)
    ranked = np.argsort(-moves, kind="stable")[:_MAX_REPORTED_FEATURES]
    return _trace_features(fitted, ranked[moves[ranked] >= _MIN_RELATIVE_SHIFT * moves.max()])


def _find_emptied_features(fitted: Fitted, statistics: Statistics, n_now: float) -> list[int]:
    """Return the features that are missing more often. Imputing hides that from every other test."""
    encoding = fitted.preparation.encoding
    if encoding is None or encoding.donors is None or not statistics.feature_sums.size:
        return []
    features = encoding.counted_features
    shares = np.zeros(fitted.n_features)
    shares[encoding.coordinate_features] = encoding.donors.missing_shares
    before = shares[features]
    now = 1 - statistics.feature_sums[:, encoding.width :].sum(axis=0) / statistics.weights.sum()
    risen = has_risen(
        before, len(encoding.donors.points), now, n_now, max(len(features), 1), 2 * SMALL_EFFECT
    )
    return [int(features[i]) for i in np.argsort(before - now, kind="stable") if risen[i]]


def _trace_features(fitted: Fitted, coordinates: Array) -> list[int]:
    """Return the input's features behind these coordinates, in their order and each once."""
    origins = fitted.preparation.origins
    features = coordinates if origins is None else origins[coordinates]
    return list(dict.fromkeys(features.tolist()))


def _name_features(fitted: Fitted, features: list[int]) -> list[str]:
    return [fitted.feature_names[i] if fitted.feature_names else f"feature {i}" for i in features]
