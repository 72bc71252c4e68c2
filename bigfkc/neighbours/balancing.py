"""Offsets to the clusters' costs that give each cluster a set weight of rows."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from bigfkc.neighbours.codebook import Codebook
from bigfkc.numerics.lanes import compiled
from bigfkc.stages import Stages
from bigfkc.values import Array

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
