"""How pairs steer an update rule: they weigh in centres, seed starts, bend memberships and rank results.

MERGED algorithms.semisupervised.pinned: Kernel FCM with known labels, which pin their rows and hold each centre near the mean of its known rows.

MERGED algorithms.semisupervised.vagueness: When a guided fit counts as collapsed.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from bigfkc.algorithms.kfcm import KernelMeans
from bigfkc.algorithms.loop import P, Step, UpdateRule
from bigfkc.kernels.base import Kernel, KernelSettings
from bigfkc.numerics.groups import merged
from bigfkc.numerics.memberships import collapse, masses, memberships
from bigfkc.numerics.seeding import crisp, nearest_seeds, with_one_more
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


@dataclass(frozen=True, eq=False)
class Pinned(KernelMeans):
    """In a centre, each known row weighs `trust` times as much as all the cluster's other rows together.

    Left to their own weights, the other rows would draw the centres to the data's densest groups, and real
    classes are seldom just those.
    """

    known: Array  # (n_known, 2): point, cluster
    n_clusters: int
    trust: float

    @classmethod
    def of(
        cls, kernel: Kernel, problem: Problem, request: KernelSettings, trust: float, rng: np.random.Generator
    ) -> Self:
        space = kernel.space(problem.data, request, rng)
        return cls(space, problem.weights, problem.hints.known_labels, problem.n_clusters, trust)

    def prototypes(self, u: Array, m: float, previous: Array | None) -> Array:
        rows, labels = self.known.T
        mass = masses(u, self.weights, m)
        mass[rows] = 0
        others, counts = mass.sum(axis=0, dtype=np.float64), np.bincount(labels, minlength=self.n_clusters)
        # The other rows never count for more than their own weight, which is nothing if every row is known.
        share = np.minimum(others, 1 / (1 + self.trust * counts))
        share[counts == 0] = 1
        mass *= (share / np.maximum(others, 1e-30)).astype(mass.dtype)
        mass[rows, labels] = self._class_masses * (1 - share[labels])
        if (empty := (counts == 0) & (others == 0)).any():
            least = self.sq_distances(self.space.centres(mass[:, ~empty])).min(axis=1)
            mass[np.argsort(-least)[: empty.sum()], np.flatnonzero(empty)] = 1
        return self.space.centres(mass)

    def memberships(self, d2: Array, m: float, previous: Array) -> Array:
        return self._pinned(memberships(d2, m))

    def seeded(self, n_clusters: int, rng: np.random.Generator) -> Array:
        """Each point joins the nearest mean of known rows. A cluster with none is seeded far from them."""
        classes, columns = np.unique(self.known[:, 1], return_inverse=True)
        mass = np.zeros((len(self.weights), len(classes)), np.float32)
        mass[self.known[:, 0], columns] = self._class_masses
        d2 = self.sq_distances(self.space.centres(mass))
        labels, least = classes[d2.argmin(axis=1)], d2.min(axis=1)
        least[self.known[:, 0]] = 0
        for label in np.setdiff1d(np.arange(n_clusters), classes):
            if least.any():
                closer = with_one_more(self.to_points, self.weights, least, n_clusters, rng)
                labels[closer < least], least = label, closer
        return self._pinned(crisp(labels, n_clusters))

    @property
    def seeds_vary(self) -> bool:
        return len(np.unique(self.known[:, 1])) < self.n_clusters

    def collapsed(self, step: Step[Array]) -> bool:
        return is_vague(step, self.weights)

    def subset(self, indices: Array, weights: Array) -> None:
        """A subset would lose known rows."""

    def _pinned(self, u: Array) -> Array:
        u[self.known[:, 0]] = crisp(self.known[:, 1], self.n_clusters)
        return u

    @property
    def _class_masses(self) -> Array:
        """Each known row's share of the known weight of its class."""
        rows, labels = self.known.T
        return self.weights[rows] / np.bincount(labels, self.weights[rows])[labels]


_LEAST_CERTAINTY = 0.4  # of the way from equal to crisp memberships


def is_vague(step: Step[Any], weights: Array) -> bool:
    """Hinted rows hold the centres a little apart, so a collapse stops just short of equal memberships.

    Their own memberships are forced, and would hide it, so those that the centres give are judged instead.
    """
    u, even = memberships(step.d2, step.m), 1 / step.d2.shape[1]
    top = float(np.average(u.max(axis=1), weights=weights))
    return top - even < _LEAST_CERTAINTY * (1 - even) - 1e-6 or collapse(u, weights) is not None
