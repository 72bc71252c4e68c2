"""A Zarr group as a tree of arrays."""

import posixpath
import warnings
from typing import Any

import zarr

from bigfkc.storage.formats.arrays.tree import Tree
from bigfkc.storage.formats.arrays.zarr_array import zarr_array
from bigfkc.storage.places.binary import damaged
from bigfkc.storage.places.bucket import bucket_faults
from bigfkc.storage.places.location import Location

METADATA = ("zarr.json", ".zarray", ".zgroup")
FAULTS = (ValueError, KeyError, TypeError)  # Zarr's, for broken metadata and for an unknown codec or type


def zarr_tree(group: Any, location: Location | None, *, lenient: bool = False) -> Tree:
    """If `lenient`, a member that cannot be opened is listed as unreadable, and is no error."""
    tree = Tree(str(location or "the Zarr group"), {}, {}, location)

    def add(path: str, node: Any) -> None:
        place = location and location / path
        if isinstance(node, zarr.Array):
            tree.arrays[path] = zarr_array(node, place)
            return
        tree.groups[path] = dict(node.attrs)
        try:
            members = dict(node.members())
        except FAULTS as fault:
            if not lenient or place is None:
                raise damaged(f"The metadata of an array in {tree.name}", "Zarr", fault) from None
            members = {}
            for name in place.children():
                try:
                    members[name] = node[name]
                except FAULTS as fault:
                    if any((place / name).get(key) is not None for key in METADATA):
                        tree.unreadable[posixpath.join(path, name)] = str(fault)
        for name in sorted(members):
            add(posixpath.join(path, name), members[name])

    with warnings.catch_warnings(), bucket_faults(tree.name):
        warnings.simplefilter("ignore")  # about stray files, which do no harm
        add("", group)
    return tree
