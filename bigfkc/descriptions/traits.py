"""From samples and counts to each cluster's traits.

MERGED descriptions.separation: How well a number sets a cluster apart: Kuiper's statistic between its rows and all the others.

It is the largest gap, over all ranges of values, between the share of the cluster and the share of the other
rows that lie in the range. So it runs from 0 to 1 in any units, a wild value counts as one row, and a cluster
in the middle of a scale scores as well as one at its end.
"""

from collections.abc import Iterator
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy.sparse import csc_array

from bigfkc.descriptions.measures import Measures
from bigfkc.descriptions.wording import (
    MISSING,
    Trait,
    as_cell,
    character_pairs,
    direction_of,
    is_stop_word,
    is_unspaced,
)
from bigfkc.storage.source import PERIODS
from bigfkc.values import Array

if TYPE_CHECKING:
    from bigfkc.descriptions.terms import TermCounts

TRAITS = 10
_LEAST_ABSENCE = 0.05  # a smaller gap between two samples may well be chance
_STOP_WORD_WEIGHT = 1 / 3
_TERMS_COMPARED = 100  # for each cluster
_PHRASE_SHARE = 0.5  # of a word's rows that a phrase must hold to stand for it
_QUARTILES = np.array([0.25, 0.5, 0.75]) * (1 - 1e-9)  # so that rounding in a sum of weights settles no tie


def number_traits(
    measures: Measures, rows: Array, clusters: Array, weights: Array, n_clusters: int
) -> list[list[Trait]]:
    """Each cluster's strongest numbers, from a weighted sample of these rows."""
    values = measures.at(rows)
    values = values if isinstance(values, np.ndarray) else values.tocsc()
    best = np.empty((5, n_clusters, 0))
    for first, above, under, gap in separations(values, clusters, weights, n_clusters):
        score = np.maximum(above, (above + under) * (0.5 if measures.abundances else 1)).clip(0, 1)
        columns = np.broadcast_to(first + np.arange(gap.shape[1]), gap.shape)
        best = np.concatenate([best, [score.round(4), np.abs(gap), columns, above, under]], axis=2)
        # Several numbers may each part a cluster from the rest entirely, and then the widest gap wins.
        best = np.take_along_axis(best, np.lexsort((-best[1], -best[0]))[None, :, :TRAITS], axis=2)

    scores, gaps, chosen, above, under = best
    found: dict[tuple[int, int], Trait] = {}
    for column in np.unique(chosen[scores > 0]).astype(int).tolist():
        x = values[:, column] if isinstance(values, np.ndarray) else values[:, [column]].toarray()[:, 0]
        number = _SortedNumber(x, clusters, weights, n_clusters)
        for cluster, rank in np.argwhere((chosen == column) & (scores > 0)).tolist():
            at = cluster, rank
            trait: Trait = {"column": measures.names[column], "value": None, "score": float(scores[at])}
            trait |= _contrast(number, cluster, measures.kind(column), above[at], under[at])
            trait["gap"] = round(float(gaps[at]), 4)
            if measures.is_dense and trait["kind"] == "number" and number.is_flag:
                state = int(above[at] > under[at])
                trait |= {"value": str(state)} | number.shares(cluster, of_zeros=not state)
            elif not measures.is_dense or set(trait["quartiles"] + trait["quartiles_elsewhere"]) == {0}:
                trait |= number.shares(cluster, of_zeros=False)
            found[at] = trait
    return [[found[c, rank] for rank in range(TRAITS) if (c, rank) in found] for c in range(n_clusters)]


class _SortedNumber:
    """One column's finite values in order, so that any cluster is compared with the rest at little cost."""

    def __init__(self, values: Array, clusters: Array, weights: Array, n_clusters: int) -> None:
        order = np.argsort(values)
        order = order[np.isfinite(values[order])]
        self._values, self._clusters, self._weights = values[order], clusters[order], weights[order]
        self._running = np.cumsum(self._weights)
        self._by_cluster = np.argsort(self._clusters.astype(np.min_scalar_type(n_clusters)), kind="stable")
        self._starts = np.r_[0, np.cumsum(np.bincount(self._clusters, minlength=n_clusters))]

    @cached_property
    def is_flag(self) -> bool:
        """The model's own points give a flag back only to within rounding."""
        return not (np.abs(np.abs(self._values - 0.5) - 0.5) > 1e-5).any() and self._values[-1] > 0.5

    def quartiles(self, cluster: int) -> tuple[list[Any], list[Any]]:
        """Those of the cluster's values, and those of all the others."""
        places = self._places(cluster)
        own = np.cumsum(self._weights[places])
        here = self._values[places[own.searchsorted(_QUARTILES * own[-1])]].tolist()
        if len(places) == len(self._values):
            return here, [None] * 3
        targets = _QUARTILES * (self._running[-1] - own[-1])
        n_own_below = (self._running[places] - own).searchsorted(targets)
        own_below = np.where(n_own_below > 0, own[n_own_below - 1], 0)
        return here, self._values[self._running.searchsorted(targets + own_below)].tolist()

    def sides(self, cluster: int) -> list[tuple[Array, Array]]:
        """The values and weights of the cluster, and those of all the others."""
        is_own = self._clusters == cluster
        return [(self._values[side], self._weights[side]) for side in (is_own, ~is_own)]

    def shares(self, cluster: int, *, of_zeros: bool) -> Trait:
        """The share of the values that are zero, or that are not, in the cluster and elsewhere."""
        counted, totals = self._zeros_and_others[int(not of_zeros)], self._zeros_and_others.sum(axis=0)
        here = counted[cluster] / (totals[cluster] or 1)
        elsewhere = (counted.sum() - counted[cluster]) / (totals.sum() - totals[cluster] or 1)
        return {"share": float(here), "share_elsewhere": float(np.clip(elsewhere, 0, 1))}

    @cached_property
    def _zeros_and_others(self) -> Array:
        """Shape (2, n_clusters): their weights."""
        is_zero = self._values < 0.5 if self.is_flag else self._values == 0
        n_clusters = len(self._starts) - 1
        return np.array(
            [np.bincount(self._clusters, self._weights * s, n_clusters) for s in (is_zero, ~is_zero)]
        )

    def _places(self, cluster: int) -> Array:
        return self._by_cluster[self._starts[cluster] : self._starts[cluster + 1]]


def absence_traits(
    measures: Measures, rows: Array, clusters: Array, weights: Array, n_clusters: int
) -> list[list[Trait]]:
    """The numbers that each cluster lacks more often than the others do. That is a level like any other."""
    traits: list[list[Trait]] = [[] for _ in range(n_clusters)]
    if not measures.is_dense:
        return traits
    sizes, absent = np.bincount(clusters, weights, n_clusters), np.isnan(measures.at(rows))
    for column in np.flatnonzero(absent.any(axis=0)).tolist():
        own = np.bincount(clusters, weights * absent[:, column], n_clusters)
        here, elsewhere = own / np.maximum(sizes, 1), (own.sum() - own) / np.maximum(sizes.sum() - sizes, 1)
        for cluster in np.flatnonzero((here > elsewhere + _LEAST_ABSENCE) & (sizes < sizes.sum())):
            shares = here[cluster], elsewhere[cluster]
            traits[cluster].append(
                _term(measures.names[column], MISSING, "category", shares[0] - shares[1], *shares)
            )
    return traits


def term_traits(column: str, kind: str, terms: "TermCounts", counts: Any, sizes: Array) -> list[list[Trait]]:
    """The levels or words that are commoner in each cluster than elsewhere. `counts` is by these clusters."""
    totals, vocabulary = counts.sum(axis=0), terms.terms.to_numpy(zero_copy_only=False)
    by_words = kind == "word"
    weights = (
        np.where([is_stop_word(term) for term in vocabulary], _STOP_WORD_WEIGHT, 1) if by_words else None
    )
    traits = []
    for cluster, size in enumerate(sizes):
        span = slice(*counts.indptr[cluster : cluster + 2])
        held, own = counts.indices[span], counts.data[span]
        here, elsewhere = own / max(1, size), (totals[held] - own) / max(1, sizes.sum() - size)
        scores = (here - elsewhere) * ((own > 1) & (size < sizes.sum()))
        if weights is not None:  # a word that is common everywhere says little, whatever the gap
            scores *= np.abs(here - elsewhere) / (here + elsewhere) * weights[held]
        best = np.argsort(-scores, kind="stable")[: _TERMS_COMPARED if by_words else TRAITS]
        best = best[scores[best] > 0]
        if by_words:
            best = best[_most_telling(vocabulary[held[best]].tolist(), own[best], scores[best])]
        traits.append(
            [_term(column, vocabulary[held[i]], kind, scores[i], here[i], elsewhere[i]) for i in best]
        )
    return traits


def _most_telling(terms: list[str], counts: Array, scores: Array) -> list[int]:
    """Places among terms that fall in score. A phrase stands for a word that is mostly found inside it."""
    padded = [term if is_unspaced(term) else f" {term} " for term in terms]
    whole: list[int] = []
    for i in sorted(range(len(terms)), key=lambda i: -len(terms[i])):
        around = (j for j in whole if padded[i] in padded[j])
        if not any(min(counts[j] / counts[i], scores[j] / scores[i]) >= _PHRASE_SHARE for j in around):
            whole.append(i)
    kept, seen = [], set[str]()
    for i in sorted(whole):
        # Without spaces, one word gives many runs of characters that overlap.
        pairs = character_pairs(terms[i]) if is_unspaced(terms[i]) else set()
        if not pairs or 2 * len(pairs & seen) < len(pairs):
            kept.append(i)
            seen |= pairs
    return kept[:TRAITS]


def _term(column: str, value: str, kind: str, score: float, here: float, elsewhere: float) -> Trait:
    shares = {"share": float(here), "share_elsewhere": float(elsewhere)}
    return {"column": column, "value": value, "score": round(float(score), 4), "kind": kind, **shares}


def strongest(traits: list[Trait]) -> list[Trait]:
    return sorted(traits, key=lambda trait: (-trait["score"], -trait.get("gap", 0)))[:TRAITS]


def quartiles(values: Array, weights: Array) -> list[Any]:
    finite = np.isfinite(values)
    if not finite.any():
        return [None] * 3
    found = np.quantile(values[finite], [0.25, 0.5, 0.75], weights=weights[finite], method="inverted_cdf")
    return found.astype(np.float64).tolist()


def _contrast(number: _SortedNumber, cluster: int, kind: str, above: float, under: float) -> Trait:
    """The quartiles of a cluster's values and of the others, and how they differ."""
    if period := PERIODS.get(kind):
        (here, elsewhere), direction = (_arc(*side, period) for side in number.sides(cluster)), "middling"
    else:
        here, elsewhere = number.quartiles(cluster)
        direction = direction_of(above, under)
        if kind == "longitude" and None not in here and here[2] - here[0] > 180:
            # The cluster lies across the meridian where the numbers wrap.
            west, direction = (-180 if here[0] < 0 else 0), "middling"
            arcs = (_arc(values - west, weights, 360) for values, weights in number.sides(cluster))
            here, elsewhere = ([None if end is None else end + west for end in arc] for arc in arcs)
        elif (
            direction == "middling"
            and None not in elsewhere
            and here[2] - here[0] > elsewhere[2] - elsewhere[0]
        ):
            direction = "extreme"
    return {
        "kind": "time" if kind == "time" else "number",
        "direction": direction,
        "quartiles": [as_cell(value, kind) for value in here],
        "quartiles_elsewhere": [as_cell(value, kind) for value in elsewhere],
    }


def _arc(values: Array, weights: Array, period: float) -> list[Any]:
    """Quartiles on a circle that is cut opposite their mean, so that a night runs from 22 to 2."""
    cut = period * (np.angle(np.nansum(weights * np.exp(2j * np.pi * values / period))) / (2 * np.pi) + 0.5)
    found = quartiles(values + period * (values < cut), weights)
    return [value and value % period for value in found]


_TILE_ENTRIES = 2**18


def separations(
    values: Any, clusters: Array, weights: Array, n_clusters: int
) -> Iterator[tuple[int, Array, Array, Array]]:
    """For each tile of columns, its first column and three arrays of shape (n_clusters, n_columns).

    They are how far each cluster lies above the others and below them, which add up to the statistic, and
    the gap between the means in standard deviations. `values` is dense or sparse; NaN counts for nothing.
    """
    sparse = not isinstance(values, np.ndarray)
    values = values.tocsc() if sparse else values
    entries = np.diff(values.indptr) if sparse else np.full(values.shape[1], len(values))
    tiles = np.cumsum(entries + n_clusters) // _TILE_ENTRIES
    edges = [*np.unique(tiles, return_index=True)[1].tolist(), len(tiles)]
    for first, stop in zip(edges, edges[1:], strict=False):  # noqa: RUF007
        yield first, *_tile(csc_array(values[:, first:stop], dtype=np.float64), clusters, weights, n_clusters)


def _tile(tile: Any, clusters: Array, weights: Array, k: int) -> tuple[Array, Array, Array]:
    width = tile.shape[1]
    cells = np.repeat(np.arange(width) * k, np.diff(tile.indptr)) + clusters[tile.indices]
    mass = weights[tile.indices]
    # A cluster's zeros in a column become one entry, so every (column, cluster) cell has at least that.
    zeros = np.tile(np.bincount(clusters, weights, k), width) - np.bincount(cells, mass, width * k)
    finite = np.isfinite(tile.data)
    cells = np.r_[cells[finite], np.arange(width * k)]
    x, mass = np.r_[tile.data[finite], np.zeros(width * k)], np.r_[mass[finite], zeros * (zeros > 1e-3)]
    own = np.bincount(cells, mass).reshape(width, k)
    total = np.maximum(own.sum(axis=1, keepdims=True), 1e-300)
    others = 1 - own / total
    valid = (own > 0) & (others > 1e-12)
    stretch = np.divide(1, others, out=np.zeros_like(own), where=valid)  # from all rows to the other rows

    order = np.argsort(x)
    order = order[_stable_order(cells[order] // k)]
    cells, x, mass = cells[order], x[order], mass[order]
    columns = cells // k
    new_value = np.r_[True, (x[1:] != x[:-1]) | (columns[1:] != columns[:-1])]
    share, tie = mass / total[columns, 0], np.cumsum(new_value) - 1
    below, up_to = (s[tie] for s in _running(np.bincount(tie, share), columns[new_value]))

    x /= np.maximum(np.maximum.reduceat(np.abs(x), np.searchsorted(columns, np.arange(width))), 1e-300)[
        columns
    ]
    x -= np.bincount(columns, share * x)[columns]
    deviation = np.sqrt(np.bincount(columns, share * x * x))[:, None]
    means = np.bincount(cells, mass * x).reshape(width, k) / np.maximum(own, 1e-300)

    order = _stable_order(cells)
    cells, below, up_to = cells[order], below[order], up_to[order]
    own_below, own_up_to = _running(mass[order] / np.maximum(own, 1e-300).ravel()[cells], cells)
    starts = np.searchsorted(cells, np.arange(width * k))
    above, under = (
        np.maximum.reduceat(gap, starts).clip(0).reshape(width, k)
        for gap in (below - own_below, own_up_to - up_to)
    )
    return (above * stretch).T, (under * stretch).T, (means * stretch / np.maximum(deviation, 1e-300)).T


def _stable_order(numbers: Array) -> Array:
    """NumPy sorts integers of 16 bits or fewer by radix, which is several times quicker."""
    return np.argsort(numbers.astype(np.min_scalar_type(numbers.max())), kind="stable")


def _running(shares: Array, groups: Array) -> tuple[Array, Array]:
    """The sums, within each of the ascending groups, before each entry and with it."""
    before = np.cumsum(shares) - shares
    starts = np.r_[True, groups[1:] != groups[:-1]]
    before -= before[starts][np.cumsum(starts) - 1]
    return before, before + shares
