"""Opening a raster with GDAL, from a folder or a bucket, with a bounded cache.

MERGED storage.formats.rasters.georeference: Where on the Earth a grid lies, from its coordinates and its CF grid mapping.
"""

import os
import re
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from bigfkc.errors import InputError, optional, without_secrets
from bigfkc.storage.blocks import Shape
from bigfkc.storage.formats.arrays import StoredArray
from bigfkc.storage.formats.cf_conventions import LONGITUDES, Packing, axis_words, indexes, map_axes
from bigfkc.storage.places.bucket import Bucket, client_and_key
from bigfkc.storage.places.folder import utf8_path
from bigfkc.storage.places.location import Location, damaged, locate
from bigfkc.storage.source import MIB

rasterio = optional("rasterio", "raster")

CACHE_BYTES = 16 * MIB  # GDAL's own default is a twentieth of the machine's memory
LIBRARY_BYTES = 64 * MIB + CACHE_BYTES
SETTINGS: dict[str, Any] = {"GDAL_CACHEMAX": CACHE_BYTES, "GDAL_NUM_THREADS": 1}  # blocks run in parallel
DRIVERS = ["GTiff", "JP2OpenJPEG", "VRT"]
GDAL_NAMES = {  # of the settings that obstore reads under another
    "AZURE_STORAGE_ACCOUNT": "AZURE_STORAGE_ACCOUNT_NAME",
    "AZURE_STORAGE_ACCESS_KEY": "AZURE_STORAGE_ACCOUNT_KEY",
    "AZURE_STORAGE_SAS_TOKEN": "AZURE_STORAGE_SAS_KEY",
    "GOOGLE_APPLICATION_CREDENTIALS": "GOOGLE_SERVICE_ACCOUNT",
}
_YES = ("true", "1", "yes", "on", "y")
PASSING = re.compile(r"CURL error|HTTP response code\D*(0|429|5\d\d)\b")


@contextmanager
def opened(location: Location, what: str = "", *, page: int = 0, sidecars: bool = True) -> Iterator[Any]:
    """A handle for one read, since threads cannot share one. Not looking for sidecars spares a listing."""
    warnings.filterwarnings("ignore", category=rasterio.errors.NotGeoreferencedWarning)
    _require_present(location)  # GDAL reports a lost file like a damaged one
    path, settings = utf8_path(location.url), dict(SETTINGS)
    if not sidecars:
        settings["GDAL_DISABLE_READDIR_ON_OPEN"] = "EMPTY_DIR"
    if isinstance(location, Bucket):
        path, settings = "/vsi" + path.replace("://", "/", 1), settings | _bucket_settings(location)
    try:
        with (
            rasterio.Env(session=rasterio.session.DummySession(), **settings),
            rasterio.io.DatasetReader(f"GTIFF_DIR:{page + 1}:{path}" if page else path, DRIVERS) as raster,
        ):
            yield raster
    except (rasterio.errors.RasterioError, rasterio.errors.RasterioIOError) as fault:
        cause = without_secrets(str(fault.__cause__ or fault))
        _require_present(location)
        if PASSING.search(cause):
            raise OSError(f"{location}: {cause}") from None
        raise damaged(what or location, "a raster that GDAL can read", cause) from None


def location_of(path: str) -> Location | None:
    """Where a file that GDAL names is, if that is a folder or a bucket."""
    path = re.sub(r'^\w\w+:(?:"(.+)"|([^:]+)):.+', r"\1\2", path)  # the file of NETCDF:"cube.nc":variable
    url = re.sub(r"^/vsi(s3|gs|az)/", r"\1://", path)
    return None if url.startswith("/vsi") else locate(url)


def _require_present(location: Location) -> None:
    location.ask("head") if isinstance(location, Bucket) else Path(location.url).stat()


def _bucket_settings(location: Bucket) -> dict[str, Any]:
    """Have GDAL reach the bucket as obstore just has."""
    scheme, environment = location.url.partition(":")[0], os.environ
    settings: dict[str, Any] = {
        "CPL_VSIL_CURL_NON_CACHED": f"/vsi{scheme}/",  # a worker outlives an object's version
        "GDAL_HTTP_MAX_RETRY": 3,
        "GDAL_HTTP_RETRY_DELAY": 1,
        "GDAL_HTTP_TIMEOUT": 120,
    }
    settings |= {ours: environment[name] for ours, name in GDAL_NAMES.items() if name in environment}
    service = {"s3": "AWS", "gs": "GOOGLE", "az": "AZURE"}[scheme]
    unsigned = client_and_key(location.url)[0].store.config.get("skip_signature")
    if str(unsigned or environment.get(f"{service}_SKIP_SIGNATURE")).lower() in _YES:
        settings[f"{service.replace('GOOGLE', 'GS')}_NO_SIGN_REQUEST"] = True
    # obstore takes a truth value, but GDAL sends the word itself.
    if payer := environment.get("AWS_REQUEST_PAYER"):
        settings["AWS_REQUEST_PAYER"] = "requester" * (payer.lower() in (*_YES, "requester"))
    names = ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT")
    if endpoint := next(filter(None, map(environment.get, names)), None):
        protocol, _, host = endpoint.rstrip("/").rpartition("://")
        settings |= {"AWS_S3_ENDPOINT": host, "AWS_HTTPS": protocol != "http", "AWS_VIRTUAL_HOSTING": False}
    return settings


METRES = {"km": 1000.0, "kilometer": 1000.0, "kilometers": 1000.0, "kilometre": 1000.0, "kilometres": 1000.0}
CRS_TEXTS = ("crs_wkt", "spatial_ref", "esri_pe_string", "epsg_code", "proj4", "proj4text", "proj4_params")


@dataclass(frozen=True)
class Georeference:
    down: int  # the axes of the grid that run down and across the map
    across: int
    transform: Any = None
    crs: Any = None
    doubt: str | None = None  # why a CRS that is given is not known

    @classmethod
    def of(
        cls, grid: Shape, dims: tuple[str, ...], arrays: Mapping[str, StoredArray], mapping: str | None
    ) -> Self:
        """`arrays` holds the coordinates, and `mapping` names the one that describes the CRS."""
        along, (down, across) = indexes(dims, arrays), map_axes(grid, dims, arrays)
        words = axis_words(dims[across] if dims else "", along.get(across))
        attrs = arrays[mapping].attrs if mapping and mapping in arrays else {}
        x, y = (_edge_and_step(along.get(axis), dims[axis] if dims else "") for axis in (across, down))
        unit = next((METRES[word] for word in words if word in METRES), None)
        if attrs.get("grid_mapping_name") == "geostationary" and words & {"rad", "radian", "radians"}:
            unit = float(attrs.get("perspective_point_height", 1))
        try:
            crs, doubt = _crs(attrs, unit or 1), None
        except (rasterio.errors.CRSError, RuntimeError, KeyError, ValueError) as fault:
            crs, doubt = None, f"The CRS in the input's {mapping!r} cannot be read ({fault})."
        stated = attrs.get("GeoTransform")
        transform = stated and rasterio.Affine.from_gdal(*map(float, _numbers(stated)))
        if x and y:
            scale = unit / crs.linear_units_factor[1] if unit and crs and crs.is_projected else 1
            measured = rasterio.Affine(*(scale * n for n in (x[1], 0, x[0], 0, y[1], y[0])))
            # The stated transform has no rounding in it, but goes stale when a raster is cropped.
            if not transform or not transform.almost_equals(measured, 1e-6 * abs(measured.a)):
                transform = measured
        if not crs and not doubt and transform and words & LONGITUDES:
            crs = rasterio.CRS.from_epsg(4326)
        return cls(down, across, transform or None, crs, doubt)


def _crs(attrs: dict[str, Any], metres: float) -> Any:
    text = next((attrs[key] for key in CRS_TEXTS if attrs.get(key)), None)
    if "grid_mapping_name" in attrs and not any(map(attrs.get, CRS_TEXTS[:2])):
        # A false origin is in the units of the coordinates.
        origin = {key: metres * attrs[key] for key in ("false_easting", "false_northing") if key in attrs}
        text = text or optional("pyproj", "raster").CRS.from_cf(attrs | origin).to_wkt()
    return text and rasterio.CRS.from_user_input(text)


def _numbers(value: Any) -> Any:
    return value.split() if isinstance(value, str) else value


def _edge_and_step(coordinate: StoredArray | None, dim: str) -> tuple[float, float] | None:
    if coordinate is None or not coordinate.is_numeric or coordinate.shape[0] < 2:
        return None
    packing, stored = Packing.of(coordinate), coordinate.whole()
    centres = (stored if packing.scale is None else packing.unpack(stored)).astype(np.float64)
    step = (centres[-1] - centres[0]) / (len(centres) - 1)
    if not np.abs(centres - centres[0] - step * np.arange(len(centres))).max() < 0.25 * abs(step):
        raise InputError(
            f"The {dim} coordinates are not evenly spaced, which a GeoTIFF and --mask need. Regrid the "
            "input, or export to Parquet or CSV."
        )
    return float(centres[0] - step / 2), float(step)
