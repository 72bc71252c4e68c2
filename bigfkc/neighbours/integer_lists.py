"""The four nearest points, found with dot products of 16-bit integers.

Those run at twice the rate of float32 ones. Rows lie in the vector lanes here, and meet one point at a time,
so that keeping the nearest needs no work across lanes. That pays once a call has many rows for each list.
"""

import numpy as np

from bigfkc.neighbours.lists import NOT_FOUND, sq_lengths
from bigfkc.numerics.lanes import (
    WIDTH,
    add_integers,
    add_pair_products,
    aligned_tile,
    four_columns,
    greater,
    in_place,
    integers_as_floats,
    lesser,
    load,
    splat,
    store,
    tagged,
)
from bigfkc.values import Array

N_NEAREST = 4
MOST_POINTS = 2**15  # a point's number takes the low bits of its squared distance, and eight must be left
_POINTS_AT_ONCE = 4
_COORDINATES_AT_ONCE = 8  # rows are transposed four words at a time, and a word holds two coordinates


class Grid:
    """The rounding of coordinates to integers. It reaches twice as far out as the points that it is for."""

    def __init__(self, points: Array) -> None:
        self.n_coordinates = points.shape[1]
        # A row and a point then differ by at most 1.5 times this, so squared distances stay below 2³¹.
        self._limit = np.float32(int(30_000 / np.sqrt(self.n_coordinates)))
        self.step = 2 * float(np.abs(points).max()) / float(self._limit) or 1.0

    def round(self, rows: Array) -> tuple[Array, Array]:
        """Return the rows as int16, padded with zeros, and a mask of those that had to be clipped."""
        width = self.n_coordinates + -self.n_coordinates % _COORDINATES_AT_ONCE
        allocate = np.empty if width == self.n_coordinates else np.zeros
        rounded, is_clipped = allocate((len(rows), width), np.int16), np.empty(len(rows), bool)
        _round(np.ascontiguousarray(rows), np.float32(1 / self.step), self._limit, rounded, is_clipped)
        return rounded, is_clipped


class IntegerLists:
    """Points in lists. Without `list_of`, they form one list."""

    def __init__(self, points: Array, grid: Grid, list_of: Array | None = None, n_lists: int = 1) -> None:
        list_of = np.zeros(len(points), np.intp) if list_of is None else list_of
        self._points, self._grid = points, grid
        self._numbers = np.argsort(list_of, kind="stable").astype(np.int32)
        self._starts = np.r_[0, np.cumsum(np.bincount(list_of, minlength=n_lists))]
        self._mask = 2 ** (len(points) - 1).bit_length() - 1
        rounded = np.pad(grid.round(points[self._numbers])[0], ((0, _POINTS_AT_ONCE), (0, 0)))
        # Compiled code carries integers as the bits of floats. The 1 keeps a tagged distance a normal float.
        self._sq_norms = (np.square(rounded, dtype=np.int32).sum(axis=1, dtype=np.int32) + 1).view(np.float32)
        self._table = (-2 * rounded).view(np.float32)

    def __call__(self, rows: Array, k: int) -> tuple[Array, Array]:
        """The numbers and squared distances of each row's k nearest points, for k up to `N_NEAREST`."""
        nearest, d2 = self.search(rows, self._grid.round(rows))
        return np.ascontiguousarray(nearest[:, :k]), np.ascontiguousarray(d2[:, :k])

    def search(
        self, rows: Array, on_grid: tuple[Array, Array], probes: Array | None = None
    ) -> tuple[Array, Array]:
        """The nearest points in the lists `probes` of each row. A probe of -1 is passed over."""
        rounded, is_clipped = on_grid
        probes = np.zeros((len(rows), 1), np.int32) if probes is None else probes
        ends, visitors = np.zeros(len(self._starts), np.intp), np.zeros(probes.size + WIDTH, np.int32)
        _sort_by_list(probes, ends, visitors)

        words, d2 = rounded.view(np.float32), np.full((len(rows), N_NEAREST), NOT_FOUND)
        points = self._table, self._sq_norms, self._numbers, self._starts, self._mask
        tiles = aligned_tile(words.shape[1]), aligned_tile(_POINTS_AT_ONCE)
        _meet(words, ends, visitors, *points, *tiles, d2)
        nearest = np.empty(d2.shape, np.int32)
        _untag(d2.ravel(), d2.view(np.int32).ravel(), self._mask, self._grid.step**2, nearest.ravel())
        if is_clipped.any():
            nearest[is_clipped], d2[is_clipped] = self._measure(rows[is_clipped], nearest[is_clipped])
        return nearest, d2

    def _measure(self, rows: Array, candidates: Array) -> tuple[Array, Array]:
        """The candidates in order of their true distances, for rows that lie outside the grid."""
        d2 = np.stack([sq_lengths(rows - self._points[column]) for column in candidates.T], axis=1)
        d2[:, len(self._points) :] = NOT_FOUND
        order = np.argsort(d2, axis=1, kind="stable")
        return np.take_along_axis(candidates, order, 1), np.take_along_axis(d2, order, 1)


@in_place
def _round(rows: Array, factor: float, limit: float, rounded: Array, is_clipped: Array) -> None:
    for i in range(len(rows)):
        n_clipped = np.int32(0)
        for j in range(rows.shape[1]):
            value = rows[i, j] * factor
            inside = value if value < limit else limit
            inside = inside if inside > -limit else -limit
            rounded[i, j] = np.int32(np.rint(inside))
            n_clipped = np.int32(n_clipped | (inside != value))
        is_clipped[i] = n_clipped


@in_place
def _sort_by_list(probes: Array, ends: Array, visitors: Array) -> None:
    """A counting sort of the rows by the lists that they visit. List j's visitors end at `ends[j + 1]`."""
    for row in range(len(probes)):
        for rank in range(probes.shape[1]):
            ends[np.uintp(probes[row, rank] + 1)] += 1
    total = 0
    for home in range(len(ends)):
        total, ends[home] = total + ends[home], total
    for row in range(len(probes)):
        for rank in range(probes.shape[1]):
            slot = np.uintp(probes[row, rank] + 1)
            visitors[np.uintp(ends[slot])] = row
            ends[slot] += 1


@in_place
def _meet(
    words: Array,
    ends: Array,
    visitors: Array,
    table: Array,
    sq_norms: Array,
    numbers: Array,
    starts: Array,
    mask: int,
    tile: Array,
    sums: Array,
    kept: Array,
) -> None:
    """Merge each list's points into `kept`: its visitors' least squared distances, tagged with the points."""
    for home in range(len(starts) - 1):
        for first in range(ends[home], ends[home + 1], WIDTH):
            own_norms = splat(0.0)
            for word in range(0, words.shape[1], 4):
                for offset, column in enumerate(four_columns(words, visitors, first, word)):
                    store(tile, word + offset, column)
                    own_norms = add_pair_products(own_norms, column, column)

            best, second, third, fourth = four_columns(kept, visitors, first, 0)
            for point in range(starts[home], starts[home + 1], _POINTS_AT_ONCE):
                p, q, r, s = np.uintp(point), np.uintp(point + 1), np.uintp(point + 2), np.uintp(point + 3)
                a, b = add_integers(own_norms, sq_norms[p]), add_integers(own_norms, sq_norms[q])
                c, d = add_integers(own_norms, sq_norms[r]), add_integers(own_norms, sq_norms[s])
                for word in range(words.shape[1]):
                    x, j = load(tile, word), np.uintp(word)
                    a, b = add_pair_products(a, x, table[p, j]), add_pair_products(b, x, table[q, j])
                    c, d = add_pair_products(c, x, table[r, j]), add_pair_products(d, x, table[s, j])
                for offset, sq_distances in enumerate((a, b, c, d)):
                    store(sums, offset, sq_distances)
                for offset in range(min(_POINTS_AT_ONCE, starts[home + 1] - point)):
                    found = integers_as_floats(load(sums, offset))
                    found = tagged(found, numbers[np.uintp(point + offset)], mask)
                    best, found = lesser(best, found), greater(best, found)
                    second, found = lesser(second, found), greater(second, found)
                    third, found = lesser(third, found), greater(third, found)
                    fourth = lesser(fourth, found)

            for rank, column in enumerate((best, second, third, fourth)):
                store(sums, rank, column)
            for lane in range(min(WIDTH, ends[home + 1] - first)):
                row = np.uintp(visitors[np.uintp(first + lane)])
                for rank in range(N_NEAREST):
                    kept[row, rank] = sums[rank, lane]


@in_place
def _untag(d2: Array, bits: Array, mask: int, sq_step: float, nearest: Array) -> None:
    """`bits` is `d2` as integers."""
    for i in range(len(bits)):
        nearest[i] = bits[i] & np.int32(mask)
    for i in range(len(bits)):
        bits[i] -= nearest[i]
    for i in range(len(d2)):
        is_found = d2[i] < NOT_FOUND / np.float32(2)
        nearest[i] = nearest[i] if is_found else 0
        d2[i] = d2[i] * np.float32(sq_step) if is_found else NOT_FOUND
