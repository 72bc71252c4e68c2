"""Interval type-2 fuzzy c-means with multiple kernels: two fuzzifiers make each membership an interval.

    m₁ - 1 = (m - 1) / footprint,   m₂ - 1 = (m - 1) footprint
    lower_ij, upper_ij = the lesser and the greater of the memberships under m₁ and m₂
    [left_i, right_i] = the range of `fcmk`'s centre over all memberships within those bounds
    c_i = (left_i + right_i) / 2,   u_ij = (lower_ij + upper_ij) / 2

Distances and kernel weights are those of `fcmk`.
"""

from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from bigfkc.algorithms.base import AboveOne, Solution
from bigfkc.algorithms.fcmk import FCMK, MultipleWidthsRule
from bigfkc.algorithms.loop import Step, UpdateRule
from bigfkc.algorithms.mkfcm import InputCentres, InputMeansRule
from bigfkc.algorithms.parameter_search import SearchingCore
from bigfkc.kernels.base import Centres
from bigfkc.kernels.classic import Gaussian
from bigfkc.model import Answer, KernelModel, Output
from bigfkc.notes import Notes
from bigfkc.numerics.lanes import compiled
from bigfkc.numerics.memberships import compute_masses, memberships
from bigfkc.protocol import Problem
from bigfkc.values import Array

# These end Karnik and Mendel's iteration.
_MAX_ROUNDS = 12
_TOLERANCE = 1e-5  # This is in the frame's units, where a typical point lies one unit from the middle.


@dataclass(frozen=True, eq=False)
class IntervalRule(MultipleWidthsRule):
    footprint: float

    def prototypes(self, u: Array, m: float, previous: InputCentres | None) -> InputCentres:
        mass = compute_masses(u, self.weights, m)
        centres = previous or self.initialise_centres(mass)
        shares = self.fit_shares(self.input_sq_distances(centres.positions), mass)
        left, right = self.centre_bounds(replace(centres, shares=shares), m)
        return replace(centres, positions=(left + right) / 2, shares=shares)

    def memberships(self, d2: Array, m: float, previous: Array) -> Array:
        return np.add(*_bound_memberships(d2, m, self.footprint)) / 2

    def centre_bounds(self, centres: InputCentres, m: float) -> tuple[Array, Array]:
        """Return the least and the greatest position of each centre along each feature."""
        r = self.input_sq_distances(centres.positions)
        pull = self.slopes(centres, r) * (self.weights / self.weights.max())[:, None]
        lower, upper = (
            np.ascontiguousarray((pull * u**m).T)
            for u in _bound_memberships(centres.apply_kernels(r), m, self.footprint)
        )
        left, right = [], []
        for low, high, position in zip(lower, upper, centres.positions, strict=True):
            left.append(extreme_mean(self.points, high, low, position))
            right.append(extreme_mean(self.points, low, high, position))
        return np.array(left), np.array(right)


@dataclass(frozen=True, eq=False)
class IntervalModel(KernelModel, name="interval-model"):
    footprint: float

    def membership_bounds(self, rows: Array) -> tuple[Array, Array]:
        """Return the lower and the upper memberships, each of shape (n_rows, n_clusters)."""
        return _bound_memberships(self.sq_distances(rows), self.m, self.footprint)

    def evaluate(self, rows: Array) -> tuple[Array, Array]:
        answer = self.answer(rows)
        return answer.sq_distances, answer.memberships

    @property
    def outputs(self) -> tuple[Output, ...]:
        return Output("lower_memberships", per_cluster=True), Output("upper_memberships", per_cluster=True)

    def answer(self, rows: Array) -> Answer:
        d2 = self.sq_distances(rows)
        lower, upper = _bound_memberships(d2, self.m, self.footprint)
        return Answer(d2, (lower + upper) / 2, {"lower_memberships": lower, "upper_memberships": upper})


@dataclass(frozen=True, kw_only=True)
class IT2MKFCM(SearchingCore[InputCentres], FCMK):
    algorithm = "it2-mkfcm"
    genes: ClassVar = {"footprint": (1.05, 3.0), "spacing": (1.2, 4.0)}

    footprint: AboveOne = 1.5

    @property
    def sample_size(self) -> int:
        return 4000

    def build_rule(
        self, kernel: Gaussian, problem: Problem, rng: np.random.Generator
    ) -> UpdateRule[InputCentres]:
        return IntervalRule.from_kernel(kernel, problem, self.gamma_ratios, footprint=self.footprint)

    def build_centres(self, rule: InputMeansRule, step: Step[InputCentres]) -> tuple[Centres, Notes]:
        assert isinstance(rule, IntervalRule)
        centres, notes = super().build_centres(rule, step)
        left, right = rule.centre_bounds(step.prototypes, step.m)
        learned = {
            "fuzzifiers": 1 + (step.m - 1) * self.footprint ** np.array([-1, 1]),
            "centre_intervals": (right - left).astype(np.float64) * rule.frame.unit,
        }
        return centres, notes + Notes(learned=learned)

    def build_model(self, solution: Solution[InputCentres], centres: Centres) -> KernelModel:
        return IntervalModel(solution.kernel, centres, self.footprint, m=solution.step.m)


def _bound_memberships(d2: Array, m: float, footprint: float) -> tuple[Array, Array]:
    """Return the lower and the upper memberships."""
    crisper, fuzzier = (memberships(d2, 1 + (m - 1) * factor) for factor in (1 / footprint, footprint))
    return np.minimum(crisper, fuzzier), np.maximum(crisper, fuzzier)


@compiled
def extreme_mean(rows: Array, below: Array, above: Array, start: Array) -> Array:
    """Run Karnik and Mendel's iteration on each feature, for weights that are only known to lie in intervals.

    Return the mean c of the rows, when a row weighs `below` if it lies below c, and `above` if not. This is
    the least possible mean if `below` holds the larger weights, and the greatest if `above` does.
    """
    mean = start.astype(np.float32)
    for _ in range(_MAX_ROUNDS):
        moment, mass = np.zeros(len(mean)), np.zeros(len(mean))
        for j in range(len(rows)):
            weight_below, weight_above = below[j], above[j]
            for p in range(len(mean)):
                offset = rows[j, p] - mean[p]
                weight = weight_below if offset < 0 else weight_above
                moment[p] += weight * offset
                mass[p] += weight
        max_shift = 0.0
        for p in range(len(mean)):
            shift = moment[p] / max(mass[p], 1e-300)
            mean[p] += shift
            max_shift = max(max_shift, abs(shift))
        if max_shift < _TOLERANCE:
            break
    return mean
