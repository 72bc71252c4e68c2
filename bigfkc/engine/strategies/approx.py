"""`approx`: iterate on all the rows through a low-rank kernel, one pass for each iteration."""

from dataclasses import dataclass, replace

import numpy as np

from bigfkc.engine.learner import Learner
from bigfkc.engine.plan import point_width, tile_rows
from bigfkc.engine.preparation import Preparation
from bigfkc.engine.reading import BlockRange
from bigfkc.engine.scan import Scan, Summing
from bigfkc.engine.strategies.base import Fitting
from bigfkc.engine.strategies.sample_and_extend import SampleAndExtend
from bigfkc.errors import InputError
from bigfkc.model import Model
from bigfkc.notes import Choice, Notes
from bigfkc.numerics.coreset import Coreset
from bigfkc.protocol import Core, Refinable
from bigfkc.values import Array

MOST_PASSES = 20
TOLERANCE = 1e-3  # on the mean change in a sample point's most changed membership


@dataclass(frozen=True, eq=False)
class _Iteration(Summing):
    """Sum, over every row, what the core needs to move its centres."""

    phase: str
    core: Refinable
    model: Model
    preparation: Preparation
    tile_rows: int

    def map(self, block_range: BlockRange) -> Array:
        total = np.zeros(())
        for _, block in block_range:
            for _, tile in block.weighty().tiles(self.tile_rows):
                total = total + self.core.sums(self.model, self.preparation.of(tile), tile.weights)
        return total

    def part_bytes(self, scan: Scan) -> int:
        return 16_000 * self.model.n_clusters


class Approx(SampleAndExtend):
    name = "approx"
    iterates = True

    def check(self, core: Core) -> None:
        if not (isinstance(core, Refinable) and core.refinable):
            raise InputError(
                f"The approx strategy needs a kernel core with a feature map, which {core.name} is not. "
                "Use --algorithm kfcm, or --strategy rse, sp or online."
            )

    def model(
        self,
        fitting: Fitting,
        learner: Learner,
        preparation: Preparation,
        sample: Coreset,
        start: Model | None,
    ) -> Model:
        scan, core = fitting.scan, learner.core
        assert isinstance(core, Refinable)
        model = scan.once("sample model", lambda: learner.final(scan, sample, start))
        probed = sample or learner.pinned  # every row may be hinted
        assert probed is not None
        return _refined(scan, core, preparation, model, probed)


def _refined(scan: Scan, core: Refinable, preparation: Preparation, model: Model, sample: Coreset) -> Model:
    """Start from the sample's solution, which already has the landmarks and is close to the fixed point."""
    probe = sample.points[:: 1 + len(sample) // 4096]
    rows = tile_rows(point_width(scan.source.layout), model.n_clusters)
    done, model, change = scan.checkpoints.load("refined") or (0, model, np.inf)
    while change >= TOLERANCE and done < MOST_PASSES:
        done += 1
        sums = scan.run(_Iteration(f"iteration {done}", core, model, preparation, rows))
        refined = core.refined(model, sums)
        change = float(np.abs(refined.memberships(probe) - model.memberships(probe)).max(axis=1).mean())
        model = refined
        scan.checkpoints.save("refined", (done, model, change))
    notes = Notes((Choice("passes", done, f"the last moved memberships by {change:.1g} on average"),))
    if change >= TOLERANCE:
        doubt = f"approx had not converged after {done} passes. Raise --sample-size."
        notes = replace(notes, warnings=(doubt,))
    return model.noting(notes)
