"""From clustered points to a model that labels any row."""

import numpy as np

from bigfkc.algorithms.graph import tuning
from bigfkc.algorithms.graph.choosing_landmarks import landmarks_for
from bigfkc.algorithms.graph.clusters import Found
from bigfkc.algorithms.graph.familiarity import Familiarity
from bigfkc.algorithms.graph.means import Means
from bigfkc.algorithms.graph.model import ConsensusModel
from bigfkc.algorithms.graph.projection import Projection
from bigfkc.algorithms.graph.request import Request
from bigfkc.algorithms.graph.tree import leaves_of, tree_of
from bigfkc.notes import Choice, Notes
from bigfkc.values import Array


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
        reason = f"rows have over {tuning.WIDEST} features"
        choices.append(Choice("principal axes", projection.axes.shape[1], reason))
    return Notes(tuple(choices))
