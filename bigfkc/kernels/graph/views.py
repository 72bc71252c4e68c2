"""Graphs over the landmarks. Each view fails on different data, and the kernel is the sum of all of them."""

from dataclasses import dataclass

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components, minimum_spanning_tree

from bigfkc.kernels.graph.landmark_graph import LandmarkGraph, anchor_matrix
from bigfkc.numerics.distances import sq_distances
from bigfkc.values import Array

_HALO = 0.01  # the weight of anchors at twice the depth, which hold on to stray fragments
_FAINTEST = 1e-4  # the least that low density can scale one end of an edge
_BRIDGE = 1e-7  # the eigenvalue that a bridge between the two closest components gives them


@dataclass(frozen=True)
class View:
    breadth: float  # anchors for each point, as a multiple of the landmark graph's depth
    density_power: float  # edges weaken where the data is sparse
    prominence_power: float  # edges weaken where it is sparser than nearby
    volume_power: float  # 1 measures a cluster by its weakened edges, 0 by its weight


NARROW = View(0.5, 0.0, 2.5, 1.0)  # thin shapes and narrow valleys
MIDDLE = View(1.0, 1.0, 1.0, 0.5)  # clusters of unequal size
BROAD = View(2.0, 1.5, 0.0, 1.0)  # overlapping and noisy clusters


def graph_of(graph: LandmarkGraph, view: View) -> tuple[sparse.csr_array, Array]:
    """A connected graph's edge weights (n_landmarks, n_landmarks), and the volume of each landmark."""
    depth = max(2, round(view.breadth * graph.depth))
    edges = _shared_points(graph, depth) + _HALO * _shared_points(graph, 2 * depth)
    unanchored = np.bincount(
        graph.nearest.index[:, 0], graph.weights - graph.anchored_weights, len(graph.points)
    )
    edges += sparse.diags_array(unanchored)
    strength = np.sqrt(graph.density**view.density_power * graph.prominence**view.prominence_power)
    # A pile of equal rows is dense however empty its surroundings are.
    strength = np.maximum(strength, np.minimum(unanchored / graph.mass, 1))
    scaling = sparse.diags_array(np.clip(strength, _FAINTEST, 1 / _FAINTEST))
    weakened = sparse.csr_array(scaling @ edges @ scaling)
    volume = edges.sum(axis=1) ** (1 - view.volume_power) * weakened.sum(axis=1) ** view.volume_power
    volume = np.maximum(volume, 1e-12 * np.median(volume[volume > 0]))
    return weakened + _bridges(weakened, volume, graph.points), volume


def _shared_points(graph: LandmarkGraph, depth: int) -> sparse.csr_array:
    """Zᵀ diag(w) Z: two landmarks are linked by the points that anchored to both."""
    anchors = graph.nearest.anchor_weights(depth) * np.sqrt(graph.anchored_weights)[:, None]
    z = anchor_matrix(graph.nearest.index[:, :depth], anchors, len(graph.points))
    return sparse.csr_array(z.T @ z)


def _bridges(edges: sparse.csr_array, volume: Array, points: Array) -> sparse.csr_array:
    """Faint edges along a spanning tree of the components, so that surplus ones merge with their nearest."""
    n_components, component = connected_components(edges, directed=False)
    if n_components == 1:
        return sparse.csr_array(edges.shape)
    exact = points.astype(np.float64)
    members = [np.flatnonzero(component == number) for number in range(n_components)]
    gaps = np.full((n_components, n_components), np.inf)
    for number, own in enumerate(members[:-1]):
        later = component > number
        np.minimum.at(gaps[number], component[later], sq_distances(exact[own], exact[later]).min(axis=0))
    # Dense input would read gaps below 1e-8 as absent edges.
    tree = minimum_spanning_tree(sparse.csr_array(np.triu(np.maximum(gaps, 1e-100), 1))).tocoo()

    ends = np.empty((2, tree.nnz), np.int64)
    for bridge, (a, b) in enumerate(zip(tree.row, tree.col, strict=True)):
        d2 = sq_distances(exact[members[a]], exact[members[b]])
        i, j = np.unravel_index(d2.argmin(), d2.shape)
        ends[:, bridge] = members[a][i], members[b][j]
    volumes = np.bincount(component, volume)
    closeness = np.maximum((tree.data.min() / tree.data) ** 2, _FAINTEST)
    weights = _BRIDGE * closeness * np.minimum(volumes[tree.row], volumes[tree.col])
    one_way = sparse.csr_array((weights, tuple(ends)), shape=edges.shape)
    return one_way + one_way.T
