"""Naming each cluster by its traits, in a few words such as "high CD79A, MS4A1" or "exchange rate, fee"."""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping

from bigfkc.descriptions.wording import (
    Trait,
    find_character_pairs,
    format_median,
    format_trait,
    get_trait_label,
    is_stop_word,
    is_unspaced,
)

# Tells whether enough of one cluster's rows have all of some traits for those to share a name.
JointTest = Callable[[list[Trait]], bool]

_MIN_SCORE = 0.05
_STRONG_SCORE = 0.3
_MIN_SCORE_RATIO = 0.6  # to the best trait's score
_MIN_WORD_SCORE_RATIO = 0.05  # Words' scores fall away fast, and a topic takes several words to name.
_MAX_NAME_TRAITS = 3
_MAX_NAME_CHARACTERS = 40  # A longer name has one trait fewer.
_MIN_LIFT = 2  # A word that is not this many times commoner than elsewhere is filler, in any language.
_MIN_PHRASE_SHARE = 1 / 3  # of a word's rows, which a phrase must hold to replace the word
_STEM_CHARACTERS = 4


def name_clusters(traits: Mapping[int, list[Trait]], tests: Mapping[int, JointTest]) -> dict[int, str]:
    """Give each cluster a different name. Clusters that would share one also get what tells them apart."""
    chosen = {cluster: choose_name_traits(traits[cluster], tests[cluster]) for cluster in traits}
    names = {cluster: _join_traits(in_name) for cluster, in_name in chosen.items()}
    namesakes = defaultdict(list)
    for cluster, in_name in chosen.items():
        namesakes[frozenset(map(format_trait, in_name))].append(cluster)
    for phrases, clusters in namesakes.items():
        if not phrases or len(clusters) == 1:
            continue
        additions = {
            cluster: _list_additions(traits[cluster], chosen[cluster], tests[cluster]) for cluster in clusters
        }
        n_clusters_with = Counter(text for texts in additions.values() for text in set(texts))
        for cluster, texts in additions.items():
            names[cluster] += next((f", {text}" for text in texts if n_clusters_with[text] == 1), "")
    n_uses = Counter(names.values())
    return {c: name if n_uses[name] == 1 else f"{name} (cluster {c})" for c, name in names.items()}


def choose_name_traits(traits: list[Trait], go_together: JointTest) -> list[Trait]:
    """Return the traits that a cluster is named by. `traits` is in order of falling score."""
    usable = list(filter(_is_fit_for_name, traits))
    if not usable or usable[0]["score"] < _MIN_SCORE:
        return []
    best = usable[0]
    chosen: list[Trait] = []
    for trait in usable:
        ratio = _MIN_WORD_SCORE_RATIO if best["kind"] == trait["kind"] == "word" else _MIN_SCORE_RATIO
        if trait["score"] < best["score"] * ratio or _has_shared_stem(trait, chosen):
            continue
        if len(chosen) < _MAX_NAME_TRAITS and go_together([*chosen, trait]):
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


def _list_additions(traits: list[Trait], chosen: list[Trait], go_together: JointTest) -> list[str]:
    """List what a name could add, best first: strong further traits, its numbers' medians, weak traits."""
    further = [t for t in traits if t not in chosen and t["score"] >= _MIN_SCORE and _is_fit_for_name(t)]
    further = [trait for trait in further if go_together([*chosen, trait])]
    strong = [trait for trait in further if trait["kind"] == "word" or trait["score"] >= _STRONG_SCORE]
    medians = [format_median(trait) for trait in chosen if "quartiles" in trait and trait["value"] is None]
    return [*map(format_trait, strong), *medians, *map(format_trait, further)]


def _join_traits(traits: list[Trait]) -> str:
    """Join traits into a name. A direction is said once for a run of columns that share it."""
    by_subject: dict[object, list[Trait]] = {}  # A row has only one of a column's categories.
    for trait in traits:
        by_subject.setdefault(trait["column"] if trait["kind"] == "category" else id(trait), []).append(trait)
    parts = []
    previous_direction = None
    for trait, *alternatives in by_subject.values():
        text = " or ".join([format_trait(trait), *(other["value"] for other in alternatives)])
        label = get_trait_label(trait)
        direction = trait.get("direction")
        starts_with_direction = text == f"{direction} {label}"
        parts.append(label if starts_with_direction and direction == previous_direction else text)
        previous_direction = direction if starts_with_direction else None
    return ", ".join(parts) or "nothing stands out"
