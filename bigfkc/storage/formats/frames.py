"""pandas and polars frames. Arrow is needed only for categories and timestamps."""

import re
from dataclasses import replace
from typing import Any

import numpy as np

from bigfkc.errors import InputError, import_optional
from bigfkc.storage.dataset import with_weights
from bigfkc.storage.formats.arrays import wrap_array
from bigfkc.storage.formats.column_roles import (
    INSPECTED_ROWS,
    Column,
    Feature,
    choose_features,
    infer_number_column,
    infer_text_column,
)
from bigfkc.storage.formats.gridded import Variable, make_gridded_source
from bigfkc.storage.source import Selection, Source, make_unique_names
from bigfkc.values import Array

_FRAME_NAME = "the data frame"


def open_data_frame(frame: Any, selection: Selection) -> Source:
    if not len(frame):
        raise InputError("The data frame is empty. Give it rows of numbers.")
    series = split_into_series(frame)
    columns = [infer_role(name, series[name].head(INSPECTED_ROWS)) for name in series]
    choice = choose_features(columns, selection, _FRAME_NAME)
    variables = [_make_variable(feature, series[feature.column.name]) for feature in choice.features]
    pairs = zip(choice.features, variables, strict=True)
    features = tuple(replace(feature, width=len(variable.features)) for feature, variable in pairs)
    choice = replace(choice, features=features)

    def levels_at(rows: Array) -> dict[str, list[str | None]]:
        from bigfkc.storage.formats.decoding import to_level_names, unwrap_cells

        categories = (feature.name for feature in features if feature.kind == "category")
        return {
            name: to_level_names(unwrap_cells(series_to_arrow(series[name])).take(rows))
            for name in categories
        }

    source: Source = make_gridded_source(
        variables, name=_FRAME_NAME, levels_at=levels_at, **choice.layout_fields
    )
    source = source.with_layout(fingerprint=source.layout.fingerprint | choice.fingerprint_fields)
    if choice.weights is None:
        return source
    weights = _make_variable(choice.weights, series[choice.weights.name])
    return with_weights(source, make_gridded_source([weights], name="weights"))


def pack_index(data: Any) -> bytes | None:
    """Return a pandas frame's index as an Arrow file. Other data, and the default index, give None."""
    if not (hasattr(data, "iloc") and hasattr(data, "to_numpy")):
        return None
    import pandas

    if data.index.equals(pandas.RangeIndex(len(data))):
        return None
    arrow = import_optional("pyarrow", "tables")
    try:
        table = arrow.Table.from_pandas(pandas.DataFrame(index=data.index), preserve_index=True)
    except (arrow.ArrowException, TypeError) as error:
        raise InputError(f"The frame's index cannot be stored: {error}.") from None
    sink = arrow.BufferOutputStream()
    with arrow.ipc.new_file(
        sink, table.schema, options=arrow.ipc.IpcWriteOptions(compression="zstd")
    ) as file:
        file.write_table(table)
    return sink.getvalue().to_pybytes()


def unpack_index(content: bytes) -> Any:
    return import_optional("pyarrow", "tables").ipc.open_file(content).read_pandas().index


def split_into_series(frame: Any) -> dict[str, Any]:
    """Return a frame's columns under distinct names."""
    series = frame.get_columns() if hasattr(frame, "get_columns") else [s for _, s in frame.items()]
    return dict(zip(make_unique_names([str(name) for name in frame.columns]), series, strict=True))


def series_to_arrow(series: Any) -> Any:
    arrow = import_optional("pyarrow", "tables")
    if hasattr(series, "to_arrow"):
        return series.to_arrow()
    if series.dtype.name == "category" and series.cat.categories.dtype.name == "interval":
        series = series.cat.rename_categories(str)
    try:
        return arrow.array(series, from_pandas=True)
    except UnicodeEncodeError:  # Python keeps a byte that is not UTF-8 as a lone surrogate.
        cells = [re.sub("[\ud800-\udfff]", "\ufffd", c) if isinstance(c, str) else c for c in series]
        return series_to_arrow(type(series)(cells, dtype=object))
    except (arrow.ArrowInvalid, arrow.ArrowTypeError):  # It holds objects of several types.
        return arrow.array(series.astype("string"), arrow.string(), from_pandas=True)


def _to_numpy(series: Any) -> Array:
    """Return the column's own memory if NumPy can use it, or else numbers with NaN or objects with None."""
    if not hasattr(series, "isna"):  # It comes from polars.
        return series.cast(float).to_numpy() if series.dtype.is_decimal() else series.to_numpy()
    if isinstance(series.dtype, np.dtype) and series.dtype.kind != "O":
        return series.to_numpy()
    if series.dtype.kind in "biuf":
        return series.to_numpy(np.float64, na_value=np.nan)
    if series.dtype.name == "category":
        return series.astype(object).to_numpy(na_value=None, copy=True)
    return series.to_numpy(object, na_value=None, copy=True)


def infer_role(name: str, head: Any) -> Column:
    """Infer what a column holds from its first rows."""
    values = _to_numpy(head)
    present = [value for value in values if value is not None] if values.dtype.kind == "O" else values
    example: Any = present[0] if len(present) else None
    if np.ndim(example) == 1:
        return Column(name, "list" if np.asarray(example).dtype.kind in "biuf" else "other")
    if values.dtype.kind in "biuf":
        return infer_number_column(name, values)
    if values.dtype.kind == "m" or hasattr(example, "total_seconds"):
        return Column(name, "number", opt_in=True)
    if values.dtype.kind == "M" or hasattr(example, "isoformat"):
        return Column(name, "time")
    if values.dtype.kind != "O" or isinstance(example, dict | bytes):
        return Column(name, "other")
    is_categorical = str(head.dtype).lower().startswith(("categor", "enum"))
    numbers = [] if is_categorical else [value for value in present if _is_number(value)]
    is_numbers_as_text = len(numbers) == len(present) and all(isinstance(value, str) for value in numbers)
    if 2 * len(numbers) >= len(present) > 0 and not is_numbers_as_text:
        return Column(name, "number")  # An error then names a stray word, and the column is not left out.
    texts = [text for text in map(str, present) if text.strip()]
    return infer_text_column(name, texts, len(numbers), is_categorical=is_categorical)


def _make_variable(feature: Feature, series: Any) -> Variable:
    name = feature.column.name
    if feature.kind in ("number", "list") and not feature.column.opt_in:
        values = _to_numpy(series)
        if values.dtype.kind == "O":
            values = _stack_lists(name, values) if feature.kind == "list" else _cast_objects(name, values)
    else:
        from bigfkc.storage.formats.decoding import InvalidCellError, decode_cells

        try:
            values = decode_cells(series_to_arrow(series), feature)[:, 0]
        except InvalidCellError as error:
            raise error.to_input_error(_FRAME_NAME, 0) from None
    return Variable.from_array(wrap_array(values, f"The column {name!r}"), 1 if values.ndim == 2 else None)


def _cast_objects(name: str, values: Array) -> Array:
    try:
        return values.astype(np.float64)
    except (TypeError, ValueError):
        row = next(i for i, value in enumerate(values) if value is not None and not _is_number(value))
        raise InputError(
            f"Row {row + 1:,} of the column {name!r} holds {values[row]!r}, which is not a number. "
            f"Correct it, or read the column as {name}:category."
        ) from None


def _stack_lists(name: str, lists: Array) -> Array:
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
