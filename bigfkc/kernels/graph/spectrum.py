"""The least eigenvectors of one graph's Laplacian, and their features for a number of clusters."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy import linalg, sparse

from bigfkc.values import Array

EXTRA_VECTORS = 10  # beyond one for each cluster
_SPARE_VECTORS = 10  # iterated along with the wanted ones, which then converge sooner
_ITERATIONS = 5
_SHIFT = 1e-12  # makes the Laplacian definite; below the eigenvalue of any bridge
_TIME = (
    0.3  # of diffusion, in lifetimes of the last eigenvector that the clusters need, where no gap follows it
)
_FADED = 8.0  # eigenvectors that decay by more than e to this power are dropped
_MINOR_SHARE = 0.15  # of a mean cluster's weight
_CLEAR_GAP = 4.0  # a ratio of successive eigenvalues


@dataclass(frozen=True, eq=False)
class Spectrum:
    """Solutions of (diag(G 1) - G) v = eigenvalue * diag(volume) v, slowest first."""

    eigenvalues: Array  # (n_vectors,), positive
    eigenvectors: Array  # (n_landmarks, n_vectors)

    @classmethod
    def of(cls, edges: sparse.csr_array, volume: Array, n_vectors: int, rng: np.random.Generator) -> Self:
        """Inverse iteration on a block, which unlike Lanczos never misses a repeated eigenvalue."""
        links = edges - sparse.diags_array(edges.diagonal())
        scaling = sparse.diags_array(volume**-0.5)
        laplacian = scaling @ (sparse.diags_array(links.sum(axis=1)) - links) @ scaling
        if len(volume) <= 3 * (n_vectors + _SPARE_VECTORS):
            basis = np.eye(len(volume))
        else:
            shifted = laplacian.toarray(order="F")
            np.fill_diagonal(shifted, laplacian.diagonal() * (1 + _SHIFT) + _SHIFT)
            factor = linalg.cho_factor(shifted, lower=True, overwrite_a=True, check_finite=False)
            basis = rng.standard_normal((len(volume), n_vectors + _SPARE_VECTORS))
            for _ in range(_ITERATIONS):
                basis = np.linalg.qr(linalg.cho_solve(factor, basis, check_finite=False))[0]
        eigenvalues, rotation = np.linalg.eigh(basis.T @ (laplacian @ basis))
        return cls(np.maximum(eigenvalues[:n_vectors], _SHIFT), scaling @ (basis @ rotation[:, :n_vectors]))

    def features(self, n_clusters: int, mass: Array) -> Array:
        """One unit row for each landmark: the eigenvectors, decayed for as long as suits `n_clusters`.

        After a clear gap, later ones only describe the insides of clusters and should fade. Without a gap
        they are as good evidence as the earlier ones, so diffusion stops sooner.
        """
        last = self._vectors_needed(n_clusters, mass) - 1
        eigenvalues = self.eigenvalues[: n_clusters + EXTRA_VECTORS] / self.eigenvalues[last]
        decay = eigenvalues * min(_TIME * eigenvalues[last + 1], 1.0)
        decay = decay[decay < _FADED]
        features = self.eigenvectors[:, : len(decay)] * np.exp(-decay)
        return features / np.maximum(np.linalg.norm(features, axis=1, keepdims=True), 1e-300)

    def _vectors_needed(self, n_clusters: int, mass: Array) -> int:
        """One for each cluster, and one for each speck of outliers that would otherwise displace one."""
        eigenvectors = self.eigenvectors[:, : n_clusters + EXTRA_VECTORS]
        energy = (eigenvectors / np.abs(eigenvectors).max(axis=0)) ** 2
        share = (mass @ energy) ** 2 / (mass @ energy**2)  # of the data on which each eigenvector lives
        major = np.flatnonzero(share[:-1] >= _MINOR_SHARE / n_clusters)
        if len(major) < n_clusters:
            return n_clusters
        last = major[n_clusters - 1]
        return (
            int(last) + 1 if self.eigenvalues[last + 1] >= _CLEAR_GAP * self.eigenvalues[last] else n_clusters
        )
