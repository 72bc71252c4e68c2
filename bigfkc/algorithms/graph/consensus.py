"""Kernel fuzzy c-means on the members' co-association.

    K(x, y) = the share of the members that put x and y in one cluster

Its feature map is each member's label, one-hot, over the root of the number of members. Points that all the
members label alike have the same features, so they count as one.
"""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from scipy import sparse

from bigfkc.algorithms.graph.landmarks import N_VOTES
from bigfkc.algorithms.graph.linkage import by_links
from bigfkc.algorithms.loop import UpdateRule, iterate
from bigfkc.numerics.distances import sq_norms
from bigfkc.numerics.groups import indicator, without_gaps
from bigfkc.numerics.largest import largest
from bigfkc.numerics.memberships import masses, memberships
from bigfkc.numerics.seeding import crisp
from bigfkc.values import Array

# Clusters are all but equidistant in this space, so at a higher m they would pull each other together.
_CENTRING_M, _M = 1.1, 2.2
_MOST_MEMBERSHIPS = 2**20  # held at once


@dataclass(frozen=True, eq=False)
class CoAssociation(UpdateRule[Array]):
    features: sparse.csr_array  # rows of length 1
    weights: Array

    def prototypes(self, u: Array, m: float, previous: Array | None) -> Array:
        return self.features.T @ masses(u, self.weights, m)  # (n_features, n_clusters)

    def sq_distances(self, prototypes: Array) -> Array:
        return np.maximum(1 - 2 * (self.features @ prototypes) + sq_norms(prototypes.T), 0)

    def to_points(self, indices: Array) -> Array:
        return np.maximum(2 - 2 * (self.features @ self.features[indices].T).toarray(), 0)

    def __getitem__(self, index: Any) -> Self:
        return replace(self, features=self.features[index], weights=self.weights[index])


@dataclass(frozen=True, eq=False)
class Consensus:
    votes: sparse.csr_array  # (n_points, n_clusters): the memberships of the few nearest centres
    stability: Array  # (n_clusters,): the mean Jaccard index with each member's best match
    history: tuple[float, ...]


def consensus_of(labels: list[Array], weights: Array, least: float, fewest: int) -> Consensus:
    """It has as many clusters as the first member, less any above `fewest` that would weigh under `least`."""
    k, table = int(labels[0].max()) + 1, np.stack(labels, axis=1).astype(np.int16)
    keys = table.view(f"V{2 * len(labels)}").ravel()
    _, first, alike = np.unique(keys, return_index=True, return_inverse=True)
    one_hot = sparse.hstack([indicator(own[first]) for own in labels], format="csr")
    features = one_hot / np.float32(len(labels) ** 0.5)
    kernel = CoAssociation(features, np.bincount(alike, weights))

    # The heaviest points settle the centres. The heaviest of each of the first member's clusters lead.
    order = np.argsort(-kernel.weights, kind="stable")
    leading = np.unique(labels[0][first[order]], return_index=True)[1]
    order = np.r_[order[leading], np.delete(order, leading)]
    centres, history = _centres(kernel[order[: max(1200, 2 * k)]], k, least, fewest)
    step = max(1, _MOST_MEMBERSHIPS // k)
    parts = (kernel[at : at + step] for at in range(0, len(first), step))
    votes = sparse.vstack([_votes(part, centres) for part in parts], "csr")
    found = np.asarray(votes.argmax(axis=1))
    if len(np.unique(found)) < centres.shape[1]:  # two centres met, so the members agree on next to nothing
        found = without_gaps(labels[0][first])  # micro-clusters that coincide leave a cluster without points
        votes = indicator(found)
    stability = np.mean([_best_jaccard(found, own[first], kernel.weights) for own in labels], axis=0)
    return Consensus(votes[alike], stability, history)


def _centres(kernel: CoAssociation, k: int, least: float, fewest: int) -> tuple[Array, tuple[float, ...]]:
    """The iteration starts from average linkage in the kernel."""
    shares = np.maximum(kernel.weights / kernel.weights.sum(), 1e-10).astype(np.float32)
    together = (kernel.features @ kernel.features.T).toarray() + np.float32(1e-6)
    labels = by_links(together * shares * shares[:, None], shares, 1.0).cut(k)
    while True:
        step = iterate(kernel, crisp(labels, k), _CENTRING_M, 10, 1e-2)
        mass = np.bincount(step.u.argmax(axis=1), shares, k)
        if k <= fewest or mass.min() >= least:
            return step.prototypes, step.history
        labels, k = np.delete(step.d2, mass.argmin(), axis=1).argmin(axis=1), k - 1


def _votes(kernel: CoAssociation, centres: Array) -> sparse.csr_array:
    """A centre that a point was never put with gets no share of it."""
    u = memberships(kernel.sq_distances(centres), _M)
    u *= (kernel.features @ centres > 0.02) | (u == u.max(axis=1, keepdims=True))
    return strongest(u)


def strongest(u: Array) -> sparse.csr_array:
    """Each row's few largest values, as shares of their sum."""
    shares, clusters = largest(np.ascontiguousarray(u, np.float32), min(N_VOTES, u.shape[1]))
    shares /= shares.sum(axis=1, keepdims=True)
    starts = np.arange(0, shares.size + 1, shares.shape[1])
    votes = sparse.csr_array((shares.ravel(), clusters.ravel(), starts), u.shape)
    votes.eliminate_zeros()
    return votes


def _best_jaccard(labels: Array, others: Array, weights: Array) -> Array:
    both = (indicator(labels, weights).T @ indicator(others)).tocoo()
    either = np.bincount(labels, weights)[both.row] + np.bincount(others, weights)[both.col] - both.data
    best = np.zeros(labels.max() + 1)
    np.maximum.at(best, both.row, np.minimum(both.data / either, 1))
    return best
