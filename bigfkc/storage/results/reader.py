"""The one reader of a finished result's arrays: for exports, descriptions, samples and edits."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from bigfkc.errors import InputError, join_names, unknown_name
from bigfkc.storage.blocks import Blocks, Box
from bigfkc.storage.formats.arrays import StoredArray
from bigfkc.storage.formats.cf_conventions import Coordinates
from bigfkc.storage.formats.zarr_arrays import open_node, wrap_zarr_group
from bigfkc.storage.places.base import with_retries
from bigfkc.storage.places.location import Location
from bigfkc.storage.results.row_arrays import list_row_arrays
from bigfkc.storage.results.store import ResultStore
from bigfkc.storage.source import ROW_NAMES, Conventions, Layout, Rows, Source
from bigfkc.values import Array

if TYPE_CHECKING:
    import zarr

ARRAY_BY_LAYER = {
    "label": "labels",
    "name": "labels",
    "certainty": "memberships",
    "outlier_score": "outlier_scores",
    "leaf": "leaves",
}
MAP = "map"  # a layer that is not stored, and whose array the caller adds
_TOP_CLUSTERS = "membership_clusters"  # With --top, this array gives the cluster of each stored membership.
_COLUMN_STEMS = {"memberships": "membership", _TOP_CLUSTERS: "cluster"}


@dataclass(frozen=True, eq=False)
class Layer:
    """Some columns of a table, or bands of a map, that are made from one stored array."""

    array: str
    names: list[str]
    convert: Callable[[Array], Array] = np.asarray  # takes the array's values, of shape (n_rows, n_values)


@dataclass(frozen=True, eq=False)
class ResultReader(Source):
    """A finished result, which can be read by array, by layer, or as a source.

    As a source, its rows have no values, and come with the stored arrays as their given outputs.
    """

    layout: Layout  # with the name and the fingerprint of the result's own input
    arrays: dict[str, StoredArray]  # the per-row arrays and the coordinates
    row_arrays: Sequence[str]
    layers: Sequence[Layer] = ()
    weight_by_cluster: Array | None = None  # stands in for the rows' weights, which are not stored

    @classmethod
    def open(cls, location: Location, needed: Iterable[str] | None = None) -> Self:
        """Open a result, and refuse it if a `needed` array has lost chunks. By default, all are needed."""
        store = ResultStore(location)
        header = store.read_header() or {}
        row_arrays = list_row_arrays(header)
        try:
            arrays = wrap_zarr_group(open_node(location), location).list_arrays("")
        except InputError:
            if broken := [name for name in row_arrays if store.open_array(name) is None]:
                raise _make_damage_error(location, join_names(broken)) from None
            raise
        needed = row_arrays if needed is None else [name for name in needed if name in row_arrays]
        for name in dict.fromkeys(["labels", *needed]):
            # Every chunk of a result is written, so an absent one would be read as skipped rows.
            if name not in arrays or arrays[name].list_chunks().warnings:
                raise _make_damage_error(location, name)

        labels = arrays["labels"]
        report = header["report"]
        layout = Layout(
            name=header["input"]["name"],
            fingerprint=header["input"]["fingerprint"],
            conventions=Conventions.from_header(header),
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
        cls,
        location: Location,
        layers: Sequence[str] | None = None,
        cuts: Mapping[int, Array] | None = None,
        names: Sequence[str | None] | None = None,
    ) -> Self:
        """Open a result for `read_layers`. By default, each per-row array is a layer.

        `cuts` adds a layer for each level of the tree. It gives each leaf's label, and last a skipped row's.
        `names` stand in for the clusters' given names.
        """
        header = ResultStore(location).read_header() or {}
        cuts = cuts or {}
        layers = _check_layers(layers, list_row_arrays(header), location)
        needed = [ARRAY_BY_LAYER.get(layer, layer) for layer in layers]
        reader = cls.open(location, [*needed, _TOP_CLUSTERS, "leaves"] if cuts else [*needed, _TOP_CLUSTERS])

        chosen = []
        for layer, array in zip(layers, needed, strict=True):
            if layer == "certainty":
                chosen.append(Layer(array, [layer], lambda u: u.max(axis=1, keepdims=True)))
            elif layer == "name":
                report = header["report"] | ({"names": names} if names else {})
                name_by_label = np.array([*make_display_names(report), None])  # The label -1 takes the None.
                chosen.append(Layer(array, [layer], name_by_label.take))
            elif layer == MAP:
                chosen.append(Layer(MAP, ["map_x", "map_y"]))
            else:
                chosen.append(Layer(array, reader._name_columns(layer, array)))
        if _TOP_CLUSTERS in reader.row_arrays and any(layer.names[0].startswith("top1_") for layer in chosen):
            chosen.append(Layer(_TOP_CLUSTERS, reader._name_columns(_TOP_CLUSTERS, _TOP_CLUSTERS)))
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

    def get_coordinate(self, dim: str) -> StoredArray | None:
        """Return the coordinate array of a dimension, or None if it has none."""
        array = self.arrays.get(dim)
        return array if array is not None and array.dims == (dim,) and dim not in self.row_arrays else None

    def read_array(self, name: str, box: Box) -> Array:
        """Return a box of a per-row array, with the grid made flat."""
        array = self.arrays[name]
        row_shape = array.shape[len(box.shape) :]
        slices = (*box.slices, *(slice(0, length) for length in row_shape))
        return with_retries(array.read)(slices).reshape(box.size, *row_shape)

    # As layers

    @property
    def names(self) -> list[str]:
        """The names of all the layers' columns."""
        return [name for layer in self.layers for name in layer.names]

    @property
    def dtype(self) -> np.dtype[Any]:
        """A type that can hold every layer."""
        dtypes = [self.arrays[layer.array].dtype for layer in self.layers]
        if np.dtype(np.int64) in dtypes:  # A float32 would round a row's number.
            return np.dtype(np.float64)
        return np.dtype(np.int32 if all(dtype.kind in "biu" for dtype in dtypes) else np.float32)

    @property
    def row_bytes(self) -> int:
        """The size of one row of the arrays behind the layers."""
        return sum(self._count_row_bytes(layer.array) for layer in self.layers)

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
        return n_copies * blocks.rows * sum(map(self._count_row_bytes, self.row_arrays))

    def check_visible(self) -> None:
        self.labels.check_visible()

    def describe_grid(self, result: "zarr.Group") -> dict[str, Any]:
        others = {name: a for name, a in self.arrays.items() if name not in (*self.row_arrays, ROW_NAMES)}
        return Coordinates(others, self.labels.attrs.get("grid_mapping")).write(result)

    def _count_row_bytes(self, name: str) -> int:
        array = self.arrays[name]
        return array.dtype.itemsize * math.prod(array.shape[len(self.labels.shape) :])

    def _name_columns(self, layer: str, name: str) -> list[str]:
        array = self.arrays[name]
        row_shape = array.shape[len(self.labels.shape) :]
        if not row_shape:
            return [layer]
        stem = _COLUMN_STEMS.get(layer, layer)
        indices = range(math.prod(row_shape))
        if array.dims and array.dims[-1].rstrip("_") == "rank":
            return [f"top{i + 1}_{stem}" for i in indices]
        return [f"{stem}_{i}" for i in indices]


def make_display_names(report: dict[str, Any]) -> list[str]:
    """Return each cluster's name, or its number if it has none."""
    return [name or str(j) for j, name in enumerate(report.get("names") or [None] * report["n_clusters"])]


def _check_layers(layers: Sequence[str] | None, row_arrays: list[str], location: Location) -> list[str]:
    """Return those of the layers that the result has, and refuse any that it should have but lacks."""
    if layers is None:
        layer_by_array = {"labels": "label", "outlier_scores": "outlier_score", "leaves": "leaf"}
        return [layer_by_array.get(name, name) for name in row_arrays if name != _TOP_CLUSTERS]
    model_outputs = [name for name in row_arrays if name not in (*ARRAY_BY_LAYER.values(), _TOP_CLUSTERS)]
    known = [*ARRAY_BY_LAYER, "memberships", MAP, *model_outputs]
    for layer in layers:
        if layer == "duplicate_of" and layer not in known:
            raise InputError(
                f"{location} does not say which rows are duplicates. Run `bigfkc dedupe` on it first."
            )
        if layer not in known:
            raise unknown_name("layer", layer, known)
    if "memberships" in row_arrays:
        return list(layers)
    if "certainty" in layers or list(layers) == ["memberships"]:
        raise InputError(
            f"{location} was made with --top 0, and has no memberships. Predict again with more."
        )
    return [layer for layer in layers if layer != "memberships"]


def _make_damage_error(location: Location, names: str) -> InputError:
    return InputError(
        f"{location} has lost chunks or metadata of its {names}. "
        "Run the command that made it again, which mends it."
    )
