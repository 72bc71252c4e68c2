"""How many dimensions the points fill at each scale. Points are shuffled, so leading ones are a sample."""

import numpy as np

from bigfkc.algorithms.graph import tuning
from bigfkc.numerics.distances import sq_distances, sq_norms
from bigfkc.values import Array

_PROBES, _PROBED_POINTS = 64, 2000
_TILE = 8192
_ABOVE_FLOOR, _LEVEL = 8.0, 1.5


def sorted_distances(points: Array, depth: int, n_probes: int = _PROBES) -> Array:
    """From each of a few points to its `depth` nearest others, nearest first."""
    probes = points[:n_probes].astype(np.float64)
    d2 = np.empty((len(probes), len(points)), np.float32)
    for first in range(0, len(points), _TILE):
        d2[:, first : first + _TILE] = sq_distances(probes, points[first : first + _TILE].astype(np.float64))
    d2.partition(depth)
    rounding = 1e-15 * sq_norms(probes)[:, None] + 1e-30
    return np.sqrt(np.sort(d2[:, : depth + 1])[:, 1:] + rounding)


def dimensions(distances: Array, ranks: Array) -> Array:
    """At each rank, how fast the number of points grows with the radius, on the way to twice that rank."""
    growth = np.median(np.log(distances[:, 2 * ranks - 1] / distances[:, ranks - 1]), axis=0)
    return np.log(2) / np.maximum(growth, 1e-3)


def is_thin(points: Array) -> bool:
    """Whether they lie along lines, sheets or solids. Two scales are tried, since a gap can spoil one."""
    few = points[:_PROBED_POINTS]
    if _n_features_above_noise(few) <= tuning.THIN_FEATURES:
        return True
    if len(few) <= 32:
        return False
    return bool(dimensions(sorted_distances(few, 32, 400), np.array([4, 16])).max() <= tuning.THIN_DIMENSION)


def _n_features_above_noise(few: Array) -> int:
    """Level noise in many directions makes a thin shape look roomy, and a layout cuts it into lengths."""
    n, width = few.shape
    if width <= tuning.THIN_FEATURES or n < 10 * width:
        return width
    variances = np.linalg.eigvalsh(np.cov(few.T.astype(np.float64)))[::-1]
    level = _LEVEL * (1 + np.sqrt(width / n)) ** 2  # such noise reaches the edge of the Marchenko-Pastur law
    for d in range(1, min(tuning.THIN_FEATURES, width - 2)):
        if variances[d - 1] > _ABOVE_FLOOR * variances[d] and variances[d] < level * variances[d:].mean():
            return d
    return width
