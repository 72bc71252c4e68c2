"""A container of named arrays: a Zarr group, an HDF5 file, or an xarray or AnnData object."""

import posixpath
from dataclasses import dataclass, field
from typing import Any

from bigfkc.errors import InputError
from bigfkc.storage.formats.arrays.stored import StoredArray
from bigfkc.storage.places.location import Location

SPARSE_ENCODINGS = ("csr_matrix", "csc_matrix")


@dataclass(frozen=True, eq=False)
class Tree:
    name: str
    arrays: dict[str, StoredArray]  # by path
    groups: dict[str, dict[str, Any]] = field(default_factory=dict)  # attributes by path; the root's is ""
    location: Location | None = None
    unreadable: dict[str, str] = field(default_factory=dict)  # why a member could not be opened, by path
    images: dict[str, str] = field(default_factory=dict)  # each pyramid's finest level, by its group's path
    aliases: dict[str, str] = field(default_factory=dict)  # what each of HDF5's links stands for

    def resolved(self, path: str) -> str:
        for _ in range(16):  # links may lead to links, and in a circle
            if alias := next((name for name in self.aliases if f"{path}/".startswith(f"{name}/")), None):
                path = (self.aliases[alias] + path.removeprefix(alias)).strip("/")
        return path

    def require_readable(self, *paths: str) -> None:
        """Refuse a member that could not be opened, or that holds or lies in one."""
        for lost, cause in self.unreadable.items():
            if any(f"{lost}/".startswith(f"{path}/") or path.startswith(f"{lost}/") for path in paths):
                raise InputError(
                    f"{lost} in {self.name} cannot be read ({cause}). Restore it or install its codec, or "
                    "choose other arrays with --array or --columns."
                )

    def encoding(self, path: str) -> str | None:
        """How AnnData says that a group is to be read."""
        return self.groups.get(path, {}).get("encoding-type")

    def inside(self, group: str) -> dict[str, StoredArray]:
        members = ((*posixpath.split(path), array) for path, array in self.arrays.items())
        return {name: array for parent, name, array in members if parent == group}

    def matrices(self) -> list[str]:
        """Paths of the numeric arrays and the sparse matrices."""
        sparse = [path for path in self.groups if self.encoding(path) in SPARSE_ENCODINGS]
        dense = (path for path, array in self.arrays.items() if array.is_numeric and array.shape)
        return sorted([*sparse, *(path for path in dense if posixpath.dirname(path) not in sparse)])

    def describe(self, path: str) -> str:
        shape = self.arrays[path].shape if path in self.arrays else self.groups[path].get("shape", ())
        return f"{path} ({' x '.join(map(str, shape))})" if len(shape) else path
