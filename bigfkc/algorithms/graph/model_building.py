"""Turning clustered points into a model that labels any row: its leaves, its tree and its landmarks."""

from dataclasses import dataclass, replace

import numpy as np
from scipy import sparse

from bigfkc.algorithms.graph.landmarks import (
    MAX_UNPROJECTED_FEATURES,
    N_BLENDED,
    N_VOTES,
    Landmarks,
    Projection,
)
from bigfkc.algorithms.graph.linkage import merge_by_links, merge_by_ward
from bigfkc.algorithms.graph.members import VOLUME_POWER, MicroClusters
from bigfkc.algorithms.graph.model import ConsensusModel, Familiarity, Means
from bigfkc.algorithms.graph.neighbour_graph import NeighbourGraph, Points, contract_edges
from bigfkc.algorithms.graph.selection import Votes
from bigfkc.model import ClusterTree, Trust
from bigfkc.neighbours.inverted_file import InvertedFile
from bigfkc.neighbours.k_means import split_rows
from bigfkc.notes import Choice, Notes
from bigfkc.numerics.distances import sq_differences
from bigfkc.numerics.groups import group_means, indicator_matrix
from bigfkc.stages import Stages
from bigfkc.values import Array

_MAX_LEVELS = 5
_MIN_LEVEL_RATIO = 1.8  # between the numbers of clusters in any two levels
_OVERVIEW_COUNTS = range(5, 31)  # numbers of clusters that a person can take in at once

_MAX_LANDMARKS = 2**17
_CHEAP_ROWS_PER_POINT = 4  # labelling up to this many rows for each point costs little beside the fit
_CHEAP_LANDMARKS = 2000  # this many landmarks label any number of rows quickly
_POINTS_PER_BORDER_LANDMARK = 4
_POINTS_PER_INNER_LANDMARK = 24
_INNER_SHARE = 0.95  # a point lies well inside its cluster if that has this share of its votes
_REACH_TOLERANCE = 4.0  # reaches within this factor of the median count as the median

_N_PROBES = 8
_N_QUICK_PROBES = 3
_MAX_EXACT_COORDINATES = 4  # in so few, an exact search prunes nearly everything
_MIN_SKIPPING_COORDINATES = 16  # in fewer, a row's neighbours often lie in a list whose centre is far
_FARTHEST_LIST = 1.4  # lists beyond this are skipped; see `InvertedFile`


@dataclass(frozen=True, eq=False)
class Clustering:
    """Points with their clusters."""

    points: Points
    graph: NeighbourGraph
    votes: Votes
    part_of: Array  # (n_points,): each point's micro-cluster
    layout: Array | None  # (n_micro_clusters, n_dimensions)
    trust: Trust | None
    n_finer: int  # a larger number of clusters that is worth a look, or else the present number
    notes: Notes

    @property
    def has_structure(self) -> bool:
        return self.trust is None or self.trust.structure != "none"


@dataclass(frozen=True, eq=False)
class ModelSpec:
    """What building a model needs, beside the clustering."""

    rows: Array  # as they were given, before equal ones were merged and the rest projected
    n_rows_to_label: int
    max_landmarks: int | None
    stages: Stages


def build_model(
    clustering: Clustering, spec: ModelSpec, rng: np.random.Generator, pinned: Array | None = None
) -> ConsensusModel:
    """Build the model. Each point in the mask `pinned` becomes a landmark by itself, if there is room."""
    points, votes = clustering.points, clustering.votes
    leaves = _make_leaves(clustering)
    landmarks = _make_landmarks(clustering, spec, leaves.of_points, pinned, rng)
    tree = _build_cluster_tree(clustering, leaves)
    doubt = 1 - votes.largest_shares
    means = Means.from_points(
        points.projection, spec.rows, points.row_numbers, points.data, votes.labels, doubt
    )
    return ConsensusModel(
        landmarks=landmarks,
        cluster_tree=tree,
        leaf_layout=leaves.layout,
        n_added=0,
        means=means,
        familiarity=Familiarity.fit(landmarks, points.data, rng),
        judged=clustering.trust,
        notes=_explain_projection(points.projection) + clustering.notes + _explain_landmarks(landmarks),
    )


def _make_leaves(clustering: Clustering) -> MicroClusters:
    """Cut the micro-clusters along the clusters' borders. A small piece joins its cluster's nearest leaf."""
    data = clustering.points.data
    n_parts = int(clustering.part_of.max()) + 1
    keys = clustering.votes.labels.astype(np.int64) * n_parts + clustering.part_of
    keys, piece_of, sizes = np.unique(keys, return_inverse=True, return_counts=True)
    cluster, part = np.divmod(keys, n_parts)
    piece_means = group_means(data.points, data.weights, piece_of)

    # A piece is a leaf if it holds most of its micro-cluster, or is the largest of its cluster.
    is_leaf = 2 * sizes > np.bincount(part, sizes)[part]
    joins = np.arange(len(keys))
    for pieces in np.split(np.arange(len(keys)), np.flatnonzero(np.diff(cluster)) + 1):
        is_leaf[pieces[sizes[pieces].argmax()]] = True
        leaves = pieces[is_leaf[pieces]]
        joins[pieces] = leaves[sq_differences(piece_means[pieces], piece_means[leaves]).argmin(axis=1)]
    joins[is_leaf] = np.flatnonzero(is_leaf)
    leaf_of = (np.cumsum(is_leaf) - 1)[joins][piece_of]

    means = group_means(data.points, data.weights, leaf_of)
    layout = None if clustering.layout is None else clustering.layout[part[is_leaf]]
    return MicroClusters.from_edges(leaf_of, means, contract_edges(clustering.graph.edges, leaf_of), layout)


def _build_cluster_tree(clustering: Clustering, leaves: MicroClusters) -> ClusterTree:
    """Merge the leaves of each cluster along their links, and then merge the clusters by Ward's criterion."""
    data, point_labels = clustering.points.data, clustering.votes.labels
    leaf_labels = np.zeros(len(leaves), np.int32)
    leaf_labels[leaves.of_points] = point_labels
    inner_merges = np.empty((0, 2), np.int32)
    if len(leaves) > leaf_labels.max() + 1:
        links = leaves.compute_links()
        links *= leaf_labels == leaf_labels[:, None]
        inner_merges = merge_by_links(links, leaves.volume, VOLUME_POWER).pairs
        del links
    means = group_means(data.points, data.weights, point_labels)
    outer = merge_by_ward(means, np.bincount(point_labels, data.weights))
    first_leaves = np.unique(leaf_labels, return_index=True)[1]
    merges = np.r_[inner_merges, first_leaves[outer.pairs]].astype(np.int32)
    levels = _choose_levels(outer.closeness, min(clustering.n_finer, len(leaves)))
    return ClusterTree(merges, leaf_labels, levels)


def _choose_levels(closeness: Array, n_finer: int) -> tuple[int, ...]:
    """Choose the clusters, a finer cut, and coarser cuts just before the widest jumps in Ward's criterion."""
    k = len(closeness) + 1
    coarser = (k - 1 - np.argsort(closeness[1:] / closeness[:-1], kind="stable")).tolist()
    overviews = [count for count in coarser if count in _OVERVIEW_COUNTS and count * _MIN_LEVEL_RATIO <= k]
    overview = overviews[:1] if k >= _OVERVIEW_COUNTS.stop else []
    levels = [k]
    for level in [n_finer, *overview, *coarser]:
        is_distinct = all(max(level / other, other / level) >= _MIN_LEVEL_RATIO for other in levels)
        if is_distinct and len(levels) < _MAX_LEVELS:
            levels.append(level)
    return tuple(sorted(levels))


def _make_landmarks(
    clustering: Clustering, spec: ModelSpec, leaf_of: Array, pinned: Array | None, rng: np.random.Generator
) -> Landmarks:
    """Make every point a landmark or, if there are many rows to label, pool the points into fewer."""
    data, graph, labels = clustering.points.data, clustering.graph, clustering.votes.labels
    # Stray rows near one another would seem ordinary by their own spacing, so only a marked contrast counts.
    contrast = graph.reach / np.median(graph.reach)
    reach = graph.reach / np.clip(contrast, 1 / _REACH_TOLERANCE, _REACH_TOLERANCE)
    votes = clustering.votes.shares
    limit = max(spec.max_landmarks or _MAX_LANDMARKS, clustering.votes.n_clusters)
    is_cheap = len(data) <= _CHEAP_LANDMARKS or spec.n_rows_to_label <= _CHEAP_ROWS_PER_POINT * len(data)
    are_points = is_cheap and len(data) <= limit
    if are_points:
        points, seeds = data.points, np.arange(len(data))
    else:
        is_alone = graph.is_pile if pinned is None else graph.is_pile | pinned
        group_of, seeds = _pool_points(clustering, is_alone, limit, rng, spec.stages)
        pooling = indicator_matrix(group_of, data.weights / np.bincount(group_of, data.weights)[group_of]).T
        points = group_means(data.points, data.weights, group_of)
        reach = pooling @ reach
        votes = sparse.csr_array(pooling @ votes)

    # A vote for the seed's cluster goes to the seed's leaf, and any other vote to its cluster's first leaf.
    clusters, shares = _find_top_votes(votes)
    first_leaf = leaf_of[np.unique(labels, return_index=True)[1]]
    leaves = np.where(clusters == labels[seeds, None], leaf_of[seeds, None], first_leaf[clusters])
    leaves = leaves.astype(np.int32)
    # A pile's landmark is repeated, so that its rows are each other's neighbours and not outliers.
    order = np.r_[np.arange(len(seeds)), np.flatnonzero(graph.is_pile[seeds]).repeat(N_BLENDED)][:limit]
    points = points[order]
    return Landmarks(
        projection=clustering.points.projection,
        points=points,
        lists=_index_landmarks(points, are_points, rng, spec.stages),
        reach=np.maximum(reach[order], 1e-30).astype(np.float32),
        leaves=leaves[order],
        votes=shares[order],
        are_points=are_points,
        is_quick=not are_points,
    )


def _pool_points(
    clustering: Clustering, is_alone: Array, limit: int, rng: np.random.Generator, stages: Stages
) -> tuple[Array, Array]:
    """Draw seeds, and join each point to the nearest one in its cluster. Return the groups and the seeds."""
    points, weights = clustering.points.data.points, clustering.points.data.weights
    labels = clustering.votes.labels
    sizes = np.bincount(labels)
    is_inner = clustering.votes.largest_shares >= _INNER_SHARE
    chance = 1 / np.where(is_inner, _POINTS_PER_INNER_LANDMARK, _POINTS_PER_BORDER_LANDMARK)
    chance = np.maximum(chance, (4 * N_BLENDED / sizes)[labels])
    # Inside a cluster the seeds follow the weight, so that a densely sampled rim still counts as far out.
    chance *= weights * (sizes / np.bincount(labels, weights))[labels]
    chance = np.where(is_alone, 1, np.minimum(chance, 1))
    n_seeds = min(max(int(chance.sum()), _CHEAP_LANDMARKS // 2), limit, len(points))
    keys = np.where(chance < 1, rng.random(len(points)) / chance, 0)
    keys[np.unique(labels, return_index=True)[1]] = -1  # Every cluster gets a seed.
    seeds = np.sort(np.argsort(keys, kind="stable")[:n_seeds])

    search = InvertedFile.fit(points[seeds], 4, rng, stages).build_search(points[seeds], quick=True)
    nearest = np.concatenate(stages.map(lambda part: search(part, min(4, n_seeds))[0], split_rows(points)))
    # A point prefers a seed in its cluster, and among those a seed that need not stay alone.
    preference = (labels[seeds[nearest]] == labels[:, None]) * (2 - is_alone[seeds[nearest]])
    group_of = nearest[np.arange(len(points)), preference.argmax(axis=1)]
    group_of[seeds] = np.arange(len(seeds))
    return group_of, seeds


def _find_top_votes(votes: sparse.csr_array) -> tuple[Array, Array]:
    """Return the columns of each row's `N_VOTES` largest values, and those values as shares of their sum."""
    n_rows = votes.shape[0]
    row_of = np.repeat(np.arange(n_rows), np.diff(votes.indptr))
    starts = votes.indptr[:-1]
    remaining = votes.data.astype(np.float32)
    clusters, shares = np.empty((n_rows, N_VOTES), np.int32), np.empty((n_rows, N_VOTES), np.float32)
    for rank in range(N_VOTES):
        shares[:, rank] = np.maximum.reduceat(remaining, starts)
        is_largest = remaining == shares[row_of, rank]
        entries = np.maximum.reduceat(np.where(is_largest, np.arange(len(remaining)), 0), starts)
        clusters[:, rank] = votes.indices[entries]
        remaining[entries] = 0
    return clusters, shares / shares.sum(axis=1, keepdims=True)


def _index_landmarks(
    points: Array, are_points: bool, rng: np.random.Generator, stages: Stages
) -> InvertedFile | None:
    """Return an index for searching the landmarks, or None if an exact search is quick enough."""
    if not are_points and points.shape[1] <= _MAX_EXACT_COORDINATES:
        return None
    n_probes = _N_PROBES if are_points else _N_QUICK_PROBES
    lists = InvertedFile.fit(points, n_probes, rng, stages, quick=not are_points)
    skips_far_lists = not are_points and points.shape[1] >= _MIN_SKIPPING_COORDINATES
    return replace(lists, farthest=_FARTHEST_LIST if skips_far_lists else np.inf)


def _explain_projection(projection: Projection) -> Notes:
    choices = []
    if projection.columns is not None:
        reason = "the others are flags or categories that are correlated with no other feature"
        choices.append(Choice("features used", len(projection.columns), reason))
    if projection.axes is not None:
        reason = f"rows have over {MAX_UNPROJECTED_FEATURES} features"
        choices.append(Choice("principal axes", projection.axes.shape[1], reason))
    return Notes(tuple(choices))


def _explain_landmarks(landmarks: Landmarks) -> Notes:
    if landmarks.are_points:
        reason = "every distinct point"
    else:
        reason = "close together at the clusters' borders, and few enough to label quickly"
    return Notes((Choice("landmarks", len(landmarks), reason),))
