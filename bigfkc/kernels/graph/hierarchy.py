"""The merges of a graph's cells: how well each number of clusters suits them, and the cut for any number."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from scipy import sparse

from bigfkc.cluster_tree import ClusterTree
from bigfkc.kernels.graph.linkage import Merges, by_links, by_ward
from bigfkc.numerics.coreset import Coreset
from bigfkc.numerics.groups import group_means
from bigfkc.numerics.seeding import crisp
from bigfkc.values import Array

_APART = 2e-4  # of the edges cross between groups that the graph does not join at all
_COVERAGE_POWER, _COUNT_POWER = 4, -0.06
_STRAIGHTENINGS, _WALK = 4, 6
_LEVEL_RATIO, _MOST_LEVELS = 1.8, 6


@dataclass(frozen=True, eq=False)
class Hierarchy:
    """Arrays over the numbers of clusters are indexed by that number, from 0 to the number of cells."""

    cells: Coreset  # their means in the input space
    edges: Array  # (n_cells, n_cells): the graph, summed over the cells
    links: Array  # (n_cells, n_cells), positive: what the merges follow
    merges: Merges
    coverage: Array  # the share of the graph's edges that lie inside the clusters

    @classmethod
    def of(cls, cells: Coreset, edges: Array, links: Array) -> Self:
        merges, inside = by_links(links, links.sum(axis=1)), [float(np.trace(edges))]
        between = edges.copy()
        for kept, gone in merges.pairs.tolist():
            inside.append(2 * between[kept, gone])
            between[kept] += between[gone]
            between[:, kept] = between[kept]
        coverage = np.cumsum(inside, dtype=np.float64)
        return cls(cells, edges, links, merges, np.r_[0, coverage[::-1] / coverage[-1]])

    @cached_property
    def persistence(self) -> Array:
        """The mean, over the rows, of how far the log closeness falls while their cluster lasts."""
        n, mass = len(self.cells), self.cells.weights / self.cells.weights.sum()
        heights = np.log(np.minimum.accumulate(self.merges.closeness))
        born, change = np.full(n, -1), np.zeros(n + 1)
        for step, pair in enumerate(self.merges.pairs.tolist()):
            for group in pair:
                if born[group] >= 0:  # a cell was never seen to form, so it has no life to measure
                    life = mass[group] * (heights[born[group]] - heights[step])
                    change[born[group] + 1] += life
                    change[step + 1] -= life
            mass[pair[0]] += mass[pair[1]]
            born[pair[0]] = step
        return np.r_[0, np.maximum(np.cumsum(change)[n - 1 :: -1], 0)]

    @cached_property
    def scores(self) -> Array:
        """Lasting clusters that cut few edges and tell many pairs of rows apart; of equals, the fewer."""
        counts = np.maximum(np.arange(len(self.coverage)), 1)
        return self.persistence * self.coverage**_COVERAGE_POWER * (1 - 1 / counts) * counts**_COUNT_POWER

    @property
    def n_apart(self) -> int:
        """The most groups that the graph all but fails to join."""
        return int(np.flatnonzero(self.coverage >= 1 - _APART)[-1])

    def counts(self, least: float) -> Array:
        """How many clusters of each cut weigh at least this much."""
        mass = self.cells.weights.copy()
        counts = [int((mass >= least).sum())]
        for kept, gone in self.merges.pairs.tolist():
            before = int(mass[kept] >= least) + int(mass[gone] >= least)
            mass[kept] += mass[gone]
            counts.append(counts[-1] - before + int(mass[kept] >= least))
        return np.r_[0, counts[::-1]]

    def partition(self, k: int, least: float) -> Array:
        """Each cell's cluster. If so many can weigh `least`, they do, and lighter groups join them."""
        counts = self.counts(least)
        if counts.max() < k:
            least, counts = 0.0, np.arange(len(counts))
        # The graph says nothing of how its separate parts belong together, so the input space does.
        cut = max(int(np.argmax(counts >= k)), self.n_apart)
        labels = self._absorbed(
            self.merges.cut(cut if counts[cut] >= k else int(np.argmax(counts >= k))), least
        )
        return by_ward(*_pooled(self.cells, labels)).cut(k)[labels]

    def straightened(self, labels: Array, least: float) -> Array:
        """Greedy merges leave ragged borders. So a cell joins the cluster in which its random walks end."""
        volume, mass = self.edges.sum(axis=1), np.bincount(labels, self.cells.weights)
        step = sparse.csr_array(self.edges / volume[:, None], dtype=np.float32)
        for _ in range(_STRAIGHTENINGS):
            ends = crisp(labels, len(mass))
            for _ in range(_WALK):
                ends = step @ ends
            # Beside the share that stays in each cluster, or the small ones would melt away.
            stays = np.bincount(labels, volume * ends[np.arange(len(labels)), labels]) / np.bincount(
                labels, volume
            )
            moved = (ends / (stays + 1e-9)).argmax(axis=1)
            shrunk = np.bincount(moved, self.cells.weights, len(mass)) < np.maximum(mass / 2, least)
            moved = np.where(shrunk[labels], labels, moved)
            if np.array_equal(moved, labels) or not np.bincount(moved, minlength=len(mass)).all():
                break
            labels = moved
        return labels

    def _absorbed(self, labels: Array, least: float) -> Array:
        mass = np.bincount(labels, self.cells.weights)
        large = mass[labels] >= least
        volume = np.bincount(labels[large], self.links.sum(axis=1)[large], len(mass))
        joined = labels.copy()
        for light in np.flatnonzero(mass < least) if large.any() else ():
            pull = np.bincount(labels[large], self.links[labels == light].sum(axis=0)[large], len(mass))
            joined[labels == light] = np.argmax(np.where(volume > 0, pull / (volume + 1e-300), -1))
        return np.unique(joined, return_inverse=True)[1]


def cluster_tree(cells: Coreset, links: Array | None, labels: Array, scores: Array) -> ClusterTree:
    """Inside a cluster the cells merge along their links. Clusters then merge by their means.

    Every cluster holds a cell. `scores` rates the numbers of clusters, from 0, for the finer levels.
    """
    pairs, closeness = np.empty((0, 2), np.int32), [np.empty(0)]
    for cluster in range(labels.max() + 1):
        if len(own := np.flatnonzero(labels == cluster)) > 1:
            if links is None:
                steps = by_ward(cells.points[own], cells.weights[own])
            else:
                steps = by_links(links[np.ix_(own, own)], links[own].sum(axis=1) + 1e-20)
            pairs = np.r_[pairs, own[steps.pairs]]
            closeness.append(np.minimum.accumulate(steps.closeness))
    pairs = pairs[np.argsort(-np.concatenate(closeness), kind="stable")]
    for inside in (True, False):
        names, group = np.unique(
            Merges(len(cells), pairs, np.empty(0)).groups(len(pairs)), return_inverse=True
        )
        steps = by_ward(*_pooled(cells, group), labels[names] if inside else None)
        pairs = np.r_[pairs, names[steps.pairs]]
    return ClusterTree(pairs.astype(np.int32), labels.astype(np.int32), _levels(steps.closeness, scores))


def _levels(closeness: Array, scores: Array) -> tuple[int, ...]:
    """Finer ones where the score peaks, and coarser ones before the widest jumps in Ward's criterion."""
    k = len(closeness) + 1
    levels = [k]

    def add(candidates: Array, most: int) -> None:
        for level in candidates.tolist():
            if len(levels) < most and all(
                max(level / other, other / level) >= _LEVEL_RATIO for other in levels
            ):
                levels.append(level)

    counts = np.arange(len(scores))
    peaks = [c for c in counts[k + 1 : -1] if scores[c] >= scores[int(c / 1.3) : int(c * 1.3) + 2].max() > 0]
    add(
        np.array([c for c in sorted(peaks, key=lambda c: -scores[c]) if scores[c] > scores.max() / 2], int), 3
    )
    add(k - 1 - np.argsort(closeness[1:] / closeness[:-1], kind="stable"), min(len(levels) + 3, _MOST_LEVELS))
    return tuple(sorted(levels))


def _pooled(cells: Coreset, group_of: Array) -> tuple[Array, Array]:
    return group_means(cells.points, cells.weights, group_of), np.bincount(group_of, cells.weights)
