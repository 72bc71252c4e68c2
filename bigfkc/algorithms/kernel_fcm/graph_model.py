"""Kernel FCM's model under the graph kernel: centres, and a tree whose leaves are the kernel's cells."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from bigfkc.cluster_tree import ClusterTree
from bigfkc.kernels.graph.kernel import Graph, GraphCentres
from bigfkc.kernels.graph.landmarks import Placement
from bigfkc.kernels.graph.near_centres import N_LISTED, NearCentres
from bigfkc.model import LEAVES, Answer, KernelModel, Output
from bigfkc.numerics.memberships import memberships
from bigfkc.values import Array

_MOST_POINTS, _MOST_MEMBERSHIPS, _POINTS_PER_CLUSTER = 20_000, 2**19, 4  # that the iteration sees


def iterated_points(n_clusters: int) -> int:
    return max(min(_MOST_POINTS, _MOST_MEMBERSHIPS // n_clusters), _POINTS_PER_CLUSTER * n_clusters)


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
        return Answer(d2, u, {LEAVES.name: self._leaves(placement, u.argmax(axis=1))}, outlying)

    def shortlisted(self, rows: Array, count: int) -> Answer:
        table = self.centres.of_landmarks
        if not isinstance(table, NearCentres) or count > N_LISTED:
            return self.answer(rows)
        placement, outlying = self.kernel.landmarks.locate(rows)
        listed, d2 = table.shortlists(placement)
        u = memberships(d2, self.m)
        u /= 1 + (self.n_clusters - N_LISTED - 1) * u[:, -1:]
        labels = listed[np.arange(len(u)), u.argmax(axis=1)]
        return Answer(d2, u, {LEAVES.name: self._leaves(placement, labels)}, outlying, listed)

    def layout(self, rows: Array) -> Array:
        if self.cell_layout is None:
            return self.centres.features(rows)
        landmarks = self.kernel.landmarks
        return landmarks.in_cells(landmarks.locate(rows)[0]).blend(self.cell_layout)

    def _leaves(self, placement: Placement, labels: Array) -> Array:
        """The nearest landmark's cell or, across a border, the row's heaviest cell in its own cluster."""
        leaves, clusters = self._leaf_of[placement.nearest[:, 0]], self.tree.labels
        if len(astray := np.flatnonzero(clusters[leaves] != labels)):
            cells = self.kernel.landmarks.in_cells(placement[astray])
            shares = cells.shares * (clusters[cells.nearest] == labels[astray, None])
            leaves[astray] = cells.nearest[np.arange(len(astray)), shares.argmax(axis=1)]
        return leaves

    @cached_property
    def _leaf_of(self) -> Array:
        landmarks = self.kernel.landmarks
        return landmarks.in_cells(landmarks.themselves()).nearest[:, 0].copy()
