"""Kernel possibilistic c-means: a row's typicality of one cluster does not depend on the others.

    J = Σ_ij w_j [t_ij^m d²_ij + η_i (1 - t_ij)^m],   d²_ij = 2 - 2 K(x_j, a_i)
    t_ij = 1 / (1 + (d²_ij / η_i)^(1/(m-1)))

It starts from `mkfcm`, whose mean d² within cluster i, times `reach`, is η_i.
"""

from dataclasses import dataclass, replace

import numpy as np

from bigfkc.algorithms.base import Positive, Solution
from bigfkc.algorithms.loop import Step
from bigfkc.algorithms.mkfcm import MKFCM, InputMeans, Prototypes
from bigfkc.kernels.base import Centres
from bigfkc.model import Answer, KernelModel, Model, Output
from bigfkc.notes import Notes
from bigfkc.numerics.distances import sq_differences
from bigfkc.numerics.memberships import masses
from bigfkc.protocol import Problem
from bigfkc.values import Array

_LEAST_ETA = 1e-9  # for a cluster of identical rows
_CONVERGED = 0.25  # two centres have run together when their squared distance shrinks to this share


def log_typicalities(d2: Array, eta: Array, m: float) -> Array:
    odds_against = np.log(np.maximum(d2, 1e-30) / eta.astype(d2.dtype)) / (m - 1)
    return -np.maximum(odds_against, 0) - np.log1p(np.exp(-np.abs(odds_against)))


@dataclass(frozen=True, eq=False)
class Possibilistic(InputMeans):
    eta: Array

    def memberships(self, d2: Array, m: float, previous: Array) -> Array:
        return np.exp(log_typicalities(d2, self.eta, m))

    def objective(self, d2: Array, u: Array, m: float) -> float:
        return super().objective(d2, u, m) + float(np.average((1 - u) ** m @ self.eta, weights=self.weights))


@dataclass(frozen=True, eq=False)
class PossibilisticModel(KernelModel, name="possibilistic-model"):
    eta: Array

    def typicalities(self, rows: Array) -> Array:
        """Shape (n_rows, n_clusters), each from 0 to 1. An outlier's are all low."""
        return np.exp(log_typicalities(self.sq_distances(rows), self.eta, self.m))

    def evaluate(self, rows: Array) -> tuple[Array, Array]:
        d2 = self.sq_distances(rows)
        logs = log_typicalities(d2, self.eta, self.m)
        relative = np.exp(logs - logs.max(axis=1, keepdims=True))
        return d2, relative / relative.sum(axis=1, keepdims=True)

    @property
    def outputs(self) -> tuple[Output, ...]:
        return (Output("typicalities", per_cluster=True),)

    def answer(self, rows: Array) -> Answer:
        d2, u = self.evaluate(rows)
        return Answer(d2, u, {"typicalities": np.exp(log_typicalities(d2, self.eta, self.m))})


@dataclass(frozen=True, kw_only=True)
class KPCM(MKFCM):
    algorithm = "kpcm"

    reach: Positive = 2.0  # typicality is 1/2 where d² is this multiple of the cluster's mean

    def solved(self, problem: Problem, start: Model | None, rng: np.random.Generator) -> Solution[Prototypes]:
        fuzzy = super().solved(problem, start, rng)
        step = fuzzy.step
        within = np.einsum("ji,ji->i", masses(step.u, problem.weights, step.m), step.d2, dtype=np.float64)
        rule = Possibilistic(**vars(fuzzy.rule), eta=np.maximum(self.reach * within, _LEAST_ETA))
        free = fuzzy.continued(rule, self.max_iterations, self.tolerance)

        before, after = step.prototypes.positions, free.step.prototypes.positions
        held = np.sum(sq_differences(after, after) < _CONVERGED * sq_differences(before, before), axis=1) > 0
        if not held.any():
            return free
        centres = replace(step.prototypes, positions=np.where(held[:, None], before, after))
        t = rule.memberships(rule.sq_distances(centres), step.m, step.u)
        warning = (
            f"{held.sum()} of the {len(held)} possibilistic centres ran together, as they do when clusters "
            "overlap, so they were put back at their fuzzy positions."
        )
        notes = free.notes + Notes(warnings=(warning,))
        return replace(free, step=replace(free.step, prototypes=centres, u=t), notes=notes)

    def centres(self, rule: InputMeans, step: Step[Prototypes]) -> tuple[Centres, Notes]:
        assert isinstance(rule, Possibilistic)
        centres, notes = super().centres(rule, step)
        atypical = np.average(step.u.max(axis=1) < 0.1, weights=rule.weights)
        mean = np.einsum("ji,ji->i", masses(step.u, rule.weights, 1), step.u)
        learned = {"eta": rule.eta, "mean_typicalities": mean, "atypical_share": np.array([atypical])}
        return centres, notes + Notes(learned=learned)

    def model(self, solution: Solution[Prototypes], centres: Centres) -> KernelModel:
        return PossibilisticModel(solution.kernel, centres, solution.rule.eta, m=solution.step.m)
