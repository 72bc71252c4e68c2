"""Choosing the reader for an input. A reader, and the library behind it, is imported only when chosen."""

import os
from dataclasses import replace
from typing import Any

import numpy as np
import zarr

from bigfkc.errors import InputError
from bigfkc.storage.dataset import with_missing_values, with_weights
from bigfkc.storage.formats.annotated import add_sparse, anndata_tree, annotated_source, modernise
from bigfkc.storage.formats.arrays import StoredArray, Tree, memory_array
from bigfkc.storage.formats.gridded import Variable, gridded_source
from bigfkc.storage.formats.labelled import array_source, group_source, image_above, name_images
from bigfkc.storage.formats.recognise import Found, recognise
from bigfkc.storage.formats.zarr_arrays import location_of, open_node, zarr_array, zarr_tree
from bigfkc.storage.places.location import Location, locate
from bigfkc.storage.source import Selection, Source, positions

UNNAMED = "values"


def open_source(data: Any, selection: Selection | None = None, *, weights: Any = None) -> Source:
    """Open a path, a URL, or an object in memory. `weights` gives row weights as an array, not by name."""
    selection = selection or Selection()
    if weights is not None and selection.weights is not None:
        raise InputError("Weights are given both by name and as an array. Give one of the two.")
    if selection.weights is not None and selection.weights.lower().rstrip("/").endswith((".npy", ".zarr")):
        weights, selection = selection.weights, replace(selection, weights=None)
    if selection.columns is not None and (selection.all_columns or selection.exclude):
        raise InputError("--columns names the columns itself. Leave out --all-columns and --exclude.")
    source = _open(data, selection) if selection.text is None else _text_column(data, selection)
    names = source.layout.feature_names or tuple(map(str, range(source.layout.n_features)))
    labels = [name for name in names if selection.sets_aside(name)]
    if labels and selection.columns is not None:
        raise InputError(f"The column {labels[0]!r} holds labels or batches. Leave it out of --columns.")
    if (selection.exclude or labels) and source.layout.kinds is None:  # a table has left them out already
        excluded = set(positions(selection.exclude, names)) if selection.exclude else set()
        kept = tuple(name for at, name in enumerate(names) if at not in excluded and name not in labels)
        source = _open(data, replace(selection, columns=kept, exclude=()))
    settled = source.layout.conventions
    conventions = replace(
        selection.conventions,
        decimal=settled.decimal or selection.conventions.decimal,
        day_first=selection.conventions.day_first | settled.day_first,
    )
    source = source.described(conventions=conventions)
    source = with_missing_values(source, selection.nodata, absent=conventions.absent_chunks == "missing")
    if weights is not None:
        # A last axis is not features here: weights have the shape of the labels.
        source = with_weights(source, _weights_source(weights, len(source.layout.grid)))
    if selection.mask is None:
        return source
    from bigfkc.storage.formats.masks import with_mask_from_file

    return with_mask_from_file(source, locate(selection.mask))


def open_container(found: Found) -> Tree | StoredArray:
    """A stored input that is not a table."""
    match found.format:
        case "npy":
            from bigfkc.storage.formats.arrays import npy_array

            return npy_array(found.location)
        case "hdf5":
            from bigfkc.storage.formats.hdf5 import hdf5_tree

            return _understood(hdf5_tree(found.location))
        case "raster":
            from bigfkc.storage.formats.scene import scene_tree

            return scene_tree(found)
    return _zarr_node(open_node(found.location), found.location)


def _open(data: Any, selection: Selection) -> Source:
    if not _is_path(data):
        return _object_source(data, selection)
    found = recognise(locate(data))
    if found.format == "parquet":
        from bigfkc.storage.formats.parquet import parquet_source

        return parquet_source(found, selection)
    if found.format == "csv":
        from bigfkc.storage.formats.delimited import delimited_source

        return delimited_source(found.location, selection)
    if found.format == "raster":
        from bigfkc.storage.formats.scene import scene_source

        return scene_source(found, selection)
    container = open_container(found)
    if found.format == "zarr" and not isinstance(container, Tree) and (image := image_above(found.location)):
        container = _zarr_node(open_node(image), image)
        selection = replace(selection, array=found.location.url[len(image.url) :])
    source = _container_source(container, selection)
    # The whole store, not only the arrays in use: a result must not be written among its other members.
    locations = tuple(dict.fromkeys([found.location, *source.layout.locations]))
    return source.described(name=str(found.location), locations=locations)


def _text_column(data: Any, selection: Selection) -> Source:
    """The texts as a category, which gives their rows, their weights and a fingerprint."""
    if (
        selection.columns
        or selection.array not in (None, "obs")
        or selection.all_columns
        or selection.exclude
    ):
        raise InputError("--text clusters that column alone. Leave out the options that choose others.")
    try:
        return _open(data, replace(selection, columns=(f"{selection.text}:category",)))
    except InputError as fault:
        raise InputError(f"{fault} --text takes a column of a table, or of obs with --array obs.") from None


def _object_source(data: Any, selection: Selection) -> Source:
    kinds = {f"{kind.__module__.partition('.')[0]}.{kind.__name__}" for kind in type(data).__mro__}
    if isinstance(data, zarr.Array | zarr.Group):
        return _container_source(_zarr_node(data, location_of(data)), selection)
    if kinds & {"xarray.Dataset", "xarray.DataArray"}:
        from bigfkc.storage.formats.labelled import xarray_tree

        if "xarray.DataArray" in kinds:
            name = UNNAMED if data.name is None or data.name in data.coords else str(data.name)
            data, selection = data.to_dataset(name=name), replace(selection, array=name)
        return group_source(xarray_tree(data, "the xarray object"), selection)
    if "anndata.AnnData" in kinds:
        if type(data.obs).__name__ == "Dataset2D":
            raise InputError("A lazy AnnData is not read directly. Pass its path, which is read in blocks.")
        source = annotated_source(anndata_tree(data, (selection.array or "X").strip("/")), selection)
        return source.described(name=str(source.layout.locations[0])) if source.layout.locations else source
    if hasattr(data, "tocsr"):
        return group_source(add_sparse(Tree("the sparse matrix", {}), "", data), selection)
    if kinds & {"pandas.DataFrame", "polars.DataFrame"}:
        from bigfkc.storage.formats.frames import frame_source

        return frame_source(data, selection)
    if kinds & {"polars.LazyFrame", "dask.DataFrame", "pyarrow.Table"}:
        raise InputError(
            f"A {type(data).__name__} is not read directly. Write it as Parquet and pass the path."
        )
    if "h5py.Dataset" in kinds:
        return _open(data.file.filename, replace(selection, array=data.name))
    return _container_source(_numeric_array(data, "the array"), selection)


def _container_source(container: Tree | StoredArray, selection: Selection) -> Source:
    if isinstance(container, Tree):
        reader = annotated_source if container.encoding("") == "anndata" else group_source
        return reader(container, selection)
    if selection.array is not None:
        raise InputError(f"{container.name} is a single array, so --array does not apply. Leave it out.")
    return array_source(container, selection)


def _weights_source(weights: Any, rank: int) -> Source:
    if _is_path(weights):
        array = open_container(recognise(locate(weights)))
    elif isinstance(weights, zarr.Array):
        array = zarr_array(weights, location_of(weights))
    else:
        array = _numeric_array(weights, "the array of weights")
    if isinstance(array, Tree):
        raise InputError(f"{array.name} is a group. Give the weights as a single array.")
    return gridded_source(
        [Variable.of(array, rank if len(array.shape) == rank + 1 else None)], name=array.name
    )


def _numeric_array(data: Any, name: str) -> StoredArray:
    array = memory_array(data, name)
    if array.dtype.kind != "O" or not array.shape:
        return array
    try:
        return memory_array(array.whole().astype(np.float64), name)
    except (TypeError, ValueError) as fault:
        raise InputError(f"Not every value of {name} is numeric: {fault}. Give it real numbers.") from None


def _zarr_node(node: Any, location: Location | None) -> Tree | StoredArray:
    if isinstance(node, zarr.Array):
        return zarr_array(node, location)
    return _understood(zarr_tree(node, location, lenient=True))


def _understood(tree: Tree) -> Tree:
    """With what the conventions of older AnnData and of OME-Zarr say about its arrays."""
    modernise(tree)
    name_images(tree)
    return tree


def _is_path(data: Any) -> bool:
    return isinstance(data, str | os.PathLike | Location)
