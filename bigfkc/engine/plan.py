"""The sizes that shape a result, resolved from the options and the data's shape alone."""

import math
from dataclasses import dataclass

import numpy as np

from bigfkc.engine.preparation import COMPONENTS, MOST_PLAIN_FEATURES
from bigfkc.errors import InputError, TooFewRowsError
from bigfkc.notes import Choice
from bigfkc.options import Options, flag
from bigfkc.protocol import Core, Refinable
from bigfkc.runtime.memory import MIB
from bigfkc.runtime.progress import log
from bigfkc.storage.blocks import Blocks, Shape
from bigfkc.storage.results.row_arrays import trailing_shapes
from bigfkc.storage.source import Layout
from bigfkc.values import Value

MOST_FEATURES = 2**17
PILOT_ROWS = 4096
SUMMARY_POINTS = 4000
_BLOCK_ROWS, _BLOCK_BYTES = 2**19, 16 * MIB
_SAMPLE_VALUES, _SAMPLE_MEMBERSHIPS = 2**25, 2**22
_POINTS_PER_CLUSTER = 10
_USED_BY = {
    "sample_size": ("rse", "sp", "online", "approx"),
    "batch_size": ("sp", "online"),
    "prototypes": ("sp", "online"),
    "sampling": ("rse", "approx"),
}


@dataclass(frozen=True)
class Plan(Value, name="plan"):
    strategy: str
    block_shape: Shape
    sample_size: int  # of the sample, or of the summary
    batch_size: int
    summary_size: int  # of the summary that updates keep, however few rows the first fit had
    sampling: str
    prototypes: str
    standard: bool  # whether to scale the columns
    project: bool
    seed: int
    choices: tuple[Choice, ...] = ()

    @property
    def streams(self) -> bool:
        return self.strategy in ("sp", "online")

    @property
    def needs_pilot(self) -> bool:
        if self.streams:
            return self.project or self.standard or self.prototypes == "medoids"
        return self.project or self.sampling == "importance"

    @property
    def passes(self) -> int:
        """Whole reads of the data; `approx` adds one for each iteration."""
        return 1 if self.strategy == "exact" and not self.project else 2

    @property
    def core_points(self) -> int:
        """The most points that the core sees at once, hinted rows left out."""
        return self.sample_size + self.batch_size * self.streams


def blocks_for(layout: Layout, n_clusters: int, top: int | None) -> Blocks:
    """Blocks whose rows, and whose memberships, take about 16 MiB."""
    if layout.n_features > MOST_FEATURES:
        raise InputError(
            f"{layout.name} has {layout.n_features:,} features, and the limit is {MOST_FEATURES:,}. "
            "Choose some with --columns, or if rows and features are swapped, set --feature-dim."
        )
    row_bytes = max(layout.row_bytes, 4 * point_width(layout), written_row_bytes(n_clusters, top) - 4)
    return Blocks.following(layout.grid, layout.chunks, min(_BLOCK_ROWS, max(1, _BLOCK_BYTES // row_bytes)))


def point_width(layout: Layout) -> int:
    return COMPONENTS if layout.n_features > MOST_PLAIN_FEATURES else layout.n_features


def point_bytes(layout: Layout) -> int:
    """Of one point of a sample or a summary, with its weight and the like."""
    return point_width(layout) * (4 if np.can_cast(layout.dtype, np.float32) else 8) + 48


def written_row_bytes(n_clusters: int, top: int | None) -> int:
    return 4 * sum(map(math.prod, trailing_shapes(n_clusters, top).values()))


def tile_rows(n_features: int, n_clusters: int) -> int:
    """Rows labelled in one call, so that their points and memberships stay in cache."""
    return max(256, min(16384, 2**19 // max(n_features, 2 * n_clusters)))


def plan_for(options: Options, layout: Layout, core: Core) -> Plan:
    n_rows, (fewest, most) = layout.n_rows, options.n_clusters
    if n_rows < fewest:
        raise TooFewRowsError(
            f"{layout.name} has only {n_rows} rows (n_samples={n_rows}), so it cannot have {fewest} distinct "
            "ones. Lower -k."
        )
    for name in ("sample_size", "batch_size"):
        if (size := getattr(options, name)) and size < most and options.strategy in ("auto", *_USED_BY[name]):
            raise InputError(f"{flag(name)} {size} is less than the {most} clusters. Raise it, or lower -k.")
    project = layout.n_features > MOST_PLAIN_FEATURES and not core.takes_dissimilarities
    usual = min(core.sample_size, _SAMPLE_VALUES // point_width(layout), _SAMPLE_MEMBERSHIPS // most)
    usual = max(usual, _POINTS_PER_CLUSTER * most)
    strategy, choices = _strategy(options, layout, core, options.sample_size or usual)
    streams = strategy in ("sp", "online")
    summary = max(min(usual, SUMMARY_POINTS), _POINTS_PER_CLUSTER * most // 2)
    sample_size = options.sample_size or (summary if streams else usual)
    batch_size = options.batch_size or (
        summary if options.prototypes == "summary" else min(summary, max(1000, 5 * most))
    )
    for name, strategies in _USED_BY.items():
        if getattr(options, name) != Options.model_fields[name].default and strategy not in strategies:
            log.info(f"{flag(name)} is ignored: the {strategy} strategy does not use it")
    if options.sample_size is None and strategy != "exact":
        choices.append(Choice("sample_size", sample_size, f"the default of {core.name} for this shape and k"))
    scale = options.scale or ("none" if core.takes_dissimilarities else layout.default_scale)
    if options.scale is None:
        reason = "separate columns may have unlike units" if scale == "standard" else "one array has one unit"
        choices.append(Choice("scale", scale, reason))
    if project:
        reason = f"rows of over {MOST_PLAIN_FEATURES:,} features are projected on their principal components"
        choices.append(Choice("components", COMPONENTS, reason))
    return Plan(
        strategy=strategy,
        block_shape=blocks_for(layout, most, options.top).shape,
        sample_size=n_rows if strategy == "exact" else min(sample_size, n_rows),
        batch_size=min(batch_size, n_rows),
        summary_size=sample_size if streams else min(summary, sample_size),
        sampling=options.sampling if strategy in _USED_BY["sampling"] else "uniform",
        prototypes=options.prototypes if streams else "summary",
        standard=scale == "standard",
        project=project,
        seed=options.seed,
        choices=tuple(choices),
    )


def _strategy(options: Options, layout: Layout, core: Core, sample_size: int) -> tuple[str, list[Choice]]:
    asked, n_rows = options.strategy, layout.n_rows
    if core.takes_dissimilarities:
        if asked not in ("auto", "exact") or options.scale == "standard" or n_rows != layout.n_features:
            raise InputError(
                "A precomputed matrix must be square, and is clustered whole as it is: use --strategy exact "
                f"and --scale none. This input is {n_rows:,} × {layout.n_features:,}."
            )
        return "exact", [Choice("strategy", "exact", "a precomputed matrix cannot be sampled")]
    if asked == "approx" and not (isinstance(core, Refinable) and core.refinable):
        raise InputError(
            f"The approx strategy needs a kernel core with a feature map, which {core.name} is not. "
            "Use --algorithm kfcm, or --strategy rse, sp or online."
        )
    if asked != "auto":
        return asked, []
    if n_rows <= sample_size:
        return "exact", [
            Choice("strategy", "exact", f"all {n_rows:,} rows fit in a sample of {sample_size:,}")
        ]
    return "rse", [Choice("strategy", "rse", f"{n_rows:,} rows are more than a sample of {sample_size:,}")]
