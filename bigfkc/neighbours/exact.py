"""Exact nearest-landmark search, which selects the nearest in the same loop that computes distances.

The landmarks are grouped in cells. Rows are sorted by their nearest cell, their *home*, so the rows in one
set of lanes lie together, and a cell is skipped when the triangle inequality rules it out for all of them.
That prunes most of the work at low dimension, and at any dimension when the data falls into separate groups.
"""

import math

import numpy as np

from bigfkc.numerics.distances import sq_differences, sq_distances, sq_norms
from bigfkc.numerics.lanes import (
    WIDTH,
    Lanes,
    aligned_tile,
    any_below,
    compiled,
    copy_into_lanes,
    fma,
    in_place,
    inlined,
    lanewise_max,
    lanewise_min,
    load,
    new_tile,
    pack_lanes,
    set_tag,
    splat,
    sqrt,
    store,
)
from bigfkc.values import Array

_GROUP_SIZE = 4  # the landmarks that are compared with a row at once
_ABSENT = 1e19  # the first coordinate of padding: farther than any framed row, with a finite square
_TINY = 1e-36  # Sums of squares start from this, since only positive values can carry a tag.


class Neighbours:
    """An index of landmarks. Landmarks and rows are float32, C-ordered and framed (see `Centring`).

    A landmark's slot is tagged onto the low bits of its squared distance, which therefore has a relative
    error of about n_landmarks / 2^22; distances closer than that count as ties.
    """

    def __init__(self, landmarks: Array) -> None:
        self.n_landmarks = len(landmarks)
        cell_of, centres = _build_cells(landmarks, math.ceil(1.5 * math.sqrt(len(landmarks))))
        counts = np.bincount(cell_of)
        # Each cell is padded to a whole number of groups.
        capacities = -(-counts // _GROUP_SIZE) * _GROUP_SIZE
        padding = capacities - counts
        order = np.argsort(cell_of, kind="stable")
        slots = np.arange(len(order)) + (np.cumsum(padding) - padding)[cell_of[order]]
        self._bounds = np.r_[0, np.cumsum(capacities)] // _GROUP_SIZE  # each cell's first group
        self._numbers = np.zeros(capacities.sum(), np.int32)  # the landmark in each slot
        self._numbers[slots] = order
        self._groups = _pack_groups(landmarks[order], slots, len(self._numbers))
        n_centre_slots = -(-len(centres) // _GROUP_SIZE) * _GROUP_SIZE
        self._centres = _pack_groups(centres, np.arange(len(centres)), n_centre_slots)
        self._mask = 2 ** int(capacities.sum() - 1).bit_length() - 1

        radii = np.zeros(len(centres))
        d2_to_centre = sq_differences(landmarks, centres)[np.arange(len(cell_of)), cell_of]
        np.maximum.at(radii, cell_of, np.sqrt(d2_to_centre))
        # gaps[i, j] is a lower bound on the distance from centre i to any landmark in cell j.
        # The margins of 1e-12 and 1e-4 cover rounding.
        precise = centres.astype(np.float64)
        norms = sq_norms(precise)
        distances = np.sqrt(np.maximum(sq_distances(precise, precise) - 1e-12 * (norms[:, None] + norms), 0))
        gaps = distances * 0.9999 - radii * 1.0001
        np.fill_diagonal(gaps, -np.inf)  # A row visits its home first.
        self._visit_order = np.argsort(gaps, axis=1)
        self._gaps = np.take_along_axis(gaps, self._visit_order, axis=1).astype(np.float32)
        self._radii = (radii * 1.0001).astype(np.float32)

    def __call__(self, rows: Array, k: int) -> tuple[Array, Array]:
        """Return the numbers (int32) and squared distances of the k <= n_landmarks nearest, in order."""
        homes = _find_homes(rows, self._centres, self._mask)
        tables = self._groups, self._bounds, self._centres, self._radii, self._visit_order, self._gaps
        return _search(rows, homes, k, self._mask, self._numbers, *tables)


def farthest_first(points: Array, d2: Array, nearest: Array, first_number: int, count: int) -> Array:
    """Add up to `count` seeds, each the point farthest from those before it, and return their indices.

    `d2` and `nearest` give each point's squared distance to its nearest seed and that seed's number, and
    are kept up to date. New seeds are numbered from `first_number`.
    """
    seeds = np.empty(count, np.int64)
    scratch = pack_lanes(points), aligned_tile(1)
    n_added = _add_farthest(points, d2, nearest, first_number, int(d2.argmax()), *scratch, seeds)
    return seeds[:n_added]


def _build_cells(landmarks: Array, count: int) -> tuple[Array, Array]:
    """Return each landmark's cell, and each cell's mean.

    The cells are seeded farthest first, so that none spans two distant groups.
    """
    cell_of: Array = np.zeros(len(landmarks), np.int32)
    farthest_first(landmarks, np.full(len(landmarks), np.inf, np.float32), cell_of, 0, count)
    cell_of = np.unique(cell_of, return_inverse=True)[1]
    counts = np.bincount(cell_of)
    by_cell = landmarks[np.argsort(cell_of, kind="stable")]
    sums = np.add.reduceat(by_cell, np.cumsum(counts) - counts, dtype=np.float64)
    return cell_of, (sums / counts[:, None]).astype(np.float32)


def _pack_groups(points: Array, slots: Array, n_slots: int) -> Array:
    """Put the points in their slots of a padded table (n_groups, n_features, _GROUP_SIZE)."""
    table = np.zeros((n_slots, points.shape[1]), np.float32)
    table[:, 0] = _ABSENT
    table[slots] = points
    return np.ascontiguousarray(table.reshape(-1, _GROUP_SIZE, points.shape[1]).swapaxes(1, 2))


@in_place
def _add_farthest(
    points: Array,
    d2: Array,
    nearest: Array,
    first_number: int,
    seed: int,
    tiles: Array,
    distances: Array,
    seeds: Array,
) -> int:
    n, n_features = points.shape
    for step in range(len(seeds)):
        if d2[seed] <= 0:
            return step
        seeds[step] = seed
        point = points[seed]
        largest = np.float32(-1)
        for first in range(0, n, WIDTH):
            total = splat(0.0)
            base = first // WIDTH * n_features
            for k in range(n_features):
                offset = load(tiles, base + k) - point[k]
                total = fma(offset, offset, total)
            store(distances, 0, total)
            for i in range(first, min(first + WIDTH, n)):
                if distances[0, i - first] < d2[i]:
                    d2[i], nearest[i] = distances[0, i - first], first_number + step
                if d2[i] > largest:
                    seed, largest = i, d2[i]
    return len(seeds)


@inlined
def _measure_group(tile: Array, groups: Array, group: int, mask: int) -> tuple[Lanes, Lanes, Lanes, Lanes]:
    """Return one group's squared distances, tagged with slots. Differences, unlike norms, never cancel."""
    a = b = c = d = splat(_TINY)
    at = np.uintp(group)
    for k in range(groups.shape[1]):
        x = load(tile, k)
        p, q, r, s = x - groups[at, k, 0], x - groups[at, k, 1], x - groups[at, k, 2], x - groups[at, k, 3]
        a, b, c, d = fma(p, p, a), fma(q, q, b), fma(r, r, c), fma(s, s, d)
    slot = group * _GROUP_SIZE
    return (
        set_tag(a, slot, mask),
        set_tag(b, slot + 1, mask),
        set_tag(c, slot + 2, mask),
        set_tag(d, slot + 3, mask),
    )


@inlined
def _measure_to_cell(tile: Array, centres: Array, cell: int) -> Lanes:
    """Return the distances, not squared, from the tile's rows to a cell's centre."""
    total = splat(0.0)
    for k in range(centres.shape[1]):
        offset = load(tile, k) - centres[np.uintp(cell // _GROUP_SIZE), k, np.uintp(cell % _GROUP_SIZE)]
        total = fma(offset, offset, total)
    return sqrt(total)


@compiled
def _find_homes(rows: Array, centres: Array, mask: int) -> Array:
    homes = np.empty(len(rows), np.int32)
    tile, best = new_tile(rows.shape[1]), new_tile(1)
    bits = best.view(np.int32)
    for first in range(0, len(rows), WIDTH):
        copy_into_lanes(rows, first, tile)
        smallest = splat(np.inf)
        for group in range(len(centres)):
            a, b, c, d = _measure_group(tile, centres, group, mask)
            smallest = lanewise_min(smallest, lanewise_min(lanewise_min(a, b), lanewise_min(c, d)))
        store(best, 0, smallest)
        for lane in range(min(WIDTH, len(rows) - first)):
            homes[first + lane] = bits[0, lane] & mask
    return homes


@inlined
def _sort_by_home(homes: Array, n_cells: int) -> tuple[Array, Array]:
    """Return the order of the rows by home, and where each cell's rows start in it."""
    starts = np.zeros(n_cells + 1, np.int64)
    for home in homes:
        starts[home + 1] += 1
    for cell in range(n_cells):
        starts[cell + 1] += starts[cell]
    order = np.empty(len(homes), np.uintp)
    cursor = starts.copy()
    for row, home in enumerate(homes):
        order[cursor[home]] = row
        cursor[home] += 1
    return order, starts


@inlined
def _insert_group(tile: Array, groups: Array, group: int, mask: int, best: Array) -> None:
    """Merge one group of landmarks into `best`, which holds each lane's k nearest in order."""
    a, b, c, d = _measure_group(tile, groups, group, mask)
    if not any_below(lanewise_min(lanewise_min(a, b), lanewise_min(c, d)), load(best, len(best) - 1)):
        return
    for rank in range(len(best)):
        kept = load(best, rank)
        kept, a = lanewise_min(kept, a), lanewise_max(kept, a)
        kept, b = lanewise_min(kept, b), lanewise_max(kept, b)
        kept, c = lanewise_min(kept, c), lanewise_max(kept, c)
        kept, d = lanewise_min(kept, d), lanewise_max(kept, d)
        store(best, rank, kept)


@compiled
def _search(
    rows: Array,
    homes: Array,
    k: int,
    mask: int,
    numbers: Array,
    groups: Array,
    bounds: Array,
    centres: Array,
    radii: Array,
    visit_order: Array,
    gaps: Array,
) -> tuple[Array, Array]:
    nearest, d2 = np.empty((len(rows), k), np.int32), np.empty((len(rows), k), np.float32)
    tile, best = new_tile(rows.shape[1]), new_tile(k)
    bits, d2_bits = best.view(np.int32), d2.view(np.int32)
    slack = 1.001 + mask / 2**22  # This covers rounding and the tags, so pruning never changes the answer.
    order, starts = _sort_by_home(homes, len(radii))
    for home in range(len(radii)):
        for first in range(starts[home], starts[home + 1], WIDTH):
            last = min(first + WIDTH, starts[home + 1]) - 1
            for lane in range(WIDTH):
                row = order[min(first + lane, last)]
                for column in range(rows.shape[1]):
                    tile[column, lane] = rows[row, column]
            best[:] = np.inf
            from_home = _measure_to_cell(tile, centres, home)
            for step in range(len(radii)):
                cell = visit_order[home, step]
                reach = sqrt(load(best, k - 1)) * slack
                if step and not any_below(gaps[home, step], fma(from_home, 1.0001, reach)):
                    break  # The gaps only grow, so all later cells are out of reach too.
                if step and not any_below(_measure_to_cell(tile, centres, cell), reach + radii[cell]):
                    continue
                for group in range(bounds[cell], bounds[cell + 1]):
                    _insert_group(tile, groups, group, mask, best)
            for lane in range(last + 1 - first):
                row = order[first + lane]
                for rank in range(k):
                    nearest[row, rank] = numbers[np.uintp(bits[rank, lane] & mask)]
                    d2_bits[row, rank] = bits[rank, lane] & ~mask if best[rank, lane] > 2 * _TINY else 0
    return nearest, d2
