"""Choosing the reader for an input."""

import os
from typing import Any

import zarr

from bigfkc.errors import InputError
from bigfkc.storage.formats.gridded import gridded_source
from bigfkc.storage.formats.memory import memory_array
from bigfkc.storage.formats.variable import Variable
from bigfkc.storage.formats.zarr_array import location_of, open_node, zarr_array
from bigfkc.storage.location import Location, locate
from bigfkc.storage.source import Selection, Source
from bigfkc.storage.weighted import with_weights


def open_source(data: Any, selection: Selection | None = None, *, weights: Any = None) -> Source:
    """Open a path, a URL, or an object in memory. `weights` gives row weights as an array, not by name."""
    if isinstance(data, str | os.PathLike | Location):
        node = open_node(locate(data))
        if not isinstance(node, zarr.Array):
            raise InputError(f"{data} is a group. Name an array in it.")
        array: Any = zarr_array(node, locate(data))
    elif isinstance(data, zarr.Array):
        array = zarr_array(data, location_of(data))
    else:
        array = memory_array(data)
    axis = len(array.shape) - 1 if len(array.shape) > 1 else None
    source = gridded_source([Variable.of(array, axis)], name=array.name)
    if weights is None:
        return source
    return with_weights(source, gridded_source([Variable.of(memory_array(weights), None)], name="weights"))
