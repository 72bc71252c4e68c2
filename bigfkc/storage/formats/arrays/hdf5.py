"""HDF5 files, which NetCDF-4 and .h5ad files are too."""

import math
import posixpath
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from bigfkc.errors import optional
from bigfkc.storage.formats.arrays.stored import ChunkListing, Slices, StoredArray
from bigfkc.storage.formats.arrays.tree import Tree
from bigfkc.storage.places.binary import damaged, is_passing, open_binary
from bigfkc.storage.places.location import Folder, Location
from bigfkc.storage.source import MIB
from bigfkc.values import Array

BOOKKEEPING = ("CLASS", "NAME", "REFERENCE_LIST", "DIMENSION_LIST", "DIMENSION_LABELS", "_Netcdf4", "_nc")
BARE_DIMENSION = "This is a netCDF dimension but not a netCDF variable"


@dataclass(frozen=True, eq=False, kw_only=True)
class Hdf5Array(StoredArray):
    location: Location
    path: str
    library_bytes: int = 24 * MIB

    def read(self, slices: Slices) -> Array:
        spans = ", ".join(f"{span.start}:{span.stop}" for span in slices)
        with _opened(self.location, f"A chunk in [{spans}] of {self.name}") as file:
            return np.asarray(file[self.path][slices])

    def scratch_bytes(self, wanted: int, decoded: int, chunk: int) -> int:
        return 3 * chunk + 8 * MIB  # the inflating buffer grows by doubling; then there is the chunk cache

    def survey(self) -> ChunkListing:
        digest = super().survey().digest
        with _opened(self.location, self.name) as file:
            dataset = file[self.path]
            if not dataset.chunks:
                return ChunkListing(digest)
            expected = math.prod(-(-n // step) for n, step in zip(self.shape, self.chunks, strict=True))
            absent, fill = expected - dataset.id.get_num_chunks(), dataset.fillvalue
        warning = f"{absent:,} of {expected:,} chunks of {self.name} are absent and read as {fill}."
        return ChunkListing(digest, (warning,) if absent > 0 else ())


def hdf5_tree(location: Location) -> Tree:
    h5py = optional("h5py", "hdf5")
    arrays: dict[str, StoredArray] = {}
    groups: dict[str, dict[str, Any]] = {}

    def visit(path: str, node: Any) -> None:
        if isinstance(node, h5py.Group):
            groups[path] = _attributes(node)
        elif isinstance(node, h5py.Dataset) and BARE_DIMENSION not in str(node.attrs.get("NAME")):
            shape = node.shape or ()
            arrays[path] = Hdf5Array(
                name=f"{path} in {location}",
                shape=shape,
                dtype=node.dtype,
                chunks=node.chunks or (1,) * len(shape),
                dims=_dimensions(node) if shape else None,
                attrs=_attributes(node),
                location=location,
                path=path,
            )

    with _opened(location, str(location)) as file:
        visit("", file)
        file.visititems(visit)
    return Tree(str(location), arrays, groups, location)


@contextmanager
def _opened(location: Location, what: str) -> Iterator[Any]:
    """Open for one read only: a file that stayed open could not be rewritten by its owner."""
    h5py = optional("h5py", "hdf5")
    try:
        with ExitStack() as stack:
            local = isinstance(location, Folder)
            file = location.url if local else stack.enter_context(open_binary(location))
            yield stack.enter_context(h5py.File(file, "r"))
    except (OSError, KeyError, RuntimeError, ValueError) as fault:
        if is_passing(fault):
            raise
        raise damaged(what, "HDF5 that h5py can decode", fault) from None


def _dimensions(dataset: Any) -> tuple[str, ...] | None:
    if dataset.is_scale and dataset.ndim == 1:
        return (posixpath.basename(dataset.name),)
    names = tuple(posixpath.basename(axis[0].name) if len(axis) else axis.label for axis in dataset.dims)
    return names if all(names) and len(set(names)) == len(names) else None


def _attributes(node: Any) -> dict[str, Any]:
    def plain(value: Any) -> Any:
        value = value.item() if isinstance(value, np.ndarray | np.generic) and value.size == 1 else value
        return value.decode(errors="replace") if isinstance(value, bytes) else value

    return {key: plain(node.attrs[key]) for key in node.attrs if not key.startswith(BOOKKEEPING)}
