"""Several members on one graph, and what they say together about the number of clusters."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from bigfkc.algorithms.graph import tuning
from bigfkc.algorithms.graph.count import mean_curve, supports
from bigfkc.algorithms.graph.members import Member, fitted_member
from bigfkc.algorithms.graph.neighbour_graph import NeighbourGraph
from bigfkc.algorithms.graph.reference import without_clusters
from bigfkc.algorithms.graph.request import Request
from bigfkc.algorithms.graph.valleys import has_valley
from bigfkc.values import Array

_FEW = 20  # clusters


@dataclass(frozen=True, eq=False)
class Ensemble:
    graph: NeighbourGraph
    members: tuple[Member, ...]
    request: Request
    name: str  # leads the names of its stages
    seed: int

    @classmethod
    def of(cls, graph: NeighbourGraph, count: int, request: Request, name: str, seed: int) -> Self:
        return cls(graph, (), request, name, seed).grown(count)

    def grown(self, count: int) -> Self:
        """With more members, up to `count`. They are independent, so they run on the workers."""
        stages, shared = self.request.stages, (self.graph, self.request.fewest)
        items = [(i, np.random.SeedSequence([self.seed, i])) for i in range(len(self.members), count)]
        if not items:
            return self
        more = stages.once(f"{self.name}{count} members", lambda: stages.spread(fitted_member, shared, items))
        return replace(self, members=(*self.members, *more))

    def scores(self, chance: float = 0.0) -> Array:
        """For each number of clusters from 0."""
        members = zip(self.members, self._supports, strict=True)
        return mean_curve([member.scores(self.request.least_share, own, chance) for member, own in members])

    @cached_property
    def generous_scores(self) -> Array:
        """With the least discount on a cluster that holds most of the data."""
        return self.scores(np.inf)

    @cached_property
    def counting_scores(self) -> Array:
        """A layout's scores get two corrections.

        In a layout, a group of clusters lasts about as long as its clusters do, so strong structure in
        many points is divided more finely. And small clusters recur just because the members share a graph.
        """
        plain, scores = self._plain_scores, self.generous_scores
        # The reference costs a fit, and only matters here if a cut with a dominant cluster might win.
        if self.request.thorough and (scores[scores > plain * 1.001] > 0.6 * plain.max()).any():
            scores = self.scores(self._by_chance[: _FEW + 1].max())
        scores = _without_faint(scores)
        if self.graph.thin:
            return scores
        n = len(self.graph.data)
        evidence = self.strength**2 * n / (n + tuning.SMALL_SAMPLE)
        return self._discounted(scores) * np.arange(len(scores)) ** (tuning.FINENESS * evidence)

    @cached_property
    def strength(self) -> float:
        """From 0 to 1: how near the best score comes to that of plain clusters."""
        return min(float(_without_faint(self._plain_scores).max()) / tuning.STRONG, 1)

    @property
    def gaps(self) -> Array:
        """For each number of clusters from 0: how far the log of the closeness falls while that cut lasts."""
        falls = [np.diff(np.log(member.merges.closeness[::-1])) for member in self.members]
        return mean_curve([np.r_[0, 0, own, 0] for own in falls])

    def crossing(self, k: int) -> float:
        """The share of the neighbours that lie in another of k clusters."""
        labels = self.members[0].labels(k, tuning.SPECK / k)
        return float(np.mean(labels[self.graph.nearest] != labels[:, None]))

    @cached_property
    def structured(self) -> bool:
        """Whether the data has any clusters."""
        data, scores = self.graph.data, self._plain_scores
        if not self.request.thorough or scores.max() > tuning.BEYOND_CHANCE:
            return True
        if has_valley(data, self.members[0]):
            return True
        top = int(self._discounted(scores).argmax())
        needed = (tuning.LEAST_EXCESS + 4 / len(data) ** 0.5) * _onwards(self._by_chance, top)
        shown = _without_faint(scores)[: top + 1].max() > 0.7 * scores[top]
        return bool(shown and _onwards(scores, top) > needed)

    def _discounted(self, scores: Array) -> Array:
        """By half for clusters of a few points; in weak structure, of as many as a point has neighbours."""
        small = min(tuning.SMALL_CLUSTER / (self.strength**3 + 1e-9), tuning.NEIGHBOURS)
        return scores / (1 + small * np.arange(len(scores)) / len(self.graph.data))

    @cached_property
    def _plain_scores(self) -> Array:
        return self.scores()

    @cached_property
    def _supports(self) -> list[Array]:
        return supports(self.members, self.graph.data.weights)

    @cached_property
    def _by_chance(self) -> Array:
        """The scores of the same fit on a reference without clusters."""
        rng, name = np.random.default_rng([self.seed, tuning.MEMBERS]), f"{self.name}reference "
        points = without_clusters(self.graph.data, rng)
        graph = replace(NeighbourGraph.of(points, name, rng, self.request.stages), thin=self.graph.thin)
        anything = replace(self.request, fewest=1, least_share=0.0)
        return Ensemble.of(graph, tuning.REFERENCE_MEMBERS, anything, name, self.seed + 1).scores()


def _onwards(scores: Array, k: int) -> float:
    """One number's score is noisy, so this is their mean from k to its double, or over their last half."""
    k = max(min(k, len(scores) // 2), 2)
    return float(np.mean(scores[k : 2 * k + 3])) if k < len(scores) else 0.0


def _without_faint(scores: Array) -> Array:
    """Many small, faint clusters are the threads of a series, or rows that share one extreme value."""
    return scores * (scores >= tuning.FAINT * np.minimum(np.arange(len(scores)) / 60, 1))
