"""The semi-supervised cores: an unsupervised core's equations under guidance.

MERGED algorithms.semisupervised.held_out: Choosing the width and the trust of `ss-kfcm` by known rows that are held out in turn.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from bigfkc.algorithms.base import KernelCore, NonNegative, Positive, Solution
from bigfkc.algorithms.fcmk import FCMK
from bigfkc.algorithms.guidance import Linked, Pinned, emphasised
from bigfkc.algorithms.kfcm import MeansCore
from bigfkc.algorithms.loop import TRIAL_POINTS, UpdateRule, iterate, solve
from bigfkc.algorithms.relational import LSL, RFCMK, FLeCK
from bigfkc.kernels.base import Kernel, KernelSettings
from bigfkc.kernels.classic import KERNELS
from bigfkc.model import KernelModel, Model
from bigfkc.notes import Choice, Notes
from bigfkc.numerics.distances import priority_sample
from bigfkc.protocol import Problem
from bigfkc.values import Array

_NARROWER = (4, 16, 64)  # multiples of the automatic gamma
_LEAST_GAIN = 0.03  # in the share of hints kept


def without_guidance(name: str, start: Model | None) -> Notes:
    """The warning of a guided core that has no hints. Only the first of a run's fits gives it."""
    return Notes(warnings=(f"No hints were given, so {name} ran without guidance.",) * (start is None))


@dataclass(frozen=True, kw_only=True)
class SSKFCM(MeansCore):
    algorithm = "ss-kfcm"
    kernels = ("rbf", *(name for name in KERNELS if name != "rbf"))

    trust: Positive | None = None  # a known row's weight, as a multiple of all its cluster's other rows

    @property
    def accepted_hints(self) -> frozenset[str]:
        return frozenset({"known_labels"})

    def memory(self, n_points: int, n_features: int, n_clusters: int) -> int:
        return super().memory(n_points, n_features, n_clusters) + 8 * n_points * (n_features + 2 * n_clusters)

    def solved(self, problem: Problem, start: Model | None, rng: np.random.Generator) -> Solution[Array]:
        if not problem.hints.kinds:
            solution = super().solved(problem, start, rng)
            return replace(solution, notes=solution.notes + without_guidance(self.name, start))
        request = self.request(problem.n_clusters)
        if start is not None and not (problem.representative and problem.final):
            kernel, m, notes = self.settings(replace(problem, representative=False), start, rng)
            earlier = (float(choice.value) for choice in notes.choices if choice.name == "trust")
            trust = self.trust or next(earlier, USUAL_TRUST)
        else:
            kernel, m, notes = self.settings(problem, start, rng)
            kernel, trust, choices = validated(kernel, self.trust, problem, request, rng)
            chosen = {choice.name for choice in choices}
            notes = replace(notes, choices=(*(c for c in notes.choices if c.name not in chosen), *choices))
        rule = Pinned.of(kernel, problem, request, trust, rng)
        step, solving = solve(rule, problem, start, m, self.restarts(problem.n_clusters), rng)
        return Solution(kernel, rule, step, notes + solving)


@dataclass(frozen=True, kw_only=True)
class PairGuided(KernelCore[Any]):
    """Goes before the unsupervised core among a class's bases."""

    trust: Positive = 0.5  # the weight of all the hinted rows, as a multiple of that of all the points
    strength: NonNegative = 1.0

    @property
    def accepted_hints(self) -> frozenset[str]:
        return frozenset({"should_link", "should_not_link"})

    def memory(self, n_points: int, n_features: int, n_clusters: int) -> int:
        cells = min(16 * n_clusters, n_clusters + 200)
        return super().memory(n_points, n_features, n_clusters) + 12 * cells * (n_points + 4 * cells)

    def rule(self, kernel: Any, problem: Problem, rng: np.random.Generator) -> UpdateRule[Any]:
        unguided = super().rule  # type: ignore[safe-super]
        if not problem.hints.kinds:
            return unguided(kernel, problem, rng)
        inner = unguided(kernel, emphasised(problem, self.trust), rng)
        return Linked(inner, problem.weights, problem.hints, self.strength)

    def fit(self, problem: Problem, *, start: Model | None, rng: np.random.Generator) -> Model:
        if not problem.hints.kinds:
            return super().fit(problem, start=start, rng=rng).noting(without_guidance(self.name, start))
        least, best = self._judged(problem, start, rng)
        settled = self.gamma is not None or (start is not None and not problem.representative)
        margin = max(_LEAST_GAIN, 2 / len(problem.hints.rows))
        for core, choices in self.alternatives(None if settled else getattr(best.kernel, "gamma", None)):
            if least <= margin:
                break
            faults, model = core._judged(problem, start, rng)
            if faults < least - margin:
                least, best = faults, model.noting(Notes(choices))
            elif faults > least + 2 * margin:
                break
        return best

    def alternatives(self, gamma: float | None) -> Iterator[tuple["PairGuided", tuple[Choice, ...]]]:
        """What to try while hints are broken. A narrower kernel can follow a more winding border."""
        if gamma is not None:
            for ratio in _NARROWER:
                reason = f"{ratio} times the usual value, since wider kernels break more of the hints"
                yield replace(self, gamma=ratio * gamma), (Choice("gamma", ratio * gamma, reason),)

    def _judged(
        self, problem: Problem, start: Model | None, rng: np.random.Generator
    ) -> tuple[float, KernelModel]:
        solution = self.solved(problem, start, rng)
        guided = solution.rule
        return guided.faults(solution.step), self.finished(replace(solution, rule=guided.inner), problem, rng)


@dataclass(frozen=True, kw_only=True)
class SSLSL(PairGuided, LSL):
    algorithm = "ss-lsl"


@dataclass(frozen=True, kw_only=True)
class SSFLeCK(PairGuided, FLeCK):
    algorithm = "ss-fleck"


@dataclass(frozen=True, kw_only=True)
class SSFCMK(PairGuided, FCMK):
    algorithm = "ss-fcmk"

    @property
    def sample_size(self) -> int:
        return self._in_feature_space.sample_size

    def memory(self, n_points: int, n_features: int, n_clusters: int) -> int:
        sizes = n_points, n_features, n_clusters
        return max(super().memory(*sizes), self._in_feature_space.memory(*sizes))

    def alternatives(self, gamma: float | None) -> Iterator[tuple[PairGuided, tuple[Choice, ...]]]:
        """One point cannot stand for a cluster that the hints draw around several groups."""
        moved = Choice("centres", "in feature space", "centres in the input space break more of the hints")
        yield self._in_feature_space, (moved,)
        for core, choices in self._in_feature_space.alternatives(gamma):
            yield core, (moved, *choices)

    @property
    def _in_feature_space(self) -> "SSRFCMK":
        return SSRFCMK(**vars(self))


@dataclass(frozen=True, kw_only=True)
class SSRFCMK(PairGuided, RFCMK):
    algorithm = "ss-rfcmk"


# The defaults, the widest kernel and a trust of 1, label nearly as the nearest mean of the known rows does.
USUAL_TRUST = 1.0
_GAMMA_RATIOS, _TRUSTS = (0.5, 2, 8, 32), (100.0, USUAL_TRUST, 0.2, 0.05)
_FOLDS, _FOLD_ITERATIONS, _FOLD_M = 5, 3, 1.005
_STANDARD_ERRORS = 1.5  # by which another setting must beat the defaults


def validated(
    usual: Any, trust: float | None, problem: Problem, request: KernelSettings, rng: np.random.Generator
) -> tuple[Kernel, float, tuple[Choice, ...]]:
    """The kernel and the trust to fit with. A gamma or a trust that was given is kept."""
    tunes_width = request.gamma is None and "gamma" in usual.parameters
    kernels = [replace(usual, gamma=r * usual.gamma) for r in _GAMMA_RATIOS] if tunes_width else [usual]
    trusts, default = (trust,) if trust else _TRUSTS, (0, trust or USUAL_TRUST)
    right = _trials(kernels, trusts, _thinned(problem, rng), request, rng) if tunes_width or not trust else {}

    def lead(setting: tuple[int, float]) -> float:
        gains = right[setting].astype(int) - right[default]
        return float(gains.sum() - _STANDARD_ERRORS * np.sqrt(np.abs(gains).sum()))

    # Among equals the least trust wins, since the other rows steady the centres at no cost.
    better = (setting for setting in right if lead(setting) > 0)
    width, chosen = best = max(better, key=lambda setting: (lead(setting), -setting[1]), default=default)
    reason = "no other value labels held-out known rows clearly better"
    if best != default:
        reason = (
            f"{right[best].mean():.0%} of held-out known rows get their label, against "
            f"{right[default].mean():.0%} with the defaults"
        )
    choices = () if trust else (Choice("trust", chosen, reason),)
    if tunes_width:
        reason = f"{_GAMMA_RATIOS[width]} times the usual value; {reason}"
        return kernels[width], chosen, (Choice("gamma", kernels[width].gamma, reason), *choices)
    return usual, chosen, choices


def _trials(
    kernels: Sequence[Kernel],
    trusts: Sequence[float],
    problem: Problem,
    request: KernelSettings,
    rng: np.random.Generator,
) -> dict[tuple[int, float], Array]:
    """Which held-out rows get their label, by the kernel's position and the trust.

    The kernels grow narrower, and are tried until one does worse than the last or makes no mistake.
    """
    folds, most = _folds(problem.hints.known_labels[:, 1], rng), 0
    right: dict[tuple[int, float], Array] = {}
    for width, kernel in enumerate(kernels):
        hits = _held_out_hits(Pinned.of(kernel, problem, request, USUAL_TRUST, rng), trusts, folds, rng)
        right |= {(width, trust): row for trust, row in zip(trusts, hits, strict=True)}
        earlier, most = most, hits.sum(axis=1).max()
        if most == hits.shape[1] or most < earlier:
            break
    return right


def _thinned(problem: Problem, rng: np.random.Generator) -> Problem:
    """All the known rows, and a weighted sample of the other points."""
    rows, size = problem.hints.rows, max(TRIAL_POINTS, 8 * problem.n_clusters)
    others = np.setdiff1d(np.arange(len(problem.weights)), rows)
    if len(others) <= size:
        return problem
    drawn, factors = priority_sample(problem.weights[others], size, rng)
    data = problem.data[np.r_[rows, others[drawn]]].reweighted(np.r_[np.ones(len(rows)), factors])
    hints = problem.hints.compacted()
    return replace(problem, points=data.points, weights=data.weights, scatter=data.scatter, hints=hints)


def _folds(labels: Array, rng: np.random.Generator) -> Array:
    """Each class is dealt evenly among the folds. Its only known row cannot be held out, and gets -1."""
    folds = np.empty(len(labels), np.intp)
    folds[np.lexsort((rng.random(len(labels)), labels))] = np.arange(len(labels)) % _FOLDS
    return np.where(np.bincount(labels)[labels] > 1, folds, -1)


def _held_out_hits(rule: Pinned, trusts: Sequence[float], folds: Array, rng: np.random.Generator) -> Array:
    """Shape (n_trusts, n_held_out): whether a short, crisp fit without a row's fold gives its label."""
    hits = np.zeros((len(trusts), len(folds)), bool)
    for fold in np.unique(folds[folds >= 0]):
        rows, labels = rule.known[folds == fold].T
        without = replace(rule, known=rule.known[folds != fold])
        u = without.seeded(rule.n_clusters, rng)
        for row, trust in zip(hits, trusts, strict=True):
            u = iterate(replace(without, trust=trust), u, _FOLD_M, _FOLD_ITERATIONS, 0.1).u
            row[folds == fold] = u[rows].argmax(axis=1) == labels
    return hits[:, folds >= 0]
