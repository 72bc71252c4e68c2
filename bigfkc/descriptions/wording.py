"""Traits, examples and figures in words for people."""

import math
from collections.abc import Sequence
from typing import Any

Trait = dict[str, Any]

MISSING = "(missing)"
_FAINTEST_NAME = 0.05  # a score
_NAME_CHARACTERS, _CELLS_SHOWN = 40, 5
_TIME_WORDS = {"high": "late", "low": "early"}


def phrase(trait: Trait) -> str:
    column, kind = trait["column"], trait["kind"]
    if kind in ("word", "category"):
        return trait["value"] if kind == "word" else f"{column} = {trait['value']}"
    low, middle, high = trait["quartiles"]
    if low == high and kind == "number" and "share" not in trait and low not in trait["quartiles_elsewhere"]:
        return f"{column} = {low:.10g}"
    direction = trait["direction"]
    if direction == "middling":
        return f"{column} near {middle[:10] if kind == 'time' else number(middle)}"
    return f"{_TIME_WORDS.get(direction, direction) if kind == 'time' else direction} {column}"


def name_of(traits: list[Trait]) -> str:
    """A few words for a cluster, as in "high CD79A, CD79B, MS4A1" or "pin, blocked, times"."""
    if not traits or traits[0]["score"] < _FAINTEST_NAME:
        return "nothing stands out"
    best, by_words = traits[0]["score"], traits[0]["kind"] == "word"
    parts: list[str] = []
    previous = None
    for trait in traits:
        # Words' scores fall away fast, and a topic takes several to name.
        if trait["score"] < best * (0.05 if by_words and trait["kind"] == "word" else 0.6):
            continue
        text, direction = phrase(trait), trait.get("direction")
        if trait["kind"] == "word" and any(text[:4] == part[:4] for part in parts):
            continue  # most likely another form of the same word
        leads = text == f"{direction} {trait['column']}"
        parts.append(trait["column"] if leads and direction == previous else text)
        previous = direction if leads else None
    return ", ".join(parts[: 3 if len(", ".join(parts[:3])) <= _NAME_CHARACTERS else 2])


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
    shown = [
        f"{name}:\u00a0{shortened(number(value), most * 2 // 3)}" for name, value in cells[:_CELLS_SHOWN]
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


def percent(share: float) -> str:
    return f"{share:.1%}" if 0 < share < 0.095 or 0.995 <= share < 1 else f"{share:.0%}"


def area(square_metres: float) -> str:
    size, unit = next(
        pair for pair in ((1e6, "km²"), (1e4, "ha"), (1, "m²")) if max(1, square_metres) >= pair[0]
    )
    return f"{number(square_metres / size)} {unit}"
