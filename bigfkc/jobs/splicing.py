"""Joining the per-row arrays of new rows to the end of a result's, and touching as few blocks as possible."""

from dataclasses import dataclass, replace

import numpy as np

from bigfkc.engine.label import LABELS, MEMBERSHIP_CLUSTERS, fill_in_shapes, list_outputs
from bigfkc.engine.memory import estimate_editing_memory
from bigfkc.engine.plan import choose_blocks
from bigfkc.engine.reading import BlockRange
from bigfkc.engine.scan import Scan, SummingPass
from bigfkc.jobs.result import Result
from bigfkc.jobs.run import Job
from bigfkc.model import Output
from bigfkc.runtime.executor import Progress
from bigfkc.runtime.schedulers import Resources
from bigfkc.storage.blocks import Blocks, Box
from bigfkc.storage.places.location import Location, Lock
from bigfkc.storage.results.journal import Journal
from bigfkc.storage.results.reader import ResultReader
from bigfkc.storage.results.row_arrays import RowArrays
from bigfkc.storage.source import Source
from bigfkc.values import Array


def splice_rows(
    earlier: Result, added: Result, whole: Source | None, journal: Journal, job: Job, owner: str, lock: Lock
) -> Blocks:
    """Write the joined arrays, and return their blocks. `whole` is the input, if it may have coordinates.

    A block that holds no earlier row goes straight into the result, where it lies beyond the arrays' end
    until the journal is committed. Any other goes into the journal.
    """
    old = ResultReader.open(earlier.store.location)
    new = ResultReader.open(added.store.location)
    k, top = added.report["n_clusters"], earlier.options["top"]
    outputs = fill_in_shapes(list_outputs(earlier.model, top), k, top)
    outputs = tuple(output for output in outputs if output.name in earlier.arrays)

    n_old, *row_shape = old.blocks.grid
    grid = (n_old + new.blocks.grid[0], *row_shape)
    blocks = Blocks(grid, old.blocks.shape)
    # The blocks of a small result are no larger than it is, so they grow with it until they are of full size.
    ideal = choose_blocks(replace(job.run.source.layout, grid=grid, chunks=(1, *blocks.shape[1:])), k, top)
    if old.layout.n_rows < ideal.rows:
        blocks = ideal
    rewritten = frozenset(
        output.name for output in outputs if old.arrays[output.name].chunks != blocks.shape + output.shape
    )
    arrays = RowArrays(journal.changes.location, blocks, outputs, owner)
    coordinates = whole or old
    journal.changes.create_arrays(arrays, coordinates.with_layout(dims=old.dims or None))

    first = 0 if rewritten else n_old // blocks.shape[0] * (len(blocks) // blocks.counts[0])
    memory = estimate_editing_memory(new, blocks, k, top, job.run.resources.needs.held)
    memory = replace(memory, libraries=job.run.resources.needs.libraries, remedy="raise --memory")
    with Resources.from_options(job.run.options, memory).start_executor() as executor:
        scan = Scan(new, blocks, executor, progress=job.progress or Progress(), lock=lock)
        scan.run(_SplicePass(old, new, arrays, rewritten, earlier.store.location), first_block=first)
    return blocks


@dataclass(frozen=True, eq=False)
class _SplicePass(SummingPass):
    phase = "appending"
    resumable = False

    old: ResultReader
    new: ResultReader
    arrays: RowArrays  # in the journal
    rewritten: frozenset[str]  # the arrays whose chunks change their shape, so that all must be written
    result: Location

    def map(self, block_range: BlockRange) -> Array:
        n_old = self.old.blocks.grid[0]
        for index in block_range.indices:
            box = self.arrays.blocks[index]
            for output in self.arrays.outputs:
                is_rewritten = output.name in self.rewritten
                if not is_rewritten and box.stop[0] <= n_old:
                    continue
                is_hidden = not is_rewritten and box.start[0] >= n_old
                target = self.result if is_hidden else self.arrays.location
                self.arrays.write_chunks(
                    index, {output.name: self._read(output, box)}, target, durable=is_hidden
                )
        return np.array(len(block_range.indices))

    def _read(self, output: Output, box: Box) -> Array:
        n_old = self.old.blocks.grid[0]
        parts = []
        if box.start[0] < n_old:
            parts.append(self._read_old(output, Box(box.start, (min(box.stop[0], n_old), *box.stop[1:]))))
        if box.stop[0] > n_old:
            in_new = Box((max(box.start[0], n_old), *box.start[1:]), box.stop).shift(-n_old)
            parts.append(self.new.read_array(output.name, in_new))
        return np.concatenate(parts)

    def _read_old(self, output: Output, box: Box) -> Array:
        """Read earlier rows, which have a membership of 0 in any cluster that is new."""
        values = self.old.read_array(output.name, box)
        if values.shape[1:] == output.shape:
            return values
        new_clusters = np.arange(values.shape[1], output.shape[0])
        padding = new_clusters if output.name == MEMBERSHIP_CLUSTERS.name else np.zeros(len(new_clusters))
        is_labelled = self.old.read_array(LABELS.name, box)[:, None] >= 0
        return np.c_[values, np.where(is_labelled, padding, output.fill).astype(values.dtype)]
