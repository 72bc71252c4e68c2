"""A result on a 2-D grid as a GeoTIFF, with a band for each column of its layers."""

import logging
import math
import warnings
from pathlib import Path
from typing import Any

import numpy as np

from bigfkc.errors import InputError
from bigfkc.storage.blocks import Blocks
from bigfkc.storage.export.files import palette
from bigfkc.storage.formats.gdal import SETTINGS, Georeference, rasterio
from bigfkc.storage.places.folder import utf8_path
from bigfkc.storage.results.reader import ResultReader
from bigfkc.storage.source import MIB

TILE = 256
WINDOW_BYTES = 16 * MIB
LAYOUT = {"tiled": True, "blockxsize": TILE, "blockysize": TILE, "interleave": "band"}
PACKING = {"compress": "deflate", "zlevel": 1, "bigtiff": "if_safer"}

log = logging.getLogger("bigfkc")


def write_geotiff(result: ResultReader, path: Path, *, overviews: bool, n_classes: int | None) -> None:
    """`n_classes` is given if every band holds labels below it, which then get an unsigned type."""
    place, names = _georeference(result), result.names
    axes, grid = (place.down, place.across), result.blocks.grid
    dtype = result.dtype if n_classes is None else np.min_scalar_type(n_classes)  # the bands share one type
    nodata = np.iinfo(dtype).max if dtype.kind == "u" else -1
    profile = {"height": grid[place.down], "width": grid[place.across], "count": len(names), "dtype": dtype}
    profile |= {"nodata": nodata, "transform": place.transform, "crs": place.crs}
    with warnings.catch_warnings(), rasterio.Env(**SETTINGS, GDAL_PAM_ENABLED=False):
        warnings.simplefilter("ignore", rasterio.errors.NotGeoreferencedWarning)
        with rasterio.open(
            utf8_path(path), "w", "GTiff", photometric="minisblack", **profile, **LAYOUT, **PACKING
        ) as raster:
            raster.descriptions = names
            if n_classes and len(names) == 1 and dtype.itemsize <= 2:
                colours = ((*bytes.fromhex(colour[1:]), 255) for colour in palette(n_classes))
                raster.write_colormap(1, dict(enumerate(colours)))
            for box in windows_of(result):
                window = tuple((box.start[axis], box.stop[axis]) for axis in axes)
                for band, values in enumerate(result.read_layers(box).values(), 1):
                    plane = np.moveaxis(values.reshape(box.shape), axes, (-2, -1))
                    plane = np.nan_to_num(plane.reshape(plane.shape[-2:]), nan=-1)
                    # In an unsigned type, -1 is the highest value.
                    raster.write(plane.astype(dtype), band, window=window)
            if overviews:
                _add_overviews(raster, result)
        with rasterio.open(utf8_path(path), driver="GTiff") as written:
            if place.crs and not written.crs:
                log.warning(
                    "A GeoTIFF cannot hold the input's CRS, so the map has none. The result keeps it."
                )


def windows_of(result: ResultReader) -> Blocks:
    """Whole tiles only: GDAL appends a compressed tile again each time that a part of it is written."""
    grid, pixel = result.blocks.grid, max(result.row_bytes, 4 * len(result.names))
    return Blocks.following(grid, (TILE,) * len(grid), max(TILE**2, WINDOW_BYTES // pixel))


def _add_overviews(raster: Any, result: ResultReader) -> None:
    """Halved until one tile holds the map. Labels must not be averaged."""
    halvings = max(1, math.ceil(math.log2(max(raster.shape) / TILE)))
    whole = {result.arrays[layer.array].dtype.kind != "f" for layer in result.layers}
    method = "nearest" if len(whole) > 1 else "mode" if True in whole else "average"
    raster.build_overviews([2**i for i in range(1, halvings + 1)], rasterio.enums.Resampling[method])


def _georeference(result: ResultReader) -> Georeference:
    """Any axis but the map's two must have a length of one."""
    grid = result.blocks.grid
    if len(grid) >= 2:
        place = Georeference.of(grid, result.dims, result.arrays, result.labels.attrs.get("grid_mapping"))
        if grid[place.down] * grid[place.across] == math.prod(grid):
            if place.doubt:
                log.warning(f"{place.doubt} The map gets none.")
            return place
    raise InputError(
        f"A GeoTIFF holds a 2-D raster, but these labels have the shape {grid}. Export to Parquet or CSV."
    )
