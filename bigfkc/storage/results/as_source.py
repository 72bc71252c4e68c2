"""A finished result as a source, whose rows have no values but come with their stored outputs."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from bigfkc.storage.blocks import Blocks, Box
from bigfkc.storage.conventions import Conventions
from bigfkc.storage.export.stored_result import StoredResult
from bigfkc.storage.formats.arrays.stored import StoredArray
from bigfkc.storage.formats.grids.coordinates import Coordinates
from bigfkc.storage.places.location import Location
from bigfkc.storage.source import ROW_NAMES, Layout, Rows, Source
from bigfkc.values import Array

if TYPE_CHECKING:
    import zarr


@dataclass(frozen=True, eq=False)
class ResultRows(Source):
    layout: Layout  # with the name and the fingerprint of the result's own input
    arrays: dict[str, StoredArray]
    weights: Array  # of a row of each cluster, since each row's own is not stored
    coordinates: Coordinates

    @classmethod
    def at(cls, location: Location, header: dict[str, Any], weights: Array) -> Self:
        stored, report = StoredResult.whole(location), header["report"]
        layout = Layout(
            name=header["input"]["name"],
            fingerprint=header["input"]["fingerprint"],
            conventions=Conventions.of(header),
            grid=stored.labels.shape,
            chunks=stored.labels.chunks,
            dims=stored.labels.dims,
            n_features=report["n_features"],
            dtype=np.dtype(np.float32),
            rows_masked=report.get("rows_masked", 0),
            row_names=stored.arrays.get(ROW_NAMES),
            locations=(location,),
        )
        arrays = {name: stored.arrays[name] for name in stored.row_arrays}
        beside = {name: array for name, array in stored.arrays.items() if name not in (*arrays, ROW_NAMES)}
        return cls(layout, arrays, weights, Coordinates(beside, stored.labels.attrs.get("grid_mapping")))

    def read(self, box: Box) -> Rows:
        given = {}
        for name, array in self.arrays.items():
            rest = array.shape[len(box.shape) :]
            given[name] = array.read((*box.slices, *(slice(0, n) for n in rest))).reshape(box.size, *rest)
        labels = given["labels"]
        return Rows(np.empty((box.size, 0), np.float32), self.weights[labels], labels >= 0, given)

    def read_bytes(self, blocks: Blocks) -> int:
        """As stored, as decoded, and without the rows that have no label."""
        cells = sum(a.dtype.itemsize * np.prod(a.shape[len(blocks.grid) :]) for a in self.arrays.values())
        return int(3 * blocks.rows * cells)

    def check_visible(self) -> None:
        self.arrays["labels"].check_visible()

    def describe_grid(self, result: "zarr.Group") -> dict[str, Any]:
        return self.coordinates.write(result)
