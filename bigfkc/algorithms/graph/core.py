"""The default core: `kfcm` with the graph kernel."""

from dataclasses import dataclass, replace

import numpy as np

from bigfkc.algorithms.graph import extension, released  # noqa: F401  (`released` registers migrations)
from bigfkc.algorithms.graph.landmarks import AXES, WIDEST
from bigfkc.algorithms.graph.model import ConsensusModel, LandmarkModel
from bigfkc.algorithms.kernel_fcm.kfcm import KFCM
from bigfkc.model import Model
from bigfkc.notes import Choice, Notes
from bigfkc.numerics.groups import indicator
from bigfkc.protocol import Arrivals, Problem
from bigfkc.values import Array

_M = 2.0
_MOST_LEAVES = 3000


@dataclass(frozen=True, kw_only=True)
class GraphFCM(KFCM):
    kernels = ("graph",)

    @property
    def sample_size(self) -> int:
        return 100_000

    @property
    def chooses_n_clusters(self) -> bool:
        return True

    @property
    def accepted_hints(self) -> frozenset[str]:
        return frozenset({"known_labels"})

    def fit(self, problem: Problem, *, start: Model | None, rng: np.random.Generator) -> Model:
        if start and not problem.representative and start.n_clusters == problem.n_clusters:
            return start  # a part of the data is no ground for another graph
        from bigfkc.algorithms.graph.method import fit_model  # SciPy is slow to import

        model = fit_model(problem, self.landmarks, rng)
        if self.m:
            return replace(model, m=self.m)
        return replace(model, m=_M).noting(Notes((Choice("m", _M, "it leaves the votes as they are"),)))

    def memory(self, n_points: int, n_features: int, n_clusters: int) -> int:
        width = n_features if n_features <= WIDEST else AXES
        points_and_copies, neighbours_and_edges = 12 * width * n_points, 900 * n_points
        projecting = min(16 * n_points * n_features, 2**26)
        links_of_leaves = 12 * min(n_points, max(2 * n_clusters, 1200)) ** 2
        links_of_clusters = 48 * min(n_points, n_clusters) ** 2
        largest_step = max(projecting, links_of_leaves + links_of_clusters, self._member_memory(n_points))
        return points_and_copies + neighbours_and_edges + largest_step + 2**23

    def task_memory(self, n_points: int, n_features: int) -> int:
        width = n_features if n_features <= WIDEST else AXES
        return self._member_memory(n_points) + n_points * (400 + 4 * width)

    def _member_memory(self, n_points: int) -> int:
        return max(7 * min(n_points, _MOST_LEAVES) ** 2, 500 * n_points) + 2**23

    def sums(self, model: Model, rows: Array, weights: Array) -> Array:
        """Per cluster: Σ w x over the rows that the landmarks give it, then Σ w."""
        assert isinstance(model, ConsensusModel)
        landmarks = model.landmarks
        labels = model.tree.labels[landmarks.leaves[landmarks.locate(rows).nearest[:, 0], 0]]
        shares = indicator(labels, weights / weights.max(), model.n_clusters).T
        return weights.max() * (shares @ np.c_[landmarks.projection.framed(rows), np.ones(len(rows))])

    def refined(self, model: Model, sums: Array) -> Model:
        """The graph is the sample's, but the clusters' means become those of all the rows."""
        assert isinstance(model, ConsensusModel)
        totals = sums[:, -1:]
        means = np.where(totals > 0, sums[:, :-1] / np.maximum(totals, 1e-300), model.means.centres)
        return replace(model, means=replace(model.means, centres=means.astype(np.float32)))

    def extends(self, model: Model) -> bool:
        return isinstance(model, LandmarkModel)

    def extended(self, model: Model, arrivals: Arrivals, rng: np.random.Generator) -> Model:
        assert isinstance(model, LandmarkModel)
        return extension.extended(model, arrivals, rng)
