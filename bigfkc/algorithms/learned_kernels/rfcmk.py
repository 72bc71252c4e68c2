"""Relational fuzzy clustering with multiple kernels: each cluster learns its own mix of Gaussian widths.

    d²_ij = Σ_k w²_ik α_ijk,   α_ijk the squared distance from x_j to centre i under kernel k
    w_ik ∝ 1 / Σ_j w_j u_ij^m α_ijk
    u_ij ∝ (d²_ij)^(-1/(m-1))

The relational sums over pairs of points reduce to these, so no dissimilarity matrix is formed per cluster.
"""

from dataclasses import dataclass

import numpy as np

from bigfkc.algorithms.learned_kernels.relational import Relational, RelationalCore
from bigfkc.algorithms.learned_kernels.widths import SeveralWidths, kernel_weights
from bigfkc.values import Array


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
