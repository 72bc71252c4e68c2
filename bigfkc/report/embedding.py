"""t-SNE for a few thousand points, quick enough to draw for every page.

The attraction between neighbours is exact. In each step, the repulsion comes from a different part of the
points, which stands for all of them.
"""

import numpy as np

from bigfkc.neighbours.lists import Lists
from bigfkc.numerics.centring import Centring
from bigfkc.numerics.lanes import WIDTH, fma, in_lanes, in_place, load, splat, total
from bigfkc.values import Array

_PERPLEXITY, _TSNE_NEIGHBOURS = 20, 40
_STEPS, _EXAGGERATED_STEPS, _EXAGGERATION = 350, 120, 6.0
_REPELLING_POINTS = 1024  # a multiple of every WIDTH
_FAR_AWAY = 1e6


def embed_in_plane(points: Array) -> Array:
    """Return two coordinates for each point. The first two columns of `points` give the start."""
    n_points, rng = len(points), np.random.default_rng(0)
    neighbours, affinities = _affinities(Centring.of(points)(points))
    places = 1e-2 * points[:, :2] / (points[:, 0].std() or 1) + rng.normal(0, 1e-4, (n_points, 2))
    places = places.astype(np.float32)
    velocity, gains = np.zeros_like(places), np.ones_like(places)
    attraction, repulsion = np.empty_like(places), np.empty_like(places)
    rate = max(n_points / _EXAGGERATION, 50)

    for step in range(_STEPS):
        is_early = step < _EXAGGERATED_STEPS
        _attract(places, neighbours, affinities, attraction)
        others = places[rng.permutation(n_points)[:_REPELLING_POINTS]]
        padded = np.pad(others, ((0, -len(others) % WIDTH), (0, 0)), constant_values=_FAR_AWAY)
        repulsion_total = _repel(places, in_lanes(padded), repulsion) - len(others)  # no point repels itself
        gradient = (_EXAGGERATION if is_early else 1) * attraction - repulsion / max(repulsion_total, 1e-6)

        gains = np.where(velocity * gradient < 0, gains + 0.2, np.maximum(0.8 * gains, 0.01))
        velocity = (0.5 if is_early else 0.8) * velocity - rate * gains * gradient
        places += velocity
    return places


def _affinities(points: Array) -> tuple[Array, Array]:
    """Each point's nearest neighbours, and Gaussian weights on them that have the wanted perplexity."""
    neighbours, d2 = Lists(points)(points, min(_TSNE_NEIGHBOURS + 1, len(points)))
    neighbours, d2 = np.ascontiguousarray(neighbours[:, 1:]), d2[:, 1:].astype(np.float64)
    excess = d2 - d2[:, :1]
    excess /= np.median(excess, axis=1, keepdims=True) + 1e-30
    log_precision, stride = np.zeros((len(points), 1)), 4.0
    for _ in range(10):
        weights = np.exp(-np.exp(log_precision) * excess) + 1e-30
        weights /= weights.sum(axis=1, keepdims=True)
        entropy = -(weights * np.log(weights)).sum(axis=1, keepdims=True)
        log_precision += np.where(entropy > np.log(_PERPLEXITY), stride, -stride)
        stride /= 2
    return neighbours, (weights / (2 * len(points))).astype(np.float32)


@in_place
def _attract(places: Array, neighbours: Array, affinities: Array, forces: Array) -> None:
    for i in range(len(places)):
        forces[i, 0] = forces[i, 1] = 0
    for i in range(len(places)):
        for rank in range(neighbours.shape[1]):
            j = np.uintp(neighbours[i, rank])
            dx, dy = places[i, 0] - places[j, 0], places[i, 1] - places[j, 1]
            pull = affinities[i, rank] / (np.float32(1) + dx * dx + dy * dy)
            forces[i, 0] += pull * dx
            forces[i, 1] += pull * dy
            forces[j, 0] -= pull * dx
            forces[j, 1] -= pull * dy


@in_place
def _repel(places: Array, others: Array, forces: Array) -> float:
    """Fill in Σ q² (y - y') over the others, with q the Cauchy kernel, and return the sum of all the q."""
    kernel_sum = 0.0
    for i in range(len(places)):
        along_x = along_y = kernels = splat(0.0)
        for block in range(0, len(others), 2):
            dx, dy = places[i, 0] - load(others, block), places[i, 1] - load(others, block + 1)
            kernel = 1.0 / fma(dx, dx, fma(dy, dy, 1.0))
            along_x, along_y = fma(kernel * kernel, dx, along_x), fma(kernel * kernel, dy, along_y)
            kernels = kernels + kernel
        forces[i, 0], forces[i, 1] = total(along_x), total(along_y)
        kernel_sum += total(kernels)
    return kernel_sum
