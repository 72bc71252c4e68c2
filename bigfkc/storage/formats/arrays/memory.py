"""NumPy and Dask arrays."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from bigfkc.errors import InputError
from bigfkc.storage.blocks import Shape
from bigfkc.storage.formats.arrays.stored import Slices, StoredArray, computing_dtype
from bigfkc.values import Array


@dataclass(frozen=True, eq=False, kw_only=True)
class MemoryArray(StoredArray):
    held: Any
    origin: Shape  # where `held` begins: a worker is sent only a part

    def read(self, slices: Slices) -> Array:
        return _unmasked(self._cut(slices), self.dtype)

    def part(self, slices: Slices) -> StoredArray:
        return replace(self, held=self._cut(slices), origin=_starts(slices))

    def scratch_bytes(self, wanted: int, decoded: int, chunk: int) -> int:
        return 0

    def _cut(self, slices: Slices) -> Any:
        pairs = zip(slices, self.origin, strict=True)
        return self.held[tuple(slice(span.start - at, span.stop - at) for span, at in pairs)]


@dataclass(frozen=True, eq=False, kw_only=True)
class DaskArray(MemoryArray):
    client: Any = None  # of the cluster that holds the chunks, if the array was persisted on one

    def read(self, slices: Slices) -> Array:
        from dask.local import get_sync

        # Blocks are already read in parallel; a second level would multiply the memory.
        values = self._cut(slices).compute(scheduler=self.client or get_sync)
        return _unmasked(values.toarray() if hasattr(values, "toarray") else values, self.dtype)

    def part(self, slices: Slices) -> StoredArray:
        import dask
        from dask.array import from_array

        if self.client is not None:  # neither a client nor its futures can travel inside a task
            values = self.read(slices)
            piece = from_array(values, chunks=values.shape, name=False)
        else:
            (piece,) = dask.optimize(self._cut(slices))  # drops the chunks that the slice does not need
        return replace(self, held=piece, origin=_starts(slices), client=None)

    def scratch_bytes(self, wanted: int, decoded: int, chunk: int) -> int:
        return wanted + 2 * chunk


def is_dask(data: Any) -> bool:
    return hasattr(data, "__dask_graph__") and hasattr(data, "numblocks")


def memory_array(data: Any, name: str = "the array", **described: Any) -> StoredArray:
    """Wrap a Dask array, or anything that NumPy can turn into an array."""
    if is_dask(data):
        return _dask_array(data, name, described)
    try:
        values = data if isinstance(data, np.ma.MaskedArray) else np.asarray(data)
    except (TypeError, ValueError) as fault:
        raise InputError(f"Cannot use {name}: {fault} Pass rows of equal length.") from None
    return MemoryArray(
        name=name,
        shape=values.shape,
        dtype=_unmasked_dtype(values),
        chunks=(1,) * values.ndim,
        held=values,
        origin=(0,) * values.ndim,
        **described,
    )


def _dask_array(data: Any, name: str, described: dict[str, Any]) -> DaskArray:
    if np.isnan(data.shape).any():
        raise InputError(f"The chunk sizes of {name} are unknown. Call its compute_chunk_sizes() first.")
    layers = (layer for layer in data.dask.layers.values() if layer.is_materialized())
    futures = (task for layer in layers for task in layer.values() if hasattr(task, "add_done_callback"))
    return DaskArray(
        name=name,
        shape=data.shape,
        dtype=_unmasked_dtype(data._meta),
        chunks=tuple(max(1, length) for length in data.chunksize),
        held=data,
        origin=(0,) * data.ndim,
        client=getattr(next(futures, None), "client", None),
        **described,
    )


def _starts(slices: Slices) -> Shape:
    return tuple(span.start for span in slices)


def _unmasked_dtype(values: Any) -> np.dtype[Any]:
    if isinstance(values, np.ma.MaskedArray) and values.dtype.kind in "biuf":
        return np.promote_types(computing_dtype(values.dtype), np.float32)
    return values.dtype


def _unmasked(values: Any, dtype: np.dtype[Any]) -> Array:
    if isinstance(values, np.ma.MaskedArray):
        return np.ma.filled(values.astype(np.promote_types(dtype, np.float32)), np.nan)
    return np.asarray(values)
