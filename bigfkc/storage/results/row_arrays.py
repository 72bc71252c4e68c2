"""The result's per-row arrays, written a whole block at a time, each with a marker that proves it."""

import zlib
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import google_crc32c
import numcodecs
import numpy as np
import zarr
from zarr.codecs import BloscCodec, Crc32cCodec

from bigfkc.errors import TemporaryError
from bigfkc.model import Output
from bigfkc.storage.blocks import Blocks, Shape
from bigfkc.storage.places.base import retried
from bigfkc.storage.places.bucket import bucket_faults
from bigfkc.storage.places.location import Location
from bigfkc.storage.results.checkpoints import pack, unpack
from bigfkc.values import Array

MARKERS = "progress"  # a subgroup; the markers lie a folder deeper, where consolidation does not probe each
RESERVED_NAMES = (MARKERS, "model", "statistics", "work")
_BLOSC = numcodecs.Blosc("lz4", clevel=1, shuffle=numcodecs.Blosc.BITSHUFFLE)


def row_array_names(header: dict[str, Any]) -> list[str]:
    """The per-row arrays of a result. The first release did not list them."""
    top = header["options"]["top"]
    return header.get("arrays") or [
        "labels",
        *["memberships"] * (top != 0),
        *["membership_clusters"] * bool(top),
    ]


@dataclass(frozen=True)
class RowArrays:
    """Small, and sent to every worker."""

    location: Location
    blocks: Blocks
    outputs: tuple[Output, ...]
    owner: str  # the digest of the model whose labels these are

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_arrays"}

    def create(self, group: zarr.Group, dims: tuple[str, ...] | None, attributes: dict[str, Any]) -> None:
        grid = self.blocks.grid
        dims = dims or (("row",) if len(grid) == 1 else tuple(f"dim_{axis}" for axis in range(len(grid))))
        ranked = "membership_clusters" in self._shapes
        for output in self.outputs:
            axes = [f"{output.name}_{axis}" for axis in range(len(output.shape))]
            if output.per_cluster:
                axes = ["rank" if ranked else "cluster"]
                while axes[0] in dims:
                    axes[0] += "_"
            # Floats hardly compress, and any codec would cost more than it saves.
            dtype, blosc = np.dtype(output.dtype), BloscCodec(cname="lz4", clevel=1, shuffle="bitshuffle")
            group.create_array(
                output.name,
                shape=grid + output.shape,
                chunks=self.blocks.shape + output.shape,
                dtype=dtype,
                fill_value=dtype.type(output.fill),
                compressors=[*[blosc] * (dtype.kind != "f"), Crc32cCodec()],
                dimension_names=(*dims, *axes),
                attributes=attributes,
            )
        group.create_group(MARKERS)
        self.location.put(f"{MARKERS}/owner", self.owner.encode())

    def intact(self) -> bool:
        """Whether `create` finished for this model, and every array's metadata still opens."""
        try:
            return self._owned() and bool(self._arrays)
        except (FileNotFoundError, ValueError):
            return False

    @retried
    def write(self, index: int, values: dict[str, Array], record: Any) -> None:
        """Write a block, and only then its marker, which holds `record` and a digest of the values."""
        if not self._owned():  # Dask cannot stop a task, so one may outlive its run
            raise TemporaryError(f"{self.location} was replaced or removed while this run was writing to it.")
        for name in self._shapes:
            chunk = self._encode_chunk(name, values[name], self.blocks[index].shape)
            self.location.put(f"{name}/{self._chunk_key(name, index)}", chunk)
        self.location.put(f"{MARKERS}/blocks/{index}", pack((self.owner, self._digest(values), record)))

    @retried
    def verified(self, index: int) -> Any:
        """The record of a block whose stored values match its marker, or else None."""
        marker = unpack(self.location.get(f"{MARKERS}/blocks/{index}"))
        if marker is None or marker[0] != self.owner:
            return None
        try:
            with bucket_faults(self.location):
                values = {name: array[self.blocks[index].slices] for name, array in self._arrays.items()}
        except (ValueError, RuntimeError):  # how the codecs report damage
            return None
        return marker[2] if self._digest(values) == marker[1] else None

    @property
    def _shapes(self) -> dict[str, tuple[int, ...]]:
        return {output.name: output.shape for output in self.outputs}

    @cached_property
    def _arrays(self) -> dict[str, Any]:
        with bucket_faults(self.location):
            store = self.location.zarr_store(read_only=False)
            return {
                name: zarr.open_array(store, path=name, mode="r+", zarr_format=3) for name in self._shapes
            }

    def _owned(self) -> bool:
        return self.location.get(f"{MARKERS}/owner") == self.owner.encode()

    def _encode_chunk(self, name: str, values: Array, box_shape: Shape) -> bytes:
        """The bytes that Zarr would store. Its own pipeline takes three copies and two other threads."""
        array = self._arrays[name]
        chunk = values.reshape(box_shape + self._shapes[name])
        if chunk.shape != array.chunks:  # at the edge of the grid
            margins = [(0, full - own) for full, own in zip(array.chunks, chunk.shape, strict=True)]
            chunk = np.pad(chunk, margins, constant_values=array.fill_value)
        encoded = np.ascontiguousarray(chunk, array.dtype.newbyteorder("<"))
        if any(isinstance(codec, BloscCodec) for codec in array.compressors):
            encoded = np.frombuffer(_BLOSC.encode(encoded), np.uint8)
        payload = encoded.reshape(-1).view(np.uint8)
        return b"".join([payload.data, google_crc32c.value(payload).to_bytes(4, "little")])

    def _chunk_key(self, name: str, index: int) -> str:
        position = (*map(int, np.unravel_index(index, self.blocks.counts)), *[0] * len(self._shapes[name]))
        return self._arrays[name].metadata.encode_chunk_key(position)

    def _digest(self, values: dict[str, Array]) -> tuple[int, ...]:
        return tuple(zlib.crc32(np.ascontiguousarray(values[name]).data) for name in self._shapes)
