"""Choose the features, weights and coordinates among arrays that have named axes.

An input is either one array with an axis of features, or several variables of a group side by side. OME-Zarr
images and xarray objects are first described as such groups.
"""

import itertools
import posixpath
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from bigfkc.errors import InputError, join_names, unknown_name
from bigfkc.storage.dataset import with_weights
from bigfkc.storage.formats.arrays import (
    SPARSE_ENCODINGS,
    MemoryArray,
    Slices,
    StoredArray,
    Tree,
    get_netcdf_fill,
    get_origin,
    is_dask,
    wrap_array,
)
from bigfkc.storage.formats.cf_conventions import Coordinates, Packing, to_strings
from bigfkc.storage.formats.gridded import Variable, make_gridded_source
from bigfkc.storage.places.location import Location
from bigfkc.storage.source import Selection, Source, find_positions
from bigfkc.values import Array

_FEATURE_DIMS = {"band", "bands", "channel", "channels", "wavelength", "feature", "features", "variable"}
_SPATIAL_DIMS = {"x", "y", "lat", "lon", "latitude", "longitude"}
_CRS_ARRAYS = ("spatial_ref", "crs")
_DEFAULT_OME_AXES = "tczyx"  # OME-Zarr names no axes before version 0.3.


@dataclass(frozen=True, eq=False)
class ArrayGroup:
    """The arrays of one group, which refer to each other by name."""

    name: str
    arrays: dict[str, StoredArray]
    declared_coordinates: str = ""  # the group's own `coordinates` attribute

    @classmethod
    def from_tree(cls, tree: Tree, path: str) -> Self:
        return cls(tree.name, tree.list_arrays(path), str(tree.groups.get(path, {}).get("coordinates", "")))

    def list_data_variables(self) -> list[str]:
        """Return the names of the numeric arrays that are not there to describe others."""
        metadata = self._find_auxiliary() | self._find_referenced("bounds")
        for array in self.arrays.values():
            metadata.update(array.dims or ())
        return [name for name, a in self.arrays.items() if a.is_numeric and a.shape and name not in metadata]

    def read_labels(self, dim: str | None) -> list[str] | None:
        """Return a dimension's coordinate as text, or None if it has none."""
        array = self.arrays.get(dim or "")
        return to_strings(array.read_whole()) if array is not None and array.dims == (dim,) else None

    def find_coordinates(self, dims: Sequence[str], data: StoredArray) -> Coordinates:
        """Return the coordinates along these dimensions, and the CRS that `data` refers to."""
        names = {*dims, *self._find_auxiliary()}
        arrays = {
            name: array
            for name, array in self.arrays.items()
            if name in names and (array.dims or not array.shape) and set(array.dims or ()) <= set(dims)
        }
        # CF's long form is "utm: x y wgs84: lat lon". A mapping of the grid's own dimensions comes first.
        mappings = re.findall(r"([^\s:]+):?([^:]*?)(?=\s+\S+:|$)", str(data.attrs.get("grid_mapping", "")))
        mappings.sort(key=lambda mapping: set(mapping[1].split()).isdisjoint(dims))
        for name in (*(name for name, _ in mappings), *_CRS_ARRAYS):
            if name in self.arrays and name not in dims:
                # Only a mapping's attributes count, whatever its array holds.
                return Coordinates(arrays | {name: wrap_array(0, attrs=self.arrays[name].attrs)}, name)
        gdal_crs = data.attrs.get("_CRS")  # This is how GDAL writes Zarr.
        if isinstance(gdal_crs, dict) and "wkt" in gdal_crs:
            return Coordinates(arrays | {"crs": wrap_array(0, attrs={"crs_wkt": gdal_crs["wkt"]})}, "crs")
        return Coordinates(arrays)

    def _find_auxiliary(self) -> set[str]:
        """Return the names of the auxiliary coordinates and the grid mappings."""
        crs_arrays = {name for name in _CRS_ARRAYS if name in self.arrays}
        referenced = self._find_referenced("coordinates") | self._find_referenced("grid_mapping")
        return {*self.declared_coordinates.split(), *referenced, *crs_arrays}

    def _find_referenced(self, attribute: str) -> set[str]:
        """Return the names that any array lists in this attribute."""
        texts = (str(array.attrs.get(attribute, "")) for array in self.arrays.values())
        return {name.rstrip(":") for text in texts for name in text.split()}


def make_array_source(
    array: StoredArray,
    selection: Selection,
    group: ArrayGroup | None = None,
    *,
    labels: Sequence[str] | None = None,
    weights: StoredArray | None = None,
) -> Source:
    """Return the rows of one array, whose features lie along one axis and may be named by `labels`.

    `weights` is the array that the selection names. Without it, the selection's weights are a feature.
    """
    group = group or ArrayGroup(array.name, {})
    axis, notes, warnings = _choose_feature_axis(array, selection.feature_dim)
    variable = Variable.from_array(array, axis)
    dims = array.dims and tuple(dim for i, dim in enumerate(array.dims) if i != axis)
    if array.dims and axis is not None:
        labels = labels or group.read_labels(array.dims[axis])
    weight_variable = None if weights is None else _align_to_grid(weights, dims, variable.grid)
    names = labels or list(map(str, variable.features if selection.columns or selection.weights else ()))
    chosen = None if selection.columns is None else find_positions(selection.columns, names)
    if selection.weights is not None and weights is None:
        (weight_position,) = find_positions([selection.weights], names, "weights column")
        weight_variable = variable.select_features([weight_position])
        chosen = chosen or [position for position in variable.features if position != weight_position]
        if not chosen:
            raise InputError(f"{array.name} has only the column of weights. Give it features too.")
    if chosen:
        variable = variable.select_features(chosen)
        labels = labels and [labels[position] for position in chosen]
    source = make_gridded_source(
        [variable],
        group.find_coordinates(dims, array) if dims else None,
        name=array.name,
        dims=dims,
        feature_names=tuple(labels) if labels else None,
        notes=notes,
        warnings=warnings,
    )
    return attach_weights(source, weight_variable)


def attach_weights(source: Source, weights: Variable | StoredArray | None) -> Source:
    if weights is None:
        return source
    weights = weights if isinstance(weights, Variable) else Variable.from_array(weights, None)
    grid = source.layout.grid if None in weights.axes else weights.grid
    return with_weights(source, make_gridded_source([weights], name="weights", grid=grid))


def _align_to_grid(
    array: StoredArray, dims: Sequence[str] | None, grid: tuple[int, ...], feature_dim: str | None = None
) -> Variable:
    """Return the array with its axes in the grid's order, repeated along those that it lacks."""
    if dims and array.dims and set(array.dims) <= {*dims, feature_dim}:
        axes = [array.dims.index(dim) if dim in array.dims else None for dim in dims]
        feature_axis = array.dims.index(feature_dim) if feature_dim in array.dims else None
        if all(axis is None or array.shape[axis] == length for axis, length in zip(axes, grid, strict=True)):
            return Variable.from_array(array, feature_axis, axes)
    elif array.shape == grid and not (dims and array.dims):
        return Variable.from_array(array, None)
    array_shape = dict(zip(array.dims, array.shape, strict=True)) if array.dims else array.shape
    grid_shape = dict(zip(dims, grid, strict=True)) if dims else grid
    raise InputError(
        f"{array.name} has the shape {array_shape}, but the rows have the shape {grid_shape}. "
        "Choose arrays on one grid with --columns and --weights."
    )


def _choose_feature_axis(
    array: StoredArray, wanted: str | None
) -> tuple[int | None, tuple[str, ...], tuple[str, ...]]:
    """Return the axis, or None if the array is one feature, and the notes and warnings about the choice."""
    ndim = len(array.shape)
    dims = array.dims or ()
    if wanted is not None:
        by_number = {str(number): number % ndim for number in range(-ndim, ndim)}
        axes = by_number | {dim: axis for axis, dim in enumerate(dims)}
        if str(wanted) not in axes:
            raise unknown_name("dimension", str(wanted), dims or map(str, range(ndim)))
        if ndim == 1:
            raise InputError(f"{array.name} has one axis, which must be the rows. Leave --feature-dim out.")
        return axes[str(wanted)], (), ()
    if ndim < 2 or array.feature_dim == "":
        return None, (), ()
    if not dims:
        return ndim - 1, (), ()
    usual_names = {array.feature_dim.lower()} if array.feature_dim else _FEATURE_DIMS
    if {"y", "x"} <= set(dims):
        usual_names = usual_names | {"c"}
    axis = next((i for i in reversed(range(ndim)) if dims[i].lower() in usual_names), ndim - 1)
    message = f"The features lie along the dimension {dims[axis]!r}; --feature-dim chooses another"
    if dims[axis].lower() in _SPATIAL_DIMS:
        name = posixpath.basename(array.name.partition(" in ")[0]).removeprefix("the variable ")
        return axis, (), (f"{message}, and --columns {name} makes each cell a row.",)
    return axis, (f"{message}.",), ()


def make_group_source(tree: Tree, selection: Selection) -> Source:
    """Return the rows of the array, or of the group's variables, that the selection names in a tree."""
    path = tree.resolve_links((selection.array or "").strip("/"))
    requested = [name.partition("[")[0] for name in (*(selection.columns or ()), selection.weights) if name]
    tree.require_readable(*requested, *(posixpath.join(path, name) for name in requested))
    if path in tree.arrays or tree.encoding(path) in SPARSE_ENCODINGS:
        return _open_member(tree, path, selection)
    if path not in tree.groups:
        tree.require_readable(path)
    source = _open_group(tree, path, selection)
    warnings = [
        f"{member} in {tree.name} cannot be read ({cause}), and is left out."
        for member, cause in tree.unreadable.items()
        if posixpath.dirname(member) == path and not selection.columns
    ]
    return source.with_layout(warnings=(*source.layout.warnings, *warnings))


def _open_group(tree: Tree, path: str, selection: Selection) -> Source:
    """Open a group's only candidate array, or else its variables side by side."""
    if path and path not in tree.groups:
        raise unknown_name("array", path, tree.list_matrices())
    group = ArrayGroup.from_tree(tree, path)
    weights_path = _find_weights_path(tree, path, selection)
    prefix = path and f"{path}/"
    matrices = [name for name in tree.list_matrices() if name.startswith(prefix) and name != weights_path]
    variables = {posixpath.join(path, name): group.arrays[name] for name in group.list_data_variables()}
    variables.pop(weights_path or "", None)
    images = _find_images(tree, path)
    if images:
        variables = {}
    all_have_dims = bool(variables) and all(array.dims for array in variables.values())
    candidates = images or list(variables if all_have_dims else dict.fromkeys([*variables, *matrices]))
    if not candidates:
        tree.require_readable(*tree.unreadable)
        contents = join_names(map(tree.describe, tree.arrays)) or "nothing"
        raise InputError(f"{tree.name} has no numeric array to cluster. It holds: {contents}.")
    requested = {name.partition("[")[0] for name in selection.columns or ()}
    columns_name_variables = not images and not requested.isdisjoint(group.arrays)
    if len(candidates) == 1 and not columns_name_variables:
        source = _open_member(tree, candidates[0], selection)
        note = f"Using the array {tree.describe(candidates[0])}."
        return source.with_layout(notes=(note, *source.layout.notes))
    grids = {frozenset(array.dims or ()) - {selection.feature_dim} for array in variables.values()}
    share_one_grid = all_have_dims and len(grids) == 1
    if not share_one_grid and not (selection.columns and variables):
        raise InputError(
            f"{tree.name} holds several arrays: {join_names(map(tree.describe, candidates))}. "
            "Choose one with --array, or several of one shape with --columns."
        )
    if selection.weights is not None and weights_path is None:
        raise unknown_name("array of weights", selection.weights, matrices)
    return _join_variables(group, selection, tree.arrays.get(weights_path or ""))


def _open_member(tree: Tree, path: str, selection: Selection) -> Source:
    """Open one dense array or sparse matrix of a tree."""
    tree.require_readable(path)
    parent = posixpath.dirname(path)
    group = ArrayGroup.from_tree(tree, parent)
    weights = tree.arrays.get(_find_weights_path(tree, parent, selection) or "")
    array = tree.arrays.get(path)
    others = [other for other in tree.list_matrices() if other != path]
    if selection.weights and not weights:
        # The weights may be one of a dense array's features, by number or by label.
        must_be_feature = array and (selection.weights.isdigit() or not others)
        dims = (array and array.dims) or ()
        labels = (label for dim in dims for label in group.read_labels(dim) or ())
        if not must_be_feature and selection.weights not in labels:
            raise unknown_name("array of weights", selection.weights, others)
    if array:
        return make_array_source(array, selection, group, weights=weights)
    from bigfkc.storage.formats.sparse import open_sparse

    return attach_weights(open_sparse(tree, path, selection, None), weights)


def _join_variables(group: ArrayGroup, selection: Selection, weights: StoredArray | None) -> Source:
    """Return rows in which each array is one feature, or several if it has the feature dimension."""
    feature_dim = selection.feature_dim
    available = _list_features(group, feature_dim)
    names = [name for name in group.list_data_variables() if group.arrays[name] is not weights]
    if selection.columns is not None:
        known = list(dict.fromkeys([*group.list_data_variables(), *available]))
        names = [known[position] for position in find_positions(selection.columns, known, "variable")]
    features = []
    for name in names:
        if name in available:
            features.append(name)
        else:  # A variable's name stands for all of its features.
            features += [feature for feature, (owner, _) in available.items() if owner == name]
    arrays = [group.arrays[available[feature][0]] for feature in features]

    # The array with the most dimensions defines the grid.
    template = max(arrays, key=lambda array: len(set(array.dims or array.shape) - {feature_dim}))
    lengths = dict(zip(template.dims or (), template.shape, strict=False))
    dims = tuple(dim for dim in lengths if dim != feature_dim)
    grid = tuple(lengths[dim] for dim in dims) or template.shape
    variables = []
    for owner, run in itertools.groupby((available[name] for name in features), key=lambda pair: pair[0]):
        variable = _align_to_grid(group.arrays[owner], dims, grid, feature_dim)
        variables.append(variable.select_features([position for _, position in run]))
    note = f"Using the variables {join_names(names)}; --columns chooses others."
    source = make_gridded_source(
        variables,
        group.find_coordinates(dims, template) if dims else None,
        name=group.name,
        grid=grid,
        dims=dims or None,
        feature_names=tuple(features),
        default_scale="standard" if len({id(array) for array in arrays}) > 1 else "none",
        notes=() if selection.columns else (note,),
    )
    return attach_weights(source, weights and _align_to_grid(weights, dims, grid))


def _list_features(group: ArrayGroup, feature_dim: str | None) -> dict[str, tuple[str, int]]:
    """Return each possible feature's variable and its position in that, by the feature's name."""
    all_dims = dict.fromkeys(dim for array in group.arrays.values() for dim in array.dims or ())
    if feature_dim is not None and feature_dim not in all_dims:
        raise unknown_name("dimension", feature_dim, all_dims)
    features: dict[str, tuple[str, int]] = {}
    for name, array in group.arrays.items():
        if array.dims and feature_dim in array.dims and name != feature_dim:
            labels = group.read_labels(feature_dim) or range(array.shape[array.dims.index(feature_dim)])
            features |= {f"{name}[{label}]": (name, position) for position, label in enumerate(labels)}
        elif array.is_numeric and array.shape:
            features[name] = (name, 0)
    return features


def _find_weights_path(tree: Tree, group: str, selection: Selection) -> str | None:
    """Return the path of the array of weights, which is sought in the group and then from the root."""
    name = (selection.weights or "").strip("/")
    paths = map(tree.resolve_links, (posixpath.join(group, name), name))
    return next((path for path in paths if path in tree.arrays), None)


def _find_images(tree: Tree, group: str) -> list[str]:
    """Return the finest level of the group's own image, or else of those below it except label images."""
    if group in tree.images:
        return [tree.images[group]]
    below = {name: level for name, level in tree.images.items() if name.startswith(group and f"{group}/")}
    return [level for name, level in below.items() if "labels" not in name[len(group) :].split("/")]


def annotate_ome_images(tree: Tree) -> None:
    """Give each level of each OME-Zarr image its axes and channel names, and record the finest level.

    An image is a pyramid of arrays, whose group names their axes and channels.
    """
    for group, attrs in tree.groups.items():
        ome = attrs.get("ome", attrs)
        try:
            image = ome["multiscales"][0]
            levels = [posixpath.join(group, level["path"]) for level in image["datasets"]]
            axes = [{"name": a} if isinstance(a, str) else a for a in image.get("axes", _DEFAULT_OME_AXES)]
            dims = tuple(axis["name"] for axis in axes)
        except (KeyError, IndexError, TypeError, AttributeError):
            continue  # Other conventions use the name `multiscales` too.
        channel_dim = next((a["name"] for a in axes if a.get("type", a["name"]) in ("channel", "c")), "")
        for path in levels:
            if path not in tree.arrays or len(tree.arrays[path].shape) != len(dims):
                continue
            tree.images[group] = levels[0]
            tree.arrays[path] = replace(tree.arrays[path], dims=dims, feature_dim=channel_dim)
            if channel_dim:
                names = _read_channel_names(ome)
                if len(names) == tree.arrays[path].shape[dims.index(channel_dim)]:
                    labels_path = posixpath.join(posixpath.dirname(path), channel_dim)
                    tree.arrays.setdefault(labels_path, wrap_array(names, dims=(channel_dim,)))


def find_parent_image(array: Location) -> Location | None:
    """Return the OME-Zarr image of which this Zarr array is a level, or None."""
    folder, _, name = array.url.rpartition("/")
    if not re.fullmatch(r"s?\d{1,2}", name):
        return None
    parent = type(array)(folder)
    is_image = any(b'"multiscales"' in (parent.get(key) or b"") for key in (".zattrs", "zarr.json"))
    return parent if is_image else None


def _read_channel_names(ome: dict[str, Any]) -> list[str]:
    names = [channel.get("label") for channel in (ome.get("omero") or {}).get("channels", ())]
    return names if all(names) and len(set(names)) == len(names) else []


@dataclass(frozen=True, eq=False, kw_only=True)
class _XarrayVariable(MemoryArray):
    """A variable that is sliced before it is loaded, so that a lazily opened file is never read whole."""

    def read(self, slices: Slices) -> Array:
        return np.asarray(self._slice(slices).values)

    def part(self, slices: Slices) -> StoredArray:
        return replace(self, data=self._slice(slices).compute(), origin=get_origin(slices))

    def scratch_bytes(self, wanted: int, decoded: int, chunk: int) -> int:
        return wanted + 2 * chunk


def wrap_xarray(dataset: Any, name: str) -> Tree:
    """Return an xarray Dataset as a tree of arrays."""
    arrays = {str(key): _wrap_variable(str(key), variable) for key, variable in dataset.variables.items()}
    return Tree(name, arrays, {"": {"coordinates": " ".join(map(str, dataset.coords))}})


def _wrap_variable(name: str, variable: Any) -> StoredArray:
    from xarray.conventions import encode_cf_variable

    grid_mapping = variable.attrs.get("grid_mapping") or variable.encoding.get("grid_mapping")
    may_be_cftime = variable.dtype.kind == "O" and variable.ndim == 1 and variable.size > 0
    if variable.dtype.kind in "Mm" or (may_be_cftime and hasattr(variable.values[0], "calendar")):
        variable = encode_cf_variable(variable.to_base_variable().compute(), name=name)
    attrs = {key: value for key, value in variable.attrs.items() if not str(key).startswith("valid_")}
    attrs |= _unpack_valid_range(name, variable)
    if grid_mapping:
        attrs["grid_mapping"] = grid_mapping
    fields = {"dims": tuple(map(str, variable.dims)), "attrs": attrs, "default_fill": _unpack_fill(variable)}
    if variable.chunks is not None and is_dask(variable.data):
        return wrap_array(variable.data, f"the variable {name}", **fields)
    preferred_chunks = variable.encoding.get("preferred_chunks", {})
    return _XarrayVariable(
        name=f"the variable {name}",
        shape=variable.shape,
        dtype=variable.dtype if isinstance(variable.dtype, np.dtype) else np.dtype(object),
        chunks=tuple(preferred_chunks.get(dim, 1) for dim in variable.dims),
        data=variable,
        origin=(0,) * variable.ndim,
        **fields,
    )


def _unpack_valid_range(name: str, variable: Any) -> dict[str, Any]:
    """Return the valid range in the units of the values, which xarray has unpacked without applying it.

    Arithmetic keeps the attributes but drops the encoding, and the range then no longer holds.
    """
    if "dtype" not in variable.encoding or variable.dtype.kind not in "iuf":
        return {}
    limits = {key: value for key, value in variable.attrs.items() if str(key).startswith("valid_")}
    stored_type = np.dtype(variable.encoding["dtype"])
    packing = Packing.from_attrs(limits | variable.encoding, stored_type, name) if limits else None
    if packing is None or packing.valid_range is None:
        return {}
    low, high = packing.valid_range
    if variable.dtype.kind == "f":
        margin = 0 if stored_type.kind == "f" else 0.5  # for the rounding of unpacked integers
        ends = np.array([low - margin, high + margin], np.float64)
        low, high = sorted(Packing(ends.dtype, scale=packing.scale, offset=packing.offset).unpack(ends))
    return {"valid_min": low, "valid_max": high}


def _unpack_fill(variable: Any) -> Any:
    """Return NetCDF's default fill, or None. xarray leaves it among the values, and unpacks it like them."""
    encoding = variable.encoding
    declares_fill = "_FillValue" in encoding or "_FillValue" in variable.attrs
    if "source" not in encoding or declares_fill or variable.dtype.kind not in "iuf":
        return None
    fill = get_netcdf_fill(np.dtype(encoding.get("dtype", variable.dtype)))
    if fill is None:
        return None
    unpacked = np.array(fill).astype(variable.dtype)
    unpacked *= encoding.get("scale_factor", unpacked.dtype.type(1))
    unpacked += encoding.get("add_offset", unpacked.dtype.type(0))
    return unpacked.item()
