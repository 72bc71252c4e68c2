"""The default's model: landmarks with their votes, the clusters' means, and a tree."""

from abc import abstractmethod
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from bigfkc.algorithms.graph import tuning
from bigfkc.algorithms.graph.familiarity import Familiarity, in_reaches
from bigfkc.algorithms.graph.landmarks import N_BLENDED, N_VOTES, Landmarks, Placement
from bigfkc.algorithms.graph.means import N_NEAR_MEANS, Means
from bigfkc.cluster_tree import ClusterTree
from bigfkc.model import LEAVES, Answer, Model, Output, Trust
from bigfkc.numerics.coreset import Coreset
from bigfkc.numerics.lanes import in_place
from bigfkc.values import Array

N_LISTED = N_BLENDED * N_VOTES + N_NEAR_MEANS  # the most clusters that one row hears of


@dataclass(frozen=True, eq=False)
class LandmarkModel(Model):
    """A row is a blend of landmarks, and a landmark a blend of the tree's leaves."""

    landmarks: Landmarks
    cluster_tree: ClusterTree
    leaf_layout: Array | None  # (n_leaves, n_dimensions) float32
    n_added: int  # the last so many landmarks came with updates

    @property
    def n_clusters(self) -> int:
        return int(self.cluster_tree.labels.max()) + 1

    @property
    def tree(self) -> ClusterTree:
        return self.cluster_tree

    @property
    def outputs(self) -> tuple[Output, ...]:
        return (LEAVES,)

    def sq_distances(self, rows: Array) -> Array:
        return self.answer(rows).sq_distances

    def evaluate(self, rows: Array) -> tuple[Array, Array]:
        said = self.answer(rows)
        return said.sq_distances, said.memberships

    def layout(self, rows: Array) -> Array | None:
        if self.leaf_layout is None:
            return None
        return self.landmarks.blend(self.landmarks.locate(rows), self.leaf_layout)

    @abstractmethod
    def with_cluster(self, tree: ClusterTree, rows: Array) -> Self:
        """With the last leaf of this tree as a further cluster of these rows, as yet without landmarks."""

    def following(self, rows: Coreset, labels: Array) -> Self:
        """With whatever it knows beside the landmarks brought up to date with these labelled rows."""
        return self

    def leaves(self, placement: Placement, labels: Array) -> dict[str, Array]:
        leaves, landmarks = np.empty(len(labels), np.int32), self.landmarks
        tables = landmarks.leaves, landmarks.votes, self.cluster_tree.labels.astype(np.int32, copy=False)
        _find_leaves(placement.nearest, placement.shares, *tables, labels, leaves)
        return {LEAVES.name: self.cluster_tree.within(leaves, labels)}


@dataclass(frozen=True, eq=False)
class ConsensusModel(LandmarkModel, name="consensus-model"):
    """p = the landmarks' votes, blended with the means' posterior

    u = familiarity · p^(1/(m-1)) / Σ p^(1/(m-1)) + (1 - familiarity) / n_clusters
    """

    means: Means
    familiarity: Familiarity
    judged: Trust | None

    @property
    def trust(self) -> Trust | None:
        return self.judged

    def answer(self, rows: Array) -> Answer:
        return self._answer(rows, listing=False)

    def shortlisted(self, rows: Array, count: int) -> Answer:
        return self._answer(rows, listing=count <= N_LISTED < self.n_clusters / 2)

    def with_cluster(self, tree: ClusterTree, rows: Array) -> Self:
        judged = self.judged and replace(self.judged, stability=np.r_[self.judged.stability, np.nan])
        means = self.means.with_one_more(self.landmarks.projection, rows)
        return replace(self, cluster_tree=tree, means=means, judged=judged)

    def following(self, rows: Coreset, labels: Array) -> Self:
        return replace(self, means=self.means.following(rows, labels))

    def _answer(self, rows: Array, *, listing: bool) -> Answer:
        placement, means, k = self.landmarks.locate(rows), self.means, len(self.means.centres)
        reaches = in_reaches(placement)
        n, width = len(reaches), N_LISTED + 1 if listing else k
        u, d2 = np.empty((n, width), np.float32), np.empty((n, width), np.float32)
        listed, labels = np.empty((n * listing, N_LISTED), np.int32), np.empty(n, np.int32)
        votes = placement.nearest, placement.shares, self._clusters, self.landmarks.votes
        # A row on a landmark has that landmark's own votes. Off it they are a guess, so the means say more.
        off = placement.closest / np.maximum(placement.farthest, np.float32(1e-30))
        say = np.float32(tuning.MEANS_SAY) + np.float32(tuning.MEANS_SAY_BETWEEN - tuning.MEANS_SAY) * off
        near = means.near(rows, placement.points)
        posterior = *near, means.log_priors, 0.5 / means.variance, means.fit, say
        fading = reaches, self.familiarity(placement, reaches)
        scratch = np.zeros(k, np.float32), np.empty(N_LISTED, np.int32), np.empty(N_NEAR_MEANS, np.float32)
        _memberships(*votes, *posterior, *fading, 1 / (self.m - 1), *scratch, u, d2, listed, labels)
        return Answer(d2, u, self.leaves(placement, labels), reaches, listed if listing else None)

    @cached_property
    def _clusters(self) -> Array:
        return self.cluster_tree.labels[self.landmarks.leaves].astype(np.int32)


@in_place
def _memberships(
    nearest: Array,
    shares: Array,
    clusters: Array,
    votes: Array,
    near_means: Array,
    to_means: Array,
    log_priors: Array,
    precision: float,
    fit: Array,
    say: Array,
    reaches: Array,
    familiarity: Array,
    power: float,
    p: Array,
    heard: Array,
    posterior: Array,
    u: Array,
    d2: Array,
    listed: Array,
    labels: Array,
) -> None:
    """`p` holds one row's shares, and is zero again after it. `heard` names the clusters that have any."""
    for i in range(len(nearest)):
        used, of_means = 0, np.float32(0)
        for rank in range(nearest.shape[1]):
            landmark = np.uintp(nearest[i, rank])
            for j in range(votes.shape[1]):
                share, cluster = shares[i, rank] * votes[landmark, j], np.uintp(clusters[landmark, j])
                if share <= 1e-6:  # the votes come strongest first
                    break
                heard[used] = cluster
                used += p[cluster] == 0
                p[cluster] += share
                of_means += share * fit[cluster] * say[i]

        best, least, total = np.float32(-1e30), to_means[i, 0], np.float32(0)
        for j in range(near_means.shape[1]):
            least = min(least, to_means[i, j])
        for j in range(near_means.shape[1]):
            posterior[j] = log_priors[near_means[i, j]] - precision * (to_means[i, j] - least)
            best = max(best, posterior[j])
        for j in range(near_means.shape[1]):
            posterior[j] = np.exp(posterior[j] - best) if posterior[j] > best - 30 else np.float32(0)
            total += posterior[j]
        for j in range(near_means.shape[1]):
            share, cluster = posterior[j] / total * of_means / (1 - of_means), np.uintp(near_means[i, j])
            if share > 1e-20:
                heard[used] = cluster
                used += p[cluster] == 0
                p[cluster] += share

        label, total = heard[0], np.float32(0)
        for j in range(used):
            label = heard[j] if p[heard[j]] > p[label] else label
        top = p[label]
        for j in range(used):
            p[heard[j]] = p[heard[j]] if power == 1 else max((p[heard[j]] / top) ** power, 1e-30)
            total += p[heard[j]]
        scale, floor = familiarity[i] / total, (np.float32(1) - familiarity[i]) / np.float32(len(p))

        for j in range(u.shape[1]):
            u[i, j] = floor
        for j in range(used):
            u[i, j if len(listed) else heard[j]] += scale * p[heard[j]]
        if len(listed):
            spare = 0
            for j in range(N_LISTED):
                while j >= used and p[spare] > 0:
                    spare += 1
                listed[i, j] = heard[j] if j < used else spare
                spare += j >= used
        # As between points whose members all agree. The last term ranks rows that are equally sure.
        aside = np.float32(0.01) * min(reaches[i], np.float32(100))
        for j in range(u.shape[1]):
            d2[i, j] = max(2 - 2 * u[i, j], 0) + aside
        for j in range(used):
            p[heard[j]] = 0
        labels[i] = label


@in_place
def _find_leaves(
    nearest: Array,
    shares: Array,
    of_landmarks: Array,
    votes: Array,
    cluster_of: Array,
    labels: Array,
    leaves: Array,
) -> None:
    """The nearest landmark's leaf or, across a border, the row's heaviest leaf in its own cluster."""
    for i in range(len(labels)):
        leaves[i], heaviest = of_landmarks[np.uintp(nearest[i, 0]), 0], np.float32(0)
        if cluster_of[np.uintp(leaves[i])] == labels[i]:
            continue
        for rank in range(nearest.shape[1]):
            for j in range(votes.shape[1]):
                leaf, share = of_landmarks[nearest[i, rank], j], shares[i, rank] * votes[nearest[i, rank], j]
                if cluster_of[leaf] == labels[i] and share > heaviest:
                    leaves[i], heaviest = leaf, share
