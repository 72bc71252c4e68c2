"""Open a raster with GDAL, from a folder or a bucket, and work out where on the Earth a grid lies."""

import os
import re
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from bigfkc.errors import InputError, import_optional, without_secrets
from bigfkc.storage.blocks import Shape
from bigfkc.storage.formats.arrays import StoredArray
from bigfkc.storage.formats.cf_conventions import (
    LONGITUDE_WORDS,
    Packing,
    collect_axis_words,
    find_index_coordinates,
    find_map_axes,
)
from bigfkc.storage.places.bucket import Bucket, get_client_and_key
from bigfkc.storage.places.folder import to_utf8_path
from bigfkc.storage.places.location import Location, locate, make_damaged_error
from bigfkc.storage.source import MIB

rasterio = import_optional("rasterio", "raster")

_CACHE_BYTES = 16 * MIB  # GDAL's own default is a twentieth of the machine's memory.
LIBRARY_BYTES = 64 * MIB + _CACHE_BYTES
# One thread is enough, because blocks are already read in parallel.
GDAL_SETTINGS: dict[str, Any] = {"GDAL_CACHEMAX": _CACHE_BYTES, "GDAL_NUM_THREADS": 1}
_DRIVERS = ["GTiff", "JP2OpenJPEG", "VRT"]
_OBSTORE_NAMES = {  # obstore's environment variable for each setting that GDAL names differently
    "AZURE_STORAGE_ACCOUNT": "AZURE_STORAGE_ACCOUNT_NAME",
    "AZURE_STORAGE_ACCESS_KEY": "AZURE_STORAGE_ACCOUNT_KEY",
    "AZURE_STORAGE_SAS_TOKEN": "AZURE_STORAGE_SAS_KEY",
    "GOOGLE_APPLICATION_CREDENTIALS": "GOOGLE_SERVICE_ACCOUNT",
}
_TRUE_WORDS = ("true", "1", "yes", "on", "y")
_TRANSIENT_ERROR = re.compile(r"CURL error|HTTP response code\D*(0|429|5\d\d)\b")
_KILOMETRE_WORDS = {"km", "kilometer", "kilometers", "kilometre", "kilometres"}
_WKT_ATTRS = ("crs_wkt", "spatial_ref")
_CRS_ATTRS = (*_WKT_ATTRS, "esri_pe_string", "epsg_code", "proj4", "proj4text", "proj4_params")


@contextmanager
def open_raster(
    location: Location, subject: str = "", *, page: int = 0, sidecars: bool = True
) -> Iterator[Any]:
    """Open a raster for one read, since threads cannot share a handle.

    `subject` is what the error calls damaged if GDAL fails. Not looking for `sidecars` saves a listing.
    """
    warnings.filterwarnings("ignore", category=rasterio.errors.NotGeoreferencedWarning)
    _require_present(location)  # GDAL reports a lost file like a damaged one.
    path = to_utf8_path(location.url)
    settings = dict(GDAL_SETTINGS)
    if not sidecars:
        settings["GDAL_DISABLE_READDIR_ON_OPEN"] = "EMPTY_DIR"
    if isinstance(location, Bucket):
        path = "/vsi" + path.replace("://", "/", 1)
        settings |= _make_bucket_settings(location)
    if page:
        path = f"GTIFF_DIR:{page + 1}:{path}"
    try:
        with (
            rasterio.Env(session=rasterio.session.DummySession(), **settings),
            rasterio.io.DatasetReader(path, _DRIVERS) as raster,
        ):
            yield raster
    except (rasterio.errors.RasterioError, rasterio.errors.RasterioIOError) as error:
        cause = without_secrets(str(error.__cause__ or error))
        _require_present(location)
        if _TRANSIENT_ERROR.search(cause):
            raise OSError(f"{location}: {cause}") from None
        raise make_damaged_error(subject or location, "a raster that GDAL can read", cause) from None


def locate_gdal_path(path: str) -> Location | None:
    """Return where a file that GDAL names is, or None if that is neither a folder nor a bucket."""
    path = re.sub(r'^\w\w+:(?:"(.+)"|([^:]+)):.+', r"\1\2", path)  # the file in NETCDF:"cube.nc":variable
    url = re.sub(r"^/vsi(s3|gs|az)/", r"\1://", path)
    return None if url.startswith("/vsi") else locate(url)


def _require_present(location: Location) -> None:
    if isinstance(location, Bucket):
        location.call("head")
    else:
        Path(location.url).stat()


def _make_bucket_settings(location: Bucket) -> dict[str, Any]:
    """Return the settings with which GDAL reaches the bucket in the same way as obstore."""
    scheme = location.url.partition(":")[0]
    settings: dict[str, Any] = {
        "CPL_VSIL_CURL_NON_CACHED": f"/vsi{scheme}/",  # A worker may outlive a version of an object.
        "GDAL_HTTP_MAX_RETRY": 3,
        "GDAL_HTTP_RETRY_DELAY": 1,
        "GDAL_HTTP_TIMEOUT": 120,
    }
    settings |= {setting: os.environ[name] for setting, name in _OBSTORE_NAMES.items() if name in os.environ}
    service = {"s3": "AWS", "gs": "GOOGLE", "az": "AZURE"}[scheme]
    unsigned = get_client_and_key(location.url)[0].store.config.get("skip_signature")
    if str(unsigned or os.environ.get(f"{service}_SKIP_SIGNATURE")).lower() in _TRUE_WORDS:
        settings[f"{service.replace('GOOGLE', 'GS')}_NO_SIGN_REQUEST"] = True
    # obstore takes a truth value here, but GDAL sends the word itself.
    if payer := os.environ.get("AWS_REQUEST_PAYER"):
        settings["AWS_REQUEST_PAYER"] = "requester" if payer.lower() in (*_TRUE_WORDS, "requester") else ""
    endpoints = map(os.environ.get, ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT"))
    if endpoint := next(filter(None, endpoints), None):
        protocol, _, host = endpoint.rstrip("/").rpartition("://")
        settings |= {"AWS_S3_ENDPOINT": host, "AWS_HTTPS": protocol != "http", "AWS_VIRTUAL_HOSTING": False}
    return settings


@dataclass(frozen=True)
class Georeference:
    """Where on the Earth a grid lies, according to its coordinates and its CF grid mapping."""

    down: int  # the axis of the grid that runs down the map
    across: int
    transform: Any = None
    crs: Any = None
    crs_error: str | None = None  # a message, if the grid has a CRS that cannot be read

    @classmethod
    def from_coordinates(
        cls, grid: Shape, dims: tuple[str, ...], arrays: Mapping[str, StoredArray], mapping: str | None
    ) -> Self:
        """Place a grid by its coordinate `arrays`, of which `mapping` names the one that holds the CRS."""
        indexes = find_index_coordinates(dims, arrays)
        down, across = find_map_axes(grid, dims, arrays)
        x_words = collect_axis_words(dims[across] if dims else "", indexes.get(across))
        attrs = arrays[mapping].attrs if mapping and mapping in arrays else {}
        x, y = (_measure_axis(indexes.get(axis), dims[axis] if dims else "") for axis in (across, down))
        metres_per_unit = 1000.0 if x_words & _KILOMETRE_WORDS else None
        if attrs.get("grid_mapping_name") == "geostationary" and x_words & {"rad", "radian", "radians"}:
            metres_per_unit = float(attrs.get("perspective_point_height", 1))
        crs = crs_error = None
        try:
            crs = _parse_crs(attrs, metres_per_unit or 1)
        except (rasterio.errors.CRSError, RuntimeError, KeyError, ValueError) as error:
            crs_error = f"The CRS in the input's {mapping!r} cannot be read ({error})."
        transform = _parse_geotransform(attrs.get("GeoTransform"))
        if x and y:
            (x_edge, x_step), (y_edge, y_step) = x, y
            scale = 1
            if metres_per_unit and crs and crs.is_projected:
                scale = metres_per_unit / crs.linear_units_factor[1]
            measured = rasterio.Affine(*(scale * n for n in (x_step, 0, x_edge, 0, y_step, y_edge)))
            # The declared transform has no rounding in it, but goes stale when a raster is cropped.
            if not transform or not transform.almost_equals(measured, 1e-6 * abs(measured.a)):
                transform = measured
        if not crs and not crs_error and transform and x_words & LONGITUDE_WORDS:
            crs = rasterio.CRS.from_epsg(4326)
        return cls(down, across, transform or None, crs, crs_error)


def _parse_crs(attrs: dict[str, Any], metres_per_unit: float) -> Any:
    text = next((attrs[key] for key in _CRS_ATTRS if attrs.get(key)), None)
    if "grid_mapping_name" in attrs and not any(map(attrs.get, _WKT_ATTRS)):
        # A false origin is given in the units of the coordinates.
        origin = {k: metres_per_unit * attrs[k] for k in ("false_easting", "false_northing") if k in attrs}
        text = text or import_optional("pyproj", "raster").CRS.from_cf(attrs | origin).to_wkt()
    return text and rasterio.CRS.from_user_input(text)


def _parse_geotransform(value: Any) -> Any:
    if not value:
        return None
    numbers = value.split() if isinstance(value, str) else value
    return rasterio.Affine.from_gdal(*map(float, numbers))


def _measure_axis(coordinate: StoredArray | None, dim: str) -> tuple[float, float] | None:
    """Return the outer edge of the first pixel and the step between pixels, or None if they are unknown."""
    if coordinate is None or not coordinate.is_numeric or coordinate.shape[0] < 2:
        return None
    packing = Packing.from_array(coordinate)
    stored = coordinate.read_whole()
    centres = (stored if packing.scale is None else packing.unpack(stored)).astype(np.float64)
    step = (centres[-1] - centres[0]) / (len(centres) - 1)
    max_deviation = np.abs(centres - centres[0] - step * np.arange(len(centres))).max()
    if not max_deviation < 0.25 * abs(step):
        raise InputError(
            f"The {dim} coordinates are not evenly spaced, which a GeoTIFF and --mask need. Regrid the "
            "input, or export to Parquet or CSV."
        )
    return float(centres[0] - step / 2), float(step)
