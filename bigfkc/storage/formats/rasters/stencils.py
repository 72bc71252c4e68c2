"""Drawing a raster's mask, or GeoJSON polygons, on the pixels of a grid."""

import json
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from itertools import compress
from typing import Any, Self

import numpy as np
from rasterio import features, transform, vrt, warp

from bigfkc.errors import InputError
from bigfkc.storage.blocks import Box, Shape
from bigfkc.storage.formats.grids.packing import Packing
from bigfkc.storage.formats.rasters.gdal import opened, rasterio
from bigfkc.storage.places.binary import damaged, open_binary
from bigfkc.storage.places.location import Location
from bigfkc.values import Array

Stencil = Callable[[Box], Array]  # which pixels of a box are inside

ANY_CRS = "EPSG:3857"  # for two grids that name none, and so share one


@contextmanager
def raster_stencil(mask: Location, shape: Shape, affine: Any, crs: Any) -> Iterator[Stencil]:
    """On another grid, a pixel takes the mask's value under its centre."""
    with opened(mask, f"The mask {mask}") as raster, ExitStack() as stack:
        if (n_bands := sum(role.name != "alpha" for role in raster.colorinterp)) > 1:
            raise InputError(f"The mask {mask} has {n_bands} bands. Give it one, in which 0 is outside.")
        unplaced = affine is None or any(t.is_identity for t in (affine, raster.transform))
        if unplaced and raster.shape != shape:
            raise InputError(
                f"The mask {mask} has the shape {raster.shape} and the input {shape}, and one of them has no "
                "georeference to align them by. Give the mask the input's shape."
            )
        view = raster
        if not unplaced and (raster.shape, raster.transform, raster.crs or crs) != (shape, affine, crs):
            ends = {"src_crs": raster.crs or crs or ANY_CRS, "crs": crs or raster.crs or ANY_CRS}
            view = stack.enter_context(
                vrt.WarpedVRT(raster, transform=affine, height=shape[0], width=shape[1], **ends)
            )
        packing = Packing.declared({"nodata": raster.nodata}, np.dtype(raster.dtypes[0]), str(mask))

        def inside(box: Box) -> Array:
            window = tuple(zip(box.start, box.stop, strict=True))
            values = packing.unpack(view.read(1, window=window))
            return (values != 0) & ~np.isnan(values) & (view.read_masks(1, window=window) > 0)

        yield inside


@dataclass(frozen=True, eq=False)
class Polygons:
    what: str  # their file, for messages
    rings: list[list[Array]]  # of each
    properties: list[dict[str, Any]]
    crs: Any

    @classmethod
    def read(cls, file: Location, what: str, grid_crs: Any) -> Self:
        if not next(file.entries(), None):
            raise InputError(f"{what} does not exist. Check the path.")
        try:
            with open_binary(file) as opened:
                document = json.load(opened)
            found = [
                ([np.array([at[:2] for at in ring], float) for ring in rings], dict(properties))
                for rings, properties in _polygons(document, {})
            ]
            named = (document.get("crs") or {}).get("properties", {}).get("name")
            crs = rasterio.CRS.from_user_input(named or "EPSG:4326")
        except (ValueError, KeyError, TypeError, AttributeError) as fault:
            raise damaged(what, "GeoJSON", fault) from None
        if not (
            found := [(rings, properties) for rings, properties in found if rings and len(rings[0]) >= 3]
        ):
            raise InputError(f"{what} holds no polygon. Points and lines have no inside; buffer them.")
        reach = np.max([np.abs(rings[0]).max(axis=0) for rings, _ in found], axis=0)
        if grid_crs and crs.is_geographic and (reach > (360, 90.001)).any():
            raise InputError(
                f"{what} names no projected CRS, but its coordinates are not longitude and latitude, in "
                "that order. Save it again in EPSG:4326, or with its CRS."
            )
        closed = [[np.vstack([ring, ring[:1]]) for ring in rings if len(ring) >= 3] for rings, _ in found]
        return cls(what, closed, [properties for _, properties in found], crs)

    def those(self, chosen: Array) -> Self:
        rings, properties = (list(compress(each, chosen)) for each in (self.rings, self.properties))
        return replace(self, rings=rings, properties=properties)  # type: ignore[arg-type]


def polygon_stencil(given: Polygons, shape: Shape, affine: Any, crs: Any) -> Stencil:
    """A pixel is inside if its centre is."""
    if affine is None or affine.is_identity:
        raise InputError(
            f"{given.what} cannot be placed, since the input has no coordinates. Give --mask a raster of the "
            "input's shape, or --known-labels the rows' numbers."
        )
    polygons = given.rings
    if crs and given.crs != crs:
        polygons = list(_reprojected(polygons, given.crs, crs, transform.array_bounds(*shape, affine)))
    polygons = [[np.column_stack(~affine @ tuple(ring.T)) for ring in rings] for rings in polygons]
    corners = np.reshape([[rings[0].min(0), rings[0].max(0)] for rings in polygons], (-1, 2, 2))[..., ::-1]

    def inside(box: Box) -> Array:
        near = np.flatnonzero(((corners[:, 0] <= box.stop) & (corners[:, 1] >= box.start)).all(axis=1))
        shapes = [{"type": "Polygon", "coordinates": [ring.tolist() for ring in polygons[i]]} for i in near]
        if not shapes:
            return np.zeros(box.shape, bool)
        at = rasterio.Affine.translation(*box.start[::-1])
        return features.geometry_mask(shapes, box.shape, at, invert=True)

    return inside


def _polygons(node: Any, properties: Any) -> Iterator[tuple[Any, Any]]:
    match node and node["type"]:
        case "Polygon":
            yield node["coordinates"], properties
        case "MultiPolygon":
            yield from ((rings, properties) for rings in node["coordinates"])
        case "Feature":
            yield from _polygons(node["geometry"], node.get("properties") or {})
        case "FeatureCollection" | "GeometryCollection":
            for member in node.get("features") or node.get("geometries", ()):
                yield from _polygons(member, properties)


def _reprojected(polygons: list[list[Array]], theirs: Any, ours: Any, bounds: Any) -> Iterator[list[Array]]:
    """Edges are straight in their own CRS, so they are cut into short ones that can bend.

    Vertices far from the grid are drawn in to a box around it, since a projection may not reach them.
    """
    step = 0.01 if theirs.is_geographic else 1000
    west, south, east, north = warp.transform_bounds(ours, theirs, *bounds)
    west, east = (west, east) if west < east else (-np.inf, np.inf)
    low, high = np.array([west, min(south, north)]) - 2 * step, np.array([east, max(south, north)]) + 2 * step
    for rings in polygons:
        if (rings[0].min(axis=0) < high).all() and (rings[0].max(axis=0) > low).all():
            near = (_densified(ring, step).clip(low, high) for ring in rings)
            moved = (np.column_stack(warp.transform(theirs, ours, *ring.T)) for ring in near)
            yield [ring[np.isfinite(ring).all(axis=1)] for ring in moved]


def _densified(ring: Array, step: float) -> Array:
    parts = np.ceil(np.abs(np.diff(ring, axis=0)).max(axis=1) / step).clip(1, 10**5)
    vertices = np.r_[0, np.cumsum(parts)]
    return np.column_stack([np.interp(np.arange(vertices[-1] + 1), vertices, axis) for axis in ring.T])
