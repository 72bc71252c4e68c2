"""A few words for each cluster, as in "high CD79A, CD79B, MS4A1" or "exchange rate, currency"."""

from collections import defaultdict
from collections.abc import Mapping

from bigfkc.descriptions.stop_words import is_stop_word
from bigfkc.descriptions.wording import Trait, character_pairs, is_unspaced, label, near, phrase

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
