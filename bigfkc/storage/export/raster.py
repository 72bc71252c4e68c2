"""A result on a 2-D grid as a GeoTIFF, with a band for each column of its layers."""

import logging
import math
import warnings
from pathlib import Path
from typing import Any

import numpy as np

from bigfkc.errors import InputError
from bigfkc.storage.blocks import Blocks
from bigfkc.storage.export.files import make_palette
from bigfkc.storage.formats.gdal import GDAL_SETTINGS, Georeference, rasterio
from bigfkc.storage.places.folder import to_utf8_path
from bigfkc.storage.results.reader import ResultReader
from bigfkc.storage.source import MIB
from bigfkc.values import Array

_TILE_SIDE = 256
WINDOW_BYTES = 16 * MIB
_TILING = {"tiled": True, "blockxsize": _TILE_SIDE, "blockysize": _TILE_SIDE, "interleave": "band"}
_COMPRESSION = {"compress": "deflate", "zlevel": 1, "bigtiff": "if_safer"}

log = logging.getLogger("bigfkc")


def write_geotiff(
    result: ResultReader, path: Path, *, overviews: bool, n_classes: int | None, n_labels: int
) -> Array:
    """Write the result's layers, and return the pixels of each of the `n_labels` in any band of labels.

    Give `n_classes` if every band holds labels, which are then unsigned.
    """
    georeference = _find_georeference(result)
    grid = result.blocks.grid
    dtype = result.dtype if n_classes is None else np.min_scalar_type(n_classes)  # All bands share one type.
    profile = {
        "height": grid[georeference.down],
        "width": grid[georeference.across],
        "count": len(result.names),
        "dtype": dtype,
        "nodata": np.iinfo(dtype).max if dtype.kind == "u" else -1,
        "transform": georeference.transform,
        "crs": georeference.crs,
        "photometric": "minisblack",
    }
    with warnings.catch_warnings(), rasterio.Env(**GDAL_SETTINGS, GDAL_PAM_ENABLED=False):
        warnings.simplefilter("ignore", rasterio.errors.NotGeoreferencedWarning)
        with rasterio.open(to_utf8_path(path), "w", "GTiff", **profile, **_TILING, **_COMPRESSION) as raster:
            raster.descriptions = result.names
            if n_classes and len(result.names) == 1 and dtype.itemsize <= 2:
                colours = ((*bytes.fromhex(colour[1:]), 255) for colour in make_palette(n_classes))
                raster.write_colormap(1, dict(enumerate(colours)))
            sizes = _write_bands(raster, result, (georeference.down, georeference.across), dtype, n_labels)
            if overviews:
                _add_overviews(raster, result)
        with rasterio.open(to_utf8_path(path), driver="GTiff") as written:
            if georeference.crs and not written.crs:
                log.warning(
                    "A GeoTIFF cannot hold the input's CRS, so the map has none. The result keeps it."
                )
    return sizes


def choose_windows(result: ResultReader) -> Blocks:
    """Return windows of whole tiles. GDAL appends a compressed tile anew each time part of it is written."""
    grid = result.blocks.grid
    pixel_bytes = max(result.row_bytes, 4 * len(result.names))
    return Blocks.from_chunks(
        grid, (_TILE_SIDE,) * len(grid), max(_TILE_SIDE**2, WINDOW_BYTES // pixel_bytes)
    )


def _write_bands(
    raster: Any, result: ResultReader, axes: tuple[int, int], dtype: np.dtype[Any], n_labels: int
) -> Array:
    sizes = np.zeros(n_labels, np.int64)
    for box in choose_windows(result):
        window = tuple((box.start[axis], box.stop[axis]) for axis in axes)
        for band, (name, values) in enumerate(result.read_layers(box).items(), 1):
            if name == "label":
                sizes += np.bincount(values + 1, minlength=n_labels + 1)[1:]
            plane = np.moveaxis(values.reshape(box.shape), axes, (-2, -1))
            plane = np.nan_to_num(plane.reshape(plane.shape[-2:]), nan=-1)
            # In an unsigned type, -1 becomes the highest value, which is the nodata value.
            raster.write(plane.astype(dtype), band, window=window)
    return sizes


def _add_overviews(raster: Any, result: ResultReader) -> None:
    """Add overviews, each half the size of the last, until one tile holds the map."""
    halvings = max(1, math.ceil(math.log2(max(raster.shape) / _TILE_SIDE)))
    is_float = [result.arrays[layer.array].dtype.kind == "f" for layer in result.layers]
    if all(is_float):
        method = "average"
    elif any(is_float):  # Labels must not be averaged, and all bands share one method.
        method = "nearest"
    else:
        method = "mode"
    raster.build_overviews([2**i for i in range(1, halvings + 1)], rasterio.enums.Resampling[method])


def _find_georeference(result: ResultReader) -> Georeference:
    """Return the map's axes, transform and CRS. Any other axis of the grid must have a length of one."""
    grid = result.blocks.grid
    if len(grid) >= 2:
        grid_mapping = result.labels.attrs.get("grid_mapping")
        georeference = Georeference.from_coordinates(grid, result.dims, result.arrays, grid_mapping)
        if grid[georeference.down] * grid[georeference.across] == math.prod(grid):
            if georeference.crs_error:
                log.warning(f"{georeference.crs_error} The map gets none.")
            return georeference
    raise InputError(
        f"A GeoTIFF holds a 2-D raster, but these labels have the shape {grid}. Export to Parquet or CSV."
    )
