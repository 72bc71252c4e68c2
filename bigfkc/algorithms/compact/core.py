"""The core for many clusters, and for balanced ones."""

from dataclasses import dataclass, replace

import numpy as np

from bigfkc.algorithms.compact.model import CompactModel, costs_of
from bigfkc.algorithms.compact.seeding import ENOUGH_POINTS, by_halving, by_merging
from bigfkc.algorithms.compact.ward import MOST_MERGED, tree_of
from bigfkc.model import Model
from bigfkc.neighbours.codebook import TABLE_COPIES, Codebook
from bigfkc.notes import Choice, Notes
from bigfkc.numerics.centring import Centring
from bigfkc.numerics.coreset import Coreset
from bigfkc.numerics.memberships import memberships
from bigfkc.protocol import Core, Problem
from bigfkc.stages import Stages
from bigfkc.values import Array

_FUZZIFIERS, _FIRM = (2.0, 1.5, 1.25, 1.1, 1.05, 1.02), 0.7


@dataclass(frozen=True)
class Compact(Core):
    """k-means, whose centres the `lloyd` strategy moves to the means of all the rows."""

    balanced: bool = False
    m: float | None = None

    @property
    def name(self) -> str:
        return "k-means"

    @property
    def sample_size(self) -> int:
        return 100_000

    def fit(self, problem: Problem, *, start: Model | None, rng: np.random.Generator) -> Model:
        frame, k = Centring.of(problem.points), problem.n_clusters
        sample = replace(problem.data, points=frame(problem.points)).merged()
        return self.model(frame, self.seeded(sample, k, rng, problem.stages), np.ones(k), sample.points)

    def memory(self, n_points: int, n_features: int, n_clusters: int) -> int:
        """The centres in float64 or as a table in the making, or one cell's points and their pairs."""
        cell = min(n_points, MOST_MERGED * max(1, n_points // (4 * n_clusters)))
        copies = 4 + TABLE_COPIES * (self.balanced and n_points >= ENOUGH_POINTS * n_clusters)
        merging = 8 * min(n_points, MOST_MERGED) ** 2 + 16 * cell * n_features
        return (600 if self.balanced else 200) * n_points + max(copies * 4 * n_clusters * n_features, merging)

    def seeded(self, sample: Coreset, n_clusters: int, rng: np.random.Generator, stages: Stages) -> Codebook:
        return (by_halving if self.balanced else by_merging)(sample, n_clusters, rng, stages)

    def model(self, frame: Centring, codebook: Codebook, weights: Array, points: Array) -> Model:
        model = CompactModel(frame, codebook, tree_of(codebook, weights), m=self.m or _FUZZIFIERS[0])
        if self.m:
            return model
        listed, d2 = codebook.nearest(points)
        costs = costs_of(d2, codebook.offsets[listed])
        m = next((m for m in _FUZZIFIERS if memberships(costs, m)[:, 0].mean() >= _FIRM), _FUZZIFIERS[-1])
        reason = f"the softest at which a row's own cluster has a membership of about {_FIRM}"
        return replace(model, m=m).noting(Notes((Choice("m", m, reason),)))
