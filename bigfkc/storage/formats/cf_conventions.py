"""The CF conventions' missing values, scale and offset.

xarray's decoder is not used: importing it adds 80 MiB to every worker, and it takes NetCDF's default fill, a
rounded nodata and values outside `valid_range` for data.

MERGED storage.formats.grids.coordinates: Copying a grid's coordinates and CRS into the result, in the form that xarray reads.

MERGED storage.formats.grids.axes: Which axes of a grid are those of a map.
"""

import base64
import json
import struct
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from bigfkc.errors import InputError
from bigfkc.storage.blocks import Blocks, Shape
from bigfkc.storage.formats.arrays import StoredArray, computing_dtype
from bigfkc.values import Array

if TYPE_CHECKING:
    import zarr

NODATA = ("_FillValue", "missing_value", "nodata")
ATTRIBUTES = (*NODATA, "scale_factor", "add_offset", "_Unsigned", "valid_range", "valid_min", "valid_max")
HUGE = 1e19  # nodata values beyond this are written with few digits, as in -3.4e38


@dataclass(frozen=True, eq=False)
class Packing:
    dtype: np.dtype[Any]  # of the unpacked values
    meant: np.dtype[Any] | None = None  # of the stored ones, where `_Unsigned` says so
    nodata: tuple[Any, ...] = ()
    valid: tuple[Any, Any] | None = None  # the least and the greatest stored value
    scale: Array | None = None  # one number, or one for each feature
    offset: Array | None = None

    @classmethod
    def of(cls, array: StoredArray) -> Self:
        return cls.declared(array.attrs, array.dtype, array.name, array.default_fill)

    @classmethod
    def declared(cls, attrs: dict[str, Any], stored: np.dtype[Any], name: str, fill: Any = None) -> Self:
        dtype, meant = computing_dtype(stored), None
        try:
            marks = [_number(mark) for key in NODATA for mark in np.ravel(attrs.get(key, ())).tolist()]
            scale = np.asarray(attrs.get("scale_factor", 1), np.float64).ravel()
            offset = np.asarray(attrs.get("add_offset", 0), np.float64).ravel()
        except (TypeError, ValueError, struct.error):
            found = {key: attrs[key] for key in ATTRIBUTES if key in attrs}
            raise InputError(f"These attributes of {name} must be numbers: {found}. Correct them.") from None
        nodata = [mark for mark in (*marks, _number(fill)) if np.isfinite(mark)]
        valid = _valid_range(attrs, dtype)
        if (dtype.kind, str(attrs.get("_Unsigned")).lower()) in (("i", "true"), ("u", "false")):
            meant = np.dtype(f"{'u' if dtype.kind == 'i' else 'i'}{dtype.itemsize}")
            nodata, valid = _wrapped(nodata, meant), valid and _wrapped(valid, meant)
        limits = (meant, tuple(nodata), valid if valid and valid[0] < valid[1] else None)
        if (scale != 1).any() or (offset != 0).any():
            return cls(np.dtype(np.float64), *limits, scale, offset)
        return cls(np.promote_types(dtype, np.float32) if meant or any(limits[1:]) else dtype, *limits)

    @property
    def is_plain(self) -> bool:
        return not (self.nodata or self.valid or self.meant) and self.scale is None

    def unpack(self, stored: Array, features: slice = slice(None)) -> Array:
        """Values whose last axis holds these features, as numbers with NaN for nodata."""
        stored = stored.astype(self.meant) if self.meant else stored
        values = stored.astype(self.dtype, order="C", copy=not self.is_plain)
        for mark in self.nodata:
            values[is_marked(stored, mark)] = np.nan
        if self.valid:
            with np.errstate(over="ignore"):
                values[(stored < self.valid[0]) | (stored > self.valid[1])] = np.nan
        if self.scale is not None and self.offset is not None:
            values *= self.scale[features] if self.scale.size > 1 else self.scale
            values += self.offset[features] if self.offset.size > 1 else self.offset
        return values


def is_marked(stored: Array, mark: float) -> Array:
    """A mark is often rounded: it has been through text, or through another type than the cells'."""
    if stored.dtype.kind in "iu" and stored.itemsize > 2 and isinstance(mark, float):
        ends = np.iinfo(stored.dtype).min, np.iinfo(stored.dtype).max
        rounded = (end for end in ends if abs(mark - end) < 1e-5 * abs(end))
        return np.isin(stored, [mark, *rounded])
    if stored.dtype.kind != "f":
        return stored == mark
    with np.errstate(over="ignore"):
        if abs(mark) < HUGE:
            return stored.astype(np.float32, copy=False) == mark if mark % 1 else stored == mark
        largest = float(np.finfo(stored.dtype).max)
        near = min(max(mark, -largest), largest)
        low, high = sorted([0.99 * near, 1.01 * near])
        return (low <= stored) & (stored <= high)


def _valid_range(attrs: dict[str, Any], dtype: np.dtype[Any]) -> Any:
    """Ends of another kind than the cells' are in other units, so they are not applied."""

    def fitting(key: str, default: list[float]) -> list[float]:
        ends = np.ravel(attrs.get(key, ()))
        fits = len(ends) == len(default) and ends.dtype.kind in ("f" if dtype.kind == "f" else "iu")
        return ends.tolist() if fits else default

    ends = fitting("valid_range", fitting("valid_min", [-np.inf]) + fitting("valid_max", [np.inf]))
    return tuple(ends) if np.isfinite(ends).any() else None


def _wrapped(numbers: Any, dtype: np.dtype[Any]) -> Any:
    """Writers give the marks of an `_Unsigned` array with a sign or without."""
    low, count = np.iinfo(dtype).min, 256**dtype.itemsize
    return tuple((int(n) - low) % count + low if -count // 2 <= n < count else n for n in numbers)


def _number(mark: Any) -> float:
    if mark is None:
        return np.nan
    if isinstance(mark, str) and mark.endswith("="):  # how xarray writes a float into Zarr 3 attributes
        return float(struct.unpack("<d", base64.b64decode(mark))[0])
    return mark if isinstance(mark, int) else float(mark)


RESERVED = {"labels", "memberships", "membership_clusters", "model", "cluster"}
NOT_COPIED = {*ATTRIBUTES, "bounds", "coordinates", "dtype"}  # they describe what is left behind
PIECE_CELLS = 2**20


@dataclass(frozen=True, eq=False)
class Coordinates:
    arrays: dict[str, StoredArray]
    grid_mapping: str | None = None  # the array whose attributes hold the CRS

    def write(self, result: "zarr.Group") -> dict[str, Any]:
        """Returns the attributes that tie an array of the result to these coordinates."""
        arrays = {name: array for name, array in self.arrays.items() if name not in RESERVED}
        for name, array in arrays.items():
            _copy(array, result, name)
        auxiliary = " ".join(name for name, array in arrays.items() if array.dims != (name,))
        links = {"coordinates": auxiliary, "grid_mapping": self.grid_mapping}
        return {key: value for key, value in links.items() if value}


def as_text(values: Array) -> list[str]:
    return [v.decode(errors="replace") if isinstance(v, bytes) else str(v) for v in values.ravel().tolist()]


def _copy(array: StoredArray, result: "zarr.Group", name: str) -> None:
    decoding = Packing.of(array) if array.is_numeric else None
    if (
        decoding
        and decoding.scale is None
        and (array.dims == (name,) or decoding.nodata == (array.default_fill,))
    ):
        decoding = Packing(array.dtype.newbyteorder("="))  # an index has no gaps; times stay exact
    pieces = Blocks.following(array.shape, (1,) * len(array.shape), PIECE_CELLS)
    copy = result.create_array(
        name,
        shape=array.shape,
        chunks=pieces.shape,
        dtype=decoding.dtype if decoding else str,
        dimension_names=array.dims or (),
        attributes=_strict_json({key: value for key, value in array.attrs.items() if key not in NOT_COPIED}),
        overwrite=True,
    )
    for slices in (box.slices for box in pieces) if array.shape else [()]:
        stored = array.read(slices)
        values = decoding.unpack(stored.ravel()) if decoding else np.array(as_text(stored), object)
        copy[slices or ...] = values.reshape(stored.shape)


def _strict_json(attrs: dict[str, Any]) -> dict[str, Any]:
    def plain(value: Any) -> Any:
        return value.tolist() if isinstance(value, np.ndarray | np.generic) else as_text(np.array(value))[0]

    return dict(json.loads(json.dumps(attrs, default=plain), parse_constant=str))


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
