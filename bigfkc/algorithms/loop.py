"""The alternating iteration that the cores share, with its restarts and its choice of the fuzzifier m."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import Generic, Self, TypeVar

import numpy as np

from bigfkc.model import Model
from bigfkc.notes import Choice, Notes
from bigfkc.numerics.distances import priority_sample
from bigfkc.numerics.memberships import describe_collapse, memberships
from bigfkc.numerics.seeding import crisp, nearest_seeds, relocate_centre
from bigfkc.protocol import Problem
from bigfkc.values import Array

P = TypeVar("P")  # the type of an update rule's prototypes

# A trial is a short run that tries one start or one value of m, on about this many points.
_TRIAL_POINTS = 3000
_TRIAL_ITERATIONS = 25
_TRIAL_TOLERANCE = 1e-2

# An automatic m starts at _FIRST_M, and then moves through the higher values or the lower ones.
_FIRST_M = 1.1
_HIGHER_M = (1.2, 1.35, 1.5, 1.75, 2.0)
_LOWER_M = (1.05, 1.02, 1.01, 1.005, 1.002)
_MIN_AGREEMENT = 0.95  # This share of the points must keep their cluster as m rises.
_MIN_TOP_MEMBERSHIP = 0.75

_MIN_RELOCATION_GAIN = 1e-3  # Relocating a centre must lower the objective by this share.
_MAX_FAILED_RELOCATIONS = 2
# Above this many clusters some pair is always trading a point, so a flat objective also ends the iteration.
_MANY_CLUSTERS = 64


@dataclass(frozen=True, eq=False)
class Step(Generic[P]):
    """The state in which `iterate` stopped."""

    prototypes: P
    d2: Array  # (n_points, n_clusters)
    u: Array  # (n_points, n_clusters)
    m: float
    history: tuple[float, ...]  # the objective after each iteration
    converged: bool


class UpdateRule(ABC, Generic[P]):
    """An algorithm's update equations on a fixed set of points. P holds its centres and what it learns."""

    weights: Array

    @abstractmethod
    def prototypes(self, u: Array, m: float, previous: P | None) -> P: ...

    @abstractmethod
    def sq_distances(self, prototypes: P) -> Array: ...

    @abstractmethod
    def sq_distances_to(self, indices: Array) -> Array:
        """Return the squared distances from every point to the points at `indices`, for seeding."""

    def memberships(self, d2: Array, m: float, previous: Array) -> Array:
        return memberships(d2, m)

    def objective(self, d2: Array, u: Array, m: float) -> float:
        return float(self.weights @ np.einsum("ij,ij->i", u**m, d2) / self.weights.sum())

    def seed_memberships(self, n_clusters: int, rng: np.random.Generator) -> Array:
        """Return memberships to start from."""
        return crisp(nearest_seeds(self.sq_distances_to, self.weights, n_clusters, rng), n_clusters)

    @property
    def has_random_seeds(self) -> bool:
        """False if `seed_memberships` always gives the same start, so that no other should be tried."""
        return True

    def is_collapsed(self, step: Step[P]) -> bool:
        """Return whether the memberships fail to tell the clusters apart, so an automatic m must fall."""
        return describe_collapse(step.u, self.weights) is not None

    def violation_rate(self, step: Step[P]) -> float:
        """Return the share of the hints that are broken. Starts are ranked by this, then by objective."""
        return 0.0

    def subset(self, indices: Array, weights: Array) -> Self | None:
        """Return the rule on some points, for trials, or None if its prototypes would not carry over."""
        return None


@dataclass(frozen=True)
class LoopSettings:
    n_starts: int
    max_iterations: int
    tolerance: float  # It applies to the largest change in any membership.


@dataclass(frozen=True, eq=False)
class _Candidate(Generic[P]):
    step: Step[P]
    cost: tuple[float, float]  # the violation rate, and then the objective


def iterate(rule: UpdateRule[P], u: Array, m: float, max_iterations: int, tolerance: float) -> Step[P]:
    """Update the prototypes and the memberships in turn, starting from the memberships `u`."""
    prototypes = None
    history = []
    while True:
        prototypes = rule.prototypes(u, m, prototypes)
        d2 = rule.sq_distances(prototypes)
        previous, u = u, rule.memberships(d2, m, u)
        history.append(rule.objective(d2, u, m))
        converged = bool(np.abs(u - previous).max() < tolerance)
        if u.shape[1] > _MANY_CLUSTERS and len(history) > 2:
            converged |= bool(np.ptp(history[-3:]) < tolerance / 100 * abs(history[-1]))
        if converged or len(history) >= max_iterations:
            return Step(prototypes, d2, u, m, tuple(history), converged)


def solve(
    rule: UpdateRule[P],
    problem: Problem,
    start: Model | None,
    m: float | None,
    settings: LoopSettings,
    rng: np.random.Generator,
) -> tuple[Step[P], Notes]:
    """Try the warm start and fresh ones, choose m if it is None, and iterate the best to convergence."""
    trial_rule, indices = _make_trial_rule(rule, problem.n_clusters, rng)
    warm_start = None
    if start is not None and start.n_clusters == problem.n_clusters:
        warm_start = start.memberships(problem.points[indices])
    elif problem.initial:
        warm_start = problem.initial(problem.points[indices])
    if not problem.final:
        settings = _reduce_effort(settings, has_warm_start=warm_start is not None)

    def find_best_start(m: float) -> Step[P]:
        candidates = []
        if warm_start is not None:
            candidates.append(_run_trial(trial_rule, warm_start, m, problem.loyalty))
        if settings.n_starts:
            candidates.append(_try_fresh_starts(trial_rule, problem.n_clusters, m, settings.n_starts, rng))
        return min(candidates, key=attrgetter("cost")).step

    def converge(step: Step[P]) -> Step[P]:
        if trial_rule is rule:
            last = iterate(rule, step.u, step.m, settings.max_iterations, settings.tolerance)
            return replace(last, history=step.history + last.history)
        u = memberships(rule.sq_distances(step.prototypes), step.m)
        return iterate(rule, u, step.m, settings.max_iterations, settings.tolerance)

    if m is not None and not _is_inherited(m, problem, start):
        last = converge(find_best_start(m))
        return last, Notes(history=last.history)

    step = find_best_start(m or _FIRST_M)
    reason = ""
    while (lower_m := _next_lower_m(step.m)) and trial_rule.is_collapsed(_settle(trial_rule, step)):
        reason = f"the memberships collapsed at {step.m}"
        step = find_best_start(lower_m)
    if m is None and not reason:
        step, reason = _raise_m(trial_rule, step)
    # A collapse can be too slow to show in the trials, or can need all the points.
    last = converge(step)
    while (lower_m := _next_lower_m(last.m)) and rule.is_collapsed(last):
        reason = f"the memberships collapsed at {last.m}"
        last = converge(find_best_start(lower_m))
    choices = (Choice("m", last.m, reason),) if reason else ()
    return last, Notes(choices, history=last.history)


def count_trial_points(n_clusters: int) -> int:
    return max(_TRIAL_POINTS, 8 * n_clusters)


def _reduce_effort(settings: LoopSettings, has_warm_start: bool) -> LoopSettings:
    """Return cheaper settings, for a fit that only guides a later one."""
    return LoopSettings(
        n_starts=0 if has_warm_start else min(2, settings.n_starts),
        max_iterations=min(settings.max_iterations, 2 * _TRIAL_ITERATIONS),
        tolerance=max(settings.tolerance, _TRIAL_TOLERANCE),
    )


def _make_trial_rule(
    rule: UpdateRule[P], n_clusters: int, rng: np.random.Generator
) -> tuple[UpdateRule[P], Array]:
    """Return the rule on a weighted sample of its points, and their indices.

    The sample favours distant points, so that a small remote group still gets a seed.
    """
    weights = rule.weights
    size = count_trial_points(n_clusters)
    if len(weights) > 1.5 * size:
        d2 = rule.sq_distances_to(np.array([weights.argmax()]))[:, 0]
        importance = weights * (1 + d2 / (np.average(d2, weights=weights) or 1))
        indices, factors = priority_sample(importance, size, rng)
        subset = rule.subset(indices, weights[indices] * factors)
        if subset is not None:
            return subset, indices
    return rule, np.arange(len(weights))


def _try_fresh_starts(
    rule: UpdateRule[P], n_clusters: int, m: float, n_starts: int, rng: np.random.Generator
) -> _Candidate[P]:
    """Take the best of several starts, and then improve it by relocating one centre at a time."""
    if not rule.has_random_seeds:
        return _run_trial(rule, rule.seed_memberships(n_clusters, rng), m)
    candidates = (_run_trial(rule, rule.seed_memberships(n_clusters, rng), m) for _ in range(n_starts))
    best = min(candidates, key=attrgetter("cost"))
    if n_clusters <= 2:
        return best
    n_failures = 0
    for _ in range(3 * n_starts):
        labels = relocate_centre(rule.sq_distances_to, rule.weights, best.step.d2, rng)
        candidate = _run_trial(rule, crisp(labels, n_clusters), m)
        if candidate.cost < _cost(rule, best.step, _MIN_RELOCATION_GAIN):
            best = candidate
        else:
            n_failures += 1
            if n_failures == _MAX_FAILED_RELOCATIONS:
                break
    return best


def _run_trial(rule: UpdateRule[P], u: Array, m: float, discount: float = 0.0) -> _Candidate[P]:
    step = iterate(rule, u, m, _TRIAL_ITERATIONS, _TRIAL_TOLERANCE)
    return _Candidate(step, _cost(rule, step, discount))


def _cost(rule: UpdateRule[P], step: Step[P], discount: float) -> tuple[float, float]:
    """Return what starts are ranked by. To win, a rival must lower the objective by the share `discount`."""
    objective = step.history[-1]
    return rule.violation_rate(step), objective - discount * abs(objective)


def _settle(rule: UpdateRule[P], step: Step[P]) -> Step[P]:
    """Continue a trial under a tighter tolerance, since a collapse is too slow to show without it."""
    return iterate(rule, step.u, step.m, 2 * _TRIAL_ITERATIONS, _TRIAL_TOLERANCE / 10)


def _is_inherited(m: float, problem: Problem, start: Model | None) -> bool:
    """Return whether a final fit took over an m that was chosen for an earlier one, and so may lower it."""
    if start is None or problem.representative or not problem.final:
        return False
    return any(choice.name == "m" and choice.value == m for choice in start.notes.choices)


def _next_lower_m(m: float) -> float | None:
    return max((lower for lower in (*_LOWER_M, _FIRST_M, *_HIGHER_M) if lower < m), default=None)


def _raise_m(rule: UpdateRule[P], step: Step[P]) -> tuple[Step[P], str]:
    """Raise m while the labels hold and the memberships stay informative. Also return why it stopped."""
    labels = step.u.argmax(axis=1)
    shares = rule.weights / rule.weights.sum()
    for m in _HIGHER_M:
        fuzzier = _settle(rule, replace(step, m=m))
        if rule.is_collapsed(fuzzier):
            return step, f"the memberships collapse at {m}"
        if shares @ fuzzier.u.max(axis=1) < _MIN_TOP_MEMBERSHIP:
            return step, f"at {m} the mean top membership falls below {_MIN_TOP_MEMBERSHIP}"
        if shares @ (fuzzier.u.argmax(axis=1) == labels) < _MIN_AGREEMENT:
            return step, f"at {m} over {1 - _MIN_AGREEMENT:.0%} of the points change cluster"
        step = fuzzier
    return step, "the usual value, which keeps these clusters apart"
