"""Weighted kernel fuzzy c-means.

a_ij = w_j u_ij^m / Σ_h w_h u_ih^m
d²_ij = K_jj - 2 (K a_i)_j + a_iᵀ K a_i
u_ij ∝ (d²_ij)^(-1/(m-1))

MERGED algorithms.kernel_fcm.means: The update rule of kernel FCM: each centre is a weighted mean in the kernel's space.

MERGED algorithms.kernel_fcm.refinement: One step of kernel FCM over rows that come in parts, for centres that are linear in a feature map.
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
    def refinable(self) -> bool:
        return True

    def sums(self, model: Model, rows: Array, weights: Array) -> Array:
        return _refinement_sums(model, rows, weights)

    def refined(self, model: Model, sums: Array) -> Model:
        return _refine(model, sums)


_TILE_ROWS = 1024


def _refinement_sums(model: Model, rows: Array, weights: Array) -> Array:
    """Per cluster: Σ w u^m φ(x), then Σ w u^m."""
    assert isinstance(model, KernelModel)
    mass = weights[:, None] * model.memberships(rows) ** model.m
    tiles = [slice(first, first + _TILE_ROWS) for first in range(0, len(rows), _TILE_ROWS)]
    moments = sum(mass[tile].T @ model.centres.features(rows[tile]) for tile in tiles)
    return np.c_[moments, mass.sum(axis=0)]


def _refine(model: Model, sums: Array) -> Model:
    assert isinstance(model, KernelModel)
    means = sums[:, :-1] / np.maximum(sums[:, -1:], 1e-300)
    return replace(model, centres=model.centres.moved_to(means))
