"""Fuzzy clustering with learnable cluster-dependent kernels: a cluster takes the width that sets it off best.

    σ_i = argmax (mean D_i between cluster i and the rest - mean D_i within it),   D_i = 2 - 2 exp(-r / σ_i)
    d²_ij = (D_i a_i)_j - a_iᵀ D_i a_i / 2 + offset_i

The published fixed-point update can run down to σ = 0, so the maximum is searched for directly.
"""

from dataclasses import dataclass

import numpy as np

from bigfkc.algorithms.learned_kernels.relational import Relational
from bigfkc.algorithms.learned_kernels.scales import RUNGS, LocalScales
from bigfkc.numerics.memberships import masses
from bigfkc.values import Array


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
