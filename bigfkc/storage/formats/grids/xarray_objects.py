"""xarray's Dataset and DataArray as a tree of arrays."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from bigfkc.storage.formats.arrays.memory import MemoryArray, is_dask, memory_array
from bigfkc.storage.formats.arrays.stored import Slices, StoredArray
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
    attrs = variable.attrs | ({"grid_mapping": mapping} if mapping else {})
    described = {"dims": tuple(map(str, variable.dims)), "attrs": attrs}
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
