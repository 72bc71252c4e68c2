"""The number of clusters, left to the data."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from scipy.spatial.distance import cdist
from sklearn.metrics import adjusted_rand_score

import bigfkc
from bigfkc.algorithms.kfcm import KFCM
from tests.engine.models import LeafyCore, groups_of_pairs
from tests.support import blobs

WAYS = {
    "rse": {"strategy": "rse"},
    "approx": {"strategy": "approx"},
    "sp": {"strategy": "sp"},
    "online": {"strategy": "online"},
    "sp-medoids": {"strategy": "sp", "prototypes": "medoids"},
    "online-medoids": {"strategy": "online", "prototypes": "medoids"},
}
QUICK = {"kernel": "linear", "m": 2, "sample_size": 300, "batch_size": 300, "params": {"starts": 1}}


@pytest.fixture
def final_fits(monkeypatch):
    """The numbers of clusters that the linear core is fitted with; a hand-made core does the counting."""
    counts, fit = [], KFCM.fit

    def watched(core, problem, **more):
        counts.extend([problem.n_clusters] * problem.final)
        assert problem.cluster_range is None and problem.n_clusters <= 16
        return fit(core, problem, **more)

    monkeypatch.setattr(KFCM, "fit", watched)
    monkeypatch.setattr("bigfkc.engine.run.build_core", lambda options: LeafyCore())
    return counts


@pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)
def test_a_core_that_cannot_choose_is_told_the_count_and_fitted_once(tmp_path, final_fits, way):
    x, y = groups_of_pairs()
    result = bigfkc.cluster(x, tmp_path / "out", min_cluster_size=7, **QUICK, **way)
    assert final_fits == [3]
    assert adjusted_rand_score(y // 2, result.labels[:]) == 1
    assert {"name": "n_clusters", "value": 3, "reason": "smallest 7"} in result.report["choices"]


def test_a_range_bounds_the_choice_and_auto_is_no_k(tmp_path, final_fits):
    x = groups_of_pairs()[0]
    assert bigfkc.cluster(x, tmp_path / "range", "5:9", **QUICK).report["n_clusters"] == 5
    bigfkc.cluster(x, tmp_path / "out", **QUICK)
    assert bigfkc.cluster(x, tmp_path / "out", "auto", **QUICK).report["blocks_labelled"] == 0


def test_the_cap_changes_neither_the_sample_nor_the_blocks(tmp_path, monkeypatch):
    monkeypatch.setattr("bigfkc.jobs.dry_run._estimate_time", lambda run: None)
    x = np.broadcast_to(np.float32(0), (600_000, 2))
    told, untold = (bigfkc.cluster(x, tmp_path / "out", k, dry_run=True) for k in (3, None))
    assert (untold["sample_size"], untold["blocks"]) == (told["sample_size"], told["blocks"])


def test_a_budget_too_tight_for_the_cap_is_refused_and_never_lowers_it(tmp_path, monkeypatch):
    monkeypatch.setattr(
        LeafyCore, "memory", lambda core, n_points, n_features, n_clusters: n_clusters * 2**22
    )
    x, options = groups_of_pairs()[0], {"algorithm": LeafyCore(), "memory": "1GiB"}
    with pytest.raises(bigfkc.InputError, match="Raise --memory"):
        bigfkc.cluster(x, tmp_path / "out", **options)
    assert bigfkc.cluster(x, tmp_path / "range", "1:100", **options).report["n_clusters"] > 1


def test_known_labels_raise_the_lower_end(tmp_path, final_fits):
    x, y = groups_of_pairs(200)
    known = {int(np.argmax(y == label)): label for label in range(5)}
    options = {"algorithm": "ss-kfcm", "known_labels": known, "params": {"starts": 1}}
    assert bigfkc.cluster(x, tmp_path / "out", **options).report["n_clusters"] == 5


def test_the_graph_kernel_counts_for_a_precomputed_matrix(tmp_path):
    x, y = blobs(200)
    result = bigfkc.cluster(cdist(x, x), tmp_path / "out", "2:5", algorithm="knerf", kernel="precomputed")
    assert adjusted_rand_score(y, result.labels[:]) == 1
    assert result.report["sweep"]


@pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)
@pytest.mark.usefixtures("all_rows_are_new")
def test_one_cluster_can_be_fitted_updated_and_exported(tmp_path, way):
    x = blobs(400)[0]
    result = bigfkc.update(bigfkc.cluster(x, tmp_path / "a", 1, **QUICK, **way), x, tmp_path / "b")
    assert (result.labels[:].max(), result.memberships[:].min()) == (0, 1)
    assert bigfkc.export(result, tmp_path / "rows.csv", layers="certainty")["rows"] == 400


def test_the_cosine_metric_ignores_lengths_also_the_next_day(tmp_path, rng):
    x, y = blobs(300)
    result = bigfkc.cluster(x * rng.uniform(0.01, 100, (300, 1)), tmp_path / "a", 4, metric="cosine")
    assert adjusted_rand_score(y, result.labels[:]) > 0.99
    for job in (bigfkc.predict, bigfkc.update):
        assert_array_equal(job(result, x * 1e4, tmp_path / job.__name__).labels[:], result.labels[:])
