"""The ground that a pixel covers."""

import math

from bigfkc.errors import InputError
from bigfkc.storage.results.reader import ResultReader


def pixel_area(result: ResultReader) -> float | None:
    """In square metres of the projection; None unless the rows are the pixels of an even, projected grid.

    It is divided by the length of any other axis, so that a cube's areas are their means over time.
    """
    grid, mapping = result.labels.shape, result.labels.attrs.get("grid_mapping")
    if len(grid) < 2 or mapping is None:
        return None
    try:
        from bigfkc.storage.formats.rasters.georeference import Georeference

        place = Georeference.of(grid, result.dims, result.arrays, mapping)
    except InputError:  # uneven coordinates, or no rasterio to read the CRS with
        return None
    if not (place.transform and place.crs and place.crs.is_projected):
        return None
    layers = math.prod(grid) // (grid[place.down] * grid[place.across])
    return abs(place.transform.determinant) * place.crs.linear_units_factor[1] ** 2 / layers
