"""A cluster's number keeps its meaning through updates, and `grow` numbers what is new."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import bigfkc
from bigfkc.algorithms.graph import core
from bigfkc.algorithms.graph.core import graft_cluster
from bigfkc.model import ClusterTree
from bigfkc.values import flatten

WAYS = {
    "graph": {},
    "linear": {"kernel": "linear", "m": 1.5},
    "rbf, online": {"method": "oKFCM", "sample_size": 400},
    "medoids": {"method": "spKFCM", "prototypes": "medoids"},
}


def groups(which, seed, rows=200, features=4, gap=12):
    """So many rows around each of these axes."""
    y = np.repeat(which, rows)
    noise = np.random.default_rng(seed).standard_normal((len(y), features))
    return (gap * np.eye(features)[y] + noise).astype(np.float32), y


def labels_under(result, x):
    return result.model.memberships(x).argmax(axis=1)


@pytest.fixture(scope="module", params=WAYS)
def first(request, tmp_path_factory):
    return bigfkc.cluster(groups([0, 1, 2], 0)[0], tmp_path_factory.mktemp("first"), 3, **WAYS[request.param])


def test_grow_gives_a_new_group_the_next_number_once(first, tmp_path):
    result = first
    for day, expected in [(1, [3]), (2, [])]:
        x, y = groups([0, 1, 2, 3], day)
        result = bigfkc.update(result, x, tmp_path / str(day), grow=True)
        assert result.report["new_clusters"] == expected
        assert_array_equal(result.labels[:], np.where(y == 3, 3, labels_under(first, x)))
        assert len(result.report["drift"]["shares_before"]) == len(result.report["drift"]["shares_now"]) == 4
    assert np.mean(result.outlier_scores[:][y == 3] > 0.99) < 0.1


def test_a_faded_cluster_is_a_warning_and_its_number_is_not_handed_on(first, tmp_path):
    result, old = first, groups([0, 1, 2], 9)[0]
    for day in range(1, 4):
        result = bigfkc.update(result, groups([0, 1, 3], day)[0], tmp_path / str(day), decay=0.9)
        warnings = " ".join(result.report["warnings"])
        assert "1 new group, with 33.3% of the rows, got no cluster" in warnings
        assert day > 1 or f"Cluster {labels_under(first, old)[-1]} is fading" in warnings
    assert_array_equal(labels_under(result, old), labels_under(first, old))
    assert bigfkc.predict(result, old[:20], tmp_path / "later").report["new_clusters"] is None
    assert bigfkc.update(result, groups([3], 4)[0], tmp_path / "4", grow=True).report["new_clusters"] == [3]


def test_a_cluster_that_shifts_is_followed_and_not_split(first, tmp_path):
    x, y = groups([0, 1, 2], 1, rows=600)
    x[y == 0, 3] += 3
    second = bigfkc.update(first, x, tmp_path, grow=True)
    assert second.report["drift"]["drifted"] and second.report["new_clusters"] == []
    assert_array_equal(second.labels[:], labels_under(first, x))
    assert np.mean(second.outlier_scores[:] > 0.99) < 0.05


def test_clusters_that_travel_keep_their_numbers_on_each_other_s_old_ground(tmp_path):
    def day(number):
        y = np.repeat([0, 1], 300)
        return np.random.default_rng(number).standard_normal((600, 2)) + np.c_[18 * y + 2 * number, 0 * y]

    result = first = bigfkc.cluster(day(0), tmp_path / "0", 2)
    for number in range(1, 11):
        result = bigfkc.update(result, day(number), tmp_path / str(number), decay=0.8)
        assert np.mean(result.labels[:] == first.labels[:]) > 0.99


def test_a_model_stops_growing(tmp_path, monkeypatch):
    monkeypatch.setattr(core, "MAX_ADDED_LANDMARKS", 100)
    monkeypatch.setattr("bigfkc.engine.update.calibration_rows", lambda width: 1000)
    result, sizes = bigfkc.cluster(groups([0, 1], 0)[0], tmp_path / "0", 2, sample_size=400), []
    for day in range(1, 8):
        result = bigfkc.update(result, groups([0, 1], day)[0] + [0, 0, 2 * day, 0], tmp_path / str(day))
        sizes.append(sum(array.nbytes for array in flatten(result.model)[1].values()))
    assert result.model.model.n_added == 100
    assert sizes[-1] <= 1.02 * sizes[3]


def test_a_wide_group_off_the_fitted_axes_gets_a_cluster_and_a_leaf(tmp_path):
    def rows(which, seed):
        x, y = groups(which, seed, features=128, gap=30)
        x[:, 100:] *= 0.1  # so the fitted axes ignore these
        x[y == 127] += 30 * np.eye(128, dtype=np.float32)[0] + 10 * np.eye(128, dtype=np.float32)[127]
        return x, y

    first, (x, y) = bigfkc.cluster(rows(range(4), 0)[0], tmp_path / "0", 4), rows([0, 1, 2, 3, 127], 1)
    grown, before = bigfkc.update(first, x, tmp_path / "1", grow=True), labels_under(first, x)
    assert_array_equal(grown.labels[:], np.where(y == 127, 4, before))
    assert_array_equal(grown.cut(5)[:], grown.labels[:])
    assert_array_equal(grown.cut(4)[:], before)  # it hangs beside the cluster that it is nearest to
    assert 5 in grown.report["levels"]
    bigfkc.write_report(grown, tmp_path / "page.html")
    assert "New clusters" in (tmp_path / "page.html").read_text()


@pytest.mark.parametrize(("place", "joins_at", "levels"), [(1, 3, (2, 4, 7)), (900, 1, (3, 4, 7))])
def test_a_graft_joins_the_tree_as_high_as_it_lies_far(place, joins_at, levels):
    tree = ClusterTree(np.array([[0, 1], [2, 3], [4, 5], [0, 2], [0, 4]]), np.arange(6) // 2, (2, 3, 6))
    grown = graft_cluster(tree, np.array([[0.0], [10], [100], [place]]), np.ones(4))
    assert_array_equal(grown.cut(4), [0, 0, 1, 1, 2, 2, 3])
    alone = [k for k in range(1, 8) if (grown.cut(k) == grown.cut(k)[-1]).sum() == 1]
    assert (alone[0] - 1, grown.levels) == (joins_at, levels)
