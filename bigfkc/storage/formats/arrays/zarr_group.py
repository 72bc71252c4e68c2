"""A Zarr group as a tree of arrays."""

import warnings
from typing import Any

import zarr

from bigfkc.storage.formats.arrays.stored import StoredArray
from bigfkc.storage.formats.arrays.tree import Tree
from bigfkc.storage.formats.arrays.zarr_array import zarr_array
from bigfkc.storage.places.binary import damaged
from bigfkc.storage.places.bucket import bucket_faults
from bigfkc.storage.places.location import Location


def zarr_tree(group: Any, location: Location | None) -> Tree:
    name = str(location or "the Zarr group")
    arrays: dict[str, StoredArray] = {}
    groups = {"": dict(group.attrs)}
    with warnings.catch_warnings(), bucket_faults(name):
        warnings.simplefilter("ignore")  # about stray files, which do no harm
        try:
            members = dict(group.members(max_depth=None))
        except (ValueError, KeyError, TypeError) as fault:
            raise damaged(f"The metadata of an array in {name}", "Zarr", fault) from None
    for path, node in sorted(members.items()):
        if isinstance(node, zarr.Array):
            arrays[path] = zarr_array(node, location and location / path)
        else:
            groups[path] = dict(node.attrs)
    return Tree(name, arrays, groups, location)
