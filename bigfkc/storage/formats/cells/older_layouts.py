"""Files of anndata before 0.8, seen in today's layout."""

import posixpath
from dataclasses import dataclass, replace

from bigfkc.storage.formats.arrays.stored import ChunkListing, Slices, StoredArray
from bigfkc.storage.formats.arrays.tree import Tree
from bigfkc.values import Array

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
