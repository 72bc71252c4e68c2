"""Exporting a result to a file that other tools read."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING, Any

from bigfkc.errors import InputError, explained_faults
from bigfkc.jobs.origin import clustered_input, origin_of
from bigfkc.jobs.result import Result, open_result
from bigfkc.options import ExportOptions, Path, takes
from bigfkc.runtime.memory import LIBRARY_BYTES, MemoryEstimate, default_budget
from bigfkc.storage.export.files import replacing, write_legend
from bigfkc.storage.export.smoothing import WORKING_BYTES, smoothed
from bigfkc.storage.formats.recognise import PARQUET_SUFFIXES
from bigfkc.storage.places.location import locate
from bigfkc.storage.results.reader import ARRAY_OF_LAYER, ResultReader, shown_names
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
    rows: Callable[[], Array]  # their numbers, ascending


@takes(ExportOptions)
def export(
    result: Path | Result,
    file: Path,
    *,
    layers: str | Sequence[str] | None = None,
    level: int | Sequence[int] | None = None,
    smooth: int | None = None,
    keep: str | Sequence[str] | None = None,
    input: Path | None = None,
    memory: int | str | None = None,
) -> dict[str, Any]:
    """Write a result's per-row arrays to a file, which is replaced only on success.

    Parameters
    ----------
    result
        A Result, or its path.
    file
        Its name ends in .parquet, .csv, .csv.gz or .tif.

    Returns
    -------
    The `status`, the `file` and the number of `rows`.
    """
    keep = keep if keep is not None and len(keep) else None
    options = ExportOptions.parse(ExportOptions.among(locals()))
    return write_file(open_result(result), file, options)


def write_file(
    finished: Result, file: Path, options: ExportOptions, subset: Subset | None = None
) -> dict[str, Any]:
    target, input = locate(file), options.input
    names = list(options.keep or ())
    name = os.fspath(file).lower()
    if not name.endswith((*PARQUET_SUFFIXES, ".csv", ".csv.gz", *_RASTER_SUFFIXES)):
        raise InputError(
            f"Cannot tell a format from the name {file}. End it in .parquet, .csv, .csv.gz or .tif."
        )
    if names and name.endswith(_RASTER_SUFFIXES):
        raise InputError("A GeoTIFF has no columns to keep. Leave --keep out, or export to Parquet or CSV.")
    if subset and name.endswith(_RASTER_SUFFIXES):
        raise InputError("A sample is a table. End its name in .parquet, .csv or .csv.gz.")
    if "name" in options.layers and name.endswith(_RASTER_SUFFIXES):
        raise InputError("A GeoTIFF holds no text. Export --layers label, whose legend has the names.")
    origins = [origin for origin in (input and locate(input), origin_of(finished)) if origin]
    for kind, place in [("result", finished.store.location), *(("input", origin) for origin in origins)]:
        if target.overlaps(place) or fnmatchcase(target.url, place.url):
            raise InputError(f"{target} would overwrite or join the {kind} {place}. Export to another path.")
    with explained_faults():
        stored = _layers(finished, options)
        if options.smooth:
            stored = smoothed(stored, options.smooth)
        needed = _memory(finished, stored, options, name)
        keys, reading = _kept(finished, stored, names, input) if names else (None, 0)
        if reading > needed.fit:
            needed = replace(needed, remedy="--keep fewer or shorter columns")
        needed = replace(needed, held=needed.held + reading + (subset.working_bytes if subset else 0))
        needed.workers_within(default_budget() if options.memory is None else options.memory, 1)
        with replacing(target) as path:
            if name.endswith(_RASTER_SUFFIXES):
                from bigfkc.storage.export.raster import write_geotiff

                styled = bool(options.level) or options.layers != ("label", "memberships")
                n_classes = _n_classes(finished, stored, options) if styled else None
                write_geotiff(stored, path, overviews=styled, n_classes=n_classes)
            else:
                from bigfkc.storage.export.tables import result_tables, write_csv, write_parquet

                tables = result_tables(stored, keys, subset.rows() if subset else None)
                if name.endswith(PARQUET_SUFFIXES):
                    write_parquet(tables, path)
                else:
                    write_csv(tables, path, gzipped=name.endswith(".gz"))
        if name.endswith(_RASTER_SUFFIXES):
            band = stored.names.index("label") + 1 if "label" in stored.names else 0
            write_legend(
                target, band, shown_names(finished.report) if band and any(finished.report["names"]) else ()
            )
    return {
        "status": "complete",
        "file": str(target),
        "rows": subset.n_rows if subset else finished.report["rows"],
    }


def _layers(result: Result, options: ExportOptions) -> ResultReader:
    for layer in options.layers:
        if (name := ARRAY_OF_LAYER.get(layer)) in ("leaves", "outlier_scores"):
            result.array(name)  # it says why a result has none
    cuts = {k: result.cut(k).label_of for k in options.level}
    return ResultReader.open_layers(result.store.location, options.layers, cuts)


def _memory(result: Result, stored: ResultReader, options: ExportOptions, name: str) -> MemoryEstimate:
    working = _COPIES * stored.blocks.rows * (stored.row_bytes + 8)
    if name.endswith(_RASTER_SUFFIXES):
        from bigfkc.storage.export.raster import windows_of

        working += 2 * windows_of(stored).rows * (stored.row_bytes + 4)
    held = WORKING_BYTES if options.smooth else 0
    held += _FOOTER_BYTES * len(stored.blocks) * len(stored.names) * name.endswith(PARQUET_SUFFIXES)
    if (options.level or "leaf" in options.layers) and "fit" not in result.header:  # the tree is in the model
        held += 2 * stored_bytes(result.model)
    return MemoryEstimate(LIBRARY_BYTES, held=held, fit=working, task=0, remedy="choose fewer --layers")


def _n_classes(result: Result, stored: ResultReader, options: ExportOptions) -> int | None:
    """The most that a layer has, if all of them are labels."""
    if any(layer.array not in ("labels", "leaves") for layer in stored.layers):
        return None
    tree = result.tree if "leaf" in options.layers else None
    return int(max(result.report["n_clusters"], tree.n_leaves if tree else 0, *options.level))


def _kept(
    result: Result, stored: ResultReader, names: list[str], input: Path | None
) -> tuple["ColumnReader", int]:
    """The reader of the kept columns, and the memory that it takes."""
    from bigfkc.storage.columns import named_columns
    from bigfkc.storage.export.tables import PIECE_BYTES

    data, source = clustered_input(result, input, "--keep")
    columns = named_columns(data, source.layout.grid, stored.dims)
    if not columns.names:
        raise InputError(f"{data} has no named columns to keep. Join on the export's `row` column.")
    return columns.reader(names), columns.read_bytes(names) + 3 * PIECE_BYTES
