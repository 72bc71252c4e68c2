"""The default method, from weighted points to a model.

The points are projected, and small, remote groups are set aside. Several members each cluster a part of the
rest, on one shared graph of nearest neighbours. The number of clusters is the one whose clusters last longest
in the members' merges and recur in all of them, if the members find more than they do in a reference without
clusters. How often the members put two points together is a kernel, and fuzzy c-means in it gives the
clusters. Known labels, if there are any, then steer them. Landmarks carry the result to new rows.
"""

from dataclasses import dataclass, replace

import numpy as np

from bigfkc.algorithms.graph import tuning
from bigfkc.algorithms.graph.choosing_landmarks import landmarks_for
from bigfkc.algorithms.graph.compact import compact_clusters
from bigfkc.algorithms.graph.consensus import consensus_of
from bigfkc.algorithms.graph.count import Count
from bigfkc.algorithms.graph.familiarity import Familiarity
from bigfkc.algorithms.graph.known_labels import further_clusters, steered_votes
from bigfkc.algorithms.graph.means import Means
from bigfkc.algorithms.graph.model import ConsensusModel
from bigfkc.algorithms.graph.neighbour_graph import NeighbourGraph
from bigfkc.algorithms.graph.partition import Partition
from bigfkc.algorithms.graph.points import Points, projected
from bigfkc.algorithms.graph.projection import Projection
from bigfkc.algorithms.graph.remote import RemoteGroups
from bigfkc.algorithms.graph.request import Request
from bigfkc.algorithms.graph.sample_sizes import Sample, fitted_on_a_sample
from bigfkc.algorithms.graph.tree import leaves_of, tree_of
from bigfkc.model import Trust, Verdict
from bigfkc.notes import Choice, Notes
from bigfkc.numerics.coreset import Coreset
from bigfkc.numerics.groups import indicator
from bigfkc.values import Array


@dataclass(frozen=True, eq=False)
class Found:
    partition: Partition
    trust: Trust | None
    scores: Array  # of each number of clusters, from 0
    notes: Notes


def fitted_model(data: Coreset, known: Array, request: Request, rng: np.random.Generator) -> ConsensusModel:
    """`known` holds pairs of a point and its cluster."""
    projection, points, place_of = projected(data, known, False, rng, request.stages)
    if len(known):
        classes = np.full(len(points), -1)
        classes[place_of[known[:, 0]]] = known[:, 1]
        steered = _steered(data.points, projection, points, classes, request, rng)
        return model_of(steered, data.points, projection, classes >= 0, request, rng)
    found = clusters_of(points, request, rng) if len(points) >= request.fewest else None
    stepped = projection.columns is not None or points.spread is not points.data.points
    if found is None or (stepped and request.fewest > 1 and found.trust and found.trust.structure == "none"):
        # Clusters were asked for, and the steps of flags and counts are the only gaps there are.
        request = replace(request, name="stepped ")
        projection, points, _ = projected(data, known, True, rng, request.stages)
        found = clusters_of(points, request, rng)
    return model_of(found, data.points, projection, None, request, rng)


def clusters_of(points: Points, request: Request, rng: np.random.Generator) -> Found:
    if request.fewest > tuning.MOST_TRACED or request.fewest >= len(points):
        return _compact(points, request, rng)
    remote = RemoteGroups.of(points.seen, request.fewest, rng)
    least = request.least_share or (tuning.REMOTE_ROWS - 0.5) / max(request.n_rows, len(points))
    n_groups, share = (
        int(np.sum(remote.weights >= 0.999 * least)),
        points.data.weights[remote.group_of < 0].sum(),
    )
    of_bulk = replace(
        request, fewest=max(request.fewest - n_groups, 1), least_share=request.least_share / share
    )
    sample = fitted_on_a_sample(points[remote.group_of < 0], of_bulk, rng)

    # Remote groups get the clusters that the bulk has no use for.
    count = (
        _count(sample, 1, max(request.most, 2)) if n_groups else _count(sample, request.fewest, request.most)
    )
    n_remote = int(np.clip(request.most - count.k, 0, n_groups))
    k = int(np.clip(count.k, request.fewest - n_remote, request.most - n_remote))
    if k > max(len(member.parts) for member in sample.ensemble.members):
        return _compact(points, request, rng)
    if k != count.k or request.told:
        count = Count.given(k)

    found = _agreed(sample, count, of_bulk)
    groups = [np.flatnonzero(remote.group_of == number) for number in range(n_remote)]
    return Found(
        found.partition.with_groups(points, groups, share, rng),
        found.trust and _with_remote(found.trust, n_remote),
        np.r_[np.zeros(n_remote), found.scores],
        found.notes + remote.notes(request, count, found.partition.n_clusters, n_remote, n_groups),
    )


def _count(sample: Sample, fewest: int, most: int) -> Count:
    if fewest == most:
        return Count.given(fewest)
    scores = sample.ensemble.scores(np.inf) if sample.apart else sample.ensemble.counting_scores
    return Count.chosen(scores, fewest, min(most, tuning.MOST_TRACED), sample.structured, sample.apart)


def _agreed(sample: Sample, count: Count, request: Request) -> Found:
    """Each member is cut at one of the plausible numbers, so that doubt about k shows in the memberships."""
    ensemble, k = sample.ensemble, count.k
    members = [member for member in ensemble.members if len(member.parts) >= k]
    graph, first = ensemble.graph, members[0].parts
    scores = ensemble.scores(np.inf)
    least = request.least_share or (tuning.MINOR if scores.argmax() > 1.2 * k else tuning.SPECK) / k
    cuts = list(zip(members, count.plausible.tolist(), strict=False))
    labels = request.stages.map(lambda cut: cut[0].labels(min(cut[1], len(cut[0].parts)), least), cuts)
    agreed = consensus_of(
        labels, graph.data.weights, request.least_share, k if request.told else request.fewest
    )
    partition = Partition.of(sample.points, graph, agreed.votes, first.of_points, first.layout).smoothed(
        graph
    )

    firm = np.bincount(partition.labels, graph.data.weights) @ agreed.stability >= tuning.CLEAR_STABILITY
    verdict: Verdict = "none" if not sample.structured else "clear" if firm else "weak"
    how = ("density", "it is thin") if graph.thin else ("layout", "it fills many dimensions")
    choices = Choice("graph", *how), Choice("graph points", len(graph.data), sample.reason)
    return Found(partition, Trust(agreed.stability, verdict), scores, Notes(choices, history=agreed.history))


def _with_remote(trust: Trust, n_remote: int) -> Trust:
    """A remote group is found by its gap, whatever the sample."""
    alone = n_remote > 0 and len(trust.stability) == 1
    return Trust(np.r_[trust.stability, np.ones(n_remote)], "clear" if alone else trust.structure)


def _compact(points: Points, request: Request, rng: np.random.Generator) -> Found:
    graph = NeighbourGraph.of(points.data, "compact ", rng, request.stages)
    labels = compact_clusters(points.data, request.fewest, rng)
    reason = f"{len(points):,} points cannot trace the shapes of {request.fewest:,} clusters"
    partition = Partition.of(points, graph, indicator(labels), labels, None)
    return Found(partition, None, np.zeros(0), Notes((Choice("graph", "none", reason),)))


def _steered(
    rows: Array,
    projection: Projection,
    points: Points,
    known: Array,
    request: Request,
    rng: np.random.Generator,
) -> Found:
    """The clusters that the data shows give the leaves, and any groups that hold no known point."""
    free = replace(request, fewest=1, most=tuning.MOST_TRACED, landmarks=None)
    unsteered = model_of(found := clusters_of(points, free, rng), rows, projection, None, free, rng)
    data, landmarks = points.data, unsteered.landmarks
    leaf_of = landmarks.leaves[landmarks.place(data.points, data.scatter.astype(np.float32)).nearest[:, 0], 0]
    further = further_clusters(unsteered.tree, leaf_of, data.weights, known, request)
    graph = NeighbourGraph.of(points.seen, "steered ", rng, request.stages)
    votes = steered_votes(graph, known, further, leaf_of)

    # Another sample would hold the same known points, so the members cannot speak for the classes.
    trust, k, n_further = found.trust, votes.shape[1], len(np.unique(further[further >= 0]))
    if trust:
        stability = np.full(k, np.nan)
        stability[further[further >= 0]] = trust.stability[unsteered.tree.labels[leaf_of[further >= 0]]]
        trust = Trust(stability, trust.structure)
    choices = [choice for choice in found.notes.choices if choice.name in ("graph", "graph points")]
    if not request.told:
        choices.append(
            Choice("n_clusters", k, f"{k - n_further} known, and {n_further} that hold no known row")
        )
    partition = Partition.of(points, graph, votes, leaf_of, unsteered.leaf_layout)
    return Found(partition, trust, found.scores, Notes(tuple(choices), history=found.notes.history))


def model_of(
    found: Found,
    rows: Array,
    projection: Projection,
    pinned: Array | None,
    request: Request,
    rng: np.random.Generator,
) -> ConsensusModel:
    partition, data = found.partition, found.partition.data
    leaves = leaves_of(partition)
    landmarks, choice = landmarks_for(partition, projection, leaves.of_points, pinned, request, rng)
    doubt = 1 - np.maximum.reduceat(partition.votes.data, partition.votes.indptr[:-1])

    return ConsensusModel(
        landmarks,
        tree_of(leaves, partition.labels, found.scores),
        leaves.layout,
        0,
        Means.of(projection, rows, partition.origin, data, partition.labels, doubt),
        Familiarity.of(landmarks, data, rng),
        found.trust,
        notes=_projection_notes(projection) + found.notes + Notes((choice,)),
    )


def _projection_notes(projection: Projection) -> Notes:
    choices = []
    if projection.columns is not None:
        reason = "the others are flags or categories that are correlated with no other feature"
        choices.append(Choice("features used", len(projection.columns), reason))
    if projection.axes is not None:
        choices.append(
            Choice("principal axes", projection.axes.shape[1], f"rows have over {tuning.WIDEST} features")
        )
    return Notes(tuple(choices))
