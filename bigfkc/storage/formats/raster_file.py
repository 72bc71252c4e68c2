"""One raster file as bands of numbers, with NaN where its nodata, mask or alpha band says so.

MERGED storage.formats.rasters.sentinel: Sentinel-2's band files, whose nodata value and offset are in the product's metadata and not in them.
"""

import itertools
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self
from xml.etree import ElementTree

import numpy as np

from bigfkc.errors import InputError
from bigfkc.storage.blocks import Blocks, Shape
from bigfkc.storage.formats.cf_conventions import Packing
from bigfkc.storage.formats.gdal import location_of, opened
from bigfkc.storage.places.base import objects_digest
from bigfkc.storage.places.location import Location, damaged
from bigfkc.values import Array

Window = tuple[tuple[int, int], ...]  # the start and stop of the rows, then of the columns

COLOURS = ("red", "green", "blue")


@dataclass(frozen=True, eq=False)
class Band:
    page: int  # of a TIFF, from 0
    index: int  # GDAL's, from 1
    number: str  # its place in the file, counting through the pages
    description: str | None
    stored: str  # GDAL's type
    packing: Packing
    masked: bool  # by a mask that is neither a nodata value nor an alpha band
    tagged_alpha: bool
    alpha: int | None = None  # the index of the band that masks this one
    palette: Array | None = None  # one colour's value for each stored code

    @property
    def dtype(self) -> np.dtype[Any]:
        if self.palette is not None:
            return self.palette.dtype
        hides = self.masked or self.alpha
        return np.promote_types(self.packing.dtype, np.float32) if hides else self.packing.dtype


@dataclass(frozen=True, eq=False)
class RasterFile:
    location: Location
    shape: Shape
    transform: Any
    crs: Any
    bands: tuple[Band, ...]
    block: Shape  # the bands, rows and columns that are decoded at once
    block_bytes: int
    sources: tuple[Location, ...]  # of a VRT
    sidecars: bool  # whether other files matter to it
    mask_files: tuple[Location, ...]
    control: tuple[Any, ...]  # the points or the polynomials that place it, if it has no transform
    notes: tuple[str, ...]
    warnings: tuple[str, ...]

    @classmethod
    def at(cls, location: Location, nodata: float | None = None) -> Self:
        with opened(location) as raster:
            bands = list(_bands(raster, 0, 0, nodata))
            n_pages = len(raster.subdatasets) * (raster.driver == "GTiff")
            shape, transform, crs = raster.shape, raster.transform, raster.crs
            sources = tuple(dict.fromkeys(_sources(raster)))
            block, block_bytes = _block(raster)
            sidecars = len(raster.files) > 1 or raster.driver == "VRT"
            masks = tuple(filter(None, (location_of(path) for path in raster.files if path.endswith(".msk"))))
            points = tuple((p.row, p.col, p.x, p.y) for p in raster.gcps[0])
            control = (points or tuple(raster.tags(ns="RPC").values())) if transform.is_identity else ()
        for source in sources[:1]:  # a VRT's own blocks say nothing of what is decoded
            if source.url.lower().endswith((".tif", ".tiff", ".jp2")):
                with opened(source) as raster:
                    block, block_bytes = _block(raster)
        notes, others = [], 0
        for page in range(1, n_pages):
            with opened(location, page=page) as raster:
                bands += _bands(raster, page, len(bands), nodata) if raster.shape == shape else ()
                others += raster.shape != shape
        if n_pages - others > 1:
            notes.append(f"The {n_pages - others} pages of {location} are read as bands.")
        if any(band.palette is not None for band in bands):
            notes.append(f"{location} has a palette, so its pixels are read as their colours.")
        left_out = f"Left out: {others} of the pages of {location}, which differ in size from the first."
        said = tuple(notes), (left_out,) if others else ()
        return cls(
            location,
            shape,
            transform,
            crs,
            tuple(bands),
            block,
            block_bytes,
            sources,
            sidecars,
            masks,
            control,
            *said,
        )

    def meaning(self) -> str:
        """All that another file may say of its pixels. Statistics and overviews are no part of that."""
        bands = [(b.description, b.packing.nodata, b.masked, b.tagged_alpha) for b in self.bands]
        tables = [
            np.asarray(table, float).tobytes()
            for band in self.bands
            for table in (band.packing.scale, band.packing.offset, band.palette)
        ]
        masks = [objects_digest(file.entries()) for file in self.mask_files]
        place = self.transform[:6], self.crs and sorted(self.crs.to_dict().items())
        return json.dumps([place, bands, masks, [table.hex() for table in tables]])

    def alpha_is_data(self) -> bool:
        """GDAL tags the last of any four bands of bytes as alpha, though it is often near infrared.

        Most pixels that a true alpha band shows at all, it shows at its one highest value.
        """
        band = next(band for band in self.bands if band.tagged_alpha)
        windows = Blocks(self.shape, (256, 256))
        order = np.random.default_rng(0).permutation(len(windows))[:1024]
        with opened(self.location, page=band.page) as raster:
            boxes = (windows[index] for index in order)
            parts = (raster.read(band.index, window=tuple(zip(b.start, b.stop, strict=True))) for b in boxes)
            shown = list(itertools.islice((part[part > 0] for part in parts if (part > 0).any()), 8))
        return bool(shown) and 2 * np.sum((values := np.concatenate(shown)) == values.max()) < len(values)

    def masked_by_alpha(self) -> Self:
        alphas = {band.page: band.index for band in self.bands if band.tagged_alpha}
        kept = (replace(band, alpha=alphas.get(band.page)) for band in self.bands if not band.tagged_alpha)
        return replace(self, bands=tuple(kept))

    def read(self, window: Window, dtype: np.dtype[Any]) -> Array:
        """(n_bands, rows, columns)."""
        values = np.empty((len(self.bands), *(stop - start for start, stop in window)), dtype)
        planes, what = iter(values), f"A tile in the window {window} of {self.location}"
        for (page, _), run in itertools.groupby(self.bands, lambda band: (band.page, band.stored)):
            bands = list(run)
            with opened(self.location, what, page=page, sidecars=self.sidecars) as raster:
                stored = raster.read([band.index for band in bands], window=window)
                clear = raster.read(bands[0].alpha, window=window) == 0 if bands[0].alpha else None
                for band, codes, plane in zip(bands, stored, planes, strict=False):
                    plane[...] = band.packing.unpack(codes) if band.palette is None else band.palette[codes]
                    if band.masked:
                        plane[raster.read_masks(band.index, window=window) == 0] = np.nan
                    if clear is not None:
                        plane[clear] = np.nan
        return values

    def taking(self, positions: Sequence[int]) -> Self:
        return replace(self, bands=tuple(self.bands[position] for position in positions))


def _bands(raster: Any, page: int, before: int, given: float | None) -> Iterator[Band]:
    roles, masks, descriptions = raster.colorinterp, raster.mask_flag_enums, raster.descriptions
    marks = zip(raster.nodatavals, raster.scales, raster.offsets, strict=True)
    for i, (stored, (nodata, scale, offset)) in enumerate(zip(raster.dtypes, marks, strict=True)):
        attrs = {"nodata": nodata, "missing_value": given, "scale_factor": scale, "add_offset": offset}
        packing = Packing.declared(attrs, np.dtype(stored.replace("complex_int16", "complex64")), raster.name)
        flags = {flag.name for flag in masks[i]}
        masked = flags != {"nodata"} and flags.isdisjoint({"all_valid", "alpha"})
        alpha = roles[i].name == "alpha" and raster.count > 1
        band = Band(page, i + 1, str(before + i + 1), descriptions[i], stored, packing, masked, alpha)
        if roles[i].name != "palette" or stored not in ("uint8", "uint16"):
            yield band
            continue
        table = np.full((np.iinfo(stored).max + 1, 3), np.nan, np.float32)
        for code, (*colour, opacity) in raster.colormap(i + 1).items():
            table[code] = colour if opacity and code not in (nodata, given) else np.nan
        for name, values in zip(COLOURS, table.T, strict=True):
            yield replace(band, number=f"{band.number}_{name}", description=name, palette=values.copy())


def _block(raster: Any) -> tuple[Shape, int]:
    together = raster.profile.get("interleave") == "pixel" or raster.driver == "JP2OpenJPEG"
    block = (raster.count if together else 1, *raster.block_shapes[0])
    size = np.dtype(raster.dtypes[0].replace("complex_int16", "complex64")).itemsize
    return block, int(np.prod(block)) * (8 if raster.driver == "JP2OpenJPEG" else size)  # decoded as int32


def _sources(raster: Any, depth: int = 0) -> Iterator[Location]:
    for path in raster.files[1:] if raster.driver == "VRT" and depth < 8 else ():
        if (source := location_of(path)) and not path.endswith((".ovr", ".aux.xml")):
            if next(source.entries(), None) is None:
                raise InputError(
                    f"{raster.name} is made of {source}, which is lost. Put it back where it was."
                )
            if path.lower().endswith(".vrt"):
                with opened(source) as inner:
                    yield from _sources(inner, depth + 1)
            yield source


_BANDS = ("01", "02", "03", "04", "05", "06", "07", "08", "8A", "09", "10", "11", "12")  # by band_id
_BAND_FILE = re.compile(rf"T\d\d[A-Z]{{3}}_\d{{8}}T\d{{6}}_B({'|'.join(_BANDS)})(_\d\dm)?\.jp2$")


def calibrated(file: RasterFile) -> RasterFile:
    """A band of a Sentinel-2 product with 0 as nodata, less the 1,000 that products have added since 2022."""
    wraps_bands = any(_BAND_FILE.search(source.url) for source in file.sources)
    if wraps_bands and all(band.packing.scale is None for band in file.bands):
        doubt = (
            f"{file.location} holds Sentinel-2 bands, but does not declare their offset. Scenes processed "
            "since 2022 are 1,000 higher than earlier ones, and 0 means no data. Give the band files "
            "themselves, or add --nodata 0 and set the offset in the VRT."
        )
        return replace(file, warnings=(*file.warnings, doubt))
    name = _BAND_FILE.search(file.location.url)
    if not name or len(file.bands) > 1 or file.bands[0].packing.scale is not None:
        return file
    (band,), product = file.bands, file.location.url.rpartition("/GRANULE/")[0]
    offsets = _offsets(type(file.location)(product)) if product else None
    offset = np.array([(offsets or {}).get(str(_BANDS.index(name[1])), 0)], np.float32)
    packing = replace(band.packing, dtype=offset.dtype, nodata=(*band.packing.nodata, 0))
    file = replace(file, bands=(replace(band, packing=replace(packing, scale=np.ones(1), offset=offset)),))
    if offsets is not None:
        return replace(file, notes=(f"Sentinel-2: 0 is nodata, and the offset is {offset[0]:g}.",))
    doubt = (
        "These Sentinel-2 bands are not in their SAFE folder, so their offset is not known. Scenes processed "
        "since 2022 are 1,000 higher than earlier ones; keep the folder whole to compare the two."
    )
    return replace(file, warnings=(doubt,))


def _offsets(product: Location) -> dict[str | None, float] | None:
    """By band_id. None if the metadata is not there."""
    text = next(filter(None, map(product.get, ("MTD_MSIL2A.xml", "MTD_MSIL1C.xml"))), None)
    if text is None:
        return None
    try:
        tags = (tag for tag in ElementTree.fromstring(text).iter() if tag.tag.endswith("_ADD_OFFSET"))
        return {tag.get("band_id"): float(tag.text or "") for tag in tags}
    except (ElementTree.ParseError, ValueError) as fault:
        raise damaged(f"The metadata in {product}", "Sentinel-2's XML", fault) from None
