"""What a result was made from, and how to read that input, or another, in the same way."""

import os
from dataclasses import replace
from typing import Any

from bigfkc.engine.inputs import open_matching_input
from bigfkc.engine.label import EMBEDDING
from bigfkc.jobs.inventory import Inventory
from bigfkc.jobs.result import Result
from bigfkc.options import LabelOptions
from bigfkc.storage.inputs import open_source
from bigfkc.storage.places.location import Location, locate
from bigfkc.storage.source import Conventions, Selection, Source

_READING_OPTIONS = ("array", "columns", "feature_dim", "text", "batch", "weights", "mask", "where", "missing")
_CORE_OPTIONS = ("algorithm", "kernel", "metric", "m", "gamma", "landmarks", "params")


def input_location(result: Result) -> Location | None:
    """Return where the input was, or None if it was an object in memory."""
    name = result.header["input"]["name"]
    return locate(name) if "://" in name or os.path.isabs(name) else None  # noqa: PTH117


def stored_selection(result: Result, *, by_name: bool = False) -> Selection:
    """Return the selection that chose the clustered features, with `by_name` by their stored names."""
    options = result.options
    feature_names = result.report["feature_names"] or ()
    columns = tuple(options["columns"] or (feature_names if by_name else ())) or None
    kinds = result.report.get("feature_kinds", {})
    if columns and len(columns) == len(feature_names):  # a prediction's columns may have been renamed
        kinds = {new: kinds[old] for new, old in zip(columns, feature_names, strict=True) if old in kinds}
    keywords: dict[str, Any] = {
        name: options.get(name) for name in ("label_column", "batch", "text", "nodata")
    }
    if not columns:
        keywords |= {name: options[name] for name in ("all_columns", "exclude") if options.get(name)}
    weights = recall_reading_options(result).get("weights")
    conventions = Conventions.from_header(result.header)
    return Selection(
        options["array"],
        columns,
        options["feature_dim"],
        weights,
        kinds=kinds,
        conventions=conventions,
        **keywords,
    )


def open_clustered_features(result: Result, data: Any) -> Source:
    """Open the result's input, or a part of it, with the features that were clustered."""
    source = open_source(data, stored_selection(result))
    names = result.report["feature_names"]
    # Which columns are the default has changed since the first results, so the report's names say more.
    if source.layout.kinds and names and list(source.layout.feature_names or ()) != names:
        return open_source(data, stored_selection(result, by_name=True))
    return source


def open_stored_vectors(result: Result) -> Source:
    """Open the embeddings of a result's texts."""
    return open_source(result.store.location, Selection(array=EMBEDDING.name))


def recall_reading_options(result: Result) -> dict[str, Any]:
    """Return the options with which the result's own input is read, wherever the working folder now is."""
    options = inherit_options(result, *_READING_OPTIONS)
    if inventory := Inventory.load(result.store):
        options |= {name: value for name, value in inventory.options.items() if name in _READING_OPTIONS}
    return options


def recall_conventions(result: Result) -> Conventions:
    """Return the conventions for other rows. Whether their chunks are absent on purpose is an option."""
    return replace(Conventions.from_header(result.header), absent_chunks="missing")


def core_options(earlier: Result) -> dict[str, Any]:
    """Return the stored options from which the result's core is built."""
    return {name: earlier.options[name] for name in _CORE_OPTIONS if name in earlier.options}


def inherit_options(earlier: Result, *names: str) -> dict[str, Any]:
    """Return these options of a result, and those that say what is missing."""
    stored = {name: earlier.options.get(name) for name in (*names, "nodata", "absent_chunks")}
    # A dict stands for a value in memory, which the result could not record.
    inherited = {name: value for name, value in stored.items() if not isinstance(value, dict)}
    if earlier.options["missing"] == "impute":
        inherited["missing"] = "impute"
    return inherited


def open_as_fitted(
    data: Any, options: LabelOptions, earlier: Result, conventions: Conventions
) -> tuple[Source, LabelOptions]:
    """Open the new input as the fitted one was opened, unless the options say otherwise."""
    model = earlier.model
    feature_names = model.feature_names or ()
    columns = tuple(earlier.options["columns"] or feature_names) or None
    if options.columns and set(options.columns) not in (set(columns or ()), set(feature_names)):
        columns = options.columns  # they were renamed, so they are matched by position
    axes = {name: getattr(options, name) or earlier.options[name] for name in ("array", "feature_dim")}
    as_fitted = options.model_copy(update={**axes, "columns": columns})
    return open_matching_input(data, as_fitted, options, model, conventions)
