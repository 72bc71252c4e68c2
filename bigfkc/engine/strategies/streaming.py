"""What `sp` and `online` share: every row is read in one pass, and the core sees bounded batches."""

import math
from abc import abstractmethod
from typing import ClassVar

from bigfkc.engine.fitted import Fitted
from bigfkc.engine.learner import Learner
from bigfkc.engine.plan import Plan, calibration_rows, point_width
from bigfkc.engine.preparation.chain import Preparation
from bigfkc.engine.preparation.unit_length import UnitLength
from bigfkc.engine.preparing import unfitted_preparation
from bigfkc.engine.scan import WAVE_BYTES, WAVE_TASKS
from bigfkc.engine.strategies.base import Fitting, Load, Sizes, Strategy
from bigfkc.engine.strategies.coresets import TreeSizes
from bigfkc.engine.strategies.tree import FAN_IN
from bigfkc.model import Model
from bigfkc.numerics.coreset import Coreset
from bigfkc.options import Options
from bigfkc.runtime.memory import MemoryEstimate

_CONDENSING_BYTES = 28  # for each value of the outcome: the seeds, their index, and two float64 sums

Streamed = tuple[Model, Coreset, Coreset | None]  # the model, its points, and raw rows drawn on the way


class Streaming(Strategy):
    options = ("sample_size", "batch_size", "prototypes")
    clusters_in_tasks: ClassVar[bool] = False  # whether workers run the core
    clusters_while_reading: ClassVar[bool] = False  # and do so with a block in hand

    @abstractmethod
    def streamed(self, fitting: Fitting, learner: Learner, preparation: Preparation) -> Streamed: ...

    def fit(self, fitting: Fitting) -> tuple[Fitted, None]:
        plain = unfitted_preparation(fitting.scan.source.layout)
        plain = plain.then(UnitLength()) if fitting.unit else plain
        preparation = fitting.pilot()[0] if self.needs_pilot(fitting.plan) else plain
        learner = fitting.hinted_learner(preparation)
        return fitting.fitted(preparation, learner, *self.streamed(fitting, learner, preparation)), None

    def sizes(self, options: Options, defaults: Sizes) -> tuple[int, int, int]:
        coreset = options.sample_size or defaults.coreset
        return coreset, options.batch_size or defaults.coreset, coreset

    def needs_pilot(self, plan: Plan) -> bool:
        return plan.prepares_first or plan.standard

    def core_points(self, plan: Plan) -> int:
        return plan.sample_size + plan.batch_size

    def memory(self, plan: Plan, load: Load) -> MemoryEstimate:
        """A pass holds the tree and a copy of it. The fold holds the batches and copies of its points."""
        layout, blocks, each, problem = load.layout, load.blocks, load.point, load.problem
        sizes = TreeSizes.of(plan, layout, blocks, load.learner.working_clusters)
        nodes = min(len(blocks), FAN_IN * (1 + int(math.log(len(blocks), FAN_IN))))
        tree = each * min(layout.n_rows, sizes.wanted + nodes * sizes.node(1))
        drawn = each * min(layout.n_rows, calibration_rows(point_width(layout)))
        condensing = _CONDENSING_BYTES * point_width(layout)
        leaf = blocks.rows * each + condensing * min(blocks.rows, sizes.leaf(blocks.rows)) + 2 * drawn
        merge = condensing * plan.sample_size + problem
        step = load.fit if self.clusters_while_reading else load.step  # medoids come with their final k
        clustering = (max(step, merge) + problem) * self.clusters_in_tasks
        wave = min(tree + drawn * min(len(blocks), 2 * WAVE_TASKS), WAVE_BYTES)
        return MemoryEstimate(
            libraries=0,
            held=2 * tree + drawn + max(2 * problem, wave),
            fit=max(load.fit, merge),
            task=max(load.task + leaf + clustering * self.clusters_while_reading, merge, clustering),
            remedy="lower --sample-size and --batch-size",
        )
