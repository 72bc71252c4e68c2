"""Choosing the reader for an input, and adding what works alike for every format.

To add a format, teach `formats/recognise.py` to recognise it. If it holds plain arrays, return a
`StoredArray`, or a `Tree` of them, from `open_container`. Otherwise write a `Source` (see `source.py`), and
open it in `_open_path`, or in `_open_object` if it is an object in memory.
Import the reader inside its branch, so that its library is loaded only when it is used.
"""

import os
from dataclasses import replace
from typing import Any

import numpy as np
import zarr

from bigfkc.errors import InputError
from bigfkc.storage.dataset import with_missing_values, with_weights
from bigfkc.storage.formats.annotated import (
    add_sparse,
    extract_subtree,
    find_nested_anndata,
    open_anndata,
    refuse_cell_ranger,
    upgrade_anndata_layout,
    wrap_anndata,
)
from bigfkc.storage.formats.arrays import StoredArray, Tree, wrap_array
from bigfkc.storage.formats.gridded import Variable, make_gridded_source
from bigfkc.storage.formats.labelled import (
    annotate_ome_images,
    find_parent_image,
    make_array_source,
    make_group_source,
)
from bigfkc.storage.formats.recognise import StoredInput, is_named_like_array, recognise
from bigfkc.storage.formats.zarr_arrays import locate_node, open_node, wrap_zarr_array, wrap_zarr_group
from bigfkc.storage.parts import InputPart, cut_window, get_whole_input
from bigfkc.storage.places.location import Location, locate
from bigfkc.storage.source import Conventions, Selection, Source, find_positions

_DEFAULT_VARIABLE = "values"  # for an xarray.DataArray with no usable name


def open_source(data: Any, selection: Selection | None = None, *, weights: Any = None) -> Source:
    """Open a path, a URL, an object in memory, or a part of one. `weights` is an array, and not a name."""
    selection = selection or Selection()
    if weights is not None and selection.weights is not None:
        raise InputError("Weights are given both by name and as an array. Give one of the two.")
    if selection.weights is not None and is_named_like_array(selection.weights):
        weights, selection = selection.weights, replace(selection, weights=None)
    if selection.columns is not None and (selection.all_columns or selection.exclude):
        raise InputError("--columns names the columns itself. Leave out --all-columns and --exclude.")
    source = _open_format(data, selection) if selection.text is None else _open_text_column(data, selection)
    source = _drop_excluded_features(source, data, selection)
    conventions = _merge_conventions(selection.conventions, source.layout.conventions)
    source = source.with_layout(conventions=conventions)
    source = with_missing_values(source, selection.nodata, absent=conventions.absent_chunks == "missing")
    if selection.mask is not None:
        from bigfkc.storage.formats.masks import apply_mask_file

        source = apply_mask_file(source, locate(selection.mask))
    row_weights = None if weights is None else _open_weights(weights, len(source.layout.grid))
    if isinstance(data, InputPart):
        source = source if data.table else cut_window(source, data.start, data.stop)
        row_weights = row_weights and cut_window(row_weights, data.start, data.stop)
    return with_weights(source, row_weights)


def recognise_input(data: Any) -> StoredInput | None:
    """Return the format and the files of a path, or of a part of one. An object in memory has none."""
    if isinstance(data, InputPart) and data.table:
        return data.table
    data = get_whole_input(data)
    return recognise(locate(data)) if _is_path(data) else None


def open_container(recognised: StoredInput) -> Tree | StoredArray:
    """Open a stored input that is not a table, as a single array or a tree of arrays."""
    match recognised.format:
        case "npy":
            from bigfkc.storage.formats.arrays import open_npy

            return open_npy(recognised.location)
        case "hdf5":
            from bigfkc.storage.formats.hdf5 import open_hdf5

            return _apply_conventions(open_hdf5(recognised.location))
        case "raster":
            from bigfkc.storage.formats.scene import open_scene_tree

            return open_scene_tree(recognised)
        case "zarr":
            return _wrap_zarr_node(open_node(recognised.location), recognised.location)
    raise InputError(f"{recognised.location} is {recognised.format}, which is not read as an array.")


def _open_format(data: Any, selection: Selection) -> Source:
    recognised = recognise_input(data)
    return _open_path(recognised, selection) if recognised else _open_object(get_whole_input(data), selection)


def _open_path(recognised: StoredInput, selection: Selection) -> Source:
    if recognised.format == "parquet":
        from bigfkc.storage.formats.parquet import open_parquet

        return open_parquet(recognised, selection)
    if recognised.format == "csv":
        from bigfkc.storage.formats.delimited import open_delimited

        return open_delimited(recognised.location, selection)
    if recognised.format == "raster":
        from bigfkc.storage.formats.scene import open_scene

        return open_scene(recognised, selection)
    container = open_container(recognised)
    is_zarr_array = recognised.format == "zarr" and not isinstance(container, Tree)
    if is_zarr_array and (image := find_parent_image(recognised.location)):
        # The array is one level of an OME-Zarr image, whose group describes its axes.
        container = _wrap_zarr_node(open_node(image), image)
        selection = replace(selection, array=recognised.location.url[len(image.url) :])
    source = _select_from_container(container, selection)
    # Name the whole store, and not only the arrays in use, so that no result is written inside it.
    locations = tuple(dict.fromkeys([recognised.location, *source.layout.locations]))
    return source.with_layout(name=str(recognised.location), locations=locations)


def _open_object(data: Any, selection: Selection) -> Source:
    # Types are told apart by name, so that none of their libraries has to be imported.
    types = {f"{base.__module__.partition('.')[0]}.{base.__name__}" for base in type(data).__mro__}
    if isinstance(data, zarr.Array | zarr.Group):
        return _select_from_container(_wrap_zarr_node(data, locate_node(data)), selection)
    if types & {"xarray.Dataset", "xarray.DataArray"}:
        from bigfkc.storage.formats.labelled import wrap_xarray

        if "xarray.DataArray" in types:
            name = _DEFAULT_VARIABLE if data.name is None or data.name in data.coords else str(data.name)
            data = data.to_dataset(name=name)
            selection = replace(selection, array=name)
        return make_group_source(wrap_xarray(data, "the xarray object"), selection)
    if "anndata.AnnData" in types:
        if type(data.obs).__name__ == "Dataset2D":
            raise InputError("A lazy AnnData is not read directly. Pass its path, which is read in blocks.")
        source = open_anndata(wrap_anndata(data, (selection.array or "X").strip("/")), selection)
        return source.with_layout(name=str(source.layout.locations[0])) if source.layout.locations else source
    if hasattr(data, "tocsr"):
        return make_group_source(add_sparse(Tree("the sparse matrix", {}), "", data), selection)
    if types & {"pandas.DataFrame", "polars.DataFrame"}:
        from bigfkc.storage.formats.frames import open_data_frame

        return open_data_frame(data, selection)
    if "dask.DataFrame" in types:
        from bigfkc.storage.formats.dask_frames import open_dask_frame

        return open_dask_frame(data, selection)
    if types & {"polars.LazyFrame", "pyarrow.Table"}:
        raise InputError(
            f"A {type(data).__name__} is not read directly. Write it as Parquet and pass the path."
        )
    if "h5py.Dataset" in types:
        return _open_format(data.file.filename, replace(selection, array=data.name))
    return _select_from_container(_as_numeric_array(data, "the array"), selection)


def _select_from_container(container: Tree | StoredArray, selection: Selection) -> Source:
    if isinstance(container, Tree):
        refuse_cell_ranger(container)
        if selection.array and (root := find_nested_anndata(container, selection.array)):
            inner_path = selection.array.strip("/")[len(root) + 1 :]
            return open_anndata(
                extract_subtree(container, root), replace(selection, array=inner_path or None)
            )
        reader = open_anndata if container.encoding("") == "anndata" else make_group_source
        return reader(container, selection)
    if selection.array is not None:
        raise InputError(f"{container.name} is a single array, so --array does not apply. Leave it out.")
    return make_array_source(container, selection)


def _open_text_column(data: Any, selection: Selection) -> Source:
    """Open the column of `--text` as a category, which gives the grid, the weights and a fingerprint."""
    chooses_columns = selection.columns or selection.all_columns or selection.exclude
    if chooses_columns or selection.array not in (None, "obs"):
        raise InputError("--text clusters that column alone. Leave out the options that choose others.")
    try:
        return _open_format(data, replace(selection, columns=(f"{selection.text}:category",)))
    except InputError as error:
        raise InputError(f"{error} --text takes a column of a table, or of obs with --array obs.") from None


def _drop_excluded_features(source: Source, data: Any, selection: Selection) -> Source:
    """Open the input again without the features that are excluded, or that hold labels or batches."""
    names = source.layout.feature_names or tuple(map(str, range(source.layout.n_features)))
    reserved = [name for name in names if selection.is_label_or_batch(name)]
    if reserved and selection.columns is not None:
        raise InputError(f"The column {reserved[0]!r} holds labels or batches. Leave it out of --columns.")
    is_table = source.layout.kinds is not None  # A table's reader has already left them out.
    if is_table or not (selection.exclude or reserved):
        return source
    excluded = set(find_positions(selection.exclude, names)) if selection.exclude else set()
    kept = tuple(name for i, name in enumerate(names) if i not in excluded and name not in reserved)
    return _open_format(data, replace(selection, columns=kept, exclude=()))


def _merge_conventions(requested: Conventions, detected: Conventions) -> Conventions:
    decimal = detected.decimal or requested.decimal
    return replace(requested, decimal=decimal, day_first=requested.day_first | detected.day_first)


def _open_weights(weights: Any, n_grid_axes: int) -> Source:
    if _is_path(weights):
        array = open_container(recognise(locate(weights)))
    elif isinstance(weights, zarr.Array):
        array = wrap_zarr_array(weights, locate_node(weights))
    else:
        array = _as_numeric_array(weights, "the array of weights")
    if isinstance(array, Tree):
        raise InputError(f"{array.name} is a group. Give the weights as a single array.")
    # Weights have the shape of the labels, so their last axis is not features unless it is an extra one.
    feature_axis = n_grid_axes if len(array.shape) == n_grid_axes + 1 else None
    return make_gridded_source([Variable.from_array(array, feature_axis)], name=array.name)


def _as_numeric_array(data: Any, name: str) -> StoredArray:
    array = wrap_array(data, name)
    if array.dtype.kind != "O" or not array.shape:
        return array
    try:
        return wrap_array(array.read_whole().astype(np.float64), name)
    except (TypeError, ValueError) as error:
        raise InputError(f"Not every value of {name} is numeric: {error}. Give it real numbers.") from None


def _wrap_zarr_node(node: Any, location: Location | None) -> Tree | StoredArray:
    if isinstance(node, zarr.Array):
        return wrap_zarr_array(node, location)
    return _apply_conventions(wrap_zarr_group(node, location, lenient=True))


def _apply_conventions(tree: Tree) -> Tree:
    """Add to the tree what the conventions of older AnnData and of OME-Zarr say about its arrays."""
    upgrade_anndata_layout(tree)
    annotate_ome_images(tree)
    return tree


def _is_path(data: Any) -> bool:
    return isinstance(data, str | os.PathLike | Location)
