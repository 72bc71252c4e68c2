"""Sentinel-2's band files, whose special values and offset are declared only in their product's metadata."""

import re
from dataclasses import replace
from xml.etree import ElementTree

import numpy as np

from bigfkc.errors import InputError
from bigfkc.storage.formats.raster_file import Band, RasterFile
from bigfkc.storage.places.location import Location, make_damaged_error
from bigfkc.storage.source import Conventions

# The bands, in the order of the `band_id` in a product's metadata.
_BANDS = ("01", "02", "03", "04", "05", "06", "07", "08", "8A", "09", "10", "11", "12")
_BAND_FILE = re.compile(rf"T\d\d[A-Z]{{3}}_\d{{8}}T\d{{6}}_B({'|'.join(_BANDS)})(_\d\dm)?\.(jp2|(?i:tiff?))$")
_NODATA = 0
_SATURATED = 65535
_UNKNOWN_OFFSET = (
    "These Sentinel-2 bands are not in their SAFE folder, so their offset is not known. Scenes processed "
    "since 2022 are 1,000 higher than earlier ones; keep the folder whole to compare the two."
)


def calibrate_sentinel2(file: RasterFile, conventions: Conventions) -> RasterFile:
    """Give Sentinel-2's bands their missing values, and remove the 1,000 that has been added since 2022.

    Other bands are left as they are, and so is any that declares a scale or an offset of its own.
    """
    special = (_NODATA, _SATURATED) if conventions.any_sentinel2 else (_NODATA,)
    bands = []
    for band in file.bands:
        offsets = set(map(_read_offset, _find_band_files(file, band, conventions)))
        if len(offsets) > 1:
            raise InputError(
                f"{file.location} joins Sentinel-2 products whose offsets differ. Give their band files "
                "themselves, by a pattern."
            )
        for offset in offsets:
            shift = np.array([offset or 0], np.float32)
            nodata = (*band.packing.nodata, *special)
            packing = replace(band.packing, dtype=shift.dtype, nodata=nodata, scale=np.ones(1), offset=shift)
            band = replace(band, packing=packing)
            if offset is None:
                file = replace(file, warnings=(*file.warnings, _UNKNOWN_OFFSET))
            else:
                file = replace(
                    file, notes=(*file.notes, f"Sentinel-2: 0 is nodata, and the offset is {offset:g}.")
                )
        bands.append(band)
    return replace(file, bands=tuple(bands))


def _find_band_files(file: RasterFile, band: Band, conventions: Conventions) -> list[Location]:
    """Return the files of Sentinel-2 that hold the band's stored values, or none if it is of another kind."""
    if band.packing.scale is not None:
        return []
    if not conventions.any_sentinel2:
        is_read = file.location.url.endswith(".jp2") and len(file.bands) == 1
    else:  # A file of another type has been converted to reflectances.
        is_read = band.stored_type == "uint16" and bool(band.source_names or len(file.bands) == 1)
    if not is_read:
        return []
    names = tuple(name.rpartition("/")[2] for name in band.source_names)
    files = (
        [source for source in file.vrt_sources if source.url.endswith(names)] if names else [file.location]
    )
    return files if all(_BAND_FILE.search(each.url) for each in files) else []


def _read_offset(band_file: Location) -> float | None:
    """Return a band's offset, or None if its product's metadata is not there."""
    product_url = band_file.url.rpartition("/GRANULE/")[0]
    product = type(band_file)(product_url)
    text = (product.get("MTD_MSIL2A.xml") or product.get("MTD_MSIL1C.xml")) if product_url else None
    match = _BAND_FILE.search(band_file.url)
    if not (text and match):
        return None
    try:
        tags = (tag for tag in ElementTree.fromstring(text).iter() if tag.tag.endswith("_ADD_OFFSET"))
        offsets = {tag.get("band_id"): float(tag.text or "") for tag in tags}
    except (ElementTree.ParseError, ValueError) as error:
        raise make_damaged_error(f"The metadata in {product}", "Sentinel-2's XML", error) from None
    return offsets.get(str(_BANDS.index(match[1])), 0.0)
