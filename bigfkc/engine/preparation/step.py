"""What every step of a preparation is, and the tiles that steps work on."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from bigfkc.values import Array, Value

MOST_PLAIN_FEATURES = 2048  # wider rows are projected, whether they are dense or sparse
_TILE_VALUES, _SPARSE_TILE_ROWS = 2**20, 4096


class Step(Value, ABC):
    """A frozen dataclass, complete once fitted. A row's outcome does not depend on the other rows."""

    @abstractmethod
    def __call__(self, rows: Any) -> Any:
        """A new array, from a tile of dense or CSR rows. It is dense, unless a projection follows."""

    @abstractmethod
    def undone(self, points: Array) -> Array:
        """The rows that these points stand for, as nearly as the step lets them be told."""

    def width(self, n_features: int) -> int:
        """Of its outcome, for rows of so many features."""
        return n_features


def spans(rows: Any, *, made_dense: bool = False, width: int = 0) -> list[slice]:
    """Tiles of bounded size. Wide sparse rows are not made dense, unless `made_dense` says they will be."""
    stays_sparse = not (made_dense or isinstance(rows, np.ndarray)) and rows.shape[1] > MOST_PLAIN_FEATURES
    step = _SPARSE_TILE_ROWS if stays_sparse else max(1, _TILE_VALUES // max(width, rows.shape[1]))
    return [slice(first, first + step) for first in range(0, rows.shape[0], step)]


def dense(rows: Any) -> Array:
    return rows if isinstance(rows, np.ndarray) else rows.toarray()
