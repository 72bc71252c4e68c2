"""Writing small rasters."""

import numpy as np
import rasterio

CRS = "EPSG:32633"
SCENE = np.random.default_rng(0).integers(1, 250, (4, 20, 36)).astype("uint16")


def geotiff(path, bands, left=0, top=0, pixel=10, sets=None, **profile):
    """`left` and `top` count pixels of 10 m."""
    shape = dict(zip(["count", "height", "width"], bands.shape, strict=True))
    place = {"crs": CRS, "transform": rasterio.Affine(pixel, 0, 5e5 + 10 * left, 0, -pixel, 5e6 - 10 * top)}
    path.parent.mkdir(exist_ok=True)
    with rasterio.open(
        path, "w", **{"driver": "GTiff", "dtype": bands.dtype, **shape, **place, **profile}
    ) as raster:
        for name, value in (sets or {}).items():
            setattr(raster, name, value)
        raster.write(bands)
    return path


def rows_of(bands):
    return bands.reshape(len(bands), -1).T
