"""From a source to a fitted model, by the plan's strategy."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from bigfkc.algorithms.kernel_fcm.kfcm import KFCM
from bigfkc.engine.fitted import Fitted
from bigfkc.engine.learner import Learner
from bigfkc.engine.pilot import read_pilot
from bigfkc.engine.plan import Plan
from bigfkc.engine.preparation import Preparation, prepared_for
from bigfkc.engine.sampling import Remoteness, draw_candidates
from bigfkc.engine.scan import Scan
from bigfkc.engine.strategies import approx, coresets, medoids
from bigfkc.errors import InputError
from bigfkc.metrics.matching import agreement
from bigfkc.model import Model
from bigfkc.notes import Choice, Notes
from bigfkc.numerics.centring import narrowest
from bigfkc.numerics.coreset import Coreset
from bigfkc.protocol import Core, Hints, Refinable
from bigfkc.storage.blocks import Box
from bigfkc.storage.source import Layout, Rows, Source
from bigfkc.values import Array

_SMALLEST_STAGE, _SETTLED = 500, 0.98


@dataclass(frozen=True, eq=False)
class Retained(Source):
    """The rows that `exact` has already read, so that labelling them does not read the input again."""

    layout: Layout
    values: Array
    numbers: Array

    def read(self, box: Box) -> Rows:
        wanted = box.row_numbers(self.layout.grid)
        at = np.minimum(np.searchsorted(self.numbers, wanted), len(self.numbers) - 1)
        values = self.values[at]
        values[self.numbers[at] != wanted] = np.nan
        return Rows(values)


@dataclass(frozen=True, eq=False)
class Fitting:
    scan: Scan
    plan: Plan
    core: Core
    n_clusters: tuple[int, int]
    hints: Hints
    n_rows: int  # that the model will label

    def run(self) -> tuple[Fitted, Retained | None]:
        preparation, pilot = Preparation(unit=self.core.wants_unit_rows), None
        if self.plan.needs_pilot:
            preparation, pilot = self.scan.once("pilot", self.piloted)
        if self.plan.streams:
            return self._streamed(preparation, pilot), None
        return self._sampled(preparation, pilot)

    def piloted(self) -> tuple[Preparation, Coreset]:
        rows = read_pilot(self.scan, self.plan.seed)
        preparation = self._preparation(rows.values, rows.weights)
        return preparation, Coreset.of_rows(narrowest(preparation(rows.values)), rows.weights)

    def _preparation(self, values: Array, weights: Array) -> Preparation:
        plan, unit = self.plan, self.core.wants_unit_rows
        return prepared_for(values, weights, standard=plan.standard, unit=unit, project=plan.project)

    def _streamed(self, preparation: Preparation, pilot: Coreset | None) -> Fitted:
        scan, plan, learner = self.scan, self.plan, self._learner(preparation)
        if plan.prototypes == "summary":
            strategy = coresets.single_pass if plan.strategy == "sp" else coresets.online
            return self._fitted(preparation, learner, *strategy(scan, plan, preparation, learner))
        assert pilot is not None
        few = pilot[:: -(-len(pilot) // plan.core_points)]
        first = scan.once("pilot model", lambda: learner.step(few, None))
        how = medoids.Batching(preparation, learner, plan.batch_size, first)
        published = medoids.single_pass if plan.strategy == "sp" else medoids.online
        return self._fitted(preparation, learner, *published(scan, plan, how))

    def _sampled(self, preparation: Preparation, pilot: Coreset | None) -> tuple[Fitted, Retained | None]:
        scan, plan, layout = self.scan, self.plan, self.scan.source.layout
        remoteness = None
        if plan.sampling == "importance" and pilot is not None:
            remoteness = Remoteness.from_pilot(pilot, preparation, plan.seed)
        # Rows are kept as they are, so that the whole sample can set the scaling, unless they are too wide.
        early = preparation if plan.project else Preparation()
        candidates = draw_candidates(scan, plan.sample_size, plan.seed, early, remoteness)
        rows, numbers = candidates.sample(plan.sample_size)
        if plan.sampling != "progressive":
            candidates = replace(candidates, values=np.empty(0))  # frees as much as the sample takes
        if self.core.takes_dissimilarities and len(rows) < layout.n_rows:
            raise InputError("A precomputed matrix must hold no missing value, and no row may weigh zero.")
        if not plan.project:
            preparation = self._preparation(rows.points, rows.weights)
        late, learner = Preparation() if plan.project else preparation, self._learner(preparation)

        reporter = learner
        if self.core.takes_dissimilarities:  # rows must keep the columns' order, so hinted ones cannot lead
            learner = replace(learner, hints=self.hints, pinned=None)

        def sample_of(rows: Coreset, numbers: Array) -> Coreset:
            if learner.pinned is not None:
                rows = rows[~np.isin(numbers, self.hints.rows)]
            return replace(rows, points=narrowest(late(rows.points)))

        sample = sample_of(rows, numbers)
        keeps = plan.strategy == "exact" and not (plan.project or layout.weighted)
        retained = Retained(layout, rows.points, numbers) if keeps else None
        del rows
        if plan.sampling == "progressive":
            model, sample = _progressive(
                scan, learner, sample, lambda size: sample_of(*candidates.sample(size))
            )
        elif plan.strategy == "approx":
            model = scan.once("sample model", lambda: learner.final(scan, sample))
        else:
            model = learner.final(scan, sample)
        if plan.strategy == "approx":
            assert isinstance(self.core, Refinable)
            model = approx.refine(scan, self.core, preparation, model, sample)
        return self._fitted(preparation, reporter, model, sample), retained

    def _learner(self, preparation: Preparation) -> Learner:
        learner = Learner(self.core, self.n_clusters, self.plan.seed, self.n_rows)
        if not self.core.chooses_n_clusters:
            learner = replace(learner, chooser=KFCM())
        if not self.hints.kinds:
            return learner
        pinned = self.scan.once("hinted rows", lambda: self._hinted_rows(preparation))
        return replace(learner, hints=self.hints.compacted(), pinned=pinned)

    def _hinted_rows(self, preparation: Preparation) -> Coreset:
        rows = self.scan.gather("reading hinted rows", self.hints.rows).weighty()
        if len(unusable := np.setdiff1d(self.hints.rows, rows.numbers)):
            raise InputError(
                f"A hint names row {unusable[0]}, which has a missing value or no weight. Remove that hint."
            )
        return Coreset.of_rows(narrowest(preparation(rows.values)), rows.weights)

    def _fitted(self, preparation: Preparation, learner: Learner, model: Model, summary: Coreset) -> Fitted:
        layout = self.scan.source.layout
        described = layout.n_features, layout.feature_names
        return Fitted(preparation, model, summary, self.plan, *described, learner.hints, learner.pinned)


def _progressive(
    scan: Scan, learner: Learner, whole: Coreset, nested: Callable[[int], Coreset]
) -> tuple[Model, Coreset]:
    """Double the sample until its partition agrees with the one before on the whole sample's points."""
    size, model = max(_SMALLEST_STAGE, 10 * learner.working_clusters), None
    labels: Array | None = None
    probe = whole[:: 1 + len(whole) // 8192]
    while size < len(whole):
        sample = nested(size)
        if (model := learner.step(sample, None, size)) is not None:
            before, labels = labels, model.memberships(probe.points).argmax(axis=1)
            if before is not None and (kept := agreement(before, labels, probe.weights)) >= _SETTLED:
                reason = (
                    f"progressive sampling: {kept:.1%} of the points kept their cluster from half that size"
                )
                return learner.final(scan, sample, model).noting(
                    Notes((Choice("sample_size", size, reason),))
                ), sample
        size *= 2
    choice = Choice("sample_size", len(whole), "progressive sampling reached its limit before it settled")
    return learner.final(scan, whole, model).noting(Notes((choice,))), whole
