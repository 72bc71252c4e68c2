"""`sp` clusters the batches in file order, and carries what it has seen so far into each next fit.

Every fit starts from the solution before it. `SinglePass` carries a coreset. `SinglePassMedoids` is the
published method, which carries one weighted medoid for each cluster.
"""

from dataclasses import dataclass, replace
from typing import Self

from bigfkc.engine.learner import DriverStages, Learner
from bigfkc.engine.preparation import Preparation
from bigfkc.engine.reading import BlockRange, make_no_rows_error
from bigfkc.engine.sampling import Draw, run_and_sample
from bigfkc.engine.scan import Pass, Scan, make_keyed_rng
from bigfkc.engine.strategies.base import Fitting
from bigfkc.engine.strategies.coresets import (
    cluster_and_condense,
    condense_to_batches,
    condense_within_clusters,
)
from bigfkc.engine.strategies.streaming import (
    BatchClusterer,
    MedoidPassResult,
    MedoidStreaming,
    StreamedFit,
    Streaming,
)
from bigfkc.model import Model
from bigfkc.numerics.coreset import Coreset

# The carried medoids joined with the batch that is clustered next, and the latest solution.
_Carried = tuple[Coreset | None, Model | None]


class SinglePass(Streaming):
    """Condense the rows to a few batches on the workers, and then cluster these in turn on the driver."""

    name = "sp"
    refits = True

    def fit_stream(self, fitting: Fitting, learner: Learner, preparation: Preparation) -> StreamedFit:
        scan, plan = fitting.scan, fitting.plan
        batches, rows = condense_to_batches(scan, plan, preparation, learner.working_clusters)

        n_done, points, model = scan.checkpoints.load("fold") or (1, batches[0], None)
        scan.progress.begin("folding", len(batches), n_done)
        for number in range(n_done, len(batches)):
            points, model = cluster_and_condense(
                learner.condensing_learner, points, model, plan.sample_size, number, DriverStages(scan)
            )
            points = Coreset.concatenate([points, batches[number]])
            scan.checkpoints.save("fold", (number + 1, points, model))
            scan.progress.advance(1)

        model = learner.fit_final(scan, points, model)
        coreset = condense_within_clusters(
            points, model, plan.sample_size, make_keyed_rng(plan.seed, "summary")
        )
        return model, coreset, rows


class SinglePassMedoids(MedoidStreaming):
    """Cluster each batch of rows together with the medoids of the batch before it."""

    name = "sp"

    def run_pass(self, scan: Scan, clusterer: BatchClusterer, draw: Draw) -> MedoidPassResult:
        folding = _FoldingPass(clusterer, carried=(None, clusterer.pilot_model))
        (points, model), rows = run_and_sample(scan, folding, draw)
        if points is None:
            raise make_no_rows_error(scan.source)
        return points, model, rows


@dataclass(frozen=True, eq=False)
class _FoldingPass(Pass[_Carried, _Carried]):
    """A pass that carries the medoids from batch to batch.

    Each batch needs the one before, so only one task runs at a time. It still runs where the data is read.
    """

    phase = "folding"

    clusterer: BatchClusterer
    carried: _Carried

    def start(self) -> _Carried:
        return self.carried

    def for_workers(self, state: _Carried) -> Self:
        return replace(self, carried=state)

    def map(self, block_range: BlockRange) -> _Carried:
        points, model = self.carried
        for position, batch in self.clusterer.read_batches(block_range):
            if points is None:
                points = batch
            else:
                points, model = self.clusterer.reduce_to_medoids(points, model, *position)
                points = Coreset.concatenate([points, batch])
        return points, model

    def combine(self, state: _Carried, parts: list[_Carried]) -> _Carried:
        return parts[0]

    def tasks_per_wave(self, scan: Scan) -> int:
        return 1
