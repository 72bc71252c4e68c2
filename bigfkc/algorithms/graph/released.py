"""The graph kernel's models from earlier releases, which still label rows as they always did.

They measure d²(x, c) = Σ_l z_l d²(l, c) + remoteness(x) over a row's landmarks, and take the memberships of
fuzzy c-means. Their features and centres only served to give d²(l, c), so loading keeps just that table.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from bigfkc.algorithms.graph.landmarks import Landmarks, Placement
from bigfkc.algorithms.graph.model import LandmarkModel
from bigfkc.model import Answer, ClusterTree, Model
from bigfkc.numerics.distances import sq_differences
from bigfkc.numerics.memberships import memberships
from bigfkc.values import Array, migration, registered

_MAX_UNTRUNCATED_CLUSTERS = 32
_N_NEAR_CLUSTERS = 6  # a truncated table keeps the distances to this many clusters
_TILE_VALUES = 2**20


@dataclass(frozen=True, eq=False)
class DistanceModel(Model, name="landmark-distances"):
    """A model of the first release."""

    landmarks: Landmarks
    of_leaves: Array  # (n_leaves, n_clusters) float32: the squared distance from each leaf to each cluster
    truncated: bool  # whether, among many clusters, all but a landmark's nearest count at their mean distance

    @property
    def n_clusters(self) -> int:
        return self.of_leaves.shape[1]

    def sq_distances(self, rows: Array) -> Array:
        return self.blend_distances(self.landmarks.locate_rows(rows))

    def blend_distances(self, placement: Placement) -> Array:
        assert self.landmarks.isolation is not None
        isolation = (placement.shares * self.landmarks.isolation[placement.nearest]).sum(axis=1)
        with np.errstate(over="ignore"):
            excess = np.maximum(placement.nearest_d2 / placement.reach + isolation - 3, 0)
            remoteness = np.minimum(excess**2 / 4, 200)
        d2 = remoteness[:, None].repeat(self.n_clusters, axis=1)
        rows = np.arange(len(d2))[:, None]
        near_clusters, savings, distances = self._landmark_tables
        for landmarks, shares in zip(placement.nearest.T, placement.shares.T[..., None], strict=True):
            if near_clusters is None:
                d2 += shares * distances[landmarks]
            else:
                d2 += shares * distances[landmarks, None]
                d2[rows, near_clusters[landmarks]] -= shares * savings[landmarks]
        return np.maximum(d2, 0, out=d2)

    @cached_property
    def _landmark_tables(self) -> tuple[Any, Any, Array]:
        """The three tables of `_truncate_distances`, or else None, None and all the landmarks' distances."""
        tile_rows = max(1, _TILE_VALUES // self.n_clusters)
        tiles = (slice(first, first + tile_rows) for first in range(0, len(self.landmarks), tile_rows))
        leaves, votes = self.landmarks.leaves, self.landmarks.votes
        distances = (np.einsum("ij,ijk->ik", votes[tile], self.of_leaves[leaves[tile]]) for tile in tiles)
        if not self.truncated or self.n_clusters <= _MAX_UNTRUNCATED_CLUSTERS:
            return None, None, np.concatenate(list(distances))
        clusters, savings, far = zip(*map(_truncate_distances, distances), strict=True)
        return np.concatenate(clusters), np.concatenate(savings), np.concatenate(far)


def _truncate_distances(d2: Array) -> tuple[Array, Array, Array]:
    """Return each row's nearest clusters, how much nearer than the rest they are, and the rest's mean."""
    clusters = np.argsort(d2, axis=1, kind="stable")[:, :_N_NEAR_CLUSTERS]
    near = np.take_along_axis(d2, clusters, axis=1)
    far = (d2.sum(axis=1) - near.sum(axis=1)) / np.float32(d2.shape[1] - _N_NEAR_CLUSTERS)
    far = np.maximum(far, near[:, -1])
    return clusters, far[:, None] - near, far


@dataclass(frozen=True, eq=False)
class DistanceTreeModel(LandmarkModel, name="landmark-distances-with-tree"):
    """A `DistanceModel` that also has a tree of clusters."""

    of_leaves: Array

    def answer(self, rows: Array) -> Answer:
        placement = self.landmarks.locate_rows(rows)
        d2 = self._distance_model.blend_distances(placement)
        u = memberships(d2, self.m)
        labels = u.argmax(axis=1).astype(np.int32)
        return Answer(d2, u, self._compute_outputs(placement, labels), placement.farthest_d2)

    def with_cluster(self, tree: ClusterTree, rows: Array) -> Self:
        table = np.pad(self.of_leaves, (0, 1), constant_values=max(2, np.median(self.of_leaves)))
        table[-1, -1] = 0
        return replace(self, cluster_tree=tree, of_leaves=table)

    @cached_property
    def _distance_model(self) -> DistanceModel:
        return DistanceModel(self.landmarks, self.of_leaves, truncated=True)


@migration("graph-landmarks")
def _migrate_landmarks(
    cells: Array | None = None, cell_shares: Array | None = None, **fields: Any
) -> Landmarks:
    if cells is None or cell_shares is None:  # Each landmark was a leaf.
        cells = np.arange(len(fields["points"]), dtype=np.int32)[:, None]
        cell_shares = np.ones(cells.shape, np.float32)
    return Landmarks(leaves=cells, votes=cell_shares, **fields)


@migration("graph")
def _migrate_kernel(landmarks: Landmarks, features: Array, **unused: Any) -> tuple[Landmarks, Array]:
    return landmarks, features


@migration("graph-centres")
def _migrate_centres(kernel: tuple[Landmarks, Array], positions: Array, truncated: bool = False) -> Model:
    landmarks, features = kernel
    return DistanceModel(landmarks, sq_differences(features, positions), truncated)


@migration("graph-model")
def _migrate_model(kernel: Any, centres: DistanceModel, cell_layout: Array | None, **fields: Any) -> Model:
    return DistanceTreeModel(
        centres.landmarks, leaf_layout=cell_layout, of_leaves=centres.of_leaves, **fields
    )


@migration("kernel-model")
def _migrate_kernel_model(kernel: Any, centres: Any, **fields: Any) -> Model:
    if isinstance(centres, DistanceModel):
        return replace(centres, **fields)
    build: Any = registered("kernel-model")
    return build(kernel, centres, **fields)
