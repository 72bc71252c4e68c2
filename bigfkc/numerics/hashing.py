"""Hashing rows of numbers by their values."""

from typing import Any

import numpy as np

from bigfkc.numerics.lanes import in_place, inlined
from bigfkc.values import Array

_TILE_CELLS = 2**18


def hash_rows(values: Any, seed: int) -> Array:
    """Return 64 bits for each dense or CSR row. Neither the form nor the type of the numbers changes them."""
    hashes = np.empty(values.shape[0], np.uint64)
    is_dense = isinstance(values, np.ndarray)
    n_cells = values.size if is_dense else values.nnz
    step = max(1, _TILE_CELLS * len(hashes) // max(n_cells, 1))
    for first in range(0, len(hashes), step):
        tile = values[first : first + step]
        if is_dense:
            cells = tile.ravel()
            starts = np.arange(len(tile) + 1) * tile.shape[1]
            columns = np.tile(np.arange(tile.shape[1]), len(tile))
        else:
            tile.sum_duplicates()
            cells, starts, columns = tile.data, tile.indptr.astype(np.int64), tile.indices.astype(np.int64)
        numbers = cells.astype(np.float64) + 0.0  # This turns -0 into 0.
        numbers[np.isnan(numbers)] = np.nan  # NaN has many encodings.
        bits = numbers.view(np.uint64)
        if cells.dtype.kind in "iu":  # A float would round the largest integers.
            bits = bits ^ np.where(np.abs(numbers) < 2**53, 0, cells).astype(np.uint64)
        _sum_cell_hashes(bits, columns, starts, np.uint64(seed), hashes[first : first + step])
    return hashes


@inlined
def _mix_bits(z: Any) -> Any:
    """Scramble 64 bits, as the SplitMix64 generator does."""
    z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return z ^ (z >> np.uint64(31))


@in_place
def _sum_cell_hashes(bits: Array, columns: Array, starts: Array, seed: Any, hashes: Array) -> None:
    """A zero adds nothing, so that dense and sparse rows agree."""
    key = _mix_bits(seed + np.uint64(1))
    for row in range(len(hashes)):
        total = key
        for at in range(np.uintp(starts[row]), np.uintp(starts[row + 1])):
            if bits[at]:
                total += _mix_bits(bits[at] ^ _mix_bits(key + np.uint64(columns[at])))
        hashes[row] = _mix_bits(total)
