"""Batches of `--batch`: the pass that samples each for its offsets, and its count in each cluster."""

from dataclasses import dataclass, replace
from itertools import compress
from typing import Self

import numpy as np

from bigfkc.encodings.batches import estimate_batch_offsets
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
_SETTLED_ROWS = 200  # Offsets that rest on fewer rows are provisional.
_SETTLED_SHARE = 0.1  # A batch that is this share of a first fit is never provisional.
_MAX_COUNTS = 2**18  # clusters × batches; a larger table is not kept


def add_batch_offsets(
    scan: Scan, chain: Preparation, reference: Coreset | None, seed: int, *, are_unseen: bool = False
) -> Preparation:
    """Return the chain with offsets for each new batch, and with better ones for those that had few rows.

    `reference` holds corrected rows. `are_unseen` says that none of the scan's rows is behind the chain.
    """
    step = chain.find_step(Correct)
    batches = scan.source.layout.batches
    if step is None or batches is None:
        return chain
    is_wanted = step.flag_batches_to_estimate(batches.levels, batches.sizes, are_unseen=are_unseen)
    if not is_wanted.any():
        return chain
    position = chain.steps.index(step)
    steps_before, steps_after = chain.steps[:position], chain.steps[position + 1 :]

    def estimate_offsets() -> Correct:
        sample = _BatchSample.draw(scan, Preparation(steps_before), is_wanted, seed)
        if sample is None:
            return Correct(step.column)
        return _estimate_step(step, sample, reference, seed, are_unseen=are_unseen)

    # The checkpoint holds only this input's batches, since a prediction must not name the fit's.
    estimated = scan.once("batches", estimate_offsets)
    return Preparation((*steps_before, step.with_batches_of(estimated), *steps_after))


@dataclass(frozen=True, eq=False)
class _BatchSample:
    """Uncorrected points, in equal numbers from each of some batches."""

    levels: tuple[str, ...]
    parts: list[Coreset]
    sizes: Array  # each batch's number of usable rows in the input, or a bound on it

    @classmethod
    def draw(cls, scan: Scan, preparation: Preparation, is_wanted: Array, seed: int) -> Self | None:
        """Run the pass. Return None if the wanted batches have no usable row."""
        layout = scan.source.layout
        batches = layout.batches
        assert batches is not None
        size = batch_sample_rows(layout)
        importance = _BatchImportance(is_wanted / np.maximum(batches.sizes, 1))
        draw = Draw(size, Draw.make_key(seed, "batches"), preparation, importance)
        try:
            candidates = draw_candidates(scan, draw, "sampling batches")
        except TooFewRowsError:
            return None
        if not len(candidates.numbers):
            return None
        rows, numbers = candidates.take_sample(size)
        codes = batches.read_codes(numbers, scan.blocks.grid)
        present, counts = np.unique(codes, return_counts=True)
        by_batch = np.split(np.argsort(codes, kind="stable"), np.cumsum(counts)[:-1])
        # Only a sample that holds all the usable rows shows how many of each batch's were skipped.
        is_whole = len(numbers) == len(candidates.numbers)
        return cls(
            tuple(batches.levels[code] for code in present),
            [rows[indices] for indices in by_batch],
            counts if is_whole else batches.sizes[present],
        )


def _estimate_step(
    known: Correct, sample: _BatchSample, reference: Coreset | None, seed: int, *, are_unseen: bool
) -> Correct:
    """Return a step for the sampled batches that the `known` one lacks, or has only provisionally."""
    is_wanted = known.flag_batches_to_estimate(sample.levels, sample.sizes, are_unseen=are_unseen)
    parts, sizes = {}, {}
    for level, rows, size in compress(zip(sample.levels, sample.parts, sample.sizes, strict=True), is_wanted):
        sizes[level] = int(size)
        if level in known.provisional:
            earlier = Coreset.from_rows(known.recall_rows(level).astype(rows.points.dtype))
            rows = Coreset.concatenate([rows, earlier.scale_weights(rows.weights.sum() / sizes[level])])
            if are_unseen:
                sizes[level] += len(earlier)
        parts[level] = rows
    if not parts:
        return Correct(known.column)

    corrected = reference and thin_sample(reference, _REFERENCE_ROWS)
    offsets = estimate_batch_offsets(list(parts.values()), corrected, np.random.default_rng(seed))
    settled_rows = _SETTLED_ROWS
    if reference is None:
        settled_rows = min(settled_rows, int(_SETTLED_SHARE * sum(sizes.values())))
    provisional = {level: size for level, size in sizes.items() if size < settled_rows}
    return Correct(known.column, tuple(parts), offsets, provisional)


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

    def name_batches(self, levels: tuple[str, ...]) -> Self:
        """Name the columns, and drop those without a row, so that no batch that was left out is named."""
        has_rows = self.batch_rows.sum(axis=0) > 0
        return replace(
            self, batch_rows=self.batch_rows[:, has_rows], levels=tuple(compress(levels, has_rows))
        )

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
