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
from bigfkc.storage.formats.cf_conventions import map_axes
from bigfkc.storage.results.reader import ResultReader
from bigfkc.storage.source import MIB
from bigfkc.values import Array

UNIT = 2**30
PIECE_PIXELS, PIECE_VALUES = 2**19, 2**22
WORKING_BYTES = 96 * MIB  # a piece's memberships, and a few planes of sums
LABELS, MEMBERSHIPS, RANKS = "labels", "memberships", "membership_clusters"


@dataclass(frozen=True, eq=False)
class Smoother:
    arrays: dict[str, StoredArray]  # as they are stored
    axes: tuple[int, int]
    size: int
    keeps_memberships: bool
    last: dict[Box, dict[str, Array]] = field(default_factory=dict)  # each array is asked for the same box

    def read(self, box: Box) -> dict[str, Array]:
        if box not in self.last:
            self.last.clear()
            self.last[box] = self._assembled(box)
        return self.last[box]

    def _assembled(self, box: Box) -> dict[str, Array]:
        width = self.arrays[MEMBERSHIPS].shape[-1]
        pixels = max(256**2, min(PIECE_PIXELS, PIECE_VALUES // width))
        sides = tuple(256 if axis in self.axes else 1 for axis in range(len(box.shape)))
        found: dict[str, Array] = {}
        for piece in Blocks.following(box.shape, sides, pixels):
            start, stop = np.add([piece.start, piece.stop], box.start).tolist()
            for name, values in self._smoothed(Box(tuple(start), tuple(stop))).items():
                if name not in found:
                    found[name] = np.empty((*box.shape, *values.shape[len(sides) :]), self.arrays[name].dtype)
                found[name][piece.slices] = values
        return found

    def _smoothed(self, box: Box) -> dict[str, Array]:
        grid, reach = self.arrays[LABELS].shape, np.isin(range(len(box.shape)), self.axes)
        start = np.maximum(0, np.array(box.start) - reach * (self.size // 2))
        stop = np.minimum(grid, np.array(box.stop) + reach * ((self.size - 1) // 2))
        around, inner = tuple(map(slice, start, stop)), tuple(map(slice, box.start - start, box.stop - start))
        usable, ranked = self.arrays[LABELS].read(around) >= 0, RANKS in self.arrays
        width = self.arrays[MEMBERSHIPS].shape[-1]
        counts = np.where(usable[inner], UNIT * self._sums(usable, inner), np.nan)
        best = np.full((width if ranked and self.keeps_memberships else 1, *box.shape), -1, np.int64)
        owners = np.full(best.shape, -1, np.int32)
        means = np.empty((*box.shape, width if self.keeps_memberships else 0), np.float32)
        for cluster, plane in self._planes(around, usable):
            sums = self._sums(np.rint(np.where(usable, plane, 0) * UNIT), inner)
            if self.keeps_memberships and not ranked:
                means[..., cluster] = sums / counts
            owner: Array | int = cluster
            for rank in range(len(best)):  # an insertion into each pixel's ranking
                higher = sums > best[rank]
                best[rank], sums = np.maximum(sums, best[rank]), np.minimum(sums, best[rank])
                owners[rank], owner = (
                    np.where(higher, owner, owners[rank]),
                    np.where(higher, owners[rank], owner),
                )
        owners[:, ~usable[inner]] = -1
        if ranked and self.keeps_memberships:
            ranking: dict[str, Array] = {MEMBERSHIPS: best / counts, RANKS: owners}
            return {LABELS: owners[0]} | {
                name: np.moveaxis(values, 0, -1) for name, values in ranking.items()
            }
        return {LABELS: owners[0]} | ({MEMBERSHIPS: means} if self.keeps_memberships else {})

    def _planes(self, around: Slices, usable: Array) -> Iterator[tuple[int, Array]]:
        """Each cluster's memberships. Those that `--top` left out count as 0."""
        memberships = self.arrays[MEMBERSHIPS]
        width = memberships.shape[-1]
        if RANKS in self.arrays:
            values, owners = (
                self.arrays[name].read((*around, slice(0, width))) for name in (MEMBERSHIPS, RANKS)
            )
            for cluster in np.unique(owners[usable]).tolist():
                yield cluster, values.sum(axis=-1, where=owners == cluster)
            return
        step = max(1, 2 * PIECE_VALUES // math.prod(usable.shape))
        for first in range(0, width, step):
            values = memberships.read((*around, slice(first, min(first + step, width))))
            yield from enumerate(np.moveaxis(values, -1, 0), first)

    def _sums(self, plane: Array, inner: Slices) -> Array:
        """Over the square around each pixel of `inner`, as far as the grid goes."""
        sums = plane.astype(np.int64)
        for axis in self.axes:
            first = np.arange(inner[axis].start, inner[axis].stop) - self.size // 2
            running = np.insert(sums.cumsum(axis), 0, 0, axis)
            sums = running.take(first + self.size, axis, mode="clip") - running.take(first, axis, mode="clip")
        return sums


@dataclass(frozen=True, eq=False, kw_only=True)
class SmoothedArray(StoredArray):
    smoother: Smoother
    key: str

    def read(self, slices: Slices) -> Array:
        rank = len(self.smoother.arrays[LABELS].shape)
        box = Box(tuple(span.start for span in slices[:rank]), tuple(span.stop for span in slices[:rank]))
        return self.smoother.read(box)[self.key][(slice(None),) * rank + slices[rank:]]


def smoothed(result: ResultReader, size: int) -> ResultReader:
    """Labels and certainty follow the memberships. Other layers stay as they are."""
    grid, stored = result.blocks.grid, {n: result.arrays.get(n) for n in (LABELS, MEMBERSHIPS, RANKS)}
    if len(grid) < 2:
        raise InputError("--smooth is for rasters and cubes, but these rows lie on no grid. Leave it out.")
    if MEMBERSHIPS not in result.row_arrays:
        raise InputError(
            "--smooth averages memberships, which --top 0 did not keep. Predict again with more."
        )
    arrays = {name: array for name, array in stored.items() if array and not array.survey().warnings}
    if lost := stored.keys() & set(result.row_arrays) - arrays.keys():
        raise InputError(
            f"The result has lost chunks of its {min(lost)}. Run its command again, which mends it."
        )
    wanted = any(layer.array == MEMBERSHIPS for layer in result.layers)
    smoother = Smoother(arrays, map_axes(grid, result.dims, result.arrays), size, wanted)
    fields = ("name", "shape", "dtype", "chunks", "dims", "attrs")
    views = {
        key: SmoothedArray(smoother=smoother, key=key, **{name: getattr(array, name) for name in fields})
        for key, array in arrays.items()
    }
    return replace(result, arrays=result.arrays | views)
