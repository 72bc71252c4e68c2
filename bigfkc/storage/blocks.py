"""The grid of rows, and its division into blocks.

The rows of a table form a 1-D grid, and the pixels of a raster an N-D one. A row's number is its position in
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
    def from_row_numbers(cls, numbers: Array, grid: Shape) -> Self:
        """Return the smallest box that holds the rows with these numbers."""
        axes = np.unravel_index(numbers, grid)
        return cls(tuple(int(axis.min()) for axis in axes), tuple(int(axis.max()) + 1 for axis in axes))

    @property
    def shape(self) -> Shape:
        return tuple(stop - start for start, stop in zip(self.start, self.stop, strict=True))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def slices(self) -> tuple[slice, ...]:
        return tuple(map(slice, self.start, self.stop))

    def shift(self, offset: int) -> Self:
        """Return the box moved along the first axis."""
        return type(self)((self.start[0] + offset, *self.start[1:]), (self.stop[0] + offset, *self.stop[1:]))

    def row_numbers(self, grid: Shape) -> Array:
        numbers = np.arange(self.start[0], self.stop[0], dtype=np.int64)
        for start, stop, length in zip(self.start[1:], self.stop[1:], grid[1:], strict=True):
            numbers = (numbers[:, None] * length + np.arange(start, stop)).ravel()
        return numbers

    def locate_rows(self, numbers: Array, grid: Shape) -> Array:
        """Return the positions among the box's rows of the rows with these numbers, which must lie in it."""
        axes = zip(np.unravel_index(numbers, grid), self.start, strict=True)
        return np.asarray(np.ravel_multi_index(tuple(axis - start for axis, start in axes), self.shape))

    def __str__(self) -> str:
        spans = ", ".join(f"{start}:{stop}" for start, stop in zip(self.start, self.stop, strict=True))
        return f"rows [{spans}]"


@dataclass(frozen=True)
class Blocks:
    """A regular division of the grid. A block is the unit of work, and one chunk of each output array."""

    grid: Shape
    shape: Shape

    @classmethod
    def from_chunks(cls, grid: Shape, chunks: Shape, max_rows: int) -> Self:
        """Return blocks of at most `max_rows` rows: whole chunks if those fit, else equal parts of one."""
        shape = [min(chunk, length) for chunk, length in zip(chunks, grid, strict=True)]
        # Split a chunk that is too large, along the first axes where possible.
        for axis in range(len(shape)):
            max_length = max(1, max_rows // math.prod(shape[axis + 1 :]))
            n_parts = math.ceil(shape[axis] / max_length)
            shape[axis] = math.ceil(shape[axis] / n_parts)
        # Join chunks that are small, along the last axes where possible.
        for axis in reversed(range(len(shape))):
            shape[axis] = min(grid[axis], shape[axis] * max(1, max_rows // math.prod(shape)))
        return cls(grid, tuple(shape))

    @property
    def counts(self) -> Shape:
        """The number of blocks along each axis."""
        return tuple(-(-length // step) for length, step in zip(self.grid, self.shape, strict=True))

    @property
    def rows(self) -> int:
        """The number of rows in a full block."""
        return math.prod(self.shape)

    def __len__(self) -> int:
        return math.prod(self.counts)

    def __getitem__(self, index: int) -> Box:
        start = np.multiply(np.unravel_index(index, self.counts), self.shape)
        return Box(tuple(start.tolist()), tuple(np.minimum(start + self.shape, self.grid).tolist()))

    def __iter__(self) -> Iterator[Box]:
        return (self[index] for index in range(len(self)))

    def find_blocks(self, numbers: Array) -> Array:
        """Return the index of the block that holds each of these rows."""
        axes = zip(np.unravel_index(numbers, self.grid), self.shape, strict=True)
        return np.asarray(np.ravel_multi_index(tuple(axis // step for axis, step in axes), self.counts))
