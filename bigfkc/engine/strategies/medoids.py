"""`sp` and `online` as published: raw batches, and one weighted medoid for each cluster."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from bigfkc.engine.learner import Learner
from bigfkc.engine.plan import Plan, point_bytes
from bigfkc.engine.preparation import Preparation
from bigfkc.engine.reading import BlockRange, no_usable_rows
from bigfkc.engine.scan import Scan
from bigfkc.engine.strategies.tree import reduce_as_tree
from bigfkc.model import Model
from bigfkc.numerics.coreset import Coreset
from bigfkc.runtime.executor import check_stopped

_Carried = tuple[Coreset | None, Model | None]  # the medoids plus the batch that is next; the last solution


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
                yield (index, span.start), Coreset.of_rows(self.preparation(batch.values), batch.weights)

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


def single_pass(scan: Scan, plan: Plan, how: Batching) -> tuple[Model, Coreset]:
    """The fold is serial, but it runs where the data is read."""
    initial: _Carried = None, how.pilot
    data, model = scan.fold(
        "folding",
        initial,
        work=_fold,
        shared=lambda carried: (how, carried),
        absorb=lambda _, results: results[0],
        width=1,
    )
    if data is None:
        raise no_usable_rows(scan.source)
    return how.learner.final(scan, data, model, representative=False), data


def _fold(context: tuple[Batching, _Carried], block_range: BlockRange) -> _Carried:
    how, (data, model) = context
    for position, batch in how.batches(block_range):
        if data is not None:
            data, model = how.reduced(data, model, *position)
        data = batch if data is None else Coreset.joined([data, batch])
    return data, model


def online(scan: Scan, plan: Plan, how: Batching) -> tuple[Model, Coreset]:
    leaf_bytes = plan.batch_size * point_bytes(scan.source.layout)
    data, *others = reduce_as_tree(scan, "clustering batches", how, _leaf, _merge, leaf_bytes)
    for number, node in enumerate(others):
        data = Coreset.joined([_merge(how, (-2, number, data)), node])
    return how.learner.final(scan, data, how.pilot, representative=False), data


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
