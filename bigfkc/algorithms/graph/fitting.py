"""The default method, from weighted points to a model.

The points are projected, and small, remote groups are set aside. Several members each cluster a part of the
rest, on one shared graph of nearest neighbours. The number of clusters is the one whose clusters last longest
in the members' merges and recur in all of them, if the members find more than they do in a reference without
clusters. How often the members put two points together is a kernel, and fuzzy c-means in it gives the
clusters. Known labels, if there are any, then steer them. Landmarks carry the result to new rows.
"""

from dataclasses import replace

import numpy as np

from bigfkc.algorithms.graph import tuning
from bigfkc.algorithms.graph.clusters import Found, clusters_of
from bigfkc.algorithms.graph.known_labels import classes_of_points, further_clusters, steered_votes
from bigfkc.algorithms.graph.making_model import model_of
from bigfkc.algorithms.graph.model import ConsensusModel
from bigfkc.algorithms.graph.neighbour_graph import NeighbourGraph
from bigfkc.algorithms.graph.partition import Partition
from bigfkc.algorithms.graph.points import Points, projected
from bigfkc.algorithms.graph.projection import Projection
from bigfkc.algorithms.graph.request import Request
from bigfkc.model import Trust
from bigfkc.notes import Choice, Notes
from bigfkc.numerics.coreset import Coreset
from bigfkc.values import Array


def fitted_model(data: Coreset, known: Array, request: Request, rng: np.random.Generator) -> ConsensusModel:
    """`known` holds pairs of a point and its cluster."""
    projection, points, place_of = projected(data, known, False, rng, request.stages)
    if len(known):
        classes = classes_of_points(place_of[known[:, 0]], known[:, 1], len(points))
        steered = _steered(data.points, projection, points, classes, request, rng)
        return model_of(steered, data.points, projection, classes >= 0, request, rng)
    found = clusters_of(points, request, rng) if len(points) >= request.fewest else None
    stepped = projection.columns is not None or points.spread is not points.data.points
    if found is None or (stepped and request.fewest > 1 and found.trust and found.trust.structure == "none"):
        # Clusters were asked for, and the steps of flags and counts are the only gaps there are.
        request = replace(request, name="stepped ")
        projection, points, _ = projected(data, known, True, rng, request.stages)
        found = clusters_of(points, request, rng)
    if (k := found.partition.n_clusters) < request.fewest:
        doubt = (
            f"Only {k} of the {request.fewest} clusters could be told apart, since some rows differ by no "
            "more than rounding. Lower -k."
        )
        found = replace(found, notes=found.notes + Notes(warnings=(doubt,)))
    return model_of(found, data.points, projection, None, request, rng)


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
        reason = f"{k - n_further} known, and {n_further} that hold no known row"
        choices.append(Choice("n_clusters", k, reason))
    partition = Partition.of(points, graph, votes, leaf_of, unsteered.leaf_layout)
    return Found(partition, trust, found.scores, Notes(tuple(choices), history=found.notes.history))
