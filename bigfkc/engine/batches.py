"""Batches of `--batch`: the pass that samples each for its offsets, and its count in each cluster."""

from dataclasses import dataclass, replace

import numpy as np

from bigfkc.engine.plan import batch_sample_rows
from bigfkc.engine.preparation import Correct, Preparation
from bigfkc.engine.reading import UsableRows
from bigfkc.engine.sampling import Draw, draw_candidates
from bigfkc.engine.scan import Scan
from bigfkc.errors import TooFewRowsError
from bigfkc.metrics.statistics import Statistics, thin_sample
from bigfkc.numerics.coreset import Coreset
from bigfkc.storage.source import BATCH
from bigfkc.values import Array

_REFERENCE_ROWS = 4096
_MAX_COUNTS = 2**18  # clusters × batches; a larger table is not kept


def add_batch_offsets(scan: Scan, chain: Preparation, reference: Coreset | None, seed: int) -> Preparation:
    """Return the chain with offsets for each batch that it has not seen. `reference` holds corrected rows."""
    step = chain.find_step(Correct)
    batches = scan.source.layout.batches
    if step is None or batches is None:
        return chain
    is_new = ~np.isin(batches.levels, step.levels)
    if not is_new.any():
        return chain
    position = chain.steps.index(step)
    steps_before, steps_after = chain.steps[:position], chain.steps[position + 1 :]

    def estimate_offsets() -> Correct:
        size = batch_sample_rows(scan.source.layout)
        importance = _BatchImportance(is_new / batches.sizes)
        draw = Draw(size, Draw.make_key(seed, "batches"), Preparation(steps_before), importance)
        try:
            candidates = draw_candidates(scan, draw, "sampling batches")
        except TooFewRowsError:
            return step
        if not len(candidates.numbers):  # All the rows of the new batches are left out.
            return step
        rows, numbers = candidates.take_sample(size)
        corrected = reference and thin_sample(reference, _REFERENCE_ROWS)
        return step.add_batches(
            batches.levels, rows, batches.read_codes(numbers, scan.blocks.grid), corrected, seed
        )

    return Preparation((*steps_before, scan.once("batches", estimate_offsets), *steps_after))


@dataclass(frozen=True, eq=False)
class _BatchImportance:
    """Factors that give each batch an equal part of the sample, so that a small one is drawn whole."""

    factors: Array  # (n_batches,)

    def __call__(self, rows: UsableRows) -> Array:
        return self.factors[rows.given[BATCH]]


@dataclass(frozen=True, eq=False, kw_only=True)
class BatchStatistics(Statistics, name="batch-tally"):
    """Statistics that also count each batch's rows in each cluster."""

    batch_rows: Array  # (n_clusters, n_batches)
    levels: tuple[str, ...] = ()  # filled in for the whole result, so that no block's marker repeats them

    def merge(self, other: Statistics) -> Statistics:
        merged = super().merge(other)
        assert isinstance(merged, BatchStatistics) and isinstance(other, BatchStatistics)
        return replace(merged, batch_rows=self.batch_rows + other.batch_rows)

    def extend(self, later: Statistics, first_row: int) -> Statistics:
        whole = super().extend(later, first_row)
        if not isinstance(later, BatchStatistics):
            return whole
        levels = tuple(dict.fromkeys(self.levels + later.levels))
        whole = add_batch_counts(whole, len(levels))
        if not isinstance(whole, BatchStatistics):
            return whole
        for part in (self, later):
            columns = [levels.index(level) for level in part.levels]
            whole.batch_rows[: len(part.sizes), columns] += part.batch_rows
        return replace(whole, levels=levels)

    @property
    def shares(self) -> dict[str, Array]:
        """For each batch that has rows, its share of each cluster."""
        with np.errstate(invalid="ignore"):
            shares = self.batch_rows / self.batch_rows.sum(axis=1, keepdims=True)
        batches = zip(self.levels, shares.T, self.batch_rows.T, strict=True)
        return {name: batch_shares for name, batch_shares, counts in batches if counts.any()}


def add_batch_counts(statistics: Statistics, n_batches: int) -> Statistics:
    """Add an empty table of counts to the statistics, unless there are no batches or far too many."""
    shape = (len(statistics.sizes), n_batches)
    if not 0 < np.prod(shape) <= _MAX_COUNTS:
        return statistics
    return BatchStatistics(**vars(statistics), batch_rows=np.zeros(shape))
