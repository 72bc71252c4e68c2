"""The graph of each point's nearest neighbours, which all the members share."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy import sparse

from bigfkc.algorithms.graph import tuning
from bigfkc.algorithms.graph.dimension import is_thin
from bigfkc.neighbours.inverted_file import InvertedFile
from bigfkc.numerics.coreset import Coreset
from bigfkc.numerics.groups import indicator
from bigfkc.stages import Stages
from bigfkc.values import Array

_PROBES = 10


@dataclass(frozen=True, eq=False)
class NeighbourGraph:
    data: Coreset
    nearest: Array  # (n_points, n_neighbours) int32, nearest first
    spacing: Array  # (n_points,): the mean squared distance to them, and the point's scatter
    edges: sparse.csr_array
    thin: bool

    @classmethod
    def of(cls, data: Coreset, name: str, rng: np.random.Generator, stages: Stages) -> Self:
        """A few points get fewer neighbours, or each would reach beyond its cluster."""
        n, own = len(data), rng.spawn(1)[0]
        depth = min(int(np.clip(n**0.5 / 2.2, 3, tuning.NEIGHBOURS)), n - 1)

        def search() -> tuple[Array, Array]:
            if not depth:
                return np.zeros((1, 1), np.int32), np.zeros((1, 1), np.float32)
            return InvertedFile.of(data.points, _PROBES, own, stages).among(data.points, depth, stages)

        nearest, d2 = stages.once(f"{name}neighbours", search)
        spacing = (d2.mean(axis=1) + data.scatter + 1e-30).astype(np.float32)
        edges = _fuzzy_union(nearest, d2)
        # A few hundred centres cannot measure the density between many small islands, which the edges show.
        thin = is_thin(data.points) and _n_islands(edges) < max(50, n / 200)
        return cls(data, nearest, spacing, edges, thin)

    def walked(self, values: sparse.csr_array | Array, n_steps: int) -> sparse.csr_array | Array:
        """The mean of the values where a lazy random walk from each point ends."""
        step = sparse.diags_array((0.75 / self.edges.sum(axis=1)).astype(np.float32))
        for _ in range(n_steps):
            values = 0.25 * values + step @ (self.edges @ values)
        return values

    def usual_spacing(self) -> Array:
        """That of the data near each point. Steps to neighbours lead inwards, so an outlier has no say."""
        logarithms = np.log(self.spacing)
        for _ in range(3):
            logarithms = logarithms[self.nearest].mean(axis=1)
        return np.exp(logarithms)


def _n_islands(edges: sparse.csr_array) -> int:
    from scipy.sparse.csgraph import connected_components  # it imports all of SciPy's linear algebra

    return int(connected_components(edges > 0.01, directed=False)[0])


def _fuzzy_union(nearest: Array, d2: Array) -> sparse.csr_array:
    """UMAP's union of the weights exp(-(d - d₁) / σ), whose σ makes each point's sum log₂ k."""
    n, k = nearest.shape
    excess = np.sqrt(d2)
    excess -= excess[:, :1]
    excess /= -0.5 * excess.mean(axis=1, keepdims=True) - np.float32(1e-20)
    for _ in range(5):
        excess *= np.clip(np.exp(excess).sum(axis=1, keepdims=True) / np.float32(np.log2(k + 0.01)), 0.5, 2)
    starts = np.arange(0, n * k + 1, k, dtype=np.int32 if n * k < 2**30 else np.int64)
    one_way = sparse.csr_array((np.exp(excess).ravel(), nearest.ravel(), starts), shape=(n, n))
    other_way = one_way.T.tocsr()
    other_way.sum_duplicates()  # a search that finds too few neighbours repeats the last
    np.minimum(other_way.data, 1, out=other_way.data)
    one_way = other_way.T.tocsr()  # now with sorted indices, which the sums are faster for
    return one_way + other_way - one_way.multiply(other_way)


def between_groups(edges: sparse.csr_array, group_of: Array, scale: Array | None = None) -> sparse.csr_array:
    """The sums of the edges, each multiplied by the `scale` of both its ends."""
    groups, ends = indicator(group_of, scale), edges.indices
    strengths = edges.data if scale is None else edges.data * groups.data.take(ends)
    to_groups = sparse.csr_array((strengths, groups.indices.take(ends), edges.indptr), groups.shape)
    groups = groups.T.tocsr()
    groups.eliminate_zeros()
    return groups @ to_groups
