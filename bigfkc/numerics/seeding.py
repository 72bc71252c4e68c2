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
    trials = 2 + int(2 * math.log(n_clusters))
    d2 = to_points(draw(weights, 1, rng))[:, 0]
    nearest = np.zeros(len(weights), np.intp)
    for number in range(1, n_clusters):
        candidates = np.minimum(to_points(draw(weights * d2, trials, rng)), d2[:, None])
        closer = candidates[:, np.argmin(weights @ candidates)]
        nearest[closer < d2] = number
        d2 = closer
    return nearest


def crisp(labels: Array, n_clusters: int) -> Array:
    """Memberships of 1 and 0."""
    u = np.zeros((len(labels), n_clusters), np.float32)
    u[np.arange(len(labels)), labels] = 1
    return u
