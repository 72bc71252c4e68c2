"""Update rules that follow hints: `PairRule` for pairs, and `KnownLabelRule` for known labels."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from bigfkc.algorithms.kfcm import KernelMeansRule
from bigfkc.algorithms.loop import P, Step, UpdateRule
from bigfkc.kernels.base import Kernel, KernelSettings
from bigfkc.numerics.groups import merge_groups
from bigfkc.numerics.memberships import compute_masses, describe_collapse, memberships
from bigfkc.numerics.seeding import add_seed, crisp, nearest_seeds
from bigfkc.protocol import Hints, Problem
from bigfkc.values import Array

# Emphasis gives a row at most this share of a mean cluster's weight, so a few hints cannot become centres.
_MAX_ROW_SHARE = 0.05
# Seeding by pairs cuts the points into more cells than clusters, within both these limits.
MAX_CELLS_PER_CLUSTER = 16
MAX_SPARE_CELLS = 200
_MAX_SWEEPS = 6
_PENALTY_RAMP = (0.125, 0.25, 0.5, 1.0, 1.0)
# A guided fit has collapsed if its memberships get less than this share of the way from equal to crisp.
_MIN_CERTAINTY = 0.4


def emphasise_hints(problem: Problem, trust: float) -> Problem:
    """Make the hinted rows together weigh `trust` times all the points, however many rows those stand for."""
    rows = problem.hints.rows
    weights = problem.weights.astype(np.float64)
    row_weight = weights.sum() * min(trust / len(rows), _MAX_ROW_SHARE / problem.n_clusters)
    weights[rows] = np.maximum(weights[rows], row_weight)
    return replace(problem, weights=weights)


@dataclass(frozen=True, eq=False)
class PairRule(UpdateRule[P]):
    """Another rule under pairs, which seed its starts, rank them, and add a penalty to its distances.

    u_ij ∝ (d²_ij + γ C_ij)^(-1/(m-1)),   C_ij = Σ_should-not-link u_ih - Σ_should-link u_ih + const
    """

    inner: UpdateRule[P]
    weights: Array  # These have no emphasis, so that m is judged on the data and not on the hinted rows.
    hints: Hints
    strength: float  # γ, in units of the hinted rows' mean range of d²

    def prototypes(self, u: Array, m: float, previous: P | None) -> P:
        return self.inner.prototypes(u, m, previous)

    def sq_distances(self, prototypes: P) -> Array:
        return self.inner.sq_distances(prototypes)

    def sq_distances_to(self, indices: Array) -> Array:
        return self.inner.sq_distances_to(indices)

    def objective(self, d2: Array, u: Array, m: float) -> float:
        return self.inner.objective(d2, u, m)

    def is_collapsed(self, step: Step[P]) -> bool:
        return _is_vague(step, self.weights)

    def violation_rate(self, step: Step[P]) -> float:
        """Return the share of hints that the centres alone would break, with each hinted row left out.

        Taking a point of mass a out of a mean moves the mean 1 / (1 - a) times as far from it.
        """
        rows = self.hints.rows
        mass = compute_masses(step.u, self.inner.weights, step.m)[rows]
        labels = np.zeros(len(step.u), np.intp)
        labels[rows] = (step.d2[rows] / np.maximum(1 - mass, 0.5) ** 2).argmin(axis=1)
        return 1 - self.hints.satisfied(labels)

    def memberships(self, d2: Array, m: float, previous: Array) -> Array:
        u = memberships(d2, m)
        hinted_d2 = d2[self._hinted_rows]
        hinted_u = u[self._hinted_rows]
        gamma = self.strength * float(np.ptp(hinted_d2, axis=1).mean())
        # The penalty is raised by degrees, so that the less certain row of a pair is the one to give way.
        for ramp in _PENALTY_RAMP:
            for rows, links in self._sweeps:
                cost = -(links @ hinted_u)
                cost -= cost.min(axis=1, keepdims=True)
                hinted_u[rows] = memberships(hinted_d2[rows] + np.float32(ramp * gamma) * cost, m)
        u[self._hinted_rows] = hinted_u
        return u

    def seed_memberships(self, n_clusters: int, rng: np.random.Generator) -> Array:
        """Cut the points into more cells than clusters, and let the hints vote on which cells to merge."""
        max_ratio = min(MAX_CELLS_PER_CLUSTER, 1 + MAX_SPARE_CELLS / n_clusters)
        n_cells = round(n_clusters * max_ratio ** rng.random())
        cells = nearest_seeds(self.sq_distances_to, self.weights, n_cells, rng)
        _, first_points, cells = np.unique(cells, return_index=True, return_inverse=True)
        hinted_cells = crisp(cells[self._hinted_rows], len(first_points))
        votes = hinted_cells.T @ (self._links @ hinted_cells)
        cell_d2 = self.sq_distances_to(first_points)[first_points]
        cell_labels = merge_groups(cell_d2, np.bincount(cells, self.weights), n_clusters, votes)
        return crisp(cell_labels[cells], n_clusters)

    @cached_property
    def _hinted_rows(self) -> Array:
        return self.hints.rows

    @cached_property
    def _links(self) -> Any:
        """A sparse matrix over the hinted rows, with 1 for should-link and -1 for should-not-link."""
        from scipy.sparse import csr_array

        hints = self.hints.compacted()
        pairs = np.r_[hints.should_link, hints.should_not_link]
        signs = np.where(np.arange(len(pairs)) < len(hints.should_link), 1, -1)
        signs[pairs[:, 0] == pairs[:, 1]] = 0
        n_rows = len(self._hinted_rows)
        links = csr_array((signs.astype(np.float32), tuple(pairs.T)), shape=(n_rows, n_rows))
        return links + links.T

    @cached_property
    def _sweeps(self) -> list[tuple[Array, Any]]:
        """Sets of hinted rows that are not linked to each other, each with its rows of `_links`.

        Two linked rows that were updated at once would swap clusters for ever.
        """
        links = self._links
        colours = np.full(len(self._hinted_rows), _MAX_SWEEPS)  # This value marks a row not yet coloured.
        for row, partners in enumerate(np.split(links.indices, links.indptr[1:-1])):
            colours[row] = np.bincount(colours[partners], minlength=_MAX_SWEEPS)[:_MAX_SWEEPS].argmin()
        sweeps = [np.flatnonzero(colours == colour) for colour in np.unique(colours)]
        return [(rows, links[rows]) for rows in sweeps]


@dataclass(frozen=True, eq=False)
class KnownLabelRule(KernelMeansRule):
    """Kernel FCM in which known rows keep their labels, and hold each centre near their mean.

    In a centre, each known row weighs `trust` times as much as all the cluster's other rows together. With
    their own weights, the other rows would draw the centres to the data's densest groups, and real classes
    are seldom just those.
    """

    known: Array  # (n_known, 2): point, cluster
    n_clusters: int
    trust: float

    @classmethod
    def from_kernel(
        cls,
        kernel: Kernel,
        problem: Problem,
        settings: KernelSettings,
        trust: float,
        rng: np.random.Generator,
    ) -> Self:
        space = kernel.build_space(problem.data, settings, rng)
        return cls(space, problem.weights, problem.hints.known_labels, problem.n_clusters, trust)

    def prototypes(self, u: Array, m: float, previous: Array | None) -> Array:
        rows, labels = self.known.T
        mass = compute_masses(u, self.weights, m)
        mass[rows] = 0
        unknown_mass = mass.sum(axis=0, dtype=np.float64)
        n_known = np.bincount(labels, minlength=self.n_clusters)
        # The other rows never count for more than their own weight, which is nothing if every row is known.
        unknown_share = np.minimum(unknown_mass, 1 / (1 + self.trust * n_known))
        unknown_share[n_known == 0] = 1
        mass *= (unknown_share / np.maximum(unknown_mass, 1e-30)).astype(mass.dtype)
        mass[rows, labels] = self._known_masses * (1 - unknown_share[labels])
        is_empty = (n_known == 0) & (unknown_mass == 0)
        if is_empty.any():  # Empty clusters start again from the points farthest from the other centres.
            nearest_d2 = self.sq_distances(self.space.centres(mass[:, ~is_empty])).min(axis=1)
            farthest = np.argsort(-nearest_d2)[: is_empty.sum()]
            mass[farthest, np.flatnonzero(is_empty)] = 1
        return self.space.centres(mass)

    def memberships(self, d2: Array, m: float, previous: Array) -> Array:
        return self._apply_known_labels(memberships(d2, m))

    def seed_memberships(self, n_clusters: int, rng: np.random.Generator) -> Array:
        """Put each point with the nearest mean of known rows. A cluster with none is seeded far from them."""
        rows, known_labels = self.known.T
        classes, columns = np.unique(known_labels, return_inverse=True)
        mass = np.zeros((len(self.weights), len(classes)), np.float32)
        mass[rows, columns] = self._known_masses
        d2 = self.sq_distances(self.space.centres(mass))
        labels = classes[d2.argmin(axis=1)]
        nearest_d2 = d2.min(axis=1)
        nearest_d2[rows] = 0
        for label in np.setdiff1d(np.arange(n_clusters), classes):
            if nearest_d2.any():
                new_d2 = add_seed(self.sq_distances_to, self.weights, nearest_d2, n_clusters, rng)
                labels[new_d2 < nearest_d2] = label
                nearest_d2 = new_d2
        return self._apply_known_labels(crisp(labels, n_clusters))

    @property
    def has_random_seeds(self) -> bool:
        return len(np.unique(self.known[:, 1])) < self.n_clusters

    def is_collapsed(self, step: Step[Array]) -> bool:
        return _is_vague(step, self.weights)

    def subset(self, indices: Array, weights: Array) -> None:
        """Return None, since a subset would lose known rows."""

    def _apply_known_labels(self, u: Array) -> Array:
        u[self.known[:, 0]] = crisp(self.known[:, 1], self.n_clusters)
        return u

    @property
    def _known_masses(self) -> Array:
        """Each known row's share of the known weight of its class."""
        rows, labels = self.known.T
        return self.weights[rows] / np.bincount(labels, self.weights[rows])[labels]


def _is_vague(step: Step[Any], weights: Array) -> bool:
    """Return whether a guided fit has collapsed.

    Hinted rows hold the centres a little apart, so a collapse stops just short of equal memberships. Their
    own memberships are forced and would hide it, so the memberships that the centres give are judged instead.
    """
    u = memberships(step.d2, step.m)
    uniform = 1 / step.d2.shape[1]
    mean_top = float(np.average(u.max(axis=1), weights=weights))
    return (
        mean_top - uniform < _MIN_CERTAINTY * (1 - uniform) - 1e-6
        or describe_collapse(u, weights) is not None
    )
