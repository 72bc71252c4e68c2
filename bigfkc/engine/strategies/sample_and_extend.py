"""`rse`: cluster one sample, and extend its model to every row.

MERGED engine.strategies.exact: `exact`: the sample is every row.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from bigfkc.engine.fitted import Fitted
from bigfkc.engine.learner import Learner, OnDriver
from bigfkc.engine.plan import Plan
from bigfkc.engine.preparation import Preparation
from bigfkc.engine.reading import Usable
from bigfkc.engine.sampling import Draw, Remoteness, are_alike, draw_candidates, read_first_runs
from bigfkc.engine.scan import WAVE_BYTES, Scan
from bigfkc.engine.strategies.base import Fitting, Load, Sizes, Strategy
from bigfkc.errors import InputError
from bigfkc.metrics.comparisons import measure_agreement
from bigfkc.model import Model
from bigfkc.notes import Choice, Notes
from bigfkc.numerics.centring import narrowest
from bigfkc.numerics.coreset import Coreset
from bigfkc.options import Options
from bigfkc.runtime.memory import MemoryEstimate
from bigfkc.storage.blocks import Box
from bigfkc.storage.source import Layout, Rows, Source
from bigfkc.values import Array

_SMALLEST_STAGE, _SETTLED = 500, 0.98
_COMPARED_ROWS = 16_000
_Sample = tuple[Coreset, Array]  # rows in their order, and their numbers


class SampleAndExtend(Strategy):
    name: ClassVar[str] = "rse"
    options: ClassVar[tuple[str, ...]] = ("sample_size", "sampling")
    refits = True

    def sizes(self, options: Options, defaults: Sizes) -> tuple[int, int, int]:
        sample = options.sample_size or defaults.sample
        return sample, defaults.coreset, min(defaults.coreset, sample)

    def needs_pilot(self, plan: Plan) -> bool:
        return plan.prepares_first or plan.sampling == "importance"

    def memory(self, plan: Plan, load: Load) -> MemoryEstimate:
        """A pass holds the candidates, a wave's and their union. By the fit, the last two are free."""
        sample, kept_twice = load.problem, self.keeps_rows_twice(plan, load)
        wave = min(sample, WAVE_BYTES)
        return MemoryEstimate(
            libraries=0,
            held=sample * (2 + kept_twice) + wave,
            fit=max(load.fit - sample * (not kept_twice) - wave, 0),
            task=load.task + 2 * min(sample, load.blocks.rows * load.point),
            remedy="lower --sample-size",
        )

    def keeps_rows_twice(self, plan: Plan, load: Load) -> bool:
        return (
            plan.sampling == "progressive"
            or plan.standard
            or plan.cosine
            or load.learner.core.wants_unit_rows
        )

    def fit(self, fitting: Fitting) -> tuple[Fitted, Source | None]:
        scan, plan = fitting.scan, fitting.plan
        preparation, pilot = fitting.pilot() if self.needs_pilot(plan) else (Preparation(), None)
        # Rows are kept as they are, so that the whole sample can set the scaling, unless they are too wide
        # or must be corrected for their batch.
        early = preparation if plan.prepares_first else Preparation()
        if plan.starts_from_runs and (runs := _first_runs(fitting, early)):
            return self.fit_sample(fitting, preparation, *runs), None
        draw = Draw(plan.sample_size, Draw.key_for(plan.seed, "sampling"), early)
        if pilot and plan.sampling == "importance":
            draw = replace(draw, favour=Remoteness.from_pilot(pilot, preparation, plan.seed))
        (rows, numbers), nested = _drawn(scan, draw, progressive=plan.sampling == "progressive")
        fitted = self.fit_sample(fitting, preparation, rows, numbers, nested)
        return replace(fitted, added_passes=int(plan.starts_from_runs)), self.retained(fitting, rows, numbers)

    def fit_sample(
        self,
        fitting: Fitting,
        preparation: Preparation,
        rows: Coreset,
        numbers: Array,
        nested: Callable[[int], _Sample] | None = None,
    ) -> Fitted:
        """`nested` gives the smaller samples inside this one, for progressive sampling.

        If the plan prepares rows first, these are points under `preparation`. Otherwise it is fitted anew.
        """
        scan, plan, whole_rows = fitting.scan, fitting.plan, fitting.learner.core.takes_dissimilarities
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

        sample = points_of(rows, numbers)
        set_aside = points_of(rows, numbers, pinned=True) if learner.pinned is not None else None
        model = None
        if nested:
            model, sample, choice = _progressive(scan, learner, sample, lambda size: points_of(*nested(size)))
        model = self.model(fitting, learner, preparation, sample, model)
        if nested:
            model = model.noting(Notes((choice,)))
        if set_aside:  # what is kept must stand for every row, and every row may be hinted
            sample = Coreset.joined([set_aside, sample])
        return fitting.fitted(preparation, hinted, model, sample, sample)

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


def _drawn(scan: Scan, draw: Draw, *, progressive: bool) -> tuple[_Sample, Callable[[int], _Sample] | None]:
    """The sample and, under progressive sampling, the way to the smaller ones inside it."""
    candidates = draw_candidates(scan, draw)
    return candidates.sample(draw.size), candidates.sample if progressive else None


def _first_runs(fitting: Fitting, early: Preparation) -> _Sample | None:
    """None unless the file seems to be shuffled, so that a few runs of rows stand for it."""
    plan = fitting.plan
    if not (found := read_first_runs(fitting.scan, plan.sample_size, early, plan.seed)):
        return None
    rows, run_of = found
    step = 1 + len(rows) // _COMPARED_ROWS
    few = rows[::step]
    points = few.values if plan.prepares_first else fitting.preparation(few)(few.values)
    return (
        (Coreset.of_rows(rows.values, rows.weights), rows.numbers)
        if are_alike(points, run_of[::step])
        else None
    )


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
            if before is not None and (kept := measure_agreement(before, labels, probe.weights)) >= _SETTLED:
                reason = (
                    f"progressive sampling: {kept:.1%} of the points kept their cluster from half that size"
                )
                return model, sample, Choice("sample_size", size, reason)
        size *= 2
    reason = "progressive sampling reached its limit before it settled"
    return model, whole, Choice("sample_size", len(whole), reason)


class Exact(SampleAndExtend):
    name = "exact"
    options = ()
    sees_all_rows = True

    def sizes(self, options: Options, defaults: Sizes) -> tuple[int, int, int]:
        return defaults.n_rows, *super().sizes(options, defaults)[1:]

    def passes(self, plan: Plan) -> int:
        return 1 + plan.prepares_first + plan.batches

    def memory(self, plan: Plan, load: Load) -> MemoryEstimate:
        return replace(super().memory(plan, load), remedy="use --strategy rse")

    def retained(self, fitting: Fitting, rows: Coreset, numbers: Array) -> Source | None:
        layout = fitting.scan.source.layout
        return (
            None if fitting.plan.prepares_first or layout.weighted else Retained(layout, rows.points, numbers)
        )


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
        return Rows(values, inside=self.numbers[at] == wanted)
