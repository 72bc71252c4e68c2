"""Choosing the width and the trust of `ss-kfcm` by known rows that are held out in turn."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from bigfkc.algorithms.loop import TRIAL_POINTS, iterate
from bigfkc.algorithms.semisupervised.pinned import Pinned
from bigfkc.kernels.base import Kernel, KernelSettings
from bigfkc.notes import Choice
from bigfkc.numerics.distances import priority_sample
from bigfkc.protocol import Problem
from bigfkc.values import Array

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
