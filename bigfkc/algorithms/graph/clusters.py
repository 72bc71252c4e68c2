"""The clusters of some points: the remote groups, and the members' consensus on the rest."""

from dataclasses import dataclass, replace

import numpy as np

from bigfkc.algorithms.graph import tuning
from bigfkc.algorithms.graph.compact import compact_clusters
from bigfkc.algorithms.graph.consensus import consensus_of
from bigfkc.algorithms.graph.count import Count, chosen_count
from bigfkc.algorithms.graph.neighbour_graph import NeighbourGraph
from bigfkc.algorithms.graph.partition import Partition
from bigfkc.algorithms.graph.points import Points
from bigfkc.algorithms.graph.remote import RemoteGroups
from bigfkc.algorithms.graph.request import Request
from bigfkc.algorithms.graph.sample_sizes import Sample, fitted_on_a_sample
from bigfkc.model import Trust, Verdict
from bigfkc.notes import Choice, Notes
from bigfkc.numerics.groups import indicator
from bigfkc.values import Array


@dataclass(frozen=True, eq=False)
class Found:
    partition: Partition
    trust: Trust | None
    scores: Array  # of each number of clusters, from 0
    notes: Notes


def clusters_of(points: Points, request: Request, rng: np.random.Generator) -> Found:
    if request.fewest > tuning.MOST_TRACED or request.fewest >= len(points):
        return _compact(points, request, rng)
    remote = RemoteGroups.of(points.seen, request.fewest, rng)
    least = request.least_share or (tuning.REMOTE_ROWS - 0.5) / max(request.n_rows, len(points))
    n_groups = int(np.sum(remote.weights >= 0.999 * least))
    share = points.data.weights[remote.group_of < 0].sum()
    fewest = max(request.fewest - n_groups, 1)
    of_bulk = replace(request, fewest=fewest, least_share=request.least_share / share)
    sample = fitted_on_a_sample(points[remote.group_of < 0], of_bulk, rng)

    # Remote groups get the clusters that the bulk has no use for.
    count = _counted(sample, 1 if n_groups else request.fewest, request.most)
    n_remote = int(np.clip(request.most - count.k, 0, n_groups))
    fewest = max(request.fewest - n_remote, 1)
    k = int(np.clip(count.k, fewest, request.most - n_remote))
    if k > max(len(member.parts) for member in sample.ensemble.members):
        return _compact(points, request, rng)
    found = _agreed(sample, k, count.rivals, replace(of_bulk, fewest=fewest))

    groups = [np.flatnonzero(remote.group_of == number) for number in range(n_remote)]
    counting = count.notes if k == count.k and not request.told else Notes()
    return Found(
        found.partition.with_groups(points, groups, share, rng),
        found.trust and _with_remote(found.trust, n_remote),
        np.r_[np.zeros(n_remote), found.scores],
        found.notes + remote.notes(request, counting, found.partition.n_clusters, n_remote, n_groups),
    )


def _counted(sample: Sample, fewest: int, most: int) -> Count:
    if fewest == most:
        return Count(fewest)
    if not sample.structured:
        return chosen_count(np.zeros(0), np.zeros(0), 0, fewest, most)
    ensemble, most = sample.ensemble, min(most, tuning.MOST_TRACED)
    scores = ensemble.generous_scores if sample.apart else ensemble.counting_scores
    return chosen_count(scores, ensemble.gaps, ensemble.strength, fewest, most, sure=sample.apart)


def _agreed(sample: Sample, k: int, rivals: tuple[int, ...], request: Request) -> Found:
    graph, scores = sample.ensemble.graph, sample.ensemble.generous_scores
    members = [member for member in sample.ensemble.members if len(member.parts) >= k]
    least = request.least_share or (tuning.MINOR if scores.argmax() > 1.2 * k else tuning.SPECK) / k
    labels = request.stages.map(lambda member: member.labels(k, least), members)
    agreed = consensus_of(labels, graph.data.weights, request.least_share, request.fewest)
    parts = members[0].parts
    partition = Partition.of(sample.points, graph, agreed.votes, parts.of_points, parts.layout)
    partition = partition.smoothed(graph)
    if rivals:
        cuts = zip(members, labels, rivals, strict=False)
        others = [own if rival >= k else member.labels(rival, least) for member, own, rival in cuts]
        partition = partition.doubted_by(others)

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
