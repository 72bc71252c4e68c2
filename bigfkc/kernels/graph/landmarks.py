"""Landmarks, and how any row is placed among them: a blend of the nearest few, and its remoteness."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from bigfkc.kernels.graph.projection import Projection
from bigfkc.neighbours import Search
from bigfkc.neighbours.exact import Neighbours
from bigfkc.neighbours.inverted_file import InvertedFile
from bigfkc.numerics.lanes import compiled
from bigfkc.values import Array, Value

N_BLENDED = 4
_ORDINARY = 3.0  # rows within this many reaches of a landmark, in squared distance, are not remote at all
_MOST_REMOTE = 200.0  # memberships are then all but equal, and float32 still tells which centre is nearest


@dataclass(frozen=True, eq=False)
class Placement:
    """Rows as blends of landmarks, or of cells."""

    nearest: Array  # (n_rows, n_blended) int32
    shares: Array  # (n_rows, n_blended) float32, summing to 1
    remoteness: Array  # (n_rows,) float32: added to every squared distance; 0 for a row among the data

    def __getitem__(self, index: Array | slice) -> "Placement":
        return Placement(self.nearest[index], self.shares[index], self.remoteness[index])

    def blend(self, table: Array) -> Array:
        """Interpolate float32 values at the landmarks (n_landmarks, n_columns) to the rows."""
        return replace(self, remoteness=np.zeros_like(self.remoteness)).sq_distances(table)

    def sq_distances(self, table: Array) -> Array:
        """The rows' squared distances, from those of the landmarks."""
        blended = np.empty((len(self.nearest), table.shape[1]), np.float32)
        _blend(self.nearest, self.shares, self.remoteness, table, blended)
        return blended


@dataclass(frozen=True, eq=False)
class Landmarks(Value, name="graph-landmarks"):
    projection: Projection
    points: Array  # (n_landmarks, n_coordinates) float32, projected
    reach: Array  # (n_landmarks,) float32: the squared distance at which ordinary rows lie from each
    isolation: Array  # (n_landmarks,) float32: in reaches, how far each is itself from the rest of the data
    lists: InvertedFile | None = None  # None: the search is exact
    # Each landmark as a blend of cells, its own first: (n_landmarks, n_blended). None: each is a cell.
    cells: Array | None = None
    cell_shares: Array | None = None
    are_points: bool = False  # whether each fitted point is a landmark

    def __len__(self) -> int:
        return len(self.points)

    @cached_property
    def _search(self) -> Search:
        if self.lists:
            return self.lists.over(self.points, quick=not self.are_points)
        return Neighbours(self.points)

    def locate(self, rows: Array) -> tuple[Placement, Array]:
        """The rows among the landmarks, and their squared distances from the data."""
        return self.place(*self.projection(rows))

    def place(self, points: Array, left_out: Array) -> tuple[Placement, Array]:
        """The same for projected rows. A fitted point does not count itself, so it gets what others would."""
        nearest, d2 = self._search(points, min(N_BLENDED + self.are_points, len(self)))
        outlying = d2[:, -1]
        if d2.shape[1] > N_BLENDED:
            outlying = np.where(d2[:, 0] > 0, d2[:, -2], outlying)
            nearest, d2 = nearest[:, :N_BLENDED].copy(), d2[:, :N_BLENDED].copy()
        shares, remoteness = np.empty_like(d2), np.empty_like(left_out)
        _shares(nearest, d2, left_out, self.reach, self.isolation, shares, remoteness)
        return Placement(nearest, shares, remoteness), outlying + left_out

    def in_cells(self, placement: Placement) -> Placement:
        if self.cells is None or self.cell_shares is None:
            return placement
        shape = len(placement.nearest), placement.nearest.shape[1] * self.cells.shape[1]
        shares = self.cell_shares[placement.nearest] * placement.shares[..., None]
        return Placement(
            self.cells[placement.nearest].reshape(shape), shares.reshape(shape), placement.remoteness
        )

    def with_more(self, points: Array, reach: Array, cell_of: Array) -> "Landmarks":
        """These points as further landmarks, each wholly of one cell."""
        old, points = self.in_cells(self.themselves()), points.astype(np.float32)
        width = old.nearest.shape[1]
        return replace(
            self,
            points=np.r_[self.points, points],
            reach=np.r_[self.reach, reach].astype(np.float32),
            isolation=np.pad(self.isolation, (0, len(points))),
            lists=self.lists and self.lists.with_more(points, cell_of),
            cells=np.r_[old.nearest, cell_of[:, None].repeat(width, axis=1)].astype(np.int32),
            cell_shares=np.r_[old.shares, np.full((len(points), width), 1 / width, np.float32)],
        )

    def with_scattered(self, points: Array, reach: Array, cell_of: Array) -> "Landmarks":
        """As `with_more`, for points that may lie anywhere: each joins the search list that is nearest."""
        more = replace(self, lists=None).with_more(points, reach, cell_of)
        return replace(more, lists=self.lists and self.lists.with_scattered(more.points[len(self) :]))

    def only(self, kept: Array) -> "Landmarks":
        """Those that the mask keeps. The cells stay as they are."""
        own = self.in_cells(self.themselves())[kept]
        return replace(
            self,
            points=self.points[kept],
            reach=self.reach[kept],
            isolation=self.isolation[kept],
            lists=self.lists and self.lists.only(kept, self.points),
            cells=own.nearest,
            cell_shares=own.shares,
        )

    def themselves(self) -> Placement:
        numbers = np.arange(len(self), dtype=np.int32)[:, None]
        return Placement(numbers, np.ones(numbers.shape, np.float32), np.zeros(len(self), np.float32))


@compiled
def _shares(
    nearest: Array,
    d2: Array,
    left_out: Array,
    reach: Array,
    isolation: Array,
    shares: Array,
    remoteness: Array,
) -> None:
    """Shares go with 1 / d², so a row that is itself a landmark takes that landmark's values exactly."""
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


@compiled
def _blend(nearest: Array, shares: Array, offsets: Array, table: Array, blended: Array) -> None:
    for i in range(len(nearest)):
        for j in range(table.shape[1]):
            blended[i, j] = offsets[i]
        for rank in range(nearest.shape[1]):
            landmark, share = np.uintp(nearest[i, rank]), shares[i, rank]
            for j in range(table.shape[1]):
                blended[i, j] += share * table[landmark, j]
