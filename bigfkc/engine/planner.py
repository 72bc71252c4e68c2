"""From the options and the data's shape to a plan, with a reason for each choice."""

from bigfkc.engine.learner import MIN_POINTS_PER_CLUSTER, count_affordable_points
from bigfkc.engine.plan import Plan, choose_blocks, point_width
from bigfkc.engine.preparation import MAX_PLAIN_FEATURES, N_COMPONENTS
from bigfkc.engine.strategies.base import DefaultSizes, Strategy
from bigfkc.engine.strategies.catalogue import STRATEGY_OPTIONS, choose_auto_strategy, find_strategy
from bigfkc.errors import InputError, TooFewRowsError
from bigfkc.notes import Choice
from bigfkc.options import Options, flag
from bigfkc.protocol import Core, Quantising
from bigfkc.runtime.executor import log
from bigfkc.storage.source import Layout

_CORESET_POINTS = 4000
_SAMPLE_VALUES = 2**25  # points × features
_CORESET_VALUES = 2**22
_MIN_ROWS_PER_SAMPLED_ROW = 8  # In a shorter file, a sample made of runs of rows would touch most chunks.
_MIN_RUN_SAMPLE_SIZE = 2048  # A smaller sample would have too few rows in each run.


def make_plan(options: Options, layout: Layout, core: Core) -> Plan:
    n_rows = layout.n_inside
    min_k = options.cluster_range[0]
    if n_rows < min_k:
        raise TooFewRowsError(
            f"{layout.name} has only {n_rows} rows to cluster (n_samples={n_rows}), so it cannot have "
            f"{min_k} distinct ones. Lower -k."
        )
    defaults = _choose_default_sizes(layout, core, min_k)
    wanted_size = options.sample_size or defaults.sample
    strategy, choices = _choose_strategy(options, layout, core, wanted_size)
    _check_strategy_options(options, strategy)
    sample_size, batch_size, coreset_size = strategy.sizes(options, defaults)
    if options.sample_size is None and "sample_size" in strategy.options:
        choices.append(Choice("sample_size", sample_size, f"the default of {core.name} for this shape and k"))

    draws_sample = "sampling" in strategy.options
    sampling = options.sampling if draws_sample else "uniform"
    if options.sampling == "auto":
        can_refit = core.chooses_n_clusters and strategy.refits and sample_size < n_rows
        sampling = "rare" if can_refit else "uniform"
        if can_refit:
            choices.append(Choice("sampling", sampling, "a uniform sample would miss rare clusters"))
    kept_size = min(wanted_size, n_rows) if sampling == "rare" and sample_size < n_rows else 0
    suits_runs = sample_size >= _MIN_RUN_SAMPLE_SIZE and n_rows >= _MIN_ROWS_PER_SAMPLED_ROW * sample_size

    scale, reason = _choose_default_scale(options, layout, core)
    if options.scale is None:
        choices.append(Choice("scale", scale, reason))
    scale = options.scale or scale
    project = layout.as_counts or (layout.n_features > MAX_PLAIN_FEATURES and not core.takes_dissimilarities)
    if project and not layout.as_counts:
        reason = f"rows of over {MAX_PLAIN_FEATURES:,} features are projected on their principal components"
        choices.append(Choice("components", N_COMPONENTS, reason))
    encodes = layout.is_mixed or layout.keeps_missing or scale in ("robust", "auto")
    if encodes and (core.takes_dissimilarities or (project and layout.sparse_density is not None)):
        raise InputError(
            "A precomputed matrix, or a sparse one that is this wide, is taken as it is. Leave out "
            "--missing impute, and use --scale none or standard."
        )

    cosine = options.metric == "cosine"
    if layout.as_counts and layout.batches and not cosine:
        cosine = True
        reason = "a batch stretches the points of counts, which an offset cannot undo"
        choices.append(Choice("metric", "cosine", reason))

    top = 0 if isinstance(core, Quantising) else options.top  # Only its label pass needs smaller blocks.
    return Plan(
        strategy=strategy.name,
        block_shape=choose_blocks(layout, min_k, top).shape,
        sample_size=min(sample_size, n_rows),
        batch_size=min(batch_size, n_rows),
        summary_size=coreset_size,
        sampling=sampling,
        prototypes=strategy.prototypes,
        standard=scale != "none" or encodes,
        encoded_scale=scale if encodes else None,
        project=project,
        seed=options.seed,
        choices=tuple(choices),
        cosine=cosine,
        min_cluster_size=options.min_cluster_size,
        counts=layout.as_counts,
        batches=layout.batches is not None,
        kept_size=kept_size,
        starts_from_runs=kept_size > 0 and draws_sample and suits_runs and not layout.weighted,
    )


def _choose_default_sizes(layout: Layout, core: Core, n_clusters: int) -> DefaultSizes:
    """Return the sizes for this k. For a range it is the lower end, since few inputs reach the top."""
    width = point_width(layout)
    if isinstance(core, Quantising):  # The sample only gives the first centres.
        sample = max(min(core.sample_size, 1000 * n_clusters), 32 * n_clusters)
        sample = max(min(sample, _SAMPLE_VALUES // width), 4 * n_clusters)
        return DefaultSizes(sample, _CORESET_POINTS, layout.n_inside)
    if core.chooses_n_clusters:  # Such a core finds more clusters in more points, so it gets more of them.
        sample = min(core.sample_size, 2 * _SAMPLE_VALUES // width)
        coreset = max(_CORESET_POINTS, min(sample // 6, _CORESET_VALUES // width))
    else:
        sample = min(core.sample_size, _SAMPLE_VALUES // width, count_affordable_points(n_clusters))
        coreset = _CORESET_POINTS
    min_points = MIN_POINTS_PER_CLUSTER * n_clusters
    sample = max(sample, min_points)
    coreset = max(min(sample, coreset), min_points // 2)
    return DefaultSizes(sample, coreset, layout.n_inside)


def _choose_default_scale(options: Options, layout: Layout, core: Core) -> tuple[str, str]:
    """Return the default of `--scale`, and the reason for it."""
    if layout.as_counts:
        return "counts", "the genes hold counts, whose totals differ by cell"
    if options.metric == "cosine":
        return "none", "centring the columns would change the rows' directions"
    if core.takes_dissimilarities or layout.default_scale == "none":
        return "none", "one array has one unit"
    if core.chooses_n_clusters:
        return "auto", "columns may have unlike units, and a heavy tail or one wild value would hide clusters"
    return layout.default_scale, "separate columns may have unlike units"


def _choose_strategy(
    options: Options, layout: Layout, core: Core, sample_size: int
) -> tuple[Strategy, list[Choice]]:
    choices = []
    if options.strategy == "auto":
        strategy, reason = choose_auto_strategy(layout.n_inside, sample_size, core)
        choices.append(Choice("strategy", strategy.name, reason))
    else:
        strategy = find_strategy(options.strategy, options.prototypes)
    if core.takes_dissimilarities and (
        not strategy.sees_all_rows
        or options.scale not in (None, "none")
        or options.metric != "euclidean"
        or options.batch
        or layout.n_inside != layout.n_features
    ):
        raise InputError(
            "A precomputed matrix must be square, and is clustered whole as it is: use --strategy exact "
            f"and --scale none, and no --metric or --batch. "
            f"This input is {layout.n_inside:,} × {layout.n_features:,}."
        )
    strategy.check_core(core)
    return strategy, choices


def _check_strategy_options(options: Options, strategy: Strategy) -> None:
    """Log the options that this strategy ignores, and refuse a size that is less than k."""
    min_k = options.cluster_range[0]
    for name in STRATEGY_OPTIONS:
        value = getattr(options, name)
        if name not in strategy.options:
            if value != Options.model_fields[name].default:
                log.info(f"{flag(name)} is ignored: the {strategy.name} strategy does not use it")
        elif isinstance(value, int) and value < min_k:
            raise InputError(
                f"{flag(name)} {value} is less than the {min_k} clusters. Raise it, or lower -k."
            )
