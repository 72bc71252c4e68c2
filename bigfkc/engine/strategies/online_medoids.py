"""`online` as published: each batch is clustered on its own, and then all their medoids are."""

import math

import numpy as np

from bigfkc.engine.reading import BlockRange
from bigfkc.engine.sampling import Draw
from bigfkc.engine.scan import Scan
from bigfkc.engine.strategies.medoids import Batching, Medoids, Passed
from bigfkc.engine.strategies.online import Online
from bigfkc.engine.strategies.tree import reduce_as_tree
from bigfkc.numerics.coreset import Coreset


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
