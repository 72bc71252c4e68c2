"""The rows that a label pass keeps to learn from: an even share of each cluster, and those explained worst.

Rows fall into strata by their cluster and by their level, which rises each time that their outlier score
becomes four times rarer. A part of the sample is uniform, and the rest is shared equally among the strata. So
a loose cluster's rim cannot crowd out a stranger beside a tight one. Each stratum's rows are a uniform sample
of it, and carry its weight. Which rows are kept depends on their numbers, and never on the chunking.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from bigfkc.engine.preparation import Preparation
from bigfkc.engine.reading import Usable
from bigfkc.engine.sampling import uniform_draws
from bigfkc.numerics.bottom_k import ranks_in_groups
from bigfkc.numerics.coreset import Coreset
from bigfkc.numerics.lanes import in_place
from bigfkc.values import Array, Value

_N_LEVELS = 9  # the last begins at one row in 65,000
_UNIFORM_SHARE = 0.4  # of the sample
_SLACK = 1.2  # so that a stratum which is a little lighter than expected still fills its quota
HELD_SHARE = 1.2  # of the sample, that a pass holds before it trims it
_LEVEL_SCORES = (1 - 0.25 ** np.arange(1, _N_LEVELS)).astype(np.float32)


def _strata_of(labels: Array, scores: Array) -> Array:
    """Negative for a row without a cluster."""
    levels = np.zeros(len(scores), np.int8)
    for least in _LEVEL_SCORES:
        levels += (scores > least).view(np.int8)
    return labels.astype(np.intp) * _N_LEVELS + levels


@dataclass(frozen=True, eq=False)
class KeptRows(Value, name="kept-rows"):
    values: Array
    numbers: Array
    weights: Array  # their own
    strata: Array
    keys: Array  # a uniform draw over the weight. A stratum keeps its lowest

    def __len__(self) -> int:
        return len(self.numbers)


@dataclass(frozen=True, eq=False)
class Kept(Value, name="kept"):
    """What a part of a pass has kept. The pieces are only joined when they must be, since they are large."""

    pieces: tuple[KeptRows, ...]
    totals: Array  # (2, n_strata): the number and the weight of all the rows that were seen


@dataclass(frozen=True, eq=False)
class Sample:
    rows: Coreset  # in their order, each with the weight of the rows that it stands for
    numbers: Array
    labels: Array
    levels: Array


@dataclass(frozen=True, eq=False)
class Keeper:
    """Small, and sent to the workers."""

    preparation: Preparation  # of the values that are kept
    size: int
    key: int
    quota: float  # of a stratum
    uniform_limit: float  # a key below this belongs to the uniform part
    limits: Array  # (n_strata,): no higher key is needed, if the stratum weighs what was expected

    @classmethod
    def expecting(
        cls,
        weights: Array,
        labels: Array,
        scores: Array,
        n_clusters: int,
        preparation: Preparation,
        size: int,
        key: int,
    ) -> Self:
        """For data like the rows that have these weights, labels and outlier scores."""
        expected = np.bincount(_strata_of(labels, scores), weights, n_clusters * _N_LEVELS)
        uniform_limit = _UNIFORM_SHARE * size / weights.sum()
        quotas = np.geomspace(1, size, 128)
        counts = np.maximum(np.minimum(quotas[:, None], expected), uniform_limit * expected).sum(axis=1)
        quota = float(quotas[np.searchsorted(counts[1:], size)])
        limits = np.maximum(_SLACK * quota / (expected + weights.mean()), uniform_limit)
        return cls(preparation, size, key, quota, uniform_limit, limits)

    def nothing(self) -> Kept:
        return Kept((), np.zeros((2, len(self.limits))))

    def take(self, rows: Usable, labels: Array, scores: Array) -> Kept:
        """From one block."""
        strata, keys = _strata_of(labels, scores), uniform_draws(rows.numbers, self.key)
        totals, near = np.zeros((2, len(self.limits))), np.empty(len(rows), np.intp)
        near = near[: _tally(strata, rows.weights, self.limits, keys, totals, near)]
        near = near[self._staying(strata[near], keys[near])]
        if not len(near):
            return Kept((), totals)
        few = rows[near]
        return Kept(
            (KeptRows(self.preparation.of(few), few.numbers, few.weights, strata[near], keys[near]),), totals
        )

    def merge(self, parts: list[Kept]) -> Kept:
        pieces = tuple(piece for part in parts for piece in part.pieces)
        if sum(map(len, pieces)) > HELD_SHARE * self.size:
            pieces = (self._trimmed(pieces),)
        return Kept(pieces, sum((part.totals for part in parts[1:]), parts[0].totals))

    def sample(self, kept: Kept) -> Sample:
        rows, (n_seen, weight_seen) = self._trimmed(kept.pieces), kept.totals
        # As in priority sampling, a light row stands for as much as the lightest that was sure to be kept.
        highest = np.zeros(len(n_seen))
        np.maximum.at(highest, rows.strata, rows.keys)
        is_whole = np.bincount(rows.strata, minlength=len(n_seen)) == n_seen
        weights = np.where(
            is_whole[rows.strata], rows.weights, np.maximum(rows.weights, 1 / highest[rows.strata])
        )
        weights *= weight_seen[rows.strata] / np.bincount(rows.strata, weights)[rows.strata]
        return Sample(Coreset.of_rows(rows.values, weights), rows.numbers, *np.divmod(rows.strata, _N_LEVELS))

    def _staying(self, strata: Array, keys: Array) -> Array:
        """The positions of the rows that have the best claims, in order.

        More rows only raise the bar, so a row that a part of a pass drops could not stay in the whole.
        """
        order = np.lexsort((keys, strata))
        ranks = np.empty(len(keys))
        ranks[order] = ranks_in_groups(strata[order])
        ranks += strata / len(self.limits)  # no two claims are equal
        claims = np.minimum(ranks / self.quota, keys / self.uniform_limit)
        return np.sort(np.argsort(claims)[: min(self.size, np.sum(claims < 1))])

    def _trimmed(self, pieces: tuple[KeptRows, ...]) -> KeptRows:
        """The rows that stay, in their order."""
        columns = zip(*((p.numbers, p.weights, p.strata, p.keys) for p in pieces), strict=True)
        numbers, weights, strata, keys = map(np.concatenate, columns)
        staying = self._staying(strata, keys)
        staying = staying[np.argsort(numbers[staying])]
        places = np.full(len(numbers), -1)
        places[staying] = np.arange(len(staying))
        values = np.empty((len(staying), pieces[0].values.shape[1]), pieces[0].values.dtype)
        for piece, own in zip(pieces, np.split(places, np.cumsum([len(p) for p in pieces])), strict=False):
            values[own[own >= 0]] = piece.values[own >= 0]
        return KeptRows(values, numbers[staying], weights[staying], strata[staying], keys[staying])


@in_place
def _tally(strata: Array, weights: Array, limits: Array, keys: Array, totals: Array, near: Array) -> int:
    """Count the rows, divide their keys by their weights, and list in `near` those below their limit."""
    n_near = 0
    for i in range(len(strata)):
        if weights[i] > 0 and strata[i] >= 0:
            stratum = np.uintp(strata[i])
            totals[0, stratum] += 1
            totals[1, stratum] += weights[i]
            keys[i] /= weights[i]
            near[np.uintp(n_near)] = i
            n_near += keys[i] < limits[stratum]
    return n_near
