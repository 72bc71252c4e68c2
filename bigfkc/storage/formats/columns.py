"""Finding the columns, variables or genes that the user named."""

import unicodedata
from collections import Counter
from collections.abc import Sequence
from typing import Any

from bigfkc.errors import InputError, unknown_name


def positions(wanted: Sequence[str], known: Sequence[str], kind: str = "column") -> list[int]:
    """Where each name is. Letter case and surrounding spaces count only where they tell two names apart."""
    if not wanted:
        raise InputError(f"No {kind} is named. Name at least one, or leave --columns out.")
    exact: dict[str, list[int]] = {}
    loose: dict[str, list[int]] = {}
    for position, name in enumerate(known):
        exact.setdefault(name, []).append(position)
        loose.setdefault(folded(name), []).append(position)
    if list(wanted) == list(known):
        return list(range(len(known)))  # gene names repeat, and `predict` asks for them all
    found = []
    for name in map(str, wanted):
        matches = exact.get(name) or loose.get(folded(name))
        if not matches:
            raise unknown_name(kind, name, known)
        if len(matches) > 1:
            raise InputError(f"{len(matches)} {kind}s are called {name!r}. Give each a name of its own.")
        found.append(matches[0])
    if twice := [known[position] for position, count in Counter(found).items() if count > 1]:
        raise InputError(f"The {kind} {twice[0]!r} is named twice. Name it once.")
    return found


def distinct(names: Sequence[str]) -> list[str]:
    """Names for a table's columns: `column3` for a third that has none, `a_1` for a second `a`."""
    taken: dict[str, None] = {}
    for position, name in enumerate(names):
        unique = stem = name or f"column{position + 1}"
        repeat = 0
        while unique in taken:
            unique = f"{stem}_{(repeat := repeat + 1)}"
        taken[unique] = None
    return list(taken)


def is_named_frame(data: Any) -> bool:
    """Whether it has columns with names, unlike an array, or a frame that was made from one."""
    return hasattr(data, "columns") and all(isinstance(name, str) for name in data.columns)


def declares_other_kinds(frame: Any) -> bool:
    """Whether a pandas or polars frame has a column whose type says that it holds no numbers."""
    kinds = ("categor", "enum", "str", "large_str", "dictionary", "date", "time", "duration")
    return any(str(dtype).lower().startswith(kinds) for dtype in getattr(frame, "dtypes", ()))


def folded(name: str) -> str:
    return unicodedata.normalize("NFC", name).strip().casefold()
