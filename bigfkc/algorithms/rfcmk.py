"""Relational fuzzy clustering with multiple kernels: each cluster learns its own mix of Gaussian widths.

    d²_ij = Σ_k w²_ik α_ijk,   α_ijk the squared distance from x_j to centre i under kernel k
    w_ik ∝ 1 / Σ_j w_j u_ij^m α_ijk
    u_ij ∝ (d²_ij)^(-1/(m-1))

The relational sums over pairs of points reduce to these, so no dissimilarity matrix is formed per cluster.
"""

from dataclasses import dataclass, replace

import numpy as np

from bigfkc.algorithms.base import Count, KernelCore, Positive
from bigfkc.algorithms.loop import Scheme, Step
from bigfkc.kernels.base import Centres, Space
from bigfkc.kernels.classic import Gaussian
from bigfkc.kernels.pairwise import Expansion, spaces
from bigfkc.notes import Notes
from bigfkc.numerics.memberships import masses
from bigfkc.protocol import Problem
from bigfkc.values import Array


@dataclass(frozen=True, eq=False)
class Mixture:
    centres: list[Array]  # in each kernel's space
    kernel_weights: Array  # (n_kernels, n_clusters); columns sum to 1
    d2: Array


@dataclass(frozen=True, eq=False)
class MultipleKernels(Scheme[Mixture]):
    spaces: list[Space]
    gammas: Array
    weights: Array

    def prototypes(self, u: Array, m: float, previous: Mixture | None) -> Mixture:
        mass = masses(u, self.weights, m)
        centres = [space.centres(mass) for space in self.spaces]
        alpha = np.stack([space.sq_distances(c) for space, c in zip(self.spaces, centres, strict=True)])
        relevance = 1 / np.maximum(np.einsum("ji,kji->ki", mass, alpha, dtype=np.float64), 1e-7)
        kernel_weights = relevance / relevance.sum(axis=0)
        d2 = np.einsum("kji,ki->ji", alpha, (kernel_weights**2).astype(alpha.dtype))
        return Mixture(centres, kernel_weights, d2)

    def sq_distances(self, prototypes: Mixture) -> Array:
        return prototypes.d2

    def to_points(self, indices: Array) -> Array:
        return self.spaces[0].to_points(indices)


@dataclass(frozen=True, kw_only=True)
class RFCMK(KernelCore[Mixture]):
    algorithm = "rfcmk"

    widths: Count = 4  # how many Gaussian kernels
    spacing: Positive = 2.0  # the ratio of one kernel's gamma to the next one's; the middle is `gamma`

    @property
    def sample_size(self) -> int:
        return 4000

    def memory(self, n_points: int, n_features: int, n_clusters: int) -> int:
        return self.widths * super().memory(n_points, n_features, n_clusters)

    def scheme(self, kernel: Gaussian, problem: Problem, rng: np.random.Generator) -> MultipleKernels:
        gammas = kernel.gamma * self.spacing ** (np.arange(self.widths) - (self.widths - 1) / 2)
        kernels = [replace(kernel, gamma=float(gamma)) for gamma in gammas]
        request = self.request(problem.n_clusters)
        return MultipleKernels(spaces(kernels, problem.data, request, rng), gammas, problem.weights)

    def centres(self, scheme: MultipleKernels, step: Step[Mixture]) -> tuple[Centres, Notes]:
        mixture = step.prototypes
        parts = [space.extended(c) for space, c in zip(scheme.spaces, mixture.centres, strict=True)]
        learned = {"gammas": scheme.gammas, "kernel_weights": mixture.kernel_weights.T}
        return Expansion.mixed(parts, mixture.kernel_weights**2), Notes(learned=learned)
