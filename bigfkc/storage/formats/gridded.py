"""Rows from one or more arrays on a common grid.

MERGED storage.formats.grids.variable: A stored array seen as rows of features.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from bigfkc.errors import InputError
from bigfkc.storage.blocks import Blocks, Box, Shape
from bigfkc.storage.formats.arrays import ChunkListing, Slices, StoredArray
from bigfkc.storage.formats.cf_conventions import Coordinates, Packing
from bigfkc.storage.places.location import Location
from bigfkc.storage.source import MIB, AbsentChunks, Layout, Rows, Source
from bigfkc.storage.staging import Tile, stage_tiles, writing_bytes
from bigfkc.values import Array

if TYPE_CHECKING:
    import zarr

PIECE_BYTES = 2**23


@dataclass(frozen=True, eq=False)
class Variable:
    array: StoredArray
    axes: tuple[int | None, ...]  # the array's axis for each axis of the grid; None where it is constant
    feature_axis: int | None  # None: the array is one feature
    features: Sequence[int]  # positions along the feature axis, in the order wanted
    packing: Packing

    @classmethod
    def of(
        cls, array: StoredArray, feature_axis: int | None, axes: Sequence[int | None] | None = None
    ) -> Self:
        if not array.is_numeric:
            raise InputError(
                f"{array.name} holds {array.dtype} values, which are not numeric. "
                "Choose or write an array of real numbers."
            )
        if not array.shape or 0 in array.shape:
            raise InputError(f"{array.name} is empty: its shape is {array.shape}. Give it rows of numbers.")
        if axes is None:
            axes = [axis for axis in range(len(array.shape)) if axis != feature_axis]
        width = 1 if feature_axis is None else array.shape[feature_axis]
        packing = Packing.of(array)
        if any(part is not None and part.size not in (1, width) for part in (packing.scale, packing.offset)):
            raise InputError(
                f"The scale_factor and add_offset of {array.name} must be one number, or one for each of "
                f"its {width} features. Correct them, or choose their axis with --feature-dim."
            )
        return cls(array, tuple(axes), feature_axis, range(width), packing)

    @property
    def grid(self) -> Shape:
        return self._along_grid(self.array.shape)

    @property
    def chunks(self) -> Shape:
        return self._along_grid(tuple(map(min, self.array.chunks, self.array.shape)))

    @property
    def recorded_dtype(self) -> np.dtype[Any]:
        """The type in stored fingerprints, which neither a default fill nor a valid range widens."""
        attrs = {key: value for key, value in self.array.attrs.items() if not key.startswith("valid_")}
        return Packing.declared(attrs, self.array.dtype, self.array.name).dtype

    @property
    def chunk_width(self) -> int:
        """Features in one chunk."""
        return 1 if self.feature_axis is None else self.array.chunks[self.feature_axis]

    def absent_in(self, listing: ChunkListing) -> AbsentChunks | None:
        if (flags := listing.absent) is None:
            return None
        if (axis := self.feature_axis) is not None:
            own = np.unique(np.floor_divide(self.features, listing.chunks[axis]))
            flags = np.asarray(flags.take(own, axis).all(axis, keepdims=True))
        order = [axis for axis in (*self.axes, self.feature_axis) if axis is not None]
        flags = flags.transpose(order).reshape(self._along_grid(flags.shape))
        return AbsentChunks(flags, self._along_grid(listing.chunks), (0,) * len(self.axes))

    def unpacked(self, stored: float) -> Array:
        packing = replace(self.packing, dtype=np.dtype(np.float64), meant=None)
        values = np.full(self._span.stop - self._span.start, np.nan if self.array.takes_nodata else stored)
        return packing.unpack(values, self._span)[np.subtract(self.features, self._span.start)]

    def taking(self, features: Sequence[int]) -> Self:
        run = range(features[0], features[0] + len(features))
        return replace(self, features=run if list(features) == list(run) else features)

    def part(self, box: Box) -> Self:
        return replace(self, array=self.array.part(self._slices(box)))

    def read(self, box: Box) -> Array:
        """(box.size, n_features). An array that already has this form is not copied."""
        pieces = self._pieces(box.shape)
        if len(pieces) == 1:
            return self._read(box)
        values = np.empty((*box.shape, len(self.features)), self.packing.dtype)
        for piece in pieces:
            start, stop = np.add([piece.start, piece.stop], box.start).tolist()
            values[piece.slices] = self._read(Box(tuple(start), tuple(stop))).reshape(*piece.shape, -1)
        return values.reshape(box.size, -1)

    def _pieces(self, shape: Shape) -> Blocks:
        """A few features that lie far apart are read with all between them, so a piece at a time."""
        if isinstance(self.features, range):
            return Blocks(shape, shape)
        row = (self._span.stop - self._span.start) * self.packing.dtype.itemsize
        return Blocks.following(shape, self.chunks, max(PIECE_BYTES // row, math.prod(self.chunks)))

    def _read(self, box: Box) -> Array:
        span = self._span
        stored = self.array.read(self._slices(box))
        order = [axis for axis in (*self.axes, self.feature_axis) if axis is not None]
        values = self.packing.unpack(stored.transpose(order), span)
        if None in self.axes:
            present = [1 if axis is None else n for axis, n in zip(self.axes, box.shape, strict=True)]
            values = np.broadcast_to(values.reshape(*present, -1), (*box.shape, span.stop - span.start))
        values = values.reshape(box.size, -1)
        if isinstance(self.features, range):
            return values
        return values.take(np.subtract(self.features, span.start), axis=1)

    def read_bytes(self, shape: Shape) -> int:
        """Peak memory of reading a box of this shape that begins at a multiple of it."""
        if len(pieces := self._pieces(shape)) > 1:
            whole = math.prod(shape) * len(self.features) * self.packing.dtype.itemsize
            return whole + self.read_bytes(pieces.shape)
        array, size = self.array, self.array.dtype.itemsize
        slices = self._slices(Box((0,) * len(shape), shape))
        cells = math.prod(span.stop - span.start for span in slices)
        touched = math.prod(map(_decoded_length, slices, array.chunks, array.shape))
        scratch = array.scratch_bytes(cells * size, touched * size, math.prod(array.chunks) * size)
        in_order = self.feature_axis in (None, len(array.shape) - 1) and self.axes == tuple(range(len(shape)))
        as_stored = in_order and self.packing.dtype == array.dtype and self.packing.is_plain
        copies = (not as_stored) + (not isinstance(self.features, range))
        return cells * size + max(scratch, copies * cells * (self.packing.dtype.itemsize + 1))

    @property
    def _span(self) -> slice:
        if isinstance(self.features, range):
            return slice(self.features.start, self.features.stop)
        return slice(min(self.features), max(self.features) + 1)

    def _slices(self, box: Box) -> Slices:
        by_axis = dict(zip(self.axes, box.slices, strict=True)) | {self.feature_axis: self._span}
        return tuple(by_axis[axis] for axis in range(len(self.array.shape)))

    def _along_grid(self, lengths: Shape) -> Shape:
        return tuple(1 if axis is None else lengths[axis] for axis in self.axes)


def _decoded_length(span: slice, chunk: int, length: int) -> int:
    """The most that whole chunks cover along one axis, over spans like this one."""
    wanted = span.stop - span.start
    straddles = wanted % chunk != 0 and chunk % wanted != 0
    return int(chunk * min(-(-wanted // chunk) + straddles, -(-length // chunk)))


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
