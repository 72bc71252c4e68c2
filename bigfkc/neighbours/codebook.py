"""Many centres, among which a row finds its nearest at a cost that grows as the root of their number."""

import math
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import numpy as np

from bigfkc.neighbours import Search
from bigfkc.neighbours.inverted_file import InvertedFile
from bigfkc.neighbours.k_means import nearest_of
from bigfkc.neighbours.lists import NOT_FOUND, Lists
from bigfkc.numerics.distances import sq_norms
from bigfkc.numerics.lanes import WIDTH, compiled, fma, load, splat, total
from bigfkc.stages import Stages
from bigfkc.values import Array, Value

PROBES = 8  # lists that a row searches
CANDIDATES = 8  # centres that a row is compared with exactly
TABLE_COPIES = 4  # of the centres, at the peak of making the tables for their search
_ONE_LIST = 1000  # centres, up to which a row meets them all
_FEWEST_WIDE, _MOST_WIDENING = 64, 2
_NARROW, _WELL_SPACED = 16, 1e-2


@dataclass(frozen=True, eq=False)
class Codebook(Value, name="codebook"):
    """A row belongs to the centre of least cost, which is their squared distance plus the centre's offset.

    Centres and rows are float32, C-ordered and framed (see `Centring`).
    """

    centres: Array  # (n_centres, n_features)
    offsets: Array  # (n_centres,) float64, never negative; all zero unless the clusters are balanced
    lists: InvertedFile
    by_products: bool  # which halves the search's arithmetic, but cannot tell very close centres apart
    wide: Array = field(default_factory=lambda: np.empty(0, np.int32))  # centres that every row meets

    @classmethod
    def of(cls, centres: Array, rng: np.random.Generator, stages: Stages) -> Self:
        k, width = centres.shape
        if k <= _ONE_LIST:
            lists = InvertedFile(centres.mean(axis=0, keepdims=True), np.zeros(k, np.uint16), 1)
            return cls(centres, np.zeros(k), lists, False)
        lists, few = InvertedFile.of(centres, PROBES, rng, stages, quick=True), np.arange(0, k, k // 500)
        codebook = cls(centres, np.zeros(k), lists, False)
        gaps = sq_norms(centres[few] - centres[codebook.beside(few)])
        spaced = gaps > _WELL_SPACED * sq_norms(centres[few] - lists.centres[lists.list_of[few]])
        return replace(codebook, by_products=bool(width > _NARROW and (spaced | (gaps == 0)).mean() > 0.99))

    def __len__(self) -> int:
        return len(self.centres)

    def moved(self, centres: Array, stages: Stages) -> Self:
        """Each centre joins the list that a row in its place would search first."""
        list_of = nearest_of(Lists(self.lists.centres), centres, stages).astype(np.uint16)
        return replace(self, centres=centres, lists=replace(self.lists, list_of=list_of))

    def with_offsets(self, offsets: Array) -> Self:
        """A centre of low offset wins rows from afar, so the lowest become wide.

        They stay so, since a centre that went in and out would gain and lose rows at a stroke.
        """
        count = max(_FEWEST_WIDE, math.isqrt(len(self)))
        lowest = np.argsort(offsets, kind="stable")[:count].astype(np.int32)
        wide = np.r_[self.wide, lowest[~np.isin(lowest, self.wide)]][: _MOST_WIDENING * count]
        return replace(self, offsets=offsets - offsets.min(), wide=wide)

    def beside(self, numbers: Array) -> Array:
        """For these centres, the nearest other one in the same list; itself if it is alone there."""
        found, list_of = numbers.copy(), self.lists.list_of
        for home in np.unique(homes := list_of[numbers]):
            if len(members := np.flatnonzero(list_of == home)) > 1:
                own = numbers[homes == home]
                first, second = members[Lists(self.centres[members])(self.centres[own], 2)[0]].T
                found[homes == home] = np.where(first == own, second, first)
        return found

    def probing(self, n_probes: int) -> Self:
        return replace(self, lists=replace(self.lists, n_probes=min(n_probes, len(self.lists.centres))))

    def nearest(self, rows: Array, count: int = CANDIDATES) -> tuple[Array, Array]:
        """The numbers (int32) and squared distances of each row's `count` cheapest centres, in order."""
        (others, search), wide, count = self._index, self.wide, min(count, len(self))
        found = np.full((len(rows), count), -1, np.int32)
        if search:
            lifted = np.pad(rows, ((0, 0), (0, 1))) if len(wide) else rows
            near, rough = search(lifted, min(count, len(others)))
            found[:, : near.shape[1]] = np.where(rough < NOT_FOUND, others[near], -1)
        d2 = _ranked(rows, self.centres, self.offsets, wide, found)
        if len(short := np.flatnonzero(found[:, -1] < 0)):  # their lists hold too few, so any others will do
            more, first = found[short], np.arange(count, dtype=np.int32)
            for own in more:
                own[own < 0] = np.setdiff1d(first, own)[: (own < 0).sum()]
            d2[short], found[short] = _ranked(rows[short], self.centres, self.offsets, wide[:0], more), more
        return found, d2

    @cached_property
    def _index(self) -> tuple[Array, Search | None]:
        """The centres that are not wide, and the search among them.

        An offset is the square of one more coordinate, in which every row has 0.
        """
        others = np.setdiff1d(np.arange(len(self), dtype=np.int32), self.wide)
        if not len(self.wide):
            return others, self.lists.over(self.centres, quick=self.by_products)
        if not len(others):
            return others, None
        offsets = self.offsets[others]
        lifted = np.c_[self.centres[others], np.sqrt(offsets - offsets.min(), dtype=np.float32)]
        coarse = np.pad(self.lists.centres, ((0, 0), (0, 1)))
        lists = replace(self.lists, centres=coarse, list_of=self.lists.list_of[others])
        return others, lists.over(lifted, quick=self.by_products)


@compiled
def _ranked(rows: Array, centres: Array, offsets: Array, wide: Array, found: Array) -> Array:
    """Leaves in `found` the cheapest of its own and the `wide` centres, in order, and then any -1.

    Returns their squared distances, which come from differences.
    """
    d2, whole, count = np.empty(found.shape, np.float32), rows.shape[1] // WIDTH, found.shape[1]
    for i in range(len(rows)):
        n_ranked = 0
        for place in range(count + len(wide)):
            if (number := found[i, place] if place < count else wide[place - count]) < 0:
                continue
            row, centre, squares = rows[i], centres[number], splat(0.0)
            for part in range(whole):
                difference = load(row, part) - load(centre, part)
                squares = fma(difference, difference, squares)
            own, at = total(squares), n_ranked
            for j in range(whole * WIDTH, len(row)):
                own += (row[j] - centre[j]) * (row[j] - centre[j])
            while at and own + offsets[number] < d2[i, at - 1] + offsets[found[i, at - 1]]:
                if at < count:
                    found[i, at], d2[i, at] = found[i, at - 1], d2[i, at - 1]
                at -= 1
            if at < count:
                found[i, at], d2[i, at] = number, own
            n_ranked = min(n_ranked + 1, count)
    return d2
