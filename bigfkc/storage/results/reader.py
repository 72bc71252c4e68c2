"""The one reader of a finished result's arrays: for exports, descriptions, samples and edits."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from bigfkc.errors import InputError, listing, unknown_name
from bigfkc.storage.blocks import Blocks, Box
from bigfkc.storage.formats.arrays import StoredArray
from bigfkc.storage.formats.cf_conventions import Coordinates
from bigfkc.storage.formats.zarr_arrays import open_node, zarr_tree
from bigfkc.storage.places.base import retried
from bigfkc.storage.places.location import Location
from bigfkc.storage.results.row_arrays import row_array_names
from bigfkc.storage.results.store import ResultStore
from bigfkc.storage.source import ROW_NAMES, Conventions, Layout, Rows, Source
from bigfkc.values import Array

if TYPE_CHECKING:
    import zarr

ARRAY_OF_LAYER = {
    "label": "labels",
    "name": "labels",
    "certainty": "memberships",
    "outlier_score": "outlier_scores",
    "leaf": "leaves",
}
_RANKS = "membership_clusters"
_COLUMN_STEMS = {"memberships": "membership", _RANKS: "cluster"}


@dataclass(frozen=True, eq=False)
class Layer:
    """Some columns of a table, or bands of a map, that are made from one stored array."""

    array: str
    names: list[str]
    convert: Callable[[Array], Array] = np.asarray  # from the array's values, of shape (n_rows, n_values)


@dataclass(frozen=True, eq=False)
class ResultReader(Source):
    """As a source, its rows have no values, and come with the stored arrays as given outputs."""

    layout: Layout  # with the name and the fingerprint of the result's own input
    arrays: dict[str, StoredArray]  # the per-row arrays and the coordinates
    row_arrays: Sequence[str]
    layers: Sequence[Layer] = ()
    weight_by_cluster: Array | None = None  # a row's own weight is not stored

    @classmethod
    def open(cls, location: Location, needed: Iterable[str] | None = None) -> Self:
        """Refuse the result if one of the `needed` arrays has lost chunks. By default, all are needed."""
        store = ResultStore(location)
        header = store.header() or {}
        row_arrays = row_array_names(header)
        try:
            arrays = zarr_tree(open_node(location), location).inside("")
        except InputError:
            if broken := [name for name in row_arrays if store.array(name) is None]:
                raise _damage_error(location, listing(broken)) from None
            raise
        needed = row_arrays if needed is None else [name for name in needed if name in row_arrays]
        for name in dict.fromkeys(["labels", *needed]):
            # Every chunk of a result is written, so an absent one would be read as skipped rows.
            if name not in arrays or arrays[name].survey().warnings:
                raise _damage_error(location, name)

        labels, report = arrays["labels"], header["report"]
        layout = Layout(
            name=header["input"]["name"],
            fingerprint=header["input"]["fingerprint"],
            conventions=Conventions.of(header),
            grid=labels.shape,
            chunks=labels.chunks,
            dims=labels.dims,
            n_features=report["n_features"],
            dtype=np.dtype(np.float32),
            rows_masked=report.get("rows_masked", 0),
            row_names=arrays.get(ROW_NAMES),
            locations=(location,),
        )
        return cls(layout, arrays, row_arrays)

    @classmethod
    def open_layers(
        cls, location: Location, layers: Sequence[str] | None = None, cuts: Mapping[int, Array] | None = None
    ) -> Self:
        """Open a result for `read_layers`. By default, each per-row array is a layer.

        `cuts` adds levels. It gives the label of each leaf at each level, and last that of a skipped row.
        """
        header, cuts = ResultStore(location).header() or {}, cuts or {}
        layers = _checked_layers(layers, row_array_names(header), location)
        needed = [ARRAY_OF_LAYER.get(layer, layer) for layer in layers]
        reader = cls.open(location, [*needed, _RANKS, "leaves"] if cuts else [*needed, _RANKS])

        chosen = []
        for layer, array in zip(layers, needed, strict=True):
            if layer == "certainty":
                chosen.append(Layer(array, [layer], lambda u: u.max(axis=1, keepdims=True)))
            elif layer == "name":
                chosen.append(Layer(array, [layer], np.array([*shown_names(header["report"]), None]).take))
            else:
                chosen.append(Layer(array, reader._column_names(layer, array)))
        if _RANKS in reader.row_arrays and any(layer.names[0].startswith("top1_") for layer in chosen):
            chosen.append(Layer(_RANKS, reader._column_names(_RANKS, _RANKS)))
        chosen += [Layer("leaves", [f"label_{k}"], labels.take) for k, labels in cuts.items()]
        return replace(reader, layers=chosen)

    @property
    def labels(self) -> StoredArray:
        return self.arrays["labels"]

    @property
    def dims(self) -> tuple[str, ...]:
        return self.labels.dims or ()

    @property
    def blocks(self) -> Blocks:
        return Blocks(self.labels.shape, self.labels.chunks)

    def coordinate(self, dim: str) -> StoredArray | None:
        array = self.arrays.get(dim)
        return array if array is not None and array.dims == (dim,) and dim not in self.row_arrays else None

    def read_array(self, name: str, box: Box) -> Array:
        """Return a box of a per-row array, with the grid made flat."""
        array = self.arrays[name]
        row_shape = array.shape[len(box.shape) :]
        slices = (*box.slices, *(slice(0, length) for length in row_shape))
        return retried(array.read)(slices).reshape(box.size, *row_shape)

    # As layers

    @property
    def names(self) -> list[str]:
        """The names of all the layers' columns."""
        return [name for layer in self.layers for name in layer.names]

    @property
    def dtype(self) -> np.dtype[Any]:
        """A type that can hold every layer."""
        are_integers = all(self.arrays[layer.array].dtype.kind in "biu" for layer in self.layers)
        return np.dtype(np.int32 if are_integers else np.float32)

    @property
    def row_bytes(self) -> int:
        """The size of one row of the arrays behind the layers."""
        return sum(self._row_bytes_of(layer.array) for layer in self.layers)

    def read_layers(self, box: Box) -> dict[str, Array]:
        """Return each column's values in the box."""
        needed = {layer.array for layer in self.layers}
        values = {name: self.read_array(name, box).reshape(box.size, -1) for name in needed}
        columns = (column for layer in self.layers for column in layer.convert(values[layer.array]).T)
        return dict(zip(self.names, columns, strict=True))

    # As a source

    def read(self, box: Box) -> Rows:
        given = {name: self.read_array(name, box) for name in self.row_arrays}
        labels = given["labels"]
        weights = None if self.weight_by_cluster is None else self.weight_by_cluster[labels]
        return Rows(np.empty((box.size, 0), np.float32), weights, labels >= 0, given)

    def read_bytes(self, blocks: Blocks) -> int:
        n_copies = 3  # as stored, as decoded, and without the rows that have no label
        return n_copies * blocks.rows * sum(map(self._row_bytes_of, self.row_arrays))

    def check_visible(self) -> None:
        self.labels.check_visible()

    def describe_grid(self, result: "zarr.Group") -> dict[str, Any]:
        others = {name: a for name, a in self.arrays.items() if name not in (*self.row_arrays, ROW_NAMES)}
        return Coordinates(others, self.labels.attrs.get("grid_mapping")).write(result)

    def _row_bytes_of(self, name: str) -> int:
        array = self.arrays[name]
        return array.dtype.itemsize * math.prod(array.shape[len(self.labels.shape) :])

    def _column_names(self, layer: str, name: str) -> list[str]:
        array = self.arrays[name]
        row_shape = array.shape[len(self.labels.shape) :]
        if not row_shape:
            return [layer]
        stem, places = _COLUMN_STEMS.get(layer, layer), range(math.prod(row_shape))
        if array.dims and array.dims[-1].rstrip("_") == "rank":
            return [f"top{place + 1}_{stem}" for place in places]
        return [f"{stem}_{place}" for place in places]


def shown_names(report: dict[str, Any]) -> list[str]:
    """Return each cluster's name, or its number if it has none."""
    return [name or str(j) for j, name in enumerate(report.get("names") or [None] * report["n_clusters"])]


def _checked_layers(layers: Sequence[str] | None, row_arrays: list[str], location: Location) -> list[str]:
    """Return those of the layers that the result has, and refuse any that it should have but lacks."""
    if layers is None:
        layer_of = {"labels": "label", "outlier_scores": "outlier_score", "leaves": "leaf"}
        return [layer_of.get(name, name) for name in row_arrays if name != _RANKS]
    model_outputs = [name for name in row_arrays if name not in (*ARRAY_OF_LAYER.values(), _RANKS)]
    known = [*ARRAY_OF_LAYER, "memberships", *model_outputs]
    for layer in layers:
        if layer not in known:
            raise unknown_name("layer", layer, known)
    if "memberships" in row_arrays:
        return list(layers)
    if "certainty" in layers or list(layers) == ["memberships"]:
        raise InputError(
            f"{location} was made with --top 0, and has no memberships. Predict again with more."
        )
    return [layer for layer in layers if layer != "memberships"]


def _damage_error(location: Location, names: str) -> InputError:
    return InputError(
        f"{location} has lost chunks or metadata of its {names}. "
        "Run the command that made it again, which mends it."
    )
