"""The relational cores, in which each cluster takes a share of several Gaussian kernels of different widths.

    α_gij = (D_g a_i)_j - a_iᵀ D_g a_i / 2,   D_g = 2 - 2 exp(-gamma_g r)
    d²_ij = Σ_g shares_gi α_gij
    u_ij ∝ (d²_ij)^(-1/(m-1))

So α_gij is the squared distance from x_j to centre i under kernel g. Its mean within cluster i is called the
cluster's dispersion under that kernel.

If the dissimilarities are not Euclidean, d² can be negative. The β-spread then adds to every non-zero
dissimilarity the least constant that prevents this. It acts as one more kernel, of infinite gamma.
"""

from abc import abstractmethod
from dataclasses import dataclass, replace
from typing import Annotated, Any, ClassVar

import numpy as np
from pydantic import Field

from bigfkc.algorithms.base import KernelCore
from bigfkc.algorithms.fcmk import MultipleWidthsMixin, fit_kernel_weights
from bigfkc.algorithms.loop import Step, UpdateRule
from bigfkc.kernels.base import Centres, Space
from bigfkc.kernels.pairwise import Expansion, build_spaces, space_memory
from bigfkc.kernels.precomputed import Precomputed, RelationalCentres
from bigfkc.notes import Choice, Notes
from bigfkc.numerics.memberships import compute_masses
from bigfkc.protocol import Problem
from bigfkc.values import Array

_MIN_MASS = 1e-20  # Smaller masses make denormal products, which are many times slower.
_ROUNDING_TOLERANCE = 1e-5  # Rounding in float32 alone can put a d² this far below 0.
_RUNGS = np.arange(-3, 5)  # the ladder of `lsl` and `fleck`: log2 of each gamma over the fitted one
# In `lsl`, r̄ is at least this share of its mean, so a pile of duplicates cannot push others off the ladder.
_MIN_DISPERSION_RATIO = 1 / 64


@dataclass(frozen=True, eq=False)
class Mixture:
    """The prototypes of a relational core: each cluster's masses, and its mixture of kernels."""

    mass: Array  # (n_points, n_clusters)
    shares: Array  # (n_kernels, n_clusters)
    offsets: Array  # (n_clusters,)
    beta_spread: float  # the share of the kernel of infinite gamma
    d2: Array  # (n_points, n_clusters)


@dataclass(frozen=True, eq=False)
class RelationalRule(UpdateRule[Mixture]):
    """The update rule that the relational cores share. The core chooses the kernels' shares."""

    core: "RelationalCore"
    spaces: list[Space]  # the widest kernel first
    gammas: Array
    weights: Array
    spread_space: Space | None  # It has infinite gamma. Rows need none, as their distances are Euclidean.

    def prototypes(self, u: Array, m: float, previous: Mixture | None) -> Mixture:
        mass = compute_masses(u, self.weights, m)
        mass[mass < _MIN_MASS] = 0
        alpha = np.stack([space.sq_distances(space.centres(mass)) for space in self.spaces])
        influence = self.influence(u, m)
        dispersions = np.einsum(
            "ji,gji->gi", compute_masses(influence, self.weights, 1), alpha, dtype=np.float64
        )
        shares = self.core.fit_shares(self, alpha, np.maximum(dispersions, 1e-7), influence)
        d2 = np.einsum("gji,gi->ji", alpha, shares.astype(alpha.dtype))
        beta_spread = previous.beta_spread if previous else 0.0
        if self.spread_space is not None and (beta_spread or d2.min() < -_ROUNDING_TOLERANCE):
            spread_d2 = self.spread_space.sq_distances(self.spread_space.centres(mass))
            beta_spread = max(beta_spread, float(np.max(-d2 / np.maximum(spread_d2, 1e-3))))
            d2 += beta_spread * spread_d2
        offsets = self.fit_offsets(shares, dispersions, influence)
        return Mixture(mass, shares, offsets, beta_spread, np.maximum(d2 + offsets.astype(d2.dtype), 0))

    def influence(self, u: Array, m: float) -> Array:
        """Return how much each point counts when each cluster's kernel is learned."""
        return u**m

    def fit_offsets(self, shares: Array, dispersions: Array, influence: Array) -> Array:
        """Return the constant that each cluster adds to all its d²."""
        return np.zeros(influence.shape[1])

    def sq_distances(self, prototypes: Mixture) -> Array:
        return prototypes.d2

    def sq_distances_to(self, indices: Array) -> Array:
        return self.spaces[0].sq_distances_to(indices)


@dataclass(frozen=True, kw_only=True)
class RelationalCore(KernelCore[Mixture]):
    kernels = ("rbf", "precomputed")
    rule_type: ClassVar[type[RelationalRule]] = RelationalRule

    @property
    @abstractmethod
    def gamma_ratios(self) -> Array:
        """Each kernel's gamma as a multiple of the fitted one, in ascending order."""

    @abstractmethod
    def fit_shares(self, rule: RelationalRule, alpha: Array, dispersions: Array, influence: Array) -> Array:
        """Return each kernel's share in each cluster. Like `dispersions`, it is (n_kernels, n_clusters).

        `alpha` is (n_kernels, n_points, n_clusters), and `influence` is (n_points, n_clusters).
        """

    def describe_kernels(self, gammas: Array, shares: Array) -> dict[str, Array]:
        """Return the entries for the report's `learned`."""
        return {}

    @property
    def sample_size(self) -> int:
        return 4000

    def memory(self, n_points: int, n_features: int, n_clusters: int) -> int:
        settings = self.kernel_settings(n_clusters)
        space = 4 * n_points**2 if self.takes_dissimilarities else space_memory(n_points, settings)
        alpha = 8 * n_points * n_clusters
        n_kernels = len(self.gamma_ratios) + 1
        return super().memory(n_points, n_features, n_clusters) + n_kernels * (space + alpha)

    def build_rule(self, kernel: Any, problem: Problem, rng: np.random.Generator) -> UpdateRule[Mixture]:
        data = problem.data
        settings = self.kernel_settings(problem.n_clusters)
        gammas = kernel.gamma * self.gamma_ratios
        kernels = [replace(kernel, gamma=float(gamma)) for gamma in gammas]
        if self.takes_dissimilarities:
            spaces = [each.build_space(data, settings, rng) for each in kernels]
            spread_space = Precomputed(np.inf).build_space(data, settings, rng)
        else:
            spaces = build_spaces(kernels, data, settings, rng)
            spread_space = None
        return self.rule_type(self, spaces, gammas, problem.weights, spread_space)

    def build_centres(self, rule: RelationalRule, step: Step[Mixture]) -> tuple[Centres, Notes]:
        mixture = step.prototypes
        notes = Notes(learned=self.describe_kernels(rule.gammas, mixture.shares))
        used = [(s, share) for s, share in zip(rule.spaces, mixture.shares, strict=True) if share.any()]
        if rule.spread_space is not None and mixture.beta_spread:
            used.append((rule.spread_space, np.full(step.u.shape[1], mixture.beta_spread)))
            reason = "the dissimilarities are not Euclidean, and less would leave a squared distance negative"
            notes += Notes((Choice("beta-spread", mixture.beta_spread, reason),))
        parts = [space.extend_centres(space.centres(mixture.mass)) for space, _ in used]
        centres_type = RelationalCentres if self.takes_dissimilarities else Expansion
        centres = centres_type.from_mixture(parts, np.array([share for _, share in used]))
        return replace(centres, offsets=centres.offsets + mixture.offsets), notes


@dataclass(frozen=True, kw_only=True)
class KNERF(RelationalCore):
    """Kernelised non-Euclidean relational fuzzy c-means, which has a single kernel.

    On rows it is kernel FCM. It is meant for `--kernel precomputed`, where there need be no rows at all.
    """

    algorithm = "knerf"

    @property
    def gamma_ratios(self) -> Array:
        return np.ones(1)

    def fit_shares(self, rule: RelationalRule, alpha: Array, dispersions: Array, influence: Array) -> Array:
        return np.ones(dispersions.shape)


@dataclass(frozen=True, kw_only=True)
class RFCMK(MultipleWidthsMixin, RelationalCore):
    """Relational fuzzy clustering with multiple kernels: each cluster learns its own mix of Gaussian widths.

        d²_ij = Σ_g v²_gi α_gij,   v_gi ∝ 1 / Σ_j w_j u_ij^m α_gij

    The relational sums over pairs of points reduce to these, so no cluster needs its own matrix.
    """

    algorithm = "rfcmk"

    def fit_shares(self, rule: RelationalRule, alpha: Array, dispersions: Array, influence: Array) -> Array:
        return fit_kernel_weights(dispersions) ** 2

    def describe_kernels(self, gammas: Array, shares: Array) -> dict[str, Array]:
        return {"gammas": gammas, "kernel_weights": np.sqrt(shares).T}


@dataclass(frozen=True, eq=False)
class LocalScalesRule(RelationalRule):
    def influence(self, u: Array, m: float) -> Array:
        """Sharpen the memberships to m = 1.1. Fuzzier ones widen a kernel, which makes them fuzzier still."""
        sharp = (u / u.max(axis=1, keepdims=True)) ** max(1.0, (m - 1) / 0.1)
        return sharp / sharp.sum(axis=1, keepdims=True)

    def fit_offsets(self, shares: Array, dispersions: Array, influence: Array) -> Array:
        """Make each cluster's mean d² what it would be under a common width.

        A wider kernel shortens every distance, so the widest cluster would otherwise swallow the others.
        """
        mean_level = np.average(_RUNGS @ shares, weights=self.weights @ influence, keepdims=True)
        return ((_interpolate_rungs(mean_level) - shares) * dispersions).sum(axis=0)

    def objective(self, d2: Array, u: Array, m: float) -> float:
        """Return Σ size × radius under the fitted width. Sums under different widths cannot rank starts."""
        space = self.spaces[-_RUNGS[0]]  # Rung 0 has the fitted gamma.
        mass = compute_masses(u, self.weights, m)
        dispersions = np.einsum("ji,ji->i", mass, space.sq_distances(space.centres(mass)), dtype=np.float64)
        sizes = self.weights @ u**m
        return float(sizes @ np.maximum(dispersions, 0) ** 0.5 / self.weights.sum())


@dataclass(frozen=True, kw_only=True)
class LocalScalesCore(RelationalCore):
    """A core in which each cluster has a Gaussian kernel of its own.

        d²_ij = (D_i a_i)_j - a_iᵀ D_i a_i / 2 + offset_i,   D_i = 2 - 2 exp(-r / σ_i)

    A matrix for each cluster would have to be recomputed in every iteration. Instead there is a fixed ladder
    of widths, a factor of 2 apart, and a cluster's kernel is interpolated between the two rungs around its σ.
    """

    rule_type = LocalScalesRule

    @abstractmethod
    def fit_levels(self, rule: RelationalRule, alpha: Array, dispersions: Array, influence: Array) -> Array:
        """Return each cluster's position on the ladder, in the units of `_RUNGS`."""

    @property
    def sample_size(self) -> int:
        return 1200

    @property
    def gamma_ratios(self) -> Array:
        return 2.0**_RUNGS

    def fit_shares(self, rule: RelationalRule, alpha: Array, dispersions: Array, influence: Array) -> Array:
        return _interpolate_rungs(self.fit_levels(rule, alpha, dispersions, influence))

    def describe_kernels(self, gammas: Array, shares: Array) -> dict[str, Array]:
        return {"scales": np.exp(-np.log(gammas) @ shares)}


@dataclass(frozen=True, kw_only=True)
class LSL(LocalScalesCore):
    """Clustering with local scale learning: a cluster's kernel width follows the distances within it.

        r̄_i = Σ_jk a_ij a_ik r_jk
        σ_i = K r̄_i^exponent,   with K such that the rows' geometric mean σ is 1 / gamma

    The published exponent is negative, -2 / (2 + n_features), which gives dense clusters the wide kernels.
    """

    algorithm = "lsl"

    exponent: Annotated[float, Field(ge=-1, le=1)] = 1.0

    def fit_levels(self, rule: RelationalRule, alpha: Array, dispersions: Array, influence: Array) -> Array:
        # The widest kernel gives r̄: it is nearly linear in r, yet an outlier counts for at most 2 in it.
        sizes = rule.weights @ influence
        floor = _MIN_DISPERSION_RATIO * np.average(dispersions[0], weights=sizes)
        log_dispersions = np.log2(np.maximum(dispersions[0], floor))
        return self.exponent * (np.average(log_dispersions, weights=sizes) - log_dispersions)


@dataclass(frozen=True, kw_only=True)
class FLeCK(LocalScalesCore):
    """Fuzzy clustering with learnable cluster-dependent kernels: a cluster takes the width of best contrast.

        σ_i = argmax (mean D_i between cluster i and the rest - mean D_i within it)

    The published fixed-point update can run down to σ = 0, so the maximum is searched for directly.
    """

    algorithm = "fleck"

    def fit_levels(self, rule: RelationalRule, alpha: Array, dispersions: Array, influence: Array) -> Array:
        # The mean D from cluster i to point j is α_ij + dispersion_i, so the contrast is a difference of
        # means of α.
        outside = compute_masses(np.maximum(1 - influence, 0), rule.weights, 1)
        contrasts = np.einsum("ji,gji->gi", outside, alpha, dtype=np.float64) - dispersions
        return _RUNGS[0] + _find_peaks(contrasts)


def _interpolate_rungs(levels: Array) -> Array:
    """Return each rung's share in the kernels at these ladder positions, of shape (n_rungs, len(levels))."""
    return np.maximum(1 - np.abs(_RUNGS[:, None] - np.clip(levels, _RUNGS[0], _RUNGS[-1])), 0)


def _find_peaks(values: Array) -> Array:
    """Return where each column peaks, refined by a parabola so that σ moves smoothly and the loop settles."""
    middle = np.clip(values.argmax(axis=0), 1, len(values) - 2)
    before, peak, after = (values[middle + shift, np.arange(len(middle))] for shift in (-1, 0, 1))
    curvature = np.maximum(2 * peak - before - after, 1e-12)
    return middle + np.clip((after - before) / (2 * curvature), -1, 1)
