"""What LSL and FLeCK share: each cluster has a Gaussian kernel exp(-r / σ_i) of its own.

A matrix for each cluster would have to be recomputed in every iteration. Instead there is a fixed ladder of
widths, a factor of 2 apart, and a cluster's kernel is interpolated between the two rungs around its σ.

A wider kernel shortens every distance, so left alone the widest cluster swallows the others. Each cluster's
d² is therefore offset, to make its mean within the cluster what it would be under a common width.
"""

from abc import abstractmethod
from dataclasses import dataclass

import numpy as np

from bigfkc.algorithms.learned_kernels.relational import Relational, RelationalCore
from bigfkc.numerics.memberships import masses
from bigfkc.values import Array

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
