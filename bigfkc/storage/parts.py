"""Parts of an input that grows along its first axis, or by gaining files."""

import hashlib
import json
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from bigfkc.storage.blocks import Blocks, Box
from bigfkc.storage.formats.gridded import MAX_DECODES
from bigfkc.storage.formats.recognise import StoredInput
from bigfkc.storage.places.base import to_version
from bigfkc.storage.places.location import Location
from bigfkc.storage.row_codes import iter_slabs
from bigfkc.storage.source import Layout, Rows, Segments, Source
from bigfkc.values import Array


@dataclass(frozen=True, eq=False)
class InputPart:
    """Some consecutive rows of an input. The functions that open an input take a part in its place."""

    data: Any  # the whole input: a Location, or an object in memory
    start: int  # along the first axis
    stop: int
    whole_length: int = 0  # of that axis, unless the part is made of files
    table: StoredInput | None = None  # if the input is a table of files, the part's own, in their order

    def __str__(self) -> str:
        return str(self.data)


def get_whole_input(data: Any) -> Any:
    return data.data if isinstance(data, InputPart) else data


def list_segments(layout: Layout) -> Segments:
    """Return the input's segments. A format that names none has one, which changes with any of its files."""
    if layout.segments is not None:
        return layout.segments
    version = 0
    if layout.locations:
        version = to_version(
            hashlib.sha256(json.dumps(layout.fingerprint.get("objects")).encode()).hexdigest()
        )
    return Segments(np.array(layout.grid[:1], np.int64), np.array([version], np.int64))


def cut_window(source: Source, start: int, stop: int) -> Source:
    """Return the source's rows from `start` to `stop` along its first axis, as far as it has them."""
    layout = source.layout
    stop = min(stop, layout.grid[0])
    if start >= stop or (start, stop) == (0, layout.grid[0]):
        return source
    grid = (stop - start, *layout.grid[1:])
    rows_masked = 0
    if layout.rows_masked:
        slabs = (box.shift(start) for _, box in iter_slabs(grid))
        rows_masked = sum(int(np.count_nonzero(~source.read_mask(box))) for box in slabs)
    first_row = start * (layout.n_rows // layout.grid[0])
    levels_at = layout.levels_at
    layout = replace(
        layout,
        grid=grid,
        fingerprint=layout.fingerprint | {"window": [start, stop]},
        rows_masked=rows_masked,
        levels_at=levels_at and (lambda rows: levels_at(rows + first_row)),
        row_names=None,
        segments=None,
    )
    return _Window(layout, source, start)


@dataclass(frozen=True, eq=False)
class _Window(Source):
    layout: Layout
    rows: Source
    start: int

    def read(self, box: Box) -> Rows:
        return self.rows.read(box.shift(self.start))

    def read_mask(self, box: Box) -> Array:
        return self.rows.read_mask(box.shift(self.start))

    def part(self, box: Box) -> Self:
        return replace(self, rows=self.rows.part(box.shift(self.start)))

    def as_stored(self) -> Self:
        return replace(self, rows=self.rows.as_stored())

    def check_visible(self) -> None:
        self.rows.check_visible()

    def fingerprint(self) -> dict[str, Any]:
        return self.rows.fingerprint() | {"window": self.layout.fingerprint["window"]}

    def read_bytes(self, blocks: Blocks) -> int:
        # A block need not begin where a chunk does, so it may touch twice as many.
        return 2 * self.rows.read_bytes(self._extend_blocks(blocks))

    def staging_reason(self, blocks: Blocks) -> str | None:
        """Staging copies the whole input, so a window is read in place unless that costs more."""
        whole = self._extend_blocks(blocks)
        if not self.layout.locations:  # Workers may be unable to read an object in memory.
            return self.rows.staging_reason(whole)
        if len(blocks) <= MAX_DECODES:
            return None
        if blocks.counts[0] <= MAX_DECODES:
            whole = Blocks(whole.grid, (whole.grid[0], *whole.shape[1:]))
        return self.rows.staging_reason(whole)

    def stage(self, where: Location, blocks: Blocks) -> Self:
        return replace(self, rows=self.rows.stage(where, self._extend_blocks(blocks)))

    def staging_bytes(self, blocks: Blocks) -> int:
        return self.rows.staging_bytes(self._extend_blocks(blocks))

    def staged_read_bytes(self, blocks: Blocks) -> int:
        return 2 * self.rows.staged_read_bytes(self._extend_blocks(blocks))

    def _extend_blocks(self, blocks: Blocks) -> Blocks:
        """Return blocks over the whole input, which are not tiny merely because the window is."""
        layout = self.rows.layout
        if len(blocks) > 1:
            return Blocks(layout.grid, blocks.shape)
        return Blocks.from_chunks(layout.grid, layout.chunks, max(blocks.rows, layout.count_rows_in(2**22)))
