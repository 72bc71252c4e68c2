"""The graph of each point's nearest neighbours, which all the members share.

A point counts as much as its neighbours do, whatever their weight. So a sample that holds more than its share
of a rare group shows that group at a useful size.

MERGED algorithms.graph.points: The points that a graph is built on: distinct, projected, and free of structure that is no cluster.

The steps between the values of a flag or a count are no gaps, unless other features agree. Near copies and
the threads of a time series vanish in a thinner sample, and clusters do not.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy import sparse

from bigfkc.algorithms.graph.landmarks import WIDEST, Projection
from bigfkc.neighbours.inverted_file import InvertedFile
from bigfkc.neighbours.k_means import cells_of, in_parts
from bigfkc.numerics.centring import as_float
from bigfkc.numerics.coreset import Coreset
from bigfkc.numerics.distances import sq_distances, sq_norms
from bigfkc.numerics.groups import components, group_means, indicator, without_gaps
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


NEIGHBOURS = 15
POINTS_PER_CLUSTER = 25  # that a thinned sample needs to show that a cluster has no parts
_INSPECTED = 4096  # points
_COARSE = 0.6  # a step that is this share of the distance to the farthest neighbour would divide the graph
_NEARLY_CONSTANT = 0.95  # of the points have the same value
_COPY_GAP = 40.0  # copies lie this many times nearer to each other than to any other point
_LARGEST_CLUMP = 0.02  # of the points; a larger tight group is a cluster
_FEWEST_THINNED = 150


@dataclass(frozen=True, eq=False)
class Points:
    """Sorted by a hash of their values, so that neither the rows' order nor their repeats leave a trace.

    Any leading part is then a uniform sample.
    """

    data: Coreset  # the weights sum to 1, and the scatter includes what the projection leaves out
    spread: Array  # where the graph sees them: each value is spread over its step
    origin: Array  # the number of each among the given points

    def __len__(self) -> int:
        return len(self.data)

    def __getitem__(self, index: Array | slice) -> Self:
        part = self.data[index]
        return type(self)(part.reweighted(1 / part.weights.sum()), self.spread[index], self.origin[index])

    @property
    def seen(self) -> Coreset:
        return replace(self.data, points=self.spread)


def projected(
    data: Coreset, known: Array, steps_are_gaps: bool, rng: np.random.Generator, stages: Stages
) -> tuple[Projection, Points, Array]:
    """The projection, the points, and the place among them of each point of `data`."""
    first, place_of = distinct_points(data.points)
    columns = None if steps_are_gaps else _related_features(data.points, first, known)
    if columns is not None:
        first, place_of = distinct_points(data.points[:, columns])
    totals = np.bincount(place_of, data.weights)
    scatter, weights = np.bincount(place_of, data.weights * data.scatter) / totals, totals / totals.sum()

    projection = Projection.of(data.points, first, weights, columns, rng)
    parts = stages.map(lambda part: projection(data.points[part]), in_parts(first))
    placed, left_out = zip(*parts, strict=True)
    unit = projection.frame.unit
    distinct = Coreset(np.concatenate(placed), weights, np.concatenate(left_out) + scatter / unit / unit)
    spread = distinct.points if steps_are_gaps else _spread_over_steps(distinct, rng)
    return projection, Points(distinct, spread, first), place_of


def distinct_points(points: Array) -> tuple[Array, Array]:
    """The first of each set of equal points, in the order of their hashes, and each point's set."""
    words = as_float(points).view(np.uint32)
    factors = np.random.default_rng(0).integers(2**63, size=words.shape[1], dtype=np.uint64) * 2 + 1
    hashes = np.einsum("ij,j->i", words, factors, dtype=np.uint64, casting="safe")
    hashes = (hashes ^ (hashes >> np.uint64(32))) * np.uint64(0x9E3779B97F4A7C15)
    return np.unique(hashes, return_index=True, return_inverse=True)[1:]


def _related_features(points: Array, order: Array, known: Array) -> Array | None:
    """The features of `points[order]` but for flags that are correlated with no other. None for all.

    A category's levels are flags that are never set together, and their correlations do not count.
    `known` holds pairs of a point and its class, and a flag that tells the classes apart is kept too.
    """
    few = points[order[: min(_INSPECTED, 2**21 // points.shape[1])]]
    low, high = few.min(axis=0), few.max(axis=0)
    flags = np.flatnonzero(((few == low) | (few == high)).all(axis=0) & (low < high))
    # Among as many flags as a fingerprint or a bag of words has, no single one divides the graph.
    if not 0 < len(flags) <= WIDEST or len(few) < 100:
        return None
    scores = (few - low.astype(np.float64)) / np.where(low < high, high.astype(np.float64) - low, 1)
    counted = np.tile(low < high, (len(flags), 1))
    counted[:, flags] = scores[:, flags].T @ scores[:, flags] > 0
    counted[np.arange(len(flags)), flags] = False
    scores = (scores - scores.mean(axis=0)) / np.maximum(scores.std(axis=0), 1e-9)
    relation = (((scores[:, flags].T @ scores) / len(few)) ** 2 * counted).sum(axis=1)
    unrelated = relation < _by_chance(counted.sum(axis=1), len(few))
    if len(known):
        classes, values = without_gaps(known[:, 1]), points[known[:, 0]][:, flags] == high[flags]
        explained = group_means(values, np.ones(len(known)), classes)[classes].var(axis=0)
        unrelated &= explained <= _by_chance(classes.max(), len(known)) * values.var(axis=0)
    kept = np.setdiff1d(np.arange(points.shape[1]), flags[unrelated])
    return kept if 0 < len(kept) < points.shape[1] else None


def _by_chance(n_terms: Array, n_points: int) -> Array:
    """What a sum of so many squared correlations hardly ever reaches, and a little more."""
    return (n_terms + 4 * np.sqrt(2 * n_terms)) / n_points + 0.01


def _spread_over_steps(data: Coreset, rng: np.random.Generator) -> Array:
    """The points, with each value spread evenly over its step, if neighbours reach across only one.

    A feature that is nearly constant is left alone. Its step is huge, and would bury the others in noise.
    """
    if len(data) <= 2 * NEIGHBOURS:
        return data.points
    spread = data.points
    coarse = _COARSE * np.median(sorted_distances(data.points, NEIGHBOURS)[:, -1])
    for column, values in enumerate(np.sort(data.points[:_INSPECTED], axis=0).T):
        gaps = np.diff(values)
        if np.mean(values == values[len(values) // 2]) > _NEARLY_CONSTANT:
            continue
        step = np.quantile(gaps[gaps > 0], 0.5, method="lower")
        if step > coarse:
            spread = spread.copy() if spread is data.points else spread
            spread[:, column] += step * (rng.random(len(data), np.float32) - np.float32(0.5))
    return spread


@dataclass(frozen=True, eq=False)
class Thinned:
    points: Points
    clump: int  # about how many points lay together; 0 if they were near copies
    are_threads: bool = False  # whether the nearest neighbours lie along a path, and not all around


def thin_out(points: Points, fewest: int, rng: np.random.Generator, stages: Stages) -> Thinned | None:
    """One point for each clump, thread or set of near copies. None if there are none, or too few."""
    depth = int(_LARGEST_CLUMP * len(points))
    if depth < 2:
        return None
    distances = sorted_distances(points.spread, 4 * depth)
    radius = _radius_of_copies(distances[:, :depth])
    if radius is not None:
        merged = _without_copies(points, radius, rng, stages)
        return Thinned(merged, 0) if len(merged) > 2 * fewest else None
    clump, are_threads = _clumps(distances)
    count = max(2 * len(points) // clump, _FEWEST_THINNED)
    if not POINTS_PER_CLUSTER * fewest <= count < len(points) / 2:
        return None
    few = _first_of_each(points, cells_of(points.seen, count, rng)[1])
    return Thinned(few, clump, are_threads and count > _FEWEST_THINNED)


def _radius_of_copies(distances: Array) -> float | None:
    """Within a jump in the sorted distances from a few points to the others, if there is one."""
    ratios = distances[:, 2:] / distances[:, 1:-1]  # on a line, one neighbour is often very near by chance
    copied = np.flatnonzero(ratios.max(axis=1, initial=0) > _COPY_GAP)
    if len(copied) < 3:
        return None
    ranks = 1 + ratios[copied].argmax(axis=1)
    return float(np.sqrt(np.median(distances[copied, ranks]) * np.median(distances[copied, ranks + 1])))


def _without_copies(points: Points, radius: float, rng: np.random.Generator, stages: Stages) -> Points:
    nearest, d2 = InvertedFile.of(points.spread, 2, rng, stages).among(points.spread, 8, stages)
    close = d2 <= radius**2
    return _first_of_each(points, components(np.c_[np.nonzero(close)[0], nearest[close]], len(points)))


def _first_of_each(points: Points, group_of: Array) -> Points:
    first = np.sort(np.unique(group_of, return_index=True)[1])
    data, weights = points.data[first], np.bincount(group_of, points.data.weights)[group_of[first]]
    return Points(Coreset(data.points, weights, data.scatter), points.spread[first], points.origin[first])


def _clumps(distances: Array) -> tuple[int, bool]:
    """About how many points lie together, and whether they form threads.

    A clump ends at the last rank at which the data fills few dimensions, and half of what it does farther
    out. Along a thread, that already holds for the nearest neighbours.
    """
    ranks = np.unique(np.geomspace(2, distances.shape[1] // 2, 16).astype(int))
    filled = dimensions(distances, ranks)
    farther = np.maximum.accumulate(filled[::-1])[::-1]
    is_clumped = (filled < farther / 2) & (ranks <= distances.shape[1] // 4)
    size = int(2 * ranks[is_clumped][-1]) if is_clumped.any() and filled.min() < 3 else 1
    return size, bool(filled[0] < 3 or (is_clumped[0] and filled[0] < 4))


def sorted_distances(points: Array, depth: int, n_probes: int = 64) -> Array:
    """From each of a few points to its `depth` nearest others, nearest first."""
    probes = points[:n_probes].astype(np.float64)
    d2 = np.empty((len(probes), len(points)), np.float32)
    for first in range(0, len(points), _INSPECTED):
        tile = slice(first, first + _INSPECTED)
        d2[:, tile] = sq_distances(probes, points[tile].astype(np.float64))
    d2.partition(depth)
    rounding = 1e-15 * sq_norms(probes)[:, None] + 1e-30
    return np.sqrt(np.sort(d2[:, : depth + 1])[:, 1:] + rounding)


def dimensions(distances: Array, ranks: Array) -> Array:
    """At each rank, how fast the number of points grows with the radius, on the way to twice that rank."""
    growth = np.median(np.log(distances[:, 2 * ranks - 1] / distances[:, ranks - 1]), axis=0)
    return np.log(2) / np.maximum(growth, 1e-3)
