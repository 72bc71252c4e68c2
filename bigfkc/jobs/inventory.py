"""The inventory: which segments of its input a result holds, so that new rows can be told from those."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from tempfile import TemporaryDirectory
from typing import Any, Self

import numpy as np

from bigfkc.engine.plan import choose_blocks
from bigfkc.numerics.hashing import hash_rows
from bigfkc.options import LabelOptions
from bigfkc.storage.blocks import Box
from bigfkc.storage.formats.recognise import is_named_like_array
from bigfkc.storage.parts import cut_window, list_segments
from bigfkc.storage.places.base import with_retries
from bigfkc.storage.places.location import locate
from bigfkc.storage.results.checkpoints import pack, unpack
from bigfkc.storage.results.store import INVENTORY, ResultStore, digest_value
from bigfkc.storage.source import MIB, Segments, Source
from bigfkc.values import Array, Value

_MAX_CHEAP_BYTES = 32 * MIB  # of rows that are read a second time only for their checksums
_MAX_ANCESTORS_OF_A_NAME = 8
_ODD_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


@dataclass(frozen=True, eq=False)
class Inventory(Value, name="inventory"):
    """The segments of an input, in the order of the result's rows."""

    name: str  # of the input
    features: str  # a digest of which values were clustered
    row_shape: tuple[int, ...]  # the grid, less its first axis
    segments: Segments  # Files are named relative to the input, which may move.
    checksums: Array  # (n_segments,) int64: of the values, or 0 if unknown
    options: dict[str, Any]  # those that choose and weigh rows, with absolute paths
    is_reproducible: bool = True  # whether the result's model would give its rows the same answers again
    ancestors: tuple["Inventory", ...] = ()  # of the rows that the model learned before these

    @classmethod
    def from_source(cls, source: Source, options: LabelOptions) -> Self:
        layout = source.layout
        segments = list_segments(layout)
        weights = options.weights if isinstance(options.weights, str) else None
        chosen = {
            "where": options.where,
            "within": options.within,
            "mask": options.mask and str(locate(options.mask)),
            "weights": str(locate(weights)) if weights and is_named_like_array(weights) else weights,
        }
        files = tuple(name_file(url, layout.name) for url in segments.files)
        if leaves_rows_out(chosen):
            files = tuple(map(conceal_partitions, files))
        return cls(
            layout.name,
            digest_features(source, options.array),
            layout.grid[1:],
            replace(segments, files=files),
            np.zeros(len(segments), np.int64),
            {name: value for name, value in chosen.items() if value},
        )

    @classmethod
    def load(cls, store: ResultStore) -> "Inventory | None":
        """Return a result's inventory. One of an earlier release has none."""
        return unpack(store.read_attachment(INVENTORY))

    def save(self, store: ResultStore) -> None:
        store.write_attachment(INVENTORY, pack(self))

    def take_checksums(self, source: Source, first: int = 0, *, must_take_last: bool = False) -> Self:
        """Add those checksums that are cheap to take. `source` reads the segments from `first` on.

        The last chunk of an array matters most, since it is written again whenever the array grows.
        """
        bounds = self.segments.bounds[first:] - self.segments.bounds[first]
        stored = source.as_stored()
        bytes_per_step = stored.layout.row_bytes * (stored.layout.n_rows // bounds[-1])
        if bounds[-1] * bytes_per_step > _MAX_CHEAP_BYTES:
            bounds = bounds[-2:]
            is_cheap = (bounds[1] - bounds[0]) * bytes_per_step <= _MAX_CHEAP_BYTES
            if self.segments.files or not (is_cheap or must_take_last):
                return self
        taken = compute_checksums(cut_window(stored, int(bounds[0]), int(bounds[-1])), bounds - bounds[0])
        return replace(self, checksums=np.r_[self.checksums[: -len(taken)], taken])

    def list_lineage(self) -> tuple["Inventory", ...]:
        """Return this inventory and its ancestors, the latest first, as the ancestors of an update.

        A path that is filled anew each night would add one each night, so only its latest are kept.
        """
        lineage: list[Inventory] = []
        for inventory in (replace(self, ancestors=()), *self.ancestors):
            if sum(other.name == inventory.name for other in lineage) < _MAX_ANCESTORS_OF_A_NAME:
                lineage.append(inventory)
        return tuple(lineage)


def name_file(url: str, input_name: str) -> str:
    """Return a file's path relative to the folder, or to the fixed start of the pattern, that holds it."""
    if url.startswith(f"{input_name}/"):
        return url.removeprefix(f"{input_name}/")
    return url.removeprefix(re.split(r"[*?[]", input_name)[0].rpartition("/")[0] + "/")


def leaves_rows_out(options: dict[str, Any]) -> bool:
    return bool(options.get("where") or options.get("within"))


def conceal_partitions(file: str) -> str:
    """Replace each value such as `site=b/` by a digest, since it may be one of rows that were left out."""
    return re.sub(r"=([^/]*)/", lambda match: f"~{digest_value(match[1])[:16]}/", file)


def digest_features(source: Source, array: str | None) -> str:
    layout = source.as_stored().layout
    return digest_value(json.dumps([(array or "X").strip("/"), layout.feature_names, layout.n_features]))


def compute_checksums(source: Source, bounds: Array) -> Array:
    """Return a checksum, never 0, of the values between each two bounds along the first axis.

    It is a sum over rows, so it does not depend on how they are stored or read.
    """
    layout = source.layout
    rows_per_step = layout.n_rows // layout.grid[0]
    starts = bounds * rows_per_step
    sums = np.zeros(len(bounds) - 1, np.uint64)
    for box, values in _iter_blocks(source):
        numbers = box.row_numbers(layout.grid)
        segments = np.searchsorted(starts, numbers, side="right") - 1
        positions = (numbers - starts[segments] + 1).astype(np.uint64)
        np.add.at(sums, segments, _scramble(hash_rows(values, seed=0) + _scramble(positions)))
    return sums.view(np.int64) | 1


def _iter_blocks(source: Source) -> Iterator[tuple[Box, Any]]:
    blocks = choose_blocks(source.layout, n_clusters=1, top=0)
    with TemporaryDirectory(prefix="bigfkc-") as folder:
        if source.staging_reason(blocks):
            source = with_retries(source.stage)(locate(folder) / "input", blocks)
        for box in blocks:
            yield box, with_retries(source.read)(box).values


def _scramble(bits: Array) -> Array:
    """Mix the bits of each number, and leave 0 as it is."""
    bits = (bits ^ (bits >> np.uint64(32))) * _ODD_MULTIPLIER
    return bits ^ (bits >> np.uint64(29))
