"""New rows judged against those that a model was fitted on.

MERGED engine.drift.changed_features: Which of the input's features have changed, the most changed first.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from bigfkc.engine.drift.held_out import Dependence, HeldOut
from bigfkc.engine.drift.novelty import Novelty
from bigfkc.engine.drift.reference import OUTLYING, Seen, reference_rows
from bigfkc.engine.fitted import Fitted
from bigfkc.engine.outliers import NearestOthers, quantiles
from bigfkc.engine.preparation import Project
from bigfkc.errors import InputError, listing
from bigfkc.metrics.comparisons import SMALL, beyond_chance, effect, effective_count, has_risen, reshuffled
from bigfkc.metrics.statistics import Statistics
from bigfkc.model import COARSE_LEVEL
from bigfkc.numerics.coreset import Coreset
from bigfkc.options import MOST_CHOSEN_CLUSTERS
from bigfkc.values import Array

_FADED = 0.2  # of its earlier share
_RESHUFFLED = 0.1  # of the rows
_NOVEL = 0.005  # of the rows
_NAMED = 5  # in a sentence


@dataclass(frozen=True, eq=False)
class Drift:
    shares_before: Array
    shares_now: Array | None = None  # None, as are the next two, when no row is usable
    outlier_share: float | None = None
    novel_share: float | None = None
    features: list[str] = field(default_factory=list)
    fading: list[int] = field(default_factory=list)
    reasons: list[str] = field(default_factory=list)  # none, unless the data has drifted

    @classmethod
    def of(cls, fitted: Fitted, statistics: Statistics, *, own_scores: bool, any_dropped: bool) -> Self:
        """`statistics` are those of the new rows. Without `own_scores`, an updated model labelled them."""
        (rows, labels), k, sample = reference_rows(fitted), len(statistics.weights), statistics.sample
        if not len(rows):
            raise InputError(
                "The edits have dropped every row that the model was fitted on. Drop fewer clusters."
            )
        before, n_before = np.bincount(labels, rows.weights, k), effective_count(rows.weights)
        before = before / before.sum()
        if sample is None:
            return cls(before, reasons=[] if any_dropped else ["no row is usable"])
        new, total = Seen.by(fitted, sample.rows), float(statistics.weights.sum())
        now, n_now = statistics.weights / total, total**2 / sample.sq_weight
        outlying, n_scored = sample.outlying_weight / total, n_now
        if not own_scores:
            outlying, n_scored = new.share(new.scores > OUTLYING), new.count
        group_of, called = _groups(fitted, k)
        labels, new = group_of[labels], replace(new, labels=group_of[new.labels])
        has_places = not (fitted.outliers and isinstance(fitted.outliers.measure, NearestOthers))
        novelty = Novelty.of(rows, labels, new) if has_places else Novelty.none(len(new.rows))
        dependence = Dependence.of(rows, labels, new)
        (run_before, run_now), n_sampled = dependence.usual, new.count
        if run_now > 1:  # the sample already holds all the independent rows that there are
            n_now = n_scored = n_sampled = new.count / run_now
        n_before /= run_before

        was, is_now = np.bincount(group_of, before), np.bincount(group_of, now)
        fading = _fading(was, n_before, is_now, n_now)
        if (novelty.apart >= 0).any():  # a group of strangers can fill the place of a cluster that has gone
            fading |= _fading(was, n_before, new.shares(novelty.apart < 0, len(was)), n_sampled)
        reasons, features = _shifts(called, was, n_before, is_now, n_now, fading), []
        # The scale was calibrated on about half as many rows, and errs as a share of so many does.
        # Dropped rows are part of that scale, so all of its outliers may be among the rest.
        usual = (1 - OUTLYING) * (fitted.raw_rows.weights.sum() / rows.weights.sum() if fitted.freed else 1)
        if has_risen(usual, n_before / 2, outlying, n_scored):
            held_out = HeldOut.of(rows, labels, new, dependence) if has_places else None
            if not held_out or held_out.has_more_outliers():
                reasons.insert(0, f"{outlying:.1%} of the rows are outliers, where {usual:.0%} is usual")
        if (novel := new.share(novelty.group_of >= 0)) >= _NOVEL:
            groups = f"{novelty.n_groups} dense group{'s' * (novelty.n_groups > 1)}"
            reasons.append(f"{novel:.1%} of the rows form {groups} where the fitted rows have none")
        if has_places and fitted.preparation.components is None:
            features = changed_features(fitted, rows, new.rows, dependence)
        elif has_places and reasons:
            features = moved_means(fitted, rows, new.rows, statistics)
        emptied = emptied_features(fitted, statistics, n_now)
        if emptied:
            reasons.append(f"more cells are missing in {listing(_names(fitted, emptied), _NAMED)}")
        if features:
            reasons.append(f"the most changed: {listing(_names(fitted, features), _NAMED)}")
        names = _names(fitted, list(dict.fromkeys(emptied + features))[:MOST_NAMED])
        return cls(before, now, outlying, novel, names, np.flatnonzero(fading[group_of]).tolist(), reasons)


def _groups(fitted: Fitted, k: int) -> tuple[Array, Callable[[int], str]]:
    """Each cluster's group, and its name. A sample shows too little of each of very many clusters."""
    if k <= MOST_CHOSEN_CLUSTERS or not (tree := fitted.model.tree):
        return np.arange(k), lambda j: f"cluster {fitted.called(j)}"
    group_of, level = np.zeros(k, np.intp), min(COARSE_LEVEL, tree.n_leaves)
    group_of[tree.labels] = tree.cut(level)
    return group_of, lambda j: f"cluster {j} of level {level}"


def _fading(before: Array, n_before: float, now: Array, n_now: float) -> Array:
    return (now < _FADED * before) & beyond_chance(before, n_before, now, n_now, len(before))


def _shifts(
    called: Callable[[int], str], before: Array, n_before: float, now: Array, n_now: float, fading: Array
) -> list[str]:
    k, sizes = len(before), np.abs(effect(before, now))
    moved = (sizes >= SMALL) & beyond_chance(before, n_before, now, n_now, k)
    moved[fading] |= before[fading] >= 0.25 / k  # among many clusters, a whole one is a small share
    if not moved.any() and reshuffled(before, n_before, now, n_now) < _RESHUFFLED:
        return []
    named = np.argsort(-sizes - 4 * moved, kind="stable")[: np.clip(moved.sum(), 1, 3)]
    return [
        ", ".join(f"{called(j)} went from {before[j]:.1%} to {now[j]:.1%}" for j in named) + " of the rows"
    ]


def _names(fitted: Fitted, features: list[int]) -> list[str]:
    return [fitted.feature_names[i] if fitted.feature_names else f"feature {i}" for i in features]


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
