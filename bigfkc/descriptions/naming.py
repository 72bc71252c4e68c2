"""Naming each cluster in a few words, such as "high CD79A, CD79B, MS4A1" or "exchange rate, currency".

Names are made of traits. For the summary of a finished run, the traits are estimated from the result's stored
means and its model, with no pass over the input.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping

import numpy as np

from bigfkc.descriptions.wording import (
    MAX_TRAITS,
    Trait,
    choose_feature_prefix,
    classify_direction,
    find_character_pairs,
    format_median,
    format_trait,
    get_trait_label,
    is_stop_word,
    is_unspaced,
    make_feature_labels,
    make_feature_names,
    to_json_number,
)
from bigfkc.engine.edited import find_likeliest_clusters
from bigfkc.engine.fitted import Fitted
from bigfkc.engine.preparation import Normalise
from bigfkc.jobs.result import Result, load_model_if_available
from bigfkc.metrics.statistics import thin_sample
from bigfkc.storage.source import PERIODS
from bigfkc.values import Array

_MIN_SCORE = 0.05
_STRONG_SCORE = 0.3
_MIN_SCORE_RATIO = 0.6  # to the best trait's score
_MIN_WORD_SCORE_RATIO = 0.05  # Words' scores fall away fast, and a topic takes several words to name.
_MAX_NAME_TRAITS = 3
_MAX_NAME_CHARACTERS = 40  # A longer name has one trait fewer.
_MIN_LIFT = 2  # A word that is not this many times commoner than elsewhere is filler, in any language.
_MIN_PHRASE_SHARE = 1 / 3  # of a word's rows, which a phrase must hold to replace the word
_STEM_CHARACTERS = 4
_MIN_SPREAD_POINTS, _MAX_SPREAD_POINTS = 16, 1000
_MAX_SPREAD_VALUES = 2**19
_NORMAL_QUARTILES = (-0.67, 0, 0.67)


def name_clusters(traits: Mapping[int, list[Trait]]) -> dict[int, str]:
    """Give each cluster a different name. Clusters that would share one also get what tells them apart."""
    chosen = {cluster: choose_name_traits(cluster_traits) for cluster, cluster_traits in traits.items()}
    names = {cluster: _join_traits(in_name) for cluster, in_name in chosen.items()}
    namesakes = defaultdict(list)
    for cluster, in_name in chosen.items():
        namesakes[frozenset(map(format_trait, in_name))].append(cluster)
    for phrases, clusters in namesakes.items():
        if not phrases or len(clusters) == 1:
            continue
        additions = {cluster: _list_additions(traits[cluster], chosen[cluster]) for cluster in clusters}
        n_clusters_with = Counter(text for texts in additions.values() for text in set(texts))
        for cluster, texts in additions.items():
            names[cluster] += next((f", {text}" for text in texts if n_clusters_with[text] == 1), "")
    n_uses = Counter(names.values())
    return {c: name if n_uses[name] == 1 else f"{name} (cluster {c})" for c, name in names.items()}


def choose_name_traits(traits: list[Trait]) -> list[Trait]:
    """Return the traits that a cluster is named by. `traits` is in order of falling score."""
    usable = list(filter(_is_fit_for_name, traits))
    if not usable or usable[0]["score"] < _MIN_SCORE:
        return []
    best = usable[0]
    chosen: list[Trait] = []
    for trait in usable:
        ratio = _MIN_WORD_SCORE_RATIO if best["kind"] == trait["kind"] == "word" else _MIN_SCORE_RATIO
        if trait["score"] >= best["score"] * ratio and not _has_shared_stem(trait, chosen):
            fuller = (t for t in usable if _is_fuller_phrase(t, trait) and not _has_shared_stem(t, chosen))
            chosen.append(next(fuller, trait))
    is_short = len(_join_traits(chosen[:_MAX_NAME_TRAITS])) <= _MAX_NAME_CHARACTERS
    return chosen[: _MAX_NAME_TRAITS if is_short else _MAX_NAME_TRAITS - 1]


def _is_fit_for_name(trait: Trait) -> bool:
    if trait["kind"] != "word":
        return True
    return trait["share"] >= _MIN_LIFT * trait["share_elsewhere"] and not is_stop_word(trait["value"])


def _is_fuller_phrase(longer: Trait, trait: Trait) -> bool:
    """Return whether `longer` is a phrase that holds the trait's word, in a fair share of the word's rows."""
    if {longer["kind"], trait["kind"]} != {"word"} or longer["share"] < _MIN_PHRASE_SHARE * trait["share"]:
        return False
    return longer["value"] != trait["value"] and trait["value"] in longer["value"].split()


def _has_shared_stem(trait: Trait, chosen: list[Trait]) -> bool:
    """Return whether a word or phrase shares a word, or most likely a form of one, with those chosen."""
    return any(_find_stems(trait) & _find_stems(other) for other in chosen)


def _find_stems(trait: Trait) -> set[str]:
    if trait["kind"] != "word":
        return set()
    term = trait["value"]
    if is_unspaced(term):
        return find_character_pairs(term)
    return {word.removesuffix("s")[:_STEM_CHARACTERS] for word in term.split()}


def _list_additions(traits: list[Trait], chosen: list[Trait]) -> list[str]:
    """List what a name could add, best first: strong further traits, its numbers' medians, weak traits."""
    further = [t for t in traits if t not in chosen and t["score"] >= _MIN_SCORE and _is_fit_for_name(t)]
    strong = [trait for trait in further if trait["kind"] == "word" or trait["score"] >= _STRONG_SCORE]
    medians = [format_median(trait) for trait in chosen if "quartiles" in trait and trait["value"] is None]
    return [*map(format_trait, strong), *medians, *map(format_trait, further)]


def _join_traits(traits: list[Trait]) -> str:
    """Join traits into a name. A direction is said once for a run of columns that share it."""
    parts = []
    previous_direction = None
    for trait in traits:
        text = format_trait(trait)
        label = get_trait_label(trait)
        direction = trait.get("direction")
        starts_with_direction = text == f"{direction} {label}"
        parts.append(label if starts_with_direction and direction == previous_direction else text)
        previous_direction = direction if starts_with_direction else None
    return ", ".join(parts) or "nothing stands out"


def name_largest_clusters(result: Result, count: int = 5) -> dict[int, str]:
    """Return the names of the largest clusters by their numbers, largest first.

    They come from means, so they may differ from those of `describe`. A cluster is left out if it has no
    given name and the result has too many features to keep their means.
    """
    report, statistics = result.report, result.statistics
    by_size = np.argsort(-statistics.sizes, kind="stable")[:count].tolist()
    largest = [cluster for cluster in by_size if statistics.sizes[cluster]]
    names = dict(enumerate(report.get("names") or ()))
    unnamed = [cluster for cluster in largest if names.get(cluster) is None]
    # An embedding's dimensions would mean nothing to a reader.
    has_means = statistics.feature_sums.size and not report.get("embedding")
    if unnamed and has_means and load_model_if_available(result):
        names |= name_clusters(dict(_estimate_traits(result, unnamed)))
    return {cluster: names[cluster] for cluster in largest if names.get(cluster)}


def _estimate_traits(result: Result, clusters: list[int]) -> Iterator[tuple[int, list[Trait]]]:
    """Yield each of these clusters with its traits, as if its features were normal about their means."""
    fitted, statistics = result.model, result.statistics
    means = fitted.feature_means(statistics.feature_means)
    spread = _estimate_spread(fitted)
    if normalise := fitted.preparation.find_step(Normalise):  # Give every cluster the same depth of counts.
        means = means * normalise.usual_sum / np.maximum(means.sum(axis=1, keepdims=True), 1e-30)
    prefix = choose_feature_prefix(result.options)
    names = fitted.feature_names or make_feature_names(prefix, fitted.n_features)
    labels = make_feature_labels(names, on_grid=result.labels.ndim > 1)
    for cluster in clusters:
        other_weights = statistics.weights * (np.arange(len(means)) != cluster)
        if not other_weights.any():
            yield cluster, []
            continue
        other_weights /= other_weights.sum()
        gaps = np.nan_to_num((means[cluster] - means) / spread, posinf=0, neginf=0)
        # This is close to Kuiper's statistic between two normal distributions, which `describe` measures.
        separation = np.tanh(0.43 * gaps)
        above = other_weights @ separation.clip(0)
        below = other_weights @ (-separation).clip(0)
        mean_gaps = np.abs(other_weights @ gaps)

        traits: list[Trait] = []
        for i in np.lexsort((-mean_gaps, -(above + below).round(2)))[:MAX_TRAITS].tolist():
            kind = fitted.kinds.get(names[i], "number")
            trait = {"column": names[i], "label": labels[i], "value": None, "score": above[i] + below[i]}
            trait["kind"] = "time" if kind == "time" else "number"
            trait["direction"] = "middling" if kind in PERIODS else classify_direction(above[i], below[i])
            trait["quartiles"] = [
                to_json_number(means[cluster, i] + z * spread[i], kind) for z in _NORMAL_QUARTILES
            ]
            trait["quartiles_elsewhere"] = []
            if trait["score"]:
                traits.append(trait)
        for column, categories in result.report.get("level_shares", {}).items():
            for category, shares in categories.items():
                score = (shares[cluster] or 0) - other_weights @ np.nan_to_num(np.array(shares, float))
                traits.append({"column": column, "value": category, "kind": "category", "score": score})
        yield cluster, sorted(traits, key=lambda trait: -round(trait["score"], 2))[:MAX_TRAITS]


def _estimate_spread(fitted: Fitted) -> Array:
    """Return each feature's deviation within clusters, from a few of the model's points. NaN if constant."""
    n_points = int(np.clip(_MAX_SPREAD_VALUES // fitted.n_features, _MIN_SPREAD_POINTS, _MAX_SPREAD_POINTS))
    points = thin_sample(fitted.raw_rows, n_points).points
    _, labels = np.unique(find_likeliest_clusters(fitted.model.briefly(points)), return_inverse=True)
    rows = np.array(fitted.preparation.inverse_transform(points), np.float64)
    rows -= rows[0]
    scale = np.abs(rows).max(axis=0)
    rows /= np.where(scale > 0, scale, np.nan)  # so that no square overflows
    sums = np.zeros((labels.max() + 1, rows.shape[1]))
    np.add.at(sums, labels, rows)
    means = sums / np.bincount(labels)[:, None]
    within = (rows - means[labels]).std(axis=0)
    return scale * np.maximum(within, 0.05 * rows.std(axis=0))
