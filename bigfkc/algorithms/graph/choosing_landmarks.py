"""The landmarks that carry a partition to new rows: every point, or fewer if there are many rows."""

from dataclasses import replace

import numpy as np
from scipy import sparse

from bigfkc.algorithms.graph import tuning
from bigfkc.algorithms.graph.landmarks import N_BLENDED, N_VOTES, Landmarks
from bigfkc.algorithms.graph.partition import Partition
from bigfkc.algorithms.graph.projection import Projection
from bigfkc.algorithms.graph.request import Request
from bigfkc.neighbours.inverted_file import InvertedFile
from bigfkc.neighbours.k_means import in_parts
from bigfkc.notes import Choice
from bigfkc.numerics.groups import group_means, indicator
from bigfkc.values import Array

MOST_LANDMARKS = 2**17
_FEW_ROWS_PER_POINT = 4  # labelling so few costs little beside the fit
_FEW_POINTS = 2000  # so few landmarks label any number of rows quickly
_PROBES, _QUICK_PROBES = 8, 3
_FEW_COORDINATES = 4  # in so few, an exact search prunes nearly everything
_MANY_COORDINATES = 16  # in fewer, a row's neighbours often lie in a list whose centre is far


def landmarks_for(
    partition: Partition,
    projection: Projection,
    leaf_of: Array,
    pinned: Array | None,
    request: Request,
    rng: np.random.Generator,
) -> tuple[Landmarks, Choice]:
    """Each point in the mask `pinned` is a landmark of its own, if there is room."""
    data, k = partition.data, partition.n_clusters
    cap = max(request.landmarks or MOST_LANDMARKS, k)
    few = len(data) <= _FEW_POINTS or request.n_rows <= _FEW_ROWS_PER_POINT * len(data)
    if are_points := few and len(data) <= cap:
        points, reach, votes, seeds = data.points, partition.reach, partition.votes, np.arange(len(data))
        reason = "every distinct point"
    else:
        alone = partition.piled if pinned is None else partition.piled | pinned
        group_of, seeds = _groups(partition, alone, cap, request, rng)
        pooling = indicator(group_of, 1 / np.bincount(group_of)[group_of]).T
        points = group_means(data.points, data.weights, group_of)
        reach, votes = pooling @ partition.reach, sparse.csr_array(pooling @ partition.votes)
        reason = "close together at the clusters' borders, and few enough to label quickly"

    clusters, shares = _strongest(votes)
    own, first_leaf = leaf_of[seeds, None], leaf_of[np.unique(partition.labels, return_index=True)[1]]
    leaves = np.where(clusters == partition.labels[seeds, None], own, first_leaf[clusters]).astype(np.int32)
    # A pile's rows are each other's neighbours, and no outliers.
    repeats = np.r_[np.arange(len(seeds)), np.flatnonzero(partition.piled[seeds]).repeat(N_BLENDED)][:cap]
    points, n_probes = points[repeats], _PROBES if are_points else _QUICK_PROBES
    lists = None
    if are_points or points.shape[1] > _FEW_COORDINATES:
        farthest = np.inf if are_points or points.shape[1] < _MANY_COORDINATES else tuning.FARTHEST_LIST
        lists = InvertedFile.of(points, n_probes, rng, request.stages, quick=not are_points)
        lists = replace(lists, farthest=farthest)
    reach = np.maximum(reach[repeats], 1e-30).astype(np.float32)
    landmarks = Landmarks(projection, points, reach, leaves[repeats], shares[repeats], lists, are_points)
    return landmarks, Choice("landmarks", len(points), reason)


def _groups(
    partition: Partition, alone: Array, cap: int, request: Request, rng: np.random.Generator
) -> tuple[Array, Array]:
    """Each point joins the nearest seed in its own cluster. Returns the groups, and the seeds."""
    points, labels, votes = partition.data.points, partition.labels, partition.votes
    inner = np.maximum.reduceat(votes.data, votes.indptr[:-1]) >= 0.95
    chance = 1 / np.where(alone, 1, np.where(inner, tuning.INNER_POINTS, tuning.BORDER_POINTS))
    chance = np.maximum(chance, np.minimum(4 * N_BLENDED / np.bincount(labels), 1)[labels])
    count = min(max(int(chance.sum()), _FEW_POINTS // 2), cap, len(points))
    keys = np.where(chance < 1, rng.random(len(points)) / chance, 0)
    keys[np.unique(labels, return_index=True)[1]] = -1
    seeds = np.sort(np.argsort(keys, kind="stable")[:count])
    find = InvertedFile.of(points[seeds], 4, rng, request.stages).over(points[seeds], quick=True)
    nearest = np.concatenate(request.stages.map(lambda part: find(part, min(4, count))[0], in_parts(points)))
    suits = (labels[seeds[nearest]] == labels[:, None]) * (2 - alone[seeds[nearest]])
    group_of = nearest[np.arange(len(points)), suits.argmax(axis=1)]
    group_of[seeds] = np.arange(len(seeds))
    return group_of, seeds


def _strongest(votes: sparse.csr_array) -> tuple[Array, Array]:
    """Each row's largest few columns, and their shares of those few."""
    rows, left = np.repeat(np.arange(votes.shape[0]), np.diff(votes.indptr)), votes.data.copy()
    shape, starts = (votes.shape[0], N_VOTES), votes.indptr[:-1]
    clusters, shares = np.empty(shape, np.int32), np.empty(shape, np.float32)
    for rank in range(N_VOTES):
        shares[:, rank] = np.maximum.reduceat(left, starts)
        at = np.maximum.reduceat(np.where(left == shares[rows, rank], np.arange(len(left)), 0), starts)
        clusters[:, rank], left[at] = votes.indices[at], 0
    return clusters, shares / shares.sum(axis=1, keepdims=True)
