"""From the options and the data's shape to a plan, with a reason for each choice."""

from bigfkc.engine.learner import POINTS_PER_CLUSTER, affordable_points
from bigfkc.engine.plan import Plan, blocks_for, point_width
from bigfkc.engine.preparation import COMPONENTS, MOST_PLAIN_FEATURES
from bigfkc.engine.strategies.base import Sizes, Strategy
from bigfkc.engine.strategies.catalogue import STRATEGY_OPTIONS, automatic, strategy_named
from bigfkc.errors import InputError, TooFewRowsError
from bigfkc.notes import Choice
from bigfkc.options import Options, flag
from bigfkc.protocol import Core, Quantising
from bigfkc.runtime.executor import log
from bigfkc.storage.source import Layout

CORESET_POINTS = 4000
# In a shorter file, runs of rows would touch most chunks. A smaller sample has too few rows to a run.
_SAMPLES_IN_A_LONG_FILE, _LEAST_RUN_SAMPLE = 8, 2048
_SAMPLE_VALUES, _CORESET_VALUES = 2**25, 2**22


def plan_for(options: Options, layout: Layout, core: Core) -> Plan:
    n_rows, fewest = layout.n_inside, options.cluster_range[0]
    if n_rows < fewest:
        raise TooFewRowsError(
            f"{layout.name} has only {n_rows} rows to cluster (n_samples={n_rows}), so it cannot have "
            f"{fewest} distinct ones. Lower -k."
        )
    defaults = _default_sizes(layout, core, fewest)
    strategy, choices = _strategy(options, layout, core, options.sample_size or defaults.sample)
    _check_own_options(options, strategy)
    sample_size, batch_size, coreset_size = strategy.sizes(options, defaults)
    if options.sample_size is None and "sample_size" in strategy.options:
        choices.append(Choice("sample_size", sample_size, f"the default of {core.name} for this shape and k"))
    sampling = options.sampling if "sampling" in strategy.options else "uniform"
    can_refit = core.chooses_n_clusters and strategy.refits and sample_size < n_rows
    if options.sampling == "auto":
        sampling = "rare" if can_refit else "uniform"
        if can_refit:
            choices.append(Choice("sampling", sampling, "a uniform sample would miss rare clusters"))
    kept_size = options.sample_size or defaults.sample
    kept_size = min(kept_size, n_rows) if sampling == "rare" and sample_size < n_rows else 0
    is_long = n_rows >= _SAMPLES_IN_A_LONG_FILE * sample_size >= _SAMPLES_IN_A_LONG_FILE * _LEAST_RUN_SAMPLE
    scale, reason = _default_scale(options, layout, core)
    if layout.as_counts:
        scale, reason = "counts", "the genes hold non-negative integers, whose totals differ by cell"
    if options.scale is None:
        choices.append(Choice("scale", scale, reason))
    project = layout.as_counts or (layout.n_features > MOST_PLAIN_FEATURES and not core.takes_dissimilarities)
    if project and not layout.as_counts:
        reason = f"rows of over {MOST_PLAIN_FEATURES:,} features are projected on their principal components"
        choices.append(Choice("components", COMPONENTS, reason))
    scale = options.scale or scale
    encodes = layout.is_mixed or layout.keeps_missing or scale in ("robust", "auto")
    if encodes and (core.takes_dissimilarities or (project and layout.sparse_density is not None)):
        raise InputError(
            "A precomputed matrix, or a sparse one that is this wide, is taken as it is. Leave out "
            "--missing impute, and use --scale none or standard."
        )
    top = 0 if isinstance(core, Quantising) else options.top  # only its label pass needs smaller blocks
    return Plan(
        strategy=strategy.name,
        block_shape=blocks_for(layout, fewest, top).shape,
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
        cosine=options.metric == "cosine",
        min_cluster_size=options.min_cluster_size,
        counts=layout.as_counts,
        batches=layout.batches is not None,
        kept_size=kept_size,
        starts_from_runs=kept_size > 0 and "sampling" in strategy.options and is_long and not layout.weighted,
    )


def _default_sizes(layout: Layout, core: Core, n_clusters: int) -> Sizes:
    """With a range, these are for its lower end: its top is a cap, which few inputs come near."""
    width, least = point_width(layout), POINTS_PER_CLUSTER * n_clusters
    if isinstance(core, Quantising):  # the sample only gives the first centres
        sample = min(max(min(core.sample_size, 1000 * n_clusters), 32 * n_clusters), _SAMPLE_VALUES // width)
        return Sizes(max(sample, 4 * n_clusters), CORESET_POINTS, layout.n_inside)
    if core.chooses_n_clusters:  # it finds more clusters in more points, so it is owed more of them
        sample = min(core.sample_size, 2 * _SAMPLE_VALUES // width)
        coreset = max(CORESET_POINTS, min(sample // 6, _CORESET_VALUES // width))
    else:
        sample = min(core.sample_size, _SAMPLE_VALUES // width, affordable_points(n_clusters))
        coreset = CORESET_POINTS
    sample = max(sample, least)
    return Sizes(sample, max(min(sample, coreset), least // 2), layout.n_inside)


def _default_scale(options: Options, layout: Layout, core: Core) -> tuple[str, str]:
    if options.metric == "cosine":
        return "none", "centring the columns would change the rows' directions"
    if core.takes_dissimilarities or layout.default_scale == "none":
        return "none", "one array has one unit"
    if core.chooses_n_clusters:
        return "auto", "columns may have unlike units, and a heavy tail or one wild value would hide clusters"
    return layout.default_scale, "separate columns may have unlike units"


def _strategy(
    options: Options, layout: Layout, core: Core, sample_size: int
) -> tuple[Strategy, list[Choice]]:
    if options.strategy == "auto":
        strategy, reason = automatic(layout.n_inside, sample_size, core)
        choices = [Choice("strategy", strategy.name, reason)]
    else:
        strategy, choices = strategy_named(options.strategy, options.prototypes), []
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
    strategy.check(core)
    return strategy, choices


def _check_own_options(options: Options, strategy: Strategy) -> None:
    fewest = options.cluster_range[0]
    for name in STRATEGY_OPTIONS:
        value = getattr(options, name)
        if name not in strategy.options:
            if value != Options.model_fields[name].default:
                log.info(f"{flag(name)} is ignored: the {strategy.name} strategy does not use it")
        elif isinstance(value, int) and value < fewest:
            raise InputError(
                f"{flag(name)} {value} is less than the {fewest} clusters. Raise it, or lower -k."
            )
