"""Kernel FCM with known labels, which pin their rows and hold each centre near the mean of its known rows."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from bigfkc.algorithms.kernel_fcm.means import KernelMeans
from bigfkc.algorithms.loop import Step
from bigfkc.algorithms.semisupervised.vagueness import is_vague
from bigfkc.kernels.base import Kernel, KernelSettings
from bigfkc.numerics.memberships import masses, memberships
from bigfkc.numerics.seeding import crisp, with_one_more
from bigfkc.protocol import Problem
from bigfkc.values import Array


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
