"""The default core, `kfcm` with the graph kernel. It fits a model by `fit_model`, and extends it to new rows.

When a model is extended, its leaves and their clusters stay, so the clusters keep their meaning. Landmarks
are added where new rows lie beyond the old ones, and retired where the data has left. A new cluster becomes a
leaf of the tree.
"""

from dataclasses import dataclass, replace

import numpy as np

from bigfkc.algorithms.graph import released  # noqa: F401  (it registers migrations)
from bigfkc.algorithms.graph.landmarks import MAX_UNPROJECTED_FEATURES, N_AXES, N_BLENDED, Landmarks
from bigfkc.algorithms.graph.model import ConsensusModel, LandmarkModel
from bigfkc.algorithms.kfcm import KFCM
from bigfkc.model import ClusterTree, Model
from bigfkc.neighbours.exact import Neighbours
from bigfkc.neighbours.k_means import build_coreset
from bigfkc.notes import Choice, Notes
from bigfkc.numerics.coreset import Coreset
from bigfkc.numerics.distances import find_distinct_rows, normalise_rows, sq_distances, sq_norms
from bigfkc.numerics.groups import group_means, indicator_matrix
from bigfkc.protocol import NewRows, Problem
from bigfkc.values import Array

_DEFAULT_M = 2.0
_MAX_MICRO_CLUSTERS = 3000  # in one member
_OVERHEAD_BYTES = 2**23

# Extending a model.
MAX_ADDED_LANDMARKS = 8192  # landmarks, over any run of updates
_MAX_AXES = 96
_ROWS_PER_LANDMARK = 6
_MIN_NEW_LANDMARKS = 16  # for one cluster
_MIN_LANDMARK_QUOTA = 64  # a cluster may gain this many, however small its share of the new rows is
_N_NEIGHBOURS = 5
_FORGOTTEN_SHARE = 0.05  # of a cluster's weight: its lightest rows, which decay has worn down
_DESERTED_RATIO = 6.0  # a deserted landmark's squared distance from the remembered rows, over their spacing


@dataclass(frozen=True, kw_only=True)
class GraphFCM(KFCM):
    kernels = ("graph",)

    @property
    def sample_size(self) -> int:
        return 100_000

    @property
    def chooses_n_clusters(self) -> bool:
        return True

    @property
    def accepted_hints(self) -> frozenset[str]:
        return frozenset({"known_labels"})

    def fit(self, problem: Problem, *, start: Model | None, rng: np.random.Generator) -> Model:
        if start and not problem.representative and start.n_clusters == problem.n_clusters:
            return start  # One part of the data is no reason to build another graph.
        from bigfkc.algorithms.graph.method import fit_model  # SciPy is slow to import.

        model = fit_model(problem, self.landmarks, rng)
        if self.m:
            return replace(model, m=self.m)
        choice = Choice("m", _DEFAULT_M, "it leaves the votes as they are")
        return replace(model, m=_DEFAULT_M).noting(Notes((choice,)))

    def memory(self, n_points: int, n_features: int, n_clusters: int) -> int:
        points_and_copies = 12 * _count_coordinates(n_features) * n_points
        neighbours_and_edges = 900 * n_points
        projecting = min(16 * n_points * n_features, 2**26)
        leaf_links = 12 * min(n_points, max(2 * n_clusters, 1200)) ** 2
        cluster_links = 48 * min(n_points, n_clusters) ** 2
        largest_step = max(projecting, leaf_links + cluster_links, _estimate_member_memory(n_points))
        return points_and_copies + neighbours_and_edges + largest_step + _OVERHEAD_BYTES

    def task_memory(self, n_points: int, n_features: int) -> int:
        points = 4 * _count_coordinates(n_features) * n_points
        neighbours_and_edges = 400 * n_points
        return points + neighbours_and_edges + _estimate_member_memory(n_points)

    def sums(self, model: Model, rows: Array, weights: Array) -> Array:
        """Return a row for each cluster: Σ w x over the rows that the landmarks give it, and then Σ w."""
        assert isinstance(model, ConsensusModel)
        landmarks = model.landmarks
        labels = model.tree.labels[landmarks.leaves[landmarks.locate_rows(rows).nearest[:, 0], 0]]
        shares = indicator_matrix(labels, weights / weights.max(), model.n_clusters).T
        return weights.max() * (shares @ np.c_[landmarks.projection.centre_rows(rows), np.ones(len(rows))])

    def refine(self, model: Model, sums: Array) -> Model:
        """Keep the sample's landmarks, but take the clusters' means from all the rows."""
        assert isinstance(model, ConsensusModel)
        totals = sums[:, -1:]
        means = np.where(totals > 0, sums[:, :-1] / np.maximum(totals, 1e-300), model.means.centres)
        return replace(model, means=replace(model.means, centres=means.astype(np.float32)))

    def can_extend(self, model: Model) -> bool:
        return isinstance(model, LandmarkModel)

    def extend(self, model: Model, arrivals: NewRows, rng: np.random.Generator) -> Model:
        assert isinstance(model, LandmarkModel)
        return _extend_model(model, arrivals, rng)


def _count_coordinates(n_features: int) -> int:
    return n_features if n_features <= MAX_UNPROJECTED_FEATURES else N_AXES


def _estimate_member_memory(n_points: int) -> int:
    micro_cluster_links = 7 * min(n_points, _MAX_MICRO_CLUSTERS) ** 2
    edges_and_layout = 500 * n_points
    return max(micro_cluster_links, edges_and_layout) + _OVERHEAD_BYTES


def _extend_model(model: LandmarkModel, arrivals: NewRows, rng: np.random.Generator) -> LandmarkModel:
    n_old_clusters = model.n_clusters
    model = replace(model, landmarks=_add_axes(model.landmarks, arrivals, n_old_clusters))
    for _ in range(arrivals.n_clusters - n_old_clusters):
        model = _add_cluster(model, arrivals, rng)
    if arrivals.uncovered.any():
        model = _add_landmarks(model, arrivals, n_old_clusters, rng)
    model = _retire_landmarks(model, arrivals, rng)
    model = model.adapt_to_rows(arrivals.remembered, arrivals.remembered_labels)

    stale = ("landmarks", "n_clusters") if model.n_clusters > n_old_clusters else ("landmarks",)
    choices = [choice for choice in model.notes.choices if choice.name not in stale]
    choices.append(Choice("landmarks", len(model.landmarks), f"{model.n_added:,} of them came with updates"))
    return replace(model, notes=replace(model.notes, choices=tuple(choices)))


def _add_axes(landmarks: Landmarks, arrivals: NewRows, n_old_clusters: int) -> Landmarks:
    """Add an axis towards each new cluster, since the fitted axes may miss the direction that sets it apart.

    The old landmarks lie at 0 on a new axis, so their order of distance from any row is unchanged.
    """
    projection = landmarks.projection
    if projection.axes is None or arrivals.n_clusters == n_old_clusters:
        return landmarks
    axes = projection.axes[:, projection.axes.any(axis=0)].astype(np.float64)
    n_spare_axes = _MAX_AXES - axes.shape[1]
    for cluster in range(n_old_clusters, min(arrivals.n_clusters, n_old_clusters + n_spare_axes)):
        rows = arrivals.rows.points[arrivals.labels == cluster]
        mean = projection.centre_rows(rows).mean(axis=0, dtype=float)
        basis = normalise_rows(axes.T)
        residual = mean - (basis @ mean) @ basis
        if residual @ residual > 1e-4 * (mean @ mean):
            axes = np.c_[axes, normalise_rows(residual[None]).T]
    width = max(axes.shape[1], projection.axes.shape[1])

    def widen(table: Array) -> Array:
        return np.ascontiguousarray(np.pad(table, ((0, 0), (0, width - table.shape[1]))), np.float32)

    return replace(
        landmarks,
        projection=replace(projection, axes=widen(axes)),
        points=widen(landmarks.points),
        lists=landmarks.lists and replace(landmarks.lists, centres=widen(landmarks.lists.centres)),
    )


def _add_cluster(model: LandmarkModel, arrivals: NewRows, rng: np.random.Generator) -> LandmarkModel:
    """Add the cluster with the next number. It has no landmarks yet."""
    k = model.n_clusters
    rows, labels = arrivals.remembered, arrivals.remembered_labels
    weights = np.maximum(np.bincount(labels, rows.weights, k + 1)[: k + 1], 1e-12 * rows.weights.min())
    means = _compute_cluster_means(model, rows, labels, k + 1)
    layout = model.leaf_layout
    if layout is not None:
        cluster_layout = group_means(layout, np.ones(len(layout)), model.tree.labels)
        nearest_cluster = sq_norms(means[:k] - means[k]).argmin()
        spot = _find_free_spot(layout, cluster_layout[nearest_cluster], rng)
        layout = np.r_[layout, spot].astype(np.float32)
    tree = graft_cluster(model.tree, means, weights)
    return replace(model, leaf_layout=layout).with_cluster(tree, rows.points[labels == k])


def _compute_cluster_means(model: LandmarkModel, rows: Coreset, labels: Array, k: int) -> Array:
    """Return the means of the first k clusters. One that is too rare to have a row takes its landmarks'."""
    landmarks = model.landmarks
    points = np.r_[landmarks.projection(rows.points)[0], landmarks.points].astype(np.float64)
    labels = np.r_[labels, model.tree.labels[landmarks.leaves[:, 0]]]
    weights = np.r_[rows.weights, np.full(len(landmarks), 1e-9 * rows.weights.min())]
    totals = np.maximum(np.bincount(labels, weights, k), 1e-300)
    sums = np.array([np.bincount(labels, weights * column, k) for column in points.T])
    return (sums / totals).T[:k]


def _find_free_spot(layout: Array, near: Array, rng: np.random.Generator) -> Array:
    """Try some spots in the layout around `near`, and return the one with the most room, as one row."""
    radius = 0.5 * np.sqrt(sq_norms(layout - layout.mean(axis=0)).mean())
    spots = near + radius * normalise_rows(rng.standard_normal((32, layout.shape[1])))
    room = sq_distances(spots, layout.astype(np.float64)).min(axis=1)
    return spots[[room.argmax()]]


def graft_cluster(tree: ClusterTree, means: Array, weights: Array) -> ClusterTree:
    """Return the tree with the last of these clusters as a new leaf. The other merges keep their order.

    The leaf joins the group with the nearest mean, once Ward's criterion prefers that to the next merge.
    """
    k = len(means) - 1
    new_mean, new_weight = means[k], weights[k]
    # As the tree's merges are replayed, each cluster holds the mean and the weight of its whole group.
    means, weights = means[:k].copy(), weights[:k].copy()
    group_of = np.arange(k)
    step = tree.n_leaves - k
    while True:
        d2 = sq_norms(means - new_mean)
        host = int(d2.argmin())
        if step == len(tree.merges):
            break
        a, b = tree.labels[tree.merges[step]]
        next_cost = _compute_ward_cost(((means[a] - means[b]) ** 2).sum(), weights[a], weights[b])
        if _compute_ward_cost(d2[host], weights[host], new_weight) <= next_cost:
            break
        in_union = np.isin(group_of, group_of[[a, b]])
        total = weights[a] + weights[b]
        means[in_union] = (weights[a] * means[a] + weights[b] * means[b]) / total
        weights[in_union] = total
        group_of[in_union] = group_of[a]
        step += 1
    host_leaf = (tree.labels == host).argmax()
    merges = np.insert(tree.merges, step, (host_leaf, tree.n_leaves), axis=0)
    levels = tuple(level + 1 if level >= tree.n_leaves - step else level for level in tree.levels)
    return ClusterTree(merges, np.r_[tree.labels, k].astype(np.int32), levels)


def _compute_ward_cost(sq_distance: float, weight_a: float, weight_b: float) -> float:
    return sq_distance * weight_a * weight_b / (weight_a + weight_b)


def _add_landmarks(
    model: LandmarkModel, arrivals: NewRows, n_old_clusters: int, rng: np.random.Generator
) -> LandmarkModel:
    """Add landmarks for the uncovered rows."""
    landmarks = model.landmarks
    points, reach, labels = _choose_new_landmarks(landmarks, arrivals, rng)
    # Each new cluster has one of the last leaves. In an old cluster, the nearest landmark gives the leaf.
    leaves = model.tree.n_leaves - model.n_clusters + labels
    is_old = labels < n_old_clusters
    if is_old.any():
        nearest = landmarks.locate_points(points[is_old], np.zeros_like(reach[is_old])).nearest[:, 0]
        leaves[is_old] = model.tree.within(landmarks.leaves[nearest, 0], labels[is_old])
    landmarks = landmarks.with_points(points, reach, leaves)
    return replace(model, landmarks=landmarks, n_added=model.n_added + len(points))


def _choose_new_landmarks(
    landmarks: Landmarks, arrivals: NewRows, rng: np.random.Generator
) -> tuple[Array, Array, Array]:
    """Return the new landmarks' points, reaches and clusters. They are rows or means, as the old ones are.

    In many dimensions a mean lies nearer to every row than other rows do, and would outvote them.
    """
    projected, residuals = landmarks.projection(arrivals.rows.points)
    rows = Coreset(projected, arrivals.rows.weights, residuals)
    clusters = np.unique(arrivals.labels[arrivals.uncovered])
    parts = []
    for cluster in clusters:
        uncovered = rows[arrivals.uncovered & (arrivals.labels == cluster)]
        quota = max(_MIN_LANDMARK_QUOTA, len(landmarks) * len(uncovered) // len(rows))
        if landmarks.are_points:
            parts.append(uncovered[rng.permutation(find_distinct_rows(uncovered.points))[:quota]])
        else:
            count = max(len(uncovered) // _ROWS_PER_LANDMARK, _MIN_NEW_LANDMARKS)
            parts.append(build_coreset(uncovered, min(count, quota), rng, 2))
    new = Coreset.concatenate(parts)
    points = new.points.astype(np.float32)
    spacing = Neighbours(projected)(points, min(_N_NEIGHBOURS + 1, len(projected)))[1][:, -1]
    reach = np.maximum(spacing + new.scatter, landmarks.reach.min()).astype(np.float32)
    return points, reach, np.repeat(clusters, [len(part) for part in parts])


def _retire_landmarks(model: LandmarkModel, arrivals: NewRows, rng: np.random.Generator) -> LandmarkModel:
    """Drop the deserted landmarks, and any that updates have added beyond the limit."""
    landmarks = model.landmarks
    labels = model.tree.labels[landmarks.leaves[:, 0]]
    is_kept = ~_is_deserted(landmarks, labels, arrivals) if arrivals.forgets else np.ones(len(labels), bool)
    is_added = np.arange(len(labels)) >= len(labels) - model.n_added
    added = np.flatnonzero(is_kept & is_added)
    is_kept[added] = _sample_evenly(labels[added], MAX_ADDED_LANDMARKS, rng)
    if not is_kept.all():
        landmarks = landmarks.take_subset(is_kept)
    return replace(model, landmarks=landmarks, n_added=int(is_kept[added].sum()))


def _is_deserted(landmarks: Landmarks, landmark_labels: Array, arrivals: NewRows) -> Array:
    """Mark the landmarks that are far from every row that still has weight, so another cluster may move in.

    Weight is judged within each cluster, so a cluster that fades as a whole keeps its landmarks.
    """
    rows, labels = arrivals.remembered, arrivals.remembered_labels
    points = landmarks.projection(rows.points)[0]
    is_deserted = np.zeros(len(landmarks), bool)
    for cluster in np.unique(labels):
        weights = np.sort(rows.weights[labels == cluster])
        min_weight = weights[np.searchsorted(np.cumsum(weights), _FORGOTTEN_SHARE * weights.sum())]
        live = points[(labels == cluster) & (rows.weights >= min_weight)]
        live = live[find_distinct_rows(live)]
        in_cluster = np.flatnonzero(landmark_labels == cluster)
        if len(live) <= 4 * _N_NEIGHBOURS or len(in_cluster) <= N_BLENDED:
            continue
        search = Neighbours(live)
        spacing = search(live, _N_NEIGHBOURS + 1)[1][:, -1]
        nearest, d2 = search(landmarks.points[in_cluster], _N_NEIGHBOURS)
        # The sparse parts of a cluster are judged by their local spacing. Its nearest landmarks always stay.
        usual = np.maximum(np.median(spacing[nearest], axis=1), np.quantile(spacing, 0.9))
        limit = np.maximum(_DESERTED_RATIO * usual, np.sort(d2[:, -1])[N_BLENDED])
        is_deserted[in_cluster] = d2[:, -1] > limit
    return is_deserted


def _sample_evenly(labels: Array, count: int, rng: np.random.Generator) -> Array:
    """Return a mask that keeps at most `count` entries, and drops from the largest clusters first."""
    order = np.lexsort((rng.random(len(labels)), labels))
    ranks = np.arange(len(labels)) - np.searchsorted(labels[order], labels[order])
    is_kept = np.zeros(len(labels), bool)
    is_kept[order[np.argsort(ranks, kind="stable")[:count]]] = True
    return is_kept
