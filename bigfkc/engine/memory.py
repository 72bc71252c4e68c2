"""The memory that a plan will need. Each term is a bound on what the code that it names holds at once."""

import math
from dataclasses import replace

from bigfkc.engine.plan import PILOT_ROWS, Plan, point_bytes, point_width, tile_rows, written_row_bytes
from bigfkc.engine.preparation import COMPONENTS
from bigfkc.engine.scan import WAVE_BYTES
from bigfkc.engine.strategies.coresets import TreeSizes
from bigfkc.engine.strategies.tree import FAN_IN
from bigfkc.metrics.statistics import MOST_MEANS
from bigfkc.protocol import Core
from bigfkc.runtime.memory import LIBRARY_BYTES, MIB, MemoryEstimate
from bigfkc.storage.blocks import Blocks
from bigfkc.storage.source import Layout, Source

_CONDENSING_BYTES = 28  # for each value of the outcome: the seeds, their index, and two float64 sums


def labelling_needs(
    source: Source, blocks: Blocks, n_clusters: int, top: int | None, held: int = 0
) -> MemoryEstimate:
    """The memory of a label pass, with `held` bytes of model."""
    layout, width = source.layout, point_width(source.layout)
    staged = source.staging_reason(blocks) is not None
    reading = source.staged_read_bytes(blocks) if staged else source.read_bytes(blocks)
    # Beside the rows as read: their numbers and weights, a copy without the missing ones, the output twice.
    block = blocks.rows * (24 + layout.row_bytes + 2 * written_row_bytes(n_clusters, top))
    tile = tile_rows(width, n_clusters) * (12 * width + 24 * n_clusters + 256) + 8 * MIB
    tallies = 24 * min(n_clusters * layout.n_features, MOST_MEANS)
    projection = 12 * layout.n_features * COMPONENTS * (width != layout.n_features)
    return MemoryEstimate(
        libraries=LIBRARY_BYTES + layout.library_bytes,
        held=held + tallies + projection,
        fit=source.staging_bytes(blocks) if staged else 0,
        task=reading + block + tile + tallies + projection,
        remedy="store the input in smaller chunks",
    )


def needs_of(
    plan: Plan, source: Source, core: Core, n_clusters: int, top: int | None, hinted: int
) -> MemoryEstimate:
    layout, blocks = source.layout, Blocks(source.layout.grid, plan.block_shape)
    width = layout.n_features if core.takes_dissimilarities else point_width(layout)
    each = 8 * width if core.takes_dissimilarities else point_bytes(layout)
    points = min(plan.core_points, layout.n_rows) + hinted
    labelling = labelling_needs(source, blocks, n_clusters, top)
    sample, fit = points * each, core.memory(points, width, n_clusters)
    if plan.streams:
        own = _streaming(plan, layout, blocks, n_clusters, sample, fit, labelling.task)
    else:
        own = _sampling(plan, core, sample, fit, labelling.task + min(sample, blocks.rows * each))
    pilot = 3 * min(PILOT_ROWS, layout.n_rows) * layout.row_bytes
    pilot += 40 * layout.n_features * width * plan.project
    return replace(
        own,
        libraries=labelling.libraries,
        held=labelling.held + own.held,
        fit=max(labelling.fit, own.fit, pilot * plan.needs_pilot),
    )


def _sampling(plan: Plan, core: Core, sample: int, fit: int, task: int) -> MemoryEstimate:
    """A pass holds the candidates, a wave's, and their union. By the fit, the union's room is free again."""
    prepared = plan.standard or core.wants_unit_rows
    kept_twice = plan.sampling == "progressive" or (plan.strategy == "exact" and prepared)
    return MemoryEstimate(
        libraries=0,
        held=sample * (2 + kept_twice),
        fit=max(fit - sample * (not kept_twice), 0),
        task=task + min(sample, WAVE_BYTES),
        remedy="use --strategy rse" if plan.strategy == "exact" else "lower --sample-size",
    )


def _streaming(
    plan: Plan, layout: Layout, blocks: Blocks, n_clusters: int, sample: int, fit: int, reading: int
) -> MemoryEstimate:
    """A pass holds the tree and a copy of it. The fold then holds the batches and copies of its points."""
    sizes, each = TreeSizes.of(plan, layout, blocks, n_clusters), point_bytes(layout)
    nodes = min(len(blocks), FAN_IN * (1 + int(math.log(len(blocks), FAN_IN))))
    tree = each * min(layout.n_rows, sizes.wanted + nodes * sizes.node(1))
    condensing = _CONDENSING_BYTES * point_width(layout)
    leaf = blocks.rows * each + condensing * min(blocks.rows, sizes.leaf(blocks.rows))
    merge = condensing * plan.sample_size + sample
    clustering = (max(fit, merge) + sample) * (plan.strategy == "online" or plan.prototypes == "medoids")
    return MemoryEstimate(
        libraries=0,
        held=2 * tree + max(2 * sample, min(tree, WAVE_BYTES)),
        fit=max(fit, merge),
        task=max(reading + leaf + clustering * (plan.prototypes == "medoids"), merge, clustering),
        remedy="lower --sample-size and --batch-size",
    )
