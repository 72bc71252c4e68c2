"""Finding the branches of the tree that belong to no known class, though they lie in a cluster with one.

A class's rows are known at some rate. A branch that holds far fewer known points than that rate predicts is
taken for another class, even if a few strays or mislabelled rows lie in it. This is a scan statistic.
"""

import numpy as np
from scipy.special import xlogy

from bigfkc.algorithms.graph.branches import EdgeCounter
from bigfkc.algorithms.graph.linkage import Merges
from bigfkc.algorithms.graph.neighbour_graph import NeighbourGraph
from bigfkc.algorithms.graph.selection import choose_among
from bigfkc.model import ClusterTree
from bigfkc.values import Array

_MAX_ROUNDS = 3  # Each branch that is set aside raises the rate among the rest, which may show another.
_MAX_KNOWN_RATIO = 0.25  # of the rate of known points in a branch, to that in the rest of the class
_MIN_EVIDENCE = 2.0  # a log-likelihood ratio, beyond what the number of branches of that size allows chance
_OPENNESS_PENALTY = 8.0  # the further evidence that a branch needs if all its edges leave it
_MAX_ARBITRARY_CLOSURE = 0.9  # A split with a part that is less closed follows no real border.
_DISPERSION_POWER = 5  # above 1, since clumps that fill whole branches show only faintly in their splits
_PRIOR_SPLITS = 3  # of the dispersion, which is 1 until this many splits show otherwise


def find_unlabelled_points(
    tree: ClusterTree, leaf_of: Array, graph: NeighbourGraph, known_rows: Array, guesses: Array
) -> Array:
    """Mark the points of the branches that have too few known rows.

    `known_rows` counts those at each point, and `guesses` are the points' nearest classes.
    """
    is_known = known_rows > 0
    merges, in_one_cluster = _build_merges_within_clusters(tree)
    closure = EdgeCounter.from_tree(merges, leaf_of).measure_closure(graph)
    is_arbitrary_split = in_one_cluster[tree.n_leaves :]
    is_arbitrary_split = is_arbitrary_split & (closure[merges.children].min(axis=1) < _MAX_ARBITRARY_CLOSURE)
    weights = graph.data.weights

    def sum_over_branches(values: Array) -> Array:
        return merges.sum_over_nodes(np.bincount(leaf_of, values, tree.n_leaves))

    class_totals = np.bincount(guesses, known_rows)
    n_known = sum_over_branches(known_rows)
    sizes = np.maximum(sum_over_branches(np.ones(len(leaf_of))), 1)
    needed_evidence = _MIN_EVIDENCE + np.log(sizes[-1] / sizes) + _OPENNESS_PENALTY * (1 - closure)

    is_unlabelled = np.zeros(len(leaf_of), bool)
    for _ in range(_MAX_ROUNDS):
        in_class = is_known | ~find_unclaimed_points(tree.labels[leaf_of], is_known, is_unlabelled)
        rates = class_totals / np.bincount(guesses, weights * in_class)
        # People who label only one of many equal rows leave a heavy point with a single label.
        chances = np.minimum(rates[guesses] * weights, known_rows.max())
        expected = sum_over_branches(chances) + 1e-9
        expected_in_class = sum_over_branches(chances * in_class)
        # A branch is compared with the rest of its nearest class, or of a typical one if it has several.
        totals = sum_over_branches(chances * class_totals[guesses]) / expected
        evidence = _weigh_shortfall(
            n_known, expected, np.maximum(totals - n_known, 0), np.maximum(totals - expected_in_class, 1)
        )

        # Labels that come in clumps, as from polygons, leave much of their own class bare.
        splits = merges.children[is_arbitrary_split]
        dispersion = _measure_dispersion(n_known[splits], expected_in_class[splits])
        surplus = evidence / max(dispersion, 1) ** _DISPERSION_POWER - needed_evidence
        is_candidate = in_one_cluster & (surplus > 0)
        if not is_candidate.any():
            break
        is_unlabelled = merges.label_leaves(choose_among(merges, is_candidate, surplus))[leaf_of] >= 0
    return is_unlabelled


def find_unclaimed_points(group_of: Array, is_known: Array, is_unlabelled: Array) -> Array:
    """Mark the points that no class claims: the unlabelled, and all of a group with no other known point."""
    return is_unlabelled | ~np.isin(group_of, group_of[is_known & ~is_unlabelled])


def _build_merges_within_clusters(tree: ClusterTree) -> tuple[Merges, Array]:
    """Return a tree that joins the clusters in any order, and which of its branches lie in one cluster."""
    n_inner = tree.n_leaves - (int(tree.labels.max()) + 1)
    inner = Merges(tree.n_leaves, tree.merges[:n_inner], np.ones(n_inner))
    first, *others = np.unique(inner.replay_merges(n_inner)).tolist()
    outer_pairs = np.array([(first, other) for other in others], np.int32).reshape(-1, 2)
    merges = Merges(tree.n_leaves, np.r_[inner.pairs, outer_pairs], np.ones(tree.n_leaves - 1))
    return merges, np.arange(merges.root + 1) < tree.n_leaves + n_inner


def _weigh_shortfall(inside: Array, expected_inside: Array, outside: Array, expected_outside: Array) -> Array:
    """Return Kulldorff's log-likelihood ratio of two rates against one, if the inner is far lower, or 0."""
    # The outer rate is capped, since it is unsure where little of the class lies outside.
    is_short = inside / expected_inside < _MAX_KNOWN_RATIO * np.minimum(outside / expected_outside, 2)
    rate = (inside + outside) / (expected_inside + expected_outside) + 1e-9
    inner_term = xlogy(inside, inside / (rate * expected_inside))
    outer_term = xlogy(outside, outside / (rate * expected_outside))
    return np.where(is_short, inner_term + outer_term, 0)


def _measure_dispersion(n_known: Array, expected: Array) -> float:
    """Return the mean of Pearson's χ² over these splits, each a row of two parts. Chance gives 1."""
    totals = n_known.sum(axis=1)
    shares = expected[:, 0] / (expected.sum(axis=1) + 1e-9)
    variances = totals * shares * (1 - shares)
    is_informative = variances > 0.5
    chi_squares = (n_known[:, 0] - totals * shares)[is_informative] ** 2 / variances[is_informative]
    return float((chi_squares.sum() + _PRIOR_SPLITS) / (len(chi_squares) + _PRIOR_SPLITS))
