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
from bigfkc.notes import Choice, Notes
from bigfkc.numerics.condense import Summary, condense
from bigfkc.numerics.frame import Frame
from bigfkc.numerics.neighbours import Neighbours
from bigfkc.protocol import Problem
from bigfkc.values import Array

_POINTS, _NEIGHBOURS, _CANDIDATES_PER_GENE = 400, 7, 4
_GAMMA_RATIOS, _M_RANGE = (0.25, 64.0), (1.05, 2.5)
_TIE_BREAK = 1e-3  # of the cut: among equals, the candidate nearest the defaults wins
_REASON = "found by the evolutionary search"


@dataclass(frozen=True, kw_only=True)
class Searching(KernelCore[P]):
    genes: ClassVar[dict[str, tuple[float, float]]]  # the range of each parameter of its own

    search: bool = False
    generations: Count = 8

    def memory(self, n_points: int, n_features: int, n_clusters: int) -> int:
        memory = super().memory
        searched = min(n_points, _search_size(n_clusters)) * self.search
        return memory(n_points, n_features, n_clusters) + searched * (16 * searched + 32 * n_features)

    def fit(self, problem: Problem, *, start: Model | None, rng: np.random.Generator) -> Model:
        if not self.search:
            return super().fit(problem, start=start, rng=rng)
        if start is None or (problem.representative and problem.final):
            found, best = self._evolved(problem, rng)
            # Starts are ranked by the objective, which may prefer a partition that the search rejected.
            start, problem = start or best, replace(problem, loyalty=problem.loyalty if start else 1.0)
            problem = replace(problem, representative=True)
        else:
            found = {choice.name: choice.value for choice in start.notes.choices if choice.reason == _REASON}
        model = replace(self, search=False, **found).fit(problem, start=start, rng=rng)
        choices = [Choice(name, value, _REASON) for name, value in found.items()]
        return model.noting(Notes(tuple(choice for choice in choices if choice not in model.notes.choices)))

    def _evolved(self, problem: Problem, rng: np.random.Generator) -> tuple[dict[str, Any], Model]:
        from scipy.optimize import differential_evolution

        data = condense(problem.data, _search_size(problem.n_clusters), rng, rounds=3)
        few = Problem(data.points, data.weights, problem.n_clusters, scatter=data.scatter, final=False)
        ranges, defaults = dict(self.genes), {name: getattr(self, name) for name in self.genes}
        if self.m is None:
            ranges["m"], defaults["m"] = _M_RANGE, 1.3
        if self.gamma is None:
            kernel: Any = self.kernel_type.fit(data, self.request(few.n_clusters), rng)[0]
            low, high = np.multiply(kernel.gamma, _GAMMA_RATIOS)
            ranges["gamma"], defaults["gamma"] = (low, high), kernel.gamma
        lows, highs = np.log(list(ranges.values())).T
        usual = np.clip((np.log(list(defaults.values())) - lows) / (highs - lows), 0, 1)
        nearest, seed = _neighbours(data), rng.integers(2**63)

        def settings(genome: Array) -> dict[str, Any]:
            return dict(zip(ranges, np.exp(lows + genome * (highs - lows)).tolist(), strict=True))

        def fitted(genome: Array) -> Model:
            candidate = replace(self, search=False, **settings(genome))
            return candidate.fit(few, start=None, rng=np.random.default_rng(seed))

        def cost(genome: Array) -> float:
            labels = fitted(genome).memberships(data.points).argmax(axis=1)
            cut = normalised_cut(labels, nearest, data.weights, few.n_clusters)
            return cut + _TIE_BREAK * float(np.mean((genome - usual) ** 2))

        genome = differential_evolution(
            cost,
            [(0, 1)] * len(ranges),
            maxiter=self.generations,
            popsize=_CANDIDATES_PER_GENE,
            x0=usual,
            polish=False,
            rng=rng,
        ).x
        return settings(genome), fitted(genome)


def normalised_cut(labels: Array, nearest: Array, weights: Array, n_clusters: int) -> float:
    """The mean over the clusters of the share of their edges that leave them. An empty cluster counts 1."""
    tails, heads = np.repeat(labels, nearest.shape[1]), labels[nearest].ravel()
    ends, strength = np.r_[tails, heads], np.tile(np.repeat(weights, nearest.shape[1]), 2)
    volume = np.bincount(ends, strength, n_clusters)
    kept = np.bincount(ends, strength * np.tile(tails == heads, 2), n_clusters)
    return 1 - float(np.mean(kept / np.maximum(volume, 1e-300)))


def _search_size(n_clusters: int) -> int:
    return max(_POINTS, 16 * n_clusters)


def _neighbours(data: Summary) -> Array:
    points = Frame.of(data.points)(data.points)
    return Neighbours(points)(points, min(len(points), _NEIGHBOURS + 1))[0][:, 1:]
