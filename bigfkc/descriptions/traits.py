"""Scoring each cluster's traits, from a sample of numbers and from counts of terms.

A number's score is Kuiper's statistic between the cluster's rows and all the others. That is the largest gap,
over all ranges of values, between the share of the cluster and the share of the other rows that lie in the
range. So it runs from 0 to 1 in any units, an extreme value counts as one row, and a cluster in the middle of
a scale scores as well as one at its end.
"""

from collections.abc import Iterator
from functools import cached_property
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy.sparse import csc_array

from bigfkc.descriptions.levels import make_indicator
from bigfkc.descriptions.measures import Measures
from bigfkc.descriptions.wording import (
    MAX_TRAITS,
    MISSING,
    Trait,
    classify_direction,
    find_character_pairs,
    is_stop_word,
    is_unspaced,
    to_json_number,
)
from bigfkc.storage.source import PERIODS
from bigfkc.values import Array

if TYPE_CHECKING:
    from bigfkc.descriptions.terms import TermCounts

_MIN_ABSENCE_GAP = 0.05  # A smaller gap between two samples may well be chance.
_COMMON_GENE_PENALTY = 0.6  # A gene that all other rows have too loses this share of its score.
_SCARCE_GENE_WEIGHT = 1 / 3
_MIN_SHARE_GAP = 0.05  # Closer shares of rows are no evidence, unless both are small.
_STOP_WORD_WEIGHT = 1 / 3
_MAX_TERMS_COMPARED = 100  # for each cluster
_MIN_PHRASE_SHARE = 0.5  # of a word's rows, which a phrase must hold to stand for the word
_QUARTILES = np.array([0.25, 0.5, 0.75]) * (1 - 1e-9)  # so that rounding in a sum of weights settles no tie
_TILE_ENTRIES = 2**18
_TINY = 1e-300  # guards against dividing by zero


def find_number_traits(
    measures: Measures, rows: Array, clusters: Array, weights: Array, n_clusters: int
) -> list[list[Trait]]:
    """Return each cluster's strongest numeric traits, from a weighted sample of these rows."""
    values = measures.take_rows(rows)
    if not measures.is_dense:
        values = values.tocsc()
    # The best columns so far, as five stacked tables: score, gap, column, above and below.
    best = np.empty((5, n_clusters, 0))
    for first, above, below, gap in compute_separations(values, clusters, weights, n_clusters):
        score = (above + below).clip(0, 1)
        if measures.is_abundance:
            tile = values[:, first : first + gap.shape[1]]
            elsewhere = _measure_presence_elsewhere(tile, clusters, weights, n_clusters)
            score = np.maximum(
                above.clip(0, 1) * (1 - _COMMON_GENE_PENALTY * elsewhere), score * _SCARCE_GENE_WEIGHT
            )
        columns = np.broadcast_to(first + np.arange(gap.shape[1]), gap.shape)
        best = np.concatenate([best, [score.round(4), np.abs(gap), columns, above, below]], axis=2)
        # Several numbers may each separate a cluster from the rest entirely, and then the widest gap wins.
        best = np.take_along_axis(best, np.lexsort((-best[1], -best[0]))[None, :, :MAX_TRAITS], axis=2)

    scores, gaps, chosen, above, below = best
    traits: dict[tuple[int, int], Trait] = {}
    for column in np.unique(chosen[scores > 0]).astype(int).tolist():
        x = values[:, column] if measures.is_dense else values[:, [column]].toarray()[:, 0]
        ordered = _SortedColumn(x, clusters, weights, n_clusters)
        kind = measures.get_kind(column)
        for cluster, rank in np.argwhere((chosen == column) & (scores > 0)).tolist():
            entry = cluster, rank
            trait: Trait = {"column": measures.names[column], "value": None, "score": float(scores[entry])}
            trait |= _compare_quartiles(ordered, cluster, kind, above[entry], below[entry])
            trait["gap"] = round(float(gaps[entry]), 4)
            if measures.is_dense and trait["kind"] == "number" and ordered.is_binary:
                state = int(above[entry] > below[entry])
                trait["value"] = str(state)
                trait |= ordered.compute_shares(cluster, of_zeros=not state)
            elif not measures.is_dense or set(trait["quartiles"] + trait["quartiles_elsewhere"]) == {0}:
                shares = ordered.compute_shares(cluster, of_zeros=False)
                trait |= shares if _do_shares_differ(shares) else {}
            traits[entry] = trait
    return [[traits[c, rank] for rank in range(MAX_TRAITS) if (c, rank) in traits] for c in range(n_clusters)]


def _measure_presence_elsewhere(values: Any, clusters: Array, weights: Array, n_clusters: int) -> Array:
    """Return, for each cluster and column, the share of the other rows in which it is not zero."""
    present = (make_indicator(clusters, n_clusters).multiply(weights) @ csc_array(values != 0)).toarray()
    sizes = np.bincount(clusters, weights, n_clusters)[:, None]
    return ((present.sum(axis=0) - present) / np.maximum(sizes.sum() - sizes, 1)).clip(0, 1)


def _do_shares_differ(trait: Trait) -> bool:
    low, high = sorted([trait["share"], trait["share_elsewhere"]])
    return high - low >= _MIN_SHARE_GAP or high > 1.25 * low


def find_absence_traits(
    measures: Measures, rows: Array, clusters: Array, weights: Array, n_clusters: int
) -> list[list[Trait]]:
    """Return the numbers that each cluster lacks more often than the others, as the category `MISSING`."""
    traits: list[list[Trait]] = [[] for _ in range(n_clusters)]
    if not measures.is_dense:
        return traits
    sizes = np.bincount(clusters, weights, n_clusters)
    is_absent = np.isnan(measures.take_rows(rows))
    for column in np.flatnonzero(is_absent.any(axis=0)).tolist():
        absent = np.bincount(clusters, weights * is_absent[:, column], n_clusters)
        here = absent / np.maximum(sizes, 1)
        elsewhere = (absent.sum() - absent) / np.maximum(sizes.sum() - sizes, 1)
        name = measures.names[column]
        for c in np.flatnonzero((here > elsewhere + _MIN_ABSENCE_GAP) & (sizes < sizes.sum())):
            score = here[c] - elsewhere[c]
            traits[c].append(_make_trait(name, MISSING, "category", score, here[c], elsewhere[c]))
    return traits


def find_term_traits(
    column: str, kind: str, terms: "TermCounts", counts: Any, sizes: Array
) -> list[list[Trait]]:
    """Return the categories or words that are commoner in each cluster than elsewhere.

    `counts` is a CSR matrix (n_clusters, n_terms) for the clusters whose `sizes` are given.
    """
    totals = counts.sum(axis=0)
    vocabulary = terms.terms.to_numpy(zero_copy_only=False)
    if kind == "word":
        word_weights = np.where([is_stop_word(term) for term in vocabulary], _STOP_WORD_WEIGHT, 1)
    traits = []
    for cluster, size in enumerate(sizes):
        span = slice(*counts.indptr[cluster : cluster + 2])
        term_ids, n_holding = counts.indices[span], counts.data[span]
        here = n_holding / max(1, size)
        elsewhere = (totals[term_ids] - n_holding) / max(1, sizes.sum() - size)
        scores = (here - elsewhere) * ((n_holding > 1) & (size < sizes.sum()))
        if kind == "word":  # A word that is common everywhere says little, whatever the gap.
            scores *= np.abs(here - elsewhere) / (here + elsewhere) * word_weights[term_ids]
        best = np.argsort(-scores, kind="stable")[: _MAX_TERMS_COMPARED if kind == "word" else MAX_TRAITS]
        best = best[scores[best] > 0]
        if kind == "word":
            best_terms = vocabulary[term_ids[best]].tolist()
            best = best[_drop_redundant_terms(best_terms, n_holding[best], scores[best])]
        entries = zip(vocabulary[term_ids[best]], scores[best], here[best], elsewhere[best], strict=True)
        traits.append([_make_trait(column, term, kind, *figures) for term, *figures in entries])
    return traits


def keep_strongest(traits: list[Trait]) -> list[Trait]:
    traits = [trait for trait in traits if "share" not in trait or _do_shares_differ(trait)]
    return sorted(traits, key=lambda trait: (-trait["score"], -trait.get("gap", 0)))[:MAX_TRAITS]


def _make_trait(column: str, value: str, kind: str, score: float, here: float, elsewhere: float) -> Trait:
    shares = {"share": float(here), "share_elsewhere": float(elsewhere)}
    return {"column": column, "value": value, "score": round(float(score), 4), "kind": kind, **shares}


def _drop_redundant_terms(terms: list[str], counts: Array, scores: Array) -> list[int]:
    """Return the positions of the terms to keep, which are given in order of falling score.

    A phrase stands for any shorter term that is mostly found inside it.
    """
    padded = [term if is_unspaced(term) else f" {term} " for term in terms]
    uncovered: list[int] = []
    for i in sorted(range(len(terms)), key=lambda i: -len(terms[i])):
        containing = (j for j in uncovered if padded[i] in padded[j])
        shares = (min(counts[j] / counts[i], scores[j] / scores[i]) for j in containing)
        if not any(share >= _MIN_PHRASE_SHARE for share in shares):
            uncovered.append(i)
    kept = []
    seen_pairs: set[str] = set()
    for i in sorted(uncovered):
        # In a script without spaces, one word gives many runs of characters that overlap.
        pairs = find_character_pairs(terms[i]) if is_unspaced(terms[i]) else set()
        if not pairs or 2 * len(pairs & seen_pairs) < len(pairs):
            kept.append(i)
            seen_pairs |= pairs
    return kept[:MAX_TRAITS]


class _SortedColumn:
    """One column's finite values in order, so that any cluster is compared with the rest at little cost."""

    def __init__(self, values: Array, clusters: Array, weights: Array, n_clusters: int) -> None:
        order = np.argsort(values)
        order = order[np.isfinite(values[order])]
        self._values, self._clusters, self._weights = values[order], clusters[order], weights[order]
        self._cumulative = np.cumsum(self._weights)
        self._by_cluster = np.argsort(self._clusters.astype(np.min_scalar_type(n_clusters)), kind="stable")
        self._starts = np.r_[0, np.cumsum(np.bincount(self._clusters, minlength=n_clusters))]

    @cached_property
    def is_binary(self) -> bool:
        """Whether the values are 0 and 1. A model's points give those back only to within rounding."""
        return not (np.abs(np.abs(self._values - 0.5) - 0.5) > 1e-5).any() and self._values[-1] > 0.5

    def split_quartiles(self, cluster: int) -> tuple[list[Any], list[Any]]:
        """Return the quartiles of the cluster's values, and those of all the others."""
        positions = self._by_cluster[self._starts[cluster] : self._starts[cluster + 1]]
        cumulative = np.cumsum(self._weights[positions])
        here = self._values[positions[cumulative.searchsorted(_QUARTILES * cumulative[-1])]].tolist()
        if len(positions) == len(self._values):
            return here, [None] * 3
        # To find the others' quartiles among all the values, add the cluster's weight that lies below each.
        targets = _QUARTILES * (self._cumulative[-1] - cumulative[-1])
        n_below = (self._cumulative[positions] - cumulative).searchsorted(targets)
        weight_below = np.where(n_below > 0, cumulative[n_below - 1], 0)
        return here, self._values[self._cumulative.searchsorted(targets + weight_below)].tolist()

    def split_values(self, cluster: int) -> list[tuple[Array, Array]]:
        """Return the values and weights of the cluster, and those of all the others."""
        inside = self._clusters == cluster
        return [(self._values[side], self._weights[side]) for side in (inside, ~inside)]

    def compute_shares(self, cluster: int, *, of_zeros: bool) -> Trait:
        """Return the share of the values that are zero, or that are not, in the cluster and elsewhere."""
        counted = self._zero_and_nonzero_weights[0 if of_zeros else 1]
        totals = self._zero_and_nonzero_weights.sum(axis=0)
        here = counted[cluster] / (totals[cluster] or 1)
        elsewhere = (counted.sum() - counted[cluster]) / (totals.sum() - totals[cluster] or 1)
        return {"share": float(here), "share_elsewhere": float(np.clip(elsewhere, 0, 1))}

    @cached_property
    def _zero_and_nonzero_weights(self) -> Array:
        """The weight of each cluster's zeros and of its other values, with shape (2, n_clusters)."""
        is_zero = self._values < 0.5 if self.is_binary else self._values == 0
        n_clusters = len(self._starts) - 1
        return np.array(
            [np.bincount(self._clusters, self._weights * mask, n_clusters) for mask in (is_zero, ~is_zero)]
        )


def _compare_quartiles(column: _SortedColumn, cluster: int, kind: str, above: float, below: float) -> Trait:
    """Return the keys of a trait that give the quartiles here and elsewhere, and say how they differ."""
    if period := PERIODS.get(kind):
        direction = "middling"
        here, elsewhere = (_find_circular_quartiles(*side, period) for side in column.split_values(cluster))
    else:
        direction = classify_direction(above, below)
        here, elsewhere = column.split_quartiles(cluster)
        if kind == "longitude" and None not in here and here[2] - here[0] > 180:
            # The cluster lies across the meridian where the numbers wrap.
            direction = "middling"
            west = -180 if here[0] < 0 else 0
            sides = column.split_values(cluster)
            arcs = (_find_circular_quartiles(x - west, weights, 360) for x, weights in sides)
            here, elsewhere = ([None if end is None else end + west for end in arc] for arc in arcs)
        elif direction == "middling" and None not in elsewhere:
            is_wider = here[2] - here[0] > elsewhere[2] - elsewhere[0]
            direction = "extreme" if is_wider else "middling"
    return {
        "kind": "time" if kind == "time" else "number",
        "direction": direction,
        "quartiles": [to_json_number(value, kind) for value in here],
        "quartiles_elsewhere": [to_json_number(value, kind) for value in elsewhere],
    }


def compute_quartiles(values: Array, weights: Array) -> list[Any]:
    """Return the three weighted quartiles of the finite values, or three Nones if there are none."""
    finite = np.isfinite(values)
    if not finite.any():
        return [None] * 3
    cuts = np.quantile(values[finite], [0.25, 0.5, 0.75], weights=weights[finite], method="inverted_cdf")
    return cuts.astype(np.float64).tolist()


def _find_circular_quartiles(values: Array, weights: Array, period: float) -> list[Any]:
    """Return quartiles on a circle that is cut opposite the mean, so that a night runs from 22 to 2."""
    mean_angle = np.angle(np.nansum(weights * np.exp(2j * np.pi * values / period)))
    cut = period * (mean_angle / (2 * np.pi) + 0.5)
    unwrapped = compute_quartiles(values + period * (values < cut), weights)
    return [value and value % period for value in unwrapped]


def compute_separations(
    values: Any, clusters: Array, weights: Array, n_clusters: int
) -> Iterator[tuple[int, Array, Array, Array]]:
    """For each tile of columns, yield its first column and three arrays of shape (n_clusters, n_columns).

    The arrays say how far each cluster lies above the others and below them, which add up to Kuiper's
    statistic, and the gap between the means in standard deviations. `values` is dense or sparse. NaN is
    ignored.
    """
    if isinstance(values, np.ndarray):
        entries = np.full(values.shape[1], len(values))
    else:
        values = values.tocsc()
        entries = np.diff(values.indptr)
    tiles = np.cumsum(entries + n_clusters) // _TILE_ENTRIES
    edges = [*np.unique(tiles, return_index=True)[1].tolist(), len(tiles)]
    for first, stop in pairwise(edges):
        tile = csc_array(values[:, first:stop], dtype=np.float64)
        yield first, *_score_tile(tile, clusters, weights, n_clusters)


def _score_tile(tile: Any, clusters: Array, weights: Array, k: int) -> tuple[Array, Array, Array]:
    """Return `above`, `below` and `gap` for the columns of a CSC matrix, all at once.

    Each entry has a value `x`, a weight `mass`, and a group, which is `column * k + cluster`.
    """
    width = tile.shape[1]
    groups = np.repeat(np.arange(width) * k, np.diff(tile.indptr)) + clusters[tile.indices]
    mass = weights[tile.indices]
    # A group's zeros become one entry, so every group has at least that entry.
    zero_mass = np.tile(np.bincount(clusters, weights, k), width) - np.bincount(groups, mass, width * k)
    finite = np.isfinite(tile.data)
    groups = np.r_[groups[finite], np.arange(width * k)]
    x = np.r_[tile.data[finite], np.zeros(width * k)]
    mass = np.r_[mass[finite], zero_mass * (zero_mass > 1e-3)]

    # A cluster is compared with all the rows. `stretch` turns that into a comparison with the other rows.
    group_mass = np.bincount(groups, mass).reshape(width, k)
    column_mass = np.maximum(group_mass.sum(axis=1, keepdims=True), _TINY)
    others_share = 1 - group_mass / column_mass
    is_comparable = (group_mass > 0) & (others_share > 1e-12)
    stretch = np.divide(1, others_share, out=np.zeros_like(group_mass), where=is_comparable)

    # Find each column's distribution function just before and just after each value.
    order = np.argsort(x)
    order = order[_argsort_integers(groups[order] // k)]
    groups, x, mass = groups[order], x[order], mass[order]
    columns = groups // k
    is_new_value = np.r_[True, (x[1:] != x[:-1]) | (columns[1:] != columns[:-1])]
    share = mass / column_mass[columns, 0]
    value_ids = np.cumsum(is_new_value) - 1
    before, after = _accumulate_in_groups(np.bincount(value_ids, share), columns[is_new_value])
    before, after = before[value_ids], after[value_ids]

    # Find the means and the deviations. The values are scaled first, so that no square overflows.
    scale = np.maximum.reduceat(np.abs(x), np.searchsorted(columns, np.arange(width)))
    x /= np.maximum(scale, _TINY)[columns]
    x -= np.bincount(columns, share * x)[columns]
    deviation = np.sqrt(np.bincount(columns, share * x * x))[:, None]
    means = np.bincount(groups, mass * x).reshape(width, k) / np.maximum(group_mass, _TINY)

    # Find the largest gaps between each group's distribution function and its column's.
    order = _argsort_integers(groups)
    groups, before, after = groups[order], before[order], after[order]
    group_before, group_after = _accumulate_in_groups(
        mass[order] / np.maximum(group_mass, _TINY).ravel()[groups], groups
    )
    starts = np.searchsorted(groups, np.arange(width * k))
    above = np.maximum.reduceat(before - group_before, starts).clip(0).reshape(width, k)
    below = np.maximum.reduceat(group_after - after, starts).clip(0).reshape(width, k)
    return (above * stretch).T, (below * stretch).T, (means * stretch / np.maximum(deviation, _TINY)).T


def _argsort_integers(numbers: Array) -> Array:
    """Sort stably in the narrowest type. NumPy sorts up to 16 bits by radix, several times faster."""
    return np.argsort(numbers.astype(np.min_scalar_type(numbers.max())), kind="stable")


def _accumulate_in_groups(shares: Array, groups: Array) -> tuple[Array, Array]:
    """Return the running sums within each of the ascending groups, before each entry and after it."""
    before = np.cumsum(shares) - shares
    is_first = np.r_[True, groups[1:] != groups[:-1]]
    before -= before[is_first][np.cumsum(is_first) - 1]
    return before, before + shares
