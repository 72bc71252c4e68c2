"""A uniform sample that small, distant groups cannot escape.

A row at squared distance d² from a pilot's cells is remote if d² exceeds the reach of ordinary rows. It is
then (d² / reach)⁴ times as likely to be drawn, and weighs that much less, down to its own weight. Remote rows
compete for a bounded share of the sample; all the others keep equal chances and equal weights.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from bigfkc.engine.cells import Cells, quantiles
from bigfkc.engine.pilot import RUN_ROWS
from bigfkc.engine.preparation.chain import Preparation
from bigfkc.engine.reading import Usable
from bigfkc.engine.sampling import Draw, draw_candidates
from bigfkc.engine.scan import Scan, keyed_rng
from bigfkc.numerics.coreset import Coreset
from bigfkc.numerics.distances import sq_differences
from bigfkc.values import Array

REMOTE_SHARE = 1 / 16
_PILOT_CELLS, _SAMPLE_CELLS = 32, 128
_CELL_ROWS = 6  # a group with fewer in the pilot is still rare
_FEW_REMOTE = 1 / 200  # of the sample
_TILE_ROWS = 8192


@dataclass(frozen=True, eq=False)
class _Reach:
    preparation: Preparation
    cells: Cells
    d2: float

    @classmethod
    def of(
        cls, points: Coreset, run: int, preparation: Preparation, n_cells: int, rng: np.random.Generator
    ) -> Self:
        """Every other run of points makes the cells, and the rest show how far ordinary rows lie from them.

        One run may be all of a rare group, so it neither sets the reach nor keeps a cell by itself.
        """
        odd = np.arange(len(points)) // run % 2 == 1
        mapped, others = points[~odd], points[odd] if odd.any() else points
        cells = Cells.of(mapped, max(1, min(n_cells, len(mapped) // (4 * _CELL_ROWS))), rng, _CELL_ROWS)
        shares = np.array([0.5, max(0.9, min(0.99, 1 - 1.5 * run / len(others)))])
        median, high = quantiles(cells(others.points), others.weights, shares)
        reach = max(float(high + 2 * (high - median)), 1e-6)
        seconded = sq_differences(cells.frame(others.points), cells.centres).min(axis=0) <= 1.001 * reach
        return cls(preparation, replace(cells, centres=cells.centres[seconded]), reach)

    def __call__(self, rows: Usable) -> Array:
        favour = np.zeros(len(rows))
        for span, tile in rows.tiles(_TILE_ROWS):
            d2 = self.cells(self.preparation.of(tile))
            remote = np.flatnonzero(d2 > self.d2)
            favour[span][remote] = (d2[remote].astype(np.float64) / self.d2) ** 4
        return favour


def sample_with_rare_rows(
    scan: Scan, draw: Draw, pilot: Coreset, preparation: Preparation, late: Preparation, seed: int
) -> tuple[Coreset, Array]:
    """The sample in row order, and its rows' numbers. `late` makes points of the rows that `draw` keeps."""
    rng, room = keyed_rng(seed, "rare rows"), int(draw.size * REMOTE_SHARE)
    remote_draw = replace(draw, size=room, favour=_Reach.of(pilot, RUN_ROWS, preparation, _PILOT_CELLS, rng))
    common, remote = draw_candidates(scan, draw, beside=remote_draw)
    uniform, least = common.best(draw.size)
    if remote is None or not least:
        return common.sample(draw.size)
    extra, bar = remote.best(room)
    bar = max(bar, least)
    extra = extra[remote.priority[extra] > bar]
    if len(extra) > _FEW_REMOTE * draw.size:
        # The pilot may have missed whole stretches of a sorted file, which the uniform sample has not.
        few = rng.permutation(uniform)[: 2 * len(pilot)]
        reach = _Reach.of(Coreset.of_rows(late(common.values[few])), 1, late, _SAMPLE_CELLS, rng)
        extra = extra[reach.cells(late(remote.values[extra])) > reach.d2]

    ordinary = np.where(np.isin(common.numbers, remote.numbers[extra]), 0, common.priority)
    kept, least = replace(common, priority=ordinary).best(draw.size - len(extra))
    chance = np.minimum(1, np.maximum(remote.weights[extra] / least, remote.importance[extra] / bar))
    rare, usual = remote.weights[extra] / chance, np.maximum(common.weights[kept], least)
    if (common.weights == 1).all():  # the count is known, and need not be estimated
        usual = np.full(len(kept), max((common.seen_weight - rare.sum()) / len(kept), 1))
    numbers = np.r_[common.numbers[kept], remote.numbers[extra]]
    order = np.argsort(numbers)
    # The values are the bulk, so they are copied just once.
    values = common.values.take(np.r_[kept, np.zeros_like(extra)][order], axis=0)
    values[order >= len(kept)] = remote.values[extra]
    return Coreset.of_rows(values, np.r_[usual, rare][order]), numbers[order]
