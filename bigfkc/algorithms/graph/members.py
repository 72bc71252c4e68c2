"""The members of the ensemble. Each divides a part of the points into micro-clusters, and merges those.

In many dimensions, micro-clusters come from a layout of the graph. In few, they come from the points
themselves, and their links weaken in valleys of density. Either way some are seeded far from the others, so
that a rare group has one of its own.

MERGED algorithms.graph.layout: A layout of the neighbour graph in a few dimensions, in which clusters that touch come apart.

Neighbours attract and random pairs repel under a Cauchy kernel, as in UMAP. In each epoch a point moves only
itself, against the positions of the epoch before, so a vector of points can move at once.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
from scipy import sparse

from bigfkc.algorithms.graph.linkage import Merges, by_links
from bigfkc.algorithms.graph.neighbour_graph import CLOSE_NEIGHBOURS, NeighbourGraph, between_groups
from bigfkc.neighbours.exact import farthest_first
from bigfkc.neighbours.k_means import cells_of, k_means, nearest_of
from bigfkc.neighbours.lists import Lists
from bigfkc.numerics.coreset import Coreset
from bigfkc.numerics.distances import sq_differences
from bigfkc.numerics.groups import group_means
from bigfkc.numerics.lanes import (
    WIDTH,
    aligned_tile,
    fma,
    four_columns,
    in_place,
    lesser,
    load,
    prefetch,
    splat,
    store,
)
from bigfkc.numerics.products import axes_of
from bigfkc.stages import Stages
from bigfkc.values import Array, Value

VOLUME_POWER = 1.2  # at 1 the merges are blind to size, and specks outlast real clusters
_MEMBER_SHARE = 0.8  # of the points
_MEMBER_POINTS = 12_000  # a member lays out at most this many nodes, or measures density on twice as many
_MICRO_CLUSTERS = 600, 1400, 3000  # the next is tried while they are too few for the groups that they show
_LONG_LIFE, _LONG_LIFE_BY_DENSITY = 3.0, 7.5  # of such a group
_EPOCHS = 100
_LAYOUT_LINKS, _FAINT_LINKS = 0.4, 1e-3  # beside the graph's own edges
_PEERS, _CLOSE_PEERS = 64, 12
_HALO = 0.01  # the weight of anchors at twice the depth, which hold on to stray fragments
_TILE_ROWS = 256
_TINY = 1e-30


@dataclass(frozen=True, eq=False)
class MicroClusters(Value, name="graph-micro-clusters"):
    """Small groups of points, and the links along which they merge."""

    of_points: Array  # (n_points,): each point's
    means: Array  # (n, n_coordinates) float32
    volume: Array  # (n,): the size by which links are judged, on the scale of the edges
    ends: Array  # (2, n_edges): the graph between them, in both directions and with loops
    strengths: Array  # (n_edges,), summing to 1
    layout: Array | None = None  # (n, n_dimensions) float32

    @classmethod
    def of(
        cls, of_points: Array, means: Array, edges: Any, layout: Array | None, volume: Array | None = None
    ) -> Self:
        """Without a volume, that of the edges is taken."""
        edges = edges.tocoo()
        ends = np.array(edges.coords, np.int16)
        strengths = (edges.data / max(edges.data.sum(), _TINY)).astype(np.float32)
        if volume is None:
            volume = np.bincount(ends[0], strengths, len(means)) + 1e-3 / len(means)
        return cls(of_points.astype(np.int16), means, volume / volume.sum(), ends, strengths, layout)

    def __len__(self) -> int:
        return len(self.means)

    def links(self) -> Array:
        """Dense: the edges, which know the borders, and fainter links to all that lie near.

        The faint links order the merges of parts that no edge joins, and keep specks from lasting.
        """
        links, volume = sq_differences(self.means, self.means), self.volume.astype(np.float32)
        tiles, rank = (
            [slice(at, at + _TILE_ROWS) for at in range(0, len(self), _TILE_ROWS)],
            min(4, len(self) - 1),
        )
        spacing = np.concatenate([np.partition(links[tile], rank)[:, rank] ** 0.5 for tile in tiles]) + 1e-15
        for tile in tiles:
            near = 1 / (1 + np.minimum(links[tile] / spacing / spacing[tile, None], 1e6))
            if self.layout is None:
                near *= near * near
            else:
                near /= (2 + sq_differences(self.layout[tile], self.layout)) ** 2
            links[tile] = near * volume * volume[tile, None]
        share = _FAINT_LINKS if self.layout is None else _LAYOUT_LINKS
        links *= np.float32(share / links.sum())
        links += np.float32(1e-35)
        links[tuple(self.ends)] += self.strengths
        return links

    def filled(self, labels: Array) -> Array:
        """A micro-cluster labelled -1 takes the label that its random walks meet, or else the nearest one."""
        free = labels < 0
        if not free.any():
            return labels
        edges = sparse.csr_array((self.strengths, tuple(self.ends)), (len(self), len(self)))[free]
        step = sparse.diags_array(1 / (edges.sum(axis=1) + np.float32(_TINY))) @ edges
        met = (labels[:, None] == np.arange(labels.max() + 1)).astype(np.float32)
        for _ in range(10):
            met[free] = step @ met
        nearest = labels[~free][sq_differences(self.means[free], self.means[~free]).argmin(axis=1)]
        labels = labels.copy()
        labels[free] = np.where(met[free].any(axis=1), met[free].argmax(axis=1), nearest)
        return labels


@dataclass(frozen=True, eq=False)
class Member(Value, name="graph-member"):
    parts: MicroClusters
    tree: Merges
    heights: Array  # (n_nodes,): the log of the closeness at which each node forms

    @classmethod
    def of(cls, parts: MicroClusters) -> Self:
        links = parts.links()
        volume = np.maximum(parts.volume, links.sum(axis=1))
        volume = np.maximum(volume / volume.sum(), 1e-10)
        within = np.log(links.diagonal() / volume ** (2 * VOLUME_POWER))
        tree = by_links(links, volume, VOLUME_POWER)
        heights = np.r_[within, np.log(tree.closeness)]
        # No leaf was seen to form. Its closeness to itself stands in, less what is usual for a leaf.
        merged = heights[tree.parents[: len(parts)]]
        usual = min(np.median(within - merged), _LONG_LIFE)
        heights[: len(parts)] = np.maximum(within - usual, merged)
        return cls(parts, tree, heights)

    @cached_property
    def lives(self) -> Array:
        """For each node, how far the log of the closeness falls before it joins another."""
        return self.heights - self.heights[self.tree.parents]

    @property
    def point_places(self) -> Array:
        """The place of each point's leaf, in the order that makes every node a run."""
        return self.tree.places[self.parts.of_points]


def fit_members(
    graph: NeighbourGraph, count: int, fewest: int, name: str, rng: np.random.Generator, stages: Stages
) -> Sequence[Member]:
    """They are independent, so they run on the workers. Each can show `fewest` clusters."""
    seed = int(rng.integers(2**62))
    items = [(number, np.random.SeedSequence([seed, number])) for number in range(count)]
    return stages.once(f"{name}members", lambda: stages.spread(_fit_member, (graph, fewest), items))


def _fit_member(shared: tuple[NeighbourGraph, int], item: tuple[int, np.random.SeedSequence]) -> Member:
    """`shared` holds the graph and the fewest clusters; `item` a number and a seed."""
    (graph, fewest), (number, seed) = shared, item
    rng, n = np.random.default_rng(seed), len(graph.data)
    kept = graph.piled | (rng.permutation(n) < np.maximum(_MEMBER_SHARE * n * graph.counts, 3 * fewest))
    most = max(int(kept.sum()) // (1 if graph.thin else 3), 200)
    counts = sorted({max(min(count, most), 3 * fewest) for count in _MICRO_CLUSTERS})
    if graph.thin:
        tries = _by_density(graph.data, kept, counts, _VIEWS[number % len(_VIEWS)], rng)
    else:
        tries = _by_layout(graph, kept, counts, rng)
    for parts in tries:
        member = Member.of(parts)
        n_groups = np.count_nonzero(member.lives > (_LONG_LIFE_BY_DENSITY if graph.thin else _LONG_LIFE))
        are_islands = parts.strengths[parts.ends[0] == parts.ends[1]].sum() > 0.9
        if 9 * n_groups <= len(parts) and 4 * fewest <= len(parts) and not are_islands:
            break
    return member


def _by_layout(
    graph: NeighbourGraph, kept: Array, counts: list[int], rng: np.random.Generator
) -> Iterator[MicroClusters]:
    """k-means in a layout, for each count in turn. Only the edges between `kept` points count."""
    points, ones = graph.data.points, np.ones(len(graph.data))
    seeds = rng.permutation(np.flatnonzero(kept))[:_MEMBER_POINTS]
    node_of = _nodes(graph.nearest[:, :CLOSE_NEIGHBOURS], seeds)
    edges = between_groups(graph.edges, node_of, ones * kept)
    # A node's loop would only hold it in place. A trace of it stays, so that an island can drift away.
    outward = edges + sparse.diags_array(np.float32(1e-3) - np.float32(0.95) * edges.diagonal())
    positions = laid_out(outward, group_means(points, ones, node_of), _EPOCHS, rng)
    for count in counts:
        layout, group_of = positions, np.arange(len(positions))
        if count < len(positions):
            centres = _spread_centres(positions, count)
            layout, group_of = k_means(positions, np.ones(len(positions)), centres, 2, Stages())
        of_points = group_of[node_of]
        means = group_means(points, ones, of_points)
        yield MicroClusters.of(of_points, means, between_groups(edges, group_of), layout)


def _nodes(nearest: Array, seeds: Array) -> Array:
    """Each point joins the node of its nearest neighbour that has one. Each seed begins a node."""
    node_of = np.full(len(nearest), -1, np.int32)
    node_of[seeds] = np.arange(len(seeds))
    while len(left := np.flatnonzero(node_of < 0)):
        around = node_of[nearest[left]]
        node_of[left] = around[np.arange(len(left)), (around >= 0).argmax(axis=1)]
        if (node_of[left] < 0).all():  # a part of the graph that no seed fell in
            node_of[left[::8]] = node_of.max() + 1 + np.arange(len(left[::8]))
    return node_of


def _spread_centres(positions: Array, count: int) -> Array:
    """Three quarters are the first positions, which are shuffled. Each other is the farthest from those."""
    drawn = positions[: count - count // 4]
    nearest, d2 = Lists(drawn)(positions, 1)
    farthest = farthest_first(positions, d2.ravel(), nearest.ravel(), len(drawn), count // 4)
    return np.r_[drawn, positions[farthest]]


class View(NamedTuple):
    """Each fails on different data, so the members take them in turn."""

    breadth: float  # a factor on the number of anchors
    density_power: float  # edges weaken where the data is sparse
    prominence_power: float  # edges weaken where it is sparser than nearby
    volume_power: float  # 1 measures a cluster by its weakened edges, 0 by its weight


_VIEWS = (
    View(1.0, 1.0, 1.0, 0.5),  # clusters of unequal size
    View(0.5, 0.0, 2.5, 1.0),  # thin shapes and narrow valleys
    View(2.0, 1.5, 0.0, 1.0),  # overlapping and noisy clusters
)


def _by_density(
    data: Coreset, kept: Array, counts: list[int], view: View, rng: np.random.Generator
) -> Iterator[MicroClusters]:
    """k-means on the `kept` points, for each count in turn. Their weights only serve to measure density."""
    sample = data[rng.permutation(np.flatnonzero(kept))[: 2 * _MEMBER_POINTS]]
    for count in counts:
        centres, cell_of = cells_of(replace(sample, weights=np.ones(len(sample))), count, rng, rounds=3)
        centres = replace(centres, weights=np.bincount(cell_of, sample.weights))
        edges, volume = _weakened_edges(sample, centres, view)
        of_points = nearest_of(Lists(centres.points), data.points, Stages())
        yield MicroClusters.of(of_points, centres.points, edges, None, volume)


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


N_DIMENSIONS = 12
_LINE = 16  # floats in a cache line, of which each position has one
_EDGES, _SETS = 8, 4  # a point follows one set of edges in an epoch; all its sets sample its edges by weight
_NEGATIVES = 3  # random points that repel it after each edge
_BATCH = 32  # points share their negative samples, which so stay in cache; a multiple of every WIDTH
_PUSH = 5.0  # beside a pull of 1
_GENTLE_SHARE = 0.6  # of the epochs, over which the push grows: until then torn clusters can still heal


def laid_out(edges: sparse.csr_array, points: Array, epochs: int, rng: np.random.Generator) -> Array:
    """Shape (n_points, N_DIMENSIONS), begun from the principal components."""
    n, sets = len(points), _edge_sets(edges, rng)
    before, after = (aligned_tile(-(-n * _LINE // WIDTH)).reshape(-1, _LINE) for _ in range(2))
    before[:n, :N_DIMENSIONS] = _principal_components(points, rng)
    tiles = aligned_tile(N_DIMENSIONS), aligned_tile(N_DIMENSIONS)
    for epoch in range(epochs):
        negatives = rng.integers(n, size=(-(-n // _BATCH), _EDGES, _NEGATIVES), dtype=np.int32)
        rate, grown = 1 - epoch / epochs, min(1, (epoch + 1) / (_GENTLE_SHARE * epochs)) ** 2
        _epoch(before, after, sets[epoch % _SETS], negatives, rate, rate * _PUSH * grown, n, *tiles)
        before, after = after, before
    return before[:n, :N_DIMENSIONS].copy()


def _principal_components(points: Array, rng: np.random.Generator) -> Array:
    centred = points - points.mean(axis=0)
    # Clipped, so that a few far points neither set the axes nor squeeze the others together.
    limit = 5 * float(np.quantile(np.abs(centred).max(axis=1), 0.9)) + 1e-20
    centred = np.clip(centred / limit, -1, 1)
    scores = centred @ axes_of(centred[:4000], N_DIMENSIONS, rng)
    start = rng.standard_normal((len(points), N_DIMENSIONS), np.float32) * np.float32(1e-3)
    start[:, : scores.shape[1]] += scores / (scores[:, 0].std() + 1e-20)
    return start


def _edge_sets(edges: sparse.csr_array, rng: np.random.Generator) -> Array:
    """A systematic sample of each point's neighbours. A set is in the order of batch, edge and lane."""
    n, size = edges.shape[0], _SETS * _EDGES
    counts, running = np.diff(edges.indptr), np.cumsum(edges.data, dtype=np.float64)
    ends = running[edges.indptr[1:] - 1]
    running -= np.repeat(np.r_[0, ends[:-1]], counts)
    running *= np.repeat(size / running[edges.indptr[1:] - 1], counts)
    running += np.repeat(size * np.arange(n) + rng.uniform(0.01, 0.99, n), counts)
    drawn = np.repeat(edges.indices.astype(np.int32, copy=False), np.diff(np.r_[0, running.astype(np.int64)]))
    batches = np.pad(drawn, (0, (-n % WIDTH + WIDTH) * size)).reshape(-1, WIDTH, _EDGES, _SETS)
    return np.ascontiguousarray(batches.transpose(3, 0, 2, 1)).reshape(_SETS, -1)


@in_place
def _epoch(
    before: Array,
    after: Array,
    neighbours: Array,
    negatives: Array,
    pull: float,
    push: float,
    end: int,
    own: Array,
    other: Array,
) -> None:
    for first in range(0, end, WIDTH):
        count = min(WIDTH, end - first)
        for lane in range(count):
            for axis in range(N_DIMENSIONS):
                own[axis, lane] = before[np.uintp(first + lane), axis]
        for edge in range(_EDGES):
            at = first * _EDGES + edge * WIDTH
            for lane in range(WIDTH):
                prefetch(before, neighbours[np.uintp(at + _EDGES * WIDTH + lane)])
            for axis in range(0, N_DIMENSIONS, 4):
                a, b, c, d = four_columns(before, neighbours, at, axis)
                store(other, axis, a)
                store(other, axis + 1, b)
                store(other, axis + 2, c)
                store(other, axis + 3, d)
            d2 = splat(0.7)
            for axis in range(N_DIMENSIONS):
                offset = load(other, axis) - load(own, axis)
                d2 = fma(offset, offset, d2)
            step = lesser(pull / d2, 0.5)
            for axis in range(N_DIMENSIONS):
                store(own, axis, fma(load(other, axis) - load(own, axis), step, load(own, axis)))
            for draw in range(_NEGATIVES):
                negative, d2 = np.uintp(negatives[first // _BATCH, edge, draw]), splat(0.1)
                for axis in range(N_DIMENSIONS):
                    offset = load(own, axis) - before[negative, axis]
                    d2 = fma(offset, offset, d2)
                step = push / (d2 * (d2 + 0.9))
                for axis in range(N_DIMENSIONS):
                    store(own, axis, fma(load(own, axis) - before[negative, axis], step, load(own, axis)))
        for lane in range(count):
            for axis in range(N_DIMENSIONS):
                after[np.uintp(first + lane), axis] = own[axis, lane]
