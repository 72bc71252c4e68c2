"""The default method, from weighted points to a model. Read `fit_model`, and then `_cluster_by_consensus`."""

from dataclasses import dataclass, replace

import numpy as np

from bigfkc.algorithms.graph.branches import Branches
from bigfkc.algorithms.graph.known_labels import apply_known_labels
from bigfkc.algorithms.graph.members import fit_members
from bigfkc.algorithms.graph.model import MAX_GRAPH_CLUSTERS, ConsensusModel
from bigfkc.algorithms.graph.model_building import Clustering, ModelSpec, build_model
from bigfkc.algorithms.graph.neighbour_graph import (
    MIN_POINTS_PER_CLUSTER,
    NeighbourGraph,
    Points,
    find_distinct_points,
    prepare_points,
    thin_points,
)
from bigfkc.algorithms.graph.patterns import Patterns
from bigfkc.algorithms.graph.selection import Request, Selection, Votes, choose_clusters, collect_votes
from bigfkc.metrics.comparisons import compute_best_jaccard
from bigfkc.model import Trust
from bigfkc.neighbours.k_means import build_coreset_with_cells
from bigfkc.neighbours.lists import Lists
from bigfkc.notes import Choice, Notes
from bigfkc.numerics.coreset import Coreset
from bigfkc.numerics.groups import group_means, indicator_matrix, renumber_groups
from bigfkc.protocol import Problem
from bigfkc.stages import Stages
from bigfkc.values import Array

N_MEMBERS = 8
_N_DRAFT_MEMBERS = 2  # for a model that only guides a later fit
# By default, a cluster must hold this share of the rows, and this many rows.
_MIN_CLUSTER_SHARE = 1e-5
_MIN_CLUSTER_ROWS = 8
_N_PATTERN_LEAVES = 600
_MAX_CROSSING_SHARE = 5e-3  # of the neighbour links, between clusters that count as well separated
# The structure is "clear" if the mean stability reaches these values, over the rows and over the clusters.
_CLEAR_ROW_STABILITY = 0.85
_CLEAR_CLUSTER_STABILITY = 0.75


@dataclass(frozen=True, eq=False)
class _FitContext:
    """The settings and services that every step of one fit needs."""

    request: Request
    n_members: int
    stages: Stages
    rng: np.random.Generator
    prefix: str = ""  # of the stages' names, so that each attempt has separate checkpoints

    def with_prefix(self, word: str) -> "_FitContext":
        return replace(self, prefix=f"{self.prefix}{word} ")


def fit_model(problem: Problem, max_landmarks: int | None, rng: np.random.Generator) -> ConsensusModel:
    """Cluster the problem's points, and return a model that can label any row.

    Equal rows are merged into points, which are projected if they have many features. The points are
    clustered by the consensus of an ensemble, whose votes become their memberships. A table of repeated
    patterns is clustered by its modes instead. Known labels, if there are any, then revise the votes. The
    model keeps the votes at landmarks, and labels a row by blending the landmarks that are nearest to it.
    """
    points, point_of_row = prepare_points(problem, rng)

    request, request_notes = _make_request(problem, len(points))
    n_members = N_MEMBERS if problem.final else _N_DRAFT_MEMBERS
    context = _FitContext(request, n_members, problem.stages, rng)
    spec = ModelSpec(problem.points, problem.n_rows, max_landmarks, problem.stages)

    if len(problem.hints.known_labels):
        return _fit_with_known_labels(points, point_of_row, problem, context, spec)

    clustering = _cluster_by_modes_or_graph(points, problem, context)
    model = build_model(clustering, spec, rng)
    return model.noting(request_notes + _warn_of_too_few_clusters(model.n_clusters, request))


def _cluster_by_consensus(
    points: Points, context: _FitContext, sample_reason: str = "all the distinct points"
) -> Clustering:
    """Cluster exactly these points. This is the heart of the method, and each use of the graph ends here."""
    request, stages = context.request, context.stages

    # Link each point to its nearest neighbours, and let each member build a tree of groups on that graph.
    graph = NeighbourGraph.from_points(points.dithered_data, context.prefix, context.rng, stages)
    members = fit_members(graph, context.n_members, request.min_clusters, context.prefix, context.rng, stages)

    # Join the members' trees into one. The clusters are its branches that have the best evidence.
    branches = Branches.from_members(graph, members, stages)
    if len(branches.leaves) < request.min_clusters:
        return _cluster_by_k_means(points, context)
    selection = choose_clusters(branches, request)

    # Every member votes on the cluster of every point, which makes the clusters fuzzy.
    leaf_of = branches.leaves.of_points
    votes, member_labels = collect_votes(graph, members, selection.labels[leaf_of], stages)

    # What two members alone would choose shows how far a fit on another sample might differ.
    weights = points.data.weights
    pairs = [slice(first, first + 2) for first in range(0, len(members), 2)]
    alternatives = [choose_clusters(branches.with_members(pair), request).labels for pair in pairs]
    votes = votes.soften([labels[leaf_of] for labels in alternatives], weights)
    stability = _measure_recurrence(votes.labels, member_labels, weights)
    stability *= _measure_recurrence(selection.labels, alternatives, np.bincount(leaf_of, weights))
    trust = _assess_trust(selection.n_natural, stability, np.bincount(votes.labels, weights))

    notes = _explain_graph(graph, sample_reason) + _record_sweep(selection, request)
    notes += _explain_n_clusters(
        votes.n_clusters, selection.n_natural, alternatives, request, "branch of the tree"
    )
    return Clustering(points, graph, votes, leaf_of, branches.leaves.layout, trust, selection.n_finer, notes)


def _cluster_by_modes_or_graph(points: Points, problem: Problem, context: _FitContext) -> Clustering:
    """Cluster a table of repeated patterns by their modes, and anything else on the graph."""
    patterns = Patterns.from_rows(problem.data)
    if patterns is None:
        return _cluster_with_fallback(points, problem, context)
    by_modes = _cluster_by_modes(patterns, problem, context.with_prefix("patterns"))
    if by_modes.votes.n_clusters < context.request.min_clusters:
        return _cluster_with_fallback(points, problem, context)
    if patterns.is_complete and patterns.is_flag.all():
        return by_modes
    # A cluster may still have a gap around it, though too few equal rows to show a mode.
    by_graph = _cluster_with_fallback(points, problem, context)
    is_clear = by_graph.trust is not None and by_graph.trust.structure == "clear"
    if is_clear and by_graph.votes.n_clusters > by_modes.votes.n_clusters:
        return by_graph
    return by_modes if by_modes.has_structure or patterns.is_complete else by_graph


def _cluster_by_modes(patterns: Patterns, problem: Problem, context: _FitContext) -> Clustering:
    """Give each mode a cluster. Stability is how well it recurs when the patterns' counts are drawn again."""
    request, rng = context.request, context.rng
    votes, n_natural = patterns.cluster(request.max_clusters, request.min_share)
    alternatives = [
        patterns.resample(rng).cluster(request.max_clusters, request.min_share)[0].labels
        for _ in range(context.n_members // 2)
    ]
    searched = patterns.searched
    stability = _measure_recurrence(votes.labels[searched], alternatives, patterns.weights[searched])
    trust = _assess_trust(n_natural, stability, np.bincount(votes.labels, patterns.weights))

    points, _ = prepare_points(problem, rng, keep_steps=True)
    graph = NeighbourGraph.from_points(points.data, context.prefix, rng, context.stages)
    part_of = build_coreset_with_cells(points.data, _N_PATTERN_LEAVES, rng)[1]
    notes = Notes((Choice("graph", "modes", "the rows repeat patterns of a few values"),))
    notes += _explain_n_clusters(votes.n_clusters, n_natural, alternatives, request, "mode of the patterns")
    return Clustering(points, graph, votes, part_of, None, trust, votes.n_clusters, notes)


def _cluster_with_fallback(points: Points, problem: Problem, context: _FitContext) -> Clustering:
    """Cluster the points. If that cannot give enough clusters, try again with the features' steps kept.

    `prepare_points` hides the steps of flags and coarse counts, but they may be the only gaps there are.
    """
    min_clusters = context.request.min_clusters
    if len(points) >= min_clusters:
        clustering = _cluster_best_sample(points, context)
        if clustering.has_structure or min_clusters <= 1 or not points.has_hidden_steps:
            return clustering
    stepped_points, _ = prepare_points(problem, context.rng, keep_steps=True)
    return _cluster_best_sample(stepped_points, context.with_prefix("stepped"))


def _cluster_best_sample(points: Points, context: _FitContext) -> Clustering:
    """Cluster a thinned sample if near copies, clumps or threads hide the clusters, or else all points."""
    request = context.request
    if request.min_clusters > MAX_GRAPH_CLUSTERS or request.min_clusters >= len(points):
        return _cluster_by_k_means(points, context)
    sample = thin_points(points, request.min_clusters, context.rng, context.stages)
    if sample is None:
        return _cluster_by_consensus(points, context)

    thinned_context = context.with_prefix("thinned")
    if not sample.clump_size:
        thinned = _cluster_by_consensus(sample.points, thinned_context, "near copies count as one")
        has_enough_points = len(sample.points) > 8 * request.min_clusters
        if thinned.has_structure or (request.is_exact and has_enough_points):
            return thinned
        return _cluster_by_consensus(points, context)

    reason = f"rows lie in clumps or threads of about {sample.clump_size}"
    thinned = _cluster_by_consensus(sample.points, thinned_context, reason)
    if _is_well_separated(thinned):
        return thinned
    # The clumps may be the clusters themselves. If they are only lengths of a thread, they are unstable.
    full = _cluster_by_consensus(points, context)
    is_weak = full.trust is not None and full.trust.structure == "weak"
    return thinned if sample.has_threads and is_weak and not request.is_exact else full


def _is_well_separated(clustering: Clustering) -> bool:
    """Return whether hardly any link joins the clusters, and they have enough points to show any parts."""
    labels = clustering.votes.labels
    crossing_share = np.mean(labels[clustering.graph.nearest] != labels[:, None])
    max_clusters = len(labels) / MIN_POINTS_PER_CLUSTER
    return 2 <= clustering.votes.n_clusters <= max_clusters and bool(crossing_share <= _MAX_CROSSING_SHARE)


def _fit_with_known_labels(
    points: Points, point_of_row: Array, problem: Problem, context: _FitContext, spec: ModelSpec
) -> ConsensusModel:
    # An unsupervised clustering comes first. It gives the leaves, and any groups that hold no known point.
    any_count = replace(context.request, min_clusters=1, max_clusters=MAX_GRAPH_CLUSTERS)
    unsupervised = _cluster_by_modes_or_graph(points, problem, replace(context, request=any_count))
    if unsupervised.points.projection is not points.projection:  # The modes are found on all the features.
        points, point_of_row = unsupervised.points, find_distinct_points(problem.data.points)[1]
    rows, classes = problem.hints.known_labels.T
    known_labels = np.c_[point_of_row[rows], classes]
    clustering = apply_known_labels(unsupervised, points, known_labels, context.request, spec, context.rng)
    is_known = np.isin(np.arange(len(points)), known_labels[:, 0])
    return build_model(clustering, spec, context.rng, pinned=is_known)


def _cluster_by_k_means(points: Points, context: _FitContext) -> Clustering:
    """Return compact clusters, for when more are requested than the graph can trace."""
    k = context.request.min_clusters
    graph = NeighbourGraph.from_points(points.data, f"{context.prefix}compact ", context.rng, context.stages)
    # Rounding to float32 may have made some points equal, and those must share a label.
    first, distinct_of = find_distinct_points(points.data.points)
    labels = _run_k_means(points.data, k, context.rng)
    labels = renumber_groups(labels[first][distinct_of])
    reason = f"{len(points):,} points cannot trace the shapes of {k:,} clusters"
    notes = Notes((Choice("graph", "none", reason),))
    return Clustering(
        points, graph, Votes(indicator_matrix(labels)), labels, None, None, labels.max() + 1, notes
    )


def _run_k_means(data: Coreset, k: int, rng: np.random.Generator) -> Array:
    """Return each point's cluster. Starting from 3k centres misses none; the nearest pairs then merge."""
    labels = build_coreset_with_cells(data, 3 * k, rng, rounds=3)[1]
    while (surplus := labels.max() + 1 - k) > 0:
        means = group_means(data.points, data.weights, labels)
        mass = np.bincount(labels, data.weights)
        nearest, d2 = Lists(means)(means, 2)
        merges_into = np.arange(len(means))
        partner = np.where(nearest[:, 0] == merges_into, nearest[:, 1], nearest[:, 0])
        ward_costs = d2[:, 1] / (1 / mass + 1 / mass[partner])
        is_unmerged = np.ones(len(means), bool)
        for cell in np.argsort(ward_costs, kind="stable")[: (surplus + 1) // 2].tolist():
            if is_unmerged[cell] and is_unmerged[partner[cell]]:
                merges_into[cell] = partner[cell]
                is_unmerged[[cell, partner[cell]]] = False
        labels = renumber_groups(merges_into)[labels]
    return labels


def _make_request(problem: Problem, n_points: int) -> tuple[Request, Notes]:
    """Return the limits on the clusters, and a note of the smallest size if that was chosen here."""
    min_clusters, max_clusters = problem.cluster_range or (problem.n_clusters, problem.n_clusters)
    max_clusters = max(min_clusters, min(max_clusters, MAX_GRAPH_CLUSTERS))
    if problem.min_cluster_size:
        min_share = 0.999 * problem.min_cluster_size / problem.weights.sum()
        return Request(min_clusters, max_clusters, min_share), Notes()

    n_rows = max(problem.n_rows, n_points)
    min_rows = min(_MIN_CLUSTER_ROWS, n_rows // (10 * min_clusters))
    size = max(int(_MIN_CLUSTER_SHARE * n_rows), min_rows, 1)
    request = Request(min_clusters, max_clusters, (size - 0.5) / n_rows)
    if request.is_exact:
        return request, Notes()
    if size > _MIN_CLUSTER_ROWS:
        reason = "one row in 100,000, so that more rows of the same kind give the same clusters"
    else:
        reason = "fewer rows are outliers"
    return request, Notes((Choice("min_cluster_size", size, reason),))


def _measure_recurrence(labels: Array, labellings: list[Array], weights: Array) -> Array:
    """Return each cluster's Jaccard index with its best match in each other labelling, averaged."""
    return np.mean([compute_best_jaccard(labels, other, weights) for other in labellings], axis=0)


def _assess_trust(n_natural: int, stability: Array, cluster_shares: Array) -> Trust:
    if n_natural == 1:
        return Trust(stability, "none")
    row_stability = cluster_shares @ stability
    is_clear = row_stability >= _CLEAR_ROW_STABILITY and stability.mean() >= _CLEAR_CLUSTER_STABILITY
    return Trust(stability, "clear" if is_clear else "weak")


def _explain_graph(graph: NeighbourGraph, sample_reason: str) -> Notes:
    if graph.is_low_dimensional:
        kind = Choice("graph", "density", "it has few dimensions")
    else:
        kind = Choice("graph", "layout", "it fills many dimensions")
    return Notes((kind, Choice("graph points", len(graph.data), sample_reason)))


def _explain_n_clusters(
    k: int, n_natural: int, alternatives: list[Array], request: Request, candidate: str
) -> Notes:
    """Return a note of how the number of clusters was chosen, with a warning if it is in doubt."""
    if request.is_exact:
        return Notes()
    counts = [k, *(labels.max() + 1 for labels in alternatives)]
    low, high = min(counts), max(counts)
    reason = f"each {candidate} was chosen on its own evidence"
    warning = None
    if n_natural == 1:
        reason = f"no {candidate} stands out from chance"
        clusters = "clusters" if k > 1 else "cluster"
        warning = f"The data shows no more than {k} {clusters}: {reason}. -k N forces N."
    elif n_natural >= MAX_GRAPH_CLUSTERS and request.max_clusters == MAX_GRAPH_CLUSTERS:
        warning = f"The data may hold {k:,} clusters or more, which is too many to count. Try a larger -k."
    elif n_natural != k:
        reason = f"the end of the range, since the data shows {n_natural}"
        warning = f"The best number of clusters, {k}, is at the end of the range. Widen -k to look beyond."
    elif high > 2 * low:
        warning = (
            f"The number of clusters is unsure: from {low} to {high} suit the data nearly as well as {k}. "
            "Compare the report's levels, or set -k."
        )
    return Notes((Choice("n_clusters", k, reason),), (warning,) if warning else ())


def _record_sweep(selection: Selection, request: Request) -> Notes:
    if request.is_exact or selection.n_natural == 1:
        return Notes()
    swept = np.arange(max(request.min_clusters, 2), min(request.max_clusters + 1, len(selection.scores)))
    return Notes(learned={"sweep": np.c_[swept, selection.scores[swept]]})


def _warn_of_too_few_clusters(k: int, request: Request) -> Notes:
    warning = (
        f"Only {k} of the {request.min_clusters} clusters could be told apart, since some rows differ by no "
        "more than rounding. Lower -k."
    )
    return Notes(warnings=(warning,)) if k < request.min_clusters else Notes()
