"""Weighted kernel fuzzy c-means.

a_ij = w_j u_ij^m / Σ_h w_h u_ih^m
d²_ij = K_jj - 2 (K a_i)_j + a_iᵀ K a_i
u_ij ∝ (d²_ij)^(-1/(m-1))
"""

from dataclasses import dataclass

import numpy as np

from bigfkc.algorithms.base import KernelCore
from bigfkc.algorithms.kernel_fcm import refinement
from bigfkc.algorithms.kernel_fcm.means import KernelMeans
from bigfkc.algorithms.loop import Step, UpdateRule
from bigfkc.kernels.base import Centres, Kernel
from bigfkc.kernels.catalogue import KERNELS
from bigfkc.model import Model
from bigfkc.notes import Notes
from bigfkc.protocol import Problem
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
    def refinable(self) -> bool:
        return True

    def sums(self, model: Model, rows: Array, weights: Array) -> Array:
        return refinement.sums(model, rows, weights)

    def refined(self, model: Model, sums: Array) -> Model:
        return refinement.refined(model, sums)
