"""Masks and training polygons, drawn once on the grid of an input.

MERGED storage.formats.rasters.stencils: Drawing a raster's mask, or GeoJSON polygons, on the pixels of a grid.
"""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial, reduce
from itertools import compress, product
from operator import or_
from typing import Any, Self

import numpy as np
from rasterio import features, transform, vrt, warp

from bigfkc.errors import InputError, listing, optional, unknown_name
from bigfkc.storage.blocks import Blocks, Box, Shape
from bigfkc.storage.dataset import with_mask
from bigfkc.storage.formats.cf_conventions import Packing
from bigfkc.storage.formats.gdal import LIBRARY_BYTES, SETTINGS, Georeference, opened, rasterio
from bigfkc.storage.formats.recognise import GEOJSON_SUFFIXES, RASTER_SUFFIXES, recognise
from bigfkc.storage.places.location import Location, damaged, open_binary
from bigfkc.storage.row_codes import RowCodes
from bigfkc.storage.source import Source
from bigfkc.values import Array

Stencil = Callable[[Box], Array]  # which pixels of a box are inside

ANY_CRS = "EPSG:3857"  # for two grids that name none, and so share one


def turns(affine: Any, shape: Shape, crs: Any) -> list[Any]:
    """A grid's transform, and another that brings back any part beyond the 180th meridian."""
    if not (crs and crs.is_geographic and affine):
        return [affine]
    ends = [affine.c, (affine @ shape[::-1])[0]]
    shifts = [0] + [-360] * (max(ends) > 180) + [360] * (min(ends) < -180)
    return [rasterio.Affine.translation(shift, 0) @ affine for shift in shifts]


def raster_stencils(mask: Location, shape: Shape, affine: Any, crs: Any) -> Iterator[Stencil]:
    """On another grid, a pixel takes the mask's value under its centre. Each is open until the next."""
    with opened(mask, f"The mask {mask}") as raster:
        if (n_bands := sum(role.name != "alpha" for role in raster.colorinterp)) > 1:
            raise InputError(f"The mask {mask} has {n_bands} bands. Give it one, in which 0 is outside.")
        unplaced = affine is None or any(t.is_identity for t in (affine, raster.transform))
        if unplaced and raster.shape != shape:
            raise InputError(
                f"The mask {mask} has the shape {raster.shape} and the input {shape}, and one of them has no "
                "georeference to align them by. Give the mask the input's shape."
            )
        packing = Packing.declared({"nodata": raster.nodata}, np.dtype(raster.dtypes[0]), str(mask))
        if unplaced or (raster.shape, raster.transform, raster.crs or crs) == (shape, affine, crs):
            yield partial(_shown, raster, packing)
            return
        theirs, ours = raster.crs or crs, crs or raster.crs
        ends = {"src_crs": theirs or ANY_CRS, "crs": ours or ANY_CRS, "height": shape[0], "width": shape[1]}
        for source, target in product(
            turns(raster.transform, raster.shape, theirs), turns(affine, shape, ours)
        ):
            with vrt.WarpedVRT(raster, src_transform=source, transform=target, **ends) as view:
                yield partial(_shown, view, packing)


def _shown(raster: Any, packing: Packing, box: Box) -> Array:
    window = tuple(zip(box.start, box.stop, strict=True))
    values = packing.unpack(raster.read(1, window=window))
    return (values != 0) & ~np.isnan(values) & (raster.read_masks(1, window=window) > 0)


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
    if crs and given.crs.is_geographic:  # as with grids, what lies beyond the 180th meridian is brought back
        beyond = [
            (rings, side) for rings in polygons for side in (-1, 1) if (side * rings[0][:, 0] > 180).any()
        ]
        polygons = polygons + [[ring - (360 * side, 0) for ring in rings] for rings, side in beyond]
    if crs and given.crs != crs:
        to_theirs = (
            optional("pyproj", "raster").Transformer.from_crs(crs, given.crs, always_xy=True).transform
        )
        lattice = np.meshgrid(np.linspace(0, shape[1], 33), np.linspace(0, shape[0], 33))
        x = to_theirs(*affine @ lattice)[0]
        if not np.isfinite(x).all() or (
            given.crs.is_geographic and (np.ptp(x) > 180 or np.abs(x).max() > 180)
        ):
            return partial(_centres_inside, polygons, affine, to_theirs)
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


def _centres_inside(polygons: list[list[Array]], affine: Any, to_theirs: Any, box: Box) -> Array:
    """For a grid that holds the 180th meridian, a pole or the Earth's limb, where polygons would be torn.

    Each centre is taken to the polygons' CRS instead, and is inside if an odd number of edges lie east of it.
    """
    down, across = np.mgrid[box.slices].reshape(2, -1) + 0.5
    x, y = to_theirs(*affine @ (across, down))
    order = np.argsort(y)  # a centre off the Earth is infinite, and so beside no edge
    x, y, inside = x[order], y[order], np.zeros(box.size, bool)
    for rings in polygons:
        edges = np.vstack([np.c_[ring[:-1], ring[1:]] for ring in rings])
        spans = y.searchsorted(np.sort(edges[:, 1::2]))
        first, crossing = spans.min(), spans[:, 0] < spans[:, 1]
        odd = np.zeros(spans.max() - first, bool)
        for (x0, y0, x1, y1), (a, b) in zip(edges[crossing], spans[crossing], strict=True):
            odd[a - first : b - first] ^= x[a:b] < x0 + (y[a:b] - y0) * ((x1 - x0) / (y1 - y0))
        inside[order[first : first + len(odd)]] |= odd
    return inside.reshape(box.shape)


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


TILE = (1024, 1024)  # a result's fingerprint depends on it


@dataclass(frozen=True)
class _Plane:
    """The two axes of a grid that lie on the ground."""

    shape: Shape
    place: Georeference

    @classmethod
    def of(cls, rows: Source, what: str) -> Self:
        layout = rows.layout
        if len(layout.grid) < 2:
            raise InputError(
                f"{what} is for rasters and cubes, but the rows of {layout.name} lie on no grid. "
                "Leave it out."
            )
        while hasattr(rows, "rows"):  # under any weights or mask
            rows = rows.rows
        coordinates = getattr(rows, "coordinates", None)
        arrays, mapping = (coordinates.arrays, coordinates.grid_mapping) if coordinates else ({}, None)
        place = Georeference.of(layout.grid, layout.dims or (), arrays, mapping)
        if place.doubt:
            raise InputError(f"{place.doubt} {what} needs it; correct it.")
        return cls((layout.grid[place.down], layout.grid[place.across]), place)

    def stencils(self, polygons: Polygons) -> list[Stencil]:
        return [
            polygon_stencil(polygons, self.shape, t, self.place.crs)
            for t in turns(self.place.transform, self.shape, self.place.crs)
        ]

    def drawn(self, codes_in: Callable[[Box], Array], dtype: type) -> RowCodes:
        return RowCodes.of(Blocks(self.shape, TILE), codes_in, dtype, (self.place.down, self.place.across))


def with_mask_from_file(rows: Source, mask: Location) -> Source:
    """Only the rows inside any of the mask's files count."""
    plane = _Plane.of(rows, "--mask")
    with rasterio.Env(**SETTINGS):
        inside = reduce(or_, (plane.drawn(stencil, bool) for stencil in _mask_stencils(plane, mask)))
    if not inside.tiles:
        raise InputError(
            f"No pixel of {rows.layout.name} lies inside the mask {mask}. Check its place and its CRS, and "
            "that 0 marks the outside."
        )
    return with_mask(rows, inside, "lie inside the mask", LIBRARY_BYTES)


def polygon_codes(
    rows: Source, file: Location, name: str | None, codes_of: Callable[[list[Any]], Array]
) -> RowCodes:
    """Each pixel's code by its polygon's property `name`. Where two classes overlap, a pixel has none."""
    plane = _Plane.of(rows, "--known-labels with polygons")
    with rasterio.Env(**SETTINGS):
        polygons = Polygons.read(file, f"The file {file}", plane.place.crs)
        name = _class_property(polygons, file, name)
        codes = codes_of([properties.get(name) for properties in polygons.properties])
        classes = {code: plane.stencils(polygons.those(codes == code)) for code in np.unique(codes) if code}

        def codes_in(box: Box) -> Array:
            found, clashes = np.zeros(box.shape, np.uint16), np.zeros(box.shape, bool)
            for code, stencils in classes.items():
                if (inside := _inside_any(stencils, box)).any():
                    clashes |= inside & (found > 0)
                    found[inside] = code
            return found * ~clashes

        drawn = plane.drawn(codes_in, np.uint16)
    if not drawn.tiles:
        raise InputError(
            f"No pixel of {rows.layout.name} has its centre inside a labelled polygon of {file}. "
            "Check their place and their CRS."
        )
    return drawn


def _class_property(polygons: Polygons, file: Location, name: str | None) -> str:
    known = list(dict.fromkeys(key for properties in polygons.properties for key in properties))
    if name is None and len(known) != 1:
        raise InputError(
            f"Name the property that holds each polygon's class with --label-column. {file} has: "
            f"{listing(known) or 'none'}."
        )
    if name is not None and name not in known:
        raise unknown_name("--label-column property", name, known)
    return name or known[0]


def _inside_any(stencils: list[Stencil], box: Box) -> Array:
    inside = np.zeros(box.shape, bool)
    for stencil in stencils:
        inside |= stencil(box)
    return inside


def _mask_stencils(plane: _Plane, mask: Location) -> Iterator[Stencil]:
    """A mask may be thousands of files, so each is open only until the next is asked for."""
    if mask.url.lower().endswith(GEOJSON_SUFFIXES):
        yield from plane.stencils(Polygons.read(mask, f"The mask {mask}", plane.place.crs))
        return
    for file in _rasters(mask):
        yield from raster_stencils(file, plane.shape, plane.place.transform, plane.place.crs)


def _rasters(mask: Location) -> tuple[Location, ...]:
    if not mask.url.lower().endswith(RASTER_SUFFIXES):
        raise InputError(
            f"The mask {mask} must be a .tif, .jp2, .vrt or .geojson file. Convert a shapefile or a "
            "GeoPackage with `ogr2ogr mask.geojson`."
        )
    try:
        return recognise(mask).files
    except InputError as fault:
        raise InputError(str(fault).replace("The input", "The mask")) from None
