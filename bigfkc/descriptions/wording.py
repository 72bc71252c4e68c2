"""Traits, examples and figures in words for people."""

import math
from typing import Any

Trait = dict[str, Any]

_FAINTEST_NAME = 0.05  # a score


def phrase(trait: Trait) -> str:
    column, kind = trait["column"], trait["kind"]
    if kind in ("word", "category"):
        return trait["value"] if kind == "word" else f"{column} = {trait['value']}"
    low, _, high = trait["quartiles"]
    if low == high and kind == "number" and "share" not in trait and low not in trait["quartiles_elsewhere"]:
        return f"{column} = {low:.10g}"
    words = {"high": "late", "low": "early"} if kind == "time" else {}
    return f"{words.get(trait['direction'], trait['direction'])} {column}"


def name_of(traits: list[Trait]) -> str:
    """A few words for a cluster."""
    if not traits or traits[0]["score"] < _FAINTEST_NAME:
        return "nothing stands out"
    words = traits[0]["kind"] == "word"
    telling = [
        trait for trait in traits[:3] if trait["score"] >= (0.25 if words else 0.6) * traits[0]["score"]
    ]
    return ", ".join(map(phrase, telling))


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


def cells_text(example: dict[str, Any], most: int) -> str:
    """An example's values on one line of at most so many characters."""
    cells = {name: value for name, value in example.items() if name != "row"}
    if len(cells) == 1 and isinstance(only := next(iter(cells.values())), str):
        return shortened(only, most)
    return shortened(" · ".join(f"{name} {number(value)}" for name, value in cells.items()), most)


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
