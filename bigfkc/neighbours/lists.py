"""Brute-force search within lists of points, laid out so that a few rows are compared with WIDTH at once."""

import numpy as np

from bigfkc.numerics.lanes import (
    FLOATS_PER_CACHE_LINE,
    WIDTH,
    aligned_tile,
    fma,
    in_place,
    keep_if_above,
    lanewise_max,
    lanewise_min,
    load,
    prefetch,
    reduce_min,
    set_consecutive_tags,
    splat,
    store,
)
from bigfkc.values import Array

NOT_FOUND = np.float32(1e37)  # the squared distance of a rank that the searched lists could not fill
_ABSENT = 1e38  # the squared distance of padding
_TINY = 1e-30  # Squared distances are raised to this, since only positive values can carry a tag.
_ROWS_AT_ONCE = 6  # The sums for six rows fill the registers of AVX2.
_GROUPS_AT_ONCE = 16  # The sums for this many groups of WIDTH points are gathered before they are ranked.
_ROWS_PER_PART = 4096  # The candidates of this many rows stay in cache.
_ROWS_PER_SELECTION = 16  # Rows are ranked together so that their chains of minima overlap in the CPU.
_VALUES_PER_PIECE = 2**18  # This many coordinates of the points are laid out at a time.
_MAX_SQ_NORM_PER_GAP = 1e3  # Above this, float32 dot products cannot tell a point from its neighbour.


class Lists:
    """An index that compares a row with every point in the lists that it searches, which are its *probes*.

    Each lane keeps the few nearest points that passed through it, and a row's neighbours come from those.
    So the first ranks are exact, and a later one is lost only if that many nearer points shared its lane.
    A point's place in its list is tagged onto the low bits of its squared distance, which keeps about ten
    bits or more.

    `list_of` gives each point's list; without it there is one list. With `by_products`, distances come from
    dot products about the lists' `centres`, which takes half the arithmetic of differences but is rougher.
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
        capacities = -(-counts // WIDTH) * WIDTH
        starts = np.r_[0, np.cumsum(capacities)]
        order = np.argsort(list_of, kind="stable")
        sorted_lists = list_of[order]
        # Each list begins in a different lane, or the first lanes would take all of the short lists.
        ranks = np.arange(len(order)) - (np.cumsum(counts) - counts)[sorted_lists]
        places = (ranks + 5 * sorted_lists.astype(int)) % capacities[sorted_lists]
        slots = starts[sorted_lists] + places

        self._by_products = by_products
        self._starts = starts // WIDTH  # each list's first group of WIDTH slots
        self._place_bits = int(capacities.max() - 1).bit_length()
        self._numbers = np.zeros(capacities.sum(), np.int32)  # the point in each slot
        self._numbers[slots] = order
        n_groups, n_features = capacities.sum() // WIDTH, points.shape[1]
        self._offsets = aligned_tile(n_groups)  # the value from which each slot's sum starts
        self._offsets[:] = _ABSENT
        self._table = aligned_tile(n_groups * n_features)
        groups = self._table.reshape(n_groups, n_features, WIDTH)
        step = 1 + _VALUES_PER_PIECE // n_features
        for first in range(0, len(order), step):
            piece = slice(first, first + step)
            values, offsets = points[order[piece]], 0.0
            if by_products:
                # |x - p|² = |x - c|² + q·(q + 2c) - 2 x·q with q = p - c, so no large squares cancel.
                c = centres[sorted_lists[piece]]
                q = values - c
                values, offsets = -2 * q, np.einsum("ij,ij->i", q, q + 2.0 * c.astype(float))
            group, lane = np.divmod(slots[piece], WIDTH)
            groups[group, :, lane] = values
            self._offsets[group, lane] = offsets

    def __call__(
        self, rows: Array, k: int, probes: Array | None = None, to_centres: Array | None = None
    ) -> tuple[Array, Array]:
        """Return the numbers and squared distances of each row's k nearest points, nearest first.

        `probes` (n_rows, n_probes) gives the lists that each row searches, where -1 is skipped.
        `to_centres` gives the squared distances to those lists' centres.
        """
        rows = np.ascontiguousarray(rows)
        if probes is None or to_centres is None:
            probes = np.zeros((len(rows), 1), np.int32)
            to_centres = (
                reproducible_sq_norms(rows).reshape(-1, 1) if self._by_products else probes.view(np.float32)
            )
        nearest, d2 = np.empty((len(rows), k), np.int32), np.empty((len(rows), k), np.float32)
        depth = 1 if k == 1 else 2 + k // (WIDTH // 4)  # the candidates that each lane keeps for a row
        kept = aligned_tile(min(len(rows), _ROWS_PER_PART) * depth)
        sums = aligned_tile(_ROWS_AT_ONCE * _GROUPS_AT_ONCE)
        # A tag holds the rank of the probe, and below it the point's place in that list.
        mask = 2 ** (self._place_bits + (probes.shape[1] - 1).bit_length()) - 1
        index = self._table, self._offsets, self._starts, self._by_products, self._place_bits, mask
        for first in range(0, len(rows), _ROWS_PER_PART):
            part = slice(first, first + _ROWS_PER_PART)
            kept.fill(_ABSENT)
            ends = np.zeros(len(self._starts), np.intp)
            visits = np.zeros((probes[part].size + 2 * _ROWS_AT_ONCE, 2), np.uint32)
            _sort_visits_by_list(probes[part], ends, visits)
            values = rows[part].reshape(-1, 1)
            _scan_lists(rows[part], values, ends, visits, to_centres[part], *index, depth, kept, sums)
            out = nearest[part], d2[part], d2[part].view(np.int32)
            _select_nearest(
                kept, depth, probes[part], self._starts, self._numbers, self._place_bits, mask, *out
            )
        return nearest, d2


def index_few_points(points: Array) -> Lists:
    """Index a few points, by dot products about the origin if in float32 those still tell them apart."""
    by_differences = Lists(points)
    sq_gaps = by_differences(points, min(2, len(points)))[1][:, -1].astype(np.float64)
    if (reproducible_sq_norms(points) < _MAX_SQ_NORM_PER_GAP * sq_gaps).all():
        return Lists(points, by_products=True)
    return by_differences


def reproducible_sq_norms(rows: Array) -> Array:
    """Return float32 rows' squared norms, summed in an order that does not depend on a row's address."""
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
def _sort_visits_by_list(probes: Array, ends: Array, visits: Array) -> None:
    """Fill `visits` with the pairs (row, rank of its probe), sorted by list so that every product is dense.

    Afterwards, the visits to list j end at `ends[j]`.
    """
    for row in range(len(probes)):
        for probe in range(probes.shape[1]):
            ends[np.uintp(probes[row, probe] + 1)] += probes[row, probe] >= 0
    for list_number in range(1, len(ends)):
        ends[list_number] += ends[list_number - 1]
    for row in range(len(probes)):
        for probe in range(probes.shape[1]):
            if probes[row, probe] >= 0:
                slot = np.uintp(ends[np.uintp(probes[row, probe])])
                visits[slot, 0], visits[slot, 1] = row, probe
                ends[np.uintp(probes[row, probe])] += 1


@in_place
def _scan_lists(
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
    """Compare each list with the rows that visit it, and merge the tagged squared distances into `kept`.

    `kept` has `depth` levels for each row, which rise in every lane. `values` is `rows` as one column.
    """
    n_features = rows.shape[1]
    for list_number in range(len(starts) - 1):
        for first in range(ends[list_number - 1] if list_number else 0, ends[list_number], _ROWS_AT_ONCE):
            t, u, v = visits[first, 0], visits[first + 1, 0], visits[first + 2, 0]
            x, y, z = visits[first + 3, 0], visits[first + 4, 0], visits[first + 5, 0]
            # Prefetch the next six rows and their candidates.
            for visit in range(first + _ROWS_AT_ONCE, first + 2 * _ROWS_AT_ONCE):
                next_row = np.intp(visits[np.uintp(visit), 0])
                for column in range(0, n_features, FLOATS_PER_CACHE_LINE):
                    prefetch(values, next_row * n_features + column)
                for line in range(next_row * depth, next_row * depth + depth):
                    prefetch(kept, line)
            for first_group in range(starts[list_number], starts[list_number + 1], _GROUPS_AT_ONCE):
                n_groups = min(_GROUPS_AT_ONCE, starts[list_number + 1] - first_group)
                # The sums a to f belong to the rows t, u, v, x, y and z.
                for step in range(n_groups):
                    a = b = c = d = e = f = load(offsets, first_group + step)
                    base = (first_group + step) * n_features
                    if by_products:
                        for column in range(n_features):
                            p, j = load(table, base + column), np.uintp(column)
                            a, b, c = fma(p, rows[t, j], a), fma(p, rows[u, j], b), fma(p, rows[v, j], c)
                            d, e, f = fma(p, rows[x, j], d), fma(p, rows[y, j], e), fma(p, rows[z, j], f)
                    else:
                        for column in range(n_features):
                            p, j = load(table, base + column), np.uintp(column)
                            q, r, s = p - rows[t, j], p - rows[u, j], p - rows[v, j]
                            a, b, c = fma(q, q, a), fma(r, r, b), fma(s, s, c)
                            q, r, s = p - rows[x, j], p - rows[y, j], p - rows[z, j]
                            d, e, f = fma(q, q, d), fma(r, r, e), fma(s, s, f)
                    store(sums, step, a)
                    store(sums, step + _GROUPS_AT_ONCE, b)
                    store(sums, step + 2 * _GROUPS_AT_ONCE, c)
                    store(sums, step + 3 * _GROUPS_AT_ONCE, d)
                    store(sums, step + 4 * _GROUPS_AT_ONCE, e)
                    store(sums, step + 5 * _GROUPS_AT_ONCE, f)
                # Each level keeps the smallest value in each lane, and passes the others on to the next.
                for visit in range(first, min(first + _ROWS_AT_ONCE, ends[list_number])):
                    row, rank = visits[np.uintp(visit), 0], visits[np.uintp(visit), 1]
                    shift = to_centres[row, rank] * np.float32(by_products)
                    first_sum = (visit - first) * _GROUPS_AT_ONCE
                    tag = (np.intp(rank) << place_bits) + (first_group - starts[list_number]) * WIDTH
                    level = np.intp(row) * depth
                    best = load(kept, level)
                    for step in range(n_groups):
                        d2 = lanewise_max(load(sums, first_sum + step) + shift, _TINY)
                        candidate = set_consecutive_tags(d2, tag + step * WIDTH, mask)
                        store(sums, first_sum + step, lanewise_max(best, candidate))
                        best = lanewise_min(best, candidate)
                    store(kept, level, best)
                    for deeper in range(level + 1, level + depth):
                        best = load(kept, deeper)
                        for step in range(first_sum, first_sum + n_groups):
                            candidate = load(sums, step)
                            store(sums, step, lanewise_max(best, candidate))
                            best = lanewise_min(best, candidate)
                        store(kept, deeper, best)


@in_place
def _select_nearest(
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
    """Fill `nearest` and `d2` from the candidates in `kept`. `bits` is `d2` viewed as integers.

    The tags make a row's candidates distinct, so each rank is the smallest one above the rank before.
    """
    for first in range(0, len(d2), _ROWS_PER_SELECTION):
        last = min(first + _ROWS_PER_SELECTION, len(d2))
        for rank in range(d2.shape[1]):
            for row in range(first, last):
                previous = d2[np.uintp(row), np.uintp(rank - 1)] if rank else np.float32(0)
                remaining = splat(_ABSENT)
                for level in range(row * depth + min(rank, depth - 1), row * depth - 1, -1):
                    remaining = keep_if_above(load(kept, level), previous, remaining)
                d2[np.uintp(row), np.uintp(rank)] = reduce_min(remaining)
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
