"""The ground that a pixel covers."""

import math

from bigfkc.errors import optional
from bigfkc.storage.export.stored_result import StoredResult


def pixel_area(result: StoredResult) -> float | None:
    """In square metres of the projection; None unless the rows are the pixels of a projected grid.

    It is divided by the length of any other axis, so that a cube's areas are their means over time.
    """
    mapping, grid = result.arrays.get(result.labels.attrs.get("grid_mapping", "")), result.labels.shape
    attrs = mapping.attrs if mapping else {}
    if len(grid) < 2 or not (wkt := attrs.get("crs_wkt") or attrs.get("spatial_ref")):
        return None
    rasterio = optional("rasterio", "raster")
    try:
        metres = rasterio.crs.CRS.from_user_input(wkt).linear_units_factor[1]
    except rasterio.errors.CRSError:  # degrees, or a CRS that cannot be read
        return None
    axes = [axis for axis, dim in enumerate(result.dims) if dim.lower() in ("x", "y", "easting", "northing")]
    axes = axes if len(axes) == 2 else [len(grid) - 2, len(grid) - 1]
    steps = [_step(result, axis) for axis in axes]
    if all(steps):
        area = math.prod(steps)
    elif "GeoTransform" in attrs:  # a rotated grid has no coordinates along its axes
        area = abs(rasterio.Affine.from_gdal(*map(float, attrs["GeoTransform"].split())).determinant)
    else:
        return None
    return area * metres**2 * math.prod(grid[axis] for axis in axes) / math.prod(grid)


def _step(result: StoredResult, axis: int) -> float:
    coordinate = result.coordinate(result.dims[axis])
    if coordinate is None or not coordinate.is_numeric or coordinate.shape[0] < 2:
        return 0.0
    centres = coordinate.whole()
    return abs(float(centres[-1]) - float(centres[0])) / (len(centres) - 1)
