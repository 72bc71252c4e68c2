"""The slowest modes of diffusion on one graph, and the features that they give for a number of clusters."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy import linalg, sparse

from bigfkc.values import Array

EXTRA_MODES = 10  # beyond one for each cluster
_SPARE_MODES = 10  # iterated along with the wanted ones, which then converge sooner
_ITERATIONS = 5
_SHIFT = 1e-12  # makes the Laplacian definite; below the rate of any bridge
_TIME = 0.3  # of diffusion, in lifetimes of the last mode that the clusters need, where no gap follows it
_FADED = 8.0  # modes that decay by more than e to this power are dropped
_MINOR_SHARE = 0.15  # of a mean cluster's weight
_CLEAR_GAP = 4.0  # a ratio of successive rates
_COHESION_POWER = 0.15


@dataclass(frozen=True, eq=False)
class Spectrum:
    """Solutions of (diag(G 1) - G) v = rate * diag(volume) v, slowest first."""

    rates: Array  # (n_modes,), positive
    modes: Array  # (n_landmarks, n_modes)

    @classmethod
    def of(cls, edges: sparse.csr_array, volume: Array, n_modes: int, rng: np.random.Generator) -> Self:
        """Inverse iteration on a block, which unlike Lanczos never misses one of several equal rates."""
        links = edges - sparse.diags_array(edges.diagonal())
        scaling = sparse.diags_array(volume**-0.5)
        laplacian = scaling @ (sparse.diags_array(links.sum(axis=1)) - links) @ scaling
        if len(volume) <= 3 * (n_modes + _SPARE_MODES):
            basis = np.eye(len(volume))
        else:
            shifted = laplacian.toarray(order="F")
            np.fill_diagonal(shifted, laplacian.diagonal() * (1 + _SHIFT) + _SHIFT)
            factor = linalg.cho_factor(shifted, lower=True, overwrite_a=True, check_finite=False)
            basis = rng.standard_normal((len(volume), n_modes + _SPARE_MODES))
            for _ in range(_ITERATIONS):
                basis = np.linalg.qr(linalg.cho_solve(factor, basis, check_finite=False))[0]
        rates, rotation = np.linalg.eigh(basis.T @ (laplacian @ basis))
        return cls(np.maximum(rates[:n_modes], _SHIFT), scaling @ (basis @ rotation[:, :n_modes]))

    def features(self, n_clusters: int, mass: Array) -> Array:
        """One unit row for each landmark: the modes, decayed for as long as suits `n_clusters`.

        After a clear gap, later modes only describe the insides of clusters and should fade. Without one they
        are as good evidence as the earlier modes, so diffusion stops sooner.
        """
        last = self._modes_needed(n_clusters, mass) - 1
        rates = self.rates[: n_clusters + EXTRA_MODES] / self.rates[last]
        decay = rates * min(_TIME * rates[last + 1], 1.0)
        decay = decay[decay < _FADED]
        features = self.modes[:, : len(decay)] * np.exp(-decay)
        return features / np.maximum(np.linalg.norm(features, axis=1, keepdims=True), 1e-300)

    def separation(self, n_clusters: int) -> float:
        """The relative gap after `n_clusters` modes, times a small power of the rate that follows it.

        The gap alone is as wide after groups of clusters as after the clusters. The next rate tells them
        apart: it is high only once no cluster has a bottleneck left inside it.
        """
        last, following = self.rates[n_clusters - 1 : n_clusters + 1]
        return float((1 - last / following) * following**_COHESION_POWER)

    def _modes_needed(self, n_clusters: int, mass: Array) -> int:
        """One for each cluster, and one for each speck of outliers that would otherwise displace one."""
        modes = self.modes[:, : n_clusters + EXTRA_MODES]
        energy = (modes / np.abs(modes).max(axis=0)) ** 2
        share = (mass @ energy) ** 2 / (mass @ energy**2)  # of the data on which each mode lives
        major = np.flatnonzero(share[:-1] >= _MINOR_SHARE / n_clusters)
        if len(major) < n_clusters:
            return n_clusters
        last = major[n_clusters - 1]
        return int(last) + 1 if self.rates[last + 1] >= _CLEAR_GAP * self.rates[last] else n_clusters
