"""Interval type-2 fuzzy c-means with multiple kernels: two fuzzifiers make each membership an interval.

    m₁ - 1 = (m - 1) / footprint,   m₂ - 1 = (m - 1) footprint
    lower_ij, upper_ij = the lesser and the greater of the memberships under m₁ and m₂
    [left_i, right_i] = the range of `fcmk`'s centre over all memberships within those bounds
    a_i = (left_i + right_i) / 2,   u_ij = (lower_ij + upper_ij) / 2

Distances and kernel weights are those of `fcmk`.

MERGED numerics.intervals: Weighted means whose weights are known only to lie in intervals.
"""

from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from bigfkc.algorithms.base import AboveOne, Solution
from bigfkc.algorithms.fcmk import FCMK, MultipleWidths
from bigfkc.algorithms.loop import Step, UpdateRule
from bigfkc.algorithms.mkfcm import InputMeans, Prototypes
from bigfkc.algorithms.parameter_search import Searching
from bigfkc.kernels.base import Centres
from bigfkc.kernels.classic import Gaussian
from bigfkc.model import Answer, KernelModel, Output
from bigfkc.notes import Notes
from bigfkc.numerics.lanes import compiled
from bigfkc.numerics.memberships import masses, memberships
from bigfkc.protocol import Problem
from bigfkc.values import Array


def bounds(d2: Array, m: float, footprint: float) -> tuple[Array, Array]:
    crisper, fuzzier = (memberships(d2, 1 + (m - 1) * factor) for factor in (1 / footprint, footprint))
    return np.minimum(crisper, fuzzier), np.maximum(crisper, fuzzier)


@dataclass(frozen=True, eq=False)
class Intervals(MultipleWidths):
    footprint: float

    def prototypes(self, u: Array, m: float, previous: Prototypes | None) -> Prototypes:
        mass = masses(u, self.weights, m)
        centres = previous or self.first(mass)
        shares = self.shares(self.sq_offsets(centres.positions), mass)
        left, right = self.ends(replace(centres, shares=shares), m)
        return replace(centres, positions=(left + right) / 2, shares=shares)

    def memberships(self, d2: Array, m: float, previous: Array) -> Array:
        return np.add(*bounds(d2, m, self.footprint)) / 2

    def ends(self, centres: Prototypes, m: float) -> tuple[Array, Array]:
        """The least and the greatest position of each centre along each feature."""
        r = self.sq_offsets(centres.positions)
        pull = self.slopes(centres, r) * (self.weights / self.weights.max())[:, None]
        lower, upper = (
            np.ascontiguousarray((pull * u**m).T) for u in bounds(centres.gaps(r), m, self.footprint)
        )
        left, right = (
            np.array(
                [
                    extreme_mean(self.points, *each)
                    for each in zip(below, above, centres.positions, strict=True)
                ]
            )
            for below, above in ((upper, lower), (lower, upper))
        )
        return left, right


@dataclass(frozen=True, eq=False)
class IntervalModel(KernelModel, name="interval-model"):
    footprint: float

    def membership_bounds(self, rows: Array) -> tuple[Array, Array]:
        """The lower and the upper memberships, each of shape (n_rows, n_clusters)."""
        return bounds(self.sq_distances(rows), self.m, self.footprint)

    def evaluate(self, rows: Array) -> tuple[Array, Array]:
        said = self.answer(rows)
        return said.sq_distances, said.memberships

    @property
    def outputs(self) -> tuple[Output, ...]:
        return Output("lower_memberships", per_cluster=True), Output("upper_memberships", per_cluster=True)

    def answer(self, rows: Array) -> Answer:
        d2 = self.sq_distances(rows)
        lower, upper = bounds(d2, self.m, self.footprint)
        return Answer(d2, (lower + upper) / 2, {"lower_memberships": lower, "upper_memberships": upper})


@dataclass(frozen=True, kw_only=True)
class IT2MKFCM(Searching[Prototypes], FCMK):
    algorithm = "it2-mkfcm"
    genes: ClassVar = {"footprint": (1.05, 3.0), "spacing": (1.2, 4.0)}

    footprint: AboveOne = 1.5

    @property
    def sample_size(self) -> int:
        return 4000

    def rule(self, kernel: Gaussian, problem: Problem, rng: np.random.Generator) -> UpdateRule[Prototypes]:
        return Intervals.of(kernel, problem, self.ratios, footprint=self.footprint)

    def centres(self, rule: InputMeans, step: Step[Prototypes]) -> tuple[Centres, Notes]:
        assert isinstance(rule, Intervals)
        centres, notes = super().centres(rule, step)
        left, right = rule.ends(step.prototypes, step.m)
        learned = {
            "fuzzifiers": 1 + (step.m - 1) * self.footprint ** np.array([-1, 1]),
            "centre_intervals": (right - left).astype(np.float64) * rule.frame.unit,
        }
        return centres, notes + Notes(learned=learned)

    def model(self, solution: Solution[Prototypes], centres: Centres) -> KernelModel:
        return IntervalModel(solution.kernel, centres, self.footprint, m=solution.step.m)


_MOST_ROUNDS = 12


@compiled
def extreme_mean(rows: Array, below: Array, above: Array, start: Array) -> Array:
    """Karnik and Mendel's iteration, on each feature: the mean c of the rows, when a row weighs `below` if it
    lies below c and `above` if not. With the larger weights below it is the least possible mean.
    """
    mean = start.astype(np.float32)
    for _ in range(_MOST_ROUNDS):
        moment, mass = np.zeros(len(mean)), np.zeros(len(mean))
        for j in range(len(rows)):
            low, high = below[j], above[j]
            for p in range(len(mean)):
                offset = rows[j, p] - mean[p]
                weight = low if offset < 0 else high
                moment[p] += weight * offset
                mass[p] += weight
        largest = 0.0
        for p in range(len(mean)):
            shift = moment[p] / max(mass[p], 1e-300)
            mean[p] += shift
            largest = max(largest, abs(shift))
        if largest < 1e-5:  # in frame units, where a typical point lies one unit from the middle
            break
    return mean
