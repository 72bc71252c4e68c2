"""Exporting a result to a file that other tools read."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from bigfkc.engine.label import DUPLICATE_OF
from bigfkc.errors import InputError, translate_os_errors
from bigfkc.jobs.growth import reopen_input
from bigfkc.jobs.origin import input_location
from bigfkc.jobs.result import Result, open_result
from bigfkc.options import MAX_DENSE_CLUSTERS, ExportOptions, Path, accepts_options
from bigfkc.runtime.memory import LIBRARY_BYTES, MemoryEstimate, default_budget, usable_cores
from bigfkc.storage.blocks import Box
from bigfkc.storage.export.files import replace_atomically, replace_sidecars
from bigfkc.storage.export.smoothing import WORKING_BYTES, smooth_result
from bigfkc.storage.formats.arrays import Slices, StoredArray
from bigfkc.storage.formats.recognise import PARQUET_SUFFIXES
from bigfkc.storage.places.location import Location, locate
from bigfkc.storage.results.reader import ARRAY_BY_LAYER, MAP, ResultReader, make_display_names
from bigfkc.values import Array, stored_bytes

if TYPE_CHECKING:
    from bigfkc.storage.columns import ColumnReader

_MAX_KEPT_FEATURES = 4096
_RASTER_SUFFIXES = (".tif", ".tiff")
_FOOTER_BYTES = 2048  # that Parquet's writer keeps of each column in each block
_COPIES = 6  # of a block: as stored, decoded, in columns, as a table, encoded and compressed


@dataclass(frozen=True)
class Subset:
    """Some of a result's rows, which are drawn only once the file is known to be writable."""

    working_bytes: int
    draw_rows: Callable[[], Array]  # returns their numbers, ascending


@accepts_options(ExportOptions)
def export(
    result: Path | Result,
    file: Path,
    *,
    layers: str | Sequence[str] | None = None,
    level: int | Sequence[int] | None = None,
    smooth: int | None = None,
    keep: str | Sequence[str] | None = None,
    using: str | Sequence[str] | None = None,
    without: str | Sequence[str] | None = None,
    partition_by: str | None = None,
    input: Any = None,
    memory: int | str | None = None,
) -> dict[str, Any]:
    """Write a result's per-row arrays to a file, which is replaced only on success.

    Parameters
    ----------
    result : Result or path-like
        A complete result.
    file : str or path-like
        Its name ends in .parquet, .csv, .csv.gz or .tif. With `partition_by`, it is a folder.

    Returns
    -------
    dict
        The `status`, the `file` and the number of `rows`. A smoothed map adds the area of its `classes`.

    Raises
    ------
    InputError
        If an option must be changed, or `keep` needs an input that has gone or changed.

    Examples
    --------
    >>> import bigfkc
    >>> from sklearn.datasets import make_blobs
    >>> X, _ = make_blobs(600, centers=3, cluster_std=0.3, random_state=0)
    >>> result = bigfkc.cluster(X, "clusters.zarr")
    >>> bigfkc.export(result, "labels.csv", layers="label")["rows"]
    600
    """
    if keep is not None and not len(keep):
        keep = None
    options = ExportOptions.parse(ExportOptions.pick_given(locals()))
    return write_file(open_result(result), file, options)


def write_file(
    result: Result, file: Path, options: ExportOptions, subset: Subset | None = None
) -> dict[str, Any]:
    """Write all of a result's rows, or a subset, in the format that the file's name implies."""
    target = locate(file)
    form = _choose_format(file, options, is_sample=subset is not None)
    options = _add_partition_layer(options)
    with translate_os_errors(), ExitStack() as stack:
        _check_target(target, result, options)
        names = _list_names(result, options)
        reader = _open_layers(result, options, names)
        if options.smooth:
            reader = smooth_result(reader, options.smooth)
        flag_wanted = _open_row_filter(result, options)
        row_map = None
        if MAP in options.layers:
            from bigfkc.delivery.mapping import RowMap

            row_map = RowMap.open(result, options.input)
            reader = _add_map(reader, None)
        columns, column_bytes = _open_kept_columns(result, reader, options) if options.keep else (None, 0)

        memory = _estimate_memory(result, reader, options, form, row_map.memory if row_map else None)
        if column_bytes > memory.fit:
            memory = replace(memory, remedy="--keep fewer or shorter columns")
        memory = replace(memory, held=memory.held + column_bytes + (subset.working_bytes if subset else 0))
        budget = default_budget() if options.memory is None else options.memory
        n_threads = memory.count_workers_within(budget, usable_cores())

        if row_map:
            reader = _add_map(reader, stack.enter_context(row_map.start(n_threads)))
        outcome = {"status": "complete", "file": str(target), "rows": result.report["rows"]}
        if form == "tif":
            return outcome | _write_raster(result, reader, target, options, names)
        if subset:
            flag_wanted = partial(_flag_drawn_rows, subset.draw_rows(), reader)
        n_rows = _write_tables(result, reader, columns, flag_wanted, target, form, options, n_threads)
    return outcome | {"rows": n_rows}


def _choose_format(file: Path, options: ExportOptions, *, is_sample: bool) -> str:
    """Return "folder", "parquet", "csv", "csv.gz" or "tif", and refuse options that do not suit it."""
    name = os.fspath(file).lower()
    if options.partition_by:
        if name.endswith((".csv", ".csv.gz", *_RASTER_SUFFIXES)):
            raise InputError(
                f"--partition-by writes a folder of Parquet files, and {file} names another format."
            )
        return "folder"
    if name.endswith(PARQUET_SUFFIXES):
        return "parquet"
    if name.endswith((".csv", ".csv.gz")):
        return "csv.gz" if name.endswith(".gz") else "csv"
    if not name.endswith(_RASTER_SUFFIXES):
        raise InputError(
            f"Cannot tell a format from the name {file}. End it in .parquet, .csv, .csv.gz or .tif."
        )
    if options.keep:
        raise InputError("A GeoTIFF has no columns to keep. Leave --keep out, or export to Parquet or CSV.")
    if options.without:
        raise InputError("A GeoTIFF holds every pixel. Leave --without out, or export to Parquet or CSV.")
    if is_sample:
        raise InputError("A sample is a table. End its name in .parquet, .csv or .csv.gz.")
    if "name" in options.layers:
        raise InputError("A GeoTIFF holds no text. Export --layers label, whose legend has the names.")
    return "tif"


def _add_partition_layer(options: ExportOptions) -> ExportOptions:
    """Make sure that the column of `--partition-by` is among those that are read."""
    if not options.partition_by:
        return options
    if level := options.partition_by.partition("_")[2]:
        return options.model_copy(update={"level": tuple(dict.fromkeys([*options.level, int(level)]))})
    return options.model_copy(update={"layers": tuple(dict.fromkeys([*options.layers, "label"]))})


def _check_target(target: Location, result: Result, options: ExportOptions) -> None:
    """Refuse to write over the result or its input, or where the input's pattern would match the file."""
    protected = [("result", result.store.location)]
    if isinstance(options.input, str | os.PathLike):
        protected.append(("input", locate(options.input)))
    if origin := input_location(result):
        protected.append(("input", origin))
    for kind, place in protected:
        if target.overlaps(place) or fnmatchcase(target.url, place.url):
            raise InputError(f"{target} would overwrite or join the {kind} {place}. Export to another path.")
    if options.partition_by:
        from bigfkc.storage.export.partitions import require_replaceable

        require_replaceable(target)


def _list_names(result: Result, options: ExportOptions) -> list[str | None]:
    if not options.using:
        return result.report["names"]
    if result.report["n_clusters"] > MAX_DENSE_CLUSTERS:
        raise InputError(f"--using names at most {MAX_DENSE_CLUSTERS:,} clusters. Leave it out.")
    from bigfkc.descriptions.describe import list_names

    return list_names(
        result, using=options.using, input=options.input, memory=options.memory, scheduler="threads"
    )


def _open_row_filter(result: Result, options: ExportOptions) -> Callable[[Box], Array] | None:
    """Return a function that flags the rows that `--without` leaves in."""
    if not options.without:
        return None
    layers = [DUPLICATE_OF.name if kind == "duplicates" else "label" for kind in options.without]
    reader = ResultReader.open_layers(result.store.location, layers)

    def flag_wanted(box: Box) -> Array:
        values = reader.read_layers(box)
        return np.asarray((values.get("label", 0) >= 0) & (values.get(DUPLICATE_OF.name, -1) < 0))

    return flag_wanted


def _flag_drawn_rows(drawn: Array, reader: ResultReader, box: Box) -> Array:
    numbers = box.row_numbers(reader.blocks.grid)
    first, stop = drawn.searchsorted([numbers[0], numbers[-1] + 1])
    return np.isin(numbers, drawn[first:stop])


@dataclass(frozen=True, eq=False, kw_only=True)
class _MapArray(StoredArray):
    """The rows' places, as if the result stored them."""

    read_places: Callable[[Box], Array] | None  # None while the export is only being planned

    def read(self, slices: Slices) -> Array:
        assert self.read_places is not None
        return self.read_places(
            Box(tuple(span.start for span in slices[:-1]), tuple(span.stop for span in slices[:-1]))
        )


def _add_map(reader: ResultReader, read_places: Callable[[Box], Array] | None) -> ResultReader:
    shape, chunks = (*reader.labels.shape, 2), (*reader.labels.chunks, 2)
    array = _MapArray(
        name=MAP, shape=shape, dtype=np.dtype(np.float32), chunks=chunks, read_places=read_places
    )
    return replace(reader, arrays=reader.arrays | {MAP: array})


def _write_raster(
    result: Result, reader: ResultReader, target: Location, options: ExportOptions, names: list[str | None]
) -> dict[str, Any]:
    """Write the map. If it is smoothed, return its classes, whose sizes are no longer those of the result."""
    from bigfkc.storage.export.raster import write_geotiff

    report: dict[str, Any] = result.report | {"names": names}
    # An export with the default layers keeps the plain form that it has always had.
    is_styled = bool(options.level) or options.layers != ("label", "memberships")
    with replace_atomically(target) as path:
        n_classes = _count_classes(result, reader, options) if is_styled else None
        sizes = write_geotiff(reader, path, overviews=is_styled, n_classes=n_classes, n_labels=len(names))
    band = reader.names.index("label") + 1 if "label" in reader.names else 0
    legend = make_display_names(report) if band and (any(names) or report["freed"]) else []
    replace_sidecars(target, band, ["" if j in report["freed"] else name for j, name in enumerate(legend)])
    if not (options.smooth and band):
        return {}
    from bigfkc.descriptions.describe import measure_pixel_area

    pixel_area = measure_pixel_area(reader)
    classes = []
    for cluster in np.setdiff1d(np.arange(len(names)), report["freed"]).tolist():
        size = int(sizes[cluster])
        entry = {
            "cluster": cluster,
            "name": names[cluster],
            "size": size,
            "share": size / max(1, int(sizes.sum())),
        }
        classes.append(entry if pixel_area is None else entry | {"area_m2": size * pixel_area})
    return {"classes": classes}


def _write_tables(
    result: Result,
    reader: ResultReader,
    columns: "ColumnReader | None",
    flag_wanted: Callable[[Box], Array] | None,
    target: Location,
    form: str,
    options: ExportOptions,
    n_threads: int,
) -> int:
    """Write a file, or a folder of them, and return the number of rows."""
    from bigfkc.storage.export.partitions import write_partitions
    from bigfkc.storage.export.tables import iter_result_tables, write_csv, write_parquet

    n_rows = 0

    def iter_counted_tables() -> Iterator[Any]:
        nonlocal n_rows
        for table in iter_result_tables(reader, columns, flag_wanted):
            n_rows += len(table)
            yield table

    if column := options.partition_by:
        n_clusters = int(column.partition("_")[2] or result.report["n_clusters"])
        write_partitions(iter_counted_tables(), column, n_clusters, target, n_threads)
        return n_rows
    with replace_atomically(target) as path:
        if form == "parquet":
            write_parquet(iter_counted_tables(), path)
        else:
            write_csv(iter_counted_tables(), path, gzipped=form == "csv.gz")
    return n_rows


def _open_layers(result: Result, options: ExportOptions, names: list[str | None]) -> ResultReader:
    for layer in options.layers:
        if (name := ARRAY_BY_LAYER.get(layer)) in ("leaves", "outlier_scores"):
            result.array(name)  # raises an error that says why a result has none
    cuts = {k: result.cut(k).leaf_labels for k in options.level}
    return ResultReader.open_layers(result.store.location, options.layers, cuts, names)


def _estimate_memory(
    result: Result, reader: ResultReader, options: ExportOptions, form: str, mapping: MemoryEstimate | None
) -> MemoryEstimate:
    working = _COPIES * reader.blocks.rows * (reader.row_bytes + 8)
    if form == "tif":
        from bigfkc.storage.export.raster import choose_windows

        working += 2 * choose_windows(reader).rows * (reader.row_bytes + 4)
    held = WORKING_BYTES if options.smooth else 0
    if form == "parquet":
        held += _FOOTER_BYTES * len(reader.blocks) * len(reader.names)
    needs_tree = options.level or "leaf" in options.layers
    if needs_tree and "fit" not in result.header:  # a fit's tree is inside its model
        held += 2 * stored_bytes(result.model)
    memory = MemoryEstimate(LIBRARY_BYTES, held=held, fit=working, task=0, remedy="choose fewer --layers")
    if mapping:
        held += mapping.held + max(mapping.fit, mapping.task)
        memory = replace(memory, libraries=mapping.libraries, held=held)
    if form == "folder":
        from bigfkc.storage.export.partitions import TASK_BYTES
        from bigfkc.storage.shuffle import WRITING_BYTES

        memory = replace(memory, fit=working + WRITING_BYTES, task=TASK_BYTES)
    return memory


def _count_classes(result: Result, reader: ResultReader, options: ExportOptions) -> int | None:
    """Return the most classes that a layer has, or None unless all the layers are labels."""
    if any(layer.array not in ("labels", "leaves") for layer in reader.layers):
        return None
    tree = result.tree if "leaf" in options.layers else None
    return int(max(result.report["n_clusters"], tree.n_leaves if tree else 0, *options.level))


def _open_kept_columns(
    result: Result, reader: ResultReader, options: ExportOptions
) -> tuple["ColumnReader", int]:
    """Return the reader of the columns that `--keep` names, and the memory that it takes."""
    from bigfkc.storage.columns import open_named_columns, wrap_features
    from bigfkc.storage.export.tables import PIECE_BYTES

    data, source = reopen_input(result, options.input, "--keep")
    columns = open_named_columns(data, source.layout.grid, reader.dims)
    keeps_all = options.keep == ("*",)
    if not columns.names and keeps_all and source.layout.n_features <= _MAX_KEPT_FEATURES:
        columns = wrap_features(source.as_stored())
    if not columns.names:
        raise InputError(
            f"{source.layout.name} has no named columns to keep. Join on the export's `row` column."
        )
    names = columns.names if keeps_all else list(options.keep or ())
    return columns.open_reader(names), columns.read_bytes(names) + 3 * PIECE_BYTES
