"""The default core: `kfcm` with the graph kernel.

MERGED algorithms.graph.extension: A model taken on to new rows. Its leaves and their clusters stay, so the clusters keep their meaning.

Landmarks are added where new rows lie beyond the old ones, and retired where the data has left. A new
cluster gets a leaf of the tree.
"""

from dataclasses import dataclass, replace

import numpy as np

from bigfkc.algorithms.graph import released  # noqa: F401  (it registers migrations)
from bigfkc.algorithms.graph.landmarks import AXES, N_BLENDED, WIDEST, Landmarks
from bigfkc.algorithms.graph.model import ConsensusModel, LandmarkModel
from bigfkc.algorithms.kfcm import KFCM
from bigfkc.model import ClusterTree, Model
from bigfkc.neighbours.exact import Neighbours
from bigfkc.neighbours.k_means import coreset_of
from bigfkc.notes import Choice, Notes
from bigfkc.numerics.coreset import Coreset
from bigfkc.numerics.distances import distinct, sq_distances, sq_norms, unit_rows
from bigfkc.numerics.groups import group_means, indicator
from bigfkc.protocol import Arrivals, Problem
from bigfkc.values import Array

_M = 2.0
_MOST_LEAVES = 3000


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
            return start  # a part of the data is no ground for another graph
        from bigfkc.algorithms.graph.method import fit_model  # SciPy is slow to import

        model = fit_model(problem, self.landmarks, rng)
        if self.m:
            return replace(model, m=self.m)
        return replace(model, m=_M).noting(Notes((Choice("m", _M, "it leaves the votes as they are"),)))

    def memory(self, n_points: int, n_features: int, n_clusters: int) -> int:
        width = n_features if n_features <= WIDEST else AXES
        points_and_copies, neighbours_and_edges = 12 * width * n_points, 900 * n_points
        projecting = min(16 * n_points * n_features, 2**26)
        links_of_leaves = 12 * min(n_points, max(2 * n_clusters, 1200)) ** 2
        links_of_clusters = 48 * min(n_points, n_clusters) ** 2
        largest_step = max(projecting, links_of_leaves + links_of_clusters, self._member_memory(n_points))
        return points_and_copies + neighbours_and_edges + largest_step + 2**23

    def task_memory(self, n_points: int, n_features: int) -> int:
        width = n_features if n_features <= WIDEST else AXES
        return self._member_memory(n_points) + n_points * (400 + 4 * width)

    def _member_memory(self, n_points: int) -> int:
        return max(7 * min(n_points, _MOST_LEAVES) ** 2, 500 * n_points) + 2**23

    def sums(self, model: Model, rows: Array, weights: Array) -> Array:
        """Per cluster: Σ w x over the rows that the landmarks give it, then Σ w."""
        assert isinstance(model, ConsensusModel)
        landmarks = model.landmarks
        labels = model.tree.labels[landmarks.leaves[landmarks.locate(rows).nearest[:, 0], 0]]
        shares = indicator(labels, weights / weights.max(), model.n_clusters).T
        return weights.max() * (shares @ np.c_[landmarks.projection.framed(rows), np.ones(len(rows))])

    def refined(self, model: Model, sums: Array) -> Model:
        """The graph is the sample's, but the clusters' means become those of all the rows."""
        assert isinstance(model, ConsensusModel)
        totals = sums[:, -1:]
        means = np.where(totals > 0, sums[:, :-1] / np.maximum(totals, 1e-300), model.means.centres)
        return replace(model, means=replace(model.means, centres=means.astype(np.float32)))

    def extends(self, model: Model) -> bool:
        return isinstance(model, LandmarkModel)

    def extended(self, model: Model, arrivals: Arrivals, rng: np.random.Generator) -> Model:
        assert isinstance(model, LandmarkModel)
        return extend_model(model, arrivals, rng)


MOST_ADDED = 8192  # landmarks, over any run of updates
_MOST_AXES = 96
_ROWS_PER_LANDMARK, _FEWEST, _ALWAYS_ALLOWED = 6, 16, 64  # the last two are landmarks of one cluster
_NEIGHBOURS = 5
_FORGOTTEN = 0.05  # of a cluster's weight: its lightest rows, which decay has worn down
_DESERTED = 6.0  # a landmark's squared distance from the remembered rows, over their own spacing


def extend_model(model: LandmarkModel, arrivals: Arrivals, rng: np.random.Generator) -> LandmarkModel:
    k, n_leaves, n_added = model.n_clusters, model.tree.n_leaves, model.n_added
    model = replace(model, landmarks=(landmarks := _with_axes(model.landmarks, arrivals, k)))
    for _ in range(arrivals.n_clusters - k):
        model = _with_cluster(model, arrivals, rng)
    if arrivals.uncovered.any():
        points, reach, labels = _new_landmarks(landmarks, arrivals, rng)
        leaves = n_leaves + labels - k
        if (known := labels < k).any():
            nearest = landmarks.place(points[known], np.zeros_like(reach[known])).nearest[:, 0]
            leaves[known] = model.tree.within(landmarks.leaves[nearest, 0], labels[known])
        landmarks, n_added = landmarks.with_more(points, reach, leaves), n_added + len(points)

    cluster_of = model.tree.labels[landmarks.leaves[:, 0]]
    kept = ~_deserted(landmarks, cluster_of, arrivals) if arrivals.forgets else np.ones(len(landmarks), bool)
    added = np.flatnonzero(kept & (np.arange(len(kept)) >= len(kept) - n_added))
    kept[added] = _evenly(cluster_of[added], MOST_ADDED, rng)
    if not kept.all():
        landmarks = landmarks.only(kept)

    n_added = int(kept[added].sum())
    count = Choice("landmarks", len(landmarks), f"{n_added:,} of them came with updates")
    stale = ("landmarks", "n_clusters") if model.n_clusters > k else ("landmarks",)
    notes = replace(model.notes, choices=(*(c for c in model.notes.choices if c.name not in stale), count))
    model = model.following(arrivals.remembered, arrivals.remembered_labels)
    return replace(model, landmarks=landmarks, n_added=n_added, notes=notes)


def _with_axes(landmarks: Landmarks, arrivals: Arrivals, k: int) -> Landmarks:
    """The fitted rows' principal axes may miss the very direction in which a new cluster stands apart.

    The old landmarks lie at 0 on a further axis, so their order of distance from any row is unchanged.
    """
    projection = landmarks.projection
    if projection.axes is None or arrivals.n_clusters == k:
        return landmarks
    axes = projection.axes[:, projection.axes.any(axis=0)].astype(np.float64)
    for cluster in range(k, min(arrivals.n_clusters, k + _MOST_AXES - axes.shape[1])):
        rows, basis = projection.counted(arrivals.rows.points[arrivals.labels == cluster]), unit_rows(axes.T)
        mean = projection.frame(rows).mean(axis=0, dtype=float)
        rest = mean - (basis @ mean) @ basis
        if rest @ rest > 1e-4 * (mean @ mean):
            axes = np.c_[axes, unit_rows(rest[None]).T]
    width = max(axes.shape[1], projection.axes.shape[1])
    return replace(
        landmarks,
        projection=replace(projection, axes=_padded(axes, width)),
        points=_padded(landmarks.points, width),
        lists=landmarks.lists and replace(landmarks.lists, centres=_padded(landmarks.lists.centres, width)),
    )


def _padded(table: Array, width: int) -> Array:
    return np.ascontiguousarray(np.pad(table, ((0, 0), (0, width - table.shape[1]))), np.float32)


def _with_cluster(model: LandmarkModel, arrivals: Arrivals, rng: np.random.Generator) -> LandmarkModel:
    """The next number, as yet without landmarks."""
    k, rows, labels = model.n_clusters, arrivals.remembered, arrivals.remembered_labels
    weights = np.maximum(np.bincount(labels, rows.weights, k + 1)[: k + 1], 1e-12 * rows.weights.min())
    means, layout = _means(model.landmarks, model.tree.labels, rows, labels, k + 1), model.leaf_layout
    if layout is not None:
        places = group_means(layout, np.ones(len(layout)), model.tree.labels)
        beside = places[sq_norms(means[:k] - means[k]).argmin()]
        layout = np.r_[layout, _free_place(layout, beside, rng)].astype(np.float32)
    tree = grafted(model.tree, means, weights)
    return replace(model, leaf_layout=layout).with_cluster(tree, rows.points[labels == k])


def grafted(tree: ClusterTree, means: Array, weights: Array) -> ClusterTree:
    """The last of these clusters becomes a leaf, and the tree's other merges keep their order.

    It joins the group whose mean is nearest, once Ward's criterion prefers that to the tree's next merge.
    """
    k, step = len(means) - 1, tree.n_leaves - (len(means) - 1)
    mean, weight, means, weights = means[k], weights[k], means[:k].copy(), weights[:k].copy()
    group_of = np.arange(k)  # of each cluster; every member holds its group's mean and weight
    while True:
        gaps = sq_norms(means - mean)
        host = int(gaps.argmin())
        if step == len(tree.merges):
            break
        a, b = tree.labels[tree.merges[step]]
        next_cost = _ward(((means[a] - means[b]) ** 2).sum(), weights[a], weights[b])
        if _ward(gaps[host], weights[host], weight) <= next_cost:
            break
        members, total = np.isin(group_of, group_of[[a, b]]), weights[a] + weights[b]
        means[members] = (weights[a] * means[a] + weights[b] * means[b]) / total
        weights[members], group_of[members], step = total, group_of[a], step + 1
    joined = (tree.labels == host).argmax(), tree.n_leaves
    levels = tuple(level + (level >= tree.n_leaves - step) for level in tree.levels)
    return ClusterTree(
        np.insert(tree.merges, step, joined, axis=0), np.r_[tree.labels, k].astype(np.int32), levels
    )


def _ward(sq_distance: float, one: float, other: float) -> float:
    return sq_distance * one * other / (one + other)


def _means(landmarks: Landmarks, leaf_labels: Array, rows: Coreset, labels: Array, k: int) -> Array:
    """Of the first k clusters. One too rare to have a remembered row goes by its landmarks."""
    own = leaf_labels[landmarks.leaves[:, 0]]
    points = np.r_[landmarks.projection(rows.points)[0], landmarks.points].astype(np.float64)
    labels, weights = np.r_[labels, own], np.r_[rows.weights, np.full(len(own), 1e-9 * rows.weights.min())]
    totals = np.maximum(np.bincount(labels, weights, k), 1e-300)
    return (np.array([np.bincount(labels, weights * column, k) for column in points.T]) / totals).T[:k]


def _free_place(layout: Array, beside: Array, rng: np.random.Generator) -> Array:
    """Of some places on the map near `beside`, the one with the most room."""
    step = 0.5 * np.sqrt(sq_norms(layout - layout.mean(axis=0)).mean())
    places = beside + step * unit_rows(rng.standard_normal((32, layout.shape[1])))
    return places[[sq_distances(places, layout.astype(np.float64)).min(axis=1).argmax()]]


def _new_landmarks(
    landmarks: Landmarks, arrivals: Arrivals, rng: np.random.Generator
) -> tuple[Array, Array, Array]:
    """Their points, reaches and clusters. They are rows, or means, as the old ones are.

    In many dimensions a mean lies nearer to every row than other rows do, and would outvote them.
    """
    placed, left_out = landmarks.projection(arrivals.rows.points)
    rows, parts = Coreset(placed, arrivals.rows.weights, left_out), {}
    for cluster in np.unique(arrivals.labels[arrivals.uncovered]):
        own = rows[arrivals.uncovered & (arrivals.labels == cluster)]
        most = max(_ALWAYS_ALLOWED, len(landmarks) * len(own) // len(rows))
        if landmarks.are_points:
            parts[cluster] = own[rng.permutation(distinct(own.points))[:most]]
        else:
            parts[cluster] = coreset_of(own, min(max(len(own) // _ROWS_PER_LANDMARK, _FEWEST), most), rng, 2)
    new = Coreset.joined(list(parts.values()))
    points = new.points.astype(np.float32)
    around = Neighbours(placed)(points, min(_NEIGHBOURS + 1, len(placed)))[1][:, -1]
    reach = np.maximum(around + new.scatter, landmarks.reach.min()).astype(np.float32)
    return points, reach, np.repeat(list(parts), [len(part) for part in parts.values()])


def _deserted(landmarks: Landmarks, cluster_of: Array, arrivals: Arrivals) -> Array:
    """Those far from every row that still has weight, so that another cluster may move in.

    Weight is judged within each cluster, so one that fades as a whole keeps its ground.
    """
    rows, labels = arrivals.remembered, arrivals.remembered_labels
    points, deserted = landmarks.projection(rows.points)[0], np.zeros(len(landmarks), bool)
    for cluster in np.unique(labels):
        weights = np.sort(rows.weights[labels == cluster])
        least = weights[np.searchsorted(np.cumsum(weights), _FORGOTTEN * weights.sum())]
        live = points[(labels == cluster) & (rows.weights >= least)]
        live, own = live[distinct(live)], np.flatnonzero(cluster_of == cluster)
        if len(live) <= 4 * _NEIGHBOURS or len(own) <= N_BLENDED:
            continue
        search = Neighbours(live)
        spacing = search(live, _NEIGHBOURS + 1)[1][:, -1]
        nearest, d2 = search(landmarks.points[own], _NEIGHBOURS)
        # A cluster's thin parts are judged by their own spacing.
        usual = np.maximum(np.median(spacing[nearest], axis=1), np.quantile(spacing, 0.9))
        deserted[own] = d2[:, -1] > np.maximum(_DESERTED * usual, np.sort(d2[:, -1])[N_BLENDED])
    return deserted


def _evenly(labels: Array, count: int, rng: np.random.Generator) -> Array:
    """A mask that keeps at most `count`, taking from the largest classes first."""
    order = np.lexsort((rng.random(len(labels)), labels))
    ranks = np.arange(len(labels)) - np.searchsorted(labels[order], labels[order])
    kept = np.zeros(len(labels), bool)
    kept[order[np.argsort(ranks, kind="stable")[:count]]] = True
    return kept
