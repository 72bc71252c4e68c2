"""Points like the data but without clusters, which show what the members find by chance."""

import numpy as np

from bigfkc.numerics.coreset import Coreset
from bigfkc.numerics.distances import draw

_MOST_POINTS = 4000  # what chance gives hardly depends on the number beyond this


def without_clusters(data: Coreset, rng: np.random.Generator) -> Coreset:
    """The data's covariance and, once that is taken out, independent margins with their valleys filled.

    Skew and hard edges stay, since they are no clusters. A gap in one coordinate goes, since it is one.
    """
    n, few = min(len(data), _MOST_POINTS), data[: 4 * _MOST_POINTS]
    uneven = few.weights.max() > 2 * few.weights.min()
    points = few.points[draw(few.weights, 4 * n, rng)] if uneven else few.points
    centred = points - points.mean(axis=0, dtype=np.float64)
    variances, axes = np.linalg.eigh(centred.T @ centred)
    deviations = np.sqrt(np.maximum(variances, 1e-12 * variances[-1] + 1e-300))
    # Of all the ways to whiten, this one turns the coordinates least.
    whitened = centred @ (axes / deviations @ axes.T)

    # Knots lie closer in the tails, and bins hold enough points that chance digs no valleys.
    shares = 1 / (1 + np.exp(np.linspace(np.log(n + 1), -np.log(n + 1), int(np.clip(n**0.5, 6, 32)))))
    drawn = rng.random((n, len(axes)))
    for column, knots in enumerate(np.quantile(whitened, shares, axis=0).T):
        widths = np.diff(knots) + 1e-3 * np.ptp(knots) / len(knots) + 1e-30
        density = np.diff(shares) / widths
        filled = np.minimum(np.maximum.accumulate(density), np.maximum.accumulate(density[::-1])[::-1])
        below = np.r_[0, np.cumsum(filled * widths)]
        drawn[:, column] = np.interp(drawn[:, column] * below[-1], below, np.r_[0, np.cumsum(widths)])
    drawn -= drawn.mean(axis=0)
    drawn *= whitened.std(axis=0) / (drawn.std(axis=0) + 1e-300)
    return Coreset.of_rows((drawn @ (axes * deviations @ axes.T)).astype(np.float32), np.full(n, 1 / n))
