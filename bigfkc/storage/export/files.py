"""Writing a file whole or not at all.

MERGED storage.export.colours: The clusters' colours, which the report and an exported map share.

MERGED storage.export.legend: The names of a map's classes, where GDAL and QGIS look for them: in a file beside the GeoTIFF.
"""

import os
import stat
import tempfile
import uuid
import zlib
from collections.abc import Iterator, Sequence
from colorsys import hsv_to_rgb
from contextlib import contextmanager, suppress
from pathlib import Path
from xml.etree import ElementTree

from bigfkc.errors import InputError
from bigfkc.storage.places.bucket import Bucket
from bigfkc.storage.places.location import PARTIAL, Folder, Location, locate


@contextmanager
def replacing(target: Location) -> Iterator[Path]:
    """A local path to write. What is at the target stays until the block ends without a fault."""
    if not isinstance(target, Folder):
        with tempfile.TemporaryDirectory() as scratch:
            yield Path(scratch, "export")
            Bucket(target.url).ask("put", Path(scratch, "export"))
        return
    if target.path.exists() and not target.path.is_file():
        raise InputError(f"{target} exists and is not a file. Choose another name.")
    if not target.path.parent.is_dir():
        raise InputError(f"The folder {target.path.parent} does not exist. Create it first.")
    stem = f".{zlib.crc32(os.fsencode(target.path.name)):08x}-"  # the name itself may be too long to add to
    for left_by_a_kill in target.path.parent.glob(f"{stem}*{PARTIAL}"):
        left_by_a_kill.unlink(missing_ok=True)
    partial = target.path.with_name(f"{stem}{uuid.uuid4().hex}{PARTIAL}")
    old = target.path.stat() if target.path.exists() else None
    partial.touch(0o600 if old else 0o666)  # an unwritable folder is named here, not by a library
    try:
        yield partial
        with partial.open("rb+") as written:
            os.fsync(written.fileno())
        if old:
            _take_permissions(partial, old)
        partial.replace(target.path)
    finally:
        partial.unlink(missing_ok=True)


def _take_permissions(path: Path, old: os.stat_result) -> None:
    """What the old file's group was allowed must not pass to another group."""
    mode = stat.S_IMODE(old.st_mode)
    if hasattr(os, "chown"):
        with suppress(OSError):  # only root may give a file away
            os.chown(path, -1, old.st_gid)
            os.chown(path, old.st_uid, -1)
    with suppress(OSError):  # some file systems have no permissions
        path.chmod(mode if path.stat().st_gid == old.st_gid else mode & ~stat.S_IRWXG)


# Tableau's ten and a darker shade of each, without the greys, since grey stands for uncertainty.
_FIRST = (
    "1f77b4 ff7f0e 2ca02c d62728 9467bd 8c564b e377c2 bcbd22 17becf "
    "7a8ba2 b28354 6a9c61 b26a69 8a7b95 896d68 ad7f93 999963 6f99a0"
)


def palette(n_clusters: int) -> list[str]:
    """As #rrggbb. Later hues are a golden angle apart."""
    colours = _FIRST.split()[:n_clusters]
    for i in range(len(colours), n_clusters):
        shade = hsv_to_rgb(i * 0.618034 % 1, 0.55 + 0.35 * (i % 2), 0.9 - 0.17 * (i % 3))
        colours.append(bytes(round(255 * part) for part in shade).hex())
    return [f"#{colour}" for colour in colours]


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
