"""Choosing the clusters among the branches of the tree, each on its own evidence.

The clusters are the disjoint branches of most worth, where worth grows with evidence and with size. So a
giant stays whole unless its parts are strong, and a speck needs no help from others.

MERGED algorithms.graph.votes: From chosen branches to fuzzy clusters: every member votes on every point, and neighbours share votes.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Self

import numpy as np
from scipy import sparse

from bigfkc.algorithms.graph.branches import Branches, match
from bigfkc.algorithms.graph.landmarks import N_VOTES
from bigfkc.algorithms.graph.linkage import Merges
from bigfkc.algorithms.graph.members import Member
from bigfkc.algorithms.graph.model import MOST_TRACED
from bigfkc.algorithms.graph.neighbour_graph import CLOSE_NEIGHBOURS, NeighbourGraph
from bigfkc.metrics.comparisons import best_jaccard
from bigfkc.numerics.groups import indicator, without_gaps
from bigfkc.numerics.lanes import in_place
from bigfkc.numerics.memberships import largest
from bigfkc.stages import Stages
from bigfkc.values import Array

_CLEAR = 14.0  # evidence that makes a small branch a cluster wherever it hangs. More than this adds little.
_SPECK = 0.1  # of its host's size
_SIZE_POWER = 0.7  # below 1, so that a group of strong clusters is divided
_CLOSED = 0.99  # of an island's edges stay inside it
_SHARP = 4.5  # the persistence of a closed group that plainly stands apart
_SHARPNESS_POWER = 1.3  # how far the power of size falls, if all the data lies in such groups
_TILT_POWER = 1.5  # the same, for a sample that was drawn to show small groups
_OVERSAMPLED = 4.0  # times its share of the weight
_PRIOR_FLOOR, _PRIOR_WIDTH = 0.1, 0.25  # the width is in the log of the size
_PRIOR_POWER, _FORCED_PRIOR_POWER = 0.95, 0.28


@dataclass(frozen=True)
class Request:
    fewest: int  # clusters
    most: int
    least_share: float  # of the weight, in any cluster


@dataclass(frozen=True, eq=False)
class Selection:
    labels: Array  # (n_leaves,), with the largest cluster first
    n_shown: int  # the number of clusters that the data shows, whatever was asked for
    n_finer: int  # the number that there would be if clusters with strong parts were divided
    scores: Array  # for each number of clusters from 0, the most worth that so many can have


def choose_clusters(branches: Branches, request: Request) -> Selection:
    """The clusters that the data shows or, if they are too few or too many, the best that are allowed."""
    tree, evidence, weighing = branches.tree, branches.evidence, branches.calibration
    is_heavy = branches.shares >= request.least_share
    # The tails of many rows hold more groups by chance than a uniform sample does.
    is_real = evidence > weighing.least_evidence * (1 + branches.tilt)
    is_real = is_heavy & (is_real | _is_rare_group(branches)) & ~_is_haze(branches)
    worth = np.where(is_real, branches.fractions**_SIZE_POWER * _strength(branches, evidence), -np.inf)

    main, scores = _best_whole_or_divided(branches, worth)
    if main[-1] != tree.root:
        is_island = is_real & _is_island(branches)
        is_allowed = is_island | (is_real & ~_is_chance_part(branches, is_real, main))
        is_allowed &= ~_is_archipelago(branches, is_island)
        is_allowed[tree.root] = False
        divided = np.where(is_allowed, _worth_once_divided(branches), -np.inf)
        # In a sample with an even share of each cluster, the usual size says nothing about the data.
        prior_power = _PRIOR_POWER * max(1 - 2 * branches.tilt, 0)
        main, scores = _select_with_size_prior(branches, divided, prior_power)
    is_speck = _is_speck(branches, main)
    specks = _best_branches(tree, np.where(is_speck, worth, -np.inf))[0]
    nodes = np.r_[_loose_groups(branches, main, request.least_share), main, specks]
    n_shown = len(np.setdiff1d(tree.owners(nodes), -1))

    k = int(np.clip(n_shown, request.fewest, request.most))
    if k != n_shown:
        nodes = _forced_clusters(branches, k, is_heavy, specks if k > n_shown else specks[:0])

    is_part = (evidence > weighing.undivided) & (_share_of_host(branches, nodes) < 0.75)
    parts = _best_branches(tree, np.where(is_part, worth, -np.inf))[0]
    n_finer = k + len(parts) - len(np.unique(_hosts(tree, nodes)[parts]))
    labels = without_gaps(branches.leaves.filled(tree.owners(nodes)))
    largest_first = np.argsort(-np.bincount(labels, branches.shares[: tree.n_leaves]), kind="stable")
    return Selection(np.argsort(largest_first)[labels], n_shown, n_finer, scores / scores.max())


def _saturated(evidence: Array, limit: float = _CLEAR) -> Array:
    return evidence / (1 + evidence / limit)


def _strength(branches: Branches, evidence: Array) -> Array:
    """The worth of a branch, apart from its size."""
    return _saturated(evidence) * (1.001 - branches.extents) ** branches.calibration.rest_power


def _chance_worth(branches: Branches) -> Array:
    """What the parts of each branch must be worth, beside the whole of it, not to be due to chance."""
    sureness = np.minimum(_saturated(branches.evidence) / 4, 1)
    sureness[branches.tree.root] = 1
    return branches.calibration.undivided * sureness


def _best_whole_or_divided(branches: Branches, worth: Array) -> tuple[Array, Array]:
    """The first question is whether the data has any parts at all."""
    undivided = branches.fractions**_SIZE_POWER * _chance_worth(branches)
    worth = np.where(np.isfinite(worth), np.maximum(worth, undivided), -np.inf)
    worth[branches.tree.root] = undivided[branches.tree.root]
    return _best_branches(branches.tree, worth)


def _is_chance_part(branches: Branches, is_real: Array, wholes: Array) -> Array:
    """Whether a branch lies in one of these that, taken alone, would be called one cluster."""
    tree, rest_power = branches.tree, branches.calibration.rest_power
    hosts = _hosts(tree, wholes)
    of_host = np.minimum(_share_of_host(branches, wholes), 1)
    worth = of_host**_SIZE_POWER * _saturated(branches.evidence) * (1.001 - of_host) ** rest_power
    parts = _best_branches(tree, np.where(is_real & (of_host < 1), worth, -np.inf))[0]
    divided = np.bincount(hosts[parts], worth[parts], len(wholes))
    # Cutting a giant by mistake costs more than cutting a small cluster, so it takes more evidence.
    needed = _chance_worth(branches) * np.sqrt(np.minimum(2 * branches.extents, 1))
    return (of_host < 1) & (divided < needed[wholes])[hosts]


def _worth_once_divided(branches: Branches) -> Array:
    """The second question is how finely to divide the data."""
    weighing, fractions = branches.calibration, branches.fractions
    # A small group has few neighbours of its own, so the edges that leave it count less against it.
    excused = weighing.closure_power / (1 + branches.neighbourhoods / weighing.leaky_size)
    strength = _strength(branches, branches.evidence / np.maximum(branches.closure, 1e-3) ** excused)

    # Where groups are sharp, small ones can be believed. Where they blur, only large ones are found again.
    sharp = 1 - 1 / (1 + (branches.persistence * branches.closure / _SHARP) ** 2)
    sharpness = _best_branches(branches.tree, fractions * (1 - fractions) ** 2 * sharp)[1].max()
    size_power = weighing.size_power - _SHARPNESS_POWER * sharpness - _TILT_POWER * branches.tilt
    return strength * fractions ** max(size_power, 0.2)


def _is_speck(branches: Branches, clusters: Array) -> Array:
    """A speck may join a giant before the giant is whole, and is then a strong, small branch inside it."""
    host_shares = np.r_[branches.shares[clusters], 0][_hosts(branches.tree, clusters)]
    is_small = (_share_of_host(branches, clusters) < _SPECK) | (branches.shares < _SPECK * host_shares)
    return is_small & ((branches.evidence > _CLEAR) | _is_rare_group(branches))


def _is_rare_group(branches: Branches) -> Array:
    """Beside a giant's rim, a rare group has no gap to show. It is enough that every member finds it."""
    is_sharp = branches.persistence * branches.closure > _SHARP
    return _is_oversampled(branches) & is_sharp & (branches.neighbourhoods > 2.5)


def _is_haze(branches: Branches) -> Array:
    """Every member finds groups in scattered noise too. They are wider than the data's real clusters."""
    # The more dimensions there are, the rougher a width is.
    is_wide = branches.width > np.log(2) * max(1 - 2 / branches.graph.dimension, 0)
    return _is_oversampled(branches) & is_wide & (branches.evidence < _CLEAR)


def _is_oversampled(branches: Branches) -> Array:
    return branches.fractions > _OVERSAMPLED * branches.shares


def _is_island(branches: Branches) -> Array:
    return (branches.closure > _CLOSED) & (branches.persistence > _SHARP) & (branches.evidence > _CLEAR)


def _is_archipelago(branches: Branches, is_island: Array) -> Array:
    """Whether a branch is only a union of islands that outlast it. Its own border is then no evidence."""
    tree, sizes = branches.tree, branches.sizes
    islands = _best_branches(tree, np.where(is_island, sizes * branches.persistence, -np.inf))[0]
    on_islands = tree.sums(sizes[: tree.n_leaves] * (tree.owners(islands) >= 0))
    n_islands = tree.sums(np.isin(tree.places, tree.spans[0, islands]).astype(int))
    return (n_islands > 1) & (on_islands > 0.9 * sizes)


def _forced_clusters(branches: Branches, k: int, is_heavy: Array, specks: Array) -> Array:
    """Exactly k branches. A weak one only takes a cluster that no real group has a use for."""
    gap = np.clip(branches.gap, -1, 1)
    evidence = branches.persistence * np.sqrt(branches.closure) * np.exp(1.15 * gap)
    strength = _saturated(evidence, 1.5 * _CLEAR) * np.maximum(1.001 - branches.fractions, 0.3) ** 1.8
    worth = branches.sizes**0.62 * np.cbrt(strength + 0.055)
    # A few stray points would make a cluster at no loss, whereas even a sound split loses some worth.
    usual_size = branches.sizes[-1] / k
    doubt = (branches.sizes < 0.2 * usual_size) * np.maximum(1 - evidence / 4, 0)
    worth -= usual_size**0.62 * np.where(is_heavy, doubt, 100)
    in_speck = branches.tree.sums(branches.tree.owners(specks) < 0) == 0
    worth[in_speck] = -np.inf
    return np.r_[_select_with_size_prior(branches, worth, _FORCED_PRIOR_POWER, k - len(specks))[0], specks]


def _hosts(tree: Merges, nodes: Array) -> Array:
    """For each branch, the position in `nodes` of the one that holds its first leaf, or -1."""
    return tree.owners(nodes)[np.argsort(tree.places)][tree.spans[0]]


def _share_of_host(branches: Branches, nodes: Array) -> Array:
    """Each branch's size over that of the node that it lies in. It is 1 or more for any other branch."""
    return branches.sizes / np.r_[branches.sizes[nodes], 1][_hosts(branches.tree, nodes)]


def _loose_groups(branches: Branches, nodes: Array, least_share: float) -> Array:
    """The large branches that mostly lie in none of these. A loose group has no evidence of its own."""
    tree, sizes = branches.tree, branches.sizes
    is_free = tree.owners(nodes) < 0
    free_size, free_share = (tree.sums(own[: tree.n_leaves] * is_free) for own in (sizes, branches.shares))
    half_a_cluster = sizes[-1] / (len(nodes) + 1) / 2
    is_loose = (free_size > 2 / 3 * sizes) & (free_size > max(half_a_cluster, CLOSE_NEIGHBOURS))
    return _best_branches(tree, np.where(is_loose & (free_share >= least_share), sizes**2, -np.inf))[0]


def _select_with_size_prior(
    branches: Branches, worth: Array, power: float, count: int | None = None
) -> tuple[Array, Array]:
    """As `_best_branches`. Where a branch and its parts are about as good, the usual size settles it."""
    sizes, tree = branches.sizes, branches.tree
    nodes = _best_branches(tree, worth, count)[0]
    offsets = (np.log(sizes)[:, None] - np.log(sizes[nodes])).astype(np.float32) / _PRIOR_WIDTH
    likeness = np.average(np.exp(-0.5 * offsets**2), axis=1, weights=sizes[nodes])
    return _best_branches(tree, worth * (_PRIOR_FLOOR + likeness) ** power, count)


def _best_branches(tree: Merges, worth: Array, count: int | None = None) -> tuple[Array, Array]:
    """The disjoint branches of most worth, and the most worth for each number of them from 0.

    There are `count` of them, if it is given.
    """
    most = min(count or MOST_TRACED, tree.n_leaves, int(np.isfinite(worth).sum()))
    totals = np.full((len(worth), most + 1), -np.inf, np.float32)
    on_left, room = np.zeros(totals.shape, np.int16), np.zeros(len(worth), np.intp)
    _share_out(tree.children, worth.astype(np.float32), totals, on_left, room)
    nodes, pending = [], [(len(worth) - 1, min(count or int(totals[-1].argmax()), room[-1]))]
    while pending:
        node, wanted = pending.pop()
        if on_left[node, wanted] < 0:
            nodes.append(node)
        elif wanted:
            left, right = tree.children[node - tree.n_leaves]
            pending += [(left, on_left[node, wanted]), (right, wanted - on_left[node, wanted])]
    return np.sort(np.array(nodes, np.intp)), totals[-1, : room[-1] + 1].copy()


@in_place
def _share_out(children: Array, worth: Array, totals: Array, on_left: Array, room: Array) -> None:
    """A knapsack on the tree. `totals[node, j]` is the most worth of j disjoint branches in that node.

    `on_left` says how many of them lie in its left child, or is -1 for the node itself.
    """
    n_leaves, most = len(children) + 1, totals.shape[1] - 1
    for node in range(len(worth)):
        totals[node, 0] = 0
        if node >= n_leaves:
            left, right = children[node - n_leaves, 0], children[node - n_leaves, 1]
            room[node] = min(room[left] + room[right], most)
            for i in range(room[left] + 1):
                for j in range(min(room[right], most - i) + 1):
                    if totals[left, i] + totals[right, j] > totals[node, i + j]:
                        totals[node, i + j] = totals[left, i] + totals[right, j]
                        on_left[node, i + j] = i
        if most > 0 and worth[node] > totals[node, 1]:
            totals[node, 1], on_left[node, 1] = worth[node], -1
            room[node] = max(room[node], 1)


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
