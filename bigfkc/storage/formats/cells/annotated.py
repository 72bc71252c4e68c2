"""AnnData's layout, in Zarr, in HDF5 or in memory: cells are rows, and `var` names the columns.

The anndata package is not used: importing it adds 170 MiB to every worker, and its `read_elem` loads whole.
"""

import math
import posixpath
import re
from dataclasses import replace
from typing import Any

import numpy as np

from bigfkc.errors import InputError, listing, unknown_name
from bigfkc.storage.formats.arrays.memory import memory_array
from bigfkc.storage.formats.arrays.stored import StoredArray
from bigfkc.storage.formats.arrays.tree import SPARSE_ENCODINGS, Tree
from bigfkc.storage.formats.cells.frames import add_frame, frame_columns, frame_source
from bigfkc.storage.formats.cells.older_layouts import modernise
from bigfkc.storage.formats.grids.coordinates import as_text
from bigfkc.storage.formats.grids.labelled import array_source, weighted_by
from bigfkc.storage.formats.grids.variable import Variable
from bigfkc.storage.places.location import Location, locate
from bigfkc.storage.source import Selection, Source

FEWEST_GENES = 100  # for integers to be taken as counts
_PROBED_VALUES = 2**14


def annotated_source(tree: Tree, selection: Selection) -> Source:
    source, names = _cells_source(tree, selection), index_of(tree, "obs")
    return source.described(row_names=names if names and names.shape == source.layout.grid else None)


def _cells_source(tree: Tree, selection: Selection) -> Source:
    path = selection.array and selection.array.strip("/")
    matrices = tree.matrices()
    frames = [group for group in tree.groups if tree.encoding(group) == "dataframe"]
    offered = [
        name
        for name in (*matrices, *frames)
        if name in ("X", "raw/X", "obs") or posixpath.dirname(name) in ("layers", "obsm")
    ]
    chosen = path or "X"
    if chosen != "obs" or not selection.columns:
        tree.require_readable(chosen)
    if chosen not in (*matrices, *frames):
        if path is None:
            raise InputError(f"{tree.name} has no X. Choose with --array from: {listing(offered)}.")
        raise unknown_name("array", path, offered)
    weights = _weights(tree, selection.weights)
    if chosen in frames:
        return weighted_by(frame_source(tree, chosen, selection), weights and Variable.of(weights, None))
    source = _matrix_source(tree, chosen, replace(selection, weights=None))
    if path is None and (others := [tree.describe(name) for name in offered if name not in ("X", "obs")]):
        notes = (f"Using X; --array chooses from {listing(others)}.", *source.layout.notes)
        source = source.described(notes=notes)
    of_genes = chosen in ("X", "raw/X") or chosen.startswith("layers/")
    if of_genes and source.layout.n_features >= FEWEST_GENES and _holds_counts(tree, chosen):
        source = source.described(holds_counts=True)
    return weighted_by(source, weights and Variable.of(weights, None))


def index_of(tree: Tree, frame: str) -> StoredArray | None:
    path = f"{frame}/{tree.groups.get(frame, {}).get('_index', '_index')}"
    return tree.arrays.get(path) or tree.arrays.get(f"{path}/values")


def anndata_tree(data: Any, wanted: str | None = None) -> Tree:
    """The tree that the object would be written as, without a copy of its matrices."""
    tree = Tree("the AnnData object", {}, {"": {"encoding-type": "anndata"}})
    members = {"obs": data.obs} | {f"obsm/{name}": value for name, value in data.obsm.items()}
    members |= {f"layers/{name}": value for name, value in data.layers.items() if name is not None}
    members |= {"obs/_index": data.obs_names.to_numpy(), "var/_index": data.var_names.to_numpy()}
    holders = {"X": data}
    if data.raw is not None:
        holders["raw/X"], members["raw/var/_index"] = data.raw, data.raw.var_names.to_numpy()
    if data.isbacked and not data.is_view:
        _add_backed(tree, locate(data.filename))
    else:  # a backed view loads its matrix when that is touched
        members |= {path: of.X for path, of in holders.items() if not data.isbacked or wanted in (path, None)}
    for path, value in members.items():
        if hasattr(value, "tocsr"):
            add_sparse(tree, path, value)
        elif hasattr(value, "columns"):
            add_frame(tree, path, value)
        elif hasattr(value, "dtype"):
            tree.arrays[path] = memory_array(value, f"{path} in {tree.name}")
    return tree


def _add_backed(tree: Tree, file: Location) -> None:
    """Only X and raw's X are kept in the file. The rest is in memory, where it may have been changed."""
    from bigfkc.storage.formats.arrays.hdf5 import hdf5_tree

    modernise(stored := hdf5_tree(file))
    backed = re.compile(r"(raw/)?X(/|$)").match
    tree.arrays.update({path: array for path, array in stored.arrays.items() if backed(path)})
    tree.groups.update({path: attrs for path, attrs in stored.groups.items() if backed(path)})


def add_sparse(tree: Tree, path: str, matrix: Any) -> Tree:
    """Put a SciPy matrix into the tree as CSR."""
    rows = (matrix.reshape(-1, 1) if matrix.ndim == 1 else matrix).tocsr()
    tree.groups[path] = {"encoding-type": "csr_matrix", "shape": rows.shape}
    for part in ("data", "indices", "indptr"):
        tree.arrays[posixpath.join(path, part)] = memory_array(getattr(rows, part), tree.name)
    return tree


def _matrix_source(tree: Tree, path: str, selection: Selection) -> Source:
    var = "raw/var" if path == "raw/X" else "var" if path == "X" or path.startswith("layers/") else None
    index = var and index_of(tree, var)
    if var and not index and selection.columns:
        tree.require_readable(var)
    labels = as_text(index.whole()) if index else None
    if tree.encoding(path) not in SPARSE_ENCODINGS:
        return array_source(replace(tree.arrays[path], dims=None), selection, labels=labels)
    from bigfkc.storage.formats.cells.sparse import sparse_source

    return sparse_source(tree, path, selection, labels)


def _holds_counts(tree: Tree, path: str) -> bool:
    """Judged at both ends, since a file may join raw cells with normalised ones."""
    array = tree.arrays.get(path) or tree.arrays[f"{path}/data"]
    (length, *rest), others = array.shape, [slice(0, n) for n in array.shape[1:]]
    step = min(length, max(1, _PROBED_VALUES // math.prod(rest)))
    values = np.concatenate([array.read((slice(at, at + step), *others)) for at in (0, length - step)])
    values = values[np.isfinite(values)]
    return bool(values.any() and (values >= 0).all() and (values % 1 == 0).all())


def _weights(tree: Tree, name: str | None) -> StoredArray | None:
    if name is None:
        return None
    array = tree.arrays.get(f"obs/{name}") or tree.arrays.get(name.strip("/"))
    if array is None and (column := frame_columns(tree, "obs").get(name)) and column.mask:
        array = memory_array(np.where(column.mask.whole(), np.nan, column.values.whole()), f"obs/{name}")
    if array is None:
        tree.require_readable(f"obs/{name}")
        raise unknown_name("weights column", name, (k for k, a in tree.inside("obs").items() if a.is_numeric))
    return array
