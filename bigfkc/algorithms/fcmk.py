"""Fuzzy clustering with multiple kernels: centres in the input space, and a mix of widths for each cluster.

    d²_ij = Σ_k w²_ik (2 - 2 K_k(x_j, a_i)) / σ_k,   K_k = exp(-r / 2σ_k²)
    w_ik ∝ σ_k / Σ_j w_j u_ij^m (1 - K_k(x_j, a_i))
    a_i = the mean of the x_j under the weights w_j u_ij^m Σ_k w²_ik K_k(x_j, a_i) / σ_k³

With centres in the kernels' feature spaces instead, the iteration is that of `rfcmk`.

MERGED algorithms.learned_kernels.widths: What the multiple-kernel cores share: a bank of Gaussian widths, and each cluster's weights on them.
"""

from dataclasses import dataclass
from typing import Annotated

import numpy as np
from pydantic import Field

from bigfkc.algorithms.base import AboveOne
from bigfkc.algorithms.loop import Step, UpdateRule
from bigfkc.algorithms.mkfcm import MKFCM, InputMeans, Prototypes, kernel_gaps
from bigfkc.kernels.base import Centres
from bigfkc.kernels.classic import Gaussian
from bigfkc.notes import Notes
from bigfkc.protocol import Problem
from bigfkc.values import Array


@dataclass(frozen=True, kw_only=True)
class SeveralWidths:
    widths: Annotated[int, Field(ge=1, le=16)] = 4  # how many Gaussian kernels
    spacing: AboveOne = 2.0  # the ratio of one kernel's gamma to the next one's; the middle is `gamma`

    @property
    def ratios(self) -> Array:
        return self.spacing ** (np.arange(self.widths) - (self.widths - 1) / 2)


def kernel_weights(within: Array) -> Array:
    """The w with Σ_g w_gi = 1 that minimises Σ_g w²_gi within_gi."""
    relevance = 1 / np.maximum(within, 1e-7)
    return relevance / relevance.sum(axis=0)


@dataclass(frozen=True, eq=False)
class MultipleWidths(InputMeans):
    @property
    def inverse_sigmas(self) -> Array:
        """Shape (n_kernels, 1), relative to the widest kernel's."""
        return np.sqrt(self.gammas / self.gammas[0])[:, None]

    def shares(self, r: Array, mass: Array) -> Array:
        within = np.array([np.einsum("ji,ji->i", mass, kernel_gaps(r, gamma)) for gamma in self.gammas])
        return (kernel_weights(within * self.inverse_sigmas) ** 2 * self.inverse_sigmas).astype(np.float32)


@dataclass(frozen=True, kw_only=True)
class FCMK(SeveralWidths, MKFCM):
    algorithm = "fcmk"

    def rule(self, kernel: Gaussian, problem: Problem, rng: np.random.Generator) -> UpdateRule[Prototypes]:
        return MultipleWidths.of(kernel, problem, self.ratios)

    def centres(self, rule: InputMeans, step: Step[Prototypes]) -> tuple[Centres, Notes]:
        assert isinstance(rule, MultipleWidths)
        centres, notes = super().centres(rule, step)
        weights = np.sqrt(step.prototypes.shares / rule.inverse_sigmas).T
        learned = {"gammas": rule.gammas / rule.frame.unit**2, "kernel_weights": weights}
        return centres, notes + Notes(learned=learned)
