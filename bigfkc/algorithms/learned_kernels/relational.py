"""What the relational cores share: Gaussian kernels of several widths, of which each cluster takes a share.

    α_gij = (D_g a_i)_j - a_iᵀ D_g a_i / 2,   D_g = 2 - 2 exp(-gamma_g r)
    d²_ij = Σ_g shares_gi α_gij

If the dissimilarities are not Euclidean, d² can be negative. The β-spread then adds the least constant to
every non-zero dissimilarity that prevents it, which is one more kernel, of infinite gamma.
"""

from abc import abstractmethod
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np

from bigfkc.algorithms.base import KernelCore
from bigfkc.algorithms.loop import Step, UpdateRule
from bigfkc.kernels.base import Centres, Space
from bigfkc.kernels.pairwise import Expansion, space_memory, spaces
from bigfkc.kernels.precomputed import Precomputed, RelationalCentres
from bigfkc.notes import Choice, Notes
from bigfkc.numerics.memberships import masses
from bigfkc.protocol import Problem
from bigfkc.values import Array

_NEGLIGIBLE = 1e-20  # smaller masses make denormal products, which are many times slower
_ROUNDING = 1e-5  # a d² may be this far below 0 through float32 alone


@dataclass(frozen=True, eq=False)
class Mixture:
    mass: Array  # (n, n_clusters)
    shares: Array  # (n_kernels, n_clusters)
    offsets: Array  # (n_clusters,)
    spread: float  # the share of the kernel of infinite gamma
    d2: Array


@dataclass(frozen=True, eq=False)
class Relational(UpdateRule[Mixture]):
    core: "RelationalCore"
    spaces: list[Space]  # the widest kernel first
    gammas: Array
    weights: Array
    discrete: Space | None  # under infinite gamma; None for rows, whose distances are Euclidean

    def prototypes(self, u: Array, m: float, previous: Mixture | None) -> Mixture:
        mass = masses(u, self.weights, m)
        mass[mass < _NEGLIGIBLE] = 0
        alpha = np.stack([space.sq_distances(space.centres(mass)) for space in self.spaces])
        members = self.members(u, m)
        within = np.einsum("ji,gji->gi", masses(members, self.weights, 1), alpha, dtype=np.float64)
        shares = self.core.shares(self, alpha, np.maximum(within, 1e-7), members)
        d2 = np.einsum("gji,gi->ji", alpha, shares.astype(alpha.dtype))
        spread = previous.spread if previous else 0.0
        if self.discrete is not None and (spread or d2.min() < -_ROUNDING):
            lever = self.discrete.sq_distances(self.discrete.centres(mass))
            spread = max(spread, float(np.max(-d2 / np.maximum(lever, 1e-3))))
            d2 += spread * lever
        offsets = self.offsets(shares, within, members)
        return Mixture(mass, shares, offsets, spread, np.maximum(d2 + offsets.astype(d2.dtype), 0))

    def members(self, u: Array, m: float) -> Array:
        """How much each point counts when a cluster's kernel is learned."""
        return u**m

    def offsets(self, shares: Array, within: Array, members: Array) -> Array:
        """What each cluster adds to all its d²."""
        return np.zeros(members.shape[1])

    def sq_distances(self, prototypes: Mixture) -> Array:
        return prototypes.d2

    def to_points(self, indices: Array) -> Array:
        return self.spaces[0].to_points(indices)


@dataclass(frozen=True, kw_only=True)
class RelationalCore(KernelCore[Mixture]):
    kernels = ("rbf", "precomputed")
    scheme_type: ClassVar[type[Relational]] = Relational

    @property
    @abstractmethod
    def ratios(self) -> Array:
        """Each kernel's gamma as a multiple of the fitted one, rising."""

    @abstractmethod
    def shares(self, rule: Relational, alpha: Array, within: Array, members: Array) -> Array:
        """Shape (n_kernels, n_clusters), from α, its mean within each cluster, and `Relational.members`."""

    def learned(self, gammas: Array, shares: Array) -> dict[str, Array]:
        return {}

    def memory(self, n_points: int, n_features: int, n_clusters: int) -> int:
        request = self.request(n_clusters)
        table = 4 * n_points**2 if self.takes_dissimilarities else space_memory(n_points, request)
        each_kernel = table + 8 * n_points * n_clusters
        return super().memory(n_points, n_features, n_clusters) + (len(self.ratios) + 1) * each_kernel

    def rule(self, kernel: Any, problem: Problem, rng: np.random.Generator) -> UpdateRule[Mixture]:
        gammas, data, request = kernel.gamma * self.ratios, problem.data, self.request(problem.n_clusters)
        kernels = [replace(kernel, gamma=float(gamma)) for gamma in gammas]
        if not self.takes_dissimilarities:
            return self.scheme_type(self, spaces(kernels, data, request, rng), gammas, problem.weights, None)
        *relations, discrete = (k.space(data, request, rng) for k in [*kernels, Precomputed(np.inf)])
        return self.scheme_type(self, relations, gammas, problem.weights, discrete)

    def centres(self, rule: Relational, step: Step[Mixture]) -> tuple[Centres, Notes]:
        mixture = step.prototypes
        notes = Notes(learned=self.learned(rule.gammas, mixture.shares))
        used = [(s, share) for s, share in zip(rule.spaces, mixture.shares, strict=True) if share.any()]
        if rule.discrete is not None and mixture.spread:
            used.append((rule.discrete, np.full(step.u.shape[1], mixture.spread)))
            reason = "the dissimilarities are not Euclidean, and less would leave a squared distance negative"
            notes += Notes((Choice("beta-spread", mixture.spread, reason),))
        parts = [space.extended(space.centres(mixture.mass)) for space, _ in used]
        kind = RelationalCentres if self.takes_dissimilarities else Expansion
        centres = kind.mixed(parts, np.array([share for _, share in used]))
        return replace(centres, offsets=centres.offsets + mixture.offsets), notes
