"""Staging: copying an input once into Zarr, when its own format makes ranges of rows slow to read.

A format's `Source.stage` usually cuts its data into whatever tiles are cheap to read, and passes them to
`stage_tiles`. One that needs another arrangement writes it inside `copy_once`.
"""

import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import zarr
from zarr.codecs import BloscCodec, Crc32cCodec

from bigfkc.storage.blocks import Blocks, Box, Shape
from bigfkc.storage.formats.arrays import StoredArray
from bigfkc.storage.formats.zarr_arrays import open_node, wrap_zarr_array
from bigfkc.storage.places.base import digest_objects
from bigfkc.storage.places.bucket import translate_bucket_errors
from bigfkc.storage.places.location import Location
from bigfkc.storage.source import MIB, Layout, Rows, Source
from bigfkc.values import Array

# This attribute of the copy's group is written last. It records what was copied, and the objects written.
_SEAL = "bigfkc-staged"


@dataclass(frozen=True, eq=False)
class Tile:
    """Some features of the rows in a box."""

    box: Box
    columns: slice
    values: Array  # (box.size, n_columns)


@dataclass(frozen=True, eq=False)
class _StagedSource(Source):
    layout: Layout
    values: StoredArray  # grid + (n_features,)
    original: Source | None = None  # for the coordinates and the fingerprint, which only the driver needs

    def read(self, box: Box) -> Rows:
        values = self.values.read((*box.slices, slice(0, self.layout.n_features)))
        return Rows(values.reshape(box.size, -1))

    def read_bytes(self, blocks: Blocks) -> int:
        return self.staged_read_bytes(blocks)

    def fingerprint(self) -> dict[str, Any]:
        return self.original.fingerprint() if self.original else self.layout.fingerprint

    def part(self, box: Box) -> Source:
        return replace(self, original=None)

    def check_visible(self) -> None:
        self.values.check_visible()

    def describe_grid(self, result: zarr.Group) -> dict[str, Any]:
        return self.original.describe_grid(result) if self.original else {}


def stage_tiles(source: Source, tiles: Iterable[Tile], where: Location, blocks: Blocks, width: int) -> Source:
    """Store the tiles, which cover the source, in chunks of one block by `width` features."""
    layout = source.layout

    def write(group: zarr.Group) -> None:
        shape = (*layout.grid, layout.n_features)
        copy = create_staged_array(group, "values", shape, (*blocks.shape, width), layout.dtype)
        for tile in tiles:
            values = tile.values.reshape(*tile.box.shape, -1)
            # Write a block at a time, or Zarr would hold encoded copies of many chunks at once.
            for piece in _cut_at_blocks(tile.box, blocks):
                corners_in_tile = np.subtract([piece.start, piece.stop], tile.box.start)
                copy[(*piece.slices, tile.columns)] = values[tuple(map(slice, *corners_in_tile))]
            del tile, values  # Otherwise this tile would still be held while the next is read.

    copy_once(source, where, blocks, write)
    return _StagedSource(layout, open_staged_array(where, "values"), source)


def copy_once(source: Source, where: Location, blocks: Blocks, write: Callable[[zarr.Group], None]) -> None:
    """Have `write` fill a group at `where`, unless a finished and untouched copy of this source is there."""
    layout = source.layout

    def compute_seal() -> dict[str, Any]:
        objects = digest_objects(entry for entry in where.entries() if entry.key != "zarr.json")
        identity = [layout.fingerprint, layout.feature_names, blocks.shape]
        return {"of": json.dumps(identity, sort_keys=True), "objects": objects}

    if _read_seal(where) == compute_seal():
        return
    where.remove()
    with translate_bucket_errors(where):
        group = zarr.create_group(where.zarr_store(read_only=False), zarr_format=3)
        write(group)
        group.attrs[_SEAL] = compute_seal()


def create_staged_array(group: zarr.Group, name: str, shape: Shape, chunks: Shape, dtype: Any) -> Any:
    codecs = [BloscCodec(cname="lz4", clevel=1), Crc32cCodec()]
    config: Any = {"write_empty_chunks": True}
    return group.create_array(
        name, shape=shape, chunks=chunks, dtype=dtype, compressors=codecs, config=config
    )


def open_staged_array(where: Location, name: str) -> StoredArray:
    return wrap_zarr_array(open_node(where / name), where / name)


def estimate_write_bytes(chunk_bytes: int) -> int:
    """Return the peak memory of writing one chunk."""
    n_copies = 4  # the old values, the merged values, and their encoded and checksummed forms
    return n_copies * chunk_bytes + 16 * MIB


def write_rows(where: Location, shape: tuple[int, int], step: int, make: Callable[[int, int], Array]) -> None:
    """Write a new float32 array in chunks of `step` rows. `make(first, stop)` returns those rows."""
    store = where.zarr_store(read_only=False)
    array = zarr.create_array(store, shape=shape, chunks=(step, shape[1]), dtype="float32", compressors=None)
    for first in range(0, shape[0], step):
        stop = min(first + step, shape[0])
        array[first:stop] = make(first, stop)


def _read_seal(where: Location) -> Any:
    try:
        return json.loads(where.get("zarr.json") or b"")["attributes"][_SEAL]
    except (ValueError, KeyError, TypeError):
        return None


def _cut_at_blocks(box: Box, blocks: Blocks) -> Iterable[Box]:
    """Yield the box's intersection with each block that it touches."""
    first = np.floor_divide(box.start, blocks.shape)
    counts = -(-np.array(box.stop) // blocks.shape) - first
    for index in np.ndindex(*counts):
        start = (first + index) * blocks.shape
        stop = np.minimum(start + blocks.shape, box.stop)
        yield Box(tuple(np.maximum(start, box.start).tolist()), tuple(stop.tolist()))
