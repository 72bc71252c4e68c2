"""Opening a raster with GDAL, from a folder or a bucket, with a bounded cache."""

import os
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from bigfkc.errors import optional, without_secrets
from bigfkc.storage.places.aliases import utf8_path
from bigfkc.storage.places.binary import damaged
from bigfkc.storage.places.bucket import Bucket
from bigfkc.storage.places.client import client_and_key
from bigfkc.storage.places.location import Location, locate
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
