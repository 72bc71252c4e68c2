"""Tables that are decoded from the top down, a strip of columns at a time."""

from abc import abstractmethod
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing

import numpy as np

from bigfkc.errors import InputError
from bigfkc.storage.blocks import Blocks, Box
from bigfkc.storage.places.location import Location
from bigfkc.storage.source import Rows, Source
from bigfkc.storage.staging import Tile, stage_tiles, writing_bytes
from bigfkc.values import Array


class TableSource(Source):
    @abstractmethod
    def strips(self) -> list[slice]:
        """The features that are decoded together."""

    @abstractmethod
    def scan(self, strip: slice, box: Box) -> Generator[tuple[int, Array], None, None]:
        """Consecutive batches that cover the box, and maybe more, each with the number of its first row."""

    @abstractmethod
    def scan_bytes(self) -> int:
        """Peak memory of a scan."""

    def read(self, box: Box) -> Rows:
        values = np.empty((box.size, self.layout.n_features), self.layout.dtype)
        for strip in self.strips():
            for _ in self._filled(strip, box, [(box, values[:, strip])]):
                pass
        return Rows(values)

    def read_bytes(self, blocks: Blocks) -> int:
        return blocks.rows * self.layout.row_bytes + self.scan_bytes()

    def check_visible(self) -> None:
        for location in self.layout.locations[:1]:
            if next(location.entries(), None) is None:
                raise FileNotFoundError(f"{location} does not exist")

    def staging_bytes(self, blocks: Blocks) -> int:
        tile = blocks.rows * self._strip_width * self.layout.dtype.itemsize
        return self.scan_bytes() + tile + writing_bytes(tile)

    def staged(self, where: Location, blocks: Blocks) -> Source:
        def tiles(strip: slice) -> Iterator[Tile]:
            buffer = np.empty((blocks.rows, strip.stop - strip.start), self.layout.dtype)
            targets = ((box, buffer[: box.size]) for box in blocks)
            for box, values in self._filled(strip, Box((0,), self.layout.grid), targets):
                yield Tile(box, strip, values)

        every = (tile for strip in self.strips() for tile in tiles(strip))
        return stage_tiles(self, every, where, blocks, self._strip_width)

    @property
    def _strip_width(self) -> int:
        return max(strip.stop - strip.start for strip in self.strips())

    def _filled(
        self, strip: slice, span: Box, targets: Iterable[tuple[Box, Array]]
    ) -> Iterator[tuple[Box, Array]]:
        """Fill each of these consecutive boxes' arrays from one scan."""
        with closing(self.scan(strip, span)) as batches:
            start, batch = 0, np.empty((0, 0))
            for box, target in targets:
                row = box.start[0]
                while row < box.stop[0]:
                    while start + len(batch) <= row:
                        if (found := next(batches, None)) is None:
                            raise InputError(
                                f"{self.layout.name} became shorter while it was read. Run again."
                            )
                        start, batch = found
                    piece = batch[row - start : box.stop[0] - start]
                    target[row - box.start[0] :][: len(piece)] = piece
                    row += len(piece)
                yield box, target
