"""Each compiled or iterative part, against a plain reference."""

import numpy as np
import pytest
from bigfkc.algorithms.graph.consensus import CoAssociation, consensus_of
from bigfkc.algorithms.graph.count import chosen_count, supports
from bigfkc.algorithms.graph.micro_clusters import MicroClusters
from bigfkc.algorithms.graph.projection import Projection
from bigfkc.algorithms.graph.reference import without_clusters
from numpy.testing import assert_allclose
from scipy import linalg, sparse
from scipy.cluster.hierarchy import fcluster, ward
from scipy.spatial.distance import cdist
from scipy.special import softmax
from sklearn.datasets import make_blobs
from sklearn.metrics import adjusted_rand_score

from bigfkc.algorithms.graph import tuning
from bigfkc.algorithms.graph.core import GraphFCM
from bigfkc.algorithms.graph.landmarks import N_BLENDED
from bigfkc.algorithms.graph.linkage import by_links, by_ward
from bigfkc.algorithms.graph.members import Member
from bigfkc.numerics.coreset import Coreset
from bigfkc.numerics.groups import indicator
from tests.algorithms.cases import fit, naive_kernel_d2, naive_masses


def test_projection_matches_the_matrix_product_and_keeps_the_principal_variance_above_the_noise(rng):
    points = 100 + rng.standard_normal((333, 130)) * 0.97 ** np.arange(130)
    projection = Projection.of(points, np.arange(333), np.ones(333), None, rng)
    placed, left_out = projection(points)
    centred = (points - points.mean(axis=0)) / projection.frame.unit
    assert_allclose(placed, centred @ projection.axes, atol=1e-4)
    assert_allclose(left_out, (centred**2).sum(axis=1) - (placed**2).sum(axis=1), atol=1e-4)
    variances = linalg.svdvals(centred) ** 2
    assert_allclose(
        (placed**2).sum(axis=0), variances[: tuning.AXES] - variances[2 * tuning.AXES - 1], rtol=1e-2
    )


def test_ward_merges_are_scipys(rng):
    points = rng.standard_normal((60, 3))
    for k in (2, 7, 30):
        assert (
            adjusted_rand_score(by_ward(points, np.ones(60)).cut(k), fcluster(ward(points), k, "maxclust"))
            == 1
        )


def test_merges_by_links_are_those_of_a_naive_search(rng):
    links = rng.random((25, 25)) ** 6
    links += links.T
    volume, groups = links.sum(axis=1), [[leaf] for leaf in range(25)]
    merges = by_links(links.astype(np.float32), volume, 1.2)
    while len(groups) > 2:
        pairs = [(a, b) for a in groups for b in groups if a < b]
        a, b = max(
            pairs, key=lambda p: links[np.ix_(*p)].sum() / (volume[p[0]].sum() * volume[p[1]].sum()) ** 1.2
        )
        groups = [group for group in groups if group not in (a, b)] + [sorted(a + b)]
        cut = merges.cut(len(groups))
        assert sorted(np.flatnonzero(cut == j).tolist() for j in range(len(groups))) == sorted(groups)


def random_member(rng):
    edges, of_points = rng.random((20, 20)) ** 4, rng.permutation(200) % 20
    means = rng.random((20, 2), np.float32)
    return Member.of(
        MicroClusters.of(of_points, means, np.ones(20), sparse.csr_array(edges + edges.T), None, None)
    )


def groups_of(member):
    """For each step, the micro-clusters of the two groups that it joins."""
    merges = member.merges
    return [[merges.groups(step) == name for name in pair] for step, pair in enumerate(merges.pairs)]


def test_a_member_knows_the_edges_inside_each_group(rng):
    member = random_member(rng)
    edges = sparse.coo_array((member.parts.strengths, tuple(member.parts.ends))).toarray()
    assert_allclose(member.inside, [[g @ edges @ g for g in pair] for pair in groups_of(member)], rtol=1e-5)


def test_support_is_the_best_jaccard_index_with_a_group_of_the_other_member(rng):
    members, weights = (random_member(rng), random_member(rng)), rng.random(200)
    one, other = ([g[m.parts.of_points] for pair in groups_of(m)[-9:] for g in pair] for m in members)
    expected = [max(weights @ (a & b) / (weights @ (a | b)) for b in other) for a in one]
    assert_allclose(supports(members, weights)[0][-9:].ravel(), expected, rtol=1e-5)


def test_a_flat_curve_gives_the_same_count_wherever_chance_puts_its_top(rng):
    plateau = np.r_[np.linspace(0, 1, 20), np.ones(80), np.linspace(1, 0, 50)]
    curves = [plateau * rng.uniform(0.98, 1, 150) for _ in range(20)]
    counts = [chosen_count(curve, np.zeros(150), 1, 1, 1000).k for curve in curves]
    assert np.ptp([curve.argmax() for curve in curves]) > 50
    assert max(counts) < 1.35 * min(counts)


def test_on_a_flat_curve_the_cut_that_lasts_is_taken_and_its_rivals_are_kept():
    plateau, gaps = np.r_[np.linspace(0, 1, 20), np.ones(20), np.linspace(1, 0, 20)], np.full(60, 0.01)
    gaps[35] = 0.3
    count = chosen_count(plateau, gaps, 1, 1, 1000)
    assert count.k == 35
    assert min(count.rivals) < 30


def test_the_iteration_is_kernel_fcm_in_the_co_association(rng):
    labels, weights, u = rng.integers(4, size=(5, 30)), rng.random(30), rng.dirichlet(np.ones(3), 30)
    rule = CoAssociation(sparse.hstack([indicator(own) for own in labels], "csr") / 5**0.5, weights)
    gram = (labels[:, :, None] == labels[:, None]).mean(axis=0)
    expected = naive_kernel_d2(gram, naive_masses(u, weights, 1.5))
    assert_allclose(rule.sq_distances(rule.prototypes(u, 1.5, None)), expected, atol=1e-5)


def test_the_consensus_is_better_than_any_member_and_knows_its_weak_cluster(rng):
    truth = np.arange(600) % 4
    members = [
        np.where((truth > 0) & (rng.random(600) < 0.3), rng.integers(1, 4, 600), truth) for _ in range(8)
    ]
    agreed = consensus_of(members, np.ones(600), 0, 4)
    labels = agreed.votes.argmax(axis=1)
    assert (
        adjusted_rand_score(truth, labels) > 0.95 > 0.75 > max(adjusted_rand_score(truth, m) for m in members)
    )
    assert agreed.stability[labels[0]] == pytest.approx(1)
    assert np.delete(agreed.stability, labels[0]).max() < 0.8


def test_the_reference_keeps_covariance_and_skew_but_no_gap(rng):
    points = np.c_[rng.normal(8 * (np.arange(4000) % 2)), rng.lognormal(0, 0.5, 4000)].astype(np.float32)
    drawn = without_clusters(Coreset.of_rows(points), rng).points
    assert_allclose(drawn.std(axis=0), points.std(axis=0), rtol=0.05)
    assert np.mean(np.abs(drawn[:, 0]) < 1) > 0.1
    assert np.median(drawn[:, 1]) < -0.08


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
    familiarity = np.maximum(np.exp(-tuning.FADING * beyond.max(axis=1, initial=0) ** 2), 1e-3)[:, None]
    assert 0.05 < np.mean(familiarity < 0.9) < 0.95
    expected = familiarity * p / p.sum(axis=1, keepdims=True) + (1 - familiarity) / 4
    # The search may miss a fourth neighbour now and then.
    assert np.quantile(np.abs(model.memberships(rows) - expected).max(axis=1), 0.97) < 1e-3
