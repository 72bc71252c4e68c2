"""`--dry-run`: the plan, and an estimate of its time.

MERGED engine.estimate: A rough estimate of a run's time, from reading one block, and fitting and labelling a few of its rows.
"""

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
from bigfkc.engine.strategies.catalogue import strategy_of
from bigfkc.errors import TooFewRowsError
from bigfkc.numerics.coreset import Coreset
from bigfkc.protocol import Hints, Quantising
from bigfkc.runtime.local import Threads, one_blas_thread
from bigfkc.runtime.memory import usable_cores


def dry_run_report(run: Run, began: float) -> dict[str, Any]:
    assert run.learner is not None
    layout, plan, resources, strategy = run.source.layout, run.plan, run.resources, strategy_of(run.plan)
    opening, (seconds, labeller) = time.monotonic() - began, estimated(run) or (None, None)
    # Where k is to be chosen, the small fit's choice is the best guess at the size of the output.
    k = max(run.learner.n_clusters[0], labeller.model.n_clusters) if labeller else run.most_clusters
    alike = labeller and labeller.model.n_clusters == k
    row_bytes = labeller.row_bytes if labeller and alike else written_row_bytes(k, run.options.top)
    return {
        "status": "planned",
        "rows": layout.n_rows,
        "n_features": layout.n_features,
        "n_clusters": k,
        "strategy": plan.strategy,
        "algorithm": run.learner.core.name,
        "sample_size": plan.sample_size,
        "passes": strategy.passes(plan),
        "iterates": strategy.iterates,
        "refits": plan.kept_size > 0,
        "staged": run.source.staging_reason(run.blocks),
        "blocks": len(run.blocks),
        "workers": resources.workers,
        "memory_budget_bytes": resources.budget,
        "projected_memory_bytes": resources.peak,
        "output_bytes": layout.n_rows * row_bytes,
        "estimated_seconds": seconds and max(round(opening + seconds, 1), 0.1),
        "choices": [asdict(choice) for choice in plan.choices],
        "warnings": list(layout.warnings),
    }


T = TypeVar("T")

_FITTED_ROWS, _LABELLED_ROWS, _MOST_CLUSTERS = 4000, 2**15, 100
_SEARCH_SHARE = 0.2


def estimated(run: Run) -> tuple[float, Labeller] | None:
    """The run's seconds, and a labeller like the one that it will have.

    None if reading a block in place would exceed the budget, the block has too few usable rows, or its
    texts would have to be embedded first.
    """
    source, blocks, plan, resources, learner = run.source, run.blocks, run.plan, run.resources, run.learner
    assert learner is not None
    too_large = resources.needs.libraries + source.read_bytes(blocks) > resources.budget
    if too_large or source.layout.texts or learner.core.takes_dissimilarities:
        return None
    fewest, most = (min(k, _MOST_CLUSTERS) for k in learner.n_clusters)
    more = learner.n_clusters[0] / fewest  # time is taken to grow in proportion to the clusters
    if isinstance(learner.core, Quantising):  # only the search grows, and as their root
        more = 1 + _SEARCH_SHARE * (more**0.5 - 1)
    learner = replace(learner, n_clusters=(fewest, most))
    with one_blas_thread(), closing(Threads(1)) as executor:
        scan = Scan(source, blocks, executor, threads=run.threads)
        middle = 0 if source.staging_reason(blocks) else (len(blocks) - 1) // 2
        block, reading = _timed(lambda: scan.block_range(middle).read(middle).weighty())
        if not len(block):
            return None
        rows = block[:: -(-len(block) // min(_FITTED_ROWS, plan.sample_size))]
        fitting = Fitting(scan, plan, learner, Hints())
        preparation, preparing = _timed(lambda: fitting.preparation(rows))
        points = Coreset.of_rows(preparation.of(rows), rows.weights)
        few = points[: max(len(points) // 8, 10 * fewest)]
        try:  # the first fit also loads or compiles code
            loading = _timed(lambda: learner.final(scan, points))[1]
            model, fit = _timed(lambda: learner.final(scan, points))
            growth = fit / _timed(lambda: learner.final(scan, few))[1]
        except TooFewRowsError:
            return None
        labeller = Labeller.of(fitting.fitted(preparation, learner, model, points, points), run.options.top)
        loading += _timed(lambda: labeller(rows[:64]))[1]
        labelling = _timed(lambda: labeller(block[:_LABELLED_ROWS]))[1] / min(len(block), _LABELLED_ROWS)
    strategy, layout = strategy_of(plan), source.layout
    workers = min(resources.workers or usable_cores(), len(blocks))
    passes = strategy.passes(plan) * reading * layout.n_rows / blocks[middle].size
    passes += more * labelling * layout.n_inside
    # A fit's time is taken to be a power of its points, from their root up to their number.
    power = min(max(math.log(growth) / math.log(max(len(points) / len(few), 2)), 0.5), 1)
    loading = max(loading - fit, 0)
    fit *= more * (min(strategy.core_points(plan), layout.n_inside) / len(points)) ** power
    return loading + preparing + fit + passes / workers, labeller


def _timed(step: Callable[[], T]) -> tuple[T, float]:
    began = time.perf_counter()
    return step(), time.perf_counter() - began
