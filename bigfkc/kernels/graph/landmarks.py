"""Landmarks, and how any row is placed among them: a blend of the nearest few, and its remoteness."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from bigfkc.kernels.graph.projection import Projection
from bigfkc.numerics.lanes import compiled
from bigfkc.numerics.neighbours import Neighbours
from bigfkc.values import Array, Value

N_BLENDED = 4
_ORDINARY = 3.0  # rows within this many reaches of a landmark, in squared distance, are not remote at all
_MOST_REMOTE = 200.0  # memberships are then all but equal, and float32 still tells which centre is nearest


@dataclass(frozen=True, eq=False)
class Placement:
    """Rows as blends of landmarks."""

    nearest: Array  # (n_rows, N_BLENDED) int32
    shares: Array  # (n_rows, N_BLENDED) float32, summing to 1
    remoteness: Array  # (n_rows,) float32: added to every squared distance; 0 for a row among the data

    def __getitem__(self, index: Array) -> "Placement":
        return Placement(self.nearest[index], self.shares[index], self.remoteness[index])

    def blend(self, table: Array) -> Array:
        """Interpolate float32 values at the landmarks (n_landmarks, n_columns) to the rows."""
        return _blend(self.nearest, self.shares, np.zeros_like(self.remoteness), table)

    def sq_distances(self, table: Array) -> Array:
        """The rows' squared distances, from those of the landmarks."""
        return _blend(self.nearest, self.shares, self.remoteness, table)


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

    def locate(self, rows: Array) -> Placement:
        placed, left_out = self.projection(rows)
        nearest, d2 = self._search(placed, min(N_BLENDED, len(self)))
        return Placement(nearest, *_shares(nearest, d2, left_out, self.reach, self.isolation))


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
def _blend(nearest: Array, shares: Array, offsets: Array, table: Array) -> Array:
    blended = np.empty((len(nearest), table.shape[1]), np.float32)
    for i in range(len(nearest)):
        for j in range(table.shape[1]):
            blended[i, j] = offsets[i]
        for rank in range(nearest.shape[1]):
            landmark, share = np.uintp(nearest[i, rank]), shares[i, rank]
            for j in range(table.shape[1]):
                blended[i, j] += share * table[landmark, j]
    return blended
