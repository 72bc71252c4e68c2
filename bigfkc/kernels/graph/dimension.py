"""How many dimensions the points fill, which decides how their graph is best built and cut."""

import numpy as np

from bigfkc.numerics.distances import sq_distances
from bigfkc.values import Array

FEW_DIMENSIONS, FEW_FEATURES, FEW_POINTS = 3.5, 4, 500
_PROBED_POINTS = 2000
_ABOVE_FLOOR, _LEVEL = 8.0, 1.5


def without_noise_floor(points: Array) -> Array:
    """A few points on their leading axes, if those are few and the others are level. Otherwise as they are.

    Noise in many directions makes a thin shape look roomy, and a neighbour graph would cut it into lengths.
    """
    few = points[:_PROBED_POINTS].astype(np.float64)
    n, width = few.shape
    if width <= FEW_FEATURES or n < FEW_POINTS:
        return points
    variances, axes = np.linalg.eigh(np.cov(few.T))
    variances, axes = variances[::-1], axes[:, ::-1]
    # Level noise shows variances up to the edge of the Marchenko-Pastur law.
    level = _LEVEL * (1 + np.sqrt(width / n)) ** 2
    for d in range(1, min(FEW_FEATURES, width - 2)):
        if variances[d - 1] > _ABOVE_FLOOR * variances[d] and variances[d] < level * variances[d:].mean():
            return few @ axes[:, :d]
    return points


def intrinsic_dimension(points: Array) -> float:
    """How fast the number of points grows with the radius, at two scales, of which a gap can spoil one."""
    if len(points) < 33:
        return float(points.shape[1])
    return min(_dimension_at(points, [4, 16]), points.shape[1])


def dimension_from_afar(points: Array) -> float:
    """At the scale of an eighth of the points. Spectra of mixtures are thin there, and roomy close up."""
    n = min(len(points), _PROBED_POINTS)
    return _dimension_at(points, [n // 16]) if n >= FEW_POINTS else float(points.shape[1])


def _dimension_at(points: Array, ranks: list[int]) -> float:
    few = points[:_PROBED_POINTS].astype(np.float64)
    d2 = np.sort(sq_distances(few[:400], few)) + 1e-30
    growth = np.median(np.log(d2[:, 2 * np.array(ranks)] / d2[:, ranks]), axis=0).min() / 2
    return float(np.log(2) / max(growth, 1e-3))
