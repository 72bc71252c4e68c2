"""`--dry-run`: the plan, and a rough time from reading, fitting and labelling a part of one block."""

import math
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import asdict, replace
from typing import Any, TypeVar

from bigfkc.engine.label import Labeller
from bigfkc.engine.plan import written_row_bytes
from bigfkc.engine.run import Run
from bigfkc.engine.scan import Scan
from bigfkc.engine.strategies.base import Fitting
from bigfkc.engine.strategies.catalogue import get_strategy
from bigfkc.errors import TooFewRowsError
from bigfkc.numerics.coreset import Coreset
from bigfkc.protocol import Hints, Quantising
from bigfkc.runtime.local import Threads, one_blas_thread
from bigfkc.runtime.memory import usable_cores

T = TypeVar("T")

_FITTED_ROWS = 4000
_LABELLED_ROWS = 2**15
_MAX_TRIAL_CLUSTERS = 100
_SEARCH_SHARE = 0.2  # of the time of a codebook's pass


def report_plan(run: Run, began: float) -> dict[str, Any]:
    assert run.learner is not None
    layout, plan, resources = run.source.layout, run.plan, run.resources
    strategy = get_strategy(plan)
    opening_seconds = time.monotonic() - began
    seconds, labeller = _estimate_time(run) or (None, None)
    # Where k is to be chosen, the small fit's choice is the best guess at the size of the output.
    k = max(run.learner.n_clusters[0], labeller.model.n_clusters) if labeller else run.max_clusters
    if labeller and labeller.model.n_clusters == k:
        row_bytes = labeller.row_bytes
    else:
        row_bytes = written_row_bytes(k, run.options.top)
    return {
        "status": "planned",
        "rows": layout.n_rows,
        "n_features": layout.n_features,
        "n_clusters": k,
        "strategy": plan.strategy,
        "algorithm": run.learner.core.name,
        "sample_size": plan.sample_size,
        "passes": strategy.count_passes(plan),
        "iterates": strategy.iterates,
        "refits": plan.kept_size > 0,
        "staged": run.source.staging_reason(run.blocks),
        "blocks": len(run.blocks),
        "workers": resources.workers,
        "memory_budget_bytes": resources.budget,
        "projected_memory_bytes": resources.peak,
        "output_bytes": layout.n_rows * row_bytes,
        "estimated_seconds": seconds and max(round(opening_seconds + seconds, 1), 0.1),
        "choices": [asdict(choice) for choice in plan.choices],
        "warnings": list(layout.warnings),
    }


def _estimate_time(run: Run) -> tuple[float, Labeller] | None:
    """Return the run's seconds, and a labeller like the one that it will have.

    Returns None if reading a block in place would exceed the budget, the block has too few usable rows, or
    its texts would have to be embedded first.
    """
    source, blocks, plan, resources, learner = run.source, run.blocks, run.plan, run.resources, run.learner
    assert learner is not None
    too_large = resources.needs.libraries + source.read_bytes(blocks) > resources.budget
    if too_large or source.layout.texts or learner.core.takes_dissimilarities:
        return None
    fewest, most = (min(k, _MAX_TRIAL_CLUSTERS) for k in learner.n_clusters)
    cluster_factor = learner.n_clusters[0] / fewest  # time is taken to grow in proportion to the clusters
    if isinstance(learner.core, Quantising):  # only the search grows, and as their root
        cluster_factor = 1 + _SEARCH_SHARE * (cluster_factor**0.5 - 1)
    learner = replace(learner, n_clusters=(fewest, most))

    with one_blas_thread(), closing(Threads(1)) as executor:
        scan = Scan(source, blocks, executor, threads=run.threads)
        middle = 0 if source.staging_reason(blocks) else (len(blocks) - 1) // 2
        block, read_seconds = _time(lambda: scan.block_range(middle).read(middle).drop_zero_weights())
        if not len(block):
            return None
        rows = block[:: math.ceil(len(block) / min(_FITTED_ROWS, plan.sample_size))]
        fitting = Fitting(scan, plan, learner, Hints())
        preparation, preparation_seconds = _time(lambda: fitting.fit_preparation(rows))
        points = Coreset.from_rows(preparation.transform_rows(rows), rows.weights)
        fewer_points = points[: max(len(points) // 8, 10 * fewest)]
        try:
            cold_seconds = _time(lambda: learner.fit_final(scan, points))[
                1
            ]  # this also loads or compiles code
            model, fit_seconds = _time(lambda: learner.fit_final(scan, points))
            growth = fit_seconds / _time(lambda: learner.fit_final(scan, fewer_points))[1]
        except TooFewRowsError:
            return None
        labeller = Labeller.from_fitted(
            fitting.finish_fit(preparation, learner, model, points, points), run.options.top
        )
        cold_seconds += _time(lambda: labeller(rows[:64]))[1]
        row_seconds = _time(lambda: labeller(block[:_LABELLED_ROWS]))[1] / min(len(block), _LABELLED_ROWS)

    strategy = get_strategy(plan)
    workers = min(resources.workers or usable_cores(), len(blocks))
    pass_seconds = strategy.count_passes(plan) * read_seconds * source.layout.n_rows / blocks[middle].size
    pass_seconds += cluster_factor * row_seconds * source.layout.n_inside
    loading_seconds = max(cold_seconds - fit_seconds, 0)
    # A fit's time is taken to be a power of its points, from their root up to their number.
    power = math.log(growth) / math.log(max(len(points) / len(fewer_points), 2))
    n_points = min(strategy.count_core_points(plan), source.layout.n_inside)
    fit_seconds *= cluster_factor * (n_points / len(points)) ** min(max(power, 0.5), 1)
    return loading_seconds + preparation_seconds + fit_seconds + pass_seconds / workers, labeller


def _time(step: Callable[[], T]) -> tuple[T, float]:
    began = time.perf_counter()
    return step(), time.perf_counter() - began
