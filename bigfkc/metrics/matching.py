"""Pairing the clusters of two partitions of the same points."""

import numpy as np

from bigfkc.values import Array


def best_order(shared: Array) -> Array:
    """For each cluster of the first partition, its partner in the second, given the weight they share."""
    from scipy.optimize import linear_sum_assignment

    return linear_sum_assignment(shared, maximize=True)[1]


def agreement(first: Array, second: Array, weights: Array) -> float:
    """The share of the weight that two labellings put together, under the best pairing."""
    k = max(first.max(), second.max()) + 1
    shared = np.bincount(first * k + second, weights, k * k).reshape(k, k)
    return float(shared[np.arange(k), best_order(shared)].sum() / weights.sum())


def best_jaccard(labels: Array, others: Array, weights: Array) -> Array:
    """For each cluster of `labels`, its highest Jaccard index with a cluster of `others`."""
    n_others = int(others.max()) + 1
    pairs, pair_of = np.unique(labels.astype(np.int64) * n_others + others, return_inverse=True)
    own, other = np.divmod(pairs, n_others)
    both = np.bincount(pair_of, weights)
    either = np.bincount(labels, weights)[own] + np.bincount(others, weights)[other] - both
    best = np.zeros(labels.max() + 1)
    np.maximum.at(best, own, np.minimum(both / either, 1))
    return best


def adjusted_rand_index(shared: Array) -> float:
    """From the table of rows that each pair of clusters shares."""

    def pairs(counts: Array) -> float:
        return float((counts * (counts - 1.0)).sum() / 2)

    first, second = pairs(shared.sum(axis=1)), pairs(shared.sum(axis=0))
    expected = first * second / pairs(shared.sum(keepdims=True))
    room = (first + second) / 2 - expected
    return (pairs(shared) - expected) / room if room else 1.0
