"""Labelling rows without a result store: into arrays in memory, or into lazy Dask arrays."""

import operator
import shutil
import tempfile
import uuid
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from bigfkc.engine.embedding import stage_input
from bigfkc.engine.fitted import Fitted
from bigfkc.engine.label import Labeller
from bigfkc.engine.preparation import Correct
from bigfkc.engine.reading import BlockRange
from bigfkc.engine.run import Labelling, Run
from bigfkc.engine.scan import Scan
from bigfkc.options import LabelOptions
from bigfkc.storage.blocks import Blocks
from bigfkc.storage.places.location import locate
from bigfkc.storage.source import Source
from bigfkc.values import Array

_SMALL_VALUES = 2**15  # of the rows, or of their memberships


def answer_rows(
    source: Source, options: LabelOptions, fitted: Fitted, labeller: Labeller, *, lazy: bool
) -> dict[str, Any]:
    """Return each of the labeller's outputs for the source's rows, by name."""
    if not lazy and _is_small(source, fitted):
        blocks = Blocks(source.layout.grid, source.layout.grid)
        whole = BlockRange(range(1), blocks, (source,), options.missing == "error")
        return _answer_block(labeller.with_batch_levels(source.layout), whole)
    with start_labelling(source, options, fitted, labeller) as ready:
        return collect_answers(ready, lazy=lazy)


@contextmanager
def start_labelling(
    source: Source, options: LabelOptions, fitted: Fitted, labeller: Labeller
) -> Iterator[Labelling]:
    """Start workers, stage the source if it needs that, and correct any batches that are new to the model."""
    run = Run.plan_prediction(source, options, fitted)
    with (
        run.start_workers() as scan,
        run.labelling(
            stage_temporarily(scan), lambda corrected: replace(labeller, preparation=corrected.preparation)
        ) as ready,
    ):
        yield ready


def collect_answers(ready: Labelling, *, lazy: bool) -> dict[str, Any]:
    return (_answer_lazily if lazy else _answer_in_memory)(ready.scan, ready.labeller)


def stage_temporarily(scan: Scan) -> Scan:
    """Stage an input that needs it, in a temporary folder that lives for as long as the source does."""
    if scan.source.staging_reason(scan.blocks) is None:
        return scan
    folder = tempfile.mkdtemp(prefix="bigfkc-staged-")
    try:
        scan = stage_input(scan, locate(folder))
    finally:
        weakref.finalize(scan.source, shutil.rmtree, folder, ignore_errors=True)
    return scan


def _is_small(source: Source, fitted: Fitted) -> bool:
    """Tell whether the rows are labelled sooner than workers start, and need no pass of their own."""
    layout = source.layout
    correct = fitted.preparation.find_step(Correct)
    batches = layout.batches
    if batches and correct and correct.flag_batches_to_estimate(batches.levels, batches.sizes).any():
        return False
    if layout.texts:
        return False
    return 0 < layout.n_rows * max(layout.n_features, fitted.n_clusters) <= _SMALL_VALUES


def _answer_in_memory(scan: Scan, labeller: Labeller) -> dict[str, Array]:
    blocks = scan.blocks
    answers = {output.name: np.empty(blocks.grid + output.shape, output.dtype) for output in labeller.outputs}
    step = scan.wave_tasks(blocks.rows * labeller.row_bytes + 1)
    for first in range(0, len(blocks), step):
        block_ranges = [scan.block_range(index) for index in range(len(blocks))[first : first + step]]
        for index, parts in enumerate(scan.map(_answer_block, labeller, block_ranges), first):
            for name, part in parts.items():
                answers[name][blocks[index].slices] = part
    return answers


def _answer_lazily(scan: Scan, labeller: Labeller) -> dict[str, Any]:
    """Return Dask arrays that share one task for each block, so that together they label a row once."""
    import dask.array as da

    blocks, source, refuse_missing = scan.blocks, scan.source, scan.refuse_missing

    # A closure, because Dask looks inside a dataclass, and would compute a Dask array that it found there.
    def answer_block(index: int) -> dict[str, Array]:
        return _answer_block(labeller, BlockRange(range(index, index + 1), blocks, (source,), refuse_missing))

    shared = f"bigfkc-{uuid.uuid4().hex}"
    shared_tasks = {(shared, index): (answer_block, index) for index in range(len(blocks))}
    answers = {}
    for output in labeller.outputs:
        name = f"{output.name}-{shared}"
        tasks: dict[Any, tuple[Callable[..., Any], Any]] = dict(shared_tasks.items())
        for index, position in enumerate(np.ndindex(*blocks.counts)):
            key = (name, *position, *[0] * len(output.shape))
            tasks[key] = (operator.itemgetter(output.name), (shared, index))
        shape = blocks.grid + output.shape
        chunks = da.core.normalize_chunks(blocks.shape + output.shape, shape)
        answers[output.name] = da.Array(tasks, name, chunks, meta=np.empty((0,) * len(shape), output.dtype))
    return answers


def _answer_block(labeller: Labeller, block_range: BlockRange) -> dict[str, Array]:
    (index,) = block_range.indices
    values, _ = labeller(block_range.read(index))
    shape = block_range.blocks[index].shape
    return {output.name: values[output.name].reshape(shape + output.shape) for output in labeller.outputs}
