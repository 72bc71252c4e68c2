"""Traits, examples and figures in words for people.

MERGED descriptions.stop_words: English words that say nothing of a topic.
"""

import math
import unicodedata
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np

Trait = dict[str, Any]

MISSING = "(missing)"
LEVEL_CHARACTERS = 200
_CELLS_SHOWN = 5
_UNSPACED_SCRIPTS = ("CJK", "HIRAGANA", "KATAKANA", "THAI", "LAO", "KHMER", "MYANMAR")
_VERDICTS = {
    "clear": "The data has clear clusters: a fit on another sample would find much the same ones.",
    "weak": "The clusters are weak: a fit on another sample could divide the rows differently.",
    "none": "No real clusters were found: any shown here only cut up one mass of rows.",
}
_TIME_WORDS = {"high": "late", "low": "early"}


def features_name(options: dict[str, Any]) -> str:
    """What to call a result's clustered features if they have no names of their own."""
    columns = options["columns"] or []
    return options["array"] or (columns[0] if len(columns) == 1 else "feature")


def numbered(name: str, count: int) -> tuple[str, ...]:
    return tuple(f"{name}[{position}]" for position in range(count))


def feature_labels(names: Sequence[str], *, on_grid: bool) -> list[str]:
    """Names as a sentence can hold them, where a bare number would read as a value."""
    noun = "band" if on_grid else "column"
    return [f"{noun} {name}" if name.replace(".", "", 1).isdigit() else name for name in names]


def label(trait: Trait) -> str:
    return trait.get("label") or trait["column"]


def level_of(cell: Any) -> str:
    """The level of a category that a cell is counted as."""
    text = str(cell).lower() if isinstance(cell, bool) else "" if cell is None else str(cell)
    return text[:LEVEL_CHARACTERS] if text.strip() else MISSING


def is_unspaced(term: str) -> bool:
    """Whether its script puts no space between words."""
    return unicodedata.name(term[0], "").startswith(_UNSPACED_SCRIPTS)


def character_pairs(term: str) -> set[str]:
    return {term[i : i + 2] for i in range(len(term) - 1)}


def verdict(structure: str | None) -> str | None:
    """The report's `structure` as a sentence."""
    return _VERDICTS.get(structure or "")


def direction_of(above: float, under: float) -> str:
    """From how far a cluster's values lie above the other rows' and how far below them."""
    if min(above, under) >= 0.3 * max(above, under):
        return "middling"
    return "high" if above > under else "low"


def phrase(trait: Trait) -> str:
    column, kind = label(trait), trait["kind"]
    if trait["value"] is not None:
        return trait["value"] if kind == "word" else f"{column} = {trait['value']}"
    low, _, high = trait["quartiles"]
    if low == high and kind == "number" and "share" not in trait and low not in trait["quartiles_elsewhere"]:
        return f"{column} = {low:.10g}"
    direction = trait["direction"]
    if direction == "middling":
        return near(trait)
    return f"{_TIME_WORDS.get(direction, direction) if kind == 'time' else direction} {column}"


def near(trait: Trait) -> str:
    middle = trait["quartiles"][1]
    return f"{label(trait)} near {middle[:10] if trait['kind'] == 'time' else number(middle)}"


def as_cell(value: float | None, kind: str) -> Any:
    """A number as JSON holds it. A time is in seconds since 1970."""
    if value is None or not math.isfinite(value):
        return None
    return str(np.datetime64(round(value), "s")) if kind == "time" else value


def detail(trait: Trait) -> str:
    """The figures behind a trait."""
    if "share" in trait:
        return f"in {percent(trait['share'])}, against {percent(trait['share_elsewhere'])} elsewhere"
    here, elsewhere = (span(trait[key]) for key in ("quartiles", "quartiles_elsewhere"))
    return f"{here}, against {elsewhere} elsewhere"


def span(quartiles: list[Any]) -> str:
    """The middle half of some values, with as many digits as tell its ends apart."""
    low, _, high = quartiles
    if isinstance(low, str):
        cut = 10 if low[:10] != high[:10] else 16
        return f"{low[:cut]} to {high[:cut]}".replace("T", " ")
    if low == high:
        return number(low)
    digits = next((n for n in range(3, 12) if number(low, n) != number(high, n)), 12)
    return f"{number(low, digits)} to {number(high, digits)}"


def cells_text(example: dict[str, Any], most: int, traits: Sequence[Trait] = ()) -> str:
    """An example's values in at most so many characters: any text, and then those of the traits first."""
    places = {trait["column"]: place for place, trait in reversed(list(enumerate(traits)))}
    cells = [(name, value) for name, value in example.items() if name != "row"]
    if len(cells) == 1 and isinstance(cells[0][1], str):
        return shortened(cells[0][1], most)
    cells.sort(key=lambda cell: (not isinstance(cell[1], str), places.get(cell[0], len(traits))))
    labels = {trait["column"]: label(trait) for trait in traits}
    shown = [
        f"{labels.get(name, name)}:\u00a0{shortened(number(value), most * 2 // 3)}"
        for name, value in cells[:_CELLS_SHOWN]
    ]
    while len(shown) > 1 and len(" · ".join(shown)) > most:  # half of a number would be another number
        shown.pop()
    return shortened(" · ".join(shown), most)


def shortened(text: str, most: int) -> str:
    return text if len(text) <= most else text[: most - 1] + "…"


def number(value: Any, digits: int = 3) -> str:
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return "–"
    if not isinstance(value, int | float) or isinstance(value, bool):
        return str(value)
    return f"{value:,.0f}" if 10**digits <= abs(value) + 0.5 < 1e15 else f"{value:.{digits}g}"


def percent(share: float | None) -> str:
    if share is None:
        return number(share)
    if 0 < share < 0.00095:  # a rare cluster must not read as 0.0%
        return f"{share:.{-math.floor(math.log10(100 * share))}%}"
    return f"{share:.1%}" if 0 < share < 0.095 or 0.995 <= share < 1 else f"{share:.0%}"


def area(square_metres: float) -> str:
    size, unit = next(
        pair for pair in ((1e6, "km²"), (1e4, "ha"), (1, "m²")) if max(1, square_metres) >= pair[0]
    )
    return f"{number(square_metres / size)} {unit}"


# scikit-learn lists these, but each can be what a text is about.
_TOPICAL = (
    "amount bill bottom call cry detail empty fill fire front full interest mill move name side system top"
)
_UNLISTED = "did does doing got having just using want"
_CONTRACTIONS = ("n't", "'s", "'m", "'ve", "'d", "'ll", "'re")
_PARTICLES = frozenset(["back", "down", "off", "out", "up"])


def is_stop_word(word: str, *, ends_phrase: bool = False) -> bool:
    """A particle, as in "top up", is part of the meaning at the end of a phrase."""
    if ends_phrase and word in _PARTICLES:
        return False
    return word in stop_words() or word.endswith(_CONTRACTIONS)


@cache
def stop_words() -> frozenset[str]:
    from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS

    return (ENGLISH_STOP_WORDS - set(_TOPICAL.split())) | set(_UNLISTED.split())
