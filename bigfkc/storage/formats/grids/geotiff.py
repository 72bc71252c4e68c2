"""Rasters as a tree of arrays."""

from bigfkc.storage.formats.arrays.tree import Tree
from bigfkc.storage.formats.rasters.scene import scene_tree
from bigfkc.storage.formats.recognise import recognise
from bigfkc.storage.places.location import Location


def geotiff_tree(location: Location) -> Tree:
    return scene_tree(recognise(location))
