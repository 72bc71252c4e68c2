"""A file's name may be any bytes, but GDAL's and Arrow's Python faces take only UTF-8."""

import atexit
import os
import shutil
import tempfile
from functools import cache
from pathlib import Path


def printable(name: str) -> str:
    """The name with each byte that is not UTF-8 spelled out."""
    return name.encode(errors="surrogateescape").decode(errors="backslashreplace")


def utf8_path(path: "str | os.PathLike[str]") -> str:
    """The path itself or, if it is not UTF-8, a way to the same file and its sidecars through links."""
    text = os.fspath(path)
    return text if printable(text) == text else _linked(Path(text))


@cache
def _linked(path: Path) -> str:
    links = Path(tempfile.mkdtemp(prefix="bigfkc-"))
    atexit.register(shutil.rmtree, links, ignore_errors=True)
    if printable(path.name) == path.name:
        (links / "folder").symlink_to(path.parent)
        return str(links / "folder" / path.name)
    for file in path.parent.iterdir():
        if file.name.startswith(path.stem):
            (links / printable("file" + file.name.removeprefix(path.stem))).symlink_to(file)
    return str(links / printable("file" + path.suffix))
