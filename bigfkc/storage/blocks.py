"""The grid of rows, and its division into blocks.

The rows of a table form a 1-D grid; the pixels of a raster an N-D one. A row's number is its position in
C order, whatever the blocks are.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np

from bigfkc.values import Array

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Box:
    """A rectangular part of the grid. Its rows are taken in C order."""

    start: Shape
    stop: Shape

    @classmethod
    def around(cls, numbers: Array, grid: Shape) -> Self:
        """The smallest box that holds these rows."""
        axes = np.unravel_index(numbers, grid)
        return cls(tuple(int(a.min()) for a in axes), tuple(int(a.max()) + 1 for a in axes))

    @property
    def shape(self) -> Shape:
        return tuple(b - a for a, b in zip(self.start, self.stop, strict=True))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def slices(self) -> tuple[slice, ...]:
        return tuple(map(slice, self.start, self.stop))

    def row_numbers(self, grid: Shape) -> Array:
        numbers = np.arange(self.start[0], self.stop[0], dtype=np.int64)
        for start, stop, length in zip(self.start[1:], self.stop[1:], grid[1:], strict=True):
            numbers = (numbers[:, None] * length + np.arange(start, stop)).ravel()
        return numbers

    def positions(self, numbers: Array, grid: Shape) -> Array:
        """Where rows that lie in this box come among its rows."""
        axes = zip(np.unravel_index(numbers, grid), self.start, strict=True)
        return np.asarray(np.ravel_multi_index(tuple(axis - start for axis, start in axes), self.shape))

    def __str__(self) -> str:
        spans = ", ".join(f"{a}:{b}" for a, b in zip(self.start, self.stop, strict=True))
        return f"rows [{spans}]"


@dataclass(frozen=True)
class Blocks:
    """A regular division of the grid. A block is the unit of work, and one chunk of each output array."""

    grid: Shape
    shape: Shape

    @classmethod
    def following(cls, grid: Shape, chunks: Shape, most_rows: int) -> Self:
        """Blocks of at most `most_rows` rows: whole chunks where those fit, else equal parts of one."""
        shape = [min(chunk, length) for chunk, length in zip(chunks, grid, strict=True)]
        for axis in range(len(shape)):
            room = max(1, most_rows // math.prod(shape[axis + 1 :]))
            shape[axis] = math.ceil(shape[axis] / math.ceil(shape[axis] / room))
        for axis in reversed(range(len(shape))):
            shape[axis] = min(grid[axis], shape[axis] * max(1, most_rows // math.prod(shape)))
        return cls(grid, tuple(shape))

    @property
    def counts(self) -> Shape:
        return tuple(-(-length // step) for length, step in zip(self.grid, self.shape, strict=True))

    @property
    def rows(self) -> int:
        """Rows in a full block."""
        return math.prod(self.shape)

    def __len__(self) -> int:
        return math.prod(self.counts)

    def __getitem__(self, index: int) -> Box:
        start = np.multiply(np.unravel_index(index, self.counts), self.shape)
        return Box(tuple(start.tolist()), tuple(np.minimum(start + self.shape, self.grid).tolist()))

    def __iter__(self) -> Iterator[Box]:
        return (self[index] for index in range(len(self)))

    def holding(self, numbers: Array) -> Array:
        """The index of the block that holds each of these rows."""
        axes = zip(np.unravel_index(numbers, self.grid), self.shape, strict=True)
        return np.asarray(np.ravel_multi_index(tuple(axis // step for axis, step in axes), self.counts))
