"""What LSL and FLeCK share: each cluster has a Gaussian kernel exp(-r / σ_i) of its own.

A matrix for each cluster would have to be recomputed in every iteration. Instead there is a fixed ladder of
widths, a factor of 2 apart, and a cluster's kernel is interpolated between the two rungs around its σ.
"""

from abc import abstractmethod
from dataclasses import dataclass

import numpy as np

from bigfkc.algorithms.relational import Relational, RelationalCore
from bigfkc.values import Array

RUNGS = np.arange(-3, 5)  # log2 of each gamma over the fitted one


@dataclass(frozen=True, kw_only=True)
class LocalScales(RelationalCore):
    @abstractmethod
    def levels(self, scheme: Relational, alpha: Array, within: Array, powers: Array) -> Array:
        """Each cluster's place on the ladder, in the units of RUNGS."""

    @property
    def sample_size(self) -> int:
        return 1200

    @property
    def ratios(self) -> Array:
        return 2.0**RUNGS

    def shares(self, scheme: Relational, alpha: Array, within: Array, powers: Array) -> Array:
        levels = np.clip(self.levels(scheme, alpha, within, powers), RUNGS[0], RUNGS[-1])
        return np.maximum(1 - np.abs(RUNGS[:, None] - levels), 0)

    def learned(self, gammas: Array, shares: Array) -> dict[str, Array]:
        return {"scales": np.exp(-np.log(gammas) @ shares)}
