"""Finding the columns that the user named, and choosing them when none are."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from bigfkc.errors import InputError, listing, unknown_name
from bigfkc.storage.source import Selection
from bigfkc.values import Array

ID_NAME = re.compile(r"(.*[\W_])?(id|idx|index|key)|row([\W_]?(id|no|number))?|unnamed: \d+|#", re.IGNORECASE)


@dataclass(frozen=True, eq=False)
class Column:
    name: str
    kind: Literal["number", "list", "other"]
    first: Array | None = None  # the first values of a column of numbers
    doubt: str | None = None  # why the user may have expected this column to be taken


@dataclass(frozen=True)
class Choice:
    names: tuple[str, ...]
    is_table: bool  # of measures in different units, unlike the entries of a list column
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()

    @property
    def described(self) -> dict[str, Any]:
        """Fields of the layout."""
        return {
            "feature_names": self.names if self.is_table else None,
            "default_scale": "standard" if self.is_table else "none",
            "notes": self.notes,
            "warnings": self.warnings,
        }


def positions(wanted: Sequence[str], known: Sequence[str], kind: str = "column") -> list[int]:
    """Where each name is. Letter case and surrounding spaces count only where they tell two names apart."""
    if not wanted:
        raise InputError(f"No {kind} is named. Name at least one, or leave --columns out.")
    exact: dict[str, list[int]] = {}
    loose: dict[str, list[int]] = {}
    for position, name in enumerate(known):
        exact.setdefault(name, []).append(position)
        loose.setdefault(_folded(name), []).append(position)
    if list(wanted) == list(known):
        return list(range(len(known)))  # gene names repeat, and `predict` asks for them all
    found = []
    for name in map(str, wanted):
        matches = exact.get(name) or loose.get(_folded(name))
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


def choose_columns(columns: Sequence[Column], selection: Selection, table: str) -> Choice:
    if selection.feature_dim is not None:
        raise InputError(f"{table} is a table, so --feature-dim does not apply. Use --columns.")
    names = [column.name for column in columns]
    wanted = selection.columns if selection.array is None else (selection.array, *(selection.columns or ()))
    if wanted is not None:
        chosen = [columns[position] for position in positions(wanted, names)]
        return Choice(tuple(c.name for c in chosen), all(c.kind != "list" for c in chosen))
    if selection.weights is not None:
        (weights,) = positions([selection.weights], names, "weights column")
        columns = [*columns[:weights], *columns[weights + 1 :]]
    lists = [column.name for column in columns if column.kind == "list"]
    if len(lists) > 1:
        raise InputError(f"{table} has several list columns: {listing(lists)}. Choose with --columns.")
    if lists:
        return Choice((lists[0],), False, (f"Using the list column {lists[0]}; --columns chooses others.",))
    return _numeric_columns(columns, table)


def _numeric_columns(columns: Sequence[Column], table: str) -> Choice:
    numeric = [column for column in columns if column.kind == "number"]
    others = listing(column.name for column in columns if column.kind != "number")
    doubts = [f"The column {c.name!r} is left out: {c.doubt}." for c in columns if c.doubt]
    if not numeric:
        raise InputError(
            " ".join([f"{table} has no numeric column. Its columns are: {others or 'none'}.", *doubts[:3]])
            + " Give it columns that hold only numbers; in text, separate them by commas, semicolons or tabs."
        )
    names = tuple(column.name for column in numeric)
    note = f"Using the numeric columns {listing(names)}." + (f" Left out: {others}." if others else "")
    ids = [
        f"The column {column.name!r} looks like a row id, which would distort the clusters. "
        "Name the columns to use with --columns."
        for column in numeric
        if _looks_like_id(column)
    ]
    return Choice(names, True, (note,), (*ids, *doubts))


def _looks_like_id(column: Column) -> bool:
    if column.first is None:
        return False
    values = np.asarray(column.first, np.float64)
    values = values[np.isfinite(values)]
    if len(values) < 3 or (values != values.round()).any():
        return False
    steps = np.diff(values)
    named = ID_NAME.fullmatch(column.name) or column.name.endswith(("ID", "Id"))
    counts_up = (steps == 1).mean() > 0.9 or (len(values) >= 50 and (steps > 0).all())
    return bool(counts_up or (named and len(np.unique(values)) == len(values)))


def _folded(name: str) -> str:
    return unicodedata.normalize("NFC", name).strip().casefold()
