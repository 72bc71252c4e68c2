"""Kernel FCM's model under the graph kernel: centres, and a tree whose leaves are the kernel's cells."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from bigfkc.cluster_tree import ClusterTree
from bigfkc.kernels.graph.kernel import Graph, GraphCentres
from bigfkc.kernels.graph.landmarks import Placement
from bigfkc.kernels.graph.near_centres import N_LISTED, NearCentres
from bigfkc.model import LEAVES, Answer, KernelModel, Output
from bigfkc.numerics.lanes import compiled
from bigfkc.numerics.memberships import memberships
from bigfkc.values import Array

_MOST_POINTS, _MOST_MEMBERSHIPS, POINTS_PER_CLUSTER = 20_000, 2**19, 4  # that the iteration sees
_NONE_LISTED = np.empty((0, 0), np.int32)


def iterated_points(n_clusters: int) -> int:
    return max(min(_MOST_POINTS, _MOST_MEMBERSHIPS // n_clusters), POINTS_PER_CLUSTER * n_clusters)


@dataclass(frozen=True, eq=False)
class GraphModel(KernelModel, name="graph-model"):
    kernel: Graph
    centres: GraphCentres
    cluster_tree: ClusterTree
    cell_layout: Array | None = None  # (n_cells, n_dimensions) float32, from a neighbour graph
    n_added: int = 0  # the last so many landmarks came with updates

    @property
    def tree(self) -> ClusterTree:
        return self.cluster_tree

    @property
    def outputs(self) -> tuple[Output, ...]:
        return (LEAVES,)

    def answer(self, rows: Array) -> Answer:
        placement, outlying = self.kernel.landmarks.locate(rows)
        d2 = self.centres.from_placement(placement)
        u = memberships(d2, self.m)
        return Answer(d2, u, {LEAVES.name: self._leaves(placement, u, _NONE_LISTED)}, outlying)

    def shortlisted(self, rows: Array, count: int) -> Answer:
        table = self.centres.of_landmarks
        if not isinstance(table, NearCentres) or count > N_LISTED:
            return self.answer(rows)
        placement, outlying = self.kernel.landmarks.locate(rows)
        listed, d2 = table.shortlists(placement)
        u = memberships(d2, self.m)
        u /= 1 + (self.n_clusters - N_LISTED - 1) * u[:, -1:]
        return Answer(d2, u, {LEAVES.name: self._leaves(placement, u, listed)}, outlying, listed)

    def layout(self, rows: Array) -> Array:
        if self.cell_layout is None:
            return self.centres.features(rows)
        landmarks = self.kernel.landmarks
        return landmarks.in_cells(landmarks.locate(rows)[0]).blend(self.cell_layout)

    def _leaves(self, placement: Placement, u: Array, listed: Array) -> Array:
        leaves, blends = np.empty(len(u), np.int32), self._blends
        cells = blends.nearest, blends.shares, self.tree.labels.astype(np.int32, copy=False)
        _find_leaves(placement.nearest, placement.shares, *cells, u, listed, leaves)
        return leaves

    @cached_property
    def _blends(self) -> Placement:
        return self.kernel.landmarks.in_cells(self.kernel.landmarks.themselves())


@compiled
def _find_leaves(
    nearest: Array,
    shares: Array,
    cells: Array,
    cell_shares: Array,
    cluster_of: Array,
    u: Array,
    listed: Array,
    leaves: Array,
) -> None:
    """The nearest landmark's cell or, across a border, the row's heaviest cell in its own cluster."""
    for i in range(len(u)):
        leaves[i] = cells[np.uintp(nearest[i, 0]), 0]
        cluster = np.uintp(cluster_of[np.uintp(leaves[i])])
        if not len(listed) and u[i, cluster] > 0.5:
            continue
        best, heaviest = 0, np.float32(0)
        for j in range(1, u.shape[1]):
            best = j if u[i, j] > u[i, best] else best
        label = listed[i, best] if len(listed) else best
        if label == cluster_of[np.uintp(leaves[i])]:
            continue
        for rank in range(nearest.shape[1]):
            for j in range(cells.shape[1]):
                cell, share = cells[nearest[i, rank], j], shares[i, rank] * cell_shares[nearest[i, rank], j]
                if cluster_of[cell] == label and share > heaviest:
                    leaves[i], heaviest = cell, share
