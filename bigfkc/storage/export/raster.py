"""A result on a 2-D grid as a GeoTIFF: the labels, then a band for each membership."""

import logging
import math
import warnings
from pathlib import Path

import numpy as np

from bigfkc.errors import InputError
from bigfkc.storage.blocks import Blocks
from bigfkc.storage.export.stored_result import StoredResult
from bigfkc.storage.formats.rasters.gdal import SETTINGS, rasterio
from bigfkc.storage.formats.rasters.georeference import Georeference
from bigfkc.storage.places.aliases import utf8_path
from bigfkc.storage.source import MIB

TILE = 256
WINDOW_BYTES = 16 * MIB
NODATA = -1


def write_geotiff(result: StoredResult, path: Path) -> None:
    grid, names = result.blocks.grid, result.names
    place = _georeference(result)
    down, across = place.down, place.across
    dtype = "float32" if len(names) > 1 else "int32"  # the bands of a GeoTIFF share one type
    profile = {
        "height": grid[down],
        "width": grid[across],
        "count": len(names),
        "dtype": dtype,
        "nodata": NODATA,
        "transform": place.transform,
        "crs": place.crs,
    }
    layout = {"tiled": True, "blockxsize": TILE, "blockysize": TILE, "interleave": "band"}
    packing = {"compress": "deflate", "zlevel": 1, "bigtiff": "if_safer"}
    # Whole tiles only: GDAL appends a compressed tile again each time that a part of it is written.
    windows = Blocks.following(grid, (TILE,) * len(grid), max(TILE**2, WINDOW_BYTES // (4 * len(names))))
    with warnings.catch_warnings(), rasterio.Env(**SETTINGS, GDAL_PAM_ENABLED=False):
        warnings.simplefilter("ignore", rasterio.errors.NotGeoreferencedWarning)
        with rasterio.open(utf8_path(path), "w", driver="GTiff", **profile, **layout, **packing) as raster:
            raster.descriptions = names
            for box in windows:
                window = tuple((box.start[axis], box.stop[axis]) for axis in (down, across))
                for band, values in enumerate(result.read(box).values(), 1):
                    plane = np.moveaxis(values.reshape(box.shape), (down, across), (-2, -1))
                    plane = np.nan_to_num(plane.reshape(plane.shape[-2:]).astype(dtype), nan=NODATA)
                    raster.write(plane, band, window=window)


def _georeference(result: StoredResult) -> Georeference:
    """Any axis but the map's two must have a length of one."""
    grid = result.blocks.grid
    if len(grid) >= 2:
        place = Georeference.of(grid, result.dims, result.arrays, result.labels.attrs.get("grid_mapping"))
        if grid[place.down] * grid[place.across] == math.prod(grid):
            if place.doubt:
                logging.getLogger("bigfkc").warning(f"{place.doubt} The GeoTIFF gets none.")
            return place
    raise InputError(
        f"A GeoTIFF holds a 2-D raster, but these labels have the shape {grid}. Export to Parquet or CSV."
    )
