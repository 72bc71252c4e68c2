"""Numbers written as text, in Arrow arrays."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from bigfkc.errors import optional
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
