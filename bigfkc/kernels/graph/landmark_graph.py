"""One draw of landmarks, and everything measured about them that does not depend on k."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy import sparse

from bigfkc.neighbours.condensing import coreset_of
from bigfkc.neighbours.exact import Neighbours
from bigfkc.numerics.coreset import Coreset
from bigfkc.numerics.distances import sq_distances
from bigfkc.values import Array

_ROUNDS = 3  # of k-means
_COMPILED_DEPTH = 8  # beyond it, selection in NumPy is the faster
_N_PEERS = 64
_N_CLOSE_PEERS = 12
_PILE = 4.0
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

    def anchor_weights(self, depth: int) -> Array:
        """Gaussian weights on the first `depth`, at each point's own scale and summing to 1."""
        d2 = self.d2[:, :depth].astype(np.float64)
        anchors = np.exp(-d2 / (d2.mean(axis=1, keepdims=True) + _TINY))
        return anchors / anchors.sum(axis=1, keepdims=True)

    def blending(self, n_landmarks: int) -> sparse.csr_array:
        """The matrix that interpolates values at the landmarks to the points, by inverse squared distance."""
        shares = 1 / (self.d2.astype(np.float64) + _TINY)
        return anchor_matrix(self.index, shares / shares.sum(axis=1, keepdims=True), n_landmarks)


def anchor_matrix(index: Array, values: Array, n_landmarks: int) -> sparse.csr_array:
    """Shape (n_points, n_landmarks), from each point's anchors and their weights."""
    starts = np.arange(0, values.size + 1, values.shape[1])
    return sparse.csr_array((values.ravel(), index.ravel(), starts), shape=(len(values), n_landmarks))


@dataclass(frozen=True, eq=False)
class LandmarkGraph:
    points: Array  # (n_landmarks, n_coordinates) float32: the landmarks
    mass: Array  # (n_landmarks,): the weight that each stands for
    density: Array  # (n_landmarks,) relative to the median landmark's
    prominence: Array  # (n_landmarks,): density relative to the highest nearby, so low in valleys
    reach: Array  # see Landmarks
    isolation: Array
    weights: Array  # (n_points,) of the data
    anchored_weights: Array  # (n_points,): how much of its weight each point puts into its anchors
    nearest: Nearest  # of the data
    depth: float  # how many landmarks a point must be anchored to for the graph to hold together

    @classmethod
    def of(cls, data: Coreset, n_landmarks: int, rng: np.random.Generator) -> Self:
        """The points are distinct and projected, and their weights sum to 1."""
        cells = coreset_of(data, n_landmarks, rng, _ROUNDS)
        points = np.ascontiguousarray(cells.points, np.float32)
        peers = Nearest.of(points, points, _N_PEERS)
        density = _density(_levelled(cells.weights, cells.weights, peers), peers)
        prominence = density / density[peers.index].max(axis=1)
        reach, isolation = _reach_and_isolation(cells, peers)

        # The fewer points to a landmark, the more anchors each needs to link all adjacent landmarks.
        depth = min(max(3.0, 8 * (len(points) / len(data)) ** 0.6), max(2.0, len(points) / 4))
        nearest = Nearest.of(data.points, points, round(4 * depth) if depth > 3 else _COMPILED_DEPTH)
        of_landmarks = points, cells.weights, density, prominence, reach, isolation
        return cls(
            *of_landmarks, data.weights, _levelled(data.weights, cells.weights, nearest), nearest, depth
        )


def _levelled(weights: Array, mass: Array, nearest: Nearest) -> Array:
    """Weights capped near the mass of the landmarks around, which a pile of equal rows would else swamp."""
    return np.minimum(weights, _PILE * np.median(mass[nearest.index[:, :_COMPILED_DEPTH]], axis=1))


def _density(mass: Array, peers: Nearest) -> Array:
    """Nearby mass over the squared radius that holds it.

    The true exponent is the dimension, but a high one would let noise in the radius swamp all else.
    """
    index, d2 = peers.index[:, :_N_CLOSE_PEERS], peers.d2[:, :_N_CLOSE_PEERS].astype(np.float64)
    radius2 = d2.mean(axis=1) + _TINY
    density = (mass[index] * np.exp(-d2 / (2 * radius2[:, None]))).sum(axis=1) / radius2
    return density / np.median(density)


def _reach_and_isolation(cells: Coreset, peers: Nearest) -> tuple[Array, Array]:
    index = peers.index[:, :_N_CLOSE_PEERS]
    own = peers.d2[:, :_N_CLOSE_PEERS].mean(axis=1, dtype=np.float64) + cells.scatter + _TINY
    # A stray row that became a landmark must not vouch for the void around it; a heavy pile of rows may.
    heaviness = np.maximum(cells.weights / np.median(cells.weights[index], axis=1), 1)
    reach = np.minimum(own, 8 * np.median(own[index], axis=1) * heaviness**2)
    return reach.astype(np.float32), np.minimum(own / reach - 1, 1e6).astype(np.float32)
