"""A finished result's arrays, as the named columns or bands of an export."""

from dataclasses import dataclass
from typing import Self

from bigfkc.errors import InputError
from bigfkc.storage.blocks import Blocks, Box
from bigfkc.storage.formats.arrays.stored import StoredArray
from bigfkc.storage.formats.arrays.zarr_array import open_node
from bigfkc.storage.formats.arrays.zarr_group import zarr_tree
from bigfkc.storage.places.location import Location
from bigfkc.values import Array

ROW_ARRAYS = ("labels", "memberships", "membership_clusters")


@dataclass(frozen=True, eq=False)
class StoredResult:
    arrays: dict[str, StoredArray]  # the row arrays and the coordinates

    @classmethod
    def at(cls, location: Location) -> Self:
        arrays = zarr_tree(open_node(location), location).inside("")
        # Every chunk of a result is written, so an absent one would be exported as skipped rows.
        if "labels" not in arrays or any(arrays[n].survey().warnings for n in ROW_ARRAYS if n in arrays):
            raise InputError(
                f"{location} has lost chunks. Run the command that made it again, which mends it."
            )
        return cls(arrays)

    @property
    def labels(self) -> StoredArray:
        return self.arrays["labels"]

    @property
    def dims(self) -> tuple[str, ...]:
        return self.labels.dims or ()

    @property
    def blocks(self) -> Blocks:
        return Blocks(self.labels.shape, self.labels.chunks)

    @property
    def names(self) -> list[str]:
        kept = self.arrays["memberships"].shape[-1] if "memberships" in self.arrays else 0
        if "membership_clusters" not in self.arrays:
            return ["label", *(f"membership_{cluster}" for cluster in range(kept))]
        return ["label", *(f"top{rank + 1}_{of}" for of in ("membership", "cluster") for rank in range(kept))]

    def coordinate(self, dim: str) -> StoredArray | None:
        array = self.arrays.get(dim)
        return array if array is not None and array.dims == (dim,) and dim not in ROW_ARRAYS else None

    def read(self, box: Box) -> dict[str, Array]:
        """Each column's values, flat."""
        columns: list[Array] = []
        for array in (self.arrays[name] for name in ROW_ARRAYS if name in self.arrays):
            trailing = (slice(0, length) for length in array.shape[len(box.shape) :])
            columns.extend(array.read((*box.slices, *trailing)).reshape(box.size, -1).T)
        return dict(zip(self.names, columns, strict=True))
