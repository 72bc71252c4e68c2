"""The default method, from weighted points to a model. `fit_model` and `_cluster_points` are its outline."""

from dataclasses import dataclass, replace

import numpy as np

from bigfkc.algorithms.graph.branches import Branches
from bigfkc.algorithms.graph.known_labels import classes_of_points, steer_clusters
from bigfkc.algorithms.graph.members import fit_members
from bigfkc.algorithms.graph.model import MOST_TRACED, ConsensusModel
from bigfkc.algorithms.graph.model_building import Clustering, Labelling, build_model
from bigfkc.algorithms.graph.neighbour_graph import (
    POINTS_PER_CLUSTER,
    NeighbourGraph,
    Points,
    distinct_points,
    projected,
    thin_out,
)
from bigfkc.algorithms.graph.selection import Request, Selection, Votes, choose_clusters, recurrence, vote
from bigfkc.model import Trust, Verdict
from bigfkc.neighbours.k_means import cells_of
from bigfkc.neighbours.lists import Lists
from bigfkc.notes import Choice, Notes
from bigfkc.numerics.coreset import Coreset
from bigfkc.numerics.groups import group_means, indicator, without_gaps
from bigfkc.protocol import Problem
from bigfkc.stages import Stages
from bigfkc.values import Array

MEMBERS = 8
_SMALLEST_SHARE, _SMALLEST_ROWS = 1e-5, 8  # of a cluster, by default
_APART = 5e-3  # the share of the neighbours that may lie across the clusters of a thinned sample
_CLEAR_FOR_ROWS, _CLEAR_FOR_CLUSTERS = 0.85, 0.75  # mean stabilities
_ALL_POINTS = "all the distinct points"


@dataclass(frozen=True, eq=False)
class _Fit:
    """What every step of one fit needs."""

    request: Request
    n_members: int
    stages: Stages
    rng: np.random.Generator
    name: str = ""  # leads the names of its stages

    def named(self, name: str) -> "_Fit":
        return replace(self, name=f"{self.name}{name} ")


def fit_model(problem: Problem, most_landmarks: int | None, rng: np.random.Generator) -> ConsensusModel:
    data, known, stages = problem.data, problem.hints.known_labels, problem.stages
    projection, points, place_of = projected(data, known, False, rng, stages)
    request, default_size = _request_for(problem, len(points))
    fit = _Fit(request, MEMBERS if problem.final else 2, stages, rng)
    labelling = Labelling(data.points, projection, problem.n_rows, most_landmarks, stages)

    if len(known):
        # The clusters that the data shows give the leaves, and any groups that hold no known point.
        classes = classes_of_points(place_of[known[:, 0]], known[:, 1], len(points))
        unsteered = _find_clusters(points, replace(fit, request=replace(request, fewest=1, most=MOST_TRACED)))
        steered = steer_clusters(unsteered, points, classes, request, labelling, rng)
        return build_model(steered, labelling, rng, pinned=classes >= 0)

    clustering = _find_clusters(points, fit) if len(points) >= request.fewest else None
    has_steps = projection.columns is not None or points.spread is not points.data.points
    if clustering is None or (has_steps and request.fewest > 1 and not clustering.has_structure):
        # Clusters were asked for, and the steps of flags and counts are the only gaps there are.
        projection, points, _ = projected(data, known, True, rng, stages)
        labelling = replace(labelling, projection=projection)
        clustering = _find_clusters(points, fit.named("stepped"))
    model = build_model(clustering, labelling, rng)
    return model.noting(default_size + _shortfall(model.n_clusters, request.fewest))


def _find_clusters(points: Points, fit: _Fit) -> Clustering:
    """Cluster a thinner sample if the points lie in clumps or threads, and otherwise all of them."""
    request = fit.request
    if request.fewest > MOST_TRACED or request.fewest >= len(points):
        return _compact_clusters(points, fit)
    thinned = thin_out(points, request.fewest, fit.rng, fit.stages)
    if thinned is None:
        return _cluster_points(points, fit, _ALL_POINTS)
    if not thinned.clump:
        of_few = _cluster_points(thinned.points, fit.named("thinned"), "near copies count as one")
        has_room = request.fewest == request.most and len(thinned.points) > 8 * request.fewest
        return of_few if of_few.has_structure or has_room else _cluster_points(points, fit, _ALL_POINTS)

    reason = f"rows lie in clumps or threads of about {thinned.clump}"
    of_few = _cluster_points(thinned.points, fit.named("thinned"), reason)
    if _lie_apart(of_few):
        return of_few
    # The clumps may be the clusters themselves. If they are only lengths of a thread, they are unstable.
    of_all = _cluster_points(points, fit, _ALL_POINTS)
    is_weak = of_all.trust is not None and of_all.trust.structure == "weak"
    return of_few if thinned.are_threads and is_weak and request.fewest < request.most else of_all


def _cluster_points(points: Points, fit: _Fit, reason: str) -> Clustering:
    request, stages = fit.request, fit.stages
    graph = NeighbourGraph.of(points.seen, fit.name, fit.rng, stages)
    members = fit_members(graph, fit.n_members, request.fewest, fit.name, fit.rng, stages)
    branches = Branches.of(graph, members, stages)
    if len(branches.leaves) < request.fewest:
        return _compact_clusters(points, fit)
    chosen = choose_clusters(branches, request)
    leaf_of, weights = branches.leaves.of_points, points.data.weights
    votes, ballots = vote(graph, members, chosen.labels[leaf_of], stages)

    # What two members alone would choose shows how far another sample might differ.
    pairs = [slice(first, first + 2) for first in range(0, len(members), 2)]
    rivals = [choose_clusters(branches.seen_by(pair), request).labels for pair in pairs]
    votes = votes.doubted([rival[leaf_of] for rival in rivals], weights)
    stability = recurrence(votes.labels, ballots, weights)
    stability *= recurrence(chosen.labels, rivals, np.bincount(leaf_of, weights))

    of_rows = np.bincount(votes.labels, weights) @ stability
    is_firm = of_rows >= _CLEAR_FOR_ROWS and stability.mean() >= _CLEAR_FOR_CLUSTERS
    verdict: Verdict = "none" if chosen.n_shown == 1 else "clear" if is_firm else "weak"
    how = ("density", "it is thin") if graph.thin else ("layout", "it fills many dimensions")
    notes = Notes((Choice("graph", *how), Choice("graph points", len(points), reason)))
    notes += _count_notes(chosen, [rival.max() + 1 for rival in rivals], request)
    trust = Trust(stability, verdict)
    return Clustering(points, graph, votes, leaf_of, branches.leaves.layout, trust, chosen.n_finer, notes)


def _request_for(problem: Problem, n_points: int) -> tuple[Request, Notes]:
    fewest, most = problem.cluster_range or (problem.n_clusters, problem.n_clusters)
    most = max(fewest, min(most, MOST_TRACED))
    if problem.min_cluster_size:
        return Request(fewest, most, 0.999 * problem.min_cluster_size / problem.weights.sum()), Notes()
    n_rows = max(problem.n_rows, n_points)
    size = max(int(_SMALLEST_SHARE * n_rows), min(_SMALLEST_ROWS, n_rows // (10 * fewest)), 1)
    reason = "one row in 100,000, so that more rows of the same kind give the same clusters"
    choice = Choice("min_cluster_size", size, reason if size > _SMALLEST_ROWS else "fewer rows are outliers")
    return Request(fewest, most, (size - 0.5) / n_rows), Notes((choice,) if fewest < most else ())


def _lie_apart(clustering: Clustering) -> bool:
    """Whether next to no edge joins the clusters, and they have points enough to show any parts."""
    labels, k = clustering.votes.labels, clustering.votes.n_clusters
    crossing = np.mean(labels[clustering.graph.nearest] != labels[:, None])
    return 2 <= k <= len(labels) / POINTS_PER_CLUSTER and bool(crossing <= _APART)


def _count_notes(chosen: Selection, rival_counts: list[int], request: Request) -> Notes:
    """How the number of clusters was chosen, and any doubt of it."""
    k, fewest, most = int(chosen.labels.max()) + 1, request.fewest, request.most
    if fewest == most:
        return Notes()
    reason, doubt = "each branch of the tree was chosen on its own evidence", None
    low, high = min(k, *rival_counts), max(k, *rival_counts)
    if chosen.n_shown == 1:
        reason = "no branch of the tree stands out from chance"
        doubt = f"The data shows no more than {k} cluster{'s' * (k > 1)}: {reason}. -k N forces N."
    elif chosen.n_shown >= MOST_TRACED == most:
        doubt = f"The data may hold {k:,} clusters or more, which is too many to count. Try a larger -k."
    elif chosen.n_shown != k:
        reason = f"the end of the range, since the data shows {chosen.n_shown}"
        doubt = f"The best number of clusters, {k}, is at the end of the range. Widen -k to look beyond."
    elif high > 2 * low:
        doubt = (
            f"The number of clusters is unsure: from {low} to {high} suit the data nearly as well as {k}. "
            "Compare the report's levels, or set -k."
        )
    counts = np.arange(max(fewest, 2), min(most + 1, len(chosen.scores)))
    sweep = {"sweep": np.c_[counts, chosen.scores[counts]]} if chosen.n_shown > 1 else {}
    return Notes((Choice("n_clusters", k, reason),), (doubt,) if doubt else (), learned=sweep)


def _shortfall(k: int, fewest: int) -> Notes:
    doubt = (
        f"Only {k} of the {fewest} clusters could be told apart, since some rows differ by no more than "
        "rounding. Lower -k."
    )
    return Notes(warnings=(doubt,) if k < fewest else ())


def _compact_clusters(points: Points, fit: _Fit) -> Clustering:
    """More clusters than a graph can trace come from k-means."""
    k = fit.request.fewest
    graph = NeighbourGraph.of(points.data, f"{fit.name}compact ", fit.rng, fit.stages)
    first, place_of = distinct_points(points.data.points)  # rounding to float32 may have made some equal
    labels = without_gaps(_k_means_labels(points.data, k, fit.rng)[first][place_of])
    reason = f"{len(points):,} points cannot trace the shapes of {k:,} clusters"
    notes = Notes((Choice("graph", "none", reason),))
    return Clustering(points, graph, Votes(indicator(labels)), labels, None, None, labels.max() + 1, notes)


def _k_means_labels(data: Coreset, k: int, rng: np.random.Generator) -> Array:
    """Each point's cluster. Three centres to a cluster miss none, and then the nearest pairs are joined."""
    labels = cells_of(data, 3 * k, rng, rounds=3)[1]
    while (surplus := labels.max() + 1 - k) > 0:
        means, mass = group_means(data.points, data.weights, labels), np.bincount(labels, data.weights)
        nearest, d2 = Lists(means)(means, 2)
        own = np.arange(len(means))
        other = np.where(nearest[:, 0] == own, nearest[:, 1], nearest[:, 0])
        joined, free = own.copy(), np.ones(len(means), bool)
        cheapest = np.argsort(d2[:, 1] / (1 / mass + 1 / mass[other]), kind="stable")
        for a in cheapest[: -(-surplus // 2)].tolist():
            if free[a] and free[other[a]]:
                joined[a], free[[a, other[a]]] = other[a], False
        labels = without_gaps(joined)[labels]
    return labels
