"""Cutting weighted points into parts of equal weight."""

import numpy as np

from bigfkc.numerics.distances import draw, sq_norms
from bigfkc.values import Array

_FEW, _ROUNDS, _TILE = 2048, 3, 8192


def equal_parts(
    points: Array, weights: Array, members: Array, n_parts: int, rng: np.random.Generator
) -> list[Array]:
    """The `members`, at least `n_parts` indices of points, in that many compact parts. None is empty.

    Each cut runs across the line between two means, as near to their border as whole parts allow.
    """
    parts, waiting = [], [(members, n_parts)]
    while waiting:
        own, count = waiting.pop()
        if count == 1:
            parts.append(own)
            continue
        line, share = _two_means(points[own[:: 1 + len(own) // _FEW]], rng)
        along = [points[own[first : first + _TILE]] @ line for first in range(0, len(own), _TILE)]
        own = own[np.argsort(np.concatenate(along), kind="stable")]
        fewest = max(1, count // 8)
        lower, mass = min(max(round(share * count), fewest), count - fewest), np.cumsum(weights[own])
        cut = int(np.searchsorted(mass - weights[own] / 2, mass[-1] * lower / count))
        cut = min(max(cut, lower), len(own) - (count - lower))
        waiting += [(own[cut:], count - lower), (own[:cut], lower)]
    return parts


def _two_means(points: Array, rng: np.random.Generator) -> tuple[Array, float]:
    """The direction from one mean to the other, and the first one's share of the points."""
    points = points - points[rng.integers(len(points))]
    low, high = points[0] * 0, points[draw(sq_norms(points), 1, rng)[0]]
    for _ in range(_ROUNDS):
        upper = (points @ (high - low) > (high + low) @ (high - low) / 2).astype(np.float32)
        if not 0 < (n_upper := upper.sum()) < len(points):
            break
        low, high = (1 - upper) @ points / (len(points) - n_upper), upper @ points / n_upper
    return high - low, 1 - float(n_upper) / len(points)
