"""What the relational cores share: Gaussian kernels of several widths, of which each cluster takes a share.

    α_gij = (D_g a_i)_j - a_iᵀ D_g a_i / 2,   D_g = 2 - 2 exp(-gamma_g r)
    d²_ij = Σ_g shares_gi α_gij

If the dissimilarities are not Euclidean, d² can be negative. The β-spread then adds the least constant to
every non-zero dissimilarity that prevents it, which is one more kernel, of infinite gamma.

MERGED algorithms.learned_kernels.knerf: Kernelised non-Euclidean relational fuzzy c-means.

    D = 2 - 2 exp(-gamma r)
    d²_ij = (D a_i)_j - a_iᵀ D a_i / 2,   spread until none is negative
    u_ij ∝ (d²_ij)^(-1/(m-1))

On rows it is kernel FCM. Its use is `--kernel precomputed`, where there need be no rows at all.

MERGED algorithms.learned_kernels.rfcmk: Relational fuzzy clustering with multiple kernels: each cluster learns its own mix of Gaussian widths.

    d²_ij = Σ_k w²_ik α_ijk,   α_ijk the squared distance from x_j to centre i under kernel k
    w_ik ∝ 1 / Σ_j w_j u_ij^m α_ijk
    u_ij ∝ (d²_ij)^(-1/(m-1))

The relational sums over pairs of points reduce to these, so no dissimilarity matrix is formed per cluster.

MERGED algorithms.learned_kernels.scales: What LSL and FLeCK share: each cluster has a Gaussian kernel exp(-r / σ_i) of its own.

A matrix for each cluster would have to be recomputed in every iteration. Instead there is a fixed ladder of
widths, a factor of 2 apart, and a cluster's kernel is interpolated between the two rungs around its σ.

A wider kernel shortens every distance, so left alone the widest cluster swallows the others. Each cluster's
d² is therefore offset, to make its mean within the cluster what it would be under a common width.

MERGED algorithms.learned_kernels.lsl: Clustering with local scale learning: a cluster's kernel width follows the distances within it.

    r̄_i = Σ_jk a_ij a_ik r_jk
    σ_i = K r̄_i^exponent,   with K such that the rows' geometric mean σ is 1 / gamma
    d²_ij = (D_i a_i)_j - a_iᵀ D_i a_i / 2 + offset_i,   D_i = 2 - 2 exp(-r / σ_i)

The published exponent is negative, -2 / (2 + n_features), which gives dense clusters the wide kernels.

MERGED algorithms.learned_kernels.fleck: Fuzzy clustering with learnable cluster-dependent kernels: a cluster takes the width that sets it off best.

    σ_i = argmax (mean D_i between cluster i and the rest - mean D_i within it),   D_i = 2 - 2 exp(-r / σ_i)
    d²_ij = (D_i a_i)_j - a_iᵀ D_i a_i / 2 + offset_i

The published fixed-point update can run down to σ = 0, so the maximum is searched for directly.
"""

from abc import abstractmethod
from dataclasses import dataclass, replace
from typing import Annotated, Any, ClassVar

import numpy as np
from pydantic import Field

from bigfkc.algorithms.base import KernelCore
from bigfkc.algorithms.fcmk import SeveralWidths, kernel_weights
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


@dataclass(frozen=True, kw_only=True)
class KNERF(RelationalCore):
    algorithm = "knerf"

    @property
    def sample_size(self) -> int:
        return 4000

    @property
    def ratios(self) -> Array:
        return np.ones(1)

    def shares(self, rule: Relational, alpha: Array, within: Array, members: Array) -> Array:
        return np.ones(within.shape)


@dataclass(frozen=True, kw_only=True)
class RFCMK(SeveralWidths, RelationalCore):
    algorithm = "rfcmk"

    @property
    def sample_size(self) -> int:
        return 4000

    def shares(self, rule: Relational, alpha: Array, within: Array, members: Array) -> Array:
        return kernel_weights(within) ** 2

    def learned(self, gammas: Array, shares: Array) -> dict[str, Array]:
        return {"gammas": gammas, "kernel_weights": np.sqrt(shares).T}


RUNGS = np.arange(-3, 5)  # log2 of each gamma over the fitted one


def interpolated(levels: Array) -> Array:
    """The share of each rung in the kernels at these places on the ladder: (n_rungs, len(levels))."""
    return np.maximum(1 - np.abs(RUNGS[:, None] - np.clip(levels, RUNGS[0], RUNGS[-1])), 0)


@dataclass(frozen=True, eq=False)
class Ladder(Relational):
    def members(self, u: Array, m: float) -> Array:
        """The memberships at m = 1.1. Fuzzier ones widen a cluster's kernel, which makes them fuzzier yet."""
        sharp = (u / u.max(axis=1, keepdims=True)) ** max(1.0, (m - 1) / 0.1)
        return sharp / sharp.sum(axis=1, keepdims=True)

    def offsets(self, shares: Array, within: Array, members: Array) -> Array:
        common = interpolated(np.average(RUNGS @ shares, weights=self.weights @ members, keepdims=True))
        return ((common - shares) * within).sum(axis=0)

    def objective(self, d2: Array, u: Array, m: float) -> float:
        """Σ size × radius under the fitted width, since sums under different widths cannot rank starts."""
        space, mass = self.spaces[-RUNGS[0]], masses(u, self.weights, m)
        within = np.einsum("ji,ji->i", mass, space.sq_distances(space.centres(mass)), dtype=np.float64)
        return float(self.weights @ u**m @ np.maximum(within, 0) ** 0.5 / self.weights.sum())


@dataclass(frozen=True, kw_only=True)
class LocalScales(RelationalCore):
    scheme_type = Ladder

    @abstractmethod
    def levels(self, rule: Relational, alpha: Array, within: Array, members: Array) -> Array:
        """Each cluster's place on the ladder, in the units of RUNGS."""

    @property
    def sample_size(self) -> int:
        return 1200

    @property
    def ratios(self) -> Array:
        return 2.0**RUNGS

    def shares(self, rule: Relational, alpha: Array, within: Array, members: Array) -> Array:
        return interpolated(self.levels(rule, alpha, within, members))

    def learned(self, gammas: Array, shares: Array) -> dict[str, Array]:
        return {"scales": np.exp(-np.log(gammas) @ shares)}


_TIGHTEST = 1 / 64  # of the mean r̄, so that a pile of duplicates cannot push the others off the ladder


@dataclass(frozen=True, kw_only=True)
class LSL(LocalScales):
    algorithm = "lsl"

    exponent: Annotated[float, Field(ge=-1, le=1)] = 1.0

    def levels(self, rule: Relational, alpha: Array, within: Array, members: Array) -> Array:
        # The widest kernel is all but linear in r, yet an outlier counts for no more than 2 in it.
        sizes = rule.weights @ members
        log_spread = np.log2(np.maximum(within[0], _TIGHTEST * np.average(within[0], weights=sizes)))
        return self.exponent * (np.average(log_spread, weights=sizes) - log_spread)


@dataclass(frozen=True, kw_only=True)
class FLeCK(LocalScales):
    algorithm = "fleck"

    def levels(self, rule: Relational, alpha: Array, within: Array, members: Array) -> Array:
        # The mean D from cluster i to point j is α_ij + within_i, so the contrast is a difference of mean α.
        outside = masses(np.maximum(1 - members, 0), rule.weights, 1)
        return RUNGS[0] + _peaks(np.einsum("ji,gji->gi", outside, alpha, dtype=np.float64) - within)


def _peaks(values: Array) -> Array:
    """Where each column is largest, refined by a parabola so that σ moves smoothly and the loop settles."""
    middle = np.clip(values.argmax(axis=0), 1, len(values) - 2)
    before, at, after = (values[middle + shift, np.arange(len(middle))] for shift in (-1, 0, 1))
    return middle + np.clip((after - before) / (2 * np.maximum(2 * at - before - after, 1e-12)), -1, 1)
