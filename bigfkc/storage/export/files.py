"""What the exports share: replacing a file atomically, and the colours and legend of a map's classes."""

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

# Tableau's ten colours and a darker shade of each, without the greys, since grey stands for uncertainty.
_FIRST_COLOURS = (
    "1f77b4 ff7f0e 2ca02c d62728 9467bd 8c564b e377c2 bcbd22 17becf "
    "7a8ba2 b28354 6a9c61 b26a69 8a7b95 896d68 ad7f93 999963 6f99a0"
)
_SIDECAR_SUFFIXES = (".ovr", ".OVR", ".msk", ".MSK", ".msk.ovr", ".ovr.aux.xml", ".vat.dbf", ".vat.cpg")
_GOLDEN_HUE_STEP = 0.618034  # the golden angle, as a share of the colour wheel


@contextmanager
def replace_atomically(target: Location) -> Iterator[Path]:
    """Yield a local path to write, which replaces the target only if the block ends without an error."""
    if not isinstance(target, Folder):
        with tempfile.TemporaryDirectory() as scratch:
            yield Path(scratch, "export")
            Bucket(target.url).call("put", Path(scratch, "export"))
        return
    if target.path.exists() and not target.path.is_file():
        raise InputError(f"{target} exists and is not a file. Choose another name.")
    partial = make_partial_path(target.path)
    old = target.path.stat() if target.path.exists() else None
    # Create the file now, so that an unwritable folder is reported from here, and not by a library.
    partial.touch(0o600 if old else 0o666)
    try:
        yield partial
        with partial.open("rb+") as written:
            os.fsync(written.fileno())
        if old:
            copy_permissions(partial, old)
        partial.replace(target.path)
    finally:
        partial.unlink(missing_ok=True)


def make_partial_path(target: Path) -> Path:
    """Return a hidden, unused path beside the target, and clear away any that a killed export has left."""
    target.parent.mkdir(parents=True, exist_ok=True)
    # Use a hash of the name, since the name itself may be too long to add to.
    stem = f".{zlib.crc32(os.fsencode(target.name)):08x}-"
    for leftover in target.parent.glob(f"{stem}*{PARTIAL}"):
        Folder(leftover.as_posix()).remove()
    return target.with_name(f"{stem}{uuid.uuid4().hex}{PARTIAL}")


def copy_permissions(path: Path, old: os.stat_result) -> None:
    """Copy the old file's owner and mode. If its group cannot be kept, give the new group no access."""
    mode = stat.S_IMODE(old.st_mode)
    if hasattr(os, "chown"):
        with suppress(OSError):  # Only root may give a file away.
            os.chown(path, -1, old.st_gid)
            os.chown(path, old.st_uid, -1)
    with suppress(OSError):  # Some file systems have no permissions.
        path.chmod(mode if path.stat().st_gid == old.st_gid else mode & ~stat.S_IRWXG)


def make_palette(n_clusters: int) -> list[str]:
    """Return each cluster's colour as #rrggbb. The report and exported maps use the same colours."""
    colours = _FIRST_COLOURS.split()[:n_clusters]
    for i in range(len(colours), n_clusters):
        shade = hsv_to_rgb(i * _GOLDEN_HUE_STEP % 1, 0.55 + 0.35 * (i % 2), 0.9 - 0.17 * (i % 3))
        colours.append(bytes(round(255 * part) for part in shade).hex())
    return [f"#{colour}" for colour in colours]


def replace_sidecars(raster: Location, band: int, names: Sequence[str]) -> None:
    """Write the names of a map's classes to a file beside the GeoTIFF, where GDAL and QGIS look for them.

    Whatever else lies there is removed, since GDAL would take the overviews and the mask of the map that has
    been replaced for this one's. So is the legend, if there are no names.
    """
    for suffix in _SIDECAR_SUFFIXES:
        locate(f"{raster.url}{suffix}").remove()
    sidecar = locate(f"{raster.url}.aux.xml")
    if not names:
        sidecar.remove()
        return
    root = ElementTree.Element("PAMDataset")
    band_element = ElementTree.SubElement(root, "PAMRasterBand", band=str(band))
    categories = ElementTree.SubElement(band_element, "CategoryNames")
    for name in names:  # XML cannot hold control characters, even if they are escaped.
        ElementTree.SubElement(categories, "Category").text = "".join(c if c >= " " else " " for c in name)
    with replace_atomically(sidecar) as path:
        ElementTree.ElementTree(root).write(path, encoding="utf-8")
