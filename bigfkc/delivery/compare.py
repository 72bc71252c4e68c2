"""Crossing a result's clusters with other labels of the same rows."""

import os
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from bigfkc.descriptions.wording import MISSING
from bigfkc.errors import InputError, translate_os_errors
from bigfkc.jobs.growth import reopen_input
from bigfkc.jobs.inventory import Inventory, conceal_partitions
from bigfkc.jobs.origin import stored_selection
from bigfkc.jobs.result import Result, open_result
from bigfkc.metrics.comparisons import adjusted_rand_index, normalised_mutual_information
from bigfkc.options import CompareOptions, Path, accepts_options
from bigfkc.runtime.executor import log
from bigfkc.runtime.memory import LIBRARY_BYTES, MIB, MemoryEstimate, default_budget
from bigfkc.storage.blocks import Blocks, Box
from bigfkc.storage.places.location import Folder, locate
from bigfkc.storage.results.reader import ResultReader
from bigfkc.storage.results.store import ResultStore
from bigfkc.values import Array

_MAX_CELLS = 2**22  # of the table of counts
_MAX_VALUES = 100_000
_READING_BYTES = 160 * MIB  # Arrow, and a piece of a column
_COUNTING_BYTES = 24 * _MAX_CELLS
_PIECE_ROWS = 2**15
_PERIOD_FORMATS = {"day": "%Y-%m-%d", "week": "%G-W%V", "month": "%Y-%m", "year": "%Y"}

# It returns the distinct values of a box's rows, with None for a missing one, and each row's index among
# those. It must be given the boxes in order.
_ValueReader = Callable[[Box], tuple[list[Any], Array]]


@accepts_options(CompareOptions)
def compare(
    result: Path | Result,
    with_: Any = None,
    *,
    level: int | None = None,
    input: Any = None,
    memory: int | str | None = None,
) -> dict[str, Any]:
    """Count each cluster's rows by another label, and say how well the two agree.

    Parameters
    ----------
    result : Result or path-like
        A complete result.
    with_ : str, path-like, Result or array-like
        A column of the input; a column of times followed by ":day", ":week", ":month" or ":year"; a .npy file
        or an array with a label for each row, and -1 for none; or another result of the same rows.

    Returns
    -------
    dict
        The sorted `values`, and the `counts` of shape (n_clusters, n_values) with the given `names`.
        Rows in no cluster are left out, and those without a value count under "(missing)". Of the others,
        `ari` is the adjusted Rand index, and `nmi` the mutual information divided by the larger entropy.

    Raises
    ------
    InputError
        If there is no such column, the labels are of other rows, or they have too many values.

    Examples
    --------
    >>> import bigfkc
    >>> from sklearn.datasets import make_blobs
    >>> X, y = make_blobs(600, centers=3, cluster_std=0.3, random_state=0)
    >>> comparison = bigfkc.compare(bigfkc.cluster(X), y)
    >>> comparison["values"], comparison["ari"]
    ([0, 1, 2], 1.0)
    """
    options = CompareOptions.parse(CompareOptions.pick_given(locals()))
    result = open_result(result)
    with translate_os_errors():
        cuts = {options.level: result.cut(options.level).leaf_labels} if options.level else {}
        reader = ResultReader.open_layers(result.store.location, [] if cuts else ["label"], cuts)
        needs = MemoryEstimate(
            LIBRARY_BYTES, _READING_BYTES, _COUNTING_BYTES + 64 * reader.blocks.rows, 0, ""
        )
        needs.count_workers_within(default_budget() if options.memory is None else options.memory, 1)
        read_values, period = _open_values(result, options)
        names = [None] * options.level if options.level else result.report["names"]
        values, counts = _count_rows(reader, read_values, len(names))

    known = counts[:, [value is not None for value in values]]
    is_scored = known.sum() > 1
    return {
        "status": "complete",
        "period": period,
        "names": names,
        "values": [MISSING if value is None else value for value in values],
        "counts": counts.tolist(),
        "ari": adjusted_rand_index(known) if is_scored else None,
        "nmi": normalised_mutual_information(known) if is_scored else None,
    }


def _count_rows(reader: ResultReader, read_values: _ValueReader, n_clusters: int) -> tuple[list[Any], Array]:
    """Return the sorted values that any labelled row has, and the counts of shape (n_clusters, n_values)."""
    max_values = min(_MAX_VALUES, _MAX_CELLS // n_clusters)
    column_by_value: dict[Any, int] = {}
    counts = np.zeros((max_values, n_clusters), np.int64)  # Pages that are never written take no memory.
    for box, labels in _iter_pieces(reader):
        values, indices = read_values(box)
        indices, labels = indices[labels >= 0], labels[labels >= 0]
        columns = np.zeros(len(values), np.int64)
        for index in np.flatnonzero(np.bincount(indices)):
            columns[index] = column_by_value.setdefault(values[index], len(column_by_value))
        if len(column_by_value) > max_values:
            raise InputError(
                f"--with has over {max_values:,} values, which is the limit beside {n_clusters:,} clusters. "
                "Give classes or periods, and not ids or measurements, or take fewer clusters with --level."
            )
        np.add.at(counts.reshape(-1), columns[indices] * n_clusters + labels, 1)
    ordered = sorted(column_by_value, key=lambda value: (value is None, isinstance(value, str), value))
    return ordered, counts[[column_by_value[value] for value in ordered]].T


def _iter_pieces(reader: ResultReader) -> Iterator[tuple[Box, Array]]:
    """Yield boxes with their labels. A table's blocks are cut smaller, since its cells may be long texts."""
    for box in reader.blocks:
        (labels,) = reader.read_layers(box).values()
        if len(box.shape) > 1:
            yield box, labels
            continue
        for piece in Blocks(box.shape, (_PIECE_ROWS,)):
            yield piece.shift(box.start[0]), labels[piece.slices]


def _open_values(result: Result, options: CompareOptions) -> tuple[_ValueReader, str | None]:
    """Return the reader of what `--with` names, and its period if it has one."""
    other = options.with_
    if isinstance(other, Result):
        return _open_other_result(result, open_result(other)), None
    if not isinstance(other, str | os.PathLike):
        return _open_labels(result, np.asarray(other).view, "The array"), None
    name = os.fspath(other)
    if name.lower().endswith(".npy"):
        return _open_labels(result, partial(_map_array, name), name), None
    if name.rstrip("/").lower().endswith(".zarr") or (name and ResultStore(locate(name)).read_header()):
        return _open_other_result(result, open_result(name)), None
    return _open_column(result, name, options.input)


def _map_array(path: str) -> Array:
    place = locate(path)
    if not (isinstance(place, Folder) and place.path.is_file()):
        raise InputError(f"--with {place} is not a file on this machine. Check the path.")
    try:
        return np.load(place.path, mmap_mode="r")
    except (ValueError, EOFError):
        raise InputError(
            f"{place} holds neither numbers nor texts. Save labels.astype(str) with numpy.save."
        ) from None


def _open_labels(result: Result, open_array: Callable[[], Array], name: str) -> _ValueReader:
    """The array is opened anew for each box, or all of a file's pages would stay in memory."""
    labels = open_array()
    grid = result.labels.shape
    if labels.shape not in (grid, (result.labels.size,), (result.labels.size, 1)):
        raise InputError(
            f"{name} has the shape {labels.shape}. Give a label for each row, in the shape {grid}."
        )

    return lambda box: _encode_labels(open_array().reshape(grid)[box.slices].ravel())


def _open_other_result(result: Result, other: Result) -> _ValueReader:
    own_files, other_files = (
        [conceal_partitions(file) for file in inventory.segments.files] if inventory else []
        for inventory in (Inventory.load(result.store), Inventory.load(other.store))
    )
    is_reordered = own_files != other_files and set(own_files) == set(other_files)
    if other.labels.shape != result.labels.shape or is_reordered:
        raise InputError(
            f"{other.path} holds other rows than {result.path}, or holds them in another order. Label "
            "one input with both models, by predict, and compare those results."
        )
    if other.report["input"] != result.report["input"]:
        log.warning(
            f"{other.path} was made from {other.report['input']}, whose rows are taken to be the same."
        )
    reader = ResultReader.open(other.store.location, needed=())
    return lambda box: _encode_labels(reader.read_array("labels", box))


def _encode_labels(labels: Array) -> tuple[list[Any], Array]:
    distinct, indices = np.unique(
        labels.astype(str) if labels.dtype == object else labels, return_inverse=True
    )
    values = map(
        _tidy_value, distinct.astype(str).tolist() if labels.dtype.kind in "SM" else distinct.tolist()
    )
    is_missing = (-1, "None", "nan", "<NA>") if labels.dtype == object else (-1,)
    return [None if value in is_missing else value for value in values], indices


def _open_column(result: Result, name: str, given_input: Any) -> tuple[_ValueReader, str | None]:
    from bigfkc.storage.columns import CellType, open_column
    from bigfkc.storage.formats.decoding import pa, pc, to_level_names

    stem, _, period = name.rpartition(":")
    name, period = (stem, period.lower()) if stem and period.lower() in _PERIOD_FORMATS else (name, "")
    data, source = reopen_input(result, given_input, "compare")
    column = open_column(data, stored_selection(result), source.layout, name, "--with")
    cell_types: list[CellType] = []  # The first cells that are not empty settle it.

    def read_periods(box: Box) -> tuple[list[Any], Array]:
        cells = column.cells(box)
        days = np.full(len(cells), np.nan)
        if not cell_types and cells.null_count < len(cells):
            cell_type = CellType.infer(name, cells, column.conventions, untyped=column.untyped)
            if cell_type.column.left_out != "empty":
                cell_types.append(cell_type)
        if cell_types:
            days = cell_types[0].to_local_days(cells)
        distinct, indices = np.unique(days, return_inverse=True)
        dates = distinct.astype("datetime64[D]").tolist()
        return [date and date.strftime(_PERIOD_FORMATS[period]) for date in dates], indices

    def read_levels(box: Box) -> tuple[list[Any], Array]:
        cells = column.cells(box)
        if pa.types.is_nested(cells.type):
            raise InputError(f"The column {name!r} holds {cells.type}. Give --with a column of classes.")
        encoded = pc.dictionary_encode(cells, null_encoding="encode")
        levels = encoded.dictionary
        if pa.types.is_integer(levels.type) or pa.types.is_floating(levels.type):
            values = levels.to_pylist()
        else:  # In a text file, NA and its like mean missing, which `to_level_names` takes bytes to say.
            values = to_level_names(levels.cast(pa.binary()) if column.untyped else levels)
        return list(map(_tidy_value, values)), encoded.indices.to_numpy()

    return (read_periods, period) if period else (read_levels, None)


def _tidy_value(value: Any) -> Any:
    """Return a value for JSON, with None for NaN or empty text, and a whole number as an integer."""
    if isinstance(value, float):
        return int(value) if value.is_integer() else value if np.isfinite(value) else None
    return None if value == "" else value
