"""A member's micro-clusters in few dimensions: k-means, joined by edges that weaken in valleys of density."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy import sparse

from bigfkc.algorithms.graph import tuning
from bigfkc.algorithms.graph.micro_clusters import MicroClusters
from bigfkc.neighbours.condensing import coreset_of
from bigfkc.neighbours.k_means import nearest_of
from bigfkc.neighbours.lists import Lists
from bigfkc.numerics.coreset import Coreset
from bigfkc.stages import Stages
from bigfkc.values import Array

_PEERS, _CLOSE_PEERS = 64, 12
_HALO = 0.01  # the weight of anchors at twice the depth, which hold on to stray fragments
_TINY = 1e-30


class View(NamedTuple):
    """Each fails on different data, so the members take them in turn."""

    breadth: float  # a factor on the number of anchors
    density_power: float  # edges weaken where the data is sparse
    prominence_power: float  # edges weaken where it is sparser than nearby
    volume_power: float  # 1 measures a cluster by its weakened edges, 0 by its weight


VIEWS = (
    View(1.0, 1.0, 1.0, 0.5),  # clusters of unequal size
    View(0.5, 0.0, 2.5, 1.0),  # thin shapes and narrow valleys
    View(2.0, 1.5, 0.0, 1.0),  # overlapping and noisy clusters
)


def by_density(
    data: Coreset, kept: Array, counts: list[int], view: View, rng: np.random.Generator
) -> Iterator[MicroClusters]:
    """For each count in turn, from the `kept` points."""
    sample = data[rng.permutation(np.flatnonzero(kept))[: 2 * tuning.MEMBER_POINTS]]
    for count in counts:
        centres = coreset_of(sample, count, rng, rounds=3)
        edges, volume = _weakened_edges(sample, centres, view)
        of_points = nearest_of(Lists(centres.points), data.points, Stages())
        yield MicroClusters.of(of_points, centres.points, centres.weights, edges, volume, None)


def _weakened_edges(sample: Coreset, centres: Coreset, view: View) -> tuple[sparse.csr_array, Array]:
    """k-means packs centres closer where the data is dense, which would hide the valleys from the graph."""
    search, n = Lists(centres.points), len(centres)
    # The fewer points there are to a centre, the more anchors each needs to link all adjacent centres.
    depth = max(2, round(view.breadth * min(max(3.0, 8 * (n / len(sample)) ** 0.6), max(2.0, n / 4))))
    anchors, d2 = search(sample.points, min(max(2 * depth, 8), n))
    weights = _levelled(sample.weights, centres.weights[anchors])
    edges = _shared(anchors[:, :depth], d2[:, :depth], weights, n)
    edges += _HALO * _shared(anchors[:, : 2 * depth], d2[:, : 2 * depth], weights, n)
    piled = np.bincount(anchors[:, 0], sample.weights - weights, n)
    edges += sparse.diags_array(piled)

    peers, d2 = search(centres.points, min(_PEERS, n))
    mass = _levelled(centres.weights, centres.weights[peers])[peers[:, :_CLOSE_PEERS]]
    d2 = d2[:, :_CLOSE_PEERS].astype(np.float64)
    # The true exponent of the radius is the dimension, but a high one would let its noise swamp all else.
    sq_radius = d2.mean(axis=1) + _TINY
    density = (mass * np.exp(-d2 / (2 * sq_radius[:, None]))).sum(axis=1) / sq_radius
    density /= np.median(density)
    prominence = density / density[peers].max(axis=1)
    strength = np.sqrt(density**view.density_power * prominence**view.prominence_power)
    # A pile of equal rows is dense however empty its surroundings are.
    strength = np.maximum(strength, np.minimum(piled / centres.weights, 1))
    scaling = sparse.diags_array(np.clip(strength, 1e-4, 1e4))
    weakened = sparse.csr_array(scaling @ edges @ scaling)
    volume = edges.sum(axis=1) ** (1 - view.volume_power) * weakened.sum(axis=1) ** view.volume_power
    return weakened, volume + 1e-12 * volume.mean()


def _shared(anchors: Array, d2: Array, weights: Array, n_centres: int) -> sparse.csr_array:
    """Zᵀ diag(w) Z: two centres are linked by the points that are anchored to both."""
    z = np.exp(-d2 / (d2.mean(axis=1, keepdims=True, dtype=np.float64) + _TINY))
    z *= np.sqrt(weights)[:, None] / z.sum(axis=1, keepdims=True)
    starts = np.arange(0, z.size + 1, z.shape[1])
    matrix = sparse.csr_array((z.ravel(), anchors.ravel(), starts), shape=(len(z), n_centres))
    return sparse.csr_array(matrix.T @ matrix)


def _levelled(weights: Array, around: Array) -> Array:
    """Capped near the mass of the centres around, which a pile of equal rows would otherwise swamp."""
    return np.minimum(weights, 4 * np.median(around[:, :8], axis=1))
