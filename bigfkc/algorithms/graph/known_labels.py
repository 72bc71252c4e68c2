"""Applying known labels: they spread along the graph, and a linear classifier refines the result.

Throughout, `known` gives each point's known class, or -1. An *extra* cluster belongs to no known class.
"""

from dataclasses import replace

import numpy as np
from scipy import sparse

from bigfkc.algorithms.graph.members import MicroClusters
from bigfkc.algorithms.graph.model_building import Clustering, ModelSpec, build_model
from bigfkc.algorithms.graph.neighbour_graph import NeighbourGraph, Points, contract_edges
from bigfkc.algorithms.graph.selection import Request, Votes, keep_top_shares
from bigfkc.algorithms.graph.unlabelled import find_unclaimed_points, find_unlabelled_points
from bigfkc.errors import InputError
from bigfkc.model import ClusterTree, Trust
from bigfkc.notes import Choice, Notes
from bigfkc.numerics.distances import sq_differences
from bigfkc.numerics.groups import group_means, indicator_matrix, renumber_groups
from bigfkc.values import Array

_SPREADING_RATE = 0.98  # the share of a label that passes on at each step
_SPREADING_STEPS = 30
_LEAF_SPREADING_WEIGHT = 0.2  # where the spreading among the points has a weight of 1
_N_KEPT_CLASSES = 5  # for each point, from each tile of classes
_MIN_PROBABILITY = 1e-3  # so that neither the spreading nor the classifier has a veto
_TILE_VALUES = 2**21
_MIN_WHOLE_SHARE = 0.8  # of a cluster, for a branch to count as the whole of it


def _assign_known_classes(known_labels: Array, n_points: int) -> Array:
    """Return the commonest class among each point's known rows, or -1.

    A class that is outvoted everywhere takes the point with most of its rows, if that point's class has more.
    """
    pairs, counts = np.unique(known_labels, axis=0, return_counts=True)
    pairs = pairs[np.argsort(-counts, kind="stable")]
    known_points, commonest = np.unique(pairs[:, 0], return_index=True)
    known = np.full(n_points, -1)
    known[known_points] = pairs[commonest, 1]
    for point, label in pairs[~np.isin(pairs[:, 1], known)].tolist():
        if label not in known and np.sum(known == known[point]) > 1:
            known[point] = label
    return known


def apply_known_labels(
    unsupervised: Clustering,
    points: Points,
    known_labels: Array,
    request: Request,
    spec: ModelSpec,
    rng: np.random.Generator,
) -> Clustering:
    """Return a clustering into the known classes and the extra clusters. A known label is (point, class)."""
    known = _assign_known_classes(known_labels, len(points))
    known_rows = np.bincount(known_labels[:, 0], minlength=len(points))
    # The unsupervised clustering may be of a thinned sample, so its model assigns all the points to leaves.
    data = points.data
    model = build_model(unsupervised, replace(spec, max_landmarks=None), rng)
    placement = model.landmarks.locate_points(data.points, data.scatter.astype(np.float32))
    leaf_of = model.landmarks.leaves[placement.nearest[:, 0], 0]
    graph = unsupervised.graph
    if unsupervised.points is not points:
        graph = NeighbourGraph.from_points(points.dithered_data, "steered ", rng, spec.stages)
    spread, guesses = _guess_classes(graph, known, leaf_of)
    is_unlabelled = find_unlabelled_points(model.tree, leaf_of, graph, known_rows, guesses)
    extra = _find_extra_clusters(model.tree, leaf_of, data.weights, known, is_unlabelled, request)
    votes = Votes(_compute_votes(graph, known, extra, spread, guesses))

    k = votes.n_clusters
    is_extra = extra >= 0
    trust = unsupervised.trust
    if trust:
        # Another sample would hold the same known points, so the members cannot judge a class's stability.
        stability = np.full(k, np.nan)
        hosts = model.tree.labels[leaf_of]
        stability[extra[is_extra]] = trust.stability[hosts[is_extra]]
        # Nor can they judge a cluster that only the labels set apart from the rest of its host.
        extra_shares = (
            np.bincount(hosts, data.weights * is_unlabelled)[hosts] / np.bincount(hosts, data.weights)[hosts]
        )
        stability[extra[is_extra & is_unlabelled & (extra_shares < _MIN_WHOLE_SHARE)]] = np.nan
        trust = Trust(stability, trust.structure)
    choices = [choice for choice in unsupervised.notes.choices if choice.name in ("graph", "graph points")]
    if not request.is_exact:
        n_extra = len(np.unique(extra[is_extra]))
        choices.append(Choice("n_clusters", k, f"{k - n_extra} known, and {n_extra} of no known class"))
    n_finer = max(unsupervised.n_finer, k)
    return Clustering(points, graph, votes, leaf_of, model.leaf_layout, trust, n_finer, Notes(tuple(choices)))


def _find_extra_clusters(
    tree: ClusterTree, leaf_of: Array, weights: Array, known: Array, is_unlabelled: Array, request: Request
) -> Array:
    """Return each point's extra cluster, or -1.

    They take the numbers that no class has, the heaviest first. If there are too few, the tree is cut finer.
    """
    classes = np.unique(known[known >= 0])
    n_needed = max(request.min_clusters, classes[-1] + 1) - len(classes)
    level = int(tree.labels.max()) + 1
    while True:
        group_of = tree.cut(level)[leaf_of]
        is_extra = find_unclaimed_points(group_of, known >= 0, is_unlabelled) & (known < 0)
        mass = np.bincount(group_of, weights * is_extra, level)
        if np.count_nonzero(mass) >= n_needed or level == tree.n_leaves:
            break
        level = min(level + 1 + level // 8, tree.n_leaves)
    if np.count_nonzero(mass) < n_needed:
        raise InputError(
            f"The known labels name {len(classes)} classes and leave no room for {n_needed} more clusters. "
            "Lower -k, or leave it out."
        )
    n_extra = int(np.clip(np.sum(mass > request.min_share), n_needed, request.max_clusters - len(classes)))
    heaviest = np.argsort(-mass, kind="stable")[:n_extra]
    numbers = np.full(level, -1)
    numbers[heaviest] = np.setdiff1d(np.arange(len(classes) + n_extra), classes)
    return np.where(is_extra, numbers[group_of], -1)


def _guess_classes(graph: NeighbourGraph, known: Array, leaf_of: Array) -> tuple[sparse.csr_array, Array]:
    """Return how much of each class spreads to each point, and the column of the point's likeliest."""
    is_known = known >= 0
    codes = renumber_groups(known[is_known])
    seeds = indicator_matrix(codes, 1 / np.bincount(codes)[codes])
    seeds = indicator_matrix(np.flatnonzero(is_known), n_groups=len(known)).T @ seeds
    spread = _spread_labels(graph, sparse.csc_array(seeds), renumber_groups(leaf_of))
    guesses = np.asarray(spread.argmax(axis=1))
    guesses[is_known] = codes
    return spread, guesses


def _compute_votes(
    graph: NeighbourGraph, known: Array, extra: Array, spread: sparse.csr_array, guesses: Array
) -> sparse.csr_array:
    """Keep each known point in its class, and share the others among the classes and the extra clusters."""
    k = int(max(known.max(), extra.max())) + 1
    is_known = known >= 0
    classes = np.unique(known[is_known])
    confidence = np.where(is_known, 1, spread.max(axis=1).toarray() ** 2) * (extra < 0)
    votes = _apply_classifier(graph.data.points, spread, guesses, confidence) @ indicator_matrix(
        classes, n_groups=k
    )

    def pin(votes: sparse.csr_array, labels: Array) -> sparse.csr_array:
        """Give each point wholly to its label, unless that is -1."""
        unpinned = sparse.diags_array((labels < 0).astype(np.float32))
        return sparse.csr_array(unpinned @ votes + indicator_matrix(np.maximum(labels, 0), labels >= 0, k))

    votes = pin(pin(votes, extra), known)
    votes = pin(graph.smooth_values(votes), known)
    smoothed_away = np.setdiff1d(extra[extra >= 0], np.asarray(votes.argmax(axis=1)))
    return pin(votes, np.where(np.isin(extra, smoothed_away), extra, -1))


def _spread_labels(graph: NeighbourGraph, seeds: sparse.csc_array, leaf_of: Array) -> sparse.csr_array:
    """Run Zhou's label spreading from `seeds` (n_points, n_classes). The leaves carry labels farther."""
    among_leaves = _spread_among_leaves(graph, seeds, leaf_of)
    among_points = _spread_among_points(graph, seeds)
    return sparse.csr_array(among_points + _LEAF_SPREADING_WEIGHT * among_leaves[leaf_of])


def _spread_among_leaves(graph: NeighbourGraph, seeds: sparse.csc_array, leaf_of: Array) -> sparse.csr_array:
    means = group_means(graph.data.points, graph.data.weights, leaf_of)
    leaves = MicroClusters.from_edges(leaf_of, means, contract_edges(graph.edges, leaf_of), None)
    links = leaves.compute_links().astype(np.float64)
    links[tuple(leaves.ends)] += 100 * leaves.strengths  # Proximity only matters where no edge leads.
    degrees = links.sum(axis=1)
    laplacian = np.negative(links, out=links)
    laplacian[np.diag_indices(len(links))] += degrees * (1 + 1e-4)
    scores = np.linalg.solve(laplacian, (indicator_matrix(leaf_of).T @ seeds).toarray())
    scores = np.maximum(scores - scores.min(axis=1, keepdims=True), 1e-200)
    return keep_top_shares(scores / scores.max(axis=1, keepdims=True))


def _spread_among_points(graph: NeighbourGraph, seeds: sparse.csc_array) -> sparse.csr_array:
    n_points, n_classes = seeds.shape
    scaling = sparse.diags_array(graph.edges.sum(axis=1) ** -0.5)
    step = sparse.csr_array(_SPREADING_RATE * scaling @ graph.edges @ scaling, dtype=np.float32)
    tile_width = max(8, 2 * _TILE_VALUES // n_points)
    tiles = []
    for first in range(0, n_classes, tile_width):
        scores = start = seeds[:, first : first + tile_width].toarray()
        for _ in range(_SPREADING_STEPS):
            scores = step @ scores + start
        scores[seeds.sum(axis=1) > 0] = 0
        # A class whose labels lie in a dense spot would otherwise crowd the others out.
        scores /= np.sqrt(scores.sum(axis=0)) + 1e-20
        if scores.shape[1] > _N_KEPT_CLASSES:
            scores *= scores >= np.partition(scores, -_N_KEPT_CLASSES, axis=1)[:, -_N_KEPT_CLASSES, None]
        tiles.append(sparse.csr_array(scores))
    spread = sparse.hstack(tiles, "csr")
    # Where next to nothing has arrived, it says little about which class is nearest.
    return sparse.diags_array(1 / (spread.sum(axis=1) + 0.1 * spread.sum() / n_points + 1e-30)) @ spread


def _apply_classifier(
    points: Array, spread: sparse.csr_array, guesses: Array, confidence: Array
) -> sparse.csr_array:
    """Multiply `spread` by a linear discriminant of the guesses, which counts as far as it can learn them."""
    weights = confidence / (np.bincount(guesses, confidence)[guesses] + 1e-9) + 1e-12
    means = group_means(points, weights, guesses)
    within = (points - means[guesses]) * np.sqrt(weights / weights.sum()).astype(np.float32)[:, None]
    variances, axes = np.linalg.eigh((within.T @ within).astype(np.float64))
    whitening = (axes / np.sqrt(np.abs(variances) + 0.1 * variances.mean() + 1e-20)).astype(np.float32)
    means = means @ whitening

    sample = slice(_TILE_VALUES // max(len(means), 512))
    d2 = sq_differences(points[sample] @ whitening, means)
    error_rate = np.average(d2.argmin(axis=1) != guesses[sample], weights=weights[sample])
    chance_error_rate = max(1 - 1 / len(means), 0.5)
    power = float(max(1 - error_rate / chance_error_rate, 0) ** 2)  # It is 0 at chance, as on rings.
    margin = np.median(np.diff(np.sort(d2)[:, :2])) + 1e-20 if len(means) > 1 else 1

    tile_rows = max(1, _TILE_VALUES // len(means))
    tiles = []
    for first in range(0, len(points), tile_rows):
        tile = slice(first, first + tile_rows)
        d2 = sq_differences(points[tile] @ whitening, means)
        posterior = np.exp((d2.min(axis=1, keepdims=True) - d2) * (2 / margin))
        posterior = posterior / posterior.sum(axis=1, keepdims=True) + _MIN_PROBABILITY
        tiles.append(keep_top_shares((spread[tile].toarray() + _MIN_PROBABILITY) * posterior**power))
    return sparse.vstack(tiles, "csr")
