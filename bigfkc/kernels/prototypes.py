"""Centres that are themselves points of the input space, under Gaussian kernels."""

from dataclasses import dataclass

import numpy as np

from bigfkc.kernels.base import Centres
from bigfkc.numerics.centring import Centring
from bigfkc.numerics.distances import sq_differences
from bigfkc.values import Array


def kernel_gaps(r: Array, gamma: float) -> Array:
    """|φ(x) - φ(a)|² = 2 - 2 exp(-gamma r), from squared distances r. It keeps its digits near 0."""
    with np.errstate(over="ignore"):
        gaps = r * np.float32(-min(gamma, 1e30))
    np.expm1(gaps, out=gaps)
    gaps *= -2
    return gaps


@dataclass(frozen=True, eq=False)
class Prototypes(Centres, name="prototypes"):
    """d²(x, j) = Σ_g shares[g, j] (2 - 2 exp(-gammas[g] |x - positions[j]|²)), all within the frame."""

    frame: Centring
    positions: Array  # (n_clusters, n_features), float32
    gammas: Array  # (n_kernels,)
    shares: Array  # (n_kernels, n_clusters), float32

    @property
    def n_clusters(self) -> int:
        return len(self.positions)

    @property
    def in_input_units(self) -> Array:
        return self.frame.origin + self.frame.unit * self.positions.astype(np.float64)

    def sq_distances(self, rows: Array) -> Array:
        return self.gaps(sq_differences(self.frame(rows), self.positions))

    def gaps(self, r: Array) -> Array:
        """Squared distances in kernel space, from those to the positions."""
        total = np.zeros_like(r)
        for gamma, share in zip(self.gammas, self.shares, strict=True):
            total += kernel_gaps(r, gamma) * share
        return total
