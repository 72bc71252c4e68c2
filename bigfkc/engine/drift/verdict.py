"""New rows judged against those that a model was fitted on."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from bigfkc.cluster_tree import COARSE_LEVEL
from bigfkc.engine.drift.changed_features import MOST_NAMED, changed_features, emptied_features, moved_means
from bigfkc.engine.drift.dependence import Dependence
from bigfkc.engine.drift.held_out import HeldOut
from bigfkc.engine.drift.novelty import Novelty
from bigfkc.engine.drift.reference import Seen, reference_rows
from bigfkc.engine.drift.watch import OUTLYING
from bigfkc.engine.fitted import Fitted
from bigfkc.engine.outliers import NearestOthers
from bigfkc.errors import InputError, listing
from bigfkc.metrics.shares import SMALL, beyond_chance, effect, effective_count, has_risen, reshuffled
from bigfkc.metrics.statistics import Statistics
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
