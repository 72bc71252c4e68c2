"""Exact nearest-landmark search, with selection fused into the distances.

The landmarks are grouped in cells. Rows are sorted by their nearest cell, so the rows in one set of lanes
lie together, and a cell is skipped when the triangle inequality rules it out for all of them. That prunes
most of the work at low dimension, and at any dimension when the data falls into separate groups.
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
    fma,
    greater,
    in_lanes,
    in_place,
    inlined,
    into_lanes,
    lesser,
    load,
    new_tile,
    splat,
    sqrt,
    store,
    tagged,
)
from bigfkc.values import Array

_GROUP = 4  # landmarks compared at once
_ABSENT = 1e19  # the first coordinate of padding: farther than any framed row, with a finite square
_TINY = 1e-36


class Neighbours:
    """An index of landmarks. Landmarks and rows are float32, C-ordered and framed (see `Centring`).

    A landmark's number travels in the low bits of its squared distance, which therefore has a relative
    error of about n_landmarks / 2^22; distances closer than that count as ties.
    """

    def __init__(self, landmarks: Array) -> None:
        self.n_landmarks = len(landmarks)
        cell_of, centres = _cells(landmarks, math.ceil(1.5 * math.sqrt(len(landmarks))))
        counts = np.bincount(cell_of)
        room = -(-counts // _GROUP) * _GROUP
        self._bounds = np.r_[0, np.cumsum(room)] // _GROUP
        order = np.argsort(cell_of, kind="stable")
        slots = np.arange(len(order)) + (np.cumsum(room - counts) - (room - counts))[cell_of[order]]
        self._numbers = np.zeros(room.sum(), np.int32)
        self._numbers[slots] = order
        self._groups = _grouped(landmarks[order], slots, len(self._numbers))
        self._centres = _grouped(centres, np.arange(len(centres)), -(-len(centres) // _GROUP) * _GROUP)
        self._mask = 2 ** int(room.sum() - 1).bit_length() - 1

        exact = centres.astype(np.float64)
        radii = np.zeros(len(centres))
        from_centre = sq_differences(landmarks, centres)[np.arange(len(cell_of)), cell_of]
        np.maximum.at(radii, cell_of, np.sqrt(from_centre))
        norms = sq_norms(exact)
        apart = np.sqrt(np.maximum(sq_distances(exact, exact) - 1e-12 * (norms[:, None] + norms), 0))
        gaps = apart * 0.9999 - radii * 1.0001
        np.fill_diagonal(gaps, -np.inf)
        self._visits = np.argsort(gaps, axis=1)
        self._gaps = np.take_along_axis(gaps, self._visits, axis=1).astype(np.float32)
        self._radii = (radii * 1.0001).astype(np.float32)

    def __call__(self, rows: Array, k: int) -> tuple[Array, Array]:
        """The numbers (int32) and squared distances of the k <= n_landmarks nearest, nearest first."""
        homes = _nearest_cells(rows, self._centres, self._mask)
        tables = self._groups, self._bounds, self._centres, self._radii, self._visits, self._gaps
        return _search(rows, homes, k, self._mask, self._numbers, *tables)


def _cells(landmarks: Array, count: int) -> tuple[Array, Array]:
    """Farthest-first cells, so that none spans two distant groups, each about its mean."""
    cell_of: Array = np.zeros(len(landmarks), np.int32)
    farthest_first(landmarks, np.full(len(landmarks), np.inf, np.float32), cell_of, 0, count)
    cell_of = np.unique(cell_of, return_inverse=True)[1]
    counts = np.bincount(cell_of)
    by_cell = landmarks[np.argsort(cell_of, kind="stable")]
    sums = np.add.reduceat(by_cell, np.cumsum(counts) - counts, dtype=np.float64)
    return cell_of, (sums / counts[:, None]).astype(np.float32)


def _grouped(points: Array, slots: Array, room: int) -> Array:
    table = np.zeros((room, points.shape[1]), np.float32)
    table[:, 0] = _ABSENT
    table[slots] = points
    return np.ascontiguousarray(table.reshape(-1, _GROUP, points.shape[1]).swapaxes(1, 2))


def farthest_first(points: Array, d2: Array, nearest: Array, first_number: int, count: int) -> Array:
    """Add up to `count` seeds, each the point farthest from those before it, and return their indices.

    `d2` and `nearest` give each point's squared distance to its nearest seed and that seed's number, and
    are kept up to date. New seeds are numbered from `first_number`.
    """
    seeds, scratch = np.empty(count, np.int64), (in_lanes(points), aligned_tile(1))
    return seeds[: _add_farthest(points, d2, nearest, first_number, int(d2.argmax()), *scratch, seeds)]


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
        seeds[step], point, largest = seed, points[seed], np.float32(-1)
        for first in range(0, n, WIDTH):
            total, base = splat(0.0), first // WIDTH * n_features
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
def _four_keys(tile: Array, groups: Array, group: int, mask: int) -> tuple[Lanes, Lanes, Lanes, Lanes]:
    """Squared distances to one group, tagged with their slots. Differences, unlike norms, never cancel."""
    a = b = c = d = splat(_TINY)
    at = np.uintp(group)
    for k in range(groups.shape[1]):
        x = load(tile, k)
        p, q, r, s = x - groups[at, k, 0], x - groups[at, k, 1], x - groups[at, k, 2], x - groups[at, k, 3]
        a, b, c, d = fma(p, p, a), fma(q, q, b), fma(r, r, c), fma(s, s, d)
    slot = group * _GROUP
    return (
        tagged(a, slot, mask),
        tagged(b, slot + 1, mask),
        tagged(c, slot + 2, mask),
        tagged(d, slot + 3, mask),
    )


@inlined
def _distance_to_cell(tile: Array, centres: Array, cell: int) -> Lanes:
    total = splat(0.0)
    for k in range(centres.shape[1]):
        offset = load(tile, k) - centres[np.uintp(cell // _GROUP), k, np.uintp(cell % _GROUP)]
        total = fma(offset, offset, total)
    return sqrt(total)


@compiled
def _nearest_cells(rows: Array, centres: Array, mask: int) -> Array:
    homes, tile, best = np.empty(len(rows), np.int32), new_tile(rows.shape[1]), new_tile(1)
    bits = best.view(np.int32)
    for first in range(0, len(rows), WIDTH):
        into_lanes(rows, first, tile)
        least = splat(np.inf)
        for group in range(len(centres)):
            a, b, c, d = _four_keys(tile, centres, group, mask)
            least = lesser(least, lesser(lesser(a, b), lesser(c, d)))
        store(best, 0, least)
        for lane in range(min(WIDTH, len(rows) - first)):
            homes[first + lane] = bits[0, lane] & mask
    return homes


@inlined
def _sorted_by(homes: Array, n_cells: int) -> tuple[Array, Array]:
    starts = np.zeros(n_cells + 1, np.int64)
    for home in homes:
        starts[home + 1] += 1
    for cell in range(n_cells):
        starts[cell + 1] += starts[cell]
    order, cursor = np.empty(len(homes), np.uintp), starts.copy()
    for row, home in enumerate(homes):
        order[cursor[home]] = row
        cursor[home] += 1
    return order, starts


@inlined
def _insert_group(tile: Array, groups: Array, group: int, mask: int, best: Array) -> None:
    a, b, c, d = _four_keys(tile, groups, group, mask)
    if not any_below(lesser(lesser(a, b), lesser(c, d)), load(best, len(best) - 1)):
        return
    for rank in range(len(best)):
        kept = load(best, rank)
        kept, a = lesser(kept, a), greater(kept, a)
        kept, b = lesser(kept, b), greater(kept, b)
        kept, c = lesser(kept, c), greater(kept, c)
        kept, d = lesser(kept, d), greater(kept, d)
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
    visits: Array,
    gaps: Array,
) -> tuple[Array, Array]:
    nearest, d2 = np.empty((len(rows), k), np.int32), np.empty((len(rows), k), np.float32)
    tile, best = new_tile(rows.shape[1]), new_tile(k)
    bits, d2_bits = best.view(np.int32), d2.view(np.int32)
    slack = 1.001 + mask / 2**22  # covers rounding and the tags, so pruning never changes the answer
    order, starts = _sorted_by(homes, len(radii))
    for home in range(len(radii)):
        for first in range(starts[home], starts[home + 1], WIDTH):
            last = min(first + WIDTH, starts[home + 1]) - 1
            for lane in range(WIDTH):
                row = order[min(first + lane, last)]
                for column in range(rows.shape[1]):
                    tile[column, lane] = rows[row, column]
            best[:] = np.inf
            from_home = _distance_to_cell(tile, centres, home)
            for step in range(len(radii)):
                cell, reach = visits[home, step], sqrt(load(best, k - 1)) * slack
                if step and not any_below(gaps[home, step], fma(from_home, 1.0001, reach)):
                    break
                if step and not any_below(_distance_to_cell(tile, centres, cell), reach + radii[cell]):
                    continue
                for group in range(bounds[cell], bounds[cell + 1]):
                    _insert_group(tile, groups, group, mask, best)
            for lane in range(last + 1 - first):
                row = order[first + lane]
                for rank in range(k):
                    nearest[row, rank] = numbers[np.uintp(bits[rank, lane] & mask)]
                    d2_bits[row, rank] = bits[rank, lane] & ~mask if best[rank, lane] > 2 * _TINY else 0
    return nearest, d2
