"""Learning from every row: the label pass keeps some rows, and the fit is repeated while they show more.

first sample ─▶ fit ─▶ label every row, and keep some ─▶ a new or misplaced rare cluster? ─ no ─▶ done
                 ▲                                                    │
                 └──────────────────────────────────────────────── yes
"""

from dataclasses import dataclass, replace

import numpy as np

from bigfkc.engine.drift.reference import Seen, labels_of
from bigfkc.engine.fitted import Fitted
from bigfkc.engine.kept_rows import Keeper, Sample
from bigfkc.engine.label import LABELS, OUTLIER_SCORES, Labeller, label_into
from bigfkc.engine.learner import Learner, OnDriver
from bigfkc.engine.preparation import Preparation
from bigfkc.engine.sampling import Draw
from bigfkc.engine.scan import Scan, keyed_rng
from bigfkc.engine.strategies.base import Fitting
from bigfkc.engine.strategies.catalogue import strategy_of
from bigfkc.engine.strategies.sample_and_extend import SampleAndExtend
from bigfkc.metrics.comparisons import best_jaccard
from bigfkc.neighbours.inverted_file import InvertedFile
from bigfkc.neighbours.k_means import in_parts
from bigfkc.notes import Choice, Notes
from bigfkc.numerics.centring import Centring, narrowest
from bigfkc.numerics.coreset import Coreset
from bigfkc.numerics.distances import priority_sample
from bigfkc.numerics.products import Products, axes_of
from bigfkc.stages import Stages
from bigfkc.values import Array

_MOST_REFITS = 4
_RARE_SHARE = 1e-3  # the first sample has enough rows of a larger group to judge it
_SAME, _WELL_PLACED = 0.5, 0.8  # Jaccard indices between the clusters of two fits
_LEAST_GAIN = 0.03  # in the number of clusters, that is worth a pass
_LARGE_GAIN = 0.25  # after such a gain, the next pass will probably not be the last
_SCREENED_ROWS, _ORDINARY_SHARE = 12_000, 0.25
_OUTLYING, _FAR_OUT = 2, 4  # levels
_NEIGHBOURS, _PROBES = 6, 6
_WALK_STEPS, _STAYING = 60, 0.4  # an island keeps this share of the walks of so many steps
_AXES, _AXES_ROWS = 48, 2048


@dataclass(frozen=True, eq=False)
class Rounds:
    fitting: Fitting

    def keeper(self, fitted: Fitted) -> Keeper | None:
        """What this model's label pass should keep. None if it is the last whatever it shows."""
        if not fitted.plan.kept_size or fitted.is_last or fitted.refits == _MOST_REFITS:
            return None
        # Rows are kept as they were read, so that the next fit can set its own scaling.
        preparation = fitted.preparation if fitted.plan.prepares_first else Preparation()
        return keeper_for(fitted, preparation, fitted.plan.kept_size, fitted.raw_rows.weights.sum())

    def settled(self, fitted: Fitted) -> Fitted:
        """The last model, after passes that write nothing."""
        while keeper := self.keeper(fitted):
            if not (better := self.improved(fitted, keep_rows(self.fitting.scan, fitted, keeper))):
                break
            fitted = better
        return fitted

    def improved(self, fitted: Fitted, kept: Sample) -> Fitted | None:
        """A model that is worth another pass, or None. `kept` is what the pass of `fitted` kept."""
        better = self._refitted(fitted, kept)
        del kept
        while better and better.n_clusters > (1 + _LARGE_GAIN) * fitted.n_clusters + 2:
            if not (keeper := self.keeper(better)):
                break
            fitted, better = better, self._refitted(better, keep_rows(self.fitting.scan, better, keeper))
            if better is None:
                return replace(fitted, is_last=True, added_passes=fitted.added_passes + 1)
        return better

    def _may_show_more(self, scan: Scan, kept: Sample, late: Preparation) -> bool:
        """A cheap look, which spares most data a second fit."""
        learner, weights = self.fitting.learner, np.bincount(kept.labels, kept.rows.weights)
        if not learner.core.chooses_n_clusters or weights[weights > 0].min() < _RARE_SHARE * weights.sum():
            return True
        return _has_outlying_island(kept, late, keyed_rng(learner.seed, "screening"), OnDriver(scan))

    def _refitted(self, old: Fitted, kept: Sample) -> Fitted | None:
        scan = self.fitting.scan.in_round(old.refits + 1)
        is_first = old.refits == 0
        late = Preparation() if old.plan.prepares_first else old.preparation
        if is_first and not scan.once("screening", lambda: self._may_show_more(scan, kept, late)):
            return None

        strategy = strategy_of(old.plan)
        strategy = strategy if isinstance(strategy, SampleAndExtend) else SampleAndExtend()
        fitting = replace(self.fitting, scan=scan, plan=old.plan)
        new = strategy.fit_sample(fitting, old.preparation, kept.rows, kept.numbers)
        late = Preparation() if old.plan.prepares_first else new.preparation
        labels = labels_of(new.model, narrowest(late(kept.rows.points)))
        if not _shows_more(kept, labels, is_first):
            return None
        reason = "a pass kept an even share of each cluster and its outliers, and they showed rare clusters"
        model = new.model.noting(Notes((Choice("kept rows", len(kept.numbers), reason),)))
        return replace(
            new,
            model=model,
            given_names=old.given_names,
            refits=old.refits + 1,
            added_passes=old.added_passes + 1,
        )


def keeper_for(fitted: Fitted, preparation: Preparation, size: int, total_weight: float) -> Keeper:
    """For rows like the fitted ones, of this weight in all."""
    seen = Seen.by(fitted, fitted.raw_rows)
    weights = seen.rows.weights * (total_weight / seen.rows.weights.sum())
    key = Draw.key_for(fitted.plan.seed, "kept rows")
    return Keeper.expecting(weights, seen.labels, seen.scores, fitted.n_clusters, preparation, size, key)


def keep_rows(scan: Scan, fitted: Fitted, keeper: Keeper) -> Sample:
    """A label pass that writes nothing."""
    labeller = Labeller.of(fitted, 1, (LABELS, OUTLIER_SCORES))
    batches = scan.source.layout.batches
    labeller = replace(labeller, levels=batches.levels if batches else ())
    kept = label_into(scan.in_round(fitted.refits), labeller, None, keeper).kept
    assert kept is not None
    return keeper.sample(kept)


def _has_outlying_island(kept: Sample, late: Preparation, rng: np.random.Generator, stages: Stages) -> bool:
    """Whether some outlying rows keep to themselves. `late` makes points of the kept rows.

    A random walk steps to a near neighbour in proportion to its weight. From the rim of a cluster it soon
    reaches an ordinary row, but it cannot leave a rare group.
    """
    outlying = np.flatnonzero(kept.levels >= _OUTLYING)
    if len(outlying) <= _NEIGHBOURS:
        return False
    points = _narrow_points(kept.rows.points, late, rng, stages)
    search = InvertedFile.of(points, _PROBES, rng, stages).over(points)
    found = stages.map(lambda part: search(points[part], _NEIGHBOURS + 1)[0][:, 1:], in_parts(outlying))
    neighbours = np.concatenate(found)
    chances = kept.rows.weights[neighbours]
    chances /= chances.sum(axis=1, keepdims=True)

    staying = (kept.levels >= _OUTLYING).astype(float)
    for _ in range(_WALK_STEPS):
        staying[outlying] = np.einsum("ij,ij->i", chances, staying[neighbours])
    return int(np.sum(staying > _STAYING)) > _NEIGHBOURS


def _narrow_points(rows: Array, late: Preparation, rng: np.random.Generator, stages: Stages) -> Array:
    """The rows as float32 points, on their leading principal axes if they are wide."""
    few = late(rows[:: 1 + len(rows) // _AXES_ROWS])
    frame = Centring.of(few)
    if few.shape[1] <= 2 * _AXES:
        return np.concatenate(stages.map(lambda part: frame(late(part)), in_parts(rows)))
    project = Products(frame, axes_of(frame(few), _AXES, rng).T)
    return np.concatenate(stages.map(lambda part: project(late(part))[0], in_parts(rows)))


def hidden_groups(learner: Learner, scan: Scan, kept: Sample) -> tuple[Coreset, Array]:
    """The clusters among the outlying rows that the model has no cluster for: their points, and their groups.

    A few ordinary rows are clustered too, so that rims stay with them.
    """
    rng = keyed_rng(learner.seed, "hidden groups")
    chosen, factors = priority_sample(_screening_importance(kept), _SCREENED_ROWS, rng)
    rows, levels = kept.rows[chosen].reweighted(factors), kept.levels[chosen]
    labels = labels_of(learner.explore(scan, rows), rows.points)

    is_new = best_jaccard(labels, kept.labels[chosen], rows.weights) < _SAME
    is_new &= _is_unjudged(labels, levels, rows.weights)
    is_new &= _share_above(_OUTLYING, labels, levels, rows.weights) > 0.5
    in_group = is_new[labels]
    return rows[in_group], (np.cumsum(is_new) - 1)[labels[in_group]]


def _screening_importance(kept: Sample) -> Array:
    weights, is_outlying = kept.rows.weights, kept.levels >= _OUTLYING
    if is_outlying.all() or not is_outlying.any():
        return np.ones(len(weights))
    ordinary = _ORDINARY_SHARE * weights / weights[~is_outlying].sum()
    outlying = (1 - _ORDINARY_SHARE) * kept.levels / kept.levels[is_outlying].sum()
    return np.where(is_outlying, outlying, ordinary)


def _shows_more(kept: Sample, labels: Array, is_first: bool) -> bool:
    """Whether the kept rows' new labels are worth another pass.

    Any two fits differ a little, so after the first refit only a gain in the number of clusters counts.
    """
    weights = kept.rows.weights
    overlap = best_jaccard(labels, kept.labels, weights)[_is_unjudged(labels, kept.levels, weights)]
    if is_first:
        return bool((overlap < _WELL_PLACED).any())
    n_lost = np.sum(best_jaccard(kept.labels, labels, weights)[np.unique(kept.labels)] < _SAME)
    return bool(np.sum(overlap < _SAME) - n_lost > _LEAST_GAIN * len(np.unique(labels)))


def _is_unjudged(labels: Array, levels: Array, weights: Array) -> Array:
    """For each cluster, whether a first sample would have had few of its rows, or seems to have missed it."""
    shares = np.bincount(labels, weights) / weights.sum()
    return (shares > 0) & ((shares < _RARE_SHARE) | (_share_above(_FAR_OUT, labels, levels, weights) > 0.5))


def _share_above(level: int, labels: Array, levels: Array, weights: Array) -> Array:
    return np.bincount(labels, weights * (levels >= level)) / np.maximum(np.bincount(labels, weights), 1e-300)
