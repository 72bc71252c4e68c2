"""From options to an open source and a planned fit, for jobs and estimators alike. Nothing is written."""

from dataclasses import dataclass
from typing import Any, Self

from bigfkc.engine.fitted import Fitted
from bigfkc.engine.hints import hints_for
from bigfkc.engine.memory import needs_of
from bigfkc.engine.plan import Plan, plan_for
from bigfkc.engine.scan import Scan
from bigfkc.engine.strategies.fitting import Fitting, Retained
from bigfkc.options import LabelOptions, Options
from bigfkc.protocol import Core, Hints
from bigfkc.retry import retried
from bigfkc.runtime.progress import log
from bigfkc.runtime.schedulers import Resources
from bigfkc.storage.blocks import Blocks
from bigfkc.storage.inputs import open_source
from bigfkc.storage.source import Selection, Source


def source_for(data: Any, options: LabelOptions) -> Source:
    named = isinstance(options.weights, str)
    selection = Selection(
        options.array, options.columns, options.feature_dim, options.weights if named else None
    )
    source = retried(open_source)(data, selection, weights=None if named else options.weights)
    for note in source.layout.notes:
        log.info(note)
    return source


@dataclass(frozen=True, eq=False)
class Setup:
    source: Source
    options: Options
    core: Core
    hints: Hints
    plan: Plan
    resources: Resources

    @classmethod
    def of(cls, data: Any, options: Options, core: Core) -> Self:
        source = source_for(data, options)
        hints = hints_for(options, core, source.layout.n_rows)
        plan = plan_for(options, source.layout, core)
        needs = needs_of(plan, source, core, options.n_clusters[1], options.top, len(hints.rows))
        return cls(source, options, core, hints, plan, Resources.of(options, needs))

    @property
    def blocks(self) -> Blocks:
        return Blocks(self.source.layout.grid, self.plan.block_shape)

    def fit(self, scan: Scan) -> tuple[Fitted, Retained | None]:
        plan = scan.once("plan", lambda: self.plan)  # a resumed run follows the plan that it began with
        return Fitting(
            scan, plan, self.core, self.options.n_clusters, self.hints, self.source.layout.n_rows
        ).run()
