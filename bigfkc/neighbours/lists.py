"""Points in lists, laid out so that a few rows at a time meet a vector of them."""

import numpy as np

from bigfkc.numerics.lanes import (
    WIDTH,
    above,
    aligned_tile,
    fma,
    greater,
    in_place,
    least,
    lesser,
    load,
    prefetch,
    splat,
    store,
    tagged_onwards,
)
from bigfkc.values import Array

NOT_FOUND = np.float32(1e37)  # the squared distance of a rank that the searched lists could not fill
_ABSENT, _TINY = 1e38, 1e-30
_ROWS = 6  # at once: their sums fill the registers of AVX2
_RUN = 16  # vectors of points, whose sums are gathered before they are sorted in
_PIECE_VALUES = 2**18  # of the points, laid out at a time
_PART_ROWS = 4096  # whose candidates stay in cache


class Lists:
    """Each lane keeps the few nearest points that passed through it, and a row's nearest come from those.
    So the first ranks are exact, and a later one is lost only if that many nearer ones shared its lane.

    A point's place travels in the low bits of its squared distance, which keeps about ten bits or more.
    """

    def __init__(
        self,
        points: Array,
        list_of: Array | None = None,
        centres: Array | None = None,
        *,
        by_products: bool = False,
    ) -> None:
        list_of = np.zeros(len(points), np.uint16) if list_of is None else list_of
        centres = np.zeros((1, points.shape[1]), np.float32) if centres is None else centres
        counts = np.bincount(list_of, minlength=len(centres))
        room = -(-counts // WIDTH) * WIDTH
        order = np.argsort(list_of, kind="stable")
        home, starts = list_of[order], np.r_[0, np.cumsum(room)]
        # Each list begins in a lane of its own, or the first lanes would take all of the short lists.
        ranks = np.arange(len(order)) - (np.cumsum(counts) - counts)[home]
        places = (ranks + 5 * home.astype(int)) % room[home]
        slots = starts[home] + places
        self._starts, self._place_bits = starts // WIDTH, int(room.max() - 1).bit_length()
        self._by_products = by_products
        self._numbers, self._offsets = np.zeros(room.sum(), np.int32), aligned_tile(room.sum() // WIDTH)
        self._numbers[slots], self._offsets[:] = order, _ABSENT
        self._table = aligned_tile(len(self._offsets) * points.shape[1])
        blocks = self._table.reshape(len(self._offsets), points.shape[1], WIDTH)
        for first in range(0, len(order), step := 1 + _PIECE_VALUES // points.shape[1]):
            piece = slice(first, first + step)
            values, offsets = points[order[piece]], 0.0
            if by_products:
                # |x - p|² = |x - c|² + q·(q + 2c) - 2 x·q with q = p - c, so no large squares cancel.
                q = values - (own := centres[home[piece]])
                values, offsets = -2 * q, np.einsum("ij,ij->i", q, q + 2.0 * own.astype(float))
            block, lane = np.divmod(slots[piece], WIDTH)
            blocks[block, :, lane], self._offsets[block, lane] = values, offsets

    def __call__(
        self, rows: Array, k: int, probes: Array | None = None, to_centres: Array | None = None
    ) -> tuple[Array, Array]:
        """The numbers and squared distances of the k nearest in each row's `probes`, nearest first.

        A probe of -1 is passed over.
        """
        rows = np.ascontiguousarray(rows)
        if probes is None or to_centres is None:
            probes = np.zeros((len(rows), 1), np.int32)
            to_centres = sq_lengths(rows).reshape(-1, 1) if self._by_products else probes.view(np.float32)
        nearest, d2 = np.empty((len(rows), k), np.int32), np.empty((len(rows), k), np.float32)
        depth = 1 if k == 1 else 2 + k // (WIDTH // 4)
        kept, sums = aligned_tile(min(len(rows), _PART_ROWS) * depth), aligned_tile(_ROWS * _RUN)
        mask = 2 ** (self._place_bits + (probes.shape[1] - 1).bit_length()) - 1
        lists = self._table, self._offsets, self._starts, self._by_products, self._place_bits, mask
        for first in range(0, len(rows), _PART_ROWS):
            part = slice(first, first + _PART_ROWS)
            kept.fill(_ABSENT)
            ends = np.zeros(len(self._starts), np.intp)
            visits = np.zeros((probes[part].size + 2 * _ROWS, 2), np.uint32)
            _by_list(probes[part], ends, visits)
            _meet(
                rows[part],
                rows[part].reshape(-1, 1),
                ends,
                visits,
                to_centres[part],
                *lists,
                depth,
                kept,
                sums,
            )
            found = nearest[part], d2[part], d2[part].view(np.int32)
            _take(kept, depth, probes[part], self._starts, self._numbers, self._place_bits, mask, *found)
        return nearest, d2


def among_few(points: Array) -> Lists:
    """By products if, about the origin and in float32, those still tell each point from the next."""
    gaps = (exact := Lists(points))(points, min(2, len(points)))[1][:, -1].astype(np.float64)
    return Lists(points, by_products=True) if (sq_lengths(points) < 1e3 * gaps).all() else exact


def sq_lengths(rows: Array) -> Array:
    """Of float32 rows, summed in an order that does not depend on where a row lies in memory."""
    totals = np.empty(len(rows), np.float32)
    _sum_squares(rows, totals)
    return totals


@in_place
def _sum_squares(rows: Array, totals: Array) -> None:
    for row in range(len(rows)):
        total = np.float32(0)
        for column in range(rows.shape[1]):
            total += rows[row, column] * rows[row, column]
        totals[row] = total


@in_place
def _by_list(probes: Array, ends: Array, visits: Array) -> None:
    """Sort the pairs of a row and its probe by their lists, so that every product is dense."""
    for row in range(len(probes)):
        for probe in range(probes.shape[1]):
            ends[np.uintp(probes[row, probe] + 1)] += probes[row, probe] >= 0
    for home in range(1, len(ends)):
        ends[home] += ends[home - 1]
    for row in range(len(probes)):
        for probe in range(probes.shape[1]):
            if probes[row, probe] >= 0:
                at = np.uintp(ends[np.uintp(probes[row, probe])])
                visits[at, 0], visits[at, 1] = row, probe
                ends[np.uintp(probes[row, probe])] += 1


@in_place
def _meet(
    rows: Array,
    values: Array,
    ends: Array,
    visits: Array,
    to_centres: Array,
    table: Array,
    offsets: Array,
    starts: Array,
    by_products: bool,
    place_bits: int,
    mask: int,
    depth: int,
    kept: Array,
    sums: Array,
) -> None:
    """`values` is `rows` as one column."""
    width = rows.shape[1]
    for home in range(len(starts) - 1):
        for first in range(ends[home - 1] if home else 0, ends[home], _ROWS):
            t, u, v = visits[first, 0], visits[first + 1, 0], visits[first + 2, 0]
            x, y, z = visits[first + 3, 0], visits[first + 4, 0], visits[first + 5, 0]
            for visit in range(first + _ROWS, first + 2 * _ROWS):
                coming = np.intp(visits[np.uintp(visit), 0])
                for column in range(0, width, 16):
                    prefetch(values, coming * width + column)
                for line in range(coming * depth, coming * depth + depth):
                    prefetch(kept, line)
            for run in range(starts[home], starts[home + 1], _RUN):
                n_blocks = min(_RUN, starts[home + 1] - run)
                for step in range(n_blocks):
                    a = b = c = d = e = f = load(offsets, run + step)
                    base = (run + step) * width
                    if by_products:
                        for column in range(width):
                            p, j = load(table, base + column), np.uintp(column)
                            a, b, c = fma(p, rows[t, j], a), fma(p, rows[u, j], b), fma(p, rows[v, j], c)
                            d, e, f = fma(p, rows[x, j], d), fma(p, rows[y, j], e), fma(p, rows[z, j], f)
                    else:
                        for column in range(width):
                            p, j = load(table, base + column), np.uintp(column)
                            q, r, s = p - rows[t, j], p - rows[u, j], p - rows[v, j]
                            a, b, c = fma(q, q, a), fma(r, r, b), fma(s, s, c)
                            q, r, s = p - rows[x, j], p - rows[y, j], p - rows[z, j]
                            d, e, f = fma(q, q, d), fma(r, r, e), fma(s, s, f)
                    store(sums, step, a)
                    store(sums, step + _RUN, b)
                    store(sums, step + 2 * _RUN, c)
                    store(sums, step + 3 * _RUN, d)
                    store(sums, step + 4 * _RUN, e)
                    store(sums, step + 5 * _RUN, f)
                for visit in range(first, min(first + _ROWS, ends[home])):
                    own, rank = visits[np.uintp(visit), 0], visits[np.uintp(visit), 1]
                    shift, at = to_centres[own, rank] * np.float32(by_products), (visit - first) * _RUN
                    tag = (np.intp(rank) << place_bits) + (run - starts[home]) * WIDTH
                    level = np.intp(own) * depth
                    best = load(kept, level)
                    for step in range(n_blocks):
                        found = tagged_onwards(
                            greater(load(sums, at + step) + shift, _TINY), tag + step * WIDTH, mask
                        )
                        store(sums, at + step, greater(best, found))
                        best = lesser(best, found)
                    store(kept, level, best)
                    for deeper in range(level + 1, level + depth):
                        best = load(kept, deeper)
                        for step in range(at, at + n_blocks):
                            found = load(sums, step)
                            store(sums, step, greater(best, found))
                            best = lesser(best, found)
                        store(kept, deeper, best)


@in_place
def _take(
    kept: Array,
    depth: int,
    probes: Array,
    starts: Array,
    numbers: Array,
    place_bits: int,
    mask: int,
    nearest: Array,
    d2: Array,
    bits: Array,
) -> None:
    """The tags make a row's candidates distinct, so each rank is the least of those above the one before."""
    for first in range(0, len(d2), 16):  # several rows' chains of minima overlap
        last = min(first + 16, len(d2))
        for rank in range(d2.shape[1]):
            for row in range(first, last):
                floor = d2[np.uintp(row), np.uintp(rank - 1)] if rank else np.float32(0)
                left = splat(_ABSENT)
                for level in range(row * depth + min(rank, depth - 1), row * depth - 1, -1):
                    left = above(load(kept, level), floor, left)
                d2[np.uintp(row), np.uintp(rank)] = least(left)
        for row in range(first, last):
            for rank in range(d2.shape[1]):
                i, j = np.uintp(row), np.uintp(rank)
                tag = bits[i, j] & mask
                bits[i, j] -= tag
                if d2[i, j] < NOT_FOUND:
                    start = starts[np.uintp(probes[i, np.uintp(tag >> place_bits)])] * WIDTH
                    nearest[i, j] = numbers[np.uintp(start + (tag & ((1 << place_bits) - 1)))]
                    d2[i, j] = d2[i, j] if d2[i, j] > 2 * _TINY else 0
                else:
                    nearest[i, j], d2[i, j] = 0, NOT_FOUND
