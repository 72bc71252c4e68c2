"""Drawing rows: priority samples, which take a pass, and runs of consecutive rows, which do not.

In priority sampling each row gets the priority importance / draw, with the draw uniform on (0, 1], and the
highest are kept. If τ is the highest priority left out, weighting a kept row by max(1, τ / importance) makes
every sum unbiased. A row's draw depends only on the seed and its number, and never on the chunking.

Runs make the first sample of a shuffled file, and the *pilot*: a few rows from all over the file, which are
read before the first pass to fit what that pass depends on.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from bigfkc.engine.plan import pilot_rows, point_bytes
from bigfkc.engine.preparation import Preparation
from bigfkc.engine.reading import BlockRange, UsableRows, make_no_rows_error
from bigfkc.engine.scan import WAVE_BYTES, Pass, Scan, State, make_keyed_rng
from bigfkc.neighbours.exact import Neighbours
from bigfkc.neighbours.k_means import build_coreset
from bigfkc.numerics.centring import Centring
from bigfkc.numerics.coreset import Coreset
from bigfkc.numerics.groups import group_means, renumber_groups
from bigfkc.numerics.lanes import in_place
from bigfkc.storage.row_codes import iter_slabs
from bigfkc.storage.source import Source
from bigfkc.values import Array, Value

_MAX_ROUGH_CENTRES = 32
_PILOT_RUN_ROWS = 64  # Each run costs at most a chunk or two of reading.
_INPUT_ROWS_PER_FIRST_RUN = 1_000_000
_MIN_FIRST_RUNS = 16
_MAX_FIRST_RUNS = 256
_MAX_VARIANCE_RATIO = 2.5  # of the variance between the runs of a shuffled file to what chance gives


@dataclass(frozen=True, eq=False)
class Candidates(Value, name="candidates"):
    """The rows of highest priority so far."""

    values: Array
    weights: Array
    importance: Array
    priority: Array
    numbers: Array
    seen_rows: int  # the number of rows that they were chosen from
    seen_weight: float

    def take_sample(self, size: int) -> tuple[Coreset, Array]:
        """Return the sample of this size, in row order, and its rows' numbers. It holds any smaller one."""
        kept, threshold = self._select_rows(size)
        if threshold and (self.importance == 1).all():  # The total is known, and need not be estimated.
            weights = self.weights[kept] * (self.seen_weight / size)
        else:
            weights = self.weights[kept] * np.maximum(1, threshold / self.importance[kept])
        return Coreset.from_rows(self.values[kept], weights), self.numbers[kept]

    def _select_rows(self, size: int) -> tuple[Array, float]:
        """Return the positions of the highest priorities, in row order, and the highest that is left out."""
        if len(self.numbers) <= size:
            return np.argsort(self.numbers), 0.0
        ranked = np.argpartition(-self.priority, size)
        kept = ranked[:size]
        return kept[np.argsort(self.numbers[kept])], float(self.priority[ranked[size]])


@dataclass(frozen=True, eq=False)
class Draw:
    """The rule that finds the candidates for a sample of `size`. It keeps one more, whose priority is τ."""

    size: int
    key: int
    preparation: Preparation | None  # None keeps only the rows' numbers.
    favour: Callable[[UsableRows], Array] | None = None  # a factor on each row's importance; 0 leaves it out
    threshold: float = 0.0  # A row of lower priority can no longer enter the sample.

    @staticmethod
    def make_key(seed: int, purpose: str) -> int:
        return int(make_keyed_rng(seed, purpose).integers(2**63))

    def raise_threshold(self, kept: Candidates | None) -> Self:
        """Return a draw that skips the rows that could not displace any of these candidates."""
        if kept is None or len(kept.numbers) <= self.size:
            return self
        return replace(self, threshold=float(kept.priority.min()))

    def compute_priorities(self, rows: UsableRows) -> Array:
        """Return the rows' priorities by weight alone, without `favour`."""
        return _compute_priorities(rows.numbers, rows.weights, self.key)

    def add_block(self, kept: Candidates | None, block: UsableRows) -> Candidates | None:
        """Return the best candidates among `kept` and the block's rows."""
        rows = block.drop_zero_weights()
        if not len(rows):
            return kept
        importance = rows.weights * self.favour(rows) if self.favour else rows.weights
        eligible = np.flatnonzero(importance > 0) if self.favour else slice(None)
        priority = _compute_priorities(rows.numbers[eligible], importance[eligible], self.key)
        best = np.flatnonzero(priority > self.threshold)
        best = best[_find_highest(priority[best], self.size + 1)]
        positions = best if isinstance(eligible, slice) else eligible[best]
        chosen = rows[positions]
        values = self.preparation.transform_rows(chosen) if self.preparation else np.empty((len(chosen), 0))
        seen = len(rows), float(rows.weights.sum())
        new = Candidates(values, chosen.weights, importance[positions], priority[best], chosen.numbers, *seen)
        return _merge_candidates([kept, new], self.size + 1)


@dataclass(frozen=True, eq=False)
class Remoteness(Value, name="remoteness"):
    """A factor on importance: 1 + d² / mean(d²), where d is the distance from the pilot's centres."""

    preparation: Preparation
    frame: Centring
    centres: Array
    mean_d2: float

    @classmethod
    def from_pilot(cls, pilot: Coreset, preparation: Preparation, seed: int) -> Self:
        frame = Centring.fit(pilot.points)
        n_cells = max(1, min(_MAX_ROUGH_CENTRES, len(pilot) // 64))
        cells = build_coreset(pilot, n_cells, make_keyed_rng(seed, "importance"), rounds=3)
        # Drop cells of a few outliers, because a rare group must stay remote even if the pilot met it.
        common = cells[cells.weights >= cells.weights.mean() / 4]
        centres = frame(common.points)
        d2 = Neighbours(centres)(frame(pilot.points), 1)[1][:, 0]
        return cls(preparation, frame, centres, float(np.average(d2, weights=pilot.weights)) or 1e-6)

    def __call__(self, rows: UsableRows) -> Array:
        search = Neighbours(self.centres)
        d2 = np.empty(len(rows))
        for span, tile in rows.tiles(8192):
            d2[span] = search(self.frame(self.preparation.transform_rows(tile)), 1)[1][:, 0]
        return 1 + d2 / self.mean_d2


def draw_candidates(scan: Scan, draw: Draw, phase: str = "sampling") -> Candidates:
    """Run a sampling pass, and refuse an input that has no usable row."""
    candidates = scan.run(SamplingPass(draw, phase))
    if candidates is None:
        raise make_no_rows_error(scan.source)
    return candidates


@dataclass(frozen=True, eq=False)
class SamplingPass(Pass[Candidates | None, Candidates | None]):
    """Find the candidates of a draw. There are none if no row is usable."""

    can_merge = True

    draw: Draw
    phase: str = "sampling"

    def start(self) -> None:
        return None

    def for_workers(self, state: Candidates | None) -> Self:
        return replace(self, draw=self.draw.raise_threshold(state))

    def map(self, block_range: BlockRange) -> Candidates | None:
        kept = None
        for _, block in block_range:
            kept = self.draw.add_block(kept, block)
        return kept

    def merge(self, parts: list[Candidates | None]) -> Candidates | None:
        return _merge_candidates(parts, self.draw.size + 1)

    def combine(self, state: Candidates | None, parts: list[Candidates | None]) -> Candidates | None:
        return _merge_in_place(state, parts, self.draw.size + 1)

    def blocks_per_wave(self, scan: Scan, state: Candidates | None) -> int:
        """Return as many blocks as fill a wave. Of n more rows, about size · n / seen_rows are kept."""
        size = self.draw.size + 1
        n_seen = state.seen_rows if state else 0
        kept_per_block = scan.blocks.rows * size / max(n_seen, size, scan.blocks.rows)
        return max(2, int(WAVE_BYTES / (kept_per_block * point_bytes(scan.source.layout))))


def run_and_sample(scan: Scan, main: Pass[State, Any], draw: Draw) -> tuple[State, Coreset | None]:
    """Run a pass, and return its last state with the sample that `draw` took on the way."""
    last = scan.run(PassWithSampling(main, draw))
    return last.state, last.kept.take_sample(draw.size)[0] if last.kept else None


@dataclass(frozen=True, eq=False)
class WithCandidates(Value, name="drawing"):
    """The state or a part of some pass, and the candidates that were found on the way."""

    state: Any
    kept: Candidates | None = None


class PassWithSampling(Pass[WithCandidates, WithCandidates]):
    """A wrapper of any pass, which also draws a sample from the rows that it reads."""

    def __init__(self, main: Pass[Any, Any], draw: Draw) -> None:
        self.main = main
        self.sampling = SamplingPass(draw)
        self.phase = main.phase
        self.can_merge = main.can_merge

    def start(self) -> WithCandidates:
        return WithCandidates(self.main.start())

    def for_workers(self, state: WithCandidates) -> "PassWithSampling":
        return PassWithSampling(
            self.main.for_workers(state.state), self.sampling.draw.raise_threshold(state.kept)
        )

    def map(self, block_range: BlockRange) -> WithCandidates:
        kept = None

        def sample_block(block: UsableRows) -> None:
            nonlocal kept
            kept = self.sampling.draw.add_block(kept, block)

        part = self.main.map(_WatchedBlocks(**vars(block_range), on_block=sample_block))
        return WithCandidates(part, kept)

    def merge(self, parts: list[WithCandidates]) -> WithCandidates:
        part = self.main.merge([part.state for part in parts])
        return WithCandidates(part, self.sampling.merge([part.kept for part in parts]))

    def combine(self, state: WithCandidates, parts: list[WithCandidates]) -> WithCandidates:
        main = self.main.combine(state.state, [part.state for part in parts])
        return WithCandidates(main, self.sampling.combine(state.kept, [part.kept for part in parts]))

    def tasks_per_wave(self, scan: Scan) -> int:
        sample_bytes = self.sampling.draw.size * point_bytes(scan.source.layout)
        n_tasks = scan.wave_tasks(self.main.part_bytes(scan) + sample_bytes)
        return min(n_tasks, self.main.tasks_per_wave(scan))

    def blocks_per_wave(self, scan: Scan, state: WithCandidates) -> int | None:
        return self.main.blocks_per_wave(scan, state.state)


@dataclass(frozen=True)
class _WatchedBlocks(BlockRange):
    on_block: Callable[[UsableRows], None]

    def __iter__(self) -> Iterator[tuple[int, UsableRows]]:
        for index, block in super().__iter__():
            self.on_block(block)
            yield index, block


def _merge_candidates(parts: list[Candidates | None], count: int) -> Candidates | None:
    """Return the `count` candidates of highest priority among the parts."""
    present = [part for part in parts if part is not None]
    if len(present) < 2:
        return present[0] if present else None
    columns = zip(*((p.weights, p.importance, p.priority, p.numbers) for p in present), strict=True)
    weights, importance, priority, numbers = map(np.concatenate, columns)
    kept = np.sort(_find_highest(priority, count))
    # The values are the bulk, so those that stay are copied just once. The mode "clip" needs no buffer.
    values = np.empty((len(kept), present[0].values.shape[1]), present[0].values.dtype)
    first = 0
    for part in present:
        start, stop = np.searchsorted(kept, [first, first + len(part.numbers)])
        part.values.take(kept[start:stop] - first, axis=0, out=values[start:stop], mode="clip")
        first += len(part.numbers)
    seen = sum(part.seen_rows for part in present), sum(part.seen_weight for part in present)
    return Candidates(values, weights[kept], importance[kept], priority[kept], numbers[kept], *seen)


def _merge_in_place(kept: Candidates | None, parts: list[Candidates | None], count: int) -> Candidates | None:
    """Merge the parts into `kept`. Once that is full, new rows overwrite the values that they displace."""
    if kept is None or len(kept.numbers) < count or not kept.values.flags.writeable:
        return _merge_candidates([kept, *parts], count)
    new = _merge_candidates(parts, count)
    if new is None:
        return kept
    stays = np.zeros(count + len(new.numbers), bool)
    stays[_find_highest(np.r_[kept.priority, new.priority], count)] = True
    leaving, entering = np.flatnonzero(~stays[:count]), np.flatnonzero(stays[count:])
    kept.values[leaving] = new.values[entering]
    columns = {name: getattr(kept, name).copy() for name in ("weights", "importance", "priority", "numbers")}
    for name, column in columns.items():
        column[leaving] = getattr(new, name)[entering]
    seen_rows = kept.seen_rows + new.seen_rows
    seen_weight = sum((part.seen_weight for part in parts if part), kept.seen_weight)  # in file order
    return Candidates(kept.values, **columns, seen_rows=seen_rows, seen_weight=seen_weight)


def _find_highest(priority: Array, count: int) -> Array:
    return np.argpartition(-priority, count)[:count] if len(priority) > count else np.arange(len(priority))


def uniform_draws(numbers: Array, key: int) -> Array:
    """Return a draw on (0, 1] for each row, which depends on nothing but its number and the key."""
    return 1 / _compute_priorities(numbers, np.ones(len(numbers)), key)


def _compute_priorities(numbers: Array, importance: Array, key: int) -> Array:
    priority = np.empty(len(numbers))
    _fill_priorities(numbers, importance, np.uint64(key), priority)
    return priority


@in_place
def _fill_priorities(numbers: Array, importance: Array, key: np.uint64, priority: Array) -> None:
    for i in range(len(numbers)):
        z = key + np.uint64(numbers[i]) * np.uint64(0x9E3779B97F4A7C15)  # the SplitMix64 generator
        z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
        z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
        uniform = (np.int64((z ^ (z >> np.uint64(31))) >> np.uint64(11)) + 1) * 2.0**-53
        priority[i] = importance[i] / uniform


def read_pilot(scan: Scan, seed: int) -> UsableRows:
    """Return the pilot. If most rows of its runs have a missing value, a pass draws it instead."""
    size = pilot_rows(scan.source.layout)
    numbers = _choose_runs(
        scan.source, size // _PILOT_RUN_ROWS, _PILOT_RUN_ROWS, make_keyed_rng(seed, "pilot")
    )
    pilot = scan.gather("pilot", numbers).drop_zero_weights()
    if len(pilot) >= max(1, len(numbers) // 8):
        return pilot
    phase = "searching for usable rows"
    candidates = draw_candidates(scan, Draw(size, Draw.make_key(seed, phase), None), phase)
    rows = scan.gather("pilot", np.sort(candidates.numbers))
    return replace(rows, weights=np.ones(len(rows)))  # The draw has already applied the weights.


def read_first_runs(
    scan: Scan, size: int, preparation: Preparation, seed: int
) -> tuple[UsableRows, Array] | None:
    """Return a sample that costs no pass and the run of each of its rows, or None if most are unusable."""
    n_rows = scan.source.layout.n_inside
    n_runs = int(np.clip(n_rows // _INPUT_ROWS_PER_FIRST_RUN, _MIN_FIRST_RUNS, _MAX_FIRST_RUNS))
    run_rows = size // n_runs
    numbers = _choose_runs(scan.source, n_runs, run_rows, make_keyed_rng(seed, "first runs"))
    rows = scan.gather("sampling", numbers, preparation)
    if len(rows) <= len(numbers) // 2:
        return None
    runs = np.searchsorted(numbers, rows.numbers) // run_rows
    return replace(rows, weights=np.full(len(rows), n_rows / len(numbers))), runs


def are_runs_alike(points: Array, runs: Array) -> bool:
    """Return whether the runs' means differ no more than they would in a shuffled file."""
    runs = renumber_groups(runs)
    points = Centring.fit(points)(points)
    sizes = np.bincount(runs)
    means = group_means(points, np.ones(len(points)), runs)
    between = sizes @ (means - np.average(means, axis=0, weights=sizes)) ** 2 / max(len(sizes) - 1, 1)
    return bool(np.mean(between / (points.var(axis=0) + 1e-30)) < _MAX_VARIANCE_RATIO)


def _choose_runs(source: Source, n_runs: int, run_rows: int, rng: np.random.Generator) -> Array:
    """Return the row numbers of runs that are spread over the file. The chunking has no effect on them."""
    n_rows = source.layout.n_inside
    numbers = np.arange(min(n_rows, n_runs * run_rows))
    if n_rows > len(numbers):
        edges = np.arange(n_runs + 1) * n_rows // n_runs
        starts = rng.integers(edges[:-1], edges[1:] - run_rows, endpoint=True)
        numbers = (starts[:, None] + np.arange(run_rows)).ravel()
    return _find_row_numbers(source, numbers) if source.layout.rows_masked else numbers


def _find_row_numbers(source: Source, positions: Array) -> Array:
    """Turn ascending positions among the rows inside the mask into row numbers."""
    numbers = []
    n_before = 0
    for first, box in iter_slabs(source.layout.grid):
        inside = np.flatnonzero(source.read_mask(box))
        in_slab = (positions >= n_before) & (positions < n_before + len(inside))
        numbers.append(first + inside[positions[in_slab] - n_before])
        n_before += len(inside)
    return np.concatenate(numbers)
