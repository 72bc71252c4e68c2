"""Weighted kernel fuzzy c-means.

a_ij = w_j u_ij^m / Σ_h w_h u_ih^m
d²_ij = K_jj - 2 (K a_i)_j + a_iᵀ K a_i
u_ij ∝ (d²_ij)^(-1/(m-1))
"""

from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from bigfkc.algorithms.base import KernelCore
from bigfkc.algorithms.kernel_fcm import refinement, sweep
from bigfkc.algorithms.loop import Step, UpdateRule
from bigfkc.kernels.base import Centres, Kernel, Space
from bigfkc.kernels.catalogue import KERNELS
from bigfkc.model import Model
from bigfkc.notes import Notes
from bigfkc.numerics.memberships import masses
from bigfkc.protocol import Problem
from bigfkc.values import Array


@dataclass(frozen=True, eq=False)
class KernelMeans(UpdateRule[Array]):
    space: Space
    weights: Array

    def prototypes(self, u: Array, m: float, previous: Array | None) -> Array:
        return self.space.centres(masses(u, self.weights, m))

    def sq_distances(self, prototypes: Array) -> Array:
        return self.space.sq_distances(prototypes)

    def to_points(self, indices: Array) -> Array:
        return self.space.to_points(indices)

    def subset(self, indices: Array, weights: Array) -> Self | None:
        if not self.space.portable_centres:
            return None
        return replace(self, space=self.space.subset(indices), weights=weights)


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
        if problem.cluster_range is None:
            return super().fit(problem, start=start, rng=rng)
        return sweep.best_of_range(problem, lambda fixed: self.fit(fixed, start=start, rng=deepcopy(rng)))

    @property
    def refinable(self) -> bool:
        return True

    def sums(self, model: Model, rows: Array, weights: Array) -> Array:
        return refinement.sums(model, rows, weights)

    def refined(self, model: Model, sums: Array) -> Model:
        return refinement.refined(model, sums)
