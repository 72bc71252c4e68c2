"""`lloyd` seeds k-means on a sample, and then moves the centres to the means of all the rows.

Each iteration is one pass, which gives every row to its cheapest centre and sums what the centres need. For
balanced clusters, the passes adjust an offset that is added to each centre's distances. Finally every cluster
is checked against its *witness*, a row that it must hold, so that none is empty.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from bigfkc.engine.fitted import Fitted
from bigfkc.engine.learner import DriverStages
from bigfkc.engine.plan import Plan, calibration_rows, point_width
from bigfkc.engine.preparation import Preparation
from bigfkc.engine.reading import BlockRange, UsableRows, make_no_rows_error
from bigfkc.engine.sampling import Draw, SamplingPass, draw_candidates, run_and_sample, uniform_draws
from bigfkc.engine.scan import WAVE_BYTES, Pass, Scan, make_keyed_rng
from bigfkc.engine.strategies.base import DefaultSizes, Fitting, MemoryInputs, Strategy
from bigfkc.errors import TooFewRowsError
from bigfkc.neighbours.codebook import (
    N_CANDIDATES,
    SQ_DISTANCE_EPSILON,
    TABLE_COPIES,
    CandidateClusters,
    Codebook,
    rebalance_codebook,
)
from bigfkc.neighbours.k_means import assign_nearest
from bigfkc.notes import Choice, Notes
from bigfkc.numerics.centring import Centring, as_narrowest_float
from bigfkc.numerics.coreset import Coreset
from bigfkc.numerics.distances import sq_norms
from bigfkc.numerics.lanes import compiled, in_place
from bigfkc.options import Options
from bigfkc.protocol import Quantising
from bigfkc.runtime.memory import MemoryEstimate, total_bytes
from bigfkc.storage.blocks import Box
from bigfkc.storage.source import Source
from bigfkc.values import Array, Value

_TILE_ROWS = 4096
_MAX_PASSES = 8
_MIN_GAIN = 0.02  # Iteration stops when a pass lowers the squared error by less than this share.
_N_PROBES = 4

_MAX_BALANCING_PASSES = 24
_PATIENCE = 4  # Balancing waits this many passes for an improvement.
_IMPROVEMENT = 0.95  # A pass improves on the best one if its imbalance is below this share of the best's.
# A cluster's deviation from the mean weight is measured as a share of that mean.
_BALANCED_DEVIATION = 0.05
_MAX_DEVIATION = 0.1  # A larger one gets a warning.
# For some rows, balancing keeps a *listing* of their cheapest centres. These are ranges for their number.
_LISTED_ROWS = (2**18, 2**20)
_LISTED_ROWS_PER_CLUSTER = (64, 256)
_LISTING_BYTES = 8 * N_CANDIDATES + 8  # for one row

_MAX_REPAIRS = 64
_GENTLE_REPAIRS = 3  # The first rounds of repairs move only the centres that lack their witnesses.

_PlacedPoints = list[tuple[Array, Array]]  # Positions in a result, and the points that go there.


class Lloyd(Strategy):
    """Run k-means on every row, for very many clusters or for balanced ones."""

    name = "lloyd"
    options = ("sample_size",)
    iterates = True

    def fit(self, fitting: Fitting) -> tuple[Fitted, Source | None]:
        scan, core = fitting.scan, fitting.learner.core
        assert isinstance(core, Quantising)
        preparation, pilot = fitting.prepare_pilot()
        frame = Centring.fit(pilot.points)
        framing = _Framing(preparation, frame)
        start, codebook = scan.once("seeds", lambda: _seed_centres(fitting, core, framing))

        key = int(make_keyed_rng(fitting.plan.seed, "listed rows").integers(2**63))
        settings = _PassSettings(framing, codebook, float(pilot.weights.mean()), listing_key=key)
        iterate = _balance_clusters if core.balanced else _iterate_means
        codebook, sums, notes = iterate(scan, settings)
        del settings  # This frees the seeds.

        if not (core.balanced and sums.weights.all()):
            witnesses = _read_points(scan, "checking the clusters", framing, _choose_witnesses(sums, start))
            codebook = _repair_empty_clusters(scan, codebook, witnesses)
            del witnesses
        rows = replace(start.rows, points=as_narrowest_float(start.rows.points))
        model = core.model(frame, codebook, sums.weights, frame(rows.points)).noting(notes)
        return fitting.finish_fit(preparation, fitting.learner, model, rows, rows), None

    def sizes(self, options: Options, defaults: DefaultSizes) -> tuple[int, int, int]:
        return options.sample_size or defaults.sample, defaults.coreset, defaults.coreset

    def count_passes(self, plan: Plan) -> int:
        """The sample takes two passes. An iteration, the witnesses and the labels take one each."""
        return 5 + int(plan.batches)

    def needs_pilot(self, plan: Plan) -> bool:
        return True

    def memory(self, plan: Plan, load: MemoryInputs) -> MemoryEstimate:
        core = load.learner.core
        assert isinstance(core, Quantising)
        n_clusters = load.learner.n_clusters[0]
        width = point_width(load.layout)
        centres = n_clusters * (4 * width + 64)
        listings = _LISTING_BYTES * _count_listed_rows(n_clusters, load.layout.n_rows)
        held = total_bytes(
            seeds=centres,
            centres=centres,
            search_table=centres,
            sums=centres,
            listings_and_their_copies=7 * listings if core.balanced else 0,
            wave=WAVE_BYTES,
        )
        tables = (TABLE_COPIES + 2 if core.balanced else TABLE_COPIES) * centres
        sample = 4 * width * plan.sample_size
        seeding = total_bytes(sample=sample, fit_or_copy=max(load.fit, sample), wave=WAVE_BYTES)
        return MemoryEstimate(
            libraries=0,
            held=held,
            fit=max(seeding - held, tables - 2 * centres),
            task=total_bytes(reading=load.task, sums=centres),
            remedy="lower -k",
            copied=2 * centres + tables,
        )


@dataclass(frozen=True, eq=False)
class _Framing:
    """Turns rows into the centred float32 points that a codebook works on."""

    preparation: Preparation
    frame: Centring

    def __call__(self, rows: UsableRows) -> Array:
        return self.frame(self.preparation.transform_rows(rows))


@dataclass(frozen=True, eq=False)
class _StartingRows(Value, name="lloyd-start"):
    """The rows that are kept from seeding until the end of the fit."""

    rows: Coreset  # a few prepared rows, which stand for the data
    spares: Array  # (n_clusters,): the numbers of distinct rows, as witnesses for empty clusters
    spare_hashes: Array


@dataclass(frozen=True, eq=False)
class _PassSettings:
    """What an assignment pass is asked to do."""

    framing: _Framing
    codebook: Codebook
    unit_weight: float  # Weights are divided by this typical one, so that float32 can hold the sums.
    sums_shifts: bool = True  # whether to sum the rows themselves, so that the centres can move
    listed_share: float = 0.0  # the share of the rows whose cheapest centres are kept for balancing
    listing_key: int = 0  # the random key that draws those rows


@dataclass(frozen=True, eq=False)
class _ClusterSums(Value, name="assignment"):
    """Each cluster's sums over its rows, and its witness, which is the row nearest to its centre."""

    weights: Array
    errors: Array  # Σ w |x - c|²
    pulls: Array  # Σ p, where p is w for a step to the mean, and w / |x - c| for one towards the median
    shifts: Array  # (n_clusters, n_features or 0) float32: Σ p (x - c)
    witnesses: Array  # row numbers; -1 for a cluster without rows
    witness_d2: Array
    witness_hashes: Array
    listings: tuple[tuple[Array, Array, Array], ...] = ()  # some rows' centres, distances and weights

    @classmethod
    def empty(cls, settings: _PassSettings) -> Self:
        n_clusters, width = settings.codebook.centres.shape
        return cls(
            weights=np.zeros(n_clusters),
            errors=np.zeros(n_clusters),
            pulls=np.zeros(n_clusters),
            shifts=np.zeros((n_clusters, width if settings.sums_shifts else 0), np.float32),
            witnesses=np.full(n_clusters, -1),
            witness_d2=np.full(n_clusters, np.inf, np.float32),
            witness_hashes=np.zeros(n_clusters, np.uint64),
        )

    def absorb(self, parts: list[Self]) -> Self:
        """Add the parts to these sums. It works in place, since the sums are as large as the model."""
        for part in parts:
            for name in ("weights", "errors", "pulls", "shifts"):
                getattr(self, name)[:] += getattr(part, name)
            is_nearer = part.witness_d2 < self.witness_d2
            for name in ("witnesses", "witness_d2", "witness_hashes"):
                getattr(self, name)[is_nearer] = getattr(part, name)[is_nearer]
        new_listings = tuple(listing for part in parts for listing in part.listings)
        return replace(self, listings=self.listings + new_listings)


@dataclass(frozen=True, eq=False)
class _BalancingAttempt:
    number: int  # of the pass
    codebook: Codebook
    sums: _ClusterSums
    imbalance: float  # the sum of the clusters' squared deviations
    max_deviation: float


def _seed_centres(fitting: Fitting, core: Quantising, framing: _Framing) -> tuple[_StartingRows, Codebook]:
    scan, plan = fitting.scan, fitting.plan
    n_clusters = fitting.learner.n_clusters[0]
    sample, numbers, rows = _sample_distinct_points(scan, framing, plan.sample_size, n_clusters, plan.seed)
    start = _StartingRows(rows, numbers[:n_clusters], _hash_points(sample.points[:n_clusters]))
    scan.progress.begin("seeding", 1)
    codebook = core.seed_codebook(sample, n_clusters, make_keyed_rng(plan.seed, "seeds"), DriverStages(scan))
    scan.progress.advance(1)
    return start, codebook


def _iterate_means(scan: Scan, settings: _PassSettings) -> tuple[Codebook, _ClusterSums, Notes]:
    """Move the centres to the means of their rows until that gains little."""
    codebook = settings.codebook
    errors: list[float] = []
    while True:
        phase = f"iteration {len(errors) + 1}"
        sums = _assign_rows(scan, phase, replace(settings, codebook=codebook.with_probes(_N_PROBES)))
        codebook, gain = _move_centres(scan, codebook, sums)
        sums = replace(sums, shifts=sums.shifts[:, :0].copy())  # The shifts have become the centres.
        errors.append(float(sums.errors.sum()) * settings.unit_weight * settings.framing.frame.unit**2)
        if gain < _MIN_GAIN or len(errors) == _MAX_PASSES:
            choice = Choice("passes", len(errors), f"the last lowered the squared error by {gain:.1%}")
            return codebook, sums, Notes((choice,), history=tuple(errors))


def _move_centres(scan: Scan, codebook: Codebook, sums: _ClusterSums) -> tuple[Codebook, float]:
    """Move each centre to its rows' mean, and return the codebook and the share of the error saved.

    The new centres overwrite `sums.shifts`.
    """
    centres = sums.shifts
    centres /= np.maximum(sums.pulls, 1e-30).astype(np.float32)[:, None]
    gain = float(sums.weights @ sq_norms(centres) / (sums.errors.sum() or 1))
    centres += codebook.centres
    return codebook.with_centres(centres, DriverStages(scan)), gain


def _balance_clusters(scan: Scan, settings: _PassSettings) -> tuple[Codebook, _ClusterSums, Notes]:
    """Adjust the offsets until the sizes are even. The centres move only once, when they nearly are."""
    codebook = settings.codebook
    n_clusters = len(codebook)
    n_rows = scan.source.layout.n_inside
    settings = replace(settings, listed_share=_count_listed_rows(n_clusters, n_rows) / n_rows)
    best: _BalancingAttempt | None = None
    choices = None
    first_pass = 0  # with the present centres
    for number in range(_MAX_BALANCING_PASSES):
        # The pass gets a copy of the codebook, whose search table is freed with it.
        sums = _assign_rows(scan, f"iteration {number + 1}", replace(settings, codebook=replace(codebook)))
        listed, d2, weights = map(np.concatenate, zip(*sums.listings, strict=True))
        sums = replace(sums, listings=())
        mean_weight = sums.weights.mean()
        row_weight = float(np.median(weights))  # A cluster may be off by one row.
        deviations = np.maximum(np.abs(sums.weights - mean_weight) - row_weight, 0) / mean_weight

        if not settings.sums_shifts:
            imbalance = float(deviations @ deviations)
            if best is None or imbalance < _IMPROVEMENT * best.imbalance:
                best = _BalancingAttempt(number, codebook, sums, imbalance, deviations.max())
            if best.max_deviation <= _BALANCED_DEVIATION or number - best.number >= _PATIENCE:
                break
        elif deviations.mean() < _BALANCED_DEVIATION or number == _PATIENCE:
            codebook = _move_centres(scan, codebook, sums)[0]
            settings = replace(settings, sums_shifts=False)
            choices = None
            first_pass = number + 1
            continue

        # The listed rows must move as the true sizes demand, whatever share of a cluster they happen to be.
        shortfalls = (mean_weight - sums.weights) * weights.sum() / (n_clusters * mean_weight)
        targets = np.bincount(listed[:, 0], weights, n_clusters) + shortfalls
        turn = number - first_pass
        codebook, choices = rebalance_codebook(
            codebook, CandidateClusters(listed, d2), choices, weights, targets, turn
        )
    assert best is not None
    return best.codebook, best.sums, _describe_balance(best, mean_weight, n_passes=number + 1)


def _describe_balance(best: _BalancingAttempt, mean_weight: float, n_passes: int) -> Notes:
    spread = np.abs(best.sums.weights / mean_weight - 1).max()
    reason = f"to balance the clusters; none differs from the mean by more than {spread:.0%}"
    warning = (
        f"The clusters could not be balanced: one is off by {best.max_deviation:.0%} of the mean. Equal rows "
        "share a cluster, so look for copies and heavy weights. Otherwise lower -k, or try --scale auto."
    )
    warnings = (warning,) if best.max_deviation > _MAX_DEVIATION else ()
    return Notes((Choice("passes", n_passes, reason),), warnings)


def _count_listed_rows(n_clusters: int, n_rows: int) -> int:
    """Return how many rows the offsets are fitted to. Fewer would leave the sizes to chance."""
    required, wanted = (count * n_clusters for count in _LISTED_ROWS_PER_CLUSTER)
    return min(n_rows, max(required, int(np.clip(wanted, *_LISTED_ROWS))))


def _choose_witnesses(sums: _ClusterSums, start: _StartingRows) -> Array:
    """Return the number of one row for each cluster. No two of these rows are equal."""
    numbers = sums.witnesses.copy()
    is_empty = numbers < 0
    is_taken = np.isin(start.spare_hashes, sums.witness_hashes[~is_empty])
    numbers[is_empty] = start.spares[~is_taken][: is_empty.sum()]
    return numbers


def _repair_empty_clusters(scan: Scan, codebook: Codebook, witnesses: Array) -> Codebook:
    """Put each centre that does not hold its witness on that witness, so that no cluster is empty."""
    for attempt in range(_MAX_REPAIRS):
        holders = assign_nearest(
            lambda rows, _, book=codebook: book.find_nearest(rows),  # type: ignore[misc]
            witnesses,
            DriverStages(scan),
        )
        mismatched = np.flatnonzero(holders != np.arange(len(holders)))
        if not len(mismatched):
            break
        codebook = replace(codebook)  # This frees its search table.
        offsets = codebook.offsets.copy()
        if attempt < _GENTLE_REPAIRS:
            offsets[mismatched] = offsets[holders[mismatched]]
        else:  # The holder may lie on the witness too, or so near that dot products cannot tell them apart.
            mismatched = np.union1d(mismatched, holders[mismatched])
            codebook = replace(codebook, by_products=False)
            offsets[mismatched] = 0
        centres = codebook.centres.copy()
        centres[mismatched] = witnesses[mismatched]
        codebook = replace(codebook, offsets=offsets).with_centres(centres, DriverStages(scan))
    return codebook


def _assign_rows(scan: Scan, phase: str, settings: _PassSettings) -> _ClusterSums:
    """Run one assignment pass."""
    codebook = settings.codebook
    if scan.executor.in_one_process:  # Build the search's tables now, or every thread might do so at once.
        codebook.find_nearest(codebook.centres[:1])
    return scan.with_task_rows(4 * len(codebook)).run(_AssignmentPass(phase, settings))


@dataclass(frozen=True, eq=False)
class _AssignmentPass(Pass[_ClusterSums, _ClusterSums]):
    """A pass that gives every row to its cheapest centre, and sums what the centres need to improve."""

    phase: str
    settings: _PassSettings

    def start(self) -> _ClusterSums:
        return _ClusterSums.empty(self.settings)

    def map(self, block_range: BlockRange) -> _ClusterSums:
        settings = self.settings
        codebook = settings.codebook
        is_balancing = settings.listed_share > 0
        sums = _ClusterSums.empty(settings)
        totals = sums.weights, sums.errors, sums.pulls, sums.shifts
        witnesses = sums.witnesses, sums.witness_d2, sums.witness_hashes
        listings = []
        for _, block in block_range:
            for _, tile in block.drop_zero_weights().tiles(_TILE_ROWS):
                points = settings.framing(tile)
                weights = tile.weights / settings.unit_weight
                listed, d2 = codebook.find_nearest(points, N_CANDIDATES if is_balancing else 1)
                pulls = weights / np.sqrt(d2[:, 0] + SQ_DISTANCE_EPSILON) if is_balancing else weights
                per_row = weights, pulls, tile.numbers, _hash_points(points)
                _add_rows(points, *per_row, listed, d2, codebook.centres, *totals, *witnesses)
                if is_balancing:
                    kept = uniform_draws(tile.numbers, settings.listing_key) <= settings.listed_share
                    listings.append((listed[kept], d2[kept], weights[kept]))
        if not listings:
            return sums
        listed, d2, weights = map(np.concatenate, zip(*listings, strict=True))
        return replace(sums, listings=((listed, d2, weights),))

    def combine(self, state: _ClusterSums, parts: list[_ClusterSums]) -> _ClusterSums:
        return state.absorb(parts)

    def tasks_per_wave(self, scan: Scan) -> int:
        codebook = self.settings.codebook
        shifts_bytes = 4 * codebook.centres.size if self.settings.sums_shifts else 0
        result_bytes = shifts_bytes + 36 * len(codebook)
        task_bytes = 3 * shifts_bytes + 64 * len(codebook)
        affordable = max(scan.threads, scan.spare_bytes // task_bytes)
        return min(scan.wave_tasks(result_bytes), affordable)


@in_place
def _add_rows(
    points: Array,
    row_weights: Array,
    row_pulls: Array,
    row_numbers: Array,
    row_hashes: Array,
    listed: Array,
    d2: Array,
    centres: Array,
    weights: Array,
    errors: Array,
    pulls: Array,
    shifts: Array,
    witnesses: Array,
    witness_d2: Array,
    witness_hashes: Array,
) -> None:
    """Add each row to its first listed centre. The arrays from `weights` on are those of `_ClusterSums`."""
    for i in range(len(points)):
        c = np.uintp(listed[i, 0])
        pull = np.float32(row_pulls[i])
        pulls[c] += pull
        weights[c] += row_weights[i]
        errors[c] += row_weights[i] * d2[i, 0]
        for j in range(shifts.shape[1]):
            shifts[c, j] += pull * (points[i, j] - centres[c, j])
        if d2[i, 0] < witness_d2[c]:
            witnesses[c], witness_d2[c], witness_hashes[c] = row_numbers[i], d2[i, 0], row_hashes[i]


def _sample_distinct_points(
    scan: Scan, framing: _Framing, size: int, min_points: int, seed: int
) -> tuple[Coreset, Array, Coreset]:
    """Return at least `min_points` distinct points, a row number for each, and a few prepared rows.

    While copies leave the sample short, it is extended by another draw among the rows that it lacks.
    """
    n_calibration_rows = calibration_rows(len(framing.frame.origin))
    calibration_draw = Draw(n_calibration_rows, Draw.make_key(seed, "rows"), framing.preparation)
    draw = Draw(size, Draw.make_key(seed, "sampling"), None)
    candidates, prepared_rows = run_and_sample(scan, SamplingPass(draw, "sampling"), calibration_draw)
    if candidates is None:
        raise make_no_rows_error(scan.source)
    assert prepared_rows is not None

    samples, sample_numbers = [], []
    known_hashes = np.empty(0, np.uint64)
    while True:
        rows, numbers = candidates.take_sample(size)
        points = _read_points(scan, "reading the sample", framing, numbers)
        hashes, firsts, inverse = np.unique(_hash_points(points), return_index=True, return_inverse=True)
        known_hashes = np.r_[known_hashes, hashes]
        kept = np.sort(firsts)
        weights = np.bincount(inverse, rows.weights)[inverse[kept]]  # A point takes its copies' weight.
        samples.append(Coreset.from_rows(points if len(kept) == len(points) else points[kept], weights))
        sample_numbers.append(numbers[kept])
        if len(known_hashes) >= min_points:
            break
        if len(candidates.numbers) <= size:
            raise TooFewRowsError(
                f"{scan.source.layout.name} has only {len(known_hashes):,} distinct usable rows, too few for "
                f"{min_points:,} clusters. Lower -k."
            )
        phase = f"sampling again ({len(samples)})"
        draw = Draw(size, Draw.make_key(seed, phase), None, _UnseenRows(framing, known_hashes))
        candidates = draw_candidates(scan, draw, phase)
    sample = samples[0] if len(samples) == 1 else Coreset.concatenate(samples)
    return sample, np.concatenate(sample_numbers), prepared_rows


@dataclass(frozen=True, eq=False)
class _UnseenRows:
    """Tells a draw which rows are not copies of points that the sample already has."""

    framing: _Framing
    known_hashes: Array

    def __call__(self, rows: UsableRows) -> Array:
        hashes = np.concatenate([_hash_points(self.framing(tile)) for _, tile in rows.tiles(_TILE_ROWS)])
        return ~np.isin(hashes, self.known_hashes)


def _hash_points(points: Array) -> Array:
    """Return one uint64 for each float32 point. Equal points get equal hashes."""
    return _hash_bits(points.view(np.uint32))


@compiled
def _hash_bits(bits: Array) -> Array:
    hashes = np.empty(len(bits), np.uint64)
    for i in range(len(bits)):
        z = np.uint64(0)
        for j in range(bits.shape[1]):
            value = np.uint64(0 if bits[i, j] == 0x80000000 else bits[i, j])  # -0.0 equals 0.0.
            z = (z + value + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
            z ^= z >> np.uint64(32)
        hashes[i] = z
    return hashes


def _read_points(scan: Scan, phase: str, framing: _Framing, numbers: Array) -> Array:
    """Return the points of these usable rows, in this order. Only the chunks that hold them are read."""
    block_indices = scan.blocks.find_blocks(numbers)
    order = np.lexsort((numbers, block_indices))
    return scan.run(_GatheringPass(phase, framing, numbers[order], block_indices[order], order))


@dataclass(frozen=True, eq=False)
class _GatheringPass(Pass[Array, _PlacedPoints]):
    resumable = False

    phase: str
    framing: _Framing
    numbers: Array  # of the wanted rows, sorted by their blocks
    block_indices: Array  # each row's block
    destinations: Array  # each row's position in the result

    def start(self) -> Array:
        return np.empty((len(self.numbers), len(self.framing.frame.origin)), np.float32)

    def map(self, block_range: BlockRange) -> _PlacedPoints:
        placed = []
        for index in block_range.indices:
            span = slice(*np.searchsorted(self.block_indices, [index, index + 1]))
            wanted = self.numbers[span]
            if len(wanted):
                rows = block_range.read(index, Box.from_row_numbers(wanted, block_range.blocks.grid))
                positions = np.searchsorted(rows.numbers, wanted).clip(max=len(rows) - 1)
                placed.append((self.destinations[span], self.framing(rows[positions])))
        return placed

    def combine(self, state: Array, parts: list[_PlacedPoints]) -> Array:
        for part in parts:
            for destinations, points in part:
                state[destinations] = points
        return state

    def part_bytes(self, scan: Scan) -> int:
        result_bytes = 4 * point_width(scan.source.layout) * len(self.numbers)
        return 1 + result_bytes * scan.task_blocks // len(scan.blocks)
