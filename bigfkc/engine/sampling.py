"""One-pass priority sampling. A row's draw depends only on the seed and its number, never on the chunking.

Each row gets the priority importance / draw, with the draw uniform on (0, 1], and the highest are kept. If τ
is the highest priority left out, weighting a kept row by max(1, τ / importance) makes every sum unbiased.

MERGED engine.pilot: A few rows from all over the file, read before the first pass to settle what it depends on.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from bigfkc.engine.plan import pilot_rows, point_bytes
from bigfkc.engine.preparation import Preparation
from bigfkc.engine.reading import BlockRange, Usable, no_usable_rows
from bigfkc.engine.scan import WAVE_BYTES, Pass, Scan, State, keyed_rng
from bigfkc.neighbours.exact import Neighbours
from bigfkc.neighbours.k_means import coreset_of
from bigfkc.numerics.centring import Centring
from bigfkc.numerics.coreset import Coreset
from bigfkc.numerics.groups import group_means, without_gaps
from bigfkc.numerics.lanes import in_place
from bigfkc.storage.row_codes import slabs
from bigfkc.storage.source import Source
from bigfkc.values import Array, Value

_ROUGH_CENTRES = 32


@dataclass(frozen=True, eq=False)
class Remoteness(Value, name="remoteness"):
    """Importance for a row of weight 1: one plus its squared distance from a pilot, over the pilot's mean."""

    preparation: Preparation
    frame: Centring
    centres: Array
    mean_d2: float

    @classmethod
    def from_pilot(cls, pilot: Coreset, preparation: Preparation, seed: int) -> Self:
        frame, size = Centring.of(pilot.points), max(1, min(_ROUGH_CENTRES, len(pilot) // 64))
        # Cells of a few outliers are left out: a rare group must stay remote even if the pilot met it.
        cells = coreset_of(pilot, size, keyed_rng(seed, "importance"), rounds=3)
        common = cells[cells.weights >= cells.weights.mean() / 4]
        centres = frame(common.points)
        d2 = Neighbours(centres)(frame(pilot.points), 1)[1][:, 0]
        return cls(preparation, frame, centres, float(np.average(d2, weights=pilot.weights)) or 1e-6)

    def __call__(self, rows: Usable) -> Array:
        search, importance = Neighbours(self.centres), np.empty(len(rows))
        for span, tile in rows.tiles(8192):
            importance[span] = search(self.frame(self.preparation.of(tile)), 1)[1][:, 0]
        return 1 + importance / self.mean_d2


@dataclass(frozen=True, eq=False)
class Candidates(Value, name="candidates"):
    """The rows of highest priority so far."""

    values: Array
    weights: Array
    importance: Array
    priority: Array
    numbers: Array
    seen_rows: int  # that they were chosen from
    seen_weight: float

    def best(self, size: int) -> tuple[Array, float]:
        """Where the highest priorities are, in row order, and the highest that is left out."""
        if len(self.numbers) <= size:
            return np.argsort(self.numbers), 0.0
        ranked = np.argpartition(-self.priority, size)
        return ranked[:size][np.argsort(self.numbers[ranked[:size]])], float(self.priority[ranked[size]])

    def sample(self, size: int) -> tuple[Coreset, Array]:
        """The nested sample of this size, in row order, and its rows' numbers."""
        kept, threshold = self.best(size)
        weights = self.weights[kept] * np.maximum(1, threshold / self.importance[kept])
        if threshold and (self.importance == 1).all():  # the count is known, and need not be estimated
            weights = self.weights[kept] * (self.seen_weight / size)
        return Coreset.of_rows(self.values[kept], weights), self.numbers[kept]


@dataclass(frozen=True, eq=False)
class Draw:
    """How to find the candidates for a sample of `size`. Without a preparation, only numbers are kept."""

    size: int
    key: int
    preparation: Preparation | None
    favour: Callable[[Usable], Array] | None = None  # a factor on each row's importance; 0 leaves it out
    threshold: float = 0.0  # a lower priority can no longer make it

    @staticmethod
    def key_for(seed: int, purpose: str) -> int:
        return int(keyed_rng(seed, purpose).integers(2**63))

    def after(self, kept: Candidates | None) -> Self:
        full = kept is not None and len(kept.numbers) > self.size
        return replace(self, threshold=float(kept.priority.min())) if kept and full else self

    def priorities(self, rows: Usable) -> Array:
        """Those of a draw by weight alone."""
        return _priorities(rows.numbers, rows.weights, np.uint64(self.key))

    def added(self, kept: Candidates | None, block: Usable) -> Candidates | None:
        if not len(rows := block.weighty()):
            return kept
        importance = rows.weights * self.favour(rows) if self.favour else rows.weights
        chosen = np.flatnonzero(importance > 0) if self.favour else slice(None)
        priority = _priorities(rows.numbers[chosen], importance[chosen], np.uint64(self.key))
        best = np.flatnonzero(priority > self.threshold)
        best = best[_highest(priority[best], self.size + 1)]
        chosen = best if isinstance(chosen, slice) else chosen[best]
        few = rows[chosen]
        values = self.preparation.of(few) if self.preparation else np.empty((len(few), 0))
        found = values, few.weights, importance[chosen], priority[best], few.numbers
        return _merged([kept, Candidates(*found, len(rows), float(rows.weights.sum()))], self.size + 1)


@dataclass(frozen=True, eq=False)
class SamplingPass(Pass[Candidates | None, Candidates | None]):
    """Find the candidates of a draw. There are none if no row is usable."""

    can_merge = True

    draw: Draw
    phase: str = "sampling"

    def start(self) -> None:
        return None

    def for_workers(self, state: Candidates | None) -> Self:
        return replace(self, draw=self.draw.after(state))

    def map(self, block_range: BlockRange) -> Candidates | None:
        kept = None
        for _, block in block_range:
            kept = self.draw.added(kept, block)
        return kept

    def merge(self, parts: list[Candidates | None]) -> Candidates | None:
        return _merged(parts, self.draw.size + 1)

    def combine(self, state: Candidates | None, parts: list[Candidates | None]) -> Candidates | None:
        return _absorbed(state, parts, self.draw.size + 1)

    def blocks_per_wave(self, scan: Scan, state: Candidates | None) -> int:
        """As many blocks as yield a wave's bytes. Of n more rows, about size · n / seen_rows are kept."""
        size, block_rows = self.draw.size + 1, scan.blocks.rows
        rows_entering = block_rows * size / max(state.seen_rows if state else 0, size, block_rows)
        return max(2, int(WAVE_BYTES / (rows_entering * point_bytes(scan.source.layout))))


def draw_candidates(scan: Scan, draw: Draw, phase: str = "sampling") -> Candidates:
    candidates = scan.run(SamplingPass(draw, phase))
    if candidates is None:
        raise no_usable_rows(scan.source)
    return candidates


@dataclass(frozen=True, eq=False)
class WithCandidates(Value, name="drawing"):
    """The state or a part of some pass, and the candidates that were found on the way."""

    state: Any
    kept: Candidates | None = None


@dataclass(frozen=True)
class _WatchedBlocks(BlockRange):
    watch: Callable[[Usable], None]

    def __iter__(self) -> Iterator[tuple[int, Usable]]:
        for index, block in super().__iter__():
            self.watch(block)
            yield index, block


class AlsoSampling(Pass[WithCandidates, WithCandidates]):
    """Any pass, which also draws a sample from the rows that it reads."""

    def __init__(self, main: Pass[Any, Any], draw: Draw) -> None:
        self.main, self.sampling = main, SamplingPass(draw)
        self.phase, self.can_merge = main.phase, main.can_merge

    def start(self) -> WithCandidates:
        return WithCandidates(self.main.start())

    def for_workers(self, state: WithCandidates) -> "AlsoSampling":
        return AlsoSampling(self.main.for_workers(state.state), self.sampling.draw.after(state.kept))

    def map(self, block_range: BlockRange) -> WithCandidates:
        kept = None

        def sample_from(block: Usable) -> None:
            nonlocal kept
            kept = self.sampling.draw.added(kept, block)

        part = self.main.map(_WatchedBlocks(**vars(block_range), watch=sample_from))
        return WithCandidates(part, kept)

    def merge(self, parts: list[WithCandidates]) -> WithCandidates:
        part = self.main.merge([part.state for part in parts])
        return WithCandidates(part, self.sampling.merge([part.kept for part in parts]))

    def combine(self, state: WithCandidates, parts: list[WithCandidates]) -> WithCandidates:
        main = self.main.combine(state.state, [part.state for part in parts])
        return WithCandidates(main, self.sampling.combine(state.kept, [part.kept for part in parts]))

    def tasks_per_wave(self, scan: Scan) -> int:
        sample_bytes = self.sampling.draw.size * point_bytes(scan.source.layout)
        fitting = scan.wave_tasks(self.main.part_bytes(scan) + sample_bytes)
        return min(fitting, self.main.tasks_per_wave(scan))

    def blocks_per_wave(self, scan: Scan, state: WithCandidates) -> int | None:
        return self.main.blocks_per_wave(scan, state.state)


def run_and_sample(scan: Scan, main: Pass[State, Any], draw: Draw) -> tuple[State, Coreset | None]:
    """Run a pass, and return its last state with the sample that `draw` took on the way."""
    last = scan.run(AlsoSampling(main, draw))
    return last.state, last.kept.sample(draw.size)[0] if last.kept else None


def _merged(parts: list[Candidates | None], count: int) -> Candidates | None:
    found = [part for part in parts if part is not None]
    if len(found) < 2:
        return found[0] if found else None
    columns = zip(*((p.weights, p.importance, p.priority, p.numbers) for p in found), strict=True)
    weights, importance, priority, numbers = map(np.concatenate, columns)
    kept = np.sort(_highest(priority, count))
    # The values are the bulk, so those that stay are copied just once: `clip` needs no buffer.
    values = np.empty((len(kept), found[0].values.shape[1]), found[0].values.dtype)
    first = 0
    for part in found:
        start, stop = np.searchsorted(kept, [first, first + len(part.numbers)])
        part.values.take(kept[start:stop] - first, axis=0, out=values[start:stop], mode="clip")
        first += len(part.numbers)
    seen = sum(part.seen_rows for part in found), sum(part.seen_weight for part in found)
    return Candidates(values, weights[kept], importance[kept], priority[kept], numbers[kept], *seen)


def _absorbed(kept: Candidates | None, parts: list[Candidates | None], count: int) -> Candidates | None:
    """As `_merged`, but once `kept` is full the newcomers overwrite the rows that they displace."""
    if kept is None or len(kept.numbers) < count or not kept.values.flags.writeable:
        return _merged([kept, *parts], count)
    if (new := _merged(parts, count)) is None:
        return kept
    stays = np.zeros(count + len(new.numbers), bool)
    stays[_highest(np.r_[kept.priority, new.priority], count)] = True
    places, entering = np.flatnonzero(~stays[:count]), np.flatnonzero(stays[count:])
    kept.values[places] = new.values[entering]
    columns = {name: getattr(kept, name).copy() for name in ("weights", "importance", "priority", "numbers")}
    for name, column in columns.items():
        column[places] = getattr(new, name)[entering]
    seen_rows = kept.seen_rows + new.seen_rows
    seen_weight = sum((part.seen_weight for part in parts if part), kept.seen_weight)  # in file order
    return Candidates(kept.values, **columns, seen_rows=seen_rows, seen_weight=seen_weight)


def _highest(priority: Array, count: int) -> Array:
    return np.argpartition(-priority, count)[:count] if len(priority) > count else np.arange(len(priority))


def uniform_draws(numbers: Array, key: int) -> Array:
    """One on (0, 1] for each row, which depends on nothing but its number and the key."""
    return 1 / _priorities(numbers, np.ones(len(numbers)), np.uint64(key))


def _priorities(numbers: Array, importance: Array, key: np.uint64) -> Array:
    priority = np.empty(len(numbers))
    _prioritise(numbers, importance, key, priority)
    return priority


@in_place
def _prioritise(numbers: Array, importance: Array, key: np.uint64, priority: Array) -> None:
    for i in range(len(numbers)):
        z = key + np.uint64(numbers[i]) * np.uint64(0x9E3779B97F4A7C15)  # the SplitMix64 generator
        z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
        z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
        uniform = (np.int64((z ^ (z >> np.uint64(31))) >> np.uint64(11)) + 1) * 2.0**-53
        priority[i] = importance[i] / uniform


RUN_ROWS = 64  # consecutive; each run costs at most a chunk or two of reading
_ROWS_PER_FIRST_RUN, _FEWEST_FIRST_RUNS, _MOST_FIRST_RUNS = 1_000_000, 16, 256
_UNLIKE = 2.5  # the variance between runs, over what chance gives


def read_pilot(scan: Scan, seed: int) -> Usable:
    size = pilot_rows(scan.source.layout)
    numbers = _runs(scan.source, size // RUN_ROWS, RUN_ROWS, keyed_rng(seed, "pilot"))
    pilot = scan.gather("pilot", numbers).weighty()
    if len(pilot) < len(numbers) // 8 or not len(pilot):  # most rows have a missing value
        phase = "searching for usable rows"
        found = draw_candidates(scan, Draw(size, Draw.key_for(seed, phase), None), phase)
        rows = scan.gather("pilot", np.sort(found.numbers))
        return replace(rows, weights=np.ones(len(rows)))  # the draw has applied the weights
    return pilot


def read_first_runs(
    scan: Scan, size: int, preparation: Preparation, seed: int
) -> tuple[Usable, Array] | None:
    """A sample that costs no pass, and the run that each of its rows is from. None if most are unusable."""
    n_rows = scan.source.layout.n_inside
    n_runs = int(np.clip(n_rows // _ROWS_PER_FIRST_RUN, _FEWEST_FIRST_RUNS, _MOST_FIRST_RUNS))
    numbers = _runs(scan.source, n_runs, size // n_runs, keyed_rng(seed, "first runs"))
    rows = scan.gather("sampling", numbers, preparation)
    if len(rows) <= len(numbers) // 2:
        return None
    run_of = np.searchsorted(numbers, rows.numbers) // (size // n_runs)
    return replace(rows, weights=np.full(len(rows), n_rows / len(numbers))), run_of


def are_alike(points: Array, run_of: Array) -> bool:
    """Whether the runs' means differ no more than they would in a shuffled file."""
    run_of, points = without_gaps(run_of), Centring.of(points)(points)
    sizes, means = np.bincount(run_of), group_means(points, np.ones(len(points)), run_of)
    between = sizes @ (means - np.average(means, axis=0, weights=sizes)) ** 2 / max(len(sizes) - 1, 1)
    return bool(np.mean(between / (points.var(axis=0) + 1e-30)) < _UNLIKE)


def _runs(source: Source, n_runs: int, run_rows: int, rng: np.random.Generator) -> Array:
    """The numbers of so many runs of rows. The chunking has no effect on them."""
    n_rows = source.layout.n_inside
    numbers = np.arange(min(n_rows, n_runs * run_rows))
    if n_rows > len(numbers):
        edges = np.arange(n_runs + 1) * n_rows // n_runs
        starts = rng.integers(edges[:-1], edges[1:] - run_rows, endpoint=True)
        numbers = (starts[:, None] + np.arange(run_rows)).ravel()
    return _among_those_inside(source, numbers) if source.layout.rows_masked else numbers


def _among_those_inside(source: Source, places: Array) -> Array:
    """The numbers of the rows that come at these ascending places when those outside a mask are left out."""
    found, before = [], 0
    for first, box in slabs(source.layout.grid):
        inside = np.flatnonzero(source.inside(box))
        found.append(first + inside[places[(places >= before) & (places < before + len(inside))] - before])
        before += len(inside)
    return np.concatenate(found)
