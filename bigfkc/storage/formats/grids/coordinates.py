"""Copying a grid's coordinates and CRS into the result, in the form that xarray reads."""

import json
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from bigfkc.storage.blocks import Blocks
from bigfkc.storage.formats.arrays.stored import StoredArray
from bigfkc.storage.formats.grids import packing
from bigfkc.values import Array

if TYPE_CHECKING:
    import zarr

RESERVED = {"labels", "memberships", "membership_clusters", "model", "cluster"}
NOT_COPIED = {*packing.ATTRIBUTES, "bounds", "coordinates", "dtype"}  # they describe what is left behind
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
    decoding = packing.Packing.of(array) if array.is_numeric else None
    if (
        decoding
        and decoding.scale is None
        and (array.dims == (name,) or decoding.nodata == (array.default_fill,))
    ):
        decoding = packing.Packing(array.dtype.newbyteorder("="))  # an index has no gaps; times stay exact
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
