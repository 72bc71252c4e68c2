"""Plainly encoded chunks in a local folder, decoded on the calling thread.

Against Zarr's own pipeline that saves 15% of the CPU time on zstd chunks of 8 MiB, half on chunks of 512 KiB,
and three quarters on chunks of 32 KiB. Anything unusual, damage included, is left to Zarr.
"""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numcodecs
import numpy as np

from bigfkc.storage.formats.arrays.stored import Slices
from bigfkc.values import Array

_UNWRITTEN = 0xA5  # marks the last byte of a buffer
_COMPRESSORS = ("zstd", "blosc", "gzip")  # their streams describe themselves, so settings do not matter


@dataclass(frozen=True)
class PlainChunks:
    folder: Path
    key: Callable[[tuple[int, ...]], str]
    shape: tuple[int, ...]  # of a chunk
    dtype: np.dtype[Any]
    codec: Any  # None if the chunks are not compressed

    @classmethod
    def of(cls, array: Any, folder: Path) -> Self | None:
        metadata, dtype = array.metadata.to_dict(), np.dtype(array.dtype)
        if dtype.kind not in "biuf":
            return None
        if metadata["zarr_format"] == 2:
            plain = metadata["order"] == "C" and not metadata["filters"]
            names = [metadata["compressor"]["id"]] if metadata["compressor"] else []
        else:
            first, *later = metadata["codecs"]
            plain = first["name"] == "bytes" and not metadata.get("storage_transformers")
            dtype = dtype.newbyteorder(">" if first.get("configuration", {}).get("endian") == "big" else "<")
            names = [codec["name"] for codec in later]
        if not plain or len(names) > 1 or not set(names) <= set(_COMPRESSORS):
            return None
        codec = numcodecs.get_codec({"id": names[0]}) if names else None
        return cls(folder, array.metadata.encode_chunk_key, array.chunks, dtype, codec)

    def read(self, slices: Slices) -> Array | None:
        """None if a chunk is absent or does not decode to its shape."""
        values = np.empty([span.stop - span.start for span in slices], self.dtype.newbyteorder("="))
        for index, piece in chunks_under(slices, self.shape):
            corner = [i * n for i, n in zip(index, self.shape, strict=True)]
            target = values[_from(piece, [span.start for span in slices])]
            try:
                stored = (self.folder / self.key(index)).read_bytes()
                if not self._decode_in_place(stored, target):
                    decoded = self.codec.decode(stored) if self.codec else stored
                    target[...] = np.frombuffer(decoded, self.dtype).reshape(self.shape)[_from(piece, corner)]
            except Exception:  # each codec has exception types of its own
                return None
        return values

    def _decode_in_place(self, stored: bytes, target: Array) -> bool:
        """Decode a whole chunk without a copy, and say whether that surely filled the target."""
        is_whole = target.shape == self.shape and target.flags.c_contiguous and target.dtype == self.dtype
        if not (self.codec and is_whole):
            return False
        # A codec does not say how much it wrote, so a chunk that is too short would go unnoticed.
        room = target.reshape(-1).view(np.uint8)
        room[-1] = _UNWRITTEN
        self.codec.decode(stored, room)
        return bool(room[-1] != _UNWRITTEN)


def chunks_under(slices: Slices, shape: tuple[int, ...]) -> Iterator[tuple[tuple[int, ...], Slices]]:
    """The index of each chunk that the slices meet, and their part inside it."""
    spans = (range(s.start // n, -(-s.stop // n)) for s, n in zip(slices, shape, strict=True))
    for index in itertools.product(*spans):
        inside = zip(slices, index, shape, strict=True)
        yield index, tuple(slice(max(s.start, i * n), min(s.stop, (i + 1) * n)) for s, i, n in inside)


def _from(slices: Slices, corner: list[int]) -> Slices:
    return tuple(slice(s.start - at, s.stop - at) for s, at in zip(slices, corner, strict=True))
