"""GeoTIFF rasters, as an array of (band, y, x) with its coordinates."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from bigfkc.errors import InputError, optional
from bigfkc.storage.formats.arrays.memory import memory_array
from bigfkc.storage.formats.arrays.stored import Slices, StoredArray
from bigfkc.storage.formats.arrays.tree import Tree
from bigfkc.storage.places.binary import damaged
from bigfkc.storage.places.location import Folder, Location
from bigfkc.storage.source import MIB
from bigfkc.values import Array

CACHE_BYTES = 16 * MIB  # GDAL's own default is a twentieth of the machine's memory
BANDS = "bands"


@dataclass(frozen=True, eq=False, kw_only=True)
class GeoTiffArray(StoredArray):
    location: Location
    bands: tuple[int, ...]  # GDAL's numbers, from 1, without the alpha band
    masked: bool  # by a mask or an alpha band, rather than by a nodata value
    library_bytes: int = 64 * MIB + CACHE_BYTES

    def read(self, slices: Slices) -> Array:
        bands, window = list(self.bands[slices[0]]), tuple((span.start, span.stop) for span in slices[1:])
        with _opened(self.location, f"A tile in the window {window} of {self.name}") as raster:
            values = raster.read(bands, window=window, out_dtype=self.dtype)
            if self.masked:
                values[:, raster.read_masks(bands[0], window=window) == 0] = np.nan
        return values


def geotiff_tree(location: Location) -> Tree:
    if not isinstance(location, Folder):
        raise InputError(f"A GeoTIFF is read only from a file system. Copy {location} to a local path.")
    with _opened(location, str(location)) as raster:
        bands = [i for i in raster.indexes if raster.colorinterp[i - 1].name != "alpha" or raster.count > 4]
        masked = "per_dataset" in {flag.name for flag in raster.mask_flag_enums[0]}
        dtype = np.dtype(raster.dtypes[0].replace("complex_int16", "complex64"))
        together = raster.profile.get("interleave") == "pixel"
        pixels = GeoTiffArray(
            name=str(location),
            shape=(len(bands), *raster.shape),
            dtype=np.promote_types(dtype, np.float32) if masked else dtype,
            chunks=(raster.count if together else 1, *raster.block_shapes[0]),
            dims=("band", "y", "x"),
            attrs={
                "nodata": raster.nodata,
                "scale_factor": [raster.scales[i - 1] for i in bands],
                "add_offset": [raster.offsets[i - 1] for i in bands],
                "grid_mapping": "spatial_ref",
            },
            location=location,
            bands=tuple(bands),
            masked=masked,
        )
        names = [raster.descriptions[i - 1] for i in bands]
        labels = names if all(names) and len(set(names)) == len(names) else [str(i) for i in bands]
        arrays = {BANDS: pixels, "band": memory_array(labels, dims=("band",)), **_coordinates(raster)}
    return Tree(str(location), arrays, location=location)


def _coordinates(raster: Any) -> dict[str, StoredArray]:
    transform = raster.transform
    reference = {"GeoTransform": " ".join(map(repr, transform.to_gdal()))}
    if raster.crs:
        reference |= dict.fromkeys(["crs_wkt", "spatial_ref"], raster.crs.to_wkt())
    arrays = {"spatial_ref": memory_array(0, attrs=reference)}
    if transform.b == transform.d == 0:  # the pixel centres of a rotated grid have no 1-D coordinates
        arrays["x"] = memory_array(transform.c + transform.a * (np.arange(raster.width) + 0.5), dims=("x",))
        arrays["y"] = memory_array(transform.f + transform.e * (np.arange(raster.height) + 0.5), dims=("y",))
    return arrays


@contextmanager
def _opened(location: Location, what: str) -> Iterator[Any]:
    """A handle for one read, since threads cannot share one."""
    rasterio = optional("rasterio", "raster")
    warnings.filterwarnings("ignore", category=rasterio.errors.NotGeoreferencedWarning)
    path = Path(location.url)
    path.stat()  # GDAL reports a lost file like a damaged one
    try:
        with rasterio.Env(GDAL_CACHEMAX=CACHE_BYTES), rasterio.open(path, driver="GTiff") as raster:
            yield raster
    except (rasterio.errors.RasterioError, rasterio.errors.RasterioIOError) as fault:
        raise damaged(what, "a GeoTIFF", fault.__cause__ or fault) from None
