"""Landmarks, and how any row is placed among them: a blend of the nearest few, and its remoteness."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from bigfkc.kernels.graph.projection import Projection
from bigfkc.numerics.lanes import compiled
from bigfkc.numerics.neighbours import Neighbours
from bigfkc.values import Array, Value

N_BLENDED = 4
_ORDINARY = 2.0  # rows within this many reaches of a landmark, in squared distance, are not remote at all
_MOST_REMOTE = 200.0  # memberships are then all but equal, and float32 still tells which centre is nearest


@dataclass(frozen=True, eq=False)
class Landmarks(Value, name="graph-landmarks"):
    projection: Projection
    points: Array  # (n_landmarks, n_coordinates) float32, projected
    reach: Array  # (n_landmarks,) float32: the squared distance at which ordinary rows lie from each
    isolation: Array  # (n_landmarks,) float32: in reaches, how far each is itself from the rest of the data

    def __len__(self) -> int:
        return len(self.points)

    @cached_property
    def _search(self) -> Neighbours:
        return Neighbours(self.points)

    def locate(self, rows: Array) -> tuple[Array, Array, Array]:
        """Each row's nearest landmarks, their shares in it, and its remoteness: (n, K), (n, K), (n,)."""
        placed, left_out = self.projection(rows)
        nearest, d2 = self._search(placed, min(N_BLENDED, len(self)))
        return nearest, *_shares(nearest, d2, left_out, self.reach, self.isolation)

    def interpolate(self, rows: Array, table: Array) -> Array:
        """Blend the rows of `table` (n_landmarks, n_clusters), squared distances, and add the remoteness."""
        return _blend(*self.locate(rows), np.ascontiguousarray(table, np.float32))


@compiled
def _shares(
    nearest: Array, d2: Array, left_out: Array, reach: Array, isolation: Array
) -> tuple[Array, Array]:
    """Shares go with 1 / d², so a row that is itself a landmark takes that landmark's values exactly."""
    shares, remoteness = np.empty(d2.shape, np.float32), np.empty(len(d2), np.float32)
    for i in range(len(d2)):
        total = local_reach = local_isolation = np.float32(0)
        for rank in range(d2.shape[1]):
            share = d2[i, 0] / d2[i, rank] if d2[i, rank] > d2[i, 0] else np.float32(1)
            landmark = np.uintp(nearest[i, rank])
            shares[i, rank] = share
            total += share
            local_reach += share * reach[landmark]
            local_isolation += share * isolation[landmark]
        scale = np.float32(1) / total
        for rank in range(d2.shape[1]):
            shares[i, rank] *= scale
        reaches = (d2[i, 0] + left_out[i]) * total / local_reach + local_isolation * scale
        excess = max(reaches - np.float32(_ORDINARY), np.float32(0))
        remoteness[i] = min(np.float32(0.25) * excess * excess, np.float32(_MOST_REMOTE))
    return shares, remoteness


@compiled
def _blend(nearest: Array, shares: Array, remoteness: Array, table: Array) -> Array:
    blended = np.empty((len(nearest), table.shape[1]), np.float32)
    for i in range(len(nearest)):
        for j in range(table.shape[1]):
            blended[i, j] = remoteness[i]
        for rank in range(nearest.shape[1]):
            landmark, share = np.uintp(nearest[i, rank]), shares[i, rank]
            for j in range(table.shape[1]):
                blended[i, j] += share * table[landmark, j]
    return blended
