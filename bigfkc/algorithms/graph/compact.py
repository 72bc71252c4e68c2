"""More clusters than a graph can trace: compact ones, from k-means."""

import numpy as np

from bigfkc.neighbours.condensing import cells_of
from bigfkc.neighbours.lists import Lists
from bigfkc.numerics.coreset import Coreset
from bigfkc.numerics.groups import group_means, without_gaps
from bigfkc.values import Array


def compact_clusters(data: Coreset, k: int, rng: np.random.Generator) -> Array:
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
