"""Tables that are decoded from the top down, a strip of columns at a time."""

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
from bigfkc.storage.formats.column_roles import Choice, Feature
from bigfkc.storage.formats.decoding import StrayCellError, decoded, level_texts
from bigfkc.storage.places.location import Location
from bigfkc.storage.source import Layout, Rows, Source
from bigfkc.storage.staging import Tile, stage_tiles, writing_bytes
from bigfkc.values import Array

BATCH_CELLS, MOST_TEXT_ROWS = 2**17, 2**14


class Table(ABC):
    """What a format must give for its columns to be read."""

    locations: tuple[Location, ...]
    strip_columns: int  # decoded together
    scan_bytes: int  # peak memory of a scan of so many

    @abstractmethod
    def scan(self, names: Sequence[str], rows: int, box: Box) -> Generator[tuple[int, Any], None, None]:
        """Consecutive Arrow batches of about `rows` that cover the box, each with its first row's number."""

    @abstractmethod
    def place(self, row: int) -> tuple[object, int]:
        """The file that holds a row, and the row's number in it."""

    def spans(self, rows: Array) -> list[Box]:
        """Boxes that hold these ascending rows, and are the cheapest way to read them."""
        return [Box((int(rows[0]),), (int(rows[-1]) + 1,))]

    def part(self, box: Box) -> Self:
        return self

    def staging_reason(self, blocks: Blocks) -> str | None:
        return None

    def numbers(self, batch: Any, features: Sequence[Feature]) -> Array:
        return np.hstack([decoded(batch.column(feature.column.name), feature) for feature in features])

    def values(self, batch: Any, features: Sequence[Feature], first_row: int) -> Array:
        try:
            return self.numbers(batch, features)
        except StrayCellError as fault:
            raise fault.located(*self.place(first_row)) from None


def table_source(table: Table, choice: Choice, layout: Callable[[Sequence[Feature]], Layout]) -> Source:
    """`layout` gives the shape, type and fingerprint that some features have in this table."""
    features, plain = choice.features, layout(choice.features)
    described: dict[str, Any] = choice.described() | {"fingerprint": plain.fingerprint | choice.fingerprint()}
    rows = TableSource(
        replace(plain, levels_at=partial(_levels_at, table, features), **described), table, features
    )
    if choice.weights is None:
        return rows
    return with_weights(rows, TableSource(layout([choice.weights]), table, (choice.weights,)))


def column_names(features: Iterable[Feature]) -> list[str]:
    return list(dict.fromkeys(feature.column.name for feature in features))


def _levels_at(table: Table, features: Sequence[Feature], rows: Array) -> dict[str, list[str | None]]:
    levels: dict[str, list[str | None]] = {f.name: [] for f in features if f.kind == "category"}
    names = list(levels)
    for box, first in itertools.product(table.spans(rows), range(0, len(names), table.strip_columns)):
        strip = names[first : first + table.strip_columns]
        wanted = rows[(rows >= box.start[0]) & (rows < box.stop[0])]
        with closing(table.scan(strip, MOST_TEXT_ROWS, box)) as batches:
            for start, batch in batches:
                found = batch.take(wanted[(wanted >= start) & (wanted < start + len(batch))] - start)
                for name in strip:
                    levels[name] += level_texts(found.column(name))
                if start + len(batch) >= box.stop[0]:
                    break
    return levels


@dataclass(frozen=True, eq=False)
class TableSource(Source):
    layout: Layout
    table: Table
    features: tuple[Feature, ...]

    def read(self, box: Box) -> Rows:
        values = np.empty((box.size, self.layout.n_features), self.layout.dtype)
        for columns, features in self._strips():
            for _ in self._filled(features, box, [(box, values[:, columns])]):
                pass
        return Rows(values)

    def read_bytes(self, blocks: Blocks) -> int:
        return blocks.rows * self.layout.row_bytes + self.table.scan_bytes

    def part(self, box: Box) -> Source:
        table = self.table.part(box)
        return replace(self, table=table, layout=replace(self.layout, locations=table.locations))

    def check_visible(self) -> None:
        for location in self.layout.locations[:1]:
            if next(location.entries(), None) is None:
                raise FileNotFoundError(f"{location} does not exist")

    def staging_reason(self, blocks: Blocks) -> str | None:
        return self.table.staging_reason(blocks)

    def staging_bytes(self, blocks: Blocks) -> int:
        tile = blocks.rows * self._strip_width * self.layout.dtype.itemsize
        return self.table.scan_bytes + tile + writing_bytes(tile)

    def staged(self, where: Location, blocks: Blocks) -> Source:
        def tiles(columns: slice, features: Sequence[Feature]) -> Iterator[Tile]:
            buffer = np.empty((blocks.rows, columns.stop - columns.start), self.layout.dtype)
            targets = ((box, buffer[: box.size]) for box in blocks)
            for box, values in self._filled(features, Box((0,), self.layout.grid), targets):
                yield Tile(box, columns, values)

        every = (tile for strip in self._strips() for tile in tiles(*strip))
        return stage_tiles(self, every, where, blocks, self._strip_width)

    def _strips(self) -> Iterator[tuple[slice, Sequence[Feature]]]:
        start, step = 0, self.table.strip_columns
        for features in (self.features[first : first + step] for first in range(0, len(self.features), step)):
            yield slice(start, start := start + sum(feature.width for feature in features)), features

    @property
    def _strip_width(self) -> int:
        return max(columns.stop - columns.start for columns, _ in self._strips())

    def _filled(
        self, features: Sequence[Feature], span: Box, targets: Iterable[tuple[Box, Array]]
    ) -> Iterator[tuple[Box, Array]]:
        """Fill each of these consecutive boxes' arrays from one scan."""
        rows = max(1, BATCH_CELLS // sum(feature.width for feature in features))
        if any(feature.kind == "category" for feature in features):
            rows = min(rows, MOST_TEXT_ROWS)
        with closing(self.table.scan(column_names(features), rows, span)) as batches:
            start, batch = 0, np.empty((0, 0))
            for box, target in targets:
                row = box.start[0]
                while row < box.stop[0]:
                    while start + len(batch) <= row:
                        if (found := next(batches, None)) is None:
                            raise InputError(
                                f"{self.layout.name} became shorter while it was read. Run again."
                            )
                        start, batch = found[0], self.table.values(found[1], features, found[0])
                    piece = batch[row - start : box.stop[0] - start]
                    target[row - box.start[0] :][: len(piece)] = piece
                    row += len(piece)
                yield box, target
