"""What WKFCA and the adaptive distances share: a kernel for each feature, weighted by each cluster.

    δ_ijp = 2 - 2 K_p(x_jp, a_ip) + smoothing
    d²_ij = Σ_p factor_ip δ_ijp
    a_ip = Σ_j w_j u_ij^m K_p x_jp / Σ_j w_j u_ij^m K_p

The factors follow from the dispersions D_ip = Σ_j w_j u_ij^m δ_ijp, by each core's own rule. Without the
smoothing, a feature that happens to be constant within a cluster would take all of that cluster's weight.
"""

from abc import abstractmethod
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from bigfkc.algorithms.base import KernelCore, Positive
from bigfkc.algorithms.loop import Step, UpdateRule
from bigfkc.kernels.base import Centres, Kernel
from bigfkc.kernels.featurewise import Featurewise, WeightedFeatures, affinities
from bigfkc.notes import Notes
from bigfkc.numerics.memberships import masses
from bigfkc.numerics.tiles import by_tiles
from bigfkc.protocol import Problem
from bigfkc.values import Array

_WILD = 10.0  # in kernel widths; a first mean is taken of rows drawn in to this


@dataclass(frozen=True, eq=False)
class WeightedMeans(UpdateRule[WeightedFeatures]):
    core: "FeatureWeighting"
    kernel: Featurewise
    points: Array  # scaled
    weights: Array

    def prototypes(self, u: Array, m: float, previous: WeightedFeatures | None) -> WeightedFeatures:
        mass = np.ascontiguousarray(masses(u, self.weights, m).T)
        positions = previous.positions.copy() if previous else mass @ np.clip(self.points, -_WILD, _WILD)
        closeness = np.empty(positions.shape)
        for i, position in enumerate(positions):
            offsets = self.points - position
            values = affinities(offsets)
            closeness[i] = mass[i] @ values
            position += mass[i] @ np.multiply(values, offsets, out=values) / np.maximum(closeness[i], 1e-12)
        varying = self.kernel.scales > 0
        factors = np.zeros(positions.shape, np.float32)
        if varying.any():
            dispersions = np.maximum(2 - 2 * closeness[:, varying], 0) + self.core.smoothing
            factors[:, varying] = self.core.factors(dispersions)
        return WeightedFeatures(self.kernel, positions, factors, self.core.smoothing)

    def sq_distances(self, prototypes: WeightedFeatures) -> Array:
        return by_tiles(prototypes.from_scaled, self.points)

    def to_points(self, indices: Array) -> Array:
        seeds = self.points[indices]
        return self.sq_distances(WeightedFeatures(self.kernel, seeds, np.ones_like(seeds), 0.0))

    def subset(self, indices: Array, weights: Array) -> Self | None:
        return replace(self, points=self.points[indices], weights=weights)


@dataclass(frozen=True, kw_only=True)
class FeatureWeighting(KernelCore[WeightedFeatures]):
    smoothing: Positive = 0.25  # a feature's δ averages about 0.6 over all the rows

    @abstractmethod
    def factors(self, dispersions: Array) -> Array:
        """Shape (n_clusters, n_features), as `dispersions`."""

    def feature_weights(self, factors: Array) -> Array:
        return factors

    @property
    def kernel_type(self) -> type[Kernel]:
        return Featurewise

    @property
    def sample_size(self) -> int:
        return 5000

    def memory(self, n_points: int, n_features: int, n_clusters: int) -> int:
        return 2**22 + super().memory(n_points, n_features, n_clusters) + 20 * n_points * n_features

    def rule(self, kernel: Featurewise, problem: Problem, rng: np.random.Generator) -> WeightedMeans:
        return WeightedMeans(self, kernel, kernel.features(problem.points), problem.weights)

    def centres(self, rule: WeightedMeans, step: Step[WeightedFeatures]) -> tuple[Centres, Notes]:
        weights = self.feature_weights(step.prototypes.factors.astype(np.float64))
        return step.prototypes, Notes(learned={"feature_weights": weights})
