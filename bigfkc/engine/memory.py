"""The memory that a run will need. Each term is a bound on what the code that it names holds at once."""

from dataclasses import replace

from bigfkc.encodings.table import bound_encoded_width
from bigfkc.engine.drift.reference import count_compared_rows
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
from bigfkc.engine.preparation import N_COMPONENTS, N_VARIABLE_GENES
from bigfkc.engine.strategies.base import MAX_STORED_VALUES, MemoryInputs
from bigfkc.engine.strategies.catalogue import get_strategy
from bigfkc.engine.strategies.sample_and_extend import SampleAndExtend
from bigfkc.metrics.statistics import MAX_FEATURE_MEANS
from bigfkc.options import MAX_DENSE_CLUSTERS
from bigfkc.runtime.memory import LIBRARY_BYTES, MIB, MemoryEstimate, total_bytes
from bigfkc.storage.blocks import Blocks
from bigfkc.storage.source import Layout, Source
from bigfkc.storage.texts import PIECE_ROWS

_SHORTLIST_COLUMNS = 25  # A shortlisted answer is this narrow, which lets its tiles grow.


def estimate_fitting_memory(
    plan: Plan, source: Source, learner: Learner, top: int | None, n_extra_points: int
) -> MemoryEstimate:
    """Estimate a fit and its label pass.

    The extra points, which are hinted or come from an earlier fit, join every problem.
    """
    layout = source.layout
    blocks = Blocks(layout.grid, plan.block_shape)
    strategy = get_strategy(plan)
    if learner.core.takes_dissimilarities:
        width = layout.n_features
        point_size = 8 * width
        calibrating_outliers = 0
    else:
        width = point_width(layout)
        point_size = point_bytes(layout)
        calibrating_outliers = 3 * min(calibration_rows(width), layout.n_rows) * point_size
    n_points = min(strategy.count_core_points(plan), layout.n_rows) + n_extra_points
    labelling = estimate_labelling_memory(source, blocks, learner.n_clusters[1], top)
    final_fit = learner.memory(n_points, width)
    interim_fit = learner.core.memory(n_points, width, learner.working_clusters)
    problem = n_points * point_size
    load = MemoryInputs(layout, blocks, learner, point_size, problem, final_fit, interim_fit, labelling.task)
    fitting = strategy.memory(plan, load)
    if plan.kept_size:
        fitting = _add_refit_memory(fitting, plan, load, plan.kept_size + n_extra_points, width)
    pilot = _estimate_pilot_bytes(plan, layout, width) if strategy.needs_pilot(plan) else 0
    return replace(
        fitting,
        libraries=labelling.libraries,
        held=labelling.held + fitting.held,
        task=max(fitting.task, learner.task_memory(n_points, width)),
        fit=max(labelling.fit, fitting.fit, pilot, calibrating_outliers),
    )


def estimate_labelling_memory(
    source: Source, blocks: Blocks, max_clusters: int, top: int | None, held: int = 0
) -> MemoryEstimate:
    """Estimate the memory of a label pass whose model takes `held` bytes."""
    layout = source.layout
    width = point_width(layout)
    is_staged = source.staging_reason(blocks) is not None
    is_encoded = layout.is_mixed or layout.keeps_missing
    n_summands = layout.n_features + (bound_encoded_width(layout) if is_encoded else 0)
    statistics = total_bytes(
        feature_sums=24 * min(max_clusters * n_summands, MAX_FEATURE_MEANS), typical_rows=600 * max_clusters
    )
    if layout.as_counts:
        projection = 40 * N_VARIABLE_GENES * width
    else:
        projection = 12 * layout.n_features * N_COMPONENTS if width < layout.n_features else 0
    task = total_bytes(
        reading=source.staged_read_bytes(blocks) if is_staged else source.read_bytes(blocks),
        numbers_and_weights=24 * blocks.rows,
        summed_counts=blocks.rows * layout.row_bytes if layout.as_counts else 0,
        usable_rows=blocks.rows * layout.row_bytes,
        embedded_rows=2 * blocks.rows * layout.row_bytes if layout.texts else 0,
        outputs_and_their_encoding=2 * written_block_bytes(blocks, max_clusters, top),
        tile=_estimate_tile_bytes(layout, blocks, max_clusters, top, n_summands if is_encoded else 0),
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
        copied=held if max_clusters > MAX_DENSE_CLUSTERS else 0,
    )


def estimate_editing_memory(
    source: Source, blocks: Blocks, n_clusters: int, top: int | None, held: int
) -> MemoryEstimate:
    """Estimate a pass over a result's own arrays, whose tiles have a column for every cluster."""
    n_columns = _count_answer_columns(n_clusters)
    task = total_bytes(
        reading=source.read_bytes(blocks),
        numbers_and_weights=32 * blocks.rows,
        outputs_and_their_encoding=2 * written_block_bytes(blocks, n_clusters, top),
        tile=64 * n_columns * tile_rows(1, 2 * n_columns) + 8 * MIB,
        statistics=1200 * n_clusters,
    )
    return MemoryEstimate(LIBRARY_BYTES, held, fit=0, task=task, remedy="edit a result with a smaller sample")


def add_drift_memory(memory: MemoryEstimate, source: Source, width: int) -> MemoryEstimate:
    """Add a sample of new rows, which is held while it merges and compared with twice as many fitted rows."""
    n_rows = count_compared_rows(width)
    point_size = max(point_bytes(source.layout), 4 * width)
    sample = min(n_rows, source.layout.n_rows) * point_size
    comparing = total_bytes(fitted_rows=2 * n_rows * (point_size + 8 * width), scratch=2048 * n_rows)
    return replace(
        memory, held=memory.held + 3 * sample, fit=max(memory.fit, comparing), task=memory.task + sample
    )


def _add_refit_memory(
    memory: MemoryEstimate, plan: Plan, load: MemoryInputs, n_points: int, width: int
) -> MemoryEstimate:
    """Add the sample that a label pass keeps beside the last model's own rows, and the fit on that sample."""
    sample = n_points * load.point
    refit_load = replace(load, problem=sample, fit=load.learner.memory(n_points, width))
    refit = SampleAndExtend().memory(plan, refit_load)
    last_model_rows = min(sample, 8 * MAX_STORED_VALUES)
    held = max(memory.held, refit.held + last_model_rows)
    peak = max(memory.held + memory.fit, refit.held + refit.fit + last_model_rows)
    task = max(memory.task, refit.task, load.learner.task_memory(n_points, width))
    return replace(memory, held=held, fit=peak - held, task=task)


def _estimate_pilot_bytes(plan: Plan, layout: Layout, width: int) -> int:
    """Estimate the memory of reading the pilot and fitting a preparation to it."""
    n_rows = min(pilot_rows(layout), layout.n_rows)
    rows = 3 * n_rows * layout.row_bytes
    if plan.counts:  # The normalised rows are held in parts and whole, beside a tile's moments.
        normalising = _estimate_normalising_bytes(layout, n_rows)
        return total_bytes(rows=rows, normalising=normalising, axes=40 * N_VARIABLE_GENES * N_COMPONENTS)
    return total_bytes(rows=rows, axes=40 * layout.n_features * width if plan.project else 0)


def _estimate_tile_bytes(
    layout: Layout, blocks: Blocks, max_clusters: int, top: int | None, n_encoded: int
) -> int:
    """Estimate the memory of labelling one tile of rows."""
    width = point_width(layout)
    widest = _count_answer_columns(max_clusters)
    shortlisted = max_clusters if top is None else min(max_clusters, _SHORTLIST_COLUMNS)
    labelling = total_bytes(
        points_and_answer=max(
            tile_rows(width, k) * (8 * width + 24 * k + 256) for k in (widest, shortlisted)
        ),
        search=8 * MIB,
        encoding=16 * n_encoded * min(blocks.rows, tile_rows(width, max_clusters)),
        donors=16 * MIB if layout.keeps_missing else 0,
        normalising=_estimate_normalising_bytes(layout, blocks.rows) if layout.as_counts else 0,
    )
    if layout.texts is None:
        return labelling
    model = layout.texts.model  # Texts are embedded before any block is read, so the two never add up.
    return max(labelling, total_bytes(batch=model.batch_bytes, texts=2 * PIECE_ROWS * model.max_characters))


def _count_answer_columns(n_clusters: int) -> int:
    return n_clusters if n_clusters <= MAX_DENSE_CLUSTERS else _SHORTLIST_COLUMNS


def _estimate_normalising_bytes(layout: Layout, n_rows: int) -> int:
    """Estimate the memory of normalising counts, which is done a tile at a time, in float64."""
    tile = 4096 * layout.row_bytes if layout.sparse_density else 16 * MIB
    return 4 * min(n_rows * layout.row_bytes, tile)
