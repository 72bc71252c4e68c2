"""The default on rows of many dimensions, where it learns from a graph of every point's neighbours."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.datasets import load_digits, make_blobs, make_circles
from sklearn.metrics import adjusted_rand_score, normalized_mutual_info_score

import bigfkc
from bigfkc.algorithms.graph.core import GraphFCM
from bigfkc.protocol import Problem
from bigfkc.stages import Stages
from bigfkc.values import flatten, rebuild

DIGITS, NUMERALS = load_digits(return_X_y=True)


def fit(points, k=None, **more):
    how = {"n_clusters": k} if k else {"n_clusters": 1, "cluster_range": (1, 200)}
    problem = Problem(points=points, weights=np.ones(len(points)), **how, **more)
    return GraphFCM().fit(problem, start=None, rng=np.random.default_rng(0))


def labels_of(model, points):
    return model.memberships(points).argmax(axis=1)


@pytest.fixture(scope="module")
def digits():
    return fit(DIGITS, 10)


def test_handwritten_digits_are_found_told_and_untold(digits):
    untold = fit(DIGITS)
    assert 8 <= untold.n_clusters <= 20
    assert normalized_mutual_info_score(NUMERALS, labels_of(digits, DIGITS)) > 0.85
    assert normalized_mutual_info_score(NUMERALS, labels_of(untold, DIGITS)) > 0.83


def test_rings_in_many_dimensions_of_noise_are_not_cut_into_arcs(rng):
    plane, ring = make_circles(3000, noise=0.04, factor=0.5, random_state=0)
    points = np.c_[plane, rng.normal(0, 0.03, (3000, 14))] @ np.linalg.qr(rng.standard_normal((16, 16))).Q
    assert adjusted_rand_score(ring, labels_of(fit(points), points)) > 0.99


def test_a_continuum_of_mixtures_is_cut_into_stretches_that_are_not_called_clear(rng):
    along = np.sort(rng.uniform(0, 1, 2000))
    spectra = np.exp(-((along[:, None] - np.linspace(0, 1, 30)) ** 2) / 0.2) + rng.normal(0, 0.04, (2000, 30))
    labels = labels_of(model := fit(spectra, 3), spectra)
    ranks = np.argsort(np.argsort([along[labels == j].mean() for j in range(3)]))[labels]
    assert np.mean(ranks == np.sort(ranks)) > 0.95
    assert np.bincount(labels).min() > len(labels) / 10
    assert model.trust.structure != "clear"


def test_the_order_of_the_rows_leaves_no_trace(digits):
    shuffled = fit(np.random.default_rng(0).permutation(DIGITS), 10)
    assert_array_equal(shuffled.memberships(DIGITS), digits.memberships(DIGITS))


def test_jittered_copies_cluster_as_their_originals_do():
    rows = np.repeat(DIGITS[:600], 10, axis=0)
    rows += np.random.default_rng(0).normal(0, 1e-4, rows.shape)
    assert normalized_mutual_info_score(NUMERALS[:600], labels_of(fit(rows, 10), DIGITS[:600])) > 0.8


def test_one_blob_is_one_cluster_and_says_so():
    model = fit(np.random.default_rng(0).standard_normal((4000, 10)))
    assert model.n_clusters == 1
    assert "no more than 1 cluster" in model.notes.warnings[0]


def test_a_distant_group_gets_a_cluster_and_a_lone_outlier_does_not():
    centres = np.r_[8 * np.eye(8)[:3], [[-30] * 8]]
    points, truth = make_blobs([1500, 1500, 1500, 12], centers=centres, random_state=0)
    model = fit(np.r_[points, [[60] * 8]])
    assert model.n_clusters == 4
    assert adjusted_rand_score(truth, labels_of(model, points)) > 0.99


def test_a_rows_leaf_lies_in_its_cluster(digits):
    between = (DIGITS[:-1] + 2 * DIGITS[1:]) / 3
    answer = digits.answer(between)
    assert np.mean(digits.tree.labels[answer.outputs["leaves"]] == answer.memberships.argmax(axis=1)) > 0.995


class Recording(Stages):
    """Three threads, and stages that are kept as a checkpoint would keep them."""

    workers = 3

    def __init__(self, kept):
        self.kept, self.computed = kept, []

    def once(self, name, compute):
        if name in self.kept:
            return rebuild(*self.kept[name])
        self.kept[name] = flatten(value := compute())
        self.computed.append(name)
        return value

    def map(self, function, items):
        with ThreadPoolExecutor(self.workers) as pool:
            return list(pool.map(function, items))


def test_threads_and_a_resume_after_any_stage_give_the_same_bits():
    points = make_blobs(3000, 8, centers=5, cluster_std=4, random_state=0)[0]
    expected, first = fit(points, 5).memberships(points), Recording({})
    assert_array_equal(fit(points, 5, stages=first).memberships(points), expected)
    assert first.computed == ["neighbours", "members"]
    for done in (1, 2):
        resumed = Recording({name: first.kept[name] for name in first.computed[:done]})
        assert_array_equal(fit(points, 5, stages=resumed).memberships(points), expected)
        assert resumed.computed == first.computed[done:]


def test_few_landmarks_label_as_all_the_points_do():
    points, truth = make_blobs(12_000, 8, centers=6, cluster_std=3, random_state=0)
    every, few = (fit(points[:8000], 6, n_rows=n_rows) for n_rows in (8000, 10**7))
    assert len(few.landmarks) < len(every.landmarks) / 4
    scores = [adjusted_rand_score(truth[8000:], labels_of(model, points[8000:])) for model in (every, few)]
    assert scores[1] > scores[0] - 0.02


def test_keeping_the_top_memberships_changes_no_figure(tmp_path):
    points = make_blobs(5000, 8, centers=60, cluster_std=2, random_state=0)[0]
    full, top = (bigfkc.cluster(points, tmp_path / f"{top}.zarr", 60, top=top) for top in (None, 3))
    assert top.model.model.shortlisted(points[:1], 3).memberships.shape[1] < 60
    assert_array_equal(top.labels[:], full.labels[:])
    assert_array_equal(top.cut(100), full.cut(100))
    assert_allclose(top.memberships[:], -np.sort(-full.memberships[:])[:, :3], atol=1e-5)
    chosen = np.take_along_axis(full.memberships[:], top.membership_clusters[:], axis=1)
    assert_allclose(top.memberships[:], chosen, atol=1e-5)
    for name, value in full.report["indices"].items():
        assert top.report["indices"][name] == (value and pytest.approx(value, rel=1e-4))
