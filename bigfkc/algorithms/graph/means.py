"""A second opinion on a row: the posterior of round Gaussians at the clusters' means.

Landmarks only know what lies around them. The means also know which clusters a row lies between.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from bigfkc.algorithms.graph import tuning
from bigfkc.neighbours.lists import Lists
from bigfkc.numerics.coreset import Coreset
from bigfkc.numerics.distances import sq_norms
from bigfkc.numerics.groups import group_means
from bigfkc.values import Array, Value

N_NEAR_MEANS = 5


@dataclass(frozen=True, eq=False)
class Means(Value, name="graph-means"):
    points: Array  # (n_clusters, n_coordinates) float32
    log_priors: Array  # (n_clusters,) float32
    variance: float  # of a cluster, along the line to the next
    say: Array  # (n_clusters,) float32: their share in the memberships of a cluster's rows

    @classmethod
    def of(cls, data: Coreset, labels: Array, doubt: Array) -> Self:
        """`doubt` is the share of each point's votes that its own cluster lacks.

        The means get no say about a cluster that they mistake far more often than its votes are in doubt.
        So they leave rings alone.
        """
        points, mass = group_means(data.points, data.weights, labels), np.bincount(labels, data.weights)
        nearest = Lists(points)(data.points, min(2, len(points)))[0]
        mistaken = nearest[:, 0] != labels
        towards = points[np.where(mistaken, nearest[:, 0], nearest[:, -1])] - points[labels]
        along = np.einsum("ij,ij->i", data.points - points[labels], towards).astype(np.float64)
        variance = np.average(along**2 / (sq_norms(towards) + 1e-30), weights=data.weights)
        doubts, errors = (np.bincount(labels, data.weights * each) / mass for each in (doubt, mistaken))
        say = tuning.MEANS_SHARE * np.minimum((2 * doubts + 1e-3) / (errors + 1e-9), 1)
        return cls(points, np.log(mass).astype(np.float32), float(variance) + 1e-30, say.astype(np.float32))

    def near(self, points: Array) -> tuple[Array, Array]:
        """Each row's nearest few clusters, and its squared distances to their means."""
        return self._search(points, min(N_NEAR_MEANS, len(self.points)))

    def with_one_more(self, mean: Array) -> Self:
        """A cluster that came later, and whose shape is unknown."""
        return replace(
            self,
            points=np.r_[self.points, mean[None]].astype(np.float32),
            log_priors=np.r_[self.log_priors, self.log_priors.min()].astype(np.float32),
            say=np.pad(self.say, (0, 1)),
        )

    @cached_property
    def _search(self) -> Lists:
        return Lists(self.points)
