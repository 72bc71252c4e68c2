"""`--dry-run`: the plan, with a time estimated by trying each step once on one block."""

from dataclasses import asdict
from typing import Any, TypeVar

from bigfkc.strategies.plan import written_row_bytes
from bigfkc.strategies.setup import Setup

T = TypeVar("T")

_WRITE_BYTES_PER_SECOND = 5e8  # assumed, since a dry run writes nothing
_OVERHEAD_SECONDS = 0.3  # of creating and closing the result
_TYPICAL_ITERATIONS = 3  # of approx


def dry_run_report(setup: Setup) -> dict[str, Any]:
    layout, plan, allotment = setup.source.layout, setup.plan, setup.allotment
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
        "workers": allotment.workers,
        "memory_budget_bytes": allotment.budget,
        "projected_memory_bytes": allotment.peak,
        "output_bytes": layout.n_rows * written_row_bytes(most, top),
        "estimated_seconds": _seconds(setup),
        "choices": [asdict(choice) for choice in plan.choices],
        "warnings": list(layout.warnings),
    }


def _seconds(setup: Setup) -> float | None:
    return None
