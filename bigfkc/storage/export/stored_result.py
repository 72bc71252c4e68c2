"""A finished result's arrays, as the named columns or bands of an export."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, Self

import numpy as np

from bigfkc.errors import InputError, listing, unknown_name
from bigfkc.storage.blocks import Blocks, Box
from bigfkc.storage.formats.arrays.stored import StoredArray
from bigfkc.storage.formats.arrays.zarr_array import open_node
from bigfkc.storage.formats.arrays.zarr_group import zarr_tree
from bigfkc.storage.places.location import Location
from bigfkc.storage.results.row_arrays import row_array_names
from bigfkc.storage.results.store import ResultStore
from bigfkc.values import Array

ARRAY_OF = {
    "label": "labels",
    "name": "labels",
    "certainty": "memberships",
    "outlier_score": "outlier_scores",
    "leaf": "leaves",
}
_RANKS = "membership_clusters"
_COLUMN_OF = {"memberships": "membership", _RANKS: "cluster"}


@dataclass(frozen=True, eq=False)
class Layer:
    array: str
    names: list[str]  # of its columns or bands
    made: Callable[[Array], Array] = lambda values: values  # from the array's (n_rows, n_values)


@dataclass(frozen=True, eq=False)
class StoredResult:
    arrays: dict[str, StoredArray]  # the row arrays and the coordinates
    row_arrays: Sequence[str]
    layers: list[Layer]

    @classmethod
    def at(
        cls,
        location: Location,
        layers: Sequence[str] = ("label", "memberships"),
        cuts: Mapping[int, Array] | None = None,
    ) -> Self:
        """`cuts` gives, for each level to add, the label of each leaf and last that of a skipped row."""
        store = ResultStore(location)
        row_arrays = row_array_names(header := store.header() or {})
        try:
            arrays = zarr_tree(open_node(location), location).inside("")
        except InputError:
            if broken := [name for name in row_arrays if store.array(name) is None]:
                raise _damaged(location, listing(broken)) from None
            raise
        own = [name for name in row_arrays if name not in (*ARRAY_OF.values(), _RANKS)]
        for layer in layers:
            if layer not in (*ARRAY_OF, "memberships", *own):
                raise unknown_name("layer", layer, [*ARRAY_OF, "memberships", *own])
        if "memberships" not in row_arrays:
            if "certainty" in layers or list(layers) == ["memberships"]:
                raise InputError(
                    f"{location} was made with --top 0, and has no memberships. Predict again with more."
                )
            layers = [layer for layer in layers if layer != "memberships"]

        @cache
        def whole(name: str) -> StoredArray:
            # Every chunk of a result is written, so an absent one would be exported as skipped rows.
            if name not in arrays or arrays[name].survey().warnings:
                raise _damaged(location, name)
            return arrays[name]

        rank, chosen = len(whole("labels").shape), []
        for name in layers:
            array = whole(stored := ARRAY_OF.get(name, name))
            if name == "certainty":
                chosen.append(Layer(stored, [name], lambda u: u.max(axis=1, keepdims=True)))
            elif name == "name":
                chosen.append(Layer(stored, [name], np.array([*shown_names(header["report"]), None]).take))
            else:
                chosen.append(Layer(stored, _column_names(name, array, rank)))
        if _RANKS in row_arrays and any(layer.names[0].startswith("top1_") for layer in chosen):
            chosen.append(Layer(_RANKS, _column_names(_RANKS, whole(_RANKS), rank)))
        if cuts:
            whole("leaves")
        chosen += [Layer("leaves", [f"label_{k}"], labels.take) for k, labels in (cuts or {}).items()]
        return cls(arrays, row_arrays, chosen)

    @classmethod
    def whole(cls, location: Location) -> Self:
        """With every per-row array as a layer."""
        names = row_array_names(ResultStore(location).header() or {})
        layer_of = {"labels": "label", "outlier_scores": "outlier_score", "leaves": "leaf"}
        return cls.at(location, [layer_of.get(name, name) for name in names if name != _RANKS])

    @property
    def labels(self) -> StoredArray:
        return self.arrays["labels"]

    @property
    def dims(self) -> tuple[str, ...]:
        return self.labels.dims or ()

    @property
    def blocks(self) -> Blocks:
        return Blocks(self.labels.shape, self.labels.chunks)

    @property
    def names(self) -> list[str]:
        return [name for layer in self.layers for name in layer.names]

    @property
    def dtype(self) -> np.dtype[Any]:
        """One that serves every layer."""
        whole = all(self.arrays[layer.array].dtype.kind in "biu" for layer in self.layers)
        return np.dtype(np.int32 if whole else np.float32)

    @property
    def row_bytes(self) -> int:
        """Of the arrays that are read."""
        arrays = [self.arrays[layer.array] for layer in self.layers]
        return sum(a.dtype.itemsize * math.prod(a.shape[len(self.labels.shape) :]) for a in arrays)

    def coordinate(self, dim: str) -> StoredArray | None:
        array = self.arrays.get(dim)
        return array if array is not None and array.dims == (dim,) and dim not in self.row_arrays else None

    def read(self, box: Box) -> dict[str, Array]:
        """Each column's values, flat."""
        values = {}
        for name in {layer.array for layer in self.layers}:
            trailing = (slice(0, length) for length in self.arrays[name].shape[len(box.shape) :])
            values[name] = self.arrays[name].read((*box.slices, *trailing)).reshape(box.size, -1)
        columns = (column for layer in self.layers for column in layer.made(values[layer.array]).T)
        return dict(zip(self.names, columns, strict=True))


def shown_names(report: dict[str, Any]) -> list[str]:
    """Each cluster's name, or its number if it has none."""
    return [name or str(j) for j, name in enumerate(report.get("names") or [None] * report["n_clusters"])]


def _damaged(location: Location, names: str) -> InputError:
    return InputError(
        f"{location} has lost chunks or metadata of its {names}. "
        "Run the command that made it again, which mends it."
    )


def _column_names(layer: str, array: StoredArray, rank: int) -> list[str]:
    stem, count = _COLUMN_OF.get(layer, layer), math.prod(array.shape[rank:])
    if len(array.shape) == rank:
        return [layer]
    ranked = array.dims and array.dims[-1].rstrip("_") == "rank"
    return [f"top{place + 1}_{stem}" if ranked else f"{stem}_{place}" for place in range(count)]
