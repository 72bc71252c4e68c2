"""Fuzzy clustering with multiple kernels: centres in the input space, and a mix of widths for each cluster.

    d²_ij = Σ_g v²_ig (2 - 2 K_g(x_j, c_i)) / σ_g,   K_g = exp(-r / 2σ_g²)
    v_ig ∝ σ_g / Σ_j w_j u_ij^m (1 - K_g(x_j, c_i))
    c_i = the mean of the x_j under the weights w_j u_ij^m Σ_g v²_ig K_g(x_j, c_i) / σ_g³

With centres in the kernels' feature spaces instead, the iteration is that of `rfcmk`, which shares this
module's widths and kernel weights.
"""

from dataclasses import dataclass
from typing import Annotated

import numpy as np
from pydantic import Field

from bigfkc.algorithms.base import AboveOne
from bigfkc.algorithms.loop import Step, UpdateRule
from bigfkc.algorithms.mkfcm import MKFCM, InputCentres, InputMeansRule, kernel_sq_distances
from bigfkc.kernels.base import Centres
from bigfkc.kernels.classic import Gaussian
from bigfkc.notes import Notes
from bigfkc.protocol import Problem
from bigfkc.values import Array


@dataclass(frozen=True, kw_only=True)
class MultipleWidthsMixin:
    """The settings of a core that mixes Gaussian kernels, whose gammas are centred on `gamma`."""

    widths: Annotated[int, Field(ge=1, le=16)] = 4  # the number of kernels
    spacing: AboveOne = 2.0  # the ratio between one kernel's gamma and the next

    @property
    def gamma_ratios(self) -> Array:
        return self.spacing ** (np.arange(self.widths) - (self.widths - 1) / 2)


def fit_kernel_weights(dispersions: Array) -> Array:
    """Return the v, (n_kernels, n_clusters), that minimises Σ_g v²_gi dispersions_gi with Σ_g v_gi = 1."""
    relevance = 1 / np.maximum(dispersions, 1e-7)
    return relevance / relevance.sum(axis=0)


@dataclass(frozen=True, eq=False)
class MultipleWidthsRule(InputMeansRule):
    @property
    def inverse_sigmas(self) -> Array:
        """Each kernel's 1 / σ relative to the widest kernel's, of shape (n_kernels, 1)."""
        return np.sqrt(self.gammas / self.gammas[0])[:, None]

    def fit_shares(self, r: Array, mass: Array) -> Array:
        dispersions = [np.einsum("ji,ji->i", mass, kernel_sq_distances(r, gamma)) for gamma in self.gammas]
        kernel_weights = fit_kernel_weights(np.array(dispersions) * self.inverse_sigmas)
        return (kernel_weights**2 * self.inverse_sigmas).astype(np.float32)


@dataclass(frozen=True, kw_only=True)
class FCMK(MultipleWidthsMixin, MKFCM):
    algorithm = "fcmk"

    def build_rule(
        self, kernel: Gaussian, problem: Problem, rng: np.random.Generator
    ) -> UpdateRule[InputCentres]:
        return MultipleWidthsRule.from_kernel(kernel, problem, self.gamma_ratios)

    def build_centres(self, rule: InputMeansRule, step: Step[InputCentres]) -> tuple[Centres, Notes]:
        assert isinstance(rule, MultipleWidthsRule)
        centres, notes = super().build_centres(rule, step)
        weights = np.sqrt(step.prototypes.shares / rule.inverse_sigmas).T
        learned = {"gammas": rule.gammas / rule.frame.unit**2, "kernel_weights": weights}
        return centres, notes + Notes(learned=learned)
