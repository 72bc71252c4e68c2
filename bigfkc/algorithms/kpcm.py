"""Kernel possibilistic c-means: a row's typicality of one cluster does not depend on the others.

    J = Σ_ij w_j [t_ij^m d²_ij + η_i (1 - t_ij)^m],   d²_ij = 2 - 2 K(x_j, c_i)
    t_ij = 1 / (1 + (d²_ij / η_i)^(1/(m-1)))

It starts from `mkfcm`, and η_i is `reach` times the mean d² within cluster i there.
"""

from dataclasses import dataclass, replace

import numpy as np

from bigfkc.algorithms.base import Positive, Solution
from bigfkc.algorithms.loop import Step
from bigfkc.algorithms.mkfcm import MKFCM, InputCentres, InputMeansRule
from bigfkc.kernels.base import Centres
from bigfkc.model import Answer, KernelModel, Model, Output
from bigfkc.notes import Notes
from bigfkc.numerics.distances import sq_differences
from bigfkc.numerics.memberships import compute_masses
from bigfkc.protocol import Problem
from bigfkc.values import Array

_MIN_ETA = 1e-9  # A cluster of identical rows would otherwise have 0.
_MERGED_RATIO = 0.25  # Two centres have run together when their squared distance shrinks to this share.
_MIN_TYPICALITY = 0.1  # A row is atypical if all its typicalities are below this.


def _log_typicalities(d2: Array, eta: Array, m: float) -> Array:
    log_odds_against = np.log(np.maximum(d2, 1e-30) / eta.astype(d2.dtype)) / (m - 1)
    return -np.maximum(log_odds_against, 0) - np.log1p(np.exp(-np.abs(log_odds_against)))


@dataclass(frozen=True, eq=False)
class PossibilisticRule(InputMeansRule):
    eta: Array

    def memberships(self, d2: Array, m: float, previous: Array) -> Array:
        return np.exp(_log_typicalities(d2, self.eta, m))

    def objective(self, d2: Array, u: Array, m: float) -> float:
        penalty = float(np.average((1 - u) ** m @ self.eta, weights=self.weights))
        return super().objective(d2, u, m) + penalty


@dataclass(frozen=True, eq=False)
class PossibilisticModel(KernelModel, name="possibilistic-model"):
    eta: Array

    def typicalities(self, rows: Array) -> Array:
        """Return typicalities from 0 to 1, of shape (n_rows, n_clusters). An outlier's are all low."""
        return np.exp(_log_typicalities(self.sq_distances(rows), self.eta, self.m))

    def evaluate(self, rows: Array) -> tuple[Array, Array]:
        d2 = self.sq_distances(rows)
        logs = _log_typicalities(d2, self.eta, self.m)
        relative = np.exp(logs - logs.max(axis=1, keepdims=True))
        return d2, relative / relative.sum(axis=1, keepdims=True)

    @property
    def outputs(self) -> tuple[Output, ...]:
        return (Output("typicalities", per_cluster=True),)

    def answer(self, rows: Array) -> Answer:
        d2, u = self.evaluate(rows)
        return Answer(d2, u, {"typicalities": np.exp(_log_typicalities(d2, self.eta, self.m))})


@dataclass(frozen=True, kw_only=True)
class KPCM(MKFCM):
    algorithm = "kpcm"

    reach: Positive = 2.0  # A typicality is 1/2 where d² is this multiple of the cluster's mean.

    def find_solution(
        self, problem: Problem, start: Model | None, rng: np.random.Generator
    ) -> Solution[InputCentres]:
        fuzzy = super().find_solution(problem, start, rng)
        step = fuzzy.step
        mean_d2 = np.einsum(
            "ji,ji->i", compute_masses(step.u, problem.weights, step.m), step.d2, dtype=np.float64
        )
        rule = PossibilisticRule(**vars(fuzzy.rule), eta=np.maximum(self.reach * mean_d2, _MIN_ETA))
        return _restore_merged_centres(fuzzy.continue_with(rule, self.max_iterations, self.tolerance), step)

    def build_centres(self, rule: InputMeansRule, step: Step[InputCentres]) -> tuple[Centres, Notes]:
        assert isinstance(rule, PossibilisticRule)
        centres, notes = super().build_centres(rule, step)
        atypical_share = np.average(step.u.max(axis=1) < _MIN_TYPICALITY, weights=rule.weights)
        mean = np.einsum("ji,ji->i", compute_masses(step.u, rule.weights, 1), step.u)
        learned = {"eta": rule.eta, "mean_typicalities": mean, "atypical_share": np.array([atypical_share])}
        return centres, notes + Notes(learned=learned)

    def build_model(self, solution: Solution[InputCentres], centres: Centres) -> KernelModel:
        return PossibilisticModel(solution.kernel, centres, solution.rule.eta, m=solution.step.m)


def _restore_merged_centres(
    solution: Solution[InputCentres], fuzzy: Step[InputCentres]
) -> Solution[InputCentres]:
    """Put any centres that have run together back at their fuzzy positions, with a warning."""
    before = fuzzy.prototypes.positions
    after = solution.step.prototypes.positions
    merged_pairs = sq_differences(after, after) < _MERGED_RATIO * sq_differences(before, before)
    is_merged = np.sum(merged_pairs, axis=1) > 0
    if not is_merged.any():
        return solution
    centres = replace(fuzzy.prototypes, positions=np.where(is_merged[:, None], before, after))
    typicalities = solution.rule.memberships(solution.rule.sq_distances(centres), fuzzy.m, fuzzy.u)
    warning = (
        f"{is_merged.sum()} of the {len(is_merged)} possibilistic centres ran together, as they do when "
        "clusters overlap, so they were put back at their fuzzy positions."
    )
    step = replace(solution.step, prototypes=centres, u=typicalities)
    return replace(solution, step=step, notes=solution.notes + Notes(warnings=(warning,)))
