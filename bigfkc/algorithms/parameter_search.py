"""An evolutionary search for a core's parameters.

A core's own objective cannot compare parameters, since it shrinks as the kernel widens or m grows. A
candidate is judged instead by the normalised cut of its labels in the points' nearest-neighbour graph, which
is small when clusters meet where there are few points.
"""

from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np

from bigfkc.algorithms.base import Count, KernelCore
from bigfkc.algorithms.loop import P
from bigfkc.model import Model
from bigfkc.neighbours.exact import Neighbours
from bigfkc.neighbours.k_means import coreset_of
from bigfkc.notes import Choice, Notes
from bigfkc.numerics.centring import Centring
from bigfkc.numerics.coreset import Coreset
from bigfkc.protocol import Problem
from bigfkc.values import Array

_POINTS, _NEIGHBOURS, _CANDIDATES_PER_GENE = 400, 7, 4
_FEW_CLUSTERS = 5  # above this, a candidate gets one start
_GAMMA_RATIOS, _M_RANGE = (0.25, 64.0), (1.05, 2.5)
_TIE_BREAK = 1e-3  # of the cut: among equals, the candidate nearest the defaults wins
_LEAST_CERTAINTY = 0.5  # of the way from equal to crisp memberships; a candidate pays for falling short
_REASON = "found by the evolutionary search"


@dataclass(frozen=True, kw_only=True)
class Searching(KernelCore[P]):
    genes: ClassVar[dict[str, tuple[float, float]]]  # the range of each parameter of its own

    search: bool = False
    generations: Count = 6

    def memory(self, n_points: int, n_features: int, n_clusters: int) -> int:
        memory = super().memory
        searched = min(n_points, _search_size(n_clusters)) * self.search
        return memory(n_points, n_features, n_clusters) + searched * (16 * searched + 32 * n_features)

    def fit(self, problem: Problem, *, start: Model | None, rng: np.random.Generator) -> Model:
        if not self.search:
            return super().fit(problem, start=start, rng=rng)
        if start is not None and not (problem.representative and problem.final):
            found = {choice.name: choice.value for choice in start.notes.choices if choice.reason == _REASON}
            return self._fitted_with(found, problem, start, rng)
        scorer = _CutScorer.of(coreset_of(problem.data, _search_size(problem.n_clusters), rng, rounds=3))
        found, winner = self._evolved(scorer, problem.n_clusters, rng)
        # Starts are ranked by the objective, which may prefer a partition that the search rejected.
        searched = self._fitted_with(found, replace(problem, loyalty=1.0, representative=True), winner, rng)
        usual = self._fitted_with({}, problem, start, rng)
        if scorer.cost(searched) <= scorer.cost(usual):
            return searched
        return usual.noting(
            Notes((Choice("search", "set aside", "the defaults did better on all the points"),))
        )

    def _fitted_with(
        self, found: dict[str, Any], problem: Problem, start: Model | None, rng: np.random.Generator
    ) -> Model:
        model = replace(self, search=False, **found).fit(problem, start=start, rng=rng)
        choices = [Choice(name, value, _REASON) for name, value in found.items()]
        return model.noting(Notes(tuple(choice for choice in choices if choice not in model.notes.choices)))

    def _evolved(
        self, scorer: "_CutScorer", n_clusters: int, rng: np.random.Generator
    ) -> tuple[dict[str, Any], Model]:
        from scipy.optimize import differential_evolution

        data = scorer.data
        few = Problem(data.points, data.weights, n_clusters, scatter=data.scatter)
        ranges, defaults = dict(self.genes), {name: getattr(self, name) for name in self.genes}
        if self.m is None:
            ranges["m"], defaults["m"] = _M_RANGE, 1.3
        if self.gamma is None:
            kernel: Any = self.kernel_type.fit(data, self.request(n_clusters), rng)[0]
            low, high = np.multiply(kernel.gamma, _GAMMA_RATIOS)
            ranges["gamma"], defaults["gamma"] = (low, high), kernel.gamma
        lows, highs = np.log(list(ranges.values())).T
        usual = np.clip((np.log(list(defaults.values())) - lows) / (highs - lows), 0, 1)
        starts, seed = 2 if n_clusters <= _FEW_CLUSTERS else 1, rng.integers(2**63)
        hasty = replace(self, search=False, starts=starts, max_iterations=30, tolerance=1e-3, landmarks=None)

        def settings(genome: Array) -> dict[str, Any]:
            return dict(zip(ranges, np.exp(lows + genome * (highs - lows)).tolist(), strict=True))

        def fitted(genome: Array) -> Model:
            return replace(hasty, **settings(genome)).fit(few, start=None, rng=np.random.default_rng(seed))

        genome = differential_evolution(
            lambda genome: scorer.cost(fitted(genome)) + _TIE_BREAK * np.mean((genome - usual) ** 2),
            [(0, 1)] * len(ranges),
            maxiter=self.generations,
            popsize=_CANDIDATES_PER_GENE,
            x0=usual,
            atol=_TIE_BREAK,
            polish=False,
            rng=rng,
        ).x
        return settings(genome), fitted(genome)


@dataclass(frozen=True, eq=False)
class _CutScorer:
    data: Coreset
    nearest: Array

    @classmethod
    def of(cls, data: Coreset) -> "_CutScorer":
        points = Centring.of(data.points)(data.points)
        return cls(data, Neighbours(points)(points, min(len(points), _NEIGHBOURS + 1))[0][:, 1:])

    def cost(self, model: Model) -> float:
        u, weights, even = model.memberships(self.data.points), self.data.weights, 1 / model.n_clusters
        vagueness = even + _LEAST_CERTAINTY * (1 - even) - np.average(u.max(axis=1), weights=weights)
        return normalised_cut(u.argmax(axis=1), self.nearest, weights, model.n_clusters) + max(vagueness, 0)


def normalised_cut(labels: Array, nearest: Array, weights: Array, n_clusters: int) -> float:
    """The mean over the clusters of the share of their edges that leave them. An empty cluster counts 1."""
    tails, heads = np.repeat(labels, nearest.shape[1]), labels[nearest].ravel()
    ends, strength = np.r_[tails, heads], np.tile(np.repeat(weights, nearest.shape[1]), 2)
    volume = np.bincount(ends, strength, n_clusters)
    kept = np.bincount(ends, strength * np.tile(tails == heads, 2), n_clusters)
    return 1 - float(np.mean(kept / np.maximum(volume, 1e-300)))


def _search_size(n_clusters: int) -> int:
    return max(_POINTS, 16 * n_clusters)
