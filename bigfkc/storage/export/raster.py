"""A result on a 2-D grid as a GeoTIFF: the labels, then a band for each membership."""

import warnings
from pathlib import Path
from typing import Any

import numpy as np

from bigfkc.errors import InputError, optional
from bigfkc.storage.blocks import Blocks
from bigfkc.storage.export.stored_result import StoredResult
from bigfkc.storage.formats.grids.geotiff import CACHE_BYTES
from bigfkc.storage.source import MIB

TILE = 256
WINDOW_BYTES = 16 * MIB
NODATA = -1
EASTINGS = {"x", "lon", "longitude"}


def write_geotiff(result: StoredResult, path: Path) -> None:
    rasterio = optional("rasterio", "raster")
    grid, names = result.blocks.grid, result.names
    down, across = _map_axes(result)
    dtype = "float32" if len(names) > 1 else "int32"  # the bands of a GeoTIFF share one type
    profile = {
        "height": grid[down],
        "width": grid[across],
        "count": len(names),
        "dtype": dtype,
        "nodata": NODATA,
    }
    layout = {"tiled": True, "blockxsize": TILE, "blockysize": TILE, "interleave": "band"}
    packing = {"compress": "deflate", "zlevel": 1, "bigtiff": "if_safer"}
    # Whole tiles only: GDAL appends a compressed tile again each time that a part of it is written.
    windows = Blocks.following(grid, (TILE,) * len(grid), max(TILE**2, WINDOW_BYTES // (4 * len(names))))
    with warnings.catch_warnings(), rasterio.Env(GDAL_CACHEMAX=CACHE_BYTES, GDAL_PAM_ENABLED=False):
        warnings.simplefilter("ignore", rasterio.errors.NotGeoreferencedWarning)
        place = _georeference(result, down, across, rasterio)
        with rasterio.open(path, "w", driver="GTiff", **profile, **layout, **packing, **place) as raster:
            raster.descriptions = names
            for box in windows:
                window = tuple((box.start[axis], box.stop[axis]) for axis in (down, across))
                for band, values in enumerate(result.read(box).values(), 1):
                    plane = np.moveaxis(values.reshape(box.shape), (down, across), (-2, -1))
                    plane = np.nan_to_num(plane.reshape(plane.shape[-2:]).astype(dtype), nan=NODATA)
                    raster.write(plane, band, window=window)


def _map_axes(result: StoredResult) -> tuple[int, int]:
    """The axes that run down and across the map. Any other must have a length of one."""
    grid = result.blocks.grid
    axes = [0, 1] if len(grid) == 2 else [axis for axis, length in enumerate(grid) if length > 1]
    if len(axes) != 2:
        raise InputError(
            f"A GeoTIFF holds a 2-D raster, but these labels have the shape {grid}. Export to Parquet or CSV."
        )
    down, across = axes[::-1] if result.dims[axes[0]].lower() in EASTINGS else axes
    return down, across


def _georeference(result: StoredResult, down: int, across: int, rasterio: Any) -> dict[str, Any]:
    mapping = result.arrays.get(result.labels.attrs.get("grid_mapping", ""))
    attrs = mapping.attrs if mapping else {}
    x, y = _edge_and_step(result, across), _edge_and_step(result, down)
    stated = (
        rasterio.Affine.from_gdal(*map(float, attrs["GeoTransform"].split()))
        if "GeoTransform" in attrs
        else None
    )
    transform = stated
    if x and y:
        measured = rasterio.Affine(x[1], 0, x[0], 0, y[1], y[0])
        # The stated transform has no rounding in it, but goes stale when a raster is cropped.
        if stated is None or not stated.almost_equals(measured, 1e-6 * abs(x[1])):
            transform = measured
    in_degrees = result.dims[across].lower() in ("lon", "longitude") and transform is not None
    crs = attrs.get("crs_wkt") or attrs.get("spatial_ref") or ("EPSG:4326" if in_degrees else None)
    try:
        return {"transform": transform, "crs": crs and rasterio.crs.CRS.from_user_input(crs)}
    except rasterio.errors.CRSError as fault:
        raise InputError(f"The input's CRS cannot be read ({fault}). Export to Parquet or CSV.") from None


def _edge_and_step(result: StoredResult, axis: int) -> tuple[float, float] | None:
    coordinate = result.coordinate(result.dims[axis])
    if coordinate is None or not coordinate.is_numeric or coordinate.shape[0] < 2:
        return None
    centres = coordinate.whole().astype(np.float64)
    step = (centres[-1] - centres[0]) / (len(centres) - 1)
    if not np.abs(centres - centres[0] - step * np.arange(len(centres))).max() < 0.25 * abs(step):
        raise InputError(
            f"The {result.dims[axis]} coordinates are not evenly spaced, which a GeoTIFF needs. "
            "Export to Parquet or CSV."
        )
    return float(centres[0] - step / 2), float(step)
