"""A search for the four nearest points, which uses dot products of 16-bit integers.

These run at twice the rate of float32 ones. Each lane holds a row here, and the rows are compared with one
point at a time, so keeping the nearest needs no work across lanes. That pays once a call has many rows for
each list.
"""

import numpy as np

from bigfkc.neighbours.lists import NOT_FOUND, reproducible_sq_norms
from bigfkc.numerics.lanes import (
    WIDTH,
    add_integers,
    add_pair_products,
    aligned_tile,
    in_place,
    integers_to_floats,
    lanewise_max,
    lanewise_min,
    load,
    load_four_columns,
    set_tag,
    splat,
    store,
)
from bigfkc.values import Array

MAX_INTEGER_POINTS = (
    2**15
)  # A point's number takes the low bits of its squared distance, and eight must be left.
_N_NEAREST = 4
_POINTS_AT_ONCE = 4
_COORDINATES_AT_ONCE = 8  # Rows are transposed four words at a time, and a word holds two coordinates.
# A row and a point on the grid are at most 1.5 times this far apart, so squared distances stay below 2³¹.
_MAX_GRID_NORM = 30_000


class Grid:
    """A rounding of coordinates to integers, which reaches twice as far out as the given points."""

    def __init__(self, points: Array) -> None:
        self.n_coordinates = points.shape[1]
        self._limit = np.float32(int(_MAX_GRID_NORM / np.sqrt(self.n_coordinates)))
        self.step = 2 * float(np.abs(points).max()) / float(self._limit) or 1.0

    def round(self, rows: Array) -> tuple[Array, Array]:
        """Return the rows as int16, padded with zeros, and a mask of those that had to be clipped."""
        width = self.n_coordinates + -self.n_coordinates % _COORDINATES_AT_ONCE
        allocate = np.empty if width == self.n_coordinates else np.zeros
        rounded = allocate((len(rows), width), np.int16)
        is_clipped = np.empty(len(rows), bool)
        _round_rows(np.ascontiguousarray(rows), np.float32(1 / self.step), self._limit, rounded, is_clipped)
        return rounded, is_clipped


class IntegerLists:
    """An index of points in lists, rounded to a grid. Without `list_of`, they form one list."""

    def __init__(self, points: Array, grid: Grid, list_of: Array | None = None, n_lists: int = 1) -> None:
        list_of = np.zeros(len(points), np.intp) if list_of is None else list_of
        self._points = points
        self._grid = grid
        self._numbers = np.argsort(list_of, kind="stable").astype(np.int32)
        self._starts = np.r_[0, np.cumsum(np.bincount(list_of, minlength=n_lists))]
        self._mask = 2 ** (len(points) - 1).bit_length() - 1
        rounded = grid.round(points[self._numbers])[0]
        rounded = np.pad(rounded, ((0, _POINTS_AT_ONCE), (0, 0)))
        # Compiled code carries integers as the bits of floats. The 1 keeps a tagged distance a normal float.
        self._sq_norms = (np.square(rounded, dtype=np.int32).sum(axis=1, dtype=np.int32) + 1).view(np.float32)
        self._table = (-2 * rounded).view(np.float32)

    def __call__(self, rows: Array, k: int) -> tuple[Array, Array]:
        """Return the numbers and squared distances of each row's k nearest points, for k up to four."""
        nearest, d2 = self.search(rows, self._grid.round(rows))
        return np.ascontiguousarray(nearest[:, :k]), np.ascontiguousarray(d2[:, :k])

    def search(
        self, rows: Array, on_grid: tuple[Array, Array], probes: Array | None = None
    ) -> tuple[Array, Array]:
        """Search each row's lists `probes`, skipping any -1. `on_grid` is the result of `Grid.round`."""
        rounded, is_clipped = on_grid
        probes = np.zeros((len(rows), 1), np.int32) if probes is None else probes
        ends = np.zeros(len(self._starts), np.intp)
        visitors = np.zeros(probes.size + WIDTH, np.int32)
        _sort_by_list(probes, ends, visitors)

        words = rounded.view(np.float32)
        d2 = np.full((len(rows), _N_NEAREST), NOT_FOUND)
        index = self._table, self._sq_norms, self._numbers, self._starts, self._mask
        tiles = aligned_tile(words.shape[1]), aligned_tile(_POINTS_AT_ONCE)
        _scan_lists(words, ends, visitors, *index, *tiles, d2)
        nearest = np.empty(d2.shape, np.int32)
        _remove_tags(d2.ravel(), d2.view(np.int32).ravel(), self._mask, self._grid.step**2, nearest.ravel())
        if is_clipped.any():
            nearest[is_clipped], d2[is_clipped] = self._rerank(rows[is_clipped], nearest[is_clipped])
        return nearest, d2

    def _rerank(self, rows: Array, candidates: Array) -> tuple[Array, Array]:
        """Sort the candidates by their true distances, for rows that lie outside the grid."""
        d2 = np.stack([reproducible_sq_norms(rows - self._points[column]) for column in candidates.T], axis=1)
        d2[:, len(self._points) :] = NOT_FOUND
        order = np.argsort(d2, axis=1, kind="stable")
        return np.take_along_axis(candidates, order, 1), np.take_along_axis(d2, order, 1)


@in_place
def _round_rows(rows: Array, factor: float, limit: float, rounded: Array, is_clipped: Array) -> None:
    for i in range(len(rows)):
        any_clipped = np.int32(0)
        for j in range(rows.shape[1]):
            value = rows[i, j] * factor
            clipped = value if value < limit else limit
            clipped = clipped if clipped > -limit else -limit
            rounded[i, j] = np.int32(np.rint(clipped))
            any_clipped = np.int32(any_clipped | (clipped != value))
        is_clipped[i] = any_clipped


@in_place
def _sort_by_list(probes: Array, ends: Array, visitors: Array) -> None:
    """Counting-sort the rows by the lists that they visit. List j's visitors end at `ends[j + 1]`."""
    for row in range(len(probes)):
        for rank in range(probes.shape[1]):
            ends[np.uintp(probes[row, rank] + 1)] += 1
    total = 0
    for list_number in range(len(ends)):
        total, ends[list_number] = total + ends[list_number], total
    for row in range(len(probes)):
        for rank in range(probes.shape[1]):
            slot = np.uintp(probes[row, rank] + 1)
            visitors[np.uintp(ends[slot])] = row
            ends[slot] += 1


@in_place
def _scan_lists(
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
    """Compare each list with the rows that visit it.

    `kept` holds each row's four smallest squared distances so far, tagged with the numbers of their points.
    """
    for list_number in range(len(starts) - 1):
        for first in range(ends[list_number], ends[list_number + 1], WIDTH):
            row_norms = splat(0.0)
            for word in range(0, words.shape[1], 4):
                for offset, column in enumerate(load_four_columns(words, visitors, first, word)):
                    store(tile, word + offset, column)
                    row_norms = add_pair_products(row_norms, column, column)

            best, second, third, fourth = load_four_columns(kept, visitors, first, 0)
            for point in range(starts[list_number], starts[list_number + 1], _POINTS_AT_ONCE):
                p, q, r, s = np.uintp(point), np.uintp(point + 1), np.uintp(point + 2), np.uintp(point + 3)
                a, b = add_integers(row_norms, sq_norms[p]), add_integers(row_norms, sq_norms[q])
                c, d = add_integers(row_norms, sq_norms[r]), add_integers(row_norms, sq_norms[s])
                for word in range(words.shape[1]):
                    x, j = load(tile, word), np.uintp(word)
                    a, b = add_pair_products(a, x, table[p, j]), add_pair_products(b, x, table[q, j])
                    c, d = add_pair_products(c, x, table[r, j]), add_pair_products(d, x, table[s, j])
                for offset, sq_distances in enumerate((a, b, c, d)):
                    store(sums, offset, sq_distances)
                for offset in range(min(_POINTS_AT_ONCE, starts[list_number + 1] - point)):
                    candidate = integers_to_floats(load(sums, offset))
                    candidate = set_tag(candidate, numbers[np.uintp(point + offset)], mask)
                    best, candidate = lanewise_min(best, candidate), lanewise_max(best, candidate)
                    second, candidate = lanewise_min(second, candidate), lanewise_max(second, candidate)
                    third, candidate = lanewise_min(third, candidate), lanewise_max(third, candidate)
                    fourth = lanewise_min(fourth, candidate)

            for rank, column in enumerate((best, second, third, fourth)):
                store(sums, rank, column)
            for lane in range(min(WIDTH, ends[list_number + 1] - first)):
                row = np.uintp(visitors[np.uintp(first + lane)])
                for rank in range(_N_NEAREST):
                    kept[row, rank] = sums[rank, lane]


@in_place
def _remove_tags(d2: Array, bits: Array, mask: int, sq_step: float, nearest: Array) -> None:
    """Move the tags to `nearest`, and rescale `d2` from grid steps. `bits` is `d2` viewed as integers."""
    for i in range(len(bits)):
        nearest[i] = bits[i] & np.int32(mask)
    for i in range(len(bits)):
        bits[i] -= nearest[i]
    for i in range(len(d2)):
        is_found = d2[i] < NOT_FOUND / np.float32(2)
        nearest[i] = nearest[i] if is_found else 0
        d2[i] = d2[i] * np.float32(sq_step) if is_found else NOT_FOUND
