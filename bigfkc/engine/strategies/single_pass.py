"""`sp`: fold over the batches in order. The core runs on the carried coreset plus the next, warm-started.

MERGED engine.strategies.single_pass_medoids: `sp` as published: each batch is clustered with the medoids of the one before.
"""

from dataclasses import dataclass, replace
from typing import Self

from bigfkc.engine.learner import Learner, OnDriver
from bigfkc.engine.preparation import Preparation
from bigfkc.engine.reading import BlockRange, no_usable_rows
from bigfkc.engine.sampling import Draw, run_and_sample
from bigfkc.engine.scan import Pass, Scan, keyed_rng
from bigfkc.engine.strategies.base import Fitting
from bigfkc.engine.strategies.coresets import carried_forward, condensed_batches, within_clusters
from bigfkc.engine.strategies.streaming import Batching, Medoids, Passed, Streamed, Streaming
from bigfkc.model import Model
from bigfkc.numerics.coreset import Coreset


class SinglePass(Streaming):
    name = "sp"
    refits = True

    def streamed(self, fitting: Fitting, learner: Learner, preparation: Preparation) -> Streamed:
        scan, plan = fitting.scan, fitting.plan
        batches, rows = condensed_batches(scan, plan, preparation, learner.working_clusters)
        done, data, model = scan.checkpoints.load("fold") or (1, batches[0], None)
        scan.progress.begin("folding", len(batches), done)
        for number in range(done, len(batches)):
            data, model = carried_forward(learner, data, model, plan.sample_size, number, OnDriver(scan))
            data = Coreset.joined([data, batches[number]])
            scan.checkpoints.save("fold", (number + 1, data, model))
            scan.progress.advance(1)
        model = learner.final(scan, data, model)
        return model, within_clusters(data, model, plan.sample_size, keyed_rng(plan.seed, "summary")), rows


_Carried = tuple[Coreset | None, Model | None]  # the medoids plus the batch that is next; the last solution


class SinglePassMedoids(Medoids):
    name = "sp"

    def carried_through(self, scan: Scan, how: Batching, draw: Draw) -> Passed:
        (data, model), rows = run_and_sample(scan, _SinglePass(how, (None, how.pilot)), draw)
        if data is None:
            raise no_usable_rows(scan.source)
        return data, model, rows


@dataclass(frozen=True, eq=False)
class _SinglePass(Pass[_Carried, _Carried]):
    """Each batch needs the one before, so one task runs at a time. It still runs where the data is read."""

    phase = "folding"

    how: Batching
    carried: _Carried

    def start(self) -> _Carried:
        return self.carried

    def for_workers(self, state: _Carried) -> Self:
        return replace(self, carried=state)

    def map(self, block_range: BlockRange) -> _Carried:
        data, model = self.carried
        for position, batch in self.how.batches(block_range):
            if data is not None:
                data, model = self.how.reduced(data, model, *position)
            data = batch if data is None else Coreset.joined([data, batch])
        return data, model

    def combine(self, state: _Carried, parts: list[_Carried]) -> _Carried:
        return parts[0]

    def tasks_per_wave(self, scan: Scan) -> int:
        return 1
