"""What a strategy is, and what it is given.

MERGED engine.preparing: Which steps a plan asks for, each fitted to the outcome of those before it.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from bigfkc.encodings.table import Encoding
from bigfkc.engine.batches import with_offsets
from bigfkc.engine.drift.reference import labels_of, thinned_by_cluster
from bigfkc.engine.fitted import Fitted
from bigfkc.engine.learner import Learner
from bigfkc.engine.outliers import OutlierScale
from bigfkc.engine.plan import Plan
from bigfkc.engine.preparation import (
    COUNT_COMPONENTS,
    Correct,
    Embed,
    Encode,
    Normalise,
    Preparation,
    Project,
    Scale,
    UnitLength,
    dense,
    spans,
)
from bigfkc.engine.reading import Usable, stacked
from bigfkc.engine.restating import restating_doubts
from bigfkc.engine.sampling import read_pilot
from bigfkc.engine.scan import Scan, keyed_rng
from bigfkc.engine.strategies.coresets import within_clusters
from bigfkc.errors import InputError
from bigfkc.model import Model
from bigfkc.notes import Notes
from bigfkc.numerics.centring import narrowest
from bigfkc.numerics.coreset import Coreset
from bigfkc.options import Options
from bigfkc.protocol import Core, Hints
from bigfkc.runtime.memory import MemoryEstimate
from bigfkc.storage.blocks import Blocks
from bigfkc.storage.source import Layout, Source

_MANY_BROKEN = 0.05  # of the hints
KEPT_VALUES = 2**22  # of a sample, which would otherwise be most of a stored model


@dataclass(frozen=True)
class Sizes:
    """The defaults for this core and this input."""

    sample: int
    coreset: int
    n_rows: int


@dataclass(frozen=True)
class Load:
    """What a strategy reckons its memory from."""

    layout: Layout
    blocks: Blocks
    learner: Learner
    point: int  # bytes of one point
    problem: int  # of the most points that the core sees at once
    fit: int  # of the core's final fit on those
    step: int  # of a fit on the way
    task: int  # of reading and labelling a block


@dataclass(frozen=True, eq=False)
class Fitting:
    """One fit in progress, with the steps that every strategy takes."""

    scan: Scan
    plan: Plan
    learner: Learner  # still without the hinted rows
    hints: Hints

    @property
    def unit(self) -> bool:
        return self.plan.cosine or self.learner.core.wants_unit_rows

    def preparation(self, rows: Usable) -> Preparation:
        return fitted_preparation(self.plan, self.scan.source.layout, rows, unit=self.unit)

    def pilot(self) -> tuple[Preparation, Coreset]:
        """A preparation that is fitted to the pilot, and the pilot's points."""

        def read() -> tuple[Preparation, Coreset]:
            rows = read_pilot(self.scan, self.plan.seed)
            preparation = with_offsets(self.scan, self.preparation(rows), None, self.plan.seed)
            return preparation, Coreset.of_rows(narrowest(preparation.of(rows)), rows.weights)

        return self.scan.once("pilot", read)

    def hinted_learner(self, preparation: Preparation) -> Learner:
        """A known row that cannot be learned from is left out. One of a pair is refused."""
        hints = self.hints

        def read() -> tuple[Hints, Coreset]:
            rows = self.scan.gather("reading hinted rows", hints.rows).weighty()
            usable = replace(
                hints, known_labels=hints.known_labels[np.isin(hints.known_labels[:, 0], rows.numbers)]
            )
            if len(unusable := np.setdiff1d((usable if usable.kinds else hints).rows, rows.numbers)):
                raise InputError(
                    f"A hint names row {unusable[0]}, which has a missing value or no weight, or is left "
                    "out. Give hints for other rows, or use --missing impute."
                )
            return usable.compacted(), Coreset.of_rows(narrowest(preparation.of(rows)), rows.weights)

        if not hints.kinds:
            return self.learner
        usable, pinned = self.scan.once("hinted rows", read)
        return replace(self.learner, hints=usable, pinned=pinned)

    def fitted(
        self, preparation: Preparation, learner: Learner, model: Model, points: Coreset, rows: Coreset | None
    ) -> Fitted:
        """The model was fitted on `points`. `rows` are raw ones, perhaps the same, for the outlier scores."""
        layout, whole_rows = self.scan.source.layout, learner.core.takes_dissimilarities
        if learner.pinned is not None:
            doubts = self._doubts_of_hints(model, learner.hints, learner.pinned)
            model = model.noting(Notes(warnings=tuple(doubts)))
        elif rows and not whole_rows:
            model = model.noting(Notes(warnings=tuple(restating_doubts(model, rows, preparation, layout))))
        kept, size = points, max(KEPT_VALUES // points.points.shape[1], 4 * model.n_clusters)
        if rows is points and len(points) > size and not whole_rows:
            rng = keyed_rng(self.plan.seed, "kept rows")
            kept = thinned_by_cluster(points, labels_of(model, points.points), size, rng)[0]
        outliers = OutlierScale.of(model, rows, self.plan.seed, dissimilarities=whole_rows) if rows else None
        return Fitted(
            preparation,
            model,
            kept,
            self.plan,
            layout.n_features,
            layout.feature_names,
            learner.hints,
            learner.pinned,
            outliers=outliers,
            drawn_rows=None if rows is points else rows,
        )

    def _doubts_of_hints(self, model: Model, used: Hints, pinned: Coreset) -> Iterator[str]:
        if lost := len(self.hints.known_labels) - len(used.known_labels):
            yield (
                f"{lost:,} of {len(self.hints.known_labels):,} known rows have a missing value or no weight, "
                "and did not steer the fit."
            )
        if (broken := 1 - used.satisfied(labels_of(model, pinned.points))) > _MANY_BROKEN:
            kept = " Known rows keep their classes here, but predict would label them otherwise."
            yield (
                f"The fitted clusters break {broken:.0%} of the hints.{kept * bool(len(used.known_labels))} "
                "Check the hints, or use features that tell those rows apart."
            )


class Strategy(ABC):
    """It holds no state. Its passes and its `scan.once` steps are its checkpoints, under names that stay."""

    name: ClassVar[str]  # as --strategy and stored plans spell it
    prototypes: ClassVar[str] = "summary"  # tells two strategies of one name apart
    options: ClassVar[tuple[str, ...]] = ()  # those that only some strategies obey
    sees_all_rows: ClassVar[bool] = False  # whether the core gets every row at once
    representative: ClassVar[bool] = True  # whether the points that it carries show the data's spread
    iterates: ClassVar[bool] = False  # whether it adds a pass for each iteration
    refits: ClassVar[bool] = False  # whether, by default, it fits again on the rows that a label pass keeps

    @abstractmethod
    def sizes(self, options: Options, defaults: Sizes) -> tuple[int, int, int]:
        """Points in the sample or coreset, in a batch, and in the coreset that updates keep."""

    @abstractmethod
    def memory(self, plan: Plan, load: Load) -> MemoryEstimate:
        """What it holds itself. The engine adds the libraries, the pilot and the model."""

    @abstractmethod
    def fit(self, fitting: Fitting) -> tuple[Fitted, Source | None]:
        """The model, and the rows themselves if all of them are still in memory."""

    def check(self, core: Core) -> None:  # noqa: B027
        """Refuse a core that it cannot work with."""

    def passes(self, plan: Plan) -> int:
        """Whole reads of the data, the label pass included, if the first fit stands."""
        return 2 + plan.batches - plan.starts_from_runs

    def needs_pilot(self, plan: Plan) -> bool:
        return plan.prepares_first

    def core_points(self, plan: Plan) -> int:
        """The most points that the core sees at once, hinted rows left out."""
        return plan.sample_size

    def most_clusters(self, plan: Plan) -> int:
        """That a range may reach."""
        return plan.sample_size

    # For an update

    def reduced(self, scan: Scan, learner: Learner, batches: list[Coreset], size: int) -> list[Coreset]:
        """What it makes of batches of new points before it joins them."""
        return batches

    def carried(self, old: Fitted, rng: np.random.Generator) -> Coreset:
        """The points that stand for the earlier rows."""
        return within_clusters(old.summary, old.model, old.plan.summary_size, rng)


def unfitted_preparation(layout: Layout) -> Preparation:
    """The steps that need no rows."""
    return Preparation((Embed(layout.texts.column, layout.texts.model),) if layout.texts else ())


def fitted_preparation(plan: Plan, layout: Layout, rows: Usable, *, unit: bool) -> Preparation:
    """`rows` stand for the data."""
    chain, values, shares = unfitted_preparation(layout), rows.values, rows.weights / rows.weights.sum()
    if plan.counts:
        chain = chain.then(normalise := Normalise.fitted(values, shares))
        values = stacked([normalise(values[span]) for span in spans(values)])
        project = Project.fitted(values, shares, Scale.standard(values, shares), COUNT_COMPONENTS)
        chain = chain.then(project.above_noise(values, shares))
    elif plan.encoded_scale:
        encoding = Encoding.fitted(layout, dense(values), rows.weights, rows.numbers, plan.encoded_scale)
        chain = chain.then(Encode(encoding))
    standard = plan.standard and not plan.encoded_scale  # an encoding scales its own numbers
    if plan.project and not plan.counts:
        values = chain(values) if chain.steps else values
        if standard:
            scale = Scale.standard(values, shares)
        else:  # a direction is measured from the origin, so centring would change it
            scale = Scale.unchanged(values.shape[1]) if unit else Scale.centring(values, shares)
        chain = chain.then(Project.fitted(values, shares, scale))
    elif standard and not plan.counts:
        chain = chain.then(Scale.standard(values, shares))
    if layout.batches:  # it has no offsets yet: they take a sample of their own
        chain = (chain.then(UnitLength()) if unit else chain).then(Correct(layout.batches.column))
    return chain.then(UnitLength()) if unit else chain
