"""The conditions of `--where`, which are parsed and never evaluated as code."""

import csv
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from bigfkc.errors import InputError
from bigfkc.storage.blocks import Box
from bigfkc.storage.columns import CellType, SingleColumn
from bigfkc.storage.formats.decoding import (
    InvalidCellError,
    cast_to_text,
    is_code,
    is_number,
    is_present,
    is_text,
    pa,
    pc,
    tidy_cells,
)
from bigfkc.values import Array

_CONDITION = re.compile(r"\s*(?P<column>.+?)\s*(?P<operator>!=|<=|>=|==|=|<|>)\s*(?P<values>.*?)\s*", re.S)
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?", re.I)
_SECOND_CONDITION = re.compile(r"(\s(and|or)\s|&|\|).*[<>=]", re.I)
_MONTH = re.compile(r"\d{4}-\d\d")
# NumPy and Arrow have the same names for these comparisons.
_ORDERINGS = {"<": "less", "<=": "less_equal", ">": "greater", ">=": "greater_equal"}
_BOOLEANS = {"false": 0, "true": 1}

# A comparer takes cells, and returns two arrays of flags: which are present, and which match a value.
_Comparer = Callable[[Any], tuple[Array, Array]]


@dataclass(frozen=True)
class Condition:
    """One `COLUMN OP VALUES`. A missing cell meets only `COLUMN=`, whose empty value stands for it."""

    text: str  # as the user wrote it
    column: str
    operator: str
    values: tuple[str, ...]

    @classmethod
    def parse(cls, text: str) -> Self:
        match = _CONDITION.fullmatch(text)
        if not match:
            raise InputError(
                f"--where {text!r} is no condition. Write COLUMN OP VALUE, where OP is one of "
                "= != < <= > >=, as in 'lang=de,fr'. Put it in quotes, or the shell takes < and >."
            )
        operator = match["operator"].replace("==", "=")
        written = re.sub(r"[\r\n]", " ", match["values"])
        if _SECOND_CONDITION.search(written) and written[0] not in "'\"":
            raise InputError(
                f"--where {text!r} seems to hold two conditions. Give each a --where of its own, and a row "
                "must meet both. If it is one value, put that in quotes."
            )
        quote = "'" if re.fullmatch("'.*'", written) else '"'
        values = next(csv.reader([written], quotechar=quote, skipinitialspace=True)) or [""]
        if operator in _ORDERINGS and (len(values) > 1 or not written):
            raise InputError(f"--where {text!r}: {operator} takes one value. Only = and != take a list.")
        return cls(text, match["column"], operator, tuple(value.strip() for value in values))

    def make_test(self, column: SingleColumn) -> Callable[[Box], Array]:
        """Return a function that flags the rows of a box that meet the condition.

        The first cells that are present settle how the column's numbers and dates are written.
        """
        compare: _Comparer | None = None

        def flag_rows(box: Box) -> Array:
            nonlocal compare
            cells = column.cells(box)
            if compare is None:
                if cells.null_count == len(cells):
                    return self._apply_operator(np.zeros(len(cells), bool), np.zeros(len(cells), bool))
                compare = self._choose_comparer(cells, column)
            try:
                return self._apply_operator(*compare(cells))
            except InvalidCellError as error:
                raise InputError(
                    f"--where {self.text!r} compares numbers or times, but row {box.start[0] + error.row:,} "
                    f"of {self.column!r} holds {cells[error.row].as_py()!r}. Correct or empty that cell."
                ) from None

        return flag_rows

    def _apply_operator(self, present: Array, matches: Array) -> Array:
        if self.operator == "!=":
            return present & ~matches
        return np.where(present, matches, "" in self.values)

    def _choose_comparer(self, first: Any, column: SingleColumn) -> _Comparer:
        """Choose how cells are compared: as numbers or times if they are such, and otherwise as text."""
        values = [value for value in self.values if value]
        cell_type = CellType.infer(column.name, first, column.conventions, untyped=column.untyped)
        kind = cell_type.column.kind
        is_ordering = self.operator in _ORDERINGS
        if is_number(first.type) or pa.types.is_duration(first.type):
            numbers = [self._parse_number(value) for value in values]
            if pa.types.is_integer(first.type):  # An id may be too large for float64 to hold exactly.
                return lambda cells: self._compare_numbers(cells.fill_null(0).to_numpy(), numbers, cells)
            return lambda cells: self._compare_numbers(cell_type.to_numbers(cells), numbers, cells)
        if kind == "time":
            times = [self._parse_time(value, cell_type) for value in values]
            return lambda cells: self._compare_numbers(cell_type.to_numbers(cells), times, cells)
        if not is_text(first.type):
            raise InputError(f"--where cannot compare {self.column!r}, which holds {first.type}.")
        if is_ordering and kind == "other" and cell_type.column.left_out != "empty":
            raise InputError(
                f"--where {self.text!r} cannot put {self.column!r} in order, since it holds "
                f"{cell_type.column.left_out}. Write plain numbers, or dates as in 2030-01-31."
            )
        are_numbers = bool(values) and all(map(_NUMBER.fullmatch, values))
        if are_numbers and (is_ordering or (column.untyped and kind == "number")):
            return lambda cells: self._compare_text_as_numbers(cells, cell_type)
        return lambda cells: self._compare_text(cells, column.untyped)

    def _compare_numbers(self, numbers: Array, wanted: list[Any], cells: Any) -> tuple[Array, Array]:
        """Compare with `wanted` as Python numbers, so that 0.1 equals the 0.1 of a float32 column."""
        compare = getattr(np, _ORDERINGS.get(self.operator, "equal"))
        matches = np.zeros(len(numbers), bool)
        with np.errstate(over="ignore"):
            for value in wanted:
                matches |= compare(numbers, value)
        return is_present(cells) & ~np.isnan(numbers), matches

    def _compare_text_as_numbers(self, cells: Any, cell_type: CellType) -> tuple[Array, Array]:
        """Compare so that 3.50 equals 3.5, but a key such as 007 equals only itself."""
        values = [value for value in self.values if value]
        numbers = cell_type.to_numbers(cells)
        if self.operator in _ORDERINGS:
            return self._compare_numbers(numbers, [float(values[0])], cells)
        quantities = np.array(values, float)[~is_code(pa.array(values))]
        present, equal_as_numbers = self._compare_numbers(numbers, quantities.tolist(), cells)
        _, equal_as_text = self._compare_text(cells, untyped=True)
        return present, np.where(is_code(cells), equal_as_text, equal_as_numbers)

    def _compare_text(self, cells: Any, untyped: bool) -> tuple[Array, Array]:
        text = pc.utf8_trim_whitespace(cast_to_text(cells))
        if self.operator in _ORDERINGS:
            matches = getattr(pc, _ORDERINGS[self.operator])(text, self.values[0])
        else:
            booleans = {value.lower() for value in self.values} & _BOOLEANS.keys()
            spellings = [spell(word) for word in booleans for spell in (str.lower, str.title, str.upper)]
            matches = pc.is_in(text, pa.array([*filter(None, self.values), *spellings], pa.string()))
        matched = matches.fill_null(False).to_numpy(zero_copy_only=False)
        present = pc.not_equal(text, "").fill_null(False).to_numpy(zero_copy_only=False)
        if untyped:  # In a text file, NA and the like mean missing, unless the condition names them.
            present &= is_present(tidy_cells(cells)) | (matched & (self.operator not in _ORDERINGS))
        return present, matched

    def _parse_number(self, value: str) -> float:
        if value.lower() in _BOOLEANS:
            return _BOOLEANS[value.lower()]
        if not _NUMBER.fullmatch(value):
            raise InputError(
                f"--where {self.text!r}: {self.column!r} holds numbers, and {value!r} is not one. "
                "Give each condition a --where of its own."
            )
        return int(value) if re.fullmatch(r"[-+]?\d{1,19}", value) else float(value)

    def _parse_time(self, value: str, cell_type: CellType) -> float:
        """Return seconds since 1970. A month stands for its start after < and >=, where that is clear."""
        is_month = _MONTH.fullmatch(value) and self.operator in ("<", ">=")
        seconds = cell_type.to_numbers(pa.array([f"{value}-01" if is_month else value]), lenient=True)[0]
        if np.isnan(seconds):
            raise InputError(
                f"--where {self.text!r}: {self.column!r} holds times, and {value!r} is not one. "
                "Write it as in 2030-01-31 14:30."
            )
        return float(seconds)
