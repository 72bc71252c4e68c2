"""Kernel intuitionistic fuzzy c-means: a row that hesitates about a cluster weighs more in its centre.

ν_ij = (1 - u_ij^α)^(1/α)   non-membership, by Yager's complement
π_ij = 1 - u_ij - ν_ij      hesitation
a_ij ∝ w_j (u_ij + π_ij)^m
"""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from bigfkc.algorithms.base import Share, Solution
from bigfkc.algorithms.kfcm import KernelMeansRule
from bigfkc.algorithms.loop import Step
from bigfkc.algorithms.parameter_search import SearchingCore
from bigfkc.kernels.base import Centres, Kernel
from bigfkc.model import Answer, KernelModel, Output
from bigfkc.notes import Notes
from bigfkc.numerics.memberships import compute_masses
from bigfkc.protocol import Problem
from bigfkc.values import Array


def _hesitation(u: Array, alpha: float) -> Array:
    return np.maximum(1 - u - np.maximum(1 - u**alpha, 0) ** (1 / alpha), 0)


@dataclass(frozen=True, eq=False)
class IntuitionisticRule(KernelMeansRule):
    alpha: float

    def prototypes(self, u: Array, m: float, previous: Array | None) -> Array:
        return super().prototypes(u + _hesitation(u, self.alpha), m, previous)


@dataclass(frozen=True, eq=False)
class IntuitionisticModel(KernelModel, name="intuitionistic-model"):
    alpha: float

    def hesitations(self, rows: Array) -> Array:
        """Return 1 - membership - non-membership, of shape (n_rows, n_clusters)."""
        return _hesitation(self.memberships(rows), self.alpha)

    @property
    def outputs(self) -> tuple[Output, ...]:
        return (Output("hesitations", per_cluster=True),)

    def answer(self, rows: Array) -> Answer:
        d2, u = self.evaluate(rows)
        return Answer(d2, u, {"hesitations": _hesitation(u, self.alpha)})


@dataclass(frozen=True, kw_only=True)
class KIFCM(SearchingCore[Array]):
    algorithm = "kifcm"
    kernels = ("rbf", "laplacian")
    genes: ClassVar = {"alpha": (0.5, 1.0)}

    alpha: Share = 0.85  # At 1 there is no hesitation.

    def build_rule(self, kernel: Kernel, problem: Problem, rng: np.random.Generator) -> IntuitionisticRule:
        space = kernel.build_space(problem.data, self.kernel_settings(problem.n_clusters), rng)
        return IntuitionisticRule(space, problem.weights, self.alpha)

    def build_centres(self, rule: IntuitionisticRule, step: Step[Array]) -> tuple[Centres, Notes]:
        mean = np.einsum("ji,ji->i", compute_masses(step.u, rule.weights, 1), _hesitation(step.u, self.alpha))
        return rule.space.extend_centres(step.prototypes), Notes(learned={"mean_hesitations": mean})

    def build_model(self, solution: Solution[Array], centres: Centres) -> KernelModel:
        return IntuitionisticModel(solution.kernel, centres, self.alpha, m=solution.step.m)
