"""Choose landmarks for weighted points, and measure everything about them that does not depend on k."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from bigfkc.kernels.graph.landmarks import Landmarks
from bigfkc.kernels.graph.projection import Projection
from bigfkc.numerics.condense import Summary, condense
from bigfkc.numerics.distances import sq_distances
from bigfkc.numerics.frame import as_float
from bigfkc.numerics.neighbours import Neighbours
from bigfkc.values import Array

_ROUNDS = 3  # of k-means
_COMPILED_DEPTH = 8  # beyond it, selection in NumPy is the faster
_N_PEERS = 64
_N_CLOSE_PEERS = 12
_TILE = 256
_TINY = 1e-30


@dataclass(frozen=True, eq=False)
class Nearest:
    """Each point's nearest landmarks, nearest first."""

    index: Array  # (n_points, depth)
    d2: Array

    @classmethod
    def of(cls, points: Array, landmarks: Array, depth: int) -> Self:
        depth = min(depth, len(landmarks))
        if depth <= _COMPILED_DEPTH:
            return cls(*Neighbours(landmarks)(points, depth))
        index, d2 = np.empty((len(points), depth), np.int32), np.empty((len(points), depth), np.float32)
        exact = landmarks.astype(np.float64)
        for first in range(0, len(points), _TILE):
            tile = slice(first, first + _TILE)
            every = sq_distances(points[tile].astype(np.float64), exact)
            kept = np.argpartition(every, depth - 1)[:, :depth]
            index[tile] = np.take_along_axis(kept, np.take_along_axis(every, kept, 1).argsort(), 1)
            d2[tile] = np.take_along_axis(every, index[tile], 1)
        return cls(index, d2)

    def ties(self, depth: int) -> Array:
        """Gaussian weights on the first `depth`, at each point's own scale and summing to 1."""
        d2 = self.d2[:, :depth].astype(np.float64)
        ties = np.exp(-d2 / (d2.mean(axis=1, keepdims=True) + _TINY))
        return ties / ties.sum(axis=1, keepdims=True)


@dataclass(frozen=True, eq=False)
class Survey:
    landmarks: Landmarks
    weights: Array  # (n_points,) of the distinct points, summing to 1
    nearest: Nearest  # of the distinct points
    depth: float  # how many landmarks a point must be tied to for the graph to hold together
    mass: Array  # (n_landmarks,) the weight that each stands for, summing to 1
    density: Array  # (n_landmarks,) relative to the median landmark's
    prominence: Array  # (n_landmarks,) density relative to the highest nearby: low in valleys

    @classmethod
    def of(cls, summary: Summary, n_landmarks: int, rng: np.random.Generator) -> Self:
        summary = _without_repeats(summary)
        weights = summary.weights / summary.weights.sum()
        projection = Projection.of(summary.points, weights, rng)
        placed, left_out = projection(summary.points)
        spread = left_out + summary.scatter / projection.frame.unit / projection.frame.unit
        cells = condense(Summary(placed, weights, spread), n_landmarks, rng, _ROUNDS)
        points = np.ascontiguousarray(cells.points, np.float32)

        # The fewer points to a landmark, the more ties each needs to link every pair of adjacent landmarks.
        depth = min(max(3.0, 8 * (len(points) / len(placed)) ** 0.6), max(2.0, len(points) / 4))
        nearest = Nearest.of(placed, points, max(_COMPILED_DEPTH, round(4 * depth) if depth > 3 else 0))
        peers = Nearest.of(points, points, _N_PEERS)
        density = _density(cells.weights, peers)
        landmarks = Landmarks(projection, points, *_reach_and_isolation(cells, peers))
        prominence = density / density[peers.index].max(axis=1)
        return cls(landmarks, weights, nearest, depth, cells.weights, density, prominence)


def _without_repeats(summary: Summary) -> Summary:
    """Merge equal points, in order of first appearance, so that a weight acts exactly as repeats."""
    words = as_float(summary.points).view(np.uint32)
    factors = np.random.default_rng(0).integers(2**63, size=words.shape[1], dtype=np.uint64) * 2 + 1
    # Sorting one hash a point needs no copy of the points.
    hashes = np.einsum("ij,j->i", words, factors, dtype=np.uint64, casting="safe")
    _, first, group = np.unique(hashes, return_index=True, return_inverse=True)
    if len(first) == len(summary):
        return summary
    weights = np.bincount(group, summary.weights)
    scatter = np.bincount(group, summary.weights * summary.scatter) / weights
    order = np.argsort(first)
    return Summary(summary.points[first[order]], weights[order], scatter[order])


def _density(mass: Array, peers: Nearest) -> Array:
    """Nearby mass over the squared radius that holds it.

    The true exponent is the dimension, but with many features it would let noise in the radius swamp all else.
    """
    index, d2 = peers.index[:, :_N_CLOSE_PEERS], peers.d2[:, :_N_CLOSE_PEERS].astype(np.float64)
    radius2 = d2.mean(axis=1) + _TINY
    density = (mass[index] * np.exp(-d2 / (2 * radius2[:, None]))).sum(axis=1) / radius2
    return density / np.median(density)


def _reach_and_isolation(cells: Summary, peers: Nearest) -> tuple[Array, Array]:
    index = peers.index[:, :_N_CLOSE_PEERS]
    own = peers.d2[:, :_N_CLOSE_PEERS].mean(axis=1, dtype=np.float64) + cells.scatter + _TINY
    # A stray row that became a landmark must not vouch for the void around it; a heavy pile of rows may.
    heaviness = np.maximum(cells.weights / np.median(cells.weights[index], axis=1), 1)
    reach = np.minimum(own, 8 * np.median(own[index], axis=1) * heaviness**2)
    return reach.astype(np.float32), np.minimum(own / reach - 1, 1e6).astype(np.float32)
