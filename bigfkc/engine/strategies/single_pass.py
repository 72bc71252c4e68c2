"""`sp`: fold over the batches in order. The core runs on the carried coreset plus the next, warm-started."""

from bigfkc.engine.learner import Learner
from bigfkc.engine.preparation.chain import Preparation
from bigfkc.engine.scan import keyed_rng
from bigfkc.engine.stages import OnDriver
from bigfkc.engine.strategies.base import Fitting
from bigfkc.engine.strategies.coresets import carried_forward, condensed_batches, within_clusters
from bigfkc.engine.strategies.streaming import Streamed, Streaming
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
