"""`lloyd`: seed the centres on a sample, then move them to the means of all the rows, a pass at a time.

MERGED engine.strategies.assignment: A pass that gives every row to its cheapest centre, and sums what the centres need to improve.

MERGED engine.strategies.framed_rows: Rows as a codebook sees them: chosen ones, and a sample of distinct ones.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from bigfkc.engine.fitted import Fitted
from bigfkc.engine.learner import OnDriver
from bigfkc.engine.plan import Plan, calibration_rows, point_width
from bigfkc.engine.preparation import Preparation
from bigfkc.engine.reading import BlockRange, Usable, no_usable_rows
from bigfkc.engine.sampling import Draw, SamplingPass, draw_candidates, run_and_sample, uniform_draws
from bigfkc.engine.scan import WAVE_BYTES, Pass, Scan, keyed_rng
from bigfkc.engine.strategies.base import Fitting, Load, Sizes, Strategy
from bigfkc.errors import TooFewRowsError
from bigfkc.neighbours.codebook import CANDIDATES, NO_DISTANCE, TABLE_COPIES, Choices, Codebook, rebalanced
from bigfkc.neighbours.k_means import nearest_of
from bigfkc.notes import Choice, Notes
from bigfkc.numerics.centring import Centring, narrowest
from bigfkc.numerics.coreset import Coreset
from bigfkc.numerics.distances import sq_norms
from bigfkc.numerics.lanes import compiled, in_place
from bigfkc.options import Options
from bigfkc.protocol import Quantising
from bigfkc.runtime.memory import MemoryEstimate
from bigfkc.storage.blocks import Box
from bigfkc.storage.source import Source
from bigfkc.values import Array, Value

TILE_ROWS = 4096


@dataclass(frozen=True, eq=False)
class Framing:
    preparation: Preparation
    frame: Centring

    def __call__(self, rows: Usable) -> Array:
        return self.frame(self.preparation.of(rows))


def points_at(scan: Scan, phase: str, framing: Framing, numbers: Array) -> Array:
    """The points of these usable rows, in this order. Only the chunks that hold them are read."""
    holders = scan.blocks.holding(numbers)
    order = np.lexsort((numbers, holders))
    return scan.run(_Gathering(phase, framing, numbers[order], holders[order], order))


_Found = list[tuple[Array, Array]]  # places in the result, and the points that go there


@dataclass(frozen=True, eq=False)
class _Gathering(Pass[Array, _Found]):
    resumable = False

    phase: str
    framing: Framing
    numbers: Array  # of the wanted rows, sorted by their blocks
    holders: Array  # each one's block
    places: Array  # each one's place in the result

    def start(self) -> Array:
        return np.empty((len(self.numbers), len(self.framing.frame.origin)), np.float32)

    def map(self, block_range: BlockRange) -> _Found:
        found = []
        for index in block_range.indices:
            span = slice(*np.searchsorted(self.holders, [index, index + 1]))
            if len(wanted := self.numbers[span]):
                rows = block_range.read(index, Box.around(wanted, block_range.blocks.grid))
                positions = np.searchsorted(rows.numbers, wanted).clip(max=len(rows) - 1)
                found.append((self.places[span], self.framing(rows[positions])))
        return found

    def combine(self, state: Array, parts: list[_Found]) -> Array:
        for part in parts:
            for places, points in part:
                state[places] = points
        return state

    def part_bytes(self, scan: Scan) -> int:
        return 1 + 4 * point_width(scan.source.layout) * len(self.numbers) * scan.span // len(scan.blocks)


def distinct_sample(
    scan: Scan, framing: Framing, size: int, fewest: int, seed: int
) -> tuple[Coreset, Array, Coreset]:
    """At least `fewest` distinct points, the number of a row of each, and a few prepared rows as they are.

    While copies leave it short, the sample is extended by another draw, among the rows that it lacks.
    """
    parts: list[tuple[Coreset, Array]] = []
    known, drawn = np.empty(0, np.uint64), None
    beside = Draw(
        calibration_rows(len(framing.frame.origin)), Draw.key_for(seed, "rows"), framing.preparation
    )
    while len(known) < fewest:
        phase = f"sampling again ({len(parts)})" if parts else "sampling"
        draw = Draw(size, Draw.key_for(seed, phase), None, _Unknown(framing, known) if parts else None)
        if parts:
            candidates = draw_candidates(scan, draw, phase)
        else:
            found, drawn = run_and_sample(scan, SamplingPass(draw, phase), beside)
            if found is None:
                raise no_usable_rows(scan.source)
            candidates = found
        rows, numbers = candidates.sample(size)
        points = points_at(scan, "reading the sample", framing, numbers)
        new, first, same = np.unique(hashes(points), return_index=True, return_inverse=True)
        known, weights, kept = np.r_[known, new], np.bincount(same, rows.weights), np.sort(first)
        sample = Coreset.of_rows(points if len(kept) == len(points) else points[kept], weights[same[kept]])
        parts.append((sample, numbers[kept]))
        if len(known) < fewest and len(candidates.numbers) <= size:
            raise TooFewRowsError(
                f"{scan.source.layout.name} has only {len(known):,} distinct usable rows, too few for "
                f"{fewest:,} clusters. Lower -k."
            )
    assert drawn is not None
    samples, all_numbers = zip(*parts, strict=True)
    return samples[0] if len(parts) == 1 else Coreset.joined(samples), np.concatenate(all_numbers), drawn


@dataclass(frozen=True, eq=False)
class _Unknown:
    framing: Framing
    known: Array  # hashes

    def __call__(self, rows: Usable) -> Array:
        found = np.concatenate([hashes(self.framing(tile)) for _, tile in rows.tiles(TILE_ROWS)])
        return ~np.isin(found, self.known)


def hashes(points: Array) -> Array:
    """One uint64 for each float32 point, which equal points share."""
    return _hashes(points.view(np.uint32))


@compiled
def _hashes(bits: Array) -> Array:
    found = np.empty(len(bits), np.uint64)
    for i in range(len(bits)):
        z = np.uint64(0)
        for j in range(bits.shape[1]):
            value = np.uint64(0 if bits[i, j] == 0x80000000 else bits[i, j])  # -0.0 equals 0.0
            z = (z + value + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
            z ^= z >> np.uint64(32)
        found[i] = z
    return found


LISTING_BYTES = 8 * CANDIDATES + 8  # of one row


@dataclass(frozen=True, eq=False)
class Assigning:
    """What a pass is asked for. Weights are in units of a typical row's, so that float32 holds the sums."""

    framing: Framing
    codebook: Codebook
    unit_weight: float
    moving: bool = True  # whether to sum the rows themselves
    listed_share: float = 0.0  # of the rows, whose cheapest centres are kept for balancing
    key: int = 0  # of the draw of those rows


@dataclass(frozen=True, eq=False)
class Assignment(Value, name="assignment"):
    """Each cluster's sums, and its witness: the row that lies nearest to its centre."""

    weights: Array
    errors: Array  # Σ w |x - c|²
    pulls: Array  # Σ p, where p is w for a step to the mean, and w / |x - c| for one towards the median
    shifts: Array  # (n_clusters, n_features or 0) float32: Σ p (x - c)
    witnesses: Array  # row numbers; -1 for a cluster without rows
    witness_d2: Array
    witness_hashes: Array
    listings: tuple[tuple[Array, Array, Array], ...] = ()  # some rows' centres, distances and weights

    @classmethod
    def empty(cls, how: Assigning) -> Self:
        k, width = how.codebook.centres.shape
        witnesses = np.full(k, -1), np.full(k, np.inf, np.float32), np.zeros(k, np.uint64)
        return cls(
            np.zeros(k), np.zeros(k), np.zeros(k), np.zeros((k, width * how.moving), np.float32), *witnesses
        )

    def absorbing(self, parts: list[Self]) -> Self:
        """In place, since the sums are as large as the model."""
        for part in parts:
            for name in ("weights", "errors", "pulls", "shifts"):
                getattr(self, name)[:] += getattr(part, name)
            nearer = part.witness_d2 < self.witness_d2
            for name in ("witnesses", "witness_d2", "witness_hashes"):
                getattr(self, name)[nearer] = getattr(part, name)[nearer]
        return replace(self, listings=self.listings + tuple(own for part in parts for own in part.listings))


def assigned(scan: Scan, phase: str, how: Assigning) -> Assignment:
    if scan.executor.in_one_process:  # or each thread might make the search's tables at once
        how.codebook.nearest(how.codebook.centres[:1])
    return scan.with_tasks_of(4 * len(how.codebook)).run(_AssignmentPass(phase, how))


@dataclass(frozen=True, eq=False)
class _AssignmentPass(Pass[Assignment, Assignment]):
    phase: str
    how: Assigning

    def start(self) -> Assignment:
        return Assignment.empty(self.how)

    def map(self, block_range: BlockRange) -> Assignment:
        return _assign(self.how, block_range)

    def combine(self, state: Assignment, parts: list[Assignment]) -> Assignment:
        return state.absorbing(parts)

    def tasks_per_wave(self, scan: Scan) -> int:
        n_clusters = len(self.how.codebook)
        shifts_bytes = 4 * self.how.codebook.centres.size if self.how.moving else 0
        affordable = max(scan.threads, scan.spare_bytes // (3 * shifts_bytes + 64 * n_clusters))
        return min(scan.wave_tasks(shifts_bytes + 36 * n_clusters), affordable)


def _assign(how: Assigning, block_range: BlockRange) -> Assignment:
    found, listings, centres = Assignment.empty(how), [], how.codebook.centres
    sums = found.weights, found.errors, found.pulls, found.shifts
    witnesses = found.witnesses, found.witness_d2, found.witness_hashes
    for _, block in block_range:
        for _, tile in block.weighty().tiles(TILE_ROWS):
            points, weights = how.framing(tile), tile.weights / how.unit_weight
            listed, d2 = how.codebook.nearest(points, CANDIDATES if how.listed_share else 1)
            pulls = weights / np.sqrt(d2[:, 0] + NO_DISTANCE) if how.listed_share else weights
            _add(points, weights, pulls, tile.numbers, hashes(points), listed, d2, centres, *sums, *witnesses)
            if how.listed_share:
                kept = uniform_draws(tile.numbers, how.key) <= how.listed_share
                listings.append((listed[kept], d2[kept], weights[kept]))
    if not listings:
        return found
    listed, d2, weights = map(np.concatenate, zip(*listings, strict=True))
    return replace(found, listings=((listed, d2, weights),))


@in_place
def _add(
    points: Array,
    weights: Array,
    own_pulls: Array,
    numbers: Array,
    own_hashes: Array,
    listed: Array,
    d2: Array,
    centres: Array,
    totals: Array,
    errors: Array,
    pulls: Array,
    shifts: Array,
    witnesses: Array,
    witness_d2: Array,
    witness_hashes: Array,
) -> None:
    for i in range(len(points)):
        c, pull = np.uintp(listed[i, 0]), np.float32(own_pulls[i])
        pulls[c] += pull
        totals[c] += weights[i]
        errors[c] += weights[i] * d2[i, 0]
        for j in range(shifts.shape[1]):
            shifts[c, j] += pull * (points[i, j] - centres[c, j])
        if d2[i, 0] < witness_d2[c]:
            witnesses[c], witness_d2[c], witness_hashes[c] = numbers[i], d2[i, 0], own_hashes[i]


_MOST_PASSES, _LEAST_GAIN, _PROBES = 8, 0.02, 4
_MOST_BALANCING_PASSES, _PATIENCE, _BETTER = 24, 4, 0.95
_BALANCED, _NEARLY_BALANCED = 0.05, 0.1  # of the mean weight
_LISTED_ROWS, _LISTED_FOR_EACH = (2**18, 2**20), (64, 256)  # the least, and the most
_MOST_REPAIRS, _GENTLE_REPAIRS = 64, 3


@dataclass(frozen=True, eq=False)
class _Start(Value, name="lloyd-start"):
    rows: Coreset  # a few prepared ones, which stand for the data
    spares: Array  # the numbers of as many distinct rows as there are clusters
    spare_hashes: Array


class Lloyd(Strategy):
    name = "lloyd"
    options = ("sample_size",)
    iterates = True

    def sizes(self, options: Options, defaults: Sizes) -> tuple[int, int, int]:
        return options.sample_size or defaults.sample, defaults.coreset, defaults.coreset

    def passes(self, plan: Plan) -> int:
        """Two for the sample, one iteration, the witnesses and the labels."""
        return 5 + plan.batches

    def needs_pilot(self, plan: Plan) -> bool:
        return True

    def memory(self, plan: Plan, load: Load) -> MemoryEstimate:
        """The seeds, the centres, their table and their sums are held, and each task has sums too."""
        core, k, width = load.learner.core, load.learner.n_clusters[0], point_width(load.layout)
        assert isinstance(core, Quantising)
        centres, listings = k * (4 * width + 64), LISTING_BYTES * _listed_rows(k, load.layout.n_rows)
        held = 4 * centres + 7 * listings * core.balanced + WAVE_BYTES
        tables = (TABLE_COPIES + 2 * core.balanced) * centres
        seeding = (sample := 4 * width * plan.sample_size) + max(load.fit, sample)
        return MemoryEstimate(
            libraries=0,
            held=held,
            fit=max(seeding + WAVE_BYTES - held, tables - 2 * centres),
            task=load.task + centres,
            remedy="lower -k",
            copied=2 * centres + tables,
        )

    def fit(self, fitting: Fitting) -> tuple[Fitted, Source | None]:
        scan, core = fitting.scan, fitting.learner.core
        assert isinstance(core, Quantising)
        preparation, pilot = fitting.pilot()
        framing = Framing(preparation, frame := Centring.of(pilot.points))
        start, codebook = scan.once("seeds", lambda: _seeded(fitting, core, framing))
        key = int(keyed_rng(fitting.plan.seed, "listed rows").integers(2**63))
        how = Assigning(framing, codebook, float(pilot.weights.mean()), key=key)
        codebook, last, notes = (_balanced if core.balanced else _converged)(fitting, how)
        del how  # with the seeds
        if not (core.balanced and last.weights.all()):
            witnesses = points_at(scan, "checking the clusters", framing, _witnesses(last, start))
            codebook = _with_none_empty(scan, codebook, witnesses)
            del witnesses
        rows = replace(start.rows, points=narrowest(start.rows.points))
        model = core.model(frame, codebook, last.weights, frame(rows.points)).noting(notes)
        return fitting.fitted(preparation, fitting.learner, model, rows, rows), None


def _seeded(fitting: Fitting, core: Quantising, framing: Framing) -> tuple[_Start, Codebook]:
    scan, plan, k = fitting.scan, fitting.plan, fitting.learner.n_clusters[0]
    sample, numbers, drawn = distinct_sample(scan, framing, plan.sample_size, k, plan.seed)
    start = _Start(drawn, numbers[:k], hashes(sample.points[:k]))
    scan.progress.begin("seeding", 1)
    codebook = core.seeded(sample, k, keyed_rng(plan.seed, "seeds"), OnDriver(scan))
    scan.progress.advance(1)
    return start, codebook


def _converged(fitting: Fitting, how: Assigning) -> tuple[Codebook, Assignment, Notes]:
    codebook, errors = how.codebook, list[float]()
    while True:
        phase = f"iteration {len(errors) + 1}"
        last = assigned(fitting.scan, phase, replace(how, codebook=codebook.probing(_PROBES)))
        codebook, gain = _moved(fitting.scan, codebook, last)
        last = replace(last, shifts=last.shifts[:, :0].copy())
        errors.append(float(last.errors.sum()) * how.unit_weight * how.framing.frame.unit**2)
        if gain < _LEAST_GAIN or len(errors) == _MOST_PASSES:
            choice = Choice("passes", len(errors), f"the last lowered the squared error by {gain:.1%}")
            return codebook, last, Notes((choice,), history=tuple(errors))


def _moved(scan: Scan, codebook: Codebook, sums: Assignment) -> tuple[Codebook, float]:
    """With each centre at its rows' mean, and the share of the error saved. It overwrites the sums."""
    centres = sums.shifts
    centres /= np.maximum(sums.pulls, 1e-30).astype(np.float32)[:, None]
    gain = float(sums.weights @ sq_norms(centres) / (sums.errors.sum() or 1))
    centres += codebook.centres
    return codebook.moved(centres, OnDriver(scan)), gain


def _listed_rows(n_clusters: int, n_rows: int) -> int:
    """How many rows the offsets are fitted to. Fewer for each cluster would leave its size to chance."""
    fewest, wanted = (count * n_clusters for count in _LISTED_FOR_EACH)
    return min(n_rows, max(fewest, int(np.clip(wanted, *_LISTED_ROWS))))


def _balanced(fitting: Fitting, how: Assigning) -> tuple[Codebook, Assignment, Notes]:
    """Passes adjust the offsets until the sizes are even. The centres move once, when they nearly are."""
    scan, codebook, k = fitting.scan, how.codebook, len(how.codebook)
    n_rows, best, choices, began = scan.source.layout.n_inside, None, None, 0
    how = replace(how, listed_share=_listed_rows(k, n_rows) / n_rows)
    for turn in range(_MOST_BALANCING_PASSES):
        last = assigned(scan, f"iteration {turn + 1}", replace(how, codebook=replace(codebook)))
        listed, d2, weights = map(np.concatenate, zip(*last.listings, strict=True))
        last, mean, one_row = replace(last, listings=()), last.weights.mean(), float(np.median(weights))
        excess = np.maximum(np.abs(last.weights - mean) - one_row, 0) / mean
        if how.moving and (excess.mean() < _BALANCED or turn == _PATIENCE):
            codebook, how = _moved(scan, codebook, last)[0], replace(how, moving=False)
            choices, began = None, turn + 1
            continue
        if not how.moving:
            fault = float(excess @ excess)
            if not best or fault < _BETTER * best[0]:
                best = fault, turn, codebook, last, excess.max()
            if best[-1] <= _BALANCED or turn - best[1] >= _PATIENCE:
                break
        # The listed rows must move as the true sizes demand, whatever share of a cluster they happen to be.
        targets = np.bincount(listed[:, 0], weights, k) + (mean - last.weights) * weights.sum() / (k * mean)
        codebook, choices = rebalanced(codebook, Choices(listed, d2), choices, weights, targets, turn - began)
    assert best is not None
    _, _, codebook, last, worst = best
    spread = f"none differs from the mean by more than {np.abs(last.weights / mean - 1).max():.0%}"
    doubt = (
        f"The clusters could not be balanced: one is off by {worst:.0%} of the mean. Equal rows share a "
        "cluster, so look for copies and heavy weights. Otherwise lower -k, or try --scale auto."
    )
    doubts = (doubt,) * bool(worst > _NEARLY_BALANCED)
    return codebook, last, Notes((Choice("passes", turn + 1, f"to balance the clusters; {spread}"),), doubts)


def _witnesses(last: Assignment, start: _Start) -> Array:
    """The number of a row for each cluster. No two of them are equal rows."""
    numbers, empty = last.witnesses.copy(), last.witnesses < 0
    numbers[empty] = start.spares[~np.isin(start.spare_hashes, last.witness_hashes[~empty])][: empty.sum()]
    return numbers


def _with_none_empty(scan: Scan, codebook: Codebook, witnesses: Array) -> Codebook:
    """A cluster that holds its witness is not empty. A centre that does not is put on it."""
    for turn in range(_MOST_REPAIRS):
        holders = nearest_of(lambda rows, _, own=codebook: own.nearest(rows), witnesses, OnDriver(scan))  # type: ignore[misc]
        if not len(astray := np.flatnonzero(holders != np.arange(len(holders)))):
            break
        offsets, codebook = codebook.offsets.copy(), replace(codebook)  # which frees its table
        if turn < _GENTLE_REPAIRS:
            offsets[astray] = offsets[holders[astray]]
        else:  # the holder may lie on the witness too, or too near to it for products
            astray, codebook = np.union1d(astray, holders[astray]), replace(codebook, by_products=False)
            offsets[astray] = 0
        centres = codebook.centres.copy()
        centres[astray] = witnesses[astray]
        codebook = replace(codebook, offsets=offsets).moved(centres, OnDriver(scan))
    return codebook
