"""The compiled loops against plain NumPy."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist

from bigfkc.kernels.classic import GaussianSums
from bigfkc.neighbours.exact import Neighbours
from bigfkc.numerics.centring import Centring
from bigfkc.numerics.distances import sq_differences
from bigfkc.numerics.memberships import describe_collapse, find_largest, memberships

quick = settings(max_examples=40, deadline=None, derandomize=True, database=None)
sizes = st.integers(1, 150)


def points(seed, *shape):
    rng = np.random.default_rng(seed)
    return (rng.standard_normal(shape) + 5 * rng.integers(3, size=(shape[0], 1))).astype(np.float32)


@quick
@given(sizes, sizes, st.integers(1, 40), st.integers(1, 13), st.integers(1, 3))
def test_both_gaussian_paths_match_float64(n_rows, n_support, n_features, n_clusters, n_widths):
    rows, support = points(0, n_rows, n_features), points(1, n_support, n_features)
    gammas = 2.0 ** np.arange(n_widths) / (50 * n_features)
    coefficients = np.random.default_rng(2).random((n_widths, n_support, n_clusters)) / n_support
    d2 = cdist(rows, support, "sqeuclidean")
    expected = sum(np.exp(-gamma * d2) @ c for gamma, c in zip(gammas, coefficients, strict=True))
    sums = GaussianSums(support, gammas, coefficients)
    assert_allclose(sums.sum_fused(rows), expected, atol=5e-6)
    assert_allclose(sums.sum_tiled(rows), expected, atol=5e-6)


def test_a_very_distant_row_has_kernel_values_of_zero():
    sums = GaussianSums(points(0, 10, 2), np.ones(1), np.ones((1, 10, 3)))
    far = Centring(np.zeros(2), 1.0)(np.array([[1e300, -1e300], [1e4, 0]]))
    assert_array_equal(sums.sum_fused(far), 0)
    assert sums.sum_tiled(far).max() < 1e-20


@quick
@given(sizes, st.integers(1, 700), st.sampled_from([1, 2, 3, 17]), st.integers(1, 8))
def test_the_pruned_search_finds_the_nearest(n_rows, n_landmarks, n_features, k):
    rows, landmarks, k = (
        points(0, n_rows, n_features),
        points(1, n_landmarks, n_features),
        min(k, n_landmarks),
    )
    nearest, d2 = Neighbours(landmarks)(rows, k)
    exact = cdist(rows, landmarks, "sqeuclidean")
    assert_allclose(d2, np.sort(exact)[:, :k], rtol=1e-3)
    assert_allclose(np.take_along_axis(exact, nearest, axis=1), d2, rtol=1e-3)


def test_a_row_gets_the_same_answer_in_any_company(rng):
    rows, landmarks = rng.integers(9, size=(3000, 2)).astype(np.float32), points(1, 500, 2).round()
    search, sums = Neighbours(landmarks), GaussianSums(landmarks, np.ones(1) / 9, rng.random((1, 500, 5)))
    for answer in (lambda x: search(x, 5)[0], sums.sum_fused, sums.sum_tiled):
        assert_array_equal(answer(rows)[1234:1241], answer(rows[1234:1241]))


@quick
@given(sizes, st.integers(1, 9), st.integers(1, 20))
def test_differences_match_scipy(n_rows, n_centres, n_features):
    rows, centres = points(0, n_rows, n_features), points(1, n_centres, n_features)
    assert_allclose(sq_differences(rows, centres), cdist(rows, centres, "sqeuclidean"), rtol=1e-5)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("m", [1.05, 1.7, 4])
def test_memberships_match_the_textbook(rng, dtype, m):
    d2 = rng.uniform(0.1, 5, size=(50, 7))
    naive = 1 / ((d2[:, :, None] / d2[:, None, :]) ** (1 / (m - 1))).sum(axis=2)
    assert_allclose(memberships(d2.astype(dtype), m), naive, atol=5e-6)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_memberships_survive_zeros_and_extremes(dtype):
    d2 = np.array([[0, 1, 2], [0, 0, 5], [1e-30, 1e30, 1], [3, 3, 3]], dtype)
    assert_allclose(memberships(d2, 1.001), [[1, 0, 0], [0.5, 0.5, 0], [1, 0, 0], [1 / 3] * 3], atol=1e-6)


def test_collapse_names_uniform_memberships_and_twin_centres():
    weights = np.ones(3)
    assert describe_collapse(np.eye(3), weights) is None
    assert "1/3" in describe_collapse(np.full((3, 3), 1 / 3), weights)
    assert "coincide" in describe_collapse(np.array([[1, 0, 0], [0, 0.5, 0.5], [0, 0.5, 0.5]]), weights)


def test_largest_is_a_stable_sort(rng):
    table = rng.integers(5, size=(200, 30)).astype(np.float32)
    values, columns = find_largest(table, 4)
    assert_array_equal(columns, np.argsort(-table, axis=1, kind="stable")[:, :4])
    assert_array_equal(values, np.take_along_axis(table, columns, axis=1))
