"""AnnData's data frames, such as `obs`, as tables. Arrow is needed only for what is not plain numbers."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from bigfkc.errors import optional
from bigfkc.storage.blocks import Box
from bigfkc.storage.formats.arrays.memory import memory_array
from bigfkc.storage.formats.arrays.stored import StoredArray
from bigfkc.storage.formats.arrays.tree import Tree
from bigfkc.storage.formats.columns import folded
from bigfkc.storage.formats.grids.coordinates import as_text
from bigfkc.storage.formats.grids.gridded import gridded_source
from bigfkc.storage.formats.grids.variable import Variable
from bigfkc.storage.formats.tables.choice import (
    FIRST_ROWS,
    Column,
    Feature,
    choose,
    named_stems,
    number_column,
    text_column,
)
from bigfkc.storage.source import Selection, Source
from bigfkc.values import Array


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
        from bigfkc.storage.formats.tables.decoding import StrayCellError, decoded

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
        from bigfkc.storage.formats.tables.decoding import level_texts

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
