"""Choosing the clusters among the branches of the consensus tree, and making them fuzzy by a vote.

A branch's *worth* grows with its evidence and its size, and the clusters are the disjoint branches of most
worth. So a large cluster stays whole unless its parts are strong, and a small one needs only its own
evidence. Every member then votes on every point, and neighbouring points share their votes.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Self

import numpy as np
from scipy import sparse

from bigfkc.algorithms.graph.branches import Branches, match_groups
from bigfkc.algorithms.graph.landmarks import N_VOTES
from bigfkc.algorithms.graph.linkage import Merges
from bigfkc.algorithms.graph.members import Member
from bigfkc.algorithms.graph.model import MAX_GRAPH_CLUSTERS
from bigfkc.algorithms.graph.neighbour_graph import N_CLOSE_NEIGHBOURS, NeighbourGraph
from bigfkc.numerics.groups import indicator_matrix, renumber_groups
from bigfkc.numerics.lanes import in_place
from bigfkc.numerics.memberships import find_largest
from bigfkc.stages import Stages
from bigfkc.values import Array

_CLEAR_EVIDENCE = 14.0  # makes a small branch a cluster wherever it hangs; more than this adds little
_SHARP_PERSISTENCE = 4.5  # that of a closed group which plainly stands apart
_ISLAND_CLOSURE = 0.99
_MAX_SPECK_SHARE = 0.1  # of the size of the cluster that a speck lies in
_OVERSAMPLING = 4.0  # an oversampled branch has this many times more of the points than of the weight
_SIZE_POWER = 0.7  # below 1, so that a group of strong clusters is divided
_SHARPNESS_DISCOUNT = 1.3  # how far the power of size falls, if all the data lies in sharp groups
_BIAS_DISCOUNT = 1.5  # how far it falls for a sample that was drawn to show small groups

# The prior that favours clusters of the usual size.
_PRIOR_FLOOR = 0.1
_PRIOR_WIDTH = 0.25  # in the log of the size
_PRIOR_POWER = 0.95
_FORCED_PRIOR_POWER = 0.28  # when the number of clusters is forced

_VOTING_ROUNDS = 2
_SOFTENED_SHARE = 0.5  # of each vote, which follows its whole cluster into the clusters that it might join
_TIE_BREAKER = 0.1  # the weight of a point's first label, where that of a member's vote is 1


@dataclass(frozen=True)
class Request:
    """The limits that the clusters must keep to."""

    min_clusters: int
    max_clusters: int
    min_share: float  # of the weight, in any cluster

    @property
    def is_exact(self) -> bool:
        return self.min_clusters == self.max_clusters


@dataclass(frozen=True, eq=False)
class Selection:
    """The chosen clusters, before the vote."""

    labels: Array  # (n_leaves,), with the largest cluster first
    n_natural: int  # the number of clusters that the data shows, whatever was requested
    n_finer: int  # the number that there would be if clusters with strong parts were divided
    scores: Array  # for each number of clusters from 0, the most worth that they can have, over the best


def choose_clusters(branches: Branches, request: Request) -> Selection:
    """Return the clusters that the data shows or, if they are too few or too many, the best allowed."""
    tree = branches.tree
    is_heavy = branches.weight_shares >= request.min_share
    is_real = is_heavy & _is_beyond_chance(branches) & ~_is_scattered_noise(branches)
    strength = _compute_strength(branches, branches.evidence)
    worth = np.where(is_real, branches.point_shares**_SIZE_POWER * strength, -np.inf)

    # Ask whether the data has any parts at all, and if it has, how finely to divide it.
    main, scores = _choose_whole_or_parts(branches, worth)
    if main[-1] != tree.root:
        main, scores = _choose_fineness(branches, is_real, main)

    # Add the large groups that those branches leave out, and the small, strong ones inside them.
    specks = choose_among(tree, _is_speck(branches, main), worth)
    nodes = np.r_[_find_loose_groups(branches, main, request.min_share), main, specks]
    n_natural = len(np.setdiff1d(tree.label_leaves(nodes), -1))

    k = int(np.clip(n_natural, request.min_clusters, request.max_clusters))
    if k != n_natural:
        kept_specks = specks if k > n_natural else specks[:0]
        nodes = _choose_exactly(branches, k, is_heavy, kept_specks)

    n_finer = k + _count_finer_splits(branches, nodes, worth)
    labels = renumber_groups(branches.leaves.fill_labels(tree.label_leaves(nodes)))
    largest_first = np.argsort(-np.bincount(labels, branches.weight_shares[: tree.n_leaves]), kind="stable")
    return Selection(np.argsort(largest_first)[labels], n_natural, n_finer, scores / scores.max())


def _choose_whole_or_parts(branches: Branches, worth: Array) -> tuple[Array, Array]:
    """Return the best branches and their scores. That is the root alone, if no parts beat chance."""
    undivided = branches.point_shares**_SIZE_POWER * _compute_chance_worth(branches)
    worth = np.where(np.isfinite(worth), np.maximum(worth, undivided), -np.inf)
    worth[branches.tree.root] = undivided[branches.tree.root]
    return _choose_best_branches(branches.tree, worth)


def _choose_fineness(branches: Branches, is_real: Array, first_choice: Array) -> tuple[Array, Array]:
    """Return the best branches and their scores, now that the data is known to have parts."""
    is_island = is_real & _is_island(branches)
    is_allowed = is_island | (is_real & ~_is_chance_part(branches, is_real, first_choice))
    is_allowed &= ~_is_union_of_islands(branches, is_island)
    is_allowed[branches.tree.root] = False
    worth = np.where(is_allowed, _compute_worth_as_part(branches), -np.inf)
    # In a sample with an even share of each cluster, the usual size says nothing about the data.
    prior_power = _PRIOR_POWER * max(1 - 2 * branches.sampling_bias, 0)
    return _choose_with_size_prior(branches, worth, prior_power)


def _choose_exactly(branches: Branches, k: int, is_heavy: Array, specks: Array) -> Array:
    """Return k branches, these specks among them. A weak one is only taken if no real group is left."""
    tree = branches.tree
    gap = np.clip(branches.gap, -1, 1)
    evidence = branches.persistence * np.sqrt(branches.closure) * np.exp(1.15 * gap)
    remainder = np.maximum(1.001 - branches.point_shares, 0.3)
    strength = _saturate(evidence, 1.5 * _CLEAR_EVIDENCE) * remainder**1.8
    size_power = 0.62
    worth = branches.sizes**size_power * np.cbrt(strength + 0.055)
    # A few stray points would make a cluster at no loss, whereas even a sound split loses some worth.
    usual_size = branches.sizes[-1] / k
    penalty = (branches.sizes < 0.2 * usual_size) * np.maximum(1 - evidence / 4, 0)
    worth -= usual_size**size_power * np.where(is_heavy, penalty, 100)
    is_in_speck = tree.sum_over_nodes(tree.label_leaves(specks) < 0) == 0
    worth[is_in_speck] = -np.inf
    return np.r_[_choose_with_size_prior(branches, worth, _FORCED_PRIOR_POWER, k - len(specks))[0], specks]


def _find_loose_groups(branches: Branches, nodes: Array, min_share: float) -> Array:
    """Return the large branches that lie mostly outside `nodes`. They have no evidence themselves."""
    tree, sizes = branches.tree, branches.sizes
    is_outside = tree.label_leaves(nodes) < 0
    outside_size = tree.sum_over_nodes(sizes[: tree.n_leaves] * is_outside)
    outside_share = tree.sum_over_nodes(branches.weight_shares[: tree.n_leaves] * is_outside)
    half_a_cluster = sizes[-1] / (len(nodes) + 1) / 2
    is_large = (outside_size > max(half_a_cluster, N_CLOSE_NEIGHBOURS)) & (outside_share >= min_share)
    return choose_among(tree, is_large & (outside_size > 2 / 3 * sizes), sizes**2)


def _count_finer_splits(branches: Branches, clusters: Array, worth: Array) -> int:
    """Return how many more clusters there would be, if those with strong parts were divided."""
    is_strong = branches.evidence > branches.calibration.undivided_strength
    is_part = _compute_share_of_host(branches, clusters) < 0.75
    parts = choose_among(branches.tree, is_strong & is_part, worth)
    return len(parts) - len(np.unique(_find_hosts(branches.tree, clusters)[parts]))


def _saturate(evidence: Array, limit: float = _CLEAR_EVIDENCE) -> Array:
    return evidence / (1 + evidence / limit)


def _compute_strength(branches: Branches, evidence: Array) -> Array:
    """Return each branch's worth, apart from the factor for its size."""
    return _saturate(evidence) * (1.001 - branches.extents) ** branches.calibration.remainder_power


def _compute_chance_worth(branches: Branches) -> Array:
    """Return what the parts of each branch must be worth, relative to its size, not to be due to chance."""
    confidence = np.minimum(_saturate(branches.evidence) / 4, 1)
    confidence[branches.tree.root] = 1
    return branches.calibration.undivided_strength * confidence


def _compute_worth_as_part(branches: Branches) -> Array:
    """Return each branch's worth, with a power of size that suits the sharpness of the data."""
    calibration, shares = branches.calibration, branches.point_shares
    # A small group holds few of its points' neighbours, so the edges that leave it count less against it.
    excused_power = calibration.closure_power / (1 + branches.n_neighbourhoods / calibration.leaky_size)
    evidence = branches.evidence / np.maximum(branches.closure, 1e-3) ** excused_power

    # Where groups are sharp, small ones can be believed. Where they blur, only large ones are found again.
    sharpness = 1 - 1 / (1 + (branches.persistence * branches.closure / _SHARP_PERSISTENCE) ** 2)
    data_sharpness = _choose_best_branches(branches.tree, shares * (1 - shares) ** 2 * sharpness)[1].max()
    size_power = calibration.size_power - _SHARPNESS_DISCOUNT * data_sharpness
    size_power -= _BIAS_DISCOUNT * branches.sampling_bias
    return _compute_strength(branches, evidence) * shares ** max(size_power, 0.2)


def _is_beyond_chance(branches: Branches) -> Array:
    # The tails of many rows hold more groups by chance than a uniform sample does.
    min_evidence = branches.calibration.min_evidence * (1 + branches.sampling_bias)
    return (branches.evidence > min_evidence) | _is_rare_group(branches)


def _is_chance_part(branches: Branches, is_real: Array, clusters: Array) -> Array:
    """Mark the branches inside any of `clusters` that, as a dataset by itself, would be left whole."""
    hosts = _find_hosts(branches.tree, clusters)
    shares = np.minimum(_compute_share_of_host(branches, clusters), 1)
    remainder_term = (1.001 - shares) ** branches.calibration.remainder_power
    worth = shares**_SIZE_POWER * _saturate(branches.evidence) * remainder_term
    parts = choose_among(branches.tree, is_real & (shares < 1), worth)
    worth_divided = np.bincount(hosts[parts], worth[parts], len(clusters))
    # Cutting a large cluster by mistake costs more than cutting a small one, so it takes more evidence.
    needed = _compute_chance_worth(branches) * np.sqrt(np.minimum(2 * branches.extents, 1))
    return (shares < 1) & (worth_divided < needed[clusters])[hosts]


def _is_speck(branches: Branches, clusters: Array) -> Array:
    """Mark the small, strong branches inside `clusters`. They merged with a large one before it was whole."""
    host_weights = np.r_[branches.weight_shares[clusters], 0][_find_hosts(branches.tree, clusters)]
    is_small = _compute_share_of_host(branches, clusters) < _MAX_SPECK_SHARE
    is_light = branches.weight_shares < _MAX_SPECK_SHARE * host_weights
    return (is_small | is_light) & ((branches.evidence > _CLEAR_EVIDENCE) | _is_rare_group(branches))


def _is_rare_group(branches: Branches) -> Array:
    # At the rim of a large cluster, a rare group has no gap to show. It is enough that every member finds it.
    is_sharp = branches.persistence * branches.closure > _SHARP_PERSISTENCE
    return _is_oversampled(branches) & is_sharp & (branches.n_neighbourhoods > 2.5)


def _is_scattered_noise(branches: Branches) -> Array:
    """Mark the groups that every member finds in noise. They are wider than the data's real clusters."""
    # The more dimensions there are, the rougher the estimate of a width is.
    is_wide = branches.width > np.log(2) * max(1 - 2 / branches.graph.dimension, 0)
    return _is_oversampled(branches) & is_wide & (branches.evidence < _CLEAR_EVIDENCE)


def _is_oversampled(branches: Branches) -> Array:
    return branches.point_shares > _OVERSAMPLING * branches.weight_shares


def _is_island(branches: Branches) -> Array:
    is_closed = branches.closure > _ISLAND_CLOSURE
    return is_closed & (branches.persistence > _SHARP_PERSISTENCE) & (branches.evidence > _CLEAR_EVIDENCE)


def _is_union_of_islands(branches: Branches, is_island: Array) -> Array:
    """Mark the branches that only join islands which outlast them. Such a border is no evidence."""
    tree, sizes = branches.tree, branches.sizes
    islands = choose_among(tree, is_island, sizes * branches.persistence)
    size_on_islands = tree.sum_over_nodes(sizes[: tree.n_leaves] * (tree.label_leaves(islands) >= 0))
    n_islands = tree.sum_over_nodes(np.isin(tree.leaf_positions, tree.spans[0, islands]).astype(int))
    return (n_islands > 1) & (size_on_islands > 0.9 * sizes)


def _find_hosts(tree: Merges, nodes: Array) -> Array:
    """Return each branch's *host*: the index of the one of `nodes` that holds its first leaf, or -1."""
    return tree.label_leaves(nodes)[np.argsort(tree.leaf_positions)][tree.spans[0]]


def _compute_share_of_host(branches: Branches, nodes: Array) -> Array:
    """Return each branch's size over that of its host. It is 1 or more unless it lies inside the host."""
    return branches.sizes / np.r_[branches.sizes[nodes], 1][_find_hosts(branches.tree, nodes)]


def _choose_with_size_prior(
    branches: Branches, worth: Array, power: float, count: int | None = None
) -> tuple[Array, Array]:
    """Choose the best branches. Where a branch and its parts are about as good, the usual size settles it."""
    tree, sizes = branches.tree, branches.sizes
    nodes = _choose_best_branches(tree, worth, count)[0]
    offsets = (np.log(sizes)[:, None] - np.log(sizes[nodes])).astype(np.float32) / _PRIOR_WIDTH
    prior = np.average(np.exp(-0.5 * offsets**2), axis=1, weights=sizes[nodes])
    return _choose_best_branches(tree, worth * (_PRIOR_FLOOR + prior) ** power, count)


def choose_among(tree: Merges, is_candidate: Array, worth: Array) -> Array:
    """Return the disjoint candidates of most worth."""
    return _choose_best_branches(tree, np.where(is_candidate, worth, -np.inf))[0]


def _choose_best_branches(tree: Merges, worth: Array, count: int | None = None) -> tuple[Array, Array]:
    """Return the disjoint branches of most worth, and as scores the most worth for each number from 0.

    If `count` is given, that many branches are chosen.
    """
    max_count = min(count or MAX_GRAPH_CLUSTERS, tree.n_leaves, int(np.isfinite(worth).sum()))
    totals = np.full((len(worth), max_count + 1), -np.inf, np.float32)
    n_in_left = np.zeros(totals.shape, np.int16)
    capacity = np.zeros(len(worth), np.intp)
    _solve_knapsack(tree.children, worth.astype(np.float32), totals, n_in_left, capacity)

    nodes = []
    root_count = min(count or int(totals[-1].argmax()), capacity[-1])
    stack = [(len(worth) - 1, root_count)]
    while stack:
        node, n_wanted = stack.pop()
        n_left = n_in_left[node, n_wanted]
        if n_left < 0:
            nodes.append(node)
        elif n_wanted:
            left, right = tree.children[node - tree.n_leaves]
            stack += [(left, n_left), (right, n_wanted - n_left)]
    return np.sort(np.array(nodes, np.intp)), totals[-1, : capacity[-1] + 1].copy()


@in_place
def _solve_knapsack(children: Array, worth: Array, totals: Array, n_in_left: Array, capacity: Array) -> None:
    """Set `totals[node, j]` to the most worth of j disjoint branches in the node, up to `capacity[node]`.

    `n_in_left[node, j]` says how many of them lie in its left child, or is -1 for the node itself.
    """
    n_leaves = len(children) + 1
    max_count = totals.shape[1] - 1
    for node in range(len(worth)):
        totals[node, 0] = 0
        if node >= n_leaves:
            left, right = children[node - n_leaves, 0], children[node - n_leaves, 1]
            capacity[node] = min(capacity[left] + capacity[right], max_count)
            for i in range(capacity[left] + 1):
                for j in range(min(capacity[right], max_count - i) + 1):
                    if totals[left, i] + totals[right, j] > totals[node, i + j]:
                        totals[node, i + j] = totals[left, i] + totals[right, j]
                        n_in_left[node, i + j] = i
        if max_count > 0 and worth[node] > totals[node, 1]:
            totals[node, 1] = worth[node]
            n_in_left[node, 1] = -1
            capacity[node] = max(capacity[node], 1)


@dataclass(frozen=True, eq=False)
class Votes:
    """The share of each point's votes that goes to each cluster."""

    shares: sparse.csr_array  # (n_points, n_clusters); each row sums to 1

    @property
    def n_clusters(self) -> int:
        return self.shares.shape[1]

    @cached_property
    def largest_shares(self) -> Array:
        return np.maximum.reduceat(self.shares.data, self.shares.indptr[:-1])

    @cached_property
    def labels(self) -> Array:
        shares = self.shares
        is_largest = shares.data == np.repeat(self.largest_shares, np.diff(shares.indptr))
        return np.minimum.reduceat(np.where(is_largest, shares.indices, self.n_clusters), shares.indptr[:-1])

    def revise(self, shares: sparse.csr_array) -> Self:
        """Return votes with these shares, except in a cluster that would lose half of its points by them."""
        revised = replace(self, shares=shares)
        survives = np.bincount(self.labels, revised.labels == self.labels) > np.bincount(self.labels) / 2
        return self._replace_where(survives[self.labels], revised)

    def soften(self, labellings: Sequence[Array], weights: Array) -> Self:
        """Share part of each vote among the clusters that these other labellings join. No label changes."""
        joining = np.zeros((self.n_clusters, self.n_clusters))
        for labels in labellings:
            table = sparse.coo_array((weights, (self.labels, labels))).toarray() + 1e-30
            joining += table / table.sum(axis=1)[:, None] @ (table / table.sum(axis=0)).T / len(labellings)
        moves = keep_top_shares(_SOFTENED_SHARE * joining + (1 - _SOFTENED_SHARE) * np.eye(self.n_clusters))
        softened = replace(self, shares=self.shares @ moves)
        return self._replace_where(softened.labels == self.labels, softened)

    def _replace_where(self, mask: Array, other: Self) -> Self:
        if mask.all():
            return other
        taken = sparse.diags_array(mask.astype(np.float32))
        kept = sparse.diags_array((~mask).astype(np.float32))
        return replace(self, shares=sparse.csr_array(taken @ other.shares + kept @ self.shares))


def collect_votes(
    graph: NeighbourGraph, members: Sequence[Member], labels: Array, stages: Stages
) -> tuple[Votes, list[Array]]:
    """Return the votes for the clusters that start from these labels, and the labels that each member gives.

    A member votes for a cluster with the group in its tree that is most like it.
    """
    initial = votes = Votes(indicator_matrix(labels))
    k = votes.n_clusters
    for _ in range(_VOTING_ROUNDS):
        member_labels = stages.map(partial(_label_by_member, labels=votes.labels, k=k), members)
        ballots = (indicator_matrix(each, n_groups=k) for each in member_labels)
        counts = sum(ballots, start=np.float32(_TIE_BREAKER) * initial.shares)
        votes = initial.revise(counts / np.float32(len(members) + _TIE_BREAKER))
    return votes.revise(graph.smooth_values(votes.shares)), member_labels


def _label_by_member(member: Member, labels: Array, k: int) -> Array:
    """Return each point's cluster in this member. Of two clusters that match one group, the better wins."""
    matches = match_groups(labels, np.array([np.arange(k), np.arange(k) + 1]), member)
    best_last = np.argsort(matches.jaccard, kind="stable")
    ranks = member.tree.label_leaves(matches.node[best_last])
    leaf_labels = member.parts.fill_labels(np.where(ranks < 0, -1, best_last[ranks]))
    return leaf_labels[member.parts.of_points]


def keep_top_shares(values: Array) -> sparse.csr_array:
    """Return each row's `N_VOTES` largest values, as shares of their sum."""
    shares, clusters = find_largest(np.ascontiguousarray(values, np.float32), min(N_VOTES, values.shape[1]))
    shares /= shares.sum(axis=1, keepdims=True)
    indptr = np.arange(0, shares.size + 1, shares.shape[1])
    votes = sparse.csr_array((shares.ravel(), clusters.ravel(), indptr), values.shape)
    votes.eliminate_zeros()
    return votes
