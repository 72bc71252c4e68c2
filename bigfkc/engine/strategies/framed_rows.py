"""Rows as a codebook sees them: chosen ones, and a sample of distinct ones."""

from dataclasses import dataclass

import numpy as np

from bigfkc.engine.plan import calibration_rows, point_width
from bigfkc.engine.preparation.chain import Preparation
from bigfkc.engine.reading import BlockRange, Usable, no_usable_rows
from bigfkc.engine.sampling import Draw, SamplingPass, draw_candidates, run_and_sample
from bigfkc.engine.scan import Pass, Scan
from bigfkc.errors import TooFewRowsError
from bigfkc.numerics.centring import Centring
from bigfkc.numerics.coreset import Coreset
from bigfkc.numerics.lanes import compiled
from bigfkc.storage.blocks import Box
from bigfkc.values import Array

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
