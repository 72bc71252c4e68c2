"""The rows that a label pass keeps to learn from: an even share of each cluster, and those explained worst.

Rows fall into strata by their cluster and by their level, which rises each time that their outlier score
becomes four times rarer. A part of the sample is uniform, and the rest is shared equally among the strata. So
a loose cluster's rim cannot crowd out a new group beside a tight one. Each stratum's rows are a uniform
sample of it, and carry its weight. Which rows are kept depends on their numbers, and never on the chunking.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from bigfkc.engine.preparation import Preparation
from bigfkc.engine.reading import UsableRows
from bigfkc.engine.sampling import uniform_draws
from bigfkc.numerics.bottom_k import rank_within_groups
from bigfkc.numerics.coreset import Coreset
from bigfkc.numerics.lanes import in_place
from bigfkc.values import Array, Value

_N_LEVELS = 9  # The last level begins at one row in 65,000.
_LEVEL_SCORES = (1 - 0.25 ** np.arange(1, _N_LEVELS)).astype(np.float32)  # where levels 1 and up begin
_UNIFORM_SHARE = 0.4  # of the sample
_QUOTA_SLACK = 1.2  # so that a stratum which is a little lighter than expected still fills its quota
_MAX_HELD_SHARE = 1.2  # A pass trims its rows once it holds this many times the sample's size.


@dataclass(frozen=True, eq=False)
class KeptRows(Value, name="kept-rows"):
    values: Array
    numbers: Array
    weights: Array  # as in the input
    strata: Array
    keys: Array  # A uniform draw divided by the weight. A stratum keeps the rows with the lowest keys.

    def __len__(self) -> int:
        return len(self.numbers)


@dataclass(frozen=True, eq=False)
class KeptPart(Value, name="kept"):
    """What a part of a pass has kept. The pieces are only joined when they must be, since they are large."""

    pieces: tuple[KeptRows, ...]
    totals: Array  # (2, n_strata): the number and the weight of all the rows that were seen


@dataclass(frozen=True, eq=False)
class KeptSample:
    """What a whole pass has kept, ready to be fitted."""

    rows: Coreset  # in file order, each with the weight of the rows that it stands for
    numbers: Array
    labels: Array
    levels: Array


@dataclass(frozen=True, eq=False)
class Keeper:
    """The rule that chooses the rows to keep. It is small, because it is sent to the workers."""

    preparation: Preparation  # applied to the rows that are kept
    size: int
    key: int  # of the random draws
    quota: float  # the number of rows for each stratum
    uniform_limit: float  # A row with a lower key belongs to the uniform part.
    limits: Array  # (n_strata,): no higher key is needed, if the stratum weighs what was expected

    @classmethod
    def fit(
        cls,
        weights: Array,
        labels: Array,
        scores: Array,
        n_clusters: int,
        preparation: Preparation,
        size: int,
        key: int,
    ) -> Self:
        """Return a keeper of `size` rows, for data with such weights, labels and outlier scores."""
        expected = np.bincount(_assign_strata(labels, scores), weights, n_clusters * _N_LEVELS)
        uniform_limit = _UNIFORM_SHARE * size / weights.sum()
        # Try many quotas, and take the largest that would keep fewer than `size` rows.
        quotas = np.geomspace(1, size, 128)
        n_kept = np.maximum(np.minimum(quotas[:, None], expected), uniform_limit * expected).sum(axis=1)
        quota = float(quotas[np.searchsorted(n_kept[1:], size)])
        limits = np.maximum(_QUOTA_SLACK * quota / (expected + weights.mean()), uniform_limit)
        return cls(preparation, size, key, quota, uniform_limit, limits)

    def make_empty_part(self) -> KeptPart:
        return KeptPart((), np.zeros((2, len(self.limits))))

    def take(self, rows: UsableRows, labels: Array, scores: Array) -> KeptPart:
        """Return the rows to keep from one block."""
        strata = _assign_strata(labels, scores)
        keys = uniform_draws(rows.numbers, self.key)
        totals = np.zeros((2, len(self.limits)))
        chosen = np.empty(len(rows), np.intp)
        n_chosen = _tally_rows(strata, rows.weights, self.limits, keys, totals, chosen)
        chosen = chosen[:n_chosen]
        chosen = chosen[self._select_rows(strata[chosen], keys[chosen])]
        if not len(chosen):
            return KeptPart((), totals)
        rows = rows[chosen]
        piece = KeptRows(
            self.preparation.transform_rows(rows), rows.numbers, rows.weights, strata[chosen], keys[chosen]
        )
        return KeptPart((piece,), totals)

    def merge(self, parts: list[KeptPart]) -> KeptPart:
        pieces = tuple(piece for part in parts for piece in part.pieces)
        if sum(map(len, pieces)) > _MAX_HELD_SHARE * self.size:
            pieces = (self._trim_pieces(pieces),)
        return KeptPart(pieces, sum((part.totals for part in parts[1:]), parts[0].totals))

    def build_sample(self, kept: KeptPart) -> KeptSample:
        """Return the final sample, in which each stratum weighs as much as it does in the data."""
        rows = self._trim_pieces(kept.pieces)
        n_seen, weight_seen = kept.totals
        # As in priority sampling, a light row stands for as much as the lightest that was sure to be kept.
        max_keys = np.zeros(len(n_seen))
        np.maximum.at(max_keys, rows.strata, rows.keys)
        raised_weights = np.maximum(rows.weights, 1 / max_keys[rows.strata])
        is_whole = np.bincount(rows.strata, minlength=len(n_seen)) == n_seen
        weights = np.where(is_whole[rows.strata], rows.weights, raised_weights)
        weights *= weight_seen[rows.strata] / np.bincount(rows.strata, weights)[rows.strata]
        labels, levels = np.divmod(rows.strata, _N_LEVELS)
        return KeptSample(Coreset.from_rows(rows.values, weights), rows.numbers, labels, levels)

    def _select_rows(self, strata: Array, keys: Array) -> Array:
        """Return the sorted positions of the rows that are furthest within their quota or the uniform part.

        More rows only raise the bar, so a row that a part of a pass drops could not stay in the whole.
        """
        order = np.lexsort((keys, strata))
        ranks = np.empty(len(keys))
        ranks[order] = rank_within_groups(strata[order])
        ranks += strata / len(self.limits)  # This breaks ties between strata.
        share_used = np.minimum(ranks / self.quota, keys / self.uniform_limit)
        n_selected = min(self.size, np.sum(share_used < 1))
        return np.sort(np.argsort(share_used)[:n_selected])

    def _trim_pieces(self, pieces: tuple[KeptRows, ...]) -> KeptRows:
        """Join the pieces into one that holds only the selected rows, in file order."""
        columns = zip(*((p.numbers, p.weights, p.strata, p.keys) for p in pieces), strict=True)
        numbers, weights, strata, keys = map(np.concatenate, columns)
        selected = self._select_rows(strata, keys)
        selected = selected[np.argsort(numbers[selected])]
        all_places = np.full(len(numbers), -1)
        all_places[selected] = np.arange(len(selected))
        piece_ends = np.cumsum([len(piece) for piece in pieces])
        values = np.empty((len(selected), pieces[0].values.shape[1]), pieces[0].values.dtype)
        for piece, places in zip(pieces, np.split(all_places, piece_ends), strict=False):
            values[places[places >= 0]] = piece.values[places >= 0]
        return KeptRows(values, numbers[selected], weights[selected], strata[selected], keys[selected])


def _assign_strata(labels: Array, scores: Array) -> Array:
    """Return each row's stratum, which is negative for a row without a cluster."""
    levels = np.zeros(len(scores), np.int8)
    for min_score in _LEVEL_SCORES:
        levels += (scores > min_score).view(np.int8)
    return labels.astype(np.intp) * _N_LEVELS + levels


@in_place
def _tally_rows(
    strata: Array, weights: Array, limits: Array, keys: Array, totals: Array, chosen: Array
) -> int:
    """Count the rows, divide their keys by their weights, and list in `chosen` those below their limit."""
    n_chosen = 0
    for i in range(len(strata)):
        if weights[i] > 0 and strata[i] >= 0:
            stratum = np.uintp(strata[i])
            totals[0, stratum] += 1
            totals[1, stratum] += weights[i]
            keys[i] /= weights[i]
            chosen[np.uintp(n_chosen)] = i
            n_chosen += keys[i] < limits[stratum]
    return n_chosen
