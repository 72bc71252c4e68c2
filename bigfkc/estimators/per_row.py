"""A model's answers for every row of a source, in memory or as a lazy Dask array."""

import shutil
import tempfile
import uuid
import weakref
from dataclasses import dataclass
from typing import Any

import numpy as np

from bigfkc.engine.embedding import staged
from bigfkc.engine.fitted import Fitted
from bigfkc.engine.label import Labeller
from bigfkc.engine.reading import BlockRange
from bigfkc.engine.scan import Scan, Summing
from bigfkc.options import LabelOptions
from bigfkc.storage.blocks import Blocks
from bigfkc.storage.places.location import locate
from bigfkc.storage.source import Source
from bigfkc.values import Array

_SMALL_VALUES = 2**15  # of the rows, or of their memberships


def is_small(source: Source, fitted: Fitted) -> bool:
    """Whether the rows take less time to label than workers take to start, and need no pass of their own."""
    layout = source.layout
    if layout.batches or layout.texts:
        return False
    return 0 < layout.n_rows * max(layout.n_features, fitted.n_clusters) <= _SMALL_VALUES


def answer_at_once(source: Source, labeller: Labeller, options: LabelOptions) -> Array:
    """The labeller's one output, on the caller's thread."""
    blocks = Blocks(source.layout.grid, source.layout.grid)
    return _block(labeller, BlockRange(range(1), blocks, (source,), options.missing == "error"))


def readable(scan: Scan) -> Scan:
    """There is no result store to stage into, so a temporary folder lives for as long as the source does."""
    if scan.source.staging_reason(scan.blocks) is None:
        return scan
    folder = tempfile.mkdtemp(prefix="bigfkc-staged-")
    try:
        scan = staged(scan, locate(folder))
    finally:
        weakref.finalize(scan.source, shutil.rmtree, folder, ignore_errors=True)
    return scan


def gathered(scan: Scan, labeller: Labeller) -> Array:
    """The labeller's one output."""
    (output,), blocks = labeller.outputs, scan.blocks
    values = np.empty(blocks.grid + output.shape, output.dtype)
    for first in range(0, len(blocks), step := scan.wave_tasks(values.nbytes // len(blocks) + 1)):
        block_ranges = [scan.block_range(index) for index in range(len(blocks))[first : first + step]]
        for index, part in enumerate(scan.map(_block, labeller, block_ranges), first):
            values[blocks[index].slices] = part
    return values


def lazily(scan: Scan, labeller: Labeller) -> Any:
    import dask.array as da

    (output,), blocks = labeller.outputs, scan.blocks
    shape, source, refuse_missing = blocks.grid + output.shape, scan.source, scan.refuse_missing

    # A closure, because Dask looks inside a dataclass, and would compute a Dask array that it found there.
    def block(block_id: tuple[int, ...]) -> Array:
        index = int(np.ravel_multi_index(block_id[: len(blocks.grid)], blocks.counts))
        return _block(labeller, BlockRange(range(index, index + 1), blocks, (source,), refuse_missing))

    return da.map_blocks(
        block,
        chunks=da.core.normalize_chunks(blocks.shape + output.shape, shape),
        meta=np.empty((0,) * len(shape), output.dtype),
        dtype=output.dtype,
        name=f"bigfkc-{output.name}-{uuid.uuid4().hex}",
    )


@dataclass(frozen=True, eq=False)
class Scoring(Summing):
    """Sum the objective, Σ w u^m d², over every row."""

    phase = "scoring"

    labeller: Labeller

    def map(self, block_range: BlockRange) -> Array:
        return np.sum([self.labeller(rows)[1].objective for _, rows in block_range])


def _block(labeller: Labeller, block_range: BlockRange) -> Array:
    (index,), (output,) = block_range.indices, labeller.outputs
    values = labeller(block_range.read(index))[0][output.name]
    return values.reshape(block_range.blocks[index].shape + output.shape)
