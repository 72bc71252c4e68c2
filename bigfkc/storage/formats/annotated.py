"""AnnData in Zarr, in HDF5 or in memory: cells are the rows, and `var` names the columns.

The rows come from a matrix, or from a data frame such as `obs`. Arrow is needed only for a frame's columns
that are not plain numbers. Files from before anndata 0.8, and those with the numbered members of
anndata 0.14, are first described in the layout of the versions between.

The anndata package is not used. Importing it adds 170 MiB to every worker, and its `read_elem` loads a whole
array at once.
"""

import math
import posixpath
import re
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from bigfkc.errors import InputError, import_optional, join_names, unknown_name
from bigfkc.storage.blocks import Box
from bigfkc.storage.formats.arrays import (
    SPARSE_ENCODINGS,
    ChunkListing,
    Slices,
    StoredArray,
    Tree,
    wrap_array,
)
from bigfkc.storage.formats.cf_conventions import to_strings
from bigfkc.storage.formats.column_roles import (
    INSPECTED_ROWS,
    Column,
    Feature,
    choose_features,
    infer_number_column,
    infer_text_column,
    list_requested_names,
)
from bigfkc.storage.formats.gridded import Variable, make_gridded_source
from bigfkc.storage.formats.labelled import attach_weights, make_array_source
from bigfkc.storage.places.location import Location, locate, make_damaged_error
from bigfkc.storage.source import MIB, Selection, Source, fold_name
from bigfkc.values import Array

_MIN_GENES_FOR_COUNTS = 100  # With fewer columns, integers are not taken for raw counts.
_PROBED_VALUES = 2**14
_N_PROBES = 8
_MIN_INTEGER_SHARE = 2 / 3
_ARROW_BYTES = 120 * MIB
_FRAME_PATHS = ("obs", "var", "raw/var")
_MAPPING_PATHS = ("obsm", "varm")
# The array of names and the prefix of the members, by the encoding's type and version.
_NUMBERED_LAYOUTS: dict[tuple[str | None, str], tuple[str, str]] = {
    ("dataframe", "0.3.0"): ("columns", "column"),
    ("dict", "0.2.0"): ("keys", "item"),
}


def open_anndata(tree: Tree, selection: Selection) -> Source:
    """Return the rows of the matrix or the frame that the selection names, or else of X."""
    requested = selection.array and selection.array.strip("/")
    path = requested or "X"
    frames = [group for group in tree.groups if tree.encoding(group) == "dataframe"]
    members = (*tree.list_matrices(), *frames)
    choices = [m for m in members if m in ("X", "raw/X", "obs") or posixpath.dirname(m) in ("layers", "obsm")]
    if path != "obs" or not selection.columns:
        tree.require_readable(path)
    if path not in members:
        if requested is None:
            raise InputError(f"{tree.name} has no X. Choose with --array from: {join_names(choices)}.")
        raise unknown_name("array", requested, choices)
    weights = _find_weights(tree, selection.weights)
    if path in frames:
        source = _open_frame(tree, path, selection)
    else:
        source = _open_matrix(tree, path, replace(selection, weights=None))
        if requested is None and (others := [name for name in choices if name not in ("X", "obs")]):
            note = f"Using X; --array chooses from {join_names(map(tree.describe, others))}."
            source = source.with_layout(notes=(note, *source.layout.notes))
        has_many_genes = _find_var_path(path) and source.layout.n_features >= _MIN_GENES_FOR_COUNTS
        if has_many_genes:
            source = source.with_layout(holds_counts=_holds_counts(tree, path))
    source = attach_weights(source, weights)
    names = find_frame_index(tree, "obs")
    return source.with_layout(row_names=names if names and names.shape == source.layout.grid else None)


def list_nested_anndata(tree: Tree) -> list[str]:
    """Return the paths of the AnnData groups inside a tree, such as the modalities of a MuData."""
    return [path for path in tree.groups if path and tree.encoding(path) == "anndata"]


def find_nested_anndata(tree: Tree, array: str | None) -> str | None:
    """Return the path of the nested AnnData that is, or holds, this array."""
    path = (array or "").strip("/")
    return next((root for root in list_nested_anndata(tree) if f"{path}/".startswith(f"{root}/")), None)


def extract_subtree(tree: Tree, root: str) -> Tree:
    """Return a group as a tree of its own."""

    def keep_inside(members: dict[str, Any]) -> dict[str, Any]:
        inside = (path for path in members if f"{path}/".startswith(f"{root}/"))
        return {path[len(root) + 1 :]: members[path] for path in inside}

    arrays = keep_inside(tree.arrays)
    groups = keep_inside(tree.groups)
    return Tree(f"{root} in {tree.name}", arrays, groups, tree.location, keep_inside(tree.unreadable))


def refuse_cell_ranger(tree: Tree) -> None:
    """Refuse Cell Ranger's matrix, whose parts would otherwise be offered as arrays to cluster."""
    parts = ("barcodes", "data", "indices", "indptr")
    if any(all(f"{group}/{part}" in tree.arrays for part in parts) for group in tree.groups):
        raise InputError(
            f"{tree.name} is a 10x Cell Ranger matrix. Convert it to AnnData, as with "
            "`scanpy.read_10x_h5(path).write_h5ad('cells.h5ad')`, and give that file."
        )


def find_frame_index(tree: Tree, frame: str) -> StoredArray | None:
    """Return the array that holds a frame's index, or None."""
    path = f"{frame}/{tree.groups.get(frame, {}).get('_index', '_index')}"
    return tree.arrays.get(path) or tree.arrays.get(f"{path}/values")


def _find_var_path(matrix: str) -> str | None:
    """Return the frame that names a matrix's genes, or None if its columns are not genes."""
    if matrix == "raw/X":
        return "raw/var"
    return "var" if matrix == "X" or matrix.startswith("layers/") else None


def _open_matrix(tree: Tree, path: str, selection: Selection) -> Source:
    var_path = _find_var_path(path)
    index = find_frame_index(tree, var_path) if var_path else None
    if var_path and not index and selection.columns:
        tree.require_readable(var_path)
    labels = to_strings(index.read_whole()) if index else None
    if tree.encoding(path) not in SPARSE_ENCODINGS:
        return make_array_source(replace(tree.arrays[path], dims=None), selection, labels=labels)
    from bigfkc.storage.formats.sparse import open_sparse

    return open_sparse(tree, path, selection, labels)


def _holds_counts(tree: Tree, path: str) -> bool | None:
    """Return whether no value is negative and most that are not zero are integers, or None if all are zero.

    Some may be fractions, where reads were shared between genes. The probes are spread over the matrix,
    since a file may join raw and normalised cells.
    """
    array = tree.arrays.get(path) or tree.arrays[f"{path}/data"]
    length = array.shape[0]
    n_probed = min(length, max(1, _PROBED_VALUES // math.prod(array.shape[1:])))
    other_axes = [slice(0, n) for n in array.shape[1:]]
    starts = np.unique(np.linspace(0, length - n_probed, _N_PROBES).astype(int)).tolist()
    values = np.concatenate([array.read((slice(start, start + n_probed), *other_axes)) for start in starts])
    values = values[np.isfinite(values) & (values != 0)]
    if not len(values):
        return None
    return bool((values > 0).all() and np.mean(values % 1 == 0) >= _MIN_INTEGER_SHARE)


def _find_weights(tree: Tree, name: str | None) -> StoredArray | None:
    """Return the column of `obs`, or else the array, that has this name."""
    if name is None:
        return None
    if array := tree.arrays.get(f"obs/{name}") or tree.arrays.get(name.strip("/")):
        return array
    column = list_frame_columns(tree, "obs").get(name)
    if column and column.mask:
        return wrap_array(
            np.where(column.mask.read_whole(), np.nan, column.values.read_whole()), f"obs/{name}"
        )
    tree.require_readable(f"obs/{name}")
    numeric_names = (key for key, array in tree.list_arrays("obs").items() if array.is_numeric)
    raise unknown_name("weights column", name, numeric_names)


@dataclass(frozen=True, eq=False)
class CellColumn:
    """The arrays that store one column of a frame: plain, categorical or nullable."""

    values: StoredArray  # or a categorical's codes
    categories: StoredArray | None = None
    mask: StoredArray | None = None  # true where a value is missing

    def __call__(self, box: Box) -> Any:
        """Return the box's values as an Arrow array."""
        values = self.values.read(box.slices)
        if self.categories is not None:
            return _to_arrow(self.categories.read_whole()).take(_to_arrow(values, values < 0))
        return _to_arrow(values, self.mask.read(box.slices) if self.mask else None)

    def infer_role(self, name: str, *, inspect_text: bool) -> Column:
        """Infer what the column holds from its first rows."""
        is_text = self.values.dtype.kind not in "biufM"
        is_categorical = self.categories is not None
        if not inspect_text and (is_text or is_categorical):
            return Column(name, "category")  # It may hold whole documents, so it is read only if needed.
        n_inspected = INSPECTED_ROWS // 32 if is_text else INSPECTED_ROWS
        values = self.values.read((slice(0, min(n_inspected, self.values.shape[0])),))
        if self.categories is not None:
            values = self.categories.read_whole()[values[values >= 0]]
        elif values.dtype.kind in "biuf":
            return infer_number_column(name, values)
        if values.dtype.kind == "M":
            return Column(name, "time")
        texts = [text for text in to_strings(values) if text]
        return infer_text_column(name, texts, 0, is_categorical=is_categorical)


@dataclass(frozen=True, eq=False, kw_only=True)
class _DecodedColumn(StoredArray):
    """A frame's column, read as the numbers that stand for its values."""

    column: CellColumn
    feature: Feature

    def read(self, slices: Slices) -> Array:
        from bigfkc.storage.formats.decoding import InvalidCellError, decode_cells

        (rows,) = slices
        try:
            values = decode_cells(self.column(Box((rows.start,), (rows.stop,))), self.feature)
        except InvalidCellError as error:
            raise error.to_input_error(self.name, rows.start) from None
        return values[:, 0].astype(np.float64)

    def scratch_bytes(self, wanted: int, decoded: int, chunk: int) -> int:
        return 16 * (wanted + chunk)  # The values are held as Python's strings, and as Arrow's.


def list_frame_columns(tree: Tree, frame: str) -> dict[str, CellColumn]:
    """Return the columns of the frame at this path, by name."""
    arrays = tree.list_arrays(frame)
    columns = {name: CellColumn(array) for name, array in arrays.items() if len(array.shape) == 1}
    for path in tree.groups:
        parent, _, name = path.rpartition("/")
        parts = tree.list_arrays(path) if parent == frame else {}
        if "codes" in parts:
            categories = parts.get("categories") or tree.arrays.get(f"{path}/categories/values")
            columns[name] = CellColumn(parts["codes"], categories)
        elif {"values", "mask"} <= set(parts):
            columns[name] = CellColumn(parts["values"], mask=parts["mask"])
    return columns


def _open_frame(tree: Tree, path: str, selection: Selection) -> Source:
    table_name = f"{path} in {tree.name}"
    stored = list_frame_columns(tree, path)
    order = to_strings(np.asarray(tree.groups[path].get("column-order", ())))
    columns = {name: stored[name] for name in order if name in stored}
    requested = list_requested_names(selection)
    roles = [
        column.infer_role(name, inspect_text=selection.all_columns or fold_name(name) in requested)
        for name, column in columns.items()
    ]
    exclude = tuple(selection.exclude)
    if selection.weights in columns and selection.columns is None:
        exclude += (selection.weights,)
    choice = choose_features(roles, replace(selection, array=None, weights=None, exclude=exclude), table_name)

    def levels_at(rows: Array) -> dict[str, list[str | None]]:
        from bigfkc.storage.formats.decoding import to_level_names

        boxes = [Box((row,), (row + 1,)) for row in rows.tolist()]
        categories = (feature.name for feature in choice.features if feature.kind == "category")
        return {name: [to_level_names(columns[name](box))[0] for box in boxes] for name in categories}

    variables = [
        Variable.from_array(_make_numeric_array(columns[feature.column.name], feature, table_name), None)
        for feature in choice.features
    ]
    source = make_gridded_source(variables, name=table_name, levels_at=levels_at, **choice.layout_fields)
    return source.with_layout(fingerprint=source.layout.fingerprint | choice.fingerprint_fields)


def _make_numeric_array(column: CellColumn, feature: Feature, table_name: str) -> StoredArray:
    stored = column.values
    if feature.kind == "number" and stored.is_numeric and not (column.categories or column.mask):
        return stored
    return _DecodedColumn(
        name=table_name,
        shape=stored.shape,
        dtype=np.dtype(np.float64),
        chunks=stored.chunks,
        location=stored.location,
        library_bytes=stored.library_bytes + _ARROW_BYTES,
        column=column,
        feature=feature,
    )


def _to_arrow(values: Array, mask: Array | None = None) -> Any:
    arrow = import_optional("pyarrow", "tables")
    if values.dtype.kind in "biufM":
        return arrow.array(values, mask=mask, from_pandas=True)
    return arrow.array(np.array(to_strings(values), object), arrow.string(), mask=mask)


def wrap_anndata(data: Any, wanted: str | None = None) -> Tree:
    """Return the tree that an AnnData object would be written as, without copying its matrices."""
    tree = Tree("the AnnData object", {}, {"": {"encoding-type": "anndata"}})
    members = {"obs": data.obs} | {f"obsm/{name}": value for name, value in data.obsm.items()}
    members |= {f"layers/{name}": value for name, value in data.layers.items() if name is not None}
    members |= {"obs/_index": data.obs_names.to_numpy(), "var/_index": data.var_names.to_numpy()}
    matrix_owners = {"X": data}
    if data.raw is not None:
        matrix_owners["raw/X"] = data.raw
        members["raw/var/_index"] = data.raw.var_names.to_numpy()
    if data.isbacked and not data.is_view:
        _add_backed_matrices(tree, locate(data.filename))
    else:
        for path, owner in matrix_owners.items():
            # A backed view loads a matrix as soon as it is touched, so only the `wanted` one is.
            if not data.isbacked or wanted in (path, None):
                members[path] = owner.X
    for path, value in members.items():
        if hasattr(value, "tocsr"):
            add_sparse(tree, path, value)
        elif hasattr(value, "columns"):
            _add_frame(tree, path, value)
        elif hasattr(value, "dtype"):
            tree.arrays[path] = wrap_array(value, f"{path} in {tree.name}")
    return tree


def _add_backed_matrices(tree: Tree, file: Location) -> None:
    """Take only X and raw's X from the file. The rest is in memory, where it may have been changed."""
    from bigfkc.storage.formats.hdf5 import open_hdf5

    stored = open_hdf5(file)
    upgrade_anndata_layout(stored)
    is_backed = re.compile(r"(raw/)?X(/|$)").match
    tree.arrays.update({path: array for path, array in stored.arrays.items() if is_backed(path)})
    tree.groups.update({path: attrs for path, attrs in stored.groups.items() if is_backed(path)})


def add_sparse(tree: Tree, path: str, matrix: Any) -> Tree:
    """Put a SciPy matrix into the tree as CSR, and return the tree."""
    csr = (matrix.reshape(-1, 1) if matrix.ndim == 1 else matrix).tocsr()
    tree.groups[path] = {"encoding-type": "csr_matrix", "shape": csr.shape}
    for part in ("data", "indices", "indptr"):
        tree.arrays[posixpath.join(path, part)] = wrap_array(getattr(csr, part), tree.name)
    return tree


def _add_frame(tree: Tree, path: str, frame: Any) -> None:
    """Put a pandas frame into the tree, as AnnData would write it."""
    tree.groups[path] = {"encoding-type": "dataframe", "column-order": list(map(str, frame.columns))}
    for name, column in frame.items():
        if column.dtype.kind in "biuf":
            parts = {"": column.to_numpy(float, na_value=np.nan)}
        elif column.dtype.kind == "M":
            parts = {"": column.dt.tz_localize(None).to_numpy()}
        elif column.dtype.name == "category":
            parts = {"/codes": column.cat.codes.to_numpy(), "/categories": column.cat.categories.to_numpy()}
        else:
            parts = {"/values": column.to_numpy(object, na_value=""), "/mask": column.isna().to_numpy()}
        if "" not in parts:  # A column of several arrays is a group.
            tree.groups[f"{path}/{name}"] = {}
        for suffix, values in parts.items():
            tree.arrays[f"{path}/{name}{suffix}"] = wrap_array(values, name)


@dataclass(frozen=True, eq=False, kw_only=True)
class _RecordField(StoredArray):
    """One field of an array of records."""

    records: StoredArray
    key: str

    def read(self, slices: Slices) -> Array:
        return self.records.read(slices[:1])[self.key][:, *slices[1:]].copy()

    def scratch_bytes(self, wanted: int, decoded: int, chunk: int) -> int:
        # Whole records are read, and they are this many times larger than the field.
        ratio = -(-self.records.dtype.itemsize // self.records.dtype[self.key].itemsize)
        return ratio * wanted + self.records.scratch_bytes(ratio * wanted, ratio * decoded, ratio * chunk)

    def list_chunks(self) -> ChunkListing:
        return self.records.list_chunks()


def upgrade_anndata_layout(tree: Tree) -> None:
    """Change an older or a newer AnnData to the layout of anndata 0.8. Leave any other tree as it is."""
    _name_numbered_members(tree)
    for attrs in tree.groups.values():
        if "h5sparse_format" in attrs:
            attrs["encoding-type"] = f"{attrs['h5sparse_format']}_matrix"
            attrs["shape"] = attrs.get("h5sparse_shape")
    if tree.encoding("") or not all(_is_old_frame(tree, path) for path in ("obs", "var")):
        return
    tree.groups[""]["encoding-type"] = "anndata"
    for members in (tree.arrays, tree.groups):
        for path in [path for path in members if path.startswith("raw.")]:
            members[path.replace(".", "/", 1)] = members.pop(path)  # type: ignore[assignment]
    for path in (*_FRAME_PATHS, *_MAPPING_PATHS):
        if path in tree.arrays and tree.arrays[path].dtype.names:
            _split_records(tree, path)
    for path in list(tree.arrays):
        frame, name = posixpath.split(path)
        levels = tree.arrays.get(f"{frame}/__categories/{name}") or tree.arrays.get(f"uns/{name}_categories")
        if levels and tree.encoding(frame) == "dataframe":
            tree.groups[path] = {"encoding-type": "categorical"}
            tree.arrays[f"{path}/codes"] = tree.arrays.pop(path)
            tree.arrays[f"{path}/categories"] = levels


def _name_numbered_members(tree: Tree) -> None:
    """Name the members that anndata 0.14 stores as `column_0` or `item_0`, beside an array of their names."""
    # The deepest groups come first, so that no group has moved before its turn.
    for path in sorted(tree.groups, key=len, reverse=True):
        attrs = tree.groups[path]
        layout = _NUMBERED_LAYOUTS.get((tree.encoding(path), str(attrs.get("encoding-version"))))
        if layout is None or "uns" in path.split("/"):
            continue
        names_key, prefix = layout
        names_path = posixpath.join(path, names_key)
        stored_names = tree.arrays.pop(names_path, None)
        if stored_names is None:
            raise make_damaged_error(tree.name, "AnnData", f"{names_path} is absent or cannot be read")
        names = [name.replace("/", "_") for name in to_strings(stored_names.read_whole())]
        if tree.encoding(path) == "dataframe":
            index = attrs.get("df:index")
            attrs["column-order"] = [name for i, name in enumerate(names) if i != index]
            if index is not None:
                attrs["_index"] = names[index] = f"{prefix}_{index}"
        _rename_members(tree, path, {f"{prefix}_{i}": name for i, name in enumerate(names)})


def _rename_members(tree: Tree, group: str, new_names: dict[str, str]) -> None:
    prefix = group and f"{group}/"

    def rename(path: str) -> str:
        name, slash, rest = path.removeprefix(prefix).partition("/")
        return f"{prefix}{new_names.get(name, name)}{slash}{rest}" if path.startswith(prefix) else path

    tables: tuple[dict[str, Any], ...] = (tree.arrays, tree.groups, tree.unreadable)
    for members in tables:
        renamed = {rename(path): member for path, member in members.items()}
        members.clear()
        members.update(renamed)


def _is_old_frame(tree: Tree, path: str) -> bool:
    if path in tree.arrays:
        has_matrix = any(name in tree.arrays or name in tree.groups for name in ("X", "obsm"))
        return bool(tree.arrays[path].dtype.names) and has_matrix
    return "_index" in tree.groups.get(path, {})


def _split_records(tree: Tree, path: str) -> None:
    """Replace an array of records with a group that has an array for each field."""
    records = tree.arrays.pop(path)
    keys = records.dtype.names or ()
    frame_attrs = {"encoding-type": "dataframe", "_index": keys[0], "column-order": keys[1:]}
    tree.groups[path] = frame_attrs if path in _FRAME_PATHS else {}
    for key in keys:
        dtype = records.dtype[key]
        tree.arrays[f"{path}/{key}"] = _RecordField(
            name=f"{key} of {records.name}",
            shape=(*records.shape, *dtype.shape),
            dtype=dtype.base,
            chunks=(*records.chunks, *dtype.shape),
            location=records.location,
            library_bytes=records.library_bytes,
            records=replace(records, attrs={}),
            key=key,
        )
