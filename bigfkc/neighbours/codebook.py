"""A codebook of many centres, and the balancing of its clusters' sizes.

A row finds its nearest centres at a cost that grows as the square root of their number. Balancing adds an
offset to each centre's cost, chosen so that each cluster gets a target weight of rows.
"""

import math
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import numpy as np

from bigfkc.neighbours import Search
from bigfkc.neighbours.inverted_file import InvertedFile
from bigfkc.neighbours.k_means import assign_nearest
from bigfkc.neighbours.lists import NOT_FOUND, Lists
from bigfkc.numerics.distances import sq_norms
from bigfkc.numerics.lanes import WIDTH, compiled, fma, load, reduce_sum, splat
from bigfkc.stages import Stages
from bigfkc.values import Array, Value

N_CANDIDATES = 8  # the number of centres that a row is compared with exactly
TABLE_COPIES = 4  # the copies of the centres that are held at the peak of building their search tables
SQ_DISTANCE_EPSILON = 1e-12  # Added to a squared, framed distance, this bounds a row's pull on a median.

_N_PROBES = 8  # the number of lists that a row searches
_MAX_CENTRES_IN_ONE_LIST = 1000  # Up to this many, a row is compared with every centre.
_MIN_WIDE_CENTRES = 64
_MAX_WIDE_GROWTH = 2  # The wide centres may grow to this many times the number that is chosen at once.

# Dot products are used only on wide rows, and if nearly all of a sample of the centres are well spaced.
_MAX_NARROW_FEATURES = 16
_SPACING_SAMPLE_SIZE = 500
_MIN_SPACING = 1e-2  # the squared distance to the next centre, relative to that to the list's centre
_MIN_SPACED_SHARE = 0.99

# These control balancing. A cluster's *reach* is the mean range of costs among its rows' candidates.
_SIZE_TOLERANCE = 0.02  # as a share of the mean target
_MAX_SWEEPS = 300
_FIRST_STEP = 0.02  # as a share of the reach
_STEP_GROWTH = 1.2
_STEP_SHRINKAGE = 0.5
_FALL_GROWTH = 4.0  # Each turn lets an offset fall this many times farther than the turn before.
_UNDERLISTED_DISCOUNT = (
    0.5  # This share of its reach is taken off the offset of a cluster that few rows list.
)
_STARVED_SHARE = 0.25  # A cluster below this share of the median size is relocated.
_RELOCATION_SHIFT = 0.2  # It lands this share of the way from a full cluster's centre to a neighbour's.


@dataclass(frozen=True, eq=False)
class Codebook(Value, name="codebook"):
    """Centres with offsets. A row belongs to the one of lowest *cost*: squared distance plus offset.

    Centres and rows are float32, C-ordered and framed (see `Centring`).
    """

    centres: Array  # (n_centres, n_features)
    offsets: Array  # (n_centres,) float64, never negative; all zero unless the clusters are balanced
    lists: InvertedFile
    by_products: bool  # Dot products halve the search's arithmetic, but cannot tell very close centres apart.
    # These are the numbers of the centres that every row is compared with, whichever lists it searches.
    wide: Array = field(default_factory=lambda: np.empty(0, np.int32))

    @classmethod
    def from_centres(cls, centres: Array, rng: np.random.Generator, stages: Stages) -> Self:
        k, n_features = centres.shape
        if k <= _MAX_CENTRES_IN_ONE_LIST:
            lists = InvertedFile(centres.mean(axis=0, keepdims=True), np.zeros(k, np.uint16), 1)
            return cls(centres, np.zeros(k), lists, by_products=False)
        lists = InvertedFile.fit(centres, _N_PROBES, rng, stages, quick=True)
        codebook = cls(centres, np.zeros(k), lists, by_products=False)
        sampled = np.arange(0, k, k // _SPACING_SAMPLE_SIZE)
        d2_to_next = sq_norms(centres[sampled] - centres[codebook.find_neighbours(sampled)])
        d2_to_list = sq_norms(centres[sampled] - lists.centres[lists.list_of[sampled]])
        is_spaced = (d2_to_next > _MIN_SPACING * d2_to_list) | (d2_to_next == 0)
        by_products = n_features > _MAX_NARROW_FEATURES and is_spaced.mean() > _MIN_SPACED_SHARE
        return replace(codebook, by_products=bool(by_products))

    def __len__(self) -> int:
        return len(self.centres)

    def with_centres(self, centres: Array, stages: Stages) -> Self:
        """Return a copy with these centres, each in the list that a row in its place would search first."""
        list_of = assign_nearest(Lists(self.lists.centres), centres, stages).astype(np.uint16)
        return replace(self, centres=centres, lists=replace(self.lists, list_of=list_of))

    def with_offsets(self, offsets: Array) -> Self:
        """Return a copy with these offsets. The lowest win rows from afar, so their centres become wide.

        They stay wide, since a centre that went in and out would gain and lose many rows at once.
        """
        count = max(_MIN_WIDE_CENTRES, math.isqrt(len(self)))
        lowest = np.argsort(offsets, kind="stable")[:count].astype(np.int32)
        newly_wide = lowest[~np.isin(lowest, self.wide)]
        wide = np.r_[self.wide, newly_wide][: _MAX_WIDE_GROWTH * count]
        return replace(self, offsets=offsets - offsets.min(), wide=wide)

    def with_probes(self, n_probes: int) -> Self:
        return replace(self, lists=replace(self.lists, n_probes=min(n_probes, len(self.lists.centres))))

    def find_neighbours(self, numbers: Array) -> Array:
        """Return the nearest other centre in each of these centres' lists, or itself if it is alone there."""
        neighbours = numbers.copy()
        their_lists = self.lists.list_of[numbers]
        for list_number in np.unique(their_lists):
            in_list = np.flatnonzero(self.lists.list_of == list_number)
            if len(in_list) > 1:
                queries = numbers[their_lists == list_number]
                nearest_two = Lists(self.centres[in_list])(self.centres[queries], 2)[0]
                first, second = in_list[nearest_two].T
                neighbours[their_lists == list_number] = np.where(first == queries, second, first)
        return neighbours

    def find_nearest(self, rows: Array, count: int = N_CANDIDATES) -> tuple[Array, Array]:
        """Return the numbers (int32) and squared distances of each row's `count` cheapest centres, sorted."""
        indexed, search = self._index
        count = min(count, len(self))
        candidates = np.full((len(rows), count), -1, np.int32)
        if search:
            lifted = np.pad(rows, ((0, 0), (0, 1))) if len(self.wide) else rows
            near, rough_d2 = search(lifted, min(count, len(indexed)))
            candidates[:, : near.shape[1]] = np.where(rough_d2 < NOT_FOUND, indexed[near], -1)
        d2 = _rank_candidates(rows, self.centres, self.offsets, self.wide, candidates)

        # Where a row's lists hold too few centres, any others will do.
        short = np.flatnonzero(candidates[:, -1] < 0)
        if len(short):
            filled = candidates[short]
            fillers = np.arange(count, dtype=np.int32)
            for numbers in filled:
                is_missing = numbers < 0
                numbers[is_missing] = np.setdiff1d(fillers, numbers)[: is_missing.sum()]
            d2[short] = _rank_candidates(rows[short], self.centres, self.offsets, self.wide[:0], filled)
            candidates[short] = filled
        return candidates, d2

    @cached_property
    def _index(self) -> tuple[Array, Search | None]:
        """The numbers of the centres that are not wide, and the search among them.

        To search by cost, the centres are *lifted*: each gets one more coordinate, the square root of its
        offset, in which every row has 0.
        """
        indexed = np.setdiff1d(np.arange(len(self), dtype=np.int32), self.wide)
        if not len(self.wide):
            return indexed, self.lists.build_search(self.centres, quick=self.by_products)
        if not len(indexed):
            return indexed, None
        offsets = self.offsets[indexed]
        lifted = np.c_[self.centres[indexed], np.sqrt(offsets - offsets.min(), dtype=np.float32)]
        list_centres = np.pad(self.lists.centres, ((0, 0), (0, 1)))
        lists = replace(self.lists, centres=list_centres, list_of=self.lists.list_of[indexed])
        return indexed, lists.build_search(lifted, quick=self.by_products)


@dataclass(frozen=True, eq=False)
class CandidateClusters:
    """The candidate clusters that each of some rows may join."""

    listed: Array  # (n_rows, n_listed) int32
    d2: Array  # (n_rows, n_listed) float32; infinite in an unused place

    def with_earlier(self, earlier: Self | None, offsets: Array) -> Self:
        """Double each row's candidates, by adding the cheapest of its earlier ones that it now lacks.

        A search lists only what is cheap now. Without the earlier candidates, the offsets would oscillate.
        """
        if earlier is None:
            return self
        return type(self)(*_join_candidates(self.listed, self.d2, earlier.listed, earlier.d2, offsets))

    def assign_cheapest(self, offsets: Array) -> Array:
        """Return each row's cheapest cluster under these offsets."""
        return _assign_cheapest(self.listed, self.d2, offsets)


def rebalance_codebook(
    codebook: Codebook,
    latest: CandidateClusters,
    earlier: CandidateClusters | None,
    weights: Array,
    targets: Array,
    turn: int,
) -> tuple[Codebook, CandidateClusters]:
    """Return a codebook whose offsets meet the target sizes, and the candidates by which that was judged.

    `latest` is in order of cost under the given codebook. Far below its present offset, a cluster would win
    rows that do not list it. So an offset may fall only a limited way, which grows with each `turn`.
    """
    k = len(codebook)
    offsets = codebook.offsets
    first, last = latest.listed[:, 0], latest.listed[:, -1]
    ranges = (latest.d2[:, -1] + offsets[last]) - (latest.d2[:, 0] + offsets[first])
    counts = np.bincount(first, minlength=k)
    choices = latest.with_earlier(earlier, offsets)
    reach = np.where(counts > 0, np.bincount(first, ranges, k) / np.maximum(counts, 1), np.median(ranges))
    max_fall = (
        _FALL_GROWTH**turn if latest.listed.shape[1] < k else 1e9
    )  # No limit if rows list every cluster.
    floors = offsets - reach * max_fall
    tolerance = max(_SIZE_TOLERANCE * targets.mean(), 1.001 * float(np.median(weights)))
    steps = _FIRST_STEP * reach
    offsets = _fit_offsets(
        choices.listed, choices.d2, weights, offsets.copy(), floors, steps, targets, tolerance
    )

    # A cluster that has won all the rows that list it, and still lacks some, must be listed by more rows.
    columns = zip(choices.listed.T, choices.d2.T, strict=True)
    available = sum(np.bincount(listed, weights * np.isfinite(d2), k) for listed, d2 in columns)
    offsets -= _UNDERLISTED_DISCOUNT * reach * (available < targets - tolerance)
    return _relocate_starved(codebook.with_offsets(offsets), choices, weights, targets)


def _relocate_starved(
    codebook: Codebook, choices: CandidateClusters, weights: Array, targets: Array
) -> tuple[Codebook, CandidateClusters]:
    """Move each cluster that can win hardly any rows to a place beside one of the fullest."""
    labels = choices.assign_cheapest(codebook.offsets)
    sizes = np.bincount(labels, weights, len(codebook)) - targets + targets.mean()
    starved = np.flatnonzero(sizes < _STARVED_SHARE * np.median(sizes))
    if not len(starved):
        return codebook, choices
    fullest = np.argsort(-sizes, kind="stable")[: len(starved)]
    # Any row of a full cluster lists one of that cluster's neighbours.
    example_rows = np.zeros(len(codebook), np.intp)
    example_rows[labels] = np.arange(len(labels))
    first, second = choices.listed[example_rows[fullest], :2].T
    neighbours = np.where(first == fullest, second, first)
    centres, offsets = codebook.centres.copy(), codebook.offsets.copy()
    centres[starved] = centres[fullest] + _RELOCATION_SHIFT * (centres[neighbours] - centres[fullest])
    offsets[starved] = offsets[fullest]
    choices = replace(choices, d2=np.where(np.isin(choices.listed, starved), np.float32(np.inf), choices.d2))
    return codebook.with_offsets(offsets).with_centres(centres, Stages()), choices


@compiled
def _rank_candidates(rows: Array, centres: Array, offsets: Array, wide: Array, listed: Array) -> Array:
    """Overwrite `listed` with the cheapest of its centres and the `wide` ones, in order, and then any -1.

    Return their squared distances, which are summed from differences.
    """
    d2 = np.empty(listed.shape, np.float32)
    n_whole_vectors = rows.shape[1] // WIDTH
    count = listed.shape[1]
    for i in range(len(rows)):
        n_ranked = 0
        for place in range(count + len(wide)):
            number = listed[i, place] if place < count else wide[place - count]
            if number < 0:
                continue
            row, centre = rows[i], centres[number]
            squares = splat(0.0)
            for part in range(n_whole_vectors):
                difference = load(row, part) - load(centre, part)
                squares = fma(difference, difference, squares)
            new_d2 = reduce_sum(squares)
            for j in range(n_whole_vectors * WIDTH, len(row)):
                new_d2 += (row[j] - centre[j]) * (row[j] - centre[j])
            rank = n_ranked
            while rank and new_d2 + offsets[number] < d2[i, rank - 1] + offsets[listed[i, rank - 1]]:
                if rank < count:
                    listed[i, rank], d2[i, rank] = listed[i, rank - 1], d2[i, rank - 1]
                rank -= 1
            if rank < count:
                listed[i, rank], d2[i, rank] = number, new_d2
            n_ranked = min(n_ranked + 1, count)
    return d2


@compiled
def _join_candidates(
    listed: Array, d2: Array, earlier: Array, earlier_d2: Array, offsets: Array
) -> tuple[Array, Array]:
    n, count = listed.shape
    both, both_d2 = np.zeros((n, 2 * count), np.int32), np.full((n, 2 * count), np.inf, np.float32)
    for i in range(n):
        for rank in range(count):
            both[i, rank], both_d2[i, rank] = listed[i, rank], d2[i, rank]
        for rank in range(earlier.shape[1]):
            number, old_d2 = earlier[i, rank], earlier_d2[i, rank]
            if old_d2 + offsets[number] < d2[i, count - 1] + offsets[listed[i, count - 1]]:
                continue  # It is listed already, or else lies where the row no longer searches.
            # Insert it into the second half by cost. A slot of 0 skips a cluster that is listed already.
            slot = 2 * count
            for other in range(count):
                slot = 0 if listed[i, other] == number else slot
            while (
                slot > count and old_d2 + offsets[number] < both_d2[i, slot - 1] + offsets[both[i, slot - 1]]
            ):
                slot -= 1
                if slot + 1 < 2 * count:
                    both[i, slot + 1], both_d2[i, slot + 1] = both[i, slot], both_d2[i, slot]
                both[i, slot], both_d2[i, slot] = number, old_d2
    return both, both_d2


@compiled
def _assign_cheapest(listed: Array, d2: Array, offsets: Array) -> Array:
    labels = np.empty(len(listed), np.int32)
    for i in range(len(listed)):
        label, lowest = listed[i, 0], np.inf
        for rank in range(listed.shape[1]):
            cost = d2[i, rank] + offsets[np.uintp(listed[i, rank])]
            label, lowest = (listed[i, rank], cost) if cost < lowest else (label, lowest)
        labels[i] = label
    return labels


@compiled
def _fit_offsets(
    listed: Array,
    d2: Array,
    weights: Array,
    offsets: Array,
    floors: Array,
    steps: Array,
    targets: Array,
    tolerance: float,
) -> Array:
    """Return the offsets that come closest to the targets, found by resilient propagation (Rprop).

    An offset's step grows while its cluster stays too large, or too small. So steps need no scale, which
    differs by orders of magnitude between dense and sparse regions.
    """
    best, best_error = offsets.copy(), np.inf
    signs = np.zeros(len(offsets))
    for _ in range(_MAX_SWEEPS):
        excess = -targets
        for i, label in enumerate(_assign_cheapest(listed, d2, offsets)):
            excess[label] += weights[i]
        error, worst = 0.0, 0.0
        for j in range(len(offsets)):
            error = error + (excess[j] / tolerance) ** 4
            worst = max(worst, abs(excess[j]))
        if error < best_error:
            best_error = error
            for j in range(len(offsets)):
                best[j] = offsets[j]
        if worst <= tolerance:
            break
        for j in range(len(offsets)):
            sign = np.sign(excess[j]) * (abs(excess[j]) > tolerance / 2)
            if sign * signs[j] < 0:
                steps[j] *= _STEP_SHRINKAGE
            elif sign * signs[j] > 0 and offsets[j] > floors[j]:
                steps[j] *= _STEP_GROWTH
            offsets[j] = max(offsets[j] + sign * steps[j], floors[j])
            signs[j] = sign
    return best
