"""The label pass, which applies a model to every row, block by block.

Each block is written with a marker that holds its checksum and its statistics, so that a resumed run can
reuse it. On the way, the pass may keep rows for the next fit (`kept_rows`) and sample rows for drift.
"""

import math
from dataclasses import dataclass, replace
from functools import reduce
from typing import Self

import numpy as np

from bigfkc.engine.batches import BatchStatistics, add_batch_counts
from bigfkc.engine.drift.reference import DriftSampler
from bigfkc.engine.edited import find_dropped_rows
from bigfkc.engine.fitted import Fitted
from bigfkc.engine.kept_rows import Keeper, KeptPart
from bigfkc.engine.outliers import OutlierScale
from bigfkc.engine.plan import point_bytes, tile_rows
from bigfkc.engine.preparation import Embed, Preparation
from bigfkc.engine.reading import BlockRange, UsableRows
from bigfkc.engine.scan import Pass, Scan, SummingPass
from bigfkc.errors import InputError, join_names
from bigfkc.metrics.statistics import Statistics
from bigfkc.model import LEAVES, Answer, Model, Output
from bigfkc.numerics.memberships import find_largest
from bigfkc.numerics.seeding import crisp
from bigfkc.storage.results.checkpoints import Checkpoints
from bigfkc.storage.results.row_arrays import RESERVED_NAMES, RowArrays
from bigfkc.storage.source import BATCH, Layout
from bigfkc.values import Array

LABELS = Output("labels", "int32", fill=-1)
MEMBERSHIPS = Output("memberships", per_cluster=True)
MEMBERSHIP_CLUSTERS = Output("membership_clusters", "int32", fill=-1, per_cluster=True)
OUTLIER_SCORES = Output("outlier_scores")
DISTANCES = Output("distances", "float64", per_cluster=True)  # for the estimators; never stored
EMBEDDING = Output("embedding")  # of a text
DUPLICATE_OF = Output("duplicate_of", "int64", fill=-1)  # from `dedupe`
_ENGINE_OUTPUTS = (LABELS, MEMBERSHIPS, MEMBERSHIP_CLUSTERS, OUTLIER_SCORES, DISTANCES, DUPLICATE_OF)

_MAX_UNSHARED_MARKER_BYTES = 2**16  # Above this, a task's blocks may share one record of statistics.
_OUTPUT_BYTES_PER_MARKER_BYTE = 8  # Such a task is sized to write this many times the bytes of its record.


@dataclass(frozen=True, eq=False)
class Labeller:
    """The part of a fit that the workers need, and the outputs that they must compute."""

    preparation: Preparation
    model: Model
    outliers: OutlierScale | None
    n_summands: int
    tile_rows: int
    top: int | None
    outputs: tuple[Output, ...]  # each with its shape filled in
    watch: DriftSampler | None = None  # samples rows that are new to the model, to measure drift
    levels: tuple[str, ...] = ()  # the names of the rows' batches

    @classmethod
    def from_fitted(cls, fitted: Fitted, top: int | None, outputs: tuple[Output, ...] | None = None) -> Self:
        """Return a labeller of these outputs, which are by default all that a result has."""
        if outputs is None:
            outputs = list_outputs(fitted, top)
        k = fitted.n_clusters
        point = fitted.summary.points[:1]
        is_shortlisted = top is not None or (fitted.model.is_sparse and MEMBERSHIPS not in outputs)
        n_columns = fitted.model.shortlisted(point, top or 1).memberships.shape[1] if is_shortlisted else k
        n_rows = tile_rows(point.shape[1], k if DISTANCES in outputs else n_columns)
        outputs = fill_in_shapes(outputs, k, top)
        return cls(fitted.preparation, fitted.model, fitted.outliers, fitted.n_summands, n_rows, top, outputs)

    def with_batch_levels(self, layout: Layout) -> Self:
        return replace(self, levels=layout.batches.levels if layout.batches else ())

    @property
    def row_bytes(self) -> int:
        return sum(np.dtype(output.dtype).itemsize * math.prod(output.shape) for output in self.outputs)

    def __call__(
        self, rows: UsableRows, before: Statistics | None = None
    ) -> tuple[dict[str, Array], Statistics]:
        """Label one block. Return its part of each output, with the skipped rows, and the statistics.

        `before` holds the statistics of any earlier blocks, and its arrays are added to in place.
        """
        n_skipped = 0 if rows.mask is None else len(rows.mask) - len(rows)
        out = {output.name: np.empty((len(rows), *output.shape), output.dtype) for output in self.outputs}
        statistics = before or self.make_empty_statistics()
        statistics = replace(statistics, skipped=statistics.skipped + n_skipped)
        for span, tile in rows.tiles(self.tile_rows):
            values = self._label_tile(tile, statistics, set(out))
            for name, array in out.items():
                array[span] = values[name]
        if self.watch:
            # A row of a dropped cluster is no sign of drift, so it gets no weight.
            watched = replace(rows, weights=rows.weights * (out[LABELS.name] >= 0))
            old = statistics.sample
            new = self.watch(watched, out.get(OUTLIER_SCORES.name))
            statistics = replace(statistics, sample=old.merge(new) if old and new else old or new)
        return {o.name: _fill_skipped_rows(out[o.name], rows.mask, o.fill) for o in self.outputs}, statistics

    def make_empty_statistics(self) -> Statistics:
        return add_batch_counts(Statistics.empty(self.model.n_clusters, self.n_summands, 0), len(self.levels))

    def complete_statistics(self, statistics: Statistics) -> Statistics:
        """Turn the sum of the blocks' statistics into those of the whole result."""
        if isinstance(statistics, BatchStatistics):
            return statistics.name_batches(self.levels)
        return statistics

    def _label_tile(self, tile: UsableRows, statistics: Statistics, wanted: set[str]) -> dict[str, Array]:
        """Label a tile. Rows of a dropped cluster are filled like skipped rows, and not counted."""
        answer = self._compute_answer(tile, wanted)
        dropped = find_dropped_rows(answer)
        if dropped is None:
            return self._count_and_collect(tile, answer, statistics, wanted)
        if dropped.all():
            return {o.name: np.full((len(tile), *o.shape), o.fill, o.dtype) for o in self.outputs}
        remaining = np.flatnonzero(~dropped)
        values = self._count_and_collect(tile[remaining], _take_rows(answer, remaining), statistics, wanted)
        return {o.name: _fill_skipped_rows(values[o.name], ~dropped, o.fill) for o in self.outputs}

    def _compute_answer(self, tile: UsableRows, wanted: set[str]) -> Answer:
        """Return the model's answer, with any outlier scores and embeddings among its outputs."""
        points = self.preparation.transform_rows(tile)
        if (self.top is not None or self.model.is_sparse) and DISTANCES.name not in wanted:
            answer = self.model.shortlisted(points, self.top or 1)
        else:
            answer = self.model.answer(points)
        if self.outliers and OUTLIER_SCORES.name in wanted:
            scores = self.outliers.scores(points, answer)
            answer = replace(answer, outputs=answer.outputs | {OUTLIER_SCORES.name: scores})
        if EMBEDDING.name in wanted and self.preparation.find_step(Embed):
            answer = replace(answer, outputs=answer.outputs | {EMBEDDING.name: tile.values})
        if LABELS.name in tile.given:
            answer = _apply_known_labels(answer, tile.given[LABELS.name])
        return answer

    def _count_and_collect(
        self, tile: UsableRows, answer: Answer, statistics: Statistics, wanted: set[str]
    ) -> dict[str, Array]:
        """Add the tile to the statistics in place, which also labels it, and return its outputs by name."""
        d2, u = answer.sq_distances, answer.memberships
        summands = self.preparation.summands(tile.values)
        labels = statistics.add(summands, tile.numbers, tile.weights, d2, u, self.model.m, answer.listed)
        if isinstance(statistics, BatchStatistics):
            np.add.at(statistics.batch_rows, (labels, tile.given[BATCH]), 1)
        values = {**answer.outputs, LABELS.name: labels, MEMBERSHIPS.name: u}
        if self.top is None and MEMBERSHIPS.name in wanted:
            values[MEMBERSHIPS.name] = answer.all_memberships(self.model.n_clusters)
        if DISTANCES.name in wanted:
            values[DISTANCES.name] = np.sqrt(d2)
        if LEAVES.name in wanted and (tree := self.model.tree):
            values[LEAVES.name] = tree.within(values[LEAVES.name], labels)
        if self.top:
            n_top = min(self.top, self.model.n_clusters)
            top_memberships, columns = find_largest(np.ascontiguousarray(u, np.float32), n_top)
            per_cluster = wanted & {output.name for output in self.model.outputs if output.per_cluster}
            values |= {name: np.take_along_axis(values[name], columns, axis=1) for name in per_cluster}
            if answer.listed is not None:
                columns = np.take_along_axis(answer.listed, columns, axis=1)
            values |= {MEMBERSHIPS.name: top_memberships, MEMBERSHIP_CLUSTERS.name: columns}
        return values


@dataclass(frozen=True)
class LabelOutcome:
    """The outcome of a label pass, or of a part of one."""

    statistics: Statistics
    labelled: int = 0  # the number of blocks that were labelled now
    reused: int = 0  # the number that an earlier attempt had finished
    kept: KeptPart | None = None


def run_label_pass(
    scan: Scan, labeller: Labeller, arrays: RowArrays | None, keeper: Keeper | None = None
) -> LabelOutcome:
    """Write each block that `arrays` does not yet hold intact, and keep the rows that `keeper` chooses."""
    marker_bytes = _measure_marker_bytes(labeller)
    rows_per_marker = _OUTPUT_BYTES_PER_MARKER_BYTE * marker_bytes // labeller.row_bytes
    shares_markers = marker_bytes > _MAX_UNSHARED_MARKER_BYTES and rows_per_marker > scan.blocks.rows
    if shares_markers:
        scan = scan.with_task_rows(rows_per_marker)
    return scan.run(_LabelPass(labeller, arrays, shares_markers, keeper, scan.checkpoints))


@dataclass(frozen=True, eq=False)
class _LabelPass(Pass[LabelOutcome, LabelOutcome]):
    phase = "labelling"
    resumable = False  # Each block's marker is its checkpoint, and each task saves the rows that it keeps.
    can_merge = True

    labeller: Labeller
    arrays: RowArrays | None
    # If the statistics would outweigh a block, only the last marker of a task holds any, for all its blocks.
    shares_markers: bool
    keeper: Keeper | None
    checkpoints: Checkpoints

    def start(self) -> LabelOutcome:
        kept = self.keeper.make_empty_part() if self.keeper else None
        return LabelOutcome(self.labeller.make_empty_statistics(), kept=kept)

    def map(self, block_range: BlockRange) -> LabelOutcome:
        indices = block_range.indices
        checkpoint_name = f"kept from {indices.start}"
        saved_rows = self.keeper and self.checkpoints.load(checkpoint_name)
        keeper = None if saved_rows else self.keeper
        groups = [indices] if self.shares_markers else [range(index, index + 1) for index in indices]
        total: list[LabelOutcome] = []  # empty at first, and then the sum of the groups so far
        for group in groups:
            # While rows are still to be kept, even finished blocks must be read again.
            reused = None if keeper else self._reuse_blocks(group)
            total = [self.merge([*total, reused or self._label_blocks(block_range, group, keeper)])]
        if keeper:
            self.checkpoints.save(checkpoint_name, total[0].kept)
        return replace(total[0], kept=saved_rows or total[0].kept)

    def combine(self, state: LabelOutcome, parts: list[LabelOutcome]) -> LabelOutcome:
        return self.merge([state, *parts])

    def merge(self, parts: list[LabelOutcome]) -> LabelOutcome:
        statistics = reduce(lambda total, part: total.merge(part), (part.statistics for part in parts))
        kept = [part.kept for part in parts if part.kept]
        return LabelOutcome(
            statistics,
            sum(part.labelled for part in parts),
            sum(part.reused for part in parts),
            self.keeper.merge(kept) if self.keeper and kept else None,
        )

    def tasks_per_wave(self, scan: Scan) -> int:
        part_bytes = _measure_marker_bytes(self.labeller)
        if self.labeller.watch:
            part_bytes += self.labeller.watch.part_bytes(scan)
        if self.keeper:
            part_bytes += (
                self.keeper.size * point_bytes(scan.source.layout) * scan.task_blocks // len(scan.blocks)
            )
        return 4 * scan.wave_tasks(4 * part_bytes)  # four times the usual tasks, within the same bytes

    def _reuse_blocks(self, group: range) -> LabelOutcome | None:
        """Return what an earlier attempt has left of these blocks, or None unless all of it is intact."""
        if self.arrays is None:
            return LabelOutcome(self.labeller.make_empty_statistics(), reused=len(group))
        if not all(self.arrays.read_verified_record(index) == group.stop for index in group[:-1]):
            return None
        statistics = self.arrays.read_verified_record(group[-1])
        if not isinstance(statistics, Statistics):
            return None
        has_lost_sample = self.labeller.watch and statistics.sample is None and statistics.weights.any()
        return None if has_lost_sample else LabelOutcome(statistics, reused=len(group))

    def _label_blocks(self, block_range: BlockRange, group: range, keeper: Keeper | None) -> LabelOutcome:
        """Label a group of blocks. Its last marker gets the statistics, and the others say where it ends."""
        statistics = None
        kept = keeper.make_empty_part() if keeper else None
        for index in group:
            rows = block_range.read(index)
            values, statistics = self.labeller(rows, statistics)
            if self.arrays:
                self.arrays.write(index, values, statistics if index == group[-1] else group.stop)
            if keeper and kept:
                usable = slice(None) if rows.mask is None else rows.mask
                labels = values[LABELS.name][usable]
                scores = values[OUTLIER_SCORES.name][usable]
                kept = keeper.merge([kept, keeper.take(rows, labels, scores)])
        assert statistics is not None
        return LabelOutcome(statistics, labelled=len(group), kept=kept)


def gather_statistics(scan: Scan, labeller: Labeller) -> Statistics:
    """Label the rows only to count them. Nothing is written."""
    return scan.run(_CountingPass(labeller))


@dataclass(frozen=True, eq=False)
class _CountingPass(Pass[Statistics, Statistics]):
    phase = "counting"
    resumable = False
    can_merge = True

    labeller: Labeller

    def start(self) -> Statistics:
        return self.labeller.make_empty_statistics()

    def map(self, block_range: BlockRange) -> Statistics:
        return self.merge([self.labeller(rows)[1] for _, rows in block_range])

    def combine(self, state: Statistics, parts: list[Statistics]) -> Statistics:
        return self.merge([state, *parts])

    def merge(self, parts: list[Statistics]) -> Statistics:
        return reduce(lambda total, part: total.merge(part), parts)

    def part_bytes(self, scan: Scan) -> int:
        watch = self.labeller.watch
        return _measure_marker_bytes(self.labeller) + (watch.part_bytes(scan) if watch else 0)


def are_blocks_intact(scan: Scan, arrays: RowArrays) -> bool:
    """Return whether every block matches its marker. Nothing is written, and the input is not read."""
    return not scan.run(_DamageCountPass(arrays))


@dataclass(frozen=True, eq=False)
class _DamageCountPass(SummingPass):
    phase = "verifying"
    resumable = False
    can_merge = False

    arrays: RowArrays

    def map(self, block_range: BlockRange) -> Array:
        return np.sum([not self.arrays.read_verified_record(index) for index in block_range.indices])


def remove_marker_samples(scan: Scan, arrays: RowArrays) -> None:
    """Take the rows that were sampled for drift out of the markers. A finished result does not read them."""
    scan.run(_SampleRemovalPass(arrays))


@dataclass(frozen=True, eq=False)
class _SampleRemovalPass(SummingPass):
    phase = "finishing"
    resumable = False

    arrays: RowArrays

    def map(self, block_range: BlockRange) -> Array:
        def remove_sample(record: object) -> object:
            return replace(record, sample=None) if isinstance(record, Statistics) else record

        for index in block_range.indices:
            self.arrays.change_record(index, remove_sample)
        return np.array(len(block_range.indices))


def list_outputs(fitted: Fitted, top: int | None) -> tuple[Output, ...]:
    """Return the arrays that a result of this model has."""
    _require_valid_names(fitted.model.outputs)
    outputs = [LABELS, MEMBERSHIPS]
    if top:
        outputs.append(MEMBERSHIP_CLUSTERS)
    outputs.extend(fitted.model.outputs)
    if fitted.outliers:
        outputs.append(OUTLIER_SCORES)
    if fitted.preparation.find_step(Embed):
        outputs.append(replace(EMBEDDING, shape=(fitted.n_features,)))
    return tuple(output for output in outputs if top != 0 or not output.per_cluster)


def fill_in_shapes(outputs: tuple[Output, ...], n_clusters: int, top: int | None) -> tuple[Output, ...]:
    n_columns = min(top or n_clusters, n_clusters)
    return tuple(replace(output, shape=(n_columns,)) if output.per_cluster else output for output in outputs)


def _require_valid_names(model_outputs: tuple[Output, ...]) -> None:
    taken = {*RESERVED_NAMES, *(output.name for output in _ENGINE_OUTPUTS)}
    for output in model_outputs:
        if output.name in taken or not output.name.isidentifier():
            raise InputError(
                f"A model's output cannot be named {output.name!r}. Use an identifier other than "
                f"{join_names(sorted(taken))}."
            )
        taken.add(output.name)


def _measure_marker_bytes(labeller: Labeller) -> int:
    statistics = labeller.make_empty_statistics()
    return statistics.feature_sums.nbytes + 2 * statistics.typical_keys.nbytes


def _take_rows(answer: Answer, rows: Array) -> Answer:
    d2, u = answer.sq_distances.take(rows, axis=0), answer.memberships.take(rows, axis=0)
    outputs = {name: array.take(rows, axis=0) for name, array in answer.outputs.items()}
    return Answer(d2, u, outputs, listed=None if answer.listed is None else answer.listed.take(rows, axis=0))


def _apply_known_labels(answer: Answer, known: Array) -> Answer:
    """Give a row wholly to its known cluster, if the model puts it in another. -1 means unknown."""
    rows = np.flatnonzero(known >= 0)
    columns = known[rows]
    listed = answer.listed
    if listed is not None:  # A class that a row does not list takes the last place in its list.
        is_known = listed[rows] == known[rows, None]
        columns = np.where(is_known.any(axis=1), is_known.argmax(axis=1), listed.shape[1] - 1)
        listed = listed.copy()
        listed[rows, columns] = known[rows]
    mismatched = answer.memberships[rows].astype(np.float32).argmax(axis=1) != columns
    if not mismatched.any():
        return answer
    u = answer.memberships.copy()
    u[rows[mismatched]] = crisp(columns[mismatched], u.shape[1])
    return replace(answer, memberships=u, listed=listed)


def _fill_skipped_rows(values: Array, mask: Array | None, fill: object) -> Array:
    """Return an array with `values` in the rows that `mask` flags, and `fill` in the others."""
    if mask is None:
        return values
    full = np.full((len(mask), *values.shape[1:]), fill, values.dtype)
    if values.size:  # View each row as one item, because NumPy is slow to assign to rows.
        row_type = np.dtype((np.void, values.nbytes // len(values)))
        full_rows = full.reshape(len(mask), -1).view(row_type)[:, 0]
        full_rows[mask] = np.ascontiguousarray(values).reshape(-1).view(row_type)
    return full
