"""A grid of which only the rows inside a mask count.

The mask is drawn on the grid once, and kept as compressed bits. So no pass warps it again, no worker needs
its file, and a pixel is inside or not whatever the block that it is read in.
"""

import hashlib
import math
import zlib
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from bigfkc.errors import InputError
from bigfkc.storage.blocks import Blocks, Box, Shape
from bigfkc.storage.formats.arrays.zarr_chunks import chunks_under
from bigfkc.storage.formats.rasters.gdal import LIBRARY_BYTES, rasterio
from bigfkc.storage.formats.rasters.georeference import Georeference
from bigfkc.storage.formats.rasters.stencils import polygon_stencil, raster_stencil
from bigfkc.storage.formats.recognise import RASTER_SUFFIXES, recognise
from bigfkc.storage.places.location import Location
from bigfkc.storage.source import Layout, Rows, Source
from bigfkc.values import Array

if TYPE_CHECKING:
    import zarr

TILE = (1024, 1024)
GEOJSON_SUFFIXES = (".geojson", ".json")


@dataclass(frozen=True, eq=False)
class MaskedSource(Source):
    layout: Layout
    rows: Source
    axes: tuple[int, int]  # of the grid, down and across the mask; it is repeated along the others
    tiles: dict[Shape, bytes]  # by index; a tile with nothing inside is absent

    def read(self, box: Box) -> Rows:
        if not (inside := self._inside(box)).any():
            nothing = np.zeros((box.size, self.layout.n_features), self.layout.dtype)
            return Rows(nothing, np.zeros(box.size) if self.layout.weighted else None, inside=inside)
        return replace(self.rows.read(box), inside=None if inside.all() else inside)

    def fingerprint(self) -> dict[str, Any]:
        return self.rows.fingerprint() | {"mask": self.layout.fingerprint["mask"]}

    def read_bytes(self, blocks: Blocks) -> int:
        return self.rows.read_bytes(blocks) + self._own_bytes(blocks)

    def part(self, box: Box) -> Source:
        under = (index for index, _ in chunks_under(self._area(box), TILE))
        tiles = {index: self.tiles[index] for index in under if index in self.tiles}
        return replace(self, rows=self.rows.part(box), tiles=tiles)

    def check_visible(self) -> None:
        self.rows.check_visible()

    def staging_reason(self, blocks: Blocks) -> str | None:
        return self.rows.staging_reason(blocks)

    def staging_bytes(self, blocks: Blocks) -> int:
        return self.rows.staging_bytes(blocks)

    def staged_read_bytes(self, blocks: Blocks) -> int:
        return self.rows.staged_read_bytes(blocks) + self._own_bytes(blocks)

    def staged(self, where: Location, blocks: Blocks) -> Source:
        return replace(self, rows=self.rows.staged(where, blocks))

    def describe_grid(self, result: "zarr.Group") -> dict[str, Any]:
        return self.rows.describe_grid(result)

    def _own_bytes(self, blocks: Blocks) -> int:
        return 3 * blocks.rows + 2 * math.prod(TILE)

    def _area(self, box: Box) -> tuple[slice, ...]:
        return tuple(box.slices[axis] for axis in self.axes)

    def _inside(self, box: Box) -> Array:
        area = self._area(box)
        plane = np.zeros([span.stop - span.start for span in area], bool)
        for index, spans in chunks_under(area, TILE):
            if index in self.tiles:
                bits = np.frombuffer(zlib.decompress(self.tiles[index]), np.uint8).reshape(TILE[0], -1)
                rows, columns = (_from(span, i * n) for span, i, n in zip(spans, index, TILE, strict=True))
                place = tuple(_from(span, of.start) for span, of in zip(spans, area, strict=True))
                plane[place] = np.unpackbits(bits[rows], axis=1)[:, columns]
        others = tuple(axis for axis in range(len(box.shape)) if axis not in self.axes)
        plane = plane.T if self.axes[0] > self.axes[1] else plane
        return np.broadcast_to(np.expand_dims(plane, others), box.shape).ravel()


def with_mask(rows: Source, mask: Location) -> Source:
    layout = rows.layout
    if len(layout.grid) < 2:
        raise InputError(
            f"--mask is for rasters and cubes, but the rows of {layout.name} lie on no grid. Leave it out."
        )
    coordinates = getattr(getattr(rows, "rows", rows), "coordinates", None)
    arrays, mapping = (coordinates.arrays, coordinates.grid_mapping) if coordinates else ({}, None)
    place = Georeference.of(layout.grid, layout.dims or (), arrays, mapping)
    if place.doubt:
        raise InputError(f"{place.doubt} --mask needs it; correct it.")
    shape, files = (layout.grid[place.down], layout.grid[place.across]), _files(mask)
    tiles = _drawn(files, shape, place)
    n_inside = sum(int(np.bitwise_count(_bits(tile)).sum()) for tile in tiles.values())
    if not n_inside:
        raise InputError(
            f"No pixel of {layout.name} lies inside the mask {mask}. Check its place and its CRS, and that 0 "
            "marks the outside."
        )
    digest = hashlib.sha256()
    for index in sorted(tiles):
        digest.update(str(index).encode() + _bits(tiles[index]).tobytes())
    n_inside *= layout.n_rows // math.prod(shape)
    described = replace(
        layout,
        rows_masked=layout.n_rows - n_inside,
        notes=(
            *layout.notes,
            f"{n_inside:,} of {layout.n_rows:,} rows lie inside the mask; the others get -1.",
        ),
        fingerprint=layout.fingerprint | {"mask": digest.hexdigest()},
        library_bytes=max(layout.library_bytes, LIBRARY_BYTES) + sum(map(len, tiles.values())),
    )
    return MaskedSource(described, rows, (place.down, place.across), tiles)


def _files(mask: Location) -> tuple[Location, ...]:
    name = mask.url.lower()
    if name.endswith(GEOJSON_SUFFIXES) and next(mask.entries(), None):
        return (mask,)
    if name.endswith(GEOJSON_SUFFIXES):
        raise InputError(f"The mask {mask} does not exist. Check the path.")
    if not name.endswith(RASTER_SUFFIXES):
        raise InputError(
            f"The mask {mask} must be a .tif, .jp2, .vrt or .geojson file. Convert a shapefile or a "
            "GeoPackage with `ogr2ogr mask.geojson`."
        )
    try:
        return recognise(mask).files
    except InputError as fault:
        raise InputError(str(fault).replace("The input", "The mask")) from None


def _drawn(files: tuple[Location, ...], shape: Shape, place: Georeference) -> dict[Shape, bytes]:
    """What is inside any of the files."""
    tiles: dict[Shape, bytes] = {}
    transforms = [place.transform]
    if place.crs and place.crs.is_geographic and place.transform and (place.transform @ shape[::-1])[0] > 181:
        transforms.append(rasterio.Affine.translation(-360, 0) @ place.transform)  # longitudes from 0 to 360
    for file in files:
        stencil = polygon_stencil if file.url.lower().endswith(GEOJSON_SUFFIXES) else raster_stencil
        for transform in transforms:
            with stencil(file, shape, transform, place.crs) as inside:
                for box in Blocks(shape, TILE):
                    if (found := inside(box)).any():
                        index = tuple(start // n for start, n in zip(box.start, TILE, strict=True))
                        bits = np.packbits(np.pad(found, [(0, n) for n in np.subtract(TILE, box.shape)]))
                        bits = bits | _bits(tiles[index]) if index in tiles else bits
                        tiles[index] = zlib.compress(bits.tobytes(), 1)
    return tiles


def _bits(tile: bytes) -> Array:
    return np.frombuffer(zlib.decompress(tile), np.uint8)


def _from(span: slice, origin: int) -> slice:
    return slice(span.start - origin, span.stop - origin)
