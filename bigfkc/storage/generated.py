"""Writing made-up data as Zarr, a chunk at a time."""

from collections.abc import Callable

import zarr

from bigfkc.storage.places.location import Location
from bigfkc.values import Array


def write_rows(where: Location, shape: tuple[int, int], step: int, make: Callable[[int, int], Array]) -> None:
    """`make(first, stop)` gives those rows."""
    store = where.zarr_store(read_only=False)
    array = zarr.create_array(store, shape=shape, chunks=(step, shape[1]), dtype="float32", compressors=None)
    for first in range(0, shape[0], step):
        stop = min(first + step, shape[0])
        array[first:stop] = make(first, stop)
