"""`online` clusters each batch on its own, on the workers, and then clusters what remains of them all.

`Online` keeps a coreset of each batch. `OnlineMedoids` is the published method, which keeps one weighted
medoid for each cluster of each batch.
"""

import math

import numpy as np

from bigfkc.engine.learner import Learner
from bigfkc.engine.preparation import Preparation
from bigfkc.engine.reading import BlockRange
from bigfkc.engine.sampling import Draw
from bigfkc.engine.scan import Scan, make_keyed_rng
from bigfkc.engine.strategies.base import Fitting
from bigfkc.engine.strategies.coresets import (
    WITHIN_TASK,
    NodeUnion,
    cluster_and_condense,
    condense_to_batches,
    reduce_as_tree,
)
from bigfkc.engine.strategies.streaming import (
    BatchClusterer,
    MedoidPassResult,
    MedoidStreaming,
    StreamedFit,
    Streaming,
)
from bigfkc.neighbours.k_means import build_coreset
from bigfkc.numerics.coreset import Coreset

_AFTER_TREE = -2  # The level of the driver's last merges. Like any level, it keys their randomness.


class Online(Streaming):
    """Condense the rows to a few batches, cluster and condense each of these, and cluster their union."""

    name = "online"
    refits = True
    clusters_in_tasks = True

    def fit_stream(self, fitting: Fitting, learner: Learner, preparation: Preparation) -> StreamedFit:
        scan, plan = fitting.scan, fitting.plan
        batches, rows = condense_to_batches(scan, plan, preparation, learner.working_clusters)
        parts = self.reduce_batches(scan, learner, batches, plan.sample_size)
        rng = make_keyed_rng(plan.seed, "summary")
        coreset = build_coreset(Coreset.concatenate(parts), plan.sample_size, rng, rounds=2)
        return learner.fit_final(scan, coreset), coreset, rows

    def reduce_batches(
        self, scan: Scan, learner: Learner, batches: list[Coreset], size: int
    ) -> list[Coreset]:
        """Cluster each batch on its own, and condense it to its share of `size` points."""
        n_points = sum(map(len, batches))
        items = [(number, batch, size * len(batch) // n_points) for number, batch in enumerate(batches)]
        scan.progress.begin("clustering batches", len(items))
        return list(scan.once("partials", lambda: scan.map(_reduce_batch, learner, items, lambda item: 1)))


class OnlineMedoids(MedoidStreaming, Online):
    """Reduce each batch of rows to its medoids, and then cluster all the medoids."""

    def run_pass(self, scan: Scan, clusterer: BatchClusterer, draw: Draw) -> MedoidPassResult:
        nodes, rows = reduce_as_tree(
            scan,
            "clustering batches",
            clusterer,
            _collect_medoids,
            _merge_medoids,
            clusterer.batch_size,
            draw,
        )
        medoids = nodes[0]
        for number, node in enumerate(nodes[1:]):
            medoids = _merge_medoids(clusterer, (_AFTER_TREE, number, medoids))
            medoids = Coreset.concatenate([medoids, node])
        return medoids, clusterer.pilot_model, rows


def _reduce_batch(learner: Learner, item: tuple[int, Coreset, int]) -> Coreset:
    number, batch, size = item
    size = max(size, 2 * learner.working_clusters)
    coreset, _ = cluster_and_condense(learner.condensing_learner, batch, None, size, number)
    return coreset


def _collect_medoids(clusterer: BatchClusterer, block_range: BlockRange) -> Coreset | None:
    """Return the medoids of all the batches of one task, or None if it has no usable row."""
    collected = None
    for (block_index, first_row), batch in clusterer.read_batches(block_range):
        medoids = clusterer.reduce_to_medoids(batch, clusterer.pilot_model, block_index, first_row)[0]
        if collected is None:
            collected = medoids
        else:
            collected = Coreset.concatenate([collected, medoids])
            collected = _merge_medoids(clusterer, (WITHIN_TASK, block_index, collected))
    return collected


def _merge_medoids(clusterer: BatchClusterer, union: NodeUnion) -> Coreset:
    """Cluster the medoids again, but only once there are more of them than a batch holds."""
    level, first_block, medoids = union
    if len(medoids) <= clusterer.batch_size:
        return medoids
    n_parts = math.ceil(len(medoids) / (2 * clusterer.batch_size))
    reduced = []
    for part in np.array_split(np.arange(len(medoids)), n_parts):
        position = first_block, int(part[0]), level + 3  # A random key cannot be negative, as a level can.
        reduced.append(clusterer.reduce_to_medoids(medoids[part], clusterer.pilot_model, *position)[0])
    return Coreset.concatenate(reduced)
