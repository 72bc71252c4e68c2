"""What each column of a table holds, judged by its first rows, and which columns become features."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np

from bigfkc.errors import InputError, listing
from bigfkc.storage.source import DEGREES, PERIODS, Conventions, Selection, folded, positions
from bigfkc.values import Array

FIRST_ROWS = 2**15  # enough to tell 50 million shuffled row numbers from a measure
ID_NAME = re.compile(
    r"(?i:(.*[\W_])?(id|idx|index|key|no)|row([\W_]?(id|no|number))?|unnamed: \d+|#)|.*[a-z](ID|Id)"
)
DATE = r"(?P<first>\d{1,4})(?P<mark>[-/.])(?P<second>\d\d?)[-/.](?P<third>\d{1,4})"
CLOCK = r"(?P<hour>\d\d?):(?P<minute>\d\d)(?::(?P<seconds>\d\d(?:\.\d+)?))? ?(?P<half>[ap]m)?"
TIMESTAMP = rf"^{DATE}(?:(?:t|,? +){CLOCK} ?(?:z|utc|(?P<east>[+-]\d\d):?(?P<more>\d\d)?)?)?$"
_MEASURE = re.compile(r"-?[$€£¥]? ?-?\d[\d,]*(\.\d+)? ?[%€a-z°]{0,3}")
_MONTH = r"(jan|feb|ma[ry]|apr|ju[nl]|aug|sep|oct|nov|dec)[a-z]{0,6}\.?"
_MONTH_NAME = re.compile(rf"(\w+, )?(\d\d?[ -]{_MONTH}[ -]|{_MONTH} \d\d?,? )\d\d(\d\d)?\b")
_READINGS = ("number", "category", *PERIODS, *DEGREES)
_PLACE_NAMES = (("latitude", "longitude"), ("lat", "lon"))


@dataclass(frozen=True)
class Column:
    name: str
    kind: Literal["number", "boolean", "list", "category", "time", "other"]  # a boolean is one in words
    left_out: str | None = None  # why only --columns takes it
    doubt: str | None = None  # what the user should know, if it is not named
    on_request: bool = False  # whether a number is no default feature
    day_first: bool | None = None  # of dates that end in their year
    near_levels: tuple[str, str] | None = None  # two that may be one, mistyped
    extremes: tuple[float, float] | None = None  # of its first numbers


@dataclass(frozen=True)
class Feature:
    """A column as it is read: its kind may be one that the user asked for."""

    name: str
    column: Column
    kind: str
    width: int = 1
    literal: bool = False  # whether 7.0 is another level than 7; see Conventions
    degrees: str | None = None  # one of DEGREES, for a number that is half of a place


@dataclass(frozen=True)
class Choice:
    features: tuple[Feature, ...]
    weights: Feature | None
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    # Whether the first results were made from the same numbers, so that their fingerprints must still match.
    numeric: bool = True
    conventions: Conventions = field(default_factory=Conventions)  # of the whole table, features or not

    def described(self) -> dict[str, Any]:
        """Fields of the layout. A table's measures have different units, unlike a list column's entries."""
        kinds = [
            f.kind if f.kind in ("category", "time", *PERIODS) else f.degrees or "number"
            for f in self.features
        ]
        is_table = all(f.kind != "list" for f in self.features)
        names = (
            f"{f.name}[{i}]" if f.kind == "list" else f.name for f in self.features for i in range(f.width)
        )
        return {
            "feature_names": tuple(names) if is_table or set(kinds) != {"number"} else None,
            "kinds": tuple(k for k, f in zip(kinds, self.features, strict=True) for _ in range(f.width)),
            "default_scale": "standard" if is_table else "none",
            "conventions": self.conventions,
            "notes": self.notes,
            "warnings": self.warnings
            + tuple(
                f"The column {f.name!r} has the levels {pair[0]!r} and {pair[1]!r}, which count as two."
                for f in self.features
                if f.kind == "category" and (pair := f.column.near_levels)
            ),
        }

    def fingerprint(self) -> dict[str, Any]:
        return {} if self.numeric else {"features": [f"{f.name}:{f.kind}" for f in self.features]}


def number_column(name: str, first: Array) -> Column:
    values = np.asarray(first, np.float64)
    values = values[np.isfinite(values)]
    extremes = (float(values.min()), float(values.max())) if len(values) else None
    return replace(_judged(name, values), extremes=extremes)


def _judged(name: str, values: Array) -> Column:
    if len(values) < 3 or (values != values.round()).any():
        return Column(name, "number")
    n, distinct, steps = len(values), len(np.unique(values)), np.diff(values)
    counts = n >= 20 and distinct > 0.9 * n and (steps == np.median(steps)).mean() > 0.9
    # A measure with so small a range would have repeated itself ten times.
    shuffled = distinct == n and n * n > 20 * (np.ptp(values) + 1)
    if counts or shuffled or (ID_NAME.fullmatch(name) and distinct > 0.99 * n):
        return Column(name, "number", "a row id")
    if (n >= 50 and (steps > 0).all()) or re.search(r"(?i:(^|[\W_])id)$|[a-z]I[Dd]$", name):
        doubt = (
            f"is used as a number, but looks like an id. --exclude drops it, and {name}:category reads codes"
        )
        return Column(name, "number", doubt=doubt)
    return Column(name, "number")


def text_column(name: str, texts: Sequence[str], n_numbers: int, *, declared: bool = False) -> Column:
    """`texts` are the first cells that are not empty, of which `n_numbers` read as numbers.

    The levels of a `declared` category are never taken for measures.
    """
    if not texts:
        return Column(name, "other", "empty")
    if 2 * n_numbers >= len(texts):
        return Column(
            name, "number", "numbers as text", "is left out: its numbers are text. Name it to use it"
        )
    written = dict.fromkeys(text.strip() for text in dict.fromkeys(texts))
    levels = list(dict.fromkeys(text[:200].lower() for text in written))
    dates = [date for date in map(re.compile(TIMESTAMP).match, levels) if date]
    if 2 * sum(4 in (len(date["first"]), len(date["third"])) for date in dates) > len(levels):
        day_first = any(date["mark"] == "." or 12 < int(date["first"]) < 32 for date in dates)
        month_first = any(int(date["second"]) > 12 for date in dates)
        return Column(name, "time", day_first=day_first if day_first != month_first else None)
    # 12%, $3.50 and 4 kg are measures that the user will expect to count, unlike 1st, 2nd and 3rd.
    measures = [level for level in levels if _MEASURE.fullmatch(level) and not declared]
    if 2 * len(measures) > len(levels) and (len(levels) > 12 or re.search("[$€£¥%]", measures[0])):
        doubt = f"is left out: it has units, as in {measures[-1]!r}. Write plain numbers to use it"
        return Column(name, "other", "numbers with units", doubt)
    if not declared and 2 * sum(bool(_MONTH_NAME.match(level)) for level in levels) > len(levels):
        doubt = f"is left out: its dates, such as {levels[0]!r}, name the month. Write them as in 2030-01-31"
        return Column(name, "other", "dates in words", doubt)
    sentences = len(levels) > 8 and np.mean([len(level.split()) for level in levels]) >= 5
    most_distinct = 0.5 if ID_NAME.fullmatch(name) else 0.9
    if sentences or (len(texts) >= 20 and len(levels) > most_distinct * len(texts)):
        return Column(name, "category", "free text" if sentences else "nearly all distinct")
    mixed = "is left out: most of it is not numbers. Name it to use it as a category" if n_numbers else None
    firsts: dict[str, str] = {}
    pairs = ((firsts.setdefault(text.casefold().rstrip(".,;"), text), text) for text in written)
    return Column(name, "category", doubt=mixed, near_levels=next((p for p in pairs if p[0] != p[1]), None))


def named_stems(selection: Selection) -> set[str]:
    """The columns that may be meant by the names given, for readers that would rather not look at others."""
    named = (*(selection.columns or ()), selection.array or "")
    return {folded(stem) for name in map(str, named) for stem in (name, name.rpartition(":")[0])}


def place_among(names: Iterable[str]) -> dict[str, str]:
    """The two names that say that they are a latitude and a longitude, with their kinds; or none."""
    known = {folded(name): name for name in names}
    pair = next((pair for pair in _PLACE_NAMES if set(pair) <= set(known)), ())
    return {known[name]: kind for name, kind in zip(pair, DEGREES, strict=False)}


def choose(columns: Sequence[Column], selection: Selection, table: str) -> Choice:
    earlier = selection.conventions
    dated = [
        replace(c, day_first=earlier.day_first.get(c.name)) if c.day_first is None else c for c in columns
    ]
    choice = _with_places(_chosen(dated, selection, table), selection)
    features = tuple(replace(f, literal=earlier.literal) for f in choice.features)
    day_first = {c.name: c.day_first for c in columns if c.day_first is not None}
    return replace(choice, features=features, conventions=Conventions(day_first=day_first))


def _with_places(choice: Choice, selection: Selection) -> Choice:
    """A model says which columns are a place. Without one, their names and their first values do."""
    features, notes = choice.features, choice.notes
    if (kinds := selection.kinds) is None and not any(feature.degrees for feature in features):
        plain = {
            folded(str(name)).removesuffix(":number") for name in selection.columns or () if ":" in str(name)
        }
        numbers = {f.name: f.column for f in features if f.kind == "number" and folded(f.name) not in plain}
        kinds = place_among(numbers)
        if not all(_fits(numbers[name].extremes, DEGREES[kind]) for name, kind in kinds.items()):
            kinds = {}
        notes += (f"Taking {' and '.join(kinds)} as a place on the globe.",) * bool(kinds)
    places = {name: kind for name, kind in (kinds or {}).items() if kind in DEGREES}
    features = tuple(replace(f, degrees=f.degrees or places.get(f.name)) for f in features)
    if len({sum(feature.degrees == kind for feature in features) for kind in DEGREES}) > 1:
        raise InputError("A place takes two columns. Name both, as in --columns A:latitude,B:longitude.")
    return replace(choice, features=features, notes=notes)


def _fits(extremes: tuple[float, float] | None, limits: tuple[int, int]) -> bool:
    return extremes is not None and limits[0] <= extremes[0] and extremes[1] <= limits[1]


def _chosen(columns: Sequence[Column], selection: Selection, table: str) -> Choice:
    if selection.feature_dim is not None:
        raise InputError(f"{table} is a table, so --feature-dim does not apply. Use --columns.")
    names, weights = [column.name for column in columns], None
    if selection.weights is not None:
        column = columns[positions([selection.weights], names, "weights column")[0]]
        weights = Feature(column.name, column, "number")
    wanted = selection.columns if selection.array is None else (selection.array, *(selection.columns or ()))
    if wanted is not None:
        features = _named(wanted, columns, selection, table)
        return Choice(features, weights, numeric=all(f.kind in ("number", "list") for f in features))
    excluded = {names[at] for at in positions(selection.exclude, names)} if selection.exclude else set()
    excluded |= set(filter(selection.sets_aside, names))
    columns = [c for c in columns if c.name not in excluded and not (weights and c is weights.column)]
    lists = [column for column in columns if column.kind == "list"]
    if len(lists) > 1 and not selection.all_columns:
        raise InputError(
            f"{table} has several list columns: {listing(c.name for c in lists)}. Use --columns."
        )
    if lists and not (selection.all_columns and len(columns) > 1):
        note = f"Using the list column {lists[0].name}; --columns chooses others."
        return Choice((Feature(lists[0].name, lists[0], "list"),), weights, (note,))
    return _unnamed(columns, weights, selection, table)


def _named(
    wanted: Sequence[str], columns: Sequence[Column], selection: Selection, table: str
) -> tuple[Feature, ...]:
    names = [column.name for column in columns]
    known, asked = set(names), []
    # A model knows a list column that stands beside a category by its entries: v[0], v[1] and so on.
    for name in dict.fromkeys(
        n if n in known else re.sub(r"\[\d+\]$", "", n) if selection.kinds else n for n in map(str, wanted)
    ):
        stem, _, reading = name.rpartition(":")
        asked.append(
            (stem, reading.lower()) if reading.lower() in _READINGS and name not in known else (name, "")
        )
    stems = list(dict.fromkeys(stem for stem, _ in asked))
    found, features = dict(zip(stems, positions(stems, names), strict=True)), []
    for stem, kind in asked:
        column = columns[found[stem]]
        if not kind and selection.kinds is not None and column.kind != "list":
            kind = selection.kinds.get(stem, "number")
        elif (
            not kind and column.kind == "category" and column.left_out in ("free text", "nearly all distinct")
        ):
            raise InputError(
                f"The column {column.name!r} of {table} is {column.left_out}, so it is neither numeric nor a "
                f"category. Cluster it by meaning with --text {column.name}, leave it out, or insist with "
                f"{column.name}:category."
            )
        degrees = kind if kind in DEGREES else None
        kind = "number" if degrees else kind
        if kind in ("", "number"):
            kind = column.kind if column.kind == "boolean" or not kind else kind
        name = f"{column.name}:{kind}" if kind in PERIODS else column.name
        features.append(Feature(name, column, "number" if kind == "other" else kind, degrees=degrees))
    return tuple(features)


def _unnamed(columns: Sequence[Column], weights: Feature | None, selection: Selection, table: str) -> Choice:
    numeric = [
        c for c in columns if c.kind == "number" and not c.on_request and c.left_out in (None, "a row id")
    ]
    kinds = ("number", "boolean", "category", "time") if selection.all_columns else ("number", "boolean")
    taken = [
        c
        for c in columns
        if c.kind in kinds and not c.left_out and (selection.all_columns or not c.on_request)
    ]
    if not taken:
        taken = [replace(c, doubt="looks like a row id") if c.left_out else c for c in numeric]
    names = {column.name for column in taken}
    others = [column for column in columns if column.name not in names]
    doubts = [c for c in (*taken, *others) if c.doubt and not (c.name in names and c.kind == "category")]
    warnings = tuple(f"The column {column.name!r} {column.doubt}." for column in doubts)
    left_out = listing(f"{c.name} ({c.left_out})" if c.left_out else c.name for c in others)
    more = " --all-columns takes categories and timestamps too." * any(
        c.kind in ("category", "time") and not c.left_out for c in others
    )
    if not taken:
        remedy = more or " Give it columns of numbers; in text, separate them by commas, semicolons or tabs."
        if texts := [column.name for column in others if column.left_out == "free text"]:
            remedy = f" Cluster texts by their meaning with --text {texts[0]}."
        cause = f"{table} has no numeric column. Its columns are: {left_out or 'none'}."
        raise InputError(" ".join([cause, *warnings[:3]]) + remedy)
    shown = listing(c.name if c.kind == "number" else f"{c.name} ({c.kind})" for c in taken)
    note = f"Using the columns {shown}." + (f" Left out: {left_out}.{more}" if others else "")
    features = tuple(Feature(column.name, column, column.kind) for column in taken)
    return Choice(features, weights, (note,), warnings, names == {column.name for column in numeric})
