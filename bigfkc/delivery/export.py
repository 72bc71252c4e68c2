"""Exporting a result to a file that other tools read."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING, Any

from bigfkc.errors import InputError, translate_os_errors
from bigfkc.jobs.growth import reopen_input
from bigfkc.jobs.origin import input_location
from bigfkc.jobs.result import Result, open_result
from bigfkc.options import ExportOptions, Path, accepts_options
from bigfkc.runtime.memory import LIBRARY_BYTES, MemoryEstimate, default_budget
from bigfkc.storage.export.files import replace_atomically, write_legend
from bigfkc.storage.export.smoothing import WORKING_BYTES, smooth_result
from bigfkc.storage.formats.recognise import PARQUET_SUFFIXES
from bigfkc.storage.places.location import Location, locate
from bigfkc.storage.results.reader import ARRAY_BY_LAYER, ResultReader, make_display_names
from bigfkc.values import Array, stored_bytes

if TYPE_CHECKING:
    from bigfkc.storage.columns import ColumnReader

_RASTER_SUFFIXES = (".tif", ".tiff")
_FOOTER_BYTES = 2048  # that Parquet's writer keeps of each column in each block
_COPIES = 6  # of a block: as stored, decoded, in columns, as a table, encoded and compressed


@dataclass(frozen=True)
class Subset:
    """Some of a result's rows, which are drawn only once the file is known to be writable."""

    n_rows: int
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
    input: Any = None,
    memory: int | str | None = None,
) -> dict[str, Any]:
    """Write a result's per-row arrays to a file, which is replaced only on success.

    Parameters
    ----------
    result : Result or path-like
        A complete result.
    file : str or path-like
        Its name ends in .parquet, .csv, .csv.gz or .tif.

    Returns
    -------
    dict
        The `status`, the `file` and the number of `rows`.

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
    name = os.fspath(file).lower()
    _check_format(file, options, is_sample=subset is not None)
    _check_target(target, result, options)
    with translate_os_errors():
        reader = _open_layers(result, options)
        if options.smooth:
            reader = smooth_result(reader, options.smooth)
        memory = _estimate_memory(result, reader, options, name)
        columns, column_bytes = _open_kept_columns(result, reader, options) if options.keep else (None, 0)
        if column_bytes > memory.fit:
            memory = replace(memory, remedy="--keep fewer or shorter columns")
        subset_bytes = subset.working_bytes if subset else 0
        memory = replace(memory, held=memory.held + column_bytes + subset_bytes)
        memory.count_workers_within(default_budget() if options.memory is None else options.memory, 1)
        if name.endswith(_RASTER_SUFFIXES):
            _write_raster(result, reader, target, options)
        else:
            _write_table(reader, columns, subset, target, name)
    n_rows = subset.n_rows if subset else result.report["rows"]
    return {"status": "complete", "file": str(target), "rows": n_rows}


def _check_format(file: Path, options: ExportOptions, *, is_sample: bool) -> None:
    name = os.fspath(file).lower()
    if name.endswith((*PARQUET_SUFFIXES, ".csv", ".csv.gz")):
        return
    if not name.endswith(_RASTER_SUFFIXES):
        raise InputError(
            f"Cannot tell a format from the name {file}. End it in .parquet, .csv, .csv.gz or .tif."
        )
    if options.keep:
        raise InputError("A GeoTIFF has no columns to keep. Leave --keep out, or export to Parquet or CSV.")
    if is_sample:
        raise InputError("A sample is a table. End its name in .parquet, .csv or .csv.gz.")
    if "name" in options.layers:
        raise InputError("A GeoTIFF holds no text. Export --layers label, whose legend has the names.")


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


def _write_raster(result: Result, reader: ResultReader, target: Location, options: ExportOptions) -> None:
    from bigfkc.storage.export.raster import write_geotiff

    # An export with the default layers keeps the plain form that it has always had.
    is_styled = bool(options.level) or options.layers != ("label", "memberships")
    with replace_atomically(target) as path:
        n_classes = _count_classes(result, reader, options) if is_styled else None
        write_geotiff(reader, path, overviews=is_styled, n_classes=n_classes)
    band = reader.names.index("label") + 1 if "label" in reader.names else 0
    has_legend = band and any(result.report["names"])
    write_legend(target, band, make_display_names(result.report) if has_legend else ())


def _write_table(
    reader: ResultReader, columns: "ColumnReader | None", subset: Subset | None, target: Location, name: str
) -> None:
    from bigfkc.storage.export.tables import iter_result_tables, write_csv, write_parquet

    with replace_atomically(target) as path:
        tables = iter_result_tables(reader, columns, subset.draw_rows() if subset else None)
        if name.endswith(PARQUET_SUFFIXES):
            write_parquet(tables, path)
        else:
            write_csv(tables, path, gzipped=name.endswith(".gz"))


def _open_layers(result: Result, options: ExportOptions) -> ResultReader:
    for layer in options.layers:
        if (name := ARRAY_BY_LAYER.get(layer)) in ("leaves", "outlier_scores"):
            result.array(name)  # raises an error that says why a result has none
    cuts = {k: result.cut(k).leaf_labels for k in options.level}
    return ResultReader.open_layers(result.store.location, options.layers, cuts)


def _estimate_memory(
    result: Result, reader: ResultReader, options: ExportOptions, name: str
) -> MemoryEstimate:
    working = _COPIES * reader.blocks.rows * (reader.row_bytes + 8)
    if name.endswith(_RASTER_SUFFIXES):
        from bigfkc.storage.export.raster import choose_windows

        working += 2 * choose_windows(reader).rows * (reader.row_bytes + 4)
    held = WORKING_BYTES if options.smooth else 0
    if name.endswith(PARQUET_SUFFIXES):
        held += _FOOTER_BYTES * len(reader.blocks) * len(reader.names)
    needs_tree = options.level or "leaf" in options.layers
    if needs_tree and "fit" not in result.header:  # a fit's tree is inside its model
        held += 2 * stored_bytes(result.model)
    return MemoryEstimate(LIBRARY_BYTES, held=held, fit=working, task=0, remedy="choose fewer --layers")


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
    from bigfkc.storage.columns import open_named_columns
    from bigfkc.storage.export.tables import PIECE_BYTES

    data, source = reopen_input(result, options.input, "--keep")
    columns = open_named_columns(data, source.layout.grid, reader.dims)
    if not columns.names:
        raise InputError(f"{data} has no named columns to keep. Join on the export's `row` column.")
    names = list(options.keep or ())
    return columns.open_reader(names), columns.read_bytes(names) + 3 * PIECE_BYTES
