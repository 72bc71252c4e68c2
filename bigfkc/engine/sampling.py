"""One-pass priority sampling. A row's luck depends only on the seed and its number, never on the chunking.

Each row gets the priority importance / luck, with luck uniform on (0, 1], and the highest are kept. If τ is
the highest priority left out, weighting a kept row by max(1, τ / importance) makes every sum unbiased.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from bigfkc.engine.plan import point_bytes
from bigfkc.engine.preparation import Preparation
from bigfkc.engine.reading import BlockRange, Usable, no_usable_rows
from bigfkc.engine.scan import WAVE_BYTES, Scan, keyed_rng
from bigfkc.numerics.centring import Centring
from bigfkc.numerics.coreset import Coreset, coreset_of
from bigfkc.numerics.lanes import compiled
from bigfkc.numerics.neighbours import Neighbours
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
            importance[span] = search(self.frame(self.preparation(tile.values)), 1)[1][:, 0]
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

    def sample(self, size: int) -> tuple[Coreset, Array]:
        """The nested sample of this size, in row order, and its rows' numbers."""
        if len(self.numbers) <= size:
            kept, threshold = np.arange(len(self.numbers)), 0.0
        else:
            ranked = np.argpartition(-self.priority, size)
            kept, threshold = ranked[:size], self.priority[ranked[size]]
        kept = kept[np.argsort(self.numbers[kept])]
        weights = self.weights[kept] * np.maximum(1, threshold / self.importance[kept])
        if threshold and (self.importance == 1).all():  # the count is known, and need not be estimated
            weights = self.weights[kept] * (self.seen_weight / size)
        return Coreset.of_rows(self.values[kept], weights), self.numbers[kept]


@dataclass(frozen=True, eq=False)
class _Draw:
    count: int
    key: int
    preparation: Preparation | None
    remoteness: Remoteness | None
    threshold: float = 0.0  # a lower priority can no longer make it


def draw_candidates(
    scan: Scan,
    size: int,
    seed: int,
    preparation: Preparation | None,
    remoteness: Remoteness | None = None,
    phase: str = "sampling",
) -> Candidates:
    """Enough candidates for a sample of `size`. Without a preparation, only their numbers are kept."""
    draw = _Draw(size + 1, int(keyed_rng(seed, phase).integers(2**63)), preparation, remoteness)

    def with_threshold(kept: Candidates | None) -> _Draw:
        full = kept is not None and len(kept.numbers) == draw.count
        return replace(draw, threshold=float(kept.priority.min())) if kept and full else draw

    def ration(kept: Candidates | None) -> int:
        """As many blocks as yield a wave's bytes. Of n rows more, about count · n / seen_rows make it."""
        rows = scan.blocks.rows
        each = rows * draw.count / max(kept.seen_rows if kept else 0, draw.count, rows)
        return max(2, int(WAVE_BYTES / (each * point_bytes(scan.source.layout))))

    candidates = scan.fold(
        phase,
        None,
        work=_draw,
        shared=with_threshold,
        absorb=lambda kept, parts: _merged([kept, *parts], draw.count),
        width=scan.wave_tasks(1),
        ration=ration,
    )
    if candidates is None:
        raise no_usable_rows(scan.source)
    return candidates


def _draw(draw: _Draw, block_range: BlockRange) -> Candidates | None:
    kept = None
    for _, block in block_range:
        rows = block.weighty()
        if not len(rows):
            continue
        importance = rows.weights * draw.remoteness(rows) if draw.remoteness else rows.weights
        priority = _priorities(rows.numbers, importance, np.uint64(draw.key))
        chosen = np.flatnonzero(priority > draw.threshold)
        chosen = chosen[_highest(priority[chosen], draw.count)]
        few = rows[chosen]
        values = draw.preparation(few.values) if draw.preparation else np.empty((len(few), 0))
        found = values, few.weights, importance[chosen], priority[chosen], few.numbers
        kept = _merged([kept, Candidates(*found, len(rows), float(rows.weights.sum()))], draw.count)
    return kept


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


def _highest(priority: Array, count: int) -> Array:
    return np.argpartition(-priority, count)[:count] if len(priority) > count else np.arange(len(priority))


@compiled
def _priorities(numbers: Array, importance: Array, key: np.uint64) -> Array:
    priority = np.empty(len(numbers))
    for i in range(len(numbers)):
        z = key + np.uint64(numbers[i]) * np.uint64(0x9E3779B97F4A7C15)  # the SplitMix64 generator
        z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
        z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
        uniform = (np.int64((z ^ (z >> np.uint64(31))) >> np.uint64(11)) + 1) * 2.0**-53
        priority[i] = importance[i] / uniform
    return priority
