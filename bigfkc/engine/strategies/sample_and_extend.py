"""`rse`: cluster one sample, and extend its model to every row."""

from collections.abc import Callable
from dataclasses import replace
from typing import ClassVar

import numpy as np

from bigfkc.engine.fitted import Fitted
from bigfkc.engine.learner import Learner
from bigfkc.engine.plan import Plan
from bigfkc.engine.preparation.chain import Preparation
from bigfkc.engine.rare_rows import REMOTE_SHARE, sample_with_rare_rows
from bigfkc.engine.reading import Usable
from bigfkc.engine.sampling import Draw, Remoteness, draw_candidates
from bigfkc.engine.scan import WAVE_BYTES, WAVE_TASKS, Scan
from bigfkc.engine.stages import OnDriver
from bigfkc.engine.strategies.base import Fitting, Load, Sizes, Strategy
from bigfkc.errors import InputError
from bigfkc.metrics.matching import agreement
from bigfkc.model import Model
from bigfkc.notes import Choice, Notes
from bigfkc.numerics.centring import narrowest
from bigfkc.numerics.coreset import Coreset
from bigfkc.options import Options
from bigfkc.runtime.memory import MemoryEstimate
from bigfkc.storage.source import Source
from bigfkc.values import Array

_SMALLEST_STAGE, _SETTLED = 500, 0.98
_Sample = tuple[Coreset, Array]  # rows in their order, and their numbers


class SampleAndExtend(Strategy):
    name: ClassVar[str] = "rse"
    options: ClassVar[tuple[str, ...]] = ("sample_size", "sampling")

    def sizes(self, options: Options, defaults: Sizes) -> tuple[int, int, int]:
        sample = options.sample_size or defaults.sample
        return sample, defaults.coreset, min(defaults.coreset, sample)

    def needs_pilot(self, plan: Plan) -> bool:
        return plan.prepares_first or plan.sampling in ("importance", "rare")

    def memory(self, plan: Plan, load: Load) -> MemoryEstimate:
        """A pass holds the candidates, a wave's and their union. By the fit, the last two are free."""
        sample, kept_twice = load.problem, self.keeps_rows_twice(plan, load)
        remote = int(sample * REMOTE_SHARE) * (plan.sampling == "rare")
        wave = min(sample, WAVE_BYTES) + min(WAVE_TASKS * remote, WAVE_BYTES)
        return MemoryEstimate(
            libraries=0,
            held=sample * (2 + kept_twice) + wave,
            fit=max(load.fit - sample * (not kept_twice) - wave, 0),
            task=load.task + 2 * min(sample, load.blocks.rows * load.point) + 2 * remote,
            remedy="lower --sample-size",
        )

    def keeps_rows_twice(self, plan: Plan, load: Load) -> bool:
        return plan.sampling == "progressive"

    def fit(self, fitting: Fitting) -> tuple[Fitted, Source | None]:
        scan, plan, whole_rows = fitting.scan, fitting.plan, fitting.learner.core.takes_dissimilarities
        preparation, pilot = fitting.pilot() if self.needs_pilot(plan) else (Preparation(), None)
        (rows, numbers), nested = _drawn(scan, plan, preparation, pilot)
        if whole_rows and len(rows) < scan.source.layout.n_rows:
            raise InputError("A precomputed matrix must hold no missing value, and no row may weigh zero.")
        if not plan.prepares_first:
            preparation = fitting.preparation(Usable(rows.points, rows.weights, numbers))
        late = Preparation() if plan.prepares_first else preparation
        hinted = fitting.hinted_learner(preparation)
        # The rows of a square matrix must keep the columns' order, so hinted ones cannot lead.
        learner = replace(hinted, hints=fitting.hints, pinned=None) if whole_rows else hinted

        def points_of(rows: Coreset, numbers: Array, *, pinned: bool = False) -> Coreset:
            """Those that are not hinted rows, which join every problem anyway; or those that are."""
            if learner.pinned is not None:
                rows = rows[np.isin(numbers, fitting.hints.rows) == pinned]
            return replace(rows, points=narrowest(late(rows.points)))

        sample, retained = points_of(rows, numbers), self.retained(fitting, rows, numbers)
        set_aside = points_of(rows, numbers, pinned=True) if learner.pinned is not None else None
        del rows
        model = None
        if nested:
            model, sample, choice = _progressive(scan, learner, sample, lambda size: points_of(*nested(size)))
        model = self.model(fitting, learner, preparation, sample, model)
        if nested:
            model = model.noting(Notes((choice,)))
        if set_aside:  # what is kept must stand for every row, and every row may be hinted
            sample = Coreset.joined([set_aside, sample])
        return fitting.fitted(preparation, hinted, model, sample, sample), retained

    def model(
        self,
        fitting: Fitting,
        learner: Learner,
        preparation: Preparation,
        sample: Coreset,
        start: Model | None,
    ) -> Model:
        return learner.final(fitting.scan, sample, start)

    def retained(self, fitting: Fitting, rows: Coreset, numbers: Array) -> Source | None:
        return None


def _drawn(
    scan: Scan, plan: Plan, preparation: Preparation, pilot: Coreset | None
) -> tuple[_Sample, Callable[[int], _Sample] | None]:
    """The sample and, under progressive sampling, the way to the smaller ones inside it."""
    # Rows are kept as they are, so that the whole sample can set the scaling, unless they are too wide
    # or must be corrected for their batch.
    early, late = (preparation, Preparation()) if plan.prepares_first else (Preparation(), preparation)
    draw = Draw(plan.sample_size, Draw.key_for(plan.seed, "sampling"), early)
    if pilot and plan.sampling == "rare":
        return sample_with_rare_rows(scan, draw, pilot, preparation, late, plan.seed), None
    if pilot and plan.sampling == "importance":
        draw = replace(draw, favour=Remoteness.from_pilot(pilot, preparation, plan.seed))
    candidates = draw_candidates(scan, draw)[0]
    return candidates.sample(plan.sample_size), candidates.sample if plan.sampling == "progressive" else None


def _progressive(
    scan: Scan, learner: Learner, whole: Coreset, nested: Callable[[int], Coreset]
) -> tuple[Model | None, Coreset, Choice]:
    """Double the sample until its partition agrees with the one before on the whole sample's points."""
    size, model = max(_SMALLEST_STAGE, 10 * learner.working_clusters), None
    labels: Array | None = None
    probe = whole[:: 1 + len(whole) // 8192]
    while size < len(whole):
        sample = nested(size)
        if (model := learner.step(sample, None, size, stages=OnDriver(scan))) is not None:
            before, labels = labels, model.memberships(probe.points).argmax(axis=1)
            if before is not None and (kept := agreement(before, labels, probe.weights)) >= _SETTLED:
                reason = (
                    f"progressive sampling: {kept:.1%} of the points kept their cluster from half that size"
                )
                return model, sample, Choice("sample_size", size, reason)
        size *= 2
    reason = "progressive sampling reached its limit before it settled"
    return model, whole, Choice("sample_size", len(whole), reason)
