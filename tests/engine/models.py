"""A tiny core that uses every seam: it chooses k, keeps stages, and its model has a tree and outputs."""

from dataclasses import dataclass

import numpy as np
from scipy.cluster.hierarchy import linkage
from scipy.spatial.distance import cdist

import bigfkc
from bigfkc.model import LEAVES
from bigfkc.notes import Choice, Notes
from bigfkc.numerics.memberships import memberships
from bigfkc.numerics.seeding import nearest_seeds

N_LEAVES = 6


def groups_of_pairs(rows=900, seed=0):
    """Six blobs in three pairs, and each row's blob."""
    rng = np.random.default_rng(seed)
    y = rng.integers(N_LEAVES, size=rows)
    return np.c_[60.0 * (y // 2), 10 * (y % 2)] + rng.normal(0, 0.5, (rows, 2)), y


@dataclass(frozen=True, eq=False)
class Leafy(bigfkc.Model, name="test-leafy"):
    means: np.ndarray
    hierarchy: bigfkc.ClusterTree

    outputs = (LEAVES, bigfkc.Output("gaps", per_cluster=True), bigfkc.Output("offsets", "float64", (2,)))

    @property
    def n_clusters(self):
        return int(self.hierarchy.labels.max()) + 1

    @property
    def tree(self):
        return self.hierarchy

    def sq_distances(self, rows):
        return self.answer(rows).sq_distances

    def answer(self, rows):
        to_leaves = cdist(rows, self.means, "sqeuclidean")
        d2 = np.stack([to_leaves[:, self.tree.labels == j].min(1) for j in range(self.n_clusters)], axis=1)
        leaves = to_leaves.argmin(1)
        outputs = {"leaves": leaves, "gaps": np.sqrt(d2), "offsets": rows - self.means[leaves]}
        return bigfkc.Answer(d2, memberships(d2, self.m), outputs, d2.min(1))


class LeafyCore(bigfkc.Core):
    chooses_n_clusters = True

    def fit(self, problem, *, start, rng):
        x, w, own = problem.points, problem.weights, rng.spawn(1)[0]
        cell = problem.stages.once("seeding", lambda: self.cells(x, w, own))
        means = problem.stages.map(lambda j: np.average(x, 0, w * (cell == j)), range(N_LEAVES))
        merges = problem.stages.once("merging", lambda: linkage(np.array(means))[:, :2].astype(int))
        k = int(np.clip(3, *problem.cluster_range)) if problem.cluster_range else problem.n_clusters
        labels = bigfkc.ClusterTree(merges, np.zeros(N_LEAVES, int)).cut(min(k, N_LEAVES))
        labels = rng.permutation(labels.max() + 1)[labels]
        notes = Notes((Choice("n_clusters", k, f"smallest {problem.min_cluster_size}"),))
        return Leafy(np.array(means), bigfkc.ClusterTree(merges, labels, (3, 6)), notes=notes)

    def cells(self, x, w, rng):
        return nearest_seeds(lambda seeds: cdist(x, x[seeds]) ** 4, w, N_LEAVES, rng)
