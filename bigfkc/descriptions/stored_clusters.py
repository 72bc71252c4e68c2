"""A result's own arrays, as something that the engine can scan."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from bigfkc.descriptions.levels import Levels
from bigfkc.storage.blocks import Box
from bigfkc.storage.formats.arrays.stored import StoredArray
from bigfkc.storage.retry import retried
from bigfkc.storage.source import Layout, Rows, Source
from bigfkc.values import Array


@dataclass(frozen=True, eq=False)
class StoredClusters(Source):
    """One feature: each row's cluster in the finest partition, or -1."""

    array: StoredArray
    levels: Levels

    @cached_property
    def layout(self) -> Layout:  # type: ignore[override]
        array, dtype = self.array, np.dtype(np.int32)
        return Layout(name=array.name, grid=array.shape, n_features=1, dtype=dtype, chunks=array.chunks)

    def read(self, box: Box) -> Rows:
        return Rows(self.levels.clusters(read_rows(self.array, box))[:, None])

    def check_visible(self) -> None:
        self.array.check_visible()


def read_rows(array: StoredArray, box: Box) -> Array:
    """A box of a per-row array, with the grid made flat."""
    trailing = array.shape[len(box.shape) :]
    return retried(array.read)((*box.slices, *(slice(0, n) for n in trailing))).reshape(box.size, *trailing)
