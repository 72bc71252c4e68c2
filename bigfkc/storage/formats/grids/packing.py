"""The CF conventions' missing values, scale and offset.

xarray's decoder is not used: importing it adds 80 MiB to every worker, and it takes NetCDF's default fill, a
rounded nodata and values outside `valid_range` for data.
"""

import base64
import struct
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from bigfkc.errors import InputError
from bigfkc.storage.formats.arrays.stored import StoredArray, computing_dtype
from bigfkc.values import Array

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
