"""`online`: cluster the batches independently, on the workers, then cluster their coresets.

MERGED engine.strategies.online_medoids: `online` as published: each batch is clustered on its own, and then all their medoids are.
"""

import math

import numpy as np

from bigfkc.engine.learner import Learner
from bigfkc.engine.preparation import Preparation
from bigfkc.engine.reading import BlockRange
from bigfkc.engine.sampling import Draw
from bigfkc.engine.scan import Scan, keyed_rng
from bigfkc.engine.strategies.base import Fitting
from bigfkc.engine.strategies.coresets import carried_forward, condensed_batches, reduce_as_tree
from bigfkc.engine.strategies.streaming import Batching, Medoids, Passed, Streamed, Streaming
from bigfkc.neighbours.k_means import coreset_of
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


class OnlineMedoids(Medoids, Online):
    def carried_through(self, scan: Scan, how: Batching, draw: Draw) -> Passed:
        nodes, rows = reduce_as_tree(scan, "clustering batches", how, _leaf, _merge, how.batch_size, draw)
        data = nodes[0]
        for number, node in enumerate(nodes[1:]):
            data = Coreset.joined([_merge(how, (-2, number, data)), node])
        return data, how.pilot, rows


def _leaf(how: Batching, block_range: BlockRange) -> Coreset | None:
    data = None
    for position, batch in how.batches(block_range):
        found = how.reduced(batch, how.pilot, *position)[0]
        data = found if data is None else _merge(how, (-1, position[0], Coreset.joined([data, found])))
    return data


def _merge(how: Batching, item: tuple[int, int, Coreset]) -> Coreset:
    """Prototypes are only clustered again once there are more than a batch of them."""
    level, first, union = item
    if len(union) <= how.batch_size:
        return union
    parts = np.array_split(np.arange(len(union)), math.ceil(len(union) / (2 * how.batch_size)))
    return Coreset.joined([how.reduced(union[p], how.pilot, first, int(p[0]), level + 3)[0] for p in parts])
