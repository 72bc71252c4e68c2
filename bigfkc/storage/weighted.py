"""Rows from one source with their weights from another."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from bigfkc.errors import InputError
from bigfkc.storage.blocks import Blocks, Box
from bigfkc.storage.places.location import Location
from bigfkc.storage.source import Layout, Rows, Source
from bigfkc.values import Array

if TYPE_CHECKING:
    import zarr

# A plain folder inside the result would make Zarr warn whoever lists its members.
EMPTY_GROUP = b'{"zarr_format": 3, "node_type": "group"}'


@dataclass(frozen=True, eq=False)
class WeightedSource(Source):
    layout: Layout
    rows: Source
    weights: Source

    def read(self, box: Box) -> Rows:
        return Rows(self.rows.read(box).values, self.weights.read(box).values[:, 0].astype(np.float64))

    def fingerprint(self) -> dict[str, Any]:
        return self.rows.fingerprint() | {"weights": self.weights.fingerprint()}

    def unpacked(self, stored: float) -> Array:
        return self.rows.unpacked(stored)

    def read_bytes(self, blocks: Blocks) -> int:
        return self.rows.read_bytes(blocks) + self.weights.read_bytes(blocks) + 8 * blocks.rows

    def part(self, box: Box) -> Source:
        return replace(self, rows=self.rows.part(box), weights=self.weights.part(box))

    def check_visible(self) -> None:
        self.rows.check_visible()
        self.weights.check_visible()

    def staging_reason(self, blocks: Blocks) -> str | None:
        return self.rows.staging_reason(blocks) or self.weights.staging_reason(blocks)

    def staging_bytes(self, blocks: Blocks) -> int:
        slow = [source for source in (self.rows, self.weights) if source.staging_reason(blocks)]
        return max((source.staging_bytes(blocks) for source in slow), default=0)

    def staged_read_bytes(self, blocks: Blocks) -> int:
        return 8 * blocks.rows + sum(
            source.staged_read_bytes(blocks) if source.staging_reason(blocks) else source.read_bytes(blocks)
            for source in (self.rows, self.weights)
        )

    def staged(self, where: Location, blocks: Blocks) -> Source:
        def quick(source: Source, name: str) -> Source:
            return source.staged(where / name, blocks) if source.staging_reason(blocks) else source

        where.put("zarr.json", EMPTY_GROUP)
        return replace(self, rows=quick(self.rows, "rows"), weights=quick(self.weights, "weights"))

    def describe_grid(self, result: "zarr.Group") -> dict[str, Any]:
        return self.rows.describe_grid(result)


def with_weights(rows: Source, weights: Source | None) -> Source:
    if weights is None:
        return rows
    ours, theirs = rows.layout, weights.layout
    if theirs.grid != ours.grid or theirs.n_features != 1:
        shape = theirs.grid if theirs.n_features == 1 else (*theirs.grid, theirs.n_features)
        raise InputError(
            f"The weights have the shape {shape}, but the rows of {ours.name} have the shape {ours.grid}. "
            "Give one weight for each row."
        )
    layout = replace(
        ours,
        weighted=True,
        warnings=tuple(dict.fromkeys(ours.warnings + theirs.warnings)),
        fingerprint=ours.fingerprint | {"weights": theirs.fingerprint},
        library_bytes=max(ours.library_bytes, theirs.library_bytes),
        locations=tuple(dict.fromkeys(ours.locations + theirs.locations)),
    )
    return WeightedSource(layout, rows, weights)
