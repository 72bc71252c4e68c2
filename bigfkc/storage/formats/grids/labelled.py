"""The reader of one array: its axis of features, its weights and its coordinates."""

import posixpath
import re
from collections.abc import Sequence
from dataclasses import dataclass

from bigfkc.errors import InputError, unknown_name
from bigfkc.storage.dataset import with_weights
from bigfkc.storage.formats.arrays.memory import memory_array
from bigfkc.storage.formats.arrays.stored import StoredArray
from bigfkc.storage.formats.columns import positions
from bigfkc.storage.formats.grids.coordinates import Coordinates, as_text
from bigfkc.storage.formats.grids.gridded import gridded_source
from bigfkc.storage.formats.grids.variable import Variable
from bigfkc.storage.source import Selection, Source

FEATURE_DIMS = {"band", "bands", "channel", "channels", "wavelength", "feature", "features", "variable"}
SPATIAL_DIMS = {"x", "y", "lat", "lon", "latitude", "longitude"}


@dataclass(frozen=True, eq=False)
class Siblings:
    """The arrays of one group, which refer to each other by name."""

    name: str
    arrays: dict[str, StoredArray]
    declared_coordinates: str = ""

    def data_variables(self) -> list[str]:
        """Numeric arrays that are not there to describe others."""
        describing = self._auxiliary() | self._named_in("bounds")
        for array in self.arrays.values():
            describing.update(array.dims or ())
        return [k for k, a in self.arrays.items() if a.is_numeric and a.shape and k not in describing]

    def labels(self, dim: str | None) -> list[str] | None:
        array = self.arrays.get(dim or "")
        return as_text(array.whole()) if array is not None and array.dims == (dim,) else None

    def coordinates(self, dims: Sequence[str], of: StoredArray) -> Coordinates:
        names = {*dims, *self._auxiliary()}
        found = {k: a for k, a in self.arrays.items() if k in names and set(a.dims or ()) <= set(dims)}
        found = {name: array for name, array in found.items() if array.dims or not array.shape}
        # CF's long form is "utm: x y wgs84: lat lon". Only the attributes count, whatever the array holds.
        linked = re.findall(r"([^\s:]+):?([^:]*?)(?=\s+\S+:|$)", str(of.attrs.get("grid_mapping", "")))
        linked.sort(key=lambda link: set(link[1].split()).isdisjoint(dims))
        for name in (*(name for name, _ in linked), "spatial_ref", "crs"):
            if name in self.arrays and name not in dims:
                return Coordinates(found | {name: memory_array(0, attrs=self.arrays[name].attrs)}, name)
        if isinstance(crs := of.attrs.get("_CRS"), dict) and "wkt" in crs:  # as GDAL writes Zarr
            return Coordinates(found | {"crs": memory_array(0, attrs={"crs_wkt": crs["wkt"]})}, "crs")
        return Coordinates(found)

    def _auxiliary(self) -> set[str]:
        scalars = {name for name in ("spatial_ref", "crs") if name in self.arrays}
        linked = self._named_in("coordinates") | self._named_in("grid_mapping")
        return {*self.declared_coordinates.split(), *linked, *scalars}

    def _named_in(self, attribute: str) -> set[str]:
        texts = (str(array.attrs.get(attribute, "")) for array in self.arrays.values())
        return {name.rstrip(":") for text in texts for name in text.split()}


def array_source(
    array: StoredArray,
    selection: Selection,
    siblings: Siblings | None = None,
    *,
    labels: Sequence[str] | None = None,
    weights: StoredArray | None = None,
) -> Source:
    """One array, with its features along one axis. `weights` is the array that the selection names."""
    siblings = siblings or Siblings(array.name, {})
    axis, notes, warnings = _feature_axis(array, selection.feature_dim)
    variable = Variable.of(array, axis)
    dims = array.dims and tuple(dim for i, dim in enumerate(array.dims) if i != axis)
    if array.dims and axis is not None:
        labels = labels or siblings.labels(array.dims[axis])
    weighing = None if weights is None else on_grid(weights, dims, variable.grid)
    known = labels or list(map(str, variable.features if selection.columns or selection.weights else ()))
    picks = None if selection.columns is None else positions(selection.columns, known)
    if selection.weights is not None and weights is None:
        column = positions([selection.weights], known, "weights column")
        weighing = variable.taking(column)
        if not (picks := picks or [position for position in variable.features if position != column[0]]):
            raise InputError(f"{array.name} has only the column of weights. Give it features too.")
    if picks:
        variable, labels = variable.taking(picks), labels and [labels[position] for position in picks]
    source = gridded_source(
        [variable],
        siblings.coordinates(dims, array) if dims else None,
        name=array.name,
        dims=dims,
        feature_names=tuple(labels) if labels else None,
        notes=notes,
        warnings=warnings,
    )
    return weighted_by(source, weighing)


def weighted_by(source: Source, weights: Variable | StoredArray | None) -> Source:
    if weights is None:
        return source
    weights = weights if isinstance(weights, Variable) else Variable.of(weights, None)
    grid = source.layout.grid if None in weights.axes else weights.grid
    return with_weights(source, gridded_source([weights], name="weights", grid=grid))


def on_grid(
    array: StoredArray, dims: Sequence[str] | None, grid: tuple[int, ...], feature_dim: str | None = None
) -> Variable:
    """The array with its axes in the grid's order, repeated along those that it lacks."""
    if dims and array.dims and set(array.dims) <= {*dims, feature_dim}:
        axes = [array.dims.index(dim) if dim in array.dims else None for dim in dims]
        axis = array.dims.index(feature_dim) if feature_dim in array.dims else None
        if all(a is None or array.shape[a] == length for a, length in zip(axes, grid, strict=True)):
            return Variable.of(array, axis, axes)
    elif array.shape == grid and not (dims and array.dims):
        return Variable.of(array, None)
    ours = dict(zip(array.dims, array.shape, strict=True)) if array.dims else array.shape
    theirs = dict(zip(dims, grid, strict=True)) if dims else grid
    raise InputError(
        f"{array.name} has the shape {ours}, but the rows have the shape {theirs}. "
        "Choose arrays on one grid with --columns and --weights."
    )


def _feature_axis(
    array: StoredArray, wanted: str | None
) -> tuple[int | None, tuple[str, ...], tuple[str, ...]]:
    """The axis, with the notes and the warnings about choosing it."""
    rank, dims = len(array.shape), array.dims or ()
    if wanted is not None:
        numbered = {str(number): number % rank for number in range(-rank, rank)}
        axes = numbered | {dim: axis for axis, dim in enumerate(dims)}
        if str(wanted) not in axes:
            raise unknown_name("dimension", str(wanted), dims or map(str, range(rank)))
        if rank == 1:
            raise InputError(f"{array.name} has one axis, which must be the rows. Leave --feature-dim out.")
        return axes[str(wanted)], (), ()
    if rank < 2 or array.feature_dim == "":
        return None, (), ()
    if not dims:
        return rank - 1, (), ()
    usual = {array.feature_dim.lower()} if array.feature_dim else FEATURE_DIMS
    usual = usual | {"c"} if {"y", "x"} <= set(dims) else usual
    axis = next((i for i in reversed(range(rank)) if dims[i].lower() in usual), rank - 1)
    said = f"The features lie along the dimension {dims[axis]!r}; --feature-dim chooses another"
    if dims[axis].lower() in SPATIAL_DIMS:
        name = posixpath.basename(array.name.partition(" in ")[0]).removeprefix("the variable ")
        return axis, (), (f"{said}, and --columns {name} makes each cell a row.",)
    return axis, (f"{said}.",), ()
