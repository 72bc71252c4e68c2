"""`--dry-run`: the plan, and an estimate of its time."""

import time
from dataclasses import asdict
from typing import Any

from bigfkc.engine.estimate import estimated
from bigfkc.engine.plan import written_row_bytes
from bigfkc.engine.run import Run
from bigfkc.engine.strategies.catalogue import strategy_of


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
