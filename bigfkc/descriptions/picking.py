"""A pass over the result's own arrays that counts the clusters and picks their examples and their sample."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from bigfkc.descriptions.levels import Levels
from bigfkc.engine.reading import BlockRange, Usable
from bigfkc.engine.sampling import uniform_draws
from bigfkc.engine.scan import Pass, Scan
from bigfkc.metrics.statistics import HISTOGRAM_BINS
from bigfkc.model import Answer
from bigfkc.numerics.bottom_k import BottomK
from bigfkc.options import MOST_DENSE_CLUSTERS
from bigfkc.runtime.executor import check_stopped
from bigfkc.storage.blocks import Box
from bigfkc.storage.places.base import retried
from bigfkc.storage.results.reader import ResultReader
from bigfkc.storage.source import Source
from bigfkc.values import Array

KINDS = ("typical", "borderline", "outlying")
EXAMPLES = 5
ENTRY_BYTES = 20  # of a picked row in a `BottomK`
_CANDIDATES, _FEWEST_CANDIDATES, _LEVEL_CANDIDATES = 60, 10, 6000  # for typical rows: in a cluster; in all
_TILE_VALUES = 2**19
_STEPS = 2**20  # certainties are summed as whole numbers of these, so that no grouping rounds differently
_DRAW_KEY = 1
_SAMPLE = (0, "sample")

Purpose = tuple[int, str]  # a level and a kind of example
Evaluate = Callable[[Usable], Answer]


@dataclass(frozen=True, eq=False)
class Picks:
    """Merges in any grouping. The rows kept as "typical" are candidates, drawn by their firmness."""

    sizes: Array  # of the finest partition's clusters
    kept: dict[Purpose, BottomK] = field(default_factory=dict)
    # By level, where memberships are known: their sum in each cluster, and their histogram.
    sums: dict[int, Array] = field(default_factory=dict)
    histograms: dict[int, Array] = field(default_factory=dict)

    def merge(self, others: list[Self]) -> Self:
        parts = [self, *others]
        counted = [part for part in parts if part.sums]
        levels = counted[0].sums if counted else ()
        return type(self)(
            np.sum([part.sizes for part in parts], axis=0),
            {
                purpose: own.merge(*(other.kept[purpose] for other in others if purpose in other.kept))
                for purpose, own in self.kept.items()
            },
            {level: np.sum([part.sums[level] for part in counted], axis=0) for level in levels},
            {level: np.sum([part.histograms[level] for part in counted], axis=0) for level in levels},
        )

    @property
    def sample(self) -> BottomK:
        return self.kept[_SAMPLE]

    @property
    def example_rows(self) -> Array:
        return np.unique(
            np.concatenate([own.rows for purpose, own in self.kept.items() if purpose != _SAMPLE])
        )

    def candidates(self, level: int, cluster: int) -> tuple[Array, Array]:
        """The rows that typical ones are chosen from, and how firmly each belongs, from 0 to 1."""
        own = self.kept[level, "typical"]
        rows, keys = own.rows[span := own.span(cluster)], own.keys[span]
        return rows, (_waits(uniform_draws(rows, _DRAW_KEY)) / keys).round(6)

    def certainty(self, level: int, cluster: int, size: int) -> float | None:
        return round(float(self.sums[level][cluster]) / _STEPS / size, 4) if self.sums and size else None


@dataclass(frozen=True, eq=False)
class Picker(Pass[Picks, Picks]):
    """The pass. `evaluate` stands in for memberships or outlier scores that were not stored."""

    phase = "picking rows"
    resumable = False

    result: ResultReader
    levels: Levels
    sampled: int  # rows of each cluster
    evaluate: Evaluate | None = None  # if given, the scan is of the clustered rows
    bounds: dict[Purpose, Array] = field(default_factory=dict)  # no row with a higher key can be kept

    @property
    def most_examples(self) -> int:
        return sum(level * self._most((level, kind)) for level in self.levels.tables for kind in KINDS)

    @property
    def most_rows(self) -> int:
        return self.sampled * self.levels.finest + self.most_examples

    def start(self) -> Picks:
        purposes = [_SAMPLE, *((level, kind) for level in self.levels.tables for kind in KINDS)]
        kept = {purpose: BottomK(self._quotas(purpose)) for purpose in purposes}
        return Picks(np.zeros(self.levels.finest, np.int64), kept)

    def for_workers(self, state: Picks) -> Self:
        return replace(self, bounds={purpose: sample.bounds for purpose, sample in state.kept.items()})

    def map(self, block_range: BlockRange) -> Picks:
        picks, bounds = self.start(), self.bounds
        for index, source in zip(block_range.indices, block_range.sources, strict=True):
            check_stopped()
            picks = picks.merge([self._pick_from_block(block_range.blocks[index], source, bounds)])
            bounds = {purpose: np.minimum(bounds[purpose], picks.kept[purpose].bounds) for purpose in bounds}
        return picks

    def combine(self, state: Picks, parts: list[Picks]) -> Picks:
        return state.merge(parts)

    def part_bytes(self, scan: Scan) -> int:
        return ENTRY_BYTES * self.most_rows

    def _quotas(self, purpose: Purpose) -> Array:
        n_clusters = self.levels.finest if purpose == _SAMPLE else self.levels.width(purpose[0])
        return np.full(n_clusters, self._most(purpose))

    def _pick_from_block(self, box: Box, source: Source, bounds: dict[Purpose, Array]) -> Picks:
        levels = self.levels
        clusters = levels.clusters(self.result.read_array(levels.array, box))
        usable = np.flatnonzero(clusters >= 0)
        clusters, rows = clusters[usable], box.row_numbers(self.result.labels.shape)[usable]
        found, draws = Picks(np.bincount(clusters, minlength=levels.finest)), uniform_draws(rows, _DRAW_KEY)
        if not len(usable):
            return found

        def keep(purpose: Purpose, labels: Array, keys: Array) -> None:
            may = keys <= bounds[purpose][labels]
            found.kept[purpose] = BottomK.from_rows(self._quotas(purpose), labels[may], keys[may], rows[may])

        keep(_SAMPLE, clusters, draws)
        certainties, remoteness = self._outputs(box, usable, clusters, source)
        scores = (
            remoteness if remoteness is not None and "outlier_scores" in self.result.arrays else np.zeros(1)
        )
        ties = 1e-12 * draws  # many rows may be equally sure, and the first of a file are not a fair choice
        waits = _waits(draws) / (1 - 0.5 * scores**2)
        for level in levels.tables:
            labels, certainty = levels.parents(level)[clusters], certainties.get(level)
            keep((level, "typical"), labels, waits if certainty is None else waits / certainty.clip(1e-9))
            if remoteness is not None:
                keep((level, "outlying"), labels, ties - remoteness)
            if certainty is not None:
                # A row far from all the data is sure of no cluster either, but it lies on no border.
                keep((level, "borderline"), labels, certainty + ties + (scores > 0.99))
                sums = np.bincount(labels, np.rint(_STEPS * certainty), levels.width(level))
                found.sums[level] = sums.astype(np.int64)
                bins = np.minimum((certainty * HISTOGRAM_BINS).astype(np.int32), HISTOGRAM_BINS - 1)
                found.histograms[level] = np.bincount(bins, minlength=HISTOGRAM_BINS)
        return found

    def _most(self, purpose: Purpose) -> int:
        level, kind = purpose
        if kind == "typical":
            return int(
                np.clip(min(_LEVEL_CANDIDATES // level, self.sampled), _FEWEST_CANDIDATES, _CANDIDATES)
            )
        return self.sampled if purpose == _SAMPLE else EXAMPLES

    def _outputs(
        self, box: Box, usable: Array, clusters: Array, source: Source
    ) -> tuple[dict[int, Array], Array | None]:
        """The usable rows' certainties by level, and how far out they lie, as far as either is known."""
        levels, whole = self.levels, slice(None) if len(usable) == box.size else usable
        u, owners, scores = (
            self.result.read_array(name, box)[whole] if name in self.result.arrays else None
            for name in ("memberships", "membership_clusters", "outlier_scores")
        )
        if self.evaluate is None:
            if u is None:
                return {}, scores
            return {level: levels.certainties(level, clusters, u, owners) for level in levels.tables}, scores
        read, distances = retried(source.read)(box), np.empty(len(usable))
        rows = Usable.of(read, source.layout, np.ones(box.size), np.arange(box.size))
        certainties = {level: np.empty(len(usable), np.float32) for level in levels.tables}
        columns = levels.n_own if levels.n_own <= MOST_DENSE_CLUSTERS else 1
        step = max(1, _TILE_VALUES // max(min(source.layout.n_features, 2048), columns))
        for span in (slice(first, first + step) for first in range(0, len(usable), step)):
            check_stopped()
            said = self.evaluate(rows[usable[span]])
            d2, shares = said.sq_distances, said.memberships[:, : None if said.listed is None else -1]
            distances[span] = np.take_along_axis(d2, shares.argmax(axis=1)[:, None], axis=1)[:, 0]
            for level, own in certainties.items():
                own[span] = levels.certainties(level, clusters[span], shares, said.listed)
        return certainties, np.log(distances + 1e-300) if scores is None else scores


def _waits(draws: Array) -> Array:
    """Exponential draws. The rows whose waits over their weights are least are a weighted sample."""
    return 1e-300 - np.log(draws)
