"""pandas and polars frames."""

from typing import Any

import numpy as np

from bigfkc.errors import InputError
from bigfkc.storage.formats.arrays.memory import memory_array
from bigfkc.storage.formats.columns import Column, choose_columns, distinct, positions
from bigfkc.storage.formats.grids.gridded import gridded_source
from bigfkc.storage.formats.grids.variable import Variable
from bigfkc.storage.source import Selection, Source
from bigfkc.storage.weighted import with_weights
from bigfkc.values import Array

NAME = "the data frame"
FIRST_ROWS = 1000


def frame_source(frame: Any, selection: Selection) -> Source:
    if not len(frame):
        raise InputError("The data frame is empty. Give it rows of numbers.")
    members = frame.get_columns() if hasattr(frame, "get_columns") else [s for _, s in frame.items()]
    series = dict(zip(distinct([str(name) for name in frame.columns]), members, strict=True))
    columns = [_column(name, _values(member.head(FIRST_ROWS))) for name, member in series.items()]
    choice = choose_columns(columns, selection, NAME)
    source = gridded_source([_variable(n, series[n]) for n in choice.names], name=NAME, **choice.described)
    if selection.weights is None:
        return source
    name = list(series)[positions([selection.weights], list(series), "weights column")[0]]
    return with_weights(source, gridded_source([_variable(name, series[name])], name="weights"))


def _values(series: Any) -> Array:
    """The column's own memory where NumPy can use that; else numbers with NaN, or objects with None."""
    if not hasattr(series, "isna"):
        return series.cast(float).to_numpy() if series.dtype.is_decimal() else series.to_numpy()
    if isinstance(series.dtype, np.dtype) and series.dtype.kind != "O":
        return series.to_numpy()
    if series.dtype.kind in "biuf":
        return series.to_numpy(np.float64, na_value=np.nan)
    if series.dtype.name == "category":
        return series.astype(str).to_numpy(object)  # codes of a kind, even when they are written as numbers
    return series.to_numpy(object, na_value=None, copy=True)


def _column(name: str, first: Array) -> Column:
    present = [value for value in first if value is not None] if first.dtype.kind == "O" else first
    if len(present) and np.ndim(present[0]) == 1:
        return Column(name, "list" if np.asarray(present[0]).dtype.kind in "biuf" else "other")
    if first.dtype.kind in "biuf":
        return Column(name, "number", first)
    if first.dtype.kind != "O" or not len(present):
        return Column(name, "other")
    numbers = [value for value in present if _is_number(value)]
    if 2 * len(numbers) < len(present):
        return Column(name, "other")
    if len(numbers) == len(present) and all(isinstance(value, str) for value in numbers):
        return Column(name, "other", doubt="its numbers are held as text or categories; name it to use it")
    return Column(name, "number")  # so that a stray word is named, instead of costing the column


def _variable(name: str, series: Any) -> Variable:
    values = _values(series)
    if values.dtype.kind == "O":
        is_list = _column(name, values[:FIRST_ROWS]).kind == "list"
        values = _stacked(name, values) if is_list else _numbers(name, values)
    return Variable.of(memory_array(values, f"The column {name!r}"), 1 if values.ndim == 2 else None)


def _numbers(name: str, values: Array) -> Array:
    try:
        return values.astype(np.float64)
    except (TypeError, ValueError):
        row = next(i for i, value in enumerate(values) if value is not None and not _is_number(value))
        raise InputError(
            f"Row {row + 1:,} of the column {name!r} holds {values[row]!r}, which is not a number. "
            "Correct it, or choose other columns."
        ) from None


def _stacked(name: str, lists: Array) -> Array:
    first = np.asarray(next(value for value in lists if value is not None))
    stacked = np.full((len(lists), len(first)), np.nan, np.promote_types(first.dtype, np.float32))
    for row, value in enumerate(lists):
        if value is None:
            continue
        if np.shape(value) != first.shape:
            raise InputError(
                f"Row {row + 1:,} of the column {name!r} has {np.size(value)} values, but earlier rows have "
                f"{len(first)}. Give every list the same length."
            )
        stacked[row] = value
    return stacked


def _is_number(value: Any) -> bool:
    try:
        float(value)
    except (TypeError, ValueError):
        return False
    return True
