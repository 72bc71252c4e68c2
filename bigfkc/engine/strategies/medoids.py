"""What `sp` and `online` share as published: raw batches, and one weighted medoid for each cluster."""

import math
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from bigfkc.engine.fitted import Fitted
from bigfkc.engine.learner import Learner
from bigfkc.engine.plan import Plan
from bigfkc.engine.preparation.chain import Preparation
from bigfkc.engine.reading import BlockRange
from bigfkc.engine.sampling import Draw
from bigfkc.engine.scan import Scan
from bigfkc.engine.stages import OnDriver
from bigfkc.engine.strategies.base import Fitting, Sizes
from bigfkc.engine.strategies.streaming import Streamed, Streaming
from bigfkc.engine.strategies.tree import raw_rows_draw
from bigfkc.model import Model
from bigfkc.notes import Notes
from bigfkc.numerics.coreset import Coreset
from bigfkc.options import Options
from bigfkc.runtime.executor import check_stopped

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
