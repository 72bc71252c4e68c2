"""Many centres, among which a row finds its nearest at a cost that grows as the root of their number.

MERGED neighbours.balancing: Offsets to the clusters' costs that give each cluster a set weight of rows.
"""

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


NO_DISTANCE = 1e-12  # squared and framed; it bounds a row's pull on a median
_TOLERANCE = 0.02  # of the mean target
_FIRST_STEP, _LONGER, _SHORTER, _SWEEPS = 0.02, 1.2, 0.5, 300
_BOLDER, _LURE, _STARVED, _BESIDE = 4.0, 0.5, 0.25, 0.2


@dataclass(frozen=True, eq=False)
class Choices:
    """The clusters that each of some rows may join."""

    listed: Array  # (n_rows, n_listed) int32
    d2: Array  # (n_rows, n_listed) float32; infinite in an unused place

    def beside(self, earlier: Self | None, offsets: Array) -> Self:
        """With as many again of the same rows' earlier choices: the cheapest that these lack.

        A search lists only what is cheap now. Without the earlier choices, offsets would swing to and fro.
        """
        if earlier is None:
            return self
        return type(self)(*_joined(self.listed, self.d2, earlier.listed, earlier.d2, offsets))

    def cheapest(self, offsets: Array) -> Array:
        return _cheapest(self.listed, self.d2, offsets)


def rebalanced(
    codebook: Codebook, found: Choices, earlier: Choices | None, weights: Array, targets: Array, turn: int
) -> tuple[Codebook, Choices]:
    """With offsets under which these rows meet the targets, as far as the returned choices tell.

    `found` are in order of cost under the codebook. Far below its present offset a cluster would win
    rows that do not list it, so an offset may fall only so far, and farther with each `turn`.
    """
    k, offsets, first, last = len(codebook), codebook.offsets, found.listed[:, 0], found.listed[:, -1]
    ranges = (found.d2[:, -1] + offsets[last]) - (found.d2[:, 0] + offsets[first])
    counts, choices = np.bincount(first, minlength=k), found.beside(earlier, offsets)
    reach = np.where(counts > 0, np.bincount(first, ranges, k) / np.maximum(counts, 1), np.median(ranges))
    floors = offsets - reach * (_BOLDER**turn if found.listed.shape[1] < k else 1e9)
    allowed = max(_TOLERANCE * targets.mean(), 1.001 * float(np.median(weights)))
    steps = _FIRST_STEP * reach
    offsets = _searched(choices.listed, choices.d2, weights, offsets.copy(), floors, steps, targets, allowed)
    # A cluster that has won all the rows that list it, and still lacks some, must get on more lists.
    columns = zip(choices.listed.T, choices.d2.T, strict=True)
    offered = sum(np.bincount(listed, weights * np.isfinite(d2), k) for listed, d2 in columns)
    offsets -= _LURE * reach * (offered < targets - allowed)
    return _reseated(codebook.with_offsets(offsets), choices, weights, targets)


def _reseated(
    codebook: Codebook, choices: Choices, weights: Array, targets: Array
) -> tuple[Codebook, Choices]:
    """A cluster that hardly any row can be brought to moves beside one of the fullest."""
    labels = choices.cheapest(codebook.offsets)
    sizes = np.bincount(labels, weights, len(codebook)) - targets + targets.mean()
    if not len(starved := np.flatnonzero(sizes < _STARVED * np.median(sizes))):
        return codebook, choices
    a_row = np.zeros(len(codebook), np.intp)
    a_row[labels] = np.arange(len(labels))
    fullest = np.argsort(-sizes, kind="stable")[: len(starved)]
    first, second = choices.listed[a_row[fullest], :2].T
    centres, offsets = codebook.centres.copy(), codebook.offsets.copy()
    beside = np.where(first == fullest, second, first)
    centres[starved] = centres[fullest] + _BESIDE * (centres[beside] - centres[fullest])
    offsets[starved] = offsets[fullest]
    choices = replace(choices, d2=np.where(np.isin(choices.listed, starved), np.float32(np.inf), choices.d2))
    return codebook.with_offsets(offsets).moved(centres, Stages()), choices


@compiled
def _joined(
    listed: Array, d2: Array, earlier: Array, earlier_d2: Array, offsets: Array
) -> tuple[Array, Array]:
    n, count = listed.shape
    both, to_both = np.zeros((n, 2 * count), np.int32), np.full((n, 2 * count), np.inf, np.float32)
    for i in range(n):
        for rank in range(count):
            both[i, rank], to_both[i, rank] = listed[i, rank], d2[i, rank]
        for rank in range(earlier.shape[1]):
            number, own, at = earlier[i, rank], earlier_d2[i, rank], 2 * count
            if own + offsets[number] < d2[i, count - 1] + offsets[listed[i, count - 1]]:
                continue  # it is listed, or else lies where the row no longer searches
            for other in range(count):
                at = 0 if listed[i, other] == number else at
            while at > count and own + offsets[number] < to_both[i, at - 1] + offsets[both[i, at - 1]]:
                at -= 1
                if at + 1 < 2 * count:
                    both[i, at + 1], to_both[i, at + 1] = both[i, at], to_both[i, at]
                both[i, at], to_both[i, at] = number, own
    return both, to_both


@compiled
def _cheapest(listed: Array, d2: Array, offsets: Array) -> Array:
    labels = np.empty(len(listed), np.int32)
    for i in range(len(listed)):
        chosen, cost = listed[i, 0], np.inf
        for rank in range(listed.shape[1]):
            own = d2[i, rank] + offsets[np.uintp(listed[i, rank])]
            chosen, cost = (listed[i, rank], own) if own < cost else (chosen, cost)
        labels[i] = chosen
    return labels


@compiled
def _searched(
    listed: Array,
    d2: Array,
    weights: Array,
    offsets: Array,
    floors: Array,
    steps: Array,
    targets: Array,
    allowed: float,
) -> Array:
    """Resilient propagation: an offset's step grows while its cluster stays too large, or too small.

    Steps need no scale, which differs by orders of magnitude between dense and sparse regions.
    """
    best, least, signs = offsets.copy(), np.inf, np.zeros(len(offsets))
    for _ in range(_SWEEPS):
        excess = -targets
        for i, chosen in enumerate(_cheapest(listed, d2, offsets)):
            excess[chosen] += weights[i]
        fault, worst = 0.0, 0.0
        for j in range(len(offsets)):
            fault, worst = fault + (excess[j] / allowed) ** 4, max(worst, abs(excess[j]))
        if fault < least:
            least = fault
            for j in range(len(offsets)):
                best[j] = offsets[j]
        if worst <= allowed:
            break
        for j in range(len(offsets)):
            sign = np.sign(excess[j]) * (abs(excess[j]) > allowed / 2)
            if sign * signs[j] < 0:
                steps[j] *= _SHORTER
            elif sign * signs[j] > 0 and offsets[j] > floors[j]:
                steps[j] *= _LONGER
            offsets[j], signs[j] = max(offsets[j] + sign * steps[j], floors[j]), sign
    return best
