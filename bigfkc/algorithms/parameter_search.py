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
from bigfkc.neighbours.k_means import build_coreset
from bigfkc.notes import Choice, Notes
from bigfkc.numerics.centring import Centring
from bigfkc.numerics.coreset import Coreset
from bigfkc.protocol import Problem
from bigfkc.values import Array

_SEARCH_POINTS = 400
_NEIGHBOURS = 7
_CANDIDATES_PER_GENE = 4
_MAX_CLUSTERS_FOR_TWO_STARTS = 5  # With more clusters, a candidate gets one start.
_GAMMA_RATIO_RANGE = (0.25, 64.0)
_M_RANGE = (1.05, 2.5)
_DEFAULT_M = 1.3
_TIE_BREAK = 1e-3  # Among equal cuts, this small penalty favours the candidate nearest the defaults.
# A candidate is penalised if its memberships get less than this share of the way from equal to crisp.
_MIN_CERTAINTY = 0.5
_REASON = "found by the evolutionary search"


@dataclass(frozen=True, kw_only=True)
class SearchingCore(KernelCore[P]):
    """A core that can tune m, gamma and its own parameters by differential evolution."""

    genes: ClassVar[dict[str, tuple[float, float]]]  # the range to search for each of the core's parameters

    search: bool = False
    generations: Count = 6

    def memory(self, n_points: int, n_features: int, n_clusters: int) -> int:
        n_searched = min(n_points, _count_search_points(n_clusters)) if self.search else 0
        search_matrices = 16 * n_searched**2
        search_points = 32 * n_searched * n_features
        return super().memory(n_points, n_features, n_clusters) + search_matrices + search_points

    def fit(self, problem: Problem, *, start: Model | None, rng: np.random.Generator) -> Model:
        if not self.search:
            return super().fit(problem, start=start, rng=rng)
        if start is not None and not (problem.representative and problem.final):
            tuned = {choice.name: choice.value for choice in start.notes.choices if choice.reason == _REASON}
            return self._fit_with(tuned, problem, start, rng)
        sample = build_coreset(problem.data, _count_search_points(problem.n_clusters), rng, rounds=3)
        scorer = _CutScorer.from_coreset(sample)
        tuned, winner = self._evolve_parameters(scorer, problem.n_clusters, rng)
        # Starts are ranked by the objective, which may prefer a partition that the search rejected.
        tuned_model = self._fit_with(tuned, replace(problem, loyalty=1.0, representative=True), winner, rng)
        default_model = self._fit_with({}, problem, start, rng)
        if scorer.cost(tuned_model) <= scorer.cost(default_model):
            return tuned_model
        choice = Choice("search", "set aside", "the defaults did better on all the points")
        return default_model.noting(Notes((choice,)))

    def _fit_with(
        self, parameters: dict[str, Any], problem: Problem, start: Model | None, rng: np.random.Generator
    ) -> Model:
        model = replace(self, search=False, **parameters).fit(problem, start=start, rng=rng)
        choices = [Choice(name, value, _REASON) for name, value in parameters.items()]
        return model.noting(Notes(tuple(choice for choice in choices if choice not in model.notes.choices)))

    def _evolve_parameters(
        self, scorer: "_CutScorer", n_clusters: int, rng: np.random.Generator
    ) -> tuple[dict[str, Any], Model]:
        """Return the best parameters, and the model that they give on the scorer's points."""
        from scipy.optimize import differential_evolution

        data = scorer.data
        problem = Problem(data.points, data.weights, n_clusters, scatter=data.scatter)
        ranges = dict(self.genes)
        defaults = {name: getattr(self, name) for name in self.genes}
        if self.m is None:
            ranges["m"] = _M_RANGE
            defaults["m"] = _DEFAULT_M
        if self.gamma is None:
            kernel: Any = self.kernel_type.fit(data, self.kernel_settings(n_clusters), rng)[0]
            low, high = np.multiply(kernel.gamma, _GAMMA_RATIO_RANGE)
            ranges["gamma"] = (low, high)
            defaults["gamma"] = kernel.gamma
        # A genome holds each parameter's position in its range, from 0 to 1 on a log scale.
        lows, highs = np.log(list(ranges.values())).T
        default_genome = np.clip((np.log(list(defaults.values())) - lows) / (highs - lows), 0, 1)
        starts = 2 if n_clusters <= _MAX_CLUSTERS_FOR_TWO_STARTS else 1
        quick = replace(self, search=False, starts=starts, max_iterations=30, tolerance=1e-3, landmarks=None)
        seed = rng.integers(2**63)

        def decode_genome(genome: Array) -> dict[str, Any]:
            return dict(zip(ranges, np.exp(lows + genome * (highs - lows)).tolist(), strict=True))

        def fit_genome(genome: Array) -> Model:
            core = replace(quick, **decode_genome(genome))
            return core.fit(problem, start=None, rng=np.random.default_rng(seed))

        def cost(genome: Array) -> float:
            return scorer.cost(fit_genome(genome)) + _TIE_BREAK * np.mean((genome - default_genome) ** 2)

        best = differential_evolution(
            cost,
            [(0, 1)] * len(ranges),
            maxiter=self.generations,
            popsize=_CANDIDATES_PER_GENE,
            x0=default_genome,
            atol=_TIE_BREAK,
            polish=False,
            rng=rng,
        ).x
        return decode_genome(best), fit_genome(best)


@dataclass(frozen=True, eq=False)
class _CutScorer:
    data: Coreset
    nearest: Array  # (n_points, n_neighbours), without the point itself

    @classmethod
    def from_coreset(cls, data: Coreset) -> "_CutScorer":
        points = Centring.fit(data.points)(data.points)
        nearest, _ = Neighbours(points)(points, min(len(points), _NEIGHBOURS + 1))
        return cls(data, nearest[:, 1:])

    def cost(self, model: Model) -> float:
        """Return the normalised cut of the model's labels, plus a penalty for vague memberships."""
        u = model.memberships(self.data.points)
        weights = self.data.weights
        uniform = 1 / model.n_clusters
        shortfall = uniform + _MIN_CERTAINTY * (1 - uniform) - np.average(u.max(axis=1), weights=weights)
        return _normalised_cut(u.argmax(axis=1), self.nearest, weights, model.n_clusters) + max(shortfall, 0)


def _normalised_cut(labels: Array, nearest: Array, weights: Array, n_clusters: int) -> float:
    """Return the mean share of a cluster's edges that leave it. An empty cluster counts as 1."""
    tail_labels = np.repeat(labels, nearest.shape[1])
    head_labels = labels[nearest].ravel()
    end_labels = np.r_[tail_labels, head_labels]
    end_weights = np.tile(np.repeat(weights, nearest.shape[1]), 2)
    volume = np.bincount(end_labels, end_weights, n_clusters)
    internal = np.bincount(end_labels, end_weights * np.tile(tail_labels == head_labels, 2), n_clusters)
    return 1 - float(np.mean(internal / np.maximum(volume, 1e-300)))


def _count_search_points(n_clusters: int) -> int:
    return max(_SEARCH_POINTS, 16 * n_clusters)
