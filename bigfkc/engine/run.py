"""A run: an input, the way that it gets its model, and the resources that it may use.

Building a `Run` only plans it, and neither starts nor writes anything. A job or an estimator then takes
these steps:

1. Start the workers.
2. Fit a model, usually on a sample. A prediction or an edit already has its model.
3. Label every row, and keep some rows to learn from (`label`, `kept_rows`).
4. If the kept rows show a new or a misplaced cluster, fit again on them and go back to 3 (`rounds`).
"""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, Self

from bigfkc.algorithms.catalogue import CORES, build_compact_core, build_core
from bigfkc.engine.batches import add_batch_offsets
from bigfkc.engine.counts import skip_empty_rows
from bigfkc.engine.editing import Relabeller
from bigfkc.engine.fitted import Fitted
from bigfkc.engine.hints import Guidance, find_hint_flags, read_guidance
from bigfkc.engine.inputs import build_selection, move_text_model
from bigfkc.engine.label import DUPLICATE_OF, Labeller
from bigfkc.engine.learner import Learner
from bigfkc.engine.memory import (
    add_drift_memory,
    estimate_editing_memory,
    estimate_fitting_memory,
    estimate_labelling_memory,
)
from bigfkc.engine.plan import Plan, choose_blocks, written_block_bytes
from bigfkc.engine.planner import make_plan
from bigfkc.engine.rounds import Rounds
from bigfkc.engine.scan import Scan
from bigfkc.engine.strategies.base import Fitting, leave_out_empty_rows
from bigfkc.engine.strategies.catalogue import get_strategy
from bigfkc.engine.strategies.lloyd import Lloyd
from bigfkc.engine.update import UpdateSettings, make_update_plan, update_model
from bigfkc.errors import InputError, join_names
from bigfkc.metrics.statistics import Statistics
from bigfkc.model import Output
from bigfkc.options import LabelOptions, Options
from bigfkc.protocol import Core
from bigfkc.runtime.executor import log
from bigfkc.runtime.local import Threads
from bigfkc.runtime.memory import LIBRARY_BYTES, MemoryEstimate, usable_cores
from bigfkc.runtime.schedulers import Resources
from bigfkc.storage.blocks import Blocks
from bigfkc.storage.dataset import with_mask
from bigfkc.storage.results.reader import ResultReader
from bigfkc.storage.row_codes import RowCodes
from bigfkc.storage.source import Source
from bigfkc.values import stored_bytes

_MODEL_COPIES = 3  # that the budget allows for a stored model


@dataclass(frozen=True, eq=False)
class Labelling:
    """A label pass that is ready to start."""

    fitted: Fitted
    labeller: Labeller
    scan: Scan  # over the blocks of the outputs


@dataclass(frozen=True, eq=False)
class Run:
    """One command, planned. The steps of a run come first, and then a constructor for each command."""

    source: Source
    options: LabelOptions
    plan: Plan
    max_clusters: int
    resources: Resources
    # Returns the model, and also the rows if the fit has left all of them in memory.
    fit: Callable[[Scan], tuple[Fitted, Source | None]]
    learner: Learner | None = None  # None if the run fits nothing
    guidance: Guidance = field(default_factory=Guidance)
    labeller: Callable[[Fitted, int | None, tuple[Output, ...]], Labeller] = Labeller.from_fitted
    unseen: RowCodes | None = None  # flags the rows that are new to an update's model, unless all are

    @contextmanager
    def start_workers(self) -> Iterator[Scan]:
        """Start workers that can see the source, and yield a scan with no checkpoints and no progress."""
        source = self.source
        blocks = self.blocks
        needs = self.resources.needs
        with self.resources.start_executor() as executor:
            executor.require_visible(source.layout.name, source.part(blocks[0]).check_visible)
            scan = Scan(source, blocks, executor, self.options.missing == "error", threads=self.threads)
            yield replace(scan, spare_bytes=self.resources.budget - needs.libraries - needs.held)

    @contextmanager
    def labelling(
        self, scan: Scan, build_labeller: Callable[[Fitted], Labeller], stored: Fitted | None = None
    ) -> Iterator[Labelling]:
        """Fit a model, unless a `stored` one is given, and set up the pass that labels every row."""
        fitted, rows_in_memory = (stored, None) if stored else self.fit(scan)
        if self.learner is None:  # A fit would already have estimated the offsets of these batches.
            fitted = correct_new_batches(fitted, scan)
        labeller = build_labeller(fitted).with_batch_levels(self.source.layout)

        source = rows_in_memory or scan.source
        if source.layout.as_counts:
            source = skip_empty_rows(source, fitted.preparation)
        if self.guidance.known:
            source = self.guidance.known.attach_to(source, fitted.freed)
        scan = replace(scan, source=source, blocks=self._choose_label_blocks(labeller))
        if rows_in_memory is None:
            yield Labelling(fitted, labeller, scan)
        else:  # Label the rows on the driver, where they already are.
            with closing(Threads(scan.threads)) as driver_threads:
                yield Labelling(fitted, labeller, replace(scan, executor=driver_threads))

    def make_rounds(self, scan: Scan) -> Rounds | None:
        """Return the loop that fits again on the kept rows, or None if this run fits at most once."""
        if self.learner is None or not self.plan.kept_size:
            return None
        return Rounds(Fitting(scan, self.plan, self.learner, self.guidance.hints))

    @property
    def blocks(self) -> Blocks:
        return Blocks(self.source.layout.grid, self.plan.block_shape)

    @property
    def threads(self) -> int:
        """The number of threads for work on the driver, wherever the workers are."""
        wanted = min(self.resources.workers or usable_cores(), usable_cores())
        return self.resources.needs.count_workers_within(self.resources.budget, wanted)

    def _choose_label_blocks(self, labeller: Labeller) -> Blocks:
        """Shrink the blocks if the fit gave more clusters or outputs than the plan allowed for."""
        blocks = self.blocks
        allowed_bytes = written_block_bytes(blocks, self.max_clusters, self.options.top)
        max_rows = allowed_bytes // max(labeller.row_bytes, 1)
        if max_rows >= blocks.rows:
            return blocks
        return Blocks.from_chunks(self.source.layout.grid, self.source.layout.chunks, max(1, max_rows))

    @classmethod
    def plan_clustering(cls, data: Any, source: Source, options: Options, core: Core) -> Self:
        """Plan a new fit. `data` is the input that `source` reads, which may hold known labels too."""
        core = build_compact_core(options) or core
        _require_core_takes_hints(options, core)
        plan = make_plan(options, source.layout, core)
        guidance = read_guidance(options, plan, data, build_selection(options), source)
        plan = replace(plan, choices=plan.choices + guidance.choices)
        learner = _build_learner(source, options, core, plan, guidance)
        class_names = (guidance.known and guidance.known.names) or ()

        def fit(scan: Scan) -> tuple[Fitted, Source | None]:
            first_plan = scan.once("plan", lambda: plan)  # A resumed run follows the plan that it began with.
            fitting = Fitting(leave_out_empty_rows(scan, first_plan), first_plan, learner, guidance.hints)
            fitted, rows_in_memory = get_strategy(first_plan).fit(fitting)
            return replace(fitted, given_names=class_names), rows_in_memory

        memory = estimate_fitting_memory(plan, source, learner, options.top, len(guidance.hints.rows))
        if guidance.known:
            memory = replace(memory, libraries=LIBRARY_BYTES + guidance.known.library_bytes)
        resources = Resources.from_options(options, memory)
        return cls(source, options, plan, learner.n_clusters[1], resources, fit, learner, guidance)

    @classmethod
    def plan_prediction(cls, source: Source, options: LabelOptions, fitted: Fitted) -> Self:
        """Plan the labelling of new rows with a stored model."""
        k = fitted.n_clusters
        blocks = choose_blocks(source.layout, k, options.top)
        model_bytes = stored_bytes(fitted)
        held_bytes = max(_MODEL_COPIES * model_bytes, model_bytes + fitted.model.table_bytes)
        memory = estimate_labelling_memory(source, blocks, k, options.top, held_bytes)
        memory = add_drift_memory(memory, source, fitted.summary.points.shape[1])
        plan = replace(fitted.plan, block_shape=blocks.shape)
        return cls(
            source, options, plan, k, Resources.from_options(options, memory), lambda scan: (fitted, None)
        )

    @classmethod
    def plan_update(
        cls,
        source: Source,
        options: LabelOptions,
        old: Fitted,
        core: Core,
        how: UpdateSettings,
        unseen: RowCodes | None = None,
    ) -> Self:
        """Plan the folding of new rows into the model `old`. All are labelled, and the `unseen` learned."""
        require_updatable(old, core)
        if texts := source.layout.texts:
            old = move_text_model(old, texts.model.place)
        layout = keep_unseen_rows(source, unseen).layout
        blocks = choose_blocks(layout, old.n_clusters, options.top)
        plan = replace(make_update_plan(old), block_shape=blocks.shape)
        k = old.unedited.n_clusters
        learner = Learner(
            core, (k, k), plan.seed, layout.n_inside, old.hints, old.pinned, plan.min_cluster_size
        )
        learner = replace(learner, has_categories=layout.has_categories)

        def fit(scan: Scan) -> tuple[Fitted, None]:
            corrected = correct_new_batches(old, scan, are_unseen=unseen is None)
            scan = replace(scan, source=keep_unseen_rows(scan.source, unseen))
            return update_model(corrected, learner, scan, how), None

        max_clusters = how.limit_clusters(old.n_clusters)
        grown_learner = replace(learner, n_clusters=(k, max_clusters))
        memory = estimate_fitting_memory(plan, source, grown_learner, options.top, len(old.summary))
        memory = replace(memory, held=memory.held + stored_bytes(old))
        memory = add_drift_memory(memory, source, old.summary.points.shape[1])
        resources = Resources.from_options(options, memory)
        return cls(source, options, plan, max_clusters, resources, fit, learner, unseen=unseen)

    @classmethod
    def plan_edit(
        cls,
        source: ResultReader,
        options: LabelOptions,
        old: Fitted,
        fitted: Fitted,
        before: Statistics,
        search: MemoryEstimate | None = None,
    ) -> Self:
        """Plan an edit. `source` is the result of the model `old`, and `before` holds its statistics.

        `search` is the memory of a search for duplicates, if one is to add its array first.
        """
        names = {*source.row_arrays, DUPLICATE_OF.name} if search else set(source.row_arrays)

        def build_labeller(fitted: Fitted, top: int | None, outputs: tuple[Output, ...]) -> Labeller:
            stored = tuple(output for output in (*outputs, DUPLICATE_OF) if output.name in names)
            return Relabeller.from_edit(fitted, top, stored, old, before)

        k = fitted.n_clusters
        blocks = Blocks(source.layout.grid, source.layout.chunks)
        memory = estimate_editing_memory(source, blocks, k, options.top, _MODEL_COPIES * stored_bytes(fitted))
        if search:
            memory = replace(search, held=memory.held + search.held, task=max(memory.task, search.task))
        plan = replace(fitted.plan, block_shape=blocks.shape)
        resources = Resources.from_options(options, memory)
        return cls(source, options, plan, k, resources, lambda scan: (fitted, None), labeller=build_labeller)


def keep_unseen_rows(source: Source, unseen: RowCodes | None) -> Source:
    return with_mask(source, unseen, "are new to the model", library_bytes=0) if unseen else source


def correct_new_batches(fitted: Fitted, scan: Scan, *, are_unseen: bool = False) -> Fitted:
    """Return the fit with offsets that move any batches that it has not seen, or hardly, onto its rows."""
    seed = fitted.plan.seed
    preparation = add_batch_offsets(scan, fitted.preparation, fitted.raw_rows, seed, are_unseen=are_unseen)
    return replace(fitted, preparation=preparation)


def _build_learner(source: Source, options: Options, core: Core, plan: Plan, guidance: Guidance) -> Learner:
    """Return a learner whose range of k suits both the hints and the strategy."""
    min_k, max_k = guidance.limit_clusters(*options.cluster_range)
    max_k = max(min_k, min(max_k, get_strategy(plan).limit_clusters(plan)))
    if plan.min_cluster_size and min_k == max_k and not core.chooses_n_clusters:
        log.info(f"--min-cluster-size is ignored: {core.name} only uses it to choose -k")
    return Learner(
        core,
        (min_k, max_k),
        plan.seed,
        source.layout.n_inside,
        min_cluster_size=plan.min_cluster_size,
        chooser=None if core.chooses_n_clusters or min_k == max_k else build_core(Options.parse({})),
        has_categories=source.layout.has_categories,
        numbering=guidance.make_numbering(options.cluster_range[0]),
    )


def _require_core_takes_hints(options: Options, core: Core) -> None:
    for kind, option in find_hint_flags(options).items():
        if kind not in core.accepted_hints:
            cores = {name: build_core(Options.parse({"algorithm": name})) for name in CORES}
            alternatives = join_names(name for name in cores if kind in cores[name].accepted_hints)
            kernel = f" on the {options.kernel} kernel" if options.kernel else ""
            raise InputError(
                f"The {core.name} algorithm ignores {option}{kernel}. "
                f"Leave it out, or use one that takes it on its default kernel: {alternatives}."
            )


def require_updatable(old: Fitted, core: Core) -> None:
    if core.takes_dissimilarities:
        raise InputError(
            "A model of a precomputed matrix cannot be updated. Cluster the enlarged matrix instead."
        )
    if old.plan.strategy == Lloyd.name:
        raise InputError(
            "Compact clusters, from -k above 1,000 or --balanced, are learned from all their rows at "
            "once and cannot be updated. Label new rows with predict, or with append without --learn, or "
            "cluster all the rows again."
        )
