"""The reader of rasters: one file, or the band files and tiles of a scene, as an array of (band, y, x).

MERGED storage.formats.rasters.arrangement: Where the files of a scene lie: those that cover the same ground are bands, and the others are tiles.
"""

import hashlib
import itertools
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from bigfkc.errors import InputError, listing
from bigfkc.storage.blocks import Shape
from bigfkc.storage.formats.arrays import ChunkListing, Slices, StoredArray, Tree, memory_array
from bigfkc.storage.formats.gdal import LIBRARY_BYTES, rasterio
from bigfkc.storage.formats.labelled import Siblings, array_source
from bigfkc.storage.formats.raster_file import RasterFile, calibrated
from bigfkc.storage.formats.recognise import Found
from bigfkc.storage.places.base import objects_digest
from bigfkc.storage.places.location import Location
from bigfkc.storage.source import Selection, Source, positions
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


BANDS = "bands"


@dataclass(frozen=True, eq=False)
class Piece:
    """A file in its place."""

    file: RasterFile
    edges: Array  # (2, 2): its first and last edge, down and across, in the scene's pixels
    bands: tuple[int, ...]  # the scene's band for each of the file's

    def within(self, slices: Slices) -> Self | None:
        """With only the bands of these slices; None if it has no part in them."""
        first, last = np.ceil(self.edges - 0.5)
        if any(s.stop <= a or b <= s.start for s, a, b in zip(slices[1:], first, last, strict=True)):
            return None
        return self.renumbered({band: band for band in range(slices[0].start, slices[0].stop)})

    def renumbered(self, numbers: dict[int, int]) -> Self | None:
        kept = [position for position, band in enumerate(self.bands) if band in numbers]
        bands = tuple(numbers[self.bands[position]] for position in kept)
        return replace(self, file=self.file.taking(kept), bands=bands) if kept else None

    def read(self, area: Slices, dtype: np.dtype[Any]) -> tuple[Array, Slices]:
        """The file's pixel under each centre of the area that it covers, and where in the area those are."""
        picks, place = [], []
        for span, (first, last), length in zip(area, self.edges.T, self.file.shape, strict=True):
            start, stop = max(span.start, int(np.ceil(first - 0.5))), min(span.stop, int(np.ceil(last - 0.5)))
            under = (np.arange(start, stop) + 0.5 - first) * (length / (last - first))
            picks.append(under.astype(np.int64).clip(0, length - 1))
            place.append(slice(start - span.start, stop - span.start))
        values = self.file.read(tuple((int(pick[0]), int(pick[-1]) + 1) for pick in picks), dtype)
        for axis, pick in enumerate(picks, 1):
            if (np.diff(pick) != 1).any():
                values = values.take(pick - pick[0], axis)
        return values, tuple(place)


@dataclass(frozen=True, eq=False, kw_only=True)
class SceneArray(StoredArray):
    pieces: tuple[Piece, ...]  # where they overlap, the last that has a value counts
    library_bytes: int = LIBRARY_BYTES
    takes_nodata: bool = True

    @property
    def files(self) -> list[Location]:
        return list(dict.fromkeys(f for p in self.pieces for f in (p.file.location, *p.file.sources)))

    def read(self, slices: Slices) -> Array:
        pieces, shape = self._within(slices), tuple(span.stop - span.start for span in slices)
        values = np.empty(shape, self.dtype)
        if holey := self.dtype.kind == "f":
            values.fill(np.nan)
        for piece in pieces:
            planes, place = piece.read(slices[1:], self.dtype)
            for band, plane in zip(piece.bands, planes, strict=True):
                target = values[band - slices[0].start][place]
                np.copyto(target, plane, where=~np.isnan(plane) if holey and len(pieces) > 1 else True)
        return values

    def part(self, slices: Slices) -> StoredArray:
        return replace(self, pieces=self._within(slices))

    def scratch_bytes(self, wanted: int, decoded: int, chunk: int) -> int:
        return 3 * wanted + 3 * max((piece.file.block_bytes for piece in self.pieces), default=0)

    def survey(self) -> ChunkListing:
        if len(files := self.files) == 1:
            return ChunkListing(objects_digest(files[0].entries()))
        entries = (replace(entry, key=str(i)) for i, file in enumerate(files) for entry in file.entries())
        return ChunkListing(objects_digest(entries))

    def check_visible(self) -> None:
        for file in self.files:
            if next(file.entries(), None) is None:
                raise FileNotFoundError(f"{file} does not exist")

    def _within(self, slices: Slices) -> tuple[Piece, ...]:
        return tuple(filter(None, (piece.within(slices) for piece in self.pieces)))


def scene_source(found: Found, selection: Selection) -> Source:
    if selection.array not in (None, BANDS):
        raise InputError(
            f"{found.location} is a raster, so --array does not apply. Choose bands with --columns."
        )
    named = [*(selection.columns or ()), *filter(None, [selection.weights])]
    scene, beside, notes, warnings = _scene(found, named, selection)
    meaning = hashlib.sha256("".join(piece.file.meaning() for piece in scene.pieces).encode()).hexdigest()[
        :32
    ]
    names = [str(name) for name in beside["band"].whole()]
    numbers = [str(position + 1) for position in range(len(names))]
    if named and set(named) <= set(numbers) and not set(named) <= set(names):
        names = numbers
    if selection.columns and selection.weights is None and selection.feature_dim in (None, "band", "0"):
        # Files that hold none of these bands are then never opened again.
        picks = positions(selection.columns, names)
        order = {band: position for position, band in enumerate(picks)}
        pieces = tuple(filter(None, (piece.renumbered(order) for piece in scene.pieces)))
        scene = replace(scene, pieces=pieces, shape=(len(picks), *scene.shape[1:]))
        names, selection = [names[pick] for pick in picks], replace(selection, columns=None)
    siblings = Siblings(scene.name, beside | {"band": memory_array(names, dims=("band",))})
    weights = beside.get(selection.weights or "")
    source = array_source(scene, selection, siblings, weights=weights)
    fingerprint = source.layout.fingerprint
    if not selection.conventions.literal:
        fingerprint = fingerprint | {"objects": [*fingerprint["objects"], meaning]}
    return source.described(
        fingerprint=fingerprint,
        notes=(*notes, *source.layout.notes * (selection.feature_dim is not None)),
        warnings=(*warnings, *source.layout.warnings),
        locations=tuple(dict.fromkeys([found.location, *scene.files])),
    )


def scene_tree(found: Found) -> Tree:
    scene, beside, _, _ = _scene(found, (), Selection())
    return Tree(scene.name, {BANDS: scene, **beside}, location=found.location)


def _scene(
    found: Found, named: Sequence[str], selection: Selection
) -> tuple[SceneArray, dict[str, StoredArray], list[str], list[str]]:
    """The pixels, their coordinates, and the notes and warnings about how they were put together."""
    files = [RasterFile.at(file, selection.nodata) for file in found.files]
    files, notes = _with_alpha_settled(
        files if selection.conventions.literal else list(map(calibrated, files)), named
    )
    arrangement = Arrangement.of(files)
    pieces = tuple(_pieces(files, arrangement))
    dtypes = {band.dtype for file in files for band in file.bands}
    finest = min(pieces, key=lambda piece: np.prod((piece.edges[1] - piece.edges[0]) / piece.file.shape))
    scene = SceneArray(
        name=str(found.location),
        shape=(len(arrangement.names), *arrangement.shape),
        dtype=np.result_type(*dtypes, *[np.float32] * arrangement.has_gaps()),
        chunks=finest.file.block,
        dims=("band", "y", "x"),
        attrs={"grid_mapping": "spatial_ref"},
        location=found.location,
        pieces=pieces,
    )
    notes += list(dict.fromkeys(note for file in files for note in file.notes))[:3]
    warnings = list(dict.fromkeys(warning for file in files for warning in file.warnings))[:3]
    if len(files) > 1:
        notes.append(
            f"The {len(files):,} files are {len(arrangement.tiles):,} tile(s) with the band(s) "
            f"{', '.join(arrangement.names[:40])}, on a grid of {scene.shape[1]:,} x {scene.shape[2]:,}."
        )
    if any(not np.allclose(piece.edges[1] - piece.edges[0], piece.file.shape) for piece in pieces):
        notes.append("Coarser pixels are repeated on the grid of the finest.")
    share, under, over = arrangement.greatest_overlap()
    overlap = (
        f"{files[over].location} covers {share:.0%} of {files[under].location}, but their extents differ"
    )
    if share > 0.9:
        raise InputError(
            f"{overlap}, so they may be bands or tiles. Join them with `gdalbuildvrt -separate` for bands, "
            "or `gdalbuildvrt` for a mosaic."
        )
    if share > 0.5:
        warnings.append(f"{overlap}, so they are read as tiles. For bands, use `gdalbuildvrt -separate`.")
    beside = _coordinates(arrangement, files[0].crs) | {
        "band": memory_array(arrangement.names, dims=("band",))
    }
    return scene, beside, notes, warnings


def _with_alpha_settled(files: list[RasterFile], named: Sequence[str]) -> tuple[list[RasterFile], list[str]]:
    """Files with as many bands are treated alike, since one tile may be all snow or all water."""
    tagged: dict[int, list[RasterFile]] = {}
    for file in files:
        if any(band.tagged_alpha for band in file.bands):
            tagged.setdefault(len(file.bands), []).append(file)
    masking, notes = set(), []
    for kind in tagged.values():
        alpha = next(band for band in kind[0].bands if band.tagged_alpha)
        said = f"Band {alpha.number} of {kind[0].location} is tagged as alpha"
        if {alpha.number, alpha.description} & set(named):
            continue
        if any(file.alpha_is_data() for file in kind[:: -(-len(kind) // 8)]):
            notes.append(f"{said}, but varies as a measurement does, so it is a feature.")
        else:
            notes.append(
                f"{said}, and masks the pixels where it is 0. Name it in --columns to make it a feature."
            )
            masking.update(kind)
    return [file.masked_by_alpha() if file in masking else file for file in files], notes


def _pieces(files: Sequence[RasterFile], arrangement: Arrangement) -> Iterator[Piece]:
    for tile in arrangement.tiles:
        numbers = itertools.count()
        for i in tile:
            yield Piece(files[i], arrangement.edges[i], tuple(itertools.islice(numbers, len(files[i].bands))))


def _coordinates(arrangement: Arrangement, crs: Any) -> dict[str, StoredArray]:
    transform, (height, width) = arrangement.transform, arrangement.shape
    reference = {"GeoTransform": " ".join(map(repr, transform.to_gdal()))}
    if crs:
        reference |= dict.fromkeys(["crs_wkt", "spatial_ref"], crs.to_wkt())
    arrays = {"spatial_ref": memory_array(0, attrs=reference)}
    if transform.b == transform.d == 0:  # the pixel centres of a rotated grid have no 1-D coordinates
        arrays["x"] = memory_array(transform.c + transform.a * (np.arange(width) + 0.5), dims=("x",))
        arrays["y"] = memory_array(transform.f + transform.e * (np.arange(height) + 0.5), dims=("y",))
    return arrays
