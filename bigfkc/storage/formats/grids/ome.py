"""OME-Zarr: an image is a pyramid of arrays, whose group names their axes and channels."""

import posixpath
import re
from dataclasses import replace
from typing import Any

from bigfkc.storage.formats.arrays.memory import memory_array
from bigfkc.storage.formats.arrays.tree import Tree
from bigfkc.storage.places.location import Location

FIRST_AXES = "tczyx"  # of the versions before 0.3, which name none


def name_images(tree: Tree) -> None:
    """Give each level its axes and channel names, and note the finest level of each image."""
    for group, attrs in tree.groups.items():
        ome = attrs.get("ome", attrs)
        try:
            image = ome["multiscales"][0]
            levels = [posixpath.join(group, level["path"]) for level in image["datasets"]]
            axes = [
                {"name": axis} if isinstance(axis, str) else axis for axis in image.get("axes", FIRST_AXES)
            ]
            dims = tuple(axis["name"] for axis in axes)
        except (KeyError, IndexError, TypeError, AttributeError):
            continue  # other conventions use the name `multiscales` too
        channel = next((a["name"] for a in axes if a.get("type", a["name"]) in ("channel", "c")), "")
        found = [path for path in levels if path in tree.arrays and len(tree.arrays[path].shape) == len(dims)]
        for path in found:
            array = tree.arrays[path] = replace(tree.arrays[path], dims=dims, feature_dim=channel)
            if channel and len(names := _channel_names(ome)) == array.shape[dims.index(channel)]:
                beside = posixpath.join(posixpath.dirname(path), channel)
                tree.arrays.setdefault(beside, memory_array(names, dims=(channel,)))
        if found:
            tree.images[group] = levels[0]


def image_above(array: Location) -> Location | None:
    """The image of which this Zarr array is a level, if it is one."""
    folder, _, name = array.url.rpartition("/")
    if not re.fullmatch(r"s?\d{1,2}", name):
        return None
    parent = type(array)(folder)
    return (
        parent
        if any(b'"multiscales"' in (parent.get(key) or b"") for key in (".zattrs", "zarr.json"))
        else None
    )


def _channel_names(ome: dict[str, Any]) -> list[str]:
    names = [channel.get("label") for channel in (ome.get("omero") or {}).get("channels", ())]
    return names if all(names) and len(set(names)) == len(names) else []
