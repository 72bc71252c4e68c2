"""Sources that say one more thing of each row: whether it counts, its known class, or its batch."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from bigfkc.storage.blocks import Blocks, Box
from bigfkc.storage.places.location import Location
from bigfkc.storage.row_codes import RowCodes, slabs
from bigfkc.storage.source import BATCH, MIB, Layout, Rows, Source
from bigfkc.values import Array

if TYPE_CHECKING:
    import zarr


@dataclass(frozen=True, eq=False)
class Wrapped(Source):
    """Leaves to another source all that it does not change."""

    layout: Layout
    rows: Source

    def added_bytes(self, blocks: Blocks) -> int:
        return 3 * blocks.rows + 2 * MIB

    def read_bytes(self, blocks: Blocks) -> int:
        return self.rows.read_bytes(blocks) + self.added_bytes(blocks)

    def part(self, box: Box) -> Source:
        return replace(self, rows=self.rows.part(box))

    def inside(self, box: Box) -> Array:
        return self.rows.inside(box)

    def check_visible(self) -> None:
        self.rows.check_visible()

    def staging_reason(self, blocks: Blocks) -> str | None:
        return self.rows.staging_reason(blocks)

    def staging_bytes(self, blocks: Blocks) -> int:
        return self.rows.staging_bytes(blocks)

    def staged_read_bytes(self, blocks: Blocks) -> int:
        return self.rows.staged_read_bytes(blocks) + self.added_bytes(blocks)

    def staged(self, where: Location, blocks: Blocks) -> Self:
        return replace(self, rows=self.rows.staged(where, blocks))

    def describe_grid(self, result: "zarr.Group") -> dict[str, Any]:
        return self.rows.describe_grid(result)


@dataclass(frozen=True, eq=False)
class _Overlaid(Wrapped):
    codes: RowCodes

    def part(self, box: Box) -> Self:
        return replace(self, rows=self.rows.part(box), codes=self.codes.part(box))


@dataclass(frozen=True, eq=False)
class MaskedSource(_Overlaid):
    """Only the rows that are flagged count."""

    @classmethod
    def of(cls, rows: Source, inside: RowCodes, what: str, library_bytes: int) -> Self:
        """It replaces any mask that `rows` has. `what` tells the log what the rows inside share."""
        layout = rows.layout
        n_inside = sum(np.count_nonzero(inside.read(box)) for _, box in slabs(layout.grid))
        described = replace(
            layout,
            rows_masked=layout.n_rows - int(n_inside),
            notes=(*layout.notes, f"{n_inside:,} of {layout.n_rows:,} rows {what}; the others get -1."),
            fingerprint=layout.fingerprint | {"mask": inside.digest()},
            library_bytes=max(layout.library_bytes, library_bytes) + inside.nbytes,
        )
        return cls(described, rows.rows if isinstance(rows, MaskedSource) else rows, inside)

    def inside(self, box: Box) -> Array:
        return self.codes.read(box)

    def read(self, box: Box) -> Rows:
        if (inside := self.inside(box)).any():
            return replace(self.rows.read(box), inside=None if inside.all() else inside)
        layout, shape = self.layout, (box.size, self.layout.n_features)
        if layout.sparse_density is None:
            nothing = np.zeros(shape, layout.dtype)
        else:
            from scipy.sparse import csr_array

            nothing = csr_array(shape, dtype=layout.dtype)
        given = {BATCH: np.zeros(box.size, np.uint16)} if layout.batches else {}
        return Rows(nothing, np.zeros(box.size) if layout.weighted else None, inside, given)

    def fingerprint(self) -> dict[str, Any]:
        return self.rows.fingerprint() | {"mask": self.layout.fingerprint["mask"]}


@dataclass(frozen=True, eq=False)
class LabelledSource(_Overlaid):
    """Each row comes with its known label, or -1."""

    label_of: Array  # each code

    def read(self, box: Box) -> Rows:
        if not (codes := self.codes.read(box)).any():
            return self.rows.read(box)
        rows = self.rows.read(box)
        return replace(rows, given=rows.given | {"labels": self.label_of[codes]})


@dataclass(frozen=True, eq=False)
class BatchedSource(_Overlaid):
    def fingerprint(self) -> dict[str, Any]:
        return self.rows.fingerprint() | {"batches": self.layout.fingerprint["batches"]}

    def read(self, box: Box) -> Rows:
        rows = self.rows.read(box)
        return replace(rows, given=rows.given | {BATCH: self.codes.read(box)})
