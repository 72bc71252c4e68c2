"""Sentinel-2's band files, whose nodata value and offset are in the product's metadata and not in them."""

import re
from dataclasses import replace
from xml.etree import ElementTree

import numpy as np

from bigfkc.storage.formats.rasters.raster_file import RasterFile
from bigfkc.storage.places.binary import damaged
from bigfkc.storage.places.location import Location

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
