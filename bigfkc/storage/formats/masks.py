"""Draw masks and training shapes, once, on the grid of an input. They come from rasters or GeoJSON."""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial, reduce
from itertools import compress, product
from operator import or_
from typing import Any, Self

import numpy as np
from rasterio import features, transform, vrt, warp

from bigfkc.errors import InputError, import_optional, join_names, unknown_name
from bigfkc.storage.blocks import Blocks, Box, Shape
from bigfkc.storage.dataset import with_mask
from bigfkc.storage.formats.cf_conventions import Packing
from bigfkc.storage.formats.gdal import GDAL_SETTINGS, LIBRARY_BYTES, Georeference, open_raster, rasterio
from bigfkc.storage.formats.raster_file import to_window
from bigfkc.storage.formats.recognise import GEOJSON_SUFFIXES, RASTER_SUFFIXES, has_suffix, recognise
from bigfkc.storage.places.location import Location, make_damaged_error, open_binary
from bigfkc.storage.row_codes import RowCodes
from bigfkc.storage.source import Source
from bigfkc.values import Array

_Stencil = Callable[[Box], Array]  # returns which pixels of a box are inside
_Polygon = list[Array]  # its rings, the outer one first, each of shape (n_vertices, 2)
_Path = Array  # the vertices of a line, of shape (n_vertices, 2); a point is a line of no length

TILE = (1024, 1024)  # A result's fingerprint depends on this shape.
_PLACEHOLDER_CRS = "EPSG:3857"  # for two grids that name no CRS, and so share one
_TRACING_STEP = 0.25  # in pixels, along a line
_MAX_PARTS = 10**5  # into which one edge is cut


def apply_mask_file(source: Source, mask: Location) -> Source:
    """Return the source with only those rows in use that lie inside any of the mask's files."""
    grid = _MapGrid.from_source(source, "--mask")
    with rasterio.Env(**GDAL_SETTINGS):
        inside = reduce(or_, (grid.draw(stencil, bool) for stencil in _open_mask_stencils(grid, mask)))
    if not inside.tiles:
        raise InputError(
            f"No pixel of {source.layout.name} lies inside the mask {mask}. Check its place and its CRS, and "
            "that 0 marks the outside."
        )
    return with_mask(source, inside, "lie inside the mask", LIBRARY_BYTES)


def draw_class_codes(
    source: Source, file: Location, name: str | None, encode_classes: Callable[[list[Any]], Array]
) -> RowCodes:
    """Return each pixel's code, from the property `name` of the polygon, line or point that it lies under.

    It is 0 where two classes overlap. A class that this leaves without a pixel is drawn again, on top of the
    others, and by its outlines if its polygons hold no pixel's centre.
    """
    grid = _MapGrid.from_source(source, "--known-labels with GeoJSON")
    with rasterio.Env(**GDAL_SETTINGS):
        shapes = _Shapes.from_geojson(file, f"The file {file}", grid.georeference.crs)
        name = _choose_class_property(shapes, file, name)
        classes = [properties.get(name) for properties in shapes.properties]
        codes = encode_classes(classes)
        shapes_by_code = {code: shapes.select(codes == code) for code in np.unique(codes).tolist() if code}
        stencils = {code: grid.make_class_stencils(own) for code, own in shapes_by_code.items()}
        row_codes, on_grid, drawn = _draw_layers(grid, [stencils])

        on_top = {code: stencils[code] for code in on_grid - drawn}
        for code in stencils.keys() - on_grid:
            outlines = [rings[0] for rings in shapes_by_code[code].polygons]
            on_top[code] = [grid.make_path_stencil(outlines, shapes.crs)]
        if on_top:
            row_codes, on_grid, drawn = _draw_layers(grid, [stencils, on_top])
    if not on_grid:
        raise InputError(
            f"No pixel of {source.layout.name} lies under a labelled shape of {file}. "
            "Check their place and their CRS."
        )
    if hidden := on_grid - drawn:
        hidden_classes = {str(classes[i]) for i in np.flatnonzero(np.isin(codes, list(hidden)))}
        raise InputError(
            f"In {file}, every pixel of {join_names(sorted(hidden_classes))} has another class too. "
            "Draw each class on some pixel of its own, or remove it."
        )
    return row_codes


def _draw_layers(
    grid: "_MapGrid", layers: list[dict[int, list[_Stencil]]]
) -> tuple[RowCodes, set[int], set[int]]:
    """Draw each layer's stencils, by code, over those of the layer before. Within a layer, overlaps get 0.

    Also return the codes whose stencils cover some pixel, and those that keep one.
    """
    on_grid: set[int] = set()
    drawn: set[int] = set()

    def draw_codes(box: Box) -> Array:
        pixel_codes = np.zeros(box.shape, np.uint16)
        for layer in layers:
            is_taken = np.zeros(box.shape, bool)
            for code, stencils in layer.items():
                inside = reduce(or_, (stencil(box) for stencil in stencils))
                if inside.any():
                    on_grid.add(code)
                    pixel_codes[inside] = np.where(is_taken[inside], 0, code)
                    is_taken |= inside
        drawn.update(np.unique(pixel_codes[pixel_codes > 0]).tolist())
        return pixel_codes

    return grid.draw(draw_codes, np.uint16), on_grid, drawn


@dataclass(frozen=True, eq=False)
class _Shapes:
    subject: str  # their file, for messages
    polygons: list[_Polygon]
    paths: list[_Path]
    properties: list[dict[str, Any]]  # of each polygon, and then of each path
    crs: Any

    @classmethod
    def from_geojson(cls, file: Location, subject: str, grid_crs: Any) -> Self:
        if not next(file.entries(), None):
            raise InputError(f"{subject} does not exist. Check the path.")
        polygons, polygon_properties, paths, path_properties = [], [], [], []
        try:
            with open_binary(file) as stream:
                document = json.load(stream)
            for is_polygon, parts, properties in _walk_geojson(document, {}):
                rings = [np.array([vertex[:2] for vertex in part], float) for part in parts]
                if not rings or not rings[0].size:
                    continue
                if is_polygon and len(rings[0]) >= 3:
                    polygons.append([np.vstack([ring, ring[:1]]) for ring in rings if len(ring) >= 3])
                    polygon_properties.append(dict(properties))
                else:  # Repeating the last vertex gives a point an edge.
                    paths.append(np.vstack([rings[0], rings[0][-1:]]).reshape(len(rings[0]) + 1, 2))
                    path_properties.append(dict(properties))
            crs_name = (document.get("crs") or {}).get("properties", {}).get("name")
            crs = rasterio.CRS.from_user_input(crs_name or "EPSG:4326")
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise make_damaged_error(subject, "GeoJSON", error) from None
        if not polygons and not paths:
            raise InputError(f"{subject} holds no polygon, line or point.")
        max_abs_xy = np.abs(np.vstack([rings[0] for rings in polygons] + paths)).max(axis=0)
        if grid_crs and crs.is_geographic and (max_abs_xy > (360, 90.001)).any():
            raise InputError(
                f"{subject} names no projected CRS, but its coordinates are not longitude and latitude, in "
                "that order. Save it again in EPSG:4326, or with its CRS."
            )
        return cls(subject, polygons, paths, polygon_properties + path_properties, crs)

    def select(self, flags: Array) -> Self:
        """Return the shapes that are flagged, in the order of `properties`."""
        return replace(
            self,
            polygons=list(compress(self.polygons, flags)),
            paths=list(compress(self.paths, flags[len(self.polygons) :])),
            properties=list(compress(self.properties, flags)),
        )


@dataclass(frozen=True)
class _MapGrid:
    """The two axes of an input's grid that lie on the ground."""

    shape: Shape
    georeference: Georeference

    @classmethod
    def from_source(cls, source: Source, option: str) -> Self:
        """Find the axes, or raise an InputError that names the `option` that needs them."""
        layout = source.layout
        if len(layout.grid) < 2:
            raise InputError(
                f"{option} is for rasters and cubes, but the rows of {layout.name} lie on no grid. "
                "Leave it out."
            )
        while hasattr(source, "rows"):  # Unwrap the reader from any weights or mask.
            source = source.rows
        coordinates = getattr(source, "coordinates", None)
        arrays, mapping = (coordinates.arrays, coordinates.grid_mapping) if coordinates else ({}, None)
        georeference = Georeference.from_coordinates(layout.grid, layout.dims or (), arrays, mapping)
        if georeference.crs_error:
            raise InputError(f"{georeference.crs_error} {option} needs it; correct it.")
        return cls((layout.grid[georeference.down], layout.grid[georeference.across]), georeference)

    def make_polygon_stencils(self, polygons: _Shapes) -> list[_Stencil]:
        """Return stencils whose union is the inside of the polygons."""
        crs = self.georeference.crs
        affines = _wrap_longitudes(self.georeference.transform, self.shape, crs)
        return [_make_polygon_stencil(polygons, self.shape, affine, crs) for affine in affines]

    def make_class_stencils(self, shapes: _Shapes) -> list[_Stencil]:
        """Return stencils whose union is the inside of the polygons, and the pixels under the paths."""
        stencils = self.make_polygon_stencils(shapes)
        if shapes.paths:
            stencils.append(self.make_path_stencil(shapes.paths, shapes.crs))
        return stencils

    def make_path_stencil(self, paths: list[_Path], crs: Any) -> _Stencil:
        """Return the stencil of the pixels that the paths, which are in this CRS, run through."""
        pixels = _trace_paths(paths, crs, self) if paths else np.empty((0, 2), np.int64)

        def mark_pixels(box: Box) -> Array:
            in_box = ((pixels >= box.start) & (pixels < box.stop)).all(axis=1)
            inside = np.zeros(box.shape, bool)
            inside[tuple((pixels[in_box] - box.start).T)] = True
            return inside

        return mark_pixels

    def draw(self, draw_box: Callable[[Box], Array], dtype: type) -> RowCodes:
        axes = (self.georeference.down, self.georeference.across)
        return RowCodes.from_function(Blocks(self.shape, TILE), draw_box, dtype, axes)


def _choose_class_property(shapes: _Shapes, file: Location, name: str | None) -> str:
    known = list(dict.fromkeys(key for properties in shapes.properties for key in properties))
    if name is None and len(known) != 1:
        raise InputError(
            f"Name the property that holds each shape's class with --label-column. {file} has: "
            f"{join_names(known) or 'none'}."
        )
    if name is not None and name not in known:
        raise unknown_name("--label-column property", name, known)
    return name or known[0]


def _open_mask_stencils(grid: _MapGrid, mask: Location) -> Iterator[_Stencil]:
    """Yield a mask's stencils. It may be thousands of files, so each is open only until the next is drawn."""
    if has_suffix(mask, GEOJSON_SUFFIXES):
        shapes = _Shapes.from_geojson(mask, f"The mask {mask}", grid.georeference.crs)
        if not shapes.polygons:
            raise InputError(
                f"{shapes.subject} holds no polygon. Points and lines have no inside; buffer them."
            )
        yield from grid.make_polygon_stencils(shapes)
        return
    if not has_suffix(mask, RASTER_SUFFIXES):
        raise InputError(
            f"The mask {mask} must be a .tif, .jp2, .vrt or .geojson file. Convert a shapefile or a "
            "GeoPackage with `ogr2ogr mask.geojson`."
        )
    try:
        files = recognise(mask).files
    except InputError as error:
        raise InputError(str(error).replace("The input", "The mask")) from None
    for file in files:
        yield from _open_raster_stencils(file, grid.shape, grid.georeference.transform, grid.georeference.crs)


def _open_raster_stencils(mask: Location, shape: Shape, affine: Any, crs: Any) -> Iterator[_Stencil]:
    """Yield one file's stencils. On another grid, a pixel takes the mask's value under its centre."""
    with open_raster(mask, f"The mask {mask}") as raster:
        n_bands = sum(role.name != "alpha" for role in raster.colorinterp)
        if n_bands > 1:
            raise InputError(f"The mask {mask} has {n_bands} bands. Give it one, in which 0 is outside.")
        lacks_georeference = affine is None or affine.is_identity or raster.transform.is_identity
        if lacks_georeference and raster.shape != shape:
            raise InputError(
                f"The mask {mask} has the shape {raster.shape} and the input {shape}, and one of them has no "
                "georeference to align them by. Give the mask the input's shape."
            )
        packing = Packing.from_attrs({"nodata": raster.nodata}, np.dtype(raster.dtypes[0]), str(mask))
        mask_crs = raster.crs or crs
        if lacks_georeference or (raster.shape, raster.transform, mask_crs) == (shape, affine, crs):
            yield partial(_read_inside, raster, packing)
            return
        grid_crs = crs or raster.crs
        mask_affines = _wrap_longitudes(raster.transform, raster.shape, mask_crs)
        for mask_affine, grid_affine in product(mask_affines, _wrap_longitudes(affine, shape, grid_crs)):
            with vrt.WarpedVRT(
                raster,
                src_crs=mask_crs or _PLACEHOLDER_CRS,
                src_transform=mask_affine,
                crs=grid_crs or _PLACEHOLDER_CRS,
                transform=grid_affine,
                height=shape[0],
                width=shape[1],
            ) as warped:
                yield partial(_read_inside, warped, packing)


def _read_inside(raster: Any, packing: Packing, box: Box) -> Array:
    window = to_window(box)
    values = packing.unpack(raster.read(1, window=window))
    return (values != 0) & ~np.isnan(values) & (raster.read_masks(1, window=window) > 0)


def _wrap_longitudes(affine: Any, shape: Shape, crs: Any) -> list[Any]:
    """Return a grid's transform, and shifted ones that bring back any part beyond the 180th meridian."""
    if not (crs and crs.is_geographic and affine):
        return [affine]
    longitudes = [affine.c, (affine @ shape[::-1])[0]]
    shifts = [0]
    if max(longitudes) > 180:
        shifts.append(-360)
    if min(longitudes) < -180:
        shifts.append(360)
    return [rasterio.Affine.translation(shift, 0) @ affine for shift in shifts]


def _make_polygon_stencil(given: _Shapes, shape: Shape, affine: Any, crs: Any) -> _Stencil:
    """Return the stencil of the pixels whose centres lie inside any of the polygons."""
    if affine is None or affine.is_identity:
        raise InputError(
            f"{given.subject} cannot be placed, since the input has no coordinates. Give --mask a raster of "
            "the input's shape, or --known-labels the rows' numbers."
        )
    polygons = list(given.polygons)
    if crs and given.crs.is_geographic:  # As with grids, bring back what lies beyond the 180th meridian.
        for rings, side in product(given.polygons, (-1, 1)):
            if (side * rings[0][:, 0] > 180).any():
                polygons.append([ring - (360 * side, 0) for ring in rings])
    if crs and given.crs != crs:
        transformer = import_optional("pyproj", "raster").Transformer.from_crs(crs, given.crs, always_xy=True)
        lattice = np.meshgrid(np.linspace(0, shape[1], 33), np.linspace(0, shape[0], 33))
        x = transformer.transform(*affine @ lattice)[0]
        leaves_earth = not np.isfinite(x).all()
        if leaves_earth or (given.crs.is_geographic and (np.ptp(x) > 180 or np.abs(x).max() > 180)):
            return partial(_test_pixel_centres, polygons, affine, transformer.transform)
        polygons = list(_reproject(polygons, given.crs, crs, transform.array_bounds(*shape, affine)))
    polygons = [[np.column_stack(~affine @ tuple(ring.T)) for ring in rings] for rings in polygons]  # pixels
    # Each polygon's bounding box is [[top, left], [bottom, right]].
    bounds = np.reshape([[rings[0].min(0), rings[0].max(0)] for rings in polygons], (-1, 2, 2))[..., ::-1]

    def rasterise(box: Box) -> Array:
        near = np.flatnonzero(((bounds[:, 0] <= box.stop) & (bounds[:, 1] >= box.start)).all(axis=1))
        shapes = [{"type": "Polygon", "coordinates": [ring.tolist() for ring in polygons[i]]} for i in near]
        if not shapes:
            return np.zeros(box.shape, bool)
        box_affine = rasterio.Affine.translation(*box.start[::-1])
        return features.geometry_mask(shapes, box.shape, box_affine, invert=True)

    return rasterise


def _test_pixel_centres(polygons: list[_Polygon], affine: Any, to_polygon_crs: Any, box: Box) -> Array:
    """Return which centres are inside, by whether an odd number of edges lie east of each.

    This serves a grid that holds the 180th meridian, a pole or the Earth's limb. Reprojecting would tear the
    polygons there, so the centres are taken to the polygons' CRS instead.
    """
    down, across = np.mgrid[box.slices].reshape(2, -1) + 0.5
    x, y = to_polygon_crs(*affine @ (across, down))
    order = np.argsort(y)  # A centre off the Earth is infinite, and so lies beside no edge.
    x, y = x[order], y[order]
    inside = np.zeros(box.size, bool)
    for rings in polygons:
        edges = np.vstack([np.c_[ring[:-1], ring[1:]] for ring in rings])
        spans = y.searchsorted(np.sort(edges[:, 1::2]))  # the range of centres that lie beside each edge
        has_centres = spans[:, 0] < spans[:, 1]
        first = spans.min()
        is_odd = np.zeros(spans.max() - first, bool)
        for (x0, y0, x1, y1), (a, b) in zip(edges[has_centres], spans[has_centres], strict=True):
            is_odd[a - first : b - first] ^= x[a:b] < x0 + (y[a:b] - y0) * ((x1 - x0) / (y1 - y0))
        inside[order[first : first + len(is_odd)]] |= is_odd
    return inside.reshape(box.shape)


def _trace_paths(paths: list[_Path], crs: Any, grid: _MapGrid) -> Array:
    """Return the row and column of each pixel that a path runs through, and does not just graze.

    It must run there for half a pixel or, if it is short, for half as far as in any other pixel.
    """
    starts, ends, path_of = _place_edges(paths, crs, grid)
    lengths = np.linalg.norm(ends - starts, axis=1)
    # Even a short edge is cut, since the outline of a small polygon may have a part in each of four pixels.
    n_parts = np.ceil(lengths / _TRACING_STEP).clip(4, _MAX_PARTS).astype(np.int64)
    edge_of = np.repeat(np.arange(len(starts)), n_parts)
    ranks = np.arange(len(edge_of)) - np.searchsorted(edge_of, edge_of)
    fractions = (ranks + 0.5) / n_parts[edge_of]
    middles = starts[edge_of] + fractions[:, None] * (ends - starts)[edge_of]

    on_grid = ((middles >= 0) & (middles < grid.shape)).all(axis=1)
    edge_of = edge_of[on_grid]
    visits = np.c_[path_of[edge_of], middles[on_grid].astype(np.int64)]
    visits, visit_of = np.unique(visits, axis=0, return_inverse=True)
    distances = np.bincount(visit_of, (lengths / n_parts)[edge_of], len(visits))
    longest = np.zeros(len(paths))
    np.maximum.at(longest, visits[:, 0], distances)
    return visits[distances >= np.minimum(longest[visits[:, 0]], 1) / 2, 1:]


def _place_edges(paths: list[_Path], crs: Any, grid: _MapGrid) -> tuple[Array, Array, Array]:
    """Return the starts and ends, as rows and columns, and the paths of the edges that are near the grid."""
    grid_crs = grid.georeference.crs
    is_reprojected = bool(grid_crs and crs != grid_crs)
    if is_reprojected:
        paths = [_densify(path, _choose_bending_step(crs)) for path in paths]
    path_of = np.repeat(np.arange(len(paths)), [len(path) for path in paths])
    x, y = np.vstack(paths).T
    if is_reprojected:
        transformer = import_optional("pyproj", "raster").Transformer.from_crs(crs, grid_crs, always_xy=True)
        x, y = transformer.transform(x, y)
    is_finite = np.isfinite(x) & np.isfinite(y)
    x, y = np.where(is_finite, [x, y], 0)
    is_edge = (path_of[:-1] == path_of[1:]) & is_finite[:-1] & is_finite[1:]
    shifts = [0]
    if grid_crs and grid_crs.is_geographic:
        shifts += [-360, 360]
        is_edge &= np.abs(np.diff(x)) <= 180  # A longer edge only jumps the 180th meridian.

    vertices = np.array([(~grid.georeference.transform @ (x + shift, y))[::-1] for shift in shifts])
    vertices = vertices.transpose(0, 2, 1)  # (n_shifts, n_vertices, 2)
    starts, ends = vertices[:, :-1], vertices[:, 1:]
    is_near = ((np.maximum(starts, ends) >= 0) & (np.minimum(starts, ends) < grid.shape)).all(axis=2)
    kept = np.nonzero(is_edge & is_near)
    return starts[kept], ends[kept], path_of[kept[1]]


def _walk_geojson(node: Any, properties: Any) -> Iterator[tuple[bool, Any, Any]]:
    """Yield each shape at or below a node: whether it is a polygon, its lists of vertices, its properties."""
    match kind := node and node["type"]:
        case "Point":
            yield False, [[node["coordinates"]]], properties
        case "LineString":
            yield False, [node["coordinates"]], properties
        case "Polygon":
            yield True, node["coordinates"], properties
        case "MultiPoint" | "MultiLineString" | "MultiPolygon":
            for part in node["coordinates"]:
                yield from _walk_geojson(
                    {"type": kind.removeprefix("Multi"), "coordinates": part}, properties
                )
        case "Feature":
            yield from _walk_geojson(node["geometry"], node.get("properties") or {})
        case "FeatureCollection" | "GeometryCollection":
            for member in node.get("features") or node.get("geometries", ()):
                yield from _walk_geojson(member, properties)


def _reproject(polygons: list[_Polygon], crs: Any, grid_crs: Any, grid_bounds: Any) -> Iterator[_Polygon]:
    """Yield the polygons that are near the grid, in its CRS.

    Edges are straight in their own CRS, so they are cut into short ones that can bend. Vertices far from the
    grid are clipped to a box around it, since its projection may not reach them.
    """
    step = _choose_bending_step(crs)
    west, south, east, north = warp.transform_bounds(grid_crs, crs, *grid_bounds)
    low = np.array([west, min(south, north)]) - 2 * step
    high = np.array([east, max(south, north)]) + 2 * step
    for rings in polygons:
        if (rings[0].min(axis=0) < high).all() and (rings[0].max(axis=0) > low).all():
            clipped = (_densify(ring, step).clip(low, high) for ring in rings)
            projected = (np.column_stack(warp.transform(crs, grid_crs, *ring.T)) for ring in clipped)
            yield [ring[np.isfinite(ring).all(axis=1)] for ring in projected]


def _choose_bending_step(crs: Any) -> float:
    """Return the length, in this CRS, of an edge that is short enough to stay straight in any other."""
    return 0.01 if crs.is_geographic else 1000


def _densify(ring: Array, step: float) -> Array:
    """Return the ring with each edge cut into parts of about `step`."""
    n_parts = np.ceil(np.abs(np.diff(ring, axis=0)).max(axis=1) / step).clip(1, _MAX_PARTS)
    vertices = np.r_[0, np.cumsum(n_parts)]
    return np.column_stack([np.interp(np.arange(vertices[-1] + 1), vertices, axis) for axis in ring.T])
