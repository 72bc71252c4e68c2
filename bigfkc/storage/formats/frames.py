"""pandas and polars frames. Arrow is needed only for categories and timestamps."""

from dataclasses import replace
from typing import Any

import numpy as np

from bigfkc.errors import InputError, optional
from bigfkc.storage.dataset import with_weights
from bigfkc.storage.formats.arrays import memory_array
from bigfkc.storage.formats.column_roles import (
    FIRST_ROWS,
    Column,
    Feature,
    choose,
    number_column,
    text_column,
)
from bigfkc.storage.formats.gridded import Variable, gridded_source
from bigfkc.storage.source import Selection, Source, distinct
from bigfkc.values import Array

NAME = "the data frame"


def frame_source(frame: Any, selection: Selection) -> Source:
    if not len(frame):
        raise InputError("The data frame is empty. Give it rows of numbers.")
    series = series_by_name(frame)
    choice = choose(
        [_column(name, member.head(FIRST_ROWS)) for name, member in series.items()], selection, NAME
    )
    variables = [_variable(feature, series[feature.column.name]) for feature in choice.features]
    widened = (replace(f, width=len(v.features)) for f, v in zip(choice.features, variables, strict=True))
    described = replace(choice, features=tuple(widened)).described()

    def levels_at(rows: Array) -> dict[str, list[str | None]]:
        from bigfkc.storage.formats.decoding import level_texts, plain

        categories = (feature.name for feature in choice.features if feature.kind == "category")
        return {name: level_texts(plain(arrow_of(series[name])).take(rows)) for name in categories}

    source: Source = gridded_source(variables, name=NAME, levels_at=levels_at, **described)
    source = source.described(fingerprint=source.layout.fingerprint | choice.fingerprint())
    if choice.weights is None:
        return source
    weights = _variable(choice.weights, series[choice.weights.name])
    return with_weights(source, gridded_source([weights], name="weights"))


def series_by_name(frame: Any) -> dict[str, Any]:
    members = frame.get_columns() if hasattr(frame, "get_columns") else [s for _, s in frame.items()]
    return dict(zip(distinct([str(name) for name in frame.columns]), members, strict=True))


def _values(series: Any) -> Array:
    """The column's own memory where NumPy can use that; else numbers with NaN, or objects with None."""
    if not hasattr(series, "isna"):
        return series.cast(float).to_numpy() if series.dtype.is_decimal() else series.to_numpy()
    if isinstance(series.dtype, np.dtype) and series.dtype.kind != "O":
        return series.to_numpy()
    if series.dtype.kind in "biuf":
        return series.to_numpy(np.float64, na_value=np.nan)
    if series.dtype.name == "category":
        return series.astype(object).to_numpy(na_value=None, copy=True)
    return series.to_numpy(object, na_value=None, copy=True)


def _column(name: str, head: Any) -> Column:
    first, declared = _values(head), str(head.dtype).lower().startswith(("categor", "enum"))
    present = [value for value in first if value is not None] if first.dtype.kind == "O" else first
    if len(present) and np.ndim(present[0]) == 1:
        return Column(name, "list" if np.asarray(present[0]).dtype.kind in "biuf" else "other")
    if first.dtype.kind in "biuf":
        return number_column(name, first)
    if first.dtype.kind == "m" or (len(present) and hasattr(present[0], "total_seconds")):
        return Column(name, "number", on_request=True)
    if first.dtype.kind == "M" or (len(present) and hasattr(present[0], "isoformat")):
        return Column(name, "time")
    if first.dtype.kind != "O" or (len(present) and isinstance(present[0], dict | bytes)):
        return Column(name, "other")
    numbers = [] if declared else [value for value in present if _is_number(value)]
    all_spelled_numbers = len(numbers) == len(present) == sum(map(_is_text, numbers))
    if 2 * len(numbers) >= len(present) > 0 and not all_spelled_numbers:
        return Column(name, "number")  # so that a stray word is named, instead of costing the column
    return text_column(
        name, [text for text in map(str, present) if text.strip()], len(numbers), declared=declared
    )


def _is_text(value: Any) -> bool:
    return isinstance(value, str)


def arrow_of(series: Any) -> Any:
    arrow = optional("pyarrow", "tables")
    if hasattr(series, "to_arrow"):
        return series.to_arrow()
    if series.dtype.name == "category" and series.cat.categories.dtype.name == "interval":
        series = series.cat.rename_categories(str)
    try:
        return arrow.array(series, from_pandas=True)
    except (arrow.ArrowInvalid, arrow.ArrowTypeError):  # objects of several types
        return arrow.array(series.astype("string"), arrow.string(), from_pandas=True)


def _variable(feature: Feature, series: Any) -> Variable:
    name = feature.column.name
    if feature.kind in ("number", "list") and not feature.column.on_request:
        if (values := _values(series)).dtype.kind == "O":
            values = _stacked(name, values) if feature.kind == "list" else _numbers(name, values)
    else:
        from bigfkc.storage.formats.decoding import StrayCellError, decoded

        try:
            values = decoded(arrow_of(series), feature)[:, 0]
        except StrayCellError as fault:
            raise fault.located(NAME, 0) from None
    return Variable.of(memory_array(values, f"The column {name!r}"), 1 if values.ndim == 2 else None)


def _numbers(name: str, values: Array) -> Array:
    try:
        return values.astype(np.float64)
    except (TypeError, ValueError):
        row = next(i for i, value in enumerate(values) if value is not None and not _is_number(value))
        raise InputError(
            f"Row {row + 1:,} of the column {name!r} holds {values[row]!r}, which is not a number. "
            f"Correct it, or read the column as {name}:category."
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
