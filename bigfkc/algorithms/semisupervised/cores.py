"""The semi-supervised cores: an unsupervised core's equations under guidance."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from bigfkc.algorithms.base import KernelCore, NonNegative, Positive, Solution
from bigfkc.algorithms.kernel_fcm.kfcm import MeansCore
from bigfkc.algorithms.learned_kernels.fcmk import FCMK
from bigfkc.algorithms.learned_kernels.fleck import FLeCK
from bigfkc.algorithms.learned_kernels.lsl import LSL
from bigfkc.algorithms.learned_kernels.rfcmk import RFCMK
from bigfkc.algorithms.loop import UpdateRule, solve
from bigfkc.algorithms.semisupervised.held_out import USUAL_TRUST, validated
from bigfkc.algorithms.semisupervised.linked import Linked, emphasised
from bigfkc.algorithms.semisupervised.pinned import Pinned
from bigfkc.kernels.catalogue import KERNELS
from bigfkc.model import KernelModel, Model
from bigfkc.notes import Choice, Notes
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
