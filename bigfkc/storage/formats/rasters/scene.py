"""The reader of rasters: one file, or the band files and tiles of a scene, as an array of (band, y, x)."""

import hashlib
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from bigfkc.errors import InputError
from bigfkc.storage.formats.arrays.memory import memory_array
from bigfkc.storage.formats.arrays.stored import ChunkListing, Slices, StoredArray
from bigfkc.storage.formats.arrays.tree import Tree
from bigfkc.storage.formats.columns import positions
from bigfkc.storage.formats.grids.labelled import Siblings, array_source
from bigfkc.storage.formats.rasters.arrangement import Arrangement
from bigfkc.storage.formats.rasters.gdal import LIBRARY_BYTES
from bigfkc.storage.formats.rasters.raster_file import RasterFile
from bigfkc.storage.formats.rasters.sentinel import calibrated
from bigfkc.storage.formats.recognise import Found
from bigfkc.storage.places.fingerprint import objects_digest
from bigfkc.storage.places.location import Location
from bigfkc.storage.source import Selection, Source
from bigfkc.values import Array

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
