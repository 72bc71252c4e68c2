"""t-SNE for a few thousand points, which is quick enough to run for every map.

Its attraction between neighbours is exact. Its repulsion comes from a different sample of the points in each
step, which stands for all of them.
"""

import numpy as np

from bigfkc.neighbours.lists import Lists
from bigfkc.numerics.centring import Centring
from bigfkc.numerics.lanes import WIDTH, fma, in_place, load, pack_lanes, reduce_sum, splat
from bigfkc.values import Array

_TSNE_NEIGHBOURS = 40
_PERPLEXITY = 20
_N_STEPS = 350
_N_EXAGGERATED_STEPS = 120
_EXAGGERATION = 6.0
_REPELLING_POINTS = 1024  # a multiple of every WIDTH
_FAR_AWAY = 1e6


def embed_in_plane(points: Array) -> Array:
    """Return two t-SNE coordinates for each point. The first two columns of `points` give the start."""
    n_points = len(points)
    rng = np.random.default_rng(0)
    neighbours, affinities = _compute_affinities(Centring.fit(points)(points))
    xy = 1e-2 * points[:, :2] / (points[:, 0].std() or 1) + rng.normal(0, 1e-4, (n_points, 2))
    xy = xy.astype(np.float32)
    velocity, gains = np.zeros_like(xy), np.ones_like(xy)
    attraction, repulsion = np.empty_like(xy), np.empty_like(xy)
    learning_rate = max(n_points / _EXAGGERATION, 50)

    for step in range(_N_STEPS):
        is_early = step < _N_EXAGGERATED_STEPS
        _attract(xy, neighbours, affinities, attraction)
        others = xy[rng.permutation(n_points)[:_REPELLING_POINTS]]
        padded = np.pad(others, ((0, -len(others) % WIDTH), (0, 0)), constant_values=_FAR_AWAY)
        kernel_sum = _repel(xy, pack_lanes(padded), repulsion) - len(others)  # No point repels itself.
        gradient = (_EXAGGERATION if is_early else 1) * attraction - repulsion / max(kernel_sum, 1e-6)

        gains = np.where(velocity * gradient < 0, gains + 0.2, np.maximum(0.8 * gains, 0.01))
        momentum = 0.5 if is_early else 0.8
        velocity = momentum * velocity - learning_rate * gains * gradient
        xy += velocity
    return xy


def _compute_affinities(points: Array) -> tuple[Array, Array]:
    """Return each point's nearest neighbours, and Gaussian weights on them with the wanted perplexity."""
    neighbours, d2 = Lists(points)(points, min(_TSNE_NEIGHBOURS + 1, len(points)))
    neighbours = np.ascontiguousarray(neighbours[:, 1:])
    d2 = d2[:, 1:].astype(np.float64)
    excess = d2 - d2[:, :1]
    excess /= np.median(excess, axis=1, keepdims=True) + 1e-30
    # Each point's precision is found by bisection.
    log_precision = np.zeros((len(points), 1))
    stride = 4.0
    for _ in range(10):
        weights = np.exp(-np.exp(log_precision) * excess) + 1e-30
        weights /= weights.sum(axis=1, keepdims=True)
        entropy = -(weights * np.log(weights)).sum(axis=1, keepdims=True)
        log_precision += np.where(entropy > np.log(_PERPLEXITY), stride, -stride)
        stride /= 2
    return neighbours, (weights / (2 * len(points))).astype(np.float32)


@in_place
def _attract(xy: Array, neighbours: Array, affinities: Array, forces: Array) -> None:
    """Fill `forces` with Σ p q (y - y') over the neighbours, with p the affinity and q the Cauchy kernel."""
    for i in range(len(xy)):
        forces[i, 0] = forces[i, 1] = 0
    for i in range(len(xy)):
        for rank in range(neighbours.shape[1]):
            j = np.uintp(neighbours[i, rank])
            dx, dy = xy[i, 0] - xy[j, 0], xy[i, 1] - xy[j, 1]
            pull = affinities[i, rank] / (np.float32(1) + dx * dx + dy * dy)
            forces[i, 0] += pull * dx
            forces[i, 1] += pull * dy
            forces[j, 0] -= pull * dx
            forces[j, 1] -= pull * dy


@in_place
def _repel(xy: Array, others: Array, forces: Array) -> float:
    """Fill `forces` with Σ q² (y - y') over the others, with q the Cauchy kernel. Return the sum of all q."""
    kernel_sum = 0.0
    for i in range(len(xy)):
        force_x = force_y = kernels = splat(0.0)
        for block in range(0, len(others), 2):
            dx, dy = xy[i, 0] - load(others, block), xy[i, 1] - load(others, block + 1)
            kernel = 1.0 / fma(dx, dx, fma(dy, dy, 1.0))
            force_x, force_y = fma(kernel * kernel, dx, force_x), fma(kernel * kernel, dy, force_y)
            kernels = kernels + kernel
        forces[i, 0], forces[i, 1] = reduce_sum(force_x), reduce_sum(force_y)
        kernel_sum += reduce_sum(kernels)
    return kernel_sum
