"""A model's answers for every row of a source, in memory or as a lazy Dask array."""

import shutil
import tempfile
import uuid
import weakref
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from bigfkc.engine.fitted import Fitted
from bigfkc.engine.label import Labeller, spread
from bigfkc.engine.reading import BlockRange
from bigfkc.engine.scan import Scan
from bigfkc.storage.blocks import Blocks
from bigfkc.storage.places.location import locate
from bigfkc.storage.source import Source
from bigfkc.values import Array

Answer = Literal["labels", "memberships", "distances"]
_DTYPES = {"labels": np.int32, "memberships": np.float32, "distances": np.float64}


def readable(source: Source, blocks: Blocks) -> Source:
    """There is no result store to stage into, so a temporary folder lives for as long as the source does."""
    if source.staging_reason(blocks) is None:
        return source
    folder = tempfile.mkdtemp(prefix="bigfkc-staged-")
    staged = source.staged(locate(folder), blocks)
    weakref.finalize(staged, shutil.rmtree, folder, ignore_errors=True)
    return staged


@dataclass(frozen=True, eq=False)
class _Question:
    labeller: Labeller
    answer: Answer

    @property
    def trailing(self) -> tuple[int, ...]:
        return () if self.answer == "labels" else (self.labeller.model.n_clusters,)

    def __call__(self, block_range: BlockRange) -> Array:
        (index,), labeller = block_range.indices, self.labeller
        rows = block_range.read(index)
        values = np.empty((len(rows), *self.trailing), _DTYPES[self.answer])
        for span, tile in rows.tiles(labeller.tile_rows):
            d2, u = labeller.model.evaluate(labeller.preparation(tile.values))
            if self.answer == "distances":
                values[span] = np.sqrt(d2)
            else:
                values[span] = (
                    u.astype(np.float32, copy=False).argmax(axis=1) if self.answer == "labels" else u
                )
        filled = spread(values, rows.mask, -1 if self.answer == "labels" else np.nan)
        return filled.reshape(block_range.blocks[index].shape + self.trailing)


def gathered(scan: Scan, fitted: Fitted, answer: Answer) -> Array:
    question, blocks = _Question(Labeller.of(fitted, 0), answer), scan.blocks
    values = np.empty(blocks.grid + question.trailing, _DTYPES[answer])
    for first in range(0, len(blocks), step := scan.wave_tasks(values.nbytes // len(blocks) + 1)):
        block_ranges = [scan.block_range(index) for index in range(len(blocks))[first : first + step]]
        for index, part in enumerate(scan.map(_Question.__call__, question, block_ranges), first):
            values[blocks[index].slices] = part
    return values


def lazily(scan: Scan, fitted: Fitted, answer: Answer) -> Any:
    import dask.array as da

    question, blocks = _Question(Labeller.of(fitted, 0), answer), scan.blocks
    shape = blocks.grid + question.trailing
    source, refuse_missing = scan.source, scan.refuse_missing

    # A closure, because Dask looks inside a dataclass, and would compute a Dask array that it found there.
    def block(block_id: tuple[int, ...]) -> Array:
        index = int(np.ravel_multi_index(block_id[: len(blocks.grid)], blocks.counts))
        return question(BlockRange(range(index, index + 1), blocks, (source,), refuse_missing))

    return da.map_blocks(
        block,
        chunks=da.core.normalize_chunks(blocks.shape + question.trailing, shape),
        meta=np.empty((0,) * len(shape), _DTYPES[answer]),
        dtype=_DTYPES[answer],
        name=f"bigfkc-{answer}-{uuid.uuid4().hex}",
    )


def objective(scan: Scan, fitted: Fitted) -> float:
    labeller = Labeller.of(fitted, 0)
    return scan.fold(
        "scoring",
        0.0,
        work=_objective,
        shared=lambda _: labeller,
        absorb=lambda total, parts: sum(parts, total),
        width=scan.wave_tasks(8),
    )


def _objective(labeller: Labeller, block_range: BlockRange) -> float:
    return sum(labeller(rows)[1].objective for _, rows in block_range)
