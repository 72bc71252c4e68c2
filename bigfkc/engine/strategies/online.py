"""`online`: cluster the batches independently, on the workers, then cluster their coresets."""

from bigfkc.engine.learner import Learner
from bigfkc.engine.preparation.chain import Preparation
from bigfkc.engine.scan import Scan, keyed_rng
from bigfkc.engine.strategies.base import Fitting
from bigfkc.engine.strategies.coresets import carried_forward, condensed_batches
from bigfkc.engine.strategies.streaming import Streamed, Streaming
from bigfkc.neighbours.condensing import coreset_of
from bigfkc.numerics.coreset import Coreset


class Online(Streaming):
    name = "online"
    refits = True
    clusters_in_tasks = True

    def streamed(self, fitting: Fitting, learner: Learner, preparation: Preparation) -> Streamed:
        scan, plan = fitting.scan, fitting.plan
        batches, rows = condensed_batches(scan, plan, preparation, learner.working_clusters)
        parts = self.reduced(scan, learner, batches, plan.sample_size)
        data = coreset_of(Coreset.joined(parts), plan.sample_size, keyed_rng(plan.seed, "summary"), rounds=2)
        return learner.final(scan, data), data, rows

    def reduced(self, scan: Scan, learner: Learner, batches: list[Coreset], size: int) -> list[Coreset]:
        """Each batch clustered on its own, and condensed to its share of `size`."""
        total = sum(map(len, batches))
        items = [(number, batch, size * len(batch) // total) for number, batch in enumerate(batches)]
        scan.progress.begin("clustering batches", len(items))
        return list(scan.once("partials", lambda: scan.map(_reduced, learner, items, lambda item: 1)))


def _reduced(learner: Learner, item: tuple[int, Coreset, int]) -> Coreset:
    number, batch, size = item
    return carried_forward(learner, batch, None, max(size, 2 * learner.working_clusters), number)[0]
