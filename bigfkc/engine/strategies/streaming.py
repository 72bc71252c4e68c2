"""What `sp` and `online` share: every row is read in one pass, and the core sees batches of bounded size.

By default a batch holds condensed points (see `coresets`). In the published methods it holds single rows,
and is reduced to one weighted medoid for each cluster.
"""

import math
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from bigfkc.engine.fitted import Fitted
from bigfkc.engine.learner import DriverStages, Learner
from bigfkc.engine.plan import Plan, calibration_rows, point_width
from bigfkc.engine.preparation import Preparation, UnitLength
from bigfkc.engine.reading import BlockRange
from bigfkc.engine.sampling import Draw
from bigfkc.engine.scan import WAVE_BYTES, WAVE_TASKS, Scan
from bigfkc.engine.strategies.base import DefaultSizes, Fitting, MemoryInputs, Strategy, start_preparation
from bigfkc.engine.strategies.coresets import FAN_IN, TreeSizes, make_calibration_draw
from bigfkc.model import Model
from bigfkc.notes import Notes
from bigfkc.numerics.coreset import Coreset
from bigfkc.options import Options
from bigfkc.runtime.executor import check_stopped
from bigfkc.runtime.memory import MemoryEstimate, total_bytes

_CONDENSING_BYTES = 28  # Each value of a new coreset needs its seed, the seeds' index and two float64 sums.
_MEDOID_BATCH_ROWS = 1000
_MIN_ROWS_PER_MEDOID = 5

# The model, the points that are stored with it, and rows on which to calibrate the outlier scores.
StreamedFit = tuple[Model, Coreset, Coreset | None]
# The points for the final fit, a model for it to start from, and the same calibration rows.
MedoidPassResult = tuple[Coreset, Model | None, Coreset | None]


class Streaming(Strategy):
    """A strategy that summarises every row in one pass."""

    options = ("sample_size", "batch_size", "prototypes")
    clusters_in_tasks: ClassVar[bool] = False  # whether workers run the core
    clusters_while_reading: ClassVar[bool] = False  # whether they hold a block while they run it

    @abstractmethod
    def fit_stream(self, fitting: Fitting, learner: Learner, preparation: Preparation) -> StreamedFit:
        """Read every row once, and fit the final model on their summary."""

    def fit(self, fitting: Fitting) -> tuple[Fitted, None]:
        if self.needs_pilot(fitting.plan):
            preparation = fitting.prepare_pilot()[0]
        else:
            preparation = start_preparation(fitting.scan.source.layout)
            if fitting.needs_unit_rows:
                preparation = preparation.with_step(UnitLength())
        learner = fitting.make_hinted_learner(preparation)
        model, points, rows = self.fit_stream(fitting, learner, preparation)
        return fitting.finish_fit(preparation, learner, model, points, rows), None

    def sizes(self, options: Options, defaults: DefaultSizes) -> tuple[int, int, int]:
        coreset_size = options.sample_size or defaults.coreset
        return coreset_size, options.batch_size or defaults.coreset, coreset_size

    def needs_pilot(self, plan: Plan) -> bool:
        return plan.prepares_first or plan.standard

    def count_core_points(self, plan: Plan) -> int:
        return plan.sample_size + plan.batch_size

    def memory(self, plan: Plan, load: MemoryInputs) -> MemoryEstimate:
        """The pass holds the tree and a copy of it. The fits hold the batches and copies of their points."""
        layout, blocks = load.layout, load.blocks
        sizes = TreeSizes.from_plan(plan, layout, blocks, load.learner.working_clusters)
        n_levels = 1 + int(math.log(len(blocks), FAN_IN))
        n_nodes = min(len(blocks), FAN_IN * n_levels)
        tree = load.point * min(layout.n_rows, sizes.total_points + n_nodes * sizes.node(1))
        calibration = load.point * min(layout.n_rows, calibration_rows(point_width(layout)))
        wave = min(tree + calibration * min(len(blocks), 2 * WAVE_TASKS), WAVE_BYTES)

        condensing_per_point = _CONDENSING_BYTES * point_width(layout)
        merging = condensing_per_point * plan.sample_size + load.problem
        core_fit = load.fit if self.clusters_while_reading else load.step  # Medoids use the final k at once.
        clustering = max(core_fit, merging) + load.problem if self.clusters_in_tasks else 0
        making_leaf = total_bytes(
            reading=load.task,
            prepared_block=blocks.rows * load.point,
            condensing=condensing_per_point * min(blocks.rows, sizes.leaf(blocks.rows)),
            calibration_rows_and_copy=2 * calibration,
            clustering=clustering if self.clusters_while_reading else 0,
        )
        held = total_bytes(
            tree_and_copy=2 * tree, calibration_rows=calibration, problems_or_wave=max(2 * load.problem, wave)
        )
        return MemoryEstimate(
            libraries=0,
            held=held,
            fit=max(load.fit, merging),
            task=max(making_leaf, merging, clustering),
            remedy="lower --sample-size and --batch-size",
        )


@dataclass(frozen=True, eq=False)
class BatchClusterer:
    """Cuts blocks into batches of points, and reduces points to medoids. It is sent to the workers."""

    preparation: Preparation
    learner: Learner
    batch_size: int
    # Its kernel width and m hold for every batch, since a batch may be just one corner of the data.
    pilot_model: Model | None

    def read_batches(self, block_range: BlockRange) -> Iterator[tuple[tuple[int, int], Coreset]]:
        """Yield each batch after its position, which is its block's index and its first row in the block."""
        for index, block in block_range:
            rows = block.drop_zero_weights()
            if not len(rows):
                continue
            n_batches = math.ceil(len(rows) / self.batch_size)
            for span, batch in rows.tiles(math.ceil(len(rows) / n_batches)):
                yield (
                    (index, span.start),
                    Coreset.from_rows(self.preparation.transform_rows(batch), batch.weights),
                )

    def reduce_to_medoids(
        self, points: Coreset, start: Model | None, *position: int
    ) -> tuple[Coreset, Model | None]:
        """Cluster the points, and return their medoids and the model. `position` keys the randomness."""
        check_stopped()
        model = self.learner.fit_interim(points, start, *position, representative=False)
        if model is None:  # There are fewer distinct points than clusters.
            return points.merge_duplicates(), start
        return _find_medoids(points, model), model


class MedoidStreaming(Streaming):
    """The published form of a streaming strategy, which `--prototypes medoids` selects."""

    prototypes = "medoids"
    representative = False
    clusters_in_tasks = True
    clusters_while_reading = True

    @abstractmethod
    def run_pass(self, scan: Scan, clusterer: BatchClusterer, draw: Draw) -> MedoidPassResult:
        """Reduce all the rows to medoids, and draw the calibration rows on the way."""

    def fit_stream(self, fitting: Fitting, learner: Learner, preparation: Preparation) -> StreamedFit:
        scan, plan = fitting.scan, fitting.plan
        pilot = fitting.prepare_pilot()[1]
        pilot = pilot[:: math.ceil(len(pilot) / self.count_core_points(plan))]

        notes = Notes()
        min_clusters, max_clusters = learner.n_clusters
        if min_clusters < max_clusters:  # k medoids cannot tell whether k is right, so the pilot decides.
            k, notes = learner.count_clusters(
                scan, pilot.scale_weights(scan.source.layout.n_rows / len(pilot))
            )
            learner = replace(learner, n_clusters=(k, k))
        pilot_model = scan.once(
            "pilot model", lambda: learner.fit_interim(pilot, None, stages=DriverStages(scan))
        )

        clusterer = BatchClusterer(preparation, learner, plan.batch_size, pilot_model)
        draw = make_calibration_draw(scan, plan.seed, preparation)
        points, start, rows = self.run_pass(scan, clusterer, draw)
        model = learner.fit_final(scan, points, start, representative=False)
        return model.noting(notes), points, rows

    def sizes(self, options: Options, defaults: DefaultSizes) -> tuple[int, int, int]:
        coreset_size = options.sample_size or defaults.coreset
        wanted_rows = max(_MEDOID_BATCH_ROWS, _MIN_ROWS_PER_MEDOID * options.cluster_range[0])
        batch_size = options.batch_size or min(defaults.coreset, wanted_rows)
        return coreset_size, batch_size, coreset_size

    def needs_pilot(self, plan: Plan) -> bool:
        return True

    def limit_clusters(self, plan: Plan) -> int:
        return plan.batch_size // _MIN_ROWS_PER_MEDOID

    def condense_earlier_rows(self, old: Fitted, rng: np.random.Generator) -> Coreset:
        return _find_medoids(old.summary, old.model)


def _find_medoids(data: Coreset, model: Model) -> Coreset:
    """Return each cluster's nearest point, weighted by Σ w u. No point serves two while others are free."""
    d2, u = model.evaluate(data.points)
    is_free = np.ones(len(data), bool)
    medoids = []
    for cluster_d2 in d2.T[: len(data)]:
        nearest = np.where(is_free, cluster_d2, np.inf).argmin() if is_free.any() else cluster_d2.argmin()
        medoids.append(nearest)
        is_free &= (data.points != data.points[nearest]).any(axis=1)
    weights = (data.weights @ u)[: len(medoids)]
    weights = weights * (data.weights.sum() / weights.sum())
    return Coreset.from_rows(data.points[medoids], np.maximum(weights, 1e-9 * data.weights.min()))
