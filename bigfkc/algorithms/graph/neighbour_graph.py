"""The graph of each point's nearest neighbours, which all the members share.

A point counts as much as its neighbours do, whatever their weight. So a sample that holds more than its share
of a rare group shows that group at a useful size.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy import sparse

from bigfkc.algorithms.graph.points import NEIGHBOURS, dimensions, sorted_distances
from bigfkc.neighbours.inverted_file import InvertedFile
from bigfkc.numerics.coreset import Coreset
from bigfkc.numerics.groups import indicator
from bigfkc.stages import Stages
from bigfkc.values import Array

CLOSE_NEIGHBOURS = 6  # a group of more points can keep these to itself
_PROBES, _PROBED_POINTS = 10, 2000
_THIN_FEATURES, _THIN_DIMENSION = 4, 3.5  # up to either, density divides the data better than a layout
_ABOVE_FLOOR, _LEVEL = 8.0, 1.5  # of a feature's variance over the noise's, and of the noise's over its mean
_PILE = 4.0  # a pile has this many times the weight, and the squared spacing, of ordinary points
_LIGHT = 2.0  # a point counts in full unless its neighbours are this many times heavier
_SMOOTHING_STEPS = 2


@dataclass(frozen=True, eq=False)
class NeighbourGraph:
    data: Coreset
    nearest: Array  # (n_points, n_neighbours) int32, nearest first
    distances: Array  # (n_points, n_neighbours) float32
    reach: Array  # (n_points,): the squared spacing of the data near each point
    # (n_points,): 1, or the size of a pile. That is a heavy, lone point, whose own rows are its neighbours.
    # It is below 1 for a point that is far lighter than its neighbours, as on a densely sampled rim.
    counts: Array
    edges: sparse.csr_array
    thin: bool  # whether the points lie along lines, sheets or solids

    @classmethod
    def of(cls, data: Coreset, name: str, rng: np.random.Generator, stages: Stages) -> Self:
        """A few points get fewer neighbours, or each would reach beyond its cluster."""
        n, search_rng = len(data), rng.spawn(1)[0]
        depth = min(int(np.clip(n**0.5 / 2.2, 3, NEIGHBOURS)), n - 1)

        def search() -> tuple[Array, Array]:
            if not depth:
                return np.zeros((1, 1), np.int32), np.zeros((1, 1), np.float32)
            return InvertedFile.of(data.points, _PROBES, search_rng, stages).among(data.points, depth, stages)

        nearest, d2 = stages.once(f"{name}neighbours", search)
        spacing = (d2.mean(axis=1) + data.scatter + 1e-30).astype(np.float32)
        reach = _usual_spacing(spacing, nearest)
        copies = data.weights / np.quantile(data.weights, 0.75, method="lower")
        piled = (copies >= _PILE) & (spacing > _PILE * reach)
        nearest = np.where(piled[:, None], np.arange(n, dtype=np.int32)[:, None], nearest)
        around = np.median(data.weights[nearest], axis=1)
        counts = np.where(piled, np.minimum(copies, n), np.minimum(_LIGHT * data.weights / around, 1))
        distances = np.sqrt(d2)
        edges = _fuzzy_union(nearest, distances)
        # A few hundred centres cannot measure the density between many small islands, which the edges show.
        thin = _is_thin(data.points) and _n_islands(edges) < max(50, n / 200)
        return cls(data, nearest, distances, reach, counts, edges, thin)

    @property
    def piled(self) -> Array:
        return self.counts > 1

    @property
    def dimension(self) -> float:
        """The median of Levina and Bickel's estimate at a few points."""
        distances = self.distances[:_PROBED_POINTS].astype(np.float64) + 1e-20
        growth = np.log(distances[:, -1:] / distances).sum(axis=1) / max(distances.shape[1] - 1, 1)
        return float(np.clip(1 / (np.median(growth) + 1e-9), 1, 60))

    def smoothed(self, values: sparse.csr_array) -> sparse.csr_array:
        """The mean of the values where a short, lazy random walk from each point ends.

        It steps in proportion to the weights, so a rare cluster gains nothing from being sampled densely.
        """
        weights = np.maximum(self.data.weights / self.data.weights.max(), 1e-12).astype(np.float32)
        towards = self.edges @ sparse.diags_array(weights)
        step = sparse.diags_array(np.float32(0.75) / towards.sum(axis=1)) @ towards
        for _ in range(_SMOOTHING_STEPS):
            values = np.float32(0.25) * values + step @ values
        return values


def _usual_spacing(spacing: Array, nearest: Array) -> Array:
    """That of the data near each point. Steps to neighbours lead inwards, so an outlier has no say."""
    logarithms = np.log(spacing)
    for _ in range(3):
        logarithms = logarithms[nearest].mean(axis=1)
    return np.exp(logarithms)


def _is_thin(points: Array) -> bool:
    """Two scales are tried, since a gap can spoil one."""
    few = points[:_PROBED_POINTS]
    if _n_features_above_noise(few) <= _THIN_FEATURES:
        return True
    if len(few) <= 32:
        return False
    return bool(dimensions(sorted_distances(few, 32, 400), np.array([4, 16])).max() <= _THIN_DIMENSION)


def _n_features_above_noise(few: Array) -> int:
    """Level noise in many directions makes a thin shape look roomy, and a layout cuts it into lengths."""
    n, width = few.shape
    if width <= _THIN_FEATURES or n < 10 * width:
        return width
    variances = np.linalg.eigvalsh(np.cov(few.T.astype(np.float64)))[::-1]
    level = _LEVEL * (1 + np.sqrt(width / n)) ** 2  # such noise reaches the edge of the Marchenko-Pastur law
    for d in range(1, min(_THIN_FEATURES, width - 2)):
        if variances[d - 1] > _ABOVE_FLOOR * variances[d] and variances[d] < level * variances[d:].mean():
            return d
    return width


def _n_islands(edges: sparse.csr_array) -> int:
    from scipy.sparse.csgraph import connected_components  # it imports all of SciPy's linear algebra

    return int(connected_components(edges > 0.01, directed=False)[0])


def _fuzzy_union(nearest: Array, distances: Array) -> sparse.csr_array:
    """UMAP's union of the weights exp(-(d - d₁) / σ), whose σ makes each point's sum log₂ k."""
    n, k = nearest.shape
    excess = distances - distances[:, :1]
    excess /= -0.5 * excess.mean(axis=1, keepdims=True) - np.float32(1e-20)
    for _ in range(5):
        excess *= np.clip(np.exp(excess).sum(axis=1, keepdims=True) / np.float32(np.log2(k + 0.01)), 0.5, 2)
    starts = np.arange(0, n * k + 1, k, dtype=np.int32 if n * k < 2**30 else np.int64)
    one_way = sparse.csr_array((np.exp(excess).ravel(), nearest.ravel(), starts), shape=(n, n))
    other_way = one_way.T.tocsr()
    other_way.sum_duplicates()  # a search that finds too few neighbours repeats the last
    np.minimum(other_way.data, 1, out=other_way.data)
    one_way = other_way.T.tocsr()  # now with sorted indices, which the sums are faster for
    return one_way + other_way - one_way.multiply(other_way)


def between_groups(edges: sparse.csr_array, group_of: Array, scale: Array | None = None) -> sparse.csr_array:
    """The sums of the edges, each multiplied by the `scale` of both its ends."""
    groups, ends = indicator(group_of, scale), edges.indices
    strengths = edges.data if scale is None else edges.data * groups.data.take(ends)
    to_groups = sparse.csr_array((strengths, groups.indices.take(ends), edges.indptr), groups.shape)
    groups = groups.T.tocsr()
    groups.eliminate_zeros()
    return groups @ to_groups
