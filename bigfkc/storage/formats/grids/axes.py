"""Which axes of a grid are those of a map."""

from collections.abc import Mapping

from bigfkc.storage.blocks import Shape
from bigfkc.storage.formats.arrays.stored import StoredArray

LONGITUDES = {"lon", "longitude", "degrees_east", "degree_east"}
EASTINGS = {*LONGITUDES, "x", "easting", "rlon", "projection_x_coordinate", "grid_longitude"}
NORTHINGS = {"y", "lat", "latitude", "degrees_north", "northing", "rlat", "projection_y_coordinate"}


def map_axes(grid: Shape, dims: tuple[str, ...], arrays: Mapping[str, StoredArray]) -> tuple[int, int]:
    """Those that run down and across: as their names or coordinates say, or else the last two."""
    words = [axis_words(dim, indexes(dims, arrays).get(axis)) for axis, dim in enumerate(dims)]
    across, down = (
        next((a for a, of in enumerate(words) if of & kind), None) for kind in (EASTINGS, NORTHINGS)
    )
    if across is not None and down is not None and across != down:
        return down, across
    long = [axis for axis, length in enumerate(grid) if length > 1]
    first, second = long[-2:] if len(long) > 1 else range(len(grid))[-2:]
    return (second, first) if first == across else (first, second)


def indexes(dims: tuple[str, ...], arrays: Mapping[str, StoredArray]) -> dict[int, StoredArray]:
    """The 1-D coordinate of each axis that has one."""
    return {
        axis: arrays[dim] for axis, dim in enumerate(dims) if dim in arrays and arrays[dim].dims == (dim,)
    }


def axis_words(dim: str, coordinate: StoredArray | None) -> set[str]:
    attrs = coordinate.attrs if coordinate else {}
    return {str(word).lower() for word in (dim, *map(attrs.get, ("axis", "standard_name", "units")))}
