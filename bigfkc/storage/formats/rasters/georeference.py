"""Where on the Earth a grid lies, from its coordinates and its CF grid mapping."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from bigfkc.errors import InputError, optional
from bigfkc.storage.blocks import Shape
from bigfkc.storage.formats.arrays.stored import StoredArray
from bigfkc.storage.formats.grids.axes import LONGITUDES, axis_words, indexes, map_axes
from bigfkc.storage.formats.grids.packing import Packing
from bigfkc.storage.formats.rasters.gdal import rasterio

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
