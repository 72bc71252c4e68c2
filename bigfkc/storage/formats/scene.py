"""One raster file, or all the files of a scene, as one array of (band, y, x).

Files that cover the same ground are bands, and the others are the tiles of a mosaic. A file's `edges` are an
array of shape (2, 2), [[top, left], [bottom, right]], measured in the scene's finest pixels.
"""

import hashlib
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from bigfkc.errors import InputError, join_names
from bigfkc.storage.blocks import Shape
from bigfkc.storage.formats.arrays import (
    ChunkListing,
    Slices,
    StoredArray,
    Tree,
    require_exists,
    wrap_array,
)
from bigfkc.storage.formats.gdal import LIBRARY_BYTES, rasterio
from bigfkc.storage.formats.labelled import ArrayGroup, make_array_source
from bigfkc.storage.formats.raster_file import RasterFile
from bigfkc.storage.formats.recognise import StoredInput
from bigfkc.storage.formats.sentinel2 import calibrate_sentinel2
from bigfkc.storage.places.base import digest_objects
from bigfkc.storage.places.location import Location
from bigfkc.storage.source import Selection, Source, find_positions
from bigfkc.values import Array

_ARRAY_NAME = "bands"
_PIXEL_TOLERANCE = 1e-3  # Transforms are rounded, so edges may be out by this share of a pixel.
_MAX_MOSAIC_RATIO = 1000  # a mosaic's pixels for each pixel that its files hold
_MAX_OVERLAP = 0.9  # Files that overlap by more, but not exactly, could be bands or tiles.
_WARNING_OVERLAP = 0.5


@dataclass(frozen=True, eq=False)
class _PlacedFile:
    """A file, and where its pixels and bands lie in the scene."""

    file: RasterFile
    edges: Array
    bands: tuple[int, ...]  # the scene's band for each of the file's

    def restrict(self, slices: Slices) -> Self | None:
        """Return the file with only the bands in these slices, or None if it has no part in them."""
        band_span, *area = slices
        starts, stops = np.ceil(self.edges - 0.5)
        if any(span.stop <= a or b <= span.start for span, a, b in zip(area, starts, stops, strict=True)):
            return None
        return self.renumber_bands({band: band for band in range(band_span.start, band_span.stop)})

    def renumber_bands(self, new_numbers: dict[int, int]) -> Self | None:
        """Return the file with only the bands that get a new number, or None if it has no such band."""
        kept = [position for position, band in enumerate(self.bands) if band in new_numbers]
        bands = tuple(new_numbers[self.bands[position]] for position in kept)
        return replace(self, file=self.file.select_bands(kept), bands=bands) if kept else None

    def read(self, area: Slices, dtype: np.dtype[Any]) -> tuple[Array, Slices]:
        """Return the file's pixel under each centre of the area that it covers, and that part of the area."""
        file_pixels, covered = [], []  # each by axis
        for span, (first, last), length in zip(area, self.edges.T, self.file.shape, strict=True):
            start = max(span.start, int(np.ceil(first - 0.5)))
            stop = min(span.stop, int(np.ceil(last - 0.5)))
            centres = (np.arange(start, stop) + 0.5 - first) * (length / (last - first))
            file_pixels.append(centres.astype(np.int64).clip(0, length - 1))
            covered.append(slice(start - span.start, stop - span.start))
        window = tuple((int(pixels[0]), int(pixels[-1]) + 1) for pixels in file_pixels)
        values = self.file.read(window, dtype)
        for axis, pixels in enumerate(file_pixels, 1):
            if (np.diff(pixels) != 1).any():
                values = values.take(pixels - pixels[0], axis)
        return values, tuple(covered)


@dataclass(frozen=True, eq=False, kw_only=True)
class _SceneArray(StoredArray):
    pieces: tuple[_PlacedFile, ...]  # Where they overlap, the last that has a value wins.
    library_bytes: int = LIBRARY_BYTES
    applies_nodata: bool = True

    @property
    def files(self) -> list[Location]:
        return list(dict.fromkeys(f for p in self.pieces for f in (p.file.location, *p.file.vrt_sources)))

    def read(self, slices: Slices) -> Array:
        pieces = self._restrict_pieces(slices)
        values = np.empty([span.stop - span.start for span in slices], self.dtype)
        holds_nan = self.dtype.kind == "f"
        if holds_nan:
            values.fill(np.nan)
        for piece in pieces:
            planes, covered = piece.read(slices[1:], self.dtype)
            for band, plane in zip(piece.bands, planes, strict=True):
                target = values[band - slices[0].start][covered]
                np.copyto(target, plane, where=~np.isnan(plane) if holds_nan and len(pieces) > 1 else True)
        return values

    def part(self, slices: Slices) -> StoredArray:
        return replace(self, pieces=self._restrict_pieces(slices))

    def scratch_bytes(self, wanted: int, decoded: int, chunk: int) -> int:
        return 3 * wanted + 3 * max((piece.file.chunk_bytes for piece in self.pieces), default=0)

    def list_chunks(self) -> ChunkListing:
        files = self.files
        if len(files) == 1:
            return ChunkListing(digest_objects(files[0].entries()))
        entries = (replace(entry, key=str(i)) for i, file in enumerate(files) for entry in file.entries())
        return ChunkListing(digest_objects(entries))

    def check_visible(self) -> None:
        for file in self.files:
            require_exists(file)

    def select_bands(self, bands: Sequence[int]) -> Self:
        """Return these bands alone, so that files that hold none of them are never opened again."""
        new_numbers = {band: position for position, band in enumerate(bands)}
        pieces = tuple(filter(None, (piece.renumber_bands(new_numbers) for piece in self.pieces)))
        return replace(self, pieces=pieces, shape=(len(bands), *self.shape[1:]))

    def _restrict_pieces(self, slices: Slices) -> tuple[_PlacedFile, ...]:
        return tuple(filter(None, (piece.restrict(slices) for piece in self.pieces)))


def open_scene(stored: StoredInput, selection: Selection) -> Source:
    """Return a scene's pixels as rows, with its bands as their features."""
    if selection.array not in (None, _ARRAY_NAME):
        raise InputError(
            f"{stored.location} is a raster, so --array does not apply. Choose bands with --columns."
        )
    requested = {*(selection.columns or ()), *filter(None, [selection.weights])}
    scene, coordinates, notes, warnings = _assemble_scene(stored, requested, selection)
    metadata = "".join(piece.file.dump_metadata() for piece in scene.pieces)
    names = [str(name) for name in coordinates["band"].read_whole()]
    numbers = [str(position + 1) for position in range(len(names))]
    if requested <= set(numbers) and not requested <= set(names):
        names = numbers
    if selection.columns and selection.weights is None and selection.feature_dim in (None, "band", "0"):
        bands = find_positions(selection.columns, names)
        scene = scene.select_bands(bands)
        names = [names[band] for band in bands]
        selection = replace(selection, columns=None)
    group = ArrayGroup(scene.name, coordinates | {"band": wrap_array(names, dims=("band",))})
    source = make_array_source(scene, selection, group, weights=coordinates.get(selection.weights or ""))
    fingerprint = source.layout.fingerprint
    if not selection.conventions.literal:
        metadata_digest = hashlib.sha256(metadata.encode()).hexdigest()[:32]
        fingerprint = fingerprint | {"objects": [*fingerprint["objects"], metadata_digest]}
    if selection.feature_dim is not None:
        notes += source.layout.notes
    return source.with_layout(
        fingerprint=fingerprint,
        notes=tuple(notes),
        warnings=(*warnings, *source.layout.warnings),
        locations=tuple(dict.fromkeys([stored.location, *scene.files])),
    )


def open_scene_tree(stored: StoredInput) -> Tree:
    """Return a scene's array and its coordinates as a tree."""
    scene, coordinates, _, _ = _assemble_scene(stored, set(), Selection())
    return Tree(scene.name, {_ARRAY_NAME: scene, **coordinates}, location=stored.location)


def _assemble_scene(
    stored: StoredInput, requested: set[str], selection: Selection
) -> tuple[_SceneArray, dict[str, StoredArray], list[str], list[str]]:
    """Return the array, its coordinates, and the notes and warnings about how it was put together."""
    files = [RasterFile.open(file, selection.nodata) for file in stored.files]
    if not selection.conventions.literal:
        files = [calibrate_sentinel2(file, selection.conventions) for file in files]
    files, notes = _resolve_alpha_bands(files, requested)
    mosaic = _Mosaic.from_files(files)
    pieces = tuple(mosaic.place_files(files))
    dtypes: list[Any] = list({band.dtype for file in files for band in file.bands})
    if mosaic.has_gaps():
        dtypes.append(np.float32)  # Gaps are read as NaN.
    finest = min(pieces, key=lambda piece: np.prod((piece.edges[1] - piece.edges[0]) / piece.file.shape))
    scene = _SceneArray(
        name=str(stored.location),
        shape=(len(mosaic.band_names), *mosaic.shape),
        dtype=np.result_type(*dtypes),
        chunks=finest.file.chunks,
        dims=("band", "y", "x"),
        attrs={"grid_mapping": "spatial_ref"},
        location=stored.location,
        pieces=pieces,
    )
    notes += list(dict.fromkeys(note for file in files for note in file.notes))[:3]
    if len(files) > 1:
        notes.append(
            f"The {len(files):,} files are {len(mosaic.tiles):,} tile(s) with the band(s) "
            f"{', '.join(mosaic.band_names[:40])}, on a grid of {scene.shape[1]:,} x {scene.shape[2]:,}."
        )
    if any(not np.allclose(piece.edges[1] - piece.edges[0], piece.file.shape) for piece in pieces):
        notes.append("Coarser pixels are repeated on the grid of the finest.")
    warnings = list(dict.fromkeys(warning for file in files for warning in file.warnings))[:3]
    warnings += _check_overlap(files, mosaic)
    return scene, mosaic.make_coordinates(files[0].crs), notes, warnings


def _resolve_alpha_bands(files: list[RasterFile], requested: set[str]) -> tuple[list[RasterFile], list[str]]:
    """Decide whether each band that is tagged as alpha is a mask or a feature. Return files and notes."""
    # Files with equally many bands are treated alike, since one tile may be all snow or all water.
    by_band_count: dict[int, list[RasterFile]] = {}
    for file in files:
        if any(band.tagged_alpha for band in file.bands):
            by_band_count.setdefault(len(file.bands), []).append(file)
    masked = set()
    notes = []
    for alike in by_band_count.values():
        alpha = next(band for band in alike[0].bands if band.tagged_alpha)
        if alpha.number in requested or alpha.description in requested:
            continue
        tagged = f"Band {alpha.number} of {alike[0].location} is tagged as alpha"
        sample = alike[:: math.ceil(len(alike) / 8)]
        if any(file.is_alpha_a_measurement() for file in sample):
            notes.append(f"{tagged}, but varies as a measurement does, so it is a feature.")
        else:
            notes.append(
                f"{tagged}, and masks the pixels where it is 0. Name it in --columns to make it a feature."
            )
            masked.update(alike)
    return [file.use_alpha_as_mask() if file in masked else file for file in files], notes


@dataclass(frozen=True, eq=False)
class _Mosaic:
    """Where the files of a scene lie, and which of them form each tile."""

    transform: Any  # of the finest pixels, over all the ground
    shape: Shape
    edges: Array  # (n_files, 2, 2)
    tiles: list[list[int]]  # the files of each tile
    band_names: list[str]

    @classmethod
    def from_files(cls, files: Sequence[RasterFile]) -> Self:
        # Pixel areas are compared to seven digits, so that rounding does not decide which file is the finest.
        finest = min(files, key=lambda file: float(f"{abs(file.transform.determinant):.6e}"))
        edges = np.array([_compute_edges(file, files[0], finest) for file in files])
        top, left = np.floor(edges[:, 0].min(axis=0) + 0.5).astype(int).tolist()
        edges -= (top, left)
        shape = tuple(np.floor(edges[:, 1].max(axis=0) + 0.5).astype(int).tolist())
        if math.prod(shape) > _MAX_MOSAIC_RATIO * np.prod(edges[:, 1] - edges[:, 0], axis=1).sum():
            farthest = files[np.abs(edges - edges[0]).max(axis=(1, 2)).argmax()]
            raise InputError(
                f"{farthest.location} lies so far from {files[0].location} that their mosaic would be nearly "
                "empty. Cluster one place, and label the other with `bigfkc predict`."
            )
        tiles = _group_into_tiles(files, edges)
        transform = finest.transform
        if top or left:
            transform = transform @ rasterio.Affine.translation(left, top)
        band_names = _name_scene_bands([[files[i] for i in tile] for tile in tiles])
        return cls(transform, shape, edges, tiles, band_names)

    def place_files(self, files: Sequence[RasterFile]) -> Iterator[_PlacedFile]:
        for tile in self.tiles:
            start = 0
            for i in tile:
                stop = start + len(files[i].bands)
                yield _PlacedFile(files[i], self.edges[i], tuple(range(start, stop)))
                start = stop

    def has_gaps(self) -> bool:
        """Return whether some pixel lies in no tile, or in only some of a tile's files."""
        common = [[self.edges[tile, 0].max(axis=0), self.edges[tile, 1].min(axis=0)] for tile in self.tiles]
        corners = np.ceil(np.array(common) - 0.5)
        # Cut the scene along every tile's edges, and mark the rectangles that each tile covers.
        cuts = [np.unique([0, *corners[:, :, axis].ravel(), self.shape[axis]]) for axis in range(2)]
        covered = np.zeros([len(cut) - 1 for cut in cuts], bool)
        for tile in corners:
            rows, columns = (slice(*cut.searchsorted(ends)) for cut, ends in zip(cuts, tile.T, strict=True))
            covered[rows, columns] = True
        return not covered.all()

    def find_greatest_overlap(self) -> tuple[float, int, int]:
        """Return the greatest overlap of two tiles, as a share of the larger, and a file of each."""
        first_files = [tile[0] for tile in self.tiles]
        starts, stops = self.edges[first_files].transpose(1, 0, 2)
        areas = np.prod(stops - starts, axis=1)
        overlaps = [(0.0, 0, 0)]
        for i in range(1, len(areas)):
            sides = np.minimum(stops[:i], stops[i]) - np.maximum(starts[:i], starts[i])
            shares = sides.clip(0).prod(axis=1) / np.maximum(areas[:i], areas[i])
            overlaps.append((shares.max(), first_files[shares.argmax()], first_files[i]))
        return max(overlaps)

    def make_coordinates(self, crs: Any) -> dict[str, StoredArray]:
        transform = self.transform
        height, width = self.shape
        attrs = {"GeoTransform": " ".join(map(repr, transform.to_gdal()))}
        if crs:
            attrs |= dict.fromkeys(["crs_wkt", "spatial_ref"], crs.to_wkt())
        arrays = {"spatial_ref": wrap_array(0, attrs=attrs)}
        if transform.b == transform.d == 0:  # The pixel centres of a rotated grid have no 1-D coordinates.
            arrays["x"] = wrap_array(transform.c + transform.a * (np.arange(width) + 0.5), dims=("x",))
            arrays["y"] = wrap_array(transform.f + transform.e * (np.arange(height) + 0.5), dims=("y",))
        arrays["band"] = wrap_array(self.band_names, dims=("band",))
        return arrays


def _check_overlap(files: Sequence[RasterFile], mosaic: _Mosaic) -> list[str]:
    """Refuse tiles that overlap so much that they may be bands, and return warnings for a lesser overlap."""
    share, lower, upper = mosaic.find_greatest_overlap()
    overlap = (
        f"{files[upper].location} covers {share:.0%} of {files[lower].location}, but their extents differ"
    )
    if share > _MAX_OVERLAP:
        raise InputError(
            f"{overlap}, so they may be bands or tiles. Join them with `gdalbuildvrt -separate` for bands, "
            "or `gdalbuildvrt` for a mosaic."
        )
    if share > _WARNING_OVERLAP:
        return [f"{overlap}, so they are read as tiles. For bands, use `gdalbuildvrt -separate`."]
    return []


def _compute_edges(file: RasterFile, first: RasterFile, finest: RasterFile) -> Array:
    """Return a file's edges in the pixels of `finest`, after checking that it can join `first`."""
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
    relative = ~finest.transform @ file.transform
    is_rotated = max(abs(relative.b), abs(relative.d)) * max(file.shape) > _PIXEL_TOLERANCE
    if is_rotated or min(relative.a, relative.e) <= 0:
        raise InputError(
            f"{file.location} is turned or flipped against {finest.location}. Align it with `gdalwarp`."
        )
    edges = np.array([relative.f, relative.c]) + np.outer([0, 1], [relative.e, relative.a]) * file.shape
    return np.where(np.abs(edges - edges.round()) < _PIXEL_TOLERANCE, edges.round(), edges)


def _group_into_tiles(files: Sequence[RasterFile], edges: Array) -> list[list[int]]:
    """Group the files that cover the same ground."""
    pixel_sizes = (edges[:, 1] - edges[:, 0]) / [file.shape for file in files]
    tiles = []
    remaining = np.arange(len(files))
    while len(remaining):
        size, sizes = pixel_sizes[remaining[0]], pixel_sizes[remaining]
        # Bands that were cropped at different resolutions end up to a coarse pixel apart.
        tolerance = np.where(np.isclose(size, sizes), size / 2, np.maximum(size, sizes) + _PIXEL_TOLERANCE)
        in_tile = (np.abs(edges[remaining] - edges[remaining[0]]) <= tolerance[:, None]).all(axis=(1, 2))
        tiles.append(remaining[in_tile].tolist())
        remaining = remaining[~in_tile]
    return tiles


def _name_scene_bands(tiles: list[list[RasterFile]]) -> list[str]:
    """Return the names of the first tile's bands, after checking that every tile has the same bands."""
    first = tiles[0]
    names = _name_tile_bands(first)
    for tile in tiles[1:]:
        tile_names = _name_tile_bands(tile)
        has_other_files = len(tile) > 1 and len(first) > 1 and _find_stems(tile) != _find_stems(first)
        is_reordered = set(tile_names) == set(names)
        if len(tile_names) != len(names) or (tile_names != names and (has_other_files or is_reordered)):
            raise InputError(
                f"The tile of {tile[0].location} has the bands {join_names(tile_names)}, but that of "
                f"{first[0].location} has {join_names(names)}. Match the same bands in every tile."
            )
    return names


def _name_tile_bands(tile: list[RasterFile]) -> list[str]:
    """Return the bands' descriptions, or else what tells their files' names apart, or else their numbers."""
    descriptions = [band.description or "" for file in tile for band in file.bands]
    if all(descriptions) and len(set(descriptions)) == len(descriptions):
        return descriptions
    if len(tile) == 1:
        return [band.number for band in tile[0].bands]
    return [
        f"{stem}_{band.number}" if len(file.bands) > 1 else stem
        for stem, file in zip(_find_stems(tile), tile, strict=True)
        for band in file.bands
    ]


def _find_stems(tile: list[RasterFile]) -> list[str]:
    """Return each file's name or path without the words that all share, so that other scenes match it."""
    paths = [file.location.url for file in tile]
    names = [path.rpartition("/")[2] for path in paths]
    for texts in (names, paths):
        words_by_file = [re.findall(r"[^\W_]+", text.rpartition(".")[0]) for text in texts]
        shared = {w for w in words_by_file[0] if len({words.count(w) for words in words_by_file}) == 1}
        stems = ["_".join(word for word in words if word not in shared) for words in words_by_file]
        if all(stems) and len(set(stems)) == len(stems):
            return stems
    return names
