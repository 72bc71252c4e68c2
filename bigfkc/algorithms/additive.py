"""The additive fuzzy model in kernel space: memberships are the proportions of a blend of the clusters.

    K_jk ≈ Σ_ih u_ij B_ih u_hk,   B_ih = ⟨c_i, c_h⟩ the similarity that clusters i and h contribute
    u_j = argmin |φ(x_j) - Σ_i u_ij c_i|²,   u ≥ 0, Σ_i u_ij = 1
    c_i = Σ_j w_j u_ij^m φ(x_j) / Σ_j w_j u_ij^m

Least-squares centres would drift apart without limit, so weighted means are used. It starts from kernel FCM.
"""

from dataclasses import dataclass, replace

import numpy as np

from bigfkc.algorithms.base import Solution
from bigfkc.algorithms.kfcm import KernelMeansCore, KernelMeansRule
from bigfkc.kernels.base import Centres
from bigfkc.model import KernelModel, Model
from bigfkc.notes import Choice, Notes
from bigfkc.numerics.distances import sq_norms
from bigfkc.numerics.lanes import compiled
from bigfkc.numerics.memberships import compute_masses
from bigfkc.protocol import Problem
from bigfkc.values import Array

_DEFAULT_M = 3.0
_UNIT_TOLERANCE = 1e-4  # A unit row's squared length may differ from 1 by this much.
_MAX_MOVES = 200
_SLOPE_TOLERANCE = 1e-5  # This is a share of the mean squared distance between centres.


@dataclass(frozen=True, eq=False)
class BlendRule(KernelMeansRule):
    def memberships(self, d2: Array, m: float, previous: Array) -> Array:
        return _find_nearest_blends(d2, self.sq_distances_between_centres(d2, previous, m))

    def objective(self, d2: Array, u: Array, m: float) -> float:
        residuals = np.einsum("ji,ji->j", u, d2 - u @ self.sq_distances_between_centres(d2, u, m) / 2)
        return float(np.average(residuals, weights=self.weights))

    def sq_distances_between_centres(self, d2: Array, u: Array, m: float) -> Array:
        """Derive the squared distances between the centres of `u` from the points' distances to them."""
        means = compute_masses(u, self.weights, m).T.astype(np.float64) @ d2
        excess = means - np.diagonal(means)[:, None]
        return np.maximum(excess + excess.T, 0) / 2


@dataclass(frozen=True, eq=False)
class BlendModel(KernelModel, name="blend-model"):
    between: Array  # (n_clusters, n_clusters): the squared distances between the centres

    def evaluate(self, rows: Array) -> tuple[Array, Array]:
        d2 = self.centres.sq_distances(rows)
        return self._in_kernel_units(d2), _find_nearest_blends(d2, self.between)


@dataclass(frozen=True, kw_only=True)
class Additive(KernelMeansCore):
    algorithm = "additive"
    kernels = ("rbf", "laplacian", "linear", "cosine")

    @property
    def sample_size(self) -> int:
        return 10_000

    def fit(self, problem: Problem, *, start: Model | None, rng: np.random.Generator) -> Model:
        if self.kernel or self.gamma or not _has_unit_rows(problem):
            return super().fit(problem, start=start, rng=rng)
        model = replace(self, kernel="cosine").fit(problem, start=start, rng=rng)
        choice = Choice("kernel", "cosine", "the rows have unit length, so they are unmixed as directions")
        return model if choice in model.notes.choices else model.noting(Notes((choice,)))

    def find_solution(
        self, problem: Problem, start: Model | None, rng: np.random.Generator
    ) -> Solution[Array]:
        # Here m only shapes the centres, so the starting fit chooses its own m, which may be crisper.
        fuzzy = KernelMeansCore.find_solution(replace(self, m=None), problem, start, rng)
        fuzzy = replace(fuzzy, step=replace(fuzzy.step, m=self.m or _DEFAULT_M))
        rule = BlendRule(fuzzy.rule.space, fuzzy.rule.weights)
        return fuzzy.continue_with(rule, self.max_iterations, self.tolerance)

    def finish_fit(
        self, solution: Solution[Array], problem: Problem, rng: np.random.Generator
    ) -> KernelModel:
        # Under a linear kernel the end members are the centres. Otherwise they are means of the same rows.
        mass = compute_masses(solution.step.u, problem.weights, solution.step.m).astype(np.float64)
        end_members = np.einsum("ji,jq->iq", mass / np.maximum(mass.sum(axis=0), 1e-30), problem.points)
        model = super().finish_fit(solution, problem, rng)
        return model.noting(Notes(learned={"end_members": end_members}))

    def build_model(self, solution: Solution[Array], centres: Centres) -> KernelModel:
        step = solution.step
        between = solution.rule.sq_distances_between_centres(step.d2, step.u, step.m)
        notes = Notes(learned={"centre_distances": np.sqrt(between * centres.sq_unit)})
        return BlendModel(solution.kernel, centres, between, m=step.m, notes=notes)


def _has_unit_rows(problem: Problem) -> bool:
    """Return whether the rows have unit length. A point that averages such rows is shorter by its scatter."""
    sq_lengths = sq_norms(problem.points)
    scatter = problem.data.scatter[sq_lengths > 0]
    sq_lengths = sq_lengths[sq_lengths > 0]
    is_unit = (sq_lengths < 1 + _UNIT_TOLERANCE) & (sq_lengths + scatter > 1 - _UNIT_TOLERANCE)
    return bool(is_unit.any() and is_unit.all())


@compiled
def _find_nearest_blends(d2: Array, between: Array) -> Array:
    """Return, for each row, the u ≥ 0 with Σ u = 1 that minimises |x - Σ u_i c_i|² = u·d2 - uᵀ between u / 2.

    `d2` (n_rows, n_clusters) and `between` (n_clusters, n_clusters) are squared distances to and between the
    centres. Starting from the nearest centre, each move shifts the best amount from one centre to another.
    """
    u = np.zeros(d2.shape, np.float32)
    slope = np.empty(d2.shape[1])
    tolerance = _SLOPE_TOLERANCE * between.mean()
    for row in range(len(d2)):
        nearest = d2[row].argmin()
        u[row, nearest] = 1
        for i in range(len(slope)):
            slope[i] = d2[row, i] - between[nearest, i]
        for _ in range(_MAX_MOVES):
            receiver = donor = int(slope.argmin())
            gain = amount = 0.0
            for i in range(len(slope)):
                drop = slope[i] - slope[receiver]
                if u[row, i] > 0 and drop > tolerance:
                    transfer = min(np.float64(u[row, i]), drop / max(2 * between[receiver, i], 1e-300))
                    if transfer * drop > gain:
                        donor, gain, amount = i, transfer * drop, transfer
            if donor == receiver:
                break
            u[row, donor] -= amount
            u[row, receiver] += amount
            for i in range(len(slope)):
                slope[i] -= amount * (between[receiver, i] - between[donor, i])
    return u
