"""The semi-supervised cores, each of which runs an unsupervised core's equations under hints."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from bigfkc.algorithms.base import KernelCore, NonNegative, Positive, Solution
from bigfkc.algorithms.fcmk import FCMK
from bigfkc.algorithms.guidance import (
    MAX_CELLS_PER_CLUSTER,
    MAX_SPARE_CELLS,
    KnownLabelRule,
    PairRule,
    emphasise_hints,
)
from bigfkc.algorithms.kfcm import KernelMeansCore
from bigfkc.algorithms.loop import UpdateRule, count_trial_points, iterate, solve
from bigfkc.algorithms.relational import LSL, RFCMK, FLeCK
from bigfkc.kernels.base import Kernel, KernelSettings
from bigfkc.kernels.classic import KERNELS
from bigfkc.model import KernelModel, Model
from bigfkc.notes import Choice, Notes
from bigfkc.numerics.distances import priority_sample
from bigfkc.protocol import Problem
from bigfkc.values import Array

# While pairs are broken, these multiples of the automatic gamma are tried.
_NARROWER_RATIOS = (4, 16, 64)
_MIN_GAIN = 0.03  # An alternative must keep this much larger a share of the hints.

# `ss-kfcm` cross-validates these settings. The defaults, which are the widest kernel and a trust of 1, label
# nearly as the nearest mean of the known rows does.
_DEFAULT_TRUST = 1.0
_TRUSTS = (100.0, _DEFAULT_TRUST, 0.2, 0.05)
_GAMMA_RATIOS = (0.5, 2, 8, 32)
_STANDARD_ERRORS = 1.5  # Another setting must beat the defaults by this many standard errors.
_N_FOLDS = 5
_FOLD_M = 1.005
_FOLD_ITERATIONS = 3
_FOLD_TOLERANCE = 0.1

_Setting = tuple[int, float]  # a kernel's position among the candidates, and a trust


@dataclass(frozen=True, kw_only=True)
class SSKFCM(KernelMeansCore):
    algorithm = "ss-kfcm"
    kernels = ("rbf", *(name for name in KERNELS if name != "rbf"))

    trust: Positive | None = None  # a known row's weight, as a multiple of all its cluster's other rows

    @property
    def accepted_hints(self) -> frozenset[str]:
        return frozenset({"known_labels"})

    def memory(self, n_points: int, n_features: int, n_clusters: int) -> int:
        validation_points = 8 * n_points * n_features
        validation_memberships = 16 * n_points * n_clusters
        return super().memory(n_points, n_features, n_clusters) + validation_points + validation_memberships

    def find_solution(
        self, problem: Problem, start: Model | None, rng: np.random.Generator
    ) -> Solution[Array]:
        if not problem.hints.kinds:
            solution = super().find_solution(problem, start, rng)
            return replace(solution, notes=solution.notes + _warn_of_no_hints(self.name, start))
        settings = self.kernel_settings(problem.n_clusters)
        if start is not None and not (problem.representative and problem.final):
            kernel, m, notes = self.fit_kernel(replace(problem, representative=False), start, rng)
            earlier_trusts = (float(choice.value) for choice in notes.choices if choice.name == "trust")
            trust = self.trust or next(earlier_trusts, _DEFAULT_TRUST)
        else:
            kernel, m, notes = self.fit_kernel(problem, start, rng)
            kernel, trust, choices = _choose_kernel_and_trust(kernel, self.trust, problem, settings, rng)
            replaced = {choice.name for choice in choices}
            kept = tuple(choice for choice in notes.choices if choice.name not in replaced)
            notes = replace(notes, choices=kept + choices)
        rule = KnownLabelRule.from_kernel(kernel, problem, settings, trust, rng)
        step, loop_notes = solve(rule, problem, start, m, self.loop_settings(problem.n_clusters), rng)
        return Solution(kernel, rule, step, notes + loop_notes)


@dataclass(frozen=True, kw_only=True)
class PairGuidedCore(KernelCore[Any]):
    """A mixin that makes a core follow pairs. List it before the unsupervised core among a class's bases."""

    trust: Positive = 0.5  # the weight of all the hinted rows, as a multiple of that of all the points
    strength: NonNegative = 1.0

    @property
    def accepted_hints(self) -> frozenset[str]:
        return frozenset({"should_link", "should_not_link"})

    def memory(self, n_points: int, n_features: int, n_clusters: int) -> int:
        n_cells = min(MAX_CELLS_PER_CLUSTER * n_clusters, n_clusters + MAX_SPARE_CELLS)
        distances_to_cells = 12 * n_points * n_cells
        cell_pairs = 48 * n_cells**2
        return super().memory(n_points, n_features, n_clusters) + distances_to_cells + cell_pairs

    def build_rule(self, kernel: Any, problem: Problem, rng: np.random.Generator) -> UpdateRule[Any]:
        build_unguided_rule = super().build_rule  # type: ignore[safe-super]
        if not problem.hints.kinds:
            return build_unguided_rule(kernel, problem, rng)
        inner = build_unguided_rule(kernel, emphasise_hints(problem, self.trust), rng)
        return PairRule(inner, problem.weights, problem.hints, self.strength)

    def fit(self, problem: Problem, *, start: Model | None, rng: np.random.Generator) -> Model:
        if not problem.hints.kinds:
            return super().fit(problem, start=start, rng=rng).noting(_warn_of_no_hints(self.name, start))
        best_model, best_rate = self._fit_and_score(problem, start, rng)
        is_gamma_fixed = self.gamma is not None or (start is not None and not problem.representative)
        gamma = None if is_gamma_fixed else getattr(best_model.kernel, "gamma", None)
        margin = max(_MIN_GAIN, 2 / len(problem.hints.rows))
        for core, choices in self.propose_alternatives(gamma):
            if best_rate <= margin:
                break
            model, rate = core._fit_and_score(problem, start, rng)
            if rate < best_rate - margin:
                best_model = model.noting(Notes(choices))
                best_rate = rate
            elif rate > best_rate + 2 * margin:
                break
        return best_model

    def propose_alternatives(
        self, gamma: float | None
    ) -> Iterator[tuple["PairGuidedCore", tuple[Choice, ...]]]:
        """Yield cores to try while hints are broken. A narrower kernel can follow a more winding border."""
        if gamma is not None:
            for ratio in _NARROWER_RATIOS:
                reason = f"{ratio} times the usual value, since wider kernels break more of the hints"
                yield replace(self, gamma=ratio * gamma), (Choice("gamma", ratio * gamma, reason),)

    def _fit_and_score(
        self, problem: Problem, start: Model | None, rng: np.random.Generator
    ) -> tuple[KernelModel, float]:
        """Return a model, and the share of the hints that it breaks."""
        solution = self.find_solution(problem, start, rng)
        rate = solution.rule.violation_rate(solution.step)
        return self.finish_fit(replace(solution, rule=solution.rule.inner), problem, rng), rate


@dataclass(frozen=True, kw_only=True)
class SSLSL(PairGuidedCore, LSL):
    algorithm = "ss-lsl"


@dataclass(frozen=True, kw_only=True)
class SSFLeCK(PairGuidedCore, FLeCK):
    algorithm = "ss-fleck"


@dataclass(frozen=True, kw_only=True)
class SSRFCMK(PairGuidedCore, RFCMK):
    algorithm = "ss-rfcmk"


@dataclass(frozen=True, kw_only=True)
class SSFCMK(PairGuidedCore, FCMK):
    algorithm = "ss-fcmk"

    @property
    def sample_size(self) -> int:
        return self._feature_space_core.sample_size

    def memory(self, n_points: int, n_features: int, n_clusters: int) -> int:
        sizes = n_points, n_features, n_clusters
        return max(super().memory(*sizes), self._feature_space_core.memory(*sizes))

    def propose_alternatives(
        self, gamma: float | None
    ) -> Iterator[tuple[PairGuidedCore, tuple[Choice, ...]]]:
        """Try centres in feature space, since one point cannot stand for a cluster of several groups."""
        choice = Choice("centres", "in feature space", "centres in the input space break more of the hints")
        yield self._feature_space_core, (choice,)
        for core, choices in self._feature_space_core.propose_alternatives(gamma):
            yield core, (choice, *choices)

    @property
    def _feature_space_core(self) -> SSRFCMK:
        return SSRFCMK(**vars(self))


def _warn_of_no_hints(name: str, start: Model | None) -> Notes:
    """Return the warning of a guided core that has no hints. Only the first of a run's fits gives it."""
    if start is not None:
        return Notes()
    return Notes(warnings=(f"No hints were given, so {name} ran without guidance.",))


def _choose_kernel_and_trust(
    kernel: Any, trust: float | None, problem: Problem, settings: KernelSettings, rng: np.random.Generator
) -> tuple[Kernel, float, tuple[Choice, ...]]:
    """Choose gamma and trust by holding out known rows in turn. A value that the user gave is kept."""
    tunes_gamma = settings.gamma is None and "gamma" in kernel.parameters
    if trust and not tunes_gamma:
        return kernel, trust, ()
    kernels = [kernel]
    if tunes_gamma:
        kernels = [replace(kernel, gamma=ratio * kernel.gamma) for ratio in _GAMMA_RATIOS]
    trusts = (trust,) if trust else _TRUSTS
    hits = _try_settings(kernels, trusts, _thin_problem(problem, rng), settings, rng)
    (position, best_trust), reason = _pick_setting(hits, default=(0, trust or _DEFAULT_TRUST))
    choices = []
    if tunes_gamma:
        gamma_reason = f"{_GAMMA_RATIOS[position]} times the usual value; {reason}"
        choices.append(Choice("gamma", kernels[position].gamma, gamma_reason))
    if not trust:
        choices.append(Choice("trust", best_trust, reason))
    return kernels[position], best_trust, tuple(choices)


def _pick_setting(hits: dict[_Setting, Array], default: _Setting) -> tuple[_Setting, str]:
    """Return the setting that most clearly beats the default, or else the default, and the reason."""

    def lead(setting: _Setting) -> float:
        gains = hits[setting].astype(int) - hits[default]
        return float(gains.sum() - _STANDARD_ERRORS * np.sqrt(np.abs(gains).sum()))

    better = [setting for setting in hits if lead(setting) > 0]
    if not better:
        return default, "no other value labels held-out known rows clearly better"
    # Among equals the least trust wins, since the other rows steady the centres at no cost.
    best = max(better, key=lambda setting: (lead(setting), -setting[1]))
    reason = (
        f"{hits[best].mean():.0%} of held-out known rows get their label, against "
        f"{hits[default].mean():.0%} with the defaults"
    )
    return best, reason


def _try_settings(
    kernels: Sequence[Kernel],
    trusts: Sequence[float],
    problem: Problem,
    settings: KernelSettings,
    rng: np.random.Generator,
) -> dict[_Setting, Array]:
    """Return which held-out rows get their label under each setting.

    The kernels grow narrower, and are tried until one does worse than the last or makes no mistake.
    """
    folds = _assign_folds(problem.hints.known_labels[:, 1], rng)
    hits_by_setting: dict[_Setting, Array] = {}
    previous_score = 0
    for position, kernel in enumerate(kernels):
        # The rule has no name here, so that its space is freed before the next one is built.
        hits = _cross_validate(
            KnownLabelRule.from_kernel(kernel, problem, settings, _DEFAULT_TRUST, rng), trusts, folds, rng
        )
        hits_by_setting |= {(position, trust): row for trust, row in zip(trusts, hits, strict=True)}
        score = hits.sum(axis=1).max()
        if score == hits.shape[1] or score < previous_score:
            break
        previous_score = score
    return hits_by_setting


def _thin_problem(problem: Problem, rng: np.random.Generator) -> Problem:
    """Keep all the known rows, and a weighted sample of the other points."""
    rows = problem.hints.rows
    others = np.setdiff1d(np.arange(len(problem.weights)), rows)
    size = count_trial_points(problem.n_clusters)
    if len(others) <= size:
        return problem
    drawn, factors = priority_sample(problem.weights[others], size, rng)
    data = problem.data[np.r_[rows, others[drawn]]].scale_weights(np.r_[np.ones(len(rows)), factors])
    hints = problem.hints.compacted()
    return replace(problem, points=data.points, weights=data.weights, scatter=data.scatter, hints=hints)


def _assign_folds(labels: Array, rng: np.random.Generator) -> Array:
    """Deal each class evenly among the folds. A class's only known row cannot be held out, and gets -1."""
    order = np.lexsort((rng.random(len(labels)), labels))
    folds = np.empty(len(labels), np.intp)
    folds[order] = np.arange(len(labels)) % _N_FOLDS
    return np.where(np.bincount(labels)[labels] > 1, folds, -1)


def _cross_validate(
    rule: KnownLabelRule, trusts: Sequence[float], folds: Array, rng: np.random.Generator
) -> Array:
    """Return whether a short, crisp fit without a row's fold gives its label, as (n_trusts, n_held_out)."""
    hits = np.zeros((len(trusts), len(folds)), bool)
    for fold in np.unique(folds[folds >= 0]):
        rows, labels = rule.known[folds == fold].T
        training_rule = replace(rule, known=rule.known[folds != fold])
        u = training_rule.seed_memberships(rule.n_clusters, rng)
        for trust_hits, trust in zip(hits, trusts, strict=True):
            u = iterate(replace(training_rule, trust=trust), u, _FOLD_M, _FOLD_ITERATIONS, _FOLD_TOLERANCE).u
            trust_hits[folds == fold] = u[rows].argmax(axis=1) == labels
    return hits[:, folds >= 0]
