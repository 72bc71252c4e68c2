"""Weighted greedy k-means++, in any space that can measure distances to its own points."""

import math
from collections.abc import Callable

import numpy as np

from bigfkc.numerics.distances import draw_weighted
from bigfkc.values import Array


def nearest_seeds(
    to_points: Callable[[Array], Array], weights: Array, n_clusters: int, rng: np.random.Generator
) -> Array:
    """Choose seeds, and return the number of the nearest seed to each point.

    `to_points(indices)` gives squared distances of shape (n, len(indices)). Each seed is the best of a few
    candidates, drawn in proportion to weight times squared distance from the seeds so far.
    """
    d2 = to_points(draw_weighted(weights, 1, rng))[:, 0]
    nearest = np.zeros(len(weights), np.intp)
    for number in range(1, n_clusters):
        new_d2 = add_seed(to_points, weights, d2, n_clusters, rng)
        nearest[new_d2 < d2] = number
        d2 = new_d2
    return nearest


def relocate_centre(
    to_points: Callable[[Array], Array], weights: Array, d2: Array, rng: np.random.Generator
) -> Array:
    """Return the labels after moving the centre that would be missed least to where a centre is needed most.

    With many clusters, most starts leave two centres in one cluster and one between two others.
    """
    n_clusters = d2.shape[1]
    labels = d2.argmin(axis=1)
    nearest_two = np.partition(d2, 1, axis=1)
    removal_costs = np.bincount(labels, weights * (nearest_two[:, 1] - nearest_two[:, 0]), n_clusters)
    moved = removal_costs.argmin()
    d2_without = np.where(np.arange(n_clusters) == moved, np.inf, d2)
    labels, nearest_d2 = d2_without.argmin(axis=1), d2_without.min(axis=1)
    # The points that lost their centre count as served, so that it is not put back among them.
    d2_elsewhere = np.where(nearest_d2 > nearest_two[:, 0], 0, nearest_d2)
    new_d2 = add_seed(to_points, weights, d2_elsewhere, n_clusters, rng)
    labels[new_d2 < d2_elsewhere] = moved
    return labels


def add_seed(
    to_points: Callable[[Array], Array], weights: Array, d2: Array, n_clusters: int, rng: np.random.Generator
) -> Array:
    """Add the best of a few candidate seeds, and return the squared distances to the nearest seed."""
    n_trials = 2 + int(2 * math.log(n_clusters))
    candidates = np.minimum(to_points(draw_weighted(weights * d2, n_trials, rng)), d2[:, None])
    return candidates[:, np.argmin(weights @ candidates)]


def crisp(labels: Array, n_clusters: int) -> Array:
    """Return the labels as memberships of 1 and 0, of shape (n_points, n_clusters)."""
    u = np.zeros((len(labels), n_clusters), np.float32)
    u[np.arange(len(labels)), labels] = 1
    return u
