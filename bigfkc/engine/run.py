"""A run: a source, how it gets its model, and what that may use. Building one starts and writes nothing."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Self

from bigfkc.algorithms.catalogue import CORES, compact_core_for, core_for
from bigfkc.engine.batches import with_offsets
from bigfkc.engine.fitted import Fitted
from bigfkc.engine.hints import Guidance, guidance_for, hints_given
from bigfkc.engine.label import Labeller
from bigfkc.engine.learner import Learner
from bigfkc.engine.listing import cluster_lister
from bigfkc.engine.memory import editing_memory, fitting_memory, labelling_memory, with_comparing
from bigfkc.engine.plan import Plan, blocks_for, written_block_bytes
from bigfkc.engine.planner import plan_for
from bigfkc.engine.preparation.correct import Correct
from bigfkc.engine.preparation.embed import Embed
from bigfkc.engine.preparation.normalise import Normalise
from bigfkc.engine.raw_inputs import as_new_counts, takes_counts, text_model, text_source
from bigfkc.engine.relabel import Relabeller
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
from bigfkc.runtime.local import Threads
from bigfkc.runtime.memory import LIBRARY_BYTES, usable_cores
from bigfkc.runtime.progress import log
from bigfkc.runtime.schedulers import Resources
from bigfkc.storage.aligned import aligned
from bigfkc.storage.batches import with_batches
from bigfkc.storage.blocks import Blocks
from bigfkc.storage.conventions import Conventions
from bigfkc.storage.inputs import open_source
from bigfkc.storage.places.long_listing import listing_by
from bigfkc.storage.results.as_source import ResultRows
from bigfkc.storage.retry import retried
from bigfkc.storage.source import Selection, Source
from bigfkc.values import flatten


def selection_for(
    options: LabelOptions, kinds: dict[str, str] | None = None, conventions: Conventions | None = None
) -> Selection:
    conventions = conventions or Conventions()
    return Selection(
        options.array,
        options.columns,
        options.feature_dim,
        options.weights if isinstance(options.weights, str) else None,
        mask=options.mask,
        all_columns=getattr(options, "all_columns", False),
        exclude=getattr(options, "exclude", None) or (),
        kinds=kinds,
        label_column=getattr(options, "label_column", None),
        batch=options.batch,
        text=options.text,
        nodata=options.nodata,
        conventions=replace(conventions, absent_chunks=options.absent_chunks or conventions.absent_chunks),
    )


def source_for(
    data: Any,
    options: LabelOptions,
    kinds: dict[str, str] | None = None,
    conventions: Conventions | None = None,
) -> Source:
    source = _features(data, options, kinds, conventions)
    return _batched(data, source.described(as_counts=takes_counts(source, options)), options)


def _features(
    data: Any,
    options: LabelOptions,
    kinds: dict[str, str] | None,
    conventions: Conventions | None,
    embed: Embed | None = None,
) -> Source:
    if options.embed and not options.text:
        raise InputError("--embed names a model for texts. Name their column with --text.")
    if options.text and options.missing == "impute":
        raise InputError("An empty text cannot be imputed. Use --missing skip.")
    weights = None if isinstance(options.weights, str) else options.weights
    with listing_by(cluster_lister(options)):
        source = retried(open_source)(data, selection_for(options, kinds, conventions), weights=weights)
    if options.text:
        source = text_source(data, source, text_model(options.embed, embed))
    for note in source.layout.notes:
        log.info(note)
    return source.described(keeps_missing=True) if options.missing == "impute" else source


def _batched(data: Any, source: Source, options: LabelOptions) -> Source:
    return with_batches(data, source, selection_for(options), options.batch) if options.batch else source


def matching_source(
    data: Any,
    alike: LabelOptions,
    given: LabelOptions,
    fitted: Fitted,
    conventions: Conventions | None = None,
) -> tuple[Source, LabelOptions]:
    """New rows for a model, and the options that found them. `alike` names the columns, in its order."""
    columns = {}
    for name, step in (("batch", fitted.preparation.step(Correct)), ("text", fitted.preparation.step(Embed))):
        if getattr(given, name) and not step:
            raise InputError(
                f"The model was fitted without --{name}. Leave it out, or cluster again with it."
            )
        columns[name] = step and (getattr(given, name) or step.column)
    alike, given = (options.model_copy(update=columns) for options in (alike, given))
    counts = fitted.preparation.step(Normalise)
    opened = partial(_features, data, conventions=conventions, embed=fitted.preparation.step(Embed))
    try:
        source, options = _same_features(opened, alike, given, fitted)
    except InputError:
        if not (counts and fitted.feature_names) or alike.columns != (given.columns or alike.columns):
            raise
        options = alike.model_copy(update={"columns": None})
        if not (source := opened(options, None)).layout.feature_names:
            raise
        source = aligned(source, fitted.feature_names, counts.genes)
    return _batched(data, as_new_counts(source, fitted.plan) if counts else source, options), options


def _same_features(
    opened: Callable[..., Source], alike: LabelOptions, given: LabelOptions, fitted: Fitted
) -> tuple[Source, LabelOptions]:
    names, kinds = fitted.feature_names, fitted.kinds
    if given.missing == "impute" and not fitted.imputes:
        raise InputError(
            "The model was fitted without --missing impute. Fit it again, or use --missing skip."
        )
    if names and alike.columns and len(names) == len(alike.columns):
        kinds = {new: kinds[old] for new, old in zip(alike.columns, names, strict=True) if old in kinds}
    try:
        source, options = opened(alike, kinds), alike
    except InputError as fault:
        if alike.text:
            raise
        source, options = _of_another_kind(opened, alike, given, names, kinds, fault)
    layout = source.layout
    same_kinds = [kind for kind in layout.kinds or () if kind != "number"] == list(fitted.kinds.values())
    same_kinds |= layout.kinds is None and not fitted.needs_table
    if layout.n_features != fitted.n_features or not same_kinds:
        known = (
            f" ({listing(f'{n}, a {fitted.kinds[n]}' if n in fitted.kinds else n for n in names)})"
            if names
            else ""
        )
        raise InputError(
            f"The model was fitted on {fitted.n_features} features{known}, but {layout.name} has "
            f"{layout.n_features}{'' if same_kinds else ' of other kinds'}. "
            "Choose the same ones with --columns, --array or --feature-dim."
        )
    return source, options


def _of_another_kind(
    opened: Callable[..., Source],
    alike: LabelOptions,
    given: LabelOptions,
    names: tuple[str, ...] | None,
    kinds: dict[str, str],
    fault: InputError,
) -> tuple[Source, LabelOptions]:
    """A table with the columns that were inside a store, such as `obs`; or an array that has no names."""
    if alike.columns and alike.array != given.array:
        options = alike.model_copy(update={"array": given.array, "feature_dim": given.feature_dim})
        with suppress(InputError):
            if (source := opened(options, kinds)).layout.kinds is not None:
                return source, options
    with suppress(InputError):
        source = opened(given, None if kinds else {})
        if not names or source.layout.feature_names in (None, names):
            return source, given
    raise fault from None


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
        held = max(3 * _stored_bytes(fitted), _stored_bytes(fitted) + fitted.model.table_bytes)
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
        memory = replace(memory, held=memory.held + _stored_bytes(old))
        memory = with_comparing(memory, source, old.summary.points.shape[1])
        return cls(source, options, plan, most, Resources.of(options, memory), fit, learner)

    @classmethod
    def editing(
        cls, source: ResultRows, options: LabelOptions, old: Fitted, fitted: Fitted, before: Statistics
    ) -> Self:
        """`source` is the result of the model `old`, and `before` are its statistics."""

        def labeller(fitted: Fitted, top: int | None, outputs: tuple[Output, ...]) -> Labeller:
            stored = tuple(output for output in outputs if output.name in source.arrays)
            return Relabeller.after(fitted, top, stored, old, before)

        k, blocks = fitted.n_clusters, Blocks(source.layout.grid, source.layout.chunks)
        memory = editing_memory(source, blocks, k, options.top, 3 * _stored_bytes(fitted))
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


def _stored_bytes(fitted: Fitted) -> int:
    return sum(array.nbytes for array in flatten(fitted)[1].values())
