"""Exporting a result to a file that other tools read."""

import os
from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING, Any

from bigfkc.errors import InputError
from bigfkc.jobs.faults import explained_faults
from bigfkc.jobs.result import Result, open_result
from bigfkc.storage.export.stored_result import StoredResult
from bigfkc.storage.export.target import replacing
from bigfkc.storage.formats.recognise import PARQUET_SUFFIXES, recognise
from bigfkc.storage.inputs import open_source
from bigfkc.storage.places.location import Location, locate
from bigfkc.storage.source import Selection

if TYPE_CHECKING:
    from bigfkc.storage.export.keys import Keys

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
    origins = [origin for origin in (input and locate(input), _origin(finished)) if origin]
    for kind, place in [("result", finished.store.location), *(("input", origin) for origin in origins)]:
        if target.overlaps(place) or fnmatchcase(target.url, place.url):
            raise InputError(f"{target} would overwrite or join the {kind} {place}. Export to another path.")
    with explained_faults():
        stored = StoredResult.at(finished.store.location)
        keys = _keys(finished, stored, names, origins, moved=input is not None) if names else None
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


def _origin(result: Result) -> Location | None:
    """Where the input was, unless it was an object in memory."""
    name = result.header["input"]["name"]
    return locate(name) if "://" in name or os.path.isabs(name) else None  # noqa: PTH117


def _keys(
    result: Result, stored: StoredResult, names: list[str], origins: list[Location], *, moved: bool
) -> "Keys":
    from bigfkc.storage.export.keys import open_keys

    if not origins:
        raise InputError(
            f"{result.path} was made from data in memory, so there is no file to take --keep from. "
            "Name one with --input, or join on the export's `row` column."
        )
    origin, options = origins[0], result.options
    try:
        found = recognise(origin)
    except InputError as fault:
        raise InputError(f"{fault} --keep reads the input again; if it has moved, give --input.") from None
    weights = options["weights"] if isinstance(options["weights"], str) else None
    columns = options["columns"] and tuple(options["columns"])
    layout = open_source(origin, Selection(options["array"], columns, options["feature_dim"], weights)).layout
    if layout.grid != stored.blocks.grid:
        raise InputError(
            f"{origin} has rows of the shape {layout.grid}, but the result has {stored.blocks.grid}. "
            "Give the input that was clustered, or cluster this one."
        )
    if not moved and layout.fingerprint["objects"] != result.header["input"]["fingerprint"]["objects"]:
        raise InputError(
            f"{origin} has changed since it was clustered, so its keys may belong to other rows. Cluster it "
            "again, or if its rows are the same and in the same order, name it with --input."
        )
    return open_keys(found, names, layout.grid, stored.dims)
