"""Rows from one or more arrays on a common grid."""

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
from bigfkc.storage.source import MIB, AbsentChunks, Layout, Rows, Segments, Source
from bigfkc.storage.staging import Tile, estimate_write_bytes, stage_tiles
from bigfkc.values import Array

if TYPE_CHECKING:
    import zarr

MAX_DECODES = 4  # If a pass would decode a chunk more often than this, staging a copy costs less.
PIECE_BYTES = 8 * MIB  # read at once, when the chosen features are not consecutive
TILE_BYTES = 32 * MIB  # copied at once, when staging


@dataclass(frozen=True, eq=False)
class Variable:
    """A stored array, seen as rows of features on a grid."""

    array: StoredArray
    axes: tuple[int | None, ...]  # the array's axis for each axis of the grid; None where it is repeated
    feature_axis: int | None  # None if the array is one feature
    features: Sequence[int]  # positions along the feature axis, in order; a `range` if they are consecutive
    packing: Packing

    @classmethod
    def from_array(
        cls, array: StoredArray, feature_axis: int | None, axes: Sequence[int | None] | None = None
    ) -> Self:
        """Take all of an array's features. By default, its other axes are the grid."""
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
        packing = Packing.from_array(array)
        if any(part is not None and part.size not in (1, width) for part in (packing.scale, packing.offset)):
            raise InputError(
                f"The scale_factor and add_offset of {array.name} must be one number, or one for each of "
                f"its {width} features. Correct them, or choose their axis with --feature-dim."
            )
        return cls(array, tuple(axes), feature_axis, range(width), packing)

    @property
    def grid(self) -> Shape:
        return self._to_grid_axes(self.array.shape)

    @property
    def chunks(self) -> Shape:
        return self._to_grid_axes(tuple(map(min, self.array.chunks, self.array.shape)))

    @property
    def fingerprint_dtype(self) -> np.dtype[Any]:
        """The type that stored fingerprints record, which neither a default fill nor a valid range widens."""
        attrs = {key: value for key, value in self.array.attrs.items() if not key.startswith("valid_")}
        return Packing.from_attrs(attrs, self.array.dtype, self.array.name).dtype

    @property
    def features_per_chunk(self) -> int:
        return 1 if self.feature_axis is None else self.array.chunks[self.feature_axis]

    def select_features(self, features: Sequence[int]) -> Self:
        consecutive = range(features[0], features[0] + len(features))
        return replace(self, features=consecutive if list(features) == list(consecutive) else features)

    def part(self, box: Box) -> Self:
        return replace(self, array=self.array.part(self._to_array_slices(box)))

    def find_absent_chunks(self, listing: ChunkListing) -> AbsentChunks | None:
        """Return where on the grid none of the chosen features is stored, or None if no chunk is absent."""
        flags = listing.absent
        if flags is None:
            return None
        axis = self.feature_axis
        if axis is not None:
            used_chunks = np.unique(np.floor_divide(self.features, listing.chunks[axis]))
            flags = np.asarray(flags.take(used_chunks, axis).all(axis, keepdims=True))
        flags = flags.transpose(self._axis_order).reshape(self._to_grid_axes(flags.shape))
        return AbsentChunks(flags, self._to_grid_axes(listing.chunks), (0,) * len(self.axes))

    def unpack_value(self, stored: float) -> Array:
        """Return what `read` gives for this stored value in each feature, as `Source` requires."""
        span = self._feature_span
        packing = replace(self.packing, dtype=np.dtype(np.float64), stored_as=None)
        values = np.full(span.stop - span.start, np.nan if self.array.applies_nodata else stored)
        return packing.unpack(values, span)[np.subtract(self.features, span.start)]

    def read(self, box: Box) -> Array:
        """Return the rows, (box.size, n_features). An array that already has this form is not copied."""
        pieces = self._split_into_pieces(box.shape)
        if len(pieces) == 1:
            return self._read_piece(box)
        values = np.empty((*box.shape, len(self.features)), self.packing.dtype)
        for piece in pieces:
            start, stop = np.add([piece.start, piece.stop], box.start).tolist()
            values[piece.slices] = self._read_piece(Box(tuple(start), tuple(stop))).reshape(*piece.shape, -1)
        return values.reshape(box.size, -1)

    def estimate_read_bytes(self, shape: Shape) -> int:
        """Return the peak memory of reading a box of this shape that begins at a multiple of it."""
        pieces = self._split_into_pieces(shape)
        if len(pieces) > 1:
            result_bytes = math.prod(shape) * len(self.features) * self.packing.dtype.itemsize
            return result_bytes + self.estimate_read_bytes(pieces.shape)
        array = self.array
        slices = self._to_array_slices(Box((0,) * len(shape), shape))
        n_cells = math.prod(span.stop - span.start for span in slices)
        stored_bytes = n_cells * array.dtype.itemsize
        n_decoded = math.prod(map(_max_decoded_length, slices, array.chunks, array.shape))
        chunk_bytes = math.prod(array.chunks) * array.dtype.itemsize
        scratch_bytes = array.scratch_bytes(stored_bytes, n_decoded * array.dtype.itemsize, chunk_bytes)
        in_order = self.feature_axis in (None, len(array.shape) - 1) and self.axes == tuple(range(len(shape)))
        is_used_as_stored = in_order and self.packing.dtype == array.dtype and self.packing.is_identity
        copy_bytes = n_cells * (self.packing.dtype.itemsize + 1)  # with a mask of the missing cells
        unpacked_bytes = 0 if is_used_as_stored else copy_bytes
        selected_bytes = 0 if isinstance(self.features, range) else copy_bytes
        return stored_bytes + max(scratch_bytes, unpacked_bytes + selected_bytes)

    def _split_into_pieces(self, shape: Shape) -> Blocks:
        """Split a box if the features lie apart, because they are read together with all between them."""
        if isinstance(self.features, range):
            return Blocks(shape, shape)
        row_bytes = (self._feature_span.stop - self._feature_span.start) * self.packing.dtype.itemsize
        return Blocks.from_chunks(shape, self.chunks, max(PIECE_BYTES // row_bytes, math.prod(self.chunks)))

    def _read_piece(self, box: Box) -> Array:
        span = self._feature_span
        stored = self.array.read(self._to_array_slices(box))
        values = self.packing.unpack(stored.transpose(self._axis_order), span)
        if None in self.axes:
            lengths = [1 if axis is None else n for axis, n in zip(self.axes, box.shape, strict=True)]
            values = np.broadcast_to(values.reshape(*lengths, -1), (*box.shape, span.stop - span.start))
        values = values.reshape(box.size, -1)
        if isinstance(self.features, range):
            return values
        return values.take(np.subtract(self.features, span.start), axis=1)

    @property
    def _feature_span(self) -> slice:
        """The shortest slice of the feature axis that covers the chosen features."""
        if isinstance(self.features, range):
            return slice(self.features.start, self.features.stop)
        return slice(min(self.features), max(self.features) + 1)

    @property
    def _axis_order(self) -> list[int]:
        """The array's axes in the order of the grid, with the features last."""
        return [axis for axis in (*self.axes, self.feature_axis) if axis is not None]

    def _to_array_slices(self, box: Box) -> Slices:
        by_axis = dict(zip(self.axes, box.slices, strict=True)) | {self.feature_axis: self._feature_span}
        return tuple(by_axis[axis] for axis in range(len(self.array.shape)))

    def _to_grid_axes(self, lengths: Shape) -> Shape:
        return tuple(1 if axis is None else lengths[axis] for axis in self.axes)


@dataclass(frozen=True, eq=False)
class GriddedSource(Source):
    """Rows whose features come from several variables, side by side."""

    layout: Layout
    variables: tuple[Variable, ...]
    coordinates: Coordinates | None = None

    def read(self, box: Box) -> Rows:
        if len(self.variables) == 1:
            return Rows(self.variables[0].read(box))
        values = np.empty((box.size, self.layout.n_features), self.layout.dtype)
        for columns, variable in _assign_columns(self.variables):
            values[:, columns] = variable.read(box)
        return Rows(values)

    def read_bytes(self, blocks: Blocks) -> int:
        joined_bytes = blocks.rows * self.layout.row_bytes if len(self.variables) > 1 else 0
        return joined_bytes + max(variable.estimate_read_bytes(blocks.shape) for variable in self.variables)

    def unpack_value(self, stored: float) -> Array:
        return np.concatenate([variable.unpack_value(stored) for variable in self.variables])

    def part(self, box: Box) -> Source:
        return GriddedSource(self.layout, tuple(variable.part(box) for variable in self.variables))

    def check_visible(self) -> None:
        for variable in self.variables:
            variable.array.check_visible()

    def staging_reason(self, blocks: Blocks) -> str | None:
        for variable in self.variables:
            axes = zip(variable.chunks, blocks.shape, strict=True)
            decodes = math.prod(-(-chunk // block) for chunk, block in axes)
            if decodes > MAX_DECODES:
                array = variable.array
                return f"each {array.chunks} chunk of {array.name} would be decoded {decodes:,} times a pass"
        return None

    def staging_bytes(self, blocks: Blocks) -> int:
        width = self._choose_strip_width(blocks)
        strips = self._split_into_strips(width)
        read_bytes = max(strip.estimate_read_bytes(_choose_tiles(strip, blocks).shape) for _, strip in strips)
        return read_bytes + estimate_write_bytes(blocks.rows * width * self.layout.dtype.itemsize)

    def stage(self, where: Location, blocks: Blocks) -> Source:
        width = self._choose_strip_width(blocks)
        tiles = (
            Tile(box, columns, strip.read(box))
            for columns, strip in self._split_into_strips(width)
            for box in _choose_tiles(strip, blocks)
        )
        return stage_tiles(self, tiles, where, blocks, width)

    def describe_grid(self, result: "zarr.Group") -> dict[str, Any]:
        return self.coordinates.write(result) if self.coordinates else {}

    def _choose_strip_width(self, blocks: Blocks) -> int:
        """Return how many features to stage at once: as many whole chunks as fit in a tile."""
        if len(self.variables) > 1:
            return min(len(variable.features) for variable in self.variables)
        (variable,) = self.variables
        step = variable.features_per_chunk
        step_bytes = math.prod(_choose_tiles(variable, blocks).shape) * step * self.layout.dtype.itemsize
        return min(self.layout.n_features, step * max(1, TILE_BYTES // step_bytes))

    def _split_into_strips(self, width: int) -> Iterator[tuple[slice, Variable]]:
        """Return variables of at most `width` features, each with its columns in the rows."""
        strips = [
            variable.select_features(variable.features[start : start + width])
            for variable in self.variables
            for start in range(0, len(variable.features), width)
        ]
        return _assign_columns(strips)


def make_gridded_source(
    variables: Sequence[Variable], coordinates: Coordinates | None = None, **layout_fields: Any
) -> GriddedSource:
    """Join variables in a source. `layout_fields` gives what the arrays do not settle: `name` at least."""
    arrays = list({id(variable.array): variable.array for variable in variables}.values())
    listings = {id(array): array.list_chunks() for array in arrays}
    absent = [variable.find_absent_chunks(listings[id(variable.array)]) for variable in variables]
    grid = layout_fields.pop("grid", None) or tuple(map(max, zip(*(v.grid for v in variables), strict=True)))
    n_features = sum(len(variable.features) for variable in variables)
    layout = Layout(
        grid=grid,
        n_features=n_features,
        dtype=np.result_type(*(variable.packing.dtype for variable in variables)),
        chunks=max((variable.chunks for variable in variables), key=math.prod),
        locations=tuple(dict.fromkeys(array.location for array in arrays if array.location)),
        library_bytes=max(array.library_bytes for array in arrays),
        fingerprint={
            "shape": [*grid, n_features],
            "dtype": np.result_type(*(variable.fingerprint_dtype for variable in variables)).name,
            "chunks": [list(array.chunks) for array in arrays],
            "objects": [listing.digest for listing in listings.values()],
        },
        absent=tuple(filter(None, absent)) if all(absent) else (),
        segments=_find_segments(variables, listings, grid[0]) if grid else None,
        **layout_fields,
    )
    chunk_warnings = (warning for listing in listings.values() for warning in listing.warnings)
    layout = replace(layout, warnings=(*layout.warnings, *chunk_warnings))
    return GriddedSource(layout, tuple(variables), coordinates)


def _find_segments(
    variables: Sequence[Variable], listings: dict[int, ChunkListing], length: int
) -> Segments | None:
    """Cut the first axis wherever a chunk ends in every array. Return None unless chunks have versions."""
    stored = [(variable.axes[0], listings[id(variable.array)]) for variable in variables]
    step = math.lcm(
        *(listing.object_shape[axis] for axis, listing in stored if axis is not None and listing.object_shape)
    )
    starts = np.arange(0, length, min(step, length))
    versions = np.zeros(len(starts), np.int64)
    for axis, listing in stored:
        if listing.versions is None:
            return None
        if axis is None:  # The array is repeated along the first axis, so every segment holds all of it.
            versions += listing.versions.sum()
        else:
            by_position = np.moveaxis(listing.versions, axis, 0).reshape(listing.versions.shape[axis], -1)
            versions += np.add.reduceat(by_position.sum(axis=1), starts // listing.object_shape[axis])
    return Segments(np.diff(np.r_[starts, length]), versions | 1)  # A segment of absent chunks is known too.


def _assign_columns(variables: Sequence[Variable]) -> Iterator[tuple[slice, Variable]]:
    """Yield each variable with the columns that it fills when they all stand side by side."""
    start = 0
    for variable in variables:
        stop = start + len(variable.features)
        yield slice(start, stop), variable
        start = stop


def _choose_tiles(variable: Variable, blocks: Blocks) -> Blocks:
    """Tile the grid with whole chunks, so that each is decoded once, and with enough to span a block."""
    axes = zip(variable.chunks, blocks.shape, blocks.grid, strict=True)
    tile_shape = tuple(min(length, chunk * -(-block // chunk)) for chunk, block, length in axes)
    return Blocks(blocks.grid, tile_shape)


def _max_decoded_length(span: slice, chunk: int, length: int) -> int:
    """Return the greatest length of whole chunks that a span of this size touches along one axis."""
    wanted = span.stop - span.start
    may_straddle = wanted % chunk != 0 and chunk % wanted != 0
    return int(chunk * min(-(-wanted // chunk) + may_straddle, -(-length // chunk)))
