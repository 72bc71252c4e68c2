"""Where the files of a scene lie: those that cover the same ground are bands, and the others are tiles."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from bigfkc.errors import InputError, listing
from bigfkc.storage.blocks import Shape
from bigfkc.storage.formats.rasters.gdal import rasterio
from bigfkc.storage.formats.rasters.raster_file import RasterFile
from bigfkc.values import Array

SLACK = 1e-3  # of a pixel: transforms are rounded
EMPTIEST = 1000  # the most pixels of a mosaic for each that its tiles hold


@dataclass(frozen=True, eq=False)
class Arrangement:
    transform: Any  # of the finest pixels, over all the ground
    shape: Shape
    edges: Array  # (n_files, 2, 2): each file's first and last edge, down and across, in those pixels
    tiles: list[list[int]]  # the files of each tile
    names: list[str]  # of the bands

    @classmethod
    def of(cls, files: Sequence[RasterFile]) -> Self:
        finest = min(files, key=lambda file: float(f"{abs(file.transform.determinant):.6e}"))
        edges = np.array([_edges(file, files[0], finest) for file in files])
        top, left = np.floor(edges[:, 0].min(axis=0) + 0.5).astype(int).tolist()
        edges -= (top, left)
        shape = tuple(np.floor(edges[:, 1].max(axis=0) + 0.5).astype(int).tolist())
        if math.prod(shape) > EMPTIEST * np.prod(edges[:, 1] - edges[:, 0], axis=1).sum():
            farthest = files[np.abs(edges - edges[0]).max(axis=(1, 2)).argmax()]
            raise InputError(
                f"{farthest.location} lies so far from {files[0].location} that their mosaic would be nearly "
                "empty. Cluster one place, and label the other with `bigfkc predict`."
            )
        tiles = _tiles(files, edges)
        transform = (
            finest.transform @ rasterio.Affine.translation(left, top) if top or left else finest.transform
        )
        return cls(
            transform, shape, edges, tiles, _common_names([[files[i] for i in tile] for tile in tiles])
        )

    @property
    def tile_edges(self) -> Array:
        return self.edges[[tile[0] for tile in self.tiles]]

    def has_gaps(self) -> bool:
        """Whether some pixel lies in no tile, or in only some of a tile's files."""
        whole = [[self.edges[tile, 0].max(axis=0), self.edges[tile, 1].min(axis=0)] for tile in self.tiles]
        corners = np.ceil(np.array(whole) - 0.5)
        cuts = [np.unique([0, *corners[:, :, axis].ravel(), self.shape[axis]]) for axis in range(2)]
        covered = np.zeros([len(cut) - 1 for cut in cuts], bool)
        for tile in corners:
            covered[tuple(slice(*cut.searchsorted(ends)) for cut, ends in zip(cuts, tile.T, strict=True))] = (
                True
            )
        return not covered.all()

    def greatest_overlap(self) -> tuple[float, int, int]:
        """The share of the larger that two tiles have in common, and a file of each."""
        first, last = self.tile_edges.transpose(1, 0, 2)
        areas, found = np.prod(last - first, axis=1), [(0.0, 0, 0)]
        for i in range(1, len(areas)):
            shared = (np.minimum(last[:i], last[i]) - np.maximum(first[:i], first[i])).clip(0).prod(axis=1)
            shares = shared / np.maximum(areas[:i], areas[i])
            found.append((shares.max(), self.tiles[shares.argmax()][0], self.tiles[i][0]))
        return max(found)


def _edges(file: RasterFile, first: RasterFile, finest: RasterFile) -> Array:
    if file.control != first.control:
        raise InputError(
            f"{file.location} and {first.location} are placed by different control points, so they are "
            "neither bands nor tiles. Put them on one grid with `gdalwarp`."
        )
    if file.crs != first.crs:
        raise InputError(
            f"{file.location} has the CRS {file.crs or 'none'}, but {first.location} has "
            f"{first.crs or 'none'}. Leave it out, or bring both into one with `gdalwarp -of VRT -t_srs`."
        )
    if file.transform.is_identity and not file.crs and file.shape != first.shape:
        raise InputError(
            f"{file.location} and {first.location} differ in size and have no georeference, so they are "
            "neither bands nor tiles. Match files of one size."
        )
    if file.transform == finest.transform:
        return np.array([(0, 0), file.shape], float)
    seen = ~finest.transform @ file.transform
    if max(abs(seen.b), abs(seen.d)) * max(file.shape) > SLACK or min(seen.a, seen.e) <= 0:
        raise InputError(
            f"{file.location} is turned or flipped against {finest.location}. Align it with `gdalwarp`."
        )
    edges = np.array([seen.f, seen.c]) + np.outer([0, 1], [seen.e, seen.a]) * file.shape
    return np.where(np.abs(edges - edges.round()) < SLACK, edges.round(), edges)


def _tiles(files: Sequence[RasterFile], edges: Array) -> list[list[int]]:
    """Bands that were cropped at different resolutions end up to a coarse pixel apart."""
    pixels = (edges[:, 1] - edges[:, 0]) / [file.shape for file in files]
    tiles, left = [], np.arange(len(files))
    while len(left):
        ours, theirs = pixels[left[0]], pixels[left]
        slack = np.where(np.isclose(ours, theirs), ours / 2, np.maximum(ours, theirs) + SLACK)
        same = (np.abs(edges[left] - edges[left[0]]) <= slack[:, None]).all(axis=(1, 2))
        tiles.append(left[same].tolist())
        left = left[~same]
    return tiles


def _common_names(tiles: list[list[RasterFile]]) -> list[str]:
    names = _band_names(tiles[0])
    for tile in tiles[1:]:
        theirs = _band_names(tile)
        by_file = len(tile) > 1 and len(tiles[0]) > 1 and _stems(tile) != _stems(tiles[0])
        if len(theirs) != len(names) or (theirs != names and (by_file or set(theirs) == set(names))):
            raise InputError(
                f"The tile of {tile[0].location} has the bands {listing(theirs)}, but that of "
                f"{tiles[0][0].location} has {listing(names)}. Match the same bands in every tile."
            )
    return names


def _band_names(tile: list[RasterFile]) -> list[str]:
    """The bands' descriptions, or else what tells their files' names apart, or else their numbers."""
    described = [band.description or "" for file in tile for band in file.bands]
    if all(described) and len(set(described)) == len(described):
        return described
    if len(tile) == 1:
        return [band.number for band in tile[0].bands]
    named = zip(_stems(tile), tile, strict=True)
    return [f"{stem}_{b.number}" if len(file.bands) > 1 else stem for stem, file in named for b in file.bands]


def _stems(tile: list[RasterFile]) -> list[str]:
    """Each file's path without the words that all share, so that another scene's bands get the same names."""
    paths = [re.findall(r"[^\W_]+", file.location.url.rpartition(".")[0]) for file in tile]
    names = [re.findall(r"[^\W_]+", file.location.url.rpartition("/")[2].rpartition(".")[0]) for file in tile]
    for words in (names, paths):
        shared = {word for word in words[0] if len({each.count(word) for each in words}) == 1}
        stems = ["_".join(word for word in each if word not in shared) for each in words]
        if all(stems) and len(set(stems)) == len(stems):
            return stems
    return [file.location.url.rpartition("/")[2] for file in tile]
