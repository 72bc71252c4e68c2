"""Pairing the clusters of two partitions of the same points.

MERGED metrics.shares: Whether two shares differ: by more than chance allows, and by enough to matter.

MERGED metrics.separation: Whether two sets of rows are one cloud or two, judged along the line between their medians.
"""

import numpy as np
from numpy.typing import ArrayLike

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


FALSE_ALARMS = 1e-4  # a bound on the chance that one family of tests finds something in unchanged data
SMALL = 0.2  # Cohen's h between 50% and 60%, between 1% and 4%, and between none and 1%


def effective_count(weights: Array) -> float:
    """As many rows of equal weight would give a share the same variance."""
    scaled = weights / weights.max()
    return float(scaled.sum() ** 2 / (scaled @ scaled))


def effect(before: ArrayLike, now: ArrayLike) -> Array:
    """Cohen's h, which is positive for a rise."""
    return 2 * (np.arcsin(np.sqrt(np.clip(now, 0, 1))) - np.arcsin(np.sqrt(np.clip(before, 0, 1))))


def evidence(before: ArrayLike, n_before: float, now: ArrayLike, n_now: float) -> Array:
    """The log likelihood ratio of two shares against one. By chance it passes t about once in exp(t)."""
    before, now = np.clip(before, 0, 1), np.clip(now, 0, 1)
    pooled = (n_before * before + n_now * now) / (n_before + n_now)
    return n_before * _divergence(before, pooled) + n_now * _divergence(now, pooled)


def beyond_chance(before: ArrayLike, n_before: float, now: ArrayLike, n_now: float, n_tests: float) -> Array:
    return evidence(before, n_before, now, n_now) > np.log(n_tests / FALSE_ALARMS)


def has_risen(
    before: ArrayLike, n_before: float, now: ArrayLike, n_now: float, n_tests: float = 1, least: float = SMALL
) -> Array:
    return (effect(before, now) >= least) & beyond_chance(before, n_before, now, n_now, n_tests)


def reshuffled(before: Array, n_before: float, now: Array, n_now: float) -> float:
    """The share of the rows that would have to change class, less what chance accounts for."""
    pooled = (n_before * before + n_now * now) / (n_before + n_now)
    noise = 1 / n_before + 1 / n_now
    # Beside the mean of the total variation under chance, McDiarmid's bound on its excess.
    chance = np.sqrt(pooled * (1 - pooled) * noise / (2 * np.pi)).sum()
    return float(np.abs(now - before).sum() / 2 - chance - np.sqrt(noise * np.log(1 / FALSE_ALARMS) / 2))


def _divergence(p: Array, q: Array) -> Array:
    tiny = 1e-300
    return p * np.log((p + tiny) / (q + tiny)) + (1 - p) * np.log((1 - p + tiny) / (1 - q + tiny))


_FEWEST = 5  # rows, to have a place and a spread
_SPREADS = 1.5  # between the medians of clouds that mostly overlap
_VALLEY = 0.5  # of the lower peak's density


def overlap(one: Array, other: Array) -> bool:
    if min(len(one), len(other)) < _FEWEST:
        return False
    quartiles = np.array([np.quantile(side, [0.25, 0.5, 0.75]) for side in _along(one, other)])
    spread = (quartiles[:, 2] - quartiles[:, 0]).mean() / 1.35  # a Gaussian's standard deviation
    return bool(abs(quartiles[0, 1] - quartiles[1, 1]) <= _SPREADS * spread)


def has_valley(one: Array, other: Array) -> bool:
    """Whether the rows thin out between the two. They do if either side is all but empty."""
    if min(len(one), len(other)) < _FEWEST:
        return True
    sides = _along(one, other)
    places = np.linspace(np.median(sides[0]), np.median(sides[1]), 13)
    values, reach = np.sort(np.concatenate(sides)), abs(places[-1] - places[0]) / 8
    counts = values.searchsorted(places + reach, "right") - values.searchsorted(places - reach)
    return bool(counts[1:-1].min() < _VALLEY * min(counts[0], counts[-1]))


def _along(one: Array, other: Array) -> tuple[Array, Array]:
    line = np.median(one, axis=0).astype(np.float64) - np.median(other, axis=0)
    return one @ line, other @ line
