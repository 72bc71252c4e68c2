"""The result's per-row arrays. Each block is written whole, and then a marker that holds its checksums."""

import zlib
from collections.abc import Callable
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
from bigfkc.storage.places.base import with_retries
from bigfkc.storage.places.bucket import translate_bucket_errors
from bigfkc.storage.places.location import Location
from bigfkc.storage.results.checkpoints import pack, unpack
from bigfkc.values import Array

# The subgroup of the markers. They lie one folder deeper, where consolidating metadata does not probe each.
MARKERS = "progress"
RESERVED_NAMES = (MARKERS, "model", "statistics", "work")
_BLOSC = numcodecs.Blosc("lz4", clevel=1, shuffle=numcodecs.Blosc.BITSHUFFLE)


def list_row_arrays(header: dict[str, Any]) -> list[str]:
    """Return the names of a result's per-row arrays."""
    top = header["options"]["top"]
    if header.get("arrays"):
        return header["arrays"]
    # The first release did not list its arrays, which follow from --top.
    if top == 0:
        return ["labels"]
    return ["labels", "memberships", "membership_clusters"] if top else ["labels", "memberships"]


@dataclass(frozen=True)
class RowArrays:
    """Writes and verifies the blocks of the per-row arrays. It is small, and is sent to every worker."""

    location: Location
    blocks: Blocks
    outputs: tuple[Output, ...]
    owner: str  # the digest of the model whose labels these are

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_arrays"}

    def create(self, group: zarr.Group, dims: tuple[str, ...] | None, attributes: dict[str, Any]) -> None:
        """Create the empty arrays, and then record which model owns them."""
        grid = self.blocks.grid
        dims = dims or (("row",) if len(grid) == 1 else tuple(f"dim_{axis}" for axis in range(len(grid))))
        is_ranked = "membership_clusters" in self._row_shapes
        for output in self.outputs:
            axes = [f"{output.name}_{axis}" for axis in range(len(output.shape))]
            if output.per_cluster:
                axes = ["rank" if is_ranked else "cluster"]
                while axes[0] in dims:
                    axes[0] += "_"
            dtype = np.dtype(output.dtype)
            compressors: list[Any] = [Crc32cCodec()]
            if dtype.kind != "f":  # Floats hardly compress, so any codec would cost more than it saves.
                compressors.insert(0, BloscCodec(cname="lz4", clevel=1, shuffle="bitshuffle"))
            group.create_array(
                output.name,
                shape=grid + output.shape,
                chunks=self.blocks.shape + output.shape,
                dtype=dtype,
                fill_value=dtype.type(output.fill),
                compressors=compressors,
                dimension_names=(*dims, *axes),
                attributes=attributes,
            )
        group.create_group(MARKERS)
        self.location.put(f"{MARKERS}/owner", self.owner.encode())

    def is_intact(self) -> bool:
        """Return whether `create` finished for this model, and every array's metadata still opens."""
        try:
            return self._is_owned() and bool(self._arrays)
        except (FileNotFoundError, ValueError):
            return False

    def write(self, index: int, values: dict[str, Array], record: Any) -> None:
        """Write a block, and only then its marker, which holds `record` and a digest of the values."""
        self.write_chunks(index, {name: values[name] for name in self._row_shapes}, self.location)
        marker = pack((self.owner, self._compute_digest(values), record))
        with_retries(self.location.put)(f"{MARKERS}/blocks/{index}", marker)

    @with_retries
    def write_chunks(
        self, index: int, values: dict[str, Array], target: Location, *, durable: bool = False
    ) -> None:
        """Write a block of some of the arrays, to this result or to one whose arrays are encoded alike."""
        if not self._is_owned():  # Dask cannot stop a task, so one may outlive its run.
            raise TemporaryError(f"{self.location} was replaced or removed while this run was writing to it.")
        for name, block in values.items():
            chunk = self._encode_chunk(name, block, self.blocks[index].shape)
            target.put(f"{name}/{self._encode_chunk_key(name, index)}", chunk, durable=durable)

    @with_retries
    def change_record(self, index: int, change: Callable[[Any], Any]) -> None:
        """Replace the record in a block's marker by what `change` makes of it."""
        key = f"{MARKERS}/blocks/{index}"
        marker = unpack(self.location.get(key))
        if marker is not None and marker[0] == self.owner:
            self.location.put(key, pack((*marker[:2], change(marker[2]))))

    @with_retries
    def read_verified_record(self, index: int) -> Any:
        """Return the block's record if its stored values match its marker, and otherwise None."""
        marker = unpack(self.location.get(f"{MARKERS}/blocks/{index}"))
        if marker is None or marker[0] != self.owner:
            return None
        _, digest, record = marker
        try:
            with translate_bucket_errors(self.location):
                values = {name: array[self.blocks[index].slices] for name, array in self._arrays.items()}
        except (ValueError, RuntimeError):  # This is how the codecs report damage.
            return None
        return record if self._compute_digest(values) == digest else None

    @property
    def _row_shapes(self) -> dict[str, tuple[int, ...]]:
        return {output.name: output.shape for output in self.outputs}

    @cached_property
    def _arrays(self) -> dict[str, Any]:
        with translate_bucket_errors(self.location):
            store = self.location.zarr_store(read_only=False)
            return {
                name: zarr.open_array(store, path=name, mode="r+", zarr_format=3) for name in self._row_shapes
            }

    def _is_owned(self) -> bool:
        return self.location.get(f"{MARKERS}/owner") == self.owner.encode()

    def _encode_chunk(self, name: str, values: Array, box_shape: Shape) -> bytes:
        """Return the bytes that Zarr would store, without its three copies and two other threads."""
        array = self._arrays[name]
        chunk = values.reshape(box_shape + self._row_shapes[name])
        if chunk.shape != array.chunks:  # The block lies at the edge of the grid.
            margins = [(0, full - length) for full, length in zip(array.chunks, chunk.shape, strict=True)]
            chunk = np.pad(chunk, margins, constant_values=array.fill_value)
        encoded = np.ascontiguousarray(chunk, array.dtype.newbyteorder("<"))
        if any(isinstance(codec, BloscCodec) for codec in array.compressors):
            encoded = np.frombuffer(_BLOSC.encode(encoded), np.uint8)
        payload = encoded.reshape(-1).view(np.uint8)
        return b"".join([payload.data, google_crc32c.value(payload).to_bytes(4, "little")])

    def _encode_chunk_key(self, name: str, index: int) -> str:
        along_grid = tuple(map(int, np.unravel_index(index, self.blocks.counts)))
        along_row = (0,) * len(self._row_shapes[name])
        return self._arrays[name].metadata.encode_chunk_key(along_grid + along_row)

    def _compute_digest(self, values: dict[str, Array]) -> tuple[int, ...]:
        return tuple(zlib.crc32(np.ascontiguousarray(values[name]).data) for name in self._row_shapes)
