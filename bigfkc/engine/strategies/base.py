"""The interface of a strategy, what it is given, and the steps that all strategies share."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from bigfkc.encodings.table import Encoding
from bigfkc.engine.batches import add_batch_offsets
from bigfkc.engine.counts import Proportions, choose_min_depth
from bigfkc.engine.drift.reference import predict_labels, thin_by_cluster
from bigfkc.engine.fitted import Fitted
from bigfkc.engine.learner import Learner
from bigfkc.engine.outliers import OutlierScale
from bigfkc.engine.plan import Plan
from bigfkc.engine.preparation import (
    N_COUNT_COMPONENTS,
    Correct,
    Embed,
    Encode,
    Preparation,
    Project,
    Scale,
    UnitLength,
    split_into_tiles,
    to_dense,
)
from bigfkc.engine.reading import UsableRows, stack_rows
from bigfkc.engine.restating import find_restating_warnings
from bigfkc.engine.sampling import read_pilot
from bigfkc.engine.scan import Scan, make_keyed_rng
from bigfkc.engine.strategies.coresets import condense_within_clusters
from bigfkc.errors import InputError
from bigfkc.model import Model
from bigfkc.notes import Notes
from bigfkc.numerics.centring import as_narrowest_float
from bigfkc.numerics.coreset import Coreset
from bigfkc.options import Options
from bigfkc.protocol import Core, Hints
from bigfkc.runtime.memory import MemoryEstimate
from bigfkc.storage.blocks import Blocks
from bigfkc.storage.source import Layout, Source

MAX_STORED_VALUES = 2**22  # A larger sample is thinned, or it would be most of a stored model.
_MAX_BROKEN_HINTS = 0.05  # A fit that breaks a larger share of the hints gets a warning.


@dataclass(frozen=True)
class DefaultSizes:
    """The default numbers of points for one core and one input."""

    sample: int
    coreset: int
    n_rows: int


@dataclass(frozen=True)
class MemoryInputs:
    """The inputs of a strategy's memory estimate. The numbers are bytes."""

    layout: Layout
    blocks: Blocks
    learner: Learner
    point: int  # one point
    problem: int  # the most points that the core sees at once
    fit: int  # the core's final fit on those points
    step: int  # an intermediate fit
    task: int  # reading and labelling a block


@dataclass(frozen=True, eq=False)
class Fitting:
    """One fit in progress, with the steps that every strategy takes."""

    scan: Scan
    plan: Plan
    learner: Learner  # without the hinted rows, which `make_hinted_learner` adds
    hints: Hints

    @property
    def needs_unit_rows(self) -> bool:
        return self.plan.cosine or self.learner.core.wants_unit_rows

    def fit_preparation(self, rows: UsableRows) -> Preparation:
        """Fit the plan's preparation to rows that stand for the data."""
        return _fit_steps(self.plan, self.scan.source.layout, rows, unit_length=self.needs_unit_rows)

    def prepare_pilot(self) -> tuple[Preparation, Coreset]:
        """Read the pilot, and return a preparation that is fitted to it and the pilot's points."""

        def read() -> tuple[Preparation, Coreset]:
            rows = read_pilot(self.scan, self.plan.seed)
            preparation = add_batch_offsets(self.scan, self.fit_preparation(rows), None, self.plan.seed)
            return preparation, Coreset.from_rows(
                as_narrowest_float(preparation.transform_rows(rows)), rows.weights
            )

        return self.scan.once("pilot", read)

    def make_hinted_learner(self, preparation: Preparation) -> Learner:
        """Return a learner that adds the hinted rows to every problem.

        An unusable row with a known label is left out, unless that leaves no hints. One in a pair is refused.
        """
        hints = self.hints
        if not hints.kinds:
            return self.learner

        def read() -> tuple[Hints, Coreset]:
            rows = self.scan.gather("reading hinted rows", hints.rows).drop_zero_weights()
            is_usable = np.isin(hints.known_labels[:, 0], rows.numbers)
            usable = replace(hints, known_labels=hints.known_labels[is_usable])
            required = usable if usable.kinds else hints
            unusable = np.setdiff1d(required.rows, rows.numbers)
            if len(unusable):
                raise InputError(
                    f"A hint names row {unusable[0]}, which has a missing value or no weight, or is left "
                    "out. Give hints for other rows, or use --missing impute."
                )
            return usable.compacted(), Coreset.from_rows(
                as_narrowest_float(preparation.transform_rows(rows)), rows.weights
            )

        usable, pinned = self.scan.once("hinted rows", read)
        return self.learner.with_hints(hints, usable, pinned)

    def finish_fit(
        self, preparation: Preparation, learner: Learner, model: Model, points: Coreset, rows: Coreset | None
    ) -> Fitted:
        """Add the warnings and the outlier scale to a model, and return the fit that will be stored.

        The model was fitted on `points`. `rows` are single prepared rows, on which the outlier scores are
        calibrated. If the points are such rows, both arguments are the same object.
        """
        layout = self.scan.source.layout
        precomputed = learner.core.takes_dissimilarities
        if learner.pinned is not None:
            warnings = self._list_hint_warnings(model, learner.hints, learner.pinned)
            model = model.noting(Notes(warnings=tuple(warnings)))
        elif rows and not precomputed:
            model = model.noting(
                Notes(warnings=tuple(find_restating_warnings(model, rows, preparation, layout)))
            )

        stored_points = points
        max_stored = max(MAX_STORED_VALUES // points.points.shape[1], 4 * model.n_clusters)
        if rows is points and len(points) > max_stored and not precomputed:
            rng = make_keyed_rng(self.plan.seed, "kept rows")
            stored_points = thin_by_cluster(points, predict_labels(model, points.points), max_stored, rng)[0]
        outliers = (
            OutlierScale.fit(model, rows, self.plan.seed, dissimilarities=precomputed) if rows else None
        )
        return Fitted(
            preparation,
            learner.numbering.renumber_model(model),
            stored_points,
            self.plan,
            layout.n_features,
            layout.feature_names,
            learner.hints,
            learner.pinned,
            outliers=outliers,
            drawn_rows=None if rows is points else rows,
        )

    def _list_hint_warnings(self, model: Model, used: Hints, pinned: Coreset) -> Iterator[str]:
        n_known = len(self.hints.known_labels)
        n_unused = n_known - len(used.known_labels)
        if n_unused:
            yield (
                f"{n_unused:,} of {n_known:,} known rows have a missing value or no weight, "
                "and did not steer the fit."
            )
        broken_share = 1 - used.satisfied(predict_labels(model, pinned.points))
        if broken_share > _MAX_BROKEN_HINTS:
            remark = ""
            if len(used.known_labels):
                remark = " Known rows keep their classes here, but predict would label them otherwise."
            yield (
                f"The fitted clusters break {broken_share:.0%} of the hints.{remark} "
                "Check the hints, or use features that tell those rows apart."
            )


class Strategy(ABC):
    """A way to reduce the rows to points that a core can cluster in memory.

    A strategy holds no state. Its passes and its `scan.once` steps are its checkpoints, so their names
    must not change.
    """

    name: ClassVar[str]  # as --strategy and stored plans spell it
    prototypes: ClassVar[str] = "summary"  # tells two strategies of one name apart
    options: ClassVar[tuple[str, ...]] = ()  # which of the strategy-specific options it uses
    sees_all_rows: ClassVar[bool] = False  # whether the core gets every row at once
    representative: ClassVar[bool] = True  # whether the points that it carries show the data's spread
    iterates: ClassVar[bool] = False  # whether it adds a pass for each iteration
    refits: ClassVar[bool] = False  # whether, by default, it fits again on the rows that a label pass keeps

    @abstractmethod
    def sizes(self, options: Options, defaults: DefaultSizes) -> tuple[int, int, int]:
        """Return the number of points in the sample or coreset, in a batch, and in an update's coreset."""

    @abstractmethod
    def memory(self, plan: Plan, load: MemoryInputs) -> MemoryEstimate:
        """Estimate what the strategy itself holds. The engine adds the libraries, the pilot and the model."""

    @abstractmethod
    def fit(self, fitting: Fitting) -> tuple[Fitted, Source | None]:
        """Return the fit, and a source of the rows if all of them are still in memory."""

    def check_core(self, core: Core) -> None:  # noqa: B027
        """Raise an `InputError` if the strategy cannot work with this core."""

    def count_passes(self, plan: Plan) -> int:
        """Return the number of passes over the data, with the label pass, if there is no second fit."""
        return 2 + int(plan.batches) - int(plan.starts_from_runs)

    def needs_pilot(self, plan: Plan) -> bool:
        return plan.prepares_first

    def count_core_points(self, plan: Plan) -> int:
        """Return the most points that the core sees at once, not counting hinted rows."""
        return plan.sample_size

    def limit_clusters(self, plan: Plan) -> int:
        """Return the largest number of clusters that a range of k may reach."""
        return plan.sample_size

    def reduce_batches(
        self, scan: Scan, learner: Learner, batches: list[Coreset], size: int
    ) -> list[Coreset]:
        """Condense an update's batches of new points before they are joined. By default they are kept."""
        return batches

    def condense_earlier_rows(self, old: Fitted, rng: np.random.Generator) -> Coreset:
        """Return the points that stand for the earlier rows in an update."""
        return condense_within_clusters(old.summary, old.model, old.plan.summary_size, rng)


def leave_out_empty_rows(scan: Scan, plan: Plan) -> Scan:
    """Return a scan that skips the nearly empty rows of counts, as judged by a pilot."""
    if not plan.counts:
        return scan
    min_depth = scan.once("least depth", lambda: choose_min_depth(read_pilot(scan, plan.seed).values))
    return replace(scan, source=scan.source.with_layout(min_depth=min_depth))


def start_preparation(layout: Layout) -> Preparation:
    """Return a preparation with only those first steps that need no rows to be fitted."""
    return Preparation((Embed(layout.texts.column, layout.texts.model),) if layout.texts else ())


def _fit_steps(plan: Plan, layout: Layout, rows: UsableRows, *, unit_length: bool) -> Preparation:
    """Fit each step that the plan asks for to the output of the steps before it."""
    chain = start_preparation(layout)
    values = rows.values
    shares = rows.weights / rows.weights.sum()
    if plan.counts:
        normalise = Proportions.fit(values, shares, layout.min_depth)
        values = stack_rows([normalise(values[span]) for span in split_into_tiles(values)])
        project = Project.fit(values, shares, Scale.fit_standard(values, shares), N_COUNT_COMPONENTS)
        chain = chain.with_step(normalise).with_step(project.drop_noise_components(values, shares))
    elif plan.encoded_scale:
        encoding = Encoding.fit(layout, to_dense(values), rows.weights, rows.numbers, plan.encoded_scale)
        chain = chain.with_step(Encode(encoding))

    standardise = plan.standard and not plan.encoded_scale  # An encoding scales its numbers itself.
    if plan.project and not plan.counts:
        if chain.steps:
            values = chain(values)
        if standardise:
            scale = Scale.fit_standard(values, shares)
        elif unit_length:  # A direction is measured from the origin, so centring would change it.
            scale = Scale.make_identity(values.shape[1])
        else:
            scale = Scale.fit_centring(values, shares)
        chain = chain.with_step(Project.fit(values, shares, scale))
    elif standardise and not plan.counts:
        chain = chain.with_step(Scale.fit_standard(values, shares))

    if layout.batches:
        if unit_length:
            chain = chain.with_step(UnitLength())
        # The offsets are added later, because they are estimated from a sample of their own.
        chain = chain.with_step(Correct(layout.batches.column))
    return chain.with_step(UnitLength()) if unit_length else chain
