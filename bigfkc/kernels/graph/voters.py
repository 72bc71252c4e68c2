"""The landmarks that carry a neighbour graph's clusters to new rows."""

from dataclasses import dataclass, replace

import numpy as np
from scipy import sparse

from bigfkc.kernels.graph.landmarks import Landmarks
from bigfkc.kernels.graph.projection import Projection
from bigfkc.kernels.graph.structure import Search
from bigfkc.neighbours.inverted_file import InvertedFile
from bigfkc.neighbours.k_means import in_parts
from bigfkc.notes import Choice
from bigfkc.numerics.coreset import Coreset
from bigfkc.numerics.groups import group_means
from bigfkc.values import Array

MOST_LANDMARKS = 2**17
_FEW_ROWS_PER_POINT = 4  # labelling so few costs little beside the fit, so every point is a landmark
_POINTS_PER_LANDMARK, _INNER_POINTS_PER_LANDMARK = 4, 24
_PROBES, _QUICK_PROBES = 8, 3
_N_VOTES = 3  # clusters that a landmark may belong to
_UNANIMOUS = 0.99
_STRAY = 8.0  # a point whose spacing is this many times its neighbours' must not vouch for the void around it


@dataclass(frozen=True, eq=False)
class Voters:
    data: Coreset
    lists: InvertedFile
    spacing: Array  # (n_points, 2): the mean squared distance to the neighbours, and the neighbours' own
    votes: sparse.csr_array  # (n_points, n_clusters)
    cell_of: Array  # (n_points,)
    labels: Array  # (n_cells,)
    central: Array  # (n_clusters,): the cell that stands for each

    def landmarks(
        self, projection: Projection, search: Search, rng: np.random.Generator
    ) -> tuple[Landmarks, Choice]:
        data, cap = self.data, max(search.landmarks or MOST_LANDMARKS, len(self.central))
        are_points = len(data) <= cap and search.n_rows <= _FEW_ROWS_PER_POINT * len(data)
        points, votes, spacing, cell_of = data.points, self.votes, self.spacing, self.cell_of
        if are_points:
            lists, reason = (
                replace(self.lists, n_probes=min(_PROBES, self.lists.n_probes)),
                "every distinct point",
            )
        else:
            group_of, first = self._groups(cap, search, rng)
            pooling = sparse.csc_array(
                ((1 / np.bincount(group_of))[group_of].astype(np.float32), group_of, np.arange(len(data) + 1))
            )
            points, spacing = group_means(points, data.weights, group_of), pooling @ spacing
            votes, cell_of = sparse.csr_array(pooling @ votes), cell_of[first]
            lists = InvertedFile.of(points, _QUICK_PROBES, rng, search.stages, quick=True)
            reason = "close together at the clusters' borders, and few enough to label quickly"
        clusters, shares = _strongest(votes)
        own = clusters == self.labels[cell_of][:, None]
        cells = np.where(own, cell_of[:, None], self.central[clusters]).astype(np.int32)
        wide = spacing[:, 0] + np.float32(1e-30)
        reach = np.minimum(wide, _STRAY * spacing[:, 1] + np.float32(1e-30))
        isolation = np.minimum(wide / reach - 1, np.float32(1e6))
        landmarks = Landmarks(projection, points, reach, isolation, lists, cells, shares, are_points)
        return landmarks, Choice("landmarks", len(points), reason)

    def _groups(self, cap: int, search: Search, rng: np.random.Generator) -> tuple[Array, Array]:
        """Each point joins the nearest seed in its own cluster. Returns the groups, and the seeds."""
        data, cluster = self.data, self.labels[self.cell_of]
        inner = self.votes.max(axis=1).toarray().ravel() >= _UNANIMOUS
        chance = np.where(inner, 1 / _INNER_POINTS_PER_LANDMARK, 1 / _POINTS_PER_LANDMARK)
        keys = rng.random(len(data)) / chance
        keys[np.unique(cluster, return_index=True)[1]] = 0
        count = min(max(int(chance.sum()), 4 * len(self.central)), cap, len(data))
        seeds = np.sort(np.argsort(keys, kind="stable")[:count])
        lists = InvertedFile(self.lists.centres, self.lists.list_of[seeds], min(4, len(self.lists.centres)))
        find = lists.over(data.points[seeds], quick=True)
        nearest = np.concatenate(search.stages.map(lambda part: find(part, 4)[0], in_parts(data.points)))
        same = cluster[seeds[nearest]] == cluster[:, None]
        group_of = nearest[np.arange(len(data)), same.argmax(axis=1)]
        group_of[seeds] = np.arange(len(seeds))
        return group_of, seeds


def _strongest(votes: sparse.csr_array) -> tuple[Array, Array]:
    """Each row's largest few columns, and their shares of those few."""
    rows, left = np.repeat(np.arange(votes.shape[0]), np.diff(votes.indptr)), votes.data.copy()
    clusters, shares = (
        np.empty((votes.shape[0], _N_VOTES), np.int32),
        np.empty((votes.shape[0], _N_VOTES), np.float32),
    )
    for rank in range(_N_VOTES):
        shares[:, rank] = np.maximum.reduceat(left, votes.indptr[:-1])
        at = np.maximum.reduceat(
            np.where(left == shares[rows, rank], np.arange(len(left)), 0), votes.indptr[:-1]
        )
        clusters[:, rank], left[at] = votes.indices[at], 0
    return clusters, shares / shares.sum(axis=1, keepdims=True)
