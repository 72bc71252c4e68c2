"""Known labels steer the clusters: they spread along the graph, and a linear classifier has its say too."""

from dataclasses import replace

import numpy as np
from scipy import sparse

from bigfkc.algorithms.graph.members import MicroClusters
from bigfkc.algorithms.graph.model_building import Clustering, Labelling, build_model
from bigfkc.algorithms.graph.neighbour_graph import NeighbourGraph, Points, between_groups
from bigfkc.algorithms.graph.selection import Request, Votes, strongest
from bigfkc.errors import InputError
from bigfkc.model import ClusterTree, Trust
from bigfkc.notes import Choice, Notes
from bigfkc.numerics.distances import sq_differences
from bigfkc.numerics.groups import group_means, indicator, without_gaps
from bigfkc.values import Array

_SPREADING, _SPREADING_STEPS = 0.98, 30  # the share of a label that passes on at each step
_FAR_SPREADING = 0.2  # the say of the labels' spread among the leaves, beside that among the points
_TILE_VALUES = 2**21
_FAINTEST = 1e-3  # so that neither opinion is a veto


def classes_of_points(places: Array, classes: Array, n_points: int) -> Array:
    """The commonest class among each point's known rows, or -1.

    A class that is outvoted everywhere gets the point that holds most of its rows, if the owner has another.
    """
    pairs, counts = np.unique(np.c_[places, classes], axis=0, return_counts=True)
    pairs, found = pairs[np.argsort(-counts, kind="stable")], np.full(n_points, -1)
    known, first = np.unique(pairs[:, 0], return_index=True)
    found[known] = pairs[first, 1]
    for point, label in pairs[~np.isin(pairs[:, 1], found)].tolist():
        if label not in found and np.sum(found == found[point]) > 1:
            found[point] = label
    return found


def steer_clusters(
    unsteered: Clustering,
    points: Points,
    known: Array,
    request: Request,
    labelling: Labelling,
    rng: np.random.Generator,
) -> Clustering:
    """The known classes, and those of the unsteered clusters that hold no known point."""
    data, model = points.data, build_model(unsteered, replace(labelling, most_landmarks=None), rng)
    placement = model.landmarks.place(data.points, data.scatter.astype(np.float32))
    leaf_of = model.landmarks.leaves[placement.nearest[:, 0], 0]
    further = _further_clusters(model.tree, leaf_of, data.weights, known, request)
    graph = unsteered.graph
    if unsteered.points is not points:
        graph = NeighbourGraph.of(points.seen, "steered ", rng, labelling.stages)
    votes = Votes(_steered_votes(graph, known, further, leaf_of))

    # Another sample would hold the same known points, so the members cannot speak for the classes.
    trust, k, is_further = unsteered.trust, votes.n_clusters, further >= 0
    if trust:
        stability = np.full(k, np.nan)
        stability[further[is_further]] = trust.stability[model.tree.labels[leaf_of[is_further]]]
        trust = Trust(stability, trust.structure)
    choices = [choice for choice in unsteered.notes.choices if choice.name in ("graph", "graph points")]
    if request.fewest < request.most:
        n_further = len(np.unique(further[is_further]))
        choices.append(
            Choice("n_clusters", k, f"{k - n_further} known, and {n_further} that hold no known row")
        )
    n_finer = max(unsteered.n_finer, k)
    return Clustering(points, graph, votes, leaf_of, model.leaf_layout, trust, n_finer, Notes(tuple(choices)))


def _further_clusters(
    tree: ClusterTree, leaf_of: Array, weights: Array, known: Array, request: Request
) -> Array:
    """Each point's cluster if its group holds no known point, or else -1. `known` gives classes, or -1.

    They take the numbers that no class has, the heaviest first. If too few are free, the tree is cut finer.
    """
    classes, level = np.unique(known[known >= 0]), int(tree.labels.max()) + 1
    needed = max(request.fewest, classes[-1] + 1) - len(classes)
    while True:
        group_of = tree.cut(level)[leaf_of]
        mass = np.bincount(group_of, weights, level)
        mass[group_of[known >= 0]] = 0
        if np.count_nonzero(mass) >= needed or level == tree.n_leaves:
            break
        level = min(level + 1 + level // 8, tree.n_leaves)
    if np.count_nonzero(mass) < needed:
        raise InputError(
            f"The known labels name {len(classes)} classes and leave no room for {needed} more clusters. "
            "Lower -k, and number the classes from 0 without gaps."
        )
    count = int(np.clip(np.sum(mass > request.least_share), needed, request.most - len(classes)))
    numbers = np.full(level, -1)
    numbers[np.argsort(-mass, kind="stable")[:count]] = np.setdiff1d(np.arange(len(classes) + count), classes)
    return numbers[group_of]


def _steered_votes(graph: NeighbourGraph, known: Array, further: Array, leaf_of: Array) -> sparse.csr_array:
    """Known points keep their class. The others are shared among the classes and the further clusters."""
    is_known, k = known >= 0, int(max(known.max(), further.max())) + 1
    classes, dense = np.unique(known[is_known], return_inverse=True)
    seeds = indicator(dense, 1 / np.bincount(dense)[dense])
    seeds = indicator(np.flatnonzero(is_known), n_groups=len(known)).T @ seeds
    spread = _spread(graph, sparse.csc_array(seeds), without_gaps(leaf_of))
    guess = np.asarray(spread.argmax(axis=1))
    guess[is_known] = dense
    sureness = np.where(is_known, 1, spread.max(axis=1).toarray() ** 2) * (further < 0)
    votes = _with_classifier(graph.data.points, spread, guess, sureness) @ indicator(classes, n_groups=k)

    def pinned(votes: sparse.csr_array, labels: Array) -> sparse.csr_array:
        free = sparse.diags_array((labels < 0).astype(np.float32))
        return sparse.csr_array(free @ votes + indicator(np.maximum(labels, 0), labels >= 0, k))

    votes = pinned(graph.smoothed(pinned(pinned(votes, further), known)), known)
    lost = np.setdiff1d(further[further >= 0], np.asarray(votes.argmax(axis=1)))
    return pinned(votes, np.where(np.isin(further, lost), further, -1))


def _spread(graph: NeighbourGraph, seeds: sparse.csc_array, leaf_of: Array) -> sparse.csr_array:
    """Zhou's label spreading, among the points and, to reach farther, among the leaves."""
    data, (n, k) = graph.data, seeds.shape
    scaling = sparse.diags_array(graph.edges.sum(axis=1) ** -0.5)
    step = sparse.csr_array(_SPREADING * scaling @ graph.edges @ scaling, dtype=np.float32)
    member, means = indicator(leaf_of), group_means(data.points, data.weights, leaf_of)
    between = between_groups(graph.edges, leaf_of)
    leaves = MicroClusters.of(leaf_of, means, between, None)
    links = leaves.links().astype(np.float64)
    links[tuple(leaves.ends)] += 100 * leaves.strengths  # the faint links only serve where no edge leads
    degree = links.sum(axis=1)
    links *= -1
    links[np.diag_indices(len(links))] += degree * (1 + 1e-4)
    of_leaves = np.linalg.solve(links, (member.T @ seeds).toarray())
    of_leaves = np.maximum(of_leaves - of_leaves.min(axis=1, keepdims=True), 1e-200)

    parts = []
    for first in range(0, k, width := max(8, 2 * _TILE_VALUES // n)):
        found = start = seeds[:, first : first + width].toarray()
        for _ in range(_SPREADING_STEPS):
            found = step @ found + start
        found[seeds.sum(axis=1) > 0] = 0
        # A class whose labels lie in a dense spot would crowd others out.
        found /= np.sqrt(found.sum(axis=0)) + 1e-20
        parts.append(_largest(found))
    near = sparse.hstack(parts, "csr")
    # Where next to nothing has arrived, it says little of which class is nearest.
    near = sparse.diags_array(1 / (near.sum(axis=1) + 0.1 * near.sum() / n + 1e-30)) @ near
    far = strongest(of_leaves / of_leaves.max(axis=1, keepdims=True))[leaf_of]
    return sparse.csr_array(near + _FAR_SPREADING * far)


def _largest(values: Array) -> sparse.csr_array:
    if values.shape[1] > 5:
        values *= values >= np.partition(values, -5, axis=1)[:, -5:-4]
    return sparse.csr_array(values)


def _with_classifier(
    points: Array, spread: sparse.csr_array, guess: Array, sureness: Array
) -> sparse.csr_array:
    """The product with a linear discriminant of the guesses, which counts as far as it learns them."""
    weights = sureness / (np.bincount(guess, sureness)[guess] + 1e-9) + 1e-12
    means = group_means(points, weights, guess)
    within = (points - means[guess]) * np.sqrt(weights / weights.sum()).astype(np.float32)[:, None]
    variances, axes = np.linalg.eigh((within.T @ within).astype(np.float64))
    whitening = (axes / np.sqrt(np.abs(variances) + 0.1 * variances.mean() + 1e-20)).astype(np.float32)
    means = means @ whitening

    few = slice(_TILE_VALUES // max(len(means), 512))
    d2 = sq_differences(points[few] @ whitening, means)
    errors = np.average(d2.argmin(axis=1) != guess[few], weights=weights[few])
    say = float(max(1 - errors / max(1 - 1 / len(means), 0.5), 0) ** 2)  # 0 at chance, as on rings
    margin = np.median(np.diff(np.sort(d2)[:, :2])) + 1e-20 if len(means) > 1 else 1
    parts = []
    for first in range(0, len(points), step := max(1, _TILE_VALUES // len(means))):
        d2 = sq_differences(points[first : first + step] @ whitening, means)
        linear = np.exp((d2.min(axis=1, keepdims=True) - d2) * (2 / margin))
        linear = linear / linear.sum(axis=1, keepdims=True) + _FAINTEST
        parts.append(strongest((spread[first : first + step].toarray() + _FAINTEST) * linear**say))
    return sparse.vstack(parts, "csr")
