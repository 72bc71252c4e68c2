"""Telling which format a path or a URL holds."""

import itertools
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from bigfkc.errors import InputError
from bigfkc.storage.places.location import Folder, Location, is_hidden, matches, open_binary

ZARR_METADATA = ("zarr.json", ".zarray", ".zgroup")
PARQUET_SUFFIXES = (".parquet", ".parq", ".pq")
RASTER_SUFFIXES = (".tif", ".tiff", ".jp2", ".vrt")
GEOJSON_SUFFIXES = (".geojson", ".json")
SIDECAR_SUFFIXES = (".aux.xml", ".ovr", ".msk", ".tfw", ".j2w", ".prj")  # GDAL finds them by itself
TEXT_SUFFIXES = (".csv", ".tsv", ".tab", ".txt")
SUFFIXES = {
    "parquet": PARQUET_SUFFIXES,
    "npy": (".npy",),
    "hdf5": (".h5", ".hdf5", ".he5", ".h5ad", ".nc", ".nc4"),
    "raster": RASTER_SUFFIXES,
    "csv": (*TEXT_SUFFIXES, *(f"{suffix}.gz" for suffix in TEXT_SUFFIXES)),
}
SIGNATURES = {
    "parquet": (b"PAR1\x15",),
    "npy": (b"\x93NUMPY",),
    "hdf5": (b"\x89HDF",),
    "raster": (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+", b"\0\0\0\x0cjP  ", b"<VRTData"),
}
FORMATS = "bigfkc reads Zarr, Parquet, CSV, TSV, NPY, HDF5, NetCDF-4, AnnData, GeoTIFF, JPEG 2000 and VRT."


@dataclass(frozen=True)
class Found:
    format: str  # "zarr", or a key of SUFFIXES
    location: Location
    files: tuple[Location, ...] = ()  # of a Parquet table or a scene, in the order of its rows or bands
    tables: tuple[Location, ...] = ()  # the Delta tables at or below the location


def recognise(location: Location) -> Found:
    # A bucket that may not be listed refuses a key that is absent, so no metadata is sought below a file.
    named = location.url.lower().endswith(tuple(itertools.chain(*SUFFIXES.values())))
    if not named and _is_zarr(location):
        return Found("zarr", location)
    first = next(location.entries(), None)
    if first is not None and not first.key:
        if not first.size:
            raise InputError(f"{location} is empty: it has 0 bytes. Copy or write it again.")
        return Found(_file_format(location), location, (location,))
    if named and _is_zarr(location):
        return Found("zarr", location)
    if first is not None:
        keys = [entry.key for entry in location.entries() if entry.size or _is_named_parquet(entry.key)]
        roots = {key.partition("_delta_log/")[0].rstrip("/") for key in keys if "_delta_log/" in key}
        tables = _in_order(location / root for root in roots if not is_hidden(root))
        files = _parquet_parts([location / key for key in keys if not is_hidden(key)])
        if files or tables:
            return Found("parquet", location, files, tables)
        names = (name for name in location.level()[1] if not is_hidden(name))
        if files := _in_order(location / name for name in names if name.lower().endswith(RASTER_SUFFIXES)):
            return Found("raster", location, files)
        raise InputError(f"{location} holds no Zarr store, Parquet files or rasters. Name a file. {FORMATS}")
    if re.search(r"[*?[]", location.url) and (files := _in_order(matches(location))):
        files = tuple(file for file in files if not file.url.lower().endswith(SIDECAR_SUFFIXES)) or files
        kind = "raster" if any(file.url.lower().endswith(RASTER_SUFFIXES) for file in files) else "parquet"
        parts = set(_parquet_parts(files)) if kind == "parquet" else set()
        others = (
            file for file in files if file not in parts and not file.url.lower().endswith(SUFFIXES[kind])
        )
        if other := next(others, None):
            raise InputError(
                f"A pattern may match only Parquet files or only rasters, but {location} matches {other}."
            )
        return Found(kind, location, files)
    if isinstance(location, Folder) and location.path.is_dir():
        raise InputError(f"{location} is an empty folder. Check the path.")
    raise InputError(f"The input {location} does not exist. Check the path.")


def _file_format(location: Location) -> str:
    with open_binary(location) as file:
        head = file.read(8)
    if head.startswith((b"CDF\x01", b"CDF\x02", b"CDF\x05")):
        raise InputError(
            f"{location} is NetCDF-3. Convert it to NetCDF-4, for instance with `nccopy -k nc4`."
        )
    if head.startswith(b"PK\x03\x04"):
        raise InputError(
            f"{location} is a zip archive or a workbook. Unpack it, or save it as CSV. {FORMATS}"
        )
    by_content = (name for name, signatures in SIGNATURES.items() if head.startswith(signatures))
    by_name = (name for name, suffixes in SUFFIXES.items() if location.url.lower().endswith(suffixes))
    if found := next(by_content, None) or next(by_name, None):
        return found
    raise InputError(
        f"The format of {location} is not known. {FORMATS} A text table must end in .csv or .tsv."
    )


def _is_zarr(location: Location) -> bool:
    return any(location.get(name) is not None for name in ZARR_METADATA)


def _is_named_parquet(name: str) -> bool:
    return name.lower().endswith(PARQUET_SUFFIXES)


def _parquet_parts(files: Sequence[Location]) -> tuple[Location, ...]:
    """Hive, Trino and Athena give their files no suffix, so those are known by their first bytes."""
    known = (*itertools.chain(*SUFFIXES.values()), *GEOJSON_SUFFIXES, *SIDECAR_SUFFIXES, ".xml")
    parts = {file for file in files if _is_named_parquet(file.url)}
    unnamed = [file for file in files if not file.url.lower().endswith(known)]
    for file in unnamed:
        with open_binary(file) as opened:
            parts.update([file] * (opened.read(4) == b"PAR1"))
    # One that is named as a part, but is of another format or cut short, must not be passed over.
    strays = [file for file in unnamed if parts and re.search(r"/(part-|\d)[^/.]*$", file.url)]
    return _in_order(parts.union(strays))


def _in_order(files: Iterable[Location]) -> tuple[Location, ...]:
    """Sorted by name, with part-2 before part-10."""
    return tuple(
        sorted(files, key=lambda file: (re.sub(r"\d+", lambda m: m[0].zfill(20), file.url), file.url))
    )
