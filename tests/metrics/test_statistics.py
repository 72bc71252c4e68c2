import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.metrics import adjusted_rand_score, silhouette_samples
from sklearn.metrics.cluster import contingency_matrix
from sklearn.metrics.pairwise import rbf_kernel

import bigfkc
from bigfkc.metrics.comparisons import adjusted_rand_index
from bigfkc.metrics.statistics import Statistics
from bigfkc.numerics.memberships import memberships
from tests.support import blobs


@pytest.mark.parametrize("cut", [1, 33, 199])
def test_the_tally_matches_naive_sums_wherever_the_rows_are_cut(rng, cut):
    x, w, d2 = rng.random((200, 3)), rng.uniform(0.5, 2, 200), rng.random((200, 4)) * 1e60
    u, numbers = memberships(d2, 1.6), np.arange(200) + 2**40
    first, second = Statistics.empty(4, 3), Statistics.empty(4, 3, skipped=2**33)
    for statistics, part in [(first, slice(cut)), (second, slice(cut, None))]:
        assert_array_equal(
            statistics.add(x[part], numbers[part], w[part], d2[part], u[part], 1.6), u[part].argmax(1)
        )
    total, labels = first.merge(second), u.argmax(1)
    assert total.skipped == 2**33
    assert_array_equal(total.sizes, np.bincount(labels))
    assert_array_equal(total.histogram, np.histogram(u.max(1), 20, (0, 1))[0])
    assert_allclose(total.fuzzy_sizes, w @ u, rtol=1e-5)
    assert_allclose(total.partition_coefficient, np.average((u**2).sum(1), weights=w), rtol=1e-5)
    assert_allclose(total.partition_entropy, np.average(-(u * np.log(u)).sum(1), weights=w), rtol=1e-5)
    assert_allclose(total.objective, w @ (u**1.6 * d2).sum(1), rtol=1e-5)
    for cluster in range(4):
        assert_allclose(total.feature_means[cluster], np.average(x, axis=0, weights=w * (labels == cluster)))
        assert_array_equal(total.typical_rows[cluster], numbers[np.argsort(-u[:, cluster])[:5]])


def test_xie_beni_and_the_silhouette_match_their_definitions(tmp_path):
    x = blobs(400)[0].astype(float)
    result = bigfkc.cluster(x, tmp_path / "out", 4, kernel="rbf", gamma=0.01, m=2)
    u, k = result.memberships[:].astype(float), rbf_kernel(x, gamma=0.01)
    a = u**2 / (u**2).sum(0)
    products = a.T @ k @ a
    gaps = np.diag(products)[:, None] + np.diag(products) - 2 * products
    objective = (u**2 * (1 - 2 * k @ a + np.diag(products))).sum()
    lead = np.diff(np.sort(u)[:, -2:])[:, 0]
    indices = result.report["indices"]
    assert_allclose(indices["xie_beni"], objective / (400 * gaps[~np.eye(4, dtype=bool)].min()), rtol=1e-3)
    assert_allclose(
        indices["fuzzy_silhouette"], lead @ silhouette_samples(x, u.argmax(1)) / lead.sum(), rtol=1e-4
    )


def test_the_rand_index_matches_scikit_learn(rng):
    a = rng.integers(4, size=500)
    b = np.where(rng.random(500) < 0.3, 1, a)
    assert_allclose(adjusted_rand_index(contingency_matrix(a, b)), adjusted_rand_score(a, b))
