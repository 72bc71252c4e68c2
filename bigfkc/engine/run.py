"""A run: a source, how it gets its model, and what that may use. Building one starts and writes nothing."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, Self

from bigfkc.algorithms.catalogue import CORES, compact_core_for, core_for
from bigfkc.engine.batches import with_offsets
from bigfkc.engine.editing import Relabeller
from bigfkc.engine.fitted import Fitted
from bigfkc.engine.hints import Guidance, guidance_for, hints_given
from bigfkc.engine.inputs import selection_for
from bigfkc.engine.label import Labeller
from bigfkc.engine.learner import Learner
from bigfkc.engine.memory import editing_memory, fitting_memory, labelling_memory, with_comparing
from bigfkc.engine.plan import Plan, blocks_for, written_block_bytes
from bigfkc.engine.planner import plan_for
from bigfkc.engine.rounds import Rounds
from bigfkc.engine.scan import Scan
from bigfkc.engine.strategies.base import Fitting
from bigfkc.engine.strategies.catalogue import strategy_of
from bigfkc.engine.strategies.lloyd import Lloyd
from bigfkc.engine.update import Folding, update_plan, updated
from bigfkc.errors import InputError, listing
from bigfkc.metrics.statistics import Statistics
from bigfkc.model import Output
from bigfkc.options import LabelOptions, Options
from bigfkc.protocol import Core
from bigfkc.runtime.executor import log
from bigfkc.runtime.local import Threads
from bigfkc.runtime.memory import LIBRARY_BYTES, usable_cores
from bigfkc.runtime.schedulers import Resources
from bigfkc.storage.blocks import Blocks
from bigfkc.storage.results.reader import ResultReader
from bigfkc.storage.source import Source
from bigfkc.values import stored_bytes


@dataclass(frozen=True, eq=False)
class Labelling:
    """A label pass that is ready to start."""

    fitted: Fitted
    labeller: Labeller
    scan: Scan  # over the blocks of the outputs


@dataclass(frozen=True, eq=False)
class Run:
    source: Source
    options: LabelOptions
    plan: Plan
    most_clusters: int
    resources: Resources
    # The model, and the rows themselves if fitting has left all of them in memory.
    fit: Callable[[Scan], tuple[Fitted, Source | None]]
    learner: Learner | None = None
    guidance: Guidance = field(default_factory=Guidance)
    labeller: Callable[[Fitted, int | None, tuple[Output, ...]], Labeller] = Labeller.of

    @classmethod
    def clustering(cls, data: Any, source: Source, options: Options, core: Core) -> Self:
        """`data` is the input that `source` reads, which may hold known labels too."""
        n_rows, (fewest, most) = source.layout.n_inside, options.cluster_range
        core = compact_core_for(options) or core
        _require_hints_taken(options, core)
        plan = plan_for(options, source.layout, core)
        guidance = guidance_for(options, plan, data, selection_for(options), source)
        hints, names = guidance.hints, (guidance.known and guidance.known.names) or ()
        fewest = max(fewest, min(guidance.fewest_clusters, most))
        most = max(fewest, min(most, strategy_of(plan).most_clusters(plan)))
        chooser = None if core.chooses_n_clusters or fewest == most else core_for(Options.parse({}))
        learner = Learner(
            core, (fewest, most), plan.seed, n_rows, min_cluster_size=plan.min_cluster_size, chooser=chooser
        )
        learner = replace(learner, has_categories=source.layout.has_categories)
        if plan.min_cluster_size and fewest == most and not core.chooses_n_clusters:
            log.info(f"--min-cluster-size is ignored: {core.name} only uses it to choose -k")

        def fit(scan: Scan) -> tuple[Fitted, Source | None]:
            followed = scan.once("plan", lambda: plan)  # a resumed run follows the plan that it began with
            fitted, retained = strategy_of(followed).fit(Fitting(scan, followed, learner, hints))
            return replace(fitted, given_names=names), retained

        memory = fitting_memory(plan, source, learner, options.top, len(hints.rows))
        if guidance.known:
            memory = replace(memory, libraries=LIBRARY_BYTES + guidance.known.library_bytes)
        return cls(source, options, plan, most, Resources.of(options, memory), fit, learner, guidance)

    @classmethod
    def predicting(cls, source: Source, options: LabelOptions, fitted: Fitted) -> Self:
        k, blocks = fitted.n_clusters, blocks_for(source.layout, fitted.n_clusters, options.top)
        held = max(3 * stored_bytes(fitted), stored_bytes(fitted) + fitted.model.table_bytes)
        memory = labelling_memory(source, blocks, k, options.top, held)
        memory = with_comparing(memory, source, fitted.summary.points.shape[1])
        plan = replace(fitted.plan, block_shape=blocks.shape)
        return cls(source, options, plan, k, Resources.of(options, memory), lambda scan: (fitted, None))

    @classmethod
    def updating(cls, source: Source, options: LabelOptions, old: Fitted, core: Core, how: Folding) -> Self:
        if core.takes_dissimilarities:
            raise InputError(
                "A model of a precomputed matrix cannot be updated. Cluster the enlarged matrix instead."
            )
        if old.plan.strategy == Lloyd.name:
            raise InputError(
                "Compact clusters, from -k above 1,000 or --balanced, are learned from all their rows at "
                "once and cannot be updated. Label new rows with predict, or cluster all the rows again."
            )
        layout, k = source.layout, old.unedited.n_clusters
        plan = replace(update_plan(old), block_shape=blocks_for(layout, old.n_clusters, options.top).shape)
        learner = Learner(
            core, (k, k), plan.seed, layout.n_inside, old.hints, old.pinned, plan.min_cluster_size
        )
        learner = replace(learner, has_categories=layout.has_categories)

        def fit(scan: Scan) -> tuple[Fitted, None]:
            return updated(knowing_batches(old, scan), learner, scan, how), None

        most = how.most_clusters(old.n_clusters)
        memory = fitting_memory(plan, source, learner.up_to(most), options.top, len(old.summary))
        memory = replace(memory, held=memory.held + stored_bytes(old))
        memory = with_comparing(memory, source, old.summary.points.shape[1])
        return cls(source, options, plan, most, Resources.of(options, memory), fit, learner)

    @classmethod
    def editing(
        cls, source: ResultReader, options: LabelOptions, old: Fitted, fitted: Fitted, before: Statistics
    ) -> Self:
        """`source` is the result of the model `old`, and `before` are its statistics."""

        def labeller(fitted: Fitted, top: int | None, outputs: tuple[Output, ...]) -> Labeller:
            stored = tuple(output for output in outputs if output.name in source.row_arrays)
            return Relabeller.after(fitted, top, stored, old, before)

        k, blocks = fitted.n_clusters, Blocks(source.layout.grid, source.layout.chunks)
        memory = editing_memory(source, blocks, k, options.top, 3 * stored_bytes(fitted))
        plan, resources = replace(fitted.plan, block_shape=blocks.shape), Resources.of(options, memory)
        return cls(source, options, plan, k, resources, lambda scan: (fitted, None), labeller=labeller)

    @property
    def blocks(self) -> Blocks:
        return Blocks(self.source.layout.grid, self.plan.block_shape)

    @property
    def threads(self) -> int:
        """For work on the driver, wherever the workers are."""
        wanted = min(self.resources.workers or usable_cores(), usable_cores())
        return self.resources.needs.workers_within(self.resources.budget, wanted)

    @contextmanager
    def started(self) -> Iterator[Scan]:
        """Workers that can see the source, and a scan of it that saves nothing and shows nothing."""
        source, blocks, needs = self.source, self.blocks, self.resources.needs
        with self.resources.executor() as executor:
            executor.require_visible(source.layout.name, source.part(blocks[0]).check_visible)
            scan = Scan(source, blocks, executor, self.options.missing == "error", threads=self.threads)
            yield replace(scan, spare_bytes=self.resources.budget - needs.libraries - needs.held)

    def rounds(self, scan: Scan) -> Rounds | None:
        """None unless this run may fit again on the rows that it labels."""
        if self.learner is None or not self.plan.kept_size:
            return None
        return Rounds(Fitting(scan, self.plan, self.learner, self.guidance.hints))

    @contextmanager
    def labelling(
        self, scan: Scan, labeller_of: Callable[[Fitted], Labeller], stored: Fitted | None = None
    ) -> Iterator[Labelling]:
        """Fit, unless the model is `stored`, and set up the pass that applies it."""
        fitted, retained = (stored, None) if stored else self.fit(scan)
        if self.learner is None:  # a fit has already estimated its own batches
            fitted = knowing_batches(fitted, scan)
        batches = self.source.layout.batches
        labeller = replace(labeller_of(fitted), levels=batches.levels if batches else ())
        rows, known = retained or scan.source, self.guidance.known
        scan = replace(
            scan, source=known.beside(rows) if known else rows, blocks=self._label_blocks(labeller)
        )
        if retained is None:
            yield Labelling(fitted, labeller, scan)
        else:  # rows that the fit has left in memory are labelled where they are
            with closing(Threads(scan.threads)) as here:
                yield Labelling(fitted, labeller, replace(scan, executor=here))

    def _label_blocks(self, labeller: Labeller) -> Blocks:
        """Known only after the fit: many clusters, or a model's own outputs, make the blocks smaller."""
        blocks, layout = self.blocks, self.source.layout
        rows = written_block_bytes(blocks, self.most_clusters, self.options.top) // max(labeller.row_bytes, 1)
        return blocks if rows >= blocks.rows else Blocks.following(layout.grid, layout.chunks, max(1, rows))


def _require_hints_taken(options: Options, core: Core) -> None:
    for kind, option in hints_given(options).items():
        if kind not in core.accepted_hints:
            cores = {name: core_for(Options.parse({"algorithm": name})) for name in CORES}
            takers = listing(name for name in cores if kind in cores[name].accepted_hints)
            kernel = f" on the {options.kernel} kernel" if options.kernel else ""
            raise InputError(
                f"The {core.name} algorithm ignores {option}{kernel}. "
                f"Leave it out, or use one that takes it on its default kernel: {takers}."
            )


def knowing_batches(fitted: Fitted, scan: Scan) -> Fitted:
    """With offsets that bring the batches that it has not seen onto its fitted rows."""
    return replace(
        fitted, preparation=with_offsets(scan, fitted.preparation, fitted.raw_rows, fitted.plan.seed)
    )
