"""The label pass keeps rows, and the fit is repeated while they show rare clusters."""

import re
from functools import cache

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import bigfkc
from bigfkc.engine import kept_rows, rounds
from bigfkc.engine.strategies.sample_and_extend import SampleAndExtend
from bigfkc.report.page import summarise_fit
from tests.engine.models import LeafyCore
from tests.support import blobs, local_cluster, same_result, stored

QUICK = {"kernel": "linear", "m": 2, "params": {"starts": 1, "max_iterations": 2}}
SMALL = {"sample_size": 8000, "top": 1}


@cache
def giants_and_specks():
    """A first sample holds about two rows of each speck. One speck lies on a giant's rim."""
    rng = np.random.default_rng(0)
    y = rng.permutation(np.repeat(np.arange(5), [280_000, 119_700, 100, 100, 100]))
    centres = np.array([0, -10, 8, 12, -12])[:, None] * np.eye(8)[[0, 1, 0, 2, 3]]
    return (centres[y] + rng.standard_normal((len(y), 8))).astype(np.float32), y


def class_scores(y, labels):
    both = np.zeros((y.max() + 1, labels.max() + 1))
    np.add.at(both, (y, labels), 1)
    return (2 * both / (both.sum(axis=1, keepdims=True) + both.sum(axis=0))).max(axis=1)


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rounds")
    source = stored(folder / "in", giants_and_specks()[0], 30_000)
    return source, bigfkc.cluster(source, folder / "out", **SMALL)


def test_rare_groups_get_clusters_that_leave_the_giants_their_rims(plain):
    result = plain[1]
    assert result.report["n_clusters"] == 5
    assert class_scores(giants_and_specks()[1], result.labels[:]).min() > 0.95
    assert result.report["passes"] > 1
    assert np.mean(result.outlier_scores[:] > 0.99) == pytest.approx(0.01, abs=0.005)


def test_the_page_puts_giants_first_and_gives_specks_their_true_shares(plain, tmp_path):
    sizes = plain[1].report["cluster_sizes"]
    assert sizes[0] > sizes[1] > max(sizes[2:])
    bigfkc.write_report(plain[1], tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    assert " 0.0%" not in page
    assert re.search(r" 0\.0[23]%", page)
    assert all(cosine < 0.5 for *_, cosine in summarise_fit(plain[1])["overlaps"])


@pytest.mark.parametrize("strategy", ["rse", "sp", "online"])
def test_a_sorted_file_keeps_its_rare_groups(tmp_path, strategy):
    x, y = giants_and_specks()
    order = np.argsort(y, kind="stable")
    result = bigfkc.cluster(x[order], tmp_path / "out", strategy=strategy, **SMALL)
    assert result.report["n_clusters"] == 5
    assert class_scores(y[order], result.labels[:]).min() > 0.95


def test_rims_alone_cost_no_second_fit(tmp_path, monkeypatch):
    x, y = giants_and_specks()
    fits, fit_sample = [], SampleAndExtend.fit_sample
    monkeypatch.setattr(SampleAndExtend, "fit_sample", lambda *given: fits.append(1) or fit_sample(*given))
    assert bigfkc.cluster(x[y < 2], tmp_path / "out", **SMALL).report["n_clusters"] == 2
    assert len(fits) == 1


def test_neither_the_chunks_nor_the_workers_change_a_bit(plain, tmp_path):
    other = bigfkc.cluster(stored(tmp_path / "in", giants_and_specks()[0], 7777), tmp_path / "a", **SMALL)
    assert_array_equal(other.memberships[:], plain[1].memberships[:])
    with local_cluster() as client:
        assert same_result(bigfkc.cluster(plain[0], tmp_path / "b", scheduler=client, **SMALL), plain[1])


@pytest.mark.parametrize(
    ("step", "calls"), [("take", 2), ("build_sample", 1), ("build_sample", 2), ("_shows_more", 1)]
)
def test_a_run_that_stops_in_any_round_resumes_to_the_same_bits(plain, tmp_path, monkeypatch, step, calls):
    owner = rounds if step == "_shows_more" else kept_rows.Keeper
    real, seen = getattr(owner, step), []

    def stopping(*arguments):
        seen.append(step)
        if len(seen) >= calls:
            raise KeyboardInterrupt
        return real(*arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(owner, step, stopping)
        bigfkc.cluster(plain[0], tmp_path / "out", workers=1, **SMALL)
    resumed = bigfkc.cluster(plain[0], tmp_path / "out", **SMALL)
    assert same_result(resumed, plain[1])
    assert resumed.report["passes"] == plain[1].report["passes"]


def test_the_least_size_keeps_smaller_groups_from_being_clusters(plain, tmp_path):
    report = bigfkc.cluster(plain[0], tmp_path / "out", min_cluster_size=500, **SMALL).report
    assert report["n_clusters"] == 2


@pytest.mark.parametrize("width", [2, 10])
@pytest.mark.parametrize("tails", ["heavy", "scattered", "skewed"])
def test_tails_make_no_clusters_and_shuffled_data_is_read_once(tmp_path, rng, tails, width):
    y = rng.integers(2, size=500_000)
    noise = rng.standard_normal((len(y), width))
    if tails == "heavy":
        noise /= np.sqrt(rng.chisquare(4, (len(y), 1)) / 4)
    elif tails == "scattered":
        noise[::500] = rng.uniform(-15, 15, (len(y) // 500, width))
    else:
        noise = np.exp(noise / 2)
    report = bigfkc.cluster(noise + 40 * y[:, None], tmp_path / "out", sample_size=20_000, top=0).report
    assert (report["n_clusters"], report["passes"]) == (2, 1)


def test_an_update_grows_clusters_that_are_too_rare_for_its_sample(tmp_path):
    x, y = giants_and_specks()
    fitted = bigfkc.cluster(x[y < 2][:20_000], tmp_path / "old")
    grown = bigfkc.update(fitted, x[y != 2], tmp_path / "new", grow=True, top=1)
    assert grown.report["n_clusters"] == 4
    assert class_scores(y[y != 2], grown.labels[:])[3:].min() > 0.95


def test_another_algorithm_learns_of_a_distant_group_from_the_kept_rows(tmp_path):
    x = blobs(200_000)[0]
    x[123_000:123_100] -= 200
    result = bigfkc.cluster(x, tmp_path / "out", 5, kernel="linear", sampling="rare", sample_size=4000, top=0)
    assert min(result.report["cluster_sizes"]) == 100


def test_kept_rows_carry_the_weight_of_the_rows_that_they_stand_for(tmp_path, rng, monkeypatch):
    x, weights = rng.lognormal(0, 1.5, (100_000, 2)), rng.uniform(0, 2, 100_000)
    kept = []
    monkeypatch.setattr(rounds.Rounds, "find_better_fit", lambda self, fitted, sample: kept.append(sample))
    bigfkc.cluster(x, tmp_path / "out", 2, sampling="rare", sample_size=4000, weights=weights, top=0, **QUICK)
    rows = kept[0].rows
    assert_array_equal(rows.points, x[kept[0].numbers])
    assert_allclose(rows.weights.sum(), weights.sum())
    assert_allclose(np.average(rows.points, 0, rows.weights), np.average(x, 0, weights), rtol=0.08)
    assert np.mean(rows.points.max(axis=1) > np.quantile(x.max(axis=1), 0.99)) > 0.1


def test_it_is_the_default_only_for_a_core_that_chooses(tmp_path):
    x = blobs(1000, features=2)[0]
    ways = [{"algorithm": LeafyCore()}, {"algorithm": LeafyCore(), "sampling": "uniform"}, QUICK]
    results = [bigfkc.cluster(x, tmp_path / str(i), 2, sample_size=200, **way) for i, way in enumerate(ways)]
    assert [result.report["sampling"] for result in results] == ["rare", "uniform", "uniform"]
