"""`approx` refines a sample's solution on all the rows, through a low-rank kernel, one pass an iteration."""

from dataclasses import dataclass, replace

import numpy as np

from bigfkc.engine.learner import Learner
from bigfkc.engine.plan import point_width, tile_rows
from bigfkc.engine.preparation import Preparation
from bigfkc.engine.reading import BlockRange
from bigfkc.engine.scan import Scan, SummingPass
from bigfkc.engine.strategies.base import Fitting
from bigfkc.engine.strategies.sample_and_extend import SampleAndExtend
from bigfkc.errors import InputError
from bigfkc.model import Model
from bigfkc.notes import Choice, Notes
from bigfkc.numerics.coreset import Coreset
from bigfkc.protocol import Core, Refinable
from bigfkc.values import Array

_MAX_PASSES = 20
_TOLERANCE = 1e-3  # It bounds the mean, over the probe points, of each one's largest change in membership.
_MAX_PROBE_POINTS = 4096
_SUMS_BYTES_PER_CLUSTER = 16_000


class Approx(SampleAndExtend):
    """Fit a sample, and then move its centres with sums over every row until the memberships settle."""

    name = "approx"
    iterates = True

    def check_core(self, core: Core) -> None:
        if not (isinstance(core, Refinable) and core.refinable):
            raise InputError(
                f"The approx strategy needs a kernel core with a feature map, which {core.name} is not. "
                "Use --algorithm kfcm, or --strategy rse, sp or online."
            )

    def fit_model(
        self,
        fitting: Fitting,
        learner: Learner,
        preparation: Preparation,
        sample: Coreset,
        start: Model | None,
    ) -> Model:
        scan, core = fitting.scan, learner.core
        assert isinstance(core, Refinable)
        model = scan.once("sample model", lambda: learner.fit_final(scan, sample, start))
        points = sample or learner.pinned  # The sample is empty if every row is hinted.
        assert points is not None
        return _refine_model(scan, core, preparation, model, points)


def _refine_model(
    scan: Scan, core: Refinable, preparation: Preparation, model: Model, sample: Coreset
) -> Model:
    """Iterate from the sample's solution, which already has the landmarks and is near the fixed point."""
    probe = sample.points[:: 1 + len(sample) // _MAX_PROBE_POINTS]
    rows_per_tile = tile_rows(point_width(scan.source.layout), model.n_clusters)
    n_passes, model, change = scan.checkpoints.load("refined") or (0, model, np.inf)
    while change >= _TOLERANCE and n_passes < _MAX_PASSES:
        n_passes += 1
        sums = scan.run(_SummingPass(f"iteration {n_passes}", core, model, preparation, rows_per_tile))
        refined = core.refine(model, sums)
        changes = np.abs(refined.memberships(probe) - model.memberships(probe)).max(axis=1)
        change = float(changes.mean())
        model = refined
        scan.checkpoints.save("refined", (n_passes, model, change))

    notes = Notes((Choice("passes", n_passes, f"the last moved memberships by {change:.1g} on average"),))
    if change >= _TOLERANCE:
        warning = f"approx had not converged after {n_passes} passes. Raise --sample-size."
        notes = replace(notes, warnings=(warning,))
    return model.noting(notes)


@dataclass(frozen=True, eq=False)
class _SummingPass(SummingPass):
    """A pass that sums, over every row, what the core needs to move its centres."""

    phase: str
    core: Refinable
    model: Model
    preparation: Preparation
    rows_per_tile: int

    def map(self, block_range: BlockRange) -> Array:
        total = np.zeros(())
        for _, block in block_range:
            for _, tile in block.drop_zero_weights().tiles(self.rows_per_tile):
                total = total + self.core.sums(
                    self.model, self.preparation.transform_rows(tile), tile.weights
                )
        return total

    def part_bytes(self, scan: Scan) -> int:
        return _SUMS_BYTES_PER_CLUSTER * self.model.n_clusters
