"""Work on many rows with the scratch memory of a few."""

from collections.abc import Callable

import numpy as np

from bigfkc.values import Array

_TILE_VALUES = 2**17


def by_tiles(function: Callable[[Array], Array], rows: Array, tile_rows: int | None = None) -> Array:
    """`function(rows)`, for a function that treats each row by itself. A default tile stays in cache."""
    step = tile_rows or max(1, _TILE_VALUES // rows.shape[1])
    return np.concatenate([function(rows[first : first + step]) for first in range(0, len(rows) or 1, step)])
