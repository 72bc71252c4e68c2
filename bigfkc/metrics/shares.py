"""Whether two shares differ: by more than chance allows, and by enough to matter."""

import numpy as np
from numpy.typing import ArrayLike

from bigfkc.values import Array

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
