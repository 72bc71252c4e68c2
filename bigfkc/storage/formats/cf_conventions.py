"""The CF conventions: missing values, scale and offset, coordinates, and which axes are those of a map.

xarray's decoder is not used. Importing it adds 80 MiB to every worker, and it takes NetCDF's default fill, a
rounded nodata value and values outside `valid_range` for data.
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
from bigfkc.storage.formats.arrays import StoredArray, choose_compute_dtype
from bigfkc.values import Array

if TYPE_CHECKING:
    import zarr

LONGITUDE_WORDS = {"lon", "longitude", "degrees_east", "degree_east"}
_EASTING_WORDS = {*LONGITUDE_WORDS, "x", "easting", "rlon", "projection_x_coordinate", "grid_longitude"}
_NORTHING_WORDS = {"y", "lat", "latitude", "degrees_north", "northing", "rlat", "projection_y_coordinate"}
_NODATA_ATTRS = ("_FillValue", "missing_value", "nodata")
_RANGE_ATTRS = ("valid_range", "valid_min", "valid_max")
_PACKING_ATTRS = (*_NODATA_ATTRS, "scale_factor", "add_offset", "_Unsigned", *_RANGE_ATTRS)
_UNCOPIED_ATTRS = {*_PACKING_ATTRS, "bounds", "coordinates", "dtype"}  # These describe what is not copied.
_RESULT_MEMBERS = {"labels", "memberships", "membership_clusters", "model", "cluster"}
_HUGE_NODATA = 1e19  # Nodata values beyond this are written with few digits, as in -3.4e38.
_CELLS_PER_COPY = 2**20


@dataclass(frozen=True, eq=False)
class Packing:
    """How an array's stored values are turned into numbers."""

    dtype: np.dtype[Any]  # of the unpacked values
    stored_as: np.dtype[Any] | None = None  # the true type of the stored ones, if `_Unsigned` changes it
    nodata: tuple[Any, ...] = ()
    valid_range: tuple[Any, Any] | None = None  # the least and the greatest stored value
    scale: Array | None = None  # one number, or one for each feature
    offset: Array | None = None

    @classmethod
    def from_array(cls, array: StoredArray) -> Self:
        return cls.from_attrs(array.attrs, array.dtype, array.name, array.default_fill)

    @classmethod
    def from_attrs(cls, attrs: dict[str, Any], stored: np.dtype[Any], name: str, fill: Any = None) -> Self:
        """Read the packing from an array's attributes. `fill` is one more nodata value."""
        dtype = choose_compute_dtype(stored)
        try:
            marks = [_parse_nodata(m) for key in _NODATA_ATTRS for m in np.ravel(attrs.get(key, ())).tolist()]
            scale = np.asarray(attrs.get("scale_factor", 1), np.float64).ravel()
            offset = np.asarray(attrs.get("add_offset", 0), np.float64).ravel()
        except (TypeError, ValueError, struct.error):
            given = {key: attrs[key] for key in _PACKING_ATTRS if key in attrs}
            raise InputError(f"These attributes of {name} must be numbers: {given}. Correct them.") from None
        nodata = tuple(mark for mark in (*marks, _parse_nodata(fill)) if np.isfinite(mark))
        valid_range = _parse_valid_range(attrs, dtype)
        stored_as = None
        if (dtype.kind, str(attrs.get("_Unsigned")).lower()) in (("i", "true"), ("u", "false")):
            stored_as = np.dtype(f"{'u' if dtype.kind == 'i' else 'i'}{dtype.itemsize}")
            nodata = _wrap_integers(nodata, stored_as)
            valid_range = valid_range and _wrap_integers(valid_range, stored_as)
        if valid_range and not valid_range[0] < valid_range[1]:
            valid_range = None
        if (scale != 1).any() or (offset != 0).any():
            return cls(np.dtype(np.float64), stored_as, nodata, valid_range, scale, offset)
        if stored_as or nodata or valid_range:
            dtype = np.promote_types(dtype, np.float32)
        return cls(dtype, stored_as, nodata, valid_range)

    @property
    def is_identity(self) -> bool:
        return not (self.nodata or self.valid_range or self.stored_as) and self.scale is None

    def unpack(self, stored: Array, features: slice = slice(None)) -> Array:
        """Return stored values as numbers, with NaN for nodata. Their last axis holds these `features`."""
        stored = stored.astype(self.stored_as) if self.stored_as else stored
        values = stored.astype(self.dtype, order="C", copy=not self.is_identity)
        for mark in self.nodata:
            values[is_nodata(stored, mark)] = np.nan
        if self.valid_range:
            with np.errstate(over="ignore"):
                values[(stored < self.valid_range[0]) | (stored > self.valid_range[1])] = np.nan
        if self.scale is not None and self.offset is not None:
            values *= self.scale[features] if self.scale.size > 1 else self.scale
            values += self.offset[features] if self.offset.size > 1 else self.offset
        return values


def is_nodata(stored: Array, mark: float) -> Array:
    """Return which cells hold the nodata value `mark`.

    The value is often rounded, because it has been through text or through another type than the cells'.
    """
    if stored.dtype.kind in "iu" and stored.itemsize > 2 and isinstance(mark, float):
        limits = np.iinfo(stored.dtype).min, np.iinfo(stored.dtype).max
        near_limits = (limit for limit in limits if abs(mark - limit) < 1e-5 * abs(limit))
        return np.isin(stored, [mark, *near_limits])
    if stored.dtype.kind != "f":
        return stored == mark
    with np.errstate(over="ignore"):
        if abs(mark) < _HUGE_NODATA:
            return stored.astype(np.float32, copy=False) == mark if mark % 1 else stored == mark
        largest = float(np.finfo(stored.dtype).max)
        clipped = min(max(mark, -largest), largest)
        low, high = sorted([0.99 * clipped, 1.01 * clipped])
        return (low <= stored) & (stored <= high)


def _parse_valid_range(attrs: dict[str, Any], dtype: np.dtype[Any]) -> Any:
    """Return the least and the greatest valid stored value, or None if neither is declared."""
    # Float limits of integer cells, or the reverse, are in other units, so they are not applied.
    usable_kinds = "f" if dtype.kind == "f" else "iu"

    def read_limits(key: str, default: list[float]) -> list[float]:
        limits = np.ravel(attrs.get(key, ()))
        is_usable = len(limits) == len(default) and limits.dtype.kind in usable_kinds
        return limits.tolist() if is_usable else default

    separate_limits = read_limits("valid_min", [-np.inf]) + read_limits("valid_max", [np.inf])
    limits = read_limits("valid_range", separate_limits)
    return tuple(limits) if np.isfinite(limits).any() else None


def _wrap_integers(numbers: Any, dtype: np.dtype[Any]) -> Any:
    """Wrap numbers into the type's range: writers give an `_Unsigned` array's with a sign or without."""
    low = np.iinfo(dtype).min
    n_values = 256**dtype.itemsize
    return tuple((int(n) - low) % n_values + low if -n_values // 2 <= n < n_values else n for n in numbers)


def _parse_nodata(mark: Any) -> float:
    if mark is None:
        return np.nan
    if isinstance(mark, str) and mark.endswith("="):  # xarray writes a float as base64 in Zarr 3 attributes.
        return float(struct.unpack("<d", base64.b64decode(mark))[0])
    return mark if isinstance(mark, int) else float(mark)


@dataclass(frozen=True, eq=False)
class Coordinates:
    """The arrays that give a grid's coordinates and CRS."""

    arrays: dict[str, StoredArray]
    grid_mapping: str | None = None  # the array whose attributes hold the CRS

    def write(self, result: "zarr.Group") -> dict[str, Any]:
        """Copy the arrays in the form that xarray reads, and return the attributes that link to them."""
        arrays = {name: array for name, array in self.arrays.items() if name not in _RESULT_MEMBERS}
        for name, array in arrays.items():
            _copy_coordinate(array, result, name)
        auxiliary = " ".join(name for name, array in arrays.items() if array.dims != (name,))
        links = {"coordinates": auxiliary, "grid_mapping": self.grid_mapping}
        return {key: value for key, value in links.items() if value}


def to_strings(values: Array) -> list[str]:
    return [v.decode(errors="replace") if isinstance(v, bytes) else str(v) for v in values.ravel().tolist()]


def _copy_coordinate(array: StoredArray, result: "zarr.Group", name: str) -> None:
    packing = Packing.from_array(array) if array.is_numeric else None
    is_index = array.dims == (name,)
    if packing and packing.scale is None and (is_index or packing.nodata == (array.default_fill,)):
        # An index has no missing values, and keeping the stored type keeps times exact.
        packing = Packing(array.dtype.newbyteorder("="))
    attrs = {key: value for key, value in array.attrs.items() if key not in _UNCOPIED_ATTRS}
    pieces = Blocks.from_chunks(array.shape, (1,) * len(array.shape), _CELLS_PER_COPY)
    copy = result.create_array(
        name,
        shape=array.shape,
        chunks=pieces.shape,
        dtype=packing.dtype if packing else str,
        dimension_names=array.dims or (),
        attributes=_to_strict_json(attrs),
        overwrite=True,
    )
    all_slices = (box.slices for box in pieces) if array.shape else [()]
    for slices in all_slices:
        stored = array.read(slices)
        values = packing.unpack(stored.ravel()) if packing else np.array(to_strings(stored), object)
        copy[slices or ...] = values.reshape(stored.shape)


def _to_strict_json(attrs: dict[str, Any]) -> dict[str, Any]:
    """Return the attributes with NumPy's types as Python's, and with NaN and infinities as text."""

    def convert(value: Any) -> Any:
        return (
            value.tolist() if isinstance(value, np.ndarray | np.generic) else to_strings(np.array(value))[0]
        )

    return dict(json.loads(json.dumps(attrs, default=convert), parse_constant=str))


def find_map_axes(grid: Shape, dims: tuple[str, ...], arrays: Mapping[str, StoredArray]) -> tuple[int, int]:
    """Return the axes that run down and across the map, by their names or coordinates, or the last two."""
    indexes = find_index_coordinates(dims, arrays)
    words_by_axis = [collect_axis_words(dim, indexes.get(axis)) for axis, dim in enumerate(dims)]
    across = next((axis for axis, words in enumerate(words_by_axis) if words & _EASTING_WORDS), None)
    down = next((axis for axis, words in enumerate(words_by_axis) if words & _NORTHING_WORDS), None)
    if across is not None and down is not None and across != down:
        return down, across
    long_axes = [axis for axis, length in enumerate(grid) if length > 1]
    first, second = long_axes[-2:] if len(long_axes) > 1 else range(len(grid))[-2:]
    return (second, first) if first == across else (first, second)


def find_index_coordinates(
    dims: tuple[str, ...], arrays: Mapping[str, StoredArray]
) -> dict[int, StoredArray]:
    """Return the 1-D coordinate of each axis that has one."""
    return {
        axis: arrays[dim] for axis, dim in enumerate(dims) if dim in arrays and arrays[dim].dims == (dim,)
    }


def collect_axis_words(dim: str, coordinate: StoredArray | None) -> set[str]:
    """Return the name and the attribute values that tell what an axis measures, in lower case."""
    attrs = coordinate.attrs if coordinate else {}
    return {str(word).lower() for word in (dim, *map(attrs.get, ("axis", "standard_name", "units")))}
