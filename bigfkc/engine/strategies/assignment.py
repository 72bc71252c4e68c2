"""A pass that gives every row to its cheapest centre, and sums what the centres need to improve."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from bigfkc.engine.reading import BlockRange
from bigfkc.engine.sampling import uniform_draws
from bigfkc.engine.scan import Pass, Scan
from bigfkc.engine.strategies.framed_rows import TILE_ROWS, Framing, hashes
from bigfkc.neighbours.balancing import NO_DISTANCE
from bigfkc.neighbours.codebook import CANDIDATES, Codebook
from bigfkc.numerics.lanes import in_place
from bigfkc.values import Array, Value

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
