"""The fuzzifier that makes the graph kernel's memberships read like posterior probabilities.

No one value does. Two clusters in the plane have all but noiseless features and need m near 2; ten in
many dimensions are too vague at 1.5. What overlapping Gaussians share, at any number and dimension, is a
median row whose posterior is close to 1. So m is set to give the median row that membership.
"""

import numpy as np

from bigfkc.kernels.graph.landmark_graph import LandmarkGraph, Nearest
from bigfkc.kernels.graph.landmarks import N_BLENDED, Landmarks
from bigfkc.numerics.coreset import Coreset
from bigfkc.numerics.distances import sq_distances, weighted_median
from bigfkc.numerics.groups import group_means
from bigfkc.numerics.memberships import memberships
from bigfkc.numerics.seeding import crisp, nearest_seeds
from bigfkc.values import Array

MEDIAN_MEMBERSHIP = 0.99
_FUZZIFIERS = (2.25, 2.0, 1.8, 1.65, 1.5, 1.4, 1.3, 1.25, 1.2, 1.15, 1.1)
_COLLAPSING, _LAST_RESORT = 0.8, 1.05  # a median below the first would sink to 1/C as the core iterates
_N_POINTS = 2000
_ROUNDS = 8


def fuzzifier(graph: LandmarkGraph, features: Array, n_clusters: int, rng: np.random.Generator) -> float:
    """The largest m at which half of the data keeps MEDIAN_MEMBERSHIP in a rough partition."""
    few = slice(None, None, 1 + len(graph.weights) // _N_POINTS)
    nearest = Nearest(graph.nearest.index[few, :N_BLENDED], graph.nearest.d2[few, :N_BLENDED])
    table = _k_means_distances(features, graph.mass, n_clusters, rng)
    d2 = (nearest.blending(len(features)) @ table).astype(np.float32)
    for m in _FUZZIFIERS:
        median = weighted_median(memberships(d2, m).max(axis=1), graph.weights[few])
        if median >= MEDIAN_MEMBERSHIP:
            return m
    return m if median >= _COLLAPSING else _LAST_RESORT


def fuzzifier_for_votes(
    landmarks: Landmarks, few: Coreset, features: Array, labels: Array, mass: Array
) -> float:
    """The m at which a row's largest membership is nearest to its cluster's share of the nearby votes."""
    rows = landmarks.in_cells(landmarks.place(few.points, few.scatter.astype(np.float32))[0])
    d2 = rows.blend(sq_distances(features, group_means(features, mass, labels)))
    share = rows.blend(crisp(labels, labels.max() + 1)).max(axis=1)
    return min(_FUZZIFIERS, key=lambda m: few.weights @ (memberships(d2, m).max(axis=1) - share) ** 2)


def _k_means_distances(features: Array, mass: Array, n_clusters: int, rng: np.random.Generator) -> Array:
    labels = nearest_seeds(lambda seeds: sq_distances(features, features[seeds]), mass, n_clusters, rng)
    for _ in range(_ROUNDS):
        shares = crisp(labels, n_clusters) * mass.astype(np.float32)[:, None]
        d2 = sq_distances(features, (shares / np.maximum(shares.sum(axis=0), 1e-30)).T @ features)
        labels = d2.argmin(axis=1)
    return d2
