"""How pairs steer an update rule: they weigh in centres, seed starts, bend memberships and rank results."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from bigfkc.algorithms.loop import P, Step, UpdateRule
from bigfkc.algorithms.semisupervised.vagueness import is_vague
from bigfkc.numerics.memberships import masses, memberships
from bigfkc.numerics.merging import merged
from bigfkc.numerics.seeding import crisp, nearest_seeds
from bigfkc.protocol import Hints, Problem
from bigfkc.values import Array

_HEAVIEST_ROW = 0.05  # of a mean cluster's weight: a few hints must not become the centres
_MOST_CELLS_PER_CLUSTER, _MOST_SPARE_CELLS = 16, 200
_MOST_SWEEPS = 6
_RAMP = (0.125, 0.25, 0.5, 1.0, 1.0)


def emphasised(problem: Problem, trust: float) -> Problem:
    """Make the hinted rows together weigh `trust` times all the points, however many rows those stand for."""
    rows, weights = problem.hints.rows, problem.weights.astype(np.float64)
    each = weights.sum() * min(trust / len(rows), _HEAVIEST_ROW / problem.n_clusters)
    weights[rows] = np.maximum(weights[rows], each)
    return replace(problem, weights=weights)


@dataclass(frozen=True, eq=False)
class Linked(UpdateRule[P]):
    """u_ij ∝ (d²_ij + γ C_ij)^(-1/(m-1)), with C_ij = Σ_should-not-link u_ih - Σ_should-link u_ih + const."""

    inner: UpdateRule[P]
    weights: Array  # without emphasis, so that m is judged on the data and not on the hinted rows
    hints: Hints
    strength: float  # γ, in units of the hinted rows' mean range of d²

    def prototypes(self, u: Array, m: float, previous: P | None) -> P:
        return self.inner.prototypes(u, m, previous)

    def sq_distances(self, prototypes: P) -> Array:
        return self.inner.sq_distances(prototypes)

    def to_points(self, indices: Array) -> Array:
        return self.inner.to_points(indices)

    def objective(self, d2: Array, u: Array, m: float) -> float:
        return self.inner.objective(d2, u, m)

    def collapsed(self, step: Step[P]) -> bool:
        return is_vague(step, self.weights)

    def faults(self, step: Step[P]) -> float:
        """The share of hints that the centres alone would break, were each hinted row left out of them.

        Taking a point of mass a out of a mean moves the mean 1 / (1 - a) times as far from it.
        """
        rows = self.hints.rows
        mass = masses(step.u, self.inner.weights, step.m)[rows]
        labels = np.zeros(len(step.u), np.intp)
        labels[rows] = (step.d2[rows] / np.maximum(1 - mass, 0.5) ** 2).argmin(axis=1)
        return 1 - self.hints.satisfied(labels)

    def memberships(self, d2: Array, m: float, previous: Array) -> Array:
        u, rows = memberships(d2, m), self._rows
        near, local = d2[rows], u[rows]
        gamma = self.strength * float(np.ptp(near, axis=1).mean())
        # The penalty is raised by degrees, so that the less certain row of a pair is the one to give way.
        for ramp in _RAMP:
            for members, partners in self._sweeps:
                cost = -(partners @ local)
                cost -= cost.min(axis=1, keepdims=True)
                local[members] = memberships(near[members] + np.float32(ramp * gamma) * cost, m)
        u[rows] = local
        return u

    def seeded(self, n_clusters: int, rng: np.random.Generator) -> Array:
        """Cut the points into more cells than clusters, and let the hints vote on which cells to merge."""
        most = min(_MOST_CELLS_PER_CLUSTER, 1 + _MOST_SPARE_CELLS / n_clusters)
        cells = nearest_seeds(self.to_points, self.weights, round(n_clusters * most ** rng.random()), rng)
        _, members, cells = np.unique(cells, return_index=True, return_inverse=True)
        hinted = crisp(cells[self._rows], len(members))
        votes = hinted.T @ (self._ties @ hinted)
        groups = merged(self.to_points(members)[members], np.bincount(cells, self.weights), n_clusters, votes)
        return crisp(groups[cells], n_clusters)

    @cached_property
    def _rows(self) -> Array:
        return self.hints.rows

    @cached_property
    def _ties(self) -> Any:
        """Between the hinted rows, sparse: 1 for should-link and -1 for should-not-link."""
        from scipy.sparse import csr_array

        local = self.hints.compacted()
        pairs = np.r_[local.should_link, local.should_not_link]
        signs = np.where(np.arange(len(pairs)) < len(local.should_link), 1, -1) * (pairs[:, 0] != pairs[:, 1])
        ties = csr_array((signs.astype(np.float32), tuple(pairs.T)), shape=(len(self._rows),) * 2)
        return ties + ties.T

    @cached_property
    def _sweeps(self) -> list[tuple[Array, Any]]:
        """Sets of rows that are not tied to each other. Two tied rows updated at once would swap for ever."""
        ties, sweep = self._ties, np.full(len(self._rows), _MOST_SWEEPS)
        for row, partners in enumerate(np.split(ties.indices, ties.indptr[1:-1])):
            sweep[row] = np.bincount(sweep[partners], minlength=_MOST_SWEEPS)[:_MOST_SWEEPS].argmin()
        return [
            (members, ties[members]) for s in np.unique(sweep) for members in [np.flatnonzero(sweep == s)]
        ]
