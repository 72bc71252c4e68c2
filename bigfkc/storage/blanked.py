"""Values that the user calls nodata, and rows that lie wholly in absent chunks, read as missing."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from bigfkc.errors import InputError
from bigfkc.storage.blocks import Blocks, Box
from bigfkc.storage.formats.grids.packing import is_marked
from bigfkc.storage.overlaid import Wrapped
from bigfkc.storage.source import AbsentChunks, Rows, Source
from bigfkc.values import Array


@dataclass(frozen=True, eq=False)
class BlankedSource(Wrapped):
    marks: Array  # the value that means missing in each feature, or NaN
    absent: tuple[AbsentChunks, ...]  # of each array that holds features, or else none

    def read(self, box: Box) -> Rows:
        rows = self.rows.read(box)
        values = rows.values.astype(self.layout.dtype)  # a copy, since they may be the caller's own
        cells, marks = values, self.marks
        if self.layout.sparse_density is not None:
            cells, marks = values.data, marks[values.indices]
        for mark in np.unique(self.marks[~np.isnan(self.marks)]).tolist():
            cells[is_marked(cells, mark) & (marks == mark)] = np.nan
        if self.absent:
            values[np.all([chunks.hold(box) for chunks in self.absent], axis=0)] = np.nan
        return replace(rows, values=values)

    def added_bytes(self, blocks: Blocks) -> int:
        return 2 * blocks.rows * self.layout.row_bytes

    def part(self, box: Box) -> Self:
        return replace(self, rows=self.rows.part(box), absent=tuple(a.part(box) for a in self.absent))

    def fingerprint(self) -> dict[str, object]:
        return self.rows.fingerprint()


def blanked(source: Source, nodata: float | None, *, absent: bool) -> Source:
    layout = source.layout
    if nodata == 0 and layout.sparse_density is not None:
        raise InputError(f"{layout.name} is sparse, so nearly every row holds a 0. Leave --nodata out.")
    marks = np.full(layout.n_features, np.nan) if nodata is None else source.unpacked(nodata)
    if layout.kinds:
        marks = np.where(np.equal(layout.kinds, "number"), marks, np.nan)
    if np.isnan(marks).all() and not (absent and layout.absent):
        return source
    widened = replace(layout, dtype=np.promote_types(layout.dtype, np.float32))
    return BlankedSource(widened, source, marks, layout.absent if absent else ())
