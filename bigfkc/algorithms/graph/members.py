"""One member of the ensemble: micro-clusters of a part of the points, and the order in which they merge."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from scipy import sparse

from bigfkc.algorithms.graph import tuning
from bigfkc.algorithms.graph.by_density import VIEWS, by_density
from bigfkc.algorithms.graph.by_layout import by_layout
from bigfkc.algorithms.graph.linkage import Merges, by_links
from bigfkc.algorithms.graph.micro_clusters import MicroClusters
from bigfkc.algorithms.graph.neighbour_graph import NeighbourGraph
from bigfkc.numerics.distances import sq_differences
from bigfkc.numerics.seeding import crisp
from bigfkc.values import Array, Value

PARTS = 3  # the fewest micro-clusters to a cluster, if there are points enough


@dataclass(frozen=True, eq=False)
class Member(Value, name="graph-member"):
    """Arrays of shape (n_steps, 2) describe the two groups that each merge joins."""

    parts: MicroClusters
    merges: Merges
    inside: Array  # (n_steps, 2): the strength of the edges within the group

    @classmethod
    def of(cls, parts: MicroClusters) -> Self:
        links = parts.links()
        merges = by_links(links, np.maximum(parts.volume, links.sum(axis=1)), tuning.VOLUME_POWER)
        del links
        place, starts, stops = merges.spans
        joined_at = np.full((len(parts), len(parts)), len(parts) - 1, np.int16)
        for step, ((a, b), (_, c)) in enumerate(zip(starts.tolist(), stops.tolist(), strict=True)):
            joined_at[a:b, b:c] = joined_at[b:c, a:b] = step
        gained = np.bincount(joined_at[tuple(place[parts.ends])], parts.strengths, len(parts)).tolist()
        loops = parts.ends[0] == parts.ends[1]
        totals, inside = np.bincount(parts.ends[0, loops], parts.strengths[loops], len(parts)).tolist(), []
        for step, (kept, gone) in enumerate(merges.pairs.tolist()):
            inside.append((totals[kept], totals[gone]))
            totals[kept] += totals[gone] + gained[step]
        return cls(parts, merges, np.array(inside).reshape(-1, 2))

    def scores(self, least: float = 0.0, support: Array | float = 1.0, chance: float = 0.0) -> Array:
        """For each number of clusters from 0: the best worth of a cut with so many that weigh `least`.

        A cluster is worth its weight, times how far the log of the closeness falls while it lasts. That is
        discounted if other members do not find it, if its edges leave it, or if it holds most of the data.
        The last discount stops short of the `chance` score, or a dominant cluster would be cut into pieces.
        """
        merges, n = self.merges, len(self.parts)
        mass = merges.sums(self.parts.mass)
        volume = merges.sums(np.bincount(self.parts.ends[0], self.parts.strengths, n)) + 1e-30
        heights, steps = np.log(merges.closeness), np.arange(n - 1)[:, None].repeat(2, axis=1)
        # A micro-cluster was never seen to form, so it has no life to measure.
        life = np.where(self._born >= 0, heights[self._born] - heights[steps], 0)
        life /= 1 + life / tuning.LONG_LIFE
        quality = (
            life * support**tuning.SUPPORT_POWER * np.minimum(self.inside / volume, 1) ** tuning.INSIDE_POWER
        )
        floor = np.minimum(tuning.LEAST_REST * quality, 2 * chance)
        worth = mass**tuning.MASS_POWER * np.maximum(quality * np.abs(1 - volume) ** tuning.REST_POWER, floor)
        worth *= mass >= least * (1 - 1e-6)
        scores, top = np.zeros(n + 1), self.most_clusters + 1
        np.maximum.at(scores, self._counts(least)[:top], self._by_cut(worth)[:top])
        return scores[:top]

    @property
    def is_crowded(self) -> bool:
        """Whether there may be more clusters than these micro-clusters can show."""
        many = max(len(self.parts) // 4, 1)
        return bool(self.scores().argmax() > many / 2 or self._by_cut(self.inside)[many] > 0.99)

    @property
    def most_clusters(self) -> int:
        """That it can score."""
        return min(max(len(self.parts) // 2, 1), round(1.3 * tuning.MOST_TRACED))

    def labels(self, k: int, least: float) -> Array:
        """Each point's cluster. If so many can weigh `least`, they do, and lighter groups join them."""
        counts, parts = self._counts(least), self.parts
        if counts.max() < k:
            return self.merges.cut(k)[parts.of_points]
        labels = self.merges.cut(int(np.argmax(counts >= k)))
        heavy = np.bincount(labels, parts.mass)[labels] >= least * (1 - 2e-6)
        labels[~heavy] = labels[heavy][sq_differences(parts.means[~heavy], parts.means[heavy]).argmin(axis=1)]
        return self._straightened(np.unique(labels, return_inverse=True)[1], least)[parts.of_points]

    @cached_property
    def _born(self) -> Array:
        """(n_steps, 2): the step that made the group, or -1."""
        made, born = [-1] * len(self.parts), []
        for step, (kept, gone) in enumerate(self.merges.pairs.tolist()):
            born.append((made[kept], made[gone]))
            made[kept] = step
        return np.array(born, int).reshape(-1, 2)

    def _by_cut(self, values: Array) -> Array:
        """For each number of groups from 0, the sum of the groups' values."""
        n = len(self.parts)
        change = np.bincount(self._born.ravel() + 1, values.ravel(), n).astype(np.float64)
        change[1:] -= values.sum(axis=1)
        return np.r_[0, np.maximum(np.cumsum(change)[::-1], 0)]

    def _counts(self, least: float) -> Array:
        """For each number of groups from 0, how many of them weigh `least`."""
        counts = (
            self._by_cut(1.0 * (self.merges.sums(self.parts.mass) >= least * (1 - 1e-6))).round().astype(int)
        )
        counts[1] = 1
        return counts

    def _straightened(self, labels: Array, least: float) -> Array:
        """Greedy merges leave ragged borders. So a micro-cluster goes where its random walks end."""
        (starts, ends), n = self.parts.ends, len(self.parts)
        volume = np.bincount(starts, self.parts.strengths, n) + 1e-30
        step = sparse.csr_array((self.parts.strengths / volume[starts], (starts, ends)), (n, n), np.float32)
        mass = np.bincount(labels, self.parts.mass)
        for _ in range(4):
            walks = crisp(labels, len(mass))
            for _ in range(6):
                walks = step @ walks
            # Walks are judged beside the share that stays in each cluster, or small ones would melt away.
            stays = np.bincount(labels, volume * walks[np.arange(n), labels]) / np.bincount(labels, volume)
            moved = np.where(walks.any(axis=1), (walks / (stays + 1e-9)).argmax(axis=1), labels)
            shrunk = np.bincount(moved, self.parts.mass, len(mass)) < np.maximum(mass / 2, least)
            moved = np.where(shrunk[labels], labels, moved)
            if np.array_equal(moved, labels) or not np.bincount(moved, minlength=len(mass)).all():
                break
            labels = moved
        return labels


def fitted_member(shared: tuple[NeighbourGraph, int], item: tuple[int, np.random.SeedSequence]) -> Member:
    """Runs on a worker. `shared` holds the graph and the fewest clusters; `item` a number and a seed."""
    (graph, fewest), (number, seed) = shared, item
    rng, n = np.random.default_rng(seed), len(graph.data)
    kept = rng.permutation(n) < max(tuning.MEMBER_SHARE * n, PARTS * fewest)
    most = max(int(kept.sum()) // (1 if graph.thin else PARTS), 200)
    counts = sorted({max(min(count, most), PARTS * fewest) for count in tuning.MICRO_CLUSTERS})
    if graph.thin:
        tries = by_density(graph.data, kept, counts, VIEWS[number % len(VIEWS)], rng)
    else:
        tries = by_layout(graph, kept, counts, rng)
    for parts in tries:
        member = Member.of(parts)
        if not member.is_crowded and fewest <= len(parts) / 4:
            break
    return member
