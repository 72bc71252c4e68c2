"""The graph kernel's models of earlier releases, which label as they always did.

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

_MOST_TOLD_APART, _NEAR = 32, 6
_TILE_VALUES = 2**20


@dataclass(frozen=True, eq=False)
class Distances(Model, name="landmark-distances"):
    """All of a model of the first release."""

    landmarks: Landmarks
    of_leaves: Array  # (n_leaves, n_clusters) float32
    truncated: bool  # among many clusters, a landmark then counts all but its nearest at their mean distance

    @property
    def n_clusters(self) -> int:
        return self.of_leaves.shape[1]

    def sq_distances(self, rows: Array) -> Array:
        return self.from_placement(self.landmarks.locate(rows))

    def from_placement(self, placement: Placement) -> Array:
        assert self.landmarks.isolation is not None
        isolation = (placement.shares * self.landmarks.isolation[placement.nearest]).sum(axis=1)
        with np.errstate(over="ignore"):
            excess = np.maximum(placement.closest / placement.reach + isolation - 3, 0)
            d2 = np.minimum(excess**2 / 4, 200)[:, None].repeat(self.n_clusters, axis=1)
        rows, (clusters, gains, others) = np.arange(len(d2))[:, None], self._of_landmarks
        for landmarks, shares in zip(placement.nearest.T, placement.shares.T[..., None], strict=True):
            if clusters is None:
                d2 += shares * others[landmarks]
            else:
                d2 += shares * others[landmarks, None]
                d2[rows, clusters[landmarks]] -= shares * gains[landmarks]
        return np.maximum(d2, 0, out=d2)

    @cached_property
    def _of_landmarks(self) -> tuple[Any, Any, Array]:
        """Their nearest clusters, by how much those are nearer, and their distances to the others."""
        step, parts = max(1, _TILE_VALUES // self.n_clusters), []
        whole = not self.truncated or self.n_clusters <= _MOST_TOLD_APART
        for first in range(0, len(self.landmarks), step):
            tile = slice(first, first + step)
            leaves, votes = self.landmarks.leaves[tile], self.landmarks.votes[tile]
            d2 = np.einsum("ij,ijk->ik", votes, self.of_leaves[leaves])
            parts.append((d2,) if whole else _nearest_few(d2))
        tables = list(map(np.concatenate, zip(*parts, strict=True)))
        return (None, None, tables[0]) if whole else (tables[0], tables[1], tables[2])


def _nearest_few(d2: Array) -> tuple[Array, ...]:
    clusters = np.argsort(d2, axis=1, kind="stable")[:, :_NEAR]
    near = np.take_along_axis(d2, clusters, axis=1)
    others = np.maximum((d2.sum(axis=1) - near.sum(axis=1)) / np.float32(d2.shape[1] - _NEAR), near[:, -1])
    return clusters, others[:, None] - near, others


@dataclass(frozen=True, eq=False)
class DistancesWithTree(LandmarkModel, name="landmark-distances-with-tree"):
    of_leaves: Array

    def answer(self, rows: Array) -> Answer:
        placement = self.landmarks.locate(rows)
        u = memberships(d2 := self._distances.from_placement(placement), self.m)
        return Answer(d2, u, self.leaves(placement, u.argmax(axis=1).astype(np.int32)), placement.farthest)

    def with_cluster(self, tree: ClusterTree, rows: Array) -> Self:
        table = np.pad(self.of_leaves, (0, 1), constant_values=max(2, np.median(self.of_leaves)))
        table[-1, -1] = 0
        return replace(self, cluster_tree=tree, of_leaves=table)

    @cached_property
    def _distances(self) -> Distances:
        return Distances(self.landmarks, self.of_leaves, truncated=True)


@migration("graph-landmarks")
def _landmarks(cells: Array | None = None, cell_shares: Array | None = None, **fields: Any) -> Landmarks:
    if cells is None or cell_shares is None:  # each landmark was a leaf
        cells = np.arange(len(fields["points"]), dtype=np.int32)[:, None]
        cell_shares = np.ones(cells.shape, np.float32)
    return Landmarks(leaves=cells, votes=cell_shares, **fields)


@migration("graph")
def _kernel(landmarks: Landmarks, features: Array, **unused: Any) -> tuple[Landmarks, Array]:
    return landmarks, features


@migration("graph-centres")
def _centres(kernel: tuple[Landmarks, Array], positions: Array, truncated: bool = False) -> Distances:
    return Distances(kernel[0], sq_differences(kernel[1], positions), truncated)


@migration("graph-model")
def _model(kernel: Any, centres: Distances, cell_layout: Array | None, **fields: Any) -> DistancesWithTree:
    return DistancesWithTree(
        centres.landmarks, leaf_layout=cell_layout, of_leaves=centres.of_leaves, **fields
    )


@migration("kernel-model")
def _kernel_model(kernel: Any, centres: Any, **fields: Any) -> Model:
    if isinstance(centres, Distances):
        return replace(centres, **fields)
    build: Any = registered("kernel-model")
    return build(kernel, centres, **fields)
