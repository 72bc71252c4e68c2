"""A run's time, from rehearsals: each pass on a few blocks, and the fit on small parts of its sample."""

import math
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import TypeVar

import numpy as np

from bigfkc.engine.fitted import Fitted
from bigfkc.engine.label import Labeller
from bigfkc.engine.plan import PILOT_ROWS
from bigfkc.engine.reading import Usable, stacked
from bigfkc.engine.run import Run
from bigfkc.engine.scan import Scan
from bigfkc.engine.strategies.base import Fitting, Rates
from bigfkc.engine.strategies.catalogue import strategy_of
from bigfkc.engine.strategies.coresets import leaf_size
from bigfkc.errors import TooFewRowsError
from bigfkc.numerics.centring import Centring
from bigfkc.numerics.coreset import Coreset, coreset_of
from bigfkc.numerics.neighbours import Neighbours
from bigfkc.protocol import Hints
from bigfkc.runtime.local import Threads
from bigfkc.runtime.memory import usable_cores
from bigfkc.runtime.process import one_blas_thread
from bigfkc.storage.blocks import Blocks
from bigfkc.storage.inputs import open_source
from bigfkc.values import Array

T = TypeVar("T")

_REHEARSED_BLOCKS, _PADDING_NEIGHBOURS = 4, 16
_SIZES, _MOST_CLUSTERS = (500, 1500, 4500, 13_500, 40_500), 100
_LAST_SECONDS = 1.0  # after a fit this long, no larger one is tried
_PROJECTED_ROWS, _LABELLED_ROWS = 512, 2**15
# Assumed, since a dry run writes nothing.
_LOCAL_BYTES_PER_SECOND, _CLOSING_SECONDS = 1e9, 0.3


def rehearsed(run: Run) -> tuple[float, Labeller] | None:
    """The run's seconds, and a labeller like the one that it will have.

    None if the rehearsal would not fit in the budget, or its blocks hold too few usable rows.
    """
    source, blocks, plan, resources = run.source, run.blocks, run.plan, run.resources
    layout, staged = source.layout, source.staging_reason(blocks) is not None
    if resources.needs.libraries + source.read_bytes(blocks) > resources.budget:
        return None
    assert run.learner is not None
    # The time of more clusters than are rehearsed is taken to grow in proportion.
    fewest, most = run.learner.n_clusters
    more = max(1, fewest / _MOST_CLUSTERS)
    learner = replace(run.learner, n_clusters=(min(fewest, _MOST_CLUSTERS), min(most, _MOST_CLUSTERS)))
    with one_blas_thread(), closing(Threads(1)) as executor:
        fitting = Fitting(Scan(source, blocks, executor, threads=run.threads), plan, learner, Hints())
        rows, block, reading = _read(fitting, 1 if staged else _REHEARSED_BLOCKS)
        if not len(rows) or (learner.core.takes_dissimilarities and len(rows) < layout.n_rows):
            return None
        pilot = rows[:: -(-len(rows) // _PROJECTED_ROWS)] if plan.project else rows
        preparation, preparing = _timed(
            lambda: fitting.preparation(pilot.values, pilot.weights, pilot.numbers)
        )
        preparing *= max(1, min(PILOT_ROWS, layout.n_rows) / len(pilot))
        try:
            fitted, fit = _fit(fitting, preparation(rows.values))
        except TooFewRowsError:
            return None
        labeller = Labeller.of(
            replace(fitted, preparation=preparation, n_features=layout.n_features), run.options.top
        )
        few = block[:_LABELLED_ROWS]
        loading = _timed(lambda: labeller(block[:64]))[1]
        labelling = _timed(lambda: labeller(few))[1] / len(few) + labeller.row_bytes / _LOCAL_BYTES_PER_SECOND
        size, rng = leaf_size(blocks, fitted.n_clusters), np.random.default_rng(0)

        def condensing() -> float:
            points = Coreset.of_rows(preparation(block.values))
            return _timed(lambda: coreset_of(points, size, rng))[1] / len(block)

        staging = reading * layout.n_rows * blocks.rows / max(blocks.rows, math.prod(layout.chunks)) * staged
        reading = layout.row_bytes / _LOCAL_BYTES_PER_SECOND if staged else reading
        per_row = strategy_of(plan).row_seconds(
            plan, Rates(reading, more * labelling, condensing), layout.n_rows
        )
    workers = min(resources.workers or usable_cores(), len(blocks))
    if resources.scheduler in ("threads", "processes"):
        workers = min(workers, usable_cores())
    once = staging + preparing + more * fit + loading + _CLOSING_SECONDS
    return once + layout.n_rows * per_row / workers, labeller


def _read(fitting: Fitting, n_blocks: int) -> tuple[Usable, Usable, float]:
    """Rows from some blocks, the fullest of those blocks, and the time to read one row."""
    scan, plan = fitting.scan, fitting.plan
    indices = np.unique(np.linspace(0, len(scan.blocks) - 1, n_blocks, endpoint=False).astype(int)).tolist()
    quota = min(strategy_of(plan).fitted_rows(plan, scan.source.layout.n_rows), _SIZES[-1]) / len(indices)
    parts, reads, fullest = [], [], None
    for index in indices:
        block, seconds = _timed(partial(scan.block_range(index).read, index))
        reads.append(seconds / scan.blocks[index].size)
        parts.append(block[np.arange(0, len(block), max(1, int(len(block) / quota)))].values)
        if fullest is None or len(block) > len(fullest):
            fullest = block
    assert fullest is not None
    values = stacked(parts)
    return (
        Usable(values, np.ones(values.shape[0]), np.arange(values.shape[0])),
        fullest,
        float(np.median(reads)),
    )


def _fit(fitting: Fitting, points: Array) -> tuple[Fitted, float]:
    """A small model, and the time of the real one, by the power of the size that the last two fits show."""
    plan = replace(fitting.plan, project=False, standard=False, sampling="uniform")
    strategy, rng = strategy_of(plan), np.random.default_rng(0)
    whole = strategy.fitted_rows(plan, fitting.scan.source.layout.n_rows)
    square = fitting.learner.core.takes_dissimilarities
    sizes = [whole] if square else sorted({min(size, whole) for size in _SIZES})
    times: list[float] = []
    for size in sizes:
        part = points if square else _padded(points[np.sort(rng.permutation(len(points))[:size])], size)
        scan = replace(fitting.scan, source=open_source(part), blocks=Blocks((size,), (size,)))
        small = replace(strategy.rehearsal(plan, size / whole), encoded_scale=None)
        (fitted, _), seconds = _timed(
            partial(strategy_of(small).fit, replace(fitting, scan=scan, plan=small))
        )
        times.append(seconds)
        if len(times) > 1 and seconds > _LAST_SECONDS:  # the first also loads compiled code
            break
    power = 1.0
    if len(times) > 2:
        power = float(
            np.clip(math.log(times[-1] / times[-2]) / math.log(size / sizes[len(times) - 2]), 0.7, 1.3)
        )
    loading = max(0.0, times[0] - times[1] * sizes[0] / sizes[1]) if len(times) > 1 else 0.0
    return fitted, loading + times[-1] * (whole / size) ** power


def _padded(points: Array, size: int) -> Array:
    """The points, and up to `size` in all that lie between neighbours, so that the clusters stay apart."""
    if (extra := size - len(points)) <= 0:
        return points
    rng, framed = np.random.default_rng(0), Centring.of(points)(points)
    nearest = Neighbours(framed)(framed, min(_PADDING_NEIGHBOURS, len(points)))[0]
    ends = rng.integers(len(points), size=extra)
    others = nearest[ends, rng.integers(len(points) > 1, nearest.shape[1], size=extra)]  # the first is itself
    between = points[ends] + rng.random((extra, 1), np.float32) * (points[others] - points[ends])
    return np.concatenate([points, between])


def _timed(step: Callable[[], T]) -> tuple[T, float]:
    began = time.perf_counter()
    return step(), time.perf_counter() - began
