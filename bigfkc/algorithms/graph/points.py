"""The points that a graph is built on: distinct, projected, and free of structure that is no cluster.

The steps between the values of a flag or a count are no gaps, unless other features agree. Near copies and
the threads of a time series vanish in a thinner sample, and clusters do not.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from bigfkc.algorithms.graph.landmarks import WIDEST, Projection
from bigfkc.neighbours.condensing import cells_of
from bigfkc.neighbours.inverted_file import InvertedFile
from bigfkc.neighbours.k_means import in_parts
from bigfkc.numerics.centring import as_float
from bigfkc.numerics.components import components
from bigfkc.numerics.coreset import Coreset
from bigfkc.numerics.distances import sq_distances, sq_norms
from bigfkc.numerics.groups import group_means, without_gaps
from bigfkc.stages import Stages
from bigfkc.values import Array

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
