import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import softmax
from sklearn.datasets import make_blobs, make_circles, make_moons
from sklearn.metrics import adjusted_rand_score

from bigfkc.algorithms.graph.core import GraphFCM
from bigfkc.neighbours.k_means import build_coreset
from bigfkc.numerics.coreset import Coreset
from bigfkc.protocol import Problem
from bigfkc.values import flatten, rebuild

SQUARE = [[0, 0], [10, 0], [0, 10], [10, 10]]


def fit(points, n_clusters, *, weights=None, scatter=None, landmarks=600):
    weights = np.ones(len(points)) if weights is None else weights
    problem = Problem(points=points, weights=weights, n_clusters=n_clusters, scatter=scatter)
    return GraphFCM(landmarks=landmarks).fit(problem, start=None, rng=np.random.default_rng(0))


def agreement(model, points, truth):
    known = truth >= 0
    return adjusted_rand_score(truth[known], model.memberships(points[known]).argmax(axis=1))


def with_noise(points, truth, noise):
    return np.r_[points, noise], np.r_[truth, np.full(len(noise), -1)]


def spirals():
    arm = np.repeat(np.arange(3), 100)
    radius = np.tile(np.sqrt(np.linspace(0.08, 1, 100)) * 8, 3)
    angle = radius + arm * 2 * np.pi / 3
    return np.c_[radius * np.cos(angle), radius * np.sin(angle)], arm


def bridged():
    points, truth = make_blobs(2000, centers=[[0, 0], [10, 0]], random_state=0)
    return with_noise(points * [1, 4], truth, np.c_[np.linspace(2, 8, 60), np.zeros(60)])


def speck():
    points, truth = make_blobs(3000, centers=[[0, 0], [5.5, 0], [2, 7]], random_state=0)
    return with_noise(points, truth, np.random.default_rng(0).normal(20, 0.2, (15, 2)))


def surplus_components():
    centres = [[x, y] for y in (0, 40) for x in (0, 8, 16)]
    points, truth = make_blobs(600, centers=centres, cluster_std=0.6, random_state=0)
    return points, truth // 3


def distant_pile():
    points, truth = make_blobs(600, centers=SQUARE, random_state=0)
    return np.r_[points, np.full((5000, 2), 50)], np.r_[truth, np.full(5000, 4)]


def integer_grid():
    points, truth = make_blobs(5000, centers=5 * np.eye(3), random_state=0)
    return points.round(), truth


SHAPES = {
    "rings": lambda: make_circles(10_000, noise=0.07, factor=0.5, random_state=0),
    "moons": lambda: make_moons(1500, noise=0.09, random_state=0),
    "spirals": spirals,
    "bridged": bridged,
    "speck": speck,
    "surplus components": surplus_components,
    "distant pile": distant_pile,
    "integer grid": integer_grid,
    "unbalanced": lambda: make_blobs([3000, 300, 60], centers=[[0, 0], [8, 0], [0, 8]], random_state=0),
    "one feature": lambda: make_blobs(600, centers=[[0], [6], [13]], random_state=0),
    "projected": lambda: make_blobs(500, 300, centers=5, cluster_std=10, random_state=0),
    "many clusters": lambda: make_blobs(3000, 8, centers=40, cluster_std=0.5, random_state=0),
    "few rows to a cluster": lambda: make_blobs(120, 8, centers=30, cluster_std=0.2, random_state=0),
}


@pytest.fixture(scope="module")
def blobs():
    points, truth = make_blobs(2000, centers=SQUARE, random_state=0)
    return points, truth, fit(points, 4)


@pytest.mark.parametrize("shape", SHAPES)
def test_the_clusters_are_found(shape):
    points, truth = SHAPES[shape]()
    assert agreement(fit(points, truth.max() + 1), points, truth) > 0.97


@pytest.mark.parametrize(("factor", "offset"), [(1e-25, 0), (1e25, 0), (10, 6e6)])
def test_units_and_origin_make_no_difference(blobs, factor, offset):
    points, truth, _ = blobs
    moved = points * factor + offset
    assert agreement(fit(moved, 4, landmarks=200), moved, truth) == 1


@pytest.mark.parametrize("n", [1, 2, 3, 7, 13])
def test_as_many_clusters_as_rows_gives_each_row_its_own(blobs, n):
    points = blobs[0][:n]
    assert len(set(fit(points, n).memberships(points).argmax(axis=1))) == n


@pytest.mark.parametrize(
    "centres", [[[0, 0], [3, 0]], [[0, 0], [3.5, 0], [1.75, 3]], 2.5 * np.eye(4), 3 * np.eye(10)]
)
def test_memberships_follow_the_posterior_of_overlapping_gaussians(centres):
    centres = np.array(centres, float)
    points, _ = make_blobs(10_000, centers=centres, random_state=0)
    posterior = softmax(points @ centres.T - (centres**2).sum(axis=1) / 2, axis=1).max(axis=1)
    top = fit(points, len(centres), landmarks=None).memberships(points).max(axis=1)
    assert np.abs(top - posterior).mean() < 0.08
    for level in (0.6, 0.9):
        assert top[np.abs(posterior - level) < 0.05].mean() == pytest.approx(level, abs=0.15)


def test_rows_far_from_the_data_are_not_confident_but_keep_the_nearest_label(blobs):
    model = blobs[2]
    home, *far = model.memberships(np.array([[0, 0], [-8, 0], [-100, -100], [-1e4, -1e4]]))
    assert home.max() > 0.99
    assert_allclose(far, 0.25, atol=0.03)
    assert_array_equal(np.argmax(far, axis=1), home.argmax())
    assert_allclose(model.memberships(np.array([[1e300, 0]])), 0.25, atol=0.03)


def test_an_outlier_in_the_sample_is_not_confident_either(blobs):
    points = np.r_[blobs[0], [[500, 500]]]
    assert fit(points, 4).memberships(points[-1:]).max() < 0.3


def test_rows_far_from_the_principal_axes_are_not_confident():
    points, _ = make_blobs(500, 200, centers=3, random_state=0)
    model = fit(points, 3)
    axes = model.landmarks.projection.axes
    away = np.ones(200) - axes @ axes.sum(axis=0)
    assert model.memberships(points).max(axis=1).min() > 0.9
    assert model.memberships(points[:5] + 20 * away).max() < 0.4


def test_a_summary_labels_its_rows_with_confidence():
    points, truth = make_circles(100_000, noise=0.05, factor=0.5, shuffle=False, random_state=0)
    summary = build_coreset(Coreset.from_rows(points), 800, np.random.default_rng(0))
    model = fit(summary.points, 2, weights=summary.weights, scatter=summary.scatter)
    assert agreement(model, points, truth) > 0.99
    assert np.mean(model.memberships(points).max(axis=1) > 0.9) > 0.99


def test_a_weight_acts_as_repeats_at_any_scale():
    points, _ = make_blobs(400, centers=[[0, 0], [4, 0]], random_state=0)
    repeats = np.random.default_rng(0).integers(1, 5, len(points))
    expected = fit(np.repeat(points, repeats, axis=0), 2).memberships(points)
    for factor in (1, 1e-9, 1e9):
        found = fit(points, 2, weights=factor * repeats).memberships(points)
        assert_allclose(np.sort(found), np.sort(expected), atol=2e-3)


@pytest.mark.parametrize("n_features", [5, 150])
def test_a_row_does_not_depend_on_the_rows_beside_it(n_features):
    points, _ = make_blobs(700, n_features, centers=3, cluster_std=6, random_state=0)
    model = fit(points, 3, landmarks=200)
    parts = [model.sq_distances(part) for part in np.split(points, [1, 34, 500])]
    assert_array_equal(np.concatenate(parts), model.sq_distances(points))


def test_a_second_fit_and_a_stored_model_give_the_same_memberships(blobs):
    points, _, model = blobs
    assert_array_equal(fit(points, 4).memberships(points), model.memberships(points))
    assert_array_equal(rebuild(*flatten(model)).memberships(points), model.memberships(points))


@pytest.mark.parametrize(("n", "width"), [(6000, 2), (6000, 50)])
def test_the_fit_stays_within_its_projected_memory(n, width):
    points = np.random.default_rng(0).random((n, width))  # no structure, so the densest graphs
    fit(points[:300], 5)
    tracemalloc.start()
    fit(points, 5, landmarks=None)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < GraphFCM().memory(n, width, 5)
