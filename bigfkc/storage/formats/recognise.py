"""Recognise which format a path or a URL holds."""

import itertools
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from bigfkc.errors import InputError
from bigfkc.storage.places.location import Folder, Location, expand_pattern, is_hidden, open_binary

ZARR_METADATA = ("zarr.json", ".zarray", ".zgroup")
PARQUET_SUFFIXES = (".parquet", ".parq", ".pq")
RASTER_SUFFIXES = (".tif", ".tiff", ".jp2", ".vrt")
GEOJSON_SUFFIXES = (".geojson", ".json")
_SIDECAR_SUFFIXES = (".aux.xml", ".ovr", ".msk", ".tfw", ".j2w", ".prj")  # GDAL finds these files by itself.
_TEXT_SUFFIXES = (".csv", ".tsv", ".tab", ".txt")
_SUFFIXES = {
    "parquet": PARQUET_SUFFIXES,
    "npy": (".npy",),
    "hdf5": (".h5", ".hdf5", ".he5", ".h5ad", ".h5mu", ".nc", ".nc4"),
    "raster": RASTER_SUFFIXES,
    "csv": (*_TEXT_SUFFIXES, *(f"{suffix}.gz" for suffix in _TEXT_SUFFIXES)),
}
_INPUT_SUFFIXES = tuple(itertools.chain(*_SUFFIXES.values()))
_SIGNATURES = {
    "parquet": (b"PAR1\x15",),
    "npy": (b"\x93NUMPY",),
    "hdf5": (b"\x89HDF",),
    "raster": (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+", b"\0\0\0\x0cjP  ", b"<VRTData"),
}
_FORMATS = "bigfkc reads Zarr, Parquet, CSV, TSV, NPY, HDF5, NetCDF-4, AnnData, GeoTIFF, JPEG 2000 and VRT."


@dataclass(frozen=True)
class StoredInput:
    """A stored input's format, and the files that it consists of."""

    format: str  # "zarr", or a key of _SUFFIXES
    location: Location
    files: tuple[Location, ...] = ()  # of a Parquet table or a scene, in the order of its rows or bands
    delta_tables: tuple[Location, ...] = ()  # the roots of those at or below the location
    is_part: bool = False  # whether `files` are chosen ones, to which a Delta table must add no others

    @property
    def is_table_of_files(self) -> bool:
        """Whether the input is a folder, a pattern or a Delta table, and so may gain files."""
        return self.format == "parquet" and self.files != (self.location,)


def recognise(location: Location) -> StoredInput:
    """Return the format of a file, a folder or a glob pattern, or raise InputError."""
    # A bucket that may not be listed refuses requests for absent keys, so do not look for Zarr's metadata
    # below something that is named like a file until it has proved not to be one.
    named_like_file = has_suffix(location, _INPUT_SUFFIXES)
    if not named_like_file and _is_zarr(location):
        return StoredInput("zarr", location)
    first = next(location.entries(), None)
    if first is not None and not first.key:  # The location is itself a file.
        if not first.size:
            raise InputError(f"{location} is empty: it has 0 bytes. Copy or write it again.")
        return StoredInput(_detect_file_format(location), location, (location,))
    if named_like_file and _is_zarr(location):
        return StoredInput("zarr", location)
    if first is not None:
        return _recognise_folder(location)
    if re.search(r"[*?[]", location.url) and (files := _sort_naturally(expand_pattern(location))):
        return _recognise_pattern(location, files)
    if isinstance(location, Folder) and location.path.is_dir():
        raise InputError(f"{location} is an empty folder. Check the path.")
    raise InputError(f"The input {location} does not exist. Check the path.")


def has_suffix(file: Location, suffixes: tuple[str, ...]) -> bool:
    return file.url.lower().endswith(suffixes)


def is_named_like_array(text: str) -> bool:
    """Return whether the text names a stored array, and not a column or a variable."""
    suffixes = [suffix for name in _SUFFIXES.keys() - {"parquet", "csv"} for suffix in _SUFFIXES[name]]
    return text.lower().rstrip("/").endswith((".zarr", *suffixes))


def _recognise_folder(folder: Location) -> StoredInput:
    keys = [e.key for e in folder.entries() if e.size or e.key.lower().endswith(PARQUET_SUFFIXES)]
    delta_roots = {key.partition("_delta_log/")[0].rstrip("/") for key in keys if "_delta_log/" in key}
    delta_tables = _sort_naturally(folder / root for root in delta_roots if not is_hidden(root))
    parts = _find_parquet_parts([folder / key for key in keys if not is_hidden(key)])
    if parts or delta_tables:
        return StoredInput("parquet", folder, parts, delta_tables)
    names = (name for name in folder.list_level()[1] if not is_hidden(name))
    if rasters := _sort_naturally(folder / name for name in names if name.lower().endswith(RASTER_SUFFIXES)):
        return StoredInput("raster", folder, rasters)
    raise InputError(f"{folder} holds no Zarr store, Parquet files or rasters. Name a file. {_FORMATS}")


def _recognise_pattern(pattern: Location, matched: tuple[Location, ...]) -> StoredInput:
    files = tuple(file for file in matched if not has_suffix(file, _SIDECAR_SUFFIXES)) or matched
    kind = "raster" if any(has_suffix(file, RASTER_SUFFIXES) for file in files) else "parquet"
    parts = set(_find_parquet_parts(files)) if kind == "parquet" else set()
    for file in files:
        if file not in parts and not has_suffix(file, _SUFFIXES[kind]):
            raise InputError(
                f"A pattern may match only Parquet files or only rasters, but {pattern} matches {file}."
            )
    return StoredInput(kind, pattern, files)


def _detect_file_format(location: Location) -> str:
    """Return a file's format by its first bytes, or else by its suffix."""
    with open_binary(location) as file:
        head = file.read(8)
    if head.startswith((b"CDF\x01", b"CDF\x02", b"CDF\x05")):
        raise InputError(
            f"{location} is NetCDF-3. Convert it to NetCDF-4, for instance with `nccopy -k nc4`."
        )
    if head.startswith(b"PK\x03\x04"):
        raise InputError(
            f"{location} is a zip archive or a workbook. Unpack it, or save it as CSV. {_FORMATS}"
        )
    for name, signatures in _SIGNATURES.items():
        if head.startswith(signatures):
            return name
    for name, suffixes in _SUFFIXES.items():
        if has_suffix(location, suffixes):
            return name
    raise InputError(
        f"The format of {location} is not known. {_FORMATS} A text table must end in .csv or .tsv."
    )


def _is_zarr(location: Location) -> bool:
    return any(location.get(name) is not None for name in ZARR_METADATA)


def _find_parquet_parts(files: Sequence[Location]) -> tuple[Location, ...]:
    """Return the files that belong to a Parquet table, in order."""
    known_suffixes = (*_INPUT_SUFFIXES, *GEOJSON_SUFFIXES, *_SIDECAR_SUFFIXES, ".xml")
    parts = {file for file in files if has_suffix(file, PARQUET_SUFFIXES)}
    # Hive, Trino and Athena give their files no suffix, so those are recognised by their first bytes.
    unknown = [file for file in files if not has_suffix(file, known_suffixes)]
    for file in unknown:
        with open_binary(file) as stream:
            if stream.read(4) == b"PAR1":
                parts.add(file)
    if parts:
        # A file that is named like a part, but is cut short or of another format, must cause an error later.
        parts.update(file for file in unknown if re.search(r"/(part-|\d)[^/.]*$", file.url))
    return _sort_naturally(parts)


def _sort_naturally(files: Iterable[Location]) -> tuple[Location, ...]:
    """Sort files by name, with part-2 before part-10."""

    def sort_key(file: Location) -> tuple[str, str]:
        return re.sub(r"\d+", lambda digits: digits[0].zfill(20), file.url), file.url

    return tuple(sorted(files, key=sort_key))
