"""The CF conventions' nodata values, scale and offset.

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
ATTRIBUTES = (*NODATA, "scale_factor", "add_offset", "_Unsigned")


@dataclass(frozen=True, eq=False)
class Packing:
    dtype: np.dtype[Any]  # of the unpacked values
    nodata: tuple[Any, ...] = ()
    scale: Array | None = None  # one number, or one for each feature
    offset: Array | None = None
    unsigned: bool = False

    @classmethod
    def of(cls, array: StoredArray) -> Self:
        attrs, dtype = array.attrs, computing_dtype(array.dtype)
        try:
            marks = [_number(mark) for key in NODATA for mark in np.ravel(attrs.get(key, ())).tolist()]
            scale = np.asarray(attrs.get("scale_factor", 1), np.float64).ravel()
            offset = np.asarray(attrs.get("add_offset", 0), np.float64).ravel()
        except (TypeError, ValueError, struct.error):
            found = {key: attrs[key] for key in ATTRIBUTES if key in attrs}
            raise InputError(
                f"These attributes of {array.name} must be numbers: {found}. Correct them."
            ) from None
        nodata = tuple(mark for mark in marks if np.isfinite(mark) and dtype.kind != "b")
        unsigned = dtype.kind == "i" and str(attrs.get("_Unsigned")).lower() == "true"
        if (scale != 1).any() or (offset != 0).any():
            return cls(np.dtype(np.float64), nodata, scale, offset, unsigned)
        if nodata or unsigned:
            return cls(np.promote_types(dtype, np.float32), nodata, unsigned=unsigned)
        return cls(dtype)

    def unpack(self, stored: Array, features: slice = slice(None)) -> Array:
        """Values whose last axis holds these features, as numbers with NaN for nodata."""
        if not self.nodata and self.scale is None and not self.unsigned:
            return stored.astype(self.dtype, order="C", copy=False)
        plain = stored.astype(f"u{stored.itemsize}") if self.unsigned else stored
        values = plain.astype(self.dtype, order="C")
        with np.errstate(over="ignore"):  # a float64 mark may not fit the stored float32
            for mark in self.nodata:
                values[stored == mark] = np.nan
        if self.scale is not None and self.offset is not None:
            values *= self.scale[features] if self.scale.size > 1 else self.scale
            values += self.offset[features] if self.offset.size > 1 else self.offset
        return values


def _number(mark: Any) -> float:
    if mark is None:
        return np.nan
    if isinstance(mark, str) and mark.endswith("="):  # how xarray writes a float into Zarr 3 attributes
        return float(struct.unpack("<d", base64.b64decode(mark))[0])
    return mark if isinstance(mark, int) else float(mark)
