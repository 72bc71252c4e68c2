"""`--dry-run`: the plan, with a time that is estimated by rehearsing each step on a few blocks."""

import math
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import asdict, replace
from typing import Any, TypeVar

import numpy as np
from dask.system import CPU_COUNT

from bigfkc.engine.fitted import Fitted
from bigfkc.engine.label import Labeller
from bigfkc.engine.plan import Plan, written_row_bytes
from bigfkc.engine.reading import Usable, stacked
from bigfkc.engine.run import Setup
from bigfkc.engine.scan import Scan
from bigfkc.engine.strategies.coresets import leaf_size
from bigfkc.engine.strategies.fitting import Fitting
from bigfkc.errors import TooFewRowsError
from bigfkc.numerics.centring import Centring
from bigfkc.numerics.coreset import Coreset, coreset_of
from bigfkc.numerics.neighbours import Neighbours
from bigfkc.protocol import Hints
from bigfkc.runtime.local import Threads
from bigfkc.runtime.process import one_blas_thread
from bigfkc.storage.blocks import Blocks
from bigfkc.storage.inputs import open_source
from bigfkc.values import Array

T = TypeVar("T")

_REHEARSED_BLOCKS, _PADDING_NEIGHBOURS = 4, 16
# Assumed, since a dry run writes nothing and does not iterate.
_LOCAL_BYTES_PER_SECOND, _CLOSING_SECONDS, _APPROX_PASSES = 1e9, 0.3, 6


def dry_run_report(setup: Setup, began: float) -> dict[str, Any]:
    layout, plan, resources = setup.source.layout, setup.plan, setup.resources
    most, top = setup.options.n_clusters[1], setup.options.top
    return {
        "status": "planned",
        "rows": layout.n_rows,
        "n_features": layout.n_features,
        "strategy": plan.strategy,
        "algorithm": setup.core.name,
        "sample_size": plan.sample_size,
        "passes": plan.passes,
        "staged": setup.source.staging_reason(setup.blocks),
        "blocks": len(setup.blocks),
        "workers": resources.workers,
        "memory_budget_bytes": resources.budget,
        "projected_memory_bytes": resources.peak,
        "output_bytes": layout.n_rows * written_row_bytes(most, top),
        "estimated_seconds": _seconds(setup, time.monotonic() - began),
        "choices": [asdict(choice) for choice in plan.choices],
        "warnings": list(layout.warnings),
    }


def _seconds(setup: Setup, opening: float) -> float | None:
    """None if the rehearsal would not fit in the budget, or its blocks hold too few usable rows."""
    source, blocks, plan, resources = setup.source, setup.blocks, setup.plan, setup.resources
    if resources.needs.libraries + source.read_bytes(blocks) > resources.budget:
        return None
    staged, layout = source.staging_reason(blocks) is not None, source.layout
    indices = np.unique(
        np.linspace(0, len(blocks) - 1, 1 if staged else _REHEARSED_BLOCKS, endpoint=False).astype(int)
    )
    with one_blas_thread(), closing(Threads(1)) as executor:
        scan = Scan(source, blocks, executor)
        quota = math.ceil(_rehearsed_points(setup) / len(indices))
        parts, reads, block = [], [], None
        for index in indices.tolist():
            rows, seconds = _timed(lambda i=index: scan.block_range(i).read(i))  # type: ignore[misc]
            reads.append(seconds / blocks[index].size)
            parts.append(rows[np.arange(0, len(rows), 1 + len(rows) // (quota + 1))].values)
            if block is None or len(rows) > len(block):
                block, size = rows, blocks[index].size
        assert block is not None
        if not len(block):
            return None
        few = _in_memory(scan, stacked(parts))
        try:
            if plan.project:
                fitted, fitting = _rehearsed_projection(setup, few if staged else scan)
            else:
                fitted, fitting = _rehearsed_fit(setup, few, plan)
        except TooFewRowsError:
            return None
        labeller = Labeller.of(fitted, setup.options.top)
        loading = _timed(lambda: labeller(block[:64]))[1]
        labelling = _timed(lambda: labeller(block))[1] / size
        condensing = _condensing(setup, fitted, block) / size if plan.streams else 0.0

    reading, staging = float(np.median(reads)), 0.0
    if staged:
        staging = reading * size * layout.n_rows / max(size, math.prod(layout.chunks))
        reading = layout.row_bytes / _LOCAL_BYTES_PER_SECOND
    writing = written_row_bytes(fitted.n_clusters, setup.options.top) / _LOCAL_BYTES_PER_SECOND
    per_row = plan.passes * reading + condensing + labelling + writing
    if plan.strategy == "approx":
        per_row += _APPROX_PASSES * (reading + 3 * labelling)
    if plan.project and not plan.streams:  # every row that is a candidate for a while is projected too
        share = plan.sample_size / layout.n_rows
        per_row += labelling * share * (1 - math.log(share))
    workers = min(resources.workers or CPU_COUNT, len(blocks))
    if resources.scheduler in ("threads", "processes"):
        workers = min(workers, CPU_COUNT)
    return round(
        opening + staging + fitting + loading + layout.n_rows * per_row / workers + _CLOSING_SECONDS, 1
    )


def _rehearsed_points(setup: Setup) -> int:
    plan = setup.plan
    return min(max(plan.core_points, 3 * plan.batch_size * plan.streams), setup.source.layout.n_rows)


def _rehearsed_fit(setup: Setup, few: Scan, plan: Plan) -> tuple[Fitted, float]:
    """The real strategy on about as many rows as its core will see, and that time scaled to the real run."""
    n_rows, n_few = setup.source.layout.n_rows, few.source.layout.n_rows
    strategy = "rse" if plan.strategy == "approx" else plan.strategy
    (fitted, _), seconds = _timed(_fitting(setup, few, replace(plan, strategy=strategy)).run)
    # The published methods run the core on every row; the others on a fixed number.
    seen = n_rows if plan.prototypes == "medoids" else max(n_few, min(plan.core_points, n_rows))
    return fitted, seconds * seen / n_few


def _rehearsed_projection(setup: Setup, scan: Scan) -> tuple[Fitted, float]:
    """A few blocks of wide rows are too few to scale a time from, so the core gets a padded pilot."""
    (preparation, pilot), piloting = _timed(_fitting(setup, scan, setup.plan).piloted)
    padded = _in_memory(scan, _padded(pilot.points, _rehearsed_points(setup)))
    fitted, fitting = _rehearsed_fit(setup, padded, replace(setup.plan, project=False, standard=False))
    fitted = replace(fitted, preparation=preparation, n_features=setup.source.layout.n_features)
    return fitted, piloting + fitting


def _padded(points: Array, size: int) -> Array:
    """The points, and up to `size` in all that lie between neighbours, so that the clusters stay apart."""
    rng, framed, extra = np.random.default_rng(0), Centring.of(points)(points), max(size - len(points), 0)
    nearest = Neighbours(framed)(framed, min(_PADDING_NEIGHBOURS, len(points)))[0]
    ends = rng.integers(len(points), size=extra)
    others = nearest[ends, rng.integers(nearest.shape[1], size=extra)]
    between = points[ends] + rng.random((extra, 1), np.float32) * (points[others] - points[ends])
    return np.concatenate([points, between])


def _in_memory(scan: Scan, values: Any) -> Scan:
    grid = values.shape[:1]
    return replace(scan, source=open_source(values), blocks=Blocks(grid, grid))


def _fitting(setup: Setup, scan: Scan, plan: Plan) -> Fitting:
    return Fitting(scan, plan, setup.core, setup.options.n_clusters, Hints(), setup.source.layout.n_rows)


def _condensing(setup: Setup, fitted: Fitted, block: Usable) -> float:
    size, rng = leaf_size(setup.blocks, fitted.n_clusters), np.random.default_rng(0)
    return _timed(lambda: coreset_of(Coreset.of_rows(fitted.preparation(block.values)), size, rng))[1]


def _timed(step: Callable[[], T]) -> tuple[T, float]:
    began = time.perf_counter()
    return step(), time.perf_counter() - began
