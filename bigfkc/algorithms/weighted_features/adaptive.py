"""Kernel fuzzy clustering with local adaptive distances: each cluster's feature weights have product 1.

    J = Σ_ijp w_j u_ij^m λ_ip δ_ijp,   Π_p λ_ip = 1
    λ_ip = (Π_q D_iq)^(1/P) / D_ip

So each cluster is an ellipsoid along the axes, of fixed volume and free shape.
"""

from dataclasses import dataclass

import numpy as np

from bigfkc.algorithms.base import Positive
from bigfkc.algorithms.weighted_features.means import FeatureWeighting
from bigfkc.values import Array


@dataclass(frozen=True, kw_only=True)
class Adaptive(FeatureWeighting):
    algorithm = "adaptive"

    smoothing: Positive = 0.03

    def factors(self, dispersions: Array) -> Array:
        return np.exp(np.log(dispersions).mean(axis=1, keepdims=True)) / dispersions
