"""The semi-supervised cores: an unsupervised core's equations under guidance."""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from bigfkc.algorithms.base import KernelCore, NonNegative, Positive
from bigfkc.algorithms.kernel_fcm.kfcm import MeansCore
from bigfkc.algorithms.learned_kernels.fcmk import FCMK
from bigfkc.algorithms.learned_kernels.fleck import FLeCK
from bigfkc.algorithms.learned_kernels.lsl import LSL
from bigfkc.algorithms.learned_kernels.rfcmk import RFCMK
from bigfkc.algorithms.loop import UpdateRule
from bigfkc.algorithms.semisupervised.guidance import Guided, Linked, Pinned, emphasised
from bigfkc.kernels.catalogue import KERNELS
from bigfkc.model import KernelModel, Model
from bigfkc.notes import Choice, Notes
from bigfkc.protocol import Problem

_NARROWER = (4, 16, 64)  # multiples of the automatic gamma
_LEAST_GAIN = 0.03  # in the share of hints kept


@dataclass(frozen=True, kw_only=True)
class GuidedCore(KernelCore[Any]):
    """Goes before the unsupervised core among a class's bases."""

    trust: Positive = 0.5  # the weight of all the hinted rows, as a multiple of that of all the points

    @abstractmethod
    def guided(self, inner: UpdateRule[Any], problem: Problem) -> Guided[Any]: ...

    def rule(self, kernel: Any, problem: Problem, rng: np.random.Generator) -> UpdateRule[Any]:
        unguided = super().rule  # type: ignore[safe-super]
        if not problem.hints.kinds:
            return unguided(kernel, problem, rng)
        return self.guided(unguided(kernel, emphasised(problem, self.trust), rng), problem)

    def fit(self, problem: Problem, *, start: Model | None, rng: np.random.Generator) -> Model:
        if not problem.hints.kinds:
            warnings = (f"No hints were given, so {self.name} ran without guidance.",) * (start is None)
            return super().fit(problem, start=start, rng=rng).noting(Notes(warnings=warnings))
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

    def alternatives(self, gamma: float | None) -> Iterator[tuple["GuidedCore", tuple[Choice, ...]]]:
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
class PairGuided(GuidedCore):
    strength: NonNegative = 1.0

    @property
    def accepted_hints(self) -> frozenset[str]:
        return frozenset({"should_link", "should_not_link"})

    def memory(self, n_points: int, n_features: int, n_clusters: int) -> int:
        cells = min(16 * n_clusters, n_clusters + 200)
        return super().memory(n_points, n_features, n_clusters) + 12 * cells * (n_points + 4 * cells)

    def guided(self, inner: UpdateRule[Any], problem: Problem) -> Guided[Any]:
        return Linked(inner, problem.weights, problem.hints, self.strength)


@dataclass(frozen=True, kw_only=True)
class SSKFCM(GuidedCore, MeansCore):
    algorithm = "ss-kfcm"
    kernels = ("rbf", *(name for name in KERNELS if name != "rbf"))

    @property
    def accepted_hints(self) -> frozenset[str]:
        return frozenset({"known_labels"})

    def memory(self, n_points: int, n_features: int, n_clusters: int) -> int:
        return super().memory(n_points, n_features, n_clusters) + 1024 * n_points

    def guided(self, inner: UpdateRule[Any], problem: Problem) -> Guided[Any]:
        return Pinned(inner, problem.weights, problem.hints)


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

    def alternatives(self, gamma: float | None) -> Iterator[tuple[GuidedCore, tuple[Choice, ...]]]:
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
