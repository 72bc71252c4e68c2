"""From clustered points to a model that labels any row: its landmarks, and its tree of levels."""

from dataclasses import dataclass, replace

import numpy as np
from scipy import sparse

from bigfkc.algorithms.graph.landmarks import N_BLENDED, N_VOTES, WIDEST, Landmarks, Projection
from bigfkc.algorithms.graph.linkage import by_links, by_ward
from bigfkc.algorithms.graph.members import VOLUME_POWER, MicroClusters
from bigfkc.algorithms.graph.model import ConsensusModel, Familiarity, Means
from bigfkc.algorithms.graph.neighbour_graph import NeighbourGraph, Points, between_groups
from bigfkc.algorithms.graph.selection import Votes
from bigfkc.model import ClusterTree, Trust
from bigfkc.neighbours.inverted_file import InvertedFile
from bigfkc.neighbours.k_means import in_parts
from bigfkc.notes import Choice, Notes
from bigfkc.numerics.distances import sq_differences
from bigfkc.numerics.groups import group_means, indicator
from bigfkc.stages import Stages
from bigfkc.values import Array

_MOST_LANDMARKS = 2**17
_FEW_ROWS_PER_POINT = 4  # labelling so few costs little beside the fit
_FEW_POINTS = 2000  # so few landmarks label any number of rows quickly
_PROBES, _QUICK_PROBES = 8, 3
_FEW_COORDINATES = 4  # in so few, an exact search prunes nearly everything
_MANY_COORDINATES = 16  # in fewer, a row's neighbours often lie in a list whose centre is far
_FARTHEST_LIST = 1.4  # see `InvertedFile.farthest`
_BORDER_POINTS, _INNER_POINTS = 4, 24  # that one landmark stands for
_ALIKE_SPREAD = 4.0  # squared spacings within this factor of the median count as the median
_LEVEL_RATIO, _MOST_LEVELS = 1.8, 6
_OVERVIEW = range(5, 31)  # numbers of clusters that a person can take in at once


@dataclass(frozen=True, eq=False)
class Clustering:
    """Points with their clusters."""

    points: Points
    graph: NeighbourGraph
    votes: Votes
    part_of: Array  # (n_points,): a micro-cluster
    layout: Array | None  # of the micro-clusters
    trust: Trust | None
    n_finer: int  # a larger number of clusters that is worth a look, or else their own
    notes: Notes

    @property
    def has_structure(self) -> bool:
        return self.trust is None or self.trust.structure != "none"


@dataclass(frozen=True, eq=False)
class Labelling:
    """What a model is built for."""

    rows: Array  # as they were given, before equal ones were merged and the rest projected
    projection: Projection
    n_rows: int  # that the model will label
    most_landmarks: int | None
    stages: Stages


def build_model(
    clustering: Clustering, labelling: Labelling, rng: np.random.Generator, pinned: Array | None = None
) -> ConsensusModel:
    """Each point in the mask `pinned` is a landmark of its own, if there is room."""
    points, votes, projection = clustering.points, clustering.votes, labelling.projection
    leaves = _leaves(clustering)
    landmarks, choice = _landmarks(clustering, labelling, leaves.of_points, pinned, rng)
    return ConsensusModel(
        landmarks,
        _tree(clustering, leaves),
        leaves.layout,
        0,
        Means.of(projection, labelling.rows, points.origin, points.data, votes.labels, 1 - votes.largest),
        Familiarity.of(landmarks, points.data, rng),
        clustering.trust,
        notes=_projection_notes(projection) + clustering.notes + Notes((choice,)),
    )


def _projection_notes(projection: Projection) -> Notes:
    choices = []
    if projection.columns is not None:
        reason = "the others are flags or categories that are correlated with no other feature"
        choices.append(Choice("features used", len(projection.columns), reason))
    if projection.axes is not None:
        reason = f"rows have over {WIDEST} features"
        choices.append(Choice("principal axes", projection.axes.shape[1], reason))
    return Notes(tuple(choices))


def _leaves(clustering: Clustering) -> MicroClusters:
    """The micro-clusters, cut along the clusters' borders. A sliver joins its cluster's nearest leaf."""
    data, labels, n_parts = clustering.points.data, clustering.votes.labels, int(clustering.part_of.max()) + 1
    pieces, piece_of, sizes = np.unique(
        labels.astype(np.int64) * n_parts + clustering.part_of, return_inverse=True, return_counts=True
    )
    cluster, part = np.divmod(pieces, n_parts)
    kept, means = 2 * sizes > np.bincount(part, sizes)[part], group_means(data.points, data.weights, piece_of)
    joins = np.arange(len(pieces))
    for own in np.split(np.arange(len(pieces)), np.flatnonzero(np.diff(cluster)) + 1):
        kept[own[sizes[own].argmax()]] = True
        joins[own] = own[kept[own]][sq_differences(means[own], means[own[kept[own]]]).argmin(axis=1)]
    joins[kept] = np.flatnonzero(kept)
    leaf_of = (np.cumsum(kept) - 1)[joins][piece_of]
    means, edges = (
        group_means(data.points, data.weights, leaf_of),
        between_groups(clustering.graph.edges, leaf_of),
    )
    layout = None if clustering.layout is None else clustering.layout[part[kept]]
    return MicroClusters.of(leaf_of, means, edges, layout)


def _tree(clustering: Clustering, leaves: MicroClusters) -> ClusterTree:
    """Leaves merge along their links inside a cluster, and then clusters merge by their means."""
    data, point_labels = clustering.points.data, clustering.votes.labels
    labels = np.zeros(len(leaves), np.int32)
    labels[leaves.of_points] = point_labels
    inner = np.empty((0, 2), np.int32)
    if len(leaves) > labels.max() + 1:
        links = leaves.links()
        links *= labels == labels[:, None]
        inner = by_links(links, leaves.volume, VOLUME_POWER).pairs
        del links
    means = group_means(data.points, data.weights, point_labels)
    outer = by_ward(means, np.bincount(point_labels, data.weights))
    merges = np.r_[inner, np.unique(labels, return_index=True)[1][outer.pairs]].astype(np.int32)
    return ClusterTree(merges, labels, _levels(outer.closeness, min(clustering.n_finer, len(leaves))))


def _levels(closeness: Array, n_finer: int) -> tuple[int, ...]:
    """The clusters, a finer cut, and coarser ones before the widest jumps in Ward's criterion."""
    k = len(closeness) + 1
    jumps = (k - 1 - np.argsort(closeness[1:] / closeness[:-1], kind="stable")).tolist()
    overview = [count for count in jumps if count in _OVERVIEW and count * _LEVEL_RATIO <= k]
    levels = [k]
    for level in [n_finer, *(overview[:1] if k >= _OVERVIEW.stop else []), *jumps]:
        is_distinct = all(max(level / other, other / level) >= _LEVEL_RATIO for other in levels)
        if is_distinct and len(levels) < _MOST_LEVELS - 1:
            levels.append(level)
    return tuple(sorted(levels))


def _landmarks(
    clustering: Clustering,
    labelling: Labelling,
    leaf_of: Array,
    pinned: Array | None,
    rng: np.random.Generator,
) -> tuple[Landmarks, Choice]:
    """Every point, or fewer if there are many rows to label."""
    data, labels, piled = clustering.points.data, clustering.votes.labels, clustering.graph.piled
    # Stray rows near one another would vouch for themselves, so only a marked contrast in spacing counts.
    reach, votes = clustering.graph.reach, clustering.votes.shares
    reach = reach / np.clip(reach / np.median(reach), 1 / _ALIKE_SPREAD, _ALIKE_SPREAD)
    cap = max(labelling.most_landmarks or _MOST_LANDMARKS, clustering.votes.n_clusters)
    few = len(data) <= _FEW_POINTS or labelling.n_rows <= _FEW_ROWS_PER_POINT * len(data)
    if are_points := few and len(data) <= cap:
        points, seeds = data.points, np.arange(len(data))
        reason = "every distinct point"
    else:
        alone = piled if pinned is None else piled | pinned
        group_of, seeds = _groups(clustering, alone, cap, rng, labelling.stages)
        pooling = indicator(group_of, data.weights / np.bincount(group_of, data.weights)[group_of]).T
        points = group_means(data.points, data.weights, group_of)
        reach, votes = pooling @ reach, sparse.csr_array(pooling @ votes)
        reason = "close together at the clusters' borders, and few enough to label quickly"

    clusters, shares = _strongest(votes)
    own, first_leaf = leaf_of[seeds, None], leaf_of[np.unique(labels, return_index=True)[1]]
    leaves = np.where(clusters == labels[seeds, None], own, first_leaf[clusters]).astype(np.int32)
    # A pile's rows are each other's neighbours, and no outliers.
    repeats = np.r_[np.arange(len(seeds)), np.flatnonzero(piled[seeds]).repeat(N_BLENDED)][:cap]
    points, n_probes = points[repeats], _PROBES if are_points else _QUICK_PROBES
    lists = None
    if are_points or points.shape[1] > _FEW_COORDINATES:
        farthest = np.inf if are_points or points.shape[1] < _MANY_COORDINATES else _FARTHEST_LIST
        lists = InvertedFile.of(points, n_probes, rng, labelling.stages, quick=not are_points)
        lists = replace(lists, farthest=farthest)
    reach = np.maximum(reach[repeats], 1e-30).astype(np.float32)
    landmarks = Landmarks(
        labelling.projection,
        points,
        reach,
        leaves[repeats],
        shares[repeats],
        lists,
        are_points,
        is_quick=not are_points,
    )
    return landmarks, Choice("landmarks", len(points), reason)


def _groups(
    clustering: Clustering, alone: Array, cap: int, rng: np.random.Generator, stages: Stages
) -> tuple[Array, Array]:
    """Each point joins the nearest seed in its own cluster. Returns the groups, and the seeds."""
    points, weights, labels = (
        clustering.points.data.points,
        clustering.points.data.weights,
        clustering.votes.labels,
    )
    sizes = np.bincount(labels)
    chance = 1 / np.where(clustering.votes.largest >= 0.95, _INNER_POINTS, _BORDER_POINTS)
    chance = np.maximum(chance, (4 * N_BLENDED / sizes)[labels])
    # Inside a cluster they follow the rows, so that a rim which was sampled densely still counts as far out.
    chance *= weights * (sizes / np.bincount(labels, weights))[labels]
    chance = np.where(alone, 1, np.minimum(chance, 1))
    count = min(max(int(chance.sum()), _FEW_POINTS // 2), cap, len(points))
    keys = np.where(chance < 1, rng.random(len(points)) / chance, 0)
    keys[np.unique(labels, return_index=True)[1]] = -1
    seeds = np.sort(np.argsort(keys, kind="stable")[:count])
    find = InvertedFile.of(points[seeds], 4, rng, stages).over(points[seeds], quick=True)
    nearest = np.concatenate(stages.map(lambda part: find(part, min(4, count))[0], in_parts(points)))
    suits = (labels[seeds[nearest]] == labels[:, None]) * (2 - alone[seeds[nearest]])
    group_of = nearest[np.arange(len(points)), suits.argmax(axis=1)]
    group_of[seeds] = np.arange(len(seeds))
    return group_of, seeds


def _strongest(votes: sparse.csr_array) -> tuple[Array, Array]:
    """Each row's largest few columns, and their shares of those few."""
    rows, left = np.repeat(np.arange(votes.shape[0]), np.diff(votes.indptr)), votes.data.astype(np.float32)
    shape, starts = (votes.shape[0], N_VOTES), votes.indptr[:-1]
    clusters, shares = np.empty(shape, np.int32), np.empty(shape, np.float32)
    for rank in range(N_VOTES):
        shares[:, rank] = np.maximum.reduceat(left, starts)
        at = np.maximum.reduceat(np.where(left == shares[rows, rank], np.arange(len(left)), 0), starts)
        clusters[:, rank], left[at] = votes.indices[at], 0
    return clusters, shares / shares.sum(axis=1, keepdims=True)
