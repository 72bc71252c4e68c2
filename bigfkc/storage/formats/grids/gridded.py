"""Rows from one or more arrays on a common grid."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from bigfkc.storage.blocks import Blocks, Box
from bigfkc.storage.formats.grids.coordinates import Coordinates
from bigfkc.storage.formats.grids.variable import Variable
from bigfkc.storage.places.location import Location
from bigfkc.storage.source import MIB, Layout, Rows, Source
from bigfkc.storage.staging import Tile, stage_tiles, writing_bytes
from bigfkc.values import Array

if TYPE_CHECKING:
    import zarr

MOST_DECODES = 4  # beyond this, one copy costs less than decoding each chunk again for every block
TILE_BYTES = 32 * MIB


@dataclass(frozen=True, eq=False)
class GriddedSource(Source):
    layout: Layout
    variables: tuple[Variable, ...]
    coordinates: Coordinates | None = None

    def read(self, box: Box) -> Rows:
        if len(self.variables) == 1:
            return Rows(self.variables[0].read(box))
        values = np.empty((box.size, self.layout.n_features), self.layout.dtype)
        for columns, variable in _side_by_side(self.variables):
            values[:, columns] = variable.read(box)
        return Rows(values)

    def read_bytes(self, blocks: Blocks) -> int:
        joined = blocks.rows * self.layout.row_bytes if len(self.variables) > 1 else 0
        return joined + max(variable.read_bytes(blocks.shape) for variable in self.variables)

    def unpacked(self, stored: float) -> Array:
        return np.concatenate([variable.unpacked(stored) for variable in self.variables])

    def part(self, box: Box) -> Source:
        return GriddedSource(self.layout, tuple(variable.part(box) for variable in self.variables))

    def check_visible(self) -> None:
        for variable in self.variables:
            variable.array.check_visible()

    def staging_reason(self, blocks: Blocks) -> str | None:
        for variable in self.variables:
            decodes = math.prod(-(-c // b) for c, b in zip(variable.chunks, blocks.shape, strict=True))
            if decodes > MOST_DECODES:
                array = variable.array
                return f"each {array.chunks} chunk of {array.name} would be decoded {decodes:,} times a pass"
        return None

    def staging_bytes(self, blocks: Blocks) -> int:
        width = self._tile_width(blocks)
        reading = max(strip.read_bytes(self._tiling(strip, blocks).shape) for _, strip in self._strips(width))
        return reading + writing_bytes(blocks.rows * width * self.layout.dtype.itemsize)

    def staged(self, where: Location, blocks: Blocks) -> Source:
        width = self._tile_width(blocks)
        tiles = (
            Tile(box, columns, strip.read(box))
            for columns, strip in self._strips(width)
            for box in self._tiling(strip, blocks)
        )
        return stage_tiles(self, tiles, where, blocks, width)

    def describe_grid(self, result: "zarr.Group") -> dict[str, Any]:
        return self.coordinates.write(result) if self.coordinates else {}

    def _tile_width(self, blocks: Blocks) -> int:
        """Features to copy at once: whole chunks, as many as fit a tile."""
        if len(self.variables) > 1:
            return min(len(variable.features) for variable in self.variables)
        (variable,) = self.variables
        step = variable.chunk_width
        chunk = math.prod(self._tiling(variable, blocks).shape) * step * self.layout.dtype.itemsize
        return min(self.layout.n_features, step * max(1, TILE_BYTES // chunk))

    def _strips(self, width: int) -> Iterator[tuple[slice, Variable]]:
        return _side_by_side(
            [
                variable.taking(variable.features[start : start + width])
                for variable in self.variables
                for start in range(0, len(variable.features), width)
            ]
        )

    def _tiling(self, variable: Variable, blocks: Blocks) -> Blocks:
        """Whole chunks, so that each is decoded once, and enough of them to span a block."""
        axes = zip(variable.chunks, blocks.shape, blocks.grid, strict=True)
        return Blocks(blocks.grid, tuple(min(length, c * -(-b // c)) for c, b, length in axes))


def gridded_source(
    variables: Sequence[Variable], coordinates: Coordinates | None = None, **described: Any
) -> GriddedSource:
    """`described` holds the fields of the layout that the arrays do not settle; `name` at least."""
    arrays = list({id(variable.array): variable.array for variable in variables}.values())
    surveys = [array.survey() for array in arrays]
    listings = dict(zip(map(id, arrays), surveys, strict=True))
    absent = [variable.absent_in(listings[id(variable.array)]) for variable in variables]
    grid = described.pop("grid", None) or tuple(map(max, zip(*(v.grid for v in variables), strict=True)))
    dtype = np.result_type(*(variable.packing.dtype for variable in variables))
    n_features = sum(len(variable.features) for variable in variables)
    layout = Layout(
        grid=grid,
        n_features=n_features,
        dtype=dtype,
        chunks=max((variable.chunks for variable in variables), key=math.prod),
        locations=tuple(dict.fromkeys(array.location for array in arrays if array.location)),
        library_bytes=max(array.library_bytes for array in arrays),
        fingerprint={
            "shape": [*grid, n_features],
            "dtype": np.result_type(*(variable.recorded_dtype for variable in variables)).name,
            "chunks": [list(array.chunks) for array in arrays],
            "objects": [survey.digest for survey in surveys],
        },
        absent=tuple(filter(None, absent)) if all(absent) else (),
        **described,
    )
    found = (warning for survey in surveys for warning in survey.warnings)
    return GriddedSource(replace(layout, warnings=(*layout.warnings, *found)), tuple(variables), coordinates)


def _side_by_side(variables: Sequence[Variable]) -> Iterator[tuple[slice, Variable]]:
    start = 0
    for variable in variables:
        yield slice(start, start := start + len(variable.features)), variable
