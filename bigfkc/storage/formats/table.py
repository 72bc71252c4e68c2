"""Rows from a table that is scanned from the top down, a strip of columns at a time."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np

from bigfkc.errors import InputError
from bigfkc.storage.blocks import Blocks, Box
from bigfkc.storage.dataset import with_weights
from bigfkc.storage.formats.arrays import require_exists
from bigfkc.storage.formats.column_roles import Feature, FeatureChoice
from bigfkc.storage.formats.decoding import InvalidCellError, decode_cells, to_level_names
from bigfkc.storage.places.location import Location
from bigfkc.storage.source import Layout, Rows, Source
from bigfkc.storage.staging import Tile, estimate_write_bytes, stage_tiles
from bigfkc.values import Array

BATCH_CELLS = 2**17  # in one Arrow batch
_MAX_TEXT_BATCH_ROWS = 2**14


class Table(ABC):
    """What a table format must provide for its columns to be read."""

    locations: tuple[Location, ...]
    strip_columns: int  # how many columns are scanned together
    scan_bytes: int  # the peak memory of such a scan

    @abstractmethod
    def scan(self, names: Sequence[str], batch_rows: int, box: Box) -> Generator[tuple[int, Any], None, None]:
        """Yield consecutive Arrow batches of about `batch_rows` that cover the box, as (first row, batch)."""

    @abstractmethod
    def locate_row(self, row: int) -> tuple[object, int]:
        """Return the file that holds a row, and the row's number in that file."""

    def cover_rows(self, rows: Array) -> list[Box]:
        """Return the boxes that are the cheapest way to read these ascending rows."""
        return [Box((int(rows[0]),), (int(rows[-1]) + 1,))]

    def part(self, box: Box) -> Self:
        """Return a table that can scan at least this box, and is cheap to send to a worker."""
        return self

    def find_staging_reason(self, blocks: Blocks) -> str | None:
        return None

    def decode_batch(self, batch: Any, features: Sequence[Feature], first_row: int) -> Array:
        """Return a batch as numbers, or raise an InputError that names the file and row of a bad cell."""
        try:
            return self._decode_columns(batch, features)
        except InvalidCellError as error:
            raise error.to_input_error(*self.locate_row(first_row)) from None

    def _decode_columns(self, batch: Any, features: Sequence[Feature]) -> Array:
        return np.hstack([decode_cells(batch.column(feature.column.name), feature) for feature in features])


@dataclass(frozen=True, eq=False)
class _TableSource(Source):
    layout: Layout
    table: Table
    features: tuple[Feature, ...]

    def read(self, box: Box) -> Rows:
        values = np.empty((box.size, self.layout.n_features), self.layout.dtype)
        for columns, features in self._split_into_strips():
            for _ in self._fill_targets(features, box, [(box, values[:, columns])]):
                pass
        return Rows(values)

    def read_bytes(self, blocks: Blocks) -> int:
        return blocks.rows * self.layout.row_bytes + self.table.scan_bytes

    def part(self, box: Box) -> Source:
        table = self.table.part(box)
        return replace(self, table=table, layout=replace(self.layout, locations=table.locations))

    def check_visible(self) -> None:
        if self.layout.locations:
            require_exists(self.layout.locations[0])

    def staging_reason(self, blocks: Blocks) -> str | None:
        return self.table.find_staging_reason(blocks)

    def staging_bytes(self, blocks: Blocks) -> int:
        tile_bytes = blocks.rows * self._strip_width * self.layout.dtype.itemsize
        return self.table.scan_bytes + tile_bytes + estimate_write_bytes(tile_bytes)

    def stage(self, where: Location, blocks: Blocks) -> Source:
        def read_strip(columns: slice, features: Sequence[Feature]) -> Iterator[Tile]:
            buffer = np.empty((blocks.rows, columns.stop - columns.start), self.layout.dtype)
            targets = ((box, buffer[: box.size]) for box in blocks)
            for box, values in self._fill_targets(features, Box((0,), self.layout.grid), targets):
                yield Tile(box, columns, values)

        tiles = (tile for strip in self._split_into_strips() for tile in read_strip(*strip))
        return stage_tiles(self, tiles, where, blocks, self._strip_width)

    def _split_into_strips(self) -> Iterator[tuple[slice, Sequence[Feature]]]:
        """Yield the features that are scanned together, each strip with its columns in the rows."""
        start = 0
        for first in range(0, len(self.features), self.table.strip_columns):
            features = self.features[first : first + self.table.strip_columns]
            stop = start + sum(feature.width for feature in features)
            yield slice(start, stop), features
            start = stop

    @property
    def _strip_width(self) -> int:
        return max(columns.stop - columns.start for columns, _ in self._split_into_strips())

    def _fill_targets(
        self, features: Sequence[Feature], span: Box, targets: Iterable[tuple[Box, Array]]
    ) -> Iterator[tuple[Box, Array]]:
        """Fill the arrays of consecutive boxes from one scan of `span`, and yield each when it is full."""
        batch_rows = max(1, BATCH_CELLS // sum(feature.width for feature in features))
        if any(feature.kind == "category" for feature in features):
            batch_rows = min(batch_rows, _MAX_TEXT_BATCH_ROWS)
        with closing(self.table.scan(list_column_names(features), batch_rows, span)) as batches:
            start, values = 0, np.empty((0, 0))  # the latest batch's first row, and its numbers
            for box, target in targets:
                row = box.start[0]
                while row < box.stop[0]:
                    while start + len(values) <= row:
                        start, batch = next(batches, (0, None))
                        if batch is None:
                            name = self.layout.name
                            raise InputError(f"{name} became shorter while it was read. Run again.")
                        values = self.table.decode_batch(batch, features, start)
                    piece = values[row - start : box.stop[0] - start]
                    target[row - box.start[0] :][: len(piece)] = piece
                    row += len(piece)
                yield box, target


def make_table_source(
    table: Table, choice: FeatureChoice, make_layout: Callable[[Sequence[Feature]], Layout]
) -> Source:
    """Return the chosen features as rows. `make_layout` gives any features' shape, type and fingerprint."""
    layout = make_layout(choice.features)
    layout = replace(
        layout,
        levels_at=partial(_read_levels, table, choice.features),
        fingerprint=layout.fingerprint | choice.fingerprint_fields,
        **choice.layout_fields,
    )
    source = _TableSource(layout, table, choice.features)
    if choice.weights is None:
        return source
    return with_weights(source, _TableSource(make_layout([choice.weights]), table, (choice.weights,)))


def list_column_names(features: Iterable[Feature]) -> list[str]:
    return list(dict.fromkeys(feature.column.name for feature in features))


def _read_levels(table: Table, features: Sequence[Feature], rows: Array) -> dict[str, list[str | None]]:
    """Return the names of the categories in these ascending rows, for each categorical feature."""
    levels: dict[str, list[str | None]] = {f.name: [] for f in features if f.kind == "category"}
    names = list(levels)
    for box, first in itertools.product(table.cover_rows(rows), range(0, len(names), table.strip_columns)):
        strip = names[first : first + table.strip_columns]
        wanted = rows[(rows >= box.start[0]) & (rows < box.stop[0])]
        with closing(table.scan(strip, _MAX_TEXT_BATCH_ROWS, box)) as batches:
            for start, batch in batches:
                taken = batch.take(wanted[(wanted >= start) & (wanted < start + len(batch))] - start)
                for name in strip:
                    levels[name] += to_level_names(taken.column(name))
                if start + len(batch) >= box.stop[0]:
                    break
    return levels
