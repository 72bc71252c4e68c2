"""Compact clusters: more than a thousand of them, or balanced ones."""

import signal

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist
from sklearn.metrics import adjusted_rand_score

import bigfkc
from bigfkc import InputError
from tests.support import BIGFKC, local_cluster, running, same_result, stored, wait_for

K = 4200


def groups(n_groups, each, width, spread, seed=0):
    rng = np.random.default_rng(seed)
    truth = rng.permutation(n_groups * each) % n_groups
    centres = spread * np.random.default_rng(0).standard_normal((n_groups, width))
    return (centres[truth] + rng.standard_normal((len(truth), width))).astype(np.float32), truth


def shares(result):
    sizes = np.array(result.report["cluster_sizes"])
    return sizes / sizes.mean()


@pytest.fixture(scope="module")
def many(tmp_path_factory):
    folder, (x, truth) = tmp_path_factory.mktemp("many"), groups(K, 8, 20, 6)
    source = stored(folder / "x.zarr", x, 2000)
    return bigfkc.cluster(source, folder / "fit.zarr", K, sample_size=4 * K, workers=2), source, x, truth


def test_natural_groups_are_found_and_none_is_empty(many):
    result, _, _, truth = many
    assert adjusted_rand_score(truth, result.labels[:]) > 0.9
    assert min(result.report["cluster_sizes"]) > 0
    assert len(np.unique(result.model.centres(), axis=0)) == K
    assert result.memberships.shape == (len(truth), 3)
    assert not result.report["warnings"]


def test_rows_go_to_the_nearest_centre_whatever_rows_are_beside_them(many):
    result, _, x, _ = many
    model, few = result.model, x[:300]
    d2 = cdist(few, model.centres(), "sqeuclidean")
    assert_allclose(model.sq_distances(few), d2, rtol=1e-3, atol=1e-4)
    assert (d2.argmin(axis=1) == result.labels[:300]).mean() > 0.97
    u = model.memberships(few)
    assert_allclose(u.sum(axis=1), 1, rtol=1e-5)
    assert_array_equal(np.take_along_axis(u, result.membership_clusters[:300], 1), result.memberships[:300])
    assert_array_equal(model.memberships(few[7:8]), u[7:8])


def test_the_bits_depend_on_neither_workers_nor_a_kill(many, tmp_path):
    result, source, _, _ = many
    with local_cluster() as client:
        assert same_result(
            bigfkc.cluster(source, tmp_path / "a", K, sample_size=4 * K, scheduler=client), result
        )
    output = tmp_path / "b"
    with running(*BIGFKC, "cluster", source, output, "-k", K, "--sample-size", 4 * K) as process:
        wait_for(lambda: any(output.glob("work/*/iteration 1*")) or process.poll() is not None)
        process.send_signal(signal.SIGKILL)
        process.wait()
    assert same_result(
        bigfkc.cluster(source, output, K, sample_size=4 * K, workers=1, memory="600MiB"), result
    )


def test_a_damaged_block_is_redone_with_its_task(tmp_path):
    x, _ = groups(1100, 30, 2, 50)
    source = stored(tmp_path / "x.zarr", x, 500)
    first = bigfkc.cluster(source, tmp_path / "r", 1100)
    labels, report = first.labels[:], first.report
    assert first.memberships.shape == (len(x), 1100)
    (tmp_path / "r/labels/c/1").unlink()
    again = bigfkc.cluster(source, tmp_path / "r", 1100)
    assert 0 < again.report["blocks_labelled"] < again.report["blocks_reused"]
    assert_array_equal(again.labels[:], labels)
    assert again.report["cluster_sizes"] == report["cluster_sizes"] == np.bincount(labels).tolist()


def test_rare_distinct_rows_are_found_and_too_few_are_refused(tmp_path):
    x = np.zeros((30_000, 3))
    x[::25] = np.random.default_rng(0).random((1200, 3))
    result = bigfkc.cluster(x, tmp_path / "a", 1201, sample_size=5000, top=0)
    assert sorted(result.report["cluster_sizes"]) == [1] * 1200 + [28_800]
    with pytest.raises(InputError, match="only 1,201 distinct"):
        bigfkc.cluster(x, tmp_path / "b", 1202, sample_size=5000, top=0)


def test_centres_are_the_weighted_means_of_all_the_rows(tmp_path):
    (x, truth), rng = groups(5, 2000, 3, 100), np.random.default_rng(1)
    weights = rng.exponential(size=len(x)) * (rng.random(len(x)) < 0.8)
    result = bigfkc.cluster(x, tmp_path / "r", 5, strategy="lloyd", weights=weights, sample_size=100)
    means = [np.average(x[truth == j], axis=0, weights=weights[truth == j]) for j in truth]
    assert_allclose(result.model.centres()[result.labels[:100]], means[:100], atol=1e-3)


def test_new_rows_are_labelled_and_drift_is_judged_by_groups_of_clusters(many, tmp_path):
    result, _, x, _ = many
    same = bigfkc.predict(result, groups(K, 1, 20, 6, seed=1)[0], tmp_path / "a", top=10)
    assert not same.report["drift"]["drifted"]
    assert_allclose(same.memberships[:].sum(axis=1), 1, rtol=1e-5)
    assert all(len(set(row)) == 10 for row in same.membership_clusters[:].tolist())
    part = bigfkc.predict(result, x[kept := result.cut(3)[:] == 0], tmp_path / "b")
    assert_array_equal(part.labels[:], result.labels[:][kept])
    assert "of level 100" in " ".join(part.report["drift"]["reasons"])
    assert bigfkc.predict(result, x[:20] + 100, tmp_path / "c").outlier_scores[:].min() > 0.99
    with pytest.raises(InputError, match="Label new rows with predict"):
        bigfkc.update(result, x, tmp_path / "d")


def test_rounded_columns_raise_no_false_alarm(tmp_path):
    old, new = np.random.default_rng(0).integers(0, 9, (2, 8000, 6)) / 10
    fitted = bigfkc.cluster(old, tmp_path / "a", 1001, top=1)
    assert not bigfkc.predict(fitted, new, tmp_path / "b").report["drift"]["drifted"]


def test_edits_agree_with_those_of_whole_tables(many, tmp_path):
    result, _, x, _ = many
    (a, b, dropped), labels = result.membership_clusters[0].tolist(), result.labels[:]
    edited = bigfkc.edit(result, tmp_path / "a", merge=[a, b], drop=dropped)
    expected = np.where(labels == dropped, -1, np.where(labels == max(a, b), min(a, b), labels))
    assert_array_equal(edited.labels[:], expected)
    assert_array_equal(edited.membership_clusters[:, 0], expected)
    assert_array_equal(bigfkc.predict(edited, x, tmp_path / "b").labels[:], expected)
    model, near = edited.model.model, x[np.isin(result.membership_clusters[:], [a, b, dropped]).any(axis=1)]
    kept = model.answer(near).labels >= 0
    assert_allclose(model.briefly(near).all_memberships(K)[kept], model.memberships(near)[kept], atol=1e-6)
    parted = bigfkc.edit(edited, tmp_path / "c", split=min(a, b))
    assert adjusted_rand_score(parted.labels[:], labels) == 1


def test_descriptions_are_of_a_coarser_level(many, tmp_path):
    result = many[0]
    described = bigfkc.describe(result)
    assert [c["size"] for c in described["clusters"]] == np.bincount(result.cut(100)[:]).tolist()
    assert "cut into 100" in described["warnings"][0]
    assert bigfkc.sample(result, tmp_path / "s.csv", K)["rows"] == K


def test_the_estimator_takes_both():
    x, _ = groups(1100, 4, 5, 20)
    fitted = bigfkc.FuzzyKernelClustering(1100).fit(x)
    assert_array_equal(fitted.predict_proba(x[:50]).argmax(axis=1), fitted.labels_[:50])
    assert_allclose(fitted.transform(x[:50]), cdist(x[:50], fitted.cluster_centers_), rtol=1e-3, atol=1e-4)
    assert np.ptp(np.bincount(bigfkc.FuzzyKernelClustering(4, balanced=True).fit_predict(x))) < 110


@pytest.mark.parametrize(("k", "sample_size"), [(3, None), (40, None), (1100, 4400)])
def test_unequal_groups_are_balanced_and_predict_keeps_the_borders(k, sample_size, tmp_path):
    rng = np.random.default_rng(0)
    x = np.concatenate(
        [rng.standard_normal((n, 4)) + 30 * rng.standard_normal(4) for n in (27_000, 5000, 1000)]
    )
    x[:5] *= 1000
    result = bigfkc.cluster(x, tmp_path / "r", k, balanced=True, sample_size=sample_size, top=1)
    assert np.abs(shares(result) - 1).max() < 0.11
    assert not result.report["warnings"]
    assert_array_equal(bigfkc.predict(result, x[::7], tmp_path / "p").labels[:], result.labels[::7])


def test_weights_are_what_is_balanced_and_copies_that_prevent_it_are_told(tmp_path):
    x = np.random.default_rng(0).random((4000, 2))
    labels = bigfkc.cluster(x, tmp_path / "a", 8, balanced=True, weights=x[:, 0] ** 3).labels[:]
    assert_allclose(np.bincount(labels, x[:, 0] ** 3), (x[:, 0] ** 3).sum() / 8, rtol=0.07)
    x[:2000] = 0
    result = bigfkc.cluster(x, tmp_path / "b", 8, balanced=True)
    assert "could not be balanced" in result.report["warnings"][0]
    assert shares(result).min() > 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"n_clusters": 100_001}, "the limit is 100,000"),
        ({"n_clusters": "2:5000"}, "give one number"),
        ({"balanced": True}, "--balanced needs one number"),
        ({"n_clusters": 4, "balanced": True, "kernel": "rbf"}, "does not go with --kernel"),
        ({"n_clusters": 5000, "strategy": "sp"}, "does not go with --strategy"),
    ],
)
def test_what_cannot_be_done_is_refused(options, message, tmp_path):
    with pytest.raises(InputError, match=message):
        bigfkc.cluster(np.eye(9), tmp_path / "r", **options)
