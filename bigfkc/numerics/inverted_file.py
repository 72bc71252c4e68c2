"""Approximate nearest neighbours: the points are kept in lists, and a row searches the few nearest lists.

Rows are grouped by the list that they search, so that every product is dense. Which lists a row searches,
and in what order, depends on that row alone.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np

from bigfkc.numerics.lanes import (
    WIDTH,
    any_below,
    compiled,
    fma,
    greater,
    lesser,
    load,
    new_tile,
    splat,
    store,
    tagged,
)
from bigfkc.stages import Stages
from bigfkc.values import Array, Value

_GROUP = 4  # points compared at once
_ABSENT = 1e19  # the first coordinate of padding: farther than any centred row, with a finite square
NOT_FOUND = np.float32(1e37)  # the squared distance of a rank that the searched lists could not fill
_TINY = 1e-36
_LEAST_PER_LIST = 96
_PART = 8192  # rows for one thread at a time

Search = Callable[[Array, int], tuple[Array, Array]]  # from rows and k to numbers and squared distances


class Lists:
    """Float32 points in lists. A point's place in its list travels in the low bits of its squared distance,
    which therefore has a relative error of about the longest list's length / 2^22."""

    def __init__(self, points: Array, list_of: Array | None = None, n_lists: int = 1) -> None:
        list_of = np.zeros(len(points), np.uint16) if list_of is None else list_of
        counts = np.bincount(list_of, minlength=n_lists)
        room = -(-counts // _GROUP) * _GROUP
        order = np.argsort(list_of, kind="stable")
        slots = np.arange(len(order)) + (np.cumsum(room - counts) - (room - counts))[list_of[order]]
        self._starts, self._mask = np.r_[0, np.cumsum(room)], 2 ** int(room.max() - 1).bit_length() - 1
        self._numbers = np.zeros(room.sum(), np.int32)
        self._numbers[slots] = order
        self._table = points[self._numbers]
        self._table[np.bincount(slots, minlength=room.sum()) == 0, 0] = _ABSENT

    def nearest(self, rows: Array, k: int, probes: Array | None = None) -> tuple[Array, Array]:
        """The numbers and squared distances of the k nearest in each row's `probes`, nearest first."""
        nearest, d2 = np.zeros((len(rows), k), np.int32), np.full((len(rows), k), NOT_FOUND)
        # The nearest list goes first: what it finds lets the others skip most of their sorting.
        for lists in [None] if probes is None else [probes[:, :1], probes[:, 1:]]:
            if lists is None:
                visitors, bounds = np.arange(len(rows)), np.array([0, len(rows)])
            else:
                wanted = lists.astype(np.uint16).ravel()
                visitors = np.argsort(wanted, kind="stable") // max(lists.shape[1], 1)
                bounds = np.r_[0, np.cumsum(np.bincount(wanted, minlength=len(self._starts) - 1))]
            best, tile = new_tile(k), new_tile(rows.shape[1])
            tables = self._table, self._starts, self._numbers, self._mask
            _scan(rows, visitors, bounds, *tables, tile, best, best.view(np.int32), nearest, d2)
        return nearest, d2


@dataclass(frozen=True, eq=False)
class InvertedFile(Value, name="inverted-file"):
    """How some points, which it does not hold, are divided into lists."""

    centres: Array  # (n_lists, n_coordinates) float32
    list_of: Array  # (n_points,) uint16
    n_probes: int  # the lists that a row searches

    @classmethod
    def of(cls, points: Array, n_probes: int, rng: np.random.Generator, stages: Stages) -> Self:
        n_lists = max(1, min(len(points) // _LEAST_PER_LIST, round(1.4 * len(points) ** 0.5)))
        few = points[rng.permutation(len(points))[: 30 * n_lists]]
        centres = k_means(few, np.ones(len(few)), few[:n_lists], 3, stages)[0]
        used, list_of = np.unique(nearest_of(centres, points, stages), return_inverse=True)
        return cls(centres[used], list_of.astype(np.uint16), min(n_probes, len(used)))

    def with_more(self, points: Array, group_of: Array) -> Self:
        """Each group of further points gets a list of its own."""
        groups = np.unique(group_of, return_inverse=True)[1]
        centres = np.r_[self.centres, group_means(points, np.ones(len(points)), groups)]
        return type(self)(
            centres, np.r_[self.list_of, len(self.centres) + groups].astype(np.uint16), self.n_probes
        )

    def with_scattered(self, points: Array) -> Self:
        """Each further point joins the nearest list."""
        nearest = Lists(self.centres).nearest(points, 1)[0][:, 0]
        return type(self)(self.centres, np.r_[self.list_of, nearest].astype(np.uint16), self.n_probes)

    def only(self, kept: Array, points: Array) -> Self:
        """For the points that the mask keeps. A list that is left all but empty would waste a probe."""
        counts = np.bincount(self.list_of[kept], minlength=len(self.centres))
        centres = self.centres[counts >= min(2 * _GROUP, counts.max())]
        nearest = Lists(centres).nearest(points[kept], 1)[0][:, 0]
        return type(self)(centres, nearest.astype(np.uint16), min(self.n_probes, len(centres)))

    def over(self, points: Array) -> Search:
        centres, lists = Lists(self.centres), Lists(points, self.list_of, len(self.centres))
        return lambda rows, k: lists.nearest(rows, k, centres.nearest(rows, self.n_probes)[0])

    def among(self, points: Array, k: int, stages: Stages) -> tuple[Array, Array]:
        """Each point's k nearest others. Where the lists hold too few, the last one found is repeated."""
        search, order = self.over(points), np.argsort(self.list_of, kind="stable")
        nearest, d2 = np.empty((len(points), k), np.int32), np.empty((len(points), k), np.float32)

        def fill(part: Array) -> None:
            found, distances = search(points[part], k + 1)
            if (distances[:, -1] >= NOT_FOUND).any():
                ranks = np.minimum(np.arange(k + 1), (distances < NOT_FOUND).sum(axis=1, keepdims=True) - 1)
                found, distances = (np.take_along_axis(a, ranks, 1) for a in (found, distances))
            nearest[part], d2[part] = found[:, 1:], distances[:, 1:]

        stages.map(fill, in_parts(order))
        return nearest, d2


def in_parts(rows: Array) -> list[Array]:
    return np.split(rows, range(_PART, len(rows), _PART))


def nearest_of(centres: Array, points: Array, stages: Stages) -> Array:
    lists = Lists(centres)
    return np.concatenate(stages.map(lambda part: lists.nearest(part, 1)[0][:, 0], in_parts(points)))


def k_means(
    points: Array, weights: Array, centres: Array, rounds: int, stages: Stages
) -> tuple[Array, Array]:
    """The centres after some rounds, less any that lost all their points, and the centre of each point."""
    for _ in range(rounds):
        cell_of = without_gaps(nearest_of(centres, points, stages))
        centres = group_means(points, weights, cell_of)
    return centres, cell_of


def without_gaps(numbers: Array) -> Array:
    return (np.cumsum(np.bincount(numbers) > 0) - 1)[numbers]


def group_means(points: Array, weights: Array, group_of: Array) -> Array:
    """Float32 means of groups that are numbered without gaps."""
    from scipy import sparse

    shares = (weights / np.bincount(group_of, weights)[group_of]).astype(np.float32)
    return sparse.csc_array((shares, group_of, np.arange(len(shares) + 1))) @ points


@compiled
def _scan(
    rows: Array,
    visitors: Array,
    bounds: Array,
    table: Array,
    starts: Array,
    numbers: Array,
    mask: int,
    tile: Array,
    best: Array,
    bits: Array,
    nearest: Array,
    d2: Array,
) -> None:
    width, k = np.uintp(rows.shape[1]), len(best)
    for home in range(len(starts) - 1):
        start = starts[home]
        for first in range(bounds[home], bounds[home + 1], WIDTH):
            count = min(WIDTH, bounds[home + 1] - first)
            for lane in range(WIDTH):
                row = np.uintp(visitors[first + min(lane, count - 1)])
                for column in range(width):
                    tile[column, lane] = rows[row, column]
                best[0, lane] = d2[row, k - 1]
            for rank in range(1, k):
                store(best, rank, load(best, 0))
            for slot in range(0, starts[home + 1] - start, _GROUP):
                # Differences, unlike norms, never cancel.
                a = b = c = d = splat(_TINY)
                w, x = np.uintp(start + slot), np.uintp(start + slot + 1)
                y, z = np.uintp(start + slot + 2), np.uintp(start + slot + 3)
                for column in range(width):
                    own = load(tile, column)
                    p, q = own - table[w, column], own - table[x, column]
                    r, s = own - table[y, column], own - table[z, column]
                    a, b, c, d = fma(p, p, a), fma(q, q, b), fma(r, r, c), fma(s, s, d)
                a, b = tagged(a, slot, mask), tagged(b, slot + 1, mask)
                c, d = tagged(c, slot + 2, mask), tagged(d, slot + 3, mask)
                if any_below(lesser(lesser(a, b), lesser(c, d)), load(best, k - 1)):
                    for rank in range(k):
                        kept = load(best, rank)
                        kept, a = lesser(kept, a), greater(kept, a)
                        kept, b = lesser(kept, b), greater(kept, b)
                        kept, c = lesser(kept, c), greater(kept, c)
                        kept, d = lesser(kept, d), greater(kept, d)
                        store(best, rank, kept)
            for lane in range(count):
                row = np.uintp(visitors[first + lane])
                fresh = d2[row, 0] >= NOT_FOUND
                for rank in range(k):
                    found, at = best[rank, lane], np.uintp(rank if fresh else k - 1)
                    if found >= d2[row, k - 1]:
                        break
                    while at > 0 and found < d2[row, at - np.uintp(1)]:
                        before = at - np.uintp(1)
                        d2[row, at], nearest[row, at] = d2[row, before], nearest[row, before]
                        at = before
                    d2[row, at] = found if found > 2 * _TINY else 0
                    nearest[row, at] = numbers[np.uintp(start + (bits[rank, lane] & mask))]
