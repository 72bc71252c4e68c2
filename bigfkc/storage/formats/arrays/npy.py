"""NumPy's .npy files. NumPy parses the header; `np.memmap` is not used, as mapped pages count as resident."""

import math
from dataclasses import dataclass
from tokenize import TokenError
from typing import BinaryIO

import numpy as np
from numpy.lib import format as npy_format

from bigfkc.storage.blocks import Shape
from bigfkc.storage.formats.arrays.stored import Slices, StoredArray
from bigfkc.storage.places.binary import damaged, open_binary
from bigfkc.storage.places.location import Location
from bigfkc.values import Array

SHORT_LINE = 2**14  # bytes; reading all of such a line is quicker than seeking within it
PIECE_BYTES = 2**22


@dataclass(frozen=True, eq=False, kw_only=True)
class NpyArray(StoredArray):
    location: Location
    offset: int
    fortran_order: bool

    def read(self, slices: Slices) -> Array:
        with open_binary(self.location) as file:
            if self.fortran_order:
                return self._read(file, self.shape[::-1], slices[::-1]).T
            return self._read(file, self.shape, slices)

    def scratch_bytes(self, wanted: int, decoded: int, chunk: int) -> int:
        return PIECE_BYTES

    def _read(self, file: BinaryIO, shape: Shape, slices: Slices) -> Array:
        values = np.empty([span.stop - span.start for span in slices], self.dtype)
        line = shape[-1] * self.dtype.itemsize
        if values.ndim == 1 or values.shape[-1] == shape[-1] or line > SHORT_LINE:
            return self._fill(file, shape, [span.start for span in slices], values)
        step = max(1, PIECE_BYTES // (line * math.prod(values.shape[1:-1])))
        for start in range(0, len(values), step):
            piece = values[start : start + step]
            corner = [slices[0].start + start, *(span.start for span in slices[1:-1]), 0]
            lines = np.empty((*piece.shape[:-1], shape[-1]), self.dtype)
            piece[...] = self._fill(file, shape, corner, lines)[..., slices[-1]]
        return values

    def _fill(self, file: BinaryIO, shape: Shape, corner: list[int], values: Array) -> Array:
        """One read for each run of values that lie together in the file."""
        last_cut = max((axis for axis, n in enumerate(shape) if values.shape[axis] != n), default=0)
        strides = [math.prod(shape[axis + 1 :]) * self.dtype.itemsize for axis in range(len(shape))]
        first = self.offset + sum(map(math.prod, zip(corner, strides, strict=True)))
        for index in np.ndindex(values.shape[:last_cut]):
            file.seek(first + sum(map(math.prod, zip(index, strides, strict=False))))
            run = values[index].reshape(-1).view(np.uint8)
            if file.readinto(run) != run.size:  # type: ignore[attr-defined]
                raise damaged(self.name, "a .npy file", "it ends early")
        return values


def npy_array(location: Location) -> NpyArray:
    with open_binary(location) as file:
        try:
            old = npy_format.read_magic(file) == (1, 0)
            header = npy_format.read_array_header_1_0 if old else npy_format.read_array_header_2_0
            shape, fortran_order, dtype = header(file)
        except (ValueError, TokenError) as fault:
            raise damaged(location, "a .npy file", fault) from None
        offset, size = file.tell(), file.seek(0, 2)
    needed = offset + math.prod(shape) * dtype.itemsize
    if size < needed and not dtype.hasobject:
        raise damaged(location, "a .npy file", f"it has {size:,} bytes of {needed:,}")
    chunks = (1,) * len(shape)
    if fortran_order and len(shape) > 2:
        chunks = (*shape[:-2], 1, 1)  # blocks that span the first axes lie together in the file
    return NpyArray(
        name=str(location),
        shape=shape,
        dtype=dtype,
        chunks=chunks,
        location=location,
        offset=offset,
        fortran_order=fortran_order,
    )
