"""AnnData's layout, in Zarr, in HDF5 or in memory: cells are rows, and `var` names the columns.

The anndata package is not used: importing it adds 170 MiB to every worker, and its `read_elem` loads whole.

MERGED storage.formats.cells.frames: AnnData's data frames, such as `obs`, as tables. Arrow is needed only for what is not plain numbers.

MERGED storage.formats.cells.older_layouts: Files of anndata before 0.8, seen in today's layout.
"""

import math
import posixpath
import re
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from bigfkc.errors import InputError, listing, optional, unknown_name
from bigfkc.storage.blocks import Box
from bigfkc.storage.formats.arrays import (
    SPARSE_ENCODINGS,
    ChunkListing,
    Slices,
    StoredArray,
    Tree,
    memory_array,
)
from bigfkc.storage.formats.cf_conventions import as_text
from bigfkc.storage.formats.column_roles import (
    FIRST_ROWS,
    Column,
    Feature,
    choose,
    named_stems,
    number_column,
    text_column,
)
from bigfkc.storage.formats.gridded import Variable, gridded_source
from bigfkc.storage.formats.labelled import array_source, weighted_by
from bigfkc.storage.places.location import Location, locate
from bigfkc.storage.source import Selection, Source, folded
from bigfkc.values import Array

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
    from bigfkc.storage.formats.hdf5 import hdf5_tree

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
    from bigfkc.storage.formats.sparse import sparse_source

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


@dataclass(frozen=True, eq=False)
class CellColumn:
    values: StoredArray  # or a categorical's codes
    categories: StoredArray | None = None
    mask: StoredArray | None = None

    def __call__(self, box: Box) -> Any:
        """The cells, as an Arrow array."""
        values = self.values.read(box.slices)
        if self.categories is not None:
            return _arrow(self.categories.whole()).take(_arrow(values, values < 0))
        return _arrow(values, self.mask.read(box.slices) if self.mask else None)

    def column(self, name: str, *, takes_text: bool) -> Column:
        is_text = self.values.dtype.kind not in "biufM"
        if not takes_text and (is_text or self.categories is not None):
            return Column(name, "category")  # it may hold documents, so it is not read for nothing
        first = (slice(0, min(FIRST_ROWS // (32 if is_text else 1), self.values.shape[0])),)
        values = self.values.read(first)
        if self.categories is not None:
            values = self.categories.whole()[values[values >= 0]]
        elif values.dtype.kind in "biuf":
            return number_column(name, values)
        if values.dtype.kind == "M":
            return Column(name, "time")
        return text_column(
            name, [text for text in as_text(values) if text], 0, declared=self.categories is not None
        )


@dataclass(frozen=True, eq=False, kw_only=True)
class DecodedArray(StoredArray):
    """A column as the numbers that stand for its cells."""

    cells: CellColumn
    feature: Feature

    def read(self, slices: tuple[slice, ...]) -> Array:
        from bigfkc.storage.formats.decoding import StrayCellError, decoded

        try:
            values = decoded(self.cells(Box((slices[0].start,), (slices[0].stop,))), self.feature)
        except StrayCellError as fault:
            raise fault.located(self.name, slices[0].start) from None
        return values[:, 0].astype(np.float64)

    def scratch_bytes(self, wanted: int, decoded: int, chunk: int) -> int:
        return 16 * (wanted + chunk)  # as Python's strings, and as Arrow's


def frame_columns(tree: Tree, frame: str) -> dict[str, CellColumn]:
    columns = {name: CellColumn(array) for name, array in tree.inside(frame).items() if len(array.shape) == 1}
    for path in tree.groups:
        parent, _, name = path.rpartition("/")
        parts = tree.inside(path) if parent == frame else {}
        if "codes" in parts:
            categories = parts.get("categories") or tree.arrays.get(f"{path}/categories/values")
            columns[name] = CellColumn(parts["codes"], categories)
        elif {"values", "mask"} <= set(parts):
            columns[name] = CellColumn(parts["values"], mask=parts["mask"])
    return columns


def add_frame(tree: Tree, path: str, frame: Any) -> None:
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
        tree.groups.update({} if "" in parts else {f"{path}/{name}": {}})
        tree.arrays.update({f"{path}/{name}{part}": memory_array(parts[part], name) for part in parts})


def frame_source(tree: Tree, frame: str, selection: Selection) -> Source:
    found, name = frame_columns(tree, frame), f"{frame} in {tree.name}"
    order = as_text(np.asarray(tree.groups[frame].get("column-order", ())))
    cells = {column: found[column] for column in order if column in found}
    named = named_stems(selection)
    columns = [c.column(n, takes_text=selection.all_columns or folded(n) in named) for n, c in cells.items()]
    weights = (selection.weights,) if selection.weights in cells and selection.columns is None else ()
    rest = replace(selection, array=None, weights=None, exclude=(*selection.exclude, *weights))
    choice = choose(columns, rest, name)

    def array(feature: Feature) -> StoredArray:
        column = cells[feature.column.name]
        stored = column.values
        if feature.kind == "number" and stored.is_numeric and not (column.categories or column.mask):
            return stored
        like = {field: getattr(stored, field) for field in ("shape", "chunks", "location", "library_bytes")}
        like["library_bytes"] += 120 * 2**20  # Arrow's
        return DecodedArray(name=name, dtype=np.dtype(np.float64), cells=column, feature=feature, **like)

    def levels_at(rows: Array) -> dict[str, list[str | None]]:
        from bigfkc.storage.formats.decoding import level_texts

        boxes = [Box((row,), (row + 1,)) for row in rows.tolist()]
        categories = (feature.name for feature in choice.features if feature.kind == "category")
        return {column: [level_texts(cells[column](box))[0] for box in boxes] for column in categories}

    variables = [Variable.of(array(feature), None) for feature in choice.features]
    source = gridded_source(variables, name=name, levels_at=levels_at, **choice.described())
    return source.described(fingerprint=source.layout.fingerprint | choice.fingerprint())


def _arrow(values: Array, mask: Array | None = None) -> Any:
    arrow = optional("pyarrow", "tables")
    if values.dtype.kind in "biufM":
        return arrow.array(values, mask=mask, from_pandas=True)
    return arrow.array(np.array(as_text(values), object), arrow.string(), mask=mask)


FRAMES, MAPPINGS = ("obs", "var", "raw/var"), ("obsm", "varm")


@dataclass(frozen=True, eq=False, kw_only=True)
class Field(StoredArray):
    """One field of an array of records."""

    records: StoredArray
    key: str

    def read(self, slices: Slices) -> Array:
        return self.records.read(slices[:1])[self.key][:, *slices[1:]].copy()

    def scratch_bytes(self, wanted: int, decoded: int, chunk: int) -> int:
        ratio = -(-self.records.dtype.itemsize // self.records.dtype[self.key].itemsize)
        return ratio * wanted + self.records.scratch_bytes(ratio * wanted, ratio * decoded, ratio * chunk)

    def survey(self) -> ChunkListing:
        return self.records.survey()


def modernise(tree: Tree) -> None:
    """Leaves alone a tree that is not AnnData, or is in today's layout."""
    for attrs in tree.groups.values():
        if "h5sparse_format" in attrs:
            attrs |= {
                "encoding-type": f"{attrs['h5sparse_format']}_matrix",
                "shape": attrs.get("h5sparse_shape"),
            }
    if tree.encoding("") or not all(_is_frame(tree, path) for path in ("obs", "var")):
        return
    tree.groups[""]["encoding-type"] = "anndata"
    for members in (tree.arrays, tree.groups):
        for path in [path for path in members if path.startswith("raw.")]:
            members[path.replace(".", "/", 1)] = members.pop(path)  # type: ignore[assignment]
    for path in (*FRAMES, *MAPPINGS):
        if path in tree.arrays and tree.arrays[path].dtype.names:
            _split_records(tree, path)
    for path in list(tree.arrays):
        frame, name = posixpath.split(path)
        levels = tree.arrays.get(f"{frame}/__categories/{name}") or tree.arrays.get(f"uns/{name}_categories")
        if levels and tree.encoding(frame) == "dataframe":
            tree.groups[path] = {"encoding-type": "categorical"}
            tree.arrays.update({f"{path}/codes": tree.arrays.pop(path), f"{path}/categories": levels})


def _is_frame(tree: Tree, path: str) -> bool:
    if path in tree.arrays:
        return bool(tree.arrays[path].dtype.names) and not {"X", "obsm"}.isdisjoint(
            [*tree.arrays, *tree.groups]
        )
    return "_index" in tree.groups.get(path, {})


def _split_records(tree: Tree, path: str) -> None:
    records = tree.arrays.pop(path)
    keys = records.dtype.names or ()
    frame = {"encoding-type": "dataframe", "_index": keys[0], "column-order": keys[1:]}
    tree.groups[path] = frame if path in FRAMES else {}
    for key in keys:
        kind = records.dtype[key]
        tree.arrays[f"{path}/{key}"] = Field(
            name=f"{key} of {records.name}",
            shape=(*records.shape, *kind.shape),
            dtype=kind.base,
            chunks=(*records.chunks, *kind.shape),
            location=records.location,
            library_bytes=records.library_bytes,
            records=replace(records, attrs={}),
            key=key,
        )
