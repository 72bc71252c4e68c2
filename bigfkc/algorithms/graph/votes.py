"""From chosen branches to fuzzy clusters: every member votes on every point, and neighbours share votes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Self

import numpy as np
from scipy import sparse

from bigfkc.algorithms.graph.branches import match
from bigfkc.algorithms.graph.landmarks import N_VOTES
from bigfkc.algorithms.graph.members import Member
from bigfkc.algorithms.graph.neighbour_graph import NeighbourGraph
from bigfkc.metrics.matching import best_jaccard
from bigfkc.numerics.groups import indicator
from bigfkc.numerics.largest import largest
from bigfkc.stages import Stages
from bigfkc.values import Array

_ROUNDS = 2
_MERGING_SHARE = 0.5  # of a vote, that follows its whole cluster into the clusters that it might join


@dataclass(frozen=True, eq=False)
class Votes:
    shares: sparse.csr_array  # (n_points, n_clusters); each row sums to 1

    @property
    def n_clusters(self) -> int:
        return self.shares.shape[1]

    @cached_property
    def largest(self) -> Array:
        return np.maximum.reduceat(self.shares.data, self.shares.indptr[:-1])

    @cached_property
    def labels(self) -> Array:
        shares = self.shares
        is_largest = shares.data == np.repeat(self.largest, np.diff(shares.indptr))
        return np.minimum.reduceat(np.where(is_largest, shares.indices, self.n_clusters), shares.indptr[:-1])

    def revised(self, shares: sparse.csr_array) -> Self:
        """These shares instead, except in a cluster that would lose half of its points by them."""
        other = replace(self, shares=shares)
        survives = np.bincount(self.labels, other.labels == self.labels) > np.bincount(self.labels) / 2
        return self._where(survives[self.labels], other)

    def doubted(self, rivals: Sequence[Array], weights: Array) -> Self:
        """With part of each vote shared among the clusters that these other labels join. Labels stay."""
        joining = np.zeros((self.n_clusters, self.n_clusters))
        for rival in rivals:
            both = sparse.coo_array((weights, (self.labels, rival))).toarray() + 1e-30
            joining += both / both.sum(axis=1)[:, None] @ (both / both.sum(axis=0)).T / len(rivals)
        moves = strongest(_MERGING_SHARE * joining + (1 - _MERGING_SHARE) * np.eye(self.n_clusters))
        other = replace(self, shares=self.shares @ moves)
        return self._where(other.labels == self.labels, other)

    def _where(self, points: Array, other: Self) -> Self:
        """With the other's votes at the points in this mask."""
        if points.all():
            return other
        taken, kept = (sparse.diags_array(mask.astype(np.float32)) for mask in (points, ~points))
        return replace(self, shares=sparse.csr_array(taken @ other.shares + kept @ self.shares))


def vote(
    graph: NeighbourGraph, members: Sequence[Member], labels: Array, stages: Stages
) -> tuple[Votes, list[Array]]:
    """The votes for the clusters that begin with these labels, and each member's own labels.

    A member votes for a cluster with the group in its tree that is most like it.
    """
    first = votes = Votes(indicator(labels))
    k = votes.n_clusters
    for _ in range(_ROUNDS):
        ballots = stages.map(partial(_ballot, labels=votes.labels, k=k), members)
        # The labels so far only break ties.
        counts = sum((indicator(ballot, n_groups=k) for ballot in ballots), np.float32(0.1) * first.shares)
        votes = first.revised(counts / np.float32(len(members) + 0.1))
    return votes.revised(graph.smoothed(votes.shares)), ballots


def _ballot(member: Member, labels: Array, k: int) -> Array:
    """Each point's cluster in this member. Of two clusters that match one group, the better gets it."""
    matched = match(labels, np.array([np.arange(k), np.arange(k) + 1]), member)
    order = np.argsort(matched.jaccard, kind="stable")
    owners = member.tree.owners(matched.node[order])
    return member.parts.filled(np.where(owners < 0, -1, order[owners]))[member.parts.of_points]


def recurrence(labels: Array, others: Sequence[Array], weights: Array) -> Array:
    """For each cluster, the mean Jaccard index with its best match among each of these other labels."""
    return np.mean([best_jaccard(labels, other, weights) for other in others], axis=0)


def strongest(u: Array) -> sparse.csr_array:
    """Each row's few largest values, as shares of their sum."""
    shares, clusters = largest(np.ascontiguousarray(u, np.float32), min(N_VOTES, u.shape[1]))
    shares /= shares.sum(axis=1, keepdims=True)
    starts = np.arange(0, shares.size + 1, shares.shape[1])
    votes = sparse.csr_array((shares.ravel(), clusters.ravel(), starts), u.shape)
    votes.eliminate_zeros()
    return votes
