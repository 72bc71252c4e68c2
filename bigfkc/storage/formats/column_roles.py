"""Infer what each column of a table holds from its first rows, and choose the features among the columns."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np

from bigfkc.errors import InputError, join_names
from bigfkc.storage.source import DEGREES, PERIODS, Conventions, Selection, find_positions, fold_name
from bigfkc.values import Array

INSPECTED_ROWS = 2**15  # This is enough to tell 50 million shuffled row numbers from a measurement.
ID_NAME = re.compile(
    r"(?i:(.*[\W_])?(id|idx|index|key|no)|row([\W_]?(id|no|number))?|unnamed: \d+|#)|.*[a-z](ID|Id)"
)
_DATE = r"(?P<first>\d{1,4})(?P<separator>[-/.])(?P<second>\d\d?)[-/.](?P<third>\d{1,4})"
_CLOCK = r"(?P<hour>\d\d?):(?P<minute>\d\d)(?::(?P<seconds>\d\d(?:\.\d+)?))? ?(?P<am_pm>[ap]m)?"
_ZONE = r"z|utc|(?P<zone_hours>[+-]\d\d):?(?P<zone_minutes>\d\d)?"
TIMESTAMP = rf"^{_DATE}(?:(?:t|,? +){_CLOCK} ?(?:{_ZONE})?)?$"
_NUMBER_WITH_UNIT = re.compile(r"-?[$€£¥]? ?-?\d[\d,]*(\.\d+)? ?[%€a-z°]{0,3}")
_MONTH = r"(jan|feb|ma[ry]|apr|ju[nl]|aug|sep|oct|nov|dec)[a-z]{0,6}\.?"
_DATE_IN_WORDS = re.compile(rf"(\w+, )?(\d\d?[ -]{_MONTH}[ -]|{_MONTH} \d\d?,? )\d\d(\d\d)?\b")
_KIND_SUFFIXES = ("number", "category", *PERIODS, *DEGREES)  # as in --columns zone:category
_LAT_LON_NAMES = (("latitude", "longitude"), ("lat", "lon"))


@dataclass(frozen=True)
class Column:
    """What a column of a table holds."""

    name: str
    kind: Literal["number", "boolean", "list", "category", "time", "other"]  # "boolean" is text: true, false
    left_out: str | None = None  # why it is used only if --columns names it
    warning: str | None = None  # what to tell the user, unless --columns is given
    opt_in: bool = False  # whether it needs --all-columns or --columns, even if it holds numbers
    day_first: bool | None = None  # for dates that end in their year
    similar_levels: tuple[str, str] | None = None  # two categories that may be one, mistyped
    value_range: tuple[float, float] | None = None  # of its first numbers


@dataclass(frozen=True)
class Feature:
    """A column and the kind that it is read as, which may be one that the user asked for."""

    name: str
    column: Column
    kind: str
    width: int = 1  # the length of a list
    literal: bool = False  # whether 7.0 is another category than 7; see `Conventions`
    degrees: str | None = None  # one of DEGREES, for a latitude or a longitude


@dataclass(frozen=True)
class FeatureChoice:
    """The features and the weights that were chosen from a table, and what to tell the user about them."""

    features: tuple[Feature, ...]
    weights: Feature | None
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    # Whether the earliest results were made from the same numbers, so that their fingerprints must match.
    keeps_old_fingerprint: bool = True
    conventions: Conventions = field(default_factory=Conventions)  # of all the columns, features or not

    @property
    def layout_fields(self) -> dict[str, Any]:
        names: list[str] = []
        kinds: list[str] = []
        warnings = list(self.warnings)
        for feature in self.features:
            for i in range(feature.width):
                names.append(f"{feature.name}[{i}]" if feature.kind == "list" else feature.name)
            is_number = feature.kind not in ("category", "time", *PERIODS)
            kind = (feature.degrees or "number") if is_number else feature.kind
            kinds += [kind] * feature.width
            if feature.kind == "category" and (pair := feature.column.similar_levels):
                warnings.append(
                    f"The column {feature.name!r} has the levels {pair[0]!r} and {pair[1]!r}, which count as "
                    "two."
                )
        has_list = any(feature.kind == "list" for feature in self.features)
        return {
            "feature_names": None if has_list and set(kinds) <= {"number"} else tuple(names),
            "kinds": tuple(kinds),
            # Separate columns have different units, unlike the entries of a list.
            "default_scale": "none" if has_list else "standard",
            "conventions": self.conventions,
            "notes": self.notes,
            "warnings": tuple(warnings),
        }

    @property
    def fingerprint_fields(self) -> dict[str, Any]:
        if self.keeps_old_fingerprint:
            return {}
        return {"features": [f"{feature.name}:{feature.kind}" for feature in self.features]}


def infer_number_column(name: str, first: Array) -> Column:
    """Describe a column by its first numbers, and above all say whether it looks like an id."""
    values = np.asarray(first, np.float64)
    values = values[np.isfinite(values)]
    n = len(values)
    column = Column(name, "number", value_range=(float(values.min()), float(values.max())) if n else None)
    if n < 3 or (values != values.round()).any():
        return column
    n_distinct = len(np.unique(values))
    steps = np.diff(values)
    is_counter = n >= 20 and n_distinct > 0.9 * n and (steps == np.median(steps)).mean() > 0.9
    # A measurement with so small a range would have repeated a value about ten times.
    is_shuffled_counter = n_distinct == n and n * n > 20 * (np.ptp(values) + 1)
    if is_counter or is_shuffled_counter or (ID_NAME.fullmatch(name) and n_distinct > 0.99 * n):
        return replace(column, left_out="a row id")
    if (n >= 50 and (steps > 0).all()) or re.search(r"(?i:(^|[\W_])id)$|[a-z]I[Dd]$", name):
        remedy = f"--exclude drops it, and {name}:category reads codes"
        return replace(column, warning=f"is used as a number, but looks like an id. {remedy}")
    return column


def infer_text_column(
    name: str, texts: Sequence[str], n_numbers: int, *, is_categorical: bool = False
) -> Column:
    """Describe a column by its first cells that are not empty, of which `n_numbers` read as numbers.

    If the input declares it to be categorical, it is never taken for numbers with units or dates in words.
    """
    if not texts:
        return Column(name, "other", "empty")
    if 2 * n_numbers >= len(texts):
        warning = "is left out: its numbers are text. Name it to use it"
        return Column(name, "number", "numbers as text", warning)
    spellings = dict.fromkeys(text.strip() for text in dict.fromkeys(texts))
    levels = list(dict.fromkeys(text[:200].lower() for text in spellings))
    dates = [date for date in map(re.compile(TIMESTAMP).match, levels) if date]
    n_with_year = sum(4 in (len(date["first"]), len(date["third"])) for date in dates)
    if 2 * n_with_year > len(levels):
        day_first = any(date["separator"] == "." or 12 < int(date["first"]) < 32 for date in dates)
        month_first = any(int(date["second"]) > 12 for date in dates)
        return Column(name, "time", day_first=day_first if day_first != month_first else None)
    if not is_categorical and (unreadable := _detect_unreadable_quantities(name, levels)):
        return unreadable
    if len(levels) > 8 and np.mean([len(level.split()) for level in levels]) >= 5:
        return Column(name, "category", "free text")
    max_distinct_share = 0.5 if ID_NAME.fullmatch(name) else 0.9
    if len(texts) >= 20 and len(levels) > max_distinct_share * len(texts):
        return Column(name, "category", "nearly all distinct")
    mixed = "is left out: most of it is not numbers. Name it to use it as a category" if n_numbers else None
    return Column(name, "category", warning=mixed, similar_levels=_find_similar_levels(spellings))


def _detect_unreadable_quantities(name: str, levels: list[str]) -> Column | None:
    """Return a column that is left out if it holds numbers with units or dates in words, or else None."""
    # The user will expect 12%, $3.50 and 4 kg to count as numbers, unlike 1st, 2nd and 3rd.
    with_units = [level for level in levels if _NUMBER_WITH_UNIT.fullmatch(level)]
    if 2 * len(with_units) > len(levels) and (len(levels) > 12 or re.search("[$€£¥%]", with_units[0])):
        warning = f"is left out: it has units, as in {with_units[-1]!r}. Write plain numbers to use it"
        return Column(name, "other", "numbers with units", warning)
    if 2 * sum(bool(_DATE_IN_WORDS.match(level)) for level in levels) > len(levels):
        cause = f"its dates, such as {levels[0]!r}, name the month"
        return Column(name, "other", "dates in words", f"is left out: {cause}. Write them as in 2030-01-31")
    return None


def _find_similar_levels(spellings: Iterable[str]) -> tuple[str, str] | None:
    """Return the first two spellings that differ only in letter case or in final punctuation."""
    first_spellings: dict[str, str] = {}
    for text in spellings:
        first = first_spellings.setdefault(text.casefold().rstrip(".,;"), text)
        if first != text:
            return first, text
    return None


def list_requested_names(selection: Selection) -> set[str]:
    """Return the folded names of the columns that the selection may mean, so a reader can skip the rest."""
    requested = (*(selection.columns or ()), selection.array or "")
    return {fold_name(stem) for name in map(str, requested) for stem in (name, name.rpartition(":")[0])}


def find_lat_lon_names(names: Iterable[str]) -> dict[str, str]:
    """Return the two names that stand for a latitude and a longitude, with their kinds, or an empty dict."""
    by_folded = {fold_name(name): name for name in names}
    pair = next((pair for pair in _LAT_LON_NAMES if set(pair) <= set(by_folded)), ())
    return {by_folded[name]: kind for name, kind in zip(pair, DEGREES, strict=False)}


def choose_features(columns: Sequence[Column], selection: Selection, table_name: str) -> FeatureChoice:
    """Choose the features and the weights that the selection asks for, or else the default ones."""
    earlier = selection.conventions
    day_first = {column.name: column.day_first for column in columns if column.day_first is not None}
    columns = [
        replace(column, day_first=earlier.day_first.get(column.name)) if column.day_first is None else column
        for column in columns
    ]
    choice = _mark_lat_lon(_choose_columns(columns, selection, table_name), selection)
    features = tuple(replace(feature, literal=earlier.literal) for feature in choice.features)
    return replace(choice, features=features, conventions=Conventions(day_first=day_first))


def _choose_columns(columns: Sequence[Column], selection: Selection, table_name: str) -> FeatureChoice:
    if selection.feature_dim is not None:
        raise InputError(f"{table_name} is a table, so --feature-dim does not apply. Use --columns.")
    names = [column.name for column in columns]
    weights = None
    if selection.weights is not None:
        column = columns[find_positions([selection.weights], names, "weights column")[0]]
        weights = Feature(column.name, column, "number")
    wanted = selection.columns if selection.array is None else (selection.array, *(selection.columns or ()))
    if wanted is not None:
        features = _choose_named(wanted, columns, selection, table_name)
        is_numeric = all(feature.kind in ("number", "list") for feature in features)
        return FeatureChoice(features, weights, keeps_old_fingerprint=is_numeric)
    excluded = {names[at] for at in find_positions(selection.exclude, names)} if selection.exclude else set()
    excluded |= set(filter(selection.is_label_or_batch, names))
    columns = [c for c in columns if c.name not in excluded and not (weights and c is weights.column)]
    lists = [column for column in columns if column.kind == "list"]
    if len(lists) > 1 and not selection.all_columns:
        list_names = join_names(column.name for column in lists)
        raise InputError(f"{table_name} has several list columns: {list_names}. Use --columns.")
    if lists and not (selection.all_columns and len(columns) > 1):
        note = f"Using the list column {lists[0].name}; --columns chooses others."
        return FeatureChoice((Feature(lists[0].name, lists[0], "list"),), weights, (note,))
    return _choose_by_kind(columns, weights, selection, table_name)


def _choose_named(
    wanted: Sequence[str], columns: Sequence[Column], selection: Selection, table_name: str
) -> tuple[Feature, ...]:
    """Return a feature for each wanted name, which may end in a kind, as in `zone:category`."""
    names = [column.name for column in columns]
    known = set(names)
    wanted = list(map(str, wanted))
    if selection.kinds:
        # A model knows a list column that stands beside a category by its entries: v[0], v[1] and so on.
        wanted = [name if name in known else re.sub(r"\[\d+\]$", "", name) for name in wanted]
    requests = []
    for name in dict.fromkeys(wanted):
        stem, _, suffix = name.rpartition(":")
        has_kind = suffix.lower() in _KIND_SUFFIXES and name not in known
        requests.append((stem, suffix.lower()) if has_kind else (name, ""))
    stems = list(dict.fromkeys(stem for stem, _ in requests))
    position_by_stem = dict(zip(stems, find_positions(stems, names), strict=True))
    features = []
    for stem, kind in requests:
        column = columns[position_by_stem[stem]]
        if not kind and selection.kinds is not None and column.kind != "list":
            kind = selection.kinds.get(stem, "number")
        if not kind and column.kind == "category" and column.left_out in ("free text", "nearly all distinct"):
            raise InputError(
                f"The column {column.name!r} of {table_name} is {column.left_out}, so it is neither numeric "
                f"nor a category. Cluster it by meaning with --text {column.name}, leave it out, or insist "
                f"with {column.name}:category."
            )
        features.append(_make_feature(column, kind or column.kind))
    return tuple(features)


def _make_feature(column: Column, kind: str) -> Feature:
    if kind in PERIODS:
        return Feature(f"{column.name}:{kind}", column, kind)
    if kind not in ("number", "other", *DEGREES):
        return Feature(column.name, column, kind)
    number_kind = "boolean" if column.kind == "boolean" else "number"
    return Feature(column.name, column, number_kind, degrees=kind if kind in DEGREES else None)


def _choose_by_kind(
    columns: Sequence[Column], weights: Feature | None, selection: Selection, table_name: str
) -> FeatureChoice:
    """Choose the numbers and booleans, and with --all-columns also the categories and timestamps."""
    numbers = [c for c in columns if c.kind == "number" and not c.opt_in and c.left_out in (None, "a row id")]
    usable = [column for column in columns if not column.left_out]
    if selection.all_columns:
        chosen = [column for column in usable if column.kind in ("number", "boolean", "category", "time")]
    else:
        chosen = [column for column in usable if column.kind in ("number", "boolean") and not column.opt_in]
    if not chosen:  # Ids are used only if there is nothing else.
        chosen = [replace(c, warning="looks like a row id") if c.left_out else c for c in numbers]
    chosen_names = {column.name for column in chosen}
    others = [column for column in columns if column.name not in chosen_names]

    # A category's warning says that it is left out, so it does not apply to a chosen one.
    warned = [*(column for column in chosen if column.kind != "category"), *others]
    warnings = tuple(f"The column {column.name!r} {column.warning}." for column in warned if column.warning)
    left_out = join_names(f"{c.name} ({c.left_out})" if c.left_out else c.name for c in others)
    has_more = any(column.kind in ("category", "time") and not column.left_out for column in others)
    hint = " --all-columns takes categories and timestamps too." if has_more else ""
    if not chosen:
        remedy = hint or " Give it columns of numbers; in text, separate them by commas, semicolons or tabs."
        if texts := [column.name for column in others if column.left_out == "free text"]:
            remedy = f" Cluster texts by their meaning with --text {texts[0]}."
        cause = f"{table_name} has no numeric column. Its columns are: {left_out or 'none'}."
        raise InputError(" ".join([cause, *warnings[:3]]) + remedy)
    used = join_names(c.name if c.kind == "number" else f"{c.name} ({c.kind})" for c in chosen)
    note = f"Using the columns {used}."
    if others:
        note += f" Left out: {left_out}.{hint}"
    features = tuple(Feature(column.name, column, column.kind) for column in chosen)
    keeps_old_fingerprint = chosen_names == {column.name for column in numbers}
    return FeatureChoice(features, weights, (note,), warnings, keeps_old_fingerprint)


def _mark_lat_lon(choice: FeatureChoice, selection: Selection) -> FeatureChoice:
    """Mark the latitude and the longitude, as a model says, or else as their names and first values do."""
    notes = choice.notes
    kinds = selection.kinds
    if kinds is None and not any(feature.degrees for feature in choice.features):
        kinds = _detect_lat_lon(choice.features, selection)
        if kinds:
            notes += (f"Taking {' and '.join(kinds)} as a place on the globe.",)
    degrees = {name: kind for name, kind in (kinds or {}).items() if kind in DEGREES}
    features = tuple(replace(f, degrees=f.degrees or degrees.get(f.name)) for f in choice.features)
    n_latitudes, n_longitudes = (sum(feature.degrees == kind for feature in features) for kind in DEGREES)
    if n_latitudes != n_longitudes:
        raise InputError("A place takes two columns. Name both, as in --columns A:latitude,B:longitude.")
    return replace(choice, features=features, notes=notes)


def _detect_lat_lon(features: Sequence[Feature], selection: Selection) -> dict[str, str]:
    """Return the kinds of two features that are named as a place and lie in range, or an empty dict."""
    with_kind = (name for name in map(str, selection.columns or ()) if ":" in name)
    plain_numbers = {fold_name(name).removesuffix(":number") for name in with_kind}
    numbers = {
        f.name: f.column for f in features if f.kind == "number" and fold_name(f.name) not in plain_numbers
    }
    kinds = find_lat_lon_names(numbers)
    for name, kind in kinds.items():
        low, high = DEGREES[kind]
        value_range = numbers[name].value_range
        if value_range is None or value_range[0] < low or value_range[1] > high:
            return {}
    return kinds
