"""The names of a map's classes, where GDAL and QGIS look for them: in a file beside the GeoTIFF."""

from collections.abc import Sequence
from xml.etree import ElementTree

from bigfkc.storage.export.target import replacing
from bigfkc.storage.places.location import Location, locate


def write_legend(raster: Location, band: int, names: Sequence[str]) -> None:
    """With no names, only remove the file, which would speak of the map that has been replaced."""
    beside = locate(f"{raster.url}.aux.xml")
    if not names:
        beside.remove()
        return
    root = ElementTree.Element("PAMDataset")
    categories = ElementTree.SubElement(
        ElementTree.SubElement(root, "PAMRasterBand", band=str(band)), "CategoryNames"
    )
    for name in names:  # XML cannot hold control characters, even escaped
        ElementTree.SubElement(categories, "Category").text = "".join(c if c >= " " else " " for c in name)
    with replacing(beside) as path:
        ElementTree.ElementTree(root).write(path, encoding="utf-8")
