"""The points that the method clusters, and the graph of their nearest neighbours, which all members share.

`prepare_points` and `thin_points` remove structure that would be mistaken for clusters. The steps between the
values of a flag or a count are not real gaps, unless other features agree. Near copies and the threads of a
time series vanish in a thinner sample, whereas clusters do not.

In the graph, a point counts as much as its neighbours do, whatever their weight. So a sample that holds more
than its share of a rare group shows that group at a useful size.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy import sparse

from bigfkc.algorithms.graph.landmarks import MAX_UNPROJECTED_FEATURES, Projection
from bigfkc.neighbours.inverted_file import InvertedFile
from bigfkc.neighbours.k_means import build_coreset_with_cells, split_rows
from bigfkc.numerics.centring import as_float
from bigfkc.numerics.coreset import Coreset
from bigfkc.numerics.distances import sq_distances, sq_norms
from bigfkc.numerics.groups import group_means, indicator_matrix, label_components, renumber_groups
from bigfkc.protocol import Problem
from bigfkc.stages import Stages
from bigfkc.values import Array

# Preparing the points.
_N_INSPECTED = 4096  # points that are inspected for flags and steps
_COARSE_STEP = 0.6  # a step of this share of the distance to the farthest neighbour would divide the graph
_MAX_STEP_RATIO = 1.9  # of a step to the next; 2 would be a value that no point has
_NEARLY_CONSTANT = 0.95  # a feature is nearly constant if this share of the points have one value
_TILE_ROWS = 4096

# Thinning the points.
MIN_POINTS_PER_CLUSTER = 25  # a thinned sample needs this many to show that a cluster has no parts
_MIN_THINNED_POINTS = 150
_MAX_CLUMP_SHARE = 0.02  # of the points; a larger tight group is a cluster
_COPY_GAP = 40.0  # near copies lie this many times nearer to each other than to any other point

# Building the graph.
_N_NEIGHBOURS = 15
N_CLOSE_NEIGHBOURS = 6  # a group of more points than this can keep its close neighbours to itself
_N_PROBES = 10
_PILE_RATIO = 4.0  # a pile has this many times the weight, and the squared spacing, of ordinary points
_LIGHT_RATIO = 2.0  # a point counts in full unless its neighbours are this many times heavier
_SMOOTHING_STEPS = 2

# Judging the dimension. Up to either of the two maxima, density divides the data better than a layout does.
_MAX_LOW_FEATURES = 4
_MAX_LOW_DIMENSION = 3.5
_N_DIMENSION_POINTS = 2000  # points from which the dimension is estimated
_MIN_SIGNAL_TO_NOISE = 8.0  # a real axis has this many times the variance of the noise
_NOISE_MARGIN = 1.5  # allows for noise whose largest variance exceeds its mean by more than theory says


@dataclass(frozen=True, eq=False)
class Points:
    """Distinct, projected points.

    They are sorted by a hash of their values, so neither the order of the rows nor their repeats leave a
    trace, and any leading part is a uniform sample.
    """

    projection: Projection
    data: Coreset  # the weights sum to 1, and the scatter includes what the projection leaves out
    dithered: Array  # the coordinates that the graph sees, in which each value is spread over its step
    row_numbers: Array  # (n_points,): each point's index in `Problem.points`

    def __len__(self) -> int:
        return len(self.data)

    @property
    def dithered_data(self) -> Coreset:
        return replace(self.data, points=self.dithered)

    @property
    def has_hidden_steps(self) -> bool:
        """Whether any flag was left out, or any coarse feature was dithered."""
        return self.projection.columns is not None or self.dithered is not self.data.points


@dataclass(frozen=True, eq=False)
class ThinnedSample:
    points: Points
    clump_size: int  # about how many points lay together, or 0 if they were near copies
    has_threads: bool = False  # whether the nearest neighbours lie along a path, rather than all around


@dataclass(frozen=True, eq=False)
class NeighbourGraph:
    """Each point's nearest neighbours. A *pile* is a heavy, lone point, and is its own only neighbour."""

    data: Coreset
    nearest: Array  # (n_points, n_neighbours) int32, nearest first
    distances: Array  # (n_points, n_neighbours) float32
    reach: Array  # (n_points,): the squared spacing of the data near each point
    # (n_points,): how many points each one counts as. That is usually 1, and for a pile it is the pile's
    # size. It is below 1 for a point that is far lighter than its neighbours, as on a densely sampled rim.
    counts: Array
    edges: sparse.csr_array  # (n_points, n_points), symmetric
    is_low_dimensional: bool  # whether the points lie along lines, sheets or solids

    @classmethod
    def from_points(cls, data: Coreset, prefix: str, rng: np.random.Generator, stages: Stages) -> Self:
        """Build the graph. `prefix` begins the name of the search's stage."""
        n = len(data)
        # A small set gets fewer neighbours, or each point would reach beyond its cluster.
        n_neighbours = min(int(np.clip(n**0.5 / 2.2, 3, _N_NEIGHBOURS)), n - 1)
        search_rng = rng.spawn(1)[0]

        def find_neighbours() -> tuple[Array, Array]:
            if not n_neighbours:
                return np.zeros((1, 1), np.int32), np.zeros((1, 1), np.float32)
            index = InvertedFile.fit(data.points, _N_PROBES, search_rng, stages)
            return index.find_knn(data.points, n_neighbours, stages)

        nearest, d2 = stages.once(f"{prefix}neighbours", find_neighbours)
        spacing = (d2.mean(axis=1) + data.scatter + 1e-30).astype(np.float32)
        reach = _smooth_spacing(spacing, nearest)

        n_copies = data.weights / np.quantile(data.weights, 0.75, method="lower")
        is_pile = (n_copies >= _PILE_RATIO) & (spacing > _PILE_RATIO * reach)
        nearest = np.where(is_pile[:, None], np.arange(n, dtype=np.int32)[:, None], nearest)
        neighbour_weights = np.median(data.weights[nearest], axis=1)
        counts = np.minimum(_LIGHT_RATIO * data.weights / neighbour_weights, 1)
        counts = np.where(is_pile, np.minimum(n_copies, n), counts)

        distances = np.sqrt(d2)
        edges = _compute_fuzzy_union(nearest, distances)
        # A few hundred centres cannot measure the density between many small islands, which the edges show.
        is_low_dimensional = _has_few_dimensions(data.points) and _count_islands(edges) < max(50, n / 200)
        return cls(data, nearest, distances, reach, counts, edges, is_low_dimensional)

    @property
    def is_pile(self) -> Array:
        return self.counts > 1

    @property
    def dimension(self) -> float:
        """The intrinsic dimension: the median of Levina and Bickel's estimate over a sample of points."""
        distances = self.distances[:_N_DIMENSION_POINTS].astype(np.float64) + 1e-20
        growth = np.log(distances[:, -1:] / distances).sum(axis=1) / max(distances.shape[1] - 1, 1)
        return float(np.clip(1 / (np.median(growth) + 1e-9), 1, 60))

    def smooth_values(self, values: sparse.csr_array) -> sparse.csr_array:
        """Return the mean of the values at the end of a short, lazy random walk from each point.

        Steps are in proportion to the weights, so a rare cluster gains nothing from being sampled densely.
        """
        weights = np.maximum(self.data.weights / self.data.weights.max(), 1e-12).astype(np.float32)
        weighted_edges = self.edges @ sparse.diags_array(weights)
        step = sparse.diags_array(np.float32(0.75) / weighted_edges.sum(axis=1)) @ weighted_edges
        for _ in range(_SMOOTHING_STEPS):
            values = np.float32(0.25) * values + step @ values
        return values


def prepare_points(
    problem: Problem, rng: np.random.Generator, keep_steps: bool = False
) -> tuple[Points, Array]:
    """Return the distinct, projected points, and the index among them of each row of `problem.points`.

    Unless `keep_steps` is set, unrelated flags are left out and coarse features are dithered.
    """
    data = problem.data
    first, point_of_row = find_distinct_points(data.points)
    columns = None if keep_steps else _drop_unrelated_flags(data.points, first, problem.hints.known_labels)
    if columns is not None:
        first, point_of_row = find_distinct_points(data.points[:, columns])
    totals = np.bincount(point_of_row, data.weights)
    weights = totals / totals.sum()
    scatter = np.bincount(point_of_row, data.weights * data.scatter) / totals

    projection = Projection.fit(data.points, first, weights, columns, rng)
    parts = problem.stages.map(lambda part: projection(data.points[part]), split_rows(first))
    coordinates, residuals = zip(*parts, strict=True)
    scatter = np.concatenate(residuals) + scatter / projection.frame.unit / projection.frame.unit
    projected = Coreset(np.concatenate(coordinates), weights, scatter)
    dithered = projected.points if keep_steps else _dither_steps(projected.points, rng)
    return Points(projection, projected, dithered, first), point_of_row


def find_distinct_points(points: Array) -> tuple[Array, Array]:
    """Return the first index of each set of equal points, ordered by their hashes, and each point's set."""
    words = as_float(points).view(np.uint32)
    factors = np.random.default_rng(0).integers(2**63, size=words.shape[1], dtype=np.uint64) * 2 + 1
    hashes = np.einsum("ij,j->i", words, factors, dtype=np.uint64, casting="safe")
    hashes = (hashes ^ (hashes >> np.uint64(32))) * np.uint64(0x9E3779B97F4A7C15)
    return np.unique(hashes, return_index=True, return_inverse=True)[1:]


def _drop_unrelated_flags(rows: Array, order: Array, known_labels: Array) -> Array | None:
    """Return the columns left after dropping flags that correlate with no other feature, or None for all.

    `rows[order]` is shuffled, and its first rows are inspected. A flag that tells known classes apart stays.
    """
    n_features = rows.shape[1]
    sample = rows[order[: min(_N_INSPECTED, 2**21 // n_features)]]
    low, high = sample.min(axis=0), sample.max(axis=0)
    flags = np.flatnonzero(((sample == low) | (sample == high)).all(axis=0) & (low < high))
    # Among as many flags as a fingerprint or a bag of words has, no single one divides the graph.
    if not 0 < len(flags) <= MAX_UNPROJECTED_FEATURES or len(sample) < 100:
        return None

    scores = (sample - low.astype(np.float64)) / np.where(low < high, high.astype(np.float64) - low, 1)
    is_compared = np.tile(low < high, (len(flags), 1))  # (n_flags, n_features)
    # A category's levels are flags that are never set together, and their correlations do not count.
    is_compared[:, flags] = scores[:, flags].T @ scores[:, flags] > 0
    is_compared[np.arange(len(flags)), flags] = False
    scores = (scores - scores.mean(axis=0)) / np.maximum(scores.std(axis=0), 1e-9)
    correlations = (scores[:, flags].T @ scores) / len(sample)
    sums_of_squares = (correlations**2 * is_compared).sum(axis=1)
    is_unrelated = sums_of_squares < _bound_chance_correlation(is_compared.sum(axis=1), len(sample))

    if len(known_labels):
        classes = renumber_groups(known_labels[:, 1])
        is_set = rows[known_labels[:, 0]][:, flags] == high[flags]
        explained = group_means(is_set, np.ones(len(classes)), classes)[classes].var(axis=0)
        chance_share = _bound_chance_correlation(classes.max(), len(classes))
        is_unrelated &= explained <= chance_share * is_set.var(axis=0)
    kept = np.setdiff1d(np.arange(n_features), flags[is_unrelated])
    return kept if 0 < len(kept) < n_features else None


def _bound_chance_correlation(n_terms: Array, n_points: int) -> Array:
    """Return a little more than a sum of `n_terms` squared correlations is ever likely to reach by chance."""
    return (n_terms + 4 * np.sqrt(2 * n_terms)) / n_points + 0.01


def _dither_steps(points: Array, rng: np.random.Generator) -> Array:
    """Spread each value evenly over its step, in features so coarse that neighbours span only one step.

    If there is no such feature, the array `points` itself is returned.
    """
    if len(points) <= 2 * _N_NEIGHBOURS:
        return points
    dithered = points
    coarse_step = _COARSE_STEP * np.median(_sample_distances(points, _N_NEIGHBOURS)[:, -1])
    for column, values in enumerate(np.sort(points[:_N_INSPECTED], axis=0).T):
        # A nearly constant feature has a huge step, which would bury the other features in noise.
        if np.mean(values == values[len(values) // 2]) > _NEARLY_CONSTANT:
            continue
        levels = np.unique(values)
        steps = _measure_steps(levels)
        if np.quantile(steps[np.searchsorted(levels, values)], 0.75, method="lower") > coarse_step:
            if dithered is points:
                dithered = points.copy()
            level_of = np.minimum(np.searchsorted(levels, points[:, column]), len(levels) - 1)
            below, above = steps[level_of], steps[level_of + 1]
            offsets = rng.random(len(points), np.float32) - np.float32(0.5)
            dithered[:, column] += offsets * np.where(offsets < 0, below, above)
    return dithered


def _measure_steps(levels: Array) -> Array:
    """Return the step below each of these sorted values, and then the step above the last.

    The step is the median gap, so wider gaps stay open. But the first gaps are steps too for as long as they
    shrink gradually, as those of a count do after a logarithm.
    """
    gaps = np.diff(levels)
    usual_step = np.quantile(gaps, 0.5, method="lower")
    is_shrinking = (gaps[1:] < gaps[:-1]) & (gaps[:-1] < _MAX_STEP_RATIO * gaps[1:])
    is_step = np.logical_and.accumulate(np.r_[is_shrinking, False])
    return np.pad(np.where(is_step, gaps, usual_step), 1, mode="edge")


def thin_points(
    points: Points, min_clusters: int, rng: np.random.Generator, stages: Stages
) -> ThinnedSample | None:
    """Keep one point of each clump, thread or set of near copies. Return None if none or too few exist."""
    max_clump_size = int(_MAX_CLUMP_SHARE * len(points))
    if max_clump_size < 2:
        return None
    distances = _sample_distances(points.dithered, 4 * max_clump_size)
    radius = _find_copy_radius(distances[:, :max_clump_size])
    if radius is not None:
        merged = _merge_copies(points, radius, rng, stages)
        return ThinnedSample(merged, clump_size=0) if len(merged) > 2 * min_clusters else None

    clump_size, has_threads = _measure_clumps(distances)
    n_kept = max(2 * len(points) // clump_size, _MIN_THINNED_POINTS)
    if not MIN_POINTS_PER_CLUSTER * min_clusters <= n_kept < len(points) / 2:
        return None
    thinned = _merge_groups(points, build_coreset_with_cells(points.dithered_data, n_kept, rng)[1])
    return ThinnedSample(thinned, clump_size, has_threads and n_kept > _MIN_THINNED_POINTS)


def _find_copy_radius(distances: Array) -> float | None:
    """Return a radius that lies within a large jump in the sorted distances, or None if there is no jump."""
    # The nearest neighbour is skipped, because on a line it is often very near by chance.
    ratios = distances[:, 2:] / distances[:, 1:-1]
    copied = np.flatnonzero(ratios.max(axis=1, initial=0) > _COPY_GAP)
    if len(copied) < 3:
        return None
    ranks = 1 + ratios[copied].argmax(axis=1)
    return float(np.sqrt(np.median(distances[copied, ranks]) * np.median(distances[copied, ranks + 1])))


def _merge_copies(points: Points, radius: float, rng: np.random.Generator, stages: Stages) -> Points:
    nearest, d2 = InvertedFile.fit(points.dithered, 2, rng, stages).find_knn(points.dithered, 8, stages)
    is_copy = d2 <= radius**2
    return _merge_groups(
        points, label_components(np.c_[np.nonzero(is_copy)[0], nearest[is_copy]], len(points))
    )


def _merge_groups(points: Points, group_of: Array) -> Points:
    """Keep the first point of each group, and give it the weight of the whole group."""
    first = np.sort(np.unique(group_of, return_index=True)[1])
    weights = np.bincount(group_of, points.data.weights)[group_of[first]]
    data = replace(points.data[first], weights=weights)
    return Points(points.projection, data, points.dithered[first], points.row_numbers[first])


def _measure_clumps(distances: Array) -> tuple[int, bool]:
    """Return about how many points lie together, and whether they form threads.

    A clump ends at the last rank at which the data fills few dimensions, and under half as many as it does
    farther out. Along a thread, that already holds for the nearest neighbours.
    """
    ranks = np.unique(np.geomspace(2, distances.shape[1] // 2, 16).astype(int))
    dimensions = _estimate_dimensions(distances, ranks)
    farther_dimensions = np.maximum.accumulate(dimensions[::-1])[::-1]
    is_clumped = (dimensions < farther_dimensions / 2) & (ranks <= distances.shape[1] // 4)
    size = int(2 * ranks[is_clumped][-1]) if is_clumped.any() and dimensions.min() < 3 else 1
    has_threads = dimensions[0] < 3 or (is_clumped[0] and dimensions[0] < 4)
    return size, bool(has_threads)


def _sample_distances(points: Array, n_neighbours: int, n_queries: int = 64) -> Array:
    """Return the sorted distances (n_queries, n_neighbours) from the first points to their nearest others."""
    queries = points[:n_queries].astype(np.float64)
    d2 = np.empty((len(queries), len(points)), np.float32)
    for first in range(0, len(points), _TILE_ROWS):
        tile = slice(first, first + _TILE_ROWS)
        d2[:, tile] = sq_distances(queries, points[tile].astype(np.float64))
    d2.partition(n_neighbours)
    rounding = 1e-15 * sq_norms(queries)[:, None] + 1e-30
    return np.sqrt(np.sort(d2[:, : n_neighbours + 1])[:, 1:] + rounding)


def _estimate_dimensions(distances: Array, ranks: Array) -> Array:
    """Return the dimension at each rank, from how far the radius must grow to hold twice as many points."""
    growth = np.median(np.log(distances[:, 2 * ranks - 1] / distances[:, ranks - 1]), axis=0)
    return np.log(2) / np.maximum(growth, 1e-3)


def _has_few_dimensions(points: Array) -> bool:
    sample = points[:_N_DIMENSION_POINTS]
    if _count_axes_above_noise(sample) <= _MAX_LOW_FEATURES:
        return True
    if len(sample) <= 32:
        return False
    distances = _sample_distances(sample, n_neighbours=32, n_queries=400)
    ranks = np.array([4, 16])  # Two scales are tried, since a gap can spoil one.
    return bool(_estimate_dimensions(distances, ranks).max() <= _MAX_LOW_DIMENSION)


def _count_axes_above_noise(sample: Array) -> int:
    """Return the number of principal axes that stand above an even floor of noise, or else of all features.

    Even noise in many directions makes a thin shape seem to fill them, and a layout cuts it into lengths.
    """
    n, n_features = sample.shape
    if n_features <= _MAX_LOW_FEATURES or n < 10 * n_features:
        return n_features
    variances = np.linalg.eigvalsh(np.cov(sample.T.astype(np.float64)))[::-1]
    # The largest variance of even noise, over its mean, reaches the edge of the Marchenko-Pastur law.
    noise_edge = _NOISE_MARGIN * (1 + np.sqrt(n_features / n)) ** 2
    for n_axes in range(1, min(_MAX_LOW_FEATURES, n_features - 2)):
        noise = variances[n_axes:]
        if variances[n_axes - 1] > _MIN_SIGNAL_TO_NOISE * noise[0] and noise[0] < noise_edge * noise.mean():
            return n_axes
    return n_features


def _count_islands(edges: sparse.csr_array) -> int:
    from scipy.sparse.csgraph import connected_components  # It imports all of SciPy's linear algebra.

    return int(connected_components(edges > 0.01, directed=False)[0])


def _smooth_spacing(spacing: Array, nearest: Array) -> Array:
    """Return the usual spacing near each point. Steps to neighbours lead inwards, so outliers are ignored."""
    log_spacing = np.log(spacing)
    for _ in range(3):
        log_spacing = log_spacing[nearest].mean(axis=1)
    return np.exp(log_spacing)


def _compute_fuzzy_union(nearest: Array, distances: Array) -> sparse.csr_array:
    """Return UMAP's union of the weights exp(-(d - d₁) / σ), where σ makes each point's sum log₂ k."""
    n, k = nearest.shape
    exponents = distances - distances[:, :1]
    exponents /= -0.5 * exponents.mean(axis=1, keepdims=True) - np.float32(1e-20)
    target_sum = np.float32(np.log2(k + 0.01))
    for _ in range(5):
        exponents *= np.clip(np.exp(exponents).sum(axis=1, keepdims=True) / target_sum, 0.5, 2)
    indptr = np.arange(0, n * k + 1, k, dtype=np.int32 if n * k < 2**30 else np.int64)
    forward = sparse.csr_array((np.exp(exponents).ravel(), nearest.ravel(), indptr), shape=(n, n))
    backward = forward.T.tocsr()
    backward.sum_duplicates()  # A search that finds too few neighbours repeats the last one.
    np.minimum(backward.data, 1, out=backward.data)
    forward = backward.T.tocsr()  # Its indices are now sorted, which makes the sums faster.
    return forward + backward - forward.multiply(backward)


def contract_edges(edges: sparse.csr_array, group_of: Array, scale: Array | None = None) -> sparse.csr_array:
    """Return the summed edges (n_groups, n_groups), each multiplied by the `scale` of both its ends."""
    groups = indicator_matrix(group_of, scale)
    strengths = edges.data if scale is None else edges.data * groups.data.take(edges.indices)
    to_groups = sparse.csr_array((strengths, groups.indices.take(edges.indices), edges.indptr), groups.shape)
    groups = groups.T.tocsr()
    groups.eliminate_zeros()
    return groups @ to_groups
