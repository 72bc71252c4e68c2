"""From samples and counts to each cluster's traits."""

from typing import TYPE_CHECKING, Any

import numpy as np

from bigfkc.descriptions.measures import Measures
from bigfkc.descriptions.separation import separations
from bigfkc.descriptions.stop_words import is_stop_word
from bigfkc.descriptions.wording import MISSING, Trait, as_cell, character_pairs, direction_of, is_unspaced
from bigfkc.storage.source import PERIODS
from bigfkc.values import Array

if TYPE_CHECKING:
    from bigfkc.descriptions.terms import TermCounts

TRAITS = 10
_LEAST_ABSENCE = 0.05  # a smaller gap between two samples may well be chance
_STOP_WORD_WEIGHT = 1 / 3
_TERMS_COMPARED = 100  # for each cluster
_PHRASE_SHARE = 0.5  # of a word's rows that a phrase must hold to stand for it
_QUANTILE_VALUES = 2**24  # that are sorted, in all, for the quartiles of the other rows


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

    traits: list[list[Trait]] = [[] for _ in range(n_clusters)]
    stride = 1 + len(rows) * n_clusters * best.shape[2] // _QUANTILE_VALUES
    for cluster, found in enumerate(traits):
        here, others = np.flatnonzero(clusters == cluster), np.flatnonzero(clusters != cluster)
        for score, gap, column, above, under in best[:, cluster].T[best[0, cluster] > 0].tolist():
            x = values[:, [int(column)]]
            x = (x if isinstance(x, np.ndarray) else x.toarray())[:, 0]
            sides = [(x[side], weights[side]) for side in (here, others[::stride])]
            trait = {"column": measures.names[int(column)], "value": None, "score": score}
            trait |= _contrast(sides, measures.kind(int(column)), above, under) | {"gap": round(gap, 4)}
            known = [(part[np.isfinite(part)], mass[np.isfinite(part)]) for part, mass in sides]
            if measures.is_dense and trait["kind"] == "number" and _is_flag(x):
                state = int(above > under)
                trait |= {"value": str(state)} | _shares([(np.rint(a) == state, mass) for a, mass in known])
            elif not measures.is_dense or {*trait["quartiles"], *trait["quartiles_elsewhere"]} == {0}:
                trait |= _shares([(part != 0, mass) for part, mass in known])
            found.append(trait)
    return traits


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


def _is_flag(values: Array) -> bool:
    """The model's own points give a flag back only to within rounding."""
    return not (np.abs(np.abs(values - 0.5) - 0.5) > 1e-5).any() and np.nanmax(values) > 0.5


def _shares(sides: list[tuple[Array, Array]]) -> Trait:
    here, elsewhere = (float(meets @ weights / (weights.sum() or 1)) for meets, weights in sides)
    return {"share": here, "share_elsewhere": elsewhere}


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


def _contrast(sides: list[tuple[Array, Array]], kind: str, above: float, under: float) -> Trait:
    """The quartiles of a cluster's values and of the others, each with its weights, and how they differ."""
    if period := PERIODS.get(kind):
        (here, elsewhere), direction = (_arc(*side, period) for side in sides), "middling"
    else:
        here, elsewhere = (quartiles(*side) for side in sides)
        direction = direction_of(above, under)
        if kind == "longitude" and None not in here and here[2] - here[0] > 180:
            # The cluster lies across the meridian where the numbers wrap.
            west, direction = (-180 if here[0] < 0 else 0), "middling"
            arcs = (_arc(values - west, weights, 360) for values, weights in sides)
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
