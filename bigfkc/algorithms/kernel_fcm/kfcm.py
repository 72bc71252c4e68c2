"""Weighted kernel fuzzy c-means.

a_ij = w_j u_ij^m / Σ_h w_h u_ih^m
d²_ij = K_jj - 2 (K a_i)_j + a_iᵀ K a_i
u_ij ∝ (d²_ij)^(-1/(m-1))
"""

from dataclasses import dataclass

import numpy as np

from bigfkc.algorithms.base import KernelCore
from bigfkc.algorithms.kernel_fcm import graph_extension, refinement
from bigfkc.algorithms.kernel_fcm.graph_model import GraphModel, iterated_points
from bigfkc.algorithms.kernel_fcm.means import KernelMeans
from bigfkc.algorithms.loop import Step, UpdateRule
from bigfkc.kernels.base import Centres, Kernel
from bigfkc.kernels.catalogue import KERNELS
from bigfkc.model import KernelModel, Model
from bigfkc.notes import Notes
from bigfkc.protocol import Arrivals, Problem
from bigfkc.values import Array


@dataclass(frozen=True, kw_only=True)
class MeansCore(KernelCore[Array]):
    """A core that runs kernel FCM, or starts from it."""

    def rule(self, kernel: Kernel, problem: Problem, rng: np.random.Generator) -> UpdateRule[Array]:
        return KernelMeans(kernel.space(problem.data, self.request(problem.n_clusters), rng), problem.weights)

    def centres(self, rule: KernelMeans, step: Step[Array]) -> tuple[Centres, Notes]:
        return rule.space.extended(step.prototypes), Notes()


@dataclass(frozen=True, kw_only=True)
class KFCM(MeansCore):
    algorithm = "kfcm"
    kernels = tuple(KERNELS)

    @property
    def chooses_n_clusters(self) -> bool:
        return self.kernel_name == "graph"

    def fit(self, problem: Problem, *, start: Model | None, rng: np.random.Generator) -> Model:
        if self.kernel_name != "graph" or (not problem.representative and isinstance(start, KernelModel)):
            return super().fit(problem, start=start, rng=rng)
        from bigfkc.algorithms.kernel_fcm.graph_fcm import fit_graph  # SciPy is slow to import

        return fit_graph(problem, self.m, self.landmarks, self.restarts(problem.n_clusters), rng)

    def memory(self, n_points: int, n_features: int, n_clusters: int) -> int:
        if self.kernel_name != "graph":
            return super().memory(n_points, n_features, n_clusters)
        iterated = min(n_points, iterated_points(n_clusters))
        kernel = self.kernel_type.memory(n_points, n_features, self.request(n_clusters))
        return kernel + 8 * 4 * iterated * (n_clusters + 2)

    @property
    def refinable(self) -> bool:
        return True

    def sums(self, model: Model, rows: Array, weights: Array) -> Array:
        return refinement.sums(model, rows, weights)

    def refined(self, model: Model, sums: Array) -> Model:
        return refinement.refined(model, sums)

    def extends(self, model: Model) -> bool:
        return isinstance(model, GraphModel)

    def extended(self, model: Model, arrivals: Arrivals, rng: np.random.Generator) -> Model:
        assert isinstance(model, GraphModel)
        return graph_extension.extended(model, arrivals, rng)
