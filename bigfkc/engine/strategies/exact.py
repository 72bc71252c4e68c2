"""`exact`: the sample is every row."""

from dataclasses import dataclass, replace

import numpy as np

from bigfkc.engine.plan import Plan
from bigfkc.engine.strategies.base import Fitting, Load, Sizes
from bigfkc.engine.strategies.sample_and_extend import SampleAndExtend
from bigfkc.numerics.coreset import Coreset
from bigfkc.options import Options
from bigfkc.runtime.memory import MemoryEstimate
from bigfkc.storage.blocks import Box
from bigfkc.storage.source import Layout, Rows, Source
from bigfkc.values import Array


class Exact(SampleAndExtend):
    name = "exact"
    options = ()
    sees_all_rows = True

    def sizes(self, options: Options, defaults: Sizes) -> tuple[int, int, int]:
        return defaults.n_rows, *super().sizes(options, defaults)[1:]

    def passes(self, plan: Plan) -> int:
        return 1 + plan.prepares_first + plan.batches

    def memory(self, plan: Plan, load: Load) -> MemoryEstimate:
        return replace(super().memory(plan, load), remedy="use --strategy rse")

    def retained(self, fitting: Fitting, rows: Coreset, numbers: Array) -> Source | None:
        layout = fitting.scan.source.layout
        return (
            None if fitting.plan.prepares_first or layout.weighted else Retained(layout, rows.points, numbers)
        )


@dataclass(frozen=True, eq=False)
class Retained(Source):
    """The rows that `exact` has already read, so that labelling them does not read the input again."""

    layout: Layout
    values: Array
    numbers: Array

    def read(self, box: Box) -> Rows:
        wanted = box.row_numbers(self.layout.grid)
        at = np.minimum(np.searchsorted(self.numbers, wanted), len(self.numbers) - 1)
        values = self.values[at]
        return Rows(values, inside=self.numbers[at] == wanted)
