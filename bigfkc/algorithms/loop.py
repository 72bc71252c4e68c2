"""The alternating iteration that every core shares, with its starts and its choice of m."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from operator import itemgetter
from typing import Generic, Self, TypeVar

import numpy as np

from bigfkc.model import Model
from bigfkc.notes import Choice, Notes
from bigfkc.numerics.distances import priority_sample
from bigfkc.numerics.memberships import collapse, memberships
from bigfkc.numerics.seeding import crisp, nearest_seeds, relocated
from bigfkc.protocol import Problem
from bigfkc.values import Array

P = TypeVar("P")

TRIAL_POINTS = 3000  # starts and m are tried on about this many points
_TRIAL_ITERATIONS, _TRIAL_TOLERANCE = 25, 1e-2
_FIRST_M, _HIGHER_M, _LOWER_M = 1.1, (1.2, 1.35, 1.5, 1.75, 2.0), (1.05, 1.02, 1.01, 1.005, 1.002)
_LEAST_AGREEMENT, _LEAST_CERTAINTY = 0.95, 0.75
_LEAST_GAIN = 1e-3
# Among more clusters some pair is always trading a point, so a level objective also ends the iteration.
_MANY_CLUSTERS = 64


@dataclass(frozen=True, eq=False)
class Step(Generic[P]):
    """Where an iteration ended."""

    prototypes: P
    d2: Array
    u: Array
    m: float
    history: tuple[float, ...]
    converged: bool


_Ranked = tuple[tuple[float, float], Step[P]]


class UpdateRule(ABC, Generic[P]):
    """An algorithm's update equations on a fixed set of points. P holds its centres and what it learns."""

    weights: Array

    @abstractmethod
    def prototypes(self, u: Array, m: float, previous: P | None) -> P: ...

    @abstractmethod
    def sq_distances(self, prototypes: P) -> Array: ...

    @abstractmethod
    def to_points(self, indices: Array) -> Array:
        """Squared distances from every point to these, for seeding."""

    def memberships(self, d2: Array, m: float, previous: Array) -> Array:
        return memberships(d2, m)

    def objective(self, d2: Array, u: Array, m: float) -> float:
        return float(self.weights @ np.einsum("ij,ij->i", u**m, d2) / self.weights.sum())

    def seeded(self, n_clusters: int, rng: np.random.Generator) -> Array:
        """Memberships to start from."""
        return crisp(nearest_seeds(self.to_points, self.weights, n_clusters, rng), n_clusters)

    @property
    def seeds_vary(self) -> bool:
        """False if `seeded` always gives the same start, and no other should be tried."""
        return True

    def collapsed(self, step: Step[P]) -> bool:
        """Whether the memberships fail to tell the clusters apart, so that an automatic m must be lowered."""
        return collapse(step.u, self.weights) is not None

    def faults(self, step: Step[P]) -> float:
        """Starts are ranked by this, then by objective."""
        return 0.0

    def subset(self, indices: Array, weights: Array) -> Self | None:
        """The rule on some of the points, if its prototypes mean the same there. Starts are tried on it."""
        return None


@dataclass(frozen=True)
class Restarts:
    starts: int
    max_iterations: int
    tolerance: float  # on the largest change in a membership


def iterate(rule: UpdateRule[P], u: Array, m: float, most: int, tolerance: float) -> Step[P]:
    prototypes, history = None, []
    while True:
        prototypes = rule.prototypes(u, m, prototypes)
        d2 = rule.sq_distances(prototypes)
        previous, u = u, rule.memberships(d2, m, u)
        history.append(rule.objective(d2, u, m))
        converged = bool(np.abs(u - previous).max() < tolerance)
        if u.shape[1] > _MANY_CLUSTERS and len(history) > 2:
            converged |= bool(np.ptp(history[-3:]) < tolerance / 100 * abs(history[-1]))
        if converged or len(history) >= most:
            return Step(prototypes, d2, u, m, tuple(history), converged)


def solve(
    rule: UpdateRule[P],
    problem: Problem,
    start: Model | None,
    m: float | None,
    restarts: Restarts,
    rng: np.random.Generator,
) -> tuple[Step[P], Notes]:
    """Try the warm start and fresh ones, choose m if it is None, and iterate the best to convergence."""
    trial, indices = _trial_rule(rule, problem.n_clusters, rng)
    warm = None
    if start is not None and start.n_clusters == problem.n_clusters:
        warm = start.memberships(problem.points[indices])
    elif problem.initial:
        warm = problem.initial(problem.points[indices])
    n_fresh = restarts.starts if problem.final else (0 if warm is not None else min(2, restarts.starts))

    def best_at(m: float) -> Step[P]:
        ranked = [] if warm is None else [_ranked(trial, _try(trial, warm, m), problem.loyalty)]
        if n_fresh:
            ranked.append(_best_fresh(trial, problem.n_clusters, m, n_fresh, rng))
        return min(ranked, key=itemgetter(0))[1]

    def finished(step: Step[P]) -> Step[P]:
        u = step.u if trial is rule else memberships(rule.sq_distances(step.prototypes), step.m)
        most, tolerance = restarts.max_iterations, restarts.tolerance
        if not problem.final:
            most, tolerance = min(most, 2 * _TRIAL_ITERATIONS), max(tolerance, _TRIAL_TOLERANCE)
        last = iterate(rule, u, step.m, most, tolerance)
        return replace(last, history=step.history * (trial is rule) + last.history)

    if m is not None and not _inherited(m, problem, start):
        last = finished(best_at(m))
        return last, Notes(history=last.history)

    step, reason = best_at(m or _FIRST_M), ""
    while (lower := _below(step.m)) and trial.collapsed(_settled(trial, step)):
        step, reason = best_at(lower), f"the memberships collapsed at {step.m}"
    if m is None and not reason:
        step, reason = _fuzziest(trial, step)
    # A collapse can be too slow for the trials to show, or need all the points.
    last = finished(step)
    while (lower := _below(last.m)) and rule.collapsed(last):
        last, reason = finished(best_at(lower)), f"the memberships collapsed at {last.m}"
    return last, Notes((Choice("m", last.m, reason),) if reason else (), history=last.history)


def _inherited(m: float, problem: Problem, start: Model | None) -> bool:
    """Whether a final fit has taken over an m that was chosen for an earlier one, and may still lower it."""
    if start is None or problem.representative or not problem.final:
        return False
    return any(choice.name == "m" and choice.value == m for choice in start.notes.choices)


def _below(m: float) -> float | None:
    return max((lower for lower in (*_LOWER_M, _FIRST_M, *_HIGHER_M) if lower < m), default=None)


def _trial_rule(
    rule: UpdateRule[P], n_clusters: int, rng: np.random.Generator
) -> tuple[UpdateRule[P], Array]:
    """A weighted subset that favours distant points, so that a small remote group still gets its seed."""
    weights, size = rule.weights, max(TRIAL_POINTS, 8 * n_clusters)
    if len(weights) > 1.5 * size:
        d2 = rule.to_points(np.array([weights.argmax()]))[:, 0]
        importance = weights * (1 + d2 / (np.average(d2, weights=weights) or 1))
        indices, factors = priority_sample(importance, size, rng)
        if (subset := rule.subset(indices, weights[indices] * factors)) is not None:
            return subset, indices
    return rule, np.arange(len(weights))


def _best_fresh(
    rule: UpdateRule[P], n_clusters: int, m: float, starts: int, rng: np.random.Generator
) -> _Ranked[P]:
    """The best of several starts, then improved by moving one centre at a time."""
    if not rule.seeds_vary:
        return _ranked(rule, _try(rule, rule.seeded(n_clusters, rng), m))
    tried = (_ranked(rule, _try(rule, rule.seeded(n_clusters, rng), m)) for _ in range(starts))
    best, failures = min(tried, key=itemgetter(0)), 0
    for _ in range(3 * starts if n_clusters > 2 else 0):
        labels = relocated(rule.to_points, rule.weights, best[1].d2, rng)
        moved = _ranked(rule, _try(rule, crisp(labels, n_clusters), m))
        if _ranked(rule, best[1], _LEAST_GAIN)[0] > moved[0]:
            best = moved
        elif (failures := failures + 1) == 2:
            break
    return best


def _try(rule: UpdateRule[P], u: Array, m: float) -> Step[P]:
    return iterate(rule, u, m, _TRIAL_ITERATIONS, _TRIAL_TOLERANCE)


def _settled(rule: UpdateRule[P], step: Step[P]) -> Step[P]:
    """A collapse is slow, so it only shows under a tighter tolerance."""
    return iterate(rule, step.u, step.m, 2 * _TRIAL_ITERATIONS, _TRIAL_TOLERANCE / 10)


def _ranked(rule: UpdateRule[P], step: Step[P], bonus: float = 0.0) -> _Ranked[P]:
    objective = step.history[-1]
    return (rule.faults(step), objective - bonus * abs(objective)), step


def _fuzziest(rule: UpdateRule[P], step: Step[P]) -> tuple[Step[P], str]:
    """Raise m for as long as the partition stays put and the memberships still say something."""
    labels, shares = step.u.argmax(axis=1), rule.weights / rule.weights.sum()
    for m in _HIGHER_M:
        higher = _settled(rule, replace(step, m=m))
        if rule.collapsed(higher):
            return step, f"the memberships collapse at {m}"
        if shares @ higher.u.max(axis=1) < _LEAST_CERTAINTY:
            return step, f"at {m} the mean top membership falls below {_LEAST_CERTAINTY}"
        if shares @ (higher.u.argmax(axis=1) == labels) < _LEAST_AGREEMENT:
            return step, f"at {m} over {1 - _LEAST_AGREEMENT:.0%} of the points change cluster"
        step = higher
    return step, "the usual value, which keeps these clusters apart"
