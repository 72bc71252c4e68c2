"""Arrow cells as the numbers that a source gives for them. Every table format goes through here.

MERGED storage.formats.tables.numerals: Numbers written as text, in Arrow arrays.
"""

import hashlib
import re
import unicodedata
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

import numpy as np

from bigfkc.errors import InputError, optional
from bigfkc.storage.formats.column_roles import TIMESTAMP, Column, Feature, number_column, text_column
from bigfkc.storage.source import PERIODS
from bigfkc.values import Array

pa, pc = optional("pyarrow", "tables"), optional("pyarrow.compute", "tables")

MISSING = ["", "na", "n/a", "#n/a", "nan", "null"]
_CODE = r"^[+-]?(0\d+|\d{16,})$"
SPACES = "[ \u00a0\u202f'’]"  # between thousands


@dataclass(frozen=True)
class Numerals:
    decimal: str = "."
    thousands: str = ","

    def readable(self, cells: Any) -> Array:
        """Which of the tidied cells are numbers."""
        whole = rf"\d+|[1-9]\d{{0,2}}(([{self.thousands}]\d{{3}})+|({SPACES}\d{{3}})+)"
        point = f"[{self.decimal}]"
        pattern = rf"^[+-]?((({whole})({point}\d*)?|{point}\d+)(e[+-]?\d+)?|inf|infinity|nan)$"
        return _flags(pc.match_substring_regex(cells, pattern))

    def parse(self, cells: Any) -> tuple[Array, int | None]:
        """The numbers, with NaN where missing, and the position of the first cell that is neither."""
        if self.decimal == ".":
            try:
                return pc.cast(cells, pa.float64()).to_numpy(zero_copy_only=False), None
            except pa.ArrowInvalid:
                pass  # the careful way below is ten times slower
        cells = tidied(cells)
        stray = np.flatnonzero(~self.readable(cells) & is_present(cells))
        if stray.size:
            return np.empty(0), int(stray[0])
        cells = pc.replace_substring_regex(cells, rf"^\+|[{self.thousands}]|{SPACES}", "")
        cells = pc.replace_substring(cells, self.decimal, ".")
        return pc.cast(cells, pa.float64()).to_numpy(zero_copy_only=False), None


POINT, COMMA = Numerals(".", ","), Numerals(",", ".")


def as_text(cells: Any) -> Any:
    """Bytes as UTF-8 text. Those of another encoding are replaced, and so never pass for a number."""
    try:
        return pc.cast(cells, pa.string())
    except pa.ArrowInvalid:
        return pa.array([cell and cell.decode(errors="replace") for cell in cells.to_pylist()], pa.string())


def tidied(cells: Any) -> Any:
    """Trimmed and in lower case, with null for each way of writing a missing value."""
    cells = pc.utf8_lower(pc.utf8_trim_whitespace(as_text(cells)))
    cells = pc.replace_substring(cells, "\u2212", "-")
    return pc.if_else(pc.is_in(cells, pa.array(MISSING)), pa.scalar(None, pa.string()), cells)


def is_code(cells: Any) -> Array:
    """Return which cells are digits that a float would change: 007, or an id of 16 digits or more."""
    return _flags(pc.match_substring_regex(pc.utf8_trim_whitespace(as_text(cells)), _CODE))


def is_present(cells: Any) -> Array:
    return _flags(cells.is_valid())


def _flags(mask: Any) -> Array:
    return mask.fill_null(False).to_numpy(zero_copy_only=False)


DAY = 86_400
_WHOLE, _WHOLE_FLOAT = re.compile(r"-?(0|[1-9]\d{0,26})\.0+"), re.compile(r"-?[\d.]+e\+1\d")
_EXPECTED = {
    "number": "a number. Correct or empty that cell, or read the column as {}:category",
    "boolean": "true or false. Correct or empty that cell, or read the column as {}:category",
    "time": "a timestamp whose day can be told from its month. Write it as in 2030-01-31 14:30",
}


class StrayCellError(Exception):
    """Whoever knows where the cells came from turns this into an InputError."""

    def __init__(self, feature: Feature, row: int, fault: str) -> None:
        self.column, self.row, self.fault = feature.column.name, int(row), fault

    def located(self, table: object, first_row: int) -> InputError:
        row = first_row + self.row + 1
        return InputError(f"Row {row:,} of the column {self.column!r} in {table} {self.fault}.")


def stray(feature: Feature, row: int, cell: Any) -> StrayCellError:
    word = cell.decode(errors="replace") if isinstance(cell, bytes) else str(cell)
    expected = _EXPECTED.get(feature.kind, _EXPECTED["time"]).format(feature.column.name)
    return StrayCellError(feature, row, f"holds {word[:80]!r}, which is not {expected}")


def column_of(name: str, first: Any, *, untyped: bool = False) -> Column:
    """Infer what a column holds from its type and its first cells. A text file's columns are `untyped`."""
    if untyped and is_text(first.type):
        return _untyped_column(name, first)
    cells, declared = plain(first), pa.types.is_dictionary(first.type)
    if is_list(cells.type):
        return Column(name, "list" if is_number(cells.type.value_type) else "other")
    if is_number(cells.type):
        return Column(name, "category") if declared else number_column(name, _numbers(cells))
    if pa.types.is_temporal(cells.type):
        return (
            Column(name, "number", on_request=True)
            if pa.types.is_duration(cells.type)
            else Column(name, "time")
        )
    if not is_text(cells.type):
        return Column(name, "other")
    tidy = tidied(cells)
    numbers = 0 if declared else int(POINT.readable(tidy).sum())
    return text_column(name, as_text(cells).filter(tidy.is_valid()).to_pylist(), numbers, declared=declared)


def _untyped_column(name: str, written: Any) -> Column:
    if not len(cells := tidied(written).drop_null()):
        doubt = None if re.fullmatch(r"column\d+", name) else "is left out: its first rows hold no value"
        return Column(name, "other", "empty", doubt)
    if pc.all(pc.match_substring_regex(cells, r"^\d{3}( \d{3}){2,}$")).as_py():
        return Column(name, "category", "free text", "is left out: its spaces may part numbers or thousands")
    if pc.all(pc.is_in(cells, pa.array(["true", "false"]))).as_py():
        return Column(name, "boolean")
    n_numbers = int((POINT.readable(cells) | COMMA.readable(cells)).sum())
    if 2 * n_numbers < len(cells):
        return text_column(name, as_text(written).filter(tidied(written).is_valid()).to_pylist(), n_numbers)
    return number_column(name, POINT.parse(cells)[0])


def decoded(cells: Any, feature: Feature, numerals: Numerals = POINT, *, lenient: bool = False) -> Array:
    """Return the cells as numbers of shape (n_rows, feature.width), with NaN where one is missing.

    A cell that cannot be read raises StrayCellError or, if `lenient`, counts as missing.
    """
    cells, kind = plain(cells), cells.type
    if cells.null_count == len(cells):
        return np.full((len(cells), feature.width), np.nan, np.float32)
    if feature.kind == "list" and is_list(cells.type) and is_number(cells.type.value_type):
        return _lists(cells, feature)
    if feature.kind == "category" and not pa.types.is_nested(cells.type):
        return _level_codes(cells, feature.literal)[:, None]
    if feature.kind in ("time", *PERIODS) and (is_text(cells.type) or pa.types.is_temporal(cells.type)):
        return _times(cells, feature, lenient)[:, None]
    if feature.kind in ("number", "boolean") and (is_number(cells.type) or pa.types.is_duration(cells.type)):
        return _numbers(cells)[:, None]
    if feature.kind not in ("number", "boolean") or not is_text(cells.type):
        wanted = "a timestamp" if feature.kind in ("time", *PERIODS) else "numeric"
        fault = f"holds {kind}, which is not {wanted}. Choose other columns with --columns"
        raise StrayCellError(feature, int(is_present(cells).argmax()), fault)
    words = cells
    if feature.kind == "boolean":
        words = pc.replace_substring(pc.replace_substring(tidied(cells), "true", "1"), "false", "0")
    if lenient:
        words = tidied(words)
        words = pc.if_else(numerals.readable(words), words, None)
    values, row = numerals.parse(words)
    if row is not None:
        raise stray(feature, row, cells[row].as_py())
    return values[:, None]


def level_texts(cells: Any, literal: bool = False) -> list[str | None]:
    """The name of each cell's level. Bytes come from text files, where NA and its like mean missing."""
    cells = plain(cells)
    if pa.types.is_binary(cells.type):
        written = pc.if_else(tidied(cells).is_valid(), cells, b"").to_pylist()
        texts = (cell.decode(errors="backslashreplace").strip() for cell in written)
    else:
        texts = ((text or "").strip() for text in cells.cast(pa.string()).to_pylist())
    if not literal:  # one empty cell makes pandas write a column of codes as 7.0, and Arrow as 1.2e+10
        pattern = _WHOLE_FLOAT if pa.types.is_floating(cells.type) else _WHOLE
        texts = (f"{Decimal(text).normalize():f}" if pattern.fullmatch(text) else text for text in texts)
    texts = (unicodedata.normalize("NFKC", text) for text in texts)
    return [text.lower() if text.lower() in ("true", "false") else text or None for text in texts]


def _level_codes(cells: Any, literal: bool) -> Array:
    """A hash of each level's name: any block of any file agrees on it, with no pass to list the levels."""
    cells = pc.dictionary_encode(cells, null_encoding="encode")
    digests = (
        text and hashlib.blake2b(text.encode(), digest_size=6)
        for text in level_texts(cells.dictionary, literal)
    )
    codes = [int.from_bytes(digest.digest()) if digest else np.nan for digest in digests]
    return np.array(codes, np.float64)[cells.indices.to_numpy()]


def _times(cells: Any, feature: Feature, lenient: bool) -> Array:
    """Seconds since 1970; or by the local clock, hours since midnight, or days since Monday or New Year."""
    if is_text(cells.type):
        local, east = _written_times(cells, feature, lenient)
        seconds = local - east if feature.kind == "time" else local
    else:
        is_zoned = getattr(cells.type, "tz", None) and feature.kind != "time"
        seconds = _seconds(pc.local_timestamp(cells) if is_zoned else cells)
    if feature.kind == "season":
        days = np.nan_to_num(seconds // DAY).astype(np.int64).astype("M8[D]")
        return seconds / DAY - days.astype("M8[Y]").astype("M8[D]").astype(np.int64)
    if feature.kind == "weekday":
        return (seconds / DAY + 3) % 7  # 1970 began on a Thursday
    return seconds % DAY / 3600 if feature.kind == "hour" else seconds


def _written_times(cells: Any, feature: Feature, lenient: bool) -> tuple[Array, Array | float]:
    """The time as written and its offset from UTC, in seconds."""
    with suppress(pa.ArrowInvalid):
        return _seconds(pc.cast(as_text(cells), pa.timestamp("us"))), 0.0
    text, day_first = tidied(cells), feature.column.day_first
    found = pc.extract_regex(text, TIMESTAMP)

    def part(name: str) -> Array:
        digits = pc.struct_field(found, name)
        return _numbers(pc.if_else(pc.equal(digits, ""), "0", digits))

    first, second, third, hour, east = map(part, ("first", "second", "third", "hour", "east"))
    year_last = (third, second, first) if day_first else (third, first, second)
    year, month, day = np.where(first > 31, (first, second, third), year_last)
    months = np.nan_to_num(12 * (year - 1970) + month - 1).astype(np.int64).astype("M8[M]")
    start, stop = ((months + step).astype("M8[D]").astype(np.int64) for step in (0, 1))
    valid = (year > 999) & (month >= 1) & (month <= 12) & (day >= 1) & (day <= stop - start) & (hour <= 24)
    valid &= (first > 31) | (day_first is not None)
    wrong = np.flatnonzero(is_present(text) & ~valid)
    if wrong.size and not lenient:
        raise stray(feature, wrong[0], cells[int(wrong[0])].as_py())
    half = pc.struct_field(found, "half").fill_null("").to_numpy(zero_copy_only=False)
    hour = np.where(half == "", hour, hour % 12 + 12 * (half == "pm"))
    local = (start + day - 1) * DAY + 3600 * hour + 60 * part("minute") + part("seconds")
    return np.where(valid, local, np.nan), 3600 * east + 60 * np.copysign(part("more"), east)


def _seconds(cells: Any) -> Array:
    if pa.types.is_date(cells.type):
        cells = cells.cast(pa.timestamp("s"))
    ticks = cells.cast(pa.int32() if pa.types.is_time32(cells.type) else pa.int64()).cast(pa.int64())
    per_second = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}[cells.type.unit]
    whole, rest = np.divmod(ticks.fill_null(0).to_numpy(), per_second)
    return np.where(is_present(cells), whole + rest / per_second, np.nan)


def _lists(cells: Any, feature: Feature) -> Array:
    lengths = pc.list_value_length(cells).fill_null(0).to_numpy()
    if (wrong := np.flatnonzero((lengths != feature.width) & (lengths != 0))).size:
        fault = f"has {lengths[wrong[0]]} values, but earlier rows have {feature.width}"
        raise StrayCellError(feature, wrong[0], f"{fault}. Give every list the same length")
    entries = _numbers(cells.flatten()).reshape(-1, feature.width)
    values = np.full((len(cells), feature.width), np.nan, entries.dtype)
    values[lengths > 0] = entries
    return values


def _numbers(cells: Any) -> Array:
    if pa.types.is_duration(cells.type):
        return _seconds(cells)
    if not pa.types.is_floating(cells.type):
        cells = pc.cast(cells, pa.float64(), safe=False)
    if cells.null_count:
        return cells.to_numpy(zero_copy_only=False)
    # Arrow's own conversion imports pandas, which takes longer than reading most tables.
    return np.frombuffer(cells.buffers()[1] or b"", f"f{cells.type.byte_width}", cells.offset + len(cells))[
        cells.offset :
    ]


def plain(cells: Any) -> Any:
    """One array of the values themselves. A tensor column is a list column with a label."""
    cells = cells.combine_chunks() if isinstance(cells, pa.ChunkedArray) else cells
    cells = getattr(cells, "storage", cells)
    if pa.types.is_dictionary(cells.type):
        return plain(cells.dictionary).take(cells.indices)
    return cells.cast(pa.large_string()) if pa.types.is_string_view(cells.type) else cells


def is_list(kind: Any) -> bool:
    kind = getattr(kind, "storage_type", kind)
    return pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind)


def is_number(kind: Any) -> bool:
    types = pa.types
    return (
        types.is_integer(kind) or types.is_floating(kind) or types.is_decimal(kind) or types.is_boolean(kind)
    )


def is_text(kind: Any) -> bool:
    return kind in (pa.string(), pa.large_string(), pa.string_view(), pa.binary())
