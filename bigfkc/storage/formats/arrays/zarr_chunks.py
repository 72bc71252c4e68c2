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

_COMPRESSORS = ("zstd", "blosc", "gzip")  # their streams describe themselves, so settings do not matter


@dataclass(frozen=True)
class PlainChunks:
    folder: Path
    key: Callable[[tuple[int, ...]], str]
    shape: tuple[int, ...]  # of a chunk
    dtype: np.dtype[Any]
    decode: Callable[[bytes], Any]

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
        decode = numcodecs.get_codec({"id": names[0]}).decode if names else bytes
        return cls(folder, array.metadata.encode_chunk_key, array.chunks, dtype, decode)

    def read(self, slices: Slices) -> Array | None:
        """None if a chunk is absent or does not decode to its shape."""
        values = np.empty([span.stop - span.start for span in slices], self.dtype.newbyteorder("="))
        for index, piece in chunks_under(slices, self.shape):
            try:
                decoded = self.decode((self.folder / self.key(index)).read_bytes())
                chunk = np.frombuffer(decoded, self.dtype).reshape(self.shape)
            except Exception:  # each codec has exception types of its own
                return None
            corner = [i * n for i, n in zip(index, self.shape, strict=True)]
            values[_from(piece, [span.start for span in slices])] = chunk[_from(piece, corner)]
        return values


def chunks_under(slices: Slices, shape: tuple[int, ...]) -> Iterator[tuple[tuple[int, ...], Slices]]:
    """The index of each chunk that the slices meet, and their part inside it."""
    spans = (range(s.start // n, -(-s.stop // n)) for s, n in zip(slices, shape, strict=True))
    for index in itertools.product(*spans):
        inside = zip(slices, index, shape, strict=True)
        yield index, tuple(slice(max(s.start, i * n), min(s.stop, (i + 1) * n)) for s, i, n in inside)


def _from(slices: Slices, corner: list[int]) -> Slices:
    return tuple(slice(s.start - at, s.stop - at) for s, at in zip(slices, corner, strict=True))
