"""What a membership and an outlier score mean, and how known labels steer them."""

import numpy as np
import pytest
from sklearn.datasets import load_digits, make_blobs, make_circles
from sklearn.neighbors import NearestCentroid

import bigfkc
from bigfkc.algorithms.graph.core import GraphFCM
from bigfkc.protocol import Hints
from tests.algorithms.cases import fit

DIGITS, NUMERALS = load_digits(return_X_y=True)


def steered(points, truth, rows, k, **fields):
    model = fit(GraphFCM(), points, k, hints=Hints(known_labels=np.c_[rows, truth[rows]]), **fields)
    return model, model.memberships(points).argmax(axis=1)


def first_of_each(truth, count):
    return np.concatenate([np.flatnonzero(truth == label)[:count] for label in np.unique(truth)])


def test_equal_rows_with_different_known_labels_take_the_commonest(rng):
    points, truth = np.r_[np.zeros((20, 2)), rng.normal(9, 1, (20, 2))], 1 * (np.arange(40) >= 9)
    labels = steered(points, truth, np.r_[:10, 25, 26], 2)[1]
    assert labels.tolist() == [0] * 20 + [1] * 20


def test_a_row_between_two_clusters_belongs_to_both():
    centres = 7 * np.eye(40)[:6]
    points, _ = make_blobs(1200, centers=centres, random_state=0)
    model = fit(GraphFCM(), points, 6)
    homes, (between,) = (
        model.memberships(centres).argmax(axis=1),
        model.memberships(centres[None, :2].mean(axis=1)),
    )
    assert set(np.argsort(between)[-2:]) == set(homes[:2])
    assert between.max() < 0.85


def test_a_sure_row_keeps_its_cluster_in_a_fit_on_other_rows():
    one, other = (
        fit(GraphFCM(), DIGITS[np.arange(len(DIGITS)) % 5 != part], 10).memberships(DIGITS) for part in (0, 1)
    )
    both = np.zeros((10, 10))
    np.add.at(both, (one.argmax(axis=1), other.argmax(axis=1)), 1)
    sure, moved = one.max(axis=1) > 0.9, both.argmax(axis=0)[other.argmax(axis=1)] != one.argmax(axis=1)
    assert 0.4 < sure.mean() < 0.95
    assert moved[sure].mean() < min(0.03, moved[~sure].mean() / 4)


def test_stray_rows_do_not_vouch_for_one_another(rng, tmp_path):
    topics = rng.normal(size=(10, 40))
    rows = np.r_[rng.normal(0, 0.8, (150, 40)), topics[np.arange(1500) % 10] + rng.normal(0, 0.6, (1500, 40))]
    scores = bigfkc.cluster(rows, tmp_path / "out", n_clusters=10).outlier_scores[:]
    assert np.median(scores[:150]) > 0.9


@pytest.mark.parametrize("width", [2, 8])
def test_an_outlier_is_judged_by_the_spread_near_it(width, rng, tmp_path):
    near = 0.5 * np.r_[np.eye(width), -np.eye(width)][:4]
    rows = np.r_[near, rng.normal(0, 0.05, (600, width)), rng.normal(15, 2, (600, width))]
    assert bigfkc.cluster(rows, tmp_path / "out").outlier_scores[:4].min() > 0.99


def test_a_pile_of_equal_rows_is_no_outlier(rng, tmp_path):
    result = bigfkc.cluster(np.r_[np.full((300, 3), 30.0), rng.normal(size=(900, 3))], tmp_path / "out", 2)
    assert result.outlier_scores[0] < 0.5 < 0.99 < result.memberships[0].max()


def test_five_labels_a_class_do_better_than_their_means():
    rows = first_of_each(NUMERALS, 5)
    model, labels = steered(DIGITS, NUMERALS, rows, 10)
    assert np.array_equal(labels[rows], NUMERALS[rows])
    assert (
        np.mean(labels == NUMERALS)
        > NearestCentroid().fit(DIGITS[rows], NUMERALS[rows]).score(DIGITS, NUMERALS) + 0.08
    )
    assert np.array_equal(model.tree.cut(10), model.tree.labels)


def test_a_few_labels_follow_rings_for_many_rows():
    points, ring = make_circles(12_000, noise=0.06, factor=0.5, random_state=0)
    assert np.mean(steered(points, ring, first_of_each(ring, 3), 2, n_rows=10**8)[1] == ring) > 0.98


def test_groups_without_a_known_row_fill_the_gaps_among_the_numbers_and_follow_them():
    points, truth = make_blobs([300, 400, 300, 200], centers=10 * np.eye(4), random_state=0)
    rows = np.r_[np.flatnonzero(truth == 0)[:3], np.flatnonzero(truth == 2)[:3]]
    model, labels = steered(points, truth, rows, 3, cluster_range=(3, 100))
    assert np.array_equal(labels, truth)
    assert np.isnan(model.trust.stability).tolist() == [True, False, True, False]


def test_every_row_may_be_known_but_then_no_cluster_is_left_to_find(rng):
    points, truth = rng.normal(size=(200, 3)), rng.integers(3, size=200)
    assert np.array_equal(steered(points, truth, np.arange(200), 3)[1], truth)
    with pytest.raises(bigfkc.InputError, match="Lower -k"):
        steered(points, truth, np.arange(200), 4)
