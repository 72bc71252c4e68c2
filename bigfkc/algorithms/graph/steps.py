"""Flags, categories and counts. The steps between their values are no gaps, unless other features agree."""

import numpy as np

from bigfkc.algorithms.graph import tuning
from bigfkc.algorithms.graph.dimension import sorted_distances
from bigfkc.numerics.coreset import Coreset
from bigfkc.numerics.groups import group_means, without_gaps
from bigfkc.values import Array

_INSPECTED = 4096  # points
_COARSE = 0.6  # of the distance to the farthest neighbour


def related_features(points: Array, order: Array, known: Array) -> Array | None:
    """The features of `points[order]` but for flags that are correlated with no other. None for all.

    A category's levels are flags that are never set together, and their correlations do not count.
    `known` holds pairs of a point and its class, and a flag that tells the classes apart is kept too.
    """
    few = points[order[: min(_INSPECTED, 2**21 // points.shape[1])]]
    low, high = few.min(axis=0), few.max(axis=0)
    flags = np.flatnonzero(((few == low) | (few == high)).all(axis=0) & (low < high))
    # Among as many flags as a fingerprint or a bag of words has, no single one divides the graph.
    if not 0 < len(flags) <= tuning.WIDEST or len(few) < 100:
        return None
    scores = (few - low.astype(np.float64)) / np.where(low < high, high.astype(np.float64) - low, 1)
    counted = np.tile(low < high, (len(flags), 1))
    counted[:, flags] = scores[:, flags].T @ scores[:, flags] > 0
    counted[np.arange(len(flags)), flags] = False
    scores = (scores - scores.mean(axis=0)) / np.maximum(scores.std(axis=0), 1e-9)
    relation = (((scores[:, flags].T @ scores) / len(few)) ** 2 * counted).sum(axis=1)
    unrelated = relation < _by_chance(counted.sum(axis=1), len(few))
    if len(known):
        classes, values = without_gaps(known[:, 1]), points[known[:, 0]][:, flags] == high[flags]
        explained = group_means(values, np.ones(len(known)), classes)[classes].var(axis=0)
        unrelated &= explained <= _by_chance(classes.max(), len(known)) * values.var(axis=0)
    kept = np.setdiff1d(np.arange(points.shape[1]), flags[unrelated])
    return kept if 0 < len(kept) < points.shape[1] else None


def _by_chance(n_terms: Array, n_points: int) -> Array:
    """What a sum of so many squared correlations hardly ever reaches, and a little more."""
    return (n_terms + 4 * np.sqrt(2 * n_terms)) / n_points + 0.01


def spread_over_steps(data: Coreset, rng: np.random.Generator, *, always: bool = False) -> Array:
    """The points, with each value spread evenly over its step, if neighbours reach across only one."""
    if len(data) <= 2 * tuning.NEIGHBOURS:
        return data.points
    spread = data.points
    coarse = 0 if always else _COARSE * np.median(sorted_distances(data.points, tuning.NEIGHBOURS)[:, -1])
    for column, values in enumerate(np.sort(data.points[:_INSPECTED], axis=0).T):
        gaps = np.diff(values)
        if gaps.any() and (step := np.quantile(gaps[gaps > 0], 0.5, method="lower")) > coarse:
            spread = spread.copy() if spread is data.points else spread
            spread[:, column] += step * (rng.random(len(data), np.float32) - np.float32(0.5))
    return spread
