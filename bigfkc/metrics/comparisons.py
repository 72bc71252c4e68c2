"""Compare two partitions of the same points, two shares of rows, or two clouds of rows."""

import numpy as np
from numpy.typing import ArrayLike

from bigfkc.values import Array

SMALL_EFFECT = 0.2  # This is Cohen's h between 50% and 60%, between 1% and 4%, and between none and 1%.
_FALSE_ALARM_RATE = 1e-4  # It bounds the chance that one family of tests finds something in unchanged data.
_MIN_CLOUD_ROWS = 5  # Fewer rows have no reliable position or spread.
_OVERLAP_DEVIATIONS = 1.5  # Clouds mostly overlap if their medians are within this many standard deviations.
_VALLEY_DENSITY = 0.5  # A valley has less than this share of the lower peak's density.


def match_clusters(shared: Array) -> Array:
    """Return the partner of each cluster of one partition in another, given the weight that pairs share."""
    from scipy.optimize import linear_sum_assignment

    return linear_sum_assignment(shared, maximize=True)[1]


def measure_agreement(first: Array, second: Array, weights: Array) -> float:
    """Return the share of the weight on which two labellings agree, under the best pairing of clusters."""
    k = max(first.max(), second.max()) + 1
    shared = np.bincount(first * k + second, weights, k * k).reshape(k, k)
    return float(shared[np.arange(k), match_clusters(shared)].sum() / weights.sum())


def compute_best_jaccard(labels: Array, others: Array, weights: Array) -> Array:
    """Return, for each cluster of `labels`, its highest Jaccard index with a cluster of `others`."""
    n_others = int(others.max()) + 1
    pairs, pair_ids = np.unique(labels.astype(np.int64) * n_others + others, return_inverse=True)
    first, second = np.divmod(pairs, n_others)
    intersections = np.bincount(pair_ids, weights)
    unions = np.bincount(labels, weights)[first] + np.bincount(others, weights)[second] - intersections
    best = np.zeros(labels.max() + 1)
    np.maximum.at(best, first, np.minimum(intersections / unions, 1))
    return best


def adjusted_rand_index(contingency: Array) -> float:
    """Return the adjusted Rand index, given the number of rows that each pair of clusters shares."""

    def count_pairs(counts: Array) -> float:
        return float((counts * (counts - 1.0)).sum() / 2)

    first, second = count_pairs(contingency.sum(axis=1)), count_pairs(contingency.sum(axis=0))
    expected = first * second / count_pairs(contingency.sum(keepdims=True))
    max_excess = (first + second) / 2 - expected
    return (count_pairs(contingency) - expected) / max_excess if max_excess else 1.0


def normalised_mutual_information(contingency: Array) -> float:
    """Return the mutual information of two partitions, divided by the larger of their entropies."""

    def measure_entropy(counts: Array) -> float:
        shares = counts[counts > 0] / counts.sum()
        return float(-shares @ np.log(shares))

    first, second = measure_entropy(contingency.sum(axis=1)), measure_entropy(contingency.sum(axis=0))
    information = first + second - measure_entropy(contingency)
    return float(np.clip(information / max(first, second), 0, 1)) if first or second else 1.0


def count_effective_rows(weights: Array) -> float:
    """Return how many rows of equal weight would give a share the same variance as these weights do."""
    scaled = weights / weights.max()
    return float(scaled.sum() ** 2 / (scaled @ scaled))


def compute_cohens_h(before: ArrayLike, now: ArrayLike) -> Array:
    """Return the effect size of a change between two shares. It is positive for a rise."""
    return 2 * (np.arcsin(np.sqrt(np.clip(now, 0, 1))) - np.arcsin(np.sqrt(np.clip(before, 0, 1))))


def compute_log_likelihood_ratio(before: ArrayLike, n_before: float, now: ArrayLike, n_now: float) -> Array:
    """Return the evidence for two shares against one. By chance it exceeds t about once in exp(t) times."""
    before, now = np.clip(before, 0, 1), np.clip(now, 0, 1)
    pooled = (n_before * before + n_now * now) / (n_before + n_now)
    return n_before * _compute_kl_divergence(before, pooled) + n_now * _compute_kl_divergence(now, pooled)


def is_significant(before: ArrayLike, n_before: float, now: ArrayLike, n_now: float, n_tests: float) -> Array:
    """Return whether two shares differ by more than chance allows in a family of `n_tests` tests."""
    return compute_log_likelihood_ratio(before, n_before, now, n_now) > np.log(n_tests / _FALSE_ALARM_RATE)


def has_risen(
    before: ArrayLike,
    n_before: float,
    now: ArrayLike,
    n_now: float,
    n_tests: float = 1,
    least: float = SMALL_EFFECT,
) -> Array:
    """Return whether a share has risen significantly, and by a Cohen's h of `least` or more."""
    return (compute_cohens_h(before, now) >= least) & is_significant(before, n_before, now, n_now, n_tests)


def measure_reshuffling(before: Array, n_before: float, now: Array, n_now: float) -> float:
    """Return the share of the rows that would have to change class, less what chance accounts for."""
    total_variation = np.abs(now - before).sum() / 2
    pooled = (n_before * before + n_now * now) / (n_before + n_now)
    noise = 1 / n_before + 1 / n_now
    mean_by_chance = np.sqrt(pooled * (1 - pooled) * noise / (2 * np.pi)).sum()
    excess_by_chance = np.sqrt(noise * np.log(1 / _FALSE_ALARM_RATE) / 2)  # McDiarmid's bound
    return float(total_variation - mean_by_chance - excess_by_chance)


def is_overlapping(one: Array, other: Array) -> bool:
    """Return whether two clouds of rows mostly overlap on the line between their medians."""
    if min(len(one), len(other)) < _MIN_CLOUD_ROWS:
        return False
    quartiles = np.array([np.quantile(side, [0.25, 0.5, 0.75]) for side in _project_on_line(one, other)])
    deviation = (quartiles[:, 2] - quartiles[:, 0]).mean() / 1.35  # as it would be for a Gaussian
    return bool(abs(quartiles[0, 1] - quartiles[1, 1]) <= _OVERLAP_DEVIATIONS * deviation)


def has_valley(one: Array, other: Array) -> bool:
    """Return whether the rows thin out between two clouds. They do if either cloud is almost empty."""
    if min(len(one), len(other)) < _MIN_CLOUD_ROWS:
        return True
    sides = _project_on_line(one, other)
    values = np.sort(np.concatenate(sides))
    centres = np.linspace(np.median(sides[0]), np.median(sides[1]), 13)
    radius = abs(centres[-1] - centres[0]) / 8
    counts = values.searchsorted(centres + radius, "right") - values.searchsorted(centres - radius)
    return bool(counts[1:-1].min() < _VALLEY_DENSITY * min(counts[0], counts[-1]))


def _compute_kl_divergence(p: Array, q: Array) -> Array:
    tiny = 1e-300
    return p * np.log((p + tiny) / (q + tiny)) + (1 - p) * np.log((1 - p + tiny) / (1 - q + tiny))


def _project_on_line(one: Array, other: Array) -> tuple[Array, Array]:
    """Return the positions of both clouds' rows along the line between their medians."""
    line = np.median(one, axis=0).astype(np.float64) - np.median(other, axis=0)
    return one @ line, other @ line
