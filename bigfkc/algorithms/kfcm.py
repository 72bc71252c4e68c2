"""Weighted kernel fuzzy c-means.

a_ij = w_j u_ij^m / Σ_h w_h u_ih^m
d²_ij = K_jj - 2 (K a_i)_j + a_iᵀ K a_i
u_ij ∝ (d²_ij)^(-1/(m-1))
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from bigfkc.algorithms.base import KernelCore
from bigfkc.algorithms.loop import Step, UpdateRule
from bigfkc.kernels.base import Centres, Kernel, Space
from bigfkc.kernels.classic import KERNELS
from bigfkc.model import KernelModel, Model
from bigfkc.notes import Notes
from bigfkc.numerics.memberships import compute_masses
from bigfkc.protocol import Problem
from bigfkc.values import Array

_TILE_ROWS = 1024


@dataclass(frozen=True, eq=False)
class KernelMeansRule(UpdateRule[Array]):
    """The update rule of kernel FCM, in which each centre is a weighted mean in the kernel's space."""

    space: Space
    weights: Array

    def prototypes(self, u: Array, m: float, previous: Array | None) -> Array:
        return self.space.centres(compute_masses(u, self.weights, m))

    def sq_distances(self, prototypes: Array) -> Array:
        return self.space.sq_distances(prototypes)

    def sq_distances_to(self, indices: Array) -> Array:
        return self.space.sq_distances_to(indices)

    def subset(self, indices: Array, weights: Array) -> Self | None:
        if not self.space.has_portable_centres:
            return None
        return replace(self, space=self.space.subset(indices), weights=weights)


@dataclass(frozen=True, kw_only=True)
class KernelMeansCore(KernelCore[Array]):
    """A core that runs kernel FCM, or starts from it."""

    def build_rule(self, kernel: Kernel, problem: Problem, rng: np.random.Generator) -> UpdateRule[Array]:
        space = kernel.build_space(problem.data, self.kernel_settings(problem.n_clusters), rng)
        return KernelMeansRule(space, problem.weights)

    def build_centres(self, rule: KernelMeansRule, step: Step[Array]) -> tuple[Centres, Notes]:
        return rule.space.extend_centres(step.prototypes), Notes()


@dataclass(frozen=True, kw_only=True)
class KFCM(KernelMeansCore):
    """Kernel FCM. Its centres are linear in a feature map, so it can take a step over rows in parts."""

    algorithm = "kfcm"
    kernels = tuple(KERNELS)

    @property
    def refinable(self) -> bool:
        return True

    def sums(self, model: Model, rows: Array, weights: Array) -> Array:
        """Return Σ w u^m φ(x) for each cluster, with Σ w u^m in a last column."""
        assert isinstance(model, KernelModel)
        mass = weights[:, None] * model.memberships(rows) ** model.m
        tiles = [slice(first, first + _TILE_ROWS) for first in range(0, len(rows), _TILE_ROWS)]
        moments = sum(mass[tile].T @ model.centres.features(rows[tile]) for tile in tiles)
        return np.c_[moments, mass.sum(axis=0)]

    def refine(self, model: Model, sums: Array) -> Model:
        assert isinstance(model, KernelModel)
        means = sums[:, :-1] / np.maximum(sums[:, -1:], 1e-300)
        return replace(model, centres=model.centres.move_to(means))
