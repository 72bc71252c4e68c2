"""Clustering with local scale learning: a cluster's kernel width follows the distances within it.

    r̄_i = Σ_jk a_ij a_ik r_jk
    σ_i = K r̄_i^exponent,   with K such that the rows' geometric mean σ is 1 / gamma
    d²_ij = (D_i a_i)_j - a_iᵀ D_i a_i / 2 + offset_i,   D_i = 2 - 2 exp(-r / σ_i)

The published exponent is negative, -2 / (2 + n_features), which gives dense clusters the wide kernels.
"""

from dataclasses import dataclass
from typing import Annotated

import numpy as np
from pydantic import Field

from bigfkc.algorithms.learned_kernels.relational import Relational
from bigfkc.algorithms.learned_kernels.scales import LocalScales
from bigfkc.values import Array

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
