"""Each compiled or iterative part, against a plain reference."""

from itertools import combinations

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import linalg, sparse
from scipy.cluster.hierarchy import average, fcluster, ward
from scipy.spatial.distance import cdist, pdist, squareform
from scipy.special import softmax
from sklearn.datasets import make_blobs
from sklearn.metrics import adjusted_rand_score

from bigfkc.algorithms.graph.branches import match_groups
from bigfkc.algorithms.graph.core import GraphFCM
from bigfkc.algorithms.graph.landmarks import N_AXES, N_BLENDED, Projection
from bigfkc.algorithms.graph.linkage import merge_by_average, merge_by_links, merge_by_ward
from bigfkc.algorithms.graph.members import Member, MicroClusters
from bigfkc.algorithms.graph.model import _FADING_RATE
from bigfkc.algorithms.graph.selection import _choose_best_branches
from tests.algorithms.cases import fit


def cut(merges, k):
    return np.unique(merges.replay_merges(merges.n_leaves - k), return_inverse=True)[1]


def leaves_of(merges):
    """A mask of the leaves, for each node."""
    masks = list(np.eye(merges.n_leaves, dtype=bool))
    for left, right in merges.children:
        masks.append(masks[left] | masks[right])
    return np.array(masks)


def test_projection_matches_the_matrix_product_and_keeps_the_principal_variance_above_the_noise(rng):
    points = 100 + rng.standard_normal((333, 130)) * 0.97 ** np.arange(130)
    projection = Projection.fit(points, np.arange(333), np.ones(333), None, rng)
    placed, left_out = projection(points)
    centred = (points - points.mean(axis=0)) / projection.frame.unit
    assert_allclose(placed, centred @ projection.axes, atol=1e-4)
    assert_allclose(left_out, (centred**2).sum(axis=1) - (placed**2).sum(axis=1), atol=1e-4)
    variances = linalg.svdvals(centred) ** 2
    assert_allclose((placed**2).sum(axis=0), variances[:N_AXES] - variances[2 * N_AXES - 1], rtol=1e-2)


@pytest.mark.parametrize("k", [2, 7, 30])
def test_ward_and_average_merges_are_scipys(rng, k):
    points = rng.standard_normal((60, 3))
    expected = fcluster(ward(points), k, "maxclust")
    assert adjusted_rand_score(cut(merge_by_ward(points, np.ones(60)), k), expected) == 1
    closeness = (20 - squareform(pdist(points))).astype(np.float32)
    expected = fcluster(average(points), k, "maxclust")
    assert adjusted_rand_score(cut(merge_by_average(closeness, np.ones(60)), k), expected) == 1


def test_merges_by_links_are_those_of_a_naive_search(rng):
    links = rng.random((25, 25)) ** 6
    links += links.T
    volume, groups = links.sum(axis=1), [[leaf] for leaf in range(25)]
    merges = merge_by_links(links.astype(np.float32), volume, 1.2)
    while len(groups) > 2:
        pairs = [(a, b) for a in groups for b in groups if a < b]
        a, b = max(
            pairs, key=lambda p: links[np.ix_(*p)].sum() / (volume[p[0]].sum() * volume[p[1]].sum()) ** 1.2
        )
        groups = [group for group in groups if group not in (a, b)] + [sorted(a + b)]
        labels = cut(merges, len(groups))
        assert sorted(np.flatnonzero(labels == j).tolist() for j in range(len(groups))) == sorted(groups)


def random_member(rng, n_leaves=20):
    edges, of_points = rng.random((n_leaves, n_leaves)) ** 4, rng.permutation(200) % n_leaves
    means = rng.random((n_leaves, 2), np.float32)
    return Member.from_micro_clusters(
        MicroClusters.from_edges(of_points, means, sparse.csr_array(edges + edges.T), None)
    )


def test_a_tree_knows_the_leaves_of_each_node(rng):
    tree = random_member(rng).tree
    masks, values = leaves_of(tree), rng.random(20)
    assert_allclose(tree.sum_over_nodes(values), masks @ values)
    first_to_hold_both = (masks[:, :, None] & masks[:, None]).argmax(axis=0)
    ancestors = tree.tabulate_ancestors(np.arange(len(masks)))
    assert np.array_equal(ancestors[np.ix_(tree.leaf_positions, tree.leaf_positions)], first_to_hold_both)


def test_a_match_is_the_group_with_the_best_jaccard_index(rng):
    one, other = random_member(rng), random_member(rng)
    own, theirs = (leaves_of(member.tree)[:, member.parts.of_points] for member in (one, other))
    jaccard = np.array([[(a & b).sum() / (a | b).sum() for b in theirs] for a in own])
    found = match_groups(one.point_positions, one.tree.spans, other)
    assert_allclose(found.jaccard, jaccard.max(axis=1), rtol=1e-5)
    assert_allclose(found.persistence, jaccard**4 @ other.lifetimes, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("count", [None, 1, 3, 6])
def test_the_best_branches_are_those_of_an_exhaustive_search(rng, count):
    tree = random_member(rng, 6).tree
    masks = leaves_of(tree)
    worth = rng.random(11) * masks.sum(axis=1)
    subsets = [list(nodes) for size in range(1, 7) for nodes in combinations(range(11), size)]
    allowed = [s for s in subsets if masks[s].sum(axis=0).max() == 1 and count in (None, len(s))]
    assert _choose_best_branches(tree, worth, count)[0].tolist() == max(allowed, key=lambda s: worth[s].sum())


@pytest.mark.parametrize("m", [None, 1.5])
def test_memberships_match_the_plain_formula(m):
    points, rows = (make_blobs(300, 3, centers=4, cluster_std=spread, random_state=0)[0] for spread in (2, 4))
    model = fit(GraphFCM(m=m), points, 4)
    landmarks, means, placed = model.landmarks, model.means, model.landmarks.projection(rows)[0]
    every = cdist(placed, landmarks.points, "sqeuclidean")
    farthest = np.sort(every)[:, N_BLENDED - 1]
    shares = np.where(every <= farthest[:, None], 1 / every, 0)
    shares /= shares.sum(axis=1, keepdims=True)
    votes = shares @ np.einsum("ij,ijk->ik", landmarks.votes, np.eye(4)[model.tree.labels[landmarks.leaves]])
    posterior = softmax(
        means.log_priors - cdist(placed, means.centres, "sqeuclidean") / (2 * means.variance), axis=1
    )
    say = (votes @ means.fit * (0.35 + 0.45 * every.min(axis=1) / farthest))[:, None]
    p = ((1 - say) * votes + say * posterior) ** (1 / (model.m - 1))
    usual, unusual = model.familiarity.usual, model.familiarity.unusual
    beyond = np.log(np.c_[farthest / (shares @ landmarks.reach), farthest] / unusual) / np.log(
        unusual / usual
    )
    familiarity = np.maximum(np.exp(-_FADING_RATE * beyond.max(axis=1, initial=0) ** 2), 1e-3)[:, None]
    assert 0.05 < np.mean(familiarity < 0.9) < 0.95
    expected = familiarity * p / p.sum(axis=1, keepdims=True) + (1 - familiarity) / 4
    # The search may miss a fourth neighbour now and then.
    assert np.quantile(np.abs(model.memberships(rows) - expected).max(axis=1), 0.97) < 1e-3
