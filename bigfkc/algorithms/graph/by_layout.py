"""A member's micro-clusters in many dimensions: k-means in a layout of its part of the graph."""

from collections.abc import Iterator

import numpy as np
from scipy import sparse

from bigfkc.algorithms.graph import tuning
from bigfkc.algorithms.graph.layout import laid_out
from bigfkc.algorithms.graph.micro_clusters import MicroClusters
from bigfkc.algorithms.graph.neighbour_graph import NeighbourGraph, between_groups
from bigfkc.neighbours.k_means import k_means
from bigfkc.numerics.groups import group_means
from bigfkc.stages import Stages
from bigfkc.values import Array


def by_layout(
    graph: NeighbourGraph, kept: Array, counts: list[int], rng: np.random.Generator
) -> Iterator[MicroClusters]:
    """For each count in turn. Only the edges between `kept` points count."""
    data = graph.data
    node_of = _nodes(graph.nearest, rng.permutation(np.flatnonzero(kept))[: tuning.MEMBER_POINTS])
    # A pile of equal rows says no more about a border than a few rows do.
    say = np.clip(data.weights / np.median(data.weights), 0.05, 4)
    edges = between_groups(graph.edges, node_of, np.sqrt(say) * kept)
    # A node's loop would only hold it in place, but one without any edge needs something to follow.
    outward = edges + sparse.diags_array(np.float32(1e-3) - edges.diagonal())
    positions = laid_out(outward, group_means(data.points, data.weights, node_of), tuning.EPOCHS, rng)
    for count in counts:
        layout, group_of = positions, np.arange(len(positions))
        if count < len(positions):
            layout, group_of = k_means(positions, np.ones(len(positions)), positions[:count], 2, Stages())
        of_points = group_of[node_of]
        means, mass = group_means(data.points, data.weights, of_points), np.bincount(of_points, data.weights)
        yield MicroClusters.of(of_points, means, mass, between_groups(edges, group_of), None, layout)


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
