"""The pass that samples each batch for its offsets, and the count of each batch's rows in each cluster."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from bigfkc.engine.plan import batch_sample_rows
from bigfkc.engine.preparation import Correct, Preparation
from bigfkc.engine.reading import Usable
from bigfkc.engine.sampling import Draw, draw_candidates
from bigfkc.engine.scan import Scan
from bigfkc.errors import TooFewRowsError
from bigfkc.metrics.statistics import Statistics, thinned
from bigfkc.numerics.coreset import Coreset
from bigfkc.storage.source import BATCH
from bigfkc.values import Array

_REFERENCE_ROWS, _MOST_COUNTS = 4096, 2**18


def with_offsets(scan: Scan, chain: Preparation, reference: Coreset | None, seed: int) -> Preparation:
    """The chain with offsets for each batch that it has not seen. `reference` is corrected rows."""
    step, batches = chain.step(Correct), scan.source.layout.batches
    if step is None or batches is None or not (new := ~np.isin(batches.levels, step.levels)).any():
        return chain
    at, size = chain.steps.index(step), batch_sample_rows(scan.source.layout)

    def estimated() -> Correct:
        evenly = _Evenly(new / batches.sizes)
        draw = Draw(size, Draw.key_for(seed, "batches"), Preparation(chain.steps[:at]), evenly)
        try:
            found = draw_candidates(scan, draw, "sampling batches")
        except TooFewRowsError:
            return step
        if not len(found.numbers):  # the new batches' rows are all left out
            return step
        rows, numbers = found.sample(size)
        known = reference and thinned(reference, _REFERENCE_ROWS)
        return step.including(batches.levels, rows, batches.at(numbers, scan.blocks.grid), known, seed)

    return Preparation((*chain.steps[:at], scan.once("batches", estimated), *chain.steps[at + 1 :]))


@dataclass(frozen=True, eq=False)
class _Evenly:
    """Gives each batch an equal part of the sample, so that a small one is drawn whole."""

    factors: Array

    def __call__(self, rows: Usable) -> Array:
        return self.factors[rows.given[BATCH]]


@dataclass(frozen=True, eq=False, kw_only=True)
class BatchStatistics(Statistics, name="batch-tally"):
    batch_rows: Array  # (n_clusters, n_batches)
    levels: tuple[str, ...] = ()  # filled in for the whole result, so that no block's marker repeats them

    @classmethod
    def beside(cls, plain: Statistics, n_batches: int) -> Self | Statistics:
        shape = len(plain.sizes), n_batches
        return cls(**vars(plain), batch_rows=np.zeros(shape)) if 0 < np.prod(shape) <= _MOST_COUNTS else plain

    def merge(self, other: Statistics) -> Statistics:
        merged = super().merge(other)
        assert isinstance(merged, BatchStatistics) and isinstance(other, BatchStatistics)
        return replace(merged, batch_rows=self.batch_rows + other.batch_rows)

    @property
    def shares(self) -> dict[str, Array]:
        """For each batch that has rows, its share of each cluster."""
        with np.errstate(invalid="ignore"):
            shares = self.batch_rows / self.batch_rows.sum(axis=1, keepdims=True)
        return {
            name: own
            for name, own, rows in zip(self.levels, shares.T, self.batch_rows.T, strict=True)
            if rows.any()
        }
