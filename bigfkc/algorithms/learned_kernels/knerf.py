"""Kernelised non-Euclidean relational fuzzy c-means.

    D = 2 - 2 exp(-gamma r)
    d²_ij = (D a_i)_j - a_iᵀ D a_i / 2,   spread until none is negative
    u_ij ∝ (d²_ij)^(-1/(m-1))

On rows it is kernel FCM. Its use is `--kernel precomputed`, where there need be no rows at all.
"""

from dataclasses import dataclass

import numpy as np

from bigfkc.algorithms.learned_kernels.relational import Relational, RelationalCore
from bigfkc.values import Array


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
