"""A few words for each cluster, as in "high CD79A, CD79B, MS4A1" or "exchange rate, currency".

MERGED descriptions.brief: Names for a finished run's summary, from its stored means and its model, with no pass over the input.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping

import numpy as np

from bigfkc.descriptions.wording import (
    Trait,
    as_cell,
    character_pairs,
    direction_of,
    feature_labels,
    features_name,
    is_stop_word,
    is_unspaced,
    label,
    near,
    numbered,
    phrase,
)
from bigfkc.engine.edited import likeliest_in
from bigfkc.engine.fitted import Fitted
from bigfkc.engine.preparation import Normalise
from bigfkc.jobs.result import Result, model_at_hand
from bigfkc.metrics.statistics import thinned
from bigfkc.storage.source import PERIODS
from bigfkc.values import Array

_FAINTEST = 0.05  # a score
_PARTS, _CHARACTERS = 3, 40
_LEAST_LIFT = 2  # a word that is less than this much commoner than elsewhere is filler, in any language
_PHRASE_SHARE = 1 / 3
_STEM = 4  # characters


def names_of(traits: Mapping[int, list[Trait]]) -> dict[int, str]:
    """A different name for each cluster. Those that would share one get what tells them apart."""
    chosen = {cluster: named_traits(own) for cluster, own in traits.items()}
    names = {cluster: _joined(own) for cluster, own in chosen.items()}
    twins = defaultdict(list)
    for cluster, own in chosen.items():
        twins[frozenset(map(phrase, own))].append(cluster)
    for group in (group for parts, group in twins.items() if parts and len(group) > 1):
        offers = {cluster: _more_to_say(traits[cluster], chosen[cluster]) for cluster in group}
        holders = defaultdict(set)
        for cluster, texts in offers.items():
            for text in texts:
                holders[text].add(cluster)
        for cluster, texts in offers.items():
            names[cluster] += next((f", {text}" for text in texts if len(holders[text]) == 1), "")
    bearers = defaultdict(list)
    for cluster, name in names.items():
        bearers[name].append(cluster)
    return {c: name if len(bearers[name]) == 1 else f"{name} (cluster {c})" for c, name in names.items()}


def named_traits(traits: list[Trait]) -> list[Trait]:
    """The traits that a cluster is named by."""
    usable = list(filter(_can_name, traits))
    if not usable or usable[0]["score"] < _FAINTEST:
        return []
    best, by_words = usable[0]["score"], usable[0]["kind"] == "word"
    chosen: list[Trait] = []
    for trait in usable:
        # Words' scores fall away fast, and a topic takes several to name.
        strong = trait["score"] >= best * (0.05 if by_words and trait["kind"] == "word" else 0.6)
        if strong and not _repeats(trait, chosen):
            chosen.append(
                next((t for t in usable if _spells_out(t, trait) and not _repeats(t, chosen)), trait)
            )
    return chosen[: _PARTS if len(_joined(chosen[:_PARTS])) <= _CHARACTERS else _PARTS - 1]


def _can_name(trait: Trait) -> bool:
    if trait["kind"] != "word":
        return True
    return trait["share"] >= _LEAST_LIFT * trait["share_elsewhere"] and not is_stop_word(trait["value"])


def _spells_out(longer: Trait, trait: Trait) -> bool:
    """Whether it is a phrase that holds the trait's word in a fair share of the rows that have it."""
    if {longer["kind"], trait["kind"]} != {"word"} or longer["share"] < _PHRASE_SHARE * trait["share"]:
        return False
    return longer["value"] != trait["value"] and trait["value"] in longer["value"].split()


def _repeats(trait: Trait, chosen: list[Trait]) -> bool:
    """Whether a word or phrase shares a word, or most likely another form of one, with those chosen."""

    def stems(other: Trait) -> set[str]:
        if other["kind"] != "word":
            return set()
        term = other["value"]
        return (
            character_pairs(term)
            if is_unspaced(term)
            else {word.removesuffix("s")[:_STEM] for word in term.split()}
        )

    return any(stems(trait) & stems(other) for other in chosen)


def _more_to_say(traits: list[Trait], chosen: list[Trait]) -> list[str]:
    """A cluster's further traits, and then where it lies on the numbers that it is named by."""
    further = [t for t in traits if t not in chosen and t["score"] >= _FAINTEST and _can_name(t)]
    places = [near(trait) for trait in chosen if "quartiles" in trait and trait["value"] is None]
    strong = [trait for trait in further if trait["kind"] == "word" or trait["score"] >= 0.3]
    return [*map(phrase, strong), *places, *map(phrase, further)]


def _joined(traits: list[Trait]) -> str:
    """A direction is said once for a run of columns that share it."""
    parts, previous = [], None
    for trait in traits:
        text, direction = phrase(trait), trait.get("direction")
        leads = text == f"{direction} {label(trait)}"
        parts.append(label(trait) if leads and direction == previous else text)
        previous = direction if leads else None
    return ", ".join(parts) or "nothing stands out"


_SPREAD_ROWS, _SPREAD_VALUES = 1000, 2**19
_TRAITS = 10


def largest_names(result: Result, count: int = 5) -> dict[int, str]:
    """The names of the largest clusters by their numbers, largest first.

    They come from means, so they may differ from those of `describe`. A cluster is left out if it has no
    given name and the result has too many features to keep their means.
    """
    report, statistics = result.report, result.statistics
    largest = [
        c for c in np.argsort(-statistics.sizes, kind="stable")[:count].tolist() if statistics.sizes[c]
    ]
    given = dict(enumerate(report.get("names") or ()))
    unnamed = [cluster for cluster in largest if given.get(cluster) is None]
    has_means = statistics.feature_sums.size and not report.get("embedding")  # whose dimensions say nothing
    made = names_of(dict(_traits(result, unnamed))) if unnamed and has_means and model_at_hand(result) else {}
    return {cluster: name for cluster in largest if (name := made.get(cluster, given.get(cluster)))}


def _traits(result: Result, clusters: list[int]) -> Iterator[tuple[int, list[Trait]]]:
    fitted, statistics = result.model, result.statistics
    means, spread = fitted.feature_means(statistics.feature_means), _spread_within(fitted)
    if counts := fitted.preparation.step(Normalise):  # as if every cluster had the same depth
        means = means * counts.usual_sum / np.maximum(means.sum(axis=1, keepdims=True), 1e-30)
    names = fitted.feature_names or numbered(features_name(result.options), fitted.n_features)
    labels = feature_labels(names, on_grid=result.labels.ndim > 1)
    for cluster in clusters:
        others = statistics.weights * (np.arange(len(means)) != cluster)
        if not others.any():
            yield cluster, []
            continue
        others /= others.sum()
        gaps = np.nan_to_num((means[cluster] - means) / spread, posinf=0, neginf=0)
        # Kuiper's statistic between two normal distributions, which `describe` would measure, is near this.
        apart = np.tanh(0.43 * gaps)
        above, under = others @ apart.clip(0), others @ (-apart).clip(0)
        widest = np.abs(others @ gaps)
        traits: list[Trait] = []
        for i in np.lexsort((-widest, -(above + under).round(2)))[:_TRAITS].tolist():
            kind = fitted.kinds.get(names[i], "number")
            trait = {"column": names[i], "label": labels[i], "value": None, "score": above[i] + under[i]}
            trait["kind"] = "time" if kind == "time" else "number"
            trait["direction"] = "middling" if kind in PERIODS else direction_of(above[i], under[i])
            trait["quartiles"] = [as_cell(means[cluster, i] + z * spread[i], kind) for z in (-0.67, 0, 0.67)]
            traits += [trait | {"quartiles_elsewhere": []}] * bool(trait["score"])
        for column, levels in result.report.get("level_shares", {}).items():
            for level, shares in levels.items():
                score = (shares[cluster] or 0) - others @ np.nan_to_num(np.array(shares, float))
                traits.append({"column": column, "value": level, "kind": "category", "score": score})
        yield cluster, sorted(traits, key=lambda trait: -round(trait["score"], 2))[:_TRAITS]


def _spread_within(fitted: Fitted) -> Array:
    """Each feature's deviation inside a cluster, on a few of the model's points. NaN if it never varies."""
    points = thinned(
        fitted.raw_rows, int(np.clip(_SPREAD_VALUES // fitted.n_features, 16, _SPREAD_ROWS))
    ).points
    labels = np.unique(likeliest_in(fitted.model.briefly(points)), return_inverse=True)[1]
    rows = np.array(fitted.preparation.undone(points), np.float64)
    rows -= rows[0]
    scale = np.abs(rows).max(axis=0)
    rows /= np.where(scale > 0, scale, np.nan)  # so that no square overflows
    sums = np.zeros((labels.max() + 1, rows.shape[1]))
    np.add.at(sums, labels, rows)
    within = (rows - (sums / np.bincount(labels)[:, None])[labels]).std(axis=0)
    return scale * np.maximum(within, 0.05 * rows.std(axis=0))
