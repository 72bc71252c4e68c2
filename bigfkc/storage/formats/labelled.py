"""The reader of one array: its axis of features, its weights and its coordinates.

MERGED storage.formats.grids.groups: The reader of a group of arrays: one of its members, or several variables side by side.

MERGED storage.formats.grids.ome: OME-Zarr: an image is a pyramid of arrays, whose group names their axes and channels.

MERGED storage.formats.grids.xarray_objects: xarray's Dataset and DataArray as a tree of arrays.
"""

import itertools
import posixpath
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from bigfkc.errors import InputError, listing, unknown_name
from bigfkc.storage.dataset import with_weights
from bigfkc.storage.formats.arrays import (
    SPARSE_ENCODINGS,
    MemoryArray,
    Slices,
    StoredArray,
    Tree,
    is_dask,
    memory_array,
    netcdf_fill,
)
from bigfkc.storage.formats.cf_conventions import Coordinates, as_text
from bigfkc.storage.formats.gridded import Variable, gridded_source
from bigfkc.storage.places.location import Location
from bigfkc.storage.source import Selection, Source, positions
from bigfkc.values import Array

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


def group_source(tree: Tree, selection: Selection) -> Source:
    group = tree.resolved((selection.array or "").strip("/"))
    asked = [name.partition("[")[0] for name in (*(selection.columns or ()), selection.weights) if name]
    tree.require_readable(*asked, *(posixpath.join(group, name) for name in asked))
    if group in tree.arrays or tree.encoding(group) in SPARSE_ENCODINGS:
        return _member_source(tree, group, selection)
    if group not in tree.groups:
        tree.require_readable(group)
    source = _chosen_source(tree, group, selection)
    lost = [
        f"{path} in {tree.name} cannot be read ({cause}), and is left out."
        for path, cause in tree.unreadable.items()
        if posixpath.dirname(path) == group and not selection.columns
    ]
    return source.described(warnings=(*source.layout.warnings, *lost))


def _chosen_source(tree: Tree, group: str, selection: Selection) -> Source:
    if group and group not in tree.groups:
        raise unknown_name("array", group, tree.matrices())
    siblings, weights = _siblings(tree, group), _weights_path(tree, group, selection)
    below = [path for path in tree.matrices() if path.startswith(group and f"{group}/") and path != weights]
    variables = {posixpath.join(group, name): siblings.arrays[name] for name in siblings.data_variables()}
    variables.pop(weights or "", None)
    named = bool(variables) and all(array.dims for array in variables.values())
    candidates = list(variables if named else dict.fromkeys([*variables, *below]))
    if images := _images(tree, group):
        candidates, variables, named = images, {}, False
    if not candidates:
        tree.require_readable(*tree.unreadable)
        held = listing(map(tree.describe, tree.arrays)) or "nothing"
        raise InputError(f"{tree.name} has no numeric array to cluster. It holds: {held}.")
    owners = {name.partition("[")[0] for name in selection.columns or ()}
    names_variables = not images and not owners.isdisjoint(siblings.arrays)
    if len(candidates) == 1 and not names_variables:
        source = _member_source(tree, candidates[0], selection)
        return source.described(
            notes=(f"Using the array {tree.describe(candidates[0])}.", *source.layout.notes)
        )
    grids = {frozenset(array.dims or ()) - {selection.feature_dim} for array in variables.values()}
    if not (named and len(grids) == 1) and not (selection.columns and variables):
        raise InputError(
            f"{tree.name} holds several arrays: {listing(map(tree.describe, candidates))}. "
            "Choose one with --array, or several of one shape with --columns."
        )
    if selection.weights is not None and weights is None:
        raise unknown_name("array of weights", selection.weights, below)
    return variables_source(siblings, selection, tree.arrays.get(weights or ""))


def variables_source(siblings: Siblings, selection: Selection, weights: StoredArray | None) -> Source:
    """Each array is one feature, or several if it has the feature dimension."""
    along, offered = selection.feature_dim, _features(siblings, selection.feature_dim)
    names = [name for name in siblings.data_variables() if siblings.arrays[name] is not weights]
    if selection.columns is not None:
        known = list(dict.fromkeys([*siblings.data_variables(), *offered]))
        names = [known[position] for position in positions(selection.columns, known, "variable")]
    # A variable's name stands for all of its features.
    chosen = [k for name in names for k in ([name] if name in offered else _of_variable(name, offered))]
    arrays = [siblings.arrays[offered[name][0]] for name in chosen]
    fullest = max(arrays, key=lambda array: len(set(array.dims or array.shape) - {along}))
    lengths = {dim: n for dim, n in zip(fullest.dims or (), fullest.shape, strict=False) if dim != along}
    dims, grid = tuple(lengths) or None, tuple(lengths.values()) or fullest.shape
    source = gridded_source(
        [
            on_grid(siblings.arrays[owner], dims, grid, along).taking([position for _, position in run])
            for owner, run in itertools.groupby(map(offered.__getitem__, chosen), key=lambda pair: pair[0])
        ],
        siblings.coordinates(dims, fullest) if dims else None,
        name=siblings.name,
        grid=grid,
        dims=dims,
        feature_names=tuple(chosen),
        default_scale="standard" if len({id(array) for array in arrays}) > 1 else "none",
        notes=()
        if selection.columns
        else (f"Using the variables {listing(names)}; --columns chooses others.",),
    )
    return weighted_by(source, weights and on_grid(weights, dims, grid))


def _images(tree: Tree, group: str) -> list[str]:
    """The finest level of the group's own image, or else of those below it, without their label images."""
    if group in tree.images:
        return [tree.images[group]]
    below = {name: level for name, level in tree.images.items() if name.startswith(group and f"{group}/")}
    return [level for name, level in below.items() if "labels" not in name[len(group) :].split("/")]


def _member_source(tree: Tree, path: str, selection: Selection) -> Source:
    tree.require_readable(path)
    group = posixpath.dirname(path)
    siblings, weights = _siblings(tree, group), tree.arrays.get(_weights_path(tree, group, selection) or "")
    array, others = tree.arrays.get(path), [other for other in tree.matrices() if other != path]
    if selection.weights and not weights and not (array and (selection.weights.isdigit() or not others)):
        labels = (label for dim in (array and array.dims) or () for label in siblings.labels(dim) or ())
        if selection.weights not in labels:
            raise unknown_name("array of weights", selection.weights, others)
    if array:
        return array_source(array, selection, siblings, weights=weights)
    from bigfkc.storage.formats.sparse import sparse_source

    return weighted_by(sparse_source(tree, path, selection, None), weights)


def _features(siblings: Siblings, feature_dim: str | None) -> dict[str, tuple[str, int]]:
    """Each feature's name, with its variable and its position in that."""
    all_dims = dict.fromkeys(dim for array in siblings.arrays.values() for dim in array.dims or ())
    if feature_dim is not None and feature_dim not in all_dims:
        raise unknown_name("dimension", feature_dim, all_dims)
    offered: dict[str, tuple[str, int]] = {}
    for name, array in siblings.arrays.items():
        if array.dims and feature_dim in array.dims and name != feature_dim:
            labels = siblings.labels(feature_dim) or range(array.shape[array.dims.index(feature_dim)])
            offered |= {f"{name}[{label}]": (name, position) for position, label in enumerate(labels)}
        elif array.is_numeric and array.shape:
            offered[name] = (name, 0)
    return offered


def _of_variable(name: str, offered: dict[str, tuple[str, int]]) -> list[str]:
    return [feature for feature, (owner, _) in offered.items() if owner == name]


def _siblings(tree: Tree, group: str) -> Siblings:
    return Siblings(tree.name, tree.inside(group), str(tree.groups.get(group, {}).get("coordinates", "")))


def _weights_path(tree: Tree, group: str, selection: Selection) -> str | None:
    name = (selection.weights or "").strip("/")
    return next(
        (p for p in map(tree.resolved, (posixpath.join(group, name), name)) if p in tree.arrays), None
    )


FIRST_AXES = "tczyx"  # of the versions before 0.3, which name none


def name_images(tree: Tree) -> None:
    """Give each level its axes and channel names, and note the finest level of each image."""
    for group, attrs in tree.groups.items():
        ome = attrs.get("ome", attrs)
        try:
            image = ome["multiscales"][0]
            levels = [posixpath.join(group, level["path"]) for level in image["datasets"]]
            axes = [
                {"name": axis} if isinstance(axis, str) else axis for axis in image.get("axes", FIRST_AXES)
            ]
            dims = tuple(axis["name"] for axis in axes)
        except (KeyError, IndexError, TypeError, AttributeError):
            continue  # other conventions use the name `multiscales` too
        channel = next((a["name"] for a in axes if a.get("type", a["name"]) in ("channel", "c")), "")
        found = [path for path in levels if path in tree.arrays and len(tree.arrays[path].shape) == len(dims)]
        for path in found:
            array = tree.arrays[path] = replace(tree.arrays[path], dims=dims, feature_dim=channel)
            if channel and len(names := _channel_names(ome)) == array.shape[dims.index(channel)]:
                beside = posixpath.join(posixpath.dirname(path), channel)
                tree.arrays.setdefault(beside, memory_array(names, dims=(channel,)))
        if found:
            tree.images[group] = levels[0]


def image_above(array: Location) -> Location | None:
    """The image of which this Zarr array is a level, if it is one."""
    folder, _, name = array.url.rpartition("/")
    if not re.fullmatch(r"s?\d{1,2}", name):
        return None
    parent = type(array)(folder)
    return (
        parent
        if any(b'"multiscales"' in (parent.get(key) or b"") for key in (".zattrs", "zarr.json"))
        else None
    )


def _channel_names(ome: dict[str, Any]) -> list[str]:
    names = [channel.get("label") for channel in (ome.get("omero") or {}).get("channels", ())]
    return names if all(names) and len(set(names)) == len(names) else []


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
