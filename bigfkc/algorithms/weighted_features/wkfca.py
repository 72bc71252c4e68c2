"""Weighted kernel fuzzy clustering: each cluster has feature weights that sum to 1.

J = Σ_ijp w_j u_ij^m v_ip^β δ_ijp,   Σ_p v_ip = 1
v_ip ∝ D_ip^(-1/(β-1))
"""

from dataclasses import dataclass

from bigfkc.algorithms.base import AboveOne
from bigfkc.algorithms.weighted_features.means import FeatureWeighting
from bigfkc.numerics.memberships import memberships
from bigfkc.values import Array


@dataclass(frozen=True, kw_only=True)
class WKFCA(FeatureWeighting):
    algorithm = "wkfca"

    beta: AboveOne = 2.5  # nearer 1, a cluster leans on fewer features

    def factors(self, dispersions: Array) -> Array:
        return memberships(dispersions, self.beta) ** self.beta

    def feature_weights(self, factors: Array) -> Array:
        return factors ** (1 / self.beta)
