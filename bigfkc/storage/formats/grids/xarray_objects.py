"""xarray's Dataset and DataArray as a tree of arrays."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from bigfkc.storage.formats.arrays.memory import MemoryArray, is_dask, memory_array
from bigfkc.storage.formats.arrays.stored import Slices, StoredArray, netcdf_fill
from bigfkc.storage.formats.arrays.tree import Tree
from bigfkc.values import Array


@dataclass(frozen=True, eq=False, kw_only=True)
class XarrayVariable(MemoryArray):
    """Sliced before its values are asked for, so that a lazily opened file is never loaded whole."""

    def read(self, slices: Slices) -> Array:
        return np.asarray(self._cut(slices).values)

    def part(self, slices: Slices) -> StoredArray:
        return replace(self, held=self._cut(slices).compute(), origin=tuple(span.start for span in slices))

    def scratch_bytes(self, wanted: int, decoded: int, chunk: int) -> int:
        return wanted + 2 * chunk


def xarray_tree(dataset: Any, name: str) -> Tree:
    arrays = {str(key): _wrap(str(key), variable) for key, variable in dataset.variables.items()}
    return Tree(name, arrays, {"": {"coordinates": " ".join(map(str, dataset.coords))}})


def _wrap(name: str, variable: Any) -> StoredArray:
    from xarray.conventions import encode_cf_variable

    mapping = variable.attrs.get("grid_mapping") or variable.encoding.get("grid_mapping")
    calendar_dates = variable.dtype.kind == "O" and variable.ndim == 1 and variable.size > 0
    if variable.dtype.kind in "Mm" or (calendar_dates and hasattr(variable.values[0], "calendar")):
        variable = encode_cf_variable(variable.to_base_variable().compute(), name=name)
    # Attributes outlive unpacking and arithmetic, so a valid range may be in other units than the values.
    attrs = {key: value for key, value in variable.attrs.items() if not str(key).startswith("valid_")}
    attrs |= {"grid_mapping": mapping} if mapping else {}
    described = {
        "dims": tuple(map(str, variable.dims)),
        "attrs": attrs,
        "default_fill": _default_fill(variable),
    }
    if variable.chunks is not None and is_dask(variable.data):
        return memory_array(variable.data, f"the variable {name}", **described)
    preferred = variable.encoding.get("preferred_chunks", {})
    return XarrayVariable(
        name=f"the variable {name}",
        shape=variable.shape,
        dtype=variable.dtype if isinstance(variable.dtype, np.dtype) else np.dtype(object),
        chunks=tuple(preferred.get(dim, 1) for dim in variable.dims),
        held=variable,
        origin=(0,) * variable.ndim,
        **described,
    )


def _default_fill(variable: Any) -> Any:
    """NetCDF's, which xarray leaves among the values, and unpacks like them."""
    how = variable.encoding
    if "source" not in how or "_FillValue" in how | variable.attrs or variable.dtype.kind not in "iuf":
        return None
    if (fill := netcdf_fill(np.dtype(how.get("dtype", variable.dtype)))) is None:
        return None
    unpacked = np.array(fill).astype(variable.dtype)
    unpacked *= how.get("scale_factor", unpacked.dtype.type(1))
    unpacked += how.get("add_offset", unpacked.dtype.type(0))
    return unpacked.item()
