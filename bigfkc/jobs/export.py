"""Exporting a result to a file that other tools read."""

import os
from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING, Any

from bigfkc.errors import InputError
from bigfkc.jobs.faults import explained_faults
from bigfkc.jobs.origin import clustered_input, origin_of
from bigfkc.jobs.result import Result, open_result
from bigfkc.storage.export.stored_result import StoredResult
from bigfkc.storage.export.target import replacing
from bigfkc.storage.formats.recognise import PARQUET_SUFFIXES
from bigfkc.storage.places.location import locate

if TYPE_CHECKING:
    from bigfkc.storage.named_columns import ColumnReader

Path = str | os.PathLike[str]
_RASTER_SUFFIXES = (".tif", ".tiff")


def export(
    result: Path | Result, file: Path, *, keep: str | Sequence[str] = (), input: Path | None = None
) -> dict[str, Any]:
    """Write labels and memberships to a .parquet, .csv, .csv.gz or .tif file, replacing it only on success.

    `keep` names columns of the input to write beside them; `input` says where that is, if it has moved.
    """
    finished, target = open_result(result), locate(file)
    names = [name.strip() for name in keep.split(",")] if isinstance(keep, str) else list(keep)
    name = os.fspath(file).lower()
    if not name.endswith((*PARQUET_SUFFIXES, ".csv", ".csv.gz", *_RASTER_SUFFIXES)):
        raise InputError(
            f"Cannot tell a format from the name {file}. End it in .parquet, .csv, .csv.gz or .tif."
        )
    if names and name.endswith(_RASTER_SUFFIXES):
        raise InputError("A GeoTIFF has no columns to keep. Leave --keep out, or export to Parquet or CSV.")
    origins = [origin for origin in (input and locate(input), origin_of(finished)) if origin]
    for kind, place in [("result", finished.store.location), *(("input", origin) for origin in origins)]:
        if target.overlaps(place) or fnmatchcase(target.url, place.url):
            raise InputError(f"{target} would overwrite or join the {kind} {place}. Export to another path.")
    with explained_faults():
        stored = StoredResult.at(finished.store.location)
        keys = _kept(finished, stored, names, input) if names else None
        with replacing(target) as path:
            if name.endswith(_RASTER_SUFFIXES):
                from bigfkc.storage.export.raster import write_geotiff

                write_geotiff(stored, path)
            else:
                from bigfkc.storage.export.tables import result_tables, write_csv, write_parquet

                if name.endswith(PARQUET_SUFFIXES):
                    write_parquet(result_tables(stored, keys), path)
                else:
                    write_csv(result_tables(stored, keys), path, gzipped=name.endswith(".gz"))
    return {"status": "complete", "file": str(target), "rows": finished.report["rows"]}


def _kept(result: Result, stored: StoredResult, names: list[str], input: Path | None) -> "ColumnReader":
    from bigfkc.storage.named_columns import named_columns

    data, source = clustered_input(result, input, "--keep")
    columns = named_columns(data, source.layout.grid, stored.dims)
    if not columns.names:
        raise InputError(f"{data} has no named columns to keep. Join on the export's `row` column.")
    return columns.reader(names)
