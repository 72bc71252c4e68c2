"""Turn Arrow cells into the numbers that a source gives for them. Every table format goes through here."""

import hashlib
import re
import unicodedata
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

import numpy as np

from bigfkc.errors import InputError, import_optional
from bigfkc.storage.formats.column_roles import (
    TIMESTAMP,
    Column,
    Feature,
    infer_number_column,
    infer_text_column,
)
from bigfkc.storage.source import PERIODS
from bigfkc.values import Array

pa = import_optional("pyarrow", "tables")
pc = import_optional("pyarrow.compute", "tables")

LOCAL_DAY = "day"  # a kind of reading that no feature has: the day since 1970, by the local clock
_SECONDS_PER_DAY = 86_400
_MISSING_WORDS = ["", "na", "n/a", "#n/a", "nan", "null"]
_THOUSANDS_SPACE = "[ \u00a0\u202f'’]"
_CODE = r"^[+-]?(0\d+|\d{16,})$"
_INTEGER_WITH_POINT = re.compile(r"-?(0|[1-9]\d{0,26})\.0+")
_INTEGER_WITH_EXPONENT = re.compile(r"-?[\d.]+e\+1\d")
_EXPECTED = {
    "number": "a number. Correct or empty that cell, or read the column as {}:category",
    "boolean": "true or false. Correct or empty that cell, or read the column as {}:category",
    "time": "a timestamp whose day can be told from its month. Write it as in 2030-01-31 14:30",
}


@dataclass(frozen=True)
class NumberFormat:
    """The marks with which numbers are written as text."""

    decimal: str = "."
    thousands: str = ","

    def match(self, cells: Any) -> Array:
        """Return which of the tidied cells are numbers."""
        integer = rf"\d+|[1-9]\d{{0,2}}(([{self.thousands}]\d{{3}})+|({_THOUSANDS_SPACE}\d{{3}})+)"
        point = f"[{self.decimal}]"
        pattern = rf"^[+-]?((({integer})({point}\d*)?|{point}\d+)(e[+-]?\d+)?|inf|infinity|nan)$"
        return _to_flags(pc.match_substring_regex(cells, pattern))

    def parse(self, cells: Any) -> tuple[Array, int | None]:
        """Return the numbers, with NaN where missing, and the position of the first invalid cell, if any."""
        if self.decimal == ".":
            with suppress(pa.ArrowInvalid):  # The careful way below is ten times slower.
                return pc.cast(cells, pa.float64()).to_numpy(zero_copy_only=False), None
        cells = tidy_cells(cells)
        invalid = np.flatnonzero(~self.match(cells) & is_present(cells))
        if invalid.size:
            return np.empty(0), int(invalid[0])
        cells = pc.replace_substring_regex(cells, rf"^\+|[{self.thousands}]|{_THOUSANDS_SPACE}", "")
        cells = pc.replace_substring(cells, self.decimal, ".")
        return pc.cast(cells, pa.float64()).to_numpy(zero_copy_only=False), None


DECIMAL_POINT = NumberFormat(".", ",")
DECIMAL_COMMA = NumberFormat(",", ".")


class InvalidCellError(Exception):
    """A cell cannot be read. The caller that knows where the cells came from makes this an InputError."""

    def __init__(self, feature: Feature, row: int, problem: str) -> None:
        self.column = feature.column.name
        self.row = int(row)
        self.problem = problem

    def to_input_error(self, table: object, first_row: int) -> InputError:
        row = first_row + self.row + 1
        return InputError(f"Row {row:,} of the column {self.column!r} in {table} {self.problem}.")


def infer_column(name: str, first: Any, *, untyped: bool = False) -> Column:
    """Infer what a column holds from its type and its first cells. A text file's columns are `untyped`."""
    if untyped and is_text(first.type):
        return _infer_untyped_column(name, first)
    cells = unwrap_cells(first)
    is_categorical = pa.types.is_dictionary(first.type)
    if is_list(cells.type):
        return Column(name, "list" if is_number(cells.type.value_type) else "other")
    if is_number(cells.type):
        return Column(name, "category") if is_categorical else infer_number_column(name, _to_floats(cells))
    if pa.types.is_duration(cells.type):
        return Column(name, "number", opt_in=True)
    if pa.types.is_temporal(cells.type):
        return Column(name, "time")
    if not is_text(cells.type):
        return Column(name, "other")
    tidy = tidy_cells(cells)
    n_numbers = 0 if is_categorical else int(DECIMAL_POINT.match(tidy).sum())
    texts = cast_to_text(cells).filter(tidy.is_valid()).to_pylist()
    return infer_text_column(name, texts, n_numbers, is_categorical=is_categorical)


def _infer_untyped_column(name: str, written: Any) -> Column:
    tidy = tidy_cells(written)
    present = tidy.drop_null()
    if not len(present):
        warning = None if re.fullmatch(r"column\d+", name) else "is left out: its first rows hold no value"
        return Column(name, "other", "empty", warning)
    if pc.all(pc.match_substring_regex(present, r"^\d{3}( \d{3}){2,}$")).as_py():
        return Column(name, "category", "free text", "is left out: its spaces may part numbers or thousands")
    if pc.all(pc.is_in(present, pa.array(["true", "false"]))).as_py():
        return Column(name, "boolean")
    n_numbers = int((DECIMAL_POINT.match(present) | DECIMAL_COMMA.match(present)).sum())
    if 2 * n_numbers < len(present):
        return infer_text_column(name, cast_to_text(written).filter(tidy.is_valid()).to_pylist(), n_numbers)
    return infer_number_column(name, DECIMAL_POINT.parse(present)[0])


def decode_cells(
    cells: Any, feature: Feature, numerals: NumberFormat = DECIMAL_POINT, *, lenient: bool = False
) -> Array:
    """Return the cells as numbers of shape (n_rows, feature.width), with NaN where one is missing.

    A cell that cannot be read raises an error or, if `lenient`, counts as missing.
    """
    stored_type = cells.type
    cells = unwrap_cells(cells)
    if cells.null_count == len(cells):
        return np.full((len(cells), feature.width), np.nan, np.float32)
    wants_time = feature.kind in ("time", LOCAL_DAY, *PERIODS)
    wants_number = feature.kind in ("number", "boolean")
    if feature.kind == "list" and is_list(cells.type) and is_number(cells.type.value_type):
        return _decode_lists(cells, feature)
    if feature.kind == "category" and not pa.types.is_nested(cells.type):
        return _hash_levels(cells, feature.literal)[:, None]
    if wants_time and (is_text(cells.type) or pa.types.is_temporal(cells.type)):
        return _decode_times(cells, feature, lenient)[:, None]
    if wants_number and (is_number(cells.type) or pa.types.is_duration(cells.type)):
        return _to_floats(cells)[:, None]
    if wants_number and is_text(cells.type):
        return _parse_numbers(cells, feature, numerals, lenient)[:, None]
    wanted = "a timestamp" if wants_time else "numeric"
    problem = f"holds {stored_type}, which is not {wanted}. Choose other columns with --columns"
    raise InvalidCellError(feature, int(is_present(cells).argmax()), problem)


def _parse_numbers(cells: Any, feature: Feature, numerals: NumberFormat, lenient: bool) -> Array:
    words = cells
    if feature.kind == "boolean":
        words = pc.replace_substring(pc.replace_substring(tidy_cells(cells), "true", "1"), "false", "0")
    if lenient:
        words = tidy_cells(words)
        words = pc.if_else(numerals.match(words), words, None)
    values, invalid_row = numerals.parse(words)
    if invalid_row is not None:
        raise _make_cell_error(feature, cells, invalid_row)
    return values


def _make_cell_error(feature: Feature, cells: Any, row: int) -> InvalidCellError:
    cell = cells[row].as_py()
    word = cell.decode(errors="replace") if isinstance(cell, bytes) else str(cell)
    expected = _EXPECTED.get(feature.kind, _EXPECTED["time"]).format(feature.column.name)
    return InvalidCellError(feature, row, f"holds {word[:80]!r}, which is not {expected}")


def to_level_names(cells: Any, literal: bool = False) -> list[str | None]:
    """Return the name of each cell's category, or None where it is missing."""
    cells = unwrap_cells(cells)
    if pa.types.is_binary(cells.type):  # Bytes come from text files, where NA and its like mean missing.
        written = pc.if_else(tidy_cells(cells).is_valid(), cells, b"").to_pylist()
        texts = (cell.decode(errors="backslashreplace").strip() for cell in written)
    else:
        texts = ((text or "").strip() for text in cast_to_text(cells).to_pylist())
    if not literal:  # One empty cell makes pandas write a column of codes as 7.0, and Arrow as 1.2e+10.
        integer = _INTEGER_WITH_EXPONENT if pa.types.is_floating(cells.type) else _INTEGER_WITH_POINT
        texts = (f"{Decimal(text).normalize():f}" if integer.fullmatch(text) else text for text in texts)
    texts = (unicodedata.normalize("NFKC", text) for text in texts)
    return [text.lower() if text.lower() in ("true", "false") else text or None for text in texts]


def _hash_levels(cells: Any, literal: bool) -> Array:
    """Return a hash of each cell's category. Blocks and files agree on it with no pass to list them."""
    cells = pc.dictionary_encode(cells, null_encoding="encode")
    hashes = [
        int.from_bytes(hashlib.blake2b(name.encode(), digest_size=6).digest()) if name else np.nan
        for name in to_level_names(cells.dictionary, literal)
    ]
    return np.array(hashes, np.float64)[cells.indices.to_numpy()]


def _decode_times(cells: Any, feature: Feature, lenient: bool) -> Array:
    """Return seconds since 1970 or, by the local clock, the hour, or the days since Monday or 1 January."""
    if is_text(cells.type):
        local, utc_offset = _parse_times(cells, feature, lenient)
        seconds = local - utc_offset if feature.kind == "time" else local
    else:
        needs_local_time = getattr(cells.type, "tz", None) and feature.kind != "time"
        seconds = _to_seconds(pc.local_timestamp(cells) if needs_local_time else cells)
    if feature.kind == "season":
        days = np.nan_to_num(seconds // _SECONDS_PER_DAY).astype(np.int64).astype("M8[D]")
        return seconds / _SECONDS_PER_DAY - days.astype("M8[Y]").astype("M8[D]").astype(np.int64)
    if feature.kind == LOCAL_DAY:
        return seconds // _SECONDS_PER_DAY
    if feature.kind == "weekday":
        return (seconds / _SECONDS_PER_DAY + 3) % 7  # 1970 began on a Thursday.
    return seconds % _SECONDS_PER_DAY / 3600 if feature.kind == "hour" else seconds


def _parse_times(cells: Any, feature: Feature, lenient: bool) -> tuple[Array, Array | float]:
    """Return each time as it is written, and its offset from UTC, both in seconds."""
    with suppress(pa.ArrowInvalid):
        return _to_seconds(pc.cast(cast_to_text(cells), pa.timestamp("us"))), 0.0
    text = tidy_cells(cells)
    day_first = feature.column.day_first
    groups = pc.extract_regex(text, TIMESTAMP)

    def read_group(name: str) -> Array:
        digits = pc.struct_field(groups, name)
        return _to_floats(pc.if_else(pc.equal(digits, ""), "0", digits))

    first, second, third, hour = map(read_group, ("first", "second", "third", "hour"))
    is_year_first = first > 31
    if_year_last = (third, second, first) if day_first else (third, first, second)
    year, month, day = np.where(is_year_first, (first, second, third), if_year_last)
    months = np.nan_to_num(12 * (year - 1970) + month - 1).astype(np.int64).astype("M8[M]")
    month_start, month_stop = ((months + step).astype("M8[D]").astype(np.int64) for step in (0, 1))
    valid = (year > 999) & (month >= 1) & (month <= 12) & (day >= 1) & (day <= month_stop - month_start)
    valid &= (hour <= 24) & (is_year_first | (day_first is not None))
    invalid = np.flatnonzero(is_present(text) & ~valid)
    if invalid.size and not lenient:
        raise _make_cell_error(feature, cells, int(invalid[0]))
    am_pm = pc.struct_field(groups, "am_pm").fill_null("").to_numpy(zero_copy_only=False)
    hour = np.where(am_pm == "", hour, hour % 12 + 12 * (am_pm == "pm"))
    midnight = (month_start + day - 1) * _SECONDS_PER_DAY
    local = midnight + 3600 * hour + 60 * read_group("minute") + read_group("seconds")
    zone_hours = read_group("zone_hours")
    utc_offset = 3600 * zone_hours + 60 * np.copysign(read_group("zone_minutes"), zone_hours)
    return np.where(valid, local, np.nan), utc_offset


def _to_seconds(cells: Any) -> Array:
    if pa.types.is_date(cells.type):
        cells = cells.cast(pa.timestamp("s"))
    ticks = cells.cast(pa.int32() if pa.types.is_time32(cells.type) else pa.int64()).cast(pa.int64())
    per_second = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}[cells.type.unit]
    seconds, remainder = np.divmod(ticks.fill_null(0).to_numpy(), per_second)
    return np.where(is_present(cells), seconds + remainder / per_second, np.nan)


def _decode_lists(cells: Any, feature: Feature) -> Array:
    lengths = pc.list_value_length(cells).fill_null(0).to_numpy()
    invalid = np.flatnonzero((lengths != feature.width) & (lengths != 0))
    if invalid.size:
        problem = f"has {lengths[invalid[0]]} values, but earlier rows have {feature.width}"
        raise InvalidCellError(feature, invalid[0], f"{problem}. Give every list the same length")
    entries = _to_floats(cells.flatten()).reshape(-1, feature.width)
    values = np.full((len(cells), feature.width), np.nan, entries.dtype)
    values[lengths > 0] = entries
    return values


def _to_floats(cells: Any) -> Array:
    if pa.types.is_duration(cells.type):
        return _to_seconds(cells)
    if not pa.types.is_floating(cells.type):
        cells = pc.cast(cells, pa.float64(), safe=False)
    if cells.null_count:
        return cells.to_numpy(zero_copy_only=False)
    # Arrow's own conversion imports pandas, which takes longer than reading most tables.
    buffer = cells.buffers()[1] or b""
    return np.frombuffer(buffer, f"f{cells.type.byte_width}", cells.offset + len(cells))[cells.offset :]


def _to_flags(mask: Any) -> Array:
    return mask.fill_null(False).to_numpy(zero_copy_only=False)


def unwrap_cells(cells: Any) -> Any:
    """Return one array of the values themselves: not chunked, a dictionary, a view or an extension type."""
    cells = cells.combine_chunks() if isinstance(cells, pa.ChunkedArray) else cells
    cells = getattr(cells, "storage", cells)  # A tensor column is an extension of a list column.
    if pa.types.is_dictionary(cells.type):
        return unwrap_cells(cells.dictionary).take(cells.indices)
    return cells.cast(pa.large_string()) if pa.types.is_string_view(cells.type) else cells


def cast_to_text(cells: Any) -> Any:
    """Return the cells as strings. Bytes that are not UTF-8 are replaced, so they never pass for a number."""
    return pc.cast(replace_non_utf8(cells), pa.string())


def replace_non_utf8(cells: Any) -> Any:
    """Replace any bytes that are not UTF-8. A file may hold them even in a column of strings."""
    if not (is_text(cells.type) or cells.type in (pa.large_binary(), pa.binary_view())):
        return cells
    try:
        pc.cast(cells, pa.large_string()).validate(full=True)
    except pa.ArrowInvalid:
        as_bytes = cells.cast(pa.large_binary()).to_pylist()
        texts = [None if cell is None else cell.decode(errors="replace") for cell in as_bytes]
        return pa.array(texts, cells.type if cells.type == pa.large_string() else pa.string())
    return cells


def tidy_cells(cells: Any) -> Any:
    """Return the cells trimmed and in lower case, with null for each way of writing a missing value."""
    cells = pc.utf8_lower(pc.utf8_trim_whitespace(cast_to_text(cells)))
    cells = pc.replace_substring(cells, "\u2212", "-")
    return pc.if_else(pc.is_in(cells, pa.array(_MISSING_WORDS)), pa.scalar(None, pa.string()), cells)


def is_code(cells: Any) -> Array:
    """Return which cells are digits that a float would change: 007, or an id of 16 digits or more."""
    return _to_flags(pc.match_substring_regex(pc.utf8_trim_whitespace(cast_to_text(cells)), _CODE))


def is_present(cells: Any) -> Array:
    return _to_flags(cells.is_valid())


def is_list(dtype: Any) -> bool:
    dtype = getattr(dtype, "storage_type", dtype)
    return pa.types.is_list(dtype) or pa.types.is_large_list(dtype) or pa.types.is_fixed_size_list(dtype)


def is_number(dtype: Any) -> bool:
    checks = pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal, pa.types.is_boolean
    return any(check(dtype) for check in checks)


def is_text(dtype: Any) -> bool:
    return dtype in (pa.string(), pa.large_string(), pa.string_view(), pa.binary())
