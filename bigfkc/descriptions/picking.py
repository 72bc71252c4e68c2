"""The pass over a result's arrays that counts each cluster's rows, and picks its examples and its sample."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from bigfkc.descriptions.levels import Levels
from bigfkc.engine.reading import BlockRange, UsableRows
from bigfkc.engine.sampling import uniform_draws
from bigfkc.engine.scan import Pass, Scan
from bigfkc.metrics.statistics import HISTOGRAM_BINS
from bigfkc.model import Answer
from bigfkc.numerics.bottom_k import BottomK
from bigfkc.options import MAX_DENSE_CLUSTERS
from bigfkc.runtime.executor import check_stopped
from bigfkc.storage.blocks import Box
from bigfkc.storage.places.base import with_retries
from bigfkc.storage.results.reader import ResultReader
from bigfkc.storage.source import Source
from bigfkc.values import Array

EXAMPLE_KINDS = ("typical", "borderline", "outlying")
N_EXAMPLES = 5  # of each kind, in each cluster
PICK_BYTES = 20  # of one row in a `BottomK`
_MIN_CANDIDATES, _MAX_CANDIDATES = 10, 60  # for one cluster's typical rows
_CANDIDATES_PER_LEVEL = 6000
_OUTLIER_SCORE = 0.99
_TILE_VALUES = 2**19
_CERTAINTY_SCALE = 2**20  # Certainties are summed as integers, so that every grouping gives the same sum.
_DRAW_KEY = 1
_SAMPLE = (0, "sample")

_Purpose = tuple[int, str]  # a level, and a kind of example or "sample"; or `_SAMPLE`


@dataclass(frozen=True, eq=False)
class Picks:
    """The counts and the picked rows of some blocks. They merge in any grouping.

    The rows that are kept as "typical" are only candidates: a sample that is weighted by *firmness*, which is
    a row's certainty, lowered by its outlier score.
    """

    sizes: Array  # (n_finest,)
    kept: dict[_Purpose, BottomK] = field(default_factory=dict)
    # These two are by level, and are empty if no memberships are known.
    certainty_sums: dict[int, Array] = field(default_factory=dict)  # (n_clusters,)
    histograms: dict[int, Array] = field(default_factory=dict)  # of the rows' certainties

    def merge(self, others: list[Self]) -> Self:
        parts = [self, *others]
        sizes = np.sum([part.sizes for part in parts], axis=0)
        kept = {
            purpose: picked.merge(*(other.kept[purpose] for other in others if purpose in other.kept))
            for purpose, picked in self.kept.items()
        }
        counted = [part for part in parts if part.certainty_sums]
        levels = counted[0].certainty_sums if counted else ()
        sums = {level: np.sum([part.certainty_sums[level] for part in counted], axis=0) for level in levels}
        histograms = {level: np.sum([part.histograms[level] for part in counted], axis=0) for level in levels}
        return type(self)(sizes, kept, sums, histograms)

    @property
    def sample(self) -> BottomK:
        return self.kept[_SAMPLE]

    @property
    def example_rows(self) -> Array:
        rows = [picked.rows for (_, kind), picked in self.kept.items() if kind in EXAMPLE_KINDS]
        return np.unique(np.concatenate(rows))

    def get_candidates(self, level: int, cluster: int) -> tuple[Array, Array]:
        """Return the rows that typical ones are chosen from, and the firmness of each, from 0 to 1."""
        candidates = self.kept[level, "typical"]
        span = candidates.find_span(cluster)
        rows = candidates.rows[span]
        # A candidate's key is its exponential draw divided by its firmness.
        firmness = _to_exponential(uniform_draws(rows, _DRAW_KEY)) / candidates.keys[span]
        return rows, firmness.round(6)

    def average_certainty(self, level: int, cluster: int, size: int) -> float | None:
        if not self.certainty_sums or not size:
            return None
        return round(float(self.certainty_sums[level][cluster]) / _CERTAINTY_SCALE / size, 4)


@dataclass(frozen=True, eq=False)
class Picker(Pass[Picks, Picks]):
    """The pass that makes `Picks`. For each purpose and cluster, it keeps the rows with the lowest keys."""

    phase = "picking rows"
    resumable = False

    reader: ResultReader
    levels: Levels
    sample_per_cluster: int
    # This stands in for memberships or outlier scores that were not stored. It needs a scan of the input.
    evaluate: Callable[[UsableRows], Answer] | None = None
    own_quotas: dict[int, int] = field(default_factory=dict)  # of the levels that have samples of their own
    bounds: dict[_Purpose, Array] = field(default_factory=dict)  # No row with a higher key can be kept.

    @property
    def max_examples(self) -> int:
        return sum(level * self._choose_quota((level, kind)) for level, kind in self._example_purposes)

    @property
    def max_rows(self) -> int:
        n_own = sum(quota * self.levels.count_clusters(level) for level, quota in self.own_quotas.items())
        return self.sample_per_cluster * self.levels.n_finest + n_own + self.max_examples

    def start(self) -> Picks:
        purposes = [_SAMPLE, *((level, "sample") for level in self.own_quotas), *self._example_purposes]
        kept = {purpose: BottomK(self._make_quotas(purpose)) for purpose in purposes}
        return Picks(np.zeros(self.levels.n_finest, np.int64), kept)

    def for_workers(self, state: Picks) -> Self:
        return replace(self, bounds={purpose: picked.bounds for purpose, picked in state.kept.items()})

    def map(self, block_range: BlockRange) -> Picks:
        picks = self.start()
        bounds = self.bounds
        for index, source in zip(block_range.indices, block_range.sources, strict=True):
            check_stopped()
            picks = picks.merge([self._pick_from_block(block_range.blocks[index], source, bounds)])
            bounds = {purpose: np.minimum(bounds[purpose], picks.kept[purpose].bounds) for purpose in bounds}
        return picks

    def combine(self, state: Picks, parts: list[Picks]) -> Picks:
        return state.merge(parts)

    def part_bytes(self, scan: Scan) -> int:
        return PICK_BYTES * self.max_rows

    @property
    def _example_purposes(self) -> list[_Purpose]:
        return [(level, kind) for level in self.levels.tables for kind in EXAMPLE_KINDS]

    def _choose_quota(self, purpose: _Purpose) -> int:
        """Return how many rows each cluster keeps for this purpose."""
        level, kind = purpose
        n_sampled = self.own_quotas.get(level, self.sample_per_cluster)
        if kind == "typical":
            quota = min(_CANDIDATES_PER_LEVEL // self.levels.count_clusters(level), n_sampled)
            return int(np.clip(quota, _MIN_CANDIDATES, _MAX_CANDIDATES))
        return n_sampled if kind == "sample" else N_EXAMPLES

    def _make_quotas(self, purpose: _Purpose) -> Array:
        n_clusters = self.levels.n_finest if purpose == _SAMPLE else self.levels.count_clusters(purpose[0])
        return np.full(n_clusters, self._choose_quota(purpose))

    def _pick_from_block(self, box: Box, source: Source, bounds: dict[_Purpose, Array]) -> Picks:
        levels = self.levels
        finest = levels.find_finest(self.reader.read_array(levels.array_name, box))
        labelled = np.flatnonzero(finest >= 0)
        finest = finest[labelled]
        rows = box.row_numbers(self.reader.labels.shape)[labelled]
        draws = uniform_draws(rows, _DRAW_KEY)
        picks = Picks(np.bincount(finest, minlength=levels.n_finest))
        if not len(labelled):
            return picks

        def keep_lowest(purpose: _Purpose, labels: Array, keys: Array) -> None:
            may_stay = keys <= bounds[purpose][labels]
            quotas = self._make_quotas(purpose)
            picks.kept[purpose] = BottomK.from_rows(quotas, labels[may_stay], keys[may_stay], rows[may_stay])

        keep_lowest(_SAMPLE, finest, draws)
        certainties, remoteness = self._score_rows(box, labelled, finest, source)
        outlier_scores = np.zeros(1)
        if remoteness is not None and "outlier_scores" in self.reader.arrays:
            outlier_scores = remoteness
        # Ties are common, and are broken at random, since the file's first rows would not be a fair choice.
        jitter = 1e-12 * draws
        typical_keys = _to_exponential(draws) / (1 - 0.5 * outlier_scores**2)
        for level in levels.tables:
            labels = levels.find_parents(level)[finest]
            if level in self.own_quotas:
                keep_lowest((level, "sample"), labels, draws)
            if remoteness is not None:
                keep_lowest((level, "outlying"), labels, jitter - remoteness)
            certainty = certainties.get(level)
            if certainty is None:
                keep_lowest((level, "typical"), labels, typical_keys)
                continue
            keep_lowest((level, "typical"), labels, typical_keys / certainty.clip(1e-9))
            # An outlier is certain of no cluster either, but it lies on no border.
            keep_lowest((level, "borderline"), labels, certainty + jitter + (outlier_scores > _OUTLIER_SCORE))
            sums = np.bincount(labels, np.rint(_CERTAINTY_SCALE * certainty), levels.count_clusters(level))
            picks.certainty_sums[level] = sums.astype(np.int64)
            bins = np.minimum((certainty * HISTOGRAM_BINS).astype(np.int32), HISTOGRAM_BINS - 1)
            picks.histograms[level] = np.bincount(bins, minlength=HISTOGRAM_BINS)
        return picks

    def _score_rows(
        self, box: Box, labelled: Array, finest: Array, source: Source
    ) -> tuple[dict[int, Array], Array | None]:
        """Return the labelled rows' certainties by level and their remoteness, as far as either is known.

        Remoteness is the stored outlier score, or else the log of the squared distance to the row's cluster.
        """
        levels = self.levels
        selected = slice(None) if len(labelled) == box.size else labelled
        u, listed, outlier_scores = (
            self.reader.read_array(name, box)[selected] if name in self.reader.arrays else None
            for name in ("memberships", "membership_clusters", "outlier_scores")
        )
        if self.evaluate is None:
            if u is None:
                return {}, outlier_scores
            certainties = {
                level: levels.compute_certainties(level, finest, u, listed) for level in levels.tables
            }
            return certainties, outlier_scores

        block = with_retries(source.read)(box)
        rows = UsableRows.from_rows(block, source.layout, np.ones(box.size), np.arange(box.size))
        d2 = np.empty(len(labelled))
        certainties = {level: np.empty(len(labelled), np.float32) for level in levels.tables}
        n_memberships = levels.n_fitted if levels.n_fitted <= MAX_DENSE_CLUSTERS else 1
        values_per_row = max(min(source.layout.n_features, 2048), n_memberships)
        tile_rows = max(1, _TILE_VALUES // values_per_row)
        for start in range(0, len(labelled), tile_rows):
            check_stopped()
            tile = slice(start, start + tile_rows)
            answer = self.evaluate(rows[labelled[tile]])
            tile_u = get_listed_memberships(answer)
            d2[tile] = np.take_along_axis(answer.sq_distances, tile_u.argmax(axis=1)[:, None], axis=1)[:, 0]
            for level, certainty in certainties.items():
                certainty[tile] = levels.compute_certainties(level, finest[tile], tile_u, answer.listed)
        return certainties, np.log(d2 + 1e-300) if outlier_scores is None else outlier_scores


def get_listed_memberships(answer: Answer) -> Array:
    """Return an answer's memberships, without the last column if that stands for the unlisted clusters."""
    return answer.memberships if answer.listed is None else answer.memberships[:, :-1]


def _to_exponential(draws: Array) -> Array:
    """Turn uniform draws into exponential ones. The rows of lowest draw / weight are a weighted sample."""
    return 1e-300 - np.log(draws)
