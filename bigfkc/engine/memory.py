"""The memory that a run will need. Each term is a bound on what the code that it names holds at once."""

from dataclasses import replace

from bigfkc.encodings.table import most_encoded_width
from bigfkc.engine.drift.reference import compared_rows
from bigfkc.engine.learner import Learner
from bigfkc.engine.plan import (
    Plan,
    batch_sample_rows,
    calibration_rows,
    pilot_rows,
    point_bytes,
    point_width,
    tile_rows,
    written_block_bytes,
)
from bigfkc.engine.preparation import COMPONENTS, VARIABLE_GENES
from bigfkc.engine.strategies.base import KEPT_VALUES, Load
from bigfkc.engine.strategies.catalogue import strategy_of
from bigfkc.engine.strategies.sample_and_extend import SampleAndExtend
from bigfkc.metrics.statistics import MOST_MEANS
from bigfkc.options import MOST_DENSE_CLUSTERS
from bigfkc.runtime.memory import LIBRARY_BYTES, MIB, MemoryEstimate, total_bytes
from bigfkc.storage.blocks import Blocks
from bigfkc.storage.source import Layout, Source
from bigfkc.storage.texts import PIECE_ROWS

_SHORTLIST = 25  # columns of a shortlisted answer, which let its tiles grow


def labelling_memory(
    source: Source, blocks: Blocks, most_clusters: int, top: int | None, held: int = 0
) -> MemoryEstimate:
    """Estimate the memory of a label pass whose model takes `held` bytes."""
    layout, width = source.layout, point_width(source.layout)
    is_staged = source.staging_reason(blocks) is not None
    is_encoded = layout.is_mixed or layout.keeps_missing
    n_summands = layout.n_features + (most_encoded_width(layout) if is_encoded else 0)
    statistics = total_bytes(
        feature_sums=24 * min(most_clusters * n_summands, MOST_MEANS), typical_rows=600 * most_clusters
    )
    if layout.as_counts:
        projection = 40 * VARIABLE_GENES * width
    else:
        projection = 12 * layout.n_features * COMPONENTS if width < layout.n_features else 0
    task = total_bytes(
        reading=source.staged_read_bytes(blocks) if is_staged else source.read_bytes(blocks),
        numbers_and_weights=24 * blocks.rows,
        usable_rows=blocks.rows * layout.row_bytes,
        embedded_rows=2 * blocks.rows * layout.row_bytes if layout.texts else 0,
        outputs_and_their_encoding=2 * written_block_bytes(blocks, most_clusters, top),
        tile=_tile_bytes(layout, blocks, most_clusters, top, n_summands if is_encoded else 0),
        statistics=statistics,
        projection=projection,
    )
    estimating_offsets = total_bytes(
        means_in_each_cluster=2048 * len(layout.batches.levels) * width if layout.batches else 0,
        sample_and_its_memberships=batch_sample_rows(layout) * (48 * width + 1024),
    )
    return MemoryEstimate(
        libraries=LIBRARY_BYTES + layout.library_bytes,
        held=held + statistics + projection,
        fit=max(estimating_offsets, source.staging_bytes(blocks) if is_staged else 0),
        task=task,
        remedy="store the input in smaller chunks",
        copied=held if most_clusters > MOST_DENSE_CLUSTERS else 0,
    )


def _tile_bytes(layout: Layout, blocks: Blocks, most_clusters: int, top: int | None, n_encoded: int) -> int:
    """Estimate the memory of labelling one tile of rows."""
    width = point_width(layout)
    n_columns = (
        _widest_answer(most_clusters),
        most_clusters if top is None else min(most_clusters, _SHORTLIST),
    )
    labelling = total_bytes(
        points_and_answer=max(tile_rows(width, k) * (8 * width + 24 * k + 256) for k in n_columns),
        search=8 * MIB,
        encoding=16 * n_encoded * min(blocks.rows, tile_rows(width, most_clusters)),
        donors=16 * MIB if layout.keeps_missing else 0,
        normalising=_normalising_bytes(layout, blocks.rows) if layout.as_counts else 0,
    )
    if layout.texts is None:
        return labelling
    model = layout.texts.model  # a piece is embedded before any block is read
    return max(labelling, total_bytes(batch=model.batch_bytes, texts=2 * PIECE_ROWS * model.most_characters))


def _widest_answer(n_clusters: int) -> int:
    return n_clusters if n_clusters <= MOST_DENSE_CLUSTERS else _SHORTLIST


def _normalising_bytes(layout: Layout, n_rows: int) -> int:
    """Counts are normalised a tile at a time, in float64."""
    return 4 * min(n_rows * layout.row_bytes, 4096 * layout.row_bytes if layout.sparse_density else 16 * MIB)


def editing_memory(
    source: Source, blocks: Blocks, n_clusters: int, top: int | None, held: int
) -> MemoryEstimate:
    """Of a pass over a result's own arrays, whose tiles have a column for every cluster."""
    n_columns = _widest_answer(n_clusters)
    task = total_bytes(
        reading=source.read_bytes(blocks),
        numbers_and_weights=32 * blocks.rows,
        outputs_and_their_encoding=2 * written_block_bytes(blocks, n_clusters, top),
        tile=64 * n_columns * tile_rows(1, 2 * n_columns) + 8 * MIB,
        statistics=1200 * n_clusters,
    )
    return MemoryEstimate(LIBRARY_BYTES, held, fit=0, task=task, remedy="edit a result with a smaller sample")


def with_comparing(memory: MemoryEstimate, source: Source, width: int) -> MemoryEstimate:
    """A sample of the new rows is held while it merges, and then compared with twice as many fitted ones."""
    rows, each = compared_rows(width), max(point_bytes(source.layout), 4 * width)
    sample = min(rows, source.layout.n_rows) * each
    comparing = 2 * rows * (each + 8 * width) + rows * 2048
    return replace(
        memory, held=memory.held + 3 * sample, fit=max(memory.fit, comparing), task=memory.task + sample
    )


def _with_refits(memory: MemoryEstimate, plan: Plan, load: Load, n_points: int, width: int) -> MemoryEstimate:
    """A label pass keeps a sample beside the last model's own rows, and that sample is then fitted."""
    sample = n_points * load.point
    rse = SampleAndExtend().memory(
        plan, replace(load, problem=sample, fit=load.learner.memory(n_points, width))
    )
    held = max(memory.held, rse.held + min(sample, 8 * KEPT_VALUES))
    fit = max(memory.held + memory.fit, rse.held + rse.fit + min(sample, 8 * KEPT_VALUES)) - held
    task = max(memory.task, rse.task, load.learner.task_memory(n_points, width))
    return replace(memory, held=held, fit=fit, task=task)


def fitting_memory(
    plan: Plan, source: Source, learner: Learner, top: int | None, kept: int
) -> MemoryEstimate:
    """Of a fit and its label pass. `kept` points, hinted or from an earlier fit, join every problem."""
    layout, blocks = source.layout, Blocks(source.layout.grid, plan.block_shape)
    strategy, whole_rows = strategy_of(plan), learner.core.takes_dissimilarities
    width = layout.n_features if whole_rows else point_width(layout)
    each = 8 * width if whole_rows else point_bytes(layout)
    points = min(strategy.core_points(plan), layout.n_rows) + kept
    labelling = labelling_memory(source, blocks, learner.n_clusters[1], top)
    fit, step = learner.memory(points, width), learner.core.memory(points, width, learner.working_clusters)
    load = Load(layout, blocks, learner, each, points * each, fit, step, labelling.task)
    own = strategy.memory(plan, load)
    if plan.kept_size:
        own = _with_refits(own, plan, load, plan.kept_size + kept, width)
    pilot = 3 * min(pilot_rows(layout), layout.n_rows) * layout.row_bytes
    if plan.counts:  # the normalised rows, in parts and whole, beside a tile's moments
        pilot += (
            _normalising_bytes(layout, min(pilot_rows(layout), layout.n_rows))
            + 40 * VARIABLE_GENES * COMPONENTS
        )
    else:
        pilot += 40 * layout.n_features * width * plan.project
    calibrating = 3 * min(calibration_rows(width), layout.n_rows) * each * (not whole_rows)
    return replace(
        own,
        libraries=labelling.libraries,
        held=labelling.held + own.held,
        task=max(own.task, learner.task_memory(points, width)),
        fit=max(labelling.fit, own.fit, pilot * strategy.needs_pilot(plan), calibrating),
    )
