"""A column of texts, read as the vectors that a pass has stored for them."""

from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from bigfkc.errors import InputError, TemporaryError
from bigfkc.storage.blocks import Blocks, Box
from bigfkc.storage.places.location import Location
from bigfkc.storage.results.checkpoints import Checkpoints
from bigfkc.storage.source import Layout, Rows, Source

if TYPE_CHECKING:
    import zarr

PIECE_ROWS = 512  # A piece is this many consecutive texts, which are embedded and stored together.


def open_pieces(where: Location) -> Checkpoints:
    """Return the stored pieces, named by number. Each holds its vectors, and counts of its texts."""
    return Checkpoints(where / "vectors")


@dataclass(frozen=True, eq=False)
class TextSource(Source):
    """A source that can be read only once it has been staged, and its texts have been embedded."""

    layout: Layout
    column: Source  # the texts as codes of levels, which stand for them in the fingerprint
    pieces: Checkpoints = field(default_factory=Checkpoints)

    def read(self, box: Box) -> Rows:
        if self.pieces.location is None:
            raise InputError(f"The texts of {self.layout.name} have not been embedded.")
        (start,), (stop,) = box.start, box.stop
        parts = []
        for first in range(start - start % PIECE_ROWS, stop, PIECE_ROWS):
            piece = self.pieces.load(str(first // PIECE_ROWS))
            if piece is None:
                raise TemporaryError(f"Vectors in {self.pieces.location} have been lost. Run again.")
            vectors = piece[0]
            parts.append(vectors[max(start - first, 0) : stop - first])
        return Rows(np.concatenate(parts), self.column.read(box).weights if self.layout.weighted else None)

    def as_stored(self) -> Source:
        return self.column.as_stored()

    def fingerprint(self) -> dict[str, Any]:
        return self.column.fingerprint() | {"embed": self.layout.fingerprint["embed"]}

    def part(self, box: Box) -> Self:
        return replace(self, column=self.column.part(box))

    def staging_reason(self, blocks: Blocks) -> str | None:
        return None if self.pieces.location else "its texts are embedded"

    def staging_bytes(self, blocks: Blocks) -> int:
        return self.column.staging_bytes(blocks)

    def staged_read_bytes(self, blocks: Blocks) -> int:
        weights_bytes = self.column.read_bytes(blocks) if self.layout.weighted else 0
        return super().staged_read_bytes(blocks) + weights_bytes

    def stage(self, where: Location, blocks: Blocks) -> Self:
        has_slow_weights = self.layout.weighted and self.column.staging_reason(blocks)
        column = self.column.stage(where / "weights", blocks) if has_slow_weights else self.column
        return replace(self, column=column, pieces=open_pieces(where))

    def describe_grid(self, result: "zarr.Group") -> dict[str, Any]:
        return self.column.describe_grid(result)
