"""`rse` clusters one random sample, and the label pass extends its model to every row.

`exact` is the special case in which the sample is every row.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from bigfkc.engine.fitted import Fitted
from bigfkc.engine.learner import DriverStages, Learner
from bigfkc.engine.plan import Plan
from bigfkc.engine.preparation import Preparation
from bigfkc.engine.reading import UsableRows
from bigfkc.engine.sampling import Draw, Remoteness, are_runs_alike, draw_candidates, read_first_runs
from bigfkc.engine.scan import WAVE_BYTES, Scan
from bigfkc.engine.strategies.base import DefaultSizes, Fitting, MemoryInputs, Strategy
from bigfkc.errors import InputError
from bigfkc.metrics.comparisons import measure_agreement
from bigfkc.model import Model
from bigfkc.notes import Choice, Notes
from bigfkc.numerics.centring import as_narrowest_float
from bigfkc.numerics.coreset import Coreset
from bigfkc.options import Options
from bigfkc.runtime.memory import MemoryEstimate, total_bytes
from bigfkc.storage.blocks import Box
from bigfkc.storage.source import Layout, Rows, Source
from bigfkc.values import Array

_FIRST_PROGRESSIVE_SIZE = 500
_MIN_AGREEMENT = 0.98  # Progressive sampling stops once this share of the points keep their cluster.
_MAX_PROBE_POINTS = 8192  # The agreement is measured on this many points.
_MAX_SHUFFLE_TEST_ROWS = 16_000

_Sample = tuple[Coreset, Array]  # The rows in file order, and their row numbers.
_Subsampler = Callable[[int], _Sample]  # It returns the sample of a given size inside a larger one.


class SampleAndExtend(Strategy):
    """Draw a weighted sample in one pass, and fit the core on it."""

    name: ClassVar[str] = "rse"
    options: ClassVar[tuple[str, ...]] = ("sample_size", "sampling")
    refits = True

    def fit(self, fitting: Fitting) -> tuple[Fitted, Source | None]:
        scan, plan = fitting.scan, fitting.plan
        preparation, pilot = fitting.prepare_pilot() if self.needs_pilot(plan) else (Preparation(), None)
        # Rows are sampled as they are, so that the whole sample can set the scaling. They are prepared
        # first only if they are too wide, or must be corrected for their batch.
        before_sampling = preparation if plan.prepares_first else Preparation()
        if plan.starts_from_runs:
            runs = _sample_runs(fitting, before_sampling)
            if runs is not None:
                return self.fit_sample(fitting, preparation, *runs), None

        draw = Draw(plan.sample_size, Draw.make_key(plan.seed, "sampling"), before_sampling)
        if pilot and plan.sampling == "importance":
            draw = replace(draw, favour=Remoteness.from_pilot(pilot, preparation, plan.seed))
        (rows, numbers), subsample = _draw_sample(scan, draw, progressive=plan.sampling == "progressive")
        fitted = self.fit_sample(fitting, preparation, rows, numbers, subsample)
        # A plan that starts from runs did not count the sampling pass.
        fitted = replace(fitted, added_passes=int(plan.starts_from_runs))
        return fitted, self._retain_rows(fitting, rows, numbers)

    def fit_sample(
        self,
        fitting: Fitting,
        preparation: Preparation,
        rows: Coreset,
        numbers: Array,
        subsample: _Subsampler | None = None,
    ) -> Fitted:
        """Prepare the sampled rows, fit the core on them, and return the fit.

        If the plan prepares rows first, `rows` are already points under `preparation`. Otherwise a new
        preparation is fitted to them. With `subsample`, the sampling is progressive.
        """
        scan, plan = fitting.scan, fitting.plan
        precomputed = fitting.learner.core.takes_dissimilarities
        if precomputed and len(rows) < scan.source.layout.n_rows:
            raise InputError("A precomputed matrix must hold no missing value, and no row may weigh zero.")
        if plan.prepares_first:
            after_sampling = Preparation()
        else:
            preparation = fitting.fit_preparation(UsableRows(rows.points, rows.weights, numbers))
            after_sampling = preparation
        hinted_learner = fitting.make_hinted_learner(preparation)
        learner = hinted_learner
        if precomputed:
            # The rows of a square matrix must keep the columns' order, so hinted rows cannot come first.
            learner = replace(learner, hints=learner.numbering.renumber_hints(fitting.hints), pinned=None)

        def prepare(rows: Coreset, numbers: Array, *, hinted: bool = False) -> Coreset:
            """Prepare the hinted rows, or else the others: the learner adds hinted rows to every problem."""
            if learner.pinned is not None:
                rows = rows[np.isin(numbers, fitting.hints.rows) == hinted]
            return replace(rows, points=as_narrowest_float(after_sampling(rows.points)))

        sample = prepare(rows, numbers)
        hinted_points = prepare(rows, numbers, hinted=True) if learner.pinned is not None else None
        model = None
        if subsample:
            model, sample, choice = _grow_sample(scan, learner, sample, lambda n: prepare(*subsample(n)))
        model = self.fit_model(fitting, learner, preparation, sample, model)
        if subsample:
            model = model.noting(Notes((choice,)))
        if hinted_points:  # The stored points must stand for every row, and every row may be hinted.
            sample = Coreset.concatenate([hinted_points, sample])
        return fitting.finish_fit(preparation, hinted_learner, model, sample, sample)

    def fit_model(
        self,
        fitting: Fitting,
        learner: Learner,
        preparation: Preparation,
        sample: Coreset,
        start: Model | None,
    ) -> Model:
        """Fit the final model on the prepared sample. `approx` overrides this to refine it on every row."""
        return learner.fit_final(fitting.scan, sample, start)

    def sizes(self, options: Options, defaults: DefaultSizes) -> tuple[int, int, int]:
        sample_size = options.sample_size or defaults.sample
        return sample_size, defaults.coreset, min(defaults.coreset, sample_size)

    def needs_pilot(self, plan: Plan) -> bool:
        return plan.prepares_first or plan.sampling == "importance"

    def memory(self, plan: Plan, load: MemoryInputs) -> MemoryEstimate:
        sample = load.problem
        wave = min(sample, WAVE_BYTES)
        rescales_rows = plan.standard or plan.cosine or load.learner.core.wants_unit_rows
        second_copy = sample if rescales_rows or plan.sampling == "progressive" else 0
        # The wave and the union are free again by the time of the fit, which can use their room.
        reusable = wave if second_copy else wave + sample
        return MemoryEstimate(
            libraries=0,
            held=total_bytes(candidates=sample, wave=wave, their_union=sample, second_copy=second_copy),
            fit=max(load.fit - reusable, 0),
            task=load.task + 2 * min(sample, load.blocks.rows * load.point),
            remedy="lower --sample-size",
        )

    def _retain_rows(self, fitting: Fitting, rows: Coreset, numbers: Array) -> Source | None:
        """Return a source that the label pass can read in place of the input, if there is one."""
        return None


class Exact(SampleAndExtend):
    """Fit the core on every row."""

    name = "exact"
    options = ()
    sees_all_rows = True

    def fit(self, fitting: Fitting) -> tuple[Fitted, Source | None]:
        fitted, retained = super().fit(fitting)
        # The sample's weights are rescaled, so weighted rows are read again for their labels.
        reads_again = retained is None and not fitting.plan.prepares_first
        return replace(fitted, added_passes=int(reads_again)), retained

    def sizes(self, options: Options, defaults: DefaultSizes) -> tuple[int, int, int]:
        _, batch_size, coreset_size = super().sizes(options, defaults)
        return defaults.n_rows, batch_size, coreset_size

    def count_passes(self, plan: Plan) -> int:
        return 1 + int(plan.prepares_first) + int(plan.batches)

    def memory(self, plan: Plan, load: MemoryInputs) -> MemoryEstimate:
        return replace(super().memory(plan, load), remedy="use --strategy rse")

    def _retain_rows(self, fitting: Fitting, rows: Coreset, numbers: Array) -> Source | None:
        layout = fitting.scan.source.layout
        if fitting.plan.prepares_first or layout.weighted:
            return None
        return _RetainedRows(layout, rows.points, numbers)


@dataclass(frozen=True, eq=False)
class _RetainedRows(Source):
    """The rows that `exact` has already read, so that labelling them does not read the input again."""

    layout: Layout
    values: Array
    numbers: Array

    def read(self, box: Box) -> Rows:
        wanted = box.row_numbers(self.layout.grid)
        positions = np.minimum(np.searchsorted(self.numbers, wanted), len(self.numbers) - 1)
        return Rows(self.values[positions], inside=self.numbers[positions] == wanted)


def _draw_sample(scan: Scan, draw: Draw, *, progressive: bool) -> tuple[_Sample, _Subsampler | None]:
    """Run the sampling pass. Only progressive sampling keeps the candidates, for its smaller samples."""
    candidates = draw_candidates(scan, draw)
    subsample = candidates.take_sample if progressive else None
    return candidates.take_sample(draw.size), subsample


def _sample_runs(fitting: Fitting, before_sampling: Preparation) -> _Sample | None:
    """Return a few runs of consecutive rows, which cost no pass, or None unless the file seems shuffled."""
    plan = fitting.plan
    runs = read_first_runs(fitting.scan, plan.sample_size, before_sampling, plan.seed)
    if runs is None:
        return None
    rows, run_numbers = runs
    step = 1 + len(rows) // _MAX_SHUFFLE_TEST_ROWS
    tested = rows[::step]
    points = tested.values
    if not plan.prepares_first:
        preparation = fitting.fit_preparation(tested)
        points = preparation(points)
    if not are_runs_alike(points, run_numbers[::step]):
        return None
    return Coreset.from_rows(rows.values, rows.weights), rows.numbers


def _grow_sample(
    scan: Scan, learner: Learner, full_sample: Coreset, subsample: Callable[[int], Coreset]
) -> tuple[Model | None, Coreset, Choice]:
    """Double the sample until two successive models agree on the points of the full sample.

    Return the last model, the sample that the final fit should use, and the reason for its size.
    """
    size = max(_FIRST_PROGRESSIVE_SIZE, 10 * learner.working_clusters)
    probe = full_sample[:: 1 + len(full_sample) // _MAX_PROBE_POINTS]
    model = None
    previous_labels: Array | None = None
    while size < len(full_sample):
        sample = subsample(size)
        model = learner.fit_interim(sample, None, size, stages=DriverStages(scan))
        if model is not None:
            labels = model.memberships(probe.points).argmax(axis=1)
            if previous_labels is not None:
                agreement = measure_agreement(previous_labels, labels, probe.weights)
                if agreement >= _MIN_AGREEMENT:
                    reason = f"{agreement:.1%} of the points kept their cluster from half that size"
                    return model, sample, Choice("sample_size", size, f"progressive sampling: {reason}")
            previous_labels = labels
        size *= 2
    reason = "progressive sampling reached its limit before it settled"
    return model, full_sample, Choice("sample_size", len(full_sample), reason)
