"""The additive fuzzy model in kernel space: memberships are the proportions of a blend of the clusters.

    K_jk ≈ Σ_ih u_ij B_ih u_hk,   B_ih = ⟨c_i, c_h⟩ the similarity that clusters i and h contribute
    u_j = argmin |φ(x_j) - Σ_i u_ij c_i|²,   u ≥ 0, Σ_i u_ij = 1
    c_i = Σ_j w_j u_ij^m φ(x_j) / Σ_j w_j u_ij^m

Least-squares centres would drift apart without limit, so they are held to means. It starts from kernel FCM.

MERGED numerics.simplex: The blend of centres that lies nearest to a point.
"""

from dataclasses import dataclass, replace

import numpy as np

from bigfkc.algorithms.base import Solution
from bigfkc.algorithms.kfcm import KernelMeans, MeansCore
from bigfkc.kernels.base import Centres
from bigfkc.model import KernelModel, Model
from bigfkc.notes import Choice, Notes
from bigfkc.numerics.distances import sq_norms
from bigfkc.numerics.lanes import compiled
from bigfkc.numerics.memberships import masses
from bigfkc.protocol import Problem
from bigfkc.values import Array

_M = 3.0
_UNIT_TOLERANCE = 1e-4  # on a squared length


@dataclass(frozen=True, eq=False)
class Blends(KernelMeans):
    def memberships(self, d2: Array, m: float, previous: Array) -> Array:
        return nearest_blends(d2, self.between(d2, previous, m))

    def objective(self, d2: Array, u: Array, m: float) -> float:
        blended = np.einsum("ji,ji->j", u, d2 - u @ self.between(d2, u, m) / 2)
        return float(np.average(blended, weights=self.weights))

    def between(self, d2: Array, u: Array, m: float) -> Array:
        """Squared distances between the centres that these memberships give, from the points' to them."""
        means = masses(u, self.weights, m).T.astype(np.float64) @ d2
        gaps = means - np.diagonal(means)[:, None]
        return np.maximum(gaps + gaps.T, 0) / 2


@dataclass(frozen=True, eq=False)
class BlendModel(KernelModel, name="blend-model"):
    between: Array

    def evaluate(self, rows: Array) -> tuple[Array, Array]:
        d2 = self.centres.sq_distances(rows)
        return self._in_kernel_units(d2), nearest_blends(d2, self.between)


@dataclass(frozen=True, kw_only=True)
class Additive(MeansCore):
    algorithm = "additive"
    kernels = ("rbf", "laplacian", "linear", "cosine")

    @property
    def sample_size(self) -> int:
        return 10_000

    def fit(self, problem: Problem, *, start: Model | None, rng: np.random.Generator) -> Model:
        if self.kernel or self.gamma or not _are_directions(problem):
            return super().fit(problem, start=start, rng=rng)
        model = replace(self, kernel="cosine").fit(problem, start=start, rng=rng)
        choice = Choice("kernel", "cosine", "the rows have unit length, so they are unmixed as directions")
        return model if choice in model.notes.choices else model.noting(Notes((choice,)))

    def solved(self, problem: Problem, start: Model | None, rng: np.random.Generator) -> Solution[Array]:
        # Here m only shapes the centres, and the start need not be as fuzzy.
        fuzzy = MeansCore.solved(replace(self, m=None), problem, start, rng)
        fuzzy = replace(fuzzy, step=replace(fuzzy.step, m=self.m or _M))
        return fuzzy.continued(Blends(**vars(fuzzy.rule)), self.max_iterations, self.tolerance)

    def finished(self, solution: Solution[Array], problem: Problem, rng: np.random.Generator) -> KernelModel:
        # These are the centres under a linear kernel. Under another, they are the means of the same rows.
        mass = masses(solution.step.u, problem.weights, solution.step.m).astype(np.float64)
        members = np.einsum("ji,jq->iq", mass / np.maximum(mass.sum(axis=0), 1e-30), problem.points)
        return super().finished(solution, problem, rng).noting(Notes(learned={"end_members": members}))

    def model(self, solution: Solution[Array], centres: Centres) -> KernelModel:
        step = solution.step
        between = solution.rule.between(step.d2, step.u, step.m)
        notes = Notes(learned={"centre_distances": np.sqrt(between * centres.sq_unit)})
        return BlendModel(solution.kernel, centres, between, m=step.m, notes=notes)


def _are_directions(problem: Problem) -> bool:
    """Whether the rows have unit length. A point that is a mean of such rows is shorter by its scatter."""
    lengths = sq_norms(problem.points)
    lengths, scatter = lengths[lengths > 0], problem.data.scatter[lengths > 0]
    unit = (lengths < 1 + _UNIT_TOLERANCE) & (lengths + scatter > 1 - _UNIT_TOLERANCE)
    return bool(unit.any() and unit.all())


_MOST_MOVES = 200
_TOLERANCE = 1e-5  # of the mean squared distance between centres


@compiled
def nearest_blends(d2: Array, between: Array) -> Array:
    """For each row, the u ≥ 0 with Σ u = 1 that minimises |x - Σ u_i c_i|² = u·d2 - uᵀ between u / 2.

    `d2` (n_rows, n_clusters) and `between` (n_clusters, n_clusters) are squared distances to and between the
    centres. Starting from the nearest centre, each move hands the best amount from one centre to another.
    """
    u, slope = np.zeros(d2.shape, np.float32), np.empty(d2.shape[1])
    tolerance = _TOLERANCE * between.mean()
    for row in range(len(d2)):
        nearest = d2[row].argmin()
        u[row, nearest] = 1
        for i in range(len(slope)):
            slope[i] = d2[row, i] - between[nearest, i]
        for _ in range(_MOST_MOVES):
            taker = giver = int(slope.argmin())
            gain = amount = 0.0
            for i in range(len(slope)):
                drop = slope[i] - slope[taker]
                if u[row, i] > 0 and drop > tolerance:
                    best = min(np.float64(u[row, i]), drop / max(2 * between[taker, i], 1e-300))
                    if best * drop > gain:
                        giver, gain, amount = i, best * drop, best
            if giver == taker:
                break
            u[row, giver] -= amount
            u[row, taker] += amount
            for i in range(len(slope)):
                slope[i] -= amount * (between[taker, i] - between[giver, i])
    return u
