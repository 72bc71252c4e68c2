"""One raster file as bands of numbers, with NaN where its nodata value, mask or alpha band says so."""

import itertools
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self
from xml.etree import ElementTree

import numpy as np

from bigfkc.errors import InputError
from bigfkc.storage.blocks import Blocks, Box, Shape
from bigfkc.storage.formats.cf_conventions import Packing
from bigfkc.storage.formats.gdal import locate_gdal_path, open_raster
from bigfkc.storage.formats.recognise import has_suffix
from bigfkc.storage.places.base import digest_objects
from bigfkc.storage.places.location import Location
from bigfkc.values import Array

Window = tuple[tuple[int, int], ...]  # the start and stop of the rows, and then of the columns

_COLOURS = ("red", "green", "blue")
_MAX_VRT_DEPTH = 8


@dataclass(frozen=True, eq=False)
class Band:
    page: int  # of a TIFF, from 0
    index: int  # GDAL's, from 1 on each page
    number: str  # its place in the file, counting through the pages
    description: str | None
    stored_type: str  # as GDAL names it
    packing: Packing
    has_mask: bool  # whether it has a mask that is neither a nodata value nor an alpha band
    tagged_alpha: bool
    alpha_index: int | None = None  # of the band that masks this one
    palette: Array | None = None  # one colour's value for each stored code
    source_names: tuple[str, ...] = ()  # of the files that a VRT takes it from

    @property
    def dtype(self) -> np.dtype[Any]:
        if self.palette is not None:
            return self.palette.dtype
        needs_nan = self.has_mask or self.alpha_index
        return np.promote_types(self.packing.dtype, np.float32) if needs_nan else self.packing.dtype


@dataclass(frozen=True, eq=False)
class RasterFile:
    location: Location
    shape: Shape
    transform: Any
    crs: Any
    bands: tuple[Band, ...]
    chunks: Shape  # the bands, rows and columns that are decoded at once
    chunk_bytes: int
    vrt_sources: tuple[Location, ...]
    needs_sidecars: bool  # whether reading it involves other files
    mask_files: tuple[Location, ...]
    control: tuple[Any, ...]  # the ground control points or the RPCs that place it, if it has no transform
    notes: tuple[str, ...]
    warnings: tuple[str, ...]

    @classmethod
    def open(cls, location: Location, nodata: float | None = None) -> Self:
        """Read a file's metadata. `nodata` is the user's value, which counts beside the file's own."""
        with open_raster(location) as raster:
            bands = list(_read_bands(raster, 0, 0, nodata))
            n_pages = len(raster.subdatasets) if raster.driver == "GTiff" else 0
            shape, transform, crs = raster.shape, raster.transform, raster.crs
            vrt_sources = tuple(dict.fromkeys(_find_vrt_sources(raster)))
            chunks, chunk_bytes = _measure_chunk(raster)
            needs_sidecars = len(raster.files) > 1 or raster.driver == "VRT"
            mask_files = [locate_gdal_path(path) for path in raster.files if path.endswith(".msk")]
            points = tuple((point.row, point.col, point.x, point.y) for point in raster.gcps[0])
            control = (points or tuple(raster.tags(ns="RPC").values())) if transform.is_identity else ()
        # A VRT's own block size says nothing of what is decoded at once.
        if vrt_sources and has_suffix(vrt_sources[0], (".tif", ".tiff", ".jp2")):
            with open_raster(vrt_sources[0]) as raster:
                chunks, chunk_bytes = _measure_chunk(raster)
        n_left_out = 0
        for page in range(1, n_pages):
            with open_raster(location, page=page) as raster:
                if raster.shape == shape:
                    bands += _read_bands(raster, page, len(bands), nodata)
                else:
                    n_left_out += 1
        notes = []
        if n_pages - n_left_out > 1:
            notes.append(f"The {n_pages - n_left_out} pages of {location} are read as bands.")
        if any(band.palette is not None for band in bands):
            notes.append(f"{location} has a palette, so its pixels are read as their colours.")
        warning = f"Left out: {n_left_out} of the pages of {location}, which differ in size from the first."
        return cls(
            location=location,
            shape=shape,
            transform=transform,
            crs=crs,
            bands=tuple(bands),
            chunks=chunks,
            chunk_bytes=chunk_bytes,
            vrt_sources=vrt_sources,
            needs_sidecars=needs_sidecars,
            mask_files=tuple(filter(None, mask_files)),
            control=control,
            notes=tuple(notes),
            warnings=(warning,) if n_left_out else (),
        )

    def read(self, window: Window, dtype: np.dtype[Any]) -> Array:
        """Return the window's pixels, (n_bands, n_rows, n_columns)."""
        values = np.empty((len(self.bands), *(stop - start for start, stop in window)), dtype)
        planes = iter(values)
        subject = f"A tile in the window {window} of {self.location}"
        for (page, _), run in itertools.groupby(self.bands, lambda band: (band.page, band.stored_type)):
            bands = list(run)
            alpha_index = bands[0].alpha_index
            with open_raster(self.location, subject, page=page, sidecars=self.needs_sidecars) as raster:
                stored = raster.read([band.index for band in bands], window=window)
                transparent = raster.read(alpha_index, window=window) == 0 if alpha_index else None
                for band, codes, plane in zip(bands, stored, planes, strict=False):
                    plane[...] = band.packing.unpack(codes) if band.palette is None else band.palette[codes]
                    if band.has_mask:
                        plane[raster.read_masks(band.index, window=window) == 0] = np.nan
                    if transparent is not None:
                        plane[transparent] = np.nan
        return values

    def select_bands(self, positions: Sequence[int]) -> Self:
        return replace(self, bands=tuple(self.bands[position] for position in positions))

    def dump_metadata(self) -> str:
        """Return, as JSON, all that a sidecar may say of the pixels, but not statistics or overviews."""
        bands = [(b.description, b.packing.nodata, b.has_mask, b.tagged_alpha) for b in self.bands]
        tables = [
            np.asarray(table, float).tobytes().hex()
            for band in self.bands
            for table in (band.packing.scale, band.packing.offset, band.palette)
        ]
        masks = [digest_objects(file.entries()) for file in self.mask_files]
        georeference = self.transform[:6], self.crs and sorted(self.crs.to_dict().items())
        return json.dumps([georeference, bands, masks, tables])

    def is_alpha_a_measurement(self) -> bool:
        """Return whether the band that is tagged as alpha holds data, judging by a few random windows.

        GDAL tags the last of any four bands of bytes as alpha, though it is often near infrared. Most of a
        true alpha band's nonzero pixels have its highest value.
        """
        band = next(band for band in self.bands if band.tagged_alpha)
        windows = Blocks(self.shape, (256, 256))
        order = np.random.default_rng(0).permutation(len(windows))[:1024]
        with open_raster(self.location, page=band.page) as raster:
            parts = (raster.read(band.index, window=to_window(windows[index])) for index in order)
            nonzero = list(itertools.islice((part[part > 0] for part in parts if (part > 0).any()), 8))
        if not nonzero:
            return False
        values = np.concatenate(nonzero)
        return bool(2 * np.sum(values == values.max()) < len(values))

    def use_alpha_as_mask(self) -> Self:
        """Return the file without its alpha bands, each of which masks the other bands of its page."""
        alphas = {band.page: band.index for band in self.bands if band.tagged_alpha}
        others = (band for band in self.bands if not band.tagged_alpha)
        return replace(self, bands=tuple(replace(band, alpha_index=alphas.get(band.page)) for band in others))


def to_window(box: Box) -> Window:
    return tuple(zip(box.start, box.stop, strict=True))


def _read_bands(raster: Any, page: int, n_before: int, user_nodata: float | None) -> Iterator[Band]:
    """Yield the bands of one page. A band with a palette becomes three, one for each colour."""
    roles, mask_flags, descriptions = raster.colorinterp, raster.mask_flag_enums, raster.descriptions
    packings = zip(raster.dtypes, raster.nodatavals, raster.scales, raster.offsets, strict=True)
    for i, (stored_type, nodata, scale, offset) in enumerate(packings):
        attrs = {"nodata": nodata, "missing_value": user_nodata, "scale_factor": scale, "add_offset": offset}
        flags = {flag.name for flag in mask_flags[i]}
        band = Band(
            page=page,
            index=i + 1,
            number=str(n_before + i + 1),
            description=descriptions[i],
            stored_type=stored_type,
            packing=Packing.from_attrs(attrs, _to_numpy_dtype(stored_type), raster.name),
            has_mask=flags != {"nodata"} and flags.isdisjoint({"all_valid", "alpha"}),
            tagged_alpha=roles[i].name == "alpha" and raster.count > 1,
            source_names=_list_source_names(raster, i + 1),
        )
        if roles[i].name != "palette" or stored_type not in ("uint8", "uint16"):
            yield band
            continue
        palette = np.full((np.iinfo(stored_type).max + 1, 3), np.nan, np.float32)
        for code, (*colour, opacity) in raster.colormap(i + 1).items():
            palette[code] = colour if opacity and code not in (nodata, user_nodata) else np.nan
        for name, values in zip(_COLOURS, palette.T, strict=True):
            yield replace(band, number=f"{band.number}_{name}", description=name, palette=values.copy())


def _list_source_names(raster: Any, index: int) -> tuple[str, ...]:
    sources = raster.tags(index, ns="vrt_sources").values() if raster.driver == "VRT" else ()
    return tuple(ElementTree.fromstring(source).findtext("SourceFilename", "") for source in sources)


def _to_numpy_dtype(stored_type: str) -> np.dtype[Any]:
    return np.dtype(stored_type.replace("complex_int16", "complex64"))


def _measure_chunk(raster: Any) -> tuple[Shape, int]:
    """Return the bands, rows and columns that GDAL decodes at once, and the bytes that they take."""
    is_jpeg2000 = raster.driver == "JP2OpenJPEG"
    decodes_all_bands = raster.profile.get("interleave") == "pixel" or is_jpeg2000
    chunks = (raster.count if decodes_all_bands else 1, *raster.block_shapes[0])
    # JPEG 2000 is decoded as int32, whatever its own type.
    cell_bytes = 8 if is_jpeg2000 else _to_numpy_dtype(raster.dtypes[0]).itemsize
    return chunks, int(np.prod(chunks)) * cell_bytes


def _find_vrt_sources(raster: Any, depth: int = 0) -> Iterator[Location]:
    """Yield the files that a VRT is made of, also through other VRTs. Raise InputError for a lost one."""
    if raster.driver != "VRT" or depth >= _MAX_VRT_DEPTH:
        return
    for path in raster.files[1:]:
        source = locate_gdal_path(path)
        if not source or path.endswith((".ovr", ".aux.xml")):
            continue
        if next(source.entries(), None) is None:
            raise InputError(f"{raster.name} is made of {source}, which is lost. Put it back where it was.")
        if path.lower().endswith(".vrt"):
            with open_raster(source) as inner:
                yield from _find_vrt_sources(inner, depth + 1)
        yield source
