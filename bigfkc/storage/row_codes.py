"""A flag or a small number for each row of a grid, computed once and kept as compressed tiles.

No pass has to compute them again, no worker needs the file that they came from, and a row's code is the same
whichever block it is read in.
"""

import hashlib
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from bigfkc.storage.blocks import Blocks, Box, Shape
from bigfkc.storage.formats.zarr_arrays import iter_chunks
from bigfkc.storage.source import MIB, Layout
from bigfkc.values import Array

_MAX_TILE_ROWS = 2**17
_MAX_SLAB_ROWS = 2**20


@dataclass(frozen=True, eq=False)
class RowCodes:
    axes: tuple[int, ...]  # the axes of the grid that the tiles span; the codes are repeated along the others
    tile: Shape  # the shape of one tile
    dtype: np.dtype[Any]  # if it is bool, the tiles hold packed bits
    tiles: dict[Shape, bytes]  # by index, each padded to the full shape; a tile of zeros is left out

    @classmethod
    def from_function(
        cls, tiling: Blocks, read_codes: Callable[[Box], Array], dtype: type, axes: tuple[int, ...] = ()
    ) -> Self:
        """Call `read_codes` on each box of `tiling` in turn. It covers these `axes`, or the whole grid."""
        tiles = {}
        for box in tiling:
            codes: Array = read_codes(box).astype(dtype, copy=False).reshape(box.shape)
            if codes.any():
                padded = np.pad(codes, [(0, margin) for margin in np.subtract(tiling.shape, box.shape)])
                index = tuple(start // step for start, step in zip(box.start, tiling.shape, strict=True))
                tiles[index] = zlib.compress((np.packbits(padded) if dtype is bool else padded).tobytes(), 1)
        return cls(axes or tuple(range(len(tiling.grid))), tiling.shape, np.dtype(dtype), tiles)

    def __or__(self, other: Self) -> Self:
        """Return the union of two sets of flags."""
        tiles = self.tiles | other.tiles
        for index in self.tiles.keys() & other.tiles.keys():
            left = np.frombuffer(zlib.decompress(self.tiles[index]), np.uint8)
            right = np.frombuffer(zlib.decompress(other.tiles[index]), np.uint8)
            tiles[index] = zlib.compress((left | right).tobytes(), 1)
        return replace(self, tiles=tiles)

    @property
    def nbytes(self) -> int:
        return sum(map(len, self.tiles.values()))

    def digest(self) -> str:
        digest = hashlib.sha256()
        for index in sorted(self.tiles):
            digest.update(str(index).encode() + zlib.decompress(self.tiles[index]))
        return digest.hexdigest()

    def read(self, box: Box) -> Array:
        """Return the codes of the box's rows, in C order."""
        area = self._project_box(box)
        codes = np.zeros([span.stop - span.start for span in area], self.dtype)
        for index, spans in iter_chunks(area, self.tile):
            if index in self.tiles:
                in_tile = _shift_spans(spans, [i * step for i, step in zip(index, self.tile, strict=True)])
                in_area = _shift_spans(spans, [span.start for span in area])
                codes[in_area] = self._decode_tile(self.tiles[index])[in_tile]
        repeated_axes = tuple(axis for axis in range(len(box.shape)) if axis not in self.axes)
        codes = codes.transpose(np.argsort(self.axes))
        return np.broadcast_to(np.expand_dims(codes, repeated_axes), box.shape).ravel()

    def part(self, box: Box) -> Self:
        """Keep only the tiles that this box needs, which is all that a worker has to be sent."""
        needed = (index for index, _ in iter_chunks(self._project_box(box), self.tile))
        return replace(self, tiles={index: self.tiles[index] for index in needed if index in self.tiles})

    def _project_box(self, box: Box) -> tuple[slice, ...]:
        return tuple(box.slices[axis] for axis in self.axes)

    def _decode_tile(self, tile: bytes) -> Array:
        content = zlib.decompress(tile)
        if self.dtype != bool:
            return np.frombuffer(content, self.dtype).reshape(self.tile)
        return np.unpackbits(np.frombuffer(content, np.uint8), count=np.prod(self.tile)).reshape(self.tile)


def choose_tiling(layout: Layout) -> Blocks:
    """Return boxes in which the input's rows, or any of its columns, are cheap to read."""
    return Blocks.from_chunks(layout.grid, layout.chunks, min(_MAX_TILE_ROWS, layout.count_rows_in(16 * MIB)))


def iter_slabs(grid: Shape) -> Iterator[tuple[int, Box]]:
    """Yield boxes of consecutive rows, in order, each with the number of its first row."""
    for box in Blocks.from_chunks(grid, (1,) * len(grid), _MAX_SLAB_ROWS):
        yield int(np.ravel_multi_index(box.start, grid)), box


def _shift_spans(spans: Sequence[slice], origin: Sequence[int]) -> tuple[slice, ...]:
    return tuple(slice(span.start - zero, span.stop - zero) for span, zero in zip(spans, origin, strict=True))
