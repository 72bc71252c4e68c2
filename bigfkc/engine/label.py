"""The label pass: a model applied to every row, block by block."""

import math
from dataclasses import dataclass, replace
from functools import reduce
from typing import Self

import numpy as np

from bigfkc.engine.batches import BatchStatistics
from bigfkc.engine.drift.reference import Watch
from bigfkc.engine.edited import dropped_in
from bigfkc.engine.fitted import Fitted
from bigfkc.engine.kept_rows import Keeper, Kept
from bigfkc.engine.outliers import OutlierScale
from bigfkc.engine.plan import point_bytes, tile_rows
from bigfkc.engine.preparation import Embed, Preparation
from bigfkc.engine.reading import BlockRange, Usable
from bigfkc.engine.scan import Pass, Scan, Summing
from bigfkc.errors import InputError, listing
from bigfkc.metrics.statistics import Statistics
from bigfkc.model import LEAVES, Answer, Model, Output
from bigfkc.numerics.memberships import largest
from bigfkc.numerics.seeding import crisp
from bigfkc.storage.results.checkpoints import Checkpoints
from bigfkc.storage.results.row_arrays import RESERVED_NAMES, RowArrays
from bigfkc.storage.source import BATCH
from bigfkc.values import Array

LABELS = Output("labels", "int32", fill=-1)
MEMBERSHIPS = Output("memberships", per_cluster=True)
MEMBERSHIP_CLUSTERS = Output("membership_clusters", "int32", fill=-1, per_cluster=True)
OUTLIER_SCORES = Output("outlier_scores")
DISTANCES = Output("distances", "float64", per_cluster=True)  # for the estimators; never stored
EMBEDDING = Output("embedding")  # of a text
_SMALL_MARKER, _MARKED = 2**16, 8  # bytes; a larger marker stands for outputs of so many times its size
_OURS = (LABELS, MEMBERSHIPS, MEMBERSHIP_CLUSTERS, OUTLIER_SCORES, DISTANCES)


def outputs_of(fitted: Fitted, top: int | None) -> tuple[Output, ...]:
    """The arrays that a result of this model has."""
    taken = {*RESERVED_NAMES, *(output.name for output in _OURS)}
    for output in fitted.model.outputs:
        if output.name in taken or not output.name.isidentifier():
            raise InputError(
                f"A model's output cannot be named {output.name!r}. Use an identifier other than "
                f"{listing(sorted(taken))}."
            )
        taken.add(output.name)
    ranks, scores = [MEMBERSHIP_CLUSTERS] * bool(top), [OUTLIER_SCORES] * bool(fitted.outliers)
    vectors = [replace(EMBEDDING, shape=(fitted.n_features,))] * bool(fitted.preparation.step(Embed))
    outputs = LABELS, MEMBERSHIPS, *ranks, *fitted.model.outputs, *scores, *vectors
    return tuple(output for output in outputs if top != 0 or not output.per_cluster)


def with_shapes(outputs: tuple[Output, ...], k: int, top: int | None) -> tuple[Output, ...]:
    return tuple(replace(o, shape=(min(top or k, k),)) if o.per_cluster else o for o in outputs)


@dataclass(frozen=True, eq=False)
class Labeller:
    """The part of a fitted model that the workers need, and the outputs that are asked of it."""

    preparation: Preparation
    model: Model
    outliers: OutlierScale | None
    n_summands: int
    tile_rows: int
    top: int | None
    outputs: tuple[Output, ...]  # each with its shape filled in
    watch: Watch | None = None  # for rows that are new to the model
    levels: tuple[str, ...] = ()  # of the rows' batches

    @classmethod
    def of(cls, fitted: Fitted, top: int | None, outputs: tuple[Output, ...] | None = None) -> Self:
        k, outputs = fitted.n_clusters, outputs_of(fitted, top) if outputs is None else outputs
        shaped = with_shapes(outputs, k, top)
        points = fitted.summary.points[:1]
        few = top is not None or (fitted.model.is_sparse and MEMBERSHIPS not in outputs)
        columns = fitted.model.shortlisted(points, top or 1).memberships.shape[1] if few else k
        rows = tile_rows(points.shape[1], k if DISTANCES in outputs else columns)
        return cls(fitted.preparation, fitted.model, fitted.outliers, fitted.n_summands, rows, top, shaped)

    @property
    def row_bytes(self) -> int:
        return sum(np.dtype(output.dtype).itemsize * math.prod(output.shape) for output in self.outputs)

    def no_statistics(self, skipped: int = 0) -> Statistics:
        plain = Statistics.empty(self.model.n_clusters, self.n_summands, skipped)
        return BatchStatistics.beside(plain, len(self.levels))

    def __call__(self, rows: Usable, before: Statistics | None = None) -> tuple[dict[str, Array], Statistics]:
        """The block's part of each output, skipped rows included, and its statistics.

        Those of any earlier blocks are added to in place.
        """
        n_rows = len(rows if rows.mask is None else rows.mask)
        out = {output.name: np.empty((len(rows), *output.shape), output.dtype) for output in self.outputs}
        statistics = before or self.no_statistics()
        statistics = replace(statistics, skipped=statistics.skipped + n_rows - len(rows))
        for span, tile in rows.tiles(self.tile_rows):
            values = self._tile(tile, statistics, set(out))
            for name, array in out.items():
                array[span] = values[name]
        if self.watch:
            kept = replace(rows, weights=rows.weights * (out[LABELS.name] >= 0))  # a dropped row is no drift
            old, new = statistics.sample, self.watch(kept, out.get(OUTLIER_SCORES.name))
            statistics = replace(statistics, sample=old.merge(new) if old and new else old or new)
        return {o.name: spread(out[o.name], rows.mask, o.fill) for o in self.outputs}, statistics

    def completed(self, statistics: Statistics) -> Statistics:
        """Those of the whole result, from the sum of the blocks'."""
        if isinstance(statistics, BatchStatistics):
            return replace(statistics, levels=self.levels)
        return statistics

    def _answer(self, tile: Usable, wanted: set[str]) -> Answer:
        """With the outlier scores among its outputs."""
        points = self.preparation.of(tile)
        few = (self.top is not None or self.model.is_sparse) and DISTANCES.name not in wanted
        answer = self.model.shortlisted(points, self.top or 1) if few else self.model.answer(points)
        if self.outliers and OUTLIER_SCORES.name in wanted:
            scores = self.outliers.scores(points, answer)
            answer = replace(answer, outputs=answer.outputs | {OUTLIER_SCORES.name: scores})
        if EMBEDDING.name in wanted and self.preparation.step(Embed):
            answer = replace(answer, outputs=answer.outputs | {EMBEDDING.name: tile.values})
        return _obeying(answer, tile.given[LABELS.name]) if LABELS.name in tile.given else answer

    def _tile(self, tile: Usable, statistics: Statistics, wanted: set[str]) -> dict[str, Array]:
        """The rows of a dropped cluster get what skipped rows get, and are not counted."""
        answer = self._answer(tile, wanted)
        if (dropped := dropped_in(answer)) is None:
            return self._counted(tile, answer, statistics, wanted)
        if dropped.all():
            return {o.name: np.full((len(tile), *o.shape), o.fill, o.dtype) for o in self.outputs}
        kept = np.flatnonzero(~dropped)
        outputs = {name: array.take(kept, axis=0) for name, array in answer.outputs.items()}
        listed = None if answer.listed is None else answer.listed.take(kept, axis=0)
        d2, u = answer.sq_distances.take(kept, axis=0), answer.memberships.take(kept, axis=0)
        values = self._counted(tile[kept], Answer(d2, u, outputs, listed=listed), statistics, wanted)
        return {o.name: spread(values[o.name], ~dropped, o.fill) for o in self.outputs}

    def _counted(
        self, tile: Usable, answer: Answer, statistics: Statistics, wanted: set[str]
    ) -> dict[str, Array]:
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
            count = min(self.top, self.model.n_clusters)
            kept, clusters = largest(np.ascontiguousarray(u, np.float32), count)
            own = wanted & {output.name for output in self.model.outputs if output.per_cluster}
            values |= {name: np.take_along_axis(values[name], clusters, axis=1) for name in own}
            if answer.listed is not None:
                clusters = np.take_along_axis(answer.listed, clusters, axis=1)
            values |= {MEMBERSHIPS.name: kept, MEMBERSHIP_CLUSTERS.name: clusters}
        return values


def _obeying(answer: Answer, known: Array) -> Answer:
    """A row that the model puts in another cluster than its known one belongs wholly to the known one."""
    rows, u, listed = np.flatnonzero(known >= 0), answer.memberships, answer.listed
    columns = known[rows]
    if listed is not None:  # a class that a row does not list takes the last place in its list
        listed, is_known = listed.copy(), listed[rows] == known[rows, None]
        columns = np.where(is_known.any(axis=1), is_known.argmax(axis=1), listed.shape[1] - 1)
        listed[rows, columns] = known[rows]
    if not (astray := u[rows].astype(np.float32).argmax(axis=1) != columns).any():
        return answer
    u = u.copy()
    u[rows[astray]] = crisp(columns[astray], u.shape[1])
    return replace(answer, memberships=u, listed=listed)


def spread(values: Array, mask: Array | None, fill: object) -> Array:
    """Per-row values of the usable rows, with `fill` in the places of the others."""
    if mask is None:
        return values
    full = np.full((len(mask), *values.shape[1:]), fill, values.dtype)
    if values.size:  # as one item for each row, since NumPy is slow to assign to rows
        item = np.dtype((np.void, values.nbytes // len(values)))
        full.reshape(len(mask), -1).view(item)[:, 0][mask] = (
            np.ascontiguousarray(values).reshape(-1).view(item)
        )
    return full


@dataclass(frozen=True)
class Labelled:
    statistics: Statistics
    labelled: int = 0  # blocks
    reused: int = 0
    kept: Kept | None = None


def label_into(
    scan: Scan, labeller: Labeller, arrays: RowArrays | None, keeper: Keeper | None = None
) -> Labelled:
    """Write every block that is not already there and whole, and keep the rows that the keeper asks for."""
    marker = _marker_bytes(labeller)
    shared_rows = _MARKED * marker // labeller.row_bytes
    shares_markers = marker > _SMALL_MARKER and shared_rows > scan.blocks.rows
    if shares_markers:
        scan = scan.with_tasks_of(shared_rows)
    return scan.run(_LabelPass(labeller, arrays, shares_markers, keeper, scan.checkpoints))


def _marker_bytes(labeller: Labeller) -> int:
    statistics = labeller.no_statistics()
    return statistics.feature_sums.nbytes + 2 * statistics.typical_keys.nbytes


@dataclass(frozen=True, eq=False)
class _LabelPass(Pass[Labelled, Labelled]):
    phase = "labelling"
    resumable = False  # each block's marker is its checkpoint, and each task saves the rows that it keeps
    can_merge = True

    labeller: Labeller
    arrays: RowArrays | None
    # Where statistics would outweigh a block, a task's blocks share those in its last marker.
    shares_markers: bool
    keeper: Keeper | None
    checkpoints: Checkpoints

    def start(self) -> Labelled:
        return Labelled(self.labeller.no_statistics(), kept=self.keeper.nothing() if self.keeper else None)

    def tasks_per_wave(self, scan: Scan) -> int:
        watch, part_bytes = self.labeller.watch, _marker_bytes(self.labeller)
        if watch:
            part_bytes += watch.part_bytes(scan)
        if self.keeper:
            part_bytes += self.keeper.size * point_bytes(scan.source.layout) * scan.span // len(scan.blocks)
        return 4 * scan.wave_tasks(4 * part_bytes)

    def combine(self, state: Labelled, parts: list[Labelled]) -> Labelled:
        return self.merge([state, *parts])

    def map(self, block_range: BlockRange) -> Labelled:
        indices, name = block_range.indices, f"kept from {block_range.indices.start}"
        kept = self.keeper and self.checkpoints.load(name)
        keeper = None if kept else self.keeper
        groups = [indices] if self.shares_markers else [range(index, index + 1) for index in indices]
        parts: list[Labelled] = []
        for group in groups:
            found = None if keeper else self._found(group)
            parts = [self.merge([*parts, found or self._labelled(block_range, group, keeper)])]
        if keeper:
            self.checkpoints.save(name, parts[0].kept)
        return replace(parts[0], kept=kept or parts[0].kept)

    def merge(self, parts: list[Labelled]) -> Labelled:
        statistics = reduce(lambda total, part: total.merge(part), (part.statistics for part in parts))
        kept = [part.kept for part in parts if part.kept]
        return Labelled(
            statistics,
            sum(part.labelled for part in parts),
            sum(part.reused for part in parts),
            self.keeper.merge(kept) if self.keeper and kept else None,
        )

    def _found(self, group: range) -> Labelled | None:
        """What an earlier attempt has left of these blocks, if that is whole."""
        if self.arrays is None:
            return Labelled(self.labeller.no_statistics(), reused=len(group))
        if not all(self.arrays.verified(index) == group.stop for index in group[:-1]):
            return None
        statistics = self.arrays.verified(group[-1])
        return Labelled(statistics, reused=len(group)) if isinstance(statistics, Statistics) else None

    def _labelled(self, block_range: BlockRange, group: range, keeper: Keeper | None) -> Labelled:
        statistics, kept = None, keeper.nothing() if keeper else None
        for index in group:
            rows = block_range.read(index)
            values, statistics = self.labeller(rows, statistics)
            if self.arrays:
                self.arrays.write(index, values, statistics if index == group[-1] else group.stop)
            if keeper and kept:
                usable = slice(None) if rows.mask is None else rows.mask
                labels, scores = values[LABELS.name][usable], values[OUTLIER_SCORES.name][usable]
                kept = keeper.merge([kept, keeper.take(rows, labels, scores)])
        assert statistics is not None
        return Labelled(statistics, labelled=len(group), kept=kept)


def all_intact(scan: Scan, arrays: RowArrays) -> bool:
    """Whether every block matches its marker. Nothing is written, and the input is not read."""
    return not scan.run(_CountingDamage(arrays))


@dataclass(frozen=True, eq=False)
class _CountingDamage(Summing):
    phase = "verifying"
    resumable = can_merge = False

    arrays: RowArrays

    def map(self, block_range: BlockRange) -> Array:
        return np.sum([not self.arrays.verified(index) for index in block_range.indices])
