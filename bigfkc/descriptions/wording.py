"""Formatting traits, examples and figures for people to read, and the English stop words."""

import math
import unicodedata
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np

Trait = dict[str, Any]  # docs/describe.md lists the keys

MISSING = "(missing)"
MAX_TRAITS = 10  # for each cluster
MAX_CATEGORY_CHARACTERS = 200
FIRM_STABILITY = 0.75  # of a cluster that another sample would find again
_MAX_CELLS_SHOWN = 5
_DATE_LENGTH = len("2000-01-01")
_MINUTE_LENGTH = len("2000-01-01T00:00")
_UNSPACED_SCRIPTS = ("CJK", "HIRAGANA", "KATAKANA", "THAI", "LAO", "KHMER", "MYANMAR")
_TIME_DIRECTIONS = {"high": "late", "low": "early"}

# scikit-learn lists these as stop words, but each can be what a text is about.
_TOPICAL_WORDS = (
    "amount bill bottom call cry detail empty fill fire front full interest mill move name side system top"
)
_EXTRA_STOP_WORDS = "did does doing got having just using want"
_CONTRACTIONS = ("n't", "'s", "'m", "'ve", "'d", "'ll", "'re")
_PARTICLES = frozenset(["back", "down", "off", "out", "up"])


def format_trait(trait: Trait) -> str:
    """Put a trait in a few words, such as "high income" or "plan = gold"."""
    column = get_trait_label(trait)
    kind = trait["kind"]
    if trait["value"] is not None:
        return trait["value"] if kind == "word" else f"{column} = {trait['value']}"
    low, _, high = trait["quartiles"]
    if low == high and kind == "number" and "share" not in trait and low not in trait["quartiles_elsewhere"]:
        return f"{column} = {low:.10g}"
    direction = trait["direction"]
    if direction == "middling":
        return format_median(trait)
    if kind == "time":
        direction = _TIME_DIRECTIONS.get(direction, direction)
    return f"{direction} {column}"


def format_median(trait: Trait) -> str:
    median = trait["quartiles"][1]
    text = median[:_DATE_LENGTH] if trait["kind"] == "time" else format_number(median)
    return f"{get_trait_label(trait)} near {text}"


def format_trait_figures(trait: Trait) -> str:
    """Give the figures behind a trait, in the cluster and elsewhere."""
    if "share" in trait:
        here, elsewhere = format_percent(trait["share"]), format_percent(trait["share_elsewhere"])
        return f"in {here}, against {elsewhere} elsewhere"
    here = _format_range(trait["quartiles"])
    elsewhere = _format_range(trait["quartiles_elsewhere"])
    return f"{here}, against {elsewhere} elsewhere"


def _format_range(quartiles: list[Any]) -> str:
    """Format the interquartile range with enough digits to tell its ends apart."""
    low, _, high = quartiles
    if isinstance(low, str):
        length = _MINUTE_LENGTH if low[:_DATE_LENGTH] == high[:_DATE_LENGTH] else _DATE_LENGTH
        return f"{low[:length]} to {high[:length]}".replace("T", " ")
    if low == high:
        return format_number(low)
    digits = count_distinguishing_digits([low, high])
    return f"{format_number(low, digits)} to {format_number(high, digits)}"


def format_example(example: dict[str, Any], max_length: int, traits: Sequence[Trait] = ()) -> str:
    """Format an example's values in `max_length` characters: text first, and then the traits' columns."""
    cells = [(name, value) for name, value in example.items() if name != "row"]
    if len(cells) == 1 and isinstance(cells[0][1], str):
        return shorten(cells[0][1], max_length)
    ranks: dict[str, int] = {}
    for rank, trait in enumerate(traits):
        ranks.setdefault(trait["column"], rank)
    cells.sort(key=lambda cell: (not isinstance(cell[1], str), ranks.get(cell[0], len(traits))))
    labels = {trait["column"]: get_trait_label(trait) for trait in traits}
    shown = [
        f"{labels.get(name, name)}:\u00a0{shorten(format_number(value), max_length * 2 // 3)}"
        for name, value in cells[:_MAX_CELLS_SHOWN]
    ]
    # Drop whole cells, because a number that is cut short would read as another number.
    while len(shown) > 1 and len(" · ".join(shown)) > max_length:
        shown.pop()
    return shorten(" · ".join(shown), max_length)


def format_verdict(
    structure: str | None, stabilities: Sequence[float | None], sizes: Sequence[int]
) -> str | None:
    """Say how many of the clusters are firm, and what share of the rows those hold."""
    if structure == "none":
        return "No real clusters were found: any shown here only cut up one mass of rows."
    judged = [
        (value, size) for value, size in zip(stabilities, sizes, strict=False) if size and value is not None
    ]
    if not judged:
        return {
            "clear": "The data has clear clusters: a fit on another sample would find much the same ones.",
            "weak": "The groups in the data overlap, so these clusters are one of several ways to divide it.",
        }.get(structure or "")
    firm = [size for value, size in judged if value >= FIRM_STABILITY]
    n_clusters = sum(size > 0 for size in sizes)
    verbs = "is firm, and holds" if len(firm) == 1 else "are firm, and hold"
    share = format_percent(sum(firm) / sum(sizes))
    sentences = [
        f"{len(firm):,} of {n_clusters:,} clusters {verbs} {share} of the rows.",
        "A firm cluster is one that a fit on another sample would find again.",
    ]
    if len(judged) < n_clusters:
        sentences.append(f"The fit has no figure for {n_clusters - len(judged):,} of the clusters.")
    return " ".join(sentences)


def classify_direction(above: float, below: float) -> str:
    """Name a cluster's place on a scale, from how far its values lie above and below the other rows'."""
    if min(above, below) >= 0.3 * max(above, below):
        return "middling"
    return "high" if above > below else "low"


def get_trait_label(trait: Trait) -> str:
    return trait.get("label") or trait["column"]


def choose_feature_prefix(options: dict[str, Any]) -> str:
    """Return what to call a result's clustered features if they have no names."""
    columns = options["columns"] or []
    return options["array"] or (columns[0] if len(columns) == 1 else "feature")


def make_feature_names(prefix: str, count: int) -> tuple[str, ...]:
    return tuple(f"{prefix}[{position}]" for position in range(count))


def make_feature_labels(names: Sequence[str], *, on_grid: bool) -> list[str]:
    """Put a noun before each name that is a bare number, which in a sentence would read as a value."""
    noun = "band" if on_grid else "column"
    return [f"{noun} {name}" if name.replace(".", "", 1).isdigit() else name for name in names]


def to_category(cell: Any) -> str:
    """Return the category that a cell is counted as."""
    if cell is None:
        return MISSING
    text = str(cell).lower() if isinstance(cell, bool) else str(cell)
    return text[:MAX_CATEGORY_CHARACTERS] if text.strip() else MISSING


def to_json_number(value: float | None, kind: str) -> Any:
    """Convert a number for JSON. A time is given in seconds since 1970, and becomes an ISO string."""
    if value is None or not math.isfinite(value):
        return None
    return str(np.datetime64(round(value), "s")) if kind == "time" else value


def shorten(text: str, max_length: int) -> str:
    return text if len(text) <= max_length else text[: max_length - 1] + "…"


def format_number(value: Any, digits: int = 3) -> str:
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return "–"
    if not isinstance(value, int | float) or isinstance(value, bool):
        return str(value)
    return f"{value:,.0f}" if 10**digits <= abs(value) + 0.5 < 1e15 else f"{value:.{digits}g}"


def count_distinguishing_digits(values: Sequence[float]) -> int:
    """Return the fewest digits, from 3 to 12, at which `format_number` tells these values apart."""
    for digits in range(3, 12):
        if len({format_number(value, digits) for value in values}) == len(values):
            return digits
    return 12


def format_percent(share: float | None) -> str:
    if share is None:
        return format_number(share)
    if 0 < share < 0.00095:  # A rare cluster must not read as 0.0%.
        return f"{share:.{-math.floor(math.log10(100 * share))}%}"
    return f"{share:.1%}" if 0 < share < 0.095 or 0.995 <= share < 1 else f"{share:.0%}"


def format_area(square_metres: float) -> str:
    for size, unit in ((1e6, "km²"), (1e4, "ha")):
        if square_metres >= size:
            return f"{format_number(square_metres / size)} {unit}"
    return f"{format_number(square_metres)} m²"


def is_unspaced(term: str) -> bool:
    """Return whether the term is in a script that puts no space between words."""
    return unicodedata.name(term[0], "").startswith(_UNSPACED_SCRIPTS)


def find_character_pairs(term: str) -> set[str]:
    return {term[i : i + 2] for i in range(len(term) - 1)}


def is_stop_word(word: str, *, ends_phrase: bool = False) -> bool:
    """Return whether the word carries no meaning. A particle does at the end of a phrase, as in "top up"."""
    if ends_phrase and word in _PARTICLES:
        return False
    return word in _load_stop_words() or word.endswith(_CONTRACTIONS)


@cache
def _load_stop_words() -> frozenset[str]:
    from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS

    return (ENGLISH_STOP_WORDS - set(_TOPICAL_WORDS.split())) | set(_EXTRA_STOP_WORDS.split())
