"""A result on a grid, with each pixel's memberships averaged over the usable pixels around it.

The sums are of integers, so that a pixel's value does not depend on the window that it is computed in.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from bigfkc.errors import InputError
from bigfkc.storage.blocks import Blocks, Box
from bigfkc.storage.formats.arrays import Slices, StoredArray
from bigfkc.storage.formats.cf_conventions import find_map_axes
from bigfkc.storage.results.reader import ResultReader
from bigfkc.storage.source import MIB
from bigfkc.values import Array

WORKING_BYTES = 96 * MIB  # a piece's memberships, and a few planes of sums
_FIXED_POINT_ONE = 2**30  # the integer that stands for a membership of 1
# A box is smoothed in pieces, which are made of square tiles.
_TILE_SIDE = 256
_MAX_PIECE_PIXELS = 2**19
_MAX_PIECE_VALUES = 2**22
_LABELS = "labels"
_MEMBERSHIPS = "memberships"
_TOP_CLUSTERS = "membership_clusters"  # With --top, this array gives the cluster of each stored membership.


def smooth_result(result: ResultReader, size: int) -> ResultReader:
    """Average the memberships over squares of this side. Labels and certainty follow; other layers stay."""
    grid = result.blocks.grid
    if len(grid) < 2:
        raise InputError("--smooth is for rasters and cubes, but these rows lie on no grid. Leave it out.")
    if _MEMBERSHIPS not in result.row_arrays:
        raise InputError(
            "--smooth averages memberships, which --top 0 did not keep. Predict again with more."
        )
    stored = {name: result.arrays.get(name) for name in (_LABELS, _MEMBERSHIPS, _TOP_CLUSTERS)}
    intact = {name: array for name, array in stored.items() if array and not array.list_chunks().warnings}
    if lost := stored.keys() & (set(result.row_arrays) - intact.keys()):
        raise InputError(
            f"The result has lost chunks of its {min(lost)}. Run its command again, which mends it."
        )
    keeps_memberships = any(layer.array == _MEMBERSHIPS for layer in result.layers)
    smoother = _Smoother(intact, find_map_axes(grid, result.dims, result.arrays), size, keeps_memberships)
    fields = ("name", "shape", "dtype", "chunks", "dims", "attrs")
    views = {
        key: _SmoothedArray(smoother=smoother, key=key, **{name: getattr(array, name) for name in fields})
        for key, array in intact.items()
    }
    return replace(result, arrays=result.arrays | views)


@dataclass(frozen=True, eq=False)
class _Smoother:
    """Computes the smoothed labels and memberships of a box together."""

    arrays: dict[str, StoredArray]  # as they are stored
    axes: tuple[int, int]  # the map's two axes
    size: int  # the side of the square that is averaged over
    keeps_memberships: bool  # whether the memberships are wanted, as well as the labels
    # The last box is kept, because each array is asked for the same box in turn.
    cache: dict[Box, dict[str, Array]] = field(default_factory=dict)

    def read(self, box: Box) -> dict[str, Array]:
        if box not in self.cache:
            self.cache.clear()
            self.cache[box] = self._smooth_box(box)
        return self.cache[box]

    def _smooth_box(self, box: Box) -> dict[str, Array]:
        width = self.arrays[_MEMBERSHIPS].shape[-1]
        max_pixels = max(_TILE_SIDE**2, min(_MAX_PIECE_PIXELS, _MAX_PIECE_VALUES // width))
        tile = tuple(_TILE_SIDE if axis in self.axes else 1 for axis in range(len(box.shape)))
        outputs: dict[str, Array] = {}
        for piece in Blocks.from_chunks(box.shape, tile, max_pixels):
            start, stop = np.add([piece.start, piece.stop], box.start).tolist()
            for name, values in self._smooth_piece(Box(tuple(start), tuple(stop))).items():
                if name not in outputs:
                    shape = (*box.shape, *values.shape[len(tile) :])
                    outputs[name] = np.empty(shape, self.arrays[name].dtype)
                outputs[name][piece.slices] = values
        return outputs

    def _smooth_piece(self, box: Box) -> dict[str, Array]:
        padded, inner = self._add_halo(box)
        usable = self.arrays[_LABELS].read(padded) >= 0
        width = self.arrays[_MEMBERSHIPS].shape[-1]
        keeps_top = self.keeps_memberships and _TOP_CLUSTERS in self.arrays
        divisors = np.where(usable[inner], _FIXED_POINT_ONE * self._sum_around(usable, inner), np.nan)
        top_sums = np.full((width if keeps_top else 1, *box.shape), -1, np.int64)
        top_clusters = np.full(top_sums.shape, -1, np.int32)
        means = np.empty((*box.shape, width if self.keeps_memberships else 0), np.float32)
        for cluster, plane in self._iter_planes(padded, usable):
            sums = self._sum_around(np.rint(np.where(usable, plane, 0) * _FIXED_POINT_ONE), inner)
            if self.keeps_memberships and not keeps_top:
                means[..., cluster] = sums / divisors
            # Insert the cluster into each pixel's ranking. Whatever it displaces moves down a rank.
            clusters: Array | int = cluster
            for rank in range(len(top_sums)):
                is_higher = sums > top_sums[rank]
                top_sums[rank], sums = np.maximum(sums, top_sums[rank]), np.minimum(sums, top_sums[rank])
                top_clusters[rank], clusters = (
                    np.where(is_higher, clusters, top_clusters[rank]),
                    np.where(is_higher, top_clusters[rank], clusters),
                )
        top_clusters[:, ~usable[inner]] = -1
        outputs: dict[str, Array] = {_LABELS: top_clusters[0]}
        if keeps_top:
            outputs[_MEMBERSHIPS] = np.moveaxis(top_sums / divisors, 0, -1)
            outputs[_TOP_CLUSTERS] = np.moveaxis(top_clusters, 0, -1)
        elif self.keeps_memberships:
            outputs[_MEMBERSHIPS] = means
        return outputs

    def _add_halo(self, box: Box) -> tuple[Slices, Slices]:
        """Return the part of the grid that the box's squares cover, and where the box lies in that part."""
        is_map_axis = np.isin(range(len(box.shape)), self.axes)
        start = np.maximum(0, np.array(box.start) - is_map_axis * (self.size // 2))
        stop = np.minimum(
            self.arrays[_LABELS].shape, np.array(box.stop) + is_map_axis * ((self.size - 1) // 2)
        )
        return tuple(map(slice, start, stop)), tuple(map(slice, box.start - start, box.stop - start))

    def _iter_planes(self, padded: Slices, usable: Array) -> Iterator[tuple[int, Array]]:
        """Yield each cluster with its memberships. Those that `--top` left out count as 0."""
        memberships = self.arrays[_MEMBERSHIPS]
        width = memberships.shape[-1]
        if _TOP_CLUSTERS in self.arrays:
            values = memberships.read((*padded, slice(0, width)))
            clusters = self.arrays[_TOP_CLUSTERS].read((*padded, slice(0, width)))
            for cluster in np.unique(clusters[usable]).tolist():
                yield cluster, values.sum(axis=-1, where=clusters == cluster)
            return
        step = max(1, 2 * _MAX_PIECE_VALUES // math.prod(usable.shape))
        for first in range(0, width, step):
            values = memberships.read((*padded, slice(first, min(first + step, width))))
            yield from enumerate(np.moveaxis(values, -1, 0), first)

    def _sum_around(self, plane: Array, inner: Slices) -> Array:
        """Sum the plane over the square around each pixel of `inner`, as far as the grid goes."""
        sums = plane.astype(np.int64)
        for axis in self.axes:
            first = np.arange(inner[axis].start, inner[axis].stop) - self.size // 2
            running = np.insert(sums.cumsum(axis), 0, 0, axis)
            sums = running.take(first + self.size, axis, mode="clip") - running.take(first, axis, mode="clip")
        return sums


@dataclass(frozen=True, eq=False, kw_only=True)
class _SmoothedArray(StoredArray):
    """One of the smoother's outputs, which stands in for the stored array of the same name."""

    smoother: _Smoother
    key: str

    def read(self, slices: Slices) -> Array:
        n_axes = len(self.smoother.arrays[_LABELS].shape)
        box = Box(tuple(span.start for span in slices[:n_axes]), tuple(span.stop for span in slices[:n_axes]))
        return self.smoother.read(box)[self.key][(slice(None),) * n_axes + slices[n_axes:]]
