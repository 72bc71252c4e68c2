"""Weighted greedy k-means++, in any space that can measure distances to its own points."""

import math
from collections.abc import Callable

import numpy as np

from bigfkc.numerics.distances import draw
from bigfkc.values import Array


def nearest_seeds(
    to_points: Callable[[Array], Array], weights: Array, n_clusters: int, rng: np.random.Generator
) -> Array:
    """Choose seeds, and return the number of each point's nearest.

    `to_points(indices)` gives squared distances of shape (n, len(indices)). Each seed is the best of a few
    candidates, drawn in proportion to weight times squared distance from the seeds so far.
    """
    d2 = to_points(draw(weights, 1, rng))[:, 0]
    nearest = np.zeros(len(weights), np.intp)
    for number in range(1, n_clusters):
        closer = with_one_more(to_points, weights, d2, n_clusters, rng)
        nearest[closer < d2] = number
        d2 = closer
    return nearest


def relocated(
    to_points: Callable[[Array], Array], weights: Array, d2: Array, rng: np.random.Generator
) -> Array:
    """Labels after moving the centre that would be missed least to where a centre is needed most.

    With many clusters, most starts leave two centres in one cluster and one between two others.
    """
    n_clusters, labels, two = d2.shape[1], d2.argmin(axis=1), np.partition(d2, 1, axis=1)
    spare = np.bincount(labels, weights * (two[:, 1] - two[:, 0]), n_clusters).argmin()
    without = np.where(np.arange(n_clusters) == spare, np.inf, d2)
    labels, least = without.argmin(axis=1), without.min(axis=1)
    elsewhere = np.where(least > two[:, 0], 0, least)
    labels[with_one_more(to_points, weights, elsewhere, n_clusters, rng) < elsewhere] = spare
    return labels


def with_one_more(
    to_points: Callable[[Array], Array], weights: Array, d2: Array, n_clusters: int, rng: np.random.Generator
) -> Array:
    """Squared distances to the nearest seed, once the best of a few candidates is added."""
    trials = 2 + int(2 * math.log(n_clusters))
    candidates = np.minimum(to_points(draw(weights * d2, trials, rng)), d2[:, None])
    return candidates[:, np.argmin(weights @ candidates)]


def crisp(labels: Array, n_clusters: int) -> Array:
    """Memberships of 1 and 0."""
    u = np.zeros((len(labels), n_clusters), np.float32)
    u[np.arange(len(labels)), labels] = 1
    return u
