"""Masks and training polygons, drawn once on the grid of an input."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import reduce
from operator import or_
from typing import Any, Self

import numpy as np

from bigfkc.errors import InputError, listing, unknown_name
from bigfkc.storage.blocks import Blocks, Box, Shape
from bigfkc.storage.dataset import with_mask
from bigfkc.storage.formats.rasters.gdal import LIBRARY_BYTES, SETTINGS, rasterio
from bigfkc.storage.formats.rasters.georeference import Georeference
from bigfkc.storage.formats.rasters.stencils import Polygons, Stencil, polygon_stencil, raster_stencils, turns
from bigfkc.storage.formats.recognise import GEOJSON_SUFFIXES, RASTER_SUFFIXES, recognise
from bigfkc.storage.places.location import Location
from bigfkc.storage.row_codes import RowCodes
from bigfkc.storage.source import Source
from bigfkc.values import Array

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
