"""A flag or a small number for each row of a grid, worked out once and kept as compressed tiles.

So no pass works them out again, no worker needs the file that they came from, and a row's code is the same
whatever the block that it is read in.
"""

import hashlib
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from bigfkc.storage.blocks import Blocks, Box, Shape
from bigfkc.storage.formats.zarr_arrays import chunks_under
from bigfkc.storage.source import MIB, Layout
from bigfkc.values import Array

_TILE_ROWS, _SLAB_ROWS = 2**17, 2**20


@dataclass(frozen=True, eq=False)
class RowCodes:
    axes: tuple[int, ...]  # of the grid, which the tiles span; the codes are repeated along the others
    tile: Shape
    dtype: np.dtype[Any]  # flags are kept as bits
    tiles: dict[Shape, bytes]  # by index, and padded to their full shape; one that is all 0 is absent

    @classmethod
    def of(
        cls, tiling: Blocks, codes_in: Callable[[Box], Array], dtype: type, axes: tuple[int, ...] = ()
    ) -> Self:
        """`codes_in` is asked for each box in turn. `tiling` is of these `axes`, or of the whole grid."""
        tiles = {}
        for box in tiling:
            codes: Array = codes_in(box).astype(dtype, copy=False).reshape(box.shape)
            if codes.any():
                whole = np.pad(codes, [(0, n) for n in np.subtract(tiling.shape, box.shape)])
                index = tuple(start // n for start, n in zip(box.start, tiling.shape, strict=True))
                tiles[index] = zlib.compress((np.packbits(whole) if dtype is bool else whole).tobytes(), 1)
        return cls(axes or tuple(range(len(tiling.grid))), tiling.shape, np.dtype(dtype), tiles)

    def __or__(self, other: Self) -> Self:
        """The flags of either."""
        tiles = self.tiles | other.tiles
        for index in self.tiles.keys() & other.tiles.keys():
            own, others = (np.frombuffer(zlib.decompress(c.tiles[index]), np.uint8) for c in (self, other))
            tiles[index] = zlib.compress((own | others).tobytes(), 1)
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
        """The codes of the box's rows, in C order."""
        area = self._area(box)
        codes = np.zeros([span.stop - span.start for span in area], self.dtype)
        for index, spans in chunks_under(area, self.tile):
            if index in self.tiles:
                part = tuple(_from(span, i * n) for span, i, n in zip(spans, index, self.tile, strict=True))
                place = tuple(_from(span, of.start) for span, of in zip(spans, area, strict=True))
                codes[place] = self._decoded(self.tiles[index])[part]
        others = tuple(axis for axis in range(len(box.shape)) if axis not in self.axes)
        codes = codes.transpose(np.argsort(self.axes))
        return np.broadcast_to(np.expand_dims(codes, others), box.shape).ravel()

    def part(self, box: Box) -> Self:
        """Enough to read this box, which is all that a worker need be sent."""
        under = (index for index, _ in chunks_under(self._area(box), self.tile))
        return replace(self, tiles={index: self.tiles[index] for index in under if index in self.tiles})

    def _area(self, box: Box) -> tuple[slice, ...]:
        return tuple(box.slices[axis] for axis in self.axes)

    def _decoded(self, tile: bytes) -> Array:
        content = zlib.decompress(tile)
        if self.dtype != bool:
            return np.frombuffer(content, self.dtype).reshape(self.tile)
        return np.unpackbits(np.frombuffer(content, np.uint8), count=np.prod(self.tile)).reshape(self.tile)


def tiling_of(layout: Layout) -> Blocks:
    """Boxes in which any of the input's columns, or its rows, are cheap to read."""
    return Blocks.following(layout.grid, layout.chunks, min(_TILE_ROWS, layout.rows_in(16 * MIB)))


def slabs(grid: Shape) -> Iterator[tuple[int, Box]]:
    """Boxes of consecutive rows, in order, each with the number of its first row."""
    for box in Blocks.following(grid, (1,) * len(grid), _SLAB_ROWS):
        yield int(np.ravel_multi_index(box.start, grid)), box


def _from(span: slice, origin: int) -> slice:
    return slice(span.start - origin, span.stop - origin)
