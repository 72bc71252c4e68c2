"""What `sp` and `online` share: every row is read in one pass, and the core sees bounded batches.

MERGED engine.strategies.medoids: What `sp` and `online` share as published: raw batches, and one weighted medoid for each cluster.
"""

import math
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from bigfkc.engine.fitted import Fitted
from bigfkc.engine.learner import Learner, OnDriver
from bigfkc.engine.plan import Plan, calibration_rows, point_width
from bigfkc.engine.preparation import Preparation, UnitLength
from bigfkc.engine.reading import BlockRange
from bigfkc.engine.sampling import Draw
from bigfkc.engine.scan import WAVE_BYTES, WAVE_TASKS, Scan
from bigfkc.engine.strategies.base import Fitting, Load, Sizes, Strategy, unfitted_preparation
from bigfkc.engine.strategies.coresets import FAN_IN, TreeSizes, raw_rows_draw
from bigfkc.model import Model
from bigfkc.notes import Notes
from bigfkc.numerics.coreset import Coreset
from bigfkc.options import Options
from bigfkc.runtime.executor import check_stopped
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


_BATCH_ROWS, _ROWS_PER_MEDOID = 1000, 5

Passed = tuple[Coreset, Model | None, Coreset | None]  # the last points, a model to start from, raw rows


@dataclass(frozen=True, eq=False)
class Batching:
    preparation: Preparation
    learner: Learner
    batch_size: int
    pilot: Model | None  # its width and m hold for every batch, since a batch may be one corner of the data

    def batches(self, block_range: BlockRange) -> Iterator[tuple[tuple[int, int], Coreset]]:
        for index, block in block_range:
            rows = block.weighty()
            size = math.ceil(len(rows) / math.ceil(len(rows) / self.batch_size)) if len(rows) else 1
            for span, batch in rows.tiles(size):
                yield (index, span.start), Coreset.of_rows(self.preparation.of(batch), batch.weights)

    def reduced(self, data: Coreset, start: Model | None, *position: int) -> tuple[Coreset, Model | None]:
        check_stopped()
        model = self.learner.step(data, start, *position, representative=False)
        return (data.merged(), start) if model is None else (medoids(data, model), model)


def medoids(data: Coreset, model: Model) -> Coreset:
    """For each cluster its nearest point, with the weight Σ w u. No point serves two clusters."""
    d2, u = model.evaluate(data.points)
    free, chosen = np.ones(len(data), bool), []
    for column in d2.T[: len(data)]:
        chosen.append(np.where(free, column, np.inf).argmin() if free.any() else column.argmin())
        free &= (data.points != data.points[chosen[-1]]).any(axis=1)
    weights = (data.weights @ u)[: len(chosen)]
    weights = np.maximum(weights * (data.weights.sum() / weights.sum()), 1e-9 * data.weights.min())
    return Coreset.of_rows(data.points[chosen], weights)


class Medoids(Streaming):
    prototypes = "medoids"
    representative = False
    clusters_in_tasks = clusters_while_reading = True

    @abstractmethod
    def carried_through(self, scan: Scan, how: Batching, draw: Draw) -> Passed:
        """The pass over the data."""

    def streamed(self, fitting: Fitting, learner: Learner, preparation: Preparation) -> Streamed:
        scan, plan, pilot, counting = fitting.scan, fitting.plan, fitting.pilot()[1], Notes()
        few = pilot[:: -(-len(pilot) // self.core_points(plan))]
        if learner.n_clusters[0] < learner.n_clusters[1]:  # k medoids cannot tell whether k is right
            k, counting = learner.counted(scan, few.reweighted(scan.source.layout.n_rows / len(few)))
            learner = replace(learner, n_clusters=(k, k))
        first = scan.once("pilot model", lambda: learner.step(few, None, stages=OnDriver(scan)))
        how = Batching(preparation, learner, plan.batch_size, first)
        data, start, rows = self.carried_through(scan, how, raw_rows_draw(scan, plan.seed, preparation))
        return learner.final(scan, data, start, representative=False).noting(counting), data, rows

    def sizes(self, options: Options, defaults: Sizes) -> tuple[int, int, int]:
        coreset = options.sample_size or defaults.coreset
        batch = min(defaults.coreset, max(_BATCH_ROWS, _ROWS_PER_MEDOID * options.cluster_range[0]))
        return coreset, options.batch_size or batch, coreset

    def needs_pilot(self, plan: Plan) -> bool:
        return True

    def most_clusters(self, plan: Plan) -> int:
        return plan.batch_size // _ROWS_PER_MEDOID

    def carried(self, old: Fitted, rng: np.random.Generator) -> Coreset:
        return medoids(old.summary, old.model)
