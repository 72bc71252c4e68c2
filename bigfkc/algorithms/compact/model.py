"""Clusters that are the cells of a codebook."""

from dataclasses import dataclass

import numpy as np

from bigfkc.cluster_tree import ClusterTree
from bigfkc.model import LEAVES, Answer, Model, Output
from bigfkc.neighbours.codebook import CANDIDATES, TABLE_COPIES, Codebook
from bigfkc.numerics.centring import Centring
from bigfkc.numerics.distances import sq_differences
from bigfkc.numerics.memberships import memberships
from bigfkc.values import Array

_JUST_OVER = 1 + 2**-16


@dataclass(frozen=True, eq=False)
class CompactModel(Model, name="compact-model"):
    """A row has the memberships of fuzzy c-means among its few cheapest centres, and none in the others."""

    frame: Centring
    codebook: Codebook
    cluster_tree: ClusterTree  # each cluster is one leaf

    is_sparse = True

    @property
    def n_clusters(self) -> int:
        return len(self.codebook)

    @property
    def outputs(self) -> tuple[Output, ...]:
        return (LEAVES,)

    @property
    def tree(self) -> ClusterTree:
        return self.cluster_tree

    @property
    def centre_points(self) -> Array:
        return self.frame.origin + self.frame.unit * self.codebook.centres.astype(np.float64)

    @property
    def table_bytes(self) -> int:
        return (TABLE_COPIES + 2 * bool(self.codebook.offsets.any())) * self.codebook.centres.nbytes

    def sq_distances(self, rows: Array) -> Array:
        return self._unframed(sq_differences(self.frame(rows), self.codebook.centres))

    def memberships(self, rows: Array) -> Array:
        return self.shortlisted(rows, 1).all_memberships(self.n_clusters)

    def evaluate(self, rows: Array) -> tuple[Array, Array]:
        return self.sq_distances(rows), self.memberships(rows)

    def answer(self, rows: Array) -> Answer:
        said = self.shortlisted(rows, 1)
        return Answer(self.sq_distances(rows), said.all_memberships(self.n_clusters), said.outputs)

    def shortlisted(self, rows: Array, count: int) -> Answer:
        framed = self.frame(rows)
        listed, d2 = self.codebook.nearest(framed)
        u = memberships(costs_of(d2, self.codebook.offsets[listed]), self.m)
        if count > CANDIDATES:  # the next nearest follow, in a search that does not change the first ones
            more, to_more = self.codebook.nearest(framed, count)
            new = np.argsort((more[:, :, None] == listed[:, None]).any(axis=2), axis=1, kind="stable")
            new = new[:, : more.shape[1] - listed.shape[1]]
            listed = np.c_[listed, np.take_along_axis(more, new, axis=1)]
            d2 = np.c_[d2, np.take_along_axis(to_more, new, axis=1)]
        u = np.pad(u, ((0, 0), (0, listed.shape[1] + 1 - u.shape[1])))
        d2 = self._unframed(np.c_[d2, d2.max(axis=1)])
        return Answer(d2, u, {LEAVES.name: listed[:, 0]}, listed=listed)

    def _unframed(self, d2: Array) -> Array:
        unit = self.frame.unit**2
        return d2 * (np.float32(unit) if 1e-6 < unit < 1e3 else np.float64(unit))


def costs_of(d2: Array, offsets: Array) -> Array:
    """Squared distances plus offsets, less the first's offset. The first is the least, and never tied."""
    costs = (d2 + (offsets - offsets[:, :1])).astype(np.float32)
    np.maximum(costs[:, 1:], costs[:, :1] * _JUST_OVER + 1e-30, out=costs[:, 1:])
    return costs
