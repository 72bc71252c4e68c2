"""The members of the ensemble. Each divides most of the points into micro-clusters, and merges those.

In many dimensions, the micro-clusters come from a layout of the graph, in which clusters that touch come
apart. In few dimensions, they come from the points themselves, and their links weaken in valleys of density.
Either way, some are seeded far from the others, so that a rare group gets a micro-cluster to itself.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
from scipy import sparse

from bigfkc.algorithms.graph.linkage import Merges, merge_by_links
from bigfkc.algorithms.graph.neighbour_graph import N_CLOSE_NEIGHBOURS, NeighbourGraph, contract_edges
from bigfkc.neighbours.exact import farthest_first
from bigfkc.neighbours.k_means import assign_nearest, build_coreset_with_cells, k_means
from bigfkc.neighbours.lists import Lists
from bigfkc.numerics.coreset import Coreset
from bigfkc.numerics.distances import sq_differences
from bigfkc.numerics.groups import group_means
from bigfkc.numerics.lanes import (
    WIDTH,
    aligned_tile,
    fma,
    in_place,
    lanewise_min,
    load,
    load_four_columns,
    prefetch,
    splat,
    store,
)
from bigfkc.numerics.products import fit_dense_axes
from bigfkc.stages import Stages
from bigfkc.values import Array, Value

VOLUME_POWER = 1.2  # at 1 the merges would ignore size, and tiny groups would outlast real clusters
_MEMBER_SHARE = 0.8  # each member sees this share of the points
_MAX_NODES = 12_000  # a member lays out at most this many nodes, or measures density on twice as many points
_MICRO_CLUSTER_COUNTS = 600, 1400, 3000  # tried in turn, until there are enough for the groups that they show
# A group with a longer lifetime than this is a lasting one.
_LONG_LIFETIME = 3.0
_LONG_LIFETIME_BY_DENSITY = 7.5
# The total weight of the links between nearby micro-clusters, where that of the graph's edges is 1.
_PROXIMITY_WEIGHT_BY_LAYOUT = 0.4
_PROXIMITY_WEIGHT_BY_DENSITY = 1e-3
_TILE_ROWS = 256
_TINY = 1e-30

# Members that work by density.
_N_DENSITY_CENTRES = 12  # the density at a centre is measured on this many nearest centres
_N_PROMINENCE_CENTRES = 64  # and is compared with the highest density among this many
_HALO_WEIGHT = 0.01  # of the edges from twice as many anchors, which hold on to stray fragments

# Members that work by layout.
_N_DIMENSIONS = 12
_N_EPOCHS = 100
_CACHE_LINE = 16  # floats; each position fills one line
_EDGES_PER_SET = 8  # a point follows one set of edges in each epoch
_N_EDGE_SETS = 4  # together, a point's sets are a sample of its edges by weight
_N_NEGATIVES = 3  # random points that repel a point after each edge
_SHARING_POINTS = 32  # points that share their negatives, which then stay in cache; a multiple of every WIDTH
_REPULSION = 5.0  # where the attraction is 1
_WARM_UP_SHARE = 0.6  # the repulsion grows over this share of the epochs, while torn clusters can still heal


class _DensitySettings(NamedTuple):
    anchor_factor: float  # scales the number of anchors, the nearest centres to which a point is tied
    density_power: float  # edges weaken where the data is sparse
    prominence_power: float  # edges weaken where it is sparser than nearby
    volume_power: float  # 1 measures a cluster by its weakened edges, and 0 by its weight


# Each of these fails on different data, so the members take them in turn.
_DENSITY_SETTINGS = (
    _DensitySettings(1.0, 1.0, 1.0, 0.5),  # for clusters of unequal size
    _DensitySettings(0.5, 0.0, 2.5, 1.0),  # for thin shapes and narrow valleys
    _DensitySettings(2.0, 1.5, 0.0, 1.0),  # for overlapping and noisy clusters
)


@dataclass(frozen=True, eq=False)
class MicroClusters(Value, name="graph-micro-clusters"):
    """Small groups of points, and the edges between them."""

    of_points: Array  # (n_points,): each point's micro-cluster
    means: Array  # (n, n_coordinates) float32
    volume: Array  # (n,): the size by which links are judged, on the scale of the edges
    ends: Array  # (2, n_edges): the ends of the edges, in both directions and with self-loops
    strengths: Array  # (n_edges,), summing to 1
    layout: Array | None = None  # (n, n_dimensions) float32

    @classmethod
    def from_edges(
        cls, labels: Array, means: Array, edges: Any, layout: Array | None, volume: Array | None = None
    ) -> Self:
        """Build them from the sparse (n, n) `edges`. The default volume is the sum of each one's edges."""
        edges = edges.tocoo()
        ends = np.array(edges.coords, np.int16)
        strengths = (edges.data / max(edges.data.sum(), _TINY)).astype(np.float32)
        if volume is None:
            volume = np.bincount(ends[0], strengths, len(means)) + 1e-3 / len(means)
        return cls(labels.astype(np.int16), means, volume / volume.sum(), ends, strengths, layout)

    def __len__(self) -> int:
        return len(self.means)

    def compute_links(self) -> Array:
        """Return dense (n, n) links: the edges, which follow the borders, plus weaker links by proximity.

        The weaker links order the merges of parts that no edge joins, and keep tiny groups from lasting.
        """
        links = sq_differences(self.means, self.means)  # Links overwrite the distances, a tile at a time.
        volume = self.volume.astype(np.float32)
        tiles = [slice(first, first + _TILE_ROWS) for first in range(0, len(self), _TILE_ROWS)]
        rank = min(4, len(self) - 1)
        spacing = np.concatenate([np.partition(links[tile], rank)[:, rank] ** 0.5 for tile in tiles]) + 1e-15
        for tile in tiles:
            proximity = 1 / (1 + np.minimum(links[tile] / spacing / spacing[tile, None], 1e6))
            if self.layout is None:
                proximity *= proximity * proximity
            else:
                proximity /= (2 + sq_differences(self.layout[tile], self.layout)) ** 2
            links[tile] = proximity * volume * volume[tile, None]
        weight = _PROXIMITY_WEIGHT_BY_DENSITY if self.layout is None else _PROXIMITY_WEIGHT_BY_LAYOUT
        links *= np.float32(weight / links.sum())
        links += np.float32(1e-35)
        links[tuple(self.ends)] += self.strengths
        return links

    def fill_labels(self, labels: Array) -> Array:
        """Replace each -1 with the label that random walks from there reach most, or else the nearest one."""
        missing = labels < 0
        if not missing.any():
            return labels
        edges = sparse.csr_array((self.strengths, tuple(self.ends)), (len(self), len(self)))[missing]
        step = sparse.diags_array(1 / (edges.sum(axis=1) + np.float32(_TINY))) @ edges
        reached = (labels[:, None] == np.arange(labels.max() + 1)).astype(np.float32)
        for _ in range(10):
            reached[missing] = step @ reached
        nearest = labels[~missing][sq_differences(self.means[missing], self.means[~missing]).argmin(axis=1)]
        labels = labels.copy()
        labels[missing] = np.where(reached[missing].any(axis=1), reached[missing].argmax(axis=1), nearest)
        return labels


@dataclass(frozen=True, eq=False)
class Member(Value, name="graph-member"):
    """One clustering of the ensemble: micro-clusters, and the tree in which they merge."""

    parts: MicroClusters  # the leaves of the tree
    tree: Merges
    heights: Array  # (n_nodes,): the log of the closeness at which each node forms

    @classmethod
    def from_micro_clusters(cls, parts: MicroClusters) -> Self:
        links = parts.compute_links()
        volume = np.maximum(parts.volume, links.sum(axis=1))
        volume = np.maximum(volume / volume.sum(), 1e-10)
        self_heights = np.log(links.diagonal() / volume ** (2 * VOLUME_POWER))
        tree = merge_by_links(links, volume, VOLUME_POWER)
        heights = np.r_[self_heights, np.log(tree.closeness)]
        # No merge forms a leaf, so its height is its closeness to itself, less the usual lifetime of a leaf.
        parent_heights = heights[tree.parents[: len(parts)]]
        usual_lifetime = min(np.median(self_heights - parent_heights), _LONG_LIFETIME)
        heights[: len(parts)] = np.maximum(self_heights - usual_lifetime, parent_heights)
        return cls(parts, tree, heights)

    @cached_property
    def lifetimes(self) -> Array:
        """Each node's lifetime: how far the log of the closeness falls before it merges with another."""
        return self.heights - self.heights[self.tree.parents]

    @property
    def point_positions(self) -> Array:
        """The position of each point's leaf in the tree."""
        return self.tree.leaf_positions[self.parts.of_points]


def fit_members(
    graph: NeighbourGraph,
    n_members: int,
    min_clusters: int,
    prefix: str,
    rng: np.random.Generator,
    stages: Stages,
) -> Sequence[Member]:
    """Fit independent members on the workers. Each is fine enough to show `min_clusters` clusters."""
    seed = int(rng.integers(2**62))
    items = [(number, np.random.SeedSequence([seed, number])) for number in range(n_members)]
    return stages.once(f"{prefix}members", lambda: stages.spread(_fit_member, (graph, min_clusters), items))


def _fit_member(shared: tuple[NeighbourGraph, int], item: tuple[int, np.random.SeedSequence]) -> Member:
    graph, min_clusters = shared
    number, seed = item
    rng = np.random.default_rng(seed)
    n = len(graph.data)
    is_seen = rng.permutation(n) < np.maximum(_MEMBER_SHARE * n * graph.counts, 3 * min_clusters)
    is_seen |= graph.is_pile

    min_points_each = 1 if graph.is_low_dimensional else 3
    max_count = max(int(is_seen.sum()) // min_points_each, 200)
    counts = sorted({max(min(count, max_count), 3 * min_clusters) for count in _MICRO_CLUSTER_COUNTS})
    if graph.is_low_dimensional:
        settings = _DENSITY_SETTINGS[number % len(_DENSITY_SETTINGS)]
        attempts = _divide_by_density(graph.data, is_seen, counts, settings, rng)
        long_lifetime = _LONG_LIFETIME_BY_DENSITY
    else:
        attempts = _divide_by_layout(graph, is_seen, counts, rng)
        long_lifetime = _LONG_LIFETIME

    for parts in attempts:
        member = Member.from_micro_clusters(parts)
        n_lasting = int(np.count_nonzero(member.lifetimes > long_lifetime))
        are_islands = parts.strengths[parts.ends[0] == parts.ends[1]].sum() > 0.9
        if len(parts) >= max(9 * n_lasting, 4 * min_clusters) and not are_islands:
            break
    return member


def _divide_by_density(
    data: Coreset, is_seen: Array, counts: list[int], settings: _DensitySettings, rng: np.random.Generator
) -> Iterator[MicroClusters]:
    """Yield micro-clusters for each count, by k-means on the seen points. Weights only measure density."""
    sample = data[rng.permutation(np.flatnonzero(is_seen))[: 2 * _MAX_NODES]]
    for count in counts:
        centres, cell_of = build_coreset_with_cells(
            replace(sample, weights=np.ones(len(sample))), count, rng, rounds=3
        )
        centres = replace(centres, weights=np.bincount(cell_of, sample.weights))
        edges, volume = _link_centres(sample, centres, settings)
        labels = assign_nearest(Lists(centres.points), data.points, Stages())
        yield MicroClusters.from_edges(labels, centres.points, edges, None, volume)


def _link_centres(
    sample: Coreset, centres: Coreset, settings: _DensitySettings
) -> tuple[sparse.csr_array, Array]:
    """Return the edges between the centres, weakened where the data is sparse, and the centres' volumes.

    k-means packs centres closer where the data is dense, so plain edges would not show the valleys.
    """
    n = len(centres)
    search = Lists(centres.points)
    # The fewer points there are to a centre, the more anchors each point needs to link all adjacent centres.
    needed = max(3.0, 8 * (n / len(sample)) ** 0.6)
    n_anchors = max(2, round(settings.anchor_factor * min(needed, max(2.0, n / 4))))
    anchors, d2 = search(sample.points, min(max(2 * n_anchors, 8), n))
    weights = _cap_weights(sample.weights, centres.weights[anchors])
    edges = _link_anchors(anchors[:, :n_anchors], d2[:, :n_anchors], weights, n)
    edges += _HALO_WEIGHT * _link_anchors(anchors[:, : 2 * n_anchors], d2[:, : 2 * n_anchors], weights, n)
    pile_weights = np.bincount(anchors[:, 0], sample.weights - weights, n)
    edges += sparse.diags_array(pile_weights)

    nearby, d2 = search(centres.points, min(_N_PROMINENCE_CENTRES, n))
    mass = _cap_weights(centres.weights, centres.weights[nearby])[nearby[:, :_N_DENSITY_CENTRES]]
    d2 = d2[:, :_N_DENSITY_CENTRES].astype(np.float64)
    # The true exponent of the radius is the dimension, but a high one would let its noise swamp all else.
    sq_radius = d2.mean(axis=1) + _TINY
    density = (mass * np.exp(-d2 / (2 * sq_radius[:, None]))).sum(axis=1) / sq_radius
    density /= np.median(density)
    prominence = density / density[nearby].max(axis=1)
    strength = np.sqrt(density**settings.density_power * prominence**settings.prominence_power)
    # A pile of equal rows is dense however empty its surroundings are.
    strength = np.maximum(strength, np.minimum(pile_weights / centres.weights, 1))

    scaling = sparse.diags_array(np.clip(strength, 1e-4, 1e4))
    weakened = sparse.csr_array(scaling @ edges @ scaling)
    volume = edges.sum(axis=1) ** (1 - settings.volume_power) * weakened.sum(axis=1) ** settings.volume_power
    return weakened, volume + 1e-12 * volume.mean()


def _link_anchors(anchors: Array, d2: Array, weights: Array, n_centres: int) -> sparse.csr_array:
    """Return Zᵀ diag(w) Z, in which two centres are linked by the points that are anchored to both."""
    z = np.exp(-d2 / (d2.mean(axis=1, keepdims=True, dtype=np.float64) + _TINY))
    z *= np.sqrt(weights)[:, None] / z.sum(axis=1, keepdims=True)
    indptr = np.arange(0, z.size + 1, z.shape[1])
    matrix = sparse.csr_array((z.ravel(), anchors.ravel(), indptr), shape=(len(z), n_centres))
    return sparse.csr_array(matrix.T @ matrix)


def _cap_weights(weights: Array, nearby_weights: Array) -> Array:
    """Cap each weight near that of the nearby centres, which a pile of equal rows would otherwise swamp."""
    return np.minimum(weights, 4 * np.median(nearby_weights[:, :8], axis=1))


def _divide_by_layout(
    graph: NeighbourGraph, is_seen: Array, counts: list[int], rng: np.random.Generator
) -> Iterator[MicroClusters]:
    """Yield micro-clusters for each count, by k-means in a layout. Only edges between seen points count."""
    points = graph.data.points
    unit_weights = np.ones(len(points))
    seeds = rng.permutation(np.flatnonzero(is_seen))[:_MAX_NODES]
    node_of = _grow_nodes(graph.nearest[:, :N_CLOSE_NEIGHBOURS], seeds)
    edges = contract_edges(graph.edges, node_of, unit_weights * is_seen)
    # A self-loop would only hold its node in place. A trace of it stays, so that an island can drift away.
    outward = edges + sparse.diags_array(np.float32(1e-3) - np.float32(0.95) * edges.diagonal())
    positions = _compute_layout(outward, group_means(points, unit_weights, node_of), rng)
    for count in counts:
        if count < len(positions):
            centres = _seed_centres(positions, count)
            layout, group_of = k_means(positions, np.ones(len(positions)), centres, 2, Stages())
        else:
            layout, group_of = positions, np.arange(len(positions))
        labels = group_of[node_of]
        means = group_means(points, unit_weights, labels)
        yield MicroClusters.from_edges(labels, means, contract_edges(edges, group_of), layout)


def _grow_nodes(nearest: Array, seeds: Array) -> Array:
    """Return each point's node. A seed starts a node, and other points join that of a nearest neighbour."""
    node_of = np.full(len(nearest), -1, np.int32)
    node_of[seeds] = np.arange(len(seeds))
    while (node_of < 0).any():
        pending = np.flatnonzero(node_of < 0)
        neighbour_nodes = node_of[nearest[pending]]
        node_of[pending] = neighbour_nodes[np.arange(len(pending)), (neighbour_nodes >= 0).argmax(axis=1)]
        if (node_of[pending] < 0).all():  # No seed fell in this part of the graph.
            new_seeds = pending[::8]
            node_of[new_seeds] = node_of.max() + 1 + np.arange(len(new_seeds))
    return node_of


def _seed_centres(positions: Array, count: int) -> Array:
    """Take three quarters of the centres from the shuffled positions, and the rest farthest first."""
    drawn = positions[: count - count // 4]
    nearest, d2 = Lists(drawn)(positions, 1)
    farthest = farthest_first(positions, d2.ravel(), nearest.ravel(), len(drawn), count // 4)
    return np.r_[drawn, positions[farthest]]


def _compute_layout(edges: sparse.csr_array, points: Array, rng: np.random.Generator) -> Array:
    """Return a layout of the graph, of shape (n_points, _N_DIMENSIONS).

    Neighbours attract and random pairs repel under a Cauchy kernel, as in UMAP. In each epoch a point moves
    only itself, against the positions of the epoch before, so a whole vector of points can move at once.
    """
    n = len(points)
    edge_sets = _sample_edge_sets(edges, rng)
    before, after = (aligned_tile(-(-n * _CACHE_LINE // WIDTH)).reshape(-1, _CACHE_LINE) for _ in range(2))
    before[:n, :_N_DIMENSIONS] = _initialise_layout(points, rng)
    scratch = aligned_tile(_N_DIMENSIONS), aligned_tile(_N_DIMENSIONS)
    negatives_shape = -(-n // _SHARING_POINTS), _EDGES_PER_SET, _N_NEGATIVES
    for epoch in range(_N_EPOCHS):
        negatives = rng.integers(n, size=negatives_shape, dtype=np.int32)
        rate = 1 - epoch / _N_EPOCHS
        warm_up = min(1, (epoch + 1) / (_WARM_UP_SHARE * _N_EPOCHS)) ** 2
        repulsion = rate * _REPULSION * warm_up
        _run_epoch(before, after, edge_sets[epoch % _N_EDGE_SETS], negatives, rate, repulsion, n, *scratch)
        before, after = after, before
    return before[:n, :_N_DIMENSIONS].copy()


def _initialise_layout(points: Array, rng: np.random.Generator) -> Array:
    """Return the points' principal components, with a little noise."""
    centred = points - points.mean(axis=0)
    # Clip the points, so that a few far ones neither set the axes nor squeeze the others together.
    limit = 5 * float(np.quantile(np.abs(centred).max(axis=1), 0.9)) + 1e-20
    centred = np.clip(centred / limit, -1, 1)
    scores = centred @ fit_dense_axes(centred[:4000], _N_DIMENSIONS, rng)
    start = rng.standard_normal((len(points), _N_DIMENSIONS), np.float32) * np.float32(1e-3)
    start[:, : scores.shape[1]] += scores / (scores[:, 0].std() + 1e-20)
    return start


def _sample_edge_sets(edges: sparse.csr_array, rng: np.random.Generator) -> Array:
    """Draw a systematic sample of each point's neighbours, and return it as one row for each set.

    A row is ordered by vector of points, then by edge, and then by lane.
    """
    n = edges.shape[0]
    n_draws = _N_EDGE_SETS * _EDGES_PER_SET
    degrees = np.diff(edges.indptr)
    last_edges = edges.indptr[1:] - 1
    # Scale each point's running sum of weights to grow by `n_draws`, from a random offset. An edge is then
    # drawn once for each whole number that the sum passes.
    running = np.cumsum(edges.data, dtype=np.float64)
    running -= np.repeat(np.r_[0, running[last_edges[:-1]]], degrees)
    running *= np.repeat(n_draws / running[last_edges], degrees)
    running += np.repeat(n_draws * np.arange(n) + rng.uniform(0.01, 0.99, n), degrees)
    drawn = np.repeat(edges.indices.astype(np.int32, copy=False), np.diff(np.r_[0, running.astype(np.int64)]))
    n_padding = -n % WIDTH + WIDTH  # One whole vector more, because `_run_epoch` prefetches the next.
    vectors = np.pad(drawn, (0, n_padding * n_draws)).reshape(-1, WIDTH, _EDGES_PER_SET, _N_EDGE_SETS)
    return np.ascontiguousarray(vectors.transpose(3, 0, 2, 1)).reshape(_N_EDGE_SETS, -1)


@in_place
def _run_epoch(
    before: Array,
    after: Array,
    neighbours: Array,
    negatives: Array,
    attraction: float,
    repulsion: float,
    n_points: int,
    point: Array,
    other: Array,
) -> None:
    """Move each point from `before` to `after`. `point` and `other` are scratch, with a lane for a point."""
    for first in range(0, n_points, WIDTH):
        n_lanes = min(WIDTH, n_points - first)
        for lane in range(n_lanes):
            for axis in range(_N_DIMENSIONS):
                point[axis, lane] = before[np.uintp(first + lane), axis]
        for edge in range(_EDGES_PER_SET):
            # Gather each point's neighbour, and move towards it.
            start = first * _EDGES_PER_SET + edge * WIDTH
            for lane in range(WIDTH):
                prefetch(before, neighbours[np.uintp(start + _EDGES_PER_SET * WIDTH + lane)])
            for axis in range(0, _N_DIMENSIONS, 4):
                a, b, c, d = load_four_columns(before, neighbours, start, axis)
                store(other, axis, a)
                store(other, axis + 1, b)
                store(other, axis + 2, c)
                store(other, axis + 3, d)
            d2 = splat(0.7)
            for axis in range(_N_DIMENSIONS):
                offset = load(other, axis) - load(point, axis)
                d2 = fma(offset, offset, d2)
            step = lanewise_min(attraction / d2, 0.5)
            for axis in range(_N_DIMENSIONS):
                store(point, axis, fma(load(other, axis) - load(point, axis), step, load(point, axis)))
            # Move away from a few random points.
            for draw in range(_N_NEGATIVES):
                negative = np.uintp(negatives[first // _SHARING_POINTS, edge, draw])
                d2 = splat(0.1)
                for axis in range(_N_DIMENSIONS):
                    offset = load(point, axis) - before[negative, axis]
                    d2 = fma(offset, offset, d2)
                step = repulsion / (d2 * (d2 + 0.9))
                for axis in range(_N_DIMENSIONS):
                    offset = load(point, axis) - before[negative, axis]
                    store(point, axis, fma(offset, step, load(point, axis)))
        for lane in range(n_lanes):
            for axis in range(_N_DIMENSIONS):
                after[np.uintp(first + lane), axis] = point[axis, lane]
