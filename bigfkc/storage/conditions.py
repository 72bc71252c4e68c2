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
    StrayCellError,
    as_text,
    is_code,
    is_number,
    is_present,
    is_text,
    pa,
    pc,
    tidied,
)
from bigfkc.values import Array

_FORM = re.compile(r"\s*(?P<column>.+?)\s*(?P<operator>!=|<=|>=|==|=|<|>)\s*(?P<values>.*?)\s*", re.S)
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?", re.I)
_SECOND_CONDITION = re.compile(r"(\s(and|or)\s|&|\|).*[<>=]", re.I)
_MONTH = re.compile(r"\d{4}-\d\d")
_ORDERS = {"<": "less", "<=": "less_equal", ">": "greater", ">=": "greater_equal"}  # in NumPy and Arrow alike
_TRUTHS = {"false": 0, "true": 1}


@dataclass(frozen=True)
class Condition:
    """A missing cell meets no condition but `COLUMN=`, whose empty value stands for it."""

    text: str
    column: str
    operator: str
    values: tuple[str, ...]

    @classmethod
    def parse(cls, text: str) -> Self:
        if not (found := _FORM.fullmatch(text)):
            raise InputError(
                f"--where {text!r} is no condition. Write COLUMN OP VALUE, where OP is one of "
                "= != < <= > >=, as in 'lang=de,fr'. Put it in quotes, or the shell takes < and >."
            )
        operator, written = found["operator"].replace("==", "="), re.sub(r"[\r\n]", " ", found["values"])
        if _SECOND_CONDITION.search(written) and written[0] not in "'\"":
            raise InputError(
                f"--where {text!r} seems to hold two conditions. Give each a --where of its own, and a row "
                "must meet both. If it is one value, put that in quotes."
            )
        quote = "'" if re.fullmatch("'.*'", written) else '"'
        values = next(csv.reader([written], quotechar=quote, skipinitialspace=True)) or [""]
        if operator in _ORDERS and (len(values) > 1 or not written):
            raise InputError(f"--where {text!r}: {operator} takes one value. Only = and != take a list.")
        return cls(text, found["column"], operator, tuple(value.strip() for value in values))

    def test(self, column: SingleColumn) -> Callable[[Box], Array]:
        """Which rows of a box meet it. The first cells settle how numbers and dates are written."""
        settled: list[_Reading] = []

        def met(box: Box) -> Array:
            cells = column.cells(box)
            if not settled and cells.null_count == len(cells):
                return self._met(np.zeros(len(cells), bool), np.zeros(len(cells), bool))
            if not settled:
                settled.append(self._reading(cells, column))
            try:
                return self._met(*settled[0](cells))
            except StrayCellError as fault:
                raise InputError(
                    f"--where {self.text!r} compares numbers or times, but row {box.start[0] + fault.row:,} "
                    f"of {self.column!r} holds {cells[fault.row].as_py()!r}. Correct or empty that cell."
                ) from None

        return met

    def _met(self, present: Array, matches: Array) -> Array:
        if self.operator == "!=":
            return present & ~matches
        return np.where(present, matches, "" in self.values)

    def _reading(self, first: Any, column: SingleColumn) -> "_Reading":
        """Choose how cells are compared: as numbers or times if they are such, and otherwise as text."""
        values = [value for value in self.values if value]
        cell_type = CellType.infer(column.name, first, column.conventions, untyped=column.untyped)
        kind, is_ordering = cell_type.column.kind, self.operator in _ORDERS
        if is_number(first.type) or pa.types.is_duration(first.type):
            numbers = [self._number(value) for value in values]
            if pa.types.is_integer(first.type):  # an id may be beyond float64
                return lambda cells: self._compared(cells.fill_null(0).to_numpy(), numbers, cells)
            return lambda cells: self._compared(cell_type.numbers(cells), numbers, cells)
        if kind == "time":
            times = [self._time(value, cell_type) for value in values]
            return lambda cells: self._compared(cell_type.numbers(cells), times, cells)
        if not is_text(first.type):
            raise InputError(f"--where cannot compare {self.column!r}, which holds {first.type}.")
        if is_ordering and kind == "other" and cell_type.column.left_out != "empty":
            raise InputError(
                f"--where {self.text!r} cannot put {self.column!r} in order, since it holds "
                f"{cell_type.column.left_out}. Write plain numbers, or dates as in 2030-01-31."
            )
        are_numbers = bool(values) and all(map(_NUMBER.fullmatch, values))
        if are_numbers and (is_ordering or (column.untyped and kind == "number")):
            return lambda cells: self._as_numbers(cells, cell_type)
        return lambda cells: self._as_text(cells, column.untyped)

    def _compared(self, found: Array, wanted: list[Any], cells: Any) -> tuple[Array, Array]:
        """The values stay Python's numbers, so that 0.1 is a float32 column's own 0.1."""
        compare, matches = getattr(np, _ORDERS.get(self.operator, "equal")), np.zeros(len(found), bool)
        with np.errstate(over="ignore"):
            for value in wanted:
                matches |= compare(found, value)
        return is_present(cells) & ~np.isnan(found), matches

    def _as_numbers(self, cells: Any, cell_type: CellType) -> tuple[Array, Array]:
        """3.50 equals 3.5, but a key such as 007 equals only itself."""
        values, numbers = [value for value in self.values if value], cell_type.numbers(cells)
        if self.operator in _ORDERS:
            return self._compared(numbers, [float(values[0])], cells)
        quantities = np.array(values, float)[~is_code(pa.array(values))]
        present, equal_as_numbers = self._compared(numbers, quantities.tolist(), cells)
        return present, np.where(is_code(cells), self._as_text(cells, untyped=True)[1], equal_as_numbers)

    def _as_text(self, cells: Any, untyped: bool) -> tuple[Array, Array]:
        """In a text file, NA and its like mean missing, unless they are what is asked for."""
        text = pc.utf8_trim_whitespace(as_text(cells))
        if self.operator in _ORDERS:
            matches = getattr(pc, _ORDERS[self.operator])(text, self.values[0])
        else:
            truths = {value.lower() for value in self.values} & _TRUTHS.keys()
            spellings = [spell(truth) for truth in truths for spell in (str.lower, str.title, str.upper)]
            matches = pc.is_in(text, pa.array([*filter(None, self.values), *spellings], pa.string()))
        matched, filled = (
            m.fill_null(False).to_numpy(zero_copy_only=False) for m in (matches, pc.not_equal(text, ""))
        )
        if untyped:
            filled &= is_present(tidied(cells)) | (matched & (self.operator not in _ORDERS))
        return filled, matched

    def _number(self, value: str) -> float:
        if value.lower() in _TRUTHS:
            return _TRUTHS[value.lower()]
        if not _NUMBER.fullmatch(value):
            raise InputError(
                f"--where {self.text!r}: {self.column!r} holds numbers, and {value!r} is not one. "
                "Give each condition a --where of its own."
            )
        return int(value) if re.fullmatch(r"[-+]?\d{1,19}", value) else float(value)

    def _time(self, value: str, cell_type: CellType) -> float:
        """A month stands for its start, where that cannot be mistaken."""
        is_month = _MONTH.fullmatch(value) and self.operator in ("<", ">=")
        seconds = cell_type.numbers(pa.array([f"{value}-01" if is_month else value]), lenient=True)[0]
        if np.isnan(seconds):
            raise InputError(
                f"--where {self.text!r}: {self.column!r} holds times, and {value!r} is not one. "
                "Write it as in 2030-01-31 14:30."
            )
        return float(seconds)


_Reading = Callable[[Any], tuple[Array, Array]]  # from cells to which are present, and which match
